"""ExecuTorch's `epsilon`: a scale that calibration makes smaller than it is raised to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx

from lowering.frontend.torch_private import packet_of, quantized_decomposed

quantized = quantized_decomposed()


class Floors(NamedTuple):
    """The smallest scales that an operator's tensors may have."""

    activations: float = 0.0
    weights: float = 0.0


@dataclass(frozen=True)
class SmallestScales:
    by_operator: Mapping[str, Floors] = field(default_factory=dict)
    """By the name of each node."""

    def of_tensor(self, node: fx.Node) -> float:
        """A tensor's scale must suit the operator that makes it, and all that read it."""
        return max(self._floors(own).activations for own in (node, *_readers(node)))

    def of_weights(self, layer: fx.Node) -> float:
        return self._floors(layer).weights

    def _floors(self, node: fx.Node) -> Floors:
        return self.by_operator.get(node.name, Floors())

    def raise_scales_in(self, module: fx.GraphModule) -> bool:
        """Edit a quantized graph, and return whether any of its scales was too small."""
        raised = False
        for node in module.graph.nodes:
            source: Any = node.args[0] if node.args else None
            if packet_of(node) in (quantized.quantize_per_tensor, quantized.quantize_per_channel):
                while _only_rounds(source):
                    source = source.args[0]
                raised |= _raise_activations(module, node, self.of_tensor(source))
            elif packet_of(node) == quantized.dequantize_per_channel and source.op == "get_attr":
                raised |= _raise_weights(module, node, max(map(self.of_weights, node.users)))
        if raised:
            module.recompile()
        return raised


def _only_rounds(node: fx.Node) -> bool:
    return getattr(node.target, "namespace", None) == "quantized_decomposed"


def _readers(node: fx.Node) -> Iterator[fx.Node]:
    for user in node.users:
        yield from _readers(user) if _only_rounds(user) else (user,)


def _raise_activations(module: fx.GraphModule, quantize: Any, floor: float) -> bool:
    """The zero point stays, so the range only grows."""
    scale = quantize.args[1]
    if isinstance(scale, fx.Node):
        scales = module.get_buffer(str(scale.target))
        too_small = bool((scales < floor).any())
        scales.clamp_(min=floor)
        return too_small
    for node in (quantize, *quantize.users):
        node.update_arg(1, max(scale, floor))
    return bool(scale < floor)


def _raise_weights(module: fx.GraphModule, dequantize: Any, floor: float) -> bool:
    levels, scales = (module.get_buffer(node.target) for node in dequantize.args[:2])
    if not (scales < floor).any():
        return False
    by_output = levels.movedim(dequantize.args[3], -1)
    by_output.copy_((by_output * (scales / floor).clamp(max=1)).round())
    scales.clamp_(min=floor)
    return True
