"""A folder of pages and pixels that opens from a disk, with no patchlight and no slides."""

import json
import logging
import re
import secrets
import shutil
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
from patchlight.features.slide_files import opened_slide, why_no_pixels
from patchlight.heatmaps.html import templates
from patchlight.heatmaps.page import page_values
from patchlight.heatmaps.scores import PatchScores
from patchlight.report.slides import Case
from patchlight.store.folder import check_writable
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest
from patchlight.text import count, listing, natural_order
from patchlight.tiling.slide import Slide

log = logging.getLogger(__name__)

_OWN_MARK = '<div id="page">'
_OWN_FILE = re.compile(r"index\.html|slides/\d+/(page\.js|\d+-\d+-\d+\.jpg)")
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
UNFINISHED_PAGE = (
    f"<!doctype html><title>Unfinished</title>{_OWN_MARK}This copy is unfinished. If no export is "
    "running, delete it; exporting again does that too.</div>"
)


def is_copy(folder: Path) -> bool:
    index = folder / "index.html"
    return index.is_file() and _OWN_MARK.encode() in index.read_bytes()


def added_files(copy: Path) -> list[Path]:
    """The files in a copy that are not its own."""
    files = (p for p in sorted(copy.rglob("*")) if not (p.is_dir() or _LITTER.fullmatch(p.name)))
    return [path for path in files if not _OWN_FILE.fullmatch(path.relative_to(copy).as_posix())]


def check_place(out: Path) -> None:
    """Refuse a place that holds anything but an earlier copy."""
    if is_copy(out):
        if added := [path.relative_to(out) for path in added_files(out)]:
            raise InputError(
                f"The copy in {out} holds other files, which would be lost: {listing(added)}. Move "
                "them out of it, or choose another folder with --out."
            )
    elif out.is_file() or any(not _LITTER.fullmatch(path.name) for path in out.glob("*")):
        raise InputError(
            f"{out} holds other files than a shared copy's, which would be lost. Choose an empty "
            "folder with --out."
        )
    check_writable(out)


def remove_unfinished(out: Path) -> list[Path]:
    """Remove what killed exports have left beside `out`, and give it. Earlier releases hid it."""
    name = re.compile(rf"{re.escape(out.name + UNFINISHED)}\w+|\.\w+{re.escape(PARTIAL_SUFFIX)}")
    left = [p for p in out.parent.glob("*") if name.fullmatch(p.name) and (p / "slides").is_dir()]
    left = [folder for folder in left if not added_files(folder)]
    for folder in left:
        shutil.rmtree(folder, ignore_errors=True)
    return left


# Left for the lists of cells, and for an estimate that is a little low.
SPARE_SHARE = 0.05
CLOSE_UP_PIXELS = 2_000_000


@dataclass(frozen=True)
class _Need:
    """What a slide takes. One whose file is not at hand has no pyramid."""

    page_bytes: int
    pyramid: Pyramid | None

    @property
    def pixel_bytes(self) -> float:
        return self.pyramid.size(self.pyramid.whole()) if self.pyramid else 0.0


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
        """Say the copy's size, or refuse it. Gives the bytes that each slide may take."""
        check_place(out)
        if not self.with_names:
            check_key_place(self.result.folder)
        self._is_limited = most_bytes is not None
        needs = self._needs
        pages = len(self._index().encode()) + sum(need.page_bytes for need in needs.values())
        pixels = {slide: need.pixel_bytes for slide, need in needs.items()}
        whole, extent = pages + sum(pixels.values()), "with all tissue at full resolution"
        if most_bytes is not None and most_bytes < pages * (1 + SPARE_SHARE):
            raise InputError(
                f"The pages alone take {_size(pages * (1 + SPARE_SHARE))}. Raise --max-mb, or "
                "choose fewer slides with --slides."
            )
        if most_bytes is not None and whole * (1 + SPARE_SHARE) > most_bytes:
            where = "in the middle of the tissue" if self.is_blind else "around the findings"
            extent = f"with full resolution {where}. All tissue would take {_size(whole)}"
        if not any(need.pyramid for need in needs.values()):
            extent = "with overviews only"
        allowed = {slide: float("inf") for slide in pixels}
        if most_bytes is not None:
            allowed = _shared_out(most_bytes - pages * (1 + SPARE_SHARE), pixels)
        size = pages + sum(min(pixels[slide], allowed[slide]) for slide in pixels)
        log.warning(
            "The copy of %s will take about %s, %s.",
            count(len(needs), "slide"),
            _size(size),
            extent,
        )
        if size > (free := shutil.disk_usage(next(p for p in out.parents if p.exists())).free):
            raise InputError(
                f"The disk has only {_size(free)} free. Give --max-mb, or another --out."
            )
        return {slide: allowed[slide] + needs[slide].page_bytes for slide in allowed}

    def write(self, out: Path, allowed: Mapping[str, float]) -> None:
        """Write the copy. It takes the place of an earlier one only when it is whole."""
        key, folder = self._key, self.result.folder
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
                _pad_alike(pages)
            (private / "index.html").write_text(self._index(), "utf-8")
            check_place(out)  # A review may have been saved there meanwhile.

    @cached_property
    def _needs(self) -> dict[str, _Need]:
        needs, site = {}, self.result.site("", {}, {})
        wanted = {name: self.outcomes[name] for name in self.outcomes if name not in self.failed}
        for done, (name, outcome) in enumerate(wanted.items(), 1):
            try:
                with opened_slide(outcome) as slide:
                    scores = self.result.scores(name, slide)
                    pyramid = Pyramid.of(scores, slide, self.is_blind) if slide else None
                    needs[name] = _Need(len(self._page(scores, slide, site, {})), pyramid)
            except PatchlightError as error:
                self.failed[name] = str(error)
            self.progress("Measuring slides", done, len(wanted))
        if not needs:
            raise InputError(next(iter(self.failed.values())))
        if bare := [name for name, need in needs.items() if need.pyramid is None]:
            why = why_no_pixels(self.outcomes[bare[0]])
            log.warning(
                "Only an overview is copied of %s (%s). %s",
                count(len(bare), "slide"),
                listing(bare),
                why,
            )
        if self.is_blind:
            largest = max(need.page_bytes for need in needs.values())
            return {name: replace(need, page_bytes=largest) for name, need in needs.items()}
        return needs

    @cached_property
    def _key(self) -> ShareKey | None:
        return None if self.with_names else key_for(self.result, self._needs, self.is_blind)

    @cached_property
    def _names(self) -> dict[str, str]:
        """Each slide, by the name that the reader sees."""
        if self._key is None:
            return {slide: slide for slide in sorted(self._needs, key=natural_order)}
        return {name: slide for name, slide in self._key.slides.items() if slide in self._needs}

    @cached_property
    def _site(self) -> dict[str, Any]:
        """The name under which a browser keeps the work does not depend on the chosen slides."""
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
        # In such a copy the tiles pay no heed to the findings, so those bring their own pictures.
        close_ups = CLOSE_UP_PIXELS if self.is_blind and self._is_limited else 0
        values = page_values(scores, slide, close_up_pixels=close_ups, copied=copied)
        markup = template.render(values, site=site, is_blind=self.is_blind)
        return f"showSlide({json.dumps(markup)});\n".encode()

    def _write_slide(self, page: Path, name: str, slide_name: str, most_bytes: float) -> None:
        need, folder = self._needs[slide_name], page.parent
        aim = (most_bytes - need.page_bytes) * (1 - SPARE_SHARE)
        with opened_slide(self.outcomes[slide_name], available_cpus()) as slide:
            scores = replace(self.result.scores(slide_name, slide, self.with_names), slide=name)
            while True:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
                page.touch()  # By it, a search for slides knows to pass over the pictures.
                copied = {
                    "folder": f"slides/{folder.name}/",
                    "side": CELL_PX,
                    "blocks": [],
                    "edge": [],
                }
                if slide and need.pyramid and need.pyramid.levels:
                    levels = need.pyramid.within(aim)
                    copied["blocks"] = write_blocks(slide, levels, folder)
                    if len(levels[0]) < len(need.pyramid.wanted):
                        copied["edge"] = edge_of(levels[0])
                page.write_bytes(self._page(scores, slide, self._site, copied))
                size = _bytes(folder.iterdir()) + max(0, need.page_bytes - page.stat().st_size)
                if size <= most_bytes or not copied["blocks"]:
                    return
                # The cells were larger than those that were sampled.
                aim = min(aim, need.pixel_bytes) * (1 - SPARE_SHARE) * most_bytes / size


def _pseudonymous(case: Case, name: str) -> Case:
    """A row without its names, its label, or any number from which the label follows."""
    need = case.need_of_annotation
    if case.error is not None:
        need -= 1  # What a wrong prediction has added.
    # The last digits would still show the subtraction.
    return replace(
        case, slide=name, patient=name, label=None, error=None, need_of_annotation=round(need, 6)
    )


def _shared_out(total: float, needs: Mapping[str, float]) -> dict[str, float]:
    """Equal shares, but what a small slide cannot use goes to the others."""
    shares = {}
    for place, slide in enumerate(sorted(needs, key=needs.__getitem__)):
        share = total / (len(needs) - place)
        shares[slide] = min(share, 1.5 * needs[slide])
        total -= shares[slide]
    return shares


def _pad_alike(pages: list[Path]) -> None:
    """Make the pages of one size, since one with lesions is larger. Noise does not zip away."""
    largest = max(page.stat().st_size for page in pages)
    for page in pages:
        lacking = largest - page.stat().st_size
        with page.open("ab") as file:
            file.write(f"//{secrets.token_urlsafe(lacking)[:lacking]}".encode())


def _bytes(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def _size(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"
