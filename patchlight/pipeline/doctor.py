"""`doctor` and `encoders`: whether this machine can do the work, and which encoders it has."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patchlight.concurrency import available_cpus
from patchlight.devices import find_gpus, resolve_devices
from patchlight.encoding.catalog import PRESETS, SLIDE_PRESETS, SlideEncoderName
from patchlight.encoding.hub import cached_file
from patchlight.encoding.load import encoding_devices, load_encoder
from patchlight.encoding.weights import find_slide_encoder_files, find_weights
from patchlight.errors import InputError, PatchlightError
from patchlight.pipeline.arguments import AnyPath, as_path, settings_for, takes_settings
from patchlight.settings import Settings
from patchlight.store.folder import check_writable

_CODECS = ("jpeg", "jpeg2000", "lzw", "zlib")


@dataclass(frozen=True)
class Finding:
    """One of the doctor's checks. If it failed, `text` has the cause and the remedy."""

    name: str
    passed: bool
    text: str


@dataclass(frozen=True)
class Preset:
    """An encoder that `--encoder` knows by name.

    Attributes:
        dimensions: The length of its feature vector.
        pathology: Whether it was trained on pathology images, and not on photographs.
        gated: Whether its authors must grant access before it can be downloaded.
        tried: Whether patchlight has been run with its real weights.
        downloaded: Whether its weights are on this machine.
    """

    name: str
    dimensions: int | None
    pathology: bool
    licence: str
    gated: bool
    tried: bool
    downloaded: bool


@takes_settings
def doctor(*, out: AnyPath = ".", config: AnyPath | None = None, **settings: Any) -> list[Finding]:
    """Test the GPU, codecs, weights and write access on this machine.

    Args:
        out: The folder in which to test write access.
        config: A YAML file of settings. A setting that is given directly overrides the file.
    """
    resolved = settings_for("doctor", settings, config)
    checks: dict[str, Callable[[], str]] = {
        "Devices": lambda: _devices(resolved),
        "Codecs": _codecs,
        "Encoder": lambda: _encoder(resolved),
        "Writing": lambda: _writing(out),
    }
    return [_finding(name, check) for name, check in checks.items()]


def encoders(*, download: str | None = None) -> list[Preset]:
    """List the encoders, or download one for nodes with no internet.

    A slide encoder is downloaded with its patch encoder, and none of its code is run.

    Args:
        download: Fetch this encoder's weights now.
    """
    if download is not None and download.lower().partition("@")[0] in SLIDE_PRESETS:
        download = find_slide_encoder_files(SlideEncoderName.parse(download)).record.needs[
            "encoder"
        ]
    if download is not None:
        find_weights(download)
    return [
        Preset(
            name=preset.name,
            dimensions=preset.dimensions,
            pathology=preset.pathology,
            licence=preset.licence,
            gated=preset.gated,
            tried=preset.tried,
            downloaded=cached_file(preset.repository, preset.files, preset.revision) is not None,
        )
        for preset in PRESETS.values()
    ]


def _finding(name: str, check: Callable[[], str]) -> Finding:
    """Run a check, which returns what it found or raises an error."""
    try:
        return Finding(name, True, check())
    except PatchlightError as error:
        return Finding(name, False, str(error))
    except Exception as error:  # noqa: BLE001  A broken installation can fail in any way.
        return Finding(name, False, f"{error!r}. Install patchlight again, in a new environment.")


def _devices(settings: Settings) -> str:
    import torch

    if settings.device != "cpu":
        problems = [problem for problem in find_gpus().values() if problem]
        if problems:
            raise InputError(" ".join(dict.fromkeys(problems)))
    devices = resolve_devices(settings.device)
    cpus = settings.workers or available_cpus()
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    if devices == ["cpu"]:
        return f"{cpus} CPUs and no GPU in use (torch {torch.__version__}, {build})."
    for device in devices:
        try:
            ones = torch.ones(8, 8, dtype=torch.float16, device=device)
            if (ones @ ones).sum().item() != 8**3:
                raise RuntimeError("it computes wrongly")
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{device} fails: {cause}. Tell the node's administrators.") from error
    names = ", ".join(torch.cuda.get_device_name(device) for device in devices)
    return f"{cpus} CPUs; {names} ({build})."


def _codecs() -> str:
    import openslide
    import tifffile

    from patchlight.tiling.slide import Slide

    pixels = np.full((256, 256, 3), (200, 120, 160), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        for codec in _CODECS:
            path = Path(folder, f"{codec}.tiff")
            tifffile.imwrite(path, pixels, tile=(256, 256), compression=codec, photometric="rgb")
            with Slide(path, mpp=0.5) as slide:
                decoded = next(slide.patches(slide.grid(size_px=256)))[0]
            if np.abs(decoded.astype(int) - pixels).max() > 4:
                raise InputError(
                    f"{codec} tiles decode to wrong colours. Install patchlight again."
                )
    return f"OpenSlide {openslide.__library_version__}; {', '.join(_CODECS)} decode correctly."


def _encoder(settings: Settings) -> str:
    device = encoding_devices(settings.device, settings.precision)[0]
    encoder = load_encoder(settings.encoder, settings.patch_size, device, 1, settings.precision)
    encoder.try_batch(settings.patch_size)
    identity = encoder.identity
    found = f"{identity.encoder} gives {identity.dimensions} features ({encoder.backend})."
    if settings.slide_encoder is None:
        return found
    from patchlight.encoding.slide_encoder import SlideEncoder

    slide_encoder = SlideEncoder(settings.slide_encoder, settings.trust_remote_code)
    dimensions = slide_encoder.dimensions(identity.dimensions)
    return f"{found} From them {slide_encoder.name} gives {dimensions}."


def _writing(out: AnyPath) -> str:
    check_writable(as_path(out))
    return f"{as_path(out).absolute()} can be written."
