"""A function that checks a board against results that were recorded from the TOSA.

The board makes up the inputs by the same formula as this module, and compares checksums of the
outputs, so the test takes no flash for its tensors.
"""

import math
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tosa_ref import Array, Model, UnpredictableError
from tosakit.backends.random_inputs import ordinary_inputs
from tosakit.deploy import DeployError
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.text import braced
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer
from tosakit.runtime.accuracy import AccuracyWarning

Values = dict[Buffer, Array]
_FILLER = "0x5a"
_MIXERS = 0x9E3779B1, 0x85EBCA6B
_FLOAT_STEPS = 1024  # A made-up float is a whole number of 1/1024ths, which C and NumPy agree on.

_HELPERS = f"""\
/* Writes `count` numbers from `low` to `low + span - 1`. Floats are those divided by \
{_FLOAT_STEPS}. */
static inline void fill(uint8_t *to, uint32_t count, size_t size, bool real, uint32_t seed,
                        int64_t low, uint64_t span) {{
    for (uint32_t i = 0; i < count; i++, to += size) {{
        uint32_t mixed = (i + seed) * {_MIXERS[0]:#x}u;
        mixed = (mixed ^ (mixed >> 15)) * {_MIXERS[1]:#x}u;
        int64_t number = low + (int64_t)(mixed * span >> 32);
        memcpy(to, &number, size);
        if (real) {{
            float value = (float)(int32_t)number / {_FLOAT_STEPS};
            memcpy(to, &value, sizeof value);
        }}
    }}
}}

/* This is the CRC-32 of zlib. */
static inline uint32_t checksum(const uint8_t *data, size_t bytes) {{
    uint32_t sum = 0xffffffffu;
    for (size_t i = 0; i < bytes; i++) {{
        sum ^= data[i];
        for (int bit = 0; bit < 8; bit++) sum = (sum >> 1) ^ (sum & 1 ? 0xedb88320u : 0);
    }}
    return ~sum;
}}"""


class _Fill(NamedTuple):
    """One made-up input."""

    buffer: Buffer
    seed: int
    low: int
    high: int

    @property
    def is_real(self) -> bool:
        return self.buffer.form.dtype == np.float32

    def array(self) -> Array:
        """What `fill` writes. A double is only ever copied, so it gets an integer's bits."""
        form = self.buffer.form
        mixed = (np.arange(math.prod(form.shape), dtype=np.uint32) + self.seed) * _MIXERS[0]
        mixed = (mixed ^ (mixed >> 15)) * _MIXERS[1]
        numbers = (mixed.astype(np.uint64) * (self.high - self.low + 1) >> 32).astype(np.int64)
        numbers = numbers.reshape(form.shape) + self.low
        if self.is_real:
            return np.asarray(numbers / _FLOAT_STEPS, np.float32)
        return np.asarray(numbers).astype(f"i{form.dtype.itemsize}").view(form.dtype)

    def statement(self, address: str) -> str:
        form, real = self.buffer.form, str(self.is_real).lower()
        numbers = f"{self.seed}u, {self.low}, {self.high - self.low + 1}u"
        return (
            f"fill({address}, {math.prod(form.shape)}, {form.dtype.itemsize}, {real}, {numbers});"
        )


def self_test(bundle: Bundle) -> str:
    name, lines = bundle.name, list[str]()
    state = {b: b.initial for b in bundle.lasting if b.initial is not None}
    # A second round shows that the state carries over.
    rounds = 2 if any(function.method.updates for function in bundle.functions) else 1
    for function in bundle.functions * rounds:
        fills, values = _recorded_call(function, state)
        state |= {old: values[new] for old, new in function.method.updates.items()}
        lines.append(f"memset(arena, {_FILLER}, {bundle.macro}_ARENA_BYTES);")
        lines += [fill.statement(bundle.address(function, fill.buffer)) for fill in fills]
        lines.append(f"if ((status = {function.name}()) != 0) return status;")
        for buffer in function.outputs.values():
            found = f"checksum({bundle.address(function, buffer)}, {size_bytes(buffer.form)})"
            lines.append(f"if ({found} != {zlib.crc32(values[buffer].tobytes()):#x}u) return 1;")
    return f"""\
#ifndef {bundle.macro}_NO_SELF_TEST
{_HELPERS}

/* The arena is filled before each run, so that an idle NPU cannot pass on earlier results. */
{braced("static int replay(void)", ["int status;", *lines, "return 0;"])}

int {name}_self_test(void) {{
    int status = unready();
    if (status != 0) return status;
    {name}_reset();
    status = replay();
    {name}_reset();
    return status;
}}
#endif"""


def _recorded_call(function: Function, state: Mapping[Buffer, Array]) -> tuple[list[_Fill], Values]:
    """Inputs on which the result is defined, and the value of every buffer for them."""
    models = [delegate.load() for delegate in function.method.contents.delegates]
    for fills in _ever_tamer(function.method.inputs):
        inputs = {fill.buffer: fill.array() for fill in fills}
        try:
            # Made-up inputs are unlike the calibration data, and may saturate a port.
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
                return fills, _run(function, models, {**state, **inputs})
        except (UnpredictableError, ValueError) as error:
            cause = error
    raise DeployError(f"no input for the self-test was found on which the model runs: {cause}")


def _ever_tamer(buffers: list[Buffer]) -> Iterator[list[_Fill]]:
    """Integers keep to the ranges of `ordinary_inputs`. Floats lose their signs after a failure."""
    integers = [b for b in buffers if b.form.dtype.kind != "f" and size_bytes(b.form)]
    ports = [b.form.to_json() | {"name": index} for index, b in enumerate(integers)]
    for attempt, arrays in enumerate(ordinary_inputs(ports)):
        ranges = {b: (int(a.min()), int(a.max())) for b, a in zip(integers, arrays.values())}
        reals = 1 if attempt else -_FLOAT_STEPS, _FLOAT_STEPS
        # Each input takes its numbers from its own stretch of the sequence.
        yield [
            _Fill(buffer, zlib.crc32(str(index).encode()), *ranges.get(buffer, reals))
            for index, buffer in enumerate(buffers)
        ]


def _run(function: Function, models: list[Model], values: Values) -> Values:
    for step in function.method.steps:
        operands = [values[buffer] for buffer in step.operands]
        if step.delegate is not None:
            contents = function.method.contents
            delegate, read = contents.delegates[step.delegate], contents.inputs_read(step.delegate)
            unread = {port.name: np.zeros(port.shape, port.dtype) for port in delegate.inputs}
            outputs = models[step.delegate].run(unread | dict(zip(read, operands)))
            values |= zip(step.results, (outputs[port.name] for port in delegate.outputs))
        elif step.converts:
            tensor = step.operands[0].form.to_tensor(operands[0])
            values[step.results[0]] = step.results[0].form.to_array(tensor)
        else:
            values[step.results[0]] = operands[0]
    return values
