"""The made-up calls that the self-test replays, with the results that the TOSA gives for them."""

import math
import warnings
import zlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tosa_ref import Array, Model, TosaError
from tosakit.backends.random_inputs import ordinary_inputs
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer
from tosakit.runtime.accuracy import AccuracyWarning

Values = dict[Buffer, Array]
_MIXERS = 0x9E3779B1, 0x85EBCA6B
_FLOAT_STEPS = 1024  # A made-up float is a whole number of 1/1024ths, which C and NumPy agree on.

_COUNTING = 0  # This seed gives the numbers in order, over and over.

FILL_IN_C = f"""\
/* Writes `count` numbers from `low` to `low + span - 1`, which are in order if the seed is 0.
 * Floats are those numbers divided by {_FLOAT_STEPS}. */
static void fill(uint8_t *to, uint32_t count, size_t size, bool real, uint32_t seed,
                        int64_t low, uint64_t span) {{
    for (uint32_t i = 0; i < count; i++, to += size) {{
        uint32_t mixed = (i + seed) * {_MIXERS[0]:#x}u;
        mixed = (mixed ^ (mixed >> 15)) * {_MIXERS[1]:#x}u;
        int64_t number = low + (int64_t)(seed ? mixed * span >> 32 : i % span);
        memcpy(to, &number, size);
        if (real) {{
            float value = (float)(int32_t)number / {_FLOAT_STEPS};
            memcpy(to, &value, sizeof value);
        }}
    }}
}}"""


class Fill(NamedTuple):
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
        places, span = np.arange(math.prod(form.shape), dtype=np.uint32), self.high - self.low + 1
        mixed = (places + self.seed) * _MIXERS[0]
        mixed = ((mixed ^ (mixed >> 15)) * _MIXERS[1]).astype(np.uint64)
        steps = places % span if self.seed == _COUNTING else mixed * span >> 32
        numbers = steps.astype(np.int64).reshape(form.shape) + self.low
        if self.is_real:
            return np.asarray(numbers / _FLOAT_STEPS, np.float32)
        return np.asarray(numbers).astype(f"i{form.dtype.itemsize}").view(form.dtype)

    def statement(self, address: str) -> str:
        form, real = self.buffer.form, str(self.is_real).lower()
        numbers = f"{self.seed}u, {self.low}, {self.high - self.low + 1}u"
        return (
            f"fill({address}, {math.prod(form.shape)}, {form.dtype.itemsize}, {real}, {numbers});"
        )


class Call(NamedTuple):
    function: Function
    fills: list[Fill]
    values: Values


def tested_functions(bundle: Bundle) -> list[Function]:
    # A second round shows that the state carries over.
    return bundle.functions * (2 if any(f.method.updates for f in bundle.functions) else 1)


def recorded_calls(bundle: Bundle) -> list[Call]:
    state, calls = {b: b.initial for b in bundle.lasting if b.initial is not None}, []
    for function in tested_functions(bundle):
        calls.append(call := _recorded_call(function, state))
        state |= {old: call.values[new] for old, new in function.method.updates.items()}
    return calls


def _recorded_call(function: Function, state: Mapping[Buffer, Array]) -> Call:
    """Inputs on which the result is defined, and if possible finite, with every buffer's value."""
    models = [delegate.load() for delegate in function.method.contents.delegates]
    defined = []
    for fills in _inputs_to_try(function.method.inputs):
        inputs = {fill.buffer: fill.array() for fill in fills}
        try:
            # Made-up inputs are unlike the calibration data, and may saturate a port.
            with warnings.catch_warnings(action="ignore", category=AccuracyWarning):
                call = Call(function, fills, _run(function, models, {**state, **inputs}))
        except (TosaError, ValueError) as error:
            cause = error
            continue
        if not any(np.isnan(call.values[b]).any() for b in function.outputs.values()):
            return call
        defined.append(call)
    if defined:
        return defined[0]
    raise cause


def _inputs_to_try(buffers: list[Buffer]) -> list[list[Fill]]:
    """Integers keep to the ranges of `ordinary_inputs`. Floats lose their signs after a failure."""
    integers = [b for b in buffers if b.form.dtype.kind != "f" and size_bytes(b.form)]
    ports = [b.form.to_json() | {"name": index} for index, b in enumerate(integers)]
    attempts: list[list[Fill]] = []
    for arrays in ordinary_inputs(ports):
        ranges = {b: (int(a.min()), int(a.max())) for b, a in zip(integers, arrays.values())}
        reals = 1 if attempts else -_FLOAT_STEPS, _FLOAT_STEPS
        # Each input takes its numbers from its own stretch of the sequence.
        seeds = (zlib.crc32(str(index).encode()) for index in range(len(buffers)))
        attempts.append([Fill(b, seed, *ranges.get(b, reals)) for b, seed in zip(buffers, seeds)])
    # The indices of a SCATTER must all differ.
    indices = [b for b in integers if b.form.dtype == np.int32 and b.form.shape]
    counting = {b: Fill(b, _COUNTING, 0, b.form.shape[-1] - 1) for b in indices}
    return [*attempts, [counting.get(fill.buffer, fill) for fill in attempts[0]]]


def _run(function: Function, models: list[Model], values: Values) -> Values:
    for step in function.method.steps:
        operands = [values[buffer] for buffer in step.operands]
        if step.delegate is not None:
            contents = function.method.contents
            delegate, read = contents.delegates[step.delegate], contents.inputs_read(step.delegate)
            unread = {port.name: np.zeros(port.shape, port.dtype) for port in delegate.inputs}
            model, variables = models[step.delegate], [port.name for port in delegate.variables]
            model.variables = {n: x.copy() for n, x in zip(variables, operands[len(read) :])}
            outputs = model.run(unread | dict(zip(read, operands)))
            results = [outputs[port.name] for port in delegate.outputs]
            values |= zip(step.results, [*results, *map(model.variables.__getitem__, variables)])
        elif step.converts:
            tensor = step.operands[0].form.to_tensor(operands[0])
            values[step.results[0]] = step.results[0].form.to_array(tensor)
        else:
            values[step.results[0]] = operands[0]
    return values
