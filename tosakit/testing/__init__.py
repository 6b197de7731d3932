"""A tester for the whole pipeline, with the interfaces of ExecuTorch's Arm tests."""

from typing import Any

from tosakit.testing import markers
from tosakit.testing.markers import expectedFailureOnFVP, is_option_enabled, parametrize
from tosakit.testing.pipelines import (
    BasePipeline,
    CortexMPipelineINT,
    EthosU55PipelineINT,
    EthosU65PipelineINT,
    EthosU85PipelineINT,
    OpNotSupportedPipeline,
    QuantizationPipeline,
    TosaPipelineFP,
    TosaPipelineINT,
    VgfPipeline,
)
from tosakit.testing.quantization import (
    TOSAQuantizer,
    get_symmetric_a8w4_quantization_config,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from tosakit.testing.specs import (
    MAX_RANK,
    CompileSpec,
    TosaSpecification,
    contiguous_strides,
    get_tosa_compile_spec,
    get_u55_compile_spec,
    get_u65_compile_spec,
    get_u85_compile_spec,
    get_vgf_compile_spec,
)
from tosakit.testing.stage_objects import (
    Export,
    InsertInt32CastsAfterInt64PlaceholdersPass,
    Partition,
    Quantize,
    Serialize,
    StageType,
    ToEdge,
    ToEdgeTransformAndLower,
    ToExecutorch,
)
from tosakit.testing.tester import ArmTester, StageError

# One quantizer serves every target.
ArmQuantizer = EthosUQuantizer = VgfQuantizer = TOSAQuantizer
ArmQuantize = Quantize

__all__ = [
    "MAX_RANK",
    "ArmQuantize",
    "ArmQuantizer",
    "ArmTester",
    "BasePipeline",
    "CompileSpec",
    "CortexMPipelineINT",
    "EthosU55PipelineINT",
    "EthosU65PipelineINT",
    "EthosU85PipelineINT",
    "EthosUQuantizer",
    "Export",
    "InsertInt32CastsAfterInt64PlaceholdersPass",
    "OpNotSupportedPipeline",
    "Partition",
    "QuantizationPipeline",
    "Quantize",
    "Serialize",
    "StageError",
    "StageType",
    "TOSAQuantizer",
    "ToEdge",
    "ToEdgeTransformAndLower",
    "ToExecutorch",
    "TosaPipelineFP",
    "TosaPipelineINT",
    "TosaSpecification",
    "VgfPipeline",
    "VgfQuantizer",
    "contiguous_strides",
    "expectedFailureOnFVP",
    "get_symmetric_a8w4_quantization_config",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
    "get_tosa_compile_spec",
    "get_u55_compile_spec",
    "get_u65_compile_spec",
    "get_u85_compile_spec",
    "get_vgf_compile_spec",
    "is_option_enabled",
    "parametrize",
]


def __getattr__(name: str) -> Any:
    if name in markers.MARKERS:
        return markers.marker_that_excuses_nothing()
    raise AttributeError(f"module 'tosakit.testing' has no attribute {name!r}")
