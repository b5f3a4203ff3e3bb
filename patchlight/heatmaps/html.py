"""What all pages share: templates that escape their values, and pictures inside the file."""

import base64
import io
import json
import re
from functools import cache, partial
from importlib.resources import files
from pathlib import Path
from urllib.parse import quote

import numpy as np
import simplejpeg
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image
from xstatic.pkg import leaflet

from patchlight.text import count, percent
from patchlight.tiling.glass import Mask
from patchlight.tiling.reader import Pixels

# The path in a script's import, with the module's name as its group.
_IMPORTED = re.compile(r'(?:(?<=from )|(?<=import\())"\.[./\w]*/(\w+)\.js"')


@cache
def templates(package: str, *others: str) -> Environment:
    """The Jinja environment for a package's templates/, with those of `others` and of heatmaps."""
    loaders = [PackageLoader(name) for name in (package, *others, "patchlight.heatmaps")]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"sort_keys": True, "separators": (",", ":")}
    environment.filters["url_part"] = lambda name: quote(name, safe="")
    environment.globals |= {"modules": partial(_modules, package), "leaflet": _leaflet}
    environment.globals |= {"count": count, "percent": percent}
    return environment


def page_address(slide: str) -> str:
    """The address of a slide's page, from its output folder."""
    return f"heatmaps/{quote(slide, safe='')}.html"


@cache
def _modules(package: str, first: str) -> Markup:
    """The tags that run the module `first` of scripts/, with all its imports inside the page.

    A page that is opened from a disk may import no file, so each module becomes a data URL.
    """
    paths = {}
    for name in (package, "patchlight.heatmaps"):
        folder = files(name) / "scripts"
        if folder.is_dir():
            paths.update({path.name: path for path in folder.iterdir()})
    urls = {}
    waiting = [first]
    while waiting:
        name = waiting.pop()
        if name in urls:
            continue
        source = paths[f"{name}.js"].read_text("utf-8")
        waiting += _IMPORTED.findall(source)
        with_bare_imports = _IMPORTED.sub(r'"\1"', source)
        urls[name] = data_url(with_bare_imports.encode(), "text/javascript")
    return Markup(
        f'<script type="importmap">{json.dumps({"imports": urls})}</script>\n'
        f'<script type="module">import "{first}";</script>'
    )


@cache
def _leaflet() -> dict[str, Markup]:
    folder = Path(leaflet.BASE_DIR)
    script, _, _ = (folder / "leaflet.js").read_text("utf-8").partition("//# sourceMappingURL")
    style = (folder / "leaflet.css").read_text("utf-8")
    return {"script": Markup(script), "style": Markup(style)}


def jpeg_bytes(picture: Pixels | Image.Image, quality: int = 88) -> bytes:
    """An RGB picture as a JPEG file."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(picture), quality, colorsubsampling="420")


def mask_url(mask: Mask) -> str:
    """A PNG that is opaque where the mask is set, and transparent elsewhere."""
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "PNG", transparency=0)
    return data_url(file.getvalue(), "image/png")


def data_url(data: bytes, kind: str = "image/jpeg") -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
