"""ExecuTorch's quantization settings. Each becomes a `Precision`, or is refused."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from quantizer import Precision

# The only values of these settings that tosakit's quantizer has.
_FIXED = {
    "is_qat": False,
    "is_dynamic": False,
    "act_qmin": -128,
    "act_qmax": 127,
    "weight_qmin": -127,
    "weight_qmax": 127,
}


@dataclass(frozen=True)
class QuantizationConfig:
    precision: Precision
    smallest_scale: float | None = None
    """A floor for the scales. None is ever raised to it, so a model that needs that is refused."""


def _config(
    bits: Literal[8, 16],
    weight_bits: Literal[4, 8],
    per_channel: bool,
    smallest_scale: float | None,
    settings: dict[str, Any],
) -> QuantizationConfig:
    for name, value in settings.items():
        if name not in _FIXED:
            raise TypeError(f"{name} is not a quantization setting")
        if value != _FIXED[name]:
            raise ValueError(f"{name}={value!r} is not supported: it must be {_FIXED[name]!r}")
    return QuantizationConfig(Precision(bits, weight_bits, per_channel), smallest_scale)


def get_symmetric_quantization_config(
    is_per_channel: bool = True, *, eps: float | None = None, **settings: Any
) -> QuantizationConfig:
    """8-bit activations and 8-bit weights. Despite the name, only the weights are symmetric."""
    return _config(8, 8, is_per_channel, eps, settings)


def get_symmetric_a16w8_quantization_config(
    is_per_channel: bool = True, *, epsilon: float | None = None, **settings: Any
) -> QuantizationConfig:
    """16-bit activations and 8-bit weights."""
    return _config(16, 8, is_per_channel, epsilon, settings)


def get_symmetric_a8w4_quantization_config(
    is_per_channel: bool = True, **settings: Any
) -> QuantizationConfig:
    """8-bit activations and 4-bit weights."""
    return _config(8, 4, is_per_channel, None, settings)


class TOSAQuantizer:
    """Collects the settings for parts of a model. A part whose setting is None stays in float.

    The target is always the tester's, so `compile_spec` is not needed.
    """

    def __init__(self, compile_spec: object = None) -> None:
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

    @property
    def smallest_scale(self) -> float:
        configs = (self.global_config, *self._by_kind.values(), *self._by_name.values())
        return max(((config.smallest_scale or 0) for config in configs if config), default=0)


def _checked(config: Any) -> QuantizationConfig | None:
    if config is not None and not isinstance(config, QuantizationConfig):
        raise TypeError(
            f"expected a configuration from tosakit.testing, not {type(config).__name__}: "
            "observers and other quantizers' settings are not supported"
        )
    return config
