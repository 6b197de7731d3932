"""The source file: the arrays, and the functions that run each delegate in turn."""

from tosakit.backends import CommandStream
from tosakit.codegen import preamble
from tosakit.deploy.c import driver, memories
from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.conversion import conversion
from tosakit.deploy.c.processor import ProcessorCode
from tosakit.deploy.c.self_test import self_test
from tosakit.deploy.c.text import NOTICE, braced, byte_array, indented, quoted
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.plan import Buffer


def source(bundle: Bundle) -> str:
    npu, macro = bundle.driver, bundle.macro
    includes = [
        f'"{bundle.name}.h"',
        "<stdbool.h>",
        "<string.h>",
        *['"ethosu_driver.h"'] * bool(npu),
    ]
    progress = f"""\
/* A run is a row of stages, each of which ends with a delegate. A stage returns 0 to go on,
 * {macro}_RUNNING if it has left the NPU at work, FINISHED, or an error. */
enum {{ FINISHED = 2 }};
static int (*running)(int stage);
static int upcoming, outcome = {macro}_ERROR_ORDER;
static bool blocking, started;"""
    parts = [
        "\n".join([NOTICE, *(f"#include {file}" for file in includes)]),
        *([driver.checks(bundle, npu)] if npu else ()),
        # This comes first, so that its local names shadow none of the variables below.
        *([preamble(), bundle.constants.source] if bundle.processor_code else ()),
        *(code.source for code in bundle.processor_code),
        progress,
        *memories.definitions(bundle),
        *(driver.definitions(bundle, npu) if npu else ()),
        *_state(bundle),
        _scheduler(bundle),
        *(part for function in bundle.functions for part in _run(bundle, function)),
        self_test(bundle),
    ]
    return "\n\n".join(parts) + "\n"


def _state(bundle: Bundle) -> list[str]:
    parts, resets = [], []
    for buffer, array in bundle.lasting.items():
        assert buffer.initial is not None
        size, first = size_bytes(buffer.form), buffer.initial.tobytes()
        parts.append(f"/* {quoted(buffer.name)} */\nstatic uint8_t {array}[{max(size, 1)}];")
        if any(first):
            parts.append(byte_array(f"first{array}", first))
            resets.append(f"memcpy({array}, first{array}, {size});")
        else:
            resets.append(f"memset({array}, 0, {size});")
    return [*parts, braced(f"void {bundle.name}_reset(void)", [*resets, "started = true;"])]


def _scheduler(bundle: Bundle) -> str:
    name, macro = bundle.name, bundle.macro
    missing = " || ".join(f"{block.pointer} == NULL" for block in memories.suppliables(bundle))
    collecting = driver.collecting(bundle) if bundle.driver else ["(void)block;"]
    return f"""\
static int unready(void) {{
    if (outcome == {macro}_RUNNING) return {macro}_ERROR_ORDER;
    return {missing} ? {macro}_ERROR_MEMORY : 0;
}}

static int advance(int status) {{
    while (status == 0) status = running(upcoming++);
    return outcome = status == FINISHED ? 0 : status;
}}

static int begin(int (*stages)(int), bool block) {{
    int status = unready();
    if (status == {macro}_ERROR_ORDER) return status;
    if (!started) {name}_reset();
    running = stages;
    upcoming = 0;
    blocking = block;
    return advance(status) < 0 ? outcome : 0;
}}

{braced("static int collect(bool block)", [*collecting, "return outcome;"])}

int {name}_wait(void) {{ return collect(true); }}
int {name}_poll(void) {{ return collect(false); }}"""


def _run(bundle: Bundle, function: Function) -> list[str]:
    def copy(buffer: Buffer, offset: int, inwards: bool) -> list[str]:
        ends = [bundle.address(function, buffer), f"arena + {offset}"]
        to, start = reversed(ends) if inwards else ends
        return [f"memcpy({to}, {start}, {size_bytes(buffer.form)});"] * (to != start)

    stages: list[list[str]] = [[]]
    for step in function.steps:
        if step.delegate is None:
            (source,), (result,) = step.operands, step.results
            to, start = bundle.address(function, result), bundle.address(function, source)
            plain = [f"memcpy({to}, {start}, {size_bytes(result.form)});"]
            stages[-1] += conversion(source, result, start, to) if step.converts else plain
            continue
        code = function.firmware[step.delegate]
        for buffer, slot in zip(step.operands, code.inputs, strict=True):
            stages[-1] += copy(buffer, slot.offset, inwards=True)
        if isinstance(code, ProcessorCode):
            stages[-1].append(f"return {code.entry}(arena) ? {bundle.macro}_ERROR_INPUT : 0;")
        else:
            assert isinstance(code, CommandStream)
            stages[-1].append(f"return {driver.invocation(bundle, code)};")
        stages.append([])
        for buffer, slot in zip(step.results, code.outputs, strict=True):
            stages[-1] += copy(buffer, slot.offset, inwards=False)
    stages[-1].append("return FINISHED;")
    labels = [*(f"case {number}:" for number in range(len(stages) - 1)), "default:"]
    cases = [line for label, lines in zip(labels, stages) for line in (label, *indented(lines))]
    return [
        braced(f"static int {function.stages}(int stage)", ["switch (stage) {", *cases, "}"]),
        f"int {function.name}(void) {{ return begin({function.stages}, true); }}\n"
        f"int {function.starter}(void) {{ return begin({function.stages}, false); }}",
    ]
