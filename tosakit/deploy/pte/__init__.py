"""ExecuTorch's .pte files, for its Ethos-U and VGF back ends."""

import os
from collections.abc import Iterator
from importlib.util import find_spec

from tosakit.deploy import DeployError, MemoryUse
from tosakit.deploy.files import write_file
from tosakit.deploy.methods import host_operators, methods_of, verified
from tosakit.deploy.plan import make_plan
from tosakit.deploy.pte import direct
from tosakit.deploy.pte.blobs import blobs_of
from tosakit.deploy.pte.memory import memory_needed
from tosakit.deploy.pte.splicing import Splicer
from tosakit.runtime.contents import Contents


def write(program: Contents, path: str | os.PathLike[str]) -> Iterator[MemoryUse]:
    """Returns the memory that it needs to run, which is counted only if it is read."""
    methods = methods_of(program)
    for method in methods.values():
        _require_real_ports(method)
    on_host = [line for method in methods.values() for line in host_operators(method)]
    if on_host and find_spec("executorch") is None:
        raise DeployError(
            "a .pte with operators on the host needs ExecuTorch: pip install "
            f"'tosakit[executorch]'. The first is {on_host[0]}"
        )
    methods = verified(methods)
    splicer = Splicer()
    blobs = splicer.stand_ins({name: blobs_of(method) for name, method in methods.items()})
    if on_host:
        from tosakit.deploy.pte import exported

        data = exported.serialize(methods, blobs)
    else:
        data = direct.serialize(make_plan(methods, own_types=True), blobs)
    write_file(path, splicer.completed(data))
    return memory_needed(data, methods)


def _require_real_ports(method: Contents) -> None:
    for delegate in method.delegates:
        for port in (*delegate.inputs, *delegate.outputs):
            if port.host_dtype.is_complex:
                raise DeployError(
                    f"a .pte cannot pass {port.name!r}, which is {port.host_dtype}, to or from a "
                    "delegate: have the model take and give its real and imaginary parts"
                )
