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
            texts = list(map(literal, np.frombuffer(data, dtype).tolist()))
            type_ = "float" if dtype == "float32" else f"{dtype}_t"
            lines.append(f"static const {type_} {name}[{len(texts)}] TK_ALIGNED = {{")
            for start in range(0, len(texts), _VALUES_PER_LINE):
                lines.append("    " + ",".join(texts[start : start + _VALUES_PER_LINE]) + ",")
            lines.append("};")
        return "\n".join([*lines, ""])
