"""Strips save SRAM where Vela's own cascades cannot, and change no bit."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import tosa_ref
import tosakit
from tests.npu_fuzz import commands_agree
from tests.simulator.layers import I8, I16, Layers
from tests.support import U55, U85, Net
from tosakit.backends.ethos_u import VelaError, strips, vela
from tosakit.backends.ethos_u.schedules import schedule
from tosakit.backends.ethos_u.workarounds import avoid_faults


@pytest.mark.parametrize("seed", range(12))
def test_any_section_gives_the_same_bits_in_strips(seed):
    layers = Layers(seed, (I8, I16)[seed % 2])
    axis = 1 + seed // 2 % 2
    x = layers.conv(layers.input(1, 60, 60, 3), 4)
    branch = layers.conv(x, 4, (3, 5), (1, 1))
    branch = layers.rescale(tosa_ref.make("MUL", *aligned(x, branch)), 1 / 99, layers.dtype)
    tosa, (image,), expected = layers.finish(layers.pick(layers.max_pool, layers.depthwise)(branch))
    graph = replace(tosa_ref.read(tosa).graph, effects=())
    nodes = tuple(node for node in reversed(graph.nodes) if node.inputs)
    cut = strips.cut(graph, [strips.Section(nodes, axis, min(3, expected.shape[axis]), 0, 0, 0)])
    assert cut.outputs[0].op == "CONCAT"
    (result,) = tosa_ref.load(tosa_ref.write(cut, "1.0")).run({cut.inputs[0].name: image}).values()
    np.testing.assert_array_equal(result, expected)


def aligned(x, like):
    """`x` through a window that gives it the other's shape, and the other."""
    sizes = [a - b for a, b in zip(x.shape[1:3], like.shape[1:3])]
    kernel = tuple(max(size, 0) + 3 for size in sizes)
    pad = tuple(side for size in sizes for side in (1 + max(-size, 0), 1))
    return tosa_ref.make("MAX_POOL2D", x, kernel=kernel, stride=(1, 1), pad=pad), like


@pytest.fixture(scope="module")
def gated():
    """The widest tensor has two readers, which ends a cascade."""

    def forward(m, x):
        wide = m.expand(x)
        return m.head(m.shrink(wide * m.gate(wide)))

    layers = {"expand": nn.Conv2d(4, 32, 1), "gate": nn.Conv2d(32, 32, 1)}
    head = nn.Sequential(*(nn.Conv2d(8, 8, 7, padding=3) for _ in range(12)))
    model = Net(forward, **layers, shrink=nn.Conv2d(32, 8, 1), head=head).eval()
    exported = torch.export.export(model, args := (torch.randn(1, 4, 48, 48),))

    def compile_for(npu, bits=8, **options):
        target = tosakit.Target.ethos_u(npu, **options)
        settings = {"nhwc_io": True, "min_sqnr": None, "precision": {"": bits}}
        return tosakit.compile(exported, target=target, calibration=[args], **settings)

    return compile_for, args


@pytest.mark.parametrize(("npu", "bits"), [(U55, 8), (U55, 16), (U85, 8)])
def test_strips_save_sram_and_only_vela_sees_them(gated, npu, bits, tmp_path):
    compile_for, (x,) = gated
    program = compile_for(npu, bits, smallest=True)
    (build,), (delegate,) = program.npu, program.delegates
    assert build.verified and commands_agree(program, (-x,))
    # Uncut, two of the wide tensors are alive at once.
    assert build.sram_bytes < 1.5 * 48 * 48 * 32 * bits // 8
    assert delegate.tosa == build.uncut_tosa != build.tosa
    again = vela.compile_raw(build.tosa, build.vela_config, build.vela_arguments)
    assert replace(build, command_stream=again.npz).stream == build.stream
    program.save(tmp_path)
    assert tosakit.load(tmp_path).npu == program.npu


def test_the_least_that_would_do_counts_on_strips_and_does(gated):
    compile_for, _ = gated
    least = compile_for(U55, smallest=True).npu[0].sram_bytes
    with pytest.raises(VelaError, match=f"sram_bytes={least}"):
        compile_for(U55, sram_bytes=1000)
    assert compile_for(U55, sram_bytes=least).npu[0].sram_bytes <= least


def test_strips_are_the_default_only_at_little_cost(gated, monkeypatch):
    compile_for, _ = gated
    (default,) = compile_for(U55).npu
    monkeypatch.setattr(strips, "plan", lambda *_: ([], 0))
    (uncut,) = compile_for(U55).npu
    assert default.sram_bytes < uncut.sram_bytes and default.cycles <= 1.01 * uncut.cycles


def test_strips_that_vela_gets_wrong_are_not_used(gated, monkeypatch):
    def cut_wrongly(graph, sections, cut=strips.cut):
        graph = cut(graph, sections)
        halved = tosa_ref.make("CLAMP", graph.outputs[0], min_val=0, max_val=127)
        return replace(graph, outputs=(halved,))

    compile_for, args = gated
    monkeypatch.setattr(strips, "cut", cut_wrongly)
    program = compile_for(U55, smallest=True)
    assert program.npu[0].uncut_tosa is None and commands_agree(program, args)


def cycles_in_four_strips(program):
    graph = replace(program.delegates[0].graph(), effects=())
    operators = [node for node in graph.nodes if node.inputs]
    kept = [node for node in operators if node.shape[1] > 1]
    cut = strips.cut(graph, [strips.Section(tuple(reversed(kept)), 1, 4, 0, 0, 0)])
    npu = program.target.backend
    tosa = tosa_ref.write(avoid_faults(cut, npu.accelerator), "1.0")
    return schedule(tosa, npu.board, [f"--accelerator-config={U55}"]).cycles


class Excited(nn.Module):
    """Each channel of a large tensor is scaled by a factor that all of its strips share."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 8, 1)

    def forward(self, x, factors):
        return self.down(self.up(x).relu() * factors)


def test_strips_that_share_a_broadcast_factor_stay_fused_with_it():
    inputs = torch.randn(1, 8, 48, 48), torch.rand(1, 64, 1, 1)
    options = {"calibration": [inputs], "min_sqnr": None, "nhwc_io": True}
    program = tosakit.compile(Excited().eval(), inputs, U55, **options)
    assert cycles_in_four_strips(program) < 1.1 * program.npu[0].cycles


def test_a_16_bit_table_writes_its_strips_in_place():
    model, x = nn.Sequential(nn.Conv2d(8, 32, 1), nn.SiLU()).eval(), (torch.randn(1, 8, 48, 48),)
    options = {"calibration": [x], "precision": {"": 16}, "nhwc_io": True}
    program = tosakit.compile(model, x, U55, **options)
    assert cycles_in_four_strips(program) < 1.1 * program.npu[0].cycles


def test_a_u85_does_not_pad_the_channels_of_an_image_that_it_transposes():
    model, x = nn.Conv2d(3, 16, 3, 2, 1).eval(), (torch.randn(1, 3, 224, 224),)
    program = tosakit.compile(model, x, U85, calibration=[x])
    assert program.footprint.sram_bytes < 4 * x[0].numel()
