"""The header: the arena's size, the ports, and the functions."""

from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.text import NOTICE, element_type, float_literal, quoted
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.methods import MAIN
from tosakit.deploy.plan import Buffer


def header(bundle: Bundle) -> str:
    name, macro, npu = bundle.name, bundle.macro, bundle.functions[0].method.contents.target
    functions = "\n\n".join(_function(bundle, function) for function in bundle.functions)
    return f"""\
{NOTICE}
/* For the NPU {npu}. Call ethosu_init() before any function here.
 *
 * Write every input, run, and read the outputs. Ports share the arena, so a run destroys its
 * inputs, and writing an input destroys the last outputs.
 * A port's real value is (integer - ZERO_POINT) * SCALE. */
#ifndef TOSAKIT_{macro}_H
#define TOSAKIT_{macro}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {macro}_ARENA_BYTES {max(function.arena_bytes for function in bundle.functions)}
#define {macro}_FAST_ARENA_BYTES {bundle.fast_arena_bytes}
extern uint8_t {name}_arena[{macro}_ARENA_BYTES];

{functions}

/* Puts any state back to what it was when the model was compiled, as it is at start-up. */
void {name}_reset(void);

/* Runs the model on recorded inputs, and then resets it. Returns 0 if every output is as
 * recorded, 1 if one differs, or a negative number if the driver fails.
 * Define {macro}_NO_SELF_TEST to leave it and its data out. */
int {name}_self_test(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _function(bundle: Bundle, function: Function) -> str:
    parts = [
        _port(bundle, function, accessor, buffer, f"Input {quoted(buffer.name)}")
        for accessor, buffer in function.inputs.items()
    ]
    parts += [
        _port(bundle, function, accessor, buffer, f"Output {quoted(name)}")
        for accessor, (name, buffer) in zip(function.outputs, function.method.outputs)
    ]
    what = "the model" if function.variant == MAIN else f"the variant {quoted(function.variant)}"
    comment = f"/* Runs {what}. Returns 0, or a negative number if the driver fails. */"
    return "\n\n".join([*parts, f"{comment}\nint {function.name}(void);"])


def _port(bundle: Bundle, function: Function, accessor: str, buffer: Buffer, title: str) -> str:
    form, macro, element = buffer.form, accessor.upper(), element_type(buffer)
    facts: dict[str, object] = {
        "OFFSET": function.offsets[buffer],
        "BYTES": size_bytes(form),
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
            f"    return ({element} *)(void *)({bundle.name}_arena + {macro}_OFFSET);",
            "}",
        ]
    )
