import pytest
import torch
from torch import linalg, randn

from tests.support import check_float, check_integer


def well_conditioned(*shape):
    """Its rows are shuffled, so that it needs pivoting."""
    size = shape[-1]
    return (randn(shape) * 0.3 + 2 * torch.eye(size))[..., torch.randperm(size), :]


@pytest.mark.parametrize("size", [1, 4])
def test_general_matrices(size):
    def function(a, b):
        solutions = linalg.solve(a, b), linalg.solve(a, b[:, 0]), linalg.solve(a, b.T, left=False)
        return solutions, a.inverse(), a.det(), a.logdet(), tuple(a.slogdet())

    check_float(function, well_conditioned(3, size, size), randn(size, 2))


@pytest.mark.parametrize("upper", [False, True])
def test_triangular_and_positive_definite_matrices(upper):
    def function(a, b):
        factor = linalg.cholesky(a, upper=upper)
        return (
            (factor, b.cholesky_solve(factor, upper), factor.cholesky_inverse(upper)),
            linalg.solve_triangular(a, b, upper=upper),
            linalg.solve_triangular(a, b.T, upper=upper, left=False, unitriangular=True),
        )

    # It is not symmetric, so reading the wrong triangle would show.
    check_float(function, randn(2, 3, 3) * 0.3 + 2 * torch.eye(3), randn(3, 2))


def test_a_singular_matrix_is_reported_as_in_pytorch():
    singular = torch.tensor([[0.0, 1, 2], [0, 2, 1], [0, 3, 5]])
    check_float(lambda a: (a.det(), *a.slogdet(), linalg.inv_ex(a).info), singular)


@pytest.mark.parametrize(
    "function",
    [linalg.inv, lambda a: linalg.solve(a, a[0]), linalg.cholesky, torch.cholesky_inverse],
)
def test_a_singular_matrix_gives_values_that_are_not_finite(function):
    program = check_float(function, torch.eye(2))
    assert not program(torch.tensor([[1.0, 0], [0, 0]])).isfinite().all()


def test_a_call_that_asks_for_errors_gets_pytorchs_own():
    def checked(a):
        return linalg.inv_ex(a, check_errors=True).inverse

    program = check_float(checked, torch.eye(2), host=["aten.linalg_inv_ex.default"])
    with pytest.raises(linalg.LinAlgError, match="singular"):
        program(torch.ones(2, 2))


def test_large_or_quantized_matrices_stay_on_the_host():
    program = check_float(linalg.inv, well_conditioned(17, 17), host=["aten.linalg_inv.default"])
    assert "the limit is 16" in program.fallbacks[0].reason
    check_integer(linalg.inv, well_conditioned(3, 3), host=["aten.linalg_inv.default"])
