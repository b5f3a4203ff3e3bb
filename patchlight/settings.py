"""Every setting, with its default and its limits. The command line's help is made from these."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
)

from patchlight.encoders.catalog import DEFAULT_ENCODER, SlideEncoderName
from patchlight.models.catalog import DEFAULT_MODEL, MODELS, Schedule
from patchlight.own_code import is_own_code


def _as_list(given: object) -> object:
    values = [given] if isinstance(given, str | int | float) else [] if given is None else given
    return [value for value in values if value != ""] if isinstance(values, list | tuple) else given


# An option that can be repeated. One value need not be in a list, and an empty one is none.
Several = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
# As the value of --patient-column or --site, this says that the table has no such column.
NO_COLUMN = "none"
TIME_SETTINGS = ("event", "censored", "follow_up", "start")
AIMS: Final = ("sensitivity", "specificity", "threshold")
Probability = Annotated[float, Field(gt=0, lt=1)]
TimeUnit = Literal["days", "months", "years"]
TaskName = Literal["classification", "regression", "ordinal", "survival", "multilabel"]


class _Group(BaseModel):
    """The settings of one stage. A subclass's docstring is its heading in `--help`."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )


class TableSettings(_Group):
    """Label table"""

    target: Several = ()
    """The table's label column, if it is not called 'label'. In survival it is the time; for
    multilabel, repeat it."""
    event: str | None = None
    """In survival, the table's column that says whether the event happened."""
    censored: str | None = None
    """In place of --event, a column in which 1 or yes means that there was no event."""
    follow_up: str | None = None
    """In survival, the column with the time of those who had no event, if --target lacks it."""
    start: str | None = None
    """In survival, the column of the date from which the dates in --target count, in days."""
    time_unit: TimeUnit | None = None
    """In survival, the unit of the times, if the name of their column does not say it."""
    slide_column: str | None = None
    """The table's slide column, if it is not called slide, slide_id or filename."""
    patient_column: str | None = None
    """The table's patient column, if it has no usual name such as patient, case_id or subject_id;
    or none, if every slide is of another patient."""
    patient_pattern: str | None = None
    """A regular expression whose first group finds the patient in a slide's name, such as
    '(patient_[0-9]+)'."""
    sheet: str | None = None
    """The sheet of an Excel workbook to read, if several would do."""
    slide_table: Path | None = None
    """A table of slides and their patients, if --labels has a row for each patient."""
    where: Several = ()
    """COLUMN=VALUE keeps only such rows. Repeat it for other values, or further columns."""
    classes: Several = ()
    """OLD=NEW renames or merges a label, and OLD= leaves its slides out. It can be repeated."""
    recode: Several = ()
    """COLUMN:OLD=NEW changes a value in one column, and COLUMN:OLD= makes it unknown. It can be
    repeated."""
    missing: Several = ()
    """A value that means unknown in any column, such as -999. It can be repeated."""
    only_listed: bool = False
    """Pass over slides that have no row in the table."""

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
    """Tiling"""

    mpp: Annotated[float, Field(gt=0)] = 0.5
    """Microns per pixel of the patches: 0.5 is 20x."""
    patch_size: Annotated[int, Field(ge=16, le=2048)] = 224
    """The side of a patch in pixels."""
    slide_mpp: Annotated[float, Field(gt=0)] | None = None
    """Microns per pixel of slides that state no believable scale."""
    overlap: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """The share of a patch's side that it has in common with its neighbour."""
    min_tissue: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of a patch that must be tissue. 0 keeps every patch, glass too."""
    keep_ink: bool = False
    """Do not drop what looks like marker pen."""
    roi: Path | None = None
    """A folder of annotations or label masks, named like the slides. Only they are tiled."""
    roi_class: Several = ()
    """Tile only the annotations of this class. It can be repeated."""
    annotation_value: Several = ()
    """NUMBER=CLASS says what a value means, if --annotations or --roi are PNG or TIFF masks. The
    class 'ignore' counts for nothing. It can be repeated."""
    masks: Path | None = None
    """A folder of annotations that correct some slides' masks: 'tissue' adds, 'ignore' removes."""
    retile: bool = False
    """Find the tissue again, and encode again, in slides that an earlier release has tiled."""

    @field_validator("annotation_value")
    @classmethod
    def _are_values(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        matches = [re.fullmatch(r"\s*(\d{1,9})\s*=\s*([^=,]*[^=,\s])\s*", pair) for pair in pairs]
        named = {int(match[1]): match[2] for match in matches if match}
        if len(named) < len(pairs):
            raise ValueError("name each number once, each in an option of its own, as in 2=cancer")
        return tuple(
            f"{n}={'ignore' if name.lower() == 'ignore' else name}" for n, name in named.items()
        )


class EncodingSettings(_Group):
    """Encoding"""

    encoder: str = DEFAULT_ENCODER
    """A preset (see 'patchlight encoders'), a timm model, hf-hub:REPO, a path to weights, or
    MODULE:FUNCTION."""
    slide_encoder: str | None = None
    """Also store one vector for each slide: titan, prism or MODULE:FUNCTION. A preset chooses the
    encoder, --mpp and --patch-size."""
    trust_remote_code: bool = False
    """Let a slide encoder's preset run its makers' code. No folder remembers this."""
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"] = "auto"
    """What the encoder computes in. auto is float16 on a GPU and float32 on a CPU. On recent CPUs
    int8 is the fastest; its features cannot be mixed with others."""
    store: Literal["float32", "float16"] = "float32"
    """float16 halves the size of the features."""
    colour: Literal["as-scanned", "icc"] = "as-scanned"
    """icc converts to sRGB by the slide's colour profile, where it has one."""
    stain: Literal["none", "macenko"] = "none"
    """macenko brings each slide to one standard stain."""
    views: Annotated[int, Field(ge=0, le=16)] = 0
    """Also store so many randomly restained copies of the features, from which training draws."""
    format: Literal["h5", "zarr"] = "h5"
    """How features are stored."""

    @field_validator("slide_encoder")
    @classmethod
    def _is_a_slide_encoder(cls, name: str | None) -> str | None:
        if name:
            SlideEncoderName.parse(name)
        return name or None


class ImportSettings(_Group):
    """Stored features"""

    slide_folder: Path | None = None
    """Where the slides are, if they have moved or another tool made the features."""
    footprint_px: Annotated[int, Field(ge=1)] | None = None
    """A patch's side in level-0 pixels, for other tools' features that do not state it."""


class TrainingSettings(_Group):
    """Training"""

    task: TaskName = "classification"
    """What is predicted: a class, a number, a grade, the risk of an event, or biomarkers."""
    model: str = Field(
        DEFAULT_MODEL, description=f"One of {', '.join(MODELS)}; or your own, as MODULE:CLASS."
    )
    covariate: Several = ()
    """A clinical column, such as age, to combine with the image. It can be repeated."""
    sensitivity: Probability | None = None
    """Set the threshold so that this share of held-out positives is found, such as 0.95."""
    specificity: Probability | None = None
    """Set the threshold so that this share of held-out negatives is called negative."""
    threshold: Probability | None = None
    """Call a case positive from this probability."""
    background: str | None = None
    """The class whose slides hold no positive patch, such as normal; or none, as for subtypes. By
    default it is told from the classes' names."""
    annotations: Path | None = None
    """A folder of marked regions, such as reviews/, to learn from beside the slides' labels."""
    position: Literal["none", "weights", "predictor", "both"] = "none"
    """Which part of the model sees where a patch lies."""
    neighbours: bool = False
    """Let a patch's neighbours move its weight, never its own probability."""
    folds: Annotated[int, Field(ge=2, le=100)] = 5
    """Cross-validation folds. A patient is never split between them."""
    fold_column: str | None = None
    """The table's column of your own folds, or of train, val and test."""
    splits: Path | None = None
    """A folder of CLAM's split files, or one of them."""
    site: str | None = None
    """The table's hospital or scanner column, for results by site; or none. By default it is a
    column named for a site, centre or hospital, or the code in TCGA barcodes."""
    folds_by_site: bool = False
    """Keep each site whole in one fold."""
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Seeds the folds and the training, or the sample that is explored."""
    epochs: Annotated[int, Field(ge=1)] = Schedule.epochs
    """The most epochs per fold. All but the lesion detector may stop sooner."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = Schedule.learning_rate
    """Of the AdamW optimiser."""
    width: Annotated[int, Field(ge=4, le=8192, multiple_of=4)] | None = None
    """The size of the model's hidden layers. By default 128, or 64 in the lesion detector."""
    coverage: Annotated[float, Field(ge=0.5, le=0.999)] = 0.9
    """How often a prediction set, or a value's interval, should hold the truth."""

    @field_validator("model")
    @classmethod
    def _is_a_model(cls, model: str) -> str:
        if model not in MODELS and not is_own_code(model):
            raise ValueError(f"choose from {', '.join(MODELS)}, or give MODULE:CLASS")
        return model


class ResultSettings(_Group):
    """Results"""

    positive: str | None = None
    """The class that is drawn and scored."""
    by: Several = ()
    """A column of the table, for results by subgroup or to be explored. It can be repeated, and
    needs no training."""
    horizon: Several = ()
    """In survival, a time such as 3y, 18m or 90d at which to give absolute risks. It can be
    repeated."""
    prevalence: Probability | None = None
    """The share of cases that are positive where the model is used. A report gives predictive
    values and tests saved at it, and 'calibrate' sets the probabilities for it."""
    model_class: str | None = None
    """MODULE:CLASS, again, for a model of your own. A model's folder never imports code."""
    annotation_class: Several = ()
    """The annotations' class that marks positive tissue, if not the label. It can be repeated."""
    overwrite: bool = False
    """Replace the different result that the output folder holds; features are kept. In predict,
    also let a new scan replace the result of an earlier one with its name."""

    @field_validator("horizon")
    @classmethod
    def _are_horizons(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        pattern = r"(\d{1,6}(?:\.\d+)?) ?(d|m|y|days?|months?|years?)"
        matches = [re.fullmatch(pattern, horizon.strip().lower()) for horizon in given]
        if not all(match and float(match[1]) for match in matches):
            raise ValueError("write one number with its unit each time, as in 3y, 18m or 90d")
        return tuple(dict.fromkeys(f"{float(m[1]):g}{m[2][0]}" for m in matches if m))


class ExploringSettings(_Group):
    """Exploring"""

    clusters: Annotated[int, Field(ge=2, le=40)] | None = None
    """How many tissue types to tell apart. By default 12, or fewer in a tiny cohort."""
    at: str | None = None
    """X,Y in level-0 pixels: look for patches like the one there, and not for whole slides."""
    top: Annotated[int, Field(ge=1, le=500)] = 12
    """How many similar slides or patches to list."""

    @field_validator("at", mode="before")
    @classmethod
    def _is_a_place(cls, given: object) -> str | None:
        if given is None:
            return None
        parts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        number = r"\s*(-?\d{1,10}(?:\.\d+)?)\s*"
        if not (match := re.fullmatch(rf"\(?{number},{number}\)?", ",".join(map(str, parts)))):
            raise ValueError("write X,Y in level-0 pixels, such as 10400,5200")
        return f"{match[1]},{match[2]}"

    @property
    def place(self) -> tuple[float, ...] | None:
        return tuple(map(float, self.at.split(","))) if self.at else None


class MachineSettings(_Group):
    """Machine"""

    device: str = "auto"
    """auto, cpu, cuda (every GPU) or cuda:N."""
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many CPUs to use. By default, all that this job was given."""
    engine: Literal["local", "ray"] = "local"
    """Where slides are encoded: on this machine, or on the Ray cluster at RAY_ADDRESS."""
    shard: str | None = None
    """I/N does the Ith of N parts of the cohort, counting from 0."""
    slide_timeout: Annotated[float, Field(gt=0, le=1e6)] = 900.0
    """Seconds without progress after which a slide's reader is taken to hang."""

    @field_validator("device")
    @classmethod
    def _is_a_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
            raise ValueError("choose auto, cpu, cuda or cuda:N")
        return device

    @field_validator("shard")
    @classmethod
    def _is_a_shard(cls, shard: str | None) -> str | None:
        match = re.fullmatch(r"(\d+)/(\d{1,5})", "0/1" if shard is None else shard)
        if not match or int(match[1]) >= int(match[2]):
            raise ValueError("write I/N with I from 0 to N-1, such as 0/4")
        return shard


class SlurmSettings(_Group):
    """Slurm"""

    shards: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Tasks in the job array. By default one for every 50 slides, and at most 500."""
    partition: Annotated[str, Field(pattern=r"^[\w.,-]+$")] | None = None
    """The Slurm partition."""
    account: Annotated[str, Field(pattern=r"^[\w.@-]+$")] | None = None
    """The Slurm account."""
    qos: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The Slurm quality of service."""
    constraint: Annotated[str, Field(pattern=r"^[\w.,:&|*()\[\]-]+$")] | None = None
    """Features that the nodes must have, such as a100|h100."""
    gpu_type: Annotated[str, Field(pattern=r"^[\w.-]+$")] | None = None
    """The kind of GPU, as the cluster names it."""
    throttle: Annotated[int, Field(ge=1)] | None = None
    """The most tasks of the array that run at once."""
    sbatch: Several = ()
    """Another option for sbatch, without its dashes, such as mail-type=END. It can be repeated."""
    gpus: Annotated[int, Field(ge=0, le=64)] = 1
    """GPUs for each task."""
    cpus: Annotated[int, Field(ge=1, le=1024)] = 8
    """CPUs for each task."""
    memory: Annotated[str, Field(pattern=r"^\d+[KMGT]?$")] = "16G"
    """Memory for each task."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d\d){0,2}$")] = "4:00:00"
    """Time limit of each task. One that reaches it is queued again and goes on."""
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
        return list(values) if len(values) > 1 else next(iter(values), None)

    def pixels(self) -> dict[str, Any]:
        """The part of the recipe that is not the encoder's."""
        precision = "int8" if self.precision == "int8" else "floating-point"
        pixels = self.model_dump(include={"mpp", "patch_size", "colour", "stain"})
        return pixels | {"precision": precision}

    def model_options(self) -> dict[str, Any]:
        return self.model_dump(include={"position", "neighbours", "width"}, exclude_defaults=True)

    @property
    def local_device(self) -> str:
        """With Ray, `device` is the cluster's, and the machine that calls it may have no GPU."""
        return "auto" if self.engine == "ray" and self.device != "cpu" else self.device

    @property
    def needs_positions(self) -> bool:
        return self.neighbours or self.position != "none"


GROUPS: tuple[type[_Group], ...] = Settings.__bases__[::-1]
