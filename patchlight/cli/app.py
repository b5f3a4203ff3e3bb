"""The command line."""

import inspect
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_type_hints

from cyclopts import App, CycloptsError, Group, Parameter

import patchlight
from patchlight.cli import summaries
from patchlight.cli.summaries import (
    DONE,
    REFUSED,
    STOPPED,
    print_exploration,
    print_hits,
    print_result,
)
from patchlight.cli.terminal import reporting, say
from patchlight.pipeline.keywords import (
    CalibrateKeywords,
    CompareKeywords,
    EncodeKeywords,
    EvaluateKeywords,
    ExploreKeywords,
    ExportForm,
    ExtractKeywords,
    PredictKeywords,
    RunKeywords,
    SimilarKeywords,
    SubmitKeywords,
    TileKeywords,
    TrainKeywords,
)
from patchlight.release import VERSION
from patchlight.settings import GROUPS

Command = Callable[..., int]
# In Python, `predict` has an argument called model already.
_FLAGS = {"model_class": ["--model", "--model-class"]}
_HEADINGS = {group: Group(str(group.__doc__), sort_key=i) for i, group in enumerate(GROUPS, 1)}


def with_flags(keywords: type) -> Callable[[Command], Command]:
    """Show a command's `**settings` as these keywords. It is given only those that are typed."""

    def decorate(command: Command) -> Command:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group, heading in _HEADINGS.items():
            # Without their limits, which `Settings` checks and words, as it does for a YAML file.
            types = get_type_hints(group)
            for name, field in group.model_fields.items():
                if name in keywords.__annotations__:
                    names = None if "model" in keywords.__annotations__ else _FLAGS.get(name)
                    flag = Parameter(names, help=field.description, group=heading)
                    hint = Annotated[types[name], flag]  # type: ignore[valid-type]
                    kind = inspect.Parameter.KEYWORD_ONLY
                    parameters.append(
                        inspect.Parameter(name, kind, default=field.default, annotation=hint)
                    )
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


app = App(
    name="patchlight",
    help="From H&E whole-slide images to slide predictions and heatmaps. For research only.",
    version=VERSION,
    default_parameter=Parameter(negative_iterable=(), negative_none=(), show_env_var=False),
    help_format="plaintext",
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)

Slides = Annotated[Path, Parameter(help="A slide, a folder of slides, or a table of their paths.")]
Folder = Annotated[Path, Parameter(help="An output folder.")]
Out = Annotated[Path, Parameter(help="The output folder.")]
Labels = Annotated[Path, Parameter(help="A CSV, TSV or Excel table: slide, patient, label.")]
AnyLabels = Annotated[
    Path | None, Parameter(help="A table: slide and, as needed, patient, label, mpp and exclude.")
]
Config = Annotated[Path | None, Parameter(help="A YAML file of settings. A flag beats it.")]
SlideFolder = Annotated[Path | None, Parameter(help="Where the slides are, if they have moved.")]
Model = Annotated[
    Path, Parameter(help="The output folder of train, run or calibrate, or its model/.")
]
NewSlides = Annotated[Path, Parameter(help="Slides as for run, or features as for train.")]
Explored = Annotated[Path, Parameter(help="Any output folder, or a folder of feature files.")]
Descriptions = Annotated[Path | None, Parameter(help="A table: slide, patient and any columns.")]


def _call(command: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    with reporting() as progress:
        return command(*arguments, **named, progress=progress)


@app.command(sort_key=0)
def demo(*, out: Out = Path("patchlight-demo")) -> int:
    """Run the whole pipeline on a small synthetic cohort."""
    status = print_result(_call(patchlight.demo, out=out))
    say(f"Open {out / 'report.html'} or {out / 'heatmaps' / 'synthetic-01.html'} in a browser.")
    return status


@app.command(sort_key=1)
@with_flags(RunKeywords)
def run(
    slides: Slides, /, *, labels: Labels, out: Out, config: Config = None, **settings: Any
) -> int:
    """Extract features, then train: a model, out-of-fold results and heatmaps."""
    result = _call(patchlight.run, slides, labels=labels, out=out, config=config, **settings)
    return print_result(result, "report.html", "heatmaps")


@app.command(sort_key=2)
@with_flags(RunKeywords)
def check(
    slides: Slides, /, *, labels: AnyLabels = None,
    estimate: Annotated[
        bool, Parameter(help="Also time a few slides here, for hours and disk.", negative=())
    ] = False,
    config: Config = None, **settings: Any,
) -> int:  # fmt: skip
    """Find every problem with slides and their table, from headers alone."""
    named = {"labels": labels, "estimate": estimate, "config": config}
    report = _call(patchlight.check, slides, **settings, **named)
    return summaries.print_check(report)


@app.command(sort_key=3)
@with_flags(TileKeywords)
def tile(
    slides: Slides, /, *, out: Out, labels: AnyLabels = None, config: Config = None, **settings: Any
) -> int:
    """Draw tissue masks and patch grids, to review before encoding."""
    result = _call(patchlight.tile, slides, labels=labels, out=out, config=config, **settings)
    return print_result(
        result, "tissue.html", "slides.csv", pending="tiled and waiting to be encoded"
    )


@app.command(sort_key=4)
@with_flags(ExtractKeywords)
def extract(
    slides: Slides, /, *, out: Out, labels: AnyLabels = None, config: Config = None, **settings: Any
) -> int:
    """Store the features of each slide's patches."""
    result = _call(patchlight.extract, slides, labels=labels, out=out, config=config, **settings)
    return print_result(result, "features", "slides.csv")


@app.command(sort_key=5)
@with_flags(TrainKeywords)
def train(
    features: Annotated[Path, Parameter(help="An output folder, or a folder of feature files.")],
    /, *, labels: Labels, out: Out, config: Config = None,
    **settings: Any,
) -> int:  # fmt: skip
    """Cross-validate and save a model on stored features."""
    result = _call(patchlight.train, features, labels=labels, out=out, config=config, **settings)
    return print_result(result, "report.html", "heatmaps")


@app.command(sort_key=6)
@with_flags(PredictKeywords)
def predict(
    model: Model, slides: NewSlides, /, *, out: Out, labels: AnyLabels = None,
    config: Config = None,
    **settings: Any,
) -> int:  # fmt: skip
    """Give labels and heatmaps for new slides.

    The encoder, overlap and tissue settings are the model's own, whatever default is shown below.
    """
    named = {"labels": labels, "out": out, "config": config}
    result = _call(patchlight.predict, model, slides, **settings, **named)
    return print_result(result, "predictions.csv", "report.html", "heatmaps")


@app.command(sort_key=6.5)
@with_flags(CalibrateKeywords)
def calibrate(
    model: Model,
    slides: Annotated[Path | None, Parameter(help="Another lab's slides or features.")] = None,
    /, *, out: Out, labels: AnyLabels = None, config: Config = None,
    **settings: Any,
) -> int:  # fmt: skip
    """Set a model's operating point, or fit its calls to a few of another lab's slides."""
    named = {"labels": labels, "out": out, "config": config}
    return print_result(_call(patchlight.calibrate, model, slides, **settings, **named), "model")


@app.command(sort_key=7)
@with_flags(EvaluateKeywords)
def evaluate(
    folder: Folder, /, *, labels: Labels,
    annotations: Annotated[Path | None, Parameter(help="Outlines or masks, by slide.")] = None,
    config: Config = None, **settings: Any,
) -> int:  # fmt: skip
    """Score a folder's predictions against labels and annotations."""
    named = {"labels": labels, "annotations": annotations, "config": config}
    result = _call(patchlight.evaluate, folder, **settings, **named)
    print_result(result, "report.html", "metrics.json")
    return DONE


@app.command(sort_key=8)
@with_flags(CompareKeywords)
def compare(
    *folders: Annotated[Path, Parameter(help="Two or more output folders.")],
    out: Out, labels: AnyLabels = None, config: Config = None, **settings: Any,
) -> int:  # fmt: skip
    """Compare results on the same patients, with paired differences."""
    result = _call(patchlight.compare, *folders, out=out, labels=labels, config=config, **settings)
    return summaries.print_comparison(result)


@app.command(sort_key=8.3)
@with_flags(ExploreKeywords)
def explore(
    features: Explored, /, *, out: Out, labels: Descriptions = None, config: Config = None,
    **settings: Any,
) -> int:  # fmt: skip
    """Map a cohort's slides and tissue types and, for a trained folder, what drives its model."""
    result = _call(patchlight.explore, features, labels=labels, out=out, config=config, **settings)
    return print_exploration(result)


@app.command(sort_key=8.6)
@with_flags(SimilarKeywords)
def similar(
    features: Explored, /, *,
    slide: Annotated[str, Parameter(help="The slide to look for, by its name.")],
    out: Out, labels: Descriptions = None, config: Config = None, **settings: Any,
) -> int:  # fmt: skip
    """Find other patients' slides that are like a slide, or their patches like a place in it."""
    named = {"slide": slide, "labels": labels, "out": out, "config": config}
    return print_hits(_call(patchlight.similar, features, **settings, **named))


@app.command(sort_key=9)
def view(
    folder: Folder, /, *,
    port: Annotated[int, Parameter(help="0 takes a free one.")] = 0,
    slide_folder: SlideFolder = None,
) -> int:  # fmt: skip
    """Browse and review a folder's heatmaps over the slides, at full resolution."""
    with reporting(), patchlight.view(folder, port=port, slide_folder=slide_folder) as viewer:
        say(f"Open {viewer.url}")
        say("Anyone on this machine with that address can see and review the slides. Ctrl-C stops.")
        with suppress(KeyboardInterrupt):
            threading.Event().wait()
    return DONE


@app.command(sort_key=10)
def status(folder: Folder, /) -> int:
    """Count an output folder's slides by status."""
    return print_result(patchlight.status(folder))


@app.command(sort_key=11)
def export(
    folder: Folder, /, *,
    to: Annotated[
        tuple[ExportForm, ...],
        Parameter(help="What to write: one or several.", consume_multiple=True),
    ] = ("ome-tiff",),
    slides: Annotated[
        tuple[str, ...], Parameter(help="Only these slides, by name.", consume_multiple=True)
    ] = (),
    mpp: Annotated[float, Parameter(help="The OME-TIFF is about this fine, or finer.")] = 2.0,
    top: Annotated[int, Parameter(help="How many patches for, and how many against.")] = 8,
    size: Annotated[int, Parameter(help="The slide's longer side in the PNG, in pixels.")] = 2000,
    opacity: Annotated[float, Parameter(help="Of the colours, from 0 to 1.")] = 0.5,
    side_by_side: Annotated[
        bool, Parameter(help="Put the bare slide beside the PNG's heatmap.", negative=())
    ] = False,
    slide_folder: SlideFolder = None,
    out: Annotated[Path | None, Parameter(help="The shared copy's folder; or else share/.")] = None,
    blind: Annotated[
        bool, Parameter(help="Let the reader decide before the model is shown.", negative=())
    ] = False,
    with_names: Annotated[
        bool, Parameter(help="Share slide names, patients and labels, not pseudonyms.", negative=())
    ] = False,
    max_mb: Annotated[
        float | None, Parameter(help="The copy's largest size. Findings get full resolution first.")
    ] = None,
    dry_run: Annotated[bool, Parameter(help="Only say the copy's size.", negative=())] = False,
) -> int:  # fmt: skip
    """Write stored results as pictures, tables, records or DICOM, or as a copy to share."""
    named = {"to": to, "slides": slides, "mpp": mpp, "top": top, "slide_folder": slide_folder}
    named |= {"size": size, "opacity": opacity, "side_by_side": side_by_side}
    named |= {"out": out, "blind": blind, "with_names": with_names}
    named |= {"max_mb": max_mb, "dry_run": dry_run}
    homes = {"share": "index.html", "patches": "patches", "scores-tiff": "scores"}
    homes |= {"json": "results", "dicom": "dicom"}
    written = sorted({homes.get(form, "heatmaps") for form in to})
    pending = "not copied" if dry_run else "with no prediction"
    return print_result(_call(patchlight.export, folder, **named), *written, pending=pending)


@app.command(sort_key=12)
def collect(
    folder: Folder, /,
    *files: Annotated[Path, Parameter(help="Returned reviews, or QuPath files named by slide.")],
    reader: Annotated[str, Parameter(help="Who made the QuPath or ASAP files.")] = "QuPath",
) -> int:  # fmt: skip
    """Take returned reviews and corrected regions into an output folder."""
    with reporting():
        result = patchlight.collect(folder, *files, reader=reader)
    return summaries.print_readers(result)


@app.command(sort_key=13)
@with_flags(SubmitKeywords)
def submit(
    slides: Slides, /, *, out: Out, labels: AnyLabels = None,
    predict: Annotated[Path | None, Parameter(help="Predict with this model's folder.")] = None,
    dry_run: Annotated[bool, Parameter(help="Only write the scripts.", negative=())] = False,
    config: Config = None, **settings: Any,
) -> int:  # fmt: skip
    """Queue extraction as a Slurm job array, with training after it; or queue prediction."""
    named = {"labels": labels, "out": out, "dry_run": dry_run, "config": config}
    submission = _call(patchlight.submit, slides, predict=predict, **settings, **named)
    tasks, script = submission.tasks, submission.script
    if dry_run:
        say(f"Nothing is queued. To queue an array of {tasks}, run {script} with bash.")
    else:
        say(f"Queued as job {' and '.join(submission.job_ids)}, the first an array of {tasks}.")
        say(f"Logs go to {script.parent / 'logs'}; 'patchlight status' counts the slides.")
    return DONE


@app.command(sort_key=14)
def encoders(
    *, download: Annotated[str | None, Parameter(help="Fetch this encoder's weights now.")] = None
) -> int:
    """List the encoders, or download one for nodes with no internet."""
    with reporting():
        presets = patchlight.encoders(download=download)
    if download is None:
        return summaries.print_presets(presets)
    say(f"The weights of {download} are on this machine.")
    return DONE


@app.command(sort_key=15)
@with_flags(EncodeKeywords)
def doctor(*, out: Out = Path(), config: Config = None, **settings: Any) -> int:
    """Try the GPU, codecs, weights and write access on this machine."""
    with reporting():
        findings = patchlight.doctor(out=out, config=config, **settings)
    return summaries.print_findings(findings)


def execute(words: Sequence[str]) -> int:
    """Run one command and give its exit status."""
    try:
        return app(list(words), exit_on_error=False, print_error=False) or DONE
    except CycloptsError as error:
        say(f"Error: {error}", error=True, style="red")
        return REFUSED
    except patchlight.PatchlightError as error:
        is_stopped = isinstance(error, patchlight.StoppedError)
        say(f"{'Stopped' if is_stopped else 'Error'}: {error}", error=True, style="red")
        return STOPPED if is_stopped else REFUSED
    except KeyboardInterrupt:
        say("Stopped. Finished work is kept; run the command again to go on.", error=True)
        return STOPPED


def main() -> NoReturn:
    # Schedulers and containers stop a job with SIGTERM, which should tidy up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(execute(sys.argv[1:]))
