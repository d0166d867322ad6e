"""Spheres with shadows and reflections. `shade` is plain NumPy, so the host can call it too."""

import sys
from pathlib import Path

import numpy as np

import bytewarp as bw

SPHERE = np.dtype([("center", "f4", 3), ("radius", "f4"), ("color", "f4", 3), ("mirror", "f4")])
SCENE = np.array(
    [
        ((0, -101, 4), 100, (0.8, 0.8, 0.7), 0.1),
        ((0, 0, 4), 1, (0.9, 0.2, 0.2), 0.3),
        ((-1.9, -0.3, 4.5), 0.7, (0.2, 0.4, 0.9), 0.0),
        ((1.7, -0.4, 3.4), 0.6, (0.9, 0.9, 0.9), 0.8),
    ],
    SPHERE,
)
SUN = np.array([-2, 6, -3], np.float32) / 7
SKY = np.array([0.5, 0.7, 1.0], np.float32)
BOUNCES = 4


def unit(vector):
    return vector / np.linalg.norm(vector)


def first_hit(spheres, origin, direction):
    """Return the index of the nearest sphere along a ray, or -1, and the distance to it."""
    nearest, distance = -1, np.float32(np.inf)
    for index, sphere in enumerate(spheres):
        offset = sphere["center"] - origin
        along = offset @ direction
        square = along * along - offset @ offset + sphere["radius"] ** 2
        if square > 0 and 0 < (entry := along - np.sqrt(square)) < distance:
            nearest, distance = index, entry
    return nearest, distance


def shade(spheres, row, column, height, width):
    """Return the color of one pixel."""
    origin, color, weight = np.zeros(3, np.float32), np.zeros(3, np.float32), np.float32(1)
    direction = unit(np.array([column + 0.5 - width / 2, height / 2 - row - 0.5, height], np.float32))
    for _ in range(BOUNCES):
        index, distance = first_hit(spheres, origin, direction)
        if index < 0:
            return color + weight * SKY
        sphere, point = spheres[index], origin + distance * direction
        normal = unit(point - sphere["center"])
        origin = point + 1e-3 * normal
        light = max(normal @ SUN, 0) if first_hit(spheres, origin, SUN)[0] < 0 else 0
        color += weight * (1 - sphere["mirror"]) * (0.15 + 0.85 * light) * sphere["color"]
        weight *= sphere["mirror"]
        direction = direction - 2 * (direction @ normal) * normal
    return color


@bw.kernel
def trace_rays(spheres, image):
    height, width, _ = image.shape
    row, column = divmod(bw.global_id(), width)
    if row < height:
        image[row, column] = np.rint(255 * np.sqrt(np.clip(shade(spheres, row, column, height, width), 0, 1)))


def render(spheres, height, width):
    image = np.empty((height, width, 3), np.uint8)
    trace_rays.over(height * width)(spheres, image)
    return image


if __name__ == "__main__":
    path = Path(sys.argv[1] if len(sys.argv) > 1 else "spheres.ppm")
    path.write_bytes(b"P6 960 540 255\n" + render(SCENE, 540, 960).tobytes())
    print(f"wrote {path}")
