"""A result's metrics, of which metrics.json and compare.json are the serialised form.

docs/metrics.md says what each field means. A field that was never set is left out of the file.
"""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_serializer, model_validator

from patchlight.atomic import write_text
from patchlight.cautions import Caution, CautionKind, most_serious_first
from patchlight.store.drift import Drift
from patchlight.store.folder import OutputFolder
from patchlight.store.records import Record, load_record

Level = Literal["patient", "slide"]
MetricsKind = Literal["cross-validation", "prediction", "evaluation", "comparison"]
Interval = tuple[float, float]
Columns = list[list[float]]
"""A curve as its x values, followed by one or more lists of y values."""


class Section(Record):
    """A part of the metrics. `a | b` has the fields that either has set, as with dicts."""

    def __or__(self, other: Self) -> Self:
        return self.model_copy(update={key: getattr(other, key) for key in other.model_fields_set})

    def having(self, **fields: Any) -> Self:
        """A copy with these fields set."""
        return self.model_copy(update=fields)

    def without(self, *keys: str) -> Self:
        """A copy in which these fields are not set."""
        return type(self)(**{key: getattr(self, key) for key in self.model_fields_set - {*keys}})

    def document(self) -> dict[str, Any]:
        """The fields that are set, as JSON values."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(self.document(), indent=1, allow_nan=False) + "\n")


class _Measured(Section):
    """Measures by key, which the file has beside the other fields. None means not defined."""

    n: int
    measures: dict[str, float | None]
    intervals: dict[str, Interval] = {}

    @model_validator(mode="before")
    @classmethod
    def _gather_measures(cls, values: dict[str, Any]) -> dict[str, Any]:
        measures = {key: value for key, value in values.items() if key not in cls.model_fields}
        return {"measures": measures} | values

    @model_serializer(mode="wrap")
    def _flatten_measures(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        values = dump(self)
        return {"n": self.n} | values.pop("measures", {}) | values


class _OfMainMeasure(Section):
    """A section whose keys in the file hold the main measure's key, as `fold_auroc` does.

    `KEYS` gives the file's key for each such field, with {} in place of the measure.
    """

    KEYS: ClassVar[dict[str, str]]
    measure: str = Field(default="", exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _by_field(cls, values: dict[str, Any]) -> dict[str, Any]:
        fields = dict(values)
        for field, pattern in cls.KEYS.items():
            for key, value in values.items():
                if match := re.fullmatch(pattern.format("(.+)"), key):
                    fields[field] = value
                    fields["measure"] = match[1]
        return fields

    @model_serializer(mode="wrap")
    def _by_key(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        keys = {field: pattern.format(self.measure) for field, pattern in self.KEYS.items()}
        return {keys.get(field, field): value for field, value in dump(self).items()}


class SurvivalCurve(Section):
    """A Kaplan-Meier curve with its 95% band, its numbers at risk and its censoring times."""

    time: list[float]
    survival: list[float]
    lower: list[float]
    upper: list[float]
    at_risk: list[int]
    censored: list[float] = []


class Curves(Section):
    """What the report draws. Each task has some, and the dicts are by class or group."""

    roc: dict[str, Columns] = {}
    roc_thresholds: dict[str, list[float]] = {}
    roc_band: dict[str, Columns] = {}
    auroc: dict[str, float] = {}
    precision_recall: dict[str, Columns] = {}
    reliability: tuple[list[float], list[float], list[int]] | None = None
    net_benefit: Columns = []
    risk_calibration: Columns = []
    times_in_a_year: float | None = None
    kaplan_meier: dict[str, SurvivalCurve] = {}
    at_risk_times: list[float] = []
    time_dependent_auroc: Columns = []
    predicted_against_true: Columns = []
    score_by_grade: dict[str, list[float]] = {}


class Performance(_Measured):
    """How well some patients or slides were predicted."""

    events: int | None = None
    labels: dict[str, int] = {}
    prevalence: dict[str, float] = {}
    mean_probability: dict[str, float] = {}
    confusion: dict[str, dict[str, int]] = {}
    targets: dict[str, "Performance"] = {}
    horizons: dict[str, "Performance"] = {}
    curves: Curves = Curves()


class Effect(Section):
    """One line of a regression on `outcome`."""

    outcome: str
    term: str
    estimate: float
    interval: Interval
    p_value: float


class Adjusted(_Measured):
    """A regression on some columns of the table and the image's score, in the scored patients."""

    columns: list[str]
    events: int | None = None
    effects: list[Effect] = []
    why_not: str = ""


class Difference(Section):
    """A paired difference in one measure, with its 95% interval and p-value."""

    difference: float
    interval: Interval
    p_value: float


class Subgroups(Section):
    level: Level
    groups: dict[str, Performance]


class Sites(_OfMainMeasure):
    """The main measure of the site alone, and of mean pooling with sites mixed and kept apart.

    `within` has the model's measures when only patients of one site are compared. Any other
    grouping that a model can recognise, such as frozen and diagnostic slides, is measured alike.
    """

    KEYS: ClassVar[dict[str, str]] = {
        "alone": "site_alone_{}",
        "mixed": "linear_{}_sites_mixed",
        "apart": "linear_{}_sites_apart",
    }
    column: str
    folds_keep_sites_whole: bool = False
    predicts_label: bool = False
    alone: float | None = None
    mixed: float | None = None
    apart: float | None = None
    within: Performance | None = None
    per_site: dict[str, Performance] = {}
    targets: dict[str, "Sites"] = {}
    why_not_apart: str = ""


class FalsePatches(Section):
    """The numbers of hot patches in negative slides."""

    median: float
    mean: float
    most: int
    by_slide: dict[str, int]


class LesionCounts(Section):
    """Lesions against annotations, with the sensitivity at each rate of false lesions."""

    annotated: int
    found: int
    false: int
    false_per_slide: list[int | float]
    sensitivity: list[float] | None


class AreaError(Section):
    """The mean absolute difference between a slide's hot area and its annotated area."""

    slides: int
    mean_error_mm2: float | None
    mean_error_of_share: float


class PatchMetrics(Section):
    """How well the patches explain the model and, if `ranked_by` is set, match annotations."""

    aopcr: float | None = None
    aopcr_slides: int = 0
    n: int = 0
    positives: int = 0
    slides: int = 0
    where: tuple[str, ...] = ()
    unannotated_positive_slides: list[str] = []
    unreadable_annotations: list[str] = []
    annotated_background_slides: list[str] = []
    notes: list[str] = []
    of_class: str = Field(default="", validation_alias="class", serialization_alias="class")
    ranked_by: str = ""
    average_precision: float | None = None
    average_precision_within_slides: float | None = None
    auroc: float | None = None
    dice: float | None = None
    false_patches: FalsePatches | None = None
    froc: float | None = None
    lesions: LesionCounts | None = None
    area: AreaError | None = None


class MapsOf(Section):
    """Some slides' maps: their mean share of hot patches, and the share that raise an alarm."""

    slides: int
    hot_share: float
    with_findings: float


class MapCheck(Section):
    """Held-out background slides' maps against the other slides'."""

    background: MapsOf
    others: MapsOf
    tells_apart: bool


class AnnotationCounts(Section):
    """`left_out` has the slides whose annotations were not used, by the reason."""

    slides: int
    patches: dict[str, int]
    notes: list[str]
    left_out: dict[str, list[str]] = {}


class ValueRead(Section):
    """A value as the label table has it, or a range of values, and what it was taken for."""

    value: str
    slides: int
    patients: int
    taken_for: str


class ColumnRead(Section):
    column: str
    values: list[ValueRead]
    cautions: tuple[str, ...] = ()  # Only in the files of earlier releases.


class LeftOut(Section):
    slide: str
    row: int | None
    status: str
    reason: str


class Flow(Section):
    """How many slides have each status, and why slides were left out."""

    counts: dict[str, int]
    reasons: list[LeftOut]


class _OfTask(Section):
    """What metrics.json and compare.json share."""

    format_version: int = 1
    kind: MetricsKind = "prediction"
    task: str = "classification"
    classes: tuple[str, ...] = ()
    positive: str | None = None
    cautions: list[str] = []
    caution_codes: list[str] = []
    has_patients: bool = True

    @property
    def unit(self) -> Level:
        """What a report counts: it speaks of patients only if it knows them."""
        return "patient" if self.has_patients else "slide"

    def cautioned(self, cautions: Iterable[Caution]) -> Self:
        """A copy with these cautions, the most serious first."""
        ordered = most_serious_first(cautions)
        texts = [caution.text for caution in ordered]
        return self.having(cautions=texts, caution_codes=[c.kind.code for c in ordered])


class Metrics(_OfMainMeasure, _OfTask):
    """metrics.json. Predictions that have no labels have no `slide`, and so no figures."""

    KEYS: ClassVar[dict[str, str]] = {
        "by_fold": "fold_{}",
        "pooled": "pooled_{}",
        "validation": "validation_{}",
    }
    model_id: str = ""
    predictions_id: str = ""
    target: str = ""
    endpoint: str = ""
    where: tuple[str, ...] = ()
    renamed_labels: dict[str, list[str]] = {}
    time_unit: str | None = None
    network_share: float = 1.0
    main_level: Level = "slide"
    why_by_slide: str = ""
    patients: int = 0
    patient: Performance | None = None
    slide: Performance | None = None
    patch: PatchMetrics = PatchMetrics()
    by_fold: dict[str, float | None] = {}
    pooled: float | None = None
    validation: float | None = None
    tuned: dict[str, dict[str, int | float]] = {}
    mean_pooling_baseline: dict[Level, Performance] = {}
    against_baseline: dict[str, Difference] = {}
    image_model: Performance | None = None
    clinical_model: Performance | None = None
    added_value: dict[str, Difference] = {}
    at_prevalence: dict[str, Performance] = {}
    characteristics: list[dict[str, str]] = []
    unlike_training_share: float | None = None
    ink_alone_auroc: float | None = None
    map_check: MapCheck | None = None
    doubted_labels: list[str] = []
    marks: AnnotationCounts | None = None
    sites: Sites | None = None
    preparation: Sites | None = None
    are_patients_checked: bool = True
    flow: Flow | None = None
    columns: list[ColumnRead] = []
    subgroups: dict[str, Subgroups] = {}
    adjusted: Adjusted | None = None
    labels_changed_after_call: list[str] = []
    changed_labels: list[str] = []
    changed_covariates: list[str] = []  # Only in the files of earlier releases.
    evaluation: "Metrics | None" = None
    drift: Drift | None = None
    other_endpoints: dict[str, "Metrics"] = {}

    @property
    def evaluations(self) -> list["Metrics"]:
        """The metrics that `evaluate` has added to these, with the latest first."""
        latest = [self.evaluation] if self.evaluation else []
        return [*latest, *self.other_endpoints.values()]

    @property
    def has_false_alarm_rates(self) -> bool:
        """Whether `map_check` could count findings by their rates. If not, weak ones count too."""
        return CautionKind.NO_FALSE_ALARM_RATES.code not in self.caution_codes

    @property
    def confounders(self) -> dict[str, Sites]:
        """The confounders that were measured, by the noun for one of their groups."""
        both = {"site": self.sites, "kind of slide": self.preparation}
        return {noun: groups for noun, groups in both.items() if groups}

    @property
    def levels(self) -> dict[Level, Performance]:
        levels: dict[Level, Performance | None] = {"patient": self.patient, "slide": self.slide}
        return {level: performance for level, performance in levels.items() if performance}

    @property
    def main(self) -> Performance:
        return self.levels[self.main_level]

    @property
    def baseline(self) -> Performance | None:
        return self.mean_pooling_baseline.get(self.main_level)

    @property
    def models(self) -> dict[str, Performance]:
        """Each model's figures at the main level, by its name in the report."""
        others = {
            "Clinical": self.clinical_model,
            "Image": self.image_model,
            "Baseline": self.baseline,
        }
        own = {"Combined" if self.clinical_model else "Model": self.main}
        return own | {name: performance for name, performance in others.items() if performance}


class Pair(Section):
    """The differences between two compared results: the first minus the second."""

    first: str
    second: str
    measures: dict[str, Difference]
    better: str | None = None
    conclusion: str = ""


class Comparison(_OfTask):
    """compare.json."""

    patchlight_version: str
    models: dict[str, str]
    descriptions: dict[str, str] = {}
    covariates: dict[str, tuple[str, ...]] = {}
    level: Level
    slides: int
    patients: int
    left_out: dict[str, list[str]]
    in_training: list[str] = []
    results: dict[str, Performance]
    differences: list[Pair]


class Share(Section):
    yes: int
    n: int
    interval: Interval


class Agreement(Section):
    """One reader's work, and how far it agrees with the model."""

    slides: int
    agrees: Share | None
    agrees_blind: Share | None
    kappa: float | None
    changed_after_call: int
    accepted: int
    rejected: int
    regions: int


class ReaderPair(Section):
    """How far two readers agree on the slides that both have read."""

    readers: tuple[str, str]
    agree: Share | None
    kappa: float | None
    agree_blind: Share | None
    kappa_blind: float | None


def read_metrics(folder: OutputFolder) -> Metrics:
    """The folder's metrics, with no field set if they are missing or damaged."""
    return load_record(Metrics, folder.metrics) or Metrics()


def write_metrics(folder: OutputFolder, metrics: Metrics) -> bool:
    """Write the metrics unless the folder has the same. Returns whether it wrote."""
    # A field that only has its default is not written, so the version is set here.
    metrics = metrics.having(format_version=metrics.format_version)
    is_new = metrics.document() != read_metrics(folder).document()
    if is_new:
        metrics.save(folder.metrics)
    return is_new
