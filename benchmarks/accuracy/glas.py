"""GlaS: real fields of colorectal tissue, as features."""

from pathlib import Path

import patchlight
from benchmarks.common import WORK, data_folder


def extracted() -> Path:
    glas, out = data_folder() / "glas", WORK / "features" / "glas"
    if not (out / "slides.csv").exists():
        patchlight.extract(glas / "images", labels=glas / "labels.csv", out=out)
    return out
