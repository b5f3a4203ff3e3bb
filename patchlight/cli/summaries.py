"""What is printed when a command ends. Each function gives the exit status."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING

from patchlight.addons.explore.records import Exploration
from patchlight.cli.terminal import say
from patchlight.report.verdict import left_out_of, within_groups
from patchlight.stats import survival as horizons
from patchlight.stats.intervals import estimate, p_text, paired_estimate
from patchlight.store.metrics import (
    Agreement,
    Comparison,
    Difference,
    Metrics,
    Performance,
    ReaderPair,
)
from patchlight.tasks.catalog import TASKS
from patchlight.tasks.classification import ClassScoring
from patchlight.tasks.scoring import Scoring
from patchlight.text import aligned, count, listing

if TYPE_CHECKING:
    from patchlight import CheckReport, Finding, Preset, Result

DONE, SOME_FAILED, REFUSED, STOPPED = range(4)
MOST_REASONS = 10


def print_result(result: "Result", *to_open: str, pending: str = "pending") -> int:
    names = {"pending": pending, "no_tissue": "with no tissue"}
    counts = (f"{n:,} {names.get(status, status)}" for status, n in result.counts.items() if n)
    if slides := sum(result.counts.values()):
        say(f"{count(slides, 'slide')}: {', '.join(counts)}.")
    _print_failures(result.failed, MOST_REASONS)
    _print_metrics(Metrics.model_validate(result.metrics))
    for note in result.notes:
        say(f"Note: {note}", style="yellow")
    if paths := [str(result.folder / name) for name in to_open if (result.folder / name).exists()]:
        say(f"See {', '.join(paths)}")
    return SOME_FAILED if result.failed else DONE


def print_comparison(result: "Result") -> int:
    comparison = Comparison.model_validate(result.metrics)
    of_patients = f" of {count(comparison.patients, 'patient')}" if comparison.has_patients else ""
    say(f"By {comparison.level}, on {count(comparison.slides, 'slide')}{of_patients}:")
    scoring = TASKS[comparison.task].scoring_type
    for name, performance in comparison.results.items():
        say(f"{name}: {scoring.headline(performance)}.")
    for pair in comparison.differences:
        _print_difference(f"{pair.first} minus {pair.second}", scoring, pair.measures)
        say(pair.conclusion)
    for sentence in left_out_of(comparison):
        say(sentence)
    _print_cautions(comparison.cautions)
    say(f"See {result.folder / 'compare.html'}, {result.folder / 'compare.json'}")
    return DONE


def print_readers(result: "Result") -> int:
    _print_failures(result.failed, most=len(result.failed))
    for name, values in result.metrics["readers"].items():
        reader = Agreement.model_validate(values)
        agrees = reader.agrees and f" Agrees with {reader.agrees.yes} of {reader.agrees.n} calls."
        say(
            f"{name}: {count(reader.slides, 'slide')}, {count(reader.regions, 'region')}, "
            f"{count(reader.accepted, 'finding')} accepted and {reader.rejected:,} "
            f"rejected.{agrees or ''}"
        )
    for pair in map(ReaderPair.model_validate, result.metrics["between_readers"]):
        if pair.agree:
            say(f"{' and '.join(pair.readers)} agree on {pair.agree.yes} of {pair.agree.n} slides.")
    _print_cautions(result.metrics["cautions"])
    if result.metrics["readers"]:
        say(f"See {result.folder / 'report.html'}, {result.folder / 'reviews.csv'}")
    return SOME_FAILED if result.failed else DONE


def print_check(report: "CheckReport") -> int:
    for note in report.notes:
        say(f"Note: {note}")
    _print_failures(report.failed, most=len(report.failed))
    for refusal in report.refusals:
        say(f"Problem: {refusal}", style="red")
    usable = report.slides - len(report.failed)
    stops = (
        f" {count(len(report.refusals), 'problem')} would stop 'run'." if report.refusals else ""
    )
    say(f"{usable:,} of {count(report.slides, 'slide')} passed.{stops}")
    return REFUSED if report.refusals else SOME_FAILED if report.failed else DONE


def print_presets(presets: Sequence["Preset"]) -> int:
    rows = [("Name", "Trained on", "Size", "Licence", "Access", "Tried", "Here")]
    for preset in presets:
        subject = "pathology" if preset.pathology else "photographs"
        tried, is_here = ("yes" if flag else "no" for flag in (preset.tried, preset.downloaded))
        access = "gated" if preset.gated else "open"
        rows.append(
            (preset.name, subject, str(preset.dimensions), preset.licence, access, tried, is_here)
        )
    say("\n".join(aligned(rows)))
    say("\nTried: run with its real weights. Here: downloaded (see --download).")
    say("--encoder also takes any pretrained timm model, hf-hub:REPO, a folder, NAME=FILE,")
    say("or MODULE:FUNCTION.")
    return DONE


def print_findings(findings: Sequence["Finding"]) -> int:
    for finding in findings:
        say(
            f"{'ok  ' if finding.passed else 'FAIL'} {finding.name}: {finding.text}",
            style=None if finding.passed else "red",
        )
    return DONE if all(finding.passed for finding in findings) else SOME_FAILED


def _print_failures(failed: Mapping[str, str], most: int) -> None:
    by_reason: dict[str, list[str]] = {}
    for slide, reason in failed.items():
        by_reason.setdefault(reason, []).append(slide)
    for reason, slides in list(by_reason.items())[:most]:
        say(f"Failed: {listing(slides, most)}: {reason}", style="red")
    if len(by_reason) > most:
        say("slides.csv has the other reasons.")


def _print_metrics(metrics: Metrics) -> None:
    scoring = TASKS[metrics.task].scoring_type
    if metrics.slide:
        heading = "Out of fold, by" if metrics.kind == "cross-validation" else "By"
        of = f", for {metrics.target}" if metrics.other_endpoints else ""
        headline = f"{heading} {metrics.main_level}{of}: {scoring.headline(metrics.main)}."
        say(" ".join([headline, *within_groups(scoring, metrics)]))
        _print_left_out(metrics)
        _print_further(metrics, scoring)
    for other in metrics.evaluations:
        if other.slide != metrics.slide or other.subgroups or other.sites or other.at_prevalence:
            against = f"Against {other.endpoint or 'the labels'}, as given to 'evaluate'"
            headline = f"{against}: {scoring.headline(other.main)}."
            say(" ".join([headline, *within_groups(scoring, other)]))
            _print_left_out(other)
            if other is metrics.evaluation:
                _print_further(other, scoring)
    if (patch := metrics.patch).average_precision is not None:
        say(f"By patch: average precision {patch.average_precision:.3f}, AUROC {patch.auroc:.3f}.")
    if patch.dice is not None:
        froc = "" if patch.froc is None else f", lesion FROC {patch.froc:.3f}"
        false = patch.false_patches
        normal = f"; false patches on the median normal slide: {false.median:g}" if false else ""
        say(f"Over a probability of 0.5: Dice {patch.dice:.3f}{froc}{normal}.")
    if area := patch.area:
        size = "" if area.mean_error_mm2 is None else f", or {area.mean_error_mm2:.3g} mm²"
        say(f"Mean error of a slide's positive share: {area.mean_error_of_share:.3f}{size}.")
    if check := metrics.map_check:
        normal, others = (f"{maps.with_findings:.0%}" for maps in (check.background, check.others))
        say(f"The maps show a lesion on {normal} of background slides, and {others} of the others.")
    if metrics.doubted_labels:
        say(f"Labels that the model doubts most: {listing(metrics.doubted_labels)}.")
    _print_cautions(metrics.cautions)


def _print_left_out(metrics: Metrics) -> None:
    if metrics.flow and (seen := metrics.flow.counts.get("in_training")):
        say(f"Left out of the figures, as known from training: {count(seen, 'slide')}.")


def _print_further(metrics: Metrics, scoring: type[Scoring]) -> None:
    """What stands beside the main measure."""

    def said(performance: Performance, *keys: str) -> str:
        names = scoring.measures | ClassScoring.measures | horizons.MEASURES
        known = (key for key in keys if performance.measures.get(key) is not None)
        return ", ".join(f"{names[key].lower()} {estimate(performance, key)}" for key in known)

    if calls := said(metrics.main, "sensitivity", "specificity"):
        say(f"The calls: {calls}.")
    for name, test in metrics.at_prevalence.items():
        say(f"If {100 * test.prevalence['positive']:g}% are {name}: {said(test, *test.measures)}.")
    for horizon, at in metrics.main.horizons.items():
        say(f"By {horizon}: {said(at, 'expected', 'observed', 'brier')}.")
    _print_difference("Combined minus clinical model", scoring, metrics.added_value)
    _print_difference(
        f"{'Image' if metrics.image_model else 'Model'} minus baseline",
        scoring,
        metrics.against_baseline,
    )
    _print_by_group(metrics, scoring)


def _print_by_group(metrics: Metrics, scoring: type[Scoring]) -> None:
    for groups in metrics.confounders.values():
        if groups.within and not groups.predicts_label:
            within = estimate(groups.within, groups.measure)
            say(f"Within each {groups.column}: {scoring.measures[groups.measure]} {within}.")
    for way, words in (("", ""), ("_within_sites", ", within sites")):
        if (adjusted := metrics.adjusted) and f"hazard_ratio_per_sd{way}" in adjusted.measures:
            ratio, p_value = (
                estimate(adjusted, k)
                for k in (f"hazard_ratio_per_sd{way}", f"likelihood_ratio{way}_p")
            )
            lead = f"Adjusted for {listing(adjusted.columns)}" if adjusted.columns else "Unadjusted"
            say(f"{lead}{words}: hazard ratio {ratio} per standard deviation, {p_value}.")
    for column, subgroups in metrics.subgroups.items():
        for name, group in list(subgroups.groups.items())[:MOST_REASONS]:
            say(f"{column} {name}, {count(group.n, subgroups.level)}: {scoring.headline(group)}.")


def _print_difference(what: str, scoring: type[Scoring], each: Mapping[str, Difference]) -> None:
    if paired := each.get(key := scoring.main_measure()):
        say(f"{what}: {scoring.measures[key]} {paired_estimate(paired)}, {p_text(paired.p_value)}.")


def _print_cautions(cautions: Sequence[str]) -> None:
    for caution in cautions:
        say(f"Caution: {caution}", style="yellow")


MOST_HITS = 20


def print_exploration(result: "Result") -> int:
    found = Exploration.model_validate(result.metrics)
    for column in found.predictable.values():
        say(column.sentence)
    say(f"{count(len(found.types), 'tissue type')}.")
    for one in filter(attrgetter("marks"), found.types):
        say(f"Type {one.type}: {' '.join(one.marks)}")
    say(f"Odd slides: {listing(found.odd_slides) or 'none'}.")
    pairs = (" and ".join(pair.slides) for pair in found.duplicates)
    say(f"Near duplicates: {listing(pairs, 3) or 'none'}.")
    for driver in found.drivers.outputs if found.drivers else ():
        ends = ((driver.types[0], driver.ends[1], 1), (driver.types[-1], driver.ends[0], -1))
        parts = (
            f"type {t.type} ({t.evidence:+.3g}, {end})"
            for t, end, sign in ends
            if sign * t.evidence > 0
        )
        say(f"Most evidence on {driver.output}: {' and '.join(parts) or 'none'}.")
    return _print_end(result, "explore.html", "clusters.csv")


def print_hits(result: "Result") -> int:
    if hits := result.metrics["hits"][:MOST_HITS]:
        rows = [["" if cell is None else str(cell) for cell in hit.values()] for hit in hits]
        say("\n".join(aligned([list(hits[0]), *rows])))
    return _print_end(result, "similar.html", "similar.csv")


def _print_end(result: "Result", *to_open: str) -> int:
    return print_result(replace(result, metrics={"cautions": result.metrics["cautions"]}), *to_open)
