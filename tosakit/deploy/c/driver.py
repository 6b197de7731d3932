"""The C that concerns Arm's Ethos-U driver: its settings, and the calls that run a stream."""

from tosakit.backends import CommandStream, Driver
from tosakit.deploy.c.bundle import Bundle
from tosakit.deploy.c.memories import placed
from tosakit.deploy.c.text import byte_array, quoted

_PRODUCTS = {"u55": 0, "u65": 1, "u85": 2}  # The driver's ETHOSU_PRODUCT_U55 and so on.


def declarations(bundle: Bundle, driver: Driver) -> str:
    name, macro, memories = bundle.name, bundle.macro, driver.memories
    settings = "\n".join(f"#define {macro}_{key} {value}" for key, value in driver.settings.items())
    fast = "The model needs no fast memory from ethosu_init()."
    if bundle.fast_arena_bytes:
        fast = (
            f"The fast arena must lie in {memories['fast_arena']}. If ethosu_init() is given fast "
            f"memory, the driver uses\n * that instead, and it must hold {macro}_FAST_ARENA_BYTES."
        )
    return f"""\
/* The NPU is an Ethos-{driver.family.upper()} with {driver.macs} MACs, in the memory mode \
{quoted(driver.memory_mode)}.
 * The commands and weights must lie in {memories["constants"]}, and the arena in \
{memories["arena"]}.
 * {fast}
 *
 * Build the driver with NPU_QCONFIG and each NPU_REGIONCFG_n as below, as {name}.cmake does. They
 * choose the bus port of the commands, the weights, the arena and the fast arena: 0 and 1 are AXI0
 * (AXI_SRAM), and 2 and 3 are AXI1 (AXI_EXT). With ETHOSU_MULTI_VARIANT, they are the values for
 * this NPU's config_select hook. Initialize the driver before you call any function here. */
{settings}

/* Sets the argument that the driver hands to ethosu_inference_begin() and _end(). */
void {name}_set_user_arg(void *argument);{_copier(bundle) * (memories["constants"] != "flash")}"""


def _copier(bundle: Bundle) -> str:
    start, end, image = (f"{bundle.name}_constants_{part}" for part in ("start", "end", "image"))
    return f"""

/* Copies the commands and weights from flash to the {bundle.memories["constants"]} where \
{bundle.name}.ld puts them.
 * Call it once at start-up, and then clean the data cache. */
extern uint8_t {start}[], {end}[], {image}[];
static inline void {bundle.name}_copy_constants(void) {{
    size_t bytes = (uintptr_t){end} - (uintptr_t){start};
    for (size_t i = 0; i < bytes; i++) {start}[i] = {image}[i];
}}"""


def checks(bundle: Bundle, driver: Driver) -> str:
    """The driver's build exports these macros. Wherever they can be seen, they must agree."""
    macro, npu = bundle.macro, f"ethos-{driver.family}-{driver.macs}"
    others = [f"defined(ETHOS{family.upper()})" for family in _PRODUCTS if family != driver.family]
    lines = [
        f"#if !defined({macro}_NO_DRIVER_CHECK) && !defined(ETHOSU_MULTI_VARIANT)",
        f"#if {' || '.join(others)} || (defined(ETHOSU_MACS) && ETHOSU_MACS != {driver.macs})",
        f'#error "The driver is built for another NPU than {npu}"',
        "#endif",
    ]
    for key in driver.settings:
        if key != "NPU_REGIONCFG_2" or bundle.fast_arena_bytes:
            lines += [
                f"#if defined({key}) && ({key} + 0) / 2 != {macro}_{key} / 2",
                f'#error "{key} names the wrong bus port for the memory mode: see {bundle.name}.h"',
                "#endif",
            ]
    return "\n".join([*lines, "#endif"])


def definitions(bundle: Bundle, driver: Driver) -> list[str]:
    macro, attributes = bundle.macro, placed(bundle, "commands")
    weights = "(uintptr_t)weights" if bundle.weights else "0"
    fast = "(uintptr_t)fastarena" if bundle.fast_arena_bytes else "0"
    product, log2_macs = _PRODUCTS[driver.family], driver.macs.bit_length() - 1
    calling = f"""\
/* Older drivers lack these two, and can only block. */
__attribute__((weak)) int ethosu_invoke_async(struct ethosu_driver *, const void *, const int,
                                              uint64_t *const, const size_t *, const int, void *);
__attribute__((weak)) int ethosu_wait(struct ethosu_driver *, bool);

static struct ethosu_driver *driver;
static void *userarg;

void {bundle.name}_set_user_arg(void *argument) {{ userarg = argument; }}

static int released(int status) {{
    ethosu_release_driver(driver);
    return status > 0 ? -status : status;
}}

static int invoke(const uint8_t *commands, int length, size_t offset, size_t constant,
                  size_t working, size_t fast) {{
    /* The driver keeps these addresses until the NPU has finished. */
    static uint64_t bases[3];
    static size_t sizes[3];
    int status;
    bases[0] = {weights} + offset;
    bases[1] = (uintptr_t)arena;
    bases[2] = {fast};
    sizes[0] = constant;
    sizes[1] = working;
    sizes[2] = fast;
#ifdef ETHOSU_MULTI_VARIANT
    driver = ethosu_reserve_driver_ex({product}, {log2_macs});
#else
    driver = ethosu_reserve_driver();
#endif
    if (driver == NULL) return {macro}_ERROR_DRIVER;
    if (blocking)
        return released(ethosu_invoke_v3(driver, commands, length, bases, sizes, 3, userarg));
    if (!ethosu_invoke_async) return released({macro}_ERROR_DRIVER);
    status = ethosu_invoke_async(driver, commands, length, bases, sizes, 3, userarg);
    return status == 0 ? {macro}_RUNNING : released(status);
}}"""
    return [
        *(byte_array(array, data, attributes) for data, array in bundle.commands.items()),
        calling,
    ]


def collecting(bundle: Bundle) -> list[str]:
    """Statements that take a run past each stream that has finished, or that `block` waits for."""
    return [
        f"while (outcome == {bundle.macro}_RUNNING) {{",
        "    int status = ethosu_wait(driver, block);",
        "    if (status > 0 && !block) break;",
        "    advance(released(status));",
        "}",
    ]


def invocation(bundle: Bundle, stream: CommandStream) -> str:
    commands = bundle.commands[stream.commands], len(stream.commands)
    weights = bundle.weight_offsets[stream.weights], len(stream.weights)
    arguments = (*commands, *weights, stream.arena_bytes, stream.fast_arena_bytes)
    return f"invoke({', '.join(map(str, arguments))})"
