"""Deciding from the files alone which slides are finished, need work, or are refused."""

import hashlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.labels import Labels
from patchlight.cohort.slide_files import find_annotations, fingerprint
from patchlight.concurrency import map_files
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, finished
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder, name_problem
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome, printable
from patchlight.store.predictions import write_predictions
from patchlight.store.recipe import SlideInputs, TissueChoice
from patchlight.store.records import load_record
from patchlight.store.result import read_result, stored_predictions
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Annotations, mask_classes, require_classes
from patchlight.tiling.dicom import is_dicom, series_files
from patchlight.tiling.label_masks import is_mask, read_regions

log = logging.getLogger(__name__)

MOST_CRASHES = 3
_EXCLUDED = "The label table excludes it."


def plan_slides(
    folder: OutputFolder, slides: Mapping[str, Path], labels: Labels | None, settings: Settings
) -> list[Outcome]:
    """Each slide's outcome as things stand. Those that are pending need a worker."""
    regions = (
        find_annotations(settings.roi, bool(settings.annotation_value)) if settings.roi else {}
    )
    masks = find_annotations(settings.masks) if settings.masks else {}

    def plan(name: str) -> Outcome:
        roi, mask = (printable(files[name]) if name in files else "" for files in (regions, masks))
        path = printable(slides[name])
        job = Outcome(slide=name, path=path, status="pending", roi_path=roi, mask_path=mask)
        if job.path != str(slides[name]):
            return job.with_status(
                "failed", "Its path is not valid UTF-8. Rename the file or its folder."
            )
        if problem := name_problem(name):
            return job.with_status("failed", problem)
        return _plan(folder, job, labels, settings)

    return map_files(plan, slides)


def current_features(folder: OutputFolder, job: Outcome, settings: Settings) -> FeatureFile | None:
    """The slide's feature file, if it is whole and was made from the job's inputs."""
    with suppress(SlideError):
        file = FeatureFile.open(folder.feature_file(job.slide, settings.format))
        is_enough = file.info.views >= settings.views and not _is_outdated(
            file.info.detector, settings
        )
        if job.inputs and file.info.inputs.still_hold(job.inputs) and is_enough:
            return file
    return None


def _plan(folder: OutputFolder, job: Outcome, labels: Labels | None, settings: Settings) -> Outcome:
    earlier = load_record(Outcome, folder.outcome(job.slide)) or job
    row = labels.rows.get(job.slide) if labels else None
    try:
        inputs = _inputs(job, settings)
    except OSError as error:
        stays_excluded = labels is None and earlier.status == "excluded"
        if stays_excluded or (row and row.exclude):
            return job.with_status("excluded", _EXCLUDED, inputs=earlier.inputs)
        return job.with_status(
            "failed", f"The file cannot be read: {error.strerror}. Check the path."
        )
    is_same_file = earlier.scan_id in ("", inputs.fingerprint)
    given_mpp, is_excluded = (row.mpp, row.exclude) if row else (None, False)
    if labels is None and is_same_file:
        # What an earlier table said of this file still stands. Another file inherits none of it.
        given_mpp = earlier.inputs.given_mpp if earlier.scan_id and earlier.inputs else None
        is_excluded = earlier.status == "excluded"
    inputs = inputs.model_copy(update={"given_mpp": given_mpp})
    if is_excluded:
        # The earlier inputs vouch for stored features, which another table may want.
        kept = earlier.inputs if is_same_file and earlier.inputs else inputs
        return job.with_status("excluded", _EXCLUDED, inputs=kept)
    if settings.roi and not job.roi_path:
        reason = f"--roi has no {job.slide}.geojson, .xml or mask. Annotate or exclude it."
        return job.with_status("failed", reason, inputs=inputs)
    job = job.with_status("pending", inputs=inputs)
    is_same = earlier.inputs is not None and earlier.inputs.still_hold(inputs)
    known = (
        earlier.model_copy(
            update={"path": job.path, "roi_path": job.roi_path, "mask_path": job.mask_path}
        )
        if is_same
        else job
    )
    return _as_files_show(folder, job, known, settings)


def _as_files_show(
    folder: OutputFolder, job: Outcome, known: Outcome, settings: Settings
) -> Outcome:
    if folder.tissue(job.slide).is_file():
        if file := current_features(folder, job, settings):
            return finished(known, file)
        if known.status == "no_tissue" and not _is_outdated(known.detector, settings):
            return known
    crashes = known.crashes if known.is_encoder_cleared else 0
    if crashes >= MOST_CRASHES:
        return known
    return job.with_status("pending", crashes=crashes, is_encoder_cleared=crashes > 0)


def _is_outdated(detector: int, settings: Settings) -> bool:
    return settings.retile and detector < DETECTOR_VERSION


def _sha256(path: str, classes: Sequence[str] = ()) -> str | None:
    if not path:
        return None
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update("\n".join(classes).encode())
    return digest.hexdigest()


def _inputs(job: Outcome, settings: Settings) -> SlideInputs:
    values = settings.annotation_value if is_mask(Path(job.roi_path)) else ()
    return SlideInputs(
        fingerprint=fingerprint(Path(job.path)),
        roi_sha256=_sha256(job.roi_path, (*settings.roi_class, *values)),
        mask_sha256=_sha256(job.mask_path),
        given_mpp=None,
        fallback_mpp=settings.slide_mpp,
        mpp=settings.mpp,
        patch_size=settings.patch_size,
        tissue=TissueChoice(**settings.model_dump(include=set(TissueChoice.model_fields))),
    )


# Another scan under the name of a slide that an output folder already holds.
# It may be another patient's. In a folder of predictions it is turned away, unless the user says to
# overwrite, and then it inherits nothing. Elsewhere it is encoded in the earlier one's place: the
# features are all that changes, since each training takes its patients from the table anew.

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


def check_drawn_files(
    folder: OutputFolder,
    slides: Collection[str],
    settings: Settings,
    trained_classes: Collection[str] = (),
) -> None:
    """`trained_classes` are those of the regions that a model was trained inside."""
    if settings.masks:
        masks = find_annotations(settings.masks)
        _require_a_slide("--masks", settings.masks, masks, slides, folder)
    if settings.roi:
        regions = find_annotations(settings.roi, bool(settings.annotation_value))
        _require_a_slide("--roi", settings.roi, regions, slides, folder)
        _check_classes(settings.roi, regions.values(), settings, trained_classes)


def _require_a_slide(
    option: str, source: Path, named: Collection[str], slides: Collection[str], folder: OutputFolder
) -> None:
    """A slide of an earlier run counts too, since the folder remembers the option."""
    if not any(name in slides or folder.outcome(name).exists() for name in named):
        raise InputError(
            f"No file in {option} {source} is named after one of these slides. The files are for "
            f"{listing(sorted(named), 3)}, and the slides are {listing(slides, 3)}. Call each file "
            f"SLIDE.geojson or SLIDE.xml, or do without them by {option} ''."
        )


def _check_classes(
    source: Path, paths: Collection[Path], settings: Settings, trained_classes: Collection[str]
) -> None:
    if settings.roi_class:
        option, wanted = "--roi-class", list(settings.roi_class)
    elif any(map(is_mask, paths)) and not settings.annotations:  # Those may use other values.
        option, wanted = "--annotation-value", mask_classes(settings.annotation_value)
    else:
        return
    # A model's own classes are spelt rightly, and a few new slides need not have every one.
    trained = set(map(same_text, trained_classes))
    if trained & set(map(same_text, wanted)):
        present = {
            same_text(name) for file in _readable(paths, settings) for name in file.class_names()
        }
        if trained & present:
            wanted = [name for name in wanted if same_text(name) not in trained]
    require_classes(option, wanted, _readable(paths, settings), source)


def _readable(paths: Iterable[Path], settings: Settings) -> Iterator[Annotations]:
    """A file that cannot be read fails only its own slide, when that is tiled."""
    for path in paths:
        with suppress(InputError):
            yield read_regions(path, settings.annotation_value)
