"""A shared copy: a folder of pages and pixels that opens without patchlight or the slides."""

import json
import logging
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from patchlight.addons.review.copied_pixels import CELL_PX, Pyramid, edge_of, write_blocks
from patchlight.addons.review.result import ShareKey, ShownResult, check_key_place, key_for
from patchlight.atomic import PARTIAL_SUFFIX, UNFINISHED, atomic
from patchlight.concurrency import Progress, available_cpus
from patchlight.errors import InputError, PatchlightError, StoppedError
from patchlight.features.slide_files import located_outcomes, opened_slide, why_no_pixels
from patchlight.heatmaps.html import templates
from patchlight.heatmaps.page import page_values
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.export import ExportRequest, chosen_slides
from patchlight.pipeline.result import Result, summarise
from patchlight.report.records import lost_predictions
from patchlight.report.slides import Case
from patchlight.store.folder import check_writable
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest
from patchlight.text import count, listing, natural_order
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

_COPY_MARKER = '<div id="page">'
_OWN_FILE = re.compile(r"index\.html|slides/\d+/(page\.js|\d+-\d+-\d+\.jpg)")
_SYSTEM_FILE = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
UNFINISHED_PAGE = (
    f"<!doctype html><title>Unfinished</title>{_COPY_MARKER}This copy is unfinished. If no export "
    "is running, delete it; exporting again does that too.</div>"
)
# The share of the size limit that is reserved for the lists of cells, and for a low estimate.
SPARE_SHARE = 0.05
CLOSE_UP_PIXELS = 2_000_000


def export_copy(request: ExportRequest) -> Result:
    """`export --to share`: write the copy or, in a dry run, only log its size."""
    copy = _requested_copy(request)
    out = (request.out or request.result.folder.root / "share").absolute()
    most_bytes = None
    if request.max_mb is not None:
        if not request.max_mb > 0:
            raise InputError(
                f"--max-mb is {request.max_mb:g}. Give the copy's largest size in megabytes."
            )
        most_bytes = request.max_mb * 1e6
    allowed = copy.plan(out, most_bytes)
    if not request.dry_run:
        copy.write(out, allowed)
    outcomes = []
    for name, outcome in copy.outcomes.items():
        if name in copy.failed:
            outcomes.append(outcome.with_status("failed", copy.failed[name]))
        else:
            outcomes.append(outcome.with_status("pending" if request.dry_run else "done"))
    return summarise(out, outcomes)


def _requested_copy(request: ExportRequest) -> "SharedCopy":
    if request.blind and request.with_names:
        raise InputError(
            "--with-names shows the labels, which a --blind reader must not see. Give only one."
        )
    folder = request.result.folder
    result = ShownResult.read(folder)
    outcomes = located_outcomes(folder, request.slide_folder)
    lost = lost_predictions(folder, outcomes, result.predictions)
    names = chosen_slides(folder, request.slides, [*result.predictions, *lost], "prediction")
    if not names:
        raise InputError(
            f"{folder.root} has no prediction for these slides. Run its command again."
        )
    failed = {name: lost[name] for name in names if name in lost}
    chosen = {name: outcomes[name] for name in names}
    return SharedCopy(result, chosen, request.blind, request.with_names, request.progress, failed)


def is_copy(folder: Path) -> bool:
    index = folder / "index.html"
    return index.is_file() and _COPY_MARKER.encode() in index.read_bytes()


def added_files(copy: Path) -> list[Path]:
    """Return the files in a copy that patchlight did not write, such as a saved review."""
    files = (
        p for p in sorted(copy.rglob("*")) if not (p.is_dir() or _SYSTEM_FILE.fullmatch(p.name))
    )
    return [path for path in files if not _OWN_FILE.fullmatch(path.relative_to(copy).as_posix())]


def check_place(out: Path) -> None:
    """Refuse a place that holds anything but an earlier copy."""
    if is_copy(out):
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
class _Estimate:
    """A slide's estimated size in the copy. It has no `pyramid` if its file is not found."""

    page_bytes: int
    pyramid: Pyramid | None

    @property
    def pixel_bytes(self) -> float:
        return self.pyramid.size(self.pyramid.complete()) if self.pyramid else 0.0


@dataclass
class SharedCopy:
    """The copy of some slides of a result. `failed` has the reason for each that is left out.

    Only a copy `with_names` holds the names of slides and patients, and their labels.
    """

    result: ShownResult
    outcomes: Mapping[str, Outcome]
    is_blind: bool
    with_names: bool
    progress: Progress
    failed: dict[str, str] = field(default_factory=dict)
    _is_limited: bool = False

    def plan(self, out: Path, most_bytes: float | None) -> dict[str, float]:
        """Log the copy's estimated size, and return the bytes that each slide may take.

        Raises `InputError` if the copy fits neither `most_bytes` nor the disk.
        """
        check_place(out)
        if not self.with_names:
            check_key_place(self.result.folder)
        self._is_limited = most_bytes is not None
        estimates = self._estimates
        page_bytes = len(self._index().encode()) + sum(
            estimate.page_bytes for estimate in estimates.values()
        )
        pixel_bytes = {slide: estimate.pixel_bytes for slide, estimate in estimates.items()}
        full_size = page_bytes + sum(pixel_bytes.values())

        extent = "with all tissue at full resolution"
        allowed = dict.fromkeys(pixel_bytes, float("inf"))
        if most_bytes is not None:
            reserved = page_bytes * (1 + SPARE_SHARE)
            if most_bytes < reserved:
                raise InputError(
                    f"The pages alone take {_size(reserved)}. Raise --max-mb, or "
                    "choose fewer slides with --slides."
                )
            if full_size * (1 + SPARE_SHARE) > most_bytes:
                where = "in the middle of the tissue" if self.is_blind else "around the findings"
                extent = f"with full resolution {where}. All tissue would take {_size(full_size)}"
            allowed = _divide_budget(most_bytes - reserved, pixel_bytes)
        if not any(estimate.pyramid for estimate in estimates.values()):
            extent = "with overviews only"

        size = page_bytes + sum(min(pixel_bytes[slide], allowed[slide]) for slide in pixel_bytes)
        slides = count(len(estimates), "slide")
        log.warning("The copy of %s will take about %s, %s.", slides, _size(size), extent)
        existing_parent = next(parent for parent in out.parents if parent.exists())
        free = shutil.disk_usage(existing_parent).free
        if size > free:
            raise InputError(
                f"The disk has only {_size(free)} free. Give --max-mb, or another --out."
            )
        return {slide: allowed[slide] + estimates[slide].page_bytes for slide in allowed}

    def write(self, out: Path, allowed: Mapping[str, float]) -> None:
        """Write the copy. It replaces an earlier copy only once it is complete."""
        key = self._key
        folder = self.result.folder
        if key:
            key.write(folder)
            path = folder.share_key(key.copy_id)
            log.warning("Keep %s. It is the key to the pseudonyms, and is not in the copy.", path)
        for left in remove_unfinished(out):
            log.warning("%s was left by an export that was stopped, and is removed.", left)
        with atomic(out, hidden=False) as private:
            private.mkdir()
            (private / "index.html").write_text(UNFINISHED_PAGE, "utf-8")
            pages = []
            for number, (name, slide) in enumerate(self._names.items(), 1):
                pages.append(private / "slides" / str(number) / "page.js")
                self._write_slide(pages[-1], name, slide, allowed[slide])
                self.progress("Copying slides", number, len(self._names))
            if not all(page.exists() for page in pages):
                raise StoppedError(f"Another export to {out} has begun meanwhile.")
            if key and not key.is_stored(folder):
                raise StoppedError(
                    f"The key in {folder.root} was moved meanwhile, or changed by another export. "
                    "Run the command again."
                )
            if self.is_blind:
                _pad_to_same_size(pages)
            (private / "index.html").write_text(self._index(), "utf-8")
            check_place(out)  # A review may have been saved there meanwhile.

    @cached_property
    def _estimates(self) -> dict[str, _Estimate]:
        estimates = {}
        site = self.result.site("", {}, {})
        wanted = {name: self.outcomes[name] for name in self.outcomes if name not in self.failed}
        for done, (name, outcome) in enumerate(wanted.items(), 1):
            try:
                with opened_slide(outcome) as slide:
                    scores = self.result.scores(name, slide)
                    pyramid = Pyramid.of(scores, slide, self.is_blind) if slide else None
                    estimates[name] = _Estimate(len(self._page(scores, slide, site, {})), pyramid)
            except PatchlightError as error:
                self.failed[name] = str(error)
            self.progress("Measuring slides", done, len(wanted))
        if not estimates:
            raise InputError(next(iter(self.failed.values())))
        without_pixels = defaultdict(list)
        for name, estimate in estimates.items():
            if estimate.pyramid is None:
                without_pixels[why_no_pixels(self.outcomes[name])].append(name)
        for why, names in without_pixels.items():
            slides = count(len(names), "slide")
            log.warning("Only an overview is copied of %s (%s). %s", slides, listing(names), why)
        if self.is_blind:
            largest = max(estimate.page_bytes for estimate in estimates.values())
            return {
                name: replace(estimate, page_bytes=largest) for name, estimate in estimates.items()
            }
        return estimates

    @cached_property
    def _key(self) -> ShareKey | None:
        return None if self.with_names else key_for(self.result, self._estimates, self.is_blind)

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each slide, by the name that the reader sees."""
        if self._key is None:
            return {slide: slide for slide in sorted(self._estimates, key=natural_order)}
        return {name: slide for name, slide in self._key.slides.items() if slide in self._estimates}

    @cached_property
    def _site(self) -> dict[str, Any]:
        """The data for site.js. Its id keys browser storage, and ignores the choice of slides."""
        result = self.result
        pages = {name: f"index.html?slide={n}" for n, name in enumerate(self._names, 1)}
        pseudonyms = self._key.copy_id if self._key else ""
        name = pseudonyms or digest(result.info.model_id, sorted(result.predictions))
        return result.site(name, pages, self._names, pseudonyms=pseudonyms, is_blind=self.is_blind)

    def _cases(self) -> list[Case]:
        cases = {case.slide: case for case in self.result.cases}
        if self.with_names:
            return [cases[slide] for slide in self._names]
        return [_pseudonymous(cases[slide], name) for name, slide in self._names.items()]

    def _index(self) -> str:
        return (
            templates(__package__)
            .get_template("copy.html")
            .render(
                title="patchlight: slides",
                site=self._site,
                pages=dict(self._site["pages"]),
                cases=self._cases(),
                script="copy",
                also=" file: 'self'",
            )
        )

    def _page(
        self, scores: PatchScores, slide: Slide | None, site: dict[str, Any], copied: dict[str, Any]
    ) -> bytes:
        template = templates(__package__).get_template("reviewed_slide.html")
        # A limited blind copy may lack sharp tiles at the findings, so it embeds close-ups.
        close_ups = CLOSE_UP_PIXELS if self.is_blind and self._is_limited else 0
        values = page_values(scores, slide, close_up_pixels=close_ups, copied=copied)
        markup = template.render(values, site=site, is_blind=self.is_blind)
        return f"showSlide({json.dumps(markup)});\n".encode()

    def _write_slide(self, page: Path, name: str, slide_name: str, most_bytes: float) -> None:
        """Write a slide's page and pixels, with fewer pixels each time until they fit."""
        estimate = self._estimates[slide_name]
        folder = page.parent
        target_bytes = (most_bytes - estimate.page_bytes) * (1 - SPARE_SHARE)
        with opened_slide(self.outcomes[slide_name], available_cpus()) as slide:
            scores = replace(self.result.scores(slide_name, slide, self.with_names), slide=name)
            while True:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                page.touch()  # Slide discovery skips the JPEG files in a folder with a page.js.
                copied = {
                    "folder": f"slides/{folder.name}/",
                    "side": CELL_PX,
                    "blocks": [],
                    "edge": [],
                }
                if slide and estimate.pyramid and estimate.pyramid.levels:
                    levels = estimate.pyramid.within(target_bytes)
                    copied["blocks"] = write_blocks(slide, levels, folder)
                    if len(levels[0]) < len(estimate.pyramid.wanted):
                        copied["edge"] = edge_of(levels[0])
                page.write_bytes(self._page(scores, slide, self._site, copied))
                size = _bytes(folder.iterdir()) + max(0, estimate.page_bytes - page.stat().st_size)
                if size <= most_bytes or not copied["blocks"]:
                    return
                # The cells were larger than those that were sampled.
                target_bytes = (
                    min(target_bytes, estimate.pixel_bytes) * (1 - SPARE_SHARE) * most_bytes / size
                )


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


def _pad_to_same_size(pages: list[Path]) -> None:
    """Pad the pages to one size, since a larger page would reveal lesions to a blind reader.

    The padding is random, so that zipping does not remove it.
    """
    largest = max(page.stat().st_size for page in pages)
    for page in pages:
        lacking = largest - page.stat().st_size
        with page.open("ab") as file:
            file.write(f"//{secrets.token_urlsafe(lacking)[:lacking]}".encode())


def _bytes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"
