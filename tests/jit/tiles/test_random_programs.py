"""Random programs on tiles, against NumPy. BYTEWARP_TEST_SCALE multiplies their number."""

import os
import random

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles

SCALE = int(os.environ.get("BYTEWARP_TEST_SCALE", "1"))
EXTENTS = 1, 2, 3, 8, 12, 16, 21, 32, 40
EXPRESSIONS = (
    *("{a} + {b}", "{a} * {b} % 7", "np.maximum({a}, {b})", "np.where({a} > {b}, {a}, 2)", "-{a}", "{a} // 2"),
    *("{a}.T", "{a}[::-1]", "{a}[:, 1::2]", "{a}[:1]", "{a}[-1, :, None]", "{a}.reshape({a}.shape[::-1])"),
    *(
        "{a}.sum({axis}, keepdims=True)",
        "{a}.max({axis})[None]",
        "{a}.argmin({axis}, keepdims=True)",
        "{a} - {b}.max()",
    ),
    *("{a}.cumsum({axis})", "np.concatenate(({a}, {b}), {axis})", "{a} + arange({a}.shape[1])", "{a}.astype(np.int32)"),
    *("{a}[len({a}) // 2 :]", "{a}[:, :8]", "{a}.reshape(-1, 4)", "{a}.reshape(2, -1)", "{a}.cumsum()[None]"),
    *("product({a}, {b}.T, np.float64)", "np.stack(({a}, {b}), 2).reshape(len({a}), -1)"),
    *("{a}[arange(3) % len({a})]", "product({a}, {b}, np.float32)", "product({a}, {b}.T, np.float16)"),
    *("product({a}.T, {b}, np.int8)", "product({a}, {b}, np.float16) + {a}.min(1, keepdims=True)"),
)
STATEMENTS = (
    *("{new} = {value}",) * 3,
    "{new} = ({value}).astype(np.float32)\nfor _ in range(turns): {new} = {new} % 5 + {b}.astype(np.float32)",
    "{new} = {value}\nif turns > 1: {new} = {new}[:, ::-1]",
)


def on_host(a, b, dtype):
    return (a % 4).astype(np.int32 if dtype is np.int8 else np.float32) @ (b % 4).astype(dtype)


def on_tiles(a, b, dtype):
    return (a % 4).astype(dtype) @ (b % 4).astype(dtype)


def generate(chance, inputs):
    """Return a function's source. Each statement is one that NumPy accepts, and whose shape is stable and small."""
    values, lines = {f"v{number}": array for number, array in enumerate(inputs)}, []
    while len(values) < len(inputs) + 7:
        names = {"a": chance.choice(list(values)[-3:]), "b": chance.choice(list(values)), "new": f"v{len(values)}"}
        value = chance.choice(EXPRESSIONS).format(axis=chance.randrange(2), **names)
        statement = chance.choice(STATEMENTS).format(value=value, **names)
        scopes = [{"np": np, "arange": np.arange, "product": on_host, "turns": turns, **values} for turns in (0, 2)]
        try:
            for scope in scopes:
                exec(statement, scope)
        except ValueError:
            continue
        skipped, result = (scope[names["new"]] for scope in scopes)
        if skipped.shape == result.shape and 0 < result.size <= 1024 and abs(result).max() < 2000:
            values[names["new"]] = result
            lines += statement.splitlines()
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(list(values)[len(inputs) :])}"))
    return f"def program(turns, v0, v1, v2):\n{body}", list(values.values())[len(inputs) :]


@pytest.mark.parametrize("seed", range(6 * SCALE))
def test_a_random_program_matches_numpy(seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    m, n, block = chance.choice(EXTENTS), chance.choice(EXTENTS[:-2]), chance.choice((32, 64, 96, 128))
    shapes = (m, n), (n, m), chance.choice([(1, n), (m, 1), (m, n)])
    inputs = tuple(
        numbers.integers(-9, 10, shape).astype(chance.choice("fid"), order=chance.choice("CF")) for shape in shapes
    )
    source, expected = generate(chance, inputs)
    exec(source, scope := {"np": np, "arange": tiles.arange, "product": on_tiles})
    program = scope["program"]

    @bw.kernel(block=block)
    def kernel(turns, inputs, outputs):
        loaded = [tiles.load(array, shape) for array, shape in zip(inputs, shapes, strict=True)]
        for output, result in zip(outputs, program(turns, *loaded), strict=True):
            tiles.store(output, result)

    outputs = tuple(np.full(result.shape, np.nan) for result in expected)
    kernel[1, block](2, inputs, outputs)
    for output, result in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, result, source)
