"""The tester passes right programs, and fails those that a fault was put into."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import quantizer
from lowering import registry
from lowering.build import const, rebuilt
from quantizer.calibration import ranges
from tests.support import FP, INT, INT16, U55, Net, module_of, sqnr
from tosa_ref import Op
from tosakit.backends.ethos_u.build import NpuBuild
from tosakit.compiling import emitting
from tosakit.program import Program
from tosakit.runtime.ports import Port
from tosakit.testing import ArmTester, Quantize, StageType, get_symmetric_a8w4_quantization_config

aten = torch.ops.aten


def compare(module, x, target, **options):
    tester = ArmTester(module, (x,), target)
    tester = tester if target == FP else tester.quantize()
    tester.export().to_edge_transform_and_lower().to_executorch()
    tester.run_method_and_compare_outputs(**options)


@pytest.fixture
def wrong_tanh(monkeypatch):
    def install(function=lambda x: -x):
        lowering = registry.Lowering(function, promote=True)
        monkeypatch.setitem(registry.LOWERINGS, aten.tanh.default, lowering)

    return install


def accumulate(m, x):
    m.total.add_(x.tanh())
    return x * 2


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: module_of(lambda x: (x * 2, x.copy_(x.tanh()))[0]), "input 0"),
        (lambda: Net(accumulate, total=torch.zeros(4, 16)), "state 'total'"),
        (lambda: module_of(lambda x: torch.complex(x, x.tanh())), "output 0"),
    ],
    ids=["input", "state", "imaginary"],
)
def test_all_that_a_call_does_is_compared(wrong_tanh, build, name):
    for target in (FP, INT):
        compare(build(), torch.randn(4, 16), target, num_runs=2)
    wrong_tanh()
    with pytest.raises(AssertionError, match=rf"(?s){name} differs.*depart is aten.tanh"):
        compare(build(), torch.randn(4, 16), FP)


@pytest.mark.parametrize(
    ("function", "size", "lowering"),
    [
        (torch.tanh, 1e-3, lambda x: x * 0),
        (torch.tanh, 1, lambda x: x.apply("TANH") * 1.005),
        (lambda x: x.tanh() * 1e-3 + x, 1, lambda x: -x),
        (lambda x: (x.tanh() * 200).double().div(100).softmax(-1), 1, lambda x: -x),
    ],
    ids=["tiny", "within_a_step", "drowned", "behind_the_host"],
)
def test_rounding_hides_no_wrong_lowering(wrong_tanh, function, size, lowering):
    x = torch.randn(4, 16) * size
    compare(module_of(function), x, INT)
    wrong_tanh(lowering)
    with pytest.raises(AssertionError, match=r"the lowering of aten\.tanh"):
        compare(module_of(function), x, INT)


def layers():
    return nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))


@pytest.mark.parametrize("target", [FP, INT])
def test_the_culprit_has_its_module_and_line(wrong_tanh, target):
    wrong_tanh()
    model = Net(lambda m, x: m.body(x) + 1, body=layers())
    with pytest.raises(AssertionError, match=r"aten.tanh.default in 'body.1' \(.*\.py:\d+\)"):
        compare(model, torch.randn(8, 16), target)


def corrupt(monkeypatch, op, change):
    """Every integer graph gets a fault in each node of one kind."""
    build = quantizer.build

    def faulty(plan, **options):
        right = build(plan, **options)
        graph = right.graph.mapped(
            lambda node, inputs: (change if node.op == op else rebuilt)(node, inputs)
        )
        return replace(right, graph=graph)

    monkeypatch.setattr(quantizer, "build", faulty)


def shifted_table(node, inputs):
    table = node.attrs["table"]
    at = np.minimum(np.arange(len(table)) + len(table) // 100, len(table) - 1)
    return rebuilt(node, inputs, table=table[at])


def smaller_multiplier(node, inputs):
    multiplier = np.asarray(node.attrs["multiplier"])
    return rebuilt(node, inputs, multiplier=(multiplier * 0.97).astype(multiplier.dtype))


def one_weight_lost(node, inputs):
    weight = inputs[1].array.copy()
    weight.flat[np.abs(weight).argmax()] = 0
    return rebuilt(node, (inputs[0], const(weight, inputs[1].dtype), *inputs[2:]))


@pytest.mark.parametrize("target", [INT, INT16])
@pytest.mark.parametrize(
    ("op", "change", "culprit"),
    [
        (Op.TABLE, shifted_table, "tanh"),
        (Op.RESCALE, smaller_multiplier, "linear"),
        (Op.CONV2D, one_weight_lost, "linear"),
    ],
)
def test_a_wrong_integer_form_is_found_and_named(monkeypatch, target, op, change, culprit):
    model, x = layers(), torch.randn(64, 16)
    corrupt(monkeypatch, op, change)
    with pytest.raises(AssertionError, match=rf"(?s)rounding explains.*depart is aten.{culprit}"):
        compare(model, x, target, min_sqnr=None)


def test_scales_that_are_too_coarse_do_not_widen_the_tolerance(monkeypatch):
    """The quantized graph has the same scales, so it agrees, and the SQNR is still over 20 dB."""
    monkeypatch.setattr(ranges, "headroom", lambda count, bits: 8.0)
    with pytest.raises(AssertionError, match="rounding explains"):
        compare(module_of(lambda x: x + x.flip(0)), torch.rand(32, 32), INT)


def test_a_mask_does_not_hide_the_rest(monkeypatch):
    def function(x):
        return x.tanh().double().masked_fill(torch.eye(16, dtype=torch.bool), -1e9)

    compare(module_of(function), torch.randn(16, 16), INT)
    corrupt(monkeypatch, Op.TABLE, shifted_table)
    with pytest.raises(AssertionError, match="rounding explains"):
        compare(module_of(function), torch.randn(16, 16), INT)


def test_wrong_comparisons_are_found(monkeypatch):
    model, x = module_of(lambda x: x.tanh() > x.flip(0)), torch.randn(32, 32)
    compare(model, x, INT)
    corrupt(monkeypatch, Op.GREATER, lambda node, inputs: rebuilt(node, inputs[::-1]))
    with pytest.raises(AssertionError, match="elements differ"):
        compare(model, x, INT)


def test_a_wrong_rewrite_is_named_by_its_operator(monkeypatch):
    legalize = emitting.legalize

    def swap(node, inputs):
        return rebuilt(node, inputs[::-1] if node.op == Op.SUB else inputs)

    def faulty(shape):
        parts = legalize(shape).parts
        return replace(shape, parts=[replace(p, graph=p.graph.mapped(swap)) for p in parts])

    monkeypatch.setattr(emitting, "legalize", faulty)
    with pytest.raises(AssertionError, match=r"depart is aten.sub"):
        compare(module_of(lambda x: (x.exp() - x.tanh()).sigmoid()), torch.randn(4, 4), FP)


def test_an_npus_commands_are_run(monkeypatch):
    tester = ArmTester(layers(), (torch.randn(4, 16),), U55).quantize().export()
    tester.to_edge_transform_and_lower().to_executorch().run_method_and_compare_outputs()
    run = NpuBuild.run
    monkeypatch.setattr(
        NpuBuild, "run", lambda *given: {name: x ^ 1 for name, x in run(*given).items()}
    )
    with pytest.raises(AssertionError, match="the device's commands"):
        tester.run_method_and_compare_outputs(target_board="corstone-300")


def masked_attention(x):
    return nn.functional.scaled_dot_product_attention(x, x.flip(1), x * 2, is_causal=True)


@pytest.mark.parametrize("target", [INT, INT16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.GRU(16, 8, batch_first=True),
        lambda: nn.LSTM(16, 8, batch_first=True),
        lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 8)),
        lambda: module_of(masked_attention),
        lambda: module_of(lambda x: (x / 20 + torch.full((4, 16), -1e9).triu(1)).softmax(-1)),
        lambda: module_of(lambda x: torch.full_like(x, 3) * x),
    ],
    ids=["gru", "lstm", "norm", "attention", "mask", "constant"],
)
def test_rounding_that_the_quantized_graph_cannot_show_passes(build, target):
    compare(build(), torch.randn(2, 4, 16), target)


def test_saturated_outliers_pass():
    compare(nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU()), torch.randn(1, 8, 64, 64), INT16)


def test_the_reference_stage_can_be_chosen():
    model, x = nn.GRU(16, 8), torch.randn(4, 2, 16)
    with pytest.raises(AssertionError, match="differs from the quantized graph"):
        compare(model, x, INT, qtol=0, atol=0, reference_stage_type=StageType.QUANTIZE)
    compare(nn.Tanh(), x, INT, atol=0.05, reference_stage_type=StageType.INITIAL_MODEL)
    with pytest.raises(AssertionError, match="differs from the eager module"):
        compare(nn.Tanh(), x, INT, reference_stage_type=StageType.INITIAL_MODEL)


@pytest.mark.filterwarnings("ignore")
def test_weight_norm():
    with torch.enable_grad():
        model = nn.utils.weight_norm(nn.Conv1d(2, 2, 3))
    compare(model, torch.randn(1, 2, 8), FP)


def test_inverted_booleans_fail_even_at_a_tie(monkeypatch):
    module, real = module_of(lambda x: x >= 1.0), Port.to_tensor
    compare(module, torch.ones(5), INT)
    monkeypatch.setattr(
        Port, "to_tensor", lambda *a: ~y if (y := real(*a)).dtype is torch.bool else y
    )
    with pytest.raises(AssertionError, match="most of its elements"):
        compare(module, torch.ones(5), INT)


def test_an_edit_that_keeps_a_weights_sum_reaches_the_program():
    x = torch.randn(16, 8)
    tester = ArmTester(nn.Linear(8, 4).eval(), (x,), INT).quantize()
    graph = tester.get_artifact()
    (weight,) = (tensor for tensor in graph.buffers() if tensor.shape == (4, 8))
    weight.copy_(weight.flip(1))
    program = tester.export().to_edge_transform_and_lower().to_executorch().get_artifact()
    assert sqnr(graph(x), program(x)) > 25


def with_first(y, value):
    return torch.cat([value.flatten()[:1], y.flatten()[1:]]).view(y.shape)


def wrapping():
    """The first element is far from a jump, and several of the others are near one."""
    x = torch.cat([torch.tensor([0.05, 0.2501, 0.4999, 0.5001, 0.7499]), torch.rand(91)])
    return module_of(lambda x: x % 0.25), x, None


def coarse_weights():
    """Their error is many steps, in either direction."""
    return nn.Linear(16, 6), torch.randn(6, 16), get_symmetric_a8w4_quantization_config()


def steep():
    """Half the elements, the first among them, move by dozens of steps. The rest hardly do."""
    x = with_first(torch.randn(50).relu(), torch.zeros(1)) + 0.1
    return module_of(lambda x: x**-3), x, None


def two_operands():
    """Some elements reach a jump only if the operands round in opposite ways."""
    x = with_first(torch.randn(96) * 7, torch.tensor(2.0))
    y = with_first(torch.rand(96) * 5 + 0.1, torch.tensor(5.0))
    return module_of(lambda x: x[0] % x[1]), torch.stack([x, y]), None


def clamped():
    """Rounding frees a few elements from the clamp, but never the first."""
    model = nn.Sequential(nn.Conv2d(3, 3, 3, bias=False), nn.ReLU6())
    x = 20 * torch.randn(1, 3, 48, 48)
    x[0, :, :3, :3] = -20 * model[0].weight[0].detach().sign()
    return model, x, None


def poles():
    return module_of(lambda x: (x[0] - x[1]).tan()), torch.randn(2, 6000) * 1.5, None


SPOILED = {
    "a shift, beside steep elements": (steep, lambda y: y + 19, "far beyond"),
    "one steep element": (steep, lambda y: with_first(y, y + 520), "far beyond"),
    "one element, beside rare jumps": (two_operands, lambda y: with_first(y, y + 2), "far beyond"),
    "one clamped element": (clamped, lambda y: with_first(y, y + 2), "far beyond"),
    "zeros, beside poles": (poles, torch.zeros_like, "far smaller"),
    "a shift below the error of the weights": (coarse_weights, lambda y: y + 0.06, "too high"),
    "a shift below the size of a jump": (wrapping, lambda y: y - 0.012, "far beyond"),
    "one element, beside jumps": (wrapping, lambda y: with_first(y, y + 0.1), "far beyond"),
    "one boolean at a tie": (
        lambda: (module_of(lambda x: x >= 1.0), torch.ones(5), None),
        lambda y: with_first(y, ~y),
        "elements differ",
    ),
    "every boolean at a computed tie": (
        lambda: (module_of(lambda x: x + x >= 2.0), torch.ones(5), None),
        torch.logical_not,
        "most of its elements",
    ),
    "zeros for infinities": (
        lambda: (module_of(torch.logit), torch.zeros(8), None),
        torch.zeros_like,
        "only masks and infinities",
    ),
    **{
        name: (lambda: (layers(), torch.randn(8, 16), None), spoil, "rounding explains")
        for name, spoil in {"zeros": torch.zeros_like, "negated": torch.neg}.items()
    },
    "a shift of zeros": (
        lambda: (module_of(torch.acos), torch.ones(8), None),
        lambda y: y + 0.03,
        "rounding explains",
    ),
    "permuted": (wrapping, lambda y: y.roll(1), "rounding explains"),
    "indices off by one": (
        lambda: (module_of(lambda x: x.argmax(1)), torch.randn(8, 16), None),
        lambda y: y + 1,
        "elements differ",
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", SPOILED)
def test_a_spoiled_result_fails_with_no_least_sqnr(monkeypatch, case):
    build, spoil, reason = SPOILED[case]
    module, x, config = build()
    tester = ArmTester(module, (x,), f"{INT}+int4").quantize(Quantize(None, config))
    tester.export().to_edge_transform_and_lower().run_method_and_compare_outputs(min_sqnr=None)
    call = Program.__call__
    monkeypatch.setattr(Program, "__call__", lambda *given: spoil(call(*given)))
    with pytest.raises(AssertionError, match=reason):
        tester.run_method_and_compare_outputs(min_sqnr=None)


@pytest.mark.filterwarnings("ignore")
def test_a_result_of_zeros_may_have_the_error_of_its_operand():
    compare(module_of(torch.log), torch.ones(8), INT16)


@pytest.mark.filterwarnings("ignore")
def test_a_jump_may_be_spread_over_a_tables_segment():
    inputs = torch.rand(2000) * 5, torch.rand(2000)
    tester = ArmTester(module_of(lambda x, y: (x + y).floor()), inputs, INT16).quantize()
    tester.export().to_edge_transform_and_lower().run_method_and_compare_outputs(min_sqnr=None)
