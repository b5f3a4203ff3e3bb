"""The table of commands."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Command:
    """One command. Its arguments and help come from its function, and its settings from `Settings`.

    Attributes:
        name: The name of the command, and of its function.
        module: The module in `patchlight` that defines the function.
        show: The function in `cli/summaries.py` that prints what the command returned, and gives
            the exit status.
        example: What follows the command's name in the example of its help.
        main: The settings that its help explains first, after the function's own parameters.
        headings: Those of the function's own parameters that are not main options, by heading.
        placeholders: What stands for the value of an own parameter, if its type says too little.
        show_needs: The command's arguments that `show` also takes, as keywords.
    """

    name: str
    module: str
    show: str
    example: str = ""
    main: tuple[str, ...] = ()
    headings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    placeholders: Mapping[str, str] = field(default_factory=dict)
    show_needs: tuple[str, ...] = ()

    @property
    def example_line(self) -> str:
        return f"patchlight {self.name} {self.example}".strip()


_MAIN_PATH = (
    Command("demo", "pipeline.demo", "print_demo"),
    Command(
        "check",
        "pipeline.check",
        "print_check",
        example="slides/ --labels labels.csv",
        main=("target", "task"),
    ),
    Command(
        "run",
        "pipeline.train",
        "print_training",
        example="slides/ --labels labels.csv --out results/",
        main=("target", "task", "encoder", "model"),
    ),
    Command(
        "extract",
        "pipeline.extract",
        "print_extraction",
        example="slides/ --out features/",
        main=("encoder", "mpp", "device", "workers"),
    ),
    Command(
        "train",
        "pipeline.train",
        "print_training",
        example="features/ --labels labels.csv --out trained/",
        main=("target", "task", "model", "folds"),
    ),
    Command(
        "predict",
        "pipeline.predict",
        "print_prediction",
        example="results/ new-slides/ --out predictions/",
        main=("heatmaps", "device", "workers"),
    ),
)

_RESULTS = (
    Command(
        "export",
        "pipeline.export",
        "print_export",
        example="results/ --to pdf",
        headings={
            "Images and figures": (
                *("opacity", "size", "side_by_side", "mpp", "top"),
                *("region", "cmap", "dpi", "annotations", "annotation_value"),
            ),
            "With --to share": ("out", "blind", "with_names", "max_mb", "dry_run"),
        },
        placeholders={"region": "X,Y,W,H", "annotation_value": "N=CLASS"},
        show_needs=("to", "dry_run"),
    ),
    Command(
        "evaluate",
        "pipeline.evaluate",
        "print_evaluation",
        example="results/ --labels labels.csv",
        main=("target", "by"),
    ),
    Command(
        "compare",
        "pipeline.compare",
        "print_comparison",
        example="results/ trained/ --out compared/",
    ),
    Command(
        "benchmark",
        "pipeline.benchmark",
        "print_benchmark",
        example="features/ --labels labels.csv --out benchmark/",
        main=("target", "seeds"),
    ),
    Command(
        "calibrate",
        "pipeline.calibrate",
        "print_calibration",
        example="results/ --sensitivity 0.95 --out calibrated/",
        main=("sensitivity", "specificity", "threshold", "prevalence"),
    ),
)

_LARGE_JOBS = (
    Command(
        "tile",
        "pipeline.extract",
        "print_tiling",
        example="slides/ --out tiled/",
        main=("mpp", "patch_size", "min_tissue"),
    ),
    Command("encoders", "pipeline.doctor", "print_presets", show_needs=("download",)),
    Command("doctor", "pipeline.doctor", "print_findings", main=("encoder", "device")),
    Command(
        "submit",
        "pipeline.submit",
        "print_submission",
        example="slides/ --labels labels.csv --out queued/ --dry-run",
        main=("encoder", "partition", "gpus", "time"),
        show_needs=("dry_run",),
    ),
    Command("status", "pipeline.status", "print_result", example="results/"),
)

_ADD_ONS = (
    Command("view", "addons.review.view", "serve_until_stopped", example="results/"),
    Command("collect", "addons.review.collect", "print_readers", example="results/ returned/"),
    Command(
        "explore",
        "addons.explore.explore",
        "print_exploration",
        example="results/ --out explored/",
        main=("by", "clusters"),
    ),
    Command(
        "similar",
        "addons.explore.explore",
        "print_hits",
        example="results/ --slide slide-01 --out similar/",
        main=("at", "top"),
    ),
)

# The headings of `patchlight --help`.
COMMANDS_BY_HEADING = {
    "From slides to heatmaps": _MAIN_PATH,
    "Working with results": _RESULTS,
    "Preparing and running large jobs": _LARGE_JOBS,
    "Reviewing and exploring": _ADD_ONS,
}
COMMANDS = tuple(command for commands in COMMANDS_BY_HEADING.values() for command in commands)
