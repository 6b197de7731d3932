"""Calibration data, the accuracy methods, overrides, and the error report."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.utils.data import DataLoader, TensorDataset

import tosa_ref
import tosakit
from quantizer.calibration import ranges
from quantizer.planning import balancing
from quantizer.weights import rounding
from tests.support import (
    BI,
    INT,
    INT16,
    U55,
    check_integer,
    check_with_arm,
    eager,
    retune,
    source_of,
    sqnr,
)
from tosakit import CalibrationError, Precision, pipeline


def mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 8)).eval()


X = torch.linspace(-40, 40, 64).reshape(4, 16).sin()


def compiled(calibration, target=INT, **options):
    return tosakit.compile(mlp(), (X,), target, calibration=calibration, **options)


def conv_types(program):
    nodes = tosa_ref.load(program.delegates[0].tosa).graph.nodes
    return [tuple(str(v.dtype) for v in n.inputs[:2]) for n in nodes if n.op == "CONV2D"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data"),
        ([], "is empty"),
        ([(X,), (X * torch.nan,)], "batch 1 has NaN in 'input'"),
        ([(X[:, :3],)], "batch 0 does not fit.*wrong shape"),
        ([(X.long(),)], "batch 0 does not fit.*wrong dtype"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(CalibrationError, match=message):
        compiled(data)


def test_nan_at_an_integer_port_and_in_weights():
    with pytest.raises(ValueError, match="NaN"):
        compiled([(X,)])(X * torch.nan)
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="weights of '2' hold NaN"):
        tosakit.compile(model, (X,), INT, calibration=[(X,)])


def test_a_data_loader_with_labels_and_another_batch_size():
    samples = randn(23, 16)
    samples[-1, 0] = 9
    program = compiled(DataLoader(TensorDataset(samples, torch.arange(23)), batch_size=7))
    port = program.delegates[0].inputs[0]
    assert port.dtype == np.int8 and (127 - port.zero_point) * port.scale >= 9


def test_data_streams():
    alive = weakref.WeakSet()

    def batches():
        for _ in range(100):
            assert len(alive) <= 2
            alive.add(batch := randn(4, 16))
            yield (batch,)

    prepared = pipeline.prepare(source_of(mlp(), (X,), INT, batches()))
    assert len(prepared.shapes[0].calibrations[0].samples) == 16


def held_out_sqnr(model, draw):
    batches = [(draw(),) for _ in range(16)]
    program = tosakit.compile(model, batches[0], INT, calibration=batches, min_sqnr=None)
    return sqnr(eager(model, x := draw()), program(x))


def test_error_aware_rounding_and_bias_correction_pay(monkeypatch):
    layer, mixing = nn.Linear(128, 64), randn(6, 128)
    layer.weight.data[:, 0] *= 20

    def draw():
        return (randn(256, 6) @ mixing + 4).index_fill(1, torch.tensor([0]), 0)

    best = held_out_sqnr(layer, draw)
    monkeypatch.setattr(rounding, "_feedback", lambda *_: None)
    corrected = held_out_sqnr(layer, draw)
    retune(monkeypatch, rounding, min_windows_for_bias=float("inf"))
    assert best > corrected + 3 > held_out_sqnr(layer, draw) + 6


def test_moving_scale_into_the_weights_pays(monkeypatch):
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 32))
    model[0].weight.data[5] *= 100
    model[1].weight.data[:, 5] /= 100
    balanced = held_out_sqnr(model, lambda: randn(64, 32))
    retune(monkeypatch, balancing, min_rows_for_channel_scales=float("inf"))
    assert balanced > held_out_sqnr(model, lambda: randn(64, 32)) + 10


def test_a_range_gives_up_a_rare_value_if_that_pays(monkeypatch):
    batches = [(randn(16384, 16),) for _ in range(64)]
    batches[3][0][0, 0] = 9

    def step():
        program = tosakit.compile(mlp(), batches[0], INT, calibration=batches, min_sqnr=None)
        return program.delegates[0].inputs[0].scale

    clipped = step()
    retune(monkeypatch, ranges, min_values_to_clip=float("inf"))
    assert clipped < 0.9 * step()


@pytest.mark.parametrize(
    ("target", "precision", "types"),
    [
        (INT16, {}, [("int16", "int8")] * 2),
        (INT16, {"0": 8}, [("int8", "int8"), ("int16", "int8")]),
        (BI, {}, [("int8", "int8")] * 2),
        (U55, {}, [("int8", "int8")] * 2),
        (U55, {"2": 16}, [("int8", "int8"), ("int16", "int8")]),
        (f"{INT}+int4", {"2": Precision(weight_bits=4)}, [("int8", "int8"), ("int8", "int4")]),
        (f"{INT}+FP", {"0": "float"}, [("fp32", "fp32"), ("int8", "int8")]),
        (f"{INT}+FP", {"2": "float"}, [("int8", "int8"), ("fp32", "fp32")]),
    ],
)
def test_precision_by_module(target, precision, types):
    program = check_integer(mlp(), X, target=target, precision=precision, decibels=18)
    assert conv_types(program) == types


def test_float_stays_on_the_host_of_an_integer_target():
    check_integer(mlp(), X, precision={"2": "float"}, host=["aten.linear.default"])


def test_per_tensor_weights():
    program = check_integer(mlp(), X, precision={nn.Linear: Precision(per_channel=False)})
    nodes = tosa_ref.load(program.delegates[0].tosa).graph.nodes
    assert [node.attrs["per_channel"] for node in nodes if node.op == "RESCALE"] == [False, False]


def test_a_precision_that_the_target_lacks():
    with pytest.raises(ValueError, match=r"needs \+int16"):
        compiled([(X,)], precision={"0": 16})
    with pytest.raises(ValueError, match="8, 16 or 'float'"):
        compiled([(X,)], precision={"0": 12})


def test_integer_inputs_and_outputs():
    model = mlp()
    program = tosakit.compile(model, (X,), INT, calibration=[(X,)], integer_io=True)
    (source,), (result,) = program.delegates[0].inputs, program.delegates[0].outputs
    levels = ((X / source.scale).round() + source.zero_point).to(torch.int8)
    check_with_arm(program, levels)
    assert (levels.dtype, program(levels).dtype) == (torch.int8, torch.int16)
    assert sqnr(eager(model, X), (program(levels).float() - result.zero_point) * result.scale) > 30


def test_the_report_names_the_layer_at_fault():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))
    # A huge weight on an input that is always zero leaves no levels for the others.
    model[0].weight.data[0] = model[0].bias.data[0] = 0
    model[1].weight.data[:, 0] = 100
    program = tosakit.compile(model, (X,), INT, calibration=[(X,)], min_sqnr=None)
    assert program.errors is None
    assert "the worst layers are 1 (" in str(program)
    worst, *others = program.error_report()
    assert (worst.name, worst.op) == ("1", "aten.linear.default") and worst.own_sqnr < 20
    last = next(layer for layer in others if layer.name == "2")
    assert last.own_sqnr > 35
    assert last.sqnr == pytest.approx(sqnr(eager(model, X), program(X)), abs=0.01)


def test_a_good_program_shows_its_sqnr_alone():
    text = str(compiled([(X,)]))
    assert "output SQNR" in text and "worst" not in text


def test_one_huge_channel_does_not_set_the_range_of_channels_that_burst():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 8)).eval()
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(32))[0, 0] = 3000
        model[2].weight[:, 0] = 0
    x, *data = [torch.randn(64, 32) for _ in range(17)]
    data[0][0, :8] = 12
    calibration = [(batch,) for batch in data]
    check_integer(model, x, calibration=calibration, min_sqnr=None, decibels=20)
