"""The timeline of a program's memory, against its footprint and against what really runs."""

from unittest import mock

import numpy as np
import pytest
from torch import nn

import tosakit
from tests.deploy import programs
from tests.deploy.test_processor import BOTH, M55, counting, detector, language
from tests.support import U55, U85
from tests.tosakit.samples import FIXTURES, bottleneck, ramp
from tosakit.backends.ethos_u.simulator.hazards import Pipeline
from tosakit.backends.ethos_u.simulator.running import _decoded
from tosakit.inspection.memory import timelines

# Alignment, and the bytes that a processor's loops may read past the end.
SLACK_BYTES = 96
PROGRAMS = {
    **{name: programs.CASES[name] for name in programs.WHOLLY_ON_THE_NPU},
    "detector": detector,
    "language": language,
    "language on a processor": lambda: language(M55),
    "variables": counting,
}


def compiled(target):
    x = ramp(1, 3, 24, 24)
    return tosakit.compile(bottleneck(), (x,), target, calibration=[(x,)], min_sqnr=None)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_allocations_reach_as_far_as_the_footprint(name):
    program, _ = PROGRAMS[name]()
    found, footprint = timelines(program.contents), program.footprint
    assert list(found) == ["forward", *program.variants]
    ends = {}
    for timeline in found.values():
        assert timeline.footprint["sram_bytes"] == footprint.sram_bytes
        for own in timeline.allocations:
            ends[own.block] = max(ends.get(own.block, 0), own.offset + own.size_bytes)
        for step, size in enumerate(timeline.sram_bytes):
            assert sum(live.bytes for live in timeline.live_at(step)) == size
    assert 0 <= footprint.sram_bytes - sum(ends.values()) <= SLACK_BYTES


@pytest.mark.parametrize("target", [U55, U85, M55, BOTH])
def test_the_peak_and_the_flash_name_the_right_layers(target):
    program = compiled(target)
    (timeline,) = timelines(program.contents).values()
    largest = timeline.live_at(timeline.peak)[0].allocation
    assert largest.owner.startswith(("wide", "mix")) and largest.kind == "result"
    assert {"wide", "mix", "narrow"} & set(timeline.steps[timeline.peak].layers)
    assert max(timeline.sram_bytes) > 0.8 * program.footprint.sram_bytes
    (flash,) = timeline.constant_bytes
    assert max(flash, key=flash.get) == "head"
    assert 0 <= program.footprint.flash_bytes - sum(flash.values()) <= 2 * SLACK_BYTES


@pytest.mark.parametrize("target", [U55, U85, tosakit.Target.ethos_u(U55, smallest=True)], ids=str)
def test_the_npu_touches_only_what_is_live_and_in_the_steps_order(target):
    program = compiled(target)
    (timeline,) = timelines(program.contents).values()
    live = np.zeros((len(timeline.steps), program.footprint.arena_bytes), bool)
    for own in timeline.allocations:
        live[own.first : own.last + 1, own.offset : own.offset + own.size_bytes] = True
    assert live.sum(1).tolist() == timeline.sram_bytes and live.mean() < 0.7

    _decoded.cache_clear()
    with mock.patch.object(Pipeline, "check") as check:
        program.npu[0].run(program.delegate_inputs(ramp(1, 3, 24, 24))[0])
    step = 0
    for (_, accesses, _), _ in check.call_args_list:
        spans = [slice(*a.view.span) for a in accesses if a.region.name == "the arena"]
        fitting = [i for i in range(step, len(live)) if all(live[i, span].all() for span in spans)]
        assert fitting
        step = fitting[0]
    assert step > 0


def test_state_and_waiting_tensors_count_while_other_delegates_run():
    program, _ = programs.in_a_row()
    timeline = timelines(program.contents)["forward"]
    middle = next(i for i, step in enumerate(timeline.steps) if "second" in step.layers)
    kinds = {live.allocation.owner: live.allocation.kind for live in timeline.live_at(middle)}
    assert kinds["memory"] == "state"
    assert kinds[program.signature.tensors[0].name] == "input"


def test_a_program_with_host_operators_has_its_delegates_memory_and_no_footprint():
    x, model = ramp(1, 8), nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 2)).eval()
    for target in (U55, M55):
        program = tosakit.compile(model, (x,), target, calibration=[(x,)], keep_on_host=["1"])
        timeline = timelines(program.contents)["forward"]
        assert timeline.footprint is None and min(timeline.sram_bytes) >= 64
        assert {step.delegate for step in timeline.steps} == {0, 1}


def test_saving_keeps_the_plan_and_an_old_build_has_one_step(tmp_path):
    program, _ = programs.recurrent()
    program.save(tmp_path)
    assert timelines(tosakit.load(tmp_path).contents) == timelines(program.contents)
    old = tosakit.load(FIXTURES / "v2_npu")
    peak = max(max(timeline.sram_bytes) for timeline in timelines(old.contents).values())
    assert 0 <= old.footprint.sram_bytes - peak <= SLACK_BYTES
