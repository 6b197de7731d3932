"""The docs' code runs, in order within each page, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(page):
    """A page's Python, with its `tosakit` commands as calls between the blocks."""
    lines = []
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            lines.append(code)
        elif language == "sh":
            commands = [shlex.split(line, comments=True) for line in code.splitlines()]
            calls = [
                [sys.executable, "-m", *words] for words in commands if words[:1] == ["tosakit"]
            ]
            lines += [f"__import__('subprocess').run({call!r}, check=True)" for call in calls]
    return "\n".join(lines)


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(script_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub("['`,]", "", h.lower()).replace(" ", "-") for h in headings]
