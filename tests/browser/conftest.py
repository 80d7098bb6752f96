"""One server, and a Chromium page that can reach nothing else."""

import functools

import pytest
from playwright.sync_api import ElementHandle, Locator, Mouse, Page, expect, sync_playwright

import bootstrap
from tests.browser.lab import PATIENCE, running_lab


@pytest.fixture(scope="module", autouse=True)
def _clicks_are_held():
    """A person holds the button for about 100 ms, and a page that redraws meanwhile can lose the click."""
    with pytest.MonkeyPatch.context() as patch:
        for kind in (Locator, ElementHandle, Mouse, Page):
            for name in ("click", "dblclick"):
                patch.setattr(kind, name, functools.partialmethod(getattr(kind, name), delay=100))
        yield


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with running_lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=bootstrap.find_chromium())


@pytest.fixture(scope="module")
def page(browser, lab):
    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    page.set_default_timeout(PATIENCE * 1000)
    outside, failures = [], []
    page.on("pageerror", lambda error: failures.append(error) if "blob:" in error.stack else None)  # in our scripts

    def refuse(route):
        outside.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(lab.url), refuse)
    yield page
    page.close()
    assert outside == [], "the page must work with no network"
    assert failures == []
