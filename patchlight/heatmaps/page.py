"""A slide's page: one HTML file that needs no network and names no file."""

import base64
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image
from xstatic.pkg import leaflet

from patchlight.heatmaps.backdrop import Backdrop
from patchlight.heatmaps.html import data_url, jpeg_bytes, mask_url, templates
from patchlight.heatmaps.layers import Layer, layers
from patchlight.heatmaps.lesions import Lesion
from patchlight.heatmaps.paint import OPACITY
from patchlight.heatmaps.scores import PatchScores
from patchlight.heatmaps.top_patches import patch_pictures, strongest
from patchlight.tiling.overview import Window
from patchlight.tiling.slide import Slide

PATCHES_A_SIDE = 8
MOST_PICTURES = 32
# The page's size would otherwise grow with the classes. The likeliest are kept.
MOST_CLASSES = 8
_KEPT_FLOAT_BITS = np.uint32(0xFFFFF000)


def write_page(scores: PatchScores, slide: Slide | None, backdrop: Backdrop, path: Path) -> None:
    path.write_text(render_page(scores, slide, backdrop=backdrop), encoding="utf-8")


def render_page(
    scores: PatchScores,
    slide: Slide | None,
    links: dict[str, str] | None = None,
    backdrop: Backdrop | None = None,
) -> str:
    """A slide's page. `links` are a server's addresses: "tiles" for pixels, the rest for pages."""
    links = dict(links or {})
    values = dict(list(scores.slide_values().items())[:MOST_CLASSES])
    shown = list(values)
    overview, findings = scores.overview, scores.findings
    if slide is None or backdrop is None:  # An enlarged overview would only make the file larger.
        backdrop = Backdrop(overview.pixels, Window.of(overview))
    top = {name: strongest(scores, name, PATCHES_A_SIDE) for name in shown}
    arrays = _Arrays()
    data = {
        "classes": [
            {
                "name": name,
                "top": top[name],
                "layers": [arrays.layer(layer) for layer in layers(scores, name)],
            }
            for name in shown
        ],
        "x": arrays.add(scores.coords[:, 0].astype("<i4")),
        "y": arrays.add(scores.coords[:, 1].astype("<i4")),
        "measurements": [
            {"name": name, "values": arrays.add(_rounded(values))}
            for name, values in scores.measurements().items()
            if name == "weight" or name.partition("_")[2] in shown
        ],
        "arrays": arrays.packed,
        "ends": scores.scale and scores.scale.ends,
        "footprint": scores.footprint_px,
        "mpp": overview.slide_mpp,
        "overview": _placed(
            data_url(jpeg_bytes(Image.fromarray(backdrop.pixels))), backdrop.window
        ),
        "tissue": _placed(mask_url(scores.tissue.mask), Window.of(scores.overview)),
        "lesions": [_rings(lesion) for lesion in findings.lesions] if findings else [],
        "pictures": _pictures(scores, slide, top),
        "tiles": links.pop("tiles", None),
    }
    template = templates(__package__).get_template("viewer.html")
    return template.render(
        scores=scores,
        values=values,
        data=data,
        links=links,
        opacity=OPACITY,
        leaflet=_leaflet(),
    )


def _placed(url: str, window: Window) -> dict[str, Any]:
    size = [side * window.downsample for side in window.size_px]
    return {"url": url, "origin": window.origin_px, "size": size, "downsample": window.downsample}


def _rings(lesion: Lesion) -> list[list[list[int]]]:
    rings = shapely.get_rings(shapely.get_parts(lesion.outline))
    return [np.rint(ring.coords).astype(int).tolist() for ring in rings]


class _Arrays:
    """Per-patch arrays, each stored once, compressed, with like bytes together."""

    def __init__(self) -> None:
        self.packed: list[dict[str, str]] = []

    def add(self, array: NDArray) -> int:
        planes = array.view(np.uint8).reshape(len(array), -1).T.tobytes()
        entry = {"type": array.dtype.name, "data": base64.b64encode(zlib.compress(planes)).decode()}
        if entry not in self.packed:
            self.packed.append(entry)
        return self.packed.index(entry)

    def layer(self, layer: Layer) -> dict[str, Any]:
        return {
            "kind": layer.kind,
            "title": layer.title,
            "isSigned": layer.is_signed,
            "ticks": layer.ticks,
            "cutoffs": [float(f"{value:.2g}") for value in layer.cutoffs],
            "values": self.add(np.rint(layer.values * 255).astype(np.uint8)),
            "colours": self.add(layer.palette.ravel()),
        }


def _rounded(values: NDArray) -> NDArray[np.float32]:
    """To a little more than the three digits that are shown, which halves the file."""
    return ((values.astype("<f4").view("<u4") + np.uint32(0x800)) & _KEPT_FLOAT_BITS).view("<f4")


def _pictures(
    scores: PatchScores, slide: Slide | None, top: dict[str, dict[str, list[int]]]
) -> dict[int, str]:
    if slide is None:
        return {}
    wanted = dict.fromkeys(p for sides in top.values() for own in sides.values() for p in own)
    pictures = patch_pictures(scores, slide, sorted(list(wanted)[:MOST_PICTURES]))
    return {patch: data_url(jpeg_bytes(picture)) for patch, picture in pictures}


@cache
def _leaflet() -> dict[str, str]:
    folder = Path(leaflet.BASE_DIR)
    script = (folder / "leaflet.js").read_text("utf-8").partition("//# sourceMappingURL")[0]
    return {"script": script, "style": (folder / "leaflet.css").read_text("utf-8")}
