"""Lowerings whose parameters are not those of their operator."""

import pytest
import torch

import tosakit
from lowering import LOWERINGS
from lowering.frontend.importer import _takes
from lowering.frontend.torch_private import (
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    mutates,
    schema_of,
)
from lowering.registry import Lowering, find
from tests.support import check_float, module_of


@torch.library.custom_op("registry_test::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float, *, shift: float = 0) -> torch.Tensor:
    return x * factor + shift


scale.register_fake(lambda x, factor, *, shift=0: torch.empty_like(x))
SCALE = torch.ops.registry_test.scale


@pytest.mark.parametrize("operator", [SCALE, SCALE.default], ids=["operator", "overload"])
@pytest.mark.parametrize(
    ("function", "parameter"),
    [
        (lambda x, factor, alpha, shift=0: x, "'alpha'"),
        (lambda x, *, shift=0: x, "factor"),
        (lambda x, factor: x, "'shift'"),
    ],
)
def test_wrong_parameters_are_named(monkeypatch, operator, function, parameter):
    monkeypatch.setitem(LOWERINGS, operator, Lowering(function, promote=False))
    with pytest.raises(TypeError, match=f"lowering of registry_test.scale.*{parameter}"):
        tosakit.compile(module_of(lambda x: scale(x, 2, shift=1)), (torch.randn(3),))


def test_an_overload_that_a_lowering_does_not_serve_is_decomposed(monkeypatch):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.max, Lowering(lambda x: x, promote=False))
    check_float(torch.ops.aten.max.other, torch.randn(3), torch.randn(3))


def test_built_in_lowerings_take_every_argument_of_their_operators():
    packets = [entry for entry in LOWERINGS if isinstance(entry, OpOverloadPacket)]
    overloads = [getattr(packet, name) for packet in packets for name in packet.overloads()]
    overloads += [entry for entry in LOWERINGS if isinstance(entry, OpOverload)]
    ours = [op for op in overloads if find(op).function.__module__.startswith("lowering.")]
    functional = [op for op in ours if has_kernel(op) and not mutates(op)]
    assert torch.ops.aten.div.Tensor_mode in functional
    assert [op for op in functional if not _takes(find(op), schema_of(op).arguments)] == []
