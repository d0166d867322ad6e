"""A device function and a kernel for the C++ programs beside this file.

bytewarp export exported.py:step
nvcc -arch=sm_90 -dlto -dc call_function.cu
nvcc -arch=sm_90 -dlto -dlink call_function.o step.ltoir -o device.o
nvcc call_function.o device.o -o call_function

bytewarp export exported.py:saxpy float32 'float32[::1]' 'float32[::1]'
nvcc launch_kernel.cpp -lcuda -o launch_kernel
"""

from typing import NamedTuple

import numpy as np

import bytewarp as bw
from bytewarp import cpp


class Particle(NamedTuple):
    position: np.float64
    speed: np.float32
    bounces: np.int16


def step(particle: Particle, walls: cpp.ConstPointer[np.float64], time: np.float32) -> Particle:
    position = particle.position + particle.speed * time
    for wall, beyond in ((walls[0], position < walls[0]), (walls[1], position > walls[1])):
        if beyond:
            return Particle(2 * wall - position, -particle.speed, particle.bounces + 1)
    return Particle(position, particle.speed, particle.bounces)


@bw.kernel
def saxpy(a, x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] += a * x[i]
