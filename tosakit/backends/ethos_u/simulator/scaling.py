"""Fixed-point scaling: a multiplication, and then a right shift that rounds."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.errors import NotModelled


class Rounding(Enum):
    DOUBLE = auto()
    """As if the result were rounded after 31 bits of the shift, and again after the rest."""
    HALF_UP = auto()
    DOWN = auto()
    DOUBLE_HALF_UP = auto()
    """As `DOUBLE`, but both roundings take halves up, whatever their sign."""
    HALF_AWAY = auto()
    TO_ZERO = auto()


_U55_ROUNDINGS = {0: Rounding.DOUBLE, 1: Rounding.TO_ZERO, 2: Rounding.HALF_UP}
_U85_ROUNDINGS = {
    0: Rounding.DOUBLE,
    1: Rounding.HALF_UP,
    2: Rounding.DOUBLE_HALF_UP,
    3: Rounding.HALF_AWAY,
    4: Rounding.TO_ZERO,
    5: Rounding.DOWN,
}


class Scale(NamedTuple):
    multiplier: Array | int
    shift: Array | int
    rounding: Rounding
    folded_shift: int = 0
    """A left shift of the input that is part of `shift`. It moves the first of two roundings."""

    @property
    def is_unit(self) -> bool:
        multiplier, shift = self.multiplier, self.shift
        return isinstance(multiplier, int) and isinstance(shift, int) and multiplier == 1 << shift

    def require_unit(self, of_what: str) -> None:
        """For the places where Vela says that the hardware cannot scale."""
        if not self.is_unit:
            raise NotModelled(f"a scale on {of_what} is not modelled")

    def apply(self, values: Array) -> Array:
        if self.is_unit:
            return values
        multiplier, shift = self.multiplier, self.shift
        largest = max(int(values.max()), -int(values.min())) * int(np.max(multiplier))
        if largest + (1 << int(np.max(shift))) >= 1 << 63:
            # The hardware's product is wider than 64 bits, so this case takes Python's integers.
            wide = (np.asarray(each).astype(object) for each in (values, multiplier, shift))
            return np.clip(self._rounded(*wide), -(1 << 62), 1 << 62).astype(np.int64)
        return self._rounded(values, multiplier, shift)

    def _rounded(self, values: Array, multiplier: Array | int, shift: Array | int) -> Array:
        product = values * multiplier
        half = (1 << shift) >> 1
        if self.rounding in (Rounding.DOUBLE, Rounding.DOUBLE_HALF_UP):
            first_half = (shift > 31 - self.folded_shift) * (1 << 30 - self.folded_shift)
            product += half + first_half
            if self.rounding is Rounding.DOUBLE and np.any(first_half):
                product -= (values < 0) * (2 * first_half)
        elif self.rounding is Rounding.HALF_UP:
            product += half
        elif self.rounding is Rounding.HALF_AWAY:
            product += half - ((values < 0) & (half > 0))
        elif self.rounding is Rounding.TO_ZERO:
            product += np.where(values < 0, (1 << shift) - 1, 0)
        product >>= shift
        return product


def from_register(op: Operation, register: str) -> Scale:
    """The scale in OFM_SCALE, OPA_SCALE (U55 and U65), or IFM_SCALE or IFM2_SCALE (U85)."""
    shift = op.bits(register, 32, 6)
    if op.npu.is_u85:
        rounding = choose(_U85_ROUNDINGS, op.bits(register, 45, 3), "rounding mode")
        return Scale(op.bits(register, 0, 31), shift, rounding, op.bits(register, 38, 5))
    rounding = u55_rounding(op, "OFM" if register == "OFM_SCALE" else "IFM")
    return Scale(op.bits(register, 0, 32), shift, rounding)


def u55_rounding(op: Operation, feature_map: str) -> Rounding:
    return choose(_U55_ROUNDINGS, op.bits(f"{feature_map}_PRECISION", 14, 2), "rounding mode")


def wrap(values: Array, bits: int) -> Array:
    """The values' low bits, as signed numbers."""
    return values << 64 - bits >> 64 - bits
