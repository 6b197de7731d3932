"""The HTML page, in headless Chromium."""

import re
import shutil
from dataclasses import replace

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

import tosakit
from tests.support import FP, U55, module_of
from tests.tosakit import samples
from tests.tosakit.samples import HOSTILE, Accumulator, convnet, convolution_file, ramp
from tosakit.inspection import report
from tosakit.inspection.summary import Inspected

pytestmark = pytest.mark.system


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
            content = report.page(title, [Inspected.of(title, content)])
        path.write_text(content, "utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert not troubles


def box(page, text):
    return page.locator(".box", has_text=text).first


def test_an_operator_leads_to_its_module_and_line(show):
    page = show(convolution_file())
    assert page.locator(".box .op").all_text_contents() == ["INPUT", "CONV2D", "CLAMP", "OUTPUT"]
    expect(page.locator(".edge")).to_have_count(3)
    box(page, "CONV2D").click()
    for text in ("block.conv", "aten.conv2d.default", "net.py:12", "stride", "fp32[4, 3, 3, 3]"):
        expect(page.locator("#detail")).to_contain_text(text)
    page.locator("#detail button", has_text="CLAMP").click()
    expect(page.locator(".selected .op")).to_have_text("CLAMP")


def test_pan_and_zoom(show):
    page = show(convolution_file())
    before = box(page, "CONV2D").bounding_box()
    page.mouse.move(before["x"] + 20, before["y"] + 20)
    page.mouse.down()
    page.mouse.move(before["x"] + 70, before["y"] + 120, steps=4)
    page.mouse.up()
    moved = box(page, "CONV2D").bounding_box()
    assert (moved["x"] - before["x"], moved["y"] - before["y"]) == pytest.approx((50, 100), abs=2)
    expect(page.locator(".selected")).to_have_count(0)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(page.locator("#scene")).not_to_have_attribute("transform", re.compile(r"scale\(1\)"))
    assert box(page, "CONV2D").bounding_box()["width"] > 1.2 * before["width"]
    page.click("#fit")
    assert box(page, "CONV2D").bounding_box()["width"] == pytest.approx(before["width"], abs=2)


def test_search_among_1500_operators(show):
    page = show(samples.deep_file(50))
    expect(page.locator(".box")).to_have_count(1503)
    page.fill("#search", "layers.41. mul")
    expect(page.locator("#found")).to_have_text("1 of 2")
    page.press("#search", "Enter")
    expect(page.locator("#found")).to_have_text("2 of 2")
    expect(page.locator(".selected")).to_be_in_viewport()
    page.fill("#search", "layers.41. add")
    page.locator("#detail button", has_text="mask").click()
    expect(box(page, "mask")).to_be_in_viewport()
    page.click(
        "#overview", position={"x": 20, "y": page.locator("#overview").bounding_box()["height"] - 2}
    )
    expect(box(page, "OUTPUT")).to_be_in_viewport()
    page.fill("#search", "nonesuch")
    expect(page.locator("#found")).to_have_text("no match")


def test_names_stay_text(show):
    page = show(convolution_file(name=HOSTILE, module=HOSTILE), title=HOSTILE)
    page.fill("#search", "onerror conv2d")
    for part in ("#title", "#summary", "#detail"):
        assert HOSTILE in page.locator(part).text_content()
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize(
    "data", [samples.illegal_file(), samples.unreadable_file()], ids=["type", "shape"]
)
def test_a_fault_is_marked(show, data):
    page = show(data)
    expect(page.locator("#summary .alert")).to_contain_text("Invalid")
    page.click(".box.fault")
    assert page.locator("#detail .alert").text_content() in page.text_content("#summary .alert")


def test_branches_open_from_their_operator(show):
    model = module_of(lambda x: torch.cond(x.sum() > 0, torch.tanh, torch.sigmoid, (x,)))
    page = show(tosakit.compile(model, (ramp(4),), f"{FP}+controlflow").html())
    box(page, "COND_IF").click()
    page.locator("#detail button", has_text="@graph1").click()
    expect(box(page, "TANH")).to_be_visible()


def test_a_program_shows_delegates_against_fallbacks_in_a_notebook(show):
    program = tosakit.compile(Accumulator(), (ramp(2, 4),), keep_on_host=["middle"])
    program.fallbacks[0] = replace(program.fallbacks[0], reason=HOSTILE)
    frame = show(program._repr_html_()).frame_locator("iframe")
    expect(frame.locator(".box.product")).to_have_count(2)
    frame.locator("#summary .card.host").click()
    expect(frame.locator(".selected .op")).to_have_text("aten.linear.default")
    assert HOSTILE in frame.locator("#detail").text_content()
    expect(frame.locator("#detail")).to_contain_text("samples.py:")
    frame.locator("#summary .card", has_text="delegate_1.tosa").click()
    expect(box(frame, "last")).to_be_visible()


def test_the_error_chart_leads_to_the_worst_layer(show):
    image = ramp(1, 2, 6, 6)
    program = tosakit.compile(convnet(), (image,), U55, calibration=[(image,)])
    page = show(program.html())
    expect(page.locator("#summary")).to_contain_text(f"{program.npu[0].cycles:,}")
    worst = program.error_report()[0]
    page.locator(".row", has_text="dB").first.click()
    expect(page.locator("#detail")).to_contain_text(f"own {worst.own_sqnr:.1f} dB")


def test_a_program_with_nothing_to_delegate(show):
    program = tosakit.compile(module_of(torch.tanh), (ramp(4),), keep_on_host=["aten.tanh"])
    page = show(program.html())
    assert page.locator(".box .op").all_text_contents() == ["INPUT", "aten.tanh.default", "OUTPUT"]
