"""The report's figure of the losses in each epoch, and its table of what was tuned."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from patchlight.report.plotting import COLOURS, Plot, shortened, showing
from patchlight.store.model_info import FoldInfo


def training_plots(folds: Sequence[FoldInfo]) -> dict[str, Plot]:
    """The training and held-out losses side by side, if the folds have recorded any."""
    rows = [row for fold in folds for row in fold.history_rows()]
    if not rows:
        return {}
    training, held_out = Figure((9.2, 3.6), layout="constrained").subplots(1, 2, sharex=True)
    for number, fold in enumerate(folds):
        colour = COLOURS[number % len(COLOURS)]
        for member, epochs in enumerate(fold.history):
            # The legend has a line for each fold, as long as the colours tell the folds apart.
            is_named = member == 0 and len(folds) <= len(COLOURS)
            label = f"Fold {shortened(fold.name)}" if is_named else None
            losses = np.array(epochs, float).T
            for axes, values in zip((training, held_out), losses, strict=True):
                axes.plot(np.arange(len(values)) + 1, values, color=colour, lw=1.2, label=label)
                axes.plot(fold.epoch, values[fold.epoch - 1], "o", color=colour, markersize=5)
    for axes, title in ((training, "Training loss"), (held_out, "Held-out loss")):
        axes.set(title=title, xlabel="Epoch", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if len(folds) <= len(COLOURS):
        training.legend(loc="upper right")
    kept_epochs = [(fold.name, fold.epoch) for fold in folds]
    return showing({"history": Plot(training, rows)}, rows, kept_epochs) | _trials(folds)


def _trials(folds: Sequence[FoldInfo]) -> dict[str, Plot]:
    """The table of what --tune tried, if it tried anything."""
    rows = []
    for fold in folds:
        for trial in fold.trials:
            result = {"measure": trial.measure, "loss": trial.loss}
            chosen = {"chosen": trial.values == fold.tuned}
            rows.append({"fold": fold.name, **trial.values, **result, **chosen})
    return {"tuning": Plot(None, rows)} if rows else {}
