"""The U85's resize. A U55 or U65 resizes by upscaling the input of a pooling or convolution."""

import numpy as np

from tosa_ref.ir.dtypes import Array
from tosakit.backends.ethos_u.simulator import feature_maps, output, scaling
from tosakit.backends.ethos_u.simulator.commands import Operation, choose
from tosakit.backends.ethos_u.simulator.machine import Machine

_MODES = {0: "BILINEAR", 2: "NEAREST"}
_RESULT_SHIFT = 16  # Results reach the output's scale with this many extra low bits.


def resize(machine: Machine, op: Operation) -> None:
    mode = choose(_MODES, op.mode, "resize mode")
    axes = [_Axis(op, "Y", "HEIGHT"), _Axis(op, "X", "WIDTH")]
    shape = (axes[0].used, axes[1].used, op.size("OFM_DEPTH"))
    values = feature_maps.read(machine, op, "IFM", shape)
    for index, axis in enumerate(axes):
        values = axis.sample(values.swapaxes(0, index), mode).swapaxes(0, index)
    scale = scaling.from_register(op, "OFM_SCALE")
    output.store(machine, op, scale.apply(values << _RESULT_SHIFT))


class _Axis:
    """Where each output row or column falls between two of the input's."""

    def __init__(self, op: Operation, letter: str, dimension: str) -> None:
        # Positions are counted in these parts of an input pixel.
        self.parts = op.size(f"RESIZE_{letter}_SCALE_N")
        steps = f"RESIZE_{letter}_STEP"
        step = op.bits(steps, 32, 4) * self.parts + op.bits(steps, 0, 11)
        across_block = op.bits(steps, 36, 11) * self.parts + op.bits(steps, 16, 11)
        outputs = np.arange(op.size(f"OFM_{dimension}"))
        block, within = np.divmod(outputs, op.size(f"OFM_BLK_{dimension}"))
        start = op.signed(f"RESIZE_{letter}_OFFSET", 12)
        pixel, self.fraction = np.divmod(
            start + block * (across_block + step) + within * step, self.parts
        )
        # The kernel's registers hold the size of the input, whose edges are repeated.
        last = op[f"KERNEL_{dimension}_M1"]
        self.before = np.clip(pixel, 0, last)
        self.after = np.clip(pixel + (self.fraction > 0), 0, last)
        self.used = int(self.after.max()) + 1

    def sample(self, values: Array, mode: str) -> Array:
        """Resizes the first axis. A bilinear result is `parts` times too large, as in TOSA."""
        before: Array = values[self.before]
        after: Array = values[self.after]
        fraction = self.fraction[:, None, None]
        if mode == "BILINEAR":
            blend: Array = before * (self.parts - fraction) + after * fraction
            return blend
        return np.where(2 * fraction >= self.parts, after, before)
