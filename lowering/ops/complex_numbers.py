"""Operators that take or give complex numbers. Each complex tensor arrives as a `Complex`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import fx

from lowering.complex_value import Complex, bilinear
from lowering.frontend.torch_operators import aten, prims
from lowering.ops import elementary, linear
from lowering.ops.logic import as_result, require_dense_result
from lowering.registry import Unsupported, call, find, lowers_complex
from lowering.value import Value, corrected, maximum, select
from tosa_ref import DType

Number: TypeAlias = Complex | Value | complex


def _gives_complex() -> bool:
    return bool(call().node.meta["val"].is_complex())


def _joined(real: Value, imag: Value) -> Complex:
    return Complex(real, imag).each(lambda part: part.expand(*call().shape))


@lowers_complex(aten.view_as_complex.default, aten.view_as_complex_copy.default)
def view_as_complex(pairs: Value) -> Complex:
    return Complex.from_pairs(pairs)


@lowers_complex(aten.view_as_real.default, aten.view_as_real_copy.default)
def view_as_real(z: Complex) -> Value:
    return z.pairs()


@lowers_complex(aten.complex.default)
def complex_(real: Value, imag: Value) -> Complex:
    return _joined(real, imag)


@lowers_complex(aten.polar.default)
def polar(size: Value, angle: Value) -> Complex:
    return Complex(size * elementary.cos(angle), size * elementary.sin(angle))


@lowers_complex(aten.real.default, prims.real)
def real(z: Complex) -> Value:
    return z.real


@lowers_complex(aten.imag.default, prims.imag)
def imag(z: Complex) -> Value:
    return z.imag


@lowers_complex(aten.conj.default, aten._conj.default, prims.conj, prims.conj_physical)
@lowers_complex(aten.conj_physical.default, aten._conj_physical.default, aten._conj_copy.default)
def conjugate(z: Complex) -> Complex:
    return z.conjugate()


@lowers_complex(aten.resolve_conj.default, aten.resolve_neg.default)
def resolve(z: Complex) -> Complex:
    return z


@lowers_complex(aten.to, aten._to_copy.default, aten.type_as.default, prims.convert_element_type)
def to(x: Complex | Value, *_: Any, **__: Any) -> Complex | Value:
    require_dense_result()
    if _gives_complex():
        return Complex.of(x)
    if isinstance(x, Complex) and call().dtype is DType.BOOL:
        return x.real.cast(DType.BOOL) | x.imag.cast(DType.BOOL)
    return as_result(x.real if isinstance(x, Complex) else x)


@lowers_complex(aten.copy.default)
def copy(_: Any, source: Complex | Value, non_blocking: bool = False) -> Any:
    z = Complex.of(source)
    return _joined(z.real, z.imag) if _gives_complex() else NotImplemented


@lowers_complex(aten.abs.default, prims.abs)
def absolute(z: Complex) -> Value:
    return elementary.hypot(z.real, z.imag)


@lowers_complex(aten.angle.default)
def angle(z: Complex) -> Value:
    return elementary.atan2(z.imag, z.real)


@lowers_complex(aten.exp.default)
def exp(z: Complex) -> Complex:
    y = polar(elementary.exp(z.real), z.imag)
    # A real power that overflows still has no imaginary part.
    return Complex(y.real, corrected(select(z.imag.eq(0), z.imag, y.imag), y.imag))


@lowers_complex(aten.log.default)
def log(z: Complex) -> Complex:
    return Complex(elementary.log(absolute(z)), angle(z))


@lowers_complex(aten.add.Tensor, aten.add.Scalar)
def add(a: Number, b: Number, alpha: complex = 1) -> Complex:
    a, b = Complex.of(a), Complex.of(b) if alpha == 1 else Complex.of(b) * alpha
    return Complex(a.real + b.real, a.imag + b.imag)


@lowers_complex(aten.sub.Tensor, aten.sub.Scalar)
def sub(a: Number, b: Number, alpha: complex = 1) -> Complex:
    a, b = Complex.of(a), Complex.of(b) if alpha == 1 else Complex.of(b) * alpha
    return Complex(a.real - b.real, a.imag - b.imag)


@lowers_complex(aten.rsub)
def rsub(a: Number, b: Number, alpha: complex = 1) -> Complex:
    return sub(b, a, alpha)


@lowers_complex(aten.mul.Tensor, aten.mul.Scalar)
def mul(a: Number, b: Number) -> Complex:
    return bilinear(Value.__mul__, a, b)


@lowers_complex(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default)
def matmul(a: Complex, b: Complex) -> Complex:
    return bilinear(linear.matmul, a, b)


@lowers_complex(aten.div.Tensor, aten.div.Scalar)
def div(a: Number, b: Number) -> Complex:
    a, divisor = Complex.of(a), Complex.of(b)
    if not isinstance(b, Complex | complex):
        return a.each(lambda part: part / divisor.real)
    # The divisor is scaled to about one first, so that its square cannot overflow or underflow.
    size = maximum(abs(divisor.real), abs(divisor.imag))
    is_zero = size.eq(0)
    unit = Complex(select(is_zero, 1, divisor.real / size), select(is_zero, 0, divisor.imag / size))
    inverse_square = (unit.real * unit.real + unit.imag * unit.imag).reciprocal()
    return (a * unit.conjugate()).each(lambda part: part * inverse_square / size)


@lowers_complex(aten.reciprocal.default)
def reciprocal(z: Complex) -> Complex:
    return div(1, z)


@lowers_complex(aten.pow.Tensor_Scalar)
def power(z: Complex | Value, exponent: complex) -> Complex:
    if exponent != 2:
        raise Unsupported("of complex powers, only the square has a lowering")
    return mul(z, z)


def _by_parts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Applies a real lowering to the real parts, and then to the imaginary parts."""

    def on_part(name: str) -> Any:
        own_args, own_kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda v: getattr(v, name) if isinstance(v, Complex) else v
        )
        return function(*own_args, **own_kwargs)

    real, imag = on_part("real"), on_part("imag")
    if isinstance(real, list):
        return [None if a is None else Complex(a, b) for a, b in zip(real, imag)]
    return Complex(real, imag)


def _real_lowering() -> Callable[..., Any]:
    lowering = find(call().node.target)
    assert lowering is not None
    return lowering.function


@lowers_complex(aten.view.default, aten.view_copy.default, aten._unsafe_view.default)
@lowers_complex(aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
@lowers_complex(aten.squeeze, aten.unsqueeze.default, aten.view_as.default)
@lowers_complex(aten.clone.default, aten.contiguous.default, aten.alias.default)
@lowers_complex(aten.detach.default, aten.lift_fresh_copy.default, prims.view_of)
@lowers_complex(aten.permute.default, aten.transpose.int, aten.t.default, prims.transpose)
@lowers_complex(aten.expand.default, aten.expand_as.default, prims.broadcast_in_dim)
@lowers_complex(aten.repeat.default, aten.repeat_interleave.self_int, aten.unfold.default)
@lowers_complex(aten.slice.Tensor, aten.narrow.default, aten.select.int, aten.unbind.int)
@lowers_complex(aten.split, aten.split_with_sizes.default, aten.chunk.default)
@lowers_complex(aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal.default)
@lowers_complex(aten.flip.default, aten.roll.default, aten.embedding.default)
@lowers_complex(aten.index.Tensor, aten.index_select.default, aten.gather.default)
@lowers_complex(aten.neg.default, aten.sum, aten.mean, aten.cumsum.default)
def linear_in_each_part(x: Complex | Value, *args: Any, **kwargs: Any) -> Any:
    traced = call().node.meta["val"]
    if isinstance(traced, torch.Tensor) and not traced.is_complex():
        return NotImplemented
    if any(isinstance(v, Value) and v.dtype.is_float for v in args):
        return NotImplemented  # A real operand would go into the imaginary part too.
    return _by_parts(_real_lowering(), Complex.of(x), *args, **kwargs)


@lowers_complex(aten.cat.default, aten.stack.default)
def join(tensors: Sequence[Complex | Value], dim: int = 0) -> Any:
    return _by_parts(_real_lowering(), [Complex.of(x) for x in tensors], dim)


@lowers_complex(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther)
def where(condition: Value, a: Number, b: Number) -> Any:
    return _by_parts(_real_lowering(), condition, Complex.of(a), Complex.of(b))


@lowers_complex(aten.constant_pad_nd.default)
def constant_pad(z: Complex, amounts: Sequence[int], value: complex = 0) -> Complex:
    pad = _real_lowering()
    return Complex(pad(z.real, amounts, value.real), pad(z.imag, amounts, value.imag))
