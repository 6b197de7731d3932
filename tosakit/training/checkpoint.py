"""Writes a student's plan as one tensor of bytes, so that a `state_dict` holds only tensors.

Reading one runs no code: it builds only the classes that are listed here, field by field.
"""

import io
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowering.composites import Composite
from quantizer import Grid, Precision, Recipe
from quantizer.calibration.summary import Summary
from quantizer.identities import Identity
from quantizer.planning.widening import Widen
from quantizer.recipe import RangeKey
from tosa_ref import DType, Op
from tosakit.compiling.layer_weights import Product
from tosakit.training.activations import ActivationGrid
from tosakit.training.plan import Plan
from tosakit.training.weights import Layer

_FORMAT = 1
_COLLECTIONS = (tuple, list, set, frozenset)
_OF_RECIPES = (Recipe, RangeKey, Identity, Summary, Grid, Precision, Widen, DType, Op, Composite)
_CLASSES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*_COLLECTIONS, *_OF_RECIPES, Plan, ActivationGrid, Layer, Product)
}


def plan_as_tensor(plan: Plan) -> Tensor:
    file = io.BytesIO()
    torch.save((_FORMAT, _encoded(plan, {})), file)
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def plan_from_tensor(tensor: Tensor) -> Plan:
    if tensor.dtype != torch.uint8:
        raise ValueError(f"the checkpoint's '_extra_state' holds bytes, not {tensor.dtype}")
    version, data = torch.load(io.BytesIO(tensor.cpu().numpy().tobytes()), weights_only=True)
    if version != _FORMAT:
        raise ValueError(f"the checkpoint has format {version}: load it with a newer tosakit")
    plan: Plan = _decoded(data, {})
    return plan


def _encoded(value: Any, done: dict[int, Any]) -> Any:
    """A plain value as it is, and any other as its class's name and its contents."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return "array", (array.dtype.str, array.shape, array.tobytes().decode("latin-1"))
    if isinstance(value, Mapping):
        return "dict", [(_encoded(k, done), _encoded(v, done)) for k, v in value.items()]
    if _CLASSES.get(name := type(value).__name__) is not type(value):
        raise TypeError(f"a checkpoint cannot hold a {name}")
    if isinstance(value, Enum):
        return name, value.name
    if isinstance(value, _COLLECTIONS):
        return name, [_encoded(item, done) for item in value]
    # An object that is shared, as a summary is by the roles of its tensor, is written once.
    if id(value) not in done:
        done[id(value)] = name, {key: _encoded(item, done) for key, item in vars(value).items()}
    return done[id(value)]


def _decoded(data: Any, done: dict[int, Any]) -> Any:
    if not isinstance(data, tuple):
        return data
    name, contents = data
    if name == "array":
        dtype, shape, text = contents
        return np.frombuffer(text.encode("latin-1"), dtype).reshape(shape).copy()[()]
    if name == "dict":
        return {_decoded(key, done): _decoded(item, done) for key, item in contents}
    if (kind := _CLASSES.get(name)) is None:
        raise ValueError(f"the checkpoint holds a {name!r}, which is no part of a student")
    if issubclass(kind, Enum):
        return kind[contents]
    if issubclass(kind, _COLLECTIONS):
        return getattr(kind, "_make", kind)(_decoded(item, done) for item in contents)
    if id(data) not in done:
        fields = {key: _decoded(item, done) for key, item in contents.items()}
        if is_dataclass(kind):
            done[id(data)] = kind(**fields)  # type: ignore[operator]
        else:
            done[id(data)] = object.__new__(kind)
            vars(done[id(data)]).update(fields)
    return done[id(data)]
