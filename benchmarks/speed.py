"""Times one model beside eager PyTorch and ONNX Runtime, and prints the figures as JSON.

The rivals take turns in one process, and each figure is the least CPU time of many calls.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn

import tosa_ref
import tosakit
from benchmarks import models

# There are at least this many rounds, and more for as long as these seconds last.
ROUNDS, SECONDS = 10, 1
TARGETS = {"float": "TOSA-1.0+FP", "int8": "TOSA-1.0+INT", "int16": "TOSA-1.0+INT+int16"}
# ONNX Runtime quantizes every operator or only the products. Its better figure counts.
ONNX_OPERATORS = {"onnx_all": None, "onnx_products": ["Conv", "MatMul", "Gemm"]}


def _random_workload(model, *shape):
    batches = [(torch.randn(shape),) for _ in range(4)]
    return models.Workload(model.eval(), batches[0], batches, [])


def keyword_spotting():
    """The depthwise separable network of MLPerf Tiny's size, with random weights."""
    layers = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.ReLU()]
    for _ in range(4):
        layers += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 1), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12)]
    return _random_workload(nn.Sequential(*layers), 1, 1, 49, 10)


def convnext_blocks():
    """Three blocks of a 7x7 depthwise convolution and a GELU, with random weights."""
    layers = []
    for _ in range(3):
        layers += [nn.Conv2d(96, 96, 7, padding=3, groups=96), nn.Conv2d(96, 384, 1)]
        layers += [nn.GELU(), nn.Conv2d(384, 96, 1)]
    return _random_workload(nn.Sequential(*layers), 1, 96, 56, 56)


def resnet18_batch32():
    model, _, calibration, _ = models.build("resnet18")
    batch = (torch.cat([x for (x,) in calibration] * 2),)
    return models.Workload(model, batch, [batch], [])


WORKLOADS = models.MODELS | {
    f.__name__: f for f in (keyword_spotting, convnext_blocks, resnet18_batch32)
}


class Batches(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def arrays_of(batch):
    return [tensor.numpy() for tensor in batch]


def onnx_runtime_int8(model, example, calibration, operators):
    """The model with static per-channel quantization on one thread, as a function of arrays."""
    names = [f"input_{index}" for index in range(len(example))]

    with tempfile.TemporaryDirectory() as folder:
        real, integer = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, example, real, input_names=names, verbose=False)
        # Unsigned activations are what its x86 kernels take without a conversion.
        quantization.quantize_static(
            real,
            integer,
            Batches(dict(zip(names, arrays_of(batch))) for batch in calibration),
            op_types_to_quantize=operators,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(integer, options)
    return lambda arrays: session.run(None, dict(zip(names, arrays)))[0]


def least_milliseconds(rivals, clock=time.thread_time):
    """Each function runs twice in each round, so that its weights can be in the cache."""
    times = {name: [] for name in rivals}
    rounds, end = 0, clock() + SECONDS
    while rounds < ROUNDS or clock() < end:
        rounds += 1
        for name, function in rivals.items():
            for _ in range(2):
                start = clock()
                function()
                times[name].append(1000 * (clock() - start))
    return {name: min(values) for name, values in times.items()}


@torch.no_grad()
def measure(name):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, example, calibration, held_out = WORKLOADS[name]()
    programs = {
        kind: tosakit.compile(model, example, target, calibration=calibration[:2], min_sqnr=None)
        for kind, target in TARGETS.items()
    }
    # Which layers are widened depends on the data, so the default program gets every call.
    programs["default"] = tosakit.compile(model, example, TARGETS["int8"], calibration=calibration)
    int8 = programs["int8"]
    file, (arrays,) = tosa_ref.load(int8.delegates[0].tosa), int8.delegate_inputs(*example)
    file.threads = 1
    sessions = {
        kind: onnx_runtime_int8(model, example, calibration, operators)
        for kind, operators in ONNX_OPERATORS.items()
    }
    operands = arrays_of(example)
    figures = least_milliseconds(
        {
            "eager": lambda: model(*example),
            **{kind: lambda run=run: run(operands) for kind, run in sessions.items()},
            "bare_file": lambda: file.run(arrays),
            **{kind: lambda p=program: p(*example) for kind, program in programs.items()},
        }
    )

    figures["onnx_runtime"] = min(figures[kind] for kind in sessions)
    if held_out:
        expected = [model(*batch) for batch in held_out]
        scores = (
            models.score(name, expected, [torch.tensor(run(arrays_of(x))) for x in held_out])
            for run in sessions.values()
        )
        figures |= max(scores, key=lambda score: score["sqnr_db"])

    def on_threads(count):
        torch.set_num_threads(count)
        int8(*example)

    rivals = {count: lambda count=count: on_threads(count) for count in (1, 2)}
    elapsed = least_milliseconds(rivals, time.perf_counter)
    return figures | {
        "over_onnx_runtime": figures["int8"] / figures["onnx_runtime"],
        "over_eager": figures["float"] / figures["eager"],
        "over_int8": figures["int16"] / figures["int8"],
        "default_over_int8": figures["default"] / figures["int8"],
        "second_thread": elapsed[1] / elapsed[2],
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
