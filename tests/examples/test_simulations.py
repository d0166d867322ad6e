"""The examples that use NumPy inside kernels, against NumPy on the host."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np

FOLDER = Path(__file__).parents[2] / "examples"
dynamics, rays = (
    SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py"))) for name in ("molecular_dynamics", "ray_tracer")
)


def test_cell_lists_find_every_pair_and_energy_is_conserved():
    simulation = dynamics.crystal(8)
    before = simulation.energy()
    for _ in range(40):
        simulation.step(0.002)
    assert abs(simulation.energy() - before) < 1e-3 * simulation.count

    position, box = simulation.position.to_host(), simulation.box
    gaps = position[:, None] - position
    gaps -= box * np.rint(gaps / box)
    squares = (gaps**2).sum(-1) + np.diag(np.full(len(position), np.inf))
    strength = np.where(squares < dynamics.CUTOFF**2, 48 / squares**7 - 24 / squares**4, 0)
    np.testing.assert_allclose(simulation.force.to_host(), (strength[..., None] * gaps).sum(1), atol=1e-9)


def test_the_ray_tracer_draws_what_the_host_draws():
    height, width = 18, 32
    colors = [rays.shade(rays.SCENE, *pixel, height, width) for pixel in np.ndindex(height, width)]
    expected = np.rint(255 * np.sqrt(np.clip(colors, 0, 1))).reshape(height, width, 3)
    assert len(np.unique(expected.reshape(-1, 3), axis=0)) > 50
    np.testing.assert_allclose(rays.render(rays.SCENE, height, width), expected, atol=1)
