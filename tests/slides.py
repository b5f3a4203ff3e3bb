"""Small slides in each vendor's layout, written by the tests that read them."""

import json

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

GLASS, PINK, PURPLE, LANDMARK = (243, 243, 243), (226, 150, 195), (110, 60, 150), (0, 255, 0)
MARKER = "DOE-JANE-19610203"


def texture(width, height, colour=PINK, seed=0, grain_px=8):
    """Smooth enough to survive JPEG, and different everywhere."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(0, 14, (height // grain_px + 2, width // grain_px + 2, 1))
    small = Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8))
    return np.array(small.resize((width, height), Image.Resampling.BICUBIC))


def scene(width=768, height=512, tumour=False, seed=0):
    """Tissue inside a margin of glass. The tumour is the square from (128, 128) to (384, 384)."""
    pixels = np.full((height, width, 3), GLASS, np.uint8)
    pixels[64:-64, 64:-64] = texture(width - 128, height - 128, seed=seed)
    if tumour:
        pixels[128:384, 128:384] = texture(256, 256, PURPLE, seed, grain_px=4)
    return pixels


def _levels(pixels, downsamples):
    image = Image.fromarray(pixels)
    for step in downsamples:
        size = (image.width // step, image.height // step)
        yield step, np.asarray(image.resize(size, Image.Resampling.BOX))


def _resolution(mpp):
    return {"resolution": (1e4 / mpp, 1e4 / mpp), "resolutionunit": "CENTIMETER"} if mpp else {}


def write_tiff(path, pixels, mpp=0.5, downsamples=(1, 4), **options):
    """A generic pyramid, by default of YCbCr JPEG tiles."""
    usual = {"tile": (128, 128), "compression": "jpeg", "photometric": "rgb", "metadata": None}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for step, level in _levels(pixels, downsamples):
            scale = _resolution(mpp and mpp * step)
            tiff.write(level, subfiletype=int(step > 1), **usual | scale | options)
    return path


def write_svs(path, pixels, header="|AppMag = 20|MPP = 0.5", downsamples=(1, 4), label=None):
    """RGB JPEG tiles that, like a scanner's, carry no marker of their colour space."""
    description = b"Aperio Image Library v12\n" + header.encode("latin-1")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        for _, level in _levels(pixels, downsamples):
            tiff.write(
                (_bare_rgb_jpeg(tile) for tile in _tiles(level, 240)),
                shape=level.shape,
                dtype=np.uint8,
                tile=(240, 240),
                compression="jpeg",
                compressionargs={"outcolorspace": "rgb"},
                subsampling=(1, 1),
                photometric="rgb",
                description=description,
                metadata=None,
            )
        for kind, name in ((1, "label"), (9, "macro")) if label is not None else ():
            text = f"Aperio Image Library v12\n{name} {MARKER}"
            tiff.write(label, subfiletype=kind, description=text, metadata=None)
    return path


def _tiles(pixels, side):
    padded = np.pad(pixels, ((0, side), (0, side), (0, 0)), "edge")
    for y in range(0, pixels.shape[0], side):
        for x in range(0, pixels.shape[1], side):
            yield np.ascontiguousarray(padded[y : y + side, x : x + side])


def _bare_rgb_jpeg(tile):
    data = bytes(imagecodecs.jpeg8_encode(tile, 92, outcolorspace="rgb", subsampling="444"))
    assert data[2:4] == b"\xff\xee"
    data = data[:2] + data[18:]
    # Components called R, G and B would give the colour space away.
    data = data.replace(b"R\x11\x00G\x11\x00B\x11\x00", b"\x01\x11\x00\x02\x11\x00\x03\x11\x00", 1)
    return data.replace(b"\x03R\x00G\x00B\x00", b"\x03\x01\x00\x02\x00\x03\x00", 1)


def write_jpeg2000_svs(path, pixels, compression):
    stored = (
        np.asarray(Image.fromarray(pixels).convert("YCbCr")) if compression == 33003 else pixels
    )
    tiles = (
        bytes(imagecodecs.jpeg2k_encode(tile, codecformat="j2k", mct=False))
        for tile in _tiles(stored, 128)
    )
    options = {"shape": pixels.shape, "dtype": np.uint8, "tile": (128, 128), "metadata": None}
    header = "Aperio Image Library v12\n|MPP = 0.5"
    tifffile.imwrite(
        path, tiles, compression=compression, photometric="rgb", description=header, **options
    )
    return path


def write_scn(path, pixels, origin_px):
    """A Leica slide at 0.5 µm, whose scanned area lies inside a larger canvas."""
    height, width = pixels.shape[:2]
    x_nm, y_nm = (500 * value for value in origin_px)
    xml = f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{x_nm + 500 * width + 10**6}" sizeY="{y_nm + 500 * height + 10**6}"><image>
<creationDate>2026-01-01T00:00:00Z</creationDate><device model="Leica SCN400" version="1"/>
<pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
<view sizeX="{500 * width}" sizeY="{500 * height}" offsetX="{x_nm}" offsetY="{y_nm}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""
    return write_tiff(path, pixels, downsamples=(1,), description=xml)


def write_philips(path, pixels, downsamples=(1, 2, 4)):
    """At 0.5 µm. Each level is padded to whole tiles, so its size does not give its downsample."""

    def spacing(step):
        return f'<Attribute Name="DICOM_PIXEL_SPACING">"{step / 2000}" "{step / 2000}"</Attribute>'

    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(step)}</DataObject>'
        for step in downsamples
    )
    xml = f"""<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">
<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>{spacing(1)}
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>{levels}</Array></Attribute>
</DataObject></Array></Attribute></DataObject>"""
    options = {"tile": (512, 512), "compression": "jpeg", "software": "Philips DP v1.0"}
    with tifffile.TiffWriter(path) as tiff:
        for step, level in _levels(pixels, downsamples):
            padding = [(0, -side % 512) for side in level.shape[:2]]
            padded = np.pad(level, [*padding, (0, 0)], constant_values=255)
            tiff.write(padded, subfiletype=int(step > 1), description=xml, metadata=None, **options)
    return path


def write_ventana(path, pixels, stitched=False):
    """A stitched one lacks the places of its overlapping tiles, so OpenSlide rejects it."""
    scan = b'<iScan Magnification="20" ScanRes="0.5"/>'
    tags = [(700, "B", len(scan), scan, False)]
    options = {"tile": (128, 128), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels[:64, :64], description="Label Image", extratags=tags, metadata=None)
        tiff.write(pixels, description="level=0 mag=20", extratags=tags * stitched, **options)
    return path


def cut_tile_short(path, tile, page=0):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        counts = list(tiff.pages[page].databytecounts)
        counts[tile] //= 3
        tiff.pages[page].tags["TileByteCounts"].overwrite(counts)


def drop_tile(path, tile):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name in ("TileOffsets", "TileByteCounts"):
            values = list(tiff.pages[0].tags[name].value)
            values[tile] = 0
            tiff.pages[0].tags[name].overwrite(values)


def square(x, y, side, name="tumor"):
    ring = [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]
    properties = {"objectType": "annotation", "classification": {"name": name, "color": [1, 2, 3]}}
    geometry = {"type": "Polygon", "coordinates": [ring]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_annotations(path, *features):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def whole(slide, mpp=None):
    """The slide's first 256 px square."""
    grid = slide.grid(mpp or slide.mpp, 256).select([0])
    return next(slide.patches(grid))[0]


def mean_error(found, expected):
    return np.abs(found.astype(int) - expected).mean()


def padded(pixels, side):
    """The picture with white added at its right and bottom, up to whole tiles."""
    margins = [(0, -length % side) for length in pixels.shape[:2]]
    return np.pad(pixels, [*margins, (0, 0)], constant_values=255)


def write_dicom(folder, pixels, series="2.25.1", steps=(1,), is_padded=False, stated=None, **tags):
    """A series of uncompressed levels at 0.5 µm. `stated` are the steps that its headers give."""
    import pydicom

    folder.mkdir(parents=True, exist_ok=True)
    for (step, level), stated_step in zip(_levels(pixels, steps), stated or steps, strict=True):
        if is_padded:
            level = padded(level, 128)
        frames = list(_tiles(level, 128))
        file, measures, shared = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
        measures.PixelSpacing = [f"{stated_step / 2000:.6f}"] * 2
        shared.PixelMeasuresSequence = [measures]
        usual = {
            "SOPClassUID": pydicom.uid.VLWholeSlideMicroscopyImageStorage,
            "SOPInstanceUID": f"{series}.{step}",
            "SeriesInstanceUID": series,
            "Modality": "SM",
            "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
            "DimensionOrganizationType": "TILED_FULL",
            "TotalPixelMatrixRows": level.shape[0],
            "TotalPixelMatrixColumns": level.shape[1],
            "SharedFunctionalGroupsSequence": [shared],
        }
        file.set_pixel_data(np.stack(frames), "RGB", 8)
        file.update(usual | {"NumberOfFrames": len(frames)} | tags)
        file.save_as(folder / f"{series}.{step}.dcm", enforce_file_format=True)
    return folder / f"{series}.1.dcm"


def write_red_mask(path, values):
    """A pyramid with the class in its red channel, as PANDA's masks are."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.dstack([values, 0 * values, 0 * values]).astype(np.uint8)
    options = {"tile": (128, 128), "photometric": "rgb", "compression": "lzw", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        for step in (1, 4):
            tiff.write(pixels[::step, ::step], subfiletype=int(step > 1), **options)
    return path
