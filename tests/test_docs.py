"""Runs the `python` blocks of each page as one script, whose line numbers are the page's.

A comment on the line before a block restricts it: `<!-- needs: gpu -->`, or `<!-- needs: gpu torch -->` with modules.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(
    r"^(?: *<!-- needs: (?P<needs>[^>]*?) -->\n+)?(?P<indent> *)```python\n(?P<code>.*?)^(?P=indent)```", re.M | re.S
)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")


def script_of(page, target):
    script = ""
    for block in BLOCK.finditer(page):
        needs = (block["needs"] or "").split()
        if all(target == "cuda" if need == "gpu" else importlib.util.find_spec(need) for need in needs):
            script += "\n" * (page.count("\n", 0, block.start("code")) - script.count("\n"))
            script += re.sub(f"(?m)^{block['indent']}", "", block["code"])
    return script


def test_blocks_keep_their_lines_and_obey_their_needs():
    page = "text\n```python\na\n```\n<!-- needs: gpu -->\n```python\nb\n```\n- item\n  ```python\n  c\n  ```\n"
    assert script_of(page, "cpu") == "\n\na" + "\n" * 8 + "c\n"
    assert script_of(page, "cuda").split() == ["a", "b", "c"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, target, tmp_path):
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(script_of(page.read_text(encoding="utf-8"), target), encoding="utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    assert [link for link in LINK.findall(prose) if not (page.parent / link).exists()] == []
