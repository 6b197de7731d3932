"""Measures ExecuTorch's Arm backend on one model and target. It runs in a venv of its own."""

import json
import sys
import time

import torch
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from benchmarks import models


def measure(name, target):
    torch.set_num_threads(1)
    model, example, calibration, held_out = models.build(name)
    spec, figures = TosaCompileSpec(target), {}
    torch.export.export(model, example)  # The first export pays for imports.
    start = time.process_time()
    exported = torch.export.export(model, example)
    if "INT" in target:
        quantizer = TOSAQuantizer(spec)
        quantizer.set_global(get_symmetric_quantization_config())
        observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
        with torch.no_grad():
            for batch in calibration:
                observed(*batch)
        quantized = convert_pt2e(observed)
        exported = torch.export.export(quantized, example)
    config = EdgeCompileConfig(_check_ir_validity=False)
    to_edge_transform_and_lower(
        exported, partitioner=[TOSAPartitioner(spec)], compile_config=config
    )
    figures["compile"] = time.process_time() - start
    if "INT" in target:
        with torch.no_grad():
            outputs = ([module(*batch) for batch in held_out] for module in (model, quantized))
            figures |= models.score(name, *outputs)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
