"""A worker's stages for each slide: find tissue, read patches, encode them and write the features.

The stages overlap. While one slide is encoded, the next is being read and the previous one is being
written, so the encoder does not wait between slides.
"""

import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from patchlight.concurrency import prefetch
from patchlight.encoding.encoder import Encoder
from patchlight.errors import SlideError
from patchlight.features.cache import (
    FeatureFile,
    FeatureInfo,
    as_stored,
    checksum,
    finished,
    write_features,
)
from patchlight.heatmaps.scored_tissue import ScoredTissue
from patchlight.pipeline.extraction.plan import current_features
from patchlight.pipeline.extraction.tiled import Tiled, read_patches, tile_slide
from patchlight.settings import Settings
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.recipe import Recipe
from patchlight.tiling.overview import Overview
from patchlight.tiling.reader import Pixels
from patchlight.tiling.scale import scanner_of
from patchlight.tiling.squares import SQUARES_PER_TASK

READ_AHEAD_BYTES = 150_000_000


class Listener(Protocol):
    """Receives a worker's results. `worker.Channel` sends them to the parent."""

    def outcome(self, outcome: Outcome) -> None: ...

    def progress(self, slide: str, share: float, patches: int, waited_s: float) -> None: ...

    def abort(self, error: BaseException) -> None: ...


@dataclass
class _Reading:
    """A slide that is being read.

    The reading thread yields one stream for all slides: a `_Reading`, then that slide's batches of
    patches, then None.
    """

    tiled: Tiled
    damaged: list[int] = field(default_factory=list)
    error: SlideError | None = None


class SlideWork:
    """Turns pending outcomes into final ones. Without an encoder, it stops after tiling."""

    def __init__(
        self,
        folder: OutputFolder,
        settings: Settings,
        encoder: Encoder | None,
        threads: int,
        listener: Listener,
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._encoder = encoder
        self._threads = threads
        self._listener = listener
        self._waited_s = 0.0
        self._received_at: dict[str, float] = {}
        self.recipe: Recipe | None = None
        if encoder is not None:
            self.recipe = Recipe(**asdict(encoder.identity), **settings.pixels())

    def process(self, jobs: Iterable[Outcome]) -> None:
        slides = prefetch(self._slides_to_encode(jobs), ahead=1)
        batch_bytes = SQUARES_PER_TASK * 3 * self._settings.patch_size**2
        batches_ahead = max(2, READ_AHEAD_BYTES // batch_bytes)
        stream = self._timed(prefetch(self._read(slides), batches_ahead))
        with ThreadPoolExecutor(1) as writer:
            writing: Future[None] | None = None
            for reading in stream:
                assert isinstance(reading, _Reading)
                features = self._encode(reading, _batches_of_one_slide(stream))
                if writing:
                    writing.result()
                writing = writer.submit(self._write, reading, features)

    def _slides_to_encode(self, jobs: Iterable[Outcome]) -> Iterator[Tiled]:
        for job in jobs:
            tiled = self._tile(job)
            if tiled is not None:
                yield tiled

    def _tile(self, job: Outcome) -> Tiled | None:
        """The tiled slide, if it has patches to encode. Otherwise its outcome is reported."""
        job = job.model_copy(update={"scanner": scanner_of(Path(job.path))})
        received_at = time.perf_counter()
        try:
            tiled = tile_slide(self._folder, job, self._settings, self._threads)
        except SlideError as error:
            self._listener.outcome(job.with_status("failed", str(error)))
            return None
        outcome = tiled.outcome
        if outcome.status == "pending":
            file = current_features(self._folder, job, self._settings)
            if file:
                outcome = finished(outcome, file)
            elif self._encoder is not None:
                self._received_at[job.slide] = received_at
                self._listener.progress(job.slide, 0, 0, 0)
                return tiled
        tiled.slide.close()
        self._listener.outcome(outcome)
        return None

    def _read(self, slides: Iterable[Tiled]) -> Iterator[_Reading | Pixels | None]:
        for tiled in slides:
            reading = _Reading(tiled)
            yield reading
            try:
                with tiled.slide:
                    yield from read_patches(tiled.slide, tiled.grid, reading.damaged)
            except SlideError as error:
                reading.error = error
            yield None

    def _timed(self, stream: Iterator[_Reading | Pixels | None]) -> Iterator[object]:
        """Pass the stream on, and add up how long the encoder waits for it."""
        start = time.perf_counter()
        for item in stream:
            if isinstance(item, _Reading):  # The time before the job arrived does not count.
                start = max(start, self._received_at.pop(item.tiled.outcome.slide))
            self._waited_s += time.perf_counter() - start
            yield item
            start = time.perf_counter()

    def _encode(self, reading: _Reading, batches: Iterator[Pixels]) -> NDArray[np.float32]:
        """A row for each patch: its features, followed by those of each restained view."""
        assert self._encoder is not None
        total = len(reading.tiled.grid)
        name = reading.tiled.outcome.slide
        stains = reading.tiled.stains
        features = np.empty((total, len(stains) * self._encoder.identity.dimensions), np.float32)
        done = 0
        try:
            for part in self._encoder.encode(batches, stains):
                features[done : done + len(part)] = part
                done += len(part)
                self._listener.progress(name, done / total, len(part), self._waited_s)
                self._waited_s = 0.0
        except SlideError as error:
            reading.error = error
            for _ in batches:
                pass  # Skip this slide's other batches, to reach the next slide in the stream.
        return features[:done]

    def _write(self, reading: _Reading, features: NDArray[np.float32]) -> None:
        outcome = reading.tiled.outcome
        if reading.error:
            self._listener.outcome(outcome.with_status("failed", str(reading.error)))
            return
        try:
            self._listener.outcome(finished(outcome, self._store(reading, features)))
        except SlideError as error:
            self._listener.outcome(outcome.with_status("failed", str(error)))
        except Exception as error:  # noqa: BLE001  No caller may ever collect this thread's error.
            self._listener.abort(error)

    def _store(self, reading: _Reading, features: NDArray[np.float32]) -> FeatureFile:
        tiled = reading.tiled
        assert self.recipe is not None
        assert self._encoder is not None
        assert tiled.outcome.inputs is not None
        jpeg, placement = tiled.overview.pack()
        store = self._settings.store
        features, *copies = np.hsplit(as_stored(features, store), len(tiled.stains))
        views = np.vstack([features[:0], *copies])
        info = FeatureInfo(
            precision=self._encoder.precision,
            recipe=self.recipe,
            inputs=tiled.outcome.inputs,
            slide_mpp=tiled.slide.mpp,
            mpp_source=tiled.slide.mpp_source,
            slide_size_px=tiled.slide.size_px,
            footprint_px=tiled.grid.footprint_px,
            patches=len(features),
            damaged_patches=len(reading.damaged),
            has_icc_profile=tiled.slide.has_icc_profile,
            crc32=checksum(features),
            overview=placement,
            detector=tiled.outcome.detector,
            views=len(copies),
            views_crc32=checksum(views) if copies else 0,
        )
        coords = np.delete(tiled.grid.coords, reading.damaged, axis=0)
        arrays: dict[str, NDArray] = {
            "features": features,
            "coords": coords,
            "overview": jpeg,
        }
        # The tissue is found once here, and not again for every model that scores the slide. In
        # zarr it would take two more files for each slide, and clusters limit their number.
        if self._settings.format == "h5":
            overview = Overview.unpack(jpeg, placement)
            arrays["tissue"] = ScoredTissue.find(overview, coords, info.footprint_px).pack()
        if copies:
            arrays["views"] = views
        if reading.damaged:
            arrays["damaged_coords"] = tiled.grid.coords[reading.damaged]
        path = self._folder.feature_file(tiled.outcome.slide, self._settings.format)
        write_features(path, arrays, info)
        return FeatureFile(path, info)


def _batches_of_one_slide(stream: Iterator[object]) -> Iterator[Pixels]:
    """Take batches from the stream, up to and including the None that ends the slide."""
    for item in stream:
        if item is None:
            return
        assert isinstance(item, np.ndarray)
        yield item
