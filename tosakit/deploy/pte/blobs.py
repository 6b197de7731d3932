"""What ExecuTorch's back ends are given for each delegate."""

from typing import NamedTuple

from tosakit.deploy import DeployError, vgf
from tosakit.runtime.contents import Contents


class Blob(NamedTuple):
    backend: str
    """The name under which the back end is registered in the runtime."""
    data: bytes | memoryview


def blobs_of(method: Contents) -> list[Blob]:
    """A device with a compiler of its own packs its builds. Plain TOSA goes to Vulkan."""
    blobs = []
    for index, (delegate, target) in enumerate(zip(method.delegates, method.delegate_targets)):
        # Vulkan is no stand-in for a named device that shares a program with another.
        is_plain = not (method.target.companion and str(target.backend))
        if target.backend.is_processor:
            raise DeployError(
                f"a .pte cannot hold code for {target}: write C, or compile for an NPU alone, "
                "which leaves what it lacks to ExecuTorch's own kernels"
            )
        if method.builds[index] is None and is_plain:
            vgf.require_convertible(delegate, target)
            blobs.append(Blob("VgfBackend", vgf.convert(delegate.tosa)))
        elif packed := method.build_of(index).for_executorch():
            blobs.append(Blob(*packed))
        else:
            raise DeployError(f"ExecuTorch has no back end that we know of for {target}")
    return blobs
