"""The programs of `bench.programs.arrays` for `jax.jit`, which fuses them as `accelerate` does.

JAX's arrays cannot change, so those that update in place are restated, with their loops as `fori_loop`. Each returns
what its original returns, or else its first array.
"""

import jax
import jax.numpy as jnp
import numpy as np

from bench.programs import arrays
from bench.programs.cases import with_library

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_default_matmul_precision", "highest")

_PORTED = with_library(jnp)
_INNER = np.s_[1:-1, 1:-1]


def _repeat(steps, step, state):
    return jax.lax.fori_loop(0, steps, lambda _, state: step(state), state)


def jacobi(grid, steps):
    return _repeat(steps, lambda grid: grid.at[_INNER].set(0.25 * arrays.neighbours(grid)), grid)


def fdtd(ex, ey, hz, steps):
    def step(number, fields):
        ex, ey, hz = fields
        ey = ey.at[0, :].set(jnp.sin(0.1 * number)).at[1:, :].add(-0.5 * (hz[1:, :] - hz[:-1, :]))
        ex = ex.at[:, 1:].add(-0.5 * (hz[:, 1:] - hz[:, :-1]))
        return ex, ey, hz.at[:-1, :-1].add(-0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1]))

    return jax.lax.fori_loop(0, steps, step, (ex, ey, hz))[0]


def cavity_flow(u, v, p, steps, viscosity=0.1):
    h = 2 / (len(u) - 1)
    dt = 0.1 * h * h / viscosity
    d_dx, d_dy = (lambda field: arrays.d_dx(field, h)), (lambda field: arrays.d_dy(field, h))

    def step(fields):
        u, v, p = fields
        source = (d_dx(u) + d_dy(v)) / dt - d_dx(u) ** 2 - 2 * d_dy(u) * d_dx(v) - d_dy(v) ** 2

        def relax(p):
            p = p.at[_INNER].set((arrays.neighbours(p) - h * h * source) / 4)
            p = p.at[:, -1].set(p[:, -2])
            p = p.at[0, :].set(p[1, :])
            return p.at[:, 0].set(p[:, 1]).at[-1, :].set(0)

        def advance(old, push):
            carried = u[_INNER] * d_dx(old) + v[_INNER] * d_dy(old)
            diffused = viscosity * (arrays.neighbours(old) - 4 * old[_INNER]) / h**2
            return old.at[_INNER].add(dt * (diffused - carried - push))

        p = _repeat(10, relax, p)
        return advance(u, d_dx(p)).at[-1, :].set(1), advance(v, d_dy(p)), p

    return _repeat(steps, step, (u, v, p))


def gray_scott(u, v, steps):
    def step(fields):
        (u, v), laplacian = fields, _PORTED["laplacian"]
        reaction = u * v * v
        return u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u), v + 0.08 * laplacian(v) + reaction - 0.1 * v

    return _repeat(steps, step, (u, v))[0]


def n_body(position, velocity, mass, steps, dt=0.01):
    def step(state):
        position, velocity = state
        gaps = [axis - axis[:, None] for axis in position.T]
        pull = mass * (sum(gap**2 for gap in gaps) + 0.01) ** -1.5
        velocity += dt * jnp.stack([(gap * pull).sum(axis=1) for gap in gaps], axis=1)
        return position + dt * velocity, velocity

    return _repeat(steps, step, (position, velocity))[0]


def floyd_warshall(distance):
    return jax.lax.fori_loop(0, len(distance), lambda k, d: jnp.minimum(d, d[:, k, None] + d[k, :]), distance)


def mandelbrot(real, imaginary, steps):
    c = real + 1j * imaginary[:, None]
    z, counts = jnp.zeros_like(c), jnp.zeros(c.shape, np.int32)
    for step in range(steps):
        inside = jnp.abs(z) < 2
        z, counts = jnp.where(inside, z**2 + c, z), jnp.where(inside, step, counts)
    return counts


def compiled(name, arguments):
    """Return a function of no arguments that runs a program on copies of these, and waits for its result."""
    static = [place for place, argument in enumerate(arguments) if not isinstance(argument, np.ndarray)]
    function = jax.jit(globals().get(name) or _PORTED[name], static_argnums=static)
    given = [argument if place in static else jnp.asarray(argument) for place, argument in enumerate(arguments)]
    return lambda: jax.block_until_ready(function(*given))
