"""The viewer's routes: the pages, tiles and files of one output folder, by their URLs."""

import json
import os
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from patchlight.addons.review.agreement import between_readers, for_page
from patchlight.addons.review.log import Batch, ReadersWork, read_entries
from patchlight.addons.review.result import ShownResult
from patchlight.addons.review.taking_back import join_entries
from patchlight.errors import InputError, SlideError
from patchlight.features.slide_files import open_slide, why_no_pixels
from patchlight.heatmaps.html import jpeg_bytes, page_address, templates
from patchlight.heatmaps.page import page_values
from patchlight.heatmaps.scores import stored_overview
from patchlight.report.page import write_report
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.records import digest
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide

TILE_PX = 256
OPEN_SLIDES = 8
HTML = "text/html; charset=utf-8"
JSON = "application/json"
TEXT = "text/plain; charset=utf-8"
_MEDIA_TYPES = {".jpg": "image/jpeg", ".svg": "image/svg+xml", ".csv": "text/csv", ".json": JSON}
_SLIDE_TEMPLATES = ("served_slide", "viewer", "reviewed_slide", "slide")
_BACK_LINK = '<main class="text">\n<p><a href="./">All slides</a></p>'


class Reply(NamedTuple):
    kind: str
    body: bytes
    status: HTTPStatus = HTTPStatus.OK


class Site:
    """Answers the viewer's requests. A name in a URL is only looked up, and never made a path."""

    def __init__(self, folder: OutputFolder, outcomes: dict[str, Outcome]) -> None:
        self._folder = folder
        self._outcomes = outcomes
        self._lock = threading.Lock()
        self._read = lru_cache(1)(lambda _: ShownResult.read(folder))
        # A viewer that was killed had no time to bring the report up to date.
        self._is_report_due = _modified_ns(folder.reviews_table) > _modified_ns(folder.report)
        self.root = f"{folder.root}{os.sep}"
        self.id = digest(str(folder.root.resolve()))
        # A file's time is part of the key, so that one that changes while it is open is noticed.
        self._opened: Callable[[str, int], Slide | None] = lru_cache(OPEN_SLIDES)(
            lambda name, _: open_slide(outcomes[name])
        )
        for template in _SLIDE_TEMPLATES:  # Or the first slide would wait for them to compile.
            templates(__package__).get_template(f"{template}.html")

    @property
    def _result(self) -> ShownResult:
        """The result, which is read again when its files change so that no page mixes models."""
        folder = self._folder
        files = (folder.result, folder.table("predictions"), folder.metrics)
        return self._read(tuple(map(_modified_ns, files)))

    def reply(self, address: str) -> Reply | None:
        pages = {"": self._list, "report.html": self._report, "figures/": self._figures}
        pages["entries"] = lambda: self._entries(None)
        if address in pages:
            return pages[address]()
        if address.startswith("logged/"):
            return self._is_logged(address.removeprefix("logged/"))
        routes: dict[str, Callable[..., Reply | None]] = {
            r"heatmaps/([^/]+)\.html": self._slide_page,
            r"entries/([^/]+)": self._entries,
            r"reviews/([^/]+)": self._reviews,
            r"overviews/([^/]+)\.jpg": self._overview,
            r"tissue/([^/]+)\.jpg": lambda name: _file(self._folder.tissue(name)),
            r"patches/([^/]+)/(\d{1,5})/(-?\d{1,7})/(-?\d{1,7})\.jpg": self._square,
            r"tiles/([^/]+)/(0|-\d\d?)/(\d{1,7})/(\d{1,7})\.jpg": self._tile,
        }
        for pattern, route in routes.items():
            match = re.fullmatch(pattern, address)
            if match and unquote(match[1]) in self._outcomes:
                return route(unquote(match[1]), *map(int, match.groups()[1:]))
        path = self._named_files().get(unquote(address))
        return _file(path) if path else None

    def take(self, batch: Batch) -> None:
        """Store a page's entries. When this returns, they are on the disk."""
        with self._lock:
            self._is_report_due = True
            join_entries(self._result, batch.entries)

    def update_report(self) -> None:
        with self._lock:
            if self._is_report_due:
                write_report(self._folder)
            self._is_report_due = False

    def _list(self) -> Reply:
        result = self._result
        pages = self._pages("")
        work = ReadersWork.read(self._folder)
        reviews = [review for review in work.reviews() if review.slide in result.calls]
        return _page(
            "cases.html",
            site=result.site(self.id, pages, {}, server="./"),
            pages=pages,
            cases=result.cases,
            readings=result.readings(reviews),
            pairs=between_readers(result.task, reviews),
            cautions=work.left_out(),
        )

    def _slide_page(self, name: str) -> Reply | None:
        pages = self._pages("../")
        if name not in pages:
            return None
        site = self._result.site(self.id, pages, {}, server="../")
        try:
            slide = self._slide(name)
            scores = self._result.scores(name, slide)
        except (InputError, SlideError):
            page = _page("damaged.html", slide=name, site=site)
            return page._replace(status=HTTPStatus.INTERNAL_SERVER_ERROR)
        why = None if slide else f"Only an overview is shown. {why_no_pixels(self._outcomes[name])}"

        def picture_url(patch: int) -> str:
            x, y = scores.coords[patch]
            return f"../patches/{quote(name, safe='')}/{scores.footprint_px}/{x}/{y}.jpg"

        pictures = picture_url if slide else None
        # A browser takes far longer over a large picture that is inside the page.
        overview = f"../overviews/{quote(name, safe='')}.jpg" if scores.has_map else ""
        values = page_values(scores, slide, None, pictures, overview_url=overview, whyNoPixels=why)
        return _page(
            "served_slide.html", **values, site=site, is_blind=False, script="reviewed_page"
        )

    def _report(self) -> Reply:
        self.update_report()
        page = self._folder.report.read_text("utf-8")
        page = page.replace('<main class="text">', _BACK_LINK, 1)
        # Here every slide has a page, whether or not one was drawn into the folder.
        page = page.replace("<a data-href=", "<a href=")
        page = page.replace('<p class="quiet undrawn">', "<p hidden>")
        return Reply(HTML, page.encode())

    def _figures(self) -> Reply:
        names = [name for name in self._named_files() if name.startswith("figures/")]
        return _page("figures.html", names=sorted(name.removeprefix("figures/") for name in names))

    def _overview(self, name: str) -> Reply:
        return Reply(_MEDIA_TYPES[".jpg"], stored_overview(self._folder.scores(name)))

    def _tile(self, name: str, zoom: int, column: int, row: int) -> Reply | None:
        side_px = TILE_PX * 2**-zoom
        return self._square(name, side_px, column * side_px, row * side_px)

    def _square(self, name: str, side_px: int, x: int, y: int) -> Reply | None:
        slide = self._slide(name)
        if slide is None:
            raise SlideError(why_no_pixels(self._outcomes[name]))
        if not 0 < side_px <= 2 * max(*slide.size_px, TILE_PX):
            return None
        size_px = min(side_px, TILE_PX)
        (batch,) = slide.patches(
            Grid(np.array([[x, y]]), side_px, size_px, slide.mpp * side_px / size_px)
        )
        return Reply(_MEDIA_TYPES[".jpg"], jpeg_bytes(batch[0]))

    def _slide(self, name: str) -> Slide | None:
        return self._opened(name, _modified_ns(Path(self._outcomes[name].path)))

    def _pages(self, home: str) -> dict[str, str]:
        return {c.slide: home + page_address(c.slide) for c in self._result.cases}

    def _entries(self, slide: str | None) -> Reply:
        """One slide's entries or, for the list, all without their outlines' points."""
        logged = (e for e in ReadersWork.read(self._folder).entries if e.kind != "file")
        entries = (e for e in logged if slide in (None, e.slide) or not e.slide)
        plain = [entry.model_dump() for entry in entries]
        if not slide:
            for fields in plain:
                fields["polygons"] = [[] for _ in fields["polygons"]]
        return Reply(JSON, json.dumps(plain).encode())

    def _is_logged(self, entry_id: str) -> Reply:
        is_logged = any(entry.id == entry_id for entry in read_entries(self._folder))
        return Reply(JSON, json.dumps(is_logged).encode())

    def _reviews(self, slide: str) -> Reply:
        work = ReadersWork.read(self._folder)
        shown = self._result.readings(r for r in work.reviews() if r.slide == slide).get(slide)
        return Reply(JSON, json.dumps(for_page(work, slide, shown)).encode())

    def _named_files(self) -> dict[str, Path]:
        folder = self._folder
        tables = ("predictions", "patients", "lesions", "cohort", "slides", "reviews", "history")
        paths = [*map(folder.table, tables), folder.metrics, *folder.figures.glob("[!.]*")]
        return {p.relative_to(folder.root).as_posix(): p for p in paths if p.suffix in _MEDIA_TYPES}


def _modified_ns(path: Path) -> int:
    """When a file was last written, or 0 if it is not there."""
    return path.stat().st_mtime_ns if path.is_file() else 0


def _page(template: str, **values: Any) -> Reply:
    return Reply(HTML, templates(__package__).get_template(template).render(values).encode())


def _file(path: Path) -> Reply:
    return Reply(_MEDIA_TYPES[path.suffix], path.read_bytes())
