"""The linker's sections, and the blocks of memory that the caller may supply instead."""

from typing import NamedTuple

from tosakit.deploy.c.bundle import Bundle
from tosakit.deploy.c.text import byte_array
from tosakit.deploy.layout import ALIGNMENT

_LEAST_ALIGNMENT = 16  # The driver refuses less.


class Suppliable(NamedTuple):
    """A block that is a public array, unless the caller gives its address."""

    kind: str
    size: int
    data: bytes | None = None
    """Its contents, if it is constant."""

    @property
    def pointer(self) -> str:
        """The variable that holds its address. With no underscore, no public name can equal it."""
        return self.kind.replace("_", "")

    @property
    def qualifier(self) -> str:
        return "" if self.data is None else "const "


def suppliables(bundle: Bundle) -> list[Suppliable]:
    blocks = [
        Suppliable("arena", bundle.arena_bytes),
        Suppliable("fast_arena", bundle.fast_arena_bytes),
        Suppliable("weights", len(bundle.weights), bundle.weights),
    ]
    return [block for block in blocks if block.size]


def sections(bundle: Bundle) -> dict[str, str]:
    """The usual name of each section that the code fills."""
    kinds = [*["commands"] * bool(bundle.commands), *(block.kind for block in suppliables(bundle))]
    prefix = "ethosu_" if bundle.driver else "model_"
    return {k: f".{'bss' if 'arena' in k else 'rodata'}.{prefix}{k}.{bundle.name}" for k in kinds}


def placed(bundle: Bundle, kind: str) -> str:
    return f"PLACED({bundle.macro}_{kind.upper()}_SECTION)"


def declarations(bundle: Bundle) -> str:
    name, macro = bundle.name, bundle.macro
    arrays = "\n".join(
        f"extern {block.qualifier}uint8_t {name}_{block.kind}"
        f"[{f'{macro}_{block.kind.upper()}_BYTES' if block.data is None else ''}];"
        for block in suppliables(bundle)
    )
    setters = "\n".join(f"{_setter(bundle, block)};" for block in suppliables(bundle))
    switches = ", ".join(f"{macro}_EXTERNAL_{b.kind.upper()}" for b in suppliables(bundle))
    flashing = f"\n * {bundle.weights_file} holds the weights, to be flashed apart."
    return f"""\
#define {macro}_ARENA_BYTES {bundle.arena_bytes}
#define {macro}_FAST_ARENA_BYTES {bundle.fast_arena_bytes}
#define {macro}_WEIGHTS_BYTES {len(bundle.weights)}
{arrays}

/* Uses your memory instead of an array above. The arena keeps nothing between runs, so models that
 * take turns can share one. Align it to {_LEAST_ALIGNMENT} bytes, or to {ALIGNMENT} if there is \
a data cache.{flashing * bool(bundle.weights)}
 * Returns 0, or an error if the memory is misaligned or too small, or if a run is in progress.
 * To leave an array out, compile {name}.c with its macro:
 * {switches}. */
{setters}

/* The arena that is in use. */
uint8_t *{name}_arena_address(void);"""


def definitions(bundle: Bundle) -> list[str]:
    macro = bundle.macro
    names = (
        f"#ifndef {macro}_{kind.upper()}_SECTION\n"
        f'#define {macro}_{kind.upper()}_SECTION "{usual}"\n#endif'
        for kind, usual in sections(bundle).items()
    )
    placing = f"""\
#ifdef __ELF__
#define PLACED(name) __attribute__((aligned({ALIGNMENT}), section(name)))
#else
#define PLACED(name) __attribute__((aligned({ALIGNMENT})))
#endif"""
    return [
        "\n".join([*names, placing]),
        *(_definition(bundle, block) for block in suppliables(bundle)),
        f"uint8_t *{bundle.name}_arena_address(void) {{ return arena; }}",
    ]


def _setter(bundle: Bundle, block: Suppliable) -> str:
    return f"int {bundle.name}_set_{block.kind}({block.qualifier}void *memory, size_t bytes)"


def _definition(bundle: Bundle, block: Suppliable) -> str:
    macro, array = bundle.macro, f"{bundle.name}_{block.kind}"
    size, attributes = f"{array.upper()}_BYTES", placed(bundle, block.kind)
    if block.data is None:
        definition = f"uint8_t {array}[{size}] {attributes};"
    else:
        definition = byte_array(array, block.data, attributes, static=False)
    element = f"{block.qualifier}uint8_t"
    return f"""\
#ifdef {macro}_EXTERNAL_{block.kind.upper()}
static {element} *{block.pointer};
#else
{definition}
static {element} *{block.pointer} = {array};
#endif

{_setter(bundle, block)} {{
    if (outcome == {macro}_RUNNING) return {macro}_ERROR_ORDER;
    if (memory == NULL || (uintptr_t)memory % {_LEAST_ALIGNMENT} != 0 || bytes < {size})
        return {macro}_ERROR_MEMORY;
    {block.pointer} = ({element} *)memory;
    return 0;
}}"""
