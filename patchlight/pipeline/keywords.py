"""Which settings each command takes, as keywords and as flags. `Settings` says what they mean."""

from collections.abc import Sequence
from os import PathLike
from typing import Literal, TypedDict

from patchlight.cohort.tables import DataFrame
from patchlight.settings import TaskName, TimeUnit

AnyPath = str | PathLike[str]
AnyTable = AnyPath | DataFrame
ExportForm = Literal[
    "png", "ome-tiff", "scores-tiff", "geojson", "table", "patches", "json", "dicom", "share"
]
Several = str | Sequence[str]
Place = str | Sequence[float]


class _Table(TypedDict, total=False):
    target: Several | None
    event: str | None
    censored: str | None
    follow_up: str | None
    start: str | None
    time_unit: TimeUnit | None
    slide_column: str | None
    patient_column: str | None
    patient_pattern: str | None
    sheet: str | None
    slide_table: AnyPath | None
    where: Several
    classes: Several
    recode: Several
    missing: Several


class _Tissue(_Table, total=False):
    slide_mpp: float | None
    overlap: float
    min_tissue: float
    keep_ink: bool
    roi: AnyPath | None
    roi_class: Several | None
    annotation_value: Several
    masks: AnyPath | None
    retile: bool
    slide_timeout: float
    workers: int | None


class TileKeywords(_Tissue, total=False):
    mpp: float
    patch_size: int


class EncodeKeywords(TypedDict, total=False):
    encoder: AnyPath
    slide_encoder: str | None
    trust_remote_code: bool
    precision: Literal["auto", "float32", "float16", "bfloat16", "int8"]
    store: Literal["float32", "float16"]
    format: Literal["h5", "zarr"]
    device: str
    workers: int | None
    engine: Literal["local", "ray"]


class _Recipe(TileKeywords, EncodeKeywords, total=False):
    colour: Literal["as-scanned", "icc"]
    stain: Literal["none", "macenko"]
    views: int


class ExtractKeywords(_Recipe, total=False):
    shard: str | None
    only_listed: bool


class _Import(TypedDict, total=False):
    slide_folder: AnyPath | None
    slide_mpp: float | None
    footprint_px: int | None


class _Result(_Table, total=False):
    positive: str | None
    overwrite: bool
    device: str
    workers: int | None


class _Aim(TypedDict, total=False):
    sensitivity: float | None
    specificity: float | None
    threshold: float | None


class _Figures(TypedDict, total=False):
    site: str | None
    by: Several
    horizon: Several
    prevalence: float | None


class _Training(_Result, _Aim, _Figures, total=False):
    task: TaskName
    covariate: Several
    model: str
    background: str | None
    annotations: AnyPath | None
    annotation_class: Several | None
    annotation_value: Several
    position: Literal["none", "weights", "predictor", "both"]
    neighbours: bool
    folds: int
    fold_column: str | None
    splits: AnyPath | None
    folds_by_site: bool
    seed: int
    epochs: int
    learning_rate: float
    width: int | None
    coverage: float


class TrainKeywords(_Training, _Import, total=False):
    pass


class RunKeywords(_Training, _Recipe, total=False):
    pass


class _NewSlides(_Result, _Import, _Tissue, EncodeKeywords, total=False):
    only_listed: bool
    model_class: str | None


class CalibrateKeywords(_NewSlides, _Aim, total=False):
    prevalence: float | None


class PredictKeywords(_NewSlides, total=False):
    horizon: Several
    shard: str | None


class CompareKeywords(_Table, total=False):
    positive: str | None


class EvaluateKeywords(CompareKeywords, _Figures, total=False):
    annotation_class: Several | None
    annotation_value: Several


class _Exploring(_Import, total=False):
    target: Several | None
    slide_column: str | None
    patient_column: str | None
    patient_pattern: str | None
    sheet: str | None
    slide_table: AnyPath | None
    where: Several
    classes: Several
    recode: Several
    missing: Several
    only_listed: bool
    site: str | None
    by: Several
    workers: int | None


class ExploreKeywords(_Exploring, total=False):
    clusters: int | None
    seed: int


class SimilarKeywords(_Exploring, total=False):
    at: Place | None
    top: int


class SubmitKeywords(RunKeywords, total=False):
    shards: int | None
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    gpu_type: str | None
    throttle: int | None
    sbatch: Several
    gpus: int
    cpus: int
    memory: str
    time: str
    image: AnyPath | None
    model_class: str | None
