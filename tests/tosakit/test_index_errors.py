"""An index that is out of range is reported as the caller gave it, with the size of its axis."""

import pytest
import torch
from torch.nn import functional

import tosakit
from tests.support import FP, INT, module_of
from tosa_ref import UnpredictableError

FROM_EITHER_END = {
    "index": lambda x, i: x[i],
    "second of two": lambda x, i: x.T[torch.tensor([1, 0]), i],
    "write": lambda x, i: x.index_put((i,), x[:2] * 2),
    "accumulate": lambda x, i: x.index_put((i,), x[:2], accumulate=True),
}
FROM_THE_START = {
    "embedding": lambda x, i: functional.embedding(i, x),
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2] * 2),
    "one_hot": lambda x, i: x[:, 0] * functional.one_hot(i, len(x)),
}


@pytest.mark.parametrize(("target", "size"), [(FP, 10), (INT, 10), (FP, 5000)])
@pytest.mark.parametrize("name", FROM_EITHER_END | FROM_THE_START)
def test_the_error_shows_the_index_and_the_size(name, target, size):
    function = (FROM_EITHER_END | FROM_THE_START)[name]
    lowest = -size if name in FROM_EITHER_END else 0
    x, example = torch.rand(size, 2), torch.tensor([1, 2])
    ends = torch.tensor([lowest, size - 1])
    data = [(x, example), (x, ends)]
    program = tosakit.compile(module_of(function), data[0], target, calibration=data)
    assert not program.fallbacks
    tolerance = 0.02 if target == INT else 1e-6
    torch.testing.assert_close(program(x, ends), function(x, ends), rtol=0, atol=tolerance)
    for index in (size, size + 7, lowest - 1, -3 * size):
        with pytest.raises(UnpredictableError, match=f"index {index} is .* of size {size}$"):
            program(x, torch.tensor([0, index]))
