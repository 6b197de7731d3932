"""ExecuTorch's quantization settings. Each becomes a `Precision`, or is refused."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import fx

from partitioner.selection import selected
from quantizer import Precision
from tosakit.testing.smallest_scales import Floors, SmallestScales

# The only values of these settings that tosakit's quantizer has.
_FIXED = {
    "is_dynamic": False,
    "act_qmin": -128,
    "act_qmax": 127,
    "weight_qmin": -127,
    "weight_qmax": 127,
}


@dataclass(frozen=True)
class QuantizationConfig:
    precision: Precision
    floors: Floors = field(default_factory=Floors)
    is_qat: bool = False


def _config(
    precision: Precision, floors: Floors, is_qat: bool = False, **settings: Any
) -> QuantizationConfig:
    for name, value in settings.items():
        if name not in _FIXED:
            raise TypeError(f"{name} is not a quantization setting")
        if value != _FIXED[name]:
            raise ValueError(f"{name}={value!r} is not supported: it must be {_FIXED[name]!r}")
    if not all(0 <= floor < math.inf for floor in floors):
        raise ValueError(f"epsilon must be finite and not negative, not {floors.activations}")
    return QuantizationConfig(precision, floors, is_qat)


def get_symmetric_quantization_config(
    is_per_channel: bool = True, *, eps: float | None = None, **settings: Any
) -> QuantizationConfig:
    """8-bit activations and 8-bit weights. Despite the name, only the weights are symmetric."""
    return _config(Precision(8, 8, is_per_channel), Floors(eps or 0, eps or 0), **settings)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True, *, epsilon: float | None = None, **settings: Any
) -> QuantizationConfig:
    """16-bit activations and 8-bit weights. As in ExecuTorch, `epsilon` is for the former only."""
    return _config(Precision(16, 8, is_per_channel), Floors(epsilon or 0), **settings)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, **settings: Any
) -> QuantizationConfig:
    """8-bit activations and 4-bit weights."""
    return _config(Precision(8, 4, is_per_channel), Floors(), **settings)


class TOSAQuantizer:
    """Collects the settings for parts of a model. A part whose setting is None stays in float.

    A tester has its own target, so only `QuantizationPipeline` needs `compile_spec`.
    """

    def __init__(self, compile_spec: Any = None) -> None:
        self.compile_spec = compile_spec
        self.global_config: QuantizationConfig | None = QuantizationConfig(Precision())
        self._io_config: QuantizationConfig | None = None
        self._by_kind: dict[Any, QuantizationConfig | None] = {}
        self._by_name: dict[str, QuantizationConfig | None] = {}

    def set_global(self, quantization_config: QuantizationConfig | None) -> Self:
        self.global_config = _checked(quantization_config)
        return self

    def set_module_type(
        self, module_type: type, quantization_config: QuantizationConfig | None
    ) -> Self:
        self._by_kind[module_type] = _checked(quantization_config)
        return self

    def set_node_target(
        self, node_target: Any, quantization_config: QuantizationConfig | None
    ) -> Self:
        self._by_kind[node_target] = _checked(quantization_config)
        return self

    def set_module_name(
        self, module_name: str, quantization_config: QuantizationConfig | None
    ) -> Self:
        self._by_name[module_name] = _checked(quantization_config)
        return self

    def set_io(self, quantization_config: QuantizationConfig) -> Self:
        """Ports are always quantized, as their operators are. Another width is refused."""
        self._io_config = _checked(quantization_config)
        return self

    def precision(self) -> dict[Any, Precision]:
        """The settings as `compile` takes them. The more particular come later, and win."""
        whole = self.global_config.precision if self.global_config else Precision("float")
        if self._io_config and (self._io_config.precision.bits or 8) != (whole.bits or 8):
            raise ValueError("set_io() cannot give the ports another width than set_global() does")
        parts = {**self._by_kind, **self._by_name}
        return {
            **({} if whole == Precision() else {"": whole}),
            **{key: own.precision if own else Precision("float") for key, own in parts.items()},
        }

    def _configs(self) -> dict[Any, QuantizationConfig | None]:
        return {"": self.global_config, **self._by_kind, **self._by_name}

    @property
    def is_qat(self) -> bool:
        return any(config and config.is_qat for config in self._configs().values())

    def smallest_scales(self, graph: fx.Graph, model: torch.nn.Module) -> SmallestScales:
        floors = {key: own.floors if own else Floors() for key, own in self._configs().items()}
        if set(floors.values()) == {Floors()}:
            return SmallestScales()
        return SmallestScales(
            {node.name: own for key, own in floors.items() for node in selected(graph, key, model)}
        )


def _checked(config: Any) -> QuantizationConfig | None:
    if config is not None and not isinstance(config, QuantizationConfig):
        raise TypeError(
            f"expected a configuration from tosakit.testing, not {type(config).__name__}: "
            "observers and other quantizers' settings are not supported"
        )
    return config
