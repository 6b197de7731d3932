"""Finding one's way through the page, in headless Chromium."""

# ruff: noqa: F811

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import tosakit
from tests.deploy.test_processor import language
from tests.support import FP, Net
from tests.tosakit import samples
from tests.tosakit.browsing import box, browser, show  # noqa: F401
from tests.tosakit.samples import Accumulator, ramp

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def two_lengths():
    variants = {"long": (ramp(1, 9, 8),)}
    return tosakit.compile(samples.transformer(), (ramp(1, 4, 8),), variants=variants).html()


def test_a_tensor_is_followed_from_one_delegate_into_the_next_and_back(show):
    program, _ = language()
    page = show(program.html())
    for port in program.delegates[1].inputs:
        page.select_option("#drawings", index=2)
        page.locator(f'.box.port:has(.label:text-is("{port.name}"))').click()
        page.locator("#reads button", has_text="delegate_0.tosa").click()
        assert page.input_value("#drawings").startswith("delegate_0.tosa")
        expect(page.locator(".selected .type")).to_have_text(
            f"{port.dtype}[{','.join(map(str, port.shape))}]"
        )
        page.locator("#readers button", has_text="delegate_1.tosa").click()
        expect(page.locator(".selected .label")).to_have_text(port.name)


def test_a_tensor_is_followed_through_the_host(show):
    page = show(tosakit.compile(Accumulator(), (ramp(2, 4),), keep_on_host=["middle"]).html())
    page.fill("#search", "first")
    steps = []
    for _ in range(4):
        page.locator("#readers button").first.click()
        steps.append(page.locator(".selected .op").text_content())
    assert steps[:3] == ["OUTPUT", "aten.linear.default", "INPUT"]
    expect(page.locator("#detail > p").first).to_have_text("last")


def test_a_module_has_inputs_readers_and_a_source_line(show):
    page = show(tosakit.compile(Accumulator(), (ramp(2, 4),)).html())
    page.fill("#search", "middle")
    expect(page.locator(".selected .module")).to_have_text("middle")
    expect(page.locator("#source")).to_contain_text("samples.py:")
    expect(page.locator("#reads button")).to_contain_text(["first"])
    expect(page.locator("#readers button")).to_contain_text(["last"])


def test_a_loops_body_opens_on_its_work_and_leads_back(show):
    def forward(m, x, h):
        def body(step, h):
            return step + 1, m.cell(x, h)

        return torch.while_loop(lambda step, h: step < 5, body, (torch.tensor(0), h))[1]

    model, target = Net(forward, cell=nn.GRUCell(8, 8)), f"{FP}+INT+controlflow"
    page = show(tosakit.compile(model, (ramp(1, 8), ramp(1, 8)), target).html())
    box(page, "WHILE_LOOP").dblclick()
    for operator in [*page.locator(".box", has_text="SIGMOID").all(), box(page, "TANH")]:
        expect(operator).to_be_in_viewport(ratio=0.99)
    page.fill("#search", "input")
    page.locator("#reads button").click()
    expect(page.locator(".selected .op")).to_have_text("WHILE_LOOP")


def test_changing_the_variant_keeps_the_place(show, two_lengths):
    page = show(two_lengths)
    page.fill("#search", "layers.1.linear2 conv2d")
    page.press("#search", "Enter")
    page.locator("#reads button").first.click()
    page.click("#zoom-in")
    selected = page.locator(".selected")
    before, title = selected.bounding_box(), page.locator("#detail > p").first.text_content()
    opened = page.locator(".open .module").all_text_contents()
    page.select_option("#variants", index=1)
    expect(selected.locator(".type")).to_contain_text("9")
    assert selected.bounding_box() == pytest.approx(before, abs=1)
    assert page.locator("#detail > p").first.text_content() == title
    assert page.locator(".open .module").all_text_contents() == opened


def test_changing_the_variant_keeps_the_delegate(show):
    page = show(language()[0].html())
    page.select_option("#drawings", index=2)
    page.select_option("#variants", index=1)
    assert page.input_value("#drawings").startswith("variant_1.delegate_1.tosa")


def test_slash_selects_the_old_text_and_enter_steps_after_a_click(show, two_lengths):
    page = show(two_lengths)
    page.fill("#search", "LayerNorm")
    for number, clicked in enumerate((".selected", "#costs .row", "#by-cost"), 2):
        page.locator(clicked).first.click()
        page.keyboard.press("Enter")
        expect(page.locator("#found")).to_have_text(f"{number} of 4")
    page.keyboard.type("/linear1")
    assert page.input_value("#search") == "linear1"


def test_an_exact_module_name_is_the_first_match(show):
    def forward(m, x):
        return m.fc(m.fc_in(m.stage(x)))

    stage = Net(lambda m, x: m.fc(x).tanh(), fc=nn.Linear(4, 4))
    model = Net(forward, stage=stage, fc_in=nn.Linear(4, 4), fc=nn.Linear(4, 4))
    page = show(tosakit.compile(model, (ramp(2, 4),)).html())
    for name in ("fc", "stage.fc", "fc_in"):
        page.fill("#search", name)
        expect(page.locator("#detail > p").first).to_have_text(name)
        expect(page.locator(".selected.block")).to_have_count(1)
