"""The four folders import each other in one direction only, and each dependency has one user."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SIBLINGS = {"tracer": set(), "lowering": {"tracer"}, "runtime": set(), "jit": {"tracer", "lowering", "runtime"}}
CONFINED = {"llvmlite": "lowering", "bytecode": "tracer/decode", "opcode": "tracer/decode"}


def imports(folder):
    """Yield each file under a folder with the dotted names that it imports, at any depth."""
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = "." * node.level + (node.module or "")
                yield from ((path.relative_to(ROOT), f"{module}.{alias.name}") for alias in node.names)


def owner(name):
    """Return the folder that holds a module of ours. `errors` is a leaf that belongs to none."""
    package, _, rest = name.partition(".")
    part = rest.partition(".")[0]
    if package != "bytewarp" or part == "errors":
        return None
    return part if part in SIBLINGS else "jit"


@pytest.mark.parametrize("folder", SIBLINGS)
def test_a_folder_imports_only_what_lies_below_it(folder):
    allowed = {None, folder, *SIBLINGS[folder]}
    assert [(path, name) for path, name in imports(folder) if owner(name) not in allowed or name[0] == "."] == []


def test_errors_is_a_leaf():
    assert [name for path, name in imports("jit") if path == Path("jit/errors.py") and owner(name)] == []


def test_the_shipped_kernels_use_only_the_public_api():
    assert [(path, name) for path, name in imports("jit/kernels") if owner(name) not in (None, "jit")] == []


def test_llvm_and_opcodes_each_have_one_user():
    strays = [
        (path, name)
        for folder in SIBLINGS
        for path, name in imports(folder)
        if not path.is_relative_to(CONFINED.get(name.partition(".")[0], "."))
    ]
    assert strays == []


def test_the_compiler_never_reads_source():
    readers = {"ast", "inspect.getsource", "inspect.getsourcelines"}
    assert [
        (path, name) for folder in ("tracer", "lowering") for path, name in imports(folder) if name in readers
    ] == []


def test_importing_the_package_loads_neither_llvm_nor_the_driver(tmp_path):
    script = "import sys, bytewarp; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [name for name in loaded.stdout.split() if name.startswith(("llvmlite", "cuda.bindings", "cuda.core"))] == []
