"""The operators that ExecuTorch's graph holds in place of one that tosakit keeps whole.

ExecuTorch rewrites some operators before it quantizes them, and its tests name what it made.
"""

from collections.abc import Iterable
from typing import Any

from lowering.frontend.torch_operators import aten
from lowering.frontend.torch_private import OpOverload, overload_name

_NORMALIZING = (aten.sub.Tensor, aten.mul.Tensor, aten.add.Tensor, aten.rsqrt.default)
_DIVIDING = (aten.reciprocal.default, aten.mul.Tensor)
_SELECTING = (aten.arange.start_step, aten.view_copy.default, aten.eq.Tensor, aten.where.self)
_STRIDED_WRITING = (aten.arange.start_step, aten.permute_copy.default, aten.index_put.default)
_PARTS: dict[Any, tuple[Any, ...]] = {
    aten.__lshift__: (aten.bitwise_left_shift.Tensor,),
    aten.__rshift__: (aten.bitwise_right_shift.Tensor,),
    aten.div: _DIVIDING,
    aten.floor_divide: (*_DIVIDING, aten.floor.default),
    aten.group_norm: _NORMALIZING,
    aten.index_copy: (aten.index_put.default,),
    aten.layer_norm: _NORMALIZING,
    aten.max: (aten.amax.default,),
    aten.min: (aten.amin.default,),
    aten.ne: (aten.eq.Tensor, aten.logical_not.default),
    aten.rsub: (aten.sub.Tensor,),
    aten.select_scatter: (*_SELECTING, aten.unsqueeze_copy.default, aten.expand_copy.default),
    aten.slice_scatter: (aten.slice_copy.Tensor, aten.cat.default, *_STRIDED_WRITING),
    aten.sqrt: (aten.pow.Tensor_Scalar,),
    aten.tril: (aten.where.self,),
}


def as_executorch_has_them(targets: Iterable[Any]) -> list[Any]:
    """The operators with their scalars made tensors, and some of them split into their parts."""
    return [part for target in targets for part in _parts(target)]


def _parts(target: Any) -> tuple[Any, ...]:
    if not isinstance(target, OpOverload):
        return (target,)
    if target.overloadpacket in _PARTS:
        return _PARTS[target.overloadpacket]
    takes_scalar = overload_name(target) == "Scalar"
    return (getattr(target.overloadpacket, "Tensor", target) if takes_scalar else target,)
