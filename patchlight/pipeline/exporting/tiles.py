"""A slide's patches as a WebDataset tar, with the pixels that the encoder is given."""

import io
import json
import tarfile
import zlib
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from patchlight.atomic import atomic
from patchlight.concurrency import available_cpus, threaded_map
from patchlight.encoding.stain import Restain
from patchlight.errors import SlideError
from patchlight.features.cache import FeatureFile, checksum
from patchlight.features.slide_files import is_as_scored, why_no_pixels
from patchlight.pipeline.export import PatchExport
from patchlight.pipeline.extraction.tiled import normaliser_of, read_patches, tile_slide
from patchlight.store.config import resolve_settings
from patchlight.store.records import digest
from patchlight.tiling.grid import Grid
from patchlight.tiling.reader import Pixels
from patchlight.tiling.slide import Slide


@dataclass(frozen=True)
class _Patches:
    """A slide's patches, and how they are read. The slide is open."""

    slide: Slide
    grid: Grid
    colour: str
    normaliser: Restain | None


def write_tiles(job: PatchExport, path: Path) -> None:
    """Write a PNG and a JSON for each patch, unless the tar already holds these patches."""
    outcome = job.outcome
    if job.features is not None and not isinstance(job.features, FeatureFile):
        raise SlideError(
            "Its features do not record how their patches were read. Give the slide to "
            "'patchlight tile', and export from that folder."
        )
    if not is_as_scored(outcome):
        raise SlideError(why_no_pixels(outcome))
    patches = _as_encoded(job, job.features) if job.features else _as_tiled(job)
    with patches.slide:
        facts = _facts(job, patches)
        if _holds(path, facts, outcome.patches):
            return
        damaged: list[int] = []
        with atomic(path, hidden=False) as private, tarfile.open(private, "w") as tar:
            with closing(_pictures(patches, damaged)) as pictures:
                for (x, y), png in pictures:
                    for name, data in _sample(x, y, png, facts).items():
                        _add(tar, name, data)
            if job.features:
                _require_same_patches(patches.grid, damaged, job.features)


def _as_encoded(job: PatchExport, file: FeatureFile) -> _Patches:
    """The patches of a feature file. They stay its own even if a later release tiles otherwise."""
    info = file.info
    recipe = info.recipe
    # The stain was fitted to a sample of the whole grid, damaged patches included.
    coords = np.vstack([file.layout().coords, file.damaged_coords()])
    grid = Grid(coords[np.lexsort(coords.T)], info.footprint_px, recipe.patch_size, recipe.mpp)
    slide = Slide(
        job.outcome.path, mpp=info.slide_mpp, threads=available_cpus(), icc=recipe.colour == "icc"
    )
    try:
        normaliser = None
        if recipe.stain == "macenko":
            normaliser = normaliser_of(slide, grid, info.inputs.tissue.keep_ink)
    except BaseException:
        slide.close()
        raise
    return _Patches(slide, grid, recipe.colour, normaliser)


def _as_tiled(job: PatchExport) -> _Patches:
    """The patches of a slide with no features. No grid is stored, so it is tiled again."""
    outcome = job.outcome
    inputs = outcome.inputs
    assert inputs is not None
    # The folder's settings are those of its last command, which may have been for other slides.
    own = {"mpp": inputs.mpp, "patch_size": inputs.patch_size, **inputs.tissue.model_dump()}
    settings = resolve_settings({}, folder=job.folder).model_copy(update=own)
    tiled = tile_slide(None, outcome, settings, available_cpus())
    recorded = (outcome.patches or 0) + outcome.damaged_patches
    if len(tiled.grid) != recorded:
        tiled.slide.close()
        raise SlideError(
            f"It now has {len(tiled.grid):,} patches, and had {recorded:,} when it was tiled: its "
            "--roi or --masks, or the release, has changed. Run 'patchlight tile' again."
        )
    return _Patches(tiled.slide, tiled.grid, settings.colour, tiled.stains[0])


def _facts(job: PatchExport, patches: _Patches) -> dict[str, object]:
    """What each patch's JSON says besides its corner."""
    grid = patches.grid
    facts: dict[str, object] = {
        "slide": job.outcome.slide,
        "footprint_px": grid.footprint_px,
        "mpp": grid.mpp,
        "size_px": grid.size_px,
        "colour": patches.colour,
        "stain": "macenko" if patches.normaliser else "none",
    }
    tiling_id = digest(facts, job.outcome.scan_id, checksum(grid.coords.astype(np.float32)))
    return facts | {"tiling_id": tiling_id}


def _sample(x: int, y: int, png: bytes, facts: dict[str, object]) -> dict[str, bytes]:
    """One patch's members of the tar, by their names."""
    # WebDataset takes everything after a name's first dot for the kind of file.
    prefix = str(facts["slide"]).replace("%", "%25").replace(".", "%2E")
    key = f"{prefix}_x{x}_y{y}"
    record = {"x": x, "y": y, **facts, "png_crc32": zlib.crc32(png)}
    return {f"{key}.json": json.dumps(record).encode(), f"{key}.png": png}


def _holds(path: Path, facts: dict[str, object], patches: int | None) -> bool:
    """Whether a tar has so many intact samples of this tiling. Writing it takes far longer."""
    samples = 0
    damage = (OSError, tarfile.TarError, ValueError, KeyError, TypeError)
    with suppress(*damage), tarfile.open(path, "r:") as tar:
        members = iter(tar)
        # Drawing on one iterator twice gives the members in pairs.
        for pair in zip(members, members, strict=True):
            found = {member.name: _content(tar, member) for member in pair}
            text, png = found.values()
            record = json.loads(text)
            if found != _sample(record["x"], record["y"], png, facts):
                return False
            samples += 1
        return samples == patches
    return False


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read() if file else b""


def _pictures(
    patches: _Patches, damaged: list[int]
) -> Generator[tuple[list[int], bytes], None, None]:
    """Each readable patch's corner and PNG, in the grid's order."""

    def compress(batch: Pixels) -> list[bytes]:
        if patches.normaliser:
            batch = patches.normaliser.on_cpu(batch)
        in_bgr = (cv2.cvtColor(patch, cv2.COLOR_RGB2BGR) for patch in batch)
        return [cv2.imencode(".png", patch)[1].tobytes() for patch in in_bgr]

    # A damaged patch is listed before the batch that lacks it arrives, so this can skip it in time.
    corners = (xy for row, xy in enumerate(patches.grid.coords.tolist()) if row not in damaged)
    threads = available_cpus()
    with closing(read_patches(patches.slide, patches.grid, damaged)) as batches:
        for pngs in threaded_map(compress, batches, threads, ahead=2 * threads):
            for png in pngs:
                yield next(corners), png


def _add(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def _require_same_patches(grid: Grid, damaged: list[int], file: FeatureFile) -> None:
    """The tar's samples must line up with the rows of the features."""
    if not np.array_equal(np.delete(grid.coords, damaged, axis=0), file.layout().coords):
        raise SlideError(
            "Other tiles of its file are damaged than when it was encoded. Copy the file again, or "
            f"delete {file.path} and run 'patchlight extract' again."
        )
