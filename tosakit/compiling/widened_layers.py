"""Tells a user what a recipe widens and narrows."""

from collections import defaultdict

from quantizer.planning.widening import name_of
from tosa_ref.ir.operators import MOVEMENT, Op
from tosakit.compiling.stages import Finished
from tosakit.runtime.accuracy import Widening


def widened_layers(finished: Finished) -> list[Widening]:
    """What the recipe widens, by the names that the error report uses, in the model's order."""
    parts: dict[str, set[str]] = defaultdict(set)
    by_name: dict[str, set[str]] = defaultdict(set)
    for choice in finished.recipe.widened:
        by_name[choice.name].add(choice.part)
    for node in (node for region in finished.shapes[0].quantized for node in region.source.nodes):
        if name_of(node) in by_name and node.op not in MOVEMENT and node.op != Op.CONST:
            module = node.origins[0].module if node.op != Op.INPUT else ""
            parts[module or name_of(node)] |= by_name[name_of(node)]
    return [_widening(name, wide) for name, wide in parts.items()]


def narrowed_layers(finished: Finished) -> dict[str, int]:
    """The bits of each layer's weights that the recipe narrows, by the same names."""
    bits = finished.recipe.weight_bits
    convs = (conv for region in finished.shapes[0].quantized for conv in region.weights)
    return {
        conv.origins[0].module or name: bits[name]
        for conv in convs
        if (name := name_of(conv)) in bits
    }


def _widening(name: str, parts: set[str]) -> Widening:
    bits = 32 if "sum" in parts else 16 if parts - {"weights"} else 8
    return Widening(name, bits, 16 if "weights" in parts else 8)
