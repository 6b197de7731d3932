"""The page's figures of memory, widths and cost, in headless Chromium."""

# ruff: noqa: F811

from collections import OrderedDict

import pytest
from playwright.sync_api import expect
from torch import nn

import tosakit
from tests.deploy.test_processor import detector
from tests.support import INT, U55
from tests.tosakit import samples
from tests.tosakit.browsing import block, box, browser, heat, page_of, quantized, show  # noqa: F401
from tests.tosakit.samples import FIXTURES, HOSTILE, ramp
from tosakit.inspection import report
from tosakit.inspection.memory import timelines
from tosakit.inspection.rows import size_text
from tosakit.inspection.summary import Inspected

pytestmark = pytest.mark.system
BUDGET = 128 << 10


@pytest.fixture(scope="module")
def budgeted():
    target = tosakit.Target.ethos_u(U55, sram_bytes=BUDGET)
    return quantized(samples.bottleneck(), ramp(1, 3, 24, 24), target)


def click_step(page, step, count):
    frame = page.locator("#plot").bounding_box()
    page.click("#plot", position={"x": frame["width"] * (step + 0.5) / count, "y": 20})


def test_the_chart_has_the_peak_under_the_budget_and_lists_any_step(show, budgeted):
    page, timeline = show(budgeted.html()), timelines(budgeted.contents)["forward"]
    sizes, footprint = timeline.sram_bytes, budgeted.footprint.sram_bytes
    expect(page.locator("#memory")).to_contain_text(f"{size_text(footprint)} of 128.0 KiB")
    expect(page.locator("#summary")).not_to_contain_text("peak live memory")
    area, budget = (
        page.locator(f"#plot {name}").first.evaluate("path => 1 - path.getBBox().y")
        for name in (".area", ".budget")
    )
    assert area / budget == pytest.approx(max(sizes) / BUDGET, abs=0.001)

    def expect_listed(step):
        live = timeline.live_at(step)
        expect(page.locator("#live .name")).to_have_text([own.allocation.owner for own in live])
        expect(page.locator("#live .figure")).to_have_text([size_text(own.bytes) for own in live])

    expect_listed(timeline.peak)
    last = len(sizes) - 1
    click_step(page, last, len(sizes))
    expect_listed(last)
    expect(page.locator("#reading")).to_have_text(f"{size_text(sizes[last])} in head")
    expect(page.locator(".selected .module")).to_have_text("head")
    page.keyboard.press("Escape")
    page.locator("#live .row").first.click()
    owner = timeline.live_at(timeline.peak)[0].allocation.owner
    expect(page.locator(".selected .module")).to_have_text(owner)


def test_layers_are_ranked_and_coloured_by_sram_and_by_flash(show, budgeted):
    page, timeline = show(budgeted.html()), timelines(budgeted.contents)["forward"]
    flash, peaks = timeline.constant_bytes[0], timeline.layer_peaks()
    page.click("#by-flash")
    page.locator("#flash .row").first.click()
    expect(page.locator(".selected .module")).to_have_text("head")
    expect(page.locator(".selected .figure")).to_have_text(size_text(flash["head"]))
    assert heat(block(page, "mix")) == pytest.approx(flash["mix"] / flash["head"])
    page.click("#by-sram")
    page.locator("#sram .row").first.click()
    assert heat(page.locator(".selected")) == 1
    assert heat(block(page, "head")) == pytest.approx(peaks[0, "head"] / max(peaks.values()))


def test_blocks_and_the_list_have_widths_that_no_search_chose(show):
    precision = {"wide": 16, "head": tosakit.Precision(8, weight_bits=4), "stem": 8}
    model, target = samples.bottleneck(), f"{INT}+int16+int4"
    program = quantized(model, ramp(1, 3, 24, 24), target, precision=precision)
    page = show(program.html())
    assert not program.accuracy.widened
    for name, widths in {"stem": "a8 w8", "wide": "a16 w8", "head": "a8 w4"}.items():
        expect(block(page, name).locator(".type")).to_have_text(widths)
        expect(page.locator("#widths .row", has_text=name)).to_have_count(int(name != "stem"))


def test_each_delegate_names_its_device_and_says_how_to_open_it(show):
    program, _ = detector()
    page, names = show(program.html()), list(map(str, program.delegate_targets))
    assert set(names) == {U55, "cortex-m55"}
    for index, name in enumerate(names):
        own = box(page, f"delegate_{index}.tosa")
        expect(own.locator(".op")).to_have_text("NPU" if name == U55 else "PROCESSOR")
        expect(own.locator(".type")).to_have_text(name)
    expect(page.locator("#plot .area:is(.product, .processor)")).to_have_count(2)
    expect(page.locator("#hint")).to_contain_text("Double-click a delegate")
    box(page, "delegate_1.tosa").dblclick()
    assert page.input_value("#drawings") == f"delegate_1.tosa on {names[1]}"


def test_a_row_and_its_block_agree_on_own_and_total(show):
    program = quantized(nn.Sequential(samples.LogOfSoftmax()), ramp(4, 16), U55)
    cycles = {layer.name: layer.cycles for layer in program.npu[0].layers}
    own, total = cycles["0"], cycles["0"] + cycles["0.fc"]
    page = show(program.html())
    row = page.locator('#costs .row[title^="0 "]')
    expect(row).to_contain_text(f"its own {own:,}, of the module's total {total:,}")
    row.click()
    expect(page.locator("#cost")).to_contain_text(f"total{total:,}own, without submodules{own:,}")


def test_a_module_in_several_delegates_has_its_total(show):
    page = show(quantized(samples.Thrice(), ramp(2, 4), keep_on_host=["gate"]).html())
    page.locator("#costs .row", has_text="in delegate 1").click()
    expect(page.locator("#cost")).to_contain_text("in this block32total, wherever it runs96")


def test_a_saved_program_has_its_least_accurate_layers_or_says_why_not(show, tmp_path):
    program = quantized(samples.convnet(), ramp(1, 2, 6, 6))
    program.save(tmp_path / "out", errors=False)
    expect(show(page_of(tmp_path / "out")).locator("#errors")).to_contain_text("was not saved")
    program.save(tmp_path / "out")
    expect(show(page_of(tmp_path / "out")).locator("#errors .row")).to_have_count(3)


@pytest.mark.parametrize("name", ["v1_int8", "v1_fallback", "v2_npu", "v2_variants"])
def test_programs_of_earlier_formats_are_drawn(show, name):
    page = show(page_of(FIXTURES / name))
    expect(box(page, "OUTPUT")).to_be_visible()
    expect(page.locator("#chart")).to_be_hidden()


def test_folded_blocks_show_refusals_and_the_totals_stay_in_sight(show):
    file = Inspected.of("a.tosa", samples.deep_file(8), tosakit.Target.parse(INT))
    page = show(report.page("a.tosa", file))
    assert len(file.objections) > 237
    expect(page.locator("#totals")).to_be_in_viewport(ratio=1)
    expect(page.locator("#summary .alert")).to_contain_text(f"{len(file.objections)} objections")
    expect(page.locator(".folded.fault .figure")).to_have_text(["30 refused"] * 8)
    page.locator(".folded").first.click()
    page.locator("#refused button").first.click()
    expect(page.locator(".selected.box.fault")).to_be_in_viewport()


def test_a_delegate_shows_the_refusals_in_it(show, tmp_path):
    tosakit.compile(samples.Accumulator(), (ramp(2, 4),), keep_on_host=["middle"]).save(tmp_path)
    page = show(page_of(tmp_path, tosakit.Target.parse(INT)))
    expect(page.locator(".box.fault", has_text="refused")).to_have_count(2)


def test_names_stay_text_in_the_chart_and_its_lists(show):
    name = HOSTILE.replace(".", "")
    model = nn.Sequential(OrderedDict({name: nn.Linear(8, 8)})).eval()
    page = show(quantized(model, ramp(1, 8), "cortex-m4").html())
    for part in ("#reading", "#live", "#flash"):
        assert name in page.locator(part).text_content()
    expect(page.locator("img")).to_have_count(0)
