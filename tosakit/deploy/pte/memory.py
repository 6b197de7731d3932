"""The memory that ExecuTorch needs to run a .pte."""

from collections.abc import Iterator, Mapping

from tosakit.deploy import MemoryUse
from tosakit.deploy.pte.reading import planned_bytes
from tosakit.deploy.repeats import repeated_bytes, repeats_row
from tosakit.runtime.contents import Contents


def memory_needed(pte: bytes, methods: Mapping[str, Contents]) -> Iterator[MemoryUse]:
    builds = (m.build_of(index) for m in methods.values() for index in range(len(m.builds)))
    codes = [code for build in builds if (code := build.for_firmware())]
    arena = max((code.arena_bytes for code in codes), default=0)
    fast = max((code.fast_arena_bytes for code in codes), default=0)
    for name, size in zip(methods, planned_bytes(pte)):
        yield MemoryUse("planned memory", size, f"for the method {name!r}")
    yield MemoryUse("NPU arena", arena, "which the back end takes from the temporary allocator")
    yield MemoryUse("NPU fast arena", fast, "in ethosu_fast_scratch")
    yield repeats_row(repeated_bytes(methods.values()))
