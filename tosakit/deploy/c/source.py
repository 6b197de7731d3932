"""The source file: the arrays, and the functions that call the driver."""

from tosakit.deploy.c.bundle import Bundle, Function
from tosakit.deploy.c.conversion import conversion
from tosakit.deploy.c.self_test import self_test
from tosakit.deploy.c.text import NOTICE, byte_array, quoted
from tosakit.deploy.forms import size_bytes
from tosakit.deploy.layout import ALIGNMENT
from tosakit.deploy.plan import Buffer, Step

_SECTIONS = {"COMMANDS": ".rodata", "WEIGHTS": ".rodata", "ARENA": ".bss", "FAST_ARENA": ".bss"}


def source(bundle: Bundle) -> str:
    name, macro = bundle.name, bundle.macro
    rounds = any(step.converts for function in bundle.functions for step in function.steps)
    includes = [f'"{name}.h"', *["<math.h>"] * rounds, "<string.h>", '"ethosu_driver.h"']
    sections = (
        f"#ifndef {macro}_{kind}_SECTION\n"
        f'#define {macro}_{kind}_SECTION "{usual}.ethosu_{kind.lower()}.{name}"\n#endif'
        for kind, usual in _SECTIONS.items()
    )
    arenas = [f"uint8_t {name}_arena[{macro}_ARENA_BYTES] {_placed(bundle, 'ARENA')};"]
    if bundle.fast_arena_bytes:
        placed = _placed(bundle, "FAST_ARENA")
        arenas.append(f"static uint8_t fastarena[{macro}_FAST_ARENA_BYTES] {placed};")
    parts = [
        "\n".join([NOTICE, *(f"#include {file}" for file in includes)]),
        "\n".join(["/* The NPU must be able to reach these sections. */", *sections]),
        "\n".join(arenas),
        _invoke(bundle),
        *_state(bundle),
        *(part for at, f in enumerate(bundle.functions) for part in _run(bundle, at, f)),
        self_test(bundle),
    ]
    return "\n\n".join(parts) + "\n"


def _placed(bundle: Bundle, kind: str) -> str:
    return f"__attribute__((aligned({ALIGNMENT}), section({bundle.macro}_{kind}_SECTION)))"


def _invoke(bundle: Bundle) -> str:
    fast = "(uintptr_t)fastarena" if bundle.fast_arena_bytes else "0"
    return f"""\
static int invoke(const uint8_t *commands, int command_bytes, const uint8_t *weights,
                  size_t weight_bytes, size_t arena_bytes, size_t fast_arena_bytes) {{
    uint64_t bases[3] = {{(uintptr_t)weights, (uintptr_t){bundle.name}_arena, {fast}}};
    size_t sizes[3] = {{weight_bytes, arena_bytes, fast_arena_bytes}};
    struct ethosu_driver *driver = ethosu_reserve_driver();
    int status;
    if (driver == NULL) return -1;
    status = ethosu_invoke_v3(driver, commands, command_bytes, bases, sizes, 3, NULL);
    ethosu_release_driver(driver);
    return status > 0 ? -status : status;
}}"""


def _state(bundle: Bundle) -> list[str]:
    parts, resets = [], []
    for buffer, array in bundle.lasting.items():
        assert buffer.initial is not None
        size, first = size_bytes(buffer.form), buffer.initial.tobytes()
        parts.append(f"/* {quoted(buffer.name)} */\nstatic uint8_t {array}[{max(size, 1)}];")
        if any(first):
            parts.append(byte_array(f"first_{array}", first))
            resets.append(f"    memcpy({array}, first_{array}, {size});")
        else:
            resets.append(f"    memset({array}, 0, {size});")
    reset = [f"void {bundle.name}_reset(void) {{", *resets, "    started = 1;", "}"]
    return [*parts, "static int started;", "\n".join(reset)]


def _run(bundle: Bundle, number: int, function: Function) -> list[str]:
    arrays = []
    for index, stream in enumerate(function.firmware):
        for kind, data in (("commands", stream.commands), ("weights", stream.weights)):
            placed = _placed(bundle, kind.upper())
            arrays.append(byte_array(f"{kind}_{number}_{index}", data, placed))
    lines = ["int status;", f"if (!started) {bundle.name}_reset();"]
    for step in function.steps:
        if step.delegate is not None:
            lines += _call(bundle, function, step, f"{number}_{step.delegate}")
            continue
        (source,), (result,) = step.operands, step.results
        to, start = bundle.address(function, result), bundle.address(function, source)
        if step.converts:
            lines += conversion(source, result, start, to)
        else:
            lines.append(f"memcpy({to}, {start}, {size_bytes(result.form)});")
    body = "".join(f"    {line}\n" for line in [*lines, "return 0;"])
    return [*arrays, f"int {function.name}(void) {{\n{body}}}"]


def _call(bundle: Bundle, function: Function, step: Step, suffix: str) -> list[str]:
    assert step.delegate is not None
    stream = function.firmware[step.delegate]

    def copy(buffer: Buffer, offset: int, inwards: bool) -> list[str]:
        ends = [bundle.address(function, buffer), f"{bundle.name}_arena + {offset}"]
        to, start = reversed(ends) if inwards else ends
        return [f"memcpy({to}, {start}, {size_bytes(buffer.form)});"] * (to != start)

    lines = []
    for buffer, slot in zip(step.operands, stream.inputs, strict=True):
        lines += copy(buffer, slot.offset, inwards=True)
    lines += [
        f"status = invoke(commands_{suffix}, {len(stream.commands)}, weights_{suffix}, "
        f"{len(stream.weights)}, {stream.arena_bytes}, {stream.fast_arena_bytes});",
        "if (status != 0) return status;",
    ]
    for buffer, slot in zip(step.results, stream.outputs, strict=True):
        lines += copy(buffer, slot.offset, inwards=False)
    return lines
