"""Lennard-Jones particles in a periodic box. Cell lists make a step's cost linear in the number of particles."""

import numpy as np

import bytewarp as bw

CUTOFF = 2.5
CELL_CAPACITY = 64


def cell_of(point, box, counts):
    """Return the three indices of the cell that holds a point."""
    side = len(counts)
    return np.floor(point / box * side).astype(np.int32) % side


@bw.kernel
def fill_cells(position, box, counts, members):
    i = bw.global_id()
    if i < len(position):
        x, y, z = cell_of(position[i], box, counts)
        members[x, y, z, bw.atomic.add(counts, (x, y, z), 1)] = i  # A cell that overflows fails the bounds check.


@bw.kernel
def find_forces(position, box, counts, members, force, potential):
    i = bw.global_id()
    if i >= len(position):
        return
    own = position[i].copy()
    home, total, energy = cell_of(own, box, counts), np.zeros_like(own), 0.0
    for step in np.ndindex(3, 3, 3):
        x, y, z = (home + np.array(step) - 1) % len(counts)
        for j in members[x, y, z, : counts[x, y, z]]:
            gap = own - position[j]
            gap -= box * np.rint(gap / box)  # To the nearest periodic image.
            square = gap @ gap
            if j != i and square < CUTOFF**2:
                attraction = 1 / square**3
                total += 24 * attraction * (2 * attraction - 1) / square * gap
                energy += 2 * (attraction * (attraction - 1) - (CUTOFF**-12 - CUTOFF**-6))
    force[i], potential[i] = total, energy


@bw.kernel
def advance(value, rate, time):
    i = bw.global_id()
    if i < len(value):
        value[i] += time * rate[i]


class Simulation:
    """Particles of unit mass, moved by the velocity Verlet method. Their state stays on the device."""

    def __init__(self, position, velocity, box):
        side = int(box / CUTOFF)
        if side < 3:
            raise ValueError(f"the box must be at least {3 * CUTOFF} wide")
        self.box, self.count, self.cells = box, len(position), (side, side, side)
        self.position, self.velocity = bw.to_device(position), bw.to_device(velocity)
        self.force, self.potential = bw.empty(position.shape, position.dtype), bw.empty(self.count, position.dtype)
        self.members = bw.empty((*self.cells, CELL_CAPACITY), np.int32)
        self.update_forces()

    def update_forces(self):
        cells = self.box, bw.zeros(self.cells, np.int32), self.members
        fill_cells.over(self.count)(self.position, *cells)
        find_forces.over(self.count)(self.position, *cells, self.force, self.potential)

    def step(self, time):
        advance.over(self.count)(self.velocity, self.force, time / 2)
        advance.over(self.count)(self.position, self.velocity, time)
        self.update_forces()
        advance.over(self.count)(self.velocity, self.force, time / 2)

    def energy(self):
        return self.potential.to_host().sum() + (self.velocity.to_host() ** 2).sum() / 2


def crystal(side, spacing=1.3, seed=0):
    """Return a simulation of `side ** 3` particles on a cubic lattice, with random velocities."""
    position = np.array(list(np.ndindex(side, side, side))) * spacing
    return Simulation(position, np.random.default_rng(seed).normal(size=position.shape), side * spacing)


if __name__ == "__main__":
    simulation = crystal(16)
    for _ in range(5):
        print(f"energy per particle: {simulation.energy() / simulation.count:.5f}")
        for _ in range(20):
            simulation.step(0.002)
