"""What is printed when a command ends. Each function gives the exit status."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING

from patchlight.addons.explore.records import Exploration
from patchlight.cautions import is_serious
from patchlight.cli.exit_status import DONE, REFUSED, SOME_FAILED
from patchlight.cli.terminal import reporting, say
from patchlight.cohort.tables import column_in_words
from patchlight.export_table import EXPORTS
from patchlight.models.tuning import describe
from patchlight.report.verdict import left_out_of, within_groups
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
from patchlight.tasks.scoring import MEASURE_NAMES, Scoring
from patchlight.text import aligned, count, listing

if TYPE_CHECKING:
    from patchlight import CheckReport, Finding, Preset, Result, Submission, Viewer

MOST_REASONS = 10
MOST_SUBGROUPS = 10
MOST_HITS = 20


def print_result(result: "Result", files: Sequence[str] = (), pending: str = "pending") -> int:
    """Print a result's counts, failures, metrics and notes, and those of `files` that exist.

    `pending` is the wording for slides of that status.
    """
    wording = {"pending": pending, "no_tissue": "with no tissue"}
    counts = [f"{n:,} {wording.get(status, status)}" for status, n in result.counts.items() if n]
    if counts:
        say(f"{count(sum(result.counts.values()), 'slide')}: {', '.join(counts)}.")
    _print_failures(result.failed, MOST_REASONS)
    _print_metrics(Metrics.model_validate(result.metrics))
    for note in result.notes:
        say(f"Note: {note}", style="yellow")
    paths = [str(result.folder / name) for name in files if (result.folder / name).exists()]
    if paths:
        say(f"See {', '.join(paths)}")
    return SOME_FAILED if result.failed else DONE


def print_tiling(result: "Result") -> int:
    waiting = "tiled and waiting to be encoded"
    return print_result(result, ("tissue.html", "slides.csv"), pending=waiting)


def print_extraction(result: "Result") -> int:
    return print_result(result, ("features", "slides.csv"))


def print_training(result: "Result") -> int:
    return print_result(result, ("report.html", "heatmaps"))


def print_prediction(result: "Result") -> int:
    return print_result(result, ("predictions.csv", "report.html", "heatmaps"))


def print_calibration(result: "Result") -> int:
    return print_result(result, ("model",))


def print_demo(result: "Result") -> int:
    status = print_result(result)
    heatmap = result.folder / "heatmaps" / "synthetic-01.html"
    say(f"Open {result.folder / 'report.html'} or {heatmap} in a browser.")
    return status


def print_evaluation(result: "Result") -> int:
    """Slides that failed did so in an earlier command, so they do not change the exit status."""
    print_result(result, ("report.html", "metrics.json"))
    return DONE


def print_export(result: "Result", to: Sequence[str], dry_run: bool) -> int:
    rows = [EXPORTS[form] for form in to]
    written = sorted({row.written_to for row in rows})
    pending = " or ".join(sorted({row.needs.lacking for row in rows}))
    return print_result(result, written, pending="not copied" if dry_run else pending)


def print_submission(submission: "Submission", dry_run: bool) -> int:
    script = submission.script
    if dry_run:
        tasks = count(submission.tasks, "task")
        say(f"Nothing is queued. To queue it as an array of {tasks}, run {script} with bash.")
    else:
        jobs = " and ".join(submission.job_ids)
        say(f"Queued as job {jobs}, the first an array of {submission.tasks}.")
        say(f"Logs go to {script.parent / 'logs'}; 'patchlight status' counts the slides.")
    return DONE


def serve_until_stopped(viewer: "Viewer") -> int:
    """Print the viewer's address, and keep it open until Ctrl-C."""
    with reporting(), viewer, suppress(KeyboardInterrupt):
        say(f"Open {viewer.url}")
        say("Anyone on this machine with that address can see and review the slides. Ctrl-C stops.")
        threading.Event().wait()
    return DONE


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
    _print_cautions(comparison.cautions, comparison.caution_codes)
    say(f"See {result.folder / 'compare.html'}, {result.folder / 'compare.json'}")
    return DONE


def print_benchmark(result: "Result") -> int:
    say("\n".join(aligned(result.metrics["table"])))
    say(result.metrics["caption"])
    for run, reason in result.failed.items():
        say(f"Failed: {run}: {reason}", style="red")
    _print_cautions(result.metrics["cautions"], result.metrics["caution_codes"])
    say(f"See {result.folder / 'benchmark.html'}, and the .md, .tex and .csv beside it.")
    return SOME_FAILED if result.failed else DONE


def print_readers(result: "Result") -> int:
    _print_failures(result.failed, most=len(result.failed))
    for name, values in result.metrics["readers"].items():
        reader = Agreement.model_validate(values)
        line = (
            f"{name}: {count(reader.slides, 'slide')} reviewed, {count(reader.regions, 'region')}, "
            f"{count(reader.accepted, 'finding')} accepted and {reader.rejected:,} rejected."
        )
        if reader.agrees:
            line += f" Agrees with {reader.agrees.yes} of {reader.agrees.n} predictions."
        say(line)
    for values in result.metrics["between_readers"]:
        pair = ReaderPair.model_validate(values)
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
    checked = report.slides - len(report.excluded)
    passed = f"{len(report.passed):,} of {count(checked, 'slide')} passed."
    if report.excluded:
        passed += f" Not read, as excluded: {len(report.excluded):,} more."
    if report.refusals:
        say(f"{passed} {count(len(report.refusals), 'problem')} would stop 'run'.")
        return REFUSED
    say(passed)
    return SOME_FAILED if report.failed else DONE


def print_presets(presets: Sequence["Preset"], download: str | None) -> int:
    if download is not None:
        say(f"The weights of {download} are on this machine.")
        return DONE
    rows = [("Name", "Trained on", "Size", "Licence", "Access", "Tried", "Here")]
    for preset in presets:
        row = (
            preset.name,
            "pathology" if preset.pathology else "photographs",
            str(preset.dimensions),
            preset.licence,
            "gated" if preset.gated else "open",
            "yes" if preset.tried else "no",
            "yes" if preset.downloaded else "no",
        )
        rows.append(row)
    say("\n".join(aligned(rows)))
    say("\nTried: run with its real weights. Here: downloaded (see --download).")
    say("--encoder also takes any pretrained timm model, hf-hub:REPO, a folder, NAME=FILE,")
    say("or MODULE:FUNCTION.")
    return DONE


def print_findings(findings: Sequence["Finding"]) -> int:
    for finding in findings:
        if finding.passed:
            say(f"ok   {finding.name}: {finding.text}")
        else:
            say(f"FAIL {finding.name}: {finding.text}", style="red")
    return DONE if all(finding.passed for finding in findings) else SOME_FAILED


def print_exploration(result: "Result") -> int:
    found = Exploration.model_validate(result.metrics)
    for column in found.predictable.values():
        say(column.sentence)
    say(f"{count(len(found.types), 'tissue type')}.")
    for tissue in found.types:
        if tissue.marks:
            say(f"Type {tissue.type}: {' '.join(tissue.marks)}")
    say(f"Odd slides: {listing(found.odd_slides) or 'none'}.")
    pairs = [" and ".join(pair.slides) for pair in found.duplicates]
    say(f"Near duplicates: {listing(pairs, 3) or 'none'}.")
    drivers = found.drivers.outputs if found.drivers else ()
    for driver in drivers:
        low_end, high_end = driver.ends
        highest = driver.types[0]
        lowest = driver.types[-1]
        parts = []
        if highest.evidence > 0:
            parts.append(f"type {highest.type} ({highest.evidence:+.3g}, {high_end})")
        if lowest.evidence < 0:
            parts.append(f"type {lowest.type} ({lowest.evidence:+.3g}, {low_end})")
        say(f"Most evidence on {driver.output}: {' and '.join(parts) or 'none'}.")
    if found.drivers and drivers:
        say(f"Evidence is in {found.drivers.unit}.")
    return _print_without_metrics(result, ("explore.html", "clusters.csv"))


def print_hits(result: "Result") -> int:
    hits = result.metrics["hits"][:MOST_HITS]
    if hits:
        rows = [list(hits[0])]
        for hit in hits:
            rows.append(["" if cell is None else str(cell) for cell in hit.values()])
        say("\n".join(aligned(rows)))
    return _print_without_metrics(result, ("similar.html", "similar.csv"))


def _print_without_metrics(result: "Result", files: Sequence[str]) -> int:
    """Print a result whose `metrics` are not those of a model. Its cautions are still printed."""
    return print_result(replace(result, metrics={"cautions": result.metrics["cautions"]}), files)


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
        _print_headline(_main_heading(metrics), metrics, scoring)
        _print_secondary_measures(metrics, scoring)
    if metrics.validation is not None:
        say(
            f"On the validation part: {scoring.measures[metrics.measure]} {metrics.validation:.3f}."
        )
    for fold, values in metrics.tuned.items():
        say(f"Fold {fold} chose {describe(values)}.")
    for evaluation in metrics.evaluations:
        has_more = evaluation.subgroups or evaluation.sites or evaluation.at_prevalence
        if evaluation.slide == metrics.slide and not has_more:
            continue
        heading = f"Against {evaluation.endpoint or 'the labels'}, as given to 'evaluate'"
        _print_headline(heading + _chosen_slides(evaluation), evaluation, scoring)
        if evaluation is metrics.evaluation:
            _print_secondary_measures(evaluation, scoring)
    _print_patch_measures(metrics)
    _print_map_check(metrics)
    if metrics.doubted_labels:
        say(f"Suspected label errors: {listing(metrics.doubted_labels)}.")
    _print_cautions(metrics.cautions, metrics.caution_codes)


def _main_heading(metrics: Metrics) -> str:
    is_training = metrics.kind == "cross-validation"
    if not is_training:
        heading = f"By {metrics.main_level}"
    elif len(metrics.by_fold) == 1:
        heading = f"On the test part, by {metrics.main_level}"
    else:
        heading = f"Out of fold, by {metrics.main_level}"
    if metrics.other_endpoints:
        heading += f", for {column_in_words(metrics.target)}"
    return heading if is_training else heading + _chosen_slides(metrics)


def _chosen_slides(metrics: Metrics) -> str:
    """The end of a heading, which names the rows that --where chose."""
    if not metrics.where or metrics.slide is None:
        return ""
    return f", in the {count(metrics.slide.n, 'slide')} with {listing(metrics.where)}"


def _print_headline(heading: str, metrics: Metrics, scoring: type[Scoring]) -> None:
    """Print the main measure, and how many slides it leaves out."""
    headline = f"{heading}: {scoring.headline(metrics.main)}."
    say(" ".join([headline, *within_groups(scoring, metrics)]))
    in_training = metrics.flow.counts.get("in_training") if metrics.flow else None
    if in_training:
        say(f"Left out of the figures, as known from training: {count(in_training, 'slide')}.")


def _print_secondary_measures(metrics: Metrics, scoring: type[Scoring]) -> None:
    at_threshold = _measures_text(metrics.main, "sensitivity", "specificity")
    if at_threshold:
        say(f"The predictions: {at_threshold}.")
    for name, test in metrics.at_prevalence.items():
        percent = 100 * test.prevalence["positive"]
        say(f"If {percent:g}% are {name}: {_measures_text(test, *test.measures)}.")
    for horizon, performance in metrics.main.horizons.items():
        say(f"By {horizon}: {_measures_text(performance, 'expected', 'observed', 'brier')}.")
    _print_difference("Combined minus clinical model", scoring, metrics.added_value)
    model = "Image" if metrics.image_model else "Model"
    _print_difference(f"{model} minus baseline", scoring, metrics.against_baseline)
    for groups in metrics.confounders.values():
        if groups.within and not groups.predicts_label:
            within = estimate(groups.within, groups.measure)
            say(f"Within each {groups.column}: {scoring.measures[groups.measure]} {within}.")
    _print_hazard_ratios(metrics)
    for column, subgroups in metrics.subgroups.items():
        for name, group in list(subgroups.groups.items())[:MOST_SUBGROUPS]:
            say(f"{column} {name}, {count(group.n, subgroups.level)}: {scoring.headline(group)}.")


def _measures_text(performance: Performance, *keys: str) -> str:
    """The name and estimate of each of these measures that is known."""
    known = [key for key in keys if performance.measures.get(key) is not None]
    return ", ".join(f"{MEASURE_NAMES[key].lower()} {estimate(performance, key)}" for key in known)


def _print_hazard_ratios(metrics: Metrics) -> None:
    adjusted = metrics.adjusted
    if not adjusted:
        return
    heading = f"Adjusted for {listing(adjusted.columns)}" if adjusted.columns else "Unadjusted"
    for suffix, scope in (("", ""), ("_within_sites", ", within sites")):
        if f"hazard_ratio_per_sd{suffix}" in adjusted.measures:
            ratio = estimate(adjusted, f"hazard_ratio_per_sd{suffix}")
            p_value = estimate(adjusted, f"likelihood_ratio{suffix}_p")
            say(f"{heading}{scope}: hazard ratio {ratio} per standard deviation, {p_value}.")


def _print_patch_measures(metrics: Metrics) -> None:
    patch = metrics.patch
    if patch.average_precision is not None:
        heading = "By patch"
        if patch.where:
            heading += f", in {count(patch.slides, 'slide')} with {listing(patch.where)}"
        say(f"{heading}: average precision {patch.average_precision:.3f}, AUROC {patch.auroc:.3f}.")
    if patch.average_precision_within_slides is not None:
        within = patch.average_precision_within_slides
        say(f"Within positive slides: patch average precision {within:.3f}.")
    if patch.dice is not None:
        line = f"Over a probability of 0.5: Dice {patch.dice:.3f}"
        if patch.froc is not None:
            line += f", lesion FROC {patch.froc:.3f}"
        if patch.false_patches:
            line += f"; false patches on the median normal slide: {patch.false_patches.median:g}"
        say(f"{line}.")
    if patch.area:
        line = f"Mean error of a slide's positive share: {patch.area.mean_error_of_share:.3f}"
        if patch.area.mean_error_mm2 is not None:
            line += f", or {patch.area.mean_error_mm2:.3g} mm²"
        say(f"{line}.")


def _print_map_check(metrics: Metrics) -> None:
    check = metrics.map_check
    if check is None:
        return
    if metrics.has_false_alarm_rates:
        alarm = "A finding with a false-alarm rate of 0.1 or under is"
    else:
        alarm = "Judged without false-alarm rates, the heatmaps raise an alarm"
    say(
        f"{alarm} on {check.background.with_findings:.0%} of background slides, and on "
        f"{check.others.with_findings:.0%} of the others."
    )


def _print_difference(
    heading: str, scoring: type[Scoring], differences: Mapping[str, Difference]
) -> None:
    """Print the paired difference in the task's main measure, if there is one."""
    key = scoring.main_measure()
    difference = differences.get(key)
    if difference:
        text = f"{scoring.measures[key]} {paired_estimate(difference)}"
        say(f"{heading}: {text}, {p_text(difference.p_value)}.")


def _print_cautions(cautions: Sequence[str], codes: Sequence[str] = ()) -> None:
    """The files of earlier releases, and some add-ons, give no codes."""
    for caution, code in zip_longest(cautions, codes, fillvalue=""):
        say(f"Caution: {caution}", style="bold red" if is_serious(code) else "yellow")
