"""The hub's refusals, as the real library reports them. A local server gives the answers."""

import errno
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from patchlight import InputError
from patchlight.encoding.hub import download_error, hub_file, hub_folder

COMMIT = "0" * 40
# By repository: the status, the hub's error code, its message, and what the user must be told.
REFUSALS = {
    "forbidden": (403, "", "Enable gated repositories", "token lacks permission"),
    "expired": (401, "", "Invalid credentials in Authorization header", "has expired"),
    "gated": (403, "GatedRepo", "You are not on the list", "ask for access"),
    "private": (401, "RepoNotFound", "Not found", "Check the repository's name"),
    "revision": (404, "RevisionNotFound", "No such revision", "what follows the @"),
    "disabled": (403, "", "Access to this resource is disabled.", "Ask its owner"),
    "busy": (429, "", "Too many requests", "limits downloads"),
    "down": (503, "", "Maintenance", "Try again later"),
}


class Hub(BaseHTTPRequestHandler):
    """It refuses the repositories of REFUSALS. Any other holds every file, of two bytes."""

    def do_HEAD(self):
        refusal = next((row for name, row in REFUSALS.items() if f"lab/{name}" in self.path), None)
        if refusal:
            status, code, message, _ = refusal
            headers = {"X-Error-Code": code, "X-Error-Message": message}
        else:
            status = 200
            headers = {"X-Repo-Commit": COMMIT, "ETag": '"abc"'}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "2"}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def _local_hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # The library waits before it retries.
        yield
        server.shutdown()


def test_a_file_is_downloaded():
    assert hub_file("lab/open", ["config.json"]).read_bytes() == b"{}"


@pytest.mark.parametrize("download", [hub_file, hub_folder])
@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_never_taken_for_a_fault_of_the_network(name, download):
    status, _, message, remedy = REFUSALS[name]
    with pytest.raises(InputError, match=remedy) as raised:
        download(f"lab/{name}", ["config.json"], "main")
    assert f"answered {status} ({message})" in str(raised.value)
    assert "internet" not in str(raised.value)


@pytest.mark.parametrize("download", [hub_file, hub_folder])
def test_an_offline_node_is_told_to_share_the_cache(download, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"no internet.*HF_HUB_CACHE"):
        download("lab/open", ["config.json"], "main")


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "hub").write_text("a file")
    with pytest.raises(InputError, match=r"hub cannot be written.*Set HF_HUB_CACHE"):
        hub_file("lab/open", ["config.json"])


def test_a_colleagues_token_is_named():
    denied = PermissionError(errno.EACCES, os.strerror(errno.EACCES), constants.HF_TOKEN_PATH)
    assert "HF_HOME of their own" in str(download_error("lab/open", denied, "fetch"))


def test_a_malformed_address_is_named():
    with pytest.raises(InputError, match="OWNER/REPOSITORY"):
        hub_file("lab/open/more", ["config.json"])
