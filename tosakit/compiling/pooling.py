"""Makes one calibration serve a model's example and all of its variants."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import fx

from quantizer.sharing import Pool, share_float_weights, state_grids
from tosa_ref import Node
from tosakit.compiling.compilation import Compilation, Part


@contextmanager
def sharing_statistics(job: Compilation) -> Iterator[None]:
    """The calls that are made inside count for every shape. Afterwards each state has one grid."""
    if not job.variants:
        yield
        return
    parts = [(part, _state_nodes(member, part)) for member in job.family for part in member.parts]
    share_float_weights(part.graph for part, _ in parts)
    pool = Pool()
    for part, _ in parts:
        pool.join(part.graph, part.statistics, {node: host.name for node, host in _ports(part)})
    yield
    pool.spread()
    grids = state_grids(((part.graph, part.statistics, state) for part, state in parts), job.target)
    for part, state in parts:
        shared = {node: grids[name] for node, name in state.items() if name in grids}
        part.quantizer.shared.state = shared


def _ports(part: Part) -> list[tuple[Node, fx.Node]]:
    region, graph = part.region, part.graph
    return list(zip((*graph.inputs, *graph.outputs), (*region.inputs, *region.outputs)))


def _state_nodes(job: Compilation, part: Part) -> dict[Node, str]:
    """The inputs and outputs of a region that hold state, with that state's name."""
    captured, signature = job.captured, job.captured.signature
    before = captured.placeholders[len(signature.tensors) :]
    after = captured.results[signature.out_spec.num_leaves :]
    names = dict(zip(after, signature.state)) | dict(zip(before, signature.state))
    return {node: names[host] for node, host in _ports(part) if host in names}
