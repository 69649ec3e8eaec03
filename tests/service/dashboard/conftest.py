import pytest
from parity_service.settings import Settings
from parity_service.startup import open_service
from playwright.sync_api import expect, sync_playwright

from tests.programs import require
from tests.service.harness import Server


class Site(Server):
    """A server without a worker, and its store for a test to fill."""

    def __init__(self, folder, **settings):
        super().__init__(folder, "--no-worker", **settings)
        self.service = open_service(Settings(data_dir=self.settings["data_dir"]))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site")) as running:
        yield running


# Not for the session: Playwright keeps an event loop running, in which other tests' would fail.
@pytest.fixture(scope="module")
def browser():
    path = require("chromium")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def complaints():
    """What the browser objected to. A test that expects an entry removes it."""
    found = []
    yield found
    assert found == []


@pytest.fixture
def page(browser, complaints):
    """A tab that fails its test on any console message, script error or request to another host."""

    def requested(request):
        if not request.url.startswith(("http://127.0.0.1:", "file:", "data:")):
            complaints.append(request.url)

    with browser.new_context(viewport={"width": 1280, "height": 720}) as context:
        context.set_default_timeout(120_000)
        tab = context.new_page()
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", lambda error: complaints.append(str(error)))
        tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        tab.on("request", requested)
        yield tab
