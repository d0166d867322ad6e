"""Programs written as loops over elements."""

import math

import numpy as np


def sparse_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for row in range(len(y)):
        total = 0.0
        for k in range(starts[row], starts[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y


def escape_time(real, imaginary, limit):
    x = y = 0.0
    for count in range(limit):
        if x * x + y * y > 4:
            return count
        x, y = x * x - y * y + real, 2 * x * y + imaginary
    return limit


def escape_times(n, limit):
    image = np.empty((n, n), np.int32)
    for i in range(n):
        for j in range(n):
            image[i, j] = escape_time(-2 + 2.5 * j / n, -1.25 + 2.5 * i / n, limit)
    return image


def pair_energy(position):
    energy, closest = 0.0, math.inf
    for i in range(len(position)):
        for j in range(i):
            distance = math.hypot(position[i, 0] - position[j, 0], position[i, 1] - position[j, 1])
            energy += 1 / (distance + 0.1)
            closest = min(closest, distance)
    return energy, closest


def gauss_seidel(grid, steps):
    for _ in range(steps):
        for i in range(1, grid.shape[0] - 1):
            for j in range(1, grid.shape[1] - 1):
                grid[i, j] = (grid[i - 1, j] + grid[i + 1, j] + grid[i, j - 1] + grid[i, j + 1]) / 4
