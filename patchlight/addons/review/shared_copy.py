"""A shared copy: a folder of pages and pixels that opens without patchlight or the slides.

Exporting again makes only the files that are missing, damaged or stale. `copy_contents.py` tells
which those are.
"""

import json
import logging
import re
import secrets
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from patchlight.addons.review.copied_pixels import (
    CELL_PX,
    Pyramid,
    arrange_blocks,
    edge_of,
    wanted_blocks,
)
from patchlight.addons.review.copy_contents import (
    CONTENTS,
    INDEX,
    PAGE,
    Block,
    Contents,
    CopiedFile,
    CopiedPixels,
    CopiedSlide,
    EarlierCopy,
    slide_folder,
)
from patchlight.addons.review.result import ShareKey, ShownResult, check_key_place, key_for
from patchlight.atomic import PARTIAL_SUFFIX, UNFINISHED, atomic
from patchlight.cohort.slide_files import files_of, fingerprint
from patchlight.concurrency import Progress, available_cpus
from patchlight.errors import InputError, PatchlightError, StoppedError
from patchlight.features.slide_files import located_outcomes, opened_slide, why_no_pixels
from patchlight.heatmaps.html import templates
from patchlight.heatmaps.page import page_values
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.export import ExportRequest, chosen_slides
from patchlight.pipeline.result import Result, summarise
from patchlight.release import VERSION
from patchlight.report.records import lost_predictions
from patchlight.report.slides import Case
from patchlight.store.folder import check_writable
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest
from patchlight.text import count, listing, natural_order
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

_COPY_MARKER = '<div id="page">'
_OWN_FILE = re.compile(r"index\.html|slides/contents\.json|slides/\d+/(page\.js|\d+-\d+-\d+\.jpg)")
_SYSTEM_FILE = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
UNFINISHED_PAGE = (
    f"<!doctype html><title>Unfinished</title>{_COPY_MARKER}This copy is unfinished. If no export "
    "is running, delete it; exporting again does that too.</div>"
)
# The share of the size limit that is reserved for the lists of cells, and for a low estimate.
SPARE_SHARE = 0.05
CLOSE_UP_PIXELS = 2_000_000
# What a slide with no pixels takes beside its markup: its record, and an empty list of cells.
RECORD_BYTES = 400


def export_copy(request: ExportRequest) -> Result:
    """`export --to share`: write the copy or, in a dry run, only log its size."""
    if request.blind and request.with_names:
        raise InputError(
            "--with-names shows the labels, which a --blind reader must not see. Give only one."
        )
    if request.max_mb is not None and not request.max_mb > 0:
        raise InputError(
            f"--max-mb is {request.max_mb:g}. Give the copy's largest size in megabytes."
        )
    out = (request.out or request.result.folder.root / "share").absolute()
    check_place(out)
    check_writable(out.parent)  # The copy is built beside its place.
    with tempfile.TemporaryFile(dir=_existing_parent(out)) as waiting_pages:
        copy = _requested_copy(request, out, waiting_pages)
        allowed = copy.plan()
        if not request.dry_run:
            copy.write(allowed)
    outcomes = []
    for name, outcome in copy.outcomes.items():
        if name in copy.failed:
            outcomes.append(outcome.with_status("failed", copy.failed[name]))
        else:
            outcomes.append(outcome.with_status("pending" if request.dry_run else "done"))
    return summarise(out, outcomes)


def _requested_copy(request: ExportRequest, out: Path, waiting_pages: IO[bytes]) -> "SharedCopy":
    folder = request.result.folder
    result = ShownResult.read(folder)
    outcomes = located_outcomes(folder, request.slide_folder)
    lost = lost_predictions(folder, outcomes, result.predictions)
    names = chosen_slides(folder, request.slides, [*result.predictions, *lost], "prediction")
    if not names:
        raise InputError(
            f"{folder.root} has no prediction for these slides. Run its command again."
        )
    if not request.with_names:
        check_key_place(folder)
    return SharedCopy(
        result=result,
        outcomes={name: outcomes[name] for name in names},
        out=out,
        is_blind=request.blind,
        with_names=request.with_names,
        most_bytes=None if request.max_mb is None else request.max_mb * 1e6,
        progress=request.progress,
        earlier=EarlierCopy(out),
        waiting_pages=waiting_pages,
        failed={name: lost[name] for name in names if name in lost},
    )


def is_copy(folder: Path) -> bool:
    index = folder / INDEX
    return index.is_file() and _COPY_MARKER.encode() in index.read_bytes()


def added_files(copy: Path) -> list[Path]:
    """Return the files in a copy that patchlight did not write, such as a saved review."""
    files = (
        p for p in sorted(copy.rglob("*")) if not (p.is_dir() or _SYSTEM_FILE.fullmatch(p.name))
    )
    return [path for path in files if not _OWN_FILE.fullmatch(path.relative_to(copy).as_posix())]


def check_place(out: Path) -> None:
    """Refuse a place that holds anything but an earlier copy."""
    if is_copy(out) or (out / CONTENTS).is_file():  # Its first page may be lost or damaged.
        added = [path.relative_to(out) for path in added_files(out)]
        if added:
            raise InputError(
                f"The copy in {out} holds other files, which would be lost: {listing(added)}. Move "
                "them out of it, or choose another folder with --out."
            )
    elif out.is_file() or any(not _SYSTEM_FILE.fullmatch(path.name) for path in out.glob("*")):
        raise InputError(
            f"{out} holds other files than a shared copy's, which would be lost. Choose an empty "
            "folder with --out."
        )
    check_writable(out)


def remove_unfinished(out: Path) -> list[Path]:
    """Remove the folders that killed exports left beside `out`, and return their paths.

    Earlier releases gave such a folder a hidden name.
    """
    name = re.compile(rf"{re.escape(out.name + UNFINISHED)}\w+|\.\w+{re.escape(PARTIAL_SUFFIX)}")
    left = [p for p in out.parent.glob("*") if name.fullmatch(p.name) and (p / "slides").is_dir()]
    left = [folder for folder in left if not added_files(folder)]
    for folder in left:
        shutil.rmtree(folder, ignore_errors=True)
    return left


@dataclass(frozen=True)
class _Measured:
    """A slide whose markup is ready, and whose pixels are yet to be chosen.

    Attributes:
        page_id: Identifies all that the markup is made from.
        pixels_id: Identifies the slide's pixels. None if its file is not found.
        page_bytes: The size that is reserved for its page.
        pixel_bytes: The estimated size of all its tissue at full resolution.
        markup_at: Where its markup starts in `waiting_pages`. None if the earlier copy has it.
        pyramid: Its ranked cells, unless the earlier copy has made ranking them needless so far.
    """

    page_id: str
    pixels_id: str | None
    markup_bytes: int
    page_bytes: int
    pixel_bytes: float
    markup_at: int | None = None
    pyramid: Pyramid | None = None


@dataclass
class SharedCopy:
    """The copy of some slides of a result.

    Attributes:
        with_names: Whether the copy holds the names of slides and patients, and their labels.
        most_bytes: The limit on its size, if there is one.
        earlier: What is at `out` now.
        waiting_pages: A temporary file. All pages are rendered before any pixels are copied, since
            their sizes decide how much room is left, and they may not fit in memory.
        failed: The reason for each slide that is left out.
    """

    result: ShownResult
    outcomes: Mapping[str, Outcome]
    out: Path
    is_blind: bool
    with_names: bool
    most_bytes: float | None
    progress: Progress
    earlier: EarlierCopy
    waiting_pages: IO[bytes]
    failed: dict[str, str] = field(default_factory=dict)

    def plan(self) -> dict[str, float]:
        """Log the copy's estimated size, and return the bytes that each slide's pixels may take.

        Raises `InputError` if the copy fits neither its limit nor the disk.
        """
        measured = self._measured
        page_bytes = len(self._index) + sum(one.page_bytes for one in measured.values())
        pixel_bytes = {slide: one.pixel_bytes for slide, one in measured.items()}
        full_size = page_bytes + sum(pixel_bytes.values())

        has_all_files = all(one.pixels_id for one in measured.values())
        tissue = "all tissue" if has_all_files else "the slides whose files are at hand"
        extent = f"with {tissue} at full resolution"
        allowed = dict.fromkeys(pixel_bytes, float("inf"))
        if self.most_bytes is not None:
            reserved = page_bytes * (1 + SPARE_SHARE)
            if self.most_bytes < reserved:
                raise InputError(
                    f"The pages alone take {_size(reserved)}. Raise --max-mb, or "
                    "choose fewer slides with --slides."
                )
            if full_size * (1 + SPARE_SHARE) > self.most_bytes:
                where = "in the middle of the tissue" if self.is_blind else "around the findings"
                extent = f"with full resolution {where}. All tissue would take {_size(full_size)}"
            allowed = _divide_budget(self.most_bytes - reserved, pixel_bytes)
        if not any(one.pixels_id for one in measured.values()):
            extent = "with overviews only"

        sizes = {
            slide: one.page_bytes + min(one.pixel_bytes, allowed[slide])
            for slide, one in measured.items()
        }
        size = len(self._index) + sum(sizes.values())
        slides = count(len(measured), "slide")
        log.warning("The copy of %s will take about %s, %s.", slides, _size(size), extent)
        to_write = [slide for slide in measured if not self._kept_pixels(slide, allowed[slide])]
        free = shutil.disk_usage(_existing_parent(self.out)).free
        if sum(sizes[slide] for slide in to_write) > free:
            raise InputError(
                f"The disk has only {_size(free)} free. Give --max-mb, or another --out."
            )
        return allowed

    def write(self, allowed: Mapping[str, float]) -> None:
        """Write the copy. It replaces an earlier copy only once it is complete."""
        out = self.out
        key = self._key
        folder = self.result.folder
        if key:
            key.write(folder)
            path = folder.share_key(key.copy_id)
            log.warning("Keep %s. It is the key to the pseudonyms, and is not in the copy.", path)
        for left in remove_unfinished(out):
            log.warning("%s was left by an export that was stopped, and is removed.", left)
        slides = list(self._names.values())
        choice_ids = [self._choice_id(slide, allowed[slide]) for slide in slides]
        if self.earlier.is_current(self._index_id, choice_ids):
            log.warning("%s is up to date.", out)
            return

        with atomic(out, hidden=False) as private:
            private.mkdir()
            (private / INDEX).write_text(UNFINISHED_PAGE, "utf-8")
            homes = {slide: slide_folder(private, n) for n, slide in enumerate(slides, 1)}
            pixels = {}
            for slide, home in homes.items():
                home.mkdir(parents=True)
                (home / PAGE).touch()  # Slide discovery skips the JPEG files beside a page.js.
                pixels[slide] = self._copy_pixels(slide, allowed[slide], home)
                self.progress("Copying slides", len(pixels), len(slides))
            if not all((home / PAGE).exists() for home in homes.values()):
                raise StoppedError(f"Another export to {out} has begun meanwhile.")
            copied = self._write_pages(pixels, homes)
            if key and not key.is_stored(folder):
                raise StoppedError(
                    f"The key in {folder.root} was moved meanwhile, or changed by another export. "
                    "Run the command again."
                )
            index = self._place(private / INDEX, self._index, self._index_id)
            Contents(index=index, slides=copied).save(private / CONTENTS)
            check_place(out)  # A review may have been saved there meanwhile.

    # Names

    @cached_property
    def _wanted(self) -> list[str]:
        return [slide for slide in self.outcomes if slide not in self.failed]

    @cached_property
    def _key(self) -> ShareKey | None:
        return None if self.with_names else key_for(self.result, self._wanted, self.is_blind)

    @cached_property
    def _shown_names(self) -> dict[str, str]:
        """The name that the reader sees of each slide, in the order of the reader's list."""
        if self._key is None:
            return {slide: slide for slide in sorted(self._wanted, key=natural_order)}
        return {slide: name for name, slide in self._key.slides.items()}

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each slide of the copy, by the name that the reader sees."""
        return {name: slide for slide, name in self._shown_names.items() if slide in self._measured}

    # The list of slides

    @cached_property
    def _site(self) -> dict[str, Any]:
        """The data for site.js. Its id keys browser storage, and ignores the choice of slides."""
        result = self.result
        pages = {name: f"index.html?slide={n}" for n, name in enumerate(self._names, 1)}
        pseudonyms = self._key.copy_id if self._key else ""
        name = pseudonyms or digest(result.info.model_id, sorted(result.predictions))
        return result.site(name, pages, self._names, pseudonyms=pseudonyms, is_blind=self.is_blind)

    @cached_property
    def _cases(self) -> list[Case]:
        # Whether the sender's folder has a slide's page makes no difference to a copy.
        cases = {case.slide: replace(case, has_page=True) for case in self.result.cases}
        if self.with_names:
            return [cases[slide] for slide in self._names]
        return [_pseudonymous(cases[slide], name) for name, slide in self._names.items()]

    @cached_property
    def _index_id(self) -> str:
        return digest(VERSION, self._site, repr(self._cases))

    @cached_property
    def _index(self) -> bytes:
        if self.earlier.has(self._index_id):
            return self.earlier.read(self._index_id)
        template = templates(__package__).get_template("copy.html")
        page = template.render(
            title="patchlight: slides",
            site=self._site,
            pages=dict(self._site["pages"]),
            cases=self._cases,
            script="copy",
            also=" file: 'self'",
        )
        return page.encode()

    # Each slide's page

    @cached_property
    def _measured(self) -> dict[str, _Measured]:
        measured = {}
        for done, name in enumerate(self._wanted, 1):
            try:
                with opened_slide(self.outcomes[name]) as slide:
                    measured[name] = self._measure(name, slide)
            except PatchlightError as error:
                self.failed[name] = str(error)
            self.progress("Measuring slides", done, len(self._wanted))
        if not measured:
            raise InputError(next(iter(self.failed.values())))
        without_pixels = defaultdict(list)
        for name, one in measured.items():
            if one.pixels_id is None:
                without_pixels[why_no_pixels(self.outcomes[name])].append(name)
        for why, names in without_pixels.items():
            slides = count(len(names), "slide")
            log.warning("Only an overview is copied of %s (%s). %s", slides, listing(names), why)
        if self.is_blind:
            largest = max(one.page_bytes for one in measured.values())
            return {name: replace(one, page_bytes=largest) for name, one in measured.items()}
        return measured

    def _measure(self, name: str, slide: Slide | None) -> _Measured:
        """Render a slide's markup and estimate its pixels, unless the earlier copy has both."""
        pixels_id = self._pixels_id(name, slide)
        scores_id = self.result.scores_id(name, self.with_names)
        options = (self._shown_names[name], self.is_blind, self._close_up_pixels, self._slide_site)
        page_id = digest(VERSION, pixels_id, scores_id, options)
        before = self.earlier.slides.get(page_id)
        damaged_stamp = before.pixels.damaged_stamp if before else None
        if slide and damaged_stamp and damaged_stamp != _stamp(slide, page_id):
            self.earlier.forget(page_id)  # The slide's file may have been repaired.
        if self.earlier.has(page_id):
            size = len(self._earlier_markup(page_id))
            pixel_bytes = self.earlier.slides[page_id].pixel_bytes
            return _Measured(page_id, pixels_id, size, size + RECORD_BYTES, pixel_bytes)
        scores = self._scores(name, slide)
        pyramid = Pyramid.of(scores, slide, self.is_blind) if slide else None
        markup = self._render(scores, slide)
        markup_at = self.waiting_pages.tell()
        self.waiting_pages.write(markup)
        size = len(markup)
        pixel_bytes = pyramid.size(pyramid.complete()) if pyramid else 0.0
        return _Measured(
            page_id, pixels_id, size, size + RECORD_BYTES, pixel_bytes, markup_at, pyramid
        )

    def _scores(self, name: str, slide: Slide | None) -> PatchScores:
        scores = self.result.scores(name, slide, self.with_names)
        return replace(scores, slide=self._shown_names[name])

    @cached_property
    def _slide_site(self) -> dict[str, Any]:
        """As much of the site as a slide's markup shows, which is nothing of the other slides."""
        return self.result.site("", {}, {})

    @property
    def _close_up_pixels(self) -> int:
        """A limited blind copy may lack sharp tiles at the findings, so it embeds close-ups."""
        return CLOSE_UP_PIXELS if self.is_blind and self.most_bytes is not None else 0

    def _render(self, scores: PatchScores, slide: Slide | None) -> bytes:
        """The first line of page.js. `_cells_line` is the second, and completes the call."""
        template = templates(__package__).get_template("reviewed_slide.html")
        values = page_values(scores, slide, close_up_pixels=self._close_up_pixels)
        markup = template.render(values, site=self._slide_site, is_blind=self.is_blind)
        return f"showSlide({json.dumps(markup)},\n".encode()

    def _earlier_markup(self, page_id: str) -> bytes:
        return self.earlier.read(page_id).splitlines(keepends=True)[0]

    def _markup(self, measured: _Measured) -> bytes:
        if measured.markup_at is None:
            return self._earlier_markup(measured.page_id)
        self.waiting_pages.seek(measured.markup_at)
        return self.waiting_pages.read(measured.markup_bytes)

    def _write_pages(
        self, pixels: Mapping[str, CopiedPixels], homes: Mapping[str, Path]
    ) -> list[CopiedSlide]:
        """Write each page.js. A larger page would reveal lesions, so blind ones get one size."""
        cells = {slide: _cells_line(pixels[slide]) for slide in homes}
        largest = max(self._measured[slide].markup_bytes + len(cells[slide]) for slide in homes)
        copied = []
        for slide, home in homes.items():
            measured = self._measured[slide]
            script = self._markup(measured) + cells[slide]
            padding = largest - len(script) if self.is_blind else 0
            page = self._place(home / PAGE, script + b"//", measured.page_id, padding)
            copied.append(
                CopiedSlide(page=page, pixel_bytes=measured.pixel_bytes, pixels=pixels[slide])
            )
        return copied

    def _place(self, path: Path, data: bytes, source_id: str, padding: int = 0) -> CopiedFile:
        """Write `data` with some bytes of padding, unless the earlier copy has that very file."""
        if self.earlier.has(source_id):
            before = self.earlier.read(source_id)
            if before.startswith(data) and len(before) == len(data) + padding:
                return self.earlier.keep(source_id, path.parent)
        # The padding is random, so that zipping does not remove it.
        padded = data + secrets.token_urlsafe(padding)[:padding].encode()
        return CopiedFile.write(path, padded, source_id)

    # Each slide's pixels

    def _pixels_id(self, name: str, slide: Slide | None) -> str | None:
        if slide is None:
            return None
        inputs = self.outcomes[name].inputs
        scan = inputs.fingerprint if inputs else fingerprint(slide.path)
        return digest(VERSION, scan, slide.mpp)

    def _choice_id(self, name: str, most_bytes: float) -> str:
        """Identifies all that decides which cells of a slide are copied."""
        return digest(self._measured[name].page_id, most_bytes)

    def _kept_pixels(self, name: str, most_bytes: float) -> CopiedPixels | None:
        """The slide's pixels in the earlier copy, if they are intact and would be chosen again."""
        before = self.earlier.slides.get(self._measured[name].page_id)
        if before is None or before.pixels.choice_id != self._choice_id(name, most_bytes):
            return None
        is_intact = all(self.earlier.has(block.file.source_id) for block in before.pixels.blocks)
        return before.pixels if is_intact else None

    def _copy_pixels(self, name: str, most_bytes: float, home: Path) -> CopiedPixels:
        kept = self._kept_pixels(name, most_bytes)
        if kept:
            for block in kept.blocks:
                self.earlier.keep(block.file.source_id, home)
            return kept
        measured = self._measured[name]
        if measured.pixels_id is None:
            return CopiedPixels(choice_id=self._choice_id(name, most_bytes))
        with opened_slide(self.outcomes[name], available_cpus()) as slide:
            if slide is None:
                raise StoppedError(
                    f"The file of {name} was moved or changed meanwhile. Run the command again."
                )
            return self._fit_pixels(name, slide, most_bytes, home)

    def _fit_pixels(self, name: str, slide: Slide, most_bytes: float, home: Path) -> CopiedPixels:
        """Copy a slide's pixels, and fewer of them each time until they fit."""
        measured = self._measured[name]
        assert measured.pixels_id is not None
        pyramid = measured.pyramid or Pyramid.of(self._scores(name, slide), slide, self.is_blind)
        target_bytes = most_bytes * (1 - SPARE_SHARE)
        blocks: list[Block] = []
        while True:
            levels = pyramid.within(target_bytes)
            wanted = wanted_blocks(levels, measured.pixels_id)
            blocks = arrange_blocks(slide, wanted, home, blocks, self.earlier)
            is_partial = bool(levels) and len(levels[0]) < len(pyramid.wanted)
            lost_cells = sum(map(len, levels)) - sum(len(block.places) for block in blocks)
            pixels = CopiedPixels(
                choice_id=self._choice_id(name, most_bytes),
                blocks=blocks,
                edge=edge_of(levels[0]) if is_partial else [],
                damaged_stamp=_stamp(slide, measured.page_id) if lost_cells else None,
            )
            lists_bytes = len(_cells_line(pixels)) + len(pixels.model_dump_json())
            size = lists_bytes + sum((home / block.file.name).stat().st_size for block in blocks)
            if size <= most_bytes or not blocks:
                return pixels
            # The cells were larger than those that were sampled.
            target_bytes = min(target_bytes, measured.pixel_bytes)
            target_bytes *= (1 - SPARE_SHARE) * most_bytes / size


def _cells_line(pixels: CopiedPixels) -> bytes:
    """The second line of page.js, which copied_tiles.js reads."""
    blocks = [block.model_dump() | {"file": block.file.name} for block in pixels.blocks]
    cells = {"side": CELL_PX, "blocks": blocks, "edge": pixels.edge}
    return f"{json.dumps(cells)});\n".encode()


def _stamp(slide: Slide, page_id: str) -> str:
    """An id that changes when a slide's file is written again. A fingerprint samples too little."""
    return digest(page_id, [part.stat().st_mtime_ns for part in files_of(slide.path)])


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _pseudonymous(case: Case, name: str) -> Case:
    """A row without its names, its label, or any number from which the label follows."""
    need = case.need_of_annotation
    if case.error is not None:
        need -= 1  # What a wrong prediction has added.
    # The last digits would still show the subtraction.
    return replace(
        case, slide=name, patient=name, label=None, error=None, need_of_annotation=round(need, 6)
    )


def _divide_budget(total: float, estimates: Mapping[str, float]) -> dict[str, float]:
    """Divide `total` bytes equally among the slides, passing on what a small one cannot use."""
    shares = {}
    for place, slide in enumerate(sorted(estimates, key=lambda slide: estimates[slide])):
        share = total / (len(estimates) - place)
        shares[slide] = min(share, 1.5 * estimates[slide])
        total -= shares[slide]
    return shares


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"
