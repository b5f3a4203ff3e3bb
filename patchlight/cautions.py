"""Every caution, declared once with its code, scope, severity and wording.

A caution is for a true limit of the data. What patchlight knows to be wrong is put right or
refused, and what merely says what was done is a note. Each wording says what to distrust, and its
first sentence can be used alone, as it is under a picture.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, unique

from patchlight.text import count, listing

CAUTIONS_LOGGER = "patchlight.cautions"


class Scope(StrEnum):
    """What a caution is about. A slide's record has its own cautions, and those of its model."""

    SLIDE = "slide"
    COHORT = "cohort"
    MODEL = "model"
    FIGURES = "figures"
    FEATURES = "features"
    REVIEWS = "reviews"


class Severity(IntEnum):
    """High: do not use what it names. Medium: that is less sure than it looks. Low: look at it."""

    HIGH = 1
    MEDIUM = 2
    LOW = 3


SLIDE, COHORT, MODEL, FIGURES, FEATURES, REVIEWS = Scope
HIGH, MEDIUM, LOW = Severity


# fmt: off
@unique
class CautionKind(Enum):
    """The table. Calling a kind with the facts that its wording names gives a `Caution`."""

    # A slide's prediction
    TRAINED_ON_SLIDE = SLIDE, HIGH, (
        "The model was trained on this slide. Its prediction proves nothing, and 'evaluate' "
        "leaves it out."
    )
    TRAINED_ON_PATIENT = SLIDE, HIGH, (
        "The model was trained on a patient with this id. If that is the same person, the "
        "prediction is no fair test, so 'evaluate' leaves it out."
    )
    UNDECIDED = SLIDE, MEDIUM, (
        "The model is undecided. It cannot rule out {rivals}, so read this slide as if there were "
        "no prediction."
    )
    UNLIKE_TRAINING = SLIDE, MEDIUM, (
        "This slide looks different from the training slides. That may be its stain, scanner or "
        "tissue. Its probability and heatmap are less reliable than usual."
    )
    OUTLIER_IN_COHORT = SLIDE, MEDIUM, (
        "This slide also stands out from the rest of its cohort. Check its tissue before relying "
        "on its prediction."
    )
    MISSING_COVARIATE = SLIDE, MEDIUM, (
        "The table has no {columns} for this slide. The prediction uses the training cohort's "
        "average, and may be wrong for this case."
    )
    FAR_COVARIATE = SLIDE, MEDIUM, (
        "This case's {columns} lies far outside the training cohort's values. Check it in the "
        "table, since the prediction is extrapolated."
    )
    OTHER_TILING = SLIDE, MEDIUM, (
        "This slide was tiled unlike the training slides, so its prediction is not calibrated and "
        "no false-alarm rate holds for it. Their {differences}. Predict it with their settings."
    )

    # A slide's tissue
    OTHER_STAIN = SLIDE, MEDIUM, (
        "The stain does not look like H&E. Unless the model is for this stain, distrust the "
        "prediction."
    )
    BLURRED = SLIDE, MEDIUM, (
        "Over {share:.0%} of the tissue is out of focus. The heatmap is not reliable there."
    )
    DAMAGED_TILES = SLIDE, MEDIUM, (
        "Some of its tiles cannot be decoded. A lesion on them would be missed."
    )
    NOT_NORMALISED = SLIDE, MEDIUM, (
        "Two dyes could not be separated, so the stain is not normalised. The prediction is less "
        "reliable than that of the normalised slides."
    )
    OLD_TILING = SLIDE, MEDIUM, (
        "An earlier release tiled it, and may have misread its --roi or its scale. Distrust its "
        "patches until 'patchlight extract --retile' has made them again."
    )
    MUCH_INK = SLIDE, LOW, (
        "Over {share:.0%} of what is on the glass is left out as ink. Check in its mask that no "
        "tissue went with it."
    )
    RED_STROKE = SLIDE, LOW, (
        "A red stroke that may be ink is kept. Distrust the heatmap there, or remove the stroke "
        "with --masks."
    )
    NO_GLASS = SLIDE, LOW, (
        "No glass is found, so all of the picture counts as tissue. Check its mask before "
        "trusting its areas."
    )
    UNUSUAL_STAIN = SLIDE, LOW, (
        "The stain is much {how} than the other slides'. Its prediction may be less reliable."
    )
    ENLARGED = SLIDE, LOW, (
        "The scan is coarser than the patches, which are enlarged {times:.1f} times. A prediction "
        "that needs fine detail may differ from that of a sharper scan."
    )

    # Slides that were predicted or explored together
    COHORT_SHIFT = COHORT, HIGH, (
        "This cohort has shifted: most of its slides are unlike the training slides. That happens "
        "with another scanner, stain or population. Do not rely on the probabilities or the "
        "threshold until 'patchlight calibrate' has checked them on some labelled slides."
    )
    DRIFT = COHORT, MEDIUM, (
        "Drift: from the week of {week} on, {subject} is {direction} than before ({scanners}). "
        "Find the cause, and have a pathologist check some predictions from those weeks."
    )
    COLUMNS_GO_TOGETHER = COHORT, MEDIUM, (
        "'{finer}' and '{coarser}' go together: '{finer}' alone tells '{coarser}' with {figures}"
        " A model of one can score well by recognising the other."
    )
    NEAR_DUPLICATES = COHORT, MEDIUM, (
        "Near duplicates count as different patients in {pairs}. If a pair is the same tissue, a "
        "model can be tested on what it was trained on. Exclude one slide, or give both one "
        "patient."
    )
    PATIENTS_UNKNOWN = COHORT, MEDIUM, (
        "The patient is not known for {slides}, so each counts as a patient of its own. If some "
        "patients have several slides, the balanced accuracies are too high and the most similar "
        "slides may be the patient's own. Give --labels with a patient column."
    )

    # Every prediction of a model
    CONFOUNDED = MODEL, HIGH, (
        "'{column}' alone predicts {target} with {measure} {alone:.2f}, so a model can score well "
        "by recognising the {group}. Distrust the overall {measure}. {remedy}"
    )
    BAD_MAP = MODEL, HIGH, (
        "This model's map does not tell normal slides from the others. Do not rely on its colours "
        "or lesions. A pathology encoder, more slides or annotated regions can repair that."
    )
    EDITED = MODEL, HIGH, (
        "This model's threshold or calibration was edited after it was saved. Its held-out "
        "figures no longer apply. 'patchlight calibrate' changes a threshold on record."
    )
    RISKS_ARE_OFF = MODEL, HIGH, (
        "The model expects {expected:.0%} to have had the event by {horizon}, but in {target} "
        "{observed:.0%} had ({low:.0%} to {high:.0%}). Do not quote its absolute risks for such "
        "a cohort."
    )
    MISSES_AIM = MODEL, HIGH, (
        "The threshold was set for {aim}, but for {target} it gives {reached}. Do not count on "
        "that aim here; 'patchlight calibrate' sets a threshold for this cohort."
    )
    WORSE_AT_NEW_SITES = MODEL, MEDIUM, (
        "The baseline{of_target} falls from {measure} {mixed:.2f} to {apart:.2f} when each "
        "'{column}' is kept apart. Expect a lower {measure} at a new site than the one reported. "
        "--folds-by-site measures that for the model."
    )
    RISK_SPREAD = MODEL, MEDIUM, (
        "The predicted risks are too {how} for {target}: the calibration slope is {slope}, and "
        "should be 1. Distrust the absolute risks of the highest and lowest cases. The "
        "concordance is not affected."
    )
    NOT_CALIBRATED = MODEL, MEDIUM, "The model is not calibrated, because {why}. {consequence}"
    PARTLY_CALIBRATED = MODEL, MEDIUM, (
        "The model is only partly calibrated, because its outputs are either nearly "
        "uninformative or nearly perfect. Distrust the size of its probabilities or risks."
    )
    EQUAL_PREVALENCE = MODEL, MEDIUM, (
        "This model is from an earlier patchlight, and takes all classes to be equally common. "
        "Its probabilities overstate a rare class; 'train OLD --out NEW' repairs that."
    )
    FEW_FOR_THRESHOLD = MODEL, MEDIUM, (
        "The threshold for {aim} rests on {cases} of its class, and {needed} are needed. Expect a "
        "lower {measure}."
    )
    RUNS_HOT = MODEL, MEDIUM, (
        "This model can make normal tissue look hot. Check coloured tissue under the overlay."
    )
    NO_FALSE_ALARM_RATES = MODEL, MEDIUM, (
        "Findings have no false-alarm rate{where}, because {why}. Only those that carry a "
        "prediction are then lesions, and normal slides may have similar ones."
    )
    MAP_EXPLAINS_LITTLE = MODEL, LOW, (
        "The prediction rests mostly on the slide's average appearance, which the heatmap does "
        "not show. Do not take the colours for its reason."
    )
    NO_PREDICTION_SETS = MODEL, LOW, (
        "This model gives no prediction sets, since their coverage does not hold at another "
        "prevalence. To keep them, give the whole output folder of 'patchlight train', or "
        "labelled slides of {needed} patients."
    )

    # The measures of performance
    OTHER_FOLDS = FIGURES, HIGH, (
        "The results were trained in different folds: {folds}. Part of each difference comes from "
        "that, so distrust the differences and their p-values. To compare the models alone, train "
        "them with the same --folds, --seed and --folds-by-site."
    )
    LABELS_SAW_PREDICTION = FIGURES, HIGH, (
        "A reader changed the labels of {slides} after seeing the prediction. Every figure "
        "against these labels flatters the model."
    )
    OTHER_ENDPOINT = FIGURES, MEDIUM, (
        "Some figures are against {endpoint}, and the model was trained on {trained}. Its "
        "absolute risks are for the latter, so distrust their calibration here. Check that the "
        "time and the event belong together."
    )
    FEW_EVENTS = FIGURES, HIGH, (
        "{target} has {events}, which is too few to judge a model. Distrust all figures against it."
    )
    FIGURES_ARE_OLDER = FIGURES, MEDIUM, (
        "The figures{of_endpoint} are from before some slides were predicted, and do not cover "
        "those predictions. Run 'patchlight evaluate' again."
    )
    PATIENTS_NOT_CHECKED = FIGURES, MEDIUM, (
        "The training patients could not be looked for in this cohort. That takes the model's "
        "training folder, and a table that names the patients. If some of them are here, the "
        "figures are too good."
    )
    INK_PREDICTS_LABEL = FIGURES, MEDIUM, (
        "The area of pen ink alone predicts the label with AUROC {auroc:.2f}. Distrust the "
        "model's figures until the masks show that no ink is left in the patches."
    )
    NOBODY_CENSORED = FIGURES, MEDIUM, (
        "Nobody is censored in {target}. If cases with no event are missing from the table, the "
        "absolute risks are too high."
    )
    SHORT_FOLLOW_UP = FIGURES, MEDIUM, (
        "Hardly anyone was followed for {horizon} in {target}, so distrust the risks at that "
        "time. Check that the times are really in {time_unit}."
    )
    FOLDS_NOT_CALIBRATED = FIGURES, LOW, (
        "In {folds} the predictions are not calibrated; in the first, {why}. Distrust the "
        "out-of-fold calibration figures. This does not concern new slides."
    )
    RANKED_WITHIN_FOLDS = FIGURES, LOW, (
        "The folds differ in their outcomes, so cases are ranked only within their fold. Distrust "
        "the curves, which pool the folds: they give a {measure} of {pooled:.3f} for {target}."
    )
    PATCH_FIGURES_LACK_SLIDES = FIGURES, LOW, "The patch figures leave out {slides}, {why}."
    LESION_IN_BACKGROUND = FIGURES, MEDIUM, (
        "'{positive}' is annotated in {slides} labelled as background. Distrust the patch figures "
        "until you have checked those labels and classes."
    )
    ANNOTATIONS_LEFT_OUT = FIGURES, LOW, (
        "The model did not learn from the annotations of {slides}, as {why}."
    )

    # All features of a folder
    UNKNOWN_PATCH_SIZES = FEATURES, HIGH, (
        "The slides were scanned at {finest:.3g} to {coarsest:.3g} µm per pixel, and their "
        "feature files do not state the size of a patch. Unless all patches have one size in "
        "microns, distrust every figure: the model can learn the scale."
    )
    OTHER_REGIONS = FEATURES, HIGH, (
        "The model was trained inside regions of {trained}, and is given those of {given}. Unless "
        "that is the same tissue, distrust every prediction."
    )
    INT8_LOSS = FEATURES, MEDIUM, (
        "{encoder} loses much in int8: {loss} on trial patches, and real tissue may lose more. "
        "Compare its results with those of --precision auto."
    )
    PORT_STATISTICS = FEATURES, MEDIUM, (
        "{path} states ImageNet's colour statistics, which are wrong for {presets}. If it holds "
        "one of those, its features are poor until you say so with --encoder NAME=PATH."
    )
    EARLIER_STATISTICS = FEATURES, MEDIUM, (
        "Earlier features of {encoder} have other colour statistics than its makers give, and may "
        "be poorer. New ones are made alike, so that they agree. For the right ones, use a new "
        "folder."
    )
    MIXED_DETECTORS = FEATURES, LOW, (
        "The features are mixed: an earlier release found the tissue of {older}, and this one "
        "that of {newer:,}. A model can learn the difference. 'patchlight extract --retile' "
        "removes it."
    )
    MIXED_PROFILES = FEATURES, LOW, (
        "{with_profile} with a colour profile and {without:,} without suggest several scanners, "
        "which a model can learn. --colour icc applies the profiles, and --site reports results "
        "by scanner."
    )

    # Readers' work
    OUTDATED_REVIEWS = REVIEWS, MEDIUM, (
        "The file of {slides} was replaced after it was reviewed, so the agreement leaves out "
        "these reviews: {reviews}. They stay in review-log/, and count again if the earlier file "
        "is put back."
    )
    NAMESAKES = REVIEWS, LOW, (
        "Several readers have one name, and are kept apart: {readers}. If they are one person, "
        "distrust the agreement between them. Someone who goes on in another browser stays one "
        "reader by loading their saved file first."
    )

    def __init__(self, scope: Scope, severity: Severity, wording: str) -> None:
        self.scope = scope
        self.severity = severity
        self.wording = wording

    @property
    def code(self) -> str:
        return self.name.lower()

    def __call__(self, **facts: object) -> "Caution":
        return Caution(self, self.wording.format(**facts))
# fmt: on


@dataclass(frozen=True)
class Caution:
    kind: CautionKind
    text: str

    def __str__(self) -> str:
        return self.text

    @property
    def first_sentence(self) -> str:
        return first_sentence(self.text)

    def about(self, subject: str) -> "Caution":
        """The caution with the name of its slides or result in front."""
        return Caution(self.kind, f"{subject}: {self.text}")


def is_serious(code: str) -> bool:
    kind = CautionKind.__members__.get(code.upper())
    return kind is not None and kind.severity == Severity.HIGH


def first_sentence(text: str) -> str:
    return f"{text.partition('. ')[0].rstrip('.')}."


def most_serious_first(cautions: Iterable[Caution]) -> list[Caution]:
    """Each caution once."""
    return sorted(dict.fromkeys(cautions), key=lambda caution: caution.kind.severity)


def grouped_by_caution(by_slide: Mapping[str, Iterable[Caution]]) -> list[Caution]:
    """Each of the slides' cautions once, with the slides that have it."""
    slides_of = defaultdict(list)
    for slide, cautions in by_slide.items():
        for caution in cautions:
            slides_of[caution].append(slide)
    return [caution.about(named(slides)) for caution, slides in slides_of.items()]


def named(slides: list[str]) -> str:
    return f"{count(len(slides), 'slide')} ({listing(slides, 4)})"
