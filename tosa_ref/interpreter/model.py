"""A verified file, ready to run."""

from collections.abc import Container, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tosa_ref.errors import TosaError
from tosa_ref.interpreter.executor import CustomKernels, Executor
from tosa_ref.ir.dtypes import NOT_IN_NUMPY, Array, DType
from tosa_ref.ir.nodes import Graph, Node, TensorType
from tosa_ref.ir.operators import CONSTANTS, Op
from tosa_ref.ir.text import all_graphs, describe, printable
from tosa_ref.limits import DEFAULT_LIMITS, Limits
from tosa_ref.spec.target import Target
from tosa_ref.spec.verifier import nesting, requirements, verify
from tosa_ref.wire.reader import File, read
from tosa_ref.wire.source import Source

# Added to the count of input elements, so that a model with tiny inputs may still do some work.
_EXTRA_INPUT_ELEMENTS = 256


class Trace(NamedTuple):
    """A run's outputs, its tensors by name, and the seconds that each operator took in all."""

    outputs: dict[str, Array]
    tensors: dict[str, Array]
    seconds: dict[Node, float]


def load(
    source: Source,
    *,
    limits: Limits = DEFAULT_LIMITS,
    custom: CustomKernels | None = None,
    level: str = "8k",
    target: Target | str | None = None,
) -> "Model":
    """Read and verify a file. A buffer is used in place, not copied.

    The file may use any profile and extension within `level`, "8k" or "none", unless a `target`
    narrows them and gives its own level.
    """
    file = read(source, limits=limits, level=Target.parse(target).level if target else level)
    if file.fault:
        raise TosaError(file.fault.message)
    if target:
        verify(file.graph, target)
    return Model(file, limits, custom)


class Model:
    """Takes and gives arrays by tensor name. bf16 and fp8 results are given as float32."""

    def __init__(self, file: File, limits: Limits, custom: CustomKernels | None) -> None:
        self.graph, self.version = file.graph, file.version
        _check_limits(self.graph, limits)
        self.inputs = {node.name: node.type for node in self.graph.inputs}
        self.outputs = {
            name: node.type for name, node in zip(self.graph.output_names, self.graph.outputs)
        }
        # An array of the NumPy type that holds an int4, say, may still have values outside it.
        self._exact_inputs = [
            (name, dtype.numpy if dtype.bits == 8 * dtype.numpy.itemsize else None, shape)
            for name, (dtype, shape) in self.inputs.items()
        ]
        self._results_need_no_conversion = not self.graph.unsigned and not any(
            node.dtype in NOT_IN_NUMPY for node in self.graph.outputs
        )
        # A real model's work grows with its weights times its inputs, so that much is allowed.
        # The limit then stops only a small file that asks for far more, such as an endless loop.
        input_elements = sum(node.size for node in self.graph.inputs)
        work = limits.work + file.size * (_EXTRA_INPUT_ELEMENTS + input_elements)
        self._executor = Executor(
            self.graph, version=self.version, limits=limits, custom=custom, work=work
        )

    @property
    def variables(self) -> dict[str, Array]:
        """The state between runs, which the caller may read and change."""
        return self._executor.variables

    @variables.setter
    def variables(self, values: dict[str, Array]) -> None:
        self._executor.variables = values

    @property
    def threads(self) -> int:
        """The most threads that compiled kernels use: at first OMP_NUM_THREADS, or all cores."""
        return self._executor.threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._executor.threads = count

    @property
    def requirements(self) -> Target:
        """The target with the fewest profiles and extensions that can run this model."""
        return requirements(self.graph, self.version)

    def reset(self) -> None:
        """Give each variable its initial value."""
        self._executor.reset()

    def run(self, inputs: Mapping[str, ArrayLike] = {}) -> dict[str, Array]:
        arguments = self._unconverted(inputs) or self._arguments(inputs)
        values = self._executor.run(arguments)
        if self._results_need_no_conversion and self._executor.gives_new_arrays:
            return dict(zip(self.graph.output_names, values))
        return self._results(values, arguments)

    def trace(
        self, inputs: Mapping[str, ArrayLike] = {}, keep: Container[str] | None = None
    ) -> Trace:
        """Run one operator at a time, keeping the entry block's tensors, or those in `keep`."""
        tensors: dict[str, Array] = {}
        seconds: dict[Node, float] = {}

        def observe(node: Node, value: Array) -> None:
            if node.name and node in self.graph.users and (keep is None or node.name in keep):
                tensors[node.name] = self._result(node.name, node.dtype, value)

        def clock(node: Node, elapsed: float) -> None:
            if node.op not in (*CONSTANTS, Op.RESULT):
                seconds[node] = seconds.get(node, 0) + elapsed

        arguments = self._arguments(inputs)
        values = self._executor.run(arguments, observe, clock)
        return Trace(self._results(values, arguments), tensors, seconds)

    def _unconverted(self, inputs: Mapping[str, ArrayLike]) -> list[Array] | None:
        """The inputs in order, if a quick look shows that none needs converting or refusing."""
        if type(inputs) is not dict or len(inputs) != len(self._exact_inputs):
            return None
        arrays = []
        for name, dtype, shape in self._exact_inputs:
            x = inputs.get(name)
            if type(x) is not np.ndarray or x.dtype is not dtype or x.shape != shape:
                return None
            arrays.append(x)
        return arrays

    def _arguments(self, inputs: Mapping[str, ArrayLike]) -> list[Array]:
        try:
            if not isinstance(inputs, (dict, Mapping)):
                raise TosaError(f"the inputs must be a dict by name, not a {type(inputs).__name__}")
            if inputs.keys() != self.inputs.keys():
                if unknown := [name for name in inputs if name not in self.inputs]:
                    raise TosaError(f"there is no input {unknown[0]!r}")
                missing = [name for name in self.inputs if name not in inputs]
                raise TosaError(f"input {missing[0]!r} is missing")
            return [_argument(name, type_, inputs[name]) for name, type_ in self.inputs.items()]
        except TosaError as error:
            ports = ", ".join(f"{printable(name)}: {type_}" for name, type_ in self.inputs.items())
            raise TosaError(f"{error}; the model takes {ports or 'no inputs'}") from None

    def _results(self, values: list[Array], arguments: list[Array]) -> dict[str, Array]:
        """Name the results, and copy any that might share memory with something else."""
        used_memory = {id(_owner(array)) for array in arguments}
        results = {}
        for name, node, value in zip(self.graph.output_names, self.graph.outputs, values):
            owner = _owner(value)
            whole = owner.flags.owndata and owner.nbytes == value.nbytes and value.flags.writeable
            results[name] = self._result(
                name, node.dtype, value, not whole or id(owner) in used_memory
            )
            used_memory.add(id(owner))
        return results

    def _result(self, name: str, dtype: DType, value: Array, copy: bool = True) -> Array:
        if name in self.graph.unsigned:
            value = value.view(f"u{value.itemsize}")
        if dtype not in NOT_IN_NUMPY:
            return value.astype(value.dtype, order="C", copy=copy)
        with np.errstate(invalid="ignore"):
            return value.astype(np.float32, order="C")


def _owner(array: Array) -> Array:
    """The array whose memory a view uses."""
    return array.base if isinstance(array.base, np.ndarray) else array


def _argument(name: str, type_: TensorType, given: ArrayLike) -> Array:
    """Convert an array to an input's type. Floats are rounded, and integers must fit.

    A uint8 for an int8 input, or a uint16 for an int16 one, is taken as a bit pattern.
    """
    dtype = type_.dtype
    try:
        value = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TosaError(f"input {name!r} is not an array ({error})") from None
    if (
        value.dtype == dtype.numpy
        and value.shape == type_.shape
        and dtype.bits == 8 * value.itemsize
    ):
        return value
    kind = "f" if any(value.dtype == t.numpy for t in NOT_IN_NUMPY) else value.dtype.kind
    allowed_kinds = "f" if dtype.is_float else "b" if dtype is DType.BOOL else "iu"
    if value.shape != type_.shape or kind not in allowed_kinds:
        raise TosaError(f"input {name!r} is {value.dtype}{list(value.shape)}")
    if dtype in (DType.INT8, DType.INT16) and value.dtype == f"u{dtype.bits // 8}":
        return value.view(dtype.numpy)
    if allowed_kinds == "iu" and value.size and (kind, 8 * value.itemsize) != ("i", dtype.bits):
        low, high = dtype.limits
        if int(value.min()) < low or int(value.max()) > high:
            raise TosaError(f"input {name!r} has values outside the range of {dtype}")
    if kind == "f" and value.dtype != dtype.numpy:
        with np.errstate(all="ignore"):
            return value.astype(np.float32).astype(dtype.numpy, copy=False)
    return value.astype(dtype.numpy, copy=False)


def _check_limits(graph: Graph, limits: Limits) -> None:
    if nesting(graph, limits.nesting) > limits.nesting:
        raise TosaError(f"control flow nests deeper than Limits.nesting, {limits.nesting}")
    for inner in all_graphs(graph):
        readers = {node: len(users) for node, users in inner.users.items()}
        # An output stays live to the end, so its count of readers must never reach zero.
        readers.update(dict.fromkeys(inner.outputs, -1))
        sizes: dict[Node, int] = {}
        live = 0
        for node in inner.nodes:
            if node.op in CONSTANTS or node.results is not None:
                continue
            size = sizes[node] = node.size * node.dtype.numpy.itemsize
            live += size
            for name, used in (("tensor_bytes", size), ("live_bytes", live)):
                if used > getattr(limits, name):
                    raise TosaError(
                        f"{describe(node)}: with {node.type}, {used} bytes exceed "
                        f"Limits.{name}, {getattr(limits, name)}"
                    )
            for operand in node.operands:
                readers[operand] -= 1
            live -= sum(sizes.pop(done, 0) for done in (*node.operands, node) if not readers[done])
