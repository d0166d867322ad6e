"""The example that fits a simulation."""

import runpy
from pathlib import Path


def test_the_springs_are_fitted_through_100_steps(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/fit_springs.py"))["main"]()
    assert capsys.readouterr().out.splitlines()[-1].endswith("stiffness 3.0000 and damping 0.4000")
