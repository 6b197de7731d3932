"""The memory that ExecuTorch needs to run a .pte."""

from collections.abc import Mapping

from flatbuffers import encode, number_types, packer
from flatbuffers.table import Table

from tosakit.deploy import MemoryUse
from tosakit.runtime.contents import Contents

# Where a FlatBuffer's vtable lists `Program.execution_plan` and its `non_const_buffer_sizes`.
_PLANS_SLOT, _SIZES_SLOT = 6, 20


def memory_needed(pte: bytes, methods: Mapping[str, Contents]) -> list[MemoryUse]:
    builds = (m.build_of(index) for m in methods.values() for index in range(len(m.builds)))
    codes = [code for build in builds if (code := build.for_firmware())]
    arena = max((code.arena_bytes for code in codes), default=0)
    fast = max((code.fast_arena_bytes for code in codes), default=0)
    return [
        *(
            MemoryUse("planned memory", size, f"for the method {name!r}")
            for name, size in zip(methods, _planned_bytes(pte))
        ),
        MemoryUse("NPU arena", arena, "which the back end takes from the temporary allocator"),
        MemoryUse("NPU fast arena", fast, "in ethosu_fast_scratch"),
    ]


def _planned_bytes(pte: bytes) -> list[int]:
    """For each method. It is read from the file, since ExecuTorch itself may have planned it."""
    program = Table(pte, encode.Get(packer.uoffset, pte, 0))
    plans, sizes = program.Offset(_PLANS_SLOT), []
    for index in range(program.VectorLen(plans)):
        plan = Table(pte, program.Indirect(program.Vector(plans) + 4 * index))
        memories = plan.GetVectorAsNumpy(number_types.Int64Flags, plan.Offset(_SIZES_SLOT))
        sizes.append(int(memories.sum()))
    return sizes
