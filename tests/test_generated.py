"""The files that `make generate` writes are up to date."""

import ast
from pathlib import Path

from bytewarp.cli.generate import host_api, stubs

ROOT = Path(__file__).parent.parent


def without_layout(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            node.value = " ".join(node.value.split())
    return ast.unparse(tree)


def test_the_stub_is_current():
    stored = (ROOT / "jit/__init__.pyi").read_text(encoding="utf-8")
    assert without_layout(stored) == without_layout(stubs.stub()), "run: make generate"


def test_the_host_reference_is_current():
    assert (ROOT / "docs/host-api.md").read_text(encoding="utf-8") == host_api.page(), "run: make generate"
