import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.requirements import require

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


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
def visit(browser, faults):
    """Opens an address, in the same tab unless told otherwise."""
    context, allowed = browser.new_context(viewport={"width": 1200, "height": 800}), ["data:"]
    context.set_default_timeout(15_000)

    def guard(route):
        if route.request.url.startswith(tuple(allowed)):
            route.continue_()
        else:
            faults.append(route.request.url)
            route.abort()

    def visit(address, within=None, new_tab=False):
        if new_tab or not context.pages:
            page = context.new_page()
            page.on("console", lambda said: said.type == "error" and faults.append(said.text))
            for event in ("pageerror", "dialog", "requestfailed"):
                page.on(
                    event,
                    lambda what: (
                        "ABORTED" in str(getattr(what, "failure", "")) or faults.append(what)
                    ),
                )
        allowed.append(within or address)
        context.pages[-1].goto(address)
        return context.pages[-1]

    context.route("**/*", guard)
    yield visit
    context.close()
