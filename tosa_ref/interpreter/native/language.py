"""The small language in which kernels are written.

A kernel is a Python function that runs once, on symbolic values. Their operators do not compute:
they append LLVM instructions to a `Code`. Python's own `if` and `for` therefore choose and unroll
code, and `Code.when` and `Code.loop` give the branches and loops that run with the data.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from tosa_ref.interpreter.native.machine import FEATURES, LANES

Operand: TypeAlias = "Value | int | float"
_POINTER = ir.PointerType()
# An instruction that would change nothing is left out, since each one takes time to compile.
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "sdiv": 1, "shl": 0, "ashr": 0, "xor": 0}
_MEMMOVE = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
# No system has smaller pages of memory.
_PAGE_BYTES = 4096


def _llvm_type(dtype: DTypeLike, lanes: int = 0) -> Any:
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(element, lanes) if lanes else element


@cache
def _int32_vector(*numbers: int) -> Any:
    return ir.Constant(_llvm_type(np.int32, len(numbers)), list(numbers))


def _binary(signed: str, unsigned: str = "", real: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        if isinstance(other, int) and other == _NEUTRAL.get(signed) and not self.is_float:
            return self
        a, b = matched(self, other)
        name = {"i": signed, "f": real}.get(a.dtype.kind, unsigned or signed)
        return a.holding(getattr(a.code.builder, name)(a.llvm, b.llvm))

    return apply


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = matched(self, other)
        name = {"i": "icmp_signed", "f": "fcmp_ordered"}.get(a.dtype.kind, "icmp_unsigned")
        return a.holding(getattr(a.code.builder, name)(symbol, a.llvm, b.llvm), np.bool_)

    return apply


@dataclass(eq=False)
class Value:
    """A number, or a vector of `lanes` of them. Integers wrap, and `//` rounds toward zero."""

    code: Code
    llvm: Any
    dtype: np.dtype[Any]
    lanes: int = 0

    __add__ = __radd__ = _binary("add", real="fadd")
    __sub__ = _binary("sub", real="fsub")
    __mul__ = __rmul__ = _binary("mul", real="fmul")
    __truediv__ = _binary("", real="fdiv")
    __floordiv__ = _binary("sdiv", "udiv")
    __mod__ = _binary("srem", "urem")
    __lshift__ = _binary("shl")
    __rshift__ = _binary("ashr", "lshr")
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, other: Operand) -> Value:
        return matched(self, other)[1] - self

    def __neg__(self) -> Value:
        return self.holding(self.code.builder.fneg(self.llvm)) if self.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype.kind == "b" else -1)

    def __bool__(self) -> bool:
        raise TypeError("a value is known only when the kernel runs: use Code.when or where")

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize

    @property
    def suffix(self) -> str:
        """The type, as the names of LLVM's intrinsics spell it."""
        element = {"b": "i1", "f": f"f{self.bits}"}.get(self.dtype.kind, f"i{self.bits}")
        return f"v{self.lanes}{element}" if self.lanes else element

    def holding(self, llvm: Any, dtype: DTypeLike | None = None) -> Value:
        return Value(self.code, llvm, self.dtype if dtype is None else np.dtype(dtype), self.lanes)

    def to(self, dtype: DTypeLike) -> Value:
        """Convert as NumPy's `astype` does. A float must fit the integer that it becomes."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if dtype.kind == "b":
            return ~self.equals(0)
        grows = self.dtype.kind == "b" or dtype.itemsize > self.dtype.itemsize
        if self.is_float:
            name = "fptosi" if dtype.kind != "f" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            name = "sitofp" if self.dtype.kind == "i" else "uitofp"
        else:
            name = "trunc" if not grows else "sext" if self.dtype.kind == "i" else "zext"
        convert = getattr(self.code.builder, name)
        return self.holding(convert(self.llvm, _llvm_type(dtype, self.lanes)), dtype)

    def view(self, dtype: DTypeLike) -> Value:
        """The same bits as another type, and so perhaps as another number of lanes."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        llvm = self.code.builder.bitcast(self.llvm, _llvm_type(dtype, lanes))
        return Value(self.code, llvm, dtype, lanes)

    def unsigned(self) -> Value:
        return self.view(f"u{self.dtype.itemsize}")

    def spread(self, lanes: int) -> Value:
        """A number in every lane of a vector."""
        if self.lanes == lanes:
            return self
        empty = ir.Constant(_llvm_type(self.dtype, 1), None)
        one = self.code.builder.insert_element(empty, self.llvm, ir.IntType(32)(0))
        return Value(self.code, one, self.dtype, 1).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], following: Value | None = None) -> Value:
        """These lanes, in this order. The numbers go on through the `following` vector."""
        second = self if following is None else following
        llvm = self.code.builder.shuffle_vector(self.llvm, second.llvm, _int32_vector(*lanes))
        return Value(self.code, llvm, self.dtype, len(lanes))

    def parts(self, lanes: int) -> list[Value]:
        """A vector cut into shorter ones."""
        return [self.pick(range(at, at + lanes)) for at in range(0, self.lanes, lanes)]

    def lane(self, index: Value) -> Value:
        return Value(
            self.code, self.code.builder.extract_element(self.llvm, index.llvm), self.dtype
        )

    def first_true(self) -> Value:
        """The number of the first lane that is true."""
        bits = self.code.builder.bitcast(self.llvm, ir.IntType(self.lanes))
        word = self.code.builder.zext(bits, _llvm_type(np.int64))
        return Value(self.code, word, np.dtype(np.int64)).apply("cttz", self.code.constant(1, bool))

    def apply(self, intrinsic: str, *others: Value) -> Value:
        """One of LLVM's intrinsics whose result has the type of its first operand."""
        name = f"llvm.{intrinsic}.{self.suffix}"
        return self.code.call(name, self.dtype, self.lanes, self, *others)

    def reduce(self, operation: str) -> Value:
        """Combine the lanes with "add", "or", "smax" or another of LLVM's reductions."""
        return self.code.call(f"llvm.vector.reduce.{operation}.{self.suffix}", self.dtype, 0, self)


def matched(*operands: Operand) -> list[Value]:
    """The operands with one type, that of the first `Value`, and one number of lanes."""
    values = [x for x in operands if isinstance(x, Value)]
    first, lanes = values[0], max(x.lanes for x in values)
    return [
        x.to(first.dtype).spread(lanes)
        if isinstance(x, Value)
        else first.code.constant(x, first.dtype, lanes)
        for x in operands
    ]


def where(condition: Value, a: Operand, b: Operand) -> Value:
    yes, no = matched(a, b)
    lanes = max(condition.lanes, yes.lanes)
    yes, no = yes.spread(lanes), no.spread(lanes)
    return yes.holding(yes.code.builder.select(condition.llvm, yes.llvm, no.llvm))


def maximum(a: Value, b: Operand) -> Value:
    """The greater. A NaN in `a` is kept, and one in `b` is not."""
    a, b = matched(a, b)
    if a.dtype.kind == "i":
        return a.apply("smax", b)
    return where(a < b, b, a)


def minimum(a: Value, b: Operand) -> Value:
    a, b = matched(a, b)
    if a.dtype.kind == "i":
        return a.apply("smin", b)
    return where(a > b, b, a)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def joined(parts: Sequence[Value]) -> Value:
    """Vectors end to end. Their number is a power of two."""
    while len(parts) > 1:
        parts = [a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def interleaved(vectors: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    dtype = vectors[0].dtype
    while len(vectors) > 1:
        # Neighbours are paired, and each pair then moves as one element, as processors do it.
        lanes, pair = vectors[0].lanes, f"u{2 * vectors[0].dtype.itemsize}"
        order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
        vectors = [a.pick(order, b).view(pair) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0].view(dtype)


def by_register(function: Callable[[Value], Value], x: Value, lanes: int) -> Value:
    """Apply a function that takes just so many lanes to a vector of any length."""
    if x.lanes < lanes:
        return function(x.pick([*range(x.lanes)] * (lanes // x.lanes))).pick(range(x.lanes))
    return joined([function(part) for part in x.parts(lanes)])


class Span(NamedTuple):
    """The elements from `start` that fill one vector, or only the first `length` of them."""

    start: Value | int
    lanes: int
    length: Value | None = None

    @property
    def mask(self) -> Value | None:
        length = self.length
        return None if length is None else length.code.lane_numbers(self.lanes) < length


class Variable:
    """A value that a loop or a branch can change."""

    def __init__(self, initial: Value) -> None:
        self._like, self._builder = initial, initial.code.builder
        self._place = initial.code.allocate(initial.llvm.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._like.holding(self._builder.load(self._place, typ=self._like.llvm.type))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(matched(self._like, new)[1].llvm, self._place)


@dataclass
class Pointer:
    """The address of elements of one type. Nothing checks that they exist."""

    address: Value
    dtype: np.dtype[Any]

    def moved(self, offset: Value | int, dtype: DTypeLike | None = None) -> Pointer:
        """The place `offset` bytes further on."""
        return Pointer(self.address + offset, self.dtype if dtype is None else np.dtype(dtype))

    def opaque(self) -> Pointer:
        """The same place, of which the optimizer knows nothing. It costs no instruction."""
        word = self.address.llvm
        signature = ir.FunctionType(word.type, [word.type])
        same = self.address.code.builder.asm(signature, "", "=r,0", [word], side_effect=False)
        return Pointer(self.address.holding(same), self.dtype)

    def at(self, index: Value | int) -> Any:
        address = self.address + index * self.dtype.itemsize
        return address.code.builder.inttoptr(address.llvm, _POINTER)

    def __getitem__(self, place: Span | Value | int) -> Value:
        """A span's lanes past its length are zero."""
        span = place if isinstance(place, Span) else Span(place, 0)
        code, stored = self.address.code, np.uint8 if self.dtype.kind == "b" else self.dtype
        zero, source = code.constant(0, stored, span.lanes), self.at(span.start)
        if (mask := span.mask) is None:
            value = zero.holding(code.builder.load(source, align=1, typ=zero.llvm.type))
        elif "avx512bw" in FEATURES or ("avx2" in FEATURES and self.dtype.itemsize >= 4):
            name, alignment = f"llvm.masked.load.{zero.suffix}.p0", code.constant(1, np.int32)
            value = code.call(name, stored, span.lanes, source, alignment, mask, zero)
        else:
            value = where(mask, self.readable(span).moved(0, stored)[Span(0, span.lanes)], 0)
        return value.to(self.dtype)

    def readable(self, span: Span) -> Pointer:
        """A place with a span's elements from which a whole vector can be read.

        Reading too far is harmless within a page. Otherwise the elements are copied.
        """
        assert span.length is not None
        code, size = self.address.code, span.lanes * self.dtype.itemsize
        source = self.moved(span.start * self.dtype.itemsize, np.uint8)
        address = Variable(source.address)
        crosses = (source.address & _PAGE_BYTES - 1) > _PAGE_BYTES - size
        with code.when(crosses & (span.length < span.lanes), likely=False):
            spare = code.spare(np.uint8, size)
            spare.copy_from(source, span.length * self.dtype.itemsize)
            address.value = spare.address
        return Pointer(address.value, self.dtype)

    def __setitem__(self, place: Span | Value | int, value: Value) -> None:
        span = place if isinstance(place, Span) else Span(place, 0)
        value = value.to(self.dtype).spread(span.lanes)
        value, code = value.to(np.uint8) if self.dtype.kind == "b" else value, value.code
        if span.length is None:
            code.builder.store(value.llvm, self.at(span.start), align=1)
        elif "avx512bw" in FEATURES:
            name, alignment = f"llvm.masked.store.{value.suffix}.p0", code.constant(1, np.int32)
            code.call(name, None, 0, value, self.at(span.start), alignment, span.mask)
        else:
            # Other processors' masked stores are slow, or missing.
            spare, target = code.spare(value.dtype, span.lanes), self.moved(0, value.dtype)
            spare[Span(0, span.lanes)] = value
            with code.loop(0, span.length) as index:
                target[index + span.start] = spare[index]

    def copy_from(self, source: Pointer, count: Value) -> None:
        """Copy elements with the C library, which takes much less time to compile than a loop."""
        code, size = self.address.code, count * self.dtype.itemsize
        code.call_address(code.constant(_MEMMOVE), self.address, source.address, size)

    def prefetch(self) -> None:
        """Start to read this place into the second-level cache. It need not exist."""
        code = self.address.code
        reading, level, data = (code.constant(n, np.int32) for n in (0, 2, 1))
        code.call("llvm.prefetch.p0", None, 0, self.at(0), reading, level, data)

    def gather(self, offsets: Value, mask: Value | None = None) -> Value:
        """The elements that lie these many bytes further on, and zeros outside the mask."""
        code, lanes = offsets.code, offsets.lanes
        places = code.builder.gep(self.at(0), [offsets.llvm], source_etype=_llvm_type(np.uint8))
        places.type = ir.VectorType(_POINTER, lanes)
        zero, alignment = code.constant(0, self.dtype, lanes), code.constant(1, np.int32)
        mask = code.constant(1, np.bool_, lanes) if mask is None else mask
        name = f"llvm.masked.gather.{zero.suffix}.v{lanes}p0"
        return code.call(name, self.dtype, lanes, places, alignment, mask, zero)


class Code:
    """A function that is being written. It takes 64-bit integers, and returns one."""

    def __init__(self, name: str, arguments: int) -> None:
        word = _llvm_type(np.int64)
        self._signature = ir.FunctionType(word, [word] * arguments)
        self.function = ir.Function(ir.Module(), self._signature, name)
        self._variables = ir.IRBuilder(self.function.append_basic_block())
        self.builder = ir.IRBuilder(self.function.append_basic_block())
        self._variables.position_before(self._variables.branch(self.builder.block))
        self.arguments = [Value(self, x, np.dtype(np.int64)) for x in self.function.args]

    def allocate(self, llvm_type: Any) -> Any:
        return self._variables.alloca(llvm_type)

    def spare(self, dtype: DTypeLike, count: int) -> Pointer:
        """Room on the stack."""
        place = self.allocate(ir.ArrayType(_llvm_type(np.uint8), count * np.dtype(dtype).itemsize))
        place.align = 16
        address = self.builder.ptrtoint(place, _llvm_type(np.int64))
        return Pointer(self.arguments[0].holding(address), np.dtype(dtype))

    def constant(self, number: float, dtype: DTypeLike = np.int64, lanes: int = 0) -> Value:
        dtype = np.dtype(dtype)
        element = ir.Constant(
            _llvm_type(dtype), float(number) if dtype.kind == "f" else int(number)
        )
        if lanes:
            element = ir.FormattedConstant(element.type, f"splat ({element})")
            element.type = _llvm_type(dtype, lanes)
        return Value(self, element, dtype, lanes)

    def lane_numbers(self, lanes: int) -> Value:
        return Value(self, _int32_vector(*range(lanes)), np.dtype(np.int32), lanes)

    def call(self, intrinsic: str, dtype: DTypeLike | None, lanes: int, *operands: Any) -> Value:
        arguments = [x.llvm if isinstance(x, Value) else x for x in operands]
        result = ir.VoidType() if dtype is None else _llvm_type(dtype, lanes)
        module = self.function.module
        function = module.globals.get(intrinsic) or ir.Function(
            module, ir.FunctionType(result, [x.type for x in arguments]), intrinsic
        )
        return Value(self, self.builder.call(function, arguments), np.dtype(dtype), lanes)

    def call_address(self, address: Value, *operands: Value) -> Value:
        """Call the compiled function that is at an address."""
        word = self._signature.return_type
        pointer = ir.FunctionType(word, [word] * len(operands)).as_pointer()
        function = self.builder.inttoptr(address.llvm, pointer)
        return address.holding(self.builder.call(function, [x.llvm for x in operands]))

    def finish(self, result: Operand) -> None:
        self.builder.ret(matched(self.arguments[0], result)[1].llvm)

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.llvm, likely):
            yield

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """A while loop."""
        test, body, end = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().llvm, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """A loop over `range(start, stop, step)`."""
        first, before = matched(self.arguments[0], start)[1], self.builder.block
        body, end = (self.function.append_basic_block() for _ in range(2))
        self.builder.cbranch((first < stop).llvm, body, end)
        self.builder.position_at_end(body)
        index = first.holding(self.builder.phi(first.llvm.type))
        index.llvm.add_incoming(first.llvm, before)
        yield index
        following = index + step
        index.llvm.add_incoming(following.llvm, self.builder.block)
        self.builder.cbranch((following < stop).llvm, body, end)
        self.builder.position_at_end(end)

    def span(self, start: Value, stop: Value, lanes: int = LANES) -> Span:
        """One vector from `start`, cut short where it would reach `stop`, which lies after it."""
        return Span(start, lanes, minimum(stop - start, lanes))

    def spans(self, count: Value, *widths: int) -> Iterator[Span]:
        """Cover `count` elements with whole vectors of each width in turn, and then a masked one.

        The body of the Python loop is written once for each.
        """
        done = self.constant(0)
        for lanes in widths or (LANES,):
            stop = count & -lanes
            with self.loop(done, stop, lanes) as start:
                yield Span(start, lanes)
            done = stop
        with self.when(done < count):
            yield self.span(done, count, lanes)
