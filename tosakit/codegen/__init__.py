"""Turns a TOSA graph into C99, for a Cortex-M or any other processor.

A C file is `preamble()`, then `Constants.source`, then the `source` of each graph:

    constants = Constants("net")
    code = generate(graph, "net", constants)
    text = preamble() + constants.source + code.source

`static int net_run(uint8_t *arena)` takes `arena_bytes` bytes, aligned to 16. It gives 0, or 1 if
an index was out of range. Tensors lie in the arena in C order. A bool or an int4 takes one byte,
and an int48 takes eight. A run may overwrite its inputs, and an output may take an input's place.

The code has no state of its own. A TOSA variable lies in the arena too, at the offset that
`Generated.variables` gives for its name, where no other tensor ever does. The caller gives it its
initial value, and must keep those bytes from one run to the next.
"""

from tosakit.codegen.constants import Constants
from tosakit.codegen.generator import Generated, generate
from tosakit.codegen.prelude import preamble
from tosakit.codegen.support import objection

__all__ = ["Constants", "Generated", "generate", "objection", "preamble"]
