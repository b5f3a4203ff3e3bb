"""`view`: serving a result over its slides on loopback, to whoever has the token."""

import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self

from patchlight.addons.review.log import Batch, ReadersWork
from patchlight.addons.review.site import HTML, JSON, TEXT, Reply, Site
from patchlight.errors import InputError, PatchlightError
from patchlight.features.slide_files import Namesake, located_outcomes, why_no_pixels
from patchlight.pipeline.arguments import AnyPath, as_path
from patchlight.store.folder import OutputFolder
from patchlight.store.outcomes import Outcome
from patchlight.store.result import open_result
from patchlight.text import count, listing

log = logging.getLogger(__name__)

LARGEST_REQUEST_BYTES = 20_000_000
USUAL_PORTS = range(20_000, 32_000)
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Viewer:
    """A running viewer at `url`. Close it, or use it in a `with` block."""

    def __init__(self, site: Site, port: int) -> None:
        self._server = _listen(site, port)
        self.url = f"http://127.0.0.1:{self._server.server_port}/{self._server.token}/"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        """Stop serving."""
        self._server.shutdown()
        self._server.server_close()
        with suppress(OSError):  # The page has told the reader if the folder cannot be written.
            self._server.site.update_report()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def view(folder: AnyPath, *, port: int = 0, slide_folder: AnyPath | None = None) -> Viewer:
    """Browse and review heatmaps over the slides, at full resolution.

    Args:
        folder: An output folder.
        port: The port to serve on. 0 takes a free one.
        slide_folder: Where the slides are, if they have moved.
    """
    output = OutputFolder(as_path(folder))
    open_result(output).finished()
    outcomes = located_outcomes(output, as_path(slide_folder) if slide_folder else None)
    _warn_of_overviews([outcomes[name] for name in output.scored_slides() if name in outcomes])
    for caution in ReadersWork.read(output).left_out():
        log.warning("%s", caution)
    return Viewer(Site(output, outcomes), port)


def _warn_of_overviews(scored: list[Outcome]) -> None:
    missing = [outcome for outcome in scored if not Path(outcome.path).is_file()]
    if missing:
        log.warning(
            "The files of %s are not found, so those show only their overview. Say where they are "
            "with --slide-folder.",
            count(len(missing), "slide"),
        )
    namesakes = [outcome for outcome in scored if isinstance(outcome, Namesake)]
    if namesakes:
        slides = listing(outcome.slide for outcome in namesakes)
        log.warning("Only an overview is shown of %s. %s", slides, why_no_pixels(namesakes[0]))


def _listen(site: Site, port: int) -> "_Server":
    # A browser keeps unsaved work by port, so a folder gets the same one again whenever it can.
    if port == 0:
        usual_port = USUAL_PORTS[int(site.id, 16) % len(USUAL_PORTS)]
        with suppress(OSError):
            return _Server(site, usual_port)
    try:
        return _Server(site, port)
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Choose another --port.") from error


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, site: Site, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.site = site
        # The token goes in the path, as a cookie would go to every other port of a shared node.
        self.token = secrets.token_urlsafe(24)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 60

    def do_GET(self) -> None:
        self._answer(self.server.site.reply)

    def do_POST(self) -> None:
        self._answer(self._save_entries)

    def _answer(self, reply_to: Callable[[str], Reply | None]) -> None:
        """Check the token at the start of the path, and send the reply to the address after it."""
        path, _, _ = self.path.partition("?")
        token, _, address = path.removeprefix("/").partition("/")
        if not secrets.compare_digest(token.encode(), self.server.token.encode()):
            text = "Open the address that 'patchlight view' printed."
            return self._send(_refusal(HTTPStatus.FORBIDDEN, text))
        if self.path == f"/{token}":
            return self._send(Reply(HTML, b"", HTTPStatus.FOUND), Location=f"/{token}/")
        try:
            reply = reply_to(address)
        except FileNotFoundError:
            reply = None
        except PatchlightError as error:
            text = str(error).replace(self.server.site.root, "")
            reply = _refusal(HTTPStatus.INTERNAL_SERVER_ERROR, text)
        except OSError as error:
            text = f"The output folder cannot be used: {error.strerror}."
            reply = _refusal(HTTPStatus.INSUFFICIENT_STORAGE, text)
        self._send(reply or _refusal(HTTPStatus.NOT_FOUND, "This run has no such page."))

    def _save_entries(self, address: str) -> Reply | None:
        if address != "entries":
            return None
        # Another site's page can send JSON only after a CORS preflight, which is never answered.
        is_own = self.headers["Origin"] in (None, f"http://{self.headers['Host']}")
        if not is_own or self.headers.get_content_type() != JSON:
            return _refusal(HTTPStatus.FORBIDDEN, "Only this viewer's own pages can save reviews.")
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > LARGEST_REQUEST_BYTES:
            limit = f"A request may have {LARGEST_REQUEST_BYTES // 10**6} MB."
            return _refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)
        try:
            batch = Batch.model_validate_json(self.rfile.read(int(length)))
        except ValueError:
            return _refusal(HTTPStatus.BAD_REQUEST, "That is no review.")
        self.server.site.take(batch)
        return Reply(JSON, b"{}")

    def _send(self, reply: Reply, **extra_headers: str) -> None:
        headers = {"Content-Type": reply.kind, "Content-Length": str(len(reply.body))}
        # A browser drops its requests for tiles that have left the screen.
        with suppress(ConnectionError):
            self.send_response(reply.status)
            for name, value in (headers | _HEADERS | extra_headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, because addresses hold the token."""


def _refusal(status: HTTPStatus, text: str) -> Reply:
    return Reply(TEXT, text.encode(errors="replace"), status)
