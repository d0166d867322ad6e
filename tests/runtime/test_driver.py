"""Choosing the target, the driver's faults, and the other runtime tests on two simulated GPUs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from bytewarp.runtime.memory.strided import copy_ptx
from tests.runtime.kernels import run_script

SIMULATED = [f"test_{name}.py" for name in "arrays staging pageable streams launch exchange".split()]


def simulate(source, target="", **options):
    prologue = f"""
        from bytewarp import runtime
        from tests.runtime import kernels, simulated_driver
        (simulated := simulated_driver.Driver(**{options!r})).install()
    """
    return run_script(prologue + "    " + source.strip(), env=os.environ | {"BYTEWARP_TARGET": target})


def test_the_runtime_on_two_simulated_gpus():
    paths = [str(Path(__file__).with_name(name)) for name in SIMULATED]
    script = f"""
        import pytest
        plugins = ["-p", "no:cacheprovider", "-p", "tests.runtime.simulated_driver"]
        sys.exit(pytest.main(["-q", "-Werror", *plugins, *{paths!r}]))
    """
    environment = os.environ | {"BYTEWARP_TARGET": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = run_script(script, env=environment)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


def test_importing_does_not_load_the_driver():
    result = run_script("import bytewarp.runtime; print([name for name in sys.modules if 'bindings.driver' in name])")
    assert result.stdout == "[]\n"


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"start_status": 803}, "reboot"), ({"version": 11080}, "driver 525"), ({"majors": (7, 7)}, "sm_75")],
)
def test_an_unusable_driver_warns_once(options, cause):
    result = simulate("print(runtime.target(), runtime.zeros(1).device)", **options)
    assert result.stdout == "cpu cpu\n"
    assert result.stderr.count("RuntimeWarning") == 1 and cause in result.stderr


def test_an_old_card_is_not_the_default_and_peers_may_use_exported_memory():
    result = simulate(
        "a = runtime.zeros(1); print(a.device, simulated.pool_access); a.__dlpack__(); print(simulated.pool_access)",
        majors=(7, 9),
    )
    assert (result.stdout, result.stderr) == ("cuda:1 []\n[(1, 0)]\n", "")


def test_no_gpu_is_no_cause_for_a_warning():
    result = simulate("print(runtime.target())", start_status=100)
    assert (result.stdout, result.stderr) == ("cpu\n", "")


@pytest.mark.parametrize(("target", "message"), [("cuda", "no GPU is visible"), ("gpu", "must be 'cuda' or 'cpu'")])
def test_a_requested_target_never_falls_back(target, message):
    last_line = simulate("runtime.zeros(1)", target, start_status=100).stderr.splitlines()[-1]
    assert "LaunchError" in last_line and message in last_line


def test_a_large_copy_works_while_python_exits():
    result = simulate(
        "import atexit, numpy as np; array = runtime.to_device(np.ones(1 << 24, bool)); "
        "atexit.register(lambda: print(array.to_host().all()))"
    )
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_an_old_driver_names_the_one_needed():
    result = simulate("runtime.assemble(runtime.current_device(), '.version 8.7 ')", version=12020, newest_ptx=8.2)
    assert "PTX 8.7, which needs driver 570 or newer; this one supports CUDA 12.2" in result.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_after_cuda_started_says_to_spawn():
    result = simulate("import os; array = runtime.zeros(1); os.wait() if os.fork() else array.to_host()")
    assert result.stderr.count("Traceback") == 1 and "'spawn'" in result.stderr


def test_an_unseen_error_is_printed_at_exit_and_fails_the_process():
    result = simulate(
        "runtime.current_device().status_block(0, 8).words[0] = 1; "
        "runtime.set_status_hook(lambda block: runtime.get_device(7)); print('kept')"
    )
    assert result.stderr.startswith("LaunchError: GPU 7") and result.stderr.count("\n") == 1
    assert result.returncode != 0 and result.stdout == "kept\n"


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
@pytest.mark.parametrize(("rank", "word"), [(1, 1), (2, 2), (3, 4), (4, 8), (5, 16)])
def test_the_copy_kernel_assembles(rank, word, tmp_path):
    (tmp_path / "copy.ptx").write_text(copy_ptx(rank, word)[1])
    subprocess.run(["ptxas", "-arch=sm_80", "copy.ptx"], cwd=tmp_path, check=True)
    assert (tmp_path / "elf.o").stat().st_size
