"""Automatic mixed precision, and the forms that give a layer more bits."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tosakit
from quantizer import Widen
from quantizer.calibration.room import has_thin_ranges
from quantizer.composites import KERNELS
from quantizer.patterns.gates import gate_of
from quantizer.search.gradients import Trace
from quantizer.search.noise import estimate_noise
from tests.support import INT, Net, check_integer, counts, module_of, source_of, sqnr
from tosa_ref import Executor, load
from tosa_ref.interpreter.native.kernels import joined_bytes
from tosa_ref.interpreter.segments import constant_values
from tosakit import pipeline
from tosakit.compiling.scoring import candidates_of

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def batches(count, *shape):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(shape, generator=generator),) for _ in range(count)]


def finished(model, data, target, widened=()):
    prepared = pipeline.prepare(source_of(model.eval(), data[0], target, data, min_sqnr=None))
    return pipeline.finish(prepared, prepared.recipe.widening(frozenset(widened)))


def uneven_block(activation):
    """Channels with gains from 0.1 to 10, which the next batch norm undoes."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(8, 24, 1, bias=False),
        nn.BatchNorm2d(24, momentum=1.0),
        activation(),
        nn.Conv2d(24, 24, 3, padding=1, groups=24, bias=False),
        nn.BatchNorm2d(24, momentum=1.0),
        nn.Conv2d(24, 8, 1, bias=False),
    )
    with torch.no_grad():
        model[1].weight.copy_(torch.logspace(-1, 1, 24))
        model(torch.randn(8, 8, 12, 12))
    return model.eval()


def one_hard_layer():
    """The third layer reads one huge feature that it ignores, beside the small ones it needs."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(16, 16, bias=index == 1) for index in range(4)))
    with torch.no_grad():
        model[1].bias.zero_()[0] = 60
        model[2].weight[:, 0] = 0
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("activation", "target"),
    [(nn.ReLU, INT), (nn.SiLU, INT), (nn.ReLU, U55), (nn.SiLU, U85), (nn.Hardswish, U85)],
)
def test_uneven_channels_before_a_depthwise_layer_need_no_wide_convolution(activation, target):
    x, *data = batches(17, 1, 8, 12, 12)
    program = check_integer(
        uneven_block(activation), *x, target=target, calibration=data, decibels=24
    )
    assert "3" not in [layer.name for layer in program.accuracy.widened]


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.SiLU])
def test_a_u55_passes_uneven_channels_in_16_bits_which_takes_fewer_cycles_than_a_gate(activation):
    model, (x, *data) = uneven_block(activation), batches(17, 1, 8, 12, 12)
    program = check_integer(model, *x, target=U55, calibration=data, decibels=24)
    assert program.npu[0].verified
    name = {nn.Hardswish: "hardswish", nn.SiLU: "silu"}[activation]
    gated = finished(model, data, U55, [Widen("activations", name), Widen("gate", name)])
    assert program.npu[0].cycles < pipeline.complete(gated).npu[0].cycles


@pytest.mark.parametrize("target", [U55, U85])
@pytest.mark.parametrize("size", [(28, 28), (1, 60), (7, 5)])
def test_an_npus_mean_resolves_less_than_a_step_of_its_input(target, size):
    model, (x, *data) = nn.AdaptiveAvgPool2d(1), batches(17, 1, 16, *size)
    sqnr_of_an_int8_input = sqnr(*x, (x[0] * 28).round() / 28)
    program = check_integer(
        model.eval(), *x, target=target, calibration=data, decibels=sqnr_of_an_int8_input - 5
    )
    assert program.npu[0].verified


@pytest.mark.parametrize("target", [U55, U85])
def test_a_residual_stream_with_one_huge_row_is_summed_in_32_bits(target):
    def forward(m, x, huge):
        stream = x + huge
        for layer in m.layers:
            stream = stream + layer(functional.rms_norm(stream, (16,)))
        return functional.rms_norm(stream, (16,))

    torch.manual_seed(0)
    model = Net(forward, layers=nn.ModuleList(nn.Linear(16, 16) for _ in range(3)))
    huge = torch.zeros(1, 8, 16)
    huge[0, 0, 0] = 2e4
    args, *data = [(x, huge) for (x,) in batches(17, 1, 8, 16)]
    plain = tosakit.compile(model, args, target, calibration=data, min_sqnr=None)
    assert sqnr(model(*args), plain(*args)) < 15
    program = check_integer(model, *args, target=target, calibration=data, decibels=22)
    assert 32 in [layer.bits for layer in program.accuracy.widened]
    assert program.npu[0].verified


def test_16_bit_activations_are_not_outdone_by_widened_8_bit_ones():
    model, (x, *data) = one_hard_layer(), batches(17, 8, 16)
    with torch.no_grad():
        model[3].weight[:, 1] = 12
        model[2].weight[1] = 0
    narrow, wide = (
        tosakit.compile(model, x, target, calibration=data) for target in (INT, f"{INT}+int16")
    )
    assert sqnr(model(*x), wide(*x)) >= max(sqnr(model(*x), narrow(*x)), 30)


@pytest.mark.parametrize("target", [INT, U55])
def test_the_layer_that_causes_the_error_is_widened(target):
    model, (x, *data) = one_hard_layer(), batches(17, 2, 16)
    plain = tosakit.compile(model, x, target, calibration=data, min_sqnr=None)
    assert sqnr(model(*x), plain(*x)) < 15
    assert not plain.accuracy.widened
    program = check_integer(model, *x, target=target, calibration=data, decibels=25)
    assert "2" in [layer.name for layer in program.accuracy.widened]
    assert f"{program.accuracy.widened[0].name} (16-bit activations" in str(program)


def test_doubling_the_weights_is_priced_like_doubling_the_time():
    """The classifier has 98% of the weights, but does only 5% of the multiplications."""
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.AvgPool2d(32), nn.Flatten(), nn.Linear(16, 4000)
    model = finished(nn.Sequential(*layers), batches(2, 1, 8, 32, 32), INT)
    candidates = candidates_of(model, 0)
    share = candidates.costs[Widen("weights", "linear")] / candidates.total_cost
    assert 1 < share < 1.3


def test_wide_weights_leave_finer_steps_to_their_input():
    model = nn.Sequential(nn.Linear(32, 32, False), nn.ReLU(), nn.Linear(32, 8)).eval()
    model[0].weight.data = torch.diag(torch.logspace(0, 2, 32))
    data = batches(16, 64, 32)
    prepared = pipeline.prepare(source_of(model, data[0], INT, data))

    def finest_step(*parts):
        recipe = prepared.recipe.widening(frozenset(Widen(part, "linear_1") for part in parts))
        (region,) = pipeline.finish(prepared, recipe).shapes[0].quantized
        return min(np.min(grid.scale) for grid in region.input_grids.values() if grid.bits == 16)

    assert finest_step("activations", "weights") < finest_step("activations")


@pytest.mark.parametrize("excites", [False, True])
def test_only_a_hidden_layer_on_one_vector_has_a_thin_range(excites):
    def forward(m, x):
        x = m.first(x)
        x = x * m.excite(x.mean((2, 3), keepdim=True)).sigmoid() if excites else x
        return m.head(m.second(x).mean((2, 3)))

    def stack():
        return nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Conv2d(4, 4, 3, 1, 1), nn.ReLU()))
        )

    model = Net(
        forward, first=stack(), second=stack(), excite=nn.Conv2d(4, 4, 1), head=nn.Linear(4, 2)
    )
    data = batches(2, 1, 4, 4, 4)
    (region,) = pipeline.prepare(source_of(model, data[0], INT, data)).shapes[0].calibrations
    assert has_thin_ranges(region.quantizer.graph) == excites


def test_a_sound_model_is_left_as_it_is():
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)), batches(8, 8, 16)
    default, plain = (
        tosakit.compile(model, data[0], INT, calibration=data, min_sqnr=choice)
        for choice in ("auto", None)
    )
    assert default.delegates[0].tosa == plain.delegates[0].tosa


def test_the_users_precision_is_kept():
    data = batches(16, 2, 16)
    with pytest.raises(tosakit.AccuracyError):
        tosakit.compile(
            one_hard_layer(), data[0], INT, calibration=data, precision={"2": 8}, min_sqnr=25
        )


@pytest.mark.parametrize("target", [INT, U85])
def test_a_high_goal_widens_weights_and_ports(target):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.SiLU(), nn.Conv2d(8, 8, 3, groups=8)).eval()
    x, *data = batches(9, 1, 4, 10, 10)
    program = check_integer(model, *x, target=target, calibration=data, min_sqnr=60, decibels=57)
    assert any(layer.weight_bits == 16 for layer in program.accuracy.widened)


def test_integer_io_keeps_the_types_of_its_ports():
    model, data = nn.Conv2d(4, 4, 1), batches(8, 1, 4, 8, 8)
    with pytest.raises(tosakit.AccuracyError):
        tosakit.compile(model, data[0], INT, calibration=data, min_sqnr=55, integer_io=True)


def test_a_product_of_two_wide_tensors_is_three_of_int8():
    model, data = module_of(lambda x: x @ x.mT), batches(8, 1, 6, 8)
    program = check_integer(model, *data[0], calibration=data, min_sqnr=60, decibels=60)
    assert counts(program)["MATMUL"] == 3


def test_the_two_bytes_of_a_wide_input_hold_at_the_ends_of_its_range():
    torch.manual_seed(0)
    model, data = nn.Linear(8, 4), batches(8, 4, 8)
    widened = [Widen("activations", name) for name in ("input", "linear")]
    program = pipeline.program_of(finished(model, data, INT, widened))
    top = program.delegates[0].inputs[0].scale * 32767
    x = torch.linspace(-top, top, 32).view(4, 8)
    assert counts(program)["CONV2D"] == 2
    assert sqnr(model(x), program(x)) > 40


@pytest.mark.parametrize("depth", [8, 2000])
def test_the_interpreter_can_join_the_products_of_two_bytes(depth):
    torch.manual_seed(0)
    model, data = nn.Linear(depth, 4), batches(8, 4, depth)
    widened = [Widen("activations", name) for name in ("input", "linear")]
    graph = load(pipeline.program_of(finished(model, data, INT, widened)).delegates[0].tosa).graph
    (found,) = joined_bytes.byte_sums(graph.nodes, graph.outputs, constant_values(graph)).values()
    assert found.split


def test_the_estimated_error_is_the_measured_one():
    model, data = one_hard_layer(), batches(4, 64, 16)
    draft = finished(model, data, INT)
    (shape,), program = draft.shapes, pipeline.program_of(draft)
    noise = estimate_noise(shape.quantized[0], shape.calibrations[0].samples)
    expected, actual = (torch.cat([run(*x) for x in data]) for run in (model, program))
    estimate = -10 * np.log10(sum(share.observed for share in noise.values()))
    assert abs(estimate - sqnr(expected, actual)) < 4


def test_the_differentiable_run_gives_the_interpreters_values():
    class Many(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose2d(4, 4, 3, 2, 1)
            self.depthwise = nn.Conv2d(4, 8, (3, 2), (1, 2), (1, 0), groups=4)

        def forward(self, x):
            x = functional.max_pool2d(self.depthwise(self.up(x).tanh()), 2, 1, 1)
            x = functional.interpolate(functional.pad(x, (1, 0, 0, 2)), scale_factor=2)
            x = torch.cat([x.flip(2), x[:, :3].repeat(1, 2, 1, 1)], 1)
            return functional.layer_norm(x, x.shape[-1:]).softmax(1).amax(2)

    data = batches(1, 1, 4, 5, 6)
    (shape,) = pipeline.prepare(source_of(Many(), data[0], INT, data)).shapes
    part, sample = shape.parts[0], shape.calibrations[0].samples[0]
    trace = Trace(part.graph, sample)
    result = trace.values[part.graph.outputs[0]]
    (expected,) = Executor(part.graph, KERNELS).run(sample)
    np.testing.assert_allclose(result.detach(), expected, atol=1e-5)
    assert torch.autograd.grad(result.sum(), trace.values[part.graph.inputs[0]])[0].any()


@pytest.mark.parametrize(
    ("function", "ramp_end"),
    [(functional.hardswish, 3), (functional.silu, None), (functional.gelu, None)],
)
def test_gates_are_recognized(function, ramp_end):
    gate = gate_of(lambda x: function(torch.tensor(x).float()).numpy())
    assert gate.top == pytest.approx(1)
    assert gate.ramp_end == (ramp_end and pytest.approx(ramp_end, rel=1e-4))


@pytest.mark.parametrize(
    "function", [torch.tanh, torch.exp, functional.softplus, functional.leaky_relu, torch.log]
)
def test_other_functions_have_no_gate(function):
    assert gate_of(lambda x: function(torch.tensor(x).float()).numpy()) is None


def test_a_maximum_keeps_a_large_value_wherever_it_comes():
    x, *data = batches(9, 2, 3, 9, 10)
    x[0][..., 1, 1] = 3.2
    pool = nn.MaxPool2d(3, 2, 1, dilation=2).eval()
    check_integer(pool, *x, target=U55, calibration=data, min_sqnr=None, decibels=30)
