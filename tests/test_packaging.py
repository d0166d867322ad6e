"""The package installs from a wheel and from a git URL, whole, and works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"jit": "", "tracer": "tracer", "lowering": "lowering", "runtime": "runtime"}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def wheel(source):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)  # By way of a source archive.
    return next(source.glob("dist/*.whl"))


def git_url(source):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    # Inside a git hook, these would point the commands below at the real repository.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message=Snapshot"]):
        run(*git, *command, cwd=source, env=environment)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.slow
def test_an_installed_copy_is_whole_and_runs_the_demo(package, tmp_path):
    pytest.importorskip("pip")
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", *ROOT.glob("README.md")]:
        shutil.copy(path, source)
    expected = {Path(place, path) for folder, place in FOLDERS.items() for path in files(source / folder)}
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--disable-pip-version-check")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(source))
    assert files(site / "bytewarp") == expected
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "bytewarp"}

    project.mkdir()
    for name in FOLDERS:
        (project / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s own {name}.py')")
    search_path = os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])
    outside = {"cwd": project, "env": os.environ | {"PYTHONPATH": search_path}}
    assert str(site) in run(sys.executable, "-c", "import bytewarp; print(bytewarp.__file__)", **outside)
    assert "demo" in run(next(site.glob("bin/bytewarp*")), "--help", **outside)
    report = run(sys.executable, "-m", "bytewarp", "demo", **outside).lower()
    assert "fft" in report and ("gemm" in report or "matmul" in report)
