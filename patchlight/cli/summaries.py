"""What is printed when a command ends. Each function gives the exit status."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from patchlight.cli.terminal import say
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_type
from patchlight.tasks.intervals import difference_text, p_text, with_interval
from patchlight.text import count, listing

if TYPE_CHECKING:
    from patchlight import CheckReport, Finding, Preset, Result

DONE, SOME_FAILED, REFUSED, STOPPED = range(4)
MOST_REASONS = 10


def print_result(result: "Result", *to_open: str, pending: str = "pending") -> int:
    names = {"pending": pending, "no_tissue": "with no tissue"}
    counts = (f"{n:,} {names.get(status, status)}" for status, n in result.counts.items() if n)
    say(f"{count(sum(result.counts.values()), 'slide')}: {', '.join(counts) or 'nothing to do'}.")
    _print_failures(result.failed, MOST_REASONS)
    _print_metrics(result.metrics)
    for note in result.notes:
        say(f"Note: {note}", style="yellow")
    if paths := [str(result.folder / name) for name in to_open if (result.folder / name).exists()]:
        say(f"See {', '.join(paths)}")
    return SOME_FAILED if result.failed else DONE


def print_comparison(result: "Result") -> int:
    comparison, task = result.metrics, task_type(result.metrics)
    say(
        f"By {comparison['level']}, on {count(comparison['slides'], 'slide')} of "
        f"{count(comparison['patients'], 'patient')}:"
    )
    for name, level in comparison["results"].items():
        say(f"{name}: {task.headline(level)}.")
    for pair in comparison["differences"]:
        _print_difference(f"{pair['first']} minus {pair['second']}", task, pair["measures"])
    _print_cautions(comparison)
    say(f"See {result.folder / 'compare.html'}, {result.folder / 'compare.json'}")
    return DONE


def print_readers(result: "Result") -> int:
    _print_failures(result.failed, most=len(result.failed))
    for name, own in result.metrics["readers"].items():
        agrees = " Agrees with {yes} of {n} calls.".format(**own["agrees"]) if own["agrees"] else ""
        say(
            f"{name}: {count(own['slides'], 'slide')}, {count(own['regions'], 'region')}, "
            f"{count(own['accepted'], 'finding')} accepted and {own['rejected']:,} "
            f"rejected.{agrees}"
        )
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
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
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


def _print_metrics(metrics: Mapping[str, Any]) -> None:
    headline = task_type(metrics).headline
    if "main_level" in metrics:
        level = metrics["main_level"]
        heading = "Out of fold, by" if metrics["kind"] == "cross-validation" else "By"
        say(f"{heading} {level}: {headline(metrics[level])}.")
        _print_difference(
            "Model minus baseline", task_type(metrics), metrics.get("against_baseline", {})
        )
    other = metrics.get("evaluation")
    if other and other["slide"] != metrics["slide"]:
        say(f"Against the labels given to 'evaluate': {headline(other[other['main_level']])}.")
    for part in filter(None, (metrics, other)):
        if "likelihood_ratio_p" in (adjusted := part.get("adjusted", {})):
            ratio, test = (
                with_interval(adjusted, key)
                for key in ("hazard_ratio_per_sd", "likelihood_ratio_p")
            )
            say(
                f"Adjusted for {listing(adjusted['columns'])}: hazard ratio {ratio} per standard "
                f"deviation, {test}."
            )
        for column, subgroups in part.get("subgroups", {}).items():
            for name, own in list(subgroups["groups"].items())[:MOST_REASONS]:
                say(f"{column} {name}, {count(own['n'], subgroups['level'])}: {headline(own)}.")
    if (precision := metrics.get("patch", {}).get("average_precision")) is not None:
        say(f"By patch: average precision {precision:.3f}, AUROC {metrics['patch']['auroc']:.3f}.")
    if metrics.get("patch", {}).get("dice") is not None:
        say(f"Over a probability of 0.5: {_hot_patch_figures(metrics['patch'])}.")
    _print_cautions(metrics)


def _print_difference(what: str, task: type[Task], differences: Mapping[str, Any]) -> None:
    if own := differences.get(task.main_measure()):
        say(f"{what}: {task.measures[task.main_measure()]} {difference_text(own)}, {p_text(own)}.")


def _print_cautions(metrics: Mapping[str, Any]) -> None:
    for caution in metrics.get("cautions", []):
        say(f"Caution: {caution}", style="yellow")


def _hot_patch_figures(patch: Mapping[str, Any]) -> str:
    text = f"Dice {patch['dice']:.3f}"
    if patch["froc"] is not None:
        text += f", lesion FROC {patch['froc']:.3f}"
    if false := patch["false_patches"]:
        text += f"; false patches on the median normal slide: {false['median']:g}"
    return text
