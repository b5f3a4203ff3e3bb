import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.requirements import require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# A tile has left the screen, or a test has closed its viewer while tiles were on their way.
# A handler that crashes gives ERR_EMPTY_RESPONSE.
NO_FAULTS = (
    "ERR_ABORTED",
    "ERR_CONNECTION_REFUSED",
    "ERR_CONNECTION_RESET",
    "ERR_SOCKET_NOT_CONNECTED",
)


@pytest.fixture(scope="session")
def browser():
    require(shutil.which("chromium"), "needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@pytest.fixture
def faults():
    """Errors, dialogs and requests outside a page's folder.

    A test that expects some clears them.
    """
    seen = []
    yield seen
    assert seen == []


@pytest.fixture
def another_browser(browser, faults):
    """Gives a `visit` of a browser that shares nothing with the others."""
    contexts = []

    def start(**options):
        options = {"viewport": {"width": 1200, "height": 800}} | options
        contexts.append(browser.new_context(**options))
        return _visitor(contexts[-1], faults)

    yield start
    for context in contexts:
        context.close()


@pytest.fixture
def visit(another_browser):
    """Opens an address, in the same tab unless told otherwise."""
    return another_browser()


def _visitor(context, faults):
    allowed = ["data:"]
    context.set_default_timeout(15_000)

    def guard(route):
        if route.request.url.startswith(tuple(allowed)):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    def note(fault):
        if not any(cause in fault for cause in NO_FAULTS):
            faults.append(fault)

    def visit(address, within=None, new_tab=False):
        if new_tab or not context.pages:
            page = context.new_page()
            page.on("console", lambda said: said.type == "error" and note(said.text))
            page.on("requestfailed", lambda request: note(f"{request.url} {request.failure}"))
            page.on("pageerror", lambda error: note(error.stack))
            page.on("dialog", lambda dialog: note(f"A {dialog.type} dialog: {dialog.message}"))
        allowed.append(within or address)
        context.pages[-1].goto(address)
        return context.pages[-1]

    context.route("**/*", guard)
    return visit
