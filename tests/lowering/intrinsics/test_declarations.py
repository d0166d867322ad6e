"""Every declaration assembles for each architecture that it claims, and the reference page shows it."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

import bytewarp as bw
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.intrinsics import EXPORTS, reference

ARCHITECTURES = ("sm_75", "sm_80", "sm_90a", "sm_100a", "sm_120")
DECLARATIONS = reference.declarations()
PAGE = Path(__file__).parents[3] / "docs" / "intrinsics-reference.md"


def assemble(ptx, folder):
    source = folder / "kernel.ptx"
    source.write_text(ptx)
    target = re.search(r"\.target (\w+)", ptx)[1]
    command = ["ptxas", f"-arch={target}", "-O0", source, "-o", folder / "kernel.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stderr}\n{ptx}"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize("declared", DECLARATIONS, ids=str)
@pytest.mark.slow
def test_it_assembles_wherever_it_is_not_refused(declared, tmp_path):
    example = declared.example
    kernel, accepted = bw.kernel(example.kernel, **dict(example.options)), []
    for arch in ARCHITECTURES:
        try:
            compiled = kernel.compile(*example.arguments(), arch=arch)
        except bw.CompileError as error:
            needed = re.search(r"needs (sm_.*), compiling for", error.cause)
            assert needed, error
            sm, wanted = Architecture.parse(arch).sm, [int(number) for number in re.findall(r"\d+", needed[1])]
            assert sm not in wanted if needed[1].endswith("a") else sm < wanted[0]
            continue
        assert any(re.search(rf"\b{declared.name}\b", text) for text in compiled.stages.values())
        assert ".extern .func" not in compiled.ptx
        assemble(compiled.ptx, tmp_path)
        accepted.append(arch)
    assert accepted


def test_everything_up_to_hopper_has_a_cpu_behaviour():
    without = {declared.name for declared in DECLARATIONS if "cpu" not in declared.lowerings}
    # The CPU carries out a grid sync and builds a fragment without these two operations.
    gpu_only = {"grid_workspace", "fragment_of"}
    assert {name for name in without if not name.startswith("tcgen05")} - gpu_only == {"inline_ptx"}


def test_every_public_name_exists():
    assert all(getattr(bw, name).__doc__ for names in EXPORTS.values() for name in names.split())


def test_the_reference_page_is_current():
    command = f"python -m {reference.__name__} > docs/{PAGE.name}"
    assert PAGE.read_text(encoding="utf-8") == reference.page(), f"run: {command}"
