"""Modules import each other in one direction only, and each dependency has one user."""

import ast
import functools
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import bytewarp

ROOT = Path(__file__).parent.parent
SIBLINGS = {"tracer": set(), "lowering": {"tracer"}, "runtime": set(), "jit": {"tracer", "lowering", "runtime"}}
CONFINED = {"llvmlite": "lowering", "bytecode": "tracer/decode", "opcode": "tracer/decode"}
LAYERS = [
    {"core"},
    {"deferred"},
    {"tiles"},
    {"backward"},
    {"kernels"},
    {"acceleration"},
    {"cuda", "cpp", "cli", "torch", "jax", "tuning", "extend"},
]
"""The parts of `jit/`. Each may import those before it."""


@functools.cache
def modules():
    """Return the path of each module of the package, by its name."""
    found = {}
    for folder in SIBLINGS:
        for path in sorted((ROOT / folder).rglob("*.py")):
            name = ".".join(("bytewarp", *path.relative_to(ROOT / "jit" if folder == "jit" else ROOT).parts))
            found[name.removesuffix(".py").removesuffix(".__init__")] = path.relative_to(ROOT)
    return found


@functools.cache
def imported_by(path):
    """Return the dotted names that a file imports, at any depth. `bw.name` counts as an import from the name's home."""
    names, homes = [], bytewarp._HOMES
    for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module or ''}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ("bw", "bytewarp"):
            names.append(f"bytewarp.{node.attr}")
    public = {f"bytewarp.{name}": f"{home}.{name}" for name, home in homes.items()}
    return [public.get(name, name) for name in names]


def imports(folder):
    return [(path, name) for path in modules().values() if path.is_relative_to(folder) for name in imported_by(path)]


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
    public = {f"{home}.{name}" for name, home in bytewarp._HOMES.items()}
    private = [(path, name) for path, name in imports("jit/kernels") if name not in public]
    assert [(path, name) for path, name in private if owner(name) not in (None, "jit")] == []


def test_each_part_of_the_package_builds_only_on_those_before_it():
    rank = {part: place for place, layer in enumerate(LAYERS) for part in layer}
    assert [
        (path, name)
        for path, name in imports("jit")
        if name.startswith("bytewarp.")
        and rank.get(name.split(".")[1], 0) > rank.get(Path(path.parts[1]).stem, len(LAYERS))
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = {
        module: {name if name in modules() else name.rpartition(".")[0] for name in imported_by(path)} - {module}
        for module, path in modules().items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(modules())


def test_the_reading_order_is_short():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    files = re.findall(r"\(\.\./(\S+\.py)\)", page.partition("## Reading order")[2].partition("\n## ")[0])
    assert 0 < len(files) <= 20
    assert sum(len((ROOT / name).read_bytes().splitlines()) for name in files) <= 4000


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
