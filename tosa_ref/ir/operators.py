"""The operators, and the classes that they fall into. `table.py` has their attributes."""

from enum import StrEnum, auto


class OperatorName(StrEnum):
    """Each member equals its name as a string, so `node.op == "CLAMP"` holds too."""

    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[str]) -> str:
        return name

    def __repr__(self) -> str:
        return repr(self.value)


class Op(OperatorName):
    """TOSA's operators, and the two that only the IR has."""

    ABS = auto()
    ADD = auto()
    ARGMAX = auto()
    ARITHMETIC_RIGHT_SHIFT = auto()
    AVG_POOL2D = auto()
    BITWISE_AND = auto()
    BITWISE_NOT = auto()
    BITWISE_OR = auto()
    BITWISE_XOR = auto()
    CAST = auto()
    CEIL = auto()
    CLAMP = auto()
    CLZ = auto()
    CONCAT = auto()
    COND_IF = auto()
    CONST = auto()
    CONST_SHAPE = auto()
    CONV2D = auto()
    CONV3D = auto()
    COS = auto()
    CUSTOM = auto()
    DEPTHWISE_CONV2D = auto()
    EQUAL = auto()
    ERF = auto()
    EXP = auto()
    FFT2D = auto()
    FLOOR = auto()
    GATHER = auto()
    GREATER = auto()
    GREATER_EQUAL = auto()
    IDENTITY = auto()
    INTDIV = auto()
    LOG = auto()
    LOGICAL_AND = auto()
    LOGICAL_LEFT_SHIFT = auto()
    LOGICAL_NOT = auto()
    LOGICAL_OR = auto()
    LOGICAL_RIGHT_SHIFT = auto()
    LOGICAL_XOR = auto()
    MATMUL = auto()
    MAXIMUM = auto()
    MAX_POOL2D = auto()
    MINIMUM = auto()
    MUL = auto()
    NEGATE = auto()
    PAD = auto()
    POW = auto()
    RECIPROCAL = auto()
    REDUCE_ALL = auto()
    REDUCE_ANY = auto()
    REDUCE_MAX = auto()
    REDUCE_MIN = auto()
    REDUCE_PRODUCT = auto()
    REDUCE_SUM = auto()
    RESCALE = auto()
    RESHAPE = auto()
    RESIZE = auto()
    REVERSE = auto()
    RFFT2D = auto()
    RSQRT = auto()
    SCATTER = auto()
    SELECT = auto()
    SIGMOID = auto()
    SIN = auto()
    SLICE = auto()
    SUB = auto()
    TABLE = auto()
    TANH = auto()
    TILE = auto()
    TRANSPOSE = auto()
    TRANSPOSE_CONV2D = auto()
    VARIABLE = auto()
    VARIABLE_READ = auto()
    VARIABLE_WRITE = auto()
    WHILE_LOOP = auto()
    FULLY_CONNECTED = auto()
    """Only TOSA 0.80 has it."""
    INPUT = auto()
    """An input of a graph."""
    RESULT = auto()
    """Picks one result of an operator that has several."""


CONSTANTS: frozenset[str] = frozenset({Op.CONST, Op.CONST_SHAPE})
UNARY: frozenset[str] = frozenset(
    {
        Op.ABS,
        Op.BITWISE_NOT,
        Op.CAST,
        Op.CEIL,
        Op.CLAMP,
        Op.CLZ,
        Op.COS,
        Op.ERF,
        Op.EXP,
        Op.FLOOR,
        Op.LOG,
        Op.LOGICAL_NOT,
        Op.NEGATE,
        Op.RECIPROCAL,
        Op.RSQRT,
        Op.SIGMOID,
        Op.SIN,
        Op.TABLE,
        Op.TANH,
    }
)
"""Functions of each element of one tensor."""
COMPARISONS: frozenset[str] = frozenset({Op.EQUAL, Op.GREATER, Op.GREATER_EQUAL})
COMMUTATIVE: frozenset[str] = frozenset(
    {
        Op.ADD,
        Op.BITWISE_AND,
        Op.BITWISE_OR,
        Op.BITWISE_XOR,
        Op.EQUAL,
        Op.LOGICAL_AND,
        Op.LOGICAL_OR,
        Op.LOGICAL_XOR,
        Op.MAXIMUM,
        Op.MINIMUM,
        Op.MUL,
    }
)
BROADCASTING: frozenset[str] = frozenset(
    {
        *COMMUTATIVE,
        *COMPARISONS,
        Op.ARITHMETIC_RIGHT_SHIFT,
        Op.INTDIV,
        Op.LOGICAL_LEFT_SHIFT,
        Op.LOGICAL_RIGHT_SHIFT,
        Op.POW,
        Op.SELECT,
        Op.SUB,
    }
)
"""Elementwise operators of several tensors, whose axes of length one are repeated to match."""
ELEMENTWISE: frozenset[str] = frozenset({*UNARY, *BROADCASTING})
"""RESCALE is left out, because its multiplier may depend on the channel."""
REDUCTIONS: frozenset[str] = frozenset(
    {Op.REDUCE_ALL, Op.REDUCE_ANY, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.REDUCE_PRODUCT, Op.REDUCE_SUM}
)
POOLS: frozenset[str] = frozenset({Op.AVG_POOL2D, Op.MAX_POOL2D})
VIEWS: frozenset[str] = frozenset({Op.RESHAPE, Op.TRANSPOSE})
"""Operators that keep every element exactly once."""
MOVEMENT: frozenset[str] = frozenset({*VIEWS, Op.IDENTITY, Op.REVERSE, Op.SLICE, Op.TILE})
"""Operators whose every result element is an element of their one operand."""
INDEXING: frozenset[str] = frozenset({Op.GATHER, Op.SCATTER})
JOINING: frozenset[str] = frozenset({Op.CONCAT, Op.SCATTER})
"""Operators that put the elements of several tensors into one."""
CONVOLUTIONS: frozenset[str] = frozenset(
    {Op.CONV2D, Op.CONV3D, Op.DEPTHWISE_CONV2D, Op.TRANSPOSE_CONV2D}
)
PRODUCTS: frozenset[str] = frozenset({*CONVOLUTIONS, Op.FULLY_CONNECTED, Op.MATMUL})
"""Operators that sum products in an accumulator."""

MATRIX_PRODUCTS: frozenset[str] = PRODUCTS - {Op.DEPTHWISE_CONV2D}
"""The products that sum over channels, and so are computed by multiplying matrices."""
VARIABLE_OPS: frozenset[str] = frozenset({Op.VARIABLE, Op.VARIABLE_READ, Op.VARIABLE_WRITE})
CONTROL_FLOW: frozenset[str] = frozenset({Op.COND_IF, Op.WHILE_LOOP})
BOOKKEEPING: frozenset[str] = frozenset({*CONSTANTS, Op.INPUT, Op.RESULT})
"""Nodes that compute nothing, and so are left out when operators are counted."""
