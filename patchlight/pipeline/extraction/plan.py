"""Planning an extraction from files alone: which slides are finished, need work, or are refused.

A file may have the name of a slide that the output folder already holds, and yet be another scan,
perhaps of another patient. In a folder of predictions, the new file is refused unless the user
gives --overwrite, and then it inherits nothing from the earlier scan. In any other folder it
replaces the earlier scan. Only the features change there, because each training reads its patients
from the label table again.
"""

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
from patchlight.store.result import open_result
from patchlight.text import listing, same_text
from patchlight.tiling.annotations import Annotations, mask_classes, require_classes
from patchlight.tiling.dicom import is_dicom, series_files
from patchlight.tiling.formats import was_misread
from patchlight.tiling.label_masks import is_mask, read_regions

log = logging.getLogger(__name__)

MOST_CRASHES = 3
_EXCLUDED = "The label table excludes it."

# Replaces a prediction's `inputs_digest` when another slide of its patient is withdrawn.
PATIENT_CHANGED = "patient changed"


def plan_slides(
    folder: OutputFolder, slides: Mapping[str, Path], labels: Labels | None, settings: Settings
) -> list[Outcome]:
    """Each slide's outcome before any work is done. The pending slides need a worker."""
    rois = find_annotations(settings.roi, bool(settings.annotation_value)) if settings.roi else {}
    masks = find_annotations(settings.masks) if settings.masks else {}

    def plan(name: str) -> Outcome:
        job = Outcome(
            slide=name,
            path=printable(slides[name]),
            status="pending",
            roi_path=printable(rois[name]) if name in rois else "",
            mask_path=printable(masks[name]) if name in masks else "",
        )
        if job.path != str(slides[name]):
            return job.with_status(
                "failed", "Its path is not valid UTF-8. Rename the file or its folder."
            )
        if problem := name_problem(name):
            return job.with_status("failed", problem)
        return _plan_slide(folder, job, labels, settings)

    return map_files(plan, slides)


def current_features(folder: OutputFolder, job: Outcome, settings: Settings) -> FeatureFile | None:
    """The slide's feature file, if it is complete and was made from the job's inputs."""
    try:
        file = FeatureFile.open(folder.feature_file(job.slide, settings.format))
    except SlideError:
        return None
    if file.info.views < settings.views or _needs_retiling(job, file.info.detector, settings):
        return None
    if job.inputs is None or not file.info.inputs.still_hold(job.inputs):
        return None
    return file


def _plan_slide(
    folder: OutputFolder, job: Outcome, labels: Labels | None, settings: Settings
) -> Outcome:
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
    given_mpp = None
    is_excluded = False
    if row:
        given_mpp = row.mpp
        is_excluded = row.exclude
    elif labels is None and is_same_file:
        # What an earlier label table said about this file still holds, but not for another file.
        if earlier.scan_id and earlier.inputs:
            given_mpp = earlier.inputs.given_mpp
        is_excluded = earlier.status == "excluded"
    inputs = inputs.model_copy(update={"given_mpp": given_mpp})

    if is_excluded:
        # The earlier inputs keep the stored features valid, for a table that includes the slide.
        kept = earlier.inputs if is_same_file and earlier.inputs else inputs
        return job.with_status("excluded", _EXCLUDED, inputs=kept)
    if settings.roi and not job.roi_path:
        reason = f"--roi has no {job.slide}.geojson, .xml or mask. Annotate or exclude it."
        return job.with_status("failed", reason, inputs=inputs)
    return _reuse_earlier_work(folder, job.with_status("pending", inputs=inputs), earlier, settings)


def _reuse_earlier_work(
    folder: OutputFolder, job: Outcome, earlier: Outcome, settings: Settings
) -> Outcome:
    """The slide's final outcome if an earlier run has settled it, or else a pending one."""
    assert job.inputs is not None
    known = job
    if earlier.inputs is not None and earlier.inputs.still_hold(job.inputs):
        paths = {"path": job.path, "roi_path": job.roi_path, "mask_path": job.mask_path}
        known = earlier.model_copy(update=paths)
    if folder.tissue(job.slide).is_file():
        if file := current_features(folder, job, settings):
            return finished(known, file)
        if known.status == "no_tissue" and not _needs_retiling(job, known.detector, settings):
            return known
    # A crash counts against the slide only if the encoder was known to work at the time.
    crashes = known.crashes if known.is_encoder_cleared else 0
    if crashes >= MOST_CRASHES:
        return known
    return job.with_status("pending", crashes=crashes, is_encoder_cleared=crashes > 0)


def _needs_retiling(job: Outcome, detector: int, settings: Settings) -> bool:
    return detector < DETECTOR_VERSION and (settings.retile or was_misread(Path(job.path)))


def _sha256(path: str, classes: Sequence[str] = ()) -> str | None:
    """The digest of an annotation file and of the classes chosen from it. None for no file."""
    if not path:
        return None
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update("\n".join(classes).encode())
    return digest.hexdigest()


def _inputs(job: Outcome, settings: Settings) -> SlideInputs:
    """Everything that decides the slide's patches, apart from a scale in the label table."""
    values = settings.annotation_value if job.roi_path and is_mask(Path(job.roi_path)) else ()
    return SlideInputs(
        fingerprint=fingerprint(Path(job.path)),
        roi_sha256=_sha256(job.roi_path, (*settings.roi_class, *values)),
        mask_sha256=_sha256(job.mask_path),
        given_mpp=None,
        fallback_mpp=settings.slide_mpp,
        mpp=settings.mpp,
        patch_size=settings.patch_size,
        tissue=TissueChoice.model_validate(settings, from_attributes=True),
    )


class RefusedScan(Outcome):
    """A refused file's outcome. It is reported but not stored: an earlier scan keeps the name."""


def guard_predictions(
    folder: OutputFolder, outcomes: Collection[Outcome], overwrite: bool
) -> tuple[dict[str, Outcome], list[str]]:
    """Find the files that would replace another scan's prediction.

    Returns the outcomes of the files that are refused and, with `overwrite`, the slides whose
    predictions must be withdrawn instead.
    """
    pairs = _other_scans(folder, outcomes)
    predicted = _predicted_slides(folder) if pairs else set()
    clashing = [new for _, new in pairs if new.slide in predicted]
    if overwrite:
        return {}, [new.slide for new in clashing]
    return {new.slide: _turned_away(new) for new in clashing}, []


def guard_features(folder: OutputFolder, jobs: Collection[Outcome]) -> None:
    """Refuse a pending file that would replace the features of another file that still exists.

    A file that has changed or moved is encoded again, with a warning.
    """
    for earlier, new in _other_scans(folder, jobs):
        if earlier.status != "done":
            continue
        if earlier.path != new.path and Path(earlier.path).exists():
            raise InputError(
                f"The output folder already holds the slide '{new.slide}', from {earlier.path}, "
                f"and {new.path} is another file. Rename one, or choose another folder with --out."
            )
        log.warning("%s takes the place of an earlier file, as '%s'.", new.path, new.slide)


def withdraw_predictions(folder: OutputFolder, slides: Collection[str]) -> None:
    """Remove these slides' results, so that the scans that replace them inherit nothing.

    The same patients' other slides are made stale first, so that they are scored again even if
    this job is killed.
    """
    # Even with no such slide, this keeps an old folder's predictions safe from new outcomes.
    result = open_result(folder, for_writing=True)
    stored = result.predictions() if slides else {}
    withdrawn = set(slides)
    patients = {stored[slide].patient for slide in slides if slide in stored}
    stale = [
        prediction.model_copy(update={"inputs_digest": PATIENT_CHANGED})
        for prediction in stored.values()
        if prediction.patient in patients and prediction.slide not in withdrawn
    ]
    write_predictions(folder, stale)
    for slide in slides:
        log.info("The result of '%s' is replaced by that of another scan.", slide)
        for path in (folder.scores(slide), *folder.made_from_scores(slide)):
            path.unlink(missing_ok=True)
        folder.remove_prediction(slide)


def _other_scans(
    folder: OutputFolder, outcomes: Iterable[Outcome]
) -> list[tuple[Outcome, Outcome]]:
    """The stored and the new outcome of each slide whose file may be another scan."""

    def compare(new: Outcome) -> tuple[Outcome, Outcome] | None:
        earlier = load_record(Outcome, folder.outcome(new.slide))
        if earlier is None or earlier.scan_id in ("", new.scan_id):
            return None
        if _has_gained_a_level(Path(new.path), earlier.scan_id):
            return None
        return earlier, new

    return [pair for pair in map_files(compare, outcomes) if pair is not None]


def _has_gained_a_level(path: Path, earlier_fingerprint: str) -> bool:
    """Whether the earlier file is a coarser level of this DICOM slide."""
    if is_dicom(path):
        levels = series_files(path, filter(is_dicom, path.parent.iterdir()))
        with suppress(OSError):
            return any(fingerprint(level) == earlier_fingerprint for level in levels)
    return False


def _predicted_slides(folder: OutputFolder) -> set[str]:
    result = open_result(folder)
    if result.kind != "predict":
        return set()
    # `predictions` omits a slide whose features are damaged, although its file remains.
    with_files = {path.stem for path in folder.prediction_files()}
    return with_files | result.predictions().keys()


def _turned_away(new: Outcome) -> RefusedScan:
    refused = RefusedScan(**dict(new))
    if new.status == "excluded" or not new.scan_id:
        return refused  # It has a reason of its own.
    reason = (
        "The output folder holds the result of another scan under this name, which may be another "
        "patient's, and is kept. Rename the new file. To replace the result instead, give this "
        "file to 'predict' with --overwrite."
    )
    return refused.model_copy(update={"status": "failed", "reason": reason})


def check_annotation_options(
    folder: OutputFolder,
    slides: Collection[str],
    settings: Settings,
    trained_classes: Collection[str] = (),
) -> None:
    """Refuse --masks or --roi if their files match no slide, or lack a class that is asked for.

    `trained_classes` are the classes of the regions inside which a model was trained.
    """
    if settings.masks:
        masks = find_annotations(settings.masks)
        _require_matching_file("--masks", settings.masks, masks, slides, folder)
    if settings.roi:
        regions = find_annotations(settings.roi, bool(settings.annotation_value))
        _require_matching_file("--roi", settings.roi, regions, slides, folder)
        _check_classes(settings.roi, regions.values(), settings, trained_classes)


def _require_matching_file(
    option: str, source: Path, named: Collection[str], slides: Collection[str], folder: OutputFolder
) -> None:
    """Require a file for at least one slide, of this run or an earlier one in the same folder.

    Earlier runs count because the folder remembers the option.
    """
    if not any(name in slides or folder.outcome(name).exists() for name in named):
        raise InputError(
            f"No file in {option} {source} is named after one of these slides. The files are for "
            f"{listing(sorted(named), 3)}, and the slides are {listing(slides, 3)}. Call each file "
            f"SLIDE.geojson or SLIDE.xml, or do without them by {option} ''."
        )


def _check_classes(
    source: Path, paths: Collection[Path], settings: Settings, trained_classes: Collection[str]
) -> None:
    """Require that each class that is asked for occurs in at least one --roi file."""
    if settings.roi_class:
        option = "--roi-class"
        wanted = list(settings.roi_class)
    elif any(is_mask(path) for path in paths) and not settings.annotations:
        # With --annotations, some of the values may be meant only for the masks given there.
        option = "--annotation-value"
        wanted = mask_classes(settings.annotation_value)
    else:
        return
    # A model's own classes cannot be misspelt, and a few new slides need not show all of them.
    trained = {same_text(name) for name in trained_classes}
    if any(same_text(name) in trained for name in wanted):
        present: set[str] = set()
        for file in _readable_annotations(paths, settings):
            present.update(same_text(name) for name in file.class_names())
        if trained & present:
            wanted = [name for name in wanted if same_text(name) not in trained]
    require_classes(option, wanted, _readable_annotations(paths, settings), source)


def _readable_annotations(paths: Iterable[Path], settings: Settings) -> Iterator[Annotations]:
    """Read the files, and skip an unreadable one. It fails its own slide later, during tiling."""
    for path in paths:
        with suppress(InputError):
            yield read_regions(path, settings.annotation_value)
