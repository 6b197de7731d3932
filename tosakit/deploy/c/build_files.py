"""The CMake file and the linker fragment that go beside the code."""

from tosakit.deploy.c.bundle import Bundle
from tosakit.deploy.c.memories import sections
from tosakit.deploy.c.text import NOTICE, NOTICE_TEXT
from tosakit.deploy.layout import ALIGNMENT


def cmake_file(bundle: Bundle) -> str:
    name, library = bundle.name, f"tosakit_{bundle.name}"
    text = f"""\
# {NOTICE_TEXT}
# include() it, and link your firmware to {library}.

add_library({library} STATIC "${{CMAKE_CURRENT_LIST_DIR}}/{name}.c")
target_include_directories({library} PUBLIC "${{CMAKE_CURRENT_LIST_DIR}}")
target_link_libraries({library} PUBLIC m)
# This lets your linker script INCLUDE {name}.ld.
target_link_directories({library} INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}")
"""
    if bundle.driver is None:
        return text
    settings = " ".join(f"{key}={value}" for key, value in bundle.driver.settings.items())
    return f"""\
{text}
# Add Arm's driver first. If your SDK builds it under another name, link {library} to that, and
# give it the settings below yourself.
if(TARGET ethosu_core_driver)
  target_link_libraries({library} PUBLIC ethosu_core_driver)
  foreach(tosakit_setting {settings})
    # A setting that the board or another model has made stays, and {name}.c checks it.
    string(REGEX MATCH "^[^=]+=" tosakit_key ${{tosakit_setting}})
    get_target_property(tosakit_made ethosu_core_driver COMPILE_DEFINITIONS)
    list(FILTER tosakit_made INCLUDE REGEX "^${{tosakit_key}}")
    if(tosakit_made)
      target_compile_definitions({library} PRIVATE ${{tosakit_made}})
    else()
      target_compile_definitions(ethosu_core_driver PRIVATE ${{tosakit_setting}})
    endif()
  endforeach()
endif()
"""


def linker_fragment(bundle: Bundle) -> str:
    name, named = bundle.name, sections(bundle)
    regions = {use: f"MODEL_{memory.upper()}" for use, memory in bundle.memories.items()}
    parts, used = [], set()
    if constants := [section for kind, section in named.items() if "arena" not in kind]:
        place = regions["constants"]
        used |= {place, "MODEL_FLASH"}
        parts.append(f"""\
.{name}_constants : ALIGN({ALIGNMENT}) {{
    {name}_constants_start = .;
    *({" ".join(constants)})
    {name}_constants_end = .;
}} > {place}{" AT > MODEL_FLASH" * (place != "MODEL_FLASH")}
{name}_constants_image = LOADADDR(.{name}_constants);""")
    for kind in (kind for kind in named if "arena" in kind):
        used.add(regions[kind])
        parts.append(
            f".{name}_{kind} (NOLOAD) : ALIGN({ALIGNMENT}) {{ *({named[kind]}) }} > {regions[kind]}"
        )
    body = "\n\n".join(parts)
    return f"""\
{NOTICE}
/* INCLUDE it in your linker script's SECTIONS, before the rules for .rodata and .bss.
 * Name your memories for it with REGION_ALIAS: {", ".join(sorted(used))}. */

{body}
"""
