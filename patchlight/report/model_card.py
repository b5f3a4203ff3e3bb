"""model/README.md: a model card in the Hugging Face format, written from what ran.

The card is made to be published. It holds counts and figures, and no patient, slide or path.
"""

import html
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from patchlight.cautions import Caution, CautionKind, Severity, most_serious_first
from patchlight.encoding.catalog import (
    HUB_PREFIX,
    SLIDE_PRESETS,
    SlideEncoderName,
    preset_named_by,
)
from patchlight.own_code import is_own_code
from patchlight.report.cautions import result_cautions
from patchlight.report.methods import methods_paragraph
from patchlight.report.verdict import Table, further_tables, renamed_labels, verdict
from patchlight.stats.intervals import Estimate, estimate
from patchlight.store.card_file import read_card, save_card
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo, find_model
from patchlight.store.outcomes import Outcome, read_outcomes, tissue_cautions
from patchlight.store.published_names import UNPUBLISHED, published_name, with_published_names
from patchlight.store.recipe import Recipe
from patchlight.store.result import ResultRecord, open_result
from patchlight.tasks.base import Task
from patchlight.tasks.calibration import PREVALENCE
from patchlight.tasks.catalog import task_of
from patchlight.text import count, in_terms_of, listing

MOST_LISTED = 100
# A fault of this share of the training slides is a limit of the model, and not only of a slide.
NOTABLE_SHARE = 0.2
_SEVERITIES = {
    Severity.HIGH: "High severity means that what it names should not be used.",
    Severity.MEDIUM: "Medium severity means that a result is less sure than it looks.",
    Severity.LOW: "Low severity means that it is worth a look.",
}

# The part on the training lies between these lines, from where `calibrate` carries it over.
_TRAINING_START = "<!-- training -->"
_TRAINING_END = "<!-- end of training -->"
_TRAINING_PART = re.compile(f"{_TRAINING_START}.*?{_TRAINING_END}", re.DOTALL)
# What Markdown would take for formatting, a table's cell, a formula or a link.
_MARKDOWN = re.compile(r"[\\`*\[\]|$~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


class _Training(NamedTuple):
    """What a training's folder says of its model."""

    record: ResultRecord
    metrics: Metrics
    outcomes: list[Outcome]


class _Use(NamedTuple):
    """The arguments of `load_model` and `predict` as Python code, and notes on them."""

    load: list[str]
    predict: list[str]
    notes: list[str]


def write_training_card(folder: OutputFolder) -> None:
    """Write the card of a training's model, if it is missing or out of date."""
    model_folder, info = find_model(folder.model)
    write_card(model_folder, info, model_folder, info)


def write_card(folder: Path, info: ModelInfo, source_folder: Path, source: ModelInfo) -> None:
    """Write the card of the model in `folder`, which was made from `source` or is `source`.

    The cohort and the results come from the training beside the source, or else from its card.
    """
    training = _training_beside(source_folder, source)
    if training:
        part = _training_part(_without_paths(source), training)
    else:
        part = _carried_over(read_card(source_folder), source)
    task = task_of(info)
    own_metrics = training.metrics if training and not info.parent_id else None
    lab_parts = info.lab.fitted if info.lab else ()
    template = _templates().get_template("model_card.md")
    text = template.render(
        metadata=yaml.safe_dump(_metadata(info, task, own_metrics), sort_keys=False),
        info=info,
        task=task,
        use=_use(info),
        task_facts=_task_facts(info, task),
        classes=task.display.tissue_classes(),
        recipe_facts=_recipe_facts(_without_paths(info)),
        # "calls" is how a model stores it.
        lab_parts=listing("predictions" if part == "calls" else part for part in lab_parts),
        training=part,
        cautions=_cautions_of_model(info),
        count=count,
    )
    save_card(folder, text)


@cache
def _templates() -> Environment:
    """Templates in which every value stays text, unless it is marked `verbatim`."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,  # This makes a macro's output `Markup`, which is not escaped again.
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["verbatim"] = Markup
    environment.filters["meaning"] = _SEVERITIES.get
    return environment


def _as_text(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    line = " ".join(str(value).split())
    escaped = _MARKDOWN.sub(r"\\\g<0>", line)
    return Markup(html.escape(escaped, quote=False))


def _training_beside(model_folder: Path, info: ModelInfo) -> _Training | None:
    result = open_result(OutputFolder(model_folder.parent))
    if result.record is None or result.model is None or result.kind != "train":
        return None
    metrics = result.metrics()
    if result.model.weights_sha256 != info.weights_sha256 or not metrics.slide:
        return None
    # What `evaluate` has added may be of other labels, and is no part of the training.
    metrics = metrics.without("evaluation", "other_endpoints")
    outcomes = read_outcomes(result.folder)
    used = [outcomes[slide] for slide in result.record.slides if slide in outcomes]
    return _Training(result.record, metrics, used)


def _carried_over(card: str, info: ModelInfo) -> str:
    found = _TRAINING_PART.search(card)
    if found:
        return found[0]
    return (
        f"## Training cohort\n\nThe model was trained on {count(info.slides, 'slide')}. Its "
        "results are in the report of its training, which did not come with it."
    )


def _training_part(info: ModelInfo, training: _Training) -> str:
    task = task_of(info)
    metrics = training.metrics
    record = training.record.model_copy(update={"model": info})
    macros: Any = _templates().get_template("model_card_parts.md").module
    tables = [_results(task, metrics), *further_tables(task.scoring, metrics).values()]
    text = macros.training(
        cohort_facts=_cohort_facts(info, training),
        testing=_testing(info, metrics),
        verdict=verdict(task.scoring, info, metrics, cases=()),
        tables=[each._replace(note=in_terms_of(metrics.unit, each.note)) for each in tables],
        cautions=most_serious_first(
            _cautions_of_results(info, metrics) + _cautions_of_slides(training.outcomes)
        ),
        methods=methods_paragraph(record, task, metrics, outcomes=(), cases=()),
    )
    return f"{_TRAINING_START}\n\n{text}\n{_TRAINING_END}"


def _testing(info: ModelInfo, metrics: Metrics) -> str:
    """Sentences on how the tested slides relate to those that were trained on."""
    if info.calibrated_on == "validation":
        return "The results are of a test part that was kept apart from the training."
    how = (
        "Each patient was predicted by the one fold that was not trained on that patient. The "
        "saved model averages all folds, so it has seen these patients and was not itself tested."
    )
    folds = count(len(info.folds), "fold")
    return f"The results are from cross-validation in {folds}. {in_terms_of(metrics.unit, how)}"


def _cohort_facts(info: ModelInfo, training: _Training) -> dict[str, str]:
    metrics = training.metrics
    main = metrics.main
    tested = "tested in cross-validation" if info.calibrated_on == "test" else "tested on"
    facts = {
        "Slides trained on": f"{info.slides:,}",
        f"Slides {tested}": f"{metrics.levels['slide'].n:,}",
    }
    if metrics.has_patients:
        facts[f"Patients {tested}"] = f"{metrics.patients:,}"
    scales = sorted({f"{each.mpp:.3g}" for each in training.outcomes if each.mpp}, key=float)
    if scales:
        span = f"{scales[0]} to {scales[-1]}" if len(scales) > 1 else scales[0]
        facts["Scanned at"] = f"{span} µm per pixel"
    if metrics.renamed_labels:
        facts["Labels renamed"] = renamed_labels(metrics)
    if metrics.sites:
        facts["Sites"] = f"{len(metrics.sites.per_site):,}"
    if main.events is not None:
        facts["Events"] = f"{main.events:,}"
    for name, predicted in main.confusion.items():
        facts[f"{metrics.main_level.capitalize()}s of {name}"] = f"{sum(predicted.values()):,}"
    return facts


def _results(task: Task, metrics: Metrics) -> Table:
    """Each measure of the model, and of the models that it was compared with."""
    measures = [each for each in task.scoring.declared if each.key in metrics.main.measures]
    rows = []
    for measure in measures:
        by_model = {name: estimate(each, measure.key) for name, each in metrics.models.items()}
        rows.append({"Measure": Estimate(measure.name)} | by_model)
    note = " ".join(measure.explanation for measure in measures if measure.explanation)
    return Table(f"Held-out results by {metrics.main_level}", rows, note)


def _cautions_of_model(info: ModelInfo) -> list[Caution]:
    return result_cautions(Metrics(has_patients=info.has_patients), info)


def _cautions_of_slides(outcomes: list[Outcome]) -> list[Caution]:
    """The faults that many of the cohort's slides have, with counts in place of their names."""
    found = [caution for own in tissue_cautions(outcomes).values() for caution in own]
    of_kind = Counter(caution.kind for caution in found)
    return [
        caution.about(f"{slides:,} of the cohort's {count(len(outcomes), 'slide')}")
        for caution, slides in Counter(found).most_common()
        if of_kind[caution.kind] >= NOTABLE_SHARE * len(outcomes)
    ]


def _cautions_of_results(info: ModelInfo, metrics: Metrics) -> list[Caution]:
    """The cautions that follow from the figures, without any that would name slides."""
    of_model = _cautions_of_model(info)
    cautions = []
    if metrics.labels_changed_after_call:
        slides = count(len(metrics.labels_changed_after_call), "slide")
        cautions.append(CautionKind.LABELS_SAW_PREDICTION(slides=slides))
    for caution in result_cautions(metrics, info):
        names_slides = "{slides}" in caution.kind.wording
        if not names_slides and caution.kind not in {each.kind for each in of_model}:
            cautions.append(caution)
    return cautions


def _metadata(info: ModelInfo, task: Task, metrics: Metrics | None) -> dict[str, Any]:
    """The card's header, by which the hub lists it. A licence is for the author to add."""
    metadata: dict[str, Any] = {
        "library_name": "patchlight",
        "tags": ["pathology", "whole-slide-images", "multiple-instance-learning", task.name],
    }
    if task.display.tissue_classes():
        metadata["pipeline_tag"] = "image-classification"
    repository = _repository(info.origin.recipe)
    if repository:
        metadata["base_model"] = repository
    measures = _measures(task, metrics) if metrics else []
    if measures:
        result = {
            "task": {"type": task.name},
            "dataset": {"type": "training-cohort", "name": "Held-out part of the training cohort"},
            "metrics": measures,
        }
        metadata["model-index"] = [{"name": f"patchlight-{info.model_id}", "results": [result]}]
    return metadata


def _measures(task: Task, metrics: Metrics) -> list[dict[str, object]]:
    """The measures that are defined and have an interval, as the hub's `model-index` has them."""
    main = metrics.main
    return [
        {"type": key, "name": name, "value": round(main.measures[key] or 0.0, 4)}
        for key, name in task.scoring.measures.items()
        if key in main.intervals
    ]


def _repository(recipe: Recipe | None) -> str:
    """The encoder's repository on the hub, if that is known."""
    if recipe is None:
        return ""
    preset = preset_named_by(recipe.encoder)
    if preset:
        return preset.repository
    if recipe.encoder.startswith(HUB_PREFIX):
        return recipe.encoder.removeprefix(HUB_PREFIX).partition("@")[0]
    return ""


def _use(info: ModelInfo) -> _Use:
    use = _Use([f'"{HUB_PREFIX}OWNER/REPO"'], ['"slide.svs"'], [])
    recipe = info.origin.recipe
    if is_own_code(info.model):
        use.load.append(f'model_class="{info.model}"')
    if recipe is None:
        use.predict[0] = '"slide.h5"'
        use.notes.append("Another tool made the features, so give a slide's file from that tool.")
    else:
        use.load.extend(_encoder_arguments(recipe))
        if published_name(recipe.encoder) == UNPUBLISHED:
            use.notes.append("The encoder's weights are the author's own, so ask for a copy.")
    slide_encoder = recipe.slide_encoder.name if recipe and recipe.slide_encoder else ""
    if any(is_own_code(name) for name in (info.model, str(info.origin.encoder), slide_encoder)):
        use.notes.append(
            "The code that is named here is not in this folder. Ask the author for it."
        )
    if info.used_roi:
        use.predict.append('roi="regions"')
        use.notes.append("The folder 'regions' holds the slide's annotated regions.")
    if info.clinical:
        use.predict.append('labels="covariates.csv"')
        use.notes.append("The table has a column 'slide', and a column for each covariate.")
    return use


def _encoder_arguments(recipe: Recipe) -> list[str]:
    """The keywords with which a user names or trusts the encoders, where that is needed."""
    arguments = []
    if is_own_code(recipe.encoder):
        arguments.append(f'encoder="{recipe.encoder}"')
    elif published_name(recipe.encoder) == UNPUBLISHED:
        arguments.append('encoder="./encoder"')
    if recipe.slide_encoder:
        name, _, _folder = recipe.slide_encoder.name.partition("=")
        if name not in SLIDE_PRESETS:
            arguments.append(f"slide_encoder={name!r}")
        if not is_own_code(name):
            arguments.append("trust_remote_code=True")
    return arguments


def _task_facts(info: ModelInfo, task: Task) -> dict[str, str]:
    calibration = info.final_calibration
    thresholds = task.display.thresholds(calibration)
    prevalences = zip(task.outputs, calibration.parameters.get(PREVALENCE, ()), strict=False)
    facts = {
        "Task": task.name,
        "Target": str(task.target),
        "Outputs": listing(task.outputs, MOST_LISTED),
        "Grades": listing(info.details.get("grades", ()), MOST_LISTED),
        "Unit of time": listing(info.details.get("time_unit", ())),
        "Background class": task.background,
        "Covariates": listing(info.covariates, MOST_LISTED),
        "Model": listing(info.kinds),
        "Folds that are averaged": str(len(info.folds)),
        "Predicted from a probability of": listing(
            (f"{value:.3g} for {name}" for name, value in thresholds.items()), MOST_LISTED
        ),
        "Threshold set for": str(info.aim or ""),
        "Probabilities are for a prevalence of": listing(
            (f"{share:.1%} {name}" for name, share in prevalences), MOST_LISTED
        ),
    }
    return {name: value for name, value in facts.items() if value}


def _recipe_facts(info: ModelInfo) -> dict[str, str]:
    origin = info.origin
    recipe = origin.recipe
    preset = preset_named_by(origin.encoder) if origin.encoder else None
    facts = {
        "Encoder": origin.encoder or "not stated",
        "Encoder's repository": _repository(recipe),
        "Encoder's licence": preset.licence if preset else "not known to patchlight",
        "Features": f"{origin.dimensions:,} {origin.vectors}",
    }
    if recipe is None:
        facts["Features made by"] = "another tool"
        facts["Side of a patch"] = f"{origin.side_um:g} µm" if origin.side_um else ""
    else:
        facts["SHA-256 of the encoder's weights"] = recipe.weights_sha256
        facts["Patches"] = f"{recipe.patch_size} px at {recipe.mpp:g} µm per pixel"
        facts["Colour"] = recipe.colour
        facts["Stain normalisation"] = recipe.stain
        facts["Precision"] = recipe.precision
    if recipe and recipe.slide_encoder:
        facts["Slide encoder"] = str(recipe.slide_encoder)
        record = SlideEncoderName.parse(recipe.slide_encoder.name).record
        facts["Slide encoder's licence"] = f"as stated at {record.repository}" if record else ""
    if info.tissue:
        facts["Overlap"] = f"{info.tissue.overlap:.0%}"
        facts["Least tissue in a patch"] = f"{info.tissue.min_tissue:.0%}"
        facts["Ink"] = "kept" if info.tissue.keep_ink else "left out"
    if info.used_roi:
        facts["Only inside regions of"] = listing(info.roi_classes, MOST_LISTED) or "any class"
    return {name: value for name, value in facts.items() if value}


def _without_paths(info: ModelInfo) -> ModelInfo:
    """The description for the card's text, in which no encoder is named by a path."""
    info = with_published_names(info)
    if not info.origin.encoder:
        return info
    encoder = published_name(info.origin.encoder)  # Another tool's files may state a path too.
    return info.model_copy(update={"origin": info.origin.model_copy(update={"encoder": encoder})})
