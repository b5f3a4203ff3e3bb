"""What all pages share: templates that escape their values, and pictures inside the file."""

import base64
import io
from functools import cache
from urllib.parse import quote

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from patchlight.tiling.absorbance import Mask


@cache
def templates(package: str) -> Environment:
    """A package's templates/, which may extend those of this one."""
    loaders = [PackageLoader(name) for name in (package, "patchlight.heatmaps")]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["url_part"] = lambda name: quote(name, safe="")
    return environment


def jpeg_bytes(picture: Image.Image, quality: int = 88) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return file.getvalue()


def mask_url(mask: Mask) -> str:
    """A PNG that is opaque where the mask is set, and transparent elsewhere."""
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "PNG", transparency=0)
    return data_url(file.getvalue(), "image/png")


def data_url(data: bytes, kind: str = "image/jpeg") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
