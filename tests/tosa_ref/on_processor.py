"""What an emulated processor runs: `python -m tests.tosa_ref.on_processor FOLDER PYTEST_ARGUMENTS`.

It leaves a network's results in the folder, and the assembly of the kernels that multiply.
"""

import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.tosa_ref.building import model_of, random_inputs, random_values, tensor
from tosa_ref import DType, const, make
from tosa_ref.interpreter.native import calling, machine

I8, I32 = DType.INT8, DType.INT32


def network_results():
    """The bytes of each layer of an inverted residual block, with pooling and a mean after it."""
    rng = np.random.default_rng(0)

    def layer(op, x, shape, channels, shift):
        pad = (shape[1] // 2,) * 4
        operands = (x, const(random_values(rng, I8, shape), I8), const([99] * channels, I32))
        sums = make(op, *operands, pad=pad, stride=(1, 1), dilation=(1, 1), input_zp=-3)
        factors = {"multiplier": rng.integers(2**30, 2**31, channels), "shift": [shift] * channels}
        return make("RESCALE", sums, **factors, out_type=I8, output_zp=-3, per_channel=True)

    x = make("TRANSPOSE", tensor(I8, 1, 3, 12, 12), perms=(0, 2, 3, 1))
    stem = layer("CONV2D", x, (32, 3, 3, 3), 32, 40)
    wide = make("TABLE", layer("CONV2D", stem, (96, 1, 1, 32), 96, 40), table=np.r_[127:-129:-1])
    mixed = layer("DEPTHWISE_CONV2D", wide, (3, 3, 96, 1), 96, 39)
    narrow = layer("CONV2D", mixed, (32, 1, 1, 96), 32, 41)
    y = make("ADD", *(make("CAST", x, out_type=I32) for x in (stem, narrow)))
    window = {"kernel": (2, 2), "stride": (2, 2), "pad": (0,) * 4}
    pooled = [make(op, mixed, **window) for op in ("MAX_POOL2D", "AVG_POOL2D")]
    model = model_of(stem, wide, mixed, *pooled, make("REDUCE_SUM", y, axis=3))
    return b"".join(y.tobytes() for y in model.run(random_inputs(model.inputs)).values())


def main(folder, *arguments):
    with mock.patch.object(calling, "compile_function", wraps=calling.compile_function) as compiler:
        Path(folder, "results").write_bytes(network_results())
    functions = [call.args[0] for call in compiler.call_args_list]
    products = [function for function in functions if function.name.startswith("multiply")]
    Path(folder, "kernels.s").write_text("".join(map(machine.assembly, products)))
    return pytest.main(list(arguments))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
