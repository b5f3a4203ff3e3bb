"""A methods paragraph, written from what really ran."""

import re
from collections.abc import Collection

from patchlight.cohort.cohort import STATUS_WORDS
from patchlight.models.catalog import BURDEN, DETECTOR, MEAN_POOLING, MODELS
from patchlight.models.tuning import describe
from patchlight.release import VERSION
from patchlight.report.slides import Case
from patchlight.stats import intervals
from patchlight.store.metrics import Metrics
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import SlideRecipe
from patchlight.store.result import ResultRecord
from patchlight.tasks import clinical, scoring
from patchlight.tasks.base import Methods, Task
from patchlight.text import count, in_terms_of, listing

_PAPERS = {name: record.paper for name, record in MODELS.items() if record.paper}
_STATED_SETTINGS = ("learning_rate", "weight_decay", "width", "dropout")


def methods_paragraph(
    result: ResultRecord,
    task: Task,
    metrics: Metrics,
    outcomes: Collection[Outcome],
    cases: Collection[Case],
) -> str:
    """The methods of a training or a prediction, as a paragraph for a paper."""
    info = result.model
    assert info is not None
    unit = metrics.unit
    words = Methods(*(in_terms_of(unit, phrase) for phrase in task.display.methods(info)))
    sentences = [
        _features(info),
        in_terms_of(unit, describe_training(info, task)),
        _epochs_kept(info),
        _tuning(info, task, unit),
        *(in_terms_of(unit, part) for part in parts_of_training(info, task)),
    ]
    if result.kind == "train":
        sentences += [
            describe_folds(result, task, metrics),
            f"Scaling, the stopping epoch and calibration were fitted without the tested {unit}s.",
            in_terms_of(unit, _fold_calibration(info)),
        ]
    if info.clinical:
        columns = listing(info.covariates, 50)
        sentences.append(in_terms_of(unit, clinical.IN_WORDS).format(columns=columns))
    sentences += [in_terms_of(unit, _calibration(info, words.calibration)), _operating_point(info)]
    if result.kind == "predict":
        sentences.append(_new_cohort(info, outcomes, sum(case.was_seen for case in cases)))
    if metrics.slide:
        sentences += [
            _evaluated(metrics),
            *_within_groups(metrics),
            words.measures,
            intervals.IN_WORDS[unit],
        ]
    if metrics.pooled is not None:
        sentences.append(
            "As the folds' outcomes differed, measures of ranking were averaged over the folds, "
            "and any Cox regression was stratified by fold."
        )
    if metrics.against_baseline:
        baseline = (
            f"The baseline was a {words.mean_pooling} on each bag's mean feature, fitted in the "
            "same folds."
        )
        sentences += [baseline, scoring.IN_WORDS[unit]]
    versions = " and ".join(dict.fromkeys([info.patchlight_version, VERSION]))
    sentences.append(f"The software was patchlight {versions}.")
    return " ".join(sentence for sentence in sentences if sentence)


def describe_model(info: ModelInfo) -> str:
    """A model in a phrase that distinguishes it from the others in a comparison."""
    phrase = f"{listing(info.kinds)} of {info.target}"
    if info.origin.encoder:
        phrase += f" on {_encoder(info)}"
    if info.clinical:
        phrase += f" with {listing(info.covariates)}"
    if info.aim:
        phrase += f" at {info.aim}"
    return f"{phrase}, trained on {count(info.slides, 'slide')}"


def _new_cohort(info: ModelInfo, outcomes: Collection[Outcome], seen: int) -> str:
    done = [outcome for outcome in outcomes if outcome.status == "done"]
    scales = sorted({f"{outcome.mpp:.3g}" for outcome in done if outcome.mpp}, key=float)
    span = f"{scales[0]} to {scales[-1]}" if len(scales) > 1 else "".join(scales)
    inside = " inside annotated regions" if any(outcome.roi_path for outcome in done) else ""
    scanned = f", scanned at {span} µm per pixel" if scales else ""
    cohort = f"an external cohort of {count(len(done), 'slide')}"
    if seen:
        cohort = f"{count(len(done), 'slide')}, of which {seen:,} were known from training"
    return (
        f"The model, which averages the outputs of {count(len(info.folds), 'fold')}, was applied"
        f"{inside} with no further fitting to {cohort}{scanned}."
    )


def _evaluated(metrics: Metrics) -> str:
    """A sentence on the cases that the results count, and on the slides that were left out."""
    main = metrics.main
    sentence = f"Results are by {metrics.main_level}"
    if main.prevalence:
        sizes = [f"{round(share * main.n):,} {name}" for name, share in main.prevalence.items()]
        sentence += f" ({listing(sizes, 20)})"
    sentence += f", from {count(metrics.levels['slide'].n, 'slide')}"
    if metrics.has_patients:
        sentence += f" of {count(metrics.patients, 'patient')}"
    counts = metrics.flow.counts if metrics.flow else {}
    lost = [f"{n:,} {STATUS_WORDS[status]}" for status, n in counts.items() if status != "tested"]
    if lost:
        sentence += f"; left out were {listing(lost, 12)}"
    return f"{sentence}."


def _within_groups(metrics: Metrics) -> list[str]:
    return [
        f"Figures within one {group} ({groups.column}) were computed in each, and then averaged."
        for group, groups in metrics.confounders.items()
    ]


def _calibration(info: ModelInfo, fitted: str) -> str:
    """Sentences on the saved model's calibration. `fitted` names its parts."""
    if info.lab and "calls" in info.lab.fitted:
        source = "another lab's slides"
    elif info.calibrated_on == "test":
        source = "out-of-fold outputs"
    else:
        source = "the validation part"
    sentences = []
    if fitted:
        sentences.append(f"For the saved model, the following were set from {source}: {fitted}.")
    why_not = info.final_calibration.why_not
    if why_not:
        further = " beyond that" if fitted else ""
        sentences.append(f"The saved model is not calibrated{further}, because {why_not}.")
    elif info.final_calibration.is_at_limit:
        sentences.append("That fit stopped at its limit, so the model is only partly calibrated.")
    if info.is_edited:
        sentences.append("Its calibration was then edited by its user.")
    return " ".join(sentences)


def _operating_point(info: ModelInfo) -> str:
    if not info.aim:
        return ""
    if info.aim.measure == "threshold":
        return "The threshold was given by the user."
    cases = count(info.final_calibration.threshold_set_on, "held-out case")
    return (
        f"The threshold was set for {info.aim}, as the conformal quantile of {cases} of that class."
    )


def _encoder(info: ModelInfo) -> str:
    """The encoder's name without the folders of its path, which a shared page must not show."""
    return re.sub(r"[^=]*[/\\]", "", str(info.origin.encoder))


def _features(info: ModelInfo) -> str:
    """Sentences on how slides became features."""
    recipe = info.origin.recipe
    tissue = info.tissue
    encoder = _encoder(info)
    if recipe is None or tissue is None:
        source = f" ({encoder})" if info.origin.encoder else ""
        return (
            f"Another tool{source} gave {info.origin.dimensions:,} features {info.origin.vectors}."
        )
    overlap = f"{tissue.overlap:.0%}" if tissue.overlap else "no"
    inside = " inside annotated regions" if info.used_roi else ""
    ink = "" if tissue.keep_ink else ", ink excluded"
    colours = "converted to sRGB" if recipe.colour == "icc" else "left as scanned"
    if recipe.stain != "none":
        colours += ", and each slide's stain normalised by Macenko's method"
    precision = ", computed in 8-bit integers" if recipe.precision == "int8" else ""
    text = (
        f"Slides were cut into {recipe.patch_size} px patches at {recipe.mpp:g} µm per pixel with "
        f"{overlap} overlap{inside}, keeping those of at least {tissue.min_tissue:.0%} "
        f"tissue{ink}. Colours were {colours}. The frozen encoder {encoder} (weights SHA-256 "
        f"{recipe.weights_sha256[:12]}) gave {recipe.dimensions:,} features for each "
        f"patch{precision}."
    )
    if recipe.slide_encoder:
        text += f" {_slide_encoder(recipe.slide_encoder)}"
    return text


def _slide_encoder(encoder: SlideRecipe) -> str:
    name, _, _path = encoder.name.partition("=")
    without_path = encoder.model_copy(update={"name": name})
    return (
        f"From those, the frozen slide encoder {without_path} gave {encoder.dimensions:,} features "
        "for each slide."
    )


def describe_training(info: ModelInfo, task: Task) -> str:
    """Sentences on the model and its recipe."""
    words = task.display.methods(info)
    trained = f"on {count(info.slides, 'slide')} to predict {info.target}"
    if info.kinds == [MEAN_POOLING]:
        return f"A {words.mean_pooling} on each bag's mean feature was fitted {trained}."
    options = info.options
    names = [_PAPERS.get(kind, kind) for kind in info.kinds]
    context = ", with neighbours in the weights" if options.get("neighbours") else ""
    if options.get("position", "none") != "none":
        context += f", with position ({options['position']})"
    values = info.schedule | options
    tuned = info.folds[0].tuned
    fixed = {name: values[name] for name in _STATED_SETTINGS if name in values.keys() - tuned}
    most_epochs = "" if "epochs" in tuned else f" for at most {values['epochs']} epochs"
    return (
        f"A multiple-instance model, {listing(names)}{context}, was trained and validated "
        f"{trained} {words.objective}, by {values.get('optimiser', 'AdamW')}{most_epochs}"
        f"{f', with {describe(fixed)}' if fixed else ''}."
    )


def _epochs_kept(info: ModelInfo) -> str:
    epochs = [fold.epoch for fold in info.folds]
    return f"The epochs kept were {listing(epochs, 10)}." if any(epochs) else ""


def _tuning(info: ModelInfo, task: Task, unit: str) -> str:
    """Sentences on what --tune tried and chose."""
    trials = info.folds[0].trials
    if not trials:
        return ""
    grid = []
    for name in trials[0].values:
        values = dict.fromkeys(trial.values[name] for trial in trials)
        grid.append(describe({name: f"({listing(values, 20)})"}))
    chosen = "; ".join(f"in fold {fold.name}, {describe(fold.tuned)}" for fold in info.folds)
    return (
        f"Inside each fold's training part, {len(trials)} combinations of {listing(grid)} were "
        f"trained, and the one with the best {task.scoring.declared[0].name} on held-out {unit}s "
        f"was kept: {chosen}."
    )


def parts_of_training(info: ModelInfo, task: Task) -> list[str]:
    """A sentence for each optional part of training that this model had."""
    mean_pooling = task.display.methods(info).mean_pooling
    sentences = []
    if DETECTOR in info.kinds:
        sentences.append(
            f"Slides of {info.background} were taken to hold no positive patch, and the clearest "
            "patches of the other slides were trained as their slide's class. Patches were "
            "weighted by rank, and a finding is a connected region with a probability over 0.5."
        )
    if info.options.get("contrast_loss"):
        sentences.append(
            "A further loss widened the gap between the positive and the negative patches within "
            "each positive slide."
        )
    members = info.folds[0].members
    if members > 1:
        epochs = listing(sorted({str(fold.epoch) for fold in info.folds}, key=int))
        sentences.append(
            f"Each fold's network was the mean of {members} members. Each member was validated on "
            f"another part of the fold's patients, and trained on the rest for {epochs} epochs."
        )
    false_alarms = info.calibration.false_alarms
    if false_alarms and not false_alarms.why_no_rates:
        sentences.append(
            "A finding's false-alarm rate is the conformal rank of its summed log-odds among the "
            f"strongest findings of held-out {info.background} slides, allowing for the slide's "
            "size. Findings that carried a slide's prediction, or had a rate of 0.1 or under, were "
            "reported as lesions."
        )
    if info.lab:
        # "calls" is how a model stores it, and is part of the model's id.
        parts = ["predictions" if part == "calls" else part for part in info.lab.fitted]
        sentences.append(
            f"With the weights unchanged, the model's {listing(parts)} were fitted "
            f"again on {count(info.lab.slides, 'slide')} of the lab at which it was used."
        )
    if info.views:
        sentences.append(
            f"Training drew on {count(info.views, 'randomly restained view')} of each slide too."
        )
    if info.marked_slides:
        sentences.append(
            f"Regions were annotated in {count(info.marked_slides, 'slide')}. Patches that lay at "
            "least half in one were trained as its class, in the folds that trained on their "
            "patient; unannotated tissue was left unknown."
        )
    shares = [fold.mean_pooling_share for fold in info.folds]
    if any(shares):
        sentences.append(
            f"The network's outputs were averaged with a {mean_pooling} on the mean feature, "
            f"whose share in each fold ({listing((f'{share:.2f}' for share in shares), 10)}) was "
            "set on that fold's validation part."
        )
    burdens = sum(fold.kind == BURDEN for fold in info.folds)
    if burdens:
        sentences.append(
            f"In {burdens} of {count(len(info.folds), 'fold')}, the network was replaced by a line "
            "on the share of patches that a linear discriminant picks out, which had under half of "
            "its squared error on the validation part."
        )
    return sentences


def describe_folds(result: ResultRecord, task: Task, metrics: Metrics) -> str:
    """Sentences on how a training's cohort was split for testing."""
    asked = result.asked
    info = result.model
    assert info is not None
    seed = result.fold_seed
    strata = in_terms_of(metrics.unit, task.display.methods(info).strata)
    grouped = ", with patients kept whole" if metrics.has_patients else ""
    how = f"stratified by {strata}{grouped} (seed {seed})"
    if asked["splits"] or asked["fold_column"]:
        how = f"given by the user{grouped}"
    elif asked["folds_by_site"]:
        site = metrics.sites.column if metrics.sites else "site"
        how = f"with each {site} kept whole (seed {seed})"
    source = f"Testing was out of fold, in {count(len(info.folds), 'fold')} {how}."
    if len(info.folds) == 1:
        source = f"Testing was on one held-out part, {how}."
    if not metrics.has_patients:
        source += " The slides were taken to be independent of each other."
    return source


def _fold_calibration(info: ModelInfo) -> str:
    skipped = [
        fold.final_calibration.why_not for fold in info.folds if fold.final_calibration.why_not
    ]
    if not skipped:
        return "Each fold's predictions were calibrated on its validation part."
    return (
        f"In {len(skipped)} of {count(len(info.folds), 'fold')}, predictions were not calibrated, "
        f"because {skipped[0]}."
    )
