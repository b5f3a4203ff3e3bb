"""Every setting, each declared once, as a field of its group.

A field gives the flag, the Python keyword and the YAML key, with their type, limits, default and
help. Its group gives the heading in `--help` and the commands that take it. A field that differs
from its group says so with a `Heading` or a `Usage` in its `Annotated`. A field of type `Path` is
made absolute, and is mounted in a cluster job's container.

To add a setting, add a field, use it, and run `python docs/make_options.py`.
"""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal, TypeVar, get_args, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
)

from patchlight.encoding.catalog import DEFAULT_ENCODER, SlideEncoderName
from patchlight.models import tuning
from patchlight.models.catalog import DEFAULT_MODEL, MODELS, find_record
from patchlight.models.schedule import Schedule
from patchlight.own_code import is_own_code

# As the value of --patient-column or --site, this says that the table has no such column.
NO_COLUMN = "none"
TIME_SETTINGS = ("event", "censored", "follow_up", "start")
# The ways to set the operating point. Only one can be given.
AIMS: Final = ("sensitivity", "specificity", "threshold")

# Commands by the work that they do. `check` and `submit` take all that `run` takes.
_RUN = frozenset({"run", "check", "submit"})
_FROM_FEATURES = frozenset({"train", "benchmark"})
_TRAINING = _RUN | _FROM_FEATURES
_EXTRACTING = _RUN | {"extract"}
_APPLYING_A_MODEL = frozenset({"predict", "calibrate"})
_EXPLORING = frozenset({"explore", "similar"})
_ENCODING = _EXTRACTING | _APPLYING_A_MODEL
_TILING = _ENCODING | {"tile"}
_READING_LABELS = _TILING | _FROM_FEATURES | {"evaluate", "compare"}


class Heading(Enum):
    """The headings of the settings in `--help` and in docs/options.md, in their order there."""

    TABLE = "Label table"
    TILING = "Tiling"
    ENCODING = "Encoding"
    STORED_FEATURES = "Stored features"
    MODEL = "Model"
    FOLDS = "Folds and seeds"
    TRAINING = "Training"
    RESULTS = "Results"
    THRESHOLD = "Threshold"
    ANNOTATIONS = "Annotations"
    SURVIVAL = "Survival"
    EXPLORING = "Exploring"
    MACHINE = "Machine"
    SLURM = "Slurm"

    @property
    def anchor(self) -> str:
        """Where docs/options.md has this heading."""
        return self.value.lower().replace(" ", "-")


@dataclass(frozen=True)
class Placeholder:
    """What stands for a setting's value in `--help`, if its type does not say enough."""

    text: str


@dataclass(frozen=True)
class Usage:
    """Where a setting is used. It goes in the field's `Annotated`.

    Attributes:
        commands: The commands that take the setting. By default, those of its group.
        in_result: Whether the setting identifies a training's result, so that another value asks
            for another result. By default, as in its group. A new setting must not be "always":
            results that were stored without it would then look like different ones.
        inherited: Whether a later command takes the value from the output folder's config.yaml.
        stored: Whether the value is written to config.yaml at all.
    """

    commands: Iterable[str] | None = None
    in_result: Literal["always", "unless default", "never"] | None = None
    inherited: bool = True
    stored: bool = True


def _as_list(given: object) -> object:
    """Put a single value in a list, and drop empty values."""
    if given is None:
        return []
    if isinstance(given, str | int | float):
        given = [given]
    if isinstance(given, list | tuple):
        return [value for value in given if value != ""]
    return given


def _as_values(given: object) -> Iterable[object]:
    return given if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _as_grid(given: object) -> object:
    """In Python, --tune may also be a dict of lists."""
    if isinstance(given, Mapping):
        return [f"{name}={value}" for name, values in given.items() for value in _as_values(values)]
    return _as_list(given)


# An option that can be repeated.
Several = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Column = Annotated[str | None, Placeholder("COLUMN")]
Columns = Annotated[Several, Placeholder("COLUMN")]
Probability = Annotated[float, Field(gt=0, lt=1)]
TimeUnit = Literal["days", "months", "years"]
TaskName = Literal["classification", "regression", "ordinal", "survival", "multilabel"]

_OF_TIMES = Usage(_READING_LABELS, in_result="unless default")
_OF_THRESHOLD = Usage(_TRAINING | {"calibrate"})


class _Group(BaseModel):
    """The settings of one stage."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        # Most groups are only inherited from, and `--help` validates nothing.
        defer_build=True,
    )
    default_heading: ClassVar[Heading]
    default_usage: ClassVar[Usage]


class TableSettings(_Group):
    """How the label table is read."""

    default_heading = Heading.TABLE
    default_usage = Usage(_READING_LABELS | _EXPLORING, in_result="never")

    target: Columns = ()
    """The column to predict, if it is not called 'label'. For survival, give the time column. For
    multilabel, repeat the option."""
    event: Annotated[Column, _OF_TIMES, Heading.SURVIVAL] = None
    """The column that says whether the event happened."""
    censored: Annotated[Column, _OF_TIMES, Heading.SURVIVAL] = None
    """In place of --event, a column in which 1 or yes means that the event did not happen."""
    follow_up: Annotated[Column, _OF_TIMES, Heading.SURVIVAL] = None
    """The column with the follow-up time of patients who had no event, if --target has no time for
    them."""
    start: Annotated[Column, _OF_TIMES, Heading.SURVIVAL] = None
    """The column of start dates, if --target holds dates. Times are then counted in days."""
    time_unit: Annotated[TimeUnit | None, _OF_TIMES, Heading.SURVIVAL] = None
    """The unit of the times, if the name of their column does not say it."""
    slide_column: Column = None
    """The column of slide names, if it is not called slide, slide_id or filename."""
    patient_column: Column = None
    """The column of patients, if it has no usual name such as patient, case_id or subject_id. Give
    'none' if each slide is from a different patient."""
    patient_pattern: Annotated[str | None, Placeholder("REGEX")] = None
    """Take the patient from the slide's name: the first group of this regular expression, such as
    '(patient_[0-9]+)'."""
    sheet: str | None = None
    """The sheet to read, if an Excel workbook has several that could hold the labels."""
    slide_table: Path | None = None
    """A table of slides and their patients, if --labels has one row for each patient."""
    where: Annotated[Several, Usage(in_result="unless default"), Placeholder("COLUMN=VALUE")] = ()
    """Keep only the rows with this value, in which * stands for any text. Repeat it to allow more
    values, or to filter on more columns."""
    classes: Annotated[Several, Usage(in_result="unless default"), Placeholder("OLD=NEW")] = ()
    """Rename or merge a class. OLD= leaves the class out. It can be repeated."""
    recode: Annotated[Several, Placeholder("COLUMN:OLD=NEW")] = ()
    """Replace a value in one column. COLUMN:OLD= marks the value as unknown. It can be repeated."""
    missing: Annotated[Several, Placeholder("VALUE")] = ()
    """A value that means unknown in any column, such as -999. It can be repeated."""
    only_listed: Annotated[
        bool, Usage(_APPLYING_A_MODEL | _EXPLORING | {"extract"}, inherited=False)
    ] = False
    """Skip slides that have no row in the table."""

    @field_validator("patient_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        if not pattern:
            return None
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from error
        if not groups:
            raise ValueError("put the patient's part in parentheses, as in '(patient_[0-9]+)'")
        return pattern

    @field_validator("where", "classes")
    @classmethod
    def _are_pairs(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        if not all("=" in pair.strip()[1:] for pair in pairs):
            raise ValueError("each needs an equals sign, as in cohort=training or IDC=ductal")
        return pairs

    @field_validator("recode")
    @classmethod
    def _are_recodings(cls, recodings: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r".+:.*=.*", recoding) for recoding in recodings):
            raise ValueError("write COLUMN:OLD=NEW, as in HER2:1+=negative")
        return recodings


class TilingSettings(_Group):
    """How a slide is cut into patches."""

    default_heading = Heading.TILING
    default_usage = Usage(_TILING, in_result="never")

    mpp: Annotated[float, Field(gt=0), Usage(_EXTRACTING | {"tile"})] = 0.5
    """Microns per pixel of the patches: 0.5 is 20x."""
    patch_size: Annotated[int, Field(ge=16, le=2048), Usage(_EXTRACTING | {"tile"})] = 224
    """The side of a patch in pixels."""
    slide_mpp: Annotated[
        float | None, Field(gt=0), Usage(_TILING | _EXPLORING | _FROM_FEATURES)
    ] = None
    """Microns per pixel of the slides whose files state no scale, or an implausible one."""
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The fraction of a patch's side that overlaps the next patch."""
    min_tissue: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The fraction of a patch that must be tissue. 0 keeps every patch, even bare glass."""
    keep_ink: bool = False
    """Keep areas that look like marker pen."""
    roi: Annotated[Path | None, Heading.ANNOTATIONS] = None
    """A folder of annotations or label masks, named like the slides. Only the annotated regions are
    tiled."""
    roi_class: Annotated[Several, Heading.ANNOTATIONS] = ()
    """Tile only the --roi annotations of this class. It can be repeated."""
    annotation_value: Annotated[
        Several,
        Usage(_TILING | _FROM_FEATURES | {"evaluate"}),
        Heading.ANNOTATIONS,
        Placeholder("N=CLASS"),
    ] = ()
    """The class that a pixel value stands for in PNG or TIFF masks, as in 2=cancer. The class
    'ignore' is left out. It can be repeated."""
    masks: Annotated[Path | None, Heading.ANNOTATIONS] = None
    """A folder of annotations that correct the tissue masks. The class 'tissue' adds a region, and
    'ignore' removes one."""
    retile: Annotated[bool, Usage(inherited=False)] = False
    """Tile and encode again the slides that an earlier release has tiled."""

    @field_validator("annotation_value")
    @classmethod
    def _are_values(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        classes: dict[int, str] = {}
        for pair in pairs:
            match = re.fullmatch(r"\s*(\d{1,9})\s*=\s*([^=,]*[^=,\s])\s*", pair)
            if not match or int(match[1]) in classes:
                raise ValueError(
                    "name each number once, each in an option of its own, as in 2=cancer"
                )
            name = match[2]
            classes[int(match[1])] = "ignore" if name.lower() == "ignore" else name
        return tuple(f"{number}={name}" for number, name in classes.items())


class EncodingSettings(_Group):
    """How patches become features."""

    default_heading = Heading.ENCODING
    default_usage = Usage(_ENCODING | {"doctor"}, in_result="never")

    encoder: str = DEFAULT_ENCODER
    """The patch encoder: a preset (see 'patchlight encoders'), a timm model, hf-hub:REPO, a path to
    weights, or MODULE:FUNCTION."""
    slide_encoder: Annotated[str | None, Usage(in_result="unless default")] = None
    """Also store one vector for each slide, from titan, prism or MODULE:FUNCTION. titan and prism
    set --encoder, --mpp and --patch-size."""
    trust_remote_code: Annotated[bool, Usage(inherited=False, stored=False)] = False
    """Allow titan or prism to run its authors' code. This is never stored, so give it each time."""
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    """The encoder's arithmetic. auto is float16 on a GPU and float32 on a CPU. int8 is the fastest
    on recent CPUs, but its features cannot be mixed with others."""
    store: Literal["float32", "float16"] = "float32"
    """The data type of stored features. float16 halves their size."""
    colour: Annotated[Literal["as-scanned", "icc"], Usage(_EXTRACTING)] = "as-scanned"
    """With icc, a slide that has a colour profile is converted to sRGB."""
    stain: Annotated[Literal["none", "macenko"], Usage(_EXTRACTING)] = "none"
    """With macenko, each slide's stain is normalised to one reference."""
    views: Annotated[int, Field(ge=0, le=16), Usage(_EXTRACTING)] = 0
    """Stain augmentation: also store the features of this many randomly restained copies, for
    training to draw from."""
    format: Literal["h5", "zarr"] = "h5"
    """The file format of stored features."""

    @field_validator("slide_encoder")
    @classmethod
    def _is_a_slide_encoder(cls, name: str | None) -> str | None:
        if name:
            SlideEncoderName.parse(name)
        return name or None


class ImportSettings(_Group):
    """What stored features do not say about themselves."""

    default_heading = Heading.STORED_FEATURES
    default_usage = Usage(_APPLYING_A_MODEL | _EXPLORING | _FROM_FEATURES, in_result="never")

    slide_folder: Annotated[Path | None, Usage(inherited=False)] = None
    """The folder of the slides, if they have moved or another tool made the features."""
    footprint_px: Annotated[int, Field(ge=1)] | None = None
    """The side of a patch in level-0 pixels, if another tool's feature files do not state it."""


class TrainingSettings(_Group):
    """Which model is trained, on which folds, and how."""

    default_heading = Heading.TRAINING
    default_usage = Usage(_TRAINING, in_result="unless default")

    task: Annotated[TaskName, Heading.MODEL] = "classification"
    """The kind of target to predict."""
    model: Annotated[str, Usage(_RUN | {"train"}, in_result="always"), Heading.MODEL] = Field(
        default=DEFAULT_MODEL,
        description=f"The MIL model: {', '.join(MODELS)}, or your own as MODULE:CLASS.",
    )
    covariate: Annotated[Columns, Heading.MODEL] = ()
    """A clinical column, such as age, to combine with the image. It can be repeated."""
    sensitivity: Annotated[Probability | None, _OF_THRESHOLD, Heading.THRESHOLD] = None
    """Set the threshold for this sensitivity on held-out cases, such as 0.95."""
    specificity: Annotated[Probability | None, _OF_THRESHOLD, Heading.THRESHOLD] = None
    """Set the threshold for this specificity on held-out cases."""
    threshold: Annotated[Probability | None, _OF_THRESHOLD, Heading.THRESHOLD] = None
    """Predict positive at this probability or above."""
    background: Annotated[str | None, Usage(in_result="always"), Heading.MODEL] = None
    """The class whose slides contain no lesion, such as normal. Give 'none' if there is no such
    class, as with subtypes. By default it is inferred from the class names."""
    annotations: Annotated[Path | None, Usage(_RUN | {"train"}), Heading.ANNOTATIONS] = None
    """A folder of annotated regions, such as reviews/, to learn from as well as the slide
    labels."""
    position: Annotated[
        Literal["none", "weights", "predictor", "both"], Usage(in_result="always"), Heading.MODEL
    ] = "none"
    """Which part of the model is given each patch's position."""
    neighbours: Annotated[bool, Usage(in_result="always"), Heading.MODEL] = False
    """Let neighbouring patches affect a patch's weight, but not its probability."""
    folds: Annotated[int, Field(ge=2, le=100), Usage(in_result="always"), Heading.FOLDS] = 5
    """The number of cross-validation folds. A patient's slides stay in one fold."""
    fold_column: Annotated[Column, Usage(in_result="always"), Heading.FOLDS] = None
    """The column with your own folds, or with train, val and test."""
    splits: Annotated[Path | None, Usage(in_result="always"), Heading.FOLDS] = None
    """A folder of CLAM's split files, or one of them."""
    site: Annotated[
        Column, Usage(_TRAINING | _EXPLORING | {"evaluate"}, in_result="always"), Heading.RESULTS
    ] = None
    """The column of hospitals or scanners, for results by site, or 'none'. By default it is a
    column named like site, centre or hospital, or the site code in TCGA barcodes."""
    folds_by_site: Annotated[bool, Usage(in_result="always"), Heading.FOLDS] = False
    """Keep all slides of a site in one fold."""
    seed: Annotated[
        int,
        Field(ge=0, lt=2**31),
        Usage(_TRAINING | {"explore"}, in_result="always"),
        Heading.FOLDS,
    ] = 0
    """The random seed of training, or of the patches that 'explore' samples."""
    fold_seed: Annotated[int | None, Field(ge=0, lt=2**31), Heading.FOLDS] = None
    """The random seed that assigns patients to folds. By default it is --seed."""
    seeds: Annotated[
        int,
        Field(ge=1, le=100),
        Usage({"benchmark"}, in_result="never", stored=False),
        Heading.FOLDS,
    ] = 3
    """How many times each model is trained, with seeds counting up from --seed. The folds stay the
    same."""
    epochs: Annotated[int, Field(ge=1)] | None = None
    """The maximum number of epochs. By default 25, or as in a baseline's paper. Each of the
    lesion detector's networks runs a quarter of them, or half in a small cohort."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    """The optimiser's learning rate. By default 0.001, or 0.004 in the lesion detector, or as in a
    baseline's paper."""
    weight_decay: Annotated[float, Field(ge=0, le=100)] | None = None
    """The optimiser's weight decay. By default 1, or 2.5 in the lesion detector, or as in a
    baseline's paper."""
    dropout: Annotated[float, Field(ge=0, le=0.9)] | None = None
    """The dropout rate of the hidden layer. By default the model's own."""
    width: Annotated[int, Field(ge=4, le=8192, multiple_of=4)] | None = None
    """The size of the model's hidden layers. By default the model's own, from 16 to 512."""
    tune: Annotated[tuple[str, ...], BeforeValidator(_as_grid), Placeholder("NAME=V1,V2")] = ()
    """Try these values of dropout, weight-decay, learning-rate, width or epochs. The best is chosen
    inside each fold's training part. Repeat it to try every combination."""
    tensorboard: Annotated[bool, Usage(in_result="never", inherited=False)] = False
    """Write each epoch's losses to tensorboard/ while training."""
    coverage: Annotated[
        float, Field(ge=0.5, le=0.999), Usage(in_result="always"), Heading.RESULTS
    ] = 0.9
    """How often a prediction set, or a predicted value's interval, should contain the truth."""

    @field_validator("model", mode="before")
    @classmethod
    def _are_models(cls, given: object) -> str:
        """Several models, which only `benchmark` takes, are kept as one text with commas."""
        text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
        names = [name.strip() for name in text.split(",")]
        names = [name if is_own_code(name) else name.lower() for name in names]
        if not all(name in MODELS or is_own_code(name) for name in names):
            raise ValueError(f"choose from {', '.join(MODELS)}, or give MODULE:CLASS")
        return ",".join(dict.fromkeys(names))

    @field_validator("tune")
    @classmethod
    def _is_a_grid(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        grid = _typed_grid(given)
        for name, values in grid.items():
            if len(values) < 2:
                raise ValueError(f"give two or more values of {name}, with commas between them")
        if math.prod(len(values) for values in grid.values()) > tuning.MOST_CANDIDATES:
            raise ValueError(f"that is over {tuning.MOST_CANDIDATES} combinations")
        return tuple(f"{name}={','.join(map(str, grid[name]))}" for name in sorted(grid))


def _typed_grid(tune: tuple[str, ...]) -> dict[str, list[int | float]]:
    """The values of --tune, each read and checked as its own setting would be."""
    grid = {}
    for name, texts in tuning.parse_grid(tune).items():
        values = []
        for text in texts:
            try:
                values.append(getattr(TrainingSettings.model_validate({name: text}), name))
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input", f"{name} is {text}, and")
                raise ValueError(reason) from None
        grid[name] = list(dict.fromkeys(values))
    return grid


class ResultSettings(_Group):
    """What is reported and drawn."""

    default_heading = Heading.RESULTS
    default_usage = Usage(_TRAINING | {"evaluate"}, in_result="never")

    positive: Annotated[
        str | None, Usage(_TRAINING | _APPLYING_A_MODEL | {"evaluate", "compare"})
    ] = None
    """The positive class, which heatmaps show and metrics refer to."""
    by: Annotated[Columns, Usage(_TRAINING | _EXPLORING | {"evaluate"})] = ()
    """A column to report subgroups by, or to explore. It can be repeated, and adding one needs no
    new training."""
    horizon: Annotated[
        Several,
        Usage(_TRAINING | {"predict", "evaluate"}, in_result="unless default"),
        Heading.SURVIVAL,
        Placeholder("TIME"),
    ] = ()
    """Give absolute risks at this time, such as 3y, 18m or 90d. It can be repeated."""
    prevalence: Annotated[
        Probability | None, Usage(_TRAINING | {"calibrate", "evaluate"}), Heading.THRESHOLD
    ] = None
    """The fraction of cases that are positive where the model will be used. The report gives
    predictive values for it, and 'calibrate' adjusts the probabilities to it."""
    heatmaps: Annotated[
        Literal["all", "none"], Usage(_RUN | {"train", "predict"}, inherited=False)
    ] = "all"
    """With none, the patch scores are stored and nothing is drawn. 'view' and 'export' can draw
    from them later."""
    model_class: Annotated[
        str | None,
        Usage(_APPLYING_A_MODEL | {"submit"}, inherited=False),
        Heading.MODEL,
        Placeholder("MODULE:CLASS"),
    ] = None
    """The class of a model of your own. It must be named again, because a model's folder never
    imports code."""
    annotation_class: Annotated[Several, Heading.ANNOTATIONS] = ()
    """The annotation class that outlines positive tissue, if it is not named like the label. It can
    be repeated."""
    overwrite: Annotated[
        bool, Usage(_TRAINING | _APPLYING_A_MODEL, inherited=False, stored=False)
    ] = False
    """Replace a different result in the output folder, and keep the features. In 'predict', also
    let a new scan replace an earlier one of the same name."""

    @field_validator("horizon")
    @classmethod
    def _are_horizons(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        pattern = r"(\d{1,6}(?:\.\d+)?) ?(d|m|y|days?|months?|years?)"
        horizons = []
        for text in given:
            match = re.fullmatch(pattern, text.strip().lower())
            if not match or float(match[1]) == 0:
                raise ValueError("write one number with its unit each time, as in 3y, 18m or 90d")
            number, unit = match.groups()
            horizons.append(f"{float(number):g}{unit[0]}")
        return tuple(dict.fromkeys(horizons))


class ExploringSettings(_Group):
    """What `explore` and `similar` look for."""

    default_heading = Heading.EXPLORING
    default_usage = Usage(_EXPLORING, in_result="never")

    clusters: Annotated[int | None, Field(ge=2, le=40), Usage({"explore"})] = None
    """How many tissue types to find. By default 12, or fewer in a tiny cohort."""
    at: Annotated[str | None, Usage({"similar"}), Placeholder("X,Y")] = None
    """Look for patches like the one at this point, in level-0 pixels, and not for whole slides."""
    top: Annotated[int, Field(ge=1, le=500), Usage({"similar"})] = 12
    """How many similar slides or patches to list."""

    @field_validator("at", mode="before")
    @classmethod
    def _is_a_place(cls, given: object) -> str | None:
        if given is None:
            return None
        if isinstance(given, Iterable) and not isinstance(given, str):
            text = ",".join(str(part) for part in given)
        else:
            text = str(given)
        number = r"\s*(-?\d{1,10}(?:\.\d+)?)\s*"
        match = re.fullmatch(rf"\(?{number},{number}\)?", text)
        if not match:
            raise ValueError("write X,Y in level-0 pixels, such as 10400,5200")
        return f"{match[1]},{match[2]}"

    @property
    def place(self) -> tuple[float, ...] | None:
        """The coordinates that --at gives."""
        if not self.at:
            return None
        return tuple(float(coordinate) for coordinate in self.at.split(","))


class MachineSettings(_Group):
    """Where the work runs."""

    default_heading = Heading.MACHINE
    default_usage = Usage(_ENCODING | {"doctor"}, in_result="never")

    device: Annotated[str, Usage(_ENCODING | _FROM_FEATURES | {"doctor"}, inherited=False)] = "auto"
    """auto, cpu, cuda (every GPU) or cuda:N."""
    workers: Annotated[
        int | None,
        Field(ge=1, le=1024),
        Usage(_TILING | _EXPLORING | _FROM_FEATURES | {"doctor"}, inherited=False),
    ] = None
    """How many CPUs to use. By default, all that are available to the job."""
    engine: Annotated[Literal["local", "ray"], Usage(inherited=False)] = "local"
    """Where slides are encoded: on this machine, or on the Ray cluster at RAY_ADDRESS."""
    shard: Annotated[
        str | None, Usage({"extract", "predict"}, inherited=False, stored=False), Placeholder("I/N")
    ] = None
    """Process only part I of N parts of the cohort, counting from 0."""
    slide_timeout: Annotated[float, Field(gt=0, le=1e6), Usage(_TILING)] = 900.0
    """Give up on a slide after this many seconds without progress."""

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("choose auto, cpu, cuda or cuda:N")
        return device

    @field_validator("shard")
    @classmethod
    def _is_a_shard(cls, shard: str | None) -> str | None:
        if shard is None:
            return None
        match = re.fullmatch(r"(\d+)/(\d{1,5})", shard)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError("write I/N with I from 0 to N-1, such as 0/4")
        return shard


_TIME_EXAMPLES = "4:00:00 for four hours, or 2-00:00:00 for two days"


def _written(pattern: str, examples: str) -> AfterValidator:
    """Require a value in Slurm's own notation, which can stand in a script as it is."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"write it as Slurm does, with no spaces, such as {examples}")
        return text

    return AfterValidator(check)


class SlurmSettings(_Group):
    """What `submit` asks of the cluster."""

    default_heading = Heading.SLURM
    default_usage = Usage({"submit"}, in_result="never")

    shards: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """The number of tasks in the job array. By default one for every 50 slides, and at most 500."""
    partition: Annotated[str, _written(r"[\w.,-]+", "gpu or gpu,long")] | None = None
    """The Slurm partition."""
    account: Annotated[str, _written(r"[\w.@-]+", "my-lab")] | None = None
    """The Slurm account."""
    qos: Annotated[str, _written(r"[\w.-]+", "normal")] | None = None
    """The Slurm quality of service."""
    constraint: Annotated[str, _written(r"[\w.,:&|*()\[\]-]+", "a100|h100")] | None = None
    """Features that the nodes must have, such as a100|h100."""
    gpu_type: Annotated[str, _written(r"[\w.-]+", "a100")] | None = None
    """The kind of GPU, as the cluster names it."""
    throttle: Annotated[int, Field(ge=1)] | None = None
    """The maximum number of tasks that run at once."""
    sbatch: Annotated[Several, Usage(inherited=False), Placeholder("OPTION")] = ()
    """Another option for sbatch, without its dashes, such as mail-type=END. It can be repeated."""
    gpus: Annotated[int, Field(ge=0, le=64)] = 1
    """GPUs for each task."""
    cpus: Annotated[int, Field(ge=1, le=1024)] = 8
    """CPUs for each task."""
    memory: Annotated[str, _written(r"\d+[KMGT]?", "16G or 500M"), Placeholder("SIZE")] = "16G"
    """Memory for each task."""
    time: Annotated[
        str, _written(r"(\d+-)?\d+(:\d\d){0,2}", _TIME_EXAMPLES), Placeholder("TIME")
    ] = "4:00:00"
    """The time limit of each task. A task that reaches it is queued again, and continues."""
    image: Path | None = None
    """An Apptainer image to run in."""

    @field_validator("sbatch")
    @classmethod
    def _are_sbatch_options(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        options = tuple(option.strip().removeprefix("--") for option in given)
        for option in options:
            if not (re.fullmatch(r"[a-z][a-z-]+(=.*)?", option) and option.isprintable()):
                raise ValueError("write one long option each time, as in mail-type=END")
            if option.partition("=")[0] in ("array", "chdir", "wrap", "no-requeue"):
                raise ValueError("the jobs rely on their own; for the array, see --throttle")
        return options


class Settings(
    SlurmSettings,
    MachineSettings,
    ExploringSettings,
    ResultSettings,
    TrainingSettings,
    ImportSettings,
    EncodingSettings,
    TilingSettings,
    TableSettings,
):
    """The settings of all stages, so that one YAML file can serve every command."""

    @field_serializer("target", "roi_class", "annotation_class")
    def _bare_if_single(self, values: tuple[str, ...]) -> object:
        if len(values) > 1:
            return list(values)
        return values[0] if values else None

    def pixels(self) -> dict[str, Any]:
        """The part of the feature recipe that does not depend on the encoder."""
        precision = "int8" if self.precision == "int8" else "floating-point"
        pixels = self.model_dump(include={"mpp", "patch_size", "colour", "stain"})
        return pixels | {"precision": precision}

    def model_options(self) -> dict[str, Any]:
        """The settings that are passed to the MIL model's class, unless at their defaults."""
        if not find_record(self.model).has_epochs:
            return {}
        names = {"position", "neighbours", *tuning.NETWORK_SETTINGS}
        return self.model_dump(include=names, exclude_defaults=True)

    def schedule(self, kind: str) -> Schedule:
        """How a kind of model is trained: by its own recipe, but for the given settings."""
        given = self.model_dump(include={*tuning.SCHEDULE_SETTINGS}, exclude_none=True)
        return replace(find_record(kind).schedule, **given)

    def candidates(self) -> list[tuning.Candidate]:
        """Each combination of the values of --tune."""
        grid = _typed_grid(self.tune) if find_record(self.model).has_epochs else {}
        return tuning.candidates(grid)

    @property
    def seed_of_folds(self) -> int:
        return self.seed if self.fold_seed is None else self.fold_seed

    @property
    def local_device(self) -> str:
        """The device on this machine. With Ray, `device` is the cluster's, and may be absent."""
        return "auto" if self.engine == "ray" and self.device != "cpu" else self.device

    @property
    def draws_heatmaps(self) -> bool:
        return self.heatmaps == "all"

    @property
    def needs_positions(self) -> bool:
        return self.neighbours or self.position != "none"


# Everything below is derived from the fields.
_GROUPS: tuple[type[_Group], ...] = Settings.__bases__[::-1]
_GROUP_OF = {name: group for group in _GROUPS for name in group.model_fields}
_Kind = TypeVar("_Kind")


def _annotation_of(name: str, kind: type[_Kind]) -> _Kind | None:
    """What a field's `Annotated` holds of this kind."""
    for annotation in Settings.model_fields[name].metadata:
        if isinstance(annotation, kind):
            return annotation
    return None


def heading_of(name: str) -> Heading:
    return _annotation_of(name, Heading) or _GROUP_OF[name].default_heading


def placeholder_of(name: str) -> str | None:
    placeholder = _annotation_of(name, Placeholder)
    return placeholder.text if placeholder else None


def _usage_of(name: str) -> Usage:
    """A field's own `Usage`, completed with its group's."""
    group = _GROUP_OF[name]
    usage = _annotation_of(name, Usage) or Usage()
    return replace(
        usage,
        commands=usage.commands or group.default_usage.commands,
        in_result=usage.in_result or group.default_usage.in_result,
    )


def _is_path(name: str) -> bool:
    annotation = Settings.model_fields[name].annotation
    return annotation is Path or Path in get_args(annotation)


_USAGES = {name: _usage_of(name) for name in _GROUP_OF}
PATHS = {name for name in _USAGES if _is_path(name)}
NOT_INHERITED = {name for name, usage in _USAGES.items() if not usage.inherited}
NOT_STORED = {name for name, usage in _USAGES.items() if not usage.stored}
ALWAYS_IN_RESULT = {name for name, usage in _USAGES.items() if usage.in_result == "always"}
IN_RESULT_UNLESS_DEFAULT = {
    name for name, usage in _USAGES.items() if usage.in_result == "unless default"
}


def settings_taken_by(command: str) -> list[str]:
    """The names of a command's settings, in the order of their fields."""
    return [name for name, usage in _USAGES.items() if command in (usage.commands or ())]


def setting_parameters(command: str) -> list[inspect.Parameter]:
    """A command's settings as keyword parameters, with their types and defaults.

    The types are without their limits. `Settings` checks those, so that a flag, a keyword and a
    YAML key get the same message.
    """
    types = _plain_types()
    return [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=Settings.model_fields[name].default,
            annotation=types[name],
        )
        for name in settings_taken_by(command)
    ]


@cache
def _plain_types() -> dict[str, Any]:
    return get_type_hints(Settings)
