"""results/<slide>.json, which other systems read. docs/result.schema.json is made from this."""

from datetime import datetime
from typing import Any, Literal

from pydantic import ConfigDict

from patchlight.store.records import Record

INTENDED_USE = "For research, not for diagnosis."


class _Published(Record):
    model_config = ConfigDict(
        use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )


class Finding(_Published):
    """Hot patches that touch."""

    number: int
    """As in lesions.csv, and on the slide's page."""
    of_class: str
    area_mm2: float | None
    diameter_mm: float | None
    peak_probability: float
    patches: int
    x: int
    """The centre of its likeliest patch, in level-0 pixels."""
    y: int
    false_alarm_rate: float | None
    """The share of normal slides that would show one as strong, if that was measured."""


class SlideRecord(_Published):
    """What a patchlight model says of one slide. Later releases may add properties."""

    format_version: Literal[1] = 1
    intended_use: str = INTENDED_USE
    slide: str
    status: Literal["done", "no_tissue", "failed", "excluded", "pending", "not_predicted"]
    """Only a slide that is done has a prediction."""
    reason: str = ""
    """Why it has none."""
    fingerprint: str | None
    """SHA-256 of the slide file's size and of a megabyte sampled across it; null if not known."""
    scanner: str | None
    patient: str | None = None
    """As the label table or a TCGA barcode names them; otherwise the slide's name."""
    model_id: str
    task: str
    target: str | None
    """The column that the model was trained on."""
    patchlight_version: str
    """The release that made the prediction."""
    predicted_at: datetime | None = None
    """Null if a release before 0.3.0 made the prediction."""
    fold: str | None = None
    """In a training's folder, the fold that predicted the slide without having seen its patient."""
    prediction: str | None = None
    """The call in words: a class, a grade, a rounded value, a risk group, or biomarkers' signs."""
    probabilities: dict[str, float] = {}
    """By class, grade or biomarker. Empty for a value or a risk."""
    threshold: float | None = None
    """Of two classes, the probability from which the one named in `thresholds` is called."""
    thresholds: dict[str, float] = {}
    """The probability from which a class or biomarker is called, for each that has one."""
    prediction_set: tuple[str, ...] | None = None
    """The classes that cannot be ruled out."""
    values: dict[str, float | str | None] = {}
    """The task's other columns of predictions.csv, such as `risk`, `risk_3y` and `score`."""
    covariates: dict[str, float | str | None] = {}
    """What the call rests on besides the image. Null is unknown, and counts as the average."""
    novelty: float | None = None
    """Over 1, the slide is unlike those that the model was trained on."""
    lesions: tuple[Finding, ...] | None = None
    """The largest lesions. Empty if none was found, and null if none was looked for."""
    candidates: tuple[Finding, ...] | None = None
    """Faint findings, of a kind that normal slides often show."""
    lesion_count: int | None = None
    """It is greater than the number listed if a slide has over 100 findings."""
    positive_share: float | None = None
    """The share of the scored tissue that is hot."""
    positive_mm2: float | None = None
    cautions: tuple[str, ...] = ()
    """Sentences to be shown wherever the prediction is, with the most serious first."""
    caution_codes: tuple[str, ...] = ()
    """The code of each caution, which stays the same when its wording changes."""


def record_schema() -> dict[str, Any]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = SlideRecord.model_json_schema(mode="serialization")
    schema["required"].remove("caution_codes")  # Records from before 0.4.0 must stay valid.
    return dialect | schema
