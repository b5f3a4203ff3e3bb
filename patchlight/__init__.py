"""From H&E whole-slide images to slide predictions and patch heatmaps.

Each function mirrors the command of its name, and takes that command's options as keywords.
"""

from typing import TYPE_CHECKING

from patchlight.errors import InputError, PatchlightError, ScaleError, SlideError, StoppedError
from patchlight.lazy import lazy_exports

if TYPE_CHECKING:
    from patchlight.pipeline.commands.check import CheckReport, check
    from patchlight.pipeline.commands.demo import demo
    from patchlight.pipeline.commands.doctor import Finding, doctor
    from patchlight.pipeline.commands.encoders import Preset, encoders
    from patchlight.pipeline.commands.evaluate import evaluate
    from patchlight.pipeline.commands.export import export
    from patchlight.pipeline.commands.extract import extract, tile
    from patchlight.pipeline.commands.predict import predict
    from patchlight.pipeline.commands.result import Result
    from patchlight.pipeline.commands.status import status
    from patchlight.pipeline.commands.submit import Submission, submit
    from patchlight.pipeline.commands.train import run, train
    from patchlight.pipeline.commands.view import Viewer, view

__all__ = [
    "CheckReport",
    "Finding",
    "InputError",
    "PatchlightError",
    "Preset",
    "Result",
    "ScaleError",
    "SlideError",
    "StoppedError",
    "Submission",
    "Viewer",
    "check",
    "demo",
    "doctor",
    "encoders",
    "evaluate",
    "export",
    "extract",
    "predict",
    "run",
    "status",
    "submit",
    "tile",
    "train",
    "view",
]
__getattr__ = lazy_exports(
    "patchlight.pipeline.commands",
    {
        "check": ("CheckReport", "check"),
        "demo": ("demo",),
        "doctor": ("Finding", "doctor"),
        "encoders": ("Preset", "encoders"),
        "evaluate": ("evaluate",),
        "export": ("export",),
        "extract": ("extract", "tile"),
        "predict": ("predict",),
        "result": ("Result",),
        "status": ("status",),
        "submit": ("Submission", "submit"),
        "train": ("run", "train"),
        "view": ("Viewer", "view"),
    },
)
