"""The HTML page, in headless Chromium."""

# ruff: noqa: F811

import itertools
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import tosakit
from tests.support import FP, INT, U55, module_of
from tests.tosakit import samples
from tests.tosakit.browsing import block, box, browser, heat, quantized, show  # noqa: F401
from tests.tosakit.samples import HOSTILE, Accumulator, convnet, convolution_file, ramp
from tosa_ref import DType, make, placeholder
from tosakit.inspection import report
from tosakit.inspection.summary import Inspected
from tosakit.runtime.accuracy import Widening

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def transformer():
    return quantized(samples.transformer(), ramp(1, 4, 8))


def test_an_operator_leads_to_its_module_and_line(show):
    page = show(convolution_file())
    assert page.locator(".box .op").all_text_contents() == ["INPUT", "CONV2D", "CLAMP", "OUTPUT"]
    expect(page.locator(".module")).to_have_text("block.conv")
    # Two of the edges join the operator to its block's ends.
    expect(page.locator(".edge")).to_have_count(5)
    box(page, "CONV2D").click()
    for text in ("block.conv", "aten.conv2d.default", "net.py:12", "stride", "fp32[4,3,3,3]"):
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
    expect(page.locator(".folded")).to_have_count(50)
    page.click("#open-all")
    expect(page.locator(".box")).to_have_count(1503)
    page.click("#fold-all")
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
    page.locator("#detail button", has_text="then branch").click()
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
    frame.locator("#detail .close").click()
    frame.locator("#delegates .card", has_text="delegate_1.tosa").click()
    expect(block(frame, "last")).to_be_visible()


def test_the_error_chart_leads_to_the_worst_layer(show):
    image = ramp(1, 2, 6, 6)
    program = tosakit.compile(convnet(), (image,), U55, calibration=[(image,)])
    page = show(program.html())
    expect(page.locator("#summary")).to_contain_text(f"{program.npu[0].cycles:,}")
    worst = program.error_report()[0]
    page.locator("#errors .row").first.click()
    expect(page.locator("#detail")).to_contain_text(f"own {worst.own_sqnr:.1f} dB")


def test_a_program_with_nothing_to_delegate(show):
    program = tosakit.compile(module_of(torch.tanh), (ramp(4),), keep_on_host=["aten.tanh"])
    page = show(program.html())
    assert page.locator(".box .op").all_text_contents() == ["INPUT", "aten.tanh.default", "OUTPUT"]


def test_the_page_opens_on_modules_which_expand_in_place(show, transformer):
    page = show(transformer.html())
    assert page.locator(".folded .module").all_text_contents() == ["layers.0", "layers.1"]
    expect(block(page, "layers.0")).to_contain_text("TransformerEncoder")
    before = block(page, "layers.1").bounding_box()
    block(page, "layers.1").click()
    assert block(page, "layers.1").bounding_box()["y"] == pytest.approx(before["y"], abs=2)
    expect(block(page, "self_attn")).to_contain_text("MultiheadAttention")
    block(page, "layers.1").locator(".module").click()
    expect(page.locator(".block")).to_have_count(2)


def test_no_boxes_overlap_and_fit_keeps_labels(show, transformer):
    page = show(transformer.html())
    page.click("#open-all")
    page.click("#fit")
    boxes = page.locator(".box rect").evaluate_all(
        "all => all.map(e => e.getBoundingClientRect().toJSON())"
    )
    assert len(boxes) > 150
    for a, b in itertools.combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
    assert box(page, "CONV2D").locator(".far").bounding_box()["height"] >= 10


def test_a_wide_block_keeps_its_title_in_sight(show, transformer):
    page = show(transformer.html())
    page.set_viewport_size({"width": 400, "height": 900})
    block(page, "layers.0").click()
    page.locator("#zoom-in").click()
    assert block(page, "layers.0").bounding_box()["x"] < -100
    expect(block(page, "layers.0").locator(".module")).to_be_in_viewport(ratio=1)


def test_a_large_file_without_modules_opens_on_its_start(show):
    inputs = [placeholder(f"x{index}", DType.FP32, (index + 1,)) for index in range(30)]
    unread = [placeholder(f"state{index}", DType.FP32, (1, 1)) for index in range(30)]
    outputs = [make("ABS", x) for x in inputs]
    page = show(samples.file_of(inputs + unread, outputs, [f"y{index}" for index in range(30)]))
    expect(box(page, "x0")).to_be_in_viewport()
    expect(block(page, "(unread inputs)")).to_contain_text("30 ports")


def test_search_finds_what_is_on_the_screen(show, transformer):
    page, nodes = show(transformer.html()), transformer.delegates[0].graph().nodes
    counts = Counter(node.op for node in nodes)
    page.fill("#search", "ADD")
    expect(page.locator("#found")).to_have_text(f"1 of {counts['ADD']}")
    expect(page.locator(".selected .op")).to_have_text("ADD")
    shape = page.locator(".selected .type").text_content()
    for query in (shape, shape.replace(",", ", ")):
        page.fill("#search", query)
        expect(page.locator(".selected .type")).to_have_text(shape)
        expect(page.locator("#found")).to_contain_text("1 of")
    page.fill("#search", "stride")
    expect(page.locator("#found")).to_have_text(f"1 of {counts['CONV2D']}")
    page.fill("#search", "LayerNorm")
    expect(page.locator("#found")).to_have_text("1 of 4")


def test_colour_by_cost_and_by_error(show, transformer):
    page = show(transformer.html())
    page.locator("#costs .row").first.click()
    expect(page.locator(".selected .module")).to_have_text("self_attn")
    page.click("#by-cost")
    # Attention has 4 * 8 * 8 * 4 MACs in its projections and 2 * 4 * 4 * 8 in its products.
    ratio = heat(block(page, "linear1")) / heat(block(page, "self_attn"))
    assert ratio == pytest.approx(4 * 8 * 16 / (1024 + 256))
    page.click("#by-error")
    page.locator("#errors .row").first.click()
    expect(page.locator(".selected .figure")).to_have_text(f"{transformer.errors[0].effect:.1f} dB")
    assert heat(page.locator(".selected")) == 1


def test_every_error_row_selects_its_own_operator(show):
    program = quantized(convnet(), ramp(1, 2, 6, 6))
    program.accuracy.widened.append(Widening("4"))
    page = show(program.html())
    for row, layer in zip(page.locator("#errors .row").all(), program.errors, strict=True):
        row.click()
        expect(page.locator(".selected .op")).to_have_text(
            "INPUT" if layer.op == "input" else "CONV2D"
        )
        expect(page.locator("#detail")).to_contain_text(f"own {layer.own_sqnr:.1f} dB")
    assert "input" in [layer.op for layer in program.errors]
    page.click("#widths button")
    expect(page.locator(".selected .module")).to_have_text("4")


def test_a_modules_row_leads_to_the_step_that_has_the_error(show):
    page = show(quantized(nn.Sequential(samples.LogOfSoftmax()), ramp(4, 16) * 4).html())
    page.locator("#errors .row").first.click()
    expect(page.locator(".selected .label")).to_have_text("add, log")
    expect(page.locator(".selected .op")).to_have_text("TABLE")


def test_each_call_of_a_layer_or_fallback_has_its_own_row(show):
    page = show(quantized(samples.Thrice(), ramp(2, 4), keep_on_host=["gate"]).html())
    places, files = [], set()
    for card in page.locator("#fallbacks button").all():
        card.click()
        places.append(page.locator(".selected").evaluate("e => e.transform.baseVal[0].matrix.f"))
    assert len(places) == 3 and places == sorted(set(places))
    for row in page.locator('#errors .row[title^="fc "]').all():
        row.click()
        files.add(page.input_value("#drawings"))
    assert files == {f"delegate_{index}.tosa" for index in range(3)}


def test_variants_have_their_own_graphs_and_figures(show):
    page = show(
        tosakit.compile(nn.Linear(4, 3), (ramp(2, 4),), variants={HOSTILE: (ramp(50, 4),)}).html()
    )
    page.select_option("#variants", index=1)
    expect(box(page, "INPUT")).to_contain_text("fp32[50,4]")
    expect(page.locator("#totals")).to_contain_text("MACs600")
    expect(page.locator("img")).to_have_count(0)


def test_back_and_forward_leave_the_list_naming_the_drawn_graph(show):
    page = show(tosakit.compile(module_of(samples.looping), (ramp(4),), f"{FP}+controlflow").html())
    names = page.locator("#drawings option").all_text_contents()
    assert [name.split()[1] for name in names[1:]] == ["condition", "body"]
    page.select_option("#drawings", index=2)
    page.goto("about:blank")
    page.go_back()
    drawn = page.locator(".box .op").all_text_contents()
    assert page.input_value("#drawings") == names[0 if "WHILE_LOOP" in drawn else 2]


def test_each_objection_leads_to_its_operator(show):
    file = Inspected.of("a.tosa", convolution_file(), tosakit.Target.parse(INT))
    page = show(report.page("a.tosa", file))
    assert len(file.objections) > 2
    for row, (_, node) in zip(
        page.locator("#objections button").all(), file.objections, strict=True
    ):
        row.click()
        expect(page.locator(".selected.fault .op")).to_have_text(node.op)


def test_partial_figures_are_marked(show):
    expect(show(samples.unreadable_file()).locator("#totals")).to_contain_text("2 (partial)")


def test_a_frame_that_starts_hidden_or_changes_size_recentres(show):
    text = report.inline(report.page("a.tosa", Inspected.of("a.tosa", convolution_file())))
    page = show(f'<div style="display:none">{text}</div>')
    frame = page.frame_locator("iframe")
    for width in (1200, 700):
        page.locator("div").evaluate(f"div => div.style = 'width:{width}px'")
        expect(frame.locator("#graph")).to_be_visible()
        page.frames[1].wait_for_function(
            """() => {
                const bounds = (name) => document.querySelector(name).getBoundingClientRect();
                const [a, b] = ["#graph", ".box"].map(bounds);
                return b.width > 0 && Math.abs(a.left + a.right - b.left - b.right) < 4;
            }"""
        )
    assert frame.locator("#graph").bounding_box()["width"] > 690


@pytest.fixture
def jupyter(tmp_path):
    """The address of a Jupyter server on this machine that serves `tmp_path`."""
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | dict.fromkeys(folders, str(tmp_path))
    environment["PYTHONPATH"] = str(Path(tosakit.__file__).parents[1])
    options = "--no-browser --allow-root --ip=127.0.0.1 --port=0 --expose-app-in-browser"
    command = [sys.executable, "-m", "notebook", *options.split()]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            record = tmp_path / f"jpserver-{server.pid}-open.html"
            while not record.exists():
                assert server.poll() is None
                time.sleep(0.2)
            details = json.loads((tmp_path / f"jpserver-{server.pid}.json").read_text())
            yield details["url"], details["token"]
        finally:
            server.terminate()


def test_in_a_real_notebook(browser, jupyter, tmp_path, transformer):
    transformer.save(tmp_path / "out")
    cells = [nbformat.v4.new_code_cell("import tosakit\ntosakit.load('out')")]
    cells += [nbformat.v4.new_raw_cell("text\n" * 100)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "a.ipynb")
    address, token = jupyter
    with browser.new_page(viewport={"width": 900, "height": 1000}) as page:
        page.set_default_timeout(180_000)
        page.goto(f"{address}notebooks/a.ipynb?token={token}")
        # A cell that is run before the kernel has connected is silently skipped.
        page.wait_for_function(
            """() => {
                const notebook = window.jupyterapp?.shell.currentWidget;
                const kernel = notebook?.sessionContext?.session?.kernel;
                return kernel?.connectionStatus === "connected" && kernel.status === "idle";
            }"""
        )
        page.evaluate("async () => { await jupyterapp.commands.execute('notebook:run-cell'); }")
        expect(page.locator(".jp-OutputArea iframe")).to_be_attached(timeout=30_000)
        frame = page.frame_locator(".jp-OutputArea iframe")
        block(frame, "layers.0").wait_for()
        graph = frame.locator("#graph").bounding_box()
        assert graph["width"] > 600
        expect(block(frame, "layers.1")).to_be_in_viewport()

        camera = frame.locator("#scene").get_attribute("transform")
        page.mouse.move(graph["x"] + 30, graph["y"] + 200)
        page.mouse.wheel(0, 60)
        page.wait_for_function("document.querySelector('.jp-WindowedPanel-outer').scrollTop >= 60")
        assert frame.locator("#scene").get_attribute("transform") == camera

        block(frame, "layers.0").click()
        camera = frame.locator("#scene").get_attribute("transform")
        page.mouse.wheel(0, 60)
        expect(frame.locator("#scene")).not_to_have_attribute("transform", camera)
