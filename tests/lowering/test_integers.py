"""Narrowing int64, and carrying int32 through fp32 where a profile has little of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import tosakit
from lowering.bounds import Bounds
from lowering.value import Value, operator
from tests.support import FP, INT, MI, U55, check_float, module_of
from tosa_ref import DType, Node

TARGETS = [FP, MI, f"{FP}+INT"]


def ranging(low, high):
    return Value(Node("INPUT", (), {"bounds": (low, high)}, DType.INT64, (3,), name="x"))


def test_intervals():
    a, b = ranging(-5, 100), ranging(2, 8)
    assert Bounds()[(a * b - 1).node] == (-41, 799)
    assert Bounds()[a.sum(0).node] == (-15, 300)
    assert Bounds()[(a - operator("INTDIV", a, b) * b).node] == (-5, 7)


def test_an_assumed_range_is_not_certain():
    x = ranging(0, 9)
    assert Bounds(trust_inputs=False)[x.node] == DType.INT64.limits
    assert Bounds(trust_inputs=False)[x.clamp(1, 4).node] == (1, 4)


@pytest.mark.parametrize("target", TARGETS)
def test_positions_from_a_mask(target):
    def embed(table, mask):
        positions = (mask.cumsum(-1) - 1).masked_fill(mask == 0, 1)
        return F.embedding(positions, table) / mask.sum(-1)[:, None, None]

    mask = (torch.arange(128) >= tensor([[0], [40]])).long()
    check_float(embed, randn(128, 4), mask, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_index_arithmetic(target):
    def lookup(table, ids):
        return table[ids % 7] + table[ids // 100] + table[(ids * 3 + 1).clamp(0, 6)]

    check_float(lookup, randn(7, 2), tensor([[-300, -1, 0], [5, 99, 650]]), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_provably_small_int64_is_delegated(target):
    def small(x):
        best = x.argmax(1)
        return best * 5 + x.argmin(1), best // 2, best % 3, (x > 0).sum(), best.max(), best > 1

    check_float(small, randn(4, 5), target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_int32_division_is_exact_beyond_fp32(target):
    a = tensor([2**31 - 1, -(2**31) + 1, 2**24 + 1, -(2**24) - 3], dtype=torch.int32)
    b = tensor([7, 1000, -3, -(2**30)], dtype=torch.int32)
    check_float(lambda a, b: (a // b, a % b, a.fmod(b), a // 10, a % -10), a, b, target=target)


def test_an_input_beyond_the_proved_range_is_an_error():
    x = tensor([[1, 2], [3, 4]], dtype=torch.int32)
    program = check_float(lambda x: x.t() + 1, x)
    with pytest.raises(ValueError, match="narrowed to the range"):
        program(x + 2**24)


def test_what_fp32_cannot_carry_stays_on_the_host():
    x = tensor([[2**24 + 1, 2], [3, 2**24]], dtype=torch.int32)
    check_float(lambda x: x.amax(), x, host=["aten.amax.default"])
    check_float(lambda x: x.amax(), x, target=MI)


def test_an_id_beyond_int32_does_not_wrap_to_a_valid_one():
    table = randn(4, 2)
    program = check_float(lambda ids, table: F.embedding(ids, table), tensor([1, 3]), table)
    with pytest.raises(ValueError, match="narrowed to the range"):
        program(tensor([1, 2**32 + 1]), table)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * x, tensor([3, 4])),
        (lambda x: x.long(), tensor([1e12, -2.5])),
        (lambda x: x > -1, tensor([255, 3], dtype=torch.uint8)),
        (lambda x: x.double() + 1, randn(2)),
    ],
)
def test_what_may_need_more_bits_or_wrap_stays_on_the_host(function, x):
    program = tosakit.compile(module_of(function), (x,), MI)
    assert program.fallbacks
    assert torch.equal(program(x), function(x))


def test_bits():
    x = tensor([-9, 0, 5, 1023], dtype=torch.int32)
    check_float(lambda x: (x & 6, x | 1, x ^ x.flip(0), ~x, x << 3, x >> 2), x, target=MI)
    check_float(lambda x: ~x, tensor([0, 7, 255], dtype=torch.uint8))


def spanning(dtype):
    """Random integers of a type, with its least and greatest among them."""
    info = torch.iinfo(dtype)
    x = torch.randint(info.min, info.max + 1, (4, 9)).to(dtype)
    x[0, :4] = tensor([info.min, info.max, info.max, info.min])
    return x


@pytest.mark.parametrize("target", [FP, MI, INT])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_narrow_integers_wrap_as_in_pytorch(dtype, target):
    def function(a, b):
        results = a + b, a - 100, a * b, -a, a.abs(), a.to(torch.int8), a.to(torch.uint8), a << 3
        # Widening shows a value that only its port would have wrapped.
        return [y.int() for y in results], a.argmax(1), a.argmin(0)

    check_float(function, spanning(dtype), spanning(dtype).flip(1), target=target)


@pytest.mark.parametrize("target", [MI, INT])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32])
def test_bits_of_every_width_and_any_shift(dtype, target):
    def function(a, b, count):
        results = a & b, a | b, a ^ b, a << count, a >> count, a.to(torch.int8)
        return [y.int() for y in results], a.argmax(1), a.argmin(1)

    count = torch.arange(-2, 34).reshape(4, 9).to(dtype)
    check_float(function, spanning(dtype), spanning(dtype).flip(1), count, target=target)


def test_a_cast_wraps_beyond_the_range_of_its_example():
    program = check_float(lambda x: x.to(torch.int8) > 0, tensor([0, 1], dtype=torch.int32))
    assert program(tensor([200, -200], dtype=torch.int32)).tolist() == [False, True]


def test_floats_cast_to_bytes():
    check_float(lambda x: x.byte().int(), tensor([-3.5, 0.9, 255.9, 256, 1000.2]))


@pytest.mark.parametrize("target", [FP, U55])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int16])
def test_shifts_without_booleans_or_bitwise_operators(dtype, target):
    count = torch.arange(-2, 34).reshape(4, 9).to(dtype)
    check_float(
        lambda a, n: (a << n, a >> n, a >> 2, a & 15), spanning(dtype), count, target=target
    )
