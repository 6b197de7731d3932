"""Movement, indexing and reductions."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn, tensor

import tosakit
from tests.support import FP, MI, Net, check_float, counts, module_of
from tosa_ref import TosaError


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


STATIC = {
    "strided": lambda x: (x[:, 1::3], x[..., 4::2], x[::5, :, -1]),
    "roll": lambda x: (x.roll((1, -9), (0, 2)), x.roll(5)),
    "flip": lambda x: x.flip(0, -1),
    "pads": lambda x: [F.pad(x, (2, -1, 1, 3), m) for m in ("reflect", "replicate", "circular")],
    "cropping pad": lambda x: F.pad(x, (-2, 3, 1, -4), value=2.0),
    "assignment": lambda x: assigned(x, (slice(1, 2), slice(None), 3), x[:1, :, 0] * 2),
    "known index": lambda x: x[:, [0, 1, 2, 5, 4]],
    "repeats": lambda x: (x.repeat_interleave(3, 1), x.repeat(2, 1, 1, 2)),
    "nearest": lambda x: F.interpolate(x, scale_factor=3.0),
    "splits": lambda x: (*x.chunk(4, 1), *x.split([0, 3, 4], 2)[1:], *x.unbind(0)),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
}


@pytest.mark.parametrize("name", STATIC)
def test_static_movement_needs_no_gather_or_arithmetic(name):
    x = randn(3, 6, 7)
    x[0, 0, :2] = tensor([math.inf, math.nan])
    used = counts(check_float(STATIC[name], x, rtol=0, atol=0))
    assert not used.keys() & {"GATHER", "SCATTER", "SELECT", "MATMUL", "CONV2D"}


READS_AND_WRITES = {
    "index": (lambda x, i: x[i], True),
    "second of two": (lambda x, i: x[torch.tensor([1, 0, 1]), i], True),
    "apart": (lambda x, i: x.unsqueeze(1).expand(4, 2, 4)[i, :, i.flip(0)], True),
    "take": (lambda x, i: x[0].take(i), True),
    "assignment": (lambda x, i: assigned(x, i, x[:3] * 2), True),
    "accumulation": (lambda x, i: x.index_put((i, i), x[0, :3], accumulate=True), True),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "index_select": (lambda x, i: x.index_select(1, i), False),
    "gather": (lambda x, i: x.gather(1, i.expand(2, 3)), False),
    "scatter": (lambda x, i: x.scatter(1, i.expand(2, 3), x * 2), False),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[:, None], x * 2), False),
    "index_copy": (lambda x, i: x.index_copy(1, i, x[:, :3] * 2), False),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x[:3], False),
    "nll_loss": (lambda x, i: F.nll_loss(x[:3], i), False),
}


@pytest.mark.parametrize("target", [FP, MI])
@pytest.mark.parametrize("name", READS_AND_WRITES)
def test_indices_may_repeat_but_not_leave_their_axis(name, target):
    function, wraps = READS_AND_WRITES[name]
    x = randn(4, 4)
    program = check_float(function, x, tensor([3, 0, 2]), target=target)
    for valid in [[1, 3, 1], [0, 0, 0]] + [[-1, -4, 3]] * wraps:
        torch.testing.assert_close(program(x, tensor(valid)), function(x, tensor(valid)))
    for bad in (4, 5, -5 if wraps else -1):
        with pytest.raises((TosaError, ValueError)):
            program(x, tensor([0, bad, 1]))


def test_negative_indices_into_a_long_axis():
    x = randn(5000)
    program = check_float(lambda x, i: x[i], x, tensor([-1, 4999, -5000, 0]))
    with pytest.raises(TosaError):
        program(x, tensor([0, 0, -5001, 0]))
    x = randn(2, 5000)
    program = check_float(lambda x, i: x[i % 2, i], x, tensor([-1, 4999, -5000, 0]))
    with pytest.raises(TosaError):
        program(x, tensor([0, 0, 5000, 0]))


def test_a_cache_write_at_consecutive_positions_is_one_scatter():
    def write(cache, new, start):
        return cache.index_copy(1, start + torch.arange(3), new)

    used = counts(check_float(write, randn(2, 9, 4), randn(2, 3, 4), tensor(5)))
    assert used["SCATTER"] == 1 and "EQUAL" not in used


@pytest.mark.parametrize("how", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reductions(how):
    def reductions(x, i, source):
        return [x.scatter_reduce(1, i, source, how, include_self=own) for own in (True, False)]

    source = randn(3, 6)
    source[0, 0] = math.inf
    check_float(reductions, randn(3, 5), torch.randint(4, (2, 6)), source)


def test_masks():
    def masked(x, mask):
        filled = assigned(x, mask, 0.5), assigned(x, (slice(None), mask[0]), -1.0)
        return *filled, x.masked_scatter(mask, x * 2), x.tril(-1), x.triu(2)

    check_float(masked, randn(4, 5), randn(4, 5) > 0)


def test_as_strided_reads_only_a_whole_contiguous_tensor():
    check_float(lambda x: (x + 1).as_strided((3, 3), (2, 1), 1), randn(4, 4))
    model, x = module_of(lambda x: (x + 1).t()[1:].as_strided((2, 2), (1, 3))), randn(4, 4)
    program = tosakit.compile(model, (x,), FP)
    assert "aten.as_strided.default" in [fallback.op for fallback in program.fallbacks]
    torch.testing.assert_close(program(x), model(x))


def test_reductions_with_ties_infinities_and_nan():
    def reductions(x):
        extremes = *x.max(1), *x.min(0, keepdim=True), *x.cummax(1), *x.cummin(1)
        return *extremes, x.cumsum(1), x.cumprod(0), x.logsumexp(1), x.logcumsumexp(1)

    inf, nan = math.inf, math.nan
    x = tensor([[1, 3, 3, 1, 0], [-inf] * 5, [2, inf, 1, -inf, inf], [0, nan, 5, nan, 1]])
    check_float(reductions, x)


def test_variance_with_a_large_mean():
    check_float(
        lambda x: (x.var(1), x.std(), *torch.var_mean(x, 0, correction=0)), randn(9, 50) + 1e3
    )


def test_searches_and_bags():
    def searches(model, x, ids, offsets):
        bags = [F.embedding_bag(ids, model.table, offsets, mode=m) for m in ("sum", "mean", "max")]
        padded = F.embedding_bag(ids.view(2, 3), model.table, padding_idx=-4)
        buckets = [torch.bucketize(x, model.edges, right=right) for right in (False, True)]
        return *bags, padded, *buckets, torch.isin(x, model.edges)

    model = Net(searches, table=randn(5, 3), edges=tensor([0.0, 1, 1, 2]))
    x = tensor([-1, 0, 1, 1.5, 9, math.nan])
    check_float(model, x, tensor([1, 4, 0, 1, 2, 2]), tensor([0, 2, 2, 5]))


def test_large_constants_are_not_written_out():
    program = check_float(
        lambda x: x + torch.ones(600, 600).tril() + x.new_zeros(600, 600), randn(600)
    )
    assert len(program.delegates[0].tosa) < 20_000


def test_writes_into_a_fresh_tensor():
    def filled(x):
        y = torch.zeros_like(x)
        y[0] = 1
        y[:, 1:3] += 2
        y[[1, 2], [0, 3]] = 5
        y[3] = x[0]
        return y

    check_float(filled, randn(4, 4))


def test_uninitialized_memory_is_folded_as_zeros():
    torch.full((40, 40), 7.0)  # Leaves a freed block of the same size.
    x = randn(40, 40)
    program = tosakit.compile(module_of(lambda x: torch.cat([x, torch.empty(40, 40)])), (x,))
    assert not program(x)[40:].any()
