"""ExecuTorch's stage objects, which carry the options of the tester's stages."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from tosakit.testing.quantization import QuantizationConfig, TOSAQuantizer


class StageType(StrEnum):
    INITIAL_MODEL = auto()
    QUANTIZE = auto()
    EXPORT = auto()
    TO_EDGE = auto()
    PARTITION = auto()
    TO_EDGE_TRANSFORM_AND_LOWER = auto()
    TO_EXECUTORCH = auto()
    SERIALIZE = auto()


def refuse(option: str, value: object, reason: str) -> None:
    """Raise if an option that cannot be honoured was given."""
    if value:
        raise ValueError(f"{option} is not supported: {reason}")


def refuse_dynamic_shapes(dynamic_shapes: object) -> None:
    refuse("dynamic_shapes", dynamic_shapes, "TOSA needs static shapes, so test each size")


def refuse_partitioners(partitioners: object) -> None:
    refuse("a partitioner", partitioners, "the compile spec decides what is delegated")


class Quantize:
    """`fold_quantize` only chooses how a graph stores its weights, so it changes no result."""

    def __init__(
        self,
        quantizer: TOSAQuantizer | None = None,
        quantization_config: QuantizationConfig | None = None,
        calibrate: bool = True,
        calibration_samples: Iterable[Any] | None = None,
        is_qat: bool = False,
        set_global: bool = True,
        fold_quantize: bool = True,
    ) -> None:
        refuse("calibrate=False", not calibrate, "scales come from calibration")
        self.quantizer = quantizer or TOSAQuantizer()
        if not isinstance(self.quantizer, TOSAQuantizer):
            kind = type(quantizer).__name__
            raise TypeError(f"expected a quantizer from tosakit.testing, not {kind}")
        if quantization_config is not None and set_global:
            self.quantizer.set_global(quantization_config)
        self.calibration_samples, self.is_qat = calibration_samples, is_qat


class Export:
    def __init__(self, dynamic_shapes: object = None) -> None:
        refuse_dynamic_shapes(dynamic_shapes)


@dataclass(frozen=True)
class ToEdge:
    edge_compile_config: object = None
    """ExecuTorch's own checks and memory formats, which change no result."""


class Partition:
    def __init__(self, partitioner: object = None) -> None:
        refuse_partitioners(partitioner)


class ToEdgeTransformAndLower:
    def __init__(self, partitioners: object = None, edge_compile_config: object = None) -> None:
        refuse_partitioners(partitioners)


class ToExecutorch:
    def __init__(self, config: object = None) -> None:
        refuse("config", config, "no ExecuTorch pass runs here")


@dataclass(frozen=True)
class Serialize:
    runner_util: object = None
    timeout: float | None = None
    """These two are for Arm's board simulator, which is not used."""


class InsertInt32CastsAfterInt64PlaceholdersPass:
    """The one transform pass that is taken, since the compiler always narrows int64 inputs."""


def require_stage(stage: object, kind: type) -> None:
    if stage is not None and not isinstance(stage, kind):
        raise TypeError(
            f"expected a {kind.__name__} from tosakit.testing, not {type(stage).__name__}"
        )
