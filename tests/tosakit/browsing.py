"""Opens report pages in headless Chromium, and finds things in them."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import tosakit
from tests.support import INT
from tosakit.inspection import report
from tosakit.inspection.program import InspectedProgram
from tosakit.inspection.summary import Inspected
from tosakit.runtime import bundle


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline, and fails on any script error or request for another file."""
    page = browser.new_page(viewport={"width": 1400, "height": 860}, offline=True)
    page.set_default_timeout(20_000)
    path, troubles = tmp_path / "page.html", []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request))

    def open_page(content, title="model.tosa"):
        if isinstance(content, bytes):
            content = report.page(title, Inspected.of(title, content))
        path.write_text(content, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not troubles


def page_of(folder, target=None):
    """The page that `tosakit inspect` makes of a saved program."""
    return report.page(folder.name, InspectedProgram(bundle.read(folder), target))


def box(page, text):
    return page.locator(".box", has_text=text).first


def block(page, name):
    return page.locator(f'.block:has(.module:text-is("{name}"))').first


def quantized(model, x, target=INT, **options):
    return tosakit.compile(model, (x,), target, calibration=[(x,)], min_sqnr=None, **options)


def heat(item):
    return float(item.evaluate("element => element.style.getPropertyValue('--heat')"))
