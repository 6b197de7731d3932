"""One self-contained HTML page that shows a TOSA file or a program."""

import html
import json
from importlib.resources import files
from string import Template

from tosakit.inspection.program import InspectedProgram
from tosakit.inspection.report.views import file_view, program_view
from tosakit.inspection.summary import Inspected

_SCRIPTS = (
    "elements.js",
    "layout.js",
    "graph.js",
    "panels.js",
    "memory.js",
    "search.js",
    "places.js",
    "page.js",
)


def page(title: str, shown: Inspected | InspectedProgram) -> str:
    if isinstance(shown, Inspected):
        views = [file_view(shown)]
    else:
        views = [program_view(shape) | {"variant": name} for name, shape in shown.shapes.items()]
    template, style, *scripts = (
        files(__name__).joinpath(name).read_text("utf-8")
        for name in ("page.html", "page.css", *_SCRIPTS)
    )
    # With no "<" in the data, no name can end its element.
    data = json.dumps({"title": title, "views": views}, separators=(",", ":"))
    return Template(template).substitute(
        style=style, script="\n".join(scripts), data=data.replace("<", "\\u003c")
    )


def inline(text: str) -> str:
    """A page in a frame of its own, for a notebook."""
    style = "width:100%;height:700px;box-sizing:border-box;border:1px solid #8884;border-radius:6px"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(text)}"></iframe>'
