"""Serving one run's viewer on loopback, to whoever has the token."""

import re
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np
from PIL import Image

from patchlight.errors import InputError, PatchlightError
from patchlight.heatmaps.html import jpeg_bytes, templates
from patchlight.heatmaps.page import render_page
from patchlight.heatmaps.scores import PatchScores
from patchlight.pipeline.prediction.cases import list_cases
from patchlight.pipeline.prediction.slide_files import open_slide
from patchlight.store.folder import OutputFolder
from patchlight.store.model_info import ModelInfo
from patchlight.store.outcomes import Outcome
from patchlight.tasks.catalog import task_of
from patchlight.tiling.grid import Grid
from patchlight.tiling.slide import Slide

TILE_PX = 256
OPEN_SLIDES = 8
_HTML, _JPEG = "text/html; charset=utf-8", "image/jpeg"

Reply = tuple[str, bytes]


class Site:
    """The pages of one run. A name in an address is only ever looked up, never made a path."""

    def __init__(self, folder: OutputFolder, info: ModelInfo, outcomes: dict[str, Outcome]) -> None:
        self._folder, self._info, self._outcomes = folder, info, outcomes
        self._cases = list_cases(folder, task_of(info))
        self._with_page = [case.slide for case in self._cases if case.has_page]
        self._slide: Callable[[str], Slide | None] = lru_cache(OPEN_SLIDES)(
            lambda name: open_slide(outcomes[name])
        )

    def reply(self, address: str) -> Reply | None:
        if address == "":
            page = templates(__package__).get_template("cases.html")
            return _HTML, page.render(cases=self._cases, info=self._info).encode()
        if address == "report.html":
            return _HTML, self._folder.report.read_bytes()
        routes: dict[str, Callable[..., Reply | None]] = {
            r"heatmaps/([^/]+)\.html": self._viewer,
            r"tissue/([^/]+)\.jpg": lambda name: (_JPEG, self._folder.tissue(name).read_bytes()),
            r"tiles/([^/]+)/(0|-\d\d?)/(\d{1,7})/(\d{1,7})\.jpg": self._tile,
        }
        for pattern, route in routes.items():
            if (match := re.fullmatch(pattern, address)) and unquote(match[1]) in self._outcomes:
                return route(unquote(match[1]), *map(int, match.groups()[1:]))
        return None

    def _viewer(self, name: str) -> Reply | None:
        if name not in self._with_page:
            return None
        slide, place = self._slide(name), self._with_page.index(name)
        links = {"All slides": "../"}
        for text, other in (("Previous", place - 1), ("Next", place + 1)):
            if 0 <= other < len(self._with_page):
                links[text] = f"./{quote(self._with_page[other], safe='')}.html"
        if slide:
            links["tiles"] = f"../tiles/{quote(name, safe='')}/{{z}}/{{x}}/{{y}}.jpg"
        return _HTML, render_page(
            PatchScores.load(self._folder.scores(name)), slide, links
        ).encode()

    def _tile(self, name: str, zoom: int, column: int, row: int) -> Reply | None:
        slide, side_px = self._slide(name), TILE_PX * 2**-zoom
        if slide is None or side_px > 2 * max(*slide.size_px, TILE_PX):
            return None
        corner = np.array([[column, row]]) * side_px
        (batch,) = slide.patches(Grid(corner, side_px, TILE_PX, slide.mpp * 2**-zoom))
        return _JPEG, jpeg_bytes(Image.fromarray(batch[0]))


class Viewer:
    """A running viewer at `url`. Close it, or use it in a `with` block."""

    def __init__(self, site: Site, port: int) -> None:
        try:
            self._server = _Server(site, port)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Port {port} cannot be used ({error}). Choose another --port."
            ) from error
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self._server.token}/"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, site: Site, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.site = site
        # It goes in the path, because a cookie would go to every other port of a shared node.
        self.token = secrets.token_urlsafe(24)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 60

    def do_GET(self) -> None:
        given, _, address = self.path.partition("?")[0].removeprefix("/").partition("/")
        if not secrets.compare_digest(given.encode(), self.server.token.encode()):
            self._text(HTTPStatus.FORBIDDEN, "Open the address that 'patchlight view' printed.")
        elif self.path == f"/{given}":
            self._send(HTTPStatus.FOUND, _HTML, b"", Location=f"/{given}/")
        else:
            self._answer(address)

    def _answer(self, address: str) -> None:
        try:
            reply = self.server.site.reply(address)
        except FileNotFoundError:
            reply = None
        except PatchlightError:
            self._text(HTTPStatus.INTERNAL_SERVER_ERROR, "A file of this slide is damaged.")
            return
        if reply is None:
            self._text(HTTPStatus.NOT_FOUND, "This run has no such page.")
        else:
            self._send(HTTPStatus.OK, *reply)

    def _text(self, status: HTTPStatus, text: str) -> None:
        self._send(status, "text/plain; charset=utf-8", text.encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes, **more: str) -> None:
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
        # A browser drops its requests for tiles that have left the screen.
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in (headers | more).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because addresses hold the token."""
