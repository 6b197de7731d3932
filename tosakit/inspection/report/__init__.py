"""One self-contained HTML page that shows a TOSA file or a program."""

import html
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template

from tosakit.inspection.summary import Inspected, delegates_of, layer_errors
from tosakit.runtime.bundle import Bundle


def page(title: str, inspected: Sequence[Inspected], saved: Bundle | None = None) -> str:
    from tosakit.inspection.report.drawing import file_drawings, program_drawing

    drawings = [view for i, file in enumerate(inspected) for view in file_drawings(file, i)]
    if saved and (saved.manifest["fallbacks"] or not drawings):
        drawings.insert(0, program_drawing(saved))
    data = {
        "title": title,
        "files": [file.summary() for file in inspected],
        "drawings": drawings,
        "program": saved and {key: saved.manifest[key] for key in ("target", "npu", "fallbacks")},
        "errors": layer_errors(saved) if saved else [],
    }
    template, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    # With no "<" in the data, no name can end its element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(template).substitute(style=style, script=script, data=text)


def of_program(title: str, saved: Bundle) -> str:
    return page(title, delegates_of(saved), saved)


def inline(text: str) -> str:
    """A page in a frame of its own, for a notebook."""
    style = "width:100%;height:640px;border:1px solid #8884;border-radius:6px"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(text)}"></iframe>'
