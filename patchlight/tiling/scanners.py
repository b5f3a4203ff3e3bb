"""Which scanner made a slide. Of a header's text, only these fields reach an output."""

from pathlib import Path

import openslide

LONGEST_PART = 40
# OpenSlide's properties with the maker, the model and the serial number. The first stated counts.
_PARTS = (
    ("dicom.Manufacturer", "philips.DICOM_MANUFACTURER", "tiff.Make", "openslide.vendor"),
    (
        "dicom.ManufacturerModelName",
        "philips.DICOM_MANUFACTURERS_MODEL_NAME",
        "aperio.ScannerType",
        "leica.device-model",
        "ventana.ScannerModel",
        "tiff.Model",
    ),
    (
        "dicom.DeviceSerialNumber",
        "philips.DICOM_DEVICE_SERIAL_NUMBER",
        "aperio.ScanScope ID",
        "hamamatsu.NDP.S/N",
        "mirax.NONHIERLAYER_0_SECTION.SCANNER_HARDWARE_ID",
        "ventana.UnitNumber",
    ),
)


def scanner_of(path: Path) -> str:
    """Such as "Hamamatsu C9600-12 950291", or nothing if OpenSlide does not read the header."""
    try:
        with openslide.OpenSlide(path) as slide:
            properties = dict(slide.properties)
    except (openslide.OpenSlideError, UnicodeError):
        return ""
    parts = (next(filter(None, map(properties.get, names)), "") for names in _PARTS)
    words = " ".join(part[:LONGEST_PART] for part in parts).split()
    return "".join(filter(str.isprintable, " ".join(words)))
