"""The examples on tiles check themselves against NumPy."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["tile_rows", "tile_products"])
def test_an_example_matches_numpy(name, capsys):
    runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert "match NumPy" in capsys.readouterr().out
