"""What ExecuTorch's back ends are given for each delegate."""

from typing import NamedTuple

from tosakit.deploy import DeployError, vgf
from tosakit.runtime.contents import Contents


class Blob(NamedTuple):
    backend: str
    """The name under which the back end is registered in the runtime."""
    data: bytes


def blobs_of(method: Contents) -> list[Blob]:
    """A device with a compiler of its own packs its builds. Plain TOSA goes to Vulkan."""
    if not method.builds:
        vgf.require_convertible(method)
        return [Blob("VgfBackend", vgf.convert(delegate.tosa)) for delegate in method.delegates]
    blobs = []
    for build in method.builds:
        if not hasattr(build, "for_executorch"):
            raise DeployError(f"ExecuTorch has no back end that we know of for {method.target}")
        blobs.append(Blob(*build.for_executorch()))
    return blobs
