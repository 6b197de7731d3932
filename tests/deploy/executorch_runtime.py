"""ExecuTorch's own runtime, with a test back end in place of Arm's."""

import ctypes
import math
import struct
import subprocess
import traceback
from pathlib import Path

import numpy as np

from tosakit.backends.ethos_u.simulator import execute

_FAST_ARENA_BYTES = 1 << 20  # This is the firmware's to give, so a blob does not have its size.
_CALLBACK = ctypes.CFUNCTYPE(
    ctypes.c_int,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.POINTER(ctypes.c_void_p),
    ctypes.POINTER(ctypes.c_size_t),
)


def blocks_of(blob):
    blocks, at = {}, 0
    while at < len(blob):
        name, size = struct.unpack_from("<16sI", blob, at)
        blocks[name.rstrip(b"\0").decode()] = blob[at + 32 : at + 32 + size]
        at += 32 + size + -size % 16
    return blocks


def run_on_simulator(blob, tensors):
    """Does what ExecuTorch's Ethos-U back end does. Each tensor is an array of its bytes."""
    blocks = blocks_of(blob)
    inputs, outputs = (
        [
            (offset, math.prod(shape) * item_size)
            for *shape, item_size, offset, _ in struct.iter_unpack("<9i", blocks[side][4:])
        ]
        for side in ("inputs", "outputs")
    )
    assert [size for _, size in inputs + outputs] == [tensor.size for tensor in tensors]
    arena = np.full(struct.unpack("<I", blocks["scratch_size"]), 0x5A, np.uint8)
    for (offset, size), tensor in zip(inputs, tensors):
        arena[offset : offset + size] = tensor
    weights = np.frombuffer(blocks["weight_data"], np.uint8)
    execute(blocks["cmd_data"], {0: weights, 1: arena, 2: np.zeros(_FAST_ARENA_BYTES, np.uint8)})
    for (offset, size), tensor in zip(outputs, tensors[len(inputs) :]):
        tensor[:] = arena[offset : offset + size]


class Runtime:
    def __init__(self, folder):
        from executorch import runtime

        self.runtime, self.backend = runtime, run_on_simulator
        home = Path(runtime.__file__).parents[1]
        includes = home / "include", home / "include/executorch/runtime/core/portable_type/c10"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-DC10_USING_CUSTOM_GENERATED_MACROS"]
        command += [*(f"-I{path}" for path in includes), Path(__file__).with_name("backend.cpp")]
        command += [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lexecutorch", "-o", "backend.so"]
        subprocess.run(command, cwd=folder, check=True)
        ctypes.CDLL(str(home / "lib/libexecutorch_kernels_quantized.so"))
        self._library, self._callback = ctypes.CDLL(f"{folder}/backend.so"), _CALLBACK(self._run)
        pointer = ctypes.c_void_p.in_dll(self._library, "run_delegate")
        pointer.value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _run(self, blob, size, count, data, sizes):
        try:
            assert blob % 16 == 0
            held = ((ctypes.c_uint8 * sizes[i]).from_address(data[i]) for i in range(count))
            self.backend(ctypes.string_at(blob, size), [np.ctypeslib.as_array(h) for h in held])
        except Exception:  # An exception cannot pass through C.
            traceback.print_exc()
            return 1
        return 0

    def methods(self, path, backend=run_on_simulator):
        """Every method of a file that passes the runtime's fullest verification."""
        self.backend, checks = backend, self.runtime.Verification.InternalConsistency
        self._program = self.runtime.Runtime.get().load_program(path, verification=checks)
        return {name: self._program.load_method(name) for name in self._program.method_names}
