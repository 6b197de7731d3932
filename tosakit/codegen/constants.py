"""The read-only arrays of a C file."""

import numpy as np

from tosa_ref import Array
from tosa_ref.alignment import round_up
from tosakit.codegen.syntax import literal

_VALUES_PER_LINE = 24
_ALIGNMENT = 4


class Constants:
    """Collects arrays for any number of graphs, and stores equal ones once."""

    def __init__(self, prefix: str, for_several_shapes: bool = False) -> None:
        self.for_several_shapes = for_several_shapes
        """Whether weights must be packed in one order, even where a shape is faster in another."""
        self._prefix = prefix
        self._names: dict[tuple[str, bytes], str] = {}
        self.size_bytes = 0

    def add(self, array: Array, role: str = "constant") -> str:
        """The C name of an array with these elements. A bool is stored as an int8."""
        array = array.astype(np.int8) if array.dtype == np.bool_ else array
        # C has no empty arrays.
        key = array.dtype.name, array.tobytes() or bytes(array.itemsize)
        if key not in self._names:
            self.size_bytes += round_up(len(key[1]), _ALIGNMENT)
        return self._names.setdefault(key, f"{self._prefix}_{role}_{len(self._names)}")

    @property
    def source(self) -> str:
        """The definitions of the arrays that have been added so far."""
        lines = []
        for (dtype, data), name in self._names.items():
            values = np.frombuffer(data, dtype)
            type_ = "float" if dtype == "float32" else f"{dtype}_t"
            lines.append(f"static const {type_} {name}[{len(values)}] TK_ALIGNED = {{")
            lines += [_initializer(values), "};"]
        return "\n".join([*lines, ""])


def _initializer(values: Array) -> str:
    """Weights are millions of a few values, so each distinct one is spelled only once."""
    bits = values.view(f"u{values.itemsize}")  # As bits, zero differs from minus zero.
    if values.itemsize == 1:  # Bytes need no sorting to find their texts.
        distinct, places = np.arange(256, dtype=np.uint8), bits
    else:
        distinct, places = np.unique(bits, return_inverse=True)
    texts = [f"{literal(value)}," for value in distinct.view(values.dtype).tolist()]
    cells = np.zeros(round_up(len(values), _VALUES_PER_LINE), f"S{max(map(len, texts))}")
    cells[: len(values)] = np.array(texts, cells.dtype).take(places)
    rows = cells.view(f"S{cells.itemsize * _VALUES_PER_LINE}").tolist()
    return (b"    " + b"\n    ".join(rows)).translate(None, b"\0").decode()
