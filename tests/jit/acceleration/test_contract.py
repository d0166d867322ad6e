"""Adding the decorator changes no result, type, side effect or exception, whatever the style of the code."""

import collections
import dataclasses
import functools
import pickle
import threading
import traceback
import tracemalloc
import warnings

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.acceleration.arrays.fusion import kernel_of
from bytewarp.runtime.devices.driver import OUT_OF_MEMORY, DriverError
from tests.jit.acceleration.support import assert_same, check, totals

pytestmark = pytest.mark.usefixtures("eager", "like_gpu")
SUPPORTED, FALLING_BACK, RAISING = [], [], []
Pair = collections.namedtuple("Pair", "first second")
LOG = []
LARGER = bw.vectorize(lambda x, y: max(x, y))


def inputs():
    rng = np.random.default_rng(0)
    return rng.standard_normal((6, 10)), rng.standard_normal((6, 10))


@dataclasses.dataclass
class Field:
    values: np.ndarray

    @property
    def energy(self):
        return (self.values**2).sum()

    def scale(self, factor):
        self.values = self.values * factor


class Damped(Field):
    @property
    def energy(self):
        return super().energy / 2

    def scale(self, factor):
        super().scale(factor / 2)


@SUPPORTED.append
def types_and_identity(a, b):
    c = a + b
    d = c
    d += 1
    return type(c), isinstance(c, np.ndarray), c is d, c[1:].base is c, c.flags.owndata, len(c), c.strides, c


@SUPPORTED.append
def an_expression_keeps_the_old_values(a, b):
    before, row = a * 2, a[0] + b
    a[:] = 0
    a[2, 3] = 7
    b += before
    return before, row


@SUPPORTED.append
def swapped_rows(a, b):
    a[0], a[1] = a[1], a[0]
    b[[0, 1]] = b[[1, 0]]
    a[:, :6] = a[:, :6].T
    b[::-1] -= b


@SUPPORTED.append
def containers_and_closures(a, b):
    frames, table = [], {}

    def record(name):
        frames.append(a.copy())
        table[name] = a - b

    for step in range(3):
        a += b
        record(step)
    return frames, table, [frame[0] + 1 for frame in frames]


@SUPPORTED.append
def branches_on_results(a, b):
    steps = 0
    while np.abs(a - b).max() > 0.1:
        a = (a + b) / 2
        steps += 1
        print(f"{steps}: {a[0, 0]:.3f}", round(float(a.sum()), 6))
    return steps, a.mean(), a.argmax(), (a > 0).any(), np.count_nonzero(a > 0)


@SUPPORTED.append
def layouts(a, b):
    return a.T + 1, a.T.copy(), a.T.astype(np.float32), (a.T * b.T).ravel(), np.zeros_like(a.T), a[:, [1, 2]]


@SUPPORTED.append
def outputs_and_masks(a, b):
    np.multiply(a, 2, out=b)
    np.add(a, 1, a, where=b > 0)
    a[a < 0] = 0
    b[b > 1] *= a[b > 1]
    np.copyto(b, -a, where=a > 1.5)
    return a[a > 1], np.where(b > 0), a[b[:, 0] > 0], a[b > 100]


@SUPPORTED.append
def numpy_helpers(a, b):
    x, y = np.meshgrid(a[0], b[1])
    joined = np.vstack([a, b]), np.concatenate([a, b], axis=1), np.array([a, b]), np.outer(a[0], b[0])
    return (
        x * y,
        joined,
        np.diff(a),
        np.roll(a, (1, -3), (0, 1)),
        np.roll(a, 7),
        np.triu(a),
        np.eye(9) + np.arange(9),
        np.linalg.norm(a, axis=1),
        a.std(0),
    )


@SUPPORTED.append
def repeats_and_padding(a, b):
    padded = np.pad(a * 2, 1), np.pad(a.T * 2, ((1, 2), (0, 3)), constant_values=7), np.pad(a[0] + 1, (2, 0))
    repeated = np.repeat(a * 2, 3, axis=-1), a.T.repeat(2), np.tile(a * 2, (2, 1, 3))
    return padded, repeated, np.ptp(a * 2, axis=0), np.nansum(np.sqrt(a), 1), np.trace(a.T @ b, 1), sum([a * 2, b])


@SUPPORTED.append
def complex_parts(a, b):
    z = a + 1j * b
    z.real *= 2
    z.imag = a
    return z, z.conj() @ z.T, np.angle(z), np.fft.ifft2(np.fft.fft2(z)), np.fft.irfft(np.fft.rfft(a))


@SUPPORTED.append
def transforms_in_place_and_outer_with_a_number(a, b):
    z = a + 1j * b
    twice = z * 2
    same = np.fft.fft(z, out=z) is z
    return z, twice, same, np.add.outer(a.astype(np.float32), 0.1), np.subtract.outer(3, b.astype(np.int8))


@SUPPORTED.append
def integers_wrap(a, b):
    small = (a * 90).astype(np.int8)
    return small * small, small // -3, small % 7, small == 300, small**2, small.sum(), small / 2, -small >> 1


@SUPPORTED.append
def error_states(a, b):
    with np.errstate(divide="ignore"):
        return a / np.zeros_like(b), np.log(a).max(), np.argmin(np.sqrt(a), axis=1)


@SUPPORTED.append
def objects(a, b):
    field = Damped(a + b)
    field.scale(3)
    return field.energy, field, Pair(a * 2, b * 2), functools.partial(np.add, a)(b * 2)


@SUPPORTED.append
def a_vectorized_helper(a, b):
    return LARGER(a * 2, b) + 1, LARGER(a, 0.0, out=b) is b


@SUPPORTED.append
def a_result_as_a_bound(a, b):
    end = (a > 0).sum(axis=1)[0, ...]
    return b[:, :end] * 2, [a] * 2, tuple(a + b)


@FALLING_BACK.append
def a_temporary_written_by_both_sides(a, b):
    c = a + b
    c.sort()
    c[2] += 1
    return c


@FALLING_BACK.append
def foreign_code_sees_values(a, b):
    c = a * b
    LOG.append(c)
    c += 1
    print(c.round(3))
    return pickle.loads(pickle.dumps(LOG.pop())), (a + 1).tolist(), (a + 2).tobytes(), np.sort(a * 3), list(b[0] * 2)


@FALLING_BACK.append
def foreign_code_writes(a, b):
    c, d = a + 1, a * 2
    a.sort()
    np.random.default_rng(0).shuffle(c)
    memoryview(b)[0, 0] = 5.0
    e = b + c
    b.flat[3] = 9
    np.add.at(c, ([0, 0], [1, 1]), 1)
    c.shape = (10, 6)
    return c + 1, d, e, b * 2


@FALLING_BACK.append
def generators_and_handlers(a, b):
    def rows():
        for row in c:
            yield row.sum()

    def safely(x):
        try:
            return x[100]
        except IndexError:
            return x * 2

    c, found = a * 2, []
    for total in rows():
        c += 1
        found.append(total)
    return found, safely(c + b), sum(x * 2 for x in (a, c)), sorted([a + 1, b + 1], key=lambda x: x.sum())


@FALLING_BACK.append
def other_kinds_of_array(a, b):
    masked = np.ma.masked_less(a * 2, 0)
    shared = bytearray(80)
    first, second = np.frombuffer(shared), np.frombuffer(shared)
    first += a[0]
    second *= 2
    wide = (a + b).astype(np.longdouble) * 2
    return (
        (masked + b).filled(0),
        first + 1,
        bytes(shared),
        wide.astype(float),
        a.astype(">f8") + 1,
        a.astype(str)[0, 0],
    )


@FALLING_BACK.append
def repeated_indices(a, b):
    rows = np.array([0, 1, 0, 1, 5, 5, 2, 2])
    a[rows] += 1
    a[rows, rows] = b[0, :8]


@FALLING_BACK.append
def the_frame_is_read(a, b):
    c = a + b
    return eval("c * 2"), c


@FALLING_BACK.append
def elements_in_python(a, b):
    c, seen = a[0] * 2, []
    for n, value in enumerate(c):
        c[:] = c + 1
        seen.append((n, value))
    first, *rest = b * 2
    return seen, first, rest, max(c), 1.5 in c


for error, statement in [
    (ValueError, "a + b.T"),
    (IndexError, "a[np.arange(10)]"),
    (IndexError, "a[np.arange(10) - 9] = 1"),
    (IndexError, "a[b[0] > 0]"),
    (TypeError, "a.astype(int).__iadd__(b)"),
    (TypeError, "c = a.astype(int); c += b"),
    (OverflowError, "a.astype(np.int8) + 300"),
    (ValueError, "a.astype(int) ** (a.astype(int) - 5)"),
    (ValueError, "np.broadcast_to(a, (2, 6, 10))[...] = 1"),
    (ValueError, "1 if a > 0 else 2"),
    (ValueError, "a[a > 0] = b[0]"),
    (ValueError, "a @ b"),
    (np.exceptions.AxisError, "a.sum(axis=2)"),
    (ValueError, "a[:0].max()"),
    (UnboundLocalError, "c; c = 1"),
    (FloatingPointError, "with np.errstate(all='raise'): a / (b - b)"),
    (AssertionError, "assert (a < 0).all(), 'not all'"),
]:
    exec(f"def failing(a, b):\n    a += 1\n    b[1:] = a[1:] * 2\n    {statement}\n    a += 1")
    RAISING.append(pytest.param(globals()["failing"], error, id=statement))


@pytest.mark.parametrize("function", SUPPORTED)
def test_supported_code(function):
    check(function, *inputs())


def test_numpys_helpers_bring_nothing_back():
    assert "come back" not in bw.accelerate(next(f for f in SUPPORTED if f.__name__ == "numpy_helpers")).explain(
        *inputs()
    )


@pytest.mark.parametrize("function", FALLING_BACK)
def test_unsupported_code_runs_as_before(function):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        check(function, *inputs(), strict=False)


@pytest.mark.parametrize(("function", "error"), RAISING)
def test_an_exception_comes_after_the_same_changes(function, error):
    check(function, *inputs(), strict=False, raises=error)


def test_a_traceback_shows_the_functions_own_line():
    def mismatched(a):
        return a + a.T

    with pytest.raises(ValueError) as caught:
        bw.accelerate(mismatched, strict=True)(inputs()[0])
    last = traceback.extract_tb(caught.tb)[-2]
    assert (last.name, last.line) == ("mismatched", "return a + a.T")


def test_warnings_that_are_errors_are_raised():
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="divide by zero"):
        bw.accelerate(lambda a: 1 / (a - a))(inputs()[0])


def test_warnings_that_are_asked_for_are_issued():
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        bw.accelerate(lambda a: 1 / (a - a))(inputs()[0])


def test_strict_and_explain_name_the_line_and_the_cause():
    def sort_complex(a):
        doubled = a * 2
        return np.sort_complex(doubled)

    with pytest.raises(bw.CompileError, match=r"kernels have no sort_complex(.|\n)*return np.sort_complex"):
        bw.accelerate(sort_complex, strict=True)(inputs()[0])
    lines = [line.strip() for line in bw.accelerate(sort_complex).explain(inputs()[0]).splitlines()]
    assert lines[1].endswith("doubled = a * 2") and "fused" in lines[2]
    assert lines[3].endswith("np.sort_complex(doubled)") and lines[4] == "NumPy: kernels have no sort_complex"


def test_small_inputs_stay_on_the_host():
    assert totals(bw.accelerate(lambda a: np.sort(a * 2), strict=True).explain(np.ones(5))) == [0, 0, 0, 0]


def test_inputs_cross_once_and_only_what_was_written_comes_back():
    def relax(a, b):
        for _ in range(20):
            a[2] = (a[1] + a[3]) * b.sum(axis=0)

    a, b = inputs()
    assert totals(bw.accelerate(relax).explain(a, b))[2:] == [3 * a[0].nbytes + b.nbytes, a[0].nbytes]


def test_a_chain_is_one_kernel_for_every_size_and_scalar():
    chain = bw.accelerate(lambda a, k: np.where(a > k, np.clip(a * k, 0, 9), np.exp(a[::1]) + k))
    assert totals(chain.explain(np.ones(10), 0.5))[:2] == [1, 1]
    before = kernel_of.cache_info().misses
    for size in range(11, 40):
        chain(np.ones(size), size / 7)
    assert kernel_of.cache_info().misses == before


def test_memory_is_bounded_in_a_long_loop():
    @bw.accelerate(strict=True)
    def drift(a, steps):
        for _ in range(steps):
            a = a * 0.5 + np.ones(4)[:1]
        return a

    peaks = []
    for steps in (200, 200, 2000):
        tracemalloc.start()
        assert drift(np.zeros(1000), steps)[0] == 2
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1] + 100_000


@pytest.mark.parametrize(
    ("statement", "replays"),
    [
        ("pass", True),
        ("for _ in range(5): b += a.sum(axis=0) / 9", True),
        ("b[:] = b[rows]", True),
        ("b[:] = b[rows]; rows[:] = (rows + 1) % 6", False),
        ("gain += 1", False),
        ("a, b = b, a", True),
        ("b = (a + b) / 2", True),
        ("a, b = b - 1, (a + b) / 2", True),
        ("b = b[rows] + 1", True),
        ("b = b[rows] + 1; rows = (rows + 1) % 6", False),
        ("b = b[::-1]", True),
        ("log.append(b := b + 1)", False),
        ("state = {'n': state['n'] + 1}", False),
        ("log.append(1)", False),
        ("log += [1]", False),
        ("state['n'] += 1", False),
        ("print('again')", False),
        ("b *= rng.random()", False),
        ("b[0, 0] += 1", False),
        ("for _ in zip(range(1), ticks): b += 1", False),
        ("b += _", False),
        ("fresh = np.array(range(10), float); fresh += b[0]; b[1] = fresh", False),
    ],
)
def test_a_loop_is_replayed_only_if_its_rounds_are_alike(statement, replays):
    namespace = {"np": np}
    lines = [
        "def f(a, b):",
        "gain, log, state, rng, ticks = 1, [], {'n': 0}, np.random.default_rng(0), iter(range(5))",
        "rows = np.array([1, 0, 3, 3, 5, 4])",
        "for _ in range(19):",
        "    a[1:] = (a[:-1] + b[1:]) / 2 * gain",
        f"    {statement}",
        "return log, state",
    ]
    exec("\n    ".join(lines), namespace)
    check(namespace["f"], *inputs(), strict=False)
    assert ("replay" in bw.accelerate(namespace["f"]).explain(*inputs())) == replays


@pytest.mark.parametrize("rows", [65_537, 70_000])
def test_more_rows_than_one_axis_of_a_grid_holds(rows):
    check(lambda column, row: column + row, np.arange(rows, dtype=np.int32)[:, None], np.arange(50, dtype=np.int32))


def test_a_full_gpu_leaves_the_work_to_the_cpu(monkeypatch):
    allocate, calls = bw.DeviceArray.allocate, iter(range(100))

    def scarce(*arguments):
        if next(calls) == 2:
            raise DriverError("out of memory", OUT_OF_MEMORY)
        return allocate(*arguments)

    def grow(a, b):
        a += b
        return np.outer(a, b)

    monkeypatch.setattr(bw.DeviceArray, "allocate", scarce)
    check(grow, *(array.ravel() for array in inputs()))
    assert next(calls) == 3


def test_threads_may_write_parts_of_one_array():
    @bw.accelerate
    def bump(part):
        for _ in range(20):
            part += 1

    table = np.zeros((50, 40))
    threads = [threading.Thread(target=bump, args=(table[:, n::4],)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (table == 20).all()


@bw.accelerate
def shifted(a, /, by=1, *others, scale=2, **unused):
    """Its own docstring."""
    return (a + by) * scale if not others else shifted(a, *others) + 1


def test_it_is_still_the_same_function():
    a = inputs()[0]
    assert pickle.loads(pickle.dumps(shifted)) is shifted and shifted.__doc__ == "Its own docstring."
    assert_same(shifted(a, scale=3, a=0), (a + 1) * 3)
    assert_same(shifted(a, 1, 2), (a + 2) * 2 + 1)
    with pytest.raises(TypeError, match=r"shifted\(\) missing 1 required positional argument: 'a'"):
        shifted()


def test_device_arrays_survive_a_fallback_and_may_overlap():
    def mixed(a, b):
        a += 1
        b.sort()
        return {"sum": a + b, "same": a}

    host = np.random.default_rng(0).random(40)
    device = bw.to_device(host)
    expected, found = mixed(host[:30], host[10:]), bw.accelerate(mixed)(first := device[:30], device[10:])
    assert found["same"] is first
    assert_same((found["sum"].to_host(), device.to_host()), (expected["sum"], host))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_code_for_another_library_runs_as_it_is(library):
    module = pytest.importorskip(library)
    x = module.ones(100, device="cuda") if library == "torch" else module.ones(100)
    assert float(bw.accelerate(lambda x: module.exp(x * 0).sum())(x)) == 100
