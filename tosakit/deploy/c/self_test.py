"""A function that checks a board against outputs that were recorded from the TOSA."""

from collections.abc import Mapping

import numpy as np

from tosa_ref import Array, Model, UnpredictableError
from tosakit.backends.random_inputs import ordinary_inputs
from tosakit.deploy import DeployError
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.text import byte_array
from tosakit.deploy.plan import Buffer

Values = dict[Buffer, Array]
_FILLER = "0x5a"


def self_test(bundle: Bundle) -> str:
    name, arrays, lines = bundle.name, dict[bytes, str](), list[str]()

    def stored(array: Array) -> str:
        return arrays.setdefault(array.tobytes(), f"recorded_{len(arrays)}")

    state = {b: b.initial for b in bundle.lasting if b.initial is not None}
    # A second round shows that the state carries over.
    rounds = 2 if any(function.method.updates for function in bundle.functions) else 1
    for function in bundle.functions * rounds:
        inputs, values = _recorded_call(function, state)
        state |= {old: values[new] for old, new in function.method.updates.items()}
        lines.append(f"memset({name}_arena, {_FILLER}, sizeof {name}_arena);")
        for accessor, buffer in function.inputs.items():
            lines.append(
                f"memcpy({accessor}(), {stored(inputs[buffer])}, {accessor.upper()}_BYTES);"
            )
        lines.append(f"if ((status = {function.name}()) != 0) return status;")
        for accessor, buffer in function.outputs.items():
            compared = f"{accessor}(), {stored(values[buffer])}, {accessor.upper()}_BYTES"
            lines.append(f"if (memcmp({compared}) != 0) return 1;")
    data = "\n\n".join(byte_array(array, content) for content, array in arrays.items())
    body = "\n    ".join(lines)
    return f"""\
#ifndef {bundle.macro}_NO_SELF_TEST
{data}

/* The arena is filled before each run, so that an idle NPU cannot pass on earlier results. */
static int replay(void) {{
    int status;
    {body}
    return 0;
}}

int {name}_self_test(void) {{
    int status;
    {name}_reset();
    status = replay();
    {name}_reset();
    return status;
}}
#endif"""


def _recorded_call(function: Function, state: Mapping[Buffer, Array]) -> tuple[Values, Values]:
    """Random inputs on which the result is defined, and the value of every buffer for them."""
    buffers, generator = function.method.inputs, np.random.default_rng(0)
    models = [delegate.load() for delegate in function.method.contents.delegates]
    # An input is in floats only if it is handed back as it is.
    floats = {b: generator.normal(size=b.form.shape) for b in buffers if b.form.dtype.kind == "f"}
    drawn = {str(index): b for index, b in enumerate(buffers) if b not in floats}
    ports = [buffer.form.to_json() | {"name": key} for key, buffer in drawn.items()]
    for arrays in ordinary_inputs(ports):
        inputs = {buffer: arrays[key] for key, buffer in drawn.items()}
        inputs |= {buffer: array.astype(buffer.form.dtype) for buffer, array in floats.items()}
        try:
            return inputs, _run(function, models, {**state, **inputs})
        except (UnpredictableError, ValueError) as error:
            cause = error
    raise DeployError(f"no input for the self-test was found on which the model runs: {cause}")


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
