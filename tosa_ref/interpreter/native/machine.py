"""This processor's vector instructions, and the LLVM compiler that targets them."""

import ctypes
import os
import sys
from pathlib import Path

from llvmlite import binding, ir
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

binding.initialize_native_target()
binding.initialize_native_asmprinter()


def _has_i8mm() -> bool:
    """Whether an Arm processor multiplies matrices of bytes. Neither LLVM nor NumPy tells."""
    if sys.platform == "darwin":
        present = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(present))
        answer = (ctypes.byref(present), ctypes.byref(size))
        name, new_value = b"hw.optional.arm.FEAT_I8MM", (None, ctypes.c_size_t(0))
        return not ctypes.CDLL(None).sysctlbyname(name, *answer, *new_value) and bool(present)
    try:
        return b"i8mm" in Path("/proc/cpuinfo").read_bytes().split()
    except OSError:
        return False


_DISABLED = tuple(os.environ.get("TOSA_REF_DISABLE_CPU_FEATURES", "").replace(",", " ").split())
try:
    _HOST = binding.get_host_cpu_features()
except RuntimeError:
    # Where LLVM cannot list the features, as on macOS with Arm, the processor's name implies them.
    _HOST = {}
# LLVM's list for Arm lacks the dot product. NumPy asks each operating system in its own way.
if __cpu_features__.get("ASIMD"):
    _HOST = {**_HOST, "neon": True, "dotprod": __cpu_features__["ASIMDDP"], "i8mm": _has_i8mm()}
FEATURES = frozenset(name for name, on in _HOST.items() if on and not name.startswith(_DISABLED))

LANES = 16 if "avx512bw" in FEATURES else 8 if "avx2" in FEATURES else 4
"""How many 32-bit values a vector register holds."""
REGISTERS = 16 if "sse2" in FEATURES and LANES < 16 else 32
"""How many vector registers there are."""

# A feature turns on those that it builds on, so the ones to turn off come last.
_MACHINE = binding.Target.from_default_triple().create_target_machine(
    cpu=binding.get_host_cpu_name(),
    features=",".join([*(f"+{f}" for f in FEATURES), *(f"-{f}" for f in _HOST.keys() - FEATURES)]),
    jit=True,
)
_ENGINE = binding.create_mcjit_compiler(binding.parse_assembly(""), _MACHINE)


def _optimized(function: ir.Function) -> binding.ModuleRef:
    module = binding.parse_assembly(str(function.module))
    module.triple, module.data_layout = _MACHINE.triple, str(_MACHINE.target_data)
    module.verify()
    # Kernels spell out their vectors, so they need only tidying, which takes a few milliseconds.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, binding.create_pass_builder(_MACHINE, binding.PipelineTuningOptions()))
    return module


def assembly(function: ir.Function) -> str:
    """The instructions that `compile_function` makes, as text."""
    return str(_MACHINE.emit_assembly(_optimized(function)))


def compile_function(function: ir.Function) -> int:
    """The address of a function's machine code, which lasts as long as the process."""
    _ENGINE.add_module(_optimized(function))
    _ENGINE.finalize_object()
    return int(_ENGINE.get_function_address(function.name))
