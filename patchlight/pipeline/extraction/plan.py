"""Deciding, from the files alone, which slides are finished and which need work."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from patchlight.cohort.discovery import find_annotations, fingerprint
from patchlight.cohort.labels import Labels
from patchlight.concurrency import map_files
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, finished
from patchlight.store.folder import OutputFolder, name_problem
from patchlight.store.outcomes import DETECTOR_VERSION, Outcome, printable
from patchlight.store.recipe import SlideInputs, TissueChoice
from patchlight.store.records import load_record
from patchlight.store.settings import Settings
from patchlight.tiling.label_masks import is_mask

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
