"""Random loops over streams and products, against NumPy and sanitized. BYTEWARP_TEST_SCALE multiplies their number."""

import os
import random
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import tiles

SCALE = int(os.environ.get("BYTEWARP_TEST_SCALE", "1"))
A_VIEWS = "a[1]", "a[turn]", "a[turn, 3:]", "a[0, :50, 16:]", "a[1, :, : 5 * K + 3]", "a[-1, ::2]", "a[0, :, 1:]"
B_VIEWS = "b[0]", "b[turn, K:]", "b[1, : 2 * K]", "b[0, :, :9]", "b[turn, : 3 * K - 1]", "b[1, 500:]"
ORDERS = *[None] * 3, "range(1, -1, -1)", "range(turn)", "table[turn:]"
SUMS = "total += left @ right", "other += left @ right", "total += kept @ right", "total += left @ square"
STEPS = (
    *SUMS,
    "total = -total + left @ right",
    "if step % 2: total += left @ right",
    "if step == 1: continue",
    "if step == 2: break",
    "part = left @ right\nother += kept @ right\ntotal += part % 3",
    "part = left @ right\nother = other[::-1] + part[:, :1]",
    "total += (left % 2) @ (right % 3)",
    "other += left[::-1] @ right",
    "total += left.astype(SUM).max(1, keepdims=True)",
    "total += previous @ right\nprevious = left",
    "if step: previous = left",
    "part = left @ right\nother += lookup[tiles.arange(N) % 7]\ntotal -= part",
    "part = left @ right\nmark(lookup, step)\ntotal += part",
    "total += tiles.load(a[0, :, K * step :], (M, K)) @ right",
    "for more in columns:\n    other += left @ more\n    break",
    "if step % 2 or right.max() > thread(): mark(lookup, step)",
    "part = left @ right\nif thread() < 7 and step: mark(lookup, step)\nif step != 1: total += part",
    "if step + turn == 4: return total - other",
    "for _ in range(step % 3):\n    total += left @ right",
    "if step % 3 == 1:\n    other += left @ square\n    continue",
    "part = kept @ right\nfor _ in range(step % 2): other = -other\ntotal += part",
    "for shift in shifts:\n    total += shift\n    break",
)
PROGRAM = """
def program(a, b, table, lookup, turns, mark, thread):
    total, other = tiles.zeros((M, N), SUM), tiles.zeros((M, N), SUM)
    kept, square, previous = tiles.load(a[0], (M, K)), tiles.load(b[1], (K, N)) % 2, tiles.zeros((M, K), a.dtype)
    for turn in {turns}:
        rows = tiles.stream({a}, (M, K), 1, stages={stages[0]}, order={orders[0]})
        columns = tiles.stream({b}, (K, N), 0, stages={stages[1]}, order={orders[1]})
        shifts = tiles.stream(lookup, N)
        for step, (left, right) in enumerate(zip(rows, columns)):
{body}
    return total + 3 * other + previous.astype(SUM).sum(1, keepdims=True)
"""


def load_on_host(view, shape):
    part = np.zeros(shape)
    inside = tuple(map(slice, np.minimum(view.shape, shape)))
    part[inside] = view[inside]
    return part


def stream_on_host(view, shape, axis=0, stages=None, order=None):
    size = np.atleast_1d(shape)[axis]
    numbers = range(-(-view.shape[axis] // size)) if order is None else order
    return (load_on_host(view[(slice(None),) * axis + (slice(size * n, None),)], shape) for n in numbers)


def mark(lookup, step):
    if bw.thread_idx.x == 33:
        assert lookup[step] < 9


def generate(seed):
    """Return a kernel, its block, its arguments, what the last of those should become, and the source."""
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    block, m = chance.choice([(128, 64), (128, 64), (256, 128), (128, 128), (64, 32)])
    dtype, sums, k = chance.choice([(np.float16, np.float32, 16)] * 3 + [(np.int8, np.int32, 32)])
    views, steps = (chance.choice(A_VIEWS), chance.choice(B_VIEWS)), chance.choice([SUMS, STEPS, STEPS])
    lines = [*chance.choices(steps, k=chance.randint(1, 3)), SUMS[1]]
    source = PROGRAM.format(
        turns=chance.choice(["range(turns)", "(1,)"]),
        a=views[0],
        b=views[1],
        stages=[chance.choice([None, None, 2, 4]) for _ in views],
        orders=[None if "500" in view else chance.choice(ORDERS) for view in views],
        body=textwrap.indent("\n".join(chance.sample(lines, len(lines))), " " * 12),
    )

    def operand(*shape):
        """Rows are padded, and either axis is the contiguous one."""
        order = chance.choice([(0, 1, 2), (0, 2, 1)])
        whole = numbers.integers(-2, 3, [2, *(16 * -(-shape[axis - 1] // 16) for axis in order[1:])]).astype(dtype)
        return [it.transpose(order)[:, : shape[0], : shape[1]] for it in (bw.to_device(whole), whole.astype(float))]

    (a, x), (b, y) = operand(m - 2, 6 * k - 5), operand(7 * k, 15)
    rest = np.array([1, 0, 0, 1, 1, 0]), numbers.integers(-2, 3, 56).astype(sums), 2
    on_host = SimpleNamespace(load=load_on_host, stream=stream_on_host, zeros=np.zeros, arange=np.arange)
    scopes = [{"tiles": it, "M": m, "N": 16, "K": k, "SUM": kind} for it, kind in ((tiles, sums), (on_host, float))]
    for scope in scopes:
        exec(source, scope)
    program = scopes[0]["program"]

    @bw.kernel(block=block)
    def kernel(a, b, table, lookup, turns, out):
        tiles.store(out, program(a, b, table, lookup, turns, mark, lambda: bw.thread_idx.x))

    return (
        kernel,
        block,
        (a, b, *rest, np.zeros((m, 16), sums)),
        scopes[1]["program"](x, y, *rest, lambda *_: None, int),
        source,
    )


@pytest.mark.parametrize("seed", range(2 * SCALE))
def test_a_random_loop_matches_numpy(seed, monkeypatch):
    monkeypatch.setenv("BYTEWARP_SANITIZE", "1")
    kernel, block, arguments, expected, source = generate(seed)
    kernel[1, block](*arguments)
    np.testing.assert_array_equal(arguments[-1], expected, source)
