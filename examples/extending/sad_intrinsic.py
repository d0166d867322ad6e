"""A new intrinsic for PTX's sum of absolute differences, and a library function taught to the compiler."""

import statistics

import numpy as np

import bytewarp as bw
from bytewarp import extend


def sad_in_python(a, b, total):
    return total + (max(a, b) - min(a, b))


@extend.intrinsic(nvptx="sad.u32 $0, $1, $2, $3;", cpu=extend.Expansion(sad_in_python))
def sad(context, a, b, total):
    """Return `total + abs(a - b)` for uint32, in one instruction."""
    operands = [context.scalar(value, extend.types.U32) for value in (a, b, total)]
    return extend.Scalar(*context.emit(sad, operands, [extend.types.U32]))


@extend.teach(statistics.fmean)
def mean(values):
    return sum(values) / len(values)


@bw.kernel
def mean_distance(image, pattern, out):
    totals = [np.uint32(0)] * 3
    for pixel in range(len(image)):
        totals = [sad(image[pixel, colour], pattern[pixel, colour], totals[colour]) for colour in range(3)]
    out[0] = statistics.fmean(totals)


def main():
    image, pattern = np.random.default_rng(0).integers(0, 256, (2, 100, 3), np.uint8)
    out = np.zeros(1)
    mean_distance[1, 1](image, pattern, out)
    assert out[0] == abs(image.astype(int) - pattern).sum() / 3
    print(out[0])


if __name__ == "__main__":
    main()
