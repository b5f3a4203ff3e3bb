"""The losses of every epoch, as history.csv and as TensorBoard's event files."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from patchlight.errors import InputError
from patchlight.models.tuning import Candidate
from patchlight.store.folder import OutputFolder, file_name
from patchlight.store.model_info import ModelInfo
from patchlight.store.records import write_rows

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

    from patchlight.models.fold import OnMemberLosses


def write_history(folder: OutputFolder, info: ModelInfo) -> None:
    """Write history.csv, unless the model has no epochs or its release did not record them."""
    rows = [row for fold in info.folds for row in fold.history_rows()]
    if rows:
        write_rows(folder.table("history"), rows)


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            "--tensorboard needs TensorBoard: pip install 'patchlight[tensorboard]'. Without it, "
            "history.csv has the same losses."
        )


def events_of(folder: OutputFolder, model: str, inputs_digest: str) -> Path:
    """Where a training's events go. Each has its own folder, so earlier ones stay apart."""
    return folder.tensorboard / f"{file_name(model)}-{inputs_digest[:8]}"


def fold_name(fold: str, tuned: Candidate) -> str:
    """The name of a fold's folder of events."""
    values = "".join(f",{setting}={value}" for setting, value in tuned.items())
    return f"fold-{file_name(fold)}{values}"


@contextmanager
def event_writer(path: Path) -> Iterator["OnMemberLosses"]:
    """A function that writes an epoch's losses at once, where TensorBoard can show them."""
    from torch.utils.tensorboard import SummaryWriter

    # A fold that was interrupted is trained again from its first epoch.
    shutil.rmtree(path, ignore_errors=True)
    with ExitStack() as writers:

        @cache
        def writer_of(member: int) -> "SummaryWriter":
            return writers.enter_context(SummaryWriter(path / f"member-{member}"))

        def write(member: int, epoch: int, training: float, validation: float | None) -> None:
            writer = writer_of(member)
            writer.add_scalar("train_loss", training, epoch)
            if validation is not None:
                writer.add_scalar("validation_loss", validation, epoch)
            writer.flush()

        yield write


def write_missing_events(folder: OutputFolder, info: ModelInfo) -> None:
    """Write the events of folds that were trained without --tensorboard."""
    for fold in info.folds:
        path = events_of(folder, info.model, info.inputs_digest) / fold_name(fold.name, fold.tuned)
        if path.exists():
            continue
        with event_writer(path) as write:
            for member, epochs in enumerate(fold.history):
                for epoch, (training, validation) in enumerate(epochs, 1):
                    write(member, epoch, training, validation)
