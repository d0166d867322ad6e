"""Fit the stiffness and the damping of a chain of springs to where it is after 100 steps, by derived gradients."""

import math

import numpy as np

import bytewarp as bw

MASSES, STEPS, DT = 16, 100, 0.02


@bw.kernel
def step(state, stiffness, damping, after):
    """Advance each mass's position and speed. The springs soften as they stretch."""
    if (i := bw.global_id()) < len(state):
        x, speed = state[i]
        force = -damping * speed
        for neighbour in (i - 1, i + 1):
            force += stiffness * math.tanh((state[neighbour, 0] if 0 <= neighbour < len(state) else 0.0) - x)
        speed += DT * force
        after[i] = x + DT * speed, speed


def simulate(parameters):
    """Return the state before the first step, and after each."""
    states = bw.zeros((STEPS + 1, MASSES, 2))
    states[0, :, 0] = np.sin(np.linspace(0, 2 * np.pi, MASSES))
    for t in range(STEPS):
        step.over(MASSES)(states[t], *parameters, states[t + 1])
    return states


def loss_and_gradient(parameters, observed):
    states = simulate(parameters)
    error = states[STEPS].to_host() - observed
    later, total = error, np.zeros(2)
    for t in reversed(range(STEPS)):
        found = bw.gradients(step.over(MASSES), states[t], *parameters, states[t + 1], outputs={"after": later})
        later = found["state"]
        total += found["stiffness"], found["damping"]
    return (error**2).sum() / 2, total


def main():
    truth, parameters = np.array([3.0, 0.4]), np.array([2.5, 0.6])
    observed = simulate(truth)[STEPS].to_host()
    loss, gradient = loss_and_gradient(parameters, observed)
    inverse_hessian = np.eye(2) / 10
    while loss > 1e-10:  # The BFGS method.
        move = -inverse_hessian @ gradient
        parameters, before = parameters + move, gradient
        loss, gradient = loss_and_gradient(parameters, observed)
        change = gradient - before
        turn = np.eye(2) - np.outer(move, change) / (move @ change)
        inverse_hessian = turn @ inverse_hessian @ turn.T + np.outer(move, move) / (move @ change)
        print(f"loss {loss:.2e} at stiffness {parameters[0]:.4f} and damping {parameters[1]:.4f}")
    np.testing.assert_allclose(parameters, truth, rtol=1e-3)


if __name__ == "__main__":
    main()
