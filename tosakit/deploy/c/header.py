"""The header: the memories, the ports, and the functions."""

import math

from tosakit.deploy.c import driver, memories
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.conversion import dequantized, quantizing
from tosakit.deploy.c.text import NOTICE, braced, element_type, float_literal, quoted
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.methods import MAIN
from tosakit.deploy.plan import Buffer


def header(bundle: Bundle) -> str:
    name, macro, target = bundle.name, bundle.macro, bundle.functions[0].method.contents.target
    parts = [
        memories.declarations(bundle),
        *([driver.declarations(bundle, bundle.driver)] if bundle.driver else ()),
        *(_function(bundle, function) for function in bundle.functions),
    ]
    body = "\n\n".join(parts)
    return f"""\
{NOTICE}
/* For the target {quoted(str(target))}.
 *
 * Write every input, run, and read the outputs. Ports share the arena, so a run destroys its
 * inputs, and writing an input destroys the last outputs.
 * A port's real value is (integer - ZERO_POINT) * SCALE. */
#ifndef TOSAKIT_{macro}_H
#define TOSAKIT_{macro}_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Every error is negative. Any other than these is the NPU driver's own. */
#define {macro}_RUNNING 1
#define {macro}_ERROR_DRIVER (-1)
#define {macro}_ERROR_MEMORY (-10) /* Memory that you supply is missing, misaligned or too small. */
#define {macro}_ERROR_ORDER (-11) /* A run is still in progress, or none was started. */
#define {macro}_ERROR_INPUT (-12) /* The inputs have no result, as when an index is out of range. */

{body}

/* Takes a run that was started to its end, and returns 0 or an error. */
int {name}_wait(void);
/* The same, but returns {macro}_RUNNING rather than wait for an NPU. */
int {name}_poll(void);

/* Puts any state back to what it was when the model was compiled, as it is at start-up. */
void {name}_reset(void);

/* Runs the model on made-up inputs, and then resets it. Returns 0 if every output is as
 * recorded, 1 if one differs, or an error.
 * Define {macro}_NO_SELF_TEST to leave it out. */
int {name}_self_test(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _function(bundle: Bundle, function: Function) -> str:
    parts = []
    for accessor, buffer in function.inputs.items():
        parts.append(_port(bundle, function, accessor, buffer, f"Input {quoted(buffer.name)}"))
        if converter := bundle.converters.get(accessor):
            element = element_type(buffer)
            lines = [f"{element} to;", *quantizing("real", buffer), "return to;"]
            parts[-1] += "\n" + braced(f"static inline {element} {converter}(float real)", lines)
    for accessor, (name, buffer) in zip(function.outputs, function.method.outputs):
        parts.append(_port(bundle, function, accessor, buffer, f"Output {quoted(name)}"))
        if converter := bundle.converters.get(accessor):
            opening = f"static inline float {converter}({element_type(buffer)} level)"
            parts[-1] += "\n" + braced(opening, [f"return {dequantized('level', buffer.form)};"])
    what = "the model" if function.variant == MAIN else f"the variant {quoted(function.variant)}"
    parts.append(f"""\
/* Runs {what}. Returns 0 or an error. */
int {function.name}(void);
/* Starts it, and returns 0 as soon as an NPU has work, or else an error. Leave the arena and the
 * NPU alone until {bundle.name}_wait() or {bundle.name}_poll() has given the result. */
int {function.starter}(void);""")
    return "\n\n".join(parts)


def _port(bundle: Bundle, function: Function, accessor: str, buffer: Buffer, title: str) -> str:
    form, macro, element = buffer.form, accessor.upper(), element_type(buffer)
    facts: dict[str, object] = {
        "OFFSET": function.offsets[buffer],
        "BYTES": size_bytes(form),
        "COUNT": math.prod(form.shape),
        "TYPE": element,
        "RANK": len(form.shape),
        # C has no empty arrays, so a scalar's shape is written as one element.
        "SHAPE": "{" + ", ".join(map(str, form.shape or (1,))) + "}",
    }
    if form.scale is not None:
        facts |= {"SCALE": float_literal(form.scale), "ZERO_POINT": f"({form.zero_point})"}
    notes = ", in NHWC order" if form.nhwc else ""
    notes += ", within {}..{}".format(*form.limits) if form.limits else ""
    return "\n".join(
        [
            f"/* {title}{notes} */",
            *(f"#define {macro}_{fact} {value}" for fact, value in facts.items()),
            f"static inline {element} *{accessor}(void) {{",
            f"    return ({element} *)(void *)({bundle.name}_arena_address() + {macro}_OFFSET);",
            "}",
        ]
    )
