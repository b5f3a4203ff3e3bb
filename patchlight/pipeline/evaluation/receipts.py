"""A benchmark's receipts, which show that a run and its inputs are as they were when it ended.

A receipt decides nothing. A run without one is given to `train`, which repairs what it must.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from patchlight.cohort.splits import read_split_files
from patchlight.features.feature_set import FeatureSet
from patchlight.pipeline.training.request import Request
from patchlight.release import VERSION
from patchlight.store.folder import OutputFolder
from patchlight.store.metrics import Difference
from patchlight.store.records import Record, digest, load_record

RECEIPT_FILE = ".receipt.json"


class Receipt(Record):
    """What a run was when it ended.

    Attributes:
        state: A digest of its inputs and of its folder's files.
        compared_with: The state of the run from which `difference` was measured, if any.
    """

    format_version: int = 4
    state: str
    compared_with: str = ""
    difference: Difference | None = None

    @classmethod
    def of(cls, folder: OutputFolder) -> "Receipt | None":
        return load_record(cls, folder.root / RECEIPT_FILE)

    def keep_in(self, folder: OutputFolder) -> None:
        self.save(folder.root / RECEIPT_FILE)


def state_of(folder: OutputFolder, inputs_digest: str) -> str:
    return digest(inputs_digest, files_digest([folder.root]))


def is_unchanged(folder: OutputFolder, inputs_digest: str) -> bool:
    """Whether a run ended on these inputs, and no file in its folder was touched since."""
    receipt = Receipt.of(folder)
    return receipt is not None and receipt.state == state_of(folder, inputs_digest)


def study_digest(request: Request, features: FeatureSet) -> str:
    """A digest of all that a training reads, besides its settings and its own folder."""
    read = [file.path for file in features.files.values()]
    if request.source:
        read += [request.source.reviews, request.source.review_log]
    splits = request.settings.splits
    return digest(
        VERSION,
        repr(request.labels),
        read_split_files(splits) if splits else None,
        [outcome.model_dump_json() for outcome in features.outcomes.values()],
        features.content_ids(features.files, with_geometry=True),
        [file.why_no_layout for file in features.files.values()],
        files_digest(read),
    )


def files_digest(paths: Iterable[Path]) -> str:
    """A digest that changes if one of these files, or one in these folders, is written or lost."""
    stamps = []
    for path in paths:
        for file in _files_in(path):
            try:
                status = os.stat(file)  # noqa: PTH116
            except FileNotFoundError:
                continue
            name = file.removeprefix(str(path.parent))
            stamps.append((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(sorted(stamps))


def _files_in(path: Path) -> Iterator[str]:
    """The file itself, or a folder's files, as text, since a `Path` costs more than a stat."""
    if not path.is_dir():
        yield str(path)
        return
    for folder, _, names in os.walk(path):
        yield from (folder + os.sep + name for name in names if name != RECEIPT_FILE)
