"""Another scan under the name of a slide that an output folder already holds.

It may be another patient's. In a folder of predictions it is turned away, unless the user says to
overwrite, and then it inherits nothing. Elsewhere it is encoded in the earlier one's place: the
features are all that changes, since each training takes its patients from the table anew.
"""

import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.discovery import fingerprint
from patchlight.concurrency import map_files
from patchlight.errors import InputError
from patchlight.store.folder import OutputFolder
from patchlight.store.migration import stored_predictions
from patchlight.store.outcomes import Outcome
from patchlight.store.predictions import write_predictions
from patchlight.store.records import load_record
from patchlight.store.result import read_result
from patchlight.tiling.dicom import is_dicom, series_files

log = logging.getLogger(__name__)

# As a prediction's `inputs_digest`, this says that its patient has lost a slide since.
PATIENT_CHANGED = "patient changed"


class TurnedAway(Outcome):
    """An outcome that is reported but never stored, since an earlier scan keeps the name."""


def guard_predictions(
    folder: OutputFolder, outcomes: Collection[Outcome], overwrite: bool
) -> tuple[dict[str, Outcome], list[str]]:
    """The outcomes that are turned away, and the slides whose predictions are to be withdrawn."""
    pairs = _other_scans(folder, outcomes)
    predicted = _predicted_slides(folder) if pairs else set()
    clashing = [new for _, new in pairs if new.slide in predicted]
    if overwrite:
        return {}, [new.slide for new in clashing]
    return {new.slide: _turned_away(new) for new in clashing}, []


def guard_features(folder: OutputFolder, outcomes: Collection[Outcome]) -> None:
    """A changed or moved file is done again, but one of two files must not replace the other."""
    for earlier, new in _other_scans(folder, outcomes):
        if earlier.status != "done" or new.status != "pending":
            continue
        if earlier.path != new.path and Path(earlier.path).exists():
            raise InputError(
                f"The output folder already holds the slide '{new.slide}', from {earlier.path}, "
                f"and {new.path} is another file. Rename one, or choose another folder with --out."
            )
        log.warning("%s takes the place of an earlier file, as '%s'.", new.path, new.slide)


def withdraw_predictions(folder: OutputFolder, slides: Collection[str]) -> None:
    """Remove these slides' results before their successors are stored, which must inherit nothing.

    The patients' other slides are marked first, so that they are scored again after a kill too.
    """
    stored = stored_predictions(folder) if slides else {}
    patients = {stored[slide].patient for slide in slides if slide in stored}
    others = [p for p in stored.values() if p.patient in patients and p.slide not in slides]
    stale = {"inputs_digest": PATIENT_CHANGED}
    write_predictions(folder, [prediction.model_copy(update=stale) for prediction in others])
    for slide in slides:
        log.info("The result of '%s' is replaced by that of another scan.", slide)
        for path in (folder.scores(slide), *folder.made_from_scores(slide)):
            path.unlink(missing_ok=True)
        folder.remove_prediction(slide)


def _other_scans(
    folder: OutputFolder, outcomes: Iterable[Outcome]
) -> list[tuple[Outcome, Outcome]]:
    """The stored and the new outcome of each slide whose file is not shown to be the same scan."""

    def pair(new: Outcome) -> tuple[Outcome, Outcome] | None:
        earlier = load_record(Outcome, folder.outcome(new.slide))
        if earlier is None or earlier.scan_id in ("", new.scan_id):
            return None
        return None if _has_gained_a_level(Path(new.path), earlier.scan_id) else (earlier, new)

    return list(filter(None, map_files(pair, outcomes)))


def _has_gained_a_level(path: Path, earlier_fingerprint: str) -> bool:
    """Whether the earlier file is a coarser level of this DICOM slide."""
    if is_dicom(path):
        levels = series_files(path, filter(is_dicom, path.parent.iterdir()))
        with suppress(OSError):
            return any(fingerprint(level) == earlier_fingerprint for level in levels)
    return False


def _predicted_slides(folder: OutputFolder) -> set[str]:
    result = read_result(folder)
    if result is None or result.kind != "predict":
        return set()
    # A prediction's file outlasts damage to its features, and a folder of version 1 has no files.
    return {path.stem for path in folder.prediction_files()} | stored_predictions(folder).keys()


def _turned_away(new: Outcome) -> TurnedAway:
    refused = TurnedAway(**dict(new))
    if new.status == "excluded" or not new.scan_id:
        return refused  # It has a reason of its own.
    reason = (
        "The output folder holds the result of another scan under this name, which may be another "
        "patient's, and is kept. Rename the new file. To replace the result instead, give this "
        "file to 'predict' with --overwrite."
    )
    return refused.model_copy(update={"status": "failed", "reason": reason})
