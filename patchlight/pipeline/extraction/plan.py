"""Deciding, from the files alone, which slides are finished and which need work."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.discovery import find_annotations, fingerprint
from patchlight.cohort.labels import Labels
from patchlight.concurrency import map_files
from patchlight.errors import InputError, SlideError
from patchlight.features.cache import FeatureFile, finished
from patchlight.store.folder import OutputFolder, name_problem
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome, printable
from patchlight.store.recipe import SlideInputs, TissueChoice
from patchlight.store.records import load_record
from patchlight.store.settings import Settings
from patchlight.tiling.dicom import series_files
from patchlight.tiling.label_masks import is_mask

log = logging.getLogger(__name__)

MOST_CRASHES = 3


def plan_slides(
    folder: OutputFolder, slides: Mapping[str, Path], labels: Labels | None, settings: Settings
) -> list[Outcome]:
    """Each slide's outcome as things stand. Those that are pending need a worker."""
    regions = (
        find_annotations(settings.roi, bool(settings.annotation_value)) if settings.roi else {}
    )
    masks = find_annotations(settings.masks) if settings.masks else {}
    if masks and masks.keys().isdisjoint(slides) and not settings.shard:
        log.warning("No file in --masks is named after one of these slides.")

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
    # With no table, what an earlier table said of this slide still stands.
    given_mpp = earlier.inputs.given_mpp if earlier.inputs else None
    is_excluded = earlier.status == "excluded"
    if labels is not None:
        row = labels.rows.get(job.slide)
        given_mpp, is_excluded = (row.mpp, row.exclude) if row else (None, False)
    if is_excluded:
        return job.with_status("excluded", "The label table excludes it.", inputs=earlier.inputs)
    if settings.roi and not job.roi_path:
        return job.with_status(
            "failed", f"--roi has no {job.slide}.geojson, .xml or mask. Annotate or exclude it."
        )
    try:
        inputs = _inputs(job, given_mpp, settings)
    except OSError as error:
        return job.with_status(
            "failed", f"The file cannot be read: {error.strerror}. Check the path."
        )
    if labels is None and earlier.inputs and earlier.inputs.fingerprint != inputs.fingerprint:
        inputs = inputs.model_copy(update={"given_mpp": None})  # That was another file's scale.
    _refuse_namesake(earlier, job.path, inputs)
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


def _inputs(job: Outcome, given_mpp: float | None, settings: Settings) -> SlideInputs:
    values = settings.annotation_value if is_mask(Path(job.roi_path)) else ()
    return SlideInputs(
        fingerprint=fingerprint(Path(job.path)),
        roi_sha256=_sha256(job.roi_path, (*settings.roi_class, *values)),
        mask_sha256=_sha256(job.mask_path),
        given_mpp=given_mpp,
        fallback_mpp=settings.slide_mpp,
        mpp=settings.mpp,
        patch_size=settings.patch_size,
        tissue=TissueChoice(**settings.model_dump(include=set(TissueChoice.model_fields))),
    )


def _refuse_namesake(earlier: Outcome, path: str, inputs: SlideInputs) -> None:
    """A changed file is done again, but another file of the same name must not replace it."""
    if earlier.status != "done" or earlier.inputs is None or earlier.path == path:
        return
    if len(series_files(Path(path), [Path(earlier.path)])) > 1:
        return  # A finer level of a DICOM slide has arrived.
    if earlier.inputs.fingerprint == inputs.fingerprint:
        return
    if Path(earlier.path).exists():
        raise InputError(
            f"The output folder already holds the slide '{earlier.slide}', from {earlier.path}, "
            f"and {path} is another file. Rename one, or choose another folder with --out."
        )
    log.warning("%s takes the place of %s, as the slide '%s'.", path, earlier.path, earlier.slide)
