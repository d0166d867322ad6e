"""Calls on device arrays that are replayed, and those that must not be."""

import copy
import operator
import threading

import numpy as np
import pytest

import bytewarp as bw
from bench.programs.cases import CASES
from bytewarp.acceleration import decorator
from bytewarp.acceleration.arrays import exchange
from bytewarp.acceleration.host import recorder
from bytewarp.core.replay.recording import Recording
from tests.jit.acceleration.support import assert_same

pytestmark = pytest.mark.usefixtures("like_gpu")
CALLS = 6
"""One runs, one is recorded, two are replayed in Python, and the rest by a native plan."""
LIBRARIES = ["bytewarp", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch", "jax"))]


@pytest.fixture
def replays(monkeypatch):
    counted, run = [], Recording.run

    def counting(recording, stream, addresses, build, arrays):
        if not isinstance(build, operator.itemgetter):  # That is a library function's.
            counted.append(1)
        return run(recording, stream, addresses, build, arrays)

    monkeypatch.setattr(Recording, "run", counting)
    return counted


def sent(values, library="bytewarp"):
    module = pytest.importorskip(library)
    send = {
        "bytewarp": bw.to_device,
        "cupy": lambda a: module.asarray(a),
        "torch": lambda a: module.tensor(a).cuda(),
        "jax": lambda a: module.numpy.asarray(a),
    }[library]
    return [send(value) if isinstance(value, np.ndarray) else value for value in values]


def fetched(value):
    if type(value) in (tuple, list):
        return type(value)(map(fetched, value))
    if type(value) is dict:
        return {key: fetched(item) for key, item in value.items()}
    if isinstance(value, (np.ndarray, np.generic)) or not hasattr(value, "shape"):
        return np.ascontiguousarray(value) if isinstance(value, np.ndarray) else value
    return np.ascontiguousarray(bw.asarray(value).to_host())


def pair(seed, dtype=np.float64):
    return list(np.random.default_rng(seed).random((2, 6, 10), dtype))


def program(*lines):
    """Return two copies of `f(a, b, k)`, each with globals of its own: one plain and one accelerated."""
    made = []
    for _ in range(2):
        exec("\n".join(lines), namespace := {"np": np, "__name__": __name__})
        made.append(namespace)
    return made[0], made[1], bw.accelerate(made[1]["f"])


def body(statements):
    return "def f(a, b, k=2):", *(f"    {line}" for line in statements.split("\n"))


def compare(plain, accelerated, arguments, library="bytewarp", tolerance=1e-9):
    given, expected = sent(arguments, library), copy.deepcopy(list(arguments))
    result = accelerated(*given)
    assert_same(fetched((result, given)), fetched((plain(*expected), expected)), tolerance)
    return result, given


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize("name", ["black_scholes", "fdtd", "cavity_flow", "k_means", "logistic_regression"])
def test_a_program_is_replayed_on_new_data(name, library, replays):
    case = CASES[name]
    accelerated = bw.accelerate(case.function, strict=True)
    for seed in range(CALLS):
        compare(case.function, accelerated, case.make(np.random.default_rng(seed), case.small), library)
    assert len(replays) == CALLS - 2


@pytest.mark.parametrize("library", LIBRARIES)
def test_each_replay_has_results_of_its_own(library, replays, eager):
    def f(a, b):
        c = a - b
        c[1:] += c[:-1]
        return c, c[::-1, 2:].T, {"total": a + b, "given": a}

    accelerated = bw.accelerate(f, strict=True)
    outcomes = [compare(f, accelerated, pair(seed, np.float32), library) for seed in range(CALLS)]
    for seed, (result, given) in enumerate(outcomes):
        assert_same(fetched(result), fetched(f(*pair(seed, np.float32))))
        assert result[2]["given"] is given[0] and type(result[0]) is type(given[0])
    assert len(replays) == CALLS - 2


@pytest.mark.parametrize(
    "statements",
    [
        "a[1:] += k * a[:-1]",
        "return (a - np.mean(a)) / a.std(), b.max() > b",
        "for i in range(6):\n    a[i] += b[i, 0] * a[0]\n    b[i, 1] = a[i].sum()\n    a[:, i] = b[i, 1]",
        "def g():\n    a[:] = 7\n    return b\nreturn a[1, 1] * g()",
        "return a * np.mgrid[0:6, 1:21:2][1]",
        "return a[::2], [b.T, 3, 'text', None]",
        "c = a * b\nreturn c, c",
        "c = a * b\nreturn c.T, c.ravel(), c[1], c",
        "w = np.zeros(3)\nw += a[0, :3]\nreturn w, np.ones(2)",
        "return a * np.array([1.0, 2, 3, 4, 5, 6])[:, None] * np.sqrt(k)",
        "parts = []\nfor n in range(k):\n    parts.append(a * n)\nreturn np.vstack(parts), np.diff(b)",
        "def scaled(x):\n    return x * k\nreturn scaled(a) - scaled(b)",
        "for _ in range(21):\n    a, b = (a + b) / 2, a\nreturn a",
        "with np.errstate(all='ignore'):\n    return np.log(a) / b",
        "return np.fft.ifft2(np.fft.fft2(a) * np.fft.fftfreq(10)), a @ b.T",
        "a[a > 0.5] = 0\nreturn a.argmax(axis=1), b.std(axis=0)",
        "b[:] = a[(a[:, 0] * 6).astype(int)]",
        "return np.histogram(a, 4, density=True), np.histogram(a, 4, weights=b), np.histogram(b, 3, (0, 1))",
        "import math\nreturn a.astype(np.float32) * math.cos(np.pi / k)",
    ],
)
def test_a_pure_function_is_replayed(statements, replays, eager):
    plain, _, accelerated = program(*body(statements))
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed))
    assert "Later calls like this one replay" in accelerated.explain(*sent(pair(0)))
    assert len(replays) == CALLS - 2


@pytest.mark.parametrize(
    ("setting", "statements"),
    [
        ("", "return a * (1 / a.sum())"),
        ("", "return a + 1 if b[0, 0] > 0.5 else a - 1"),
        ("", "return a[b > 0.5]"),
        ("", "return a.max() + 1"),
        ("", "a *= 0.5\nreturn b[(a[:, 0] * 6).astype(int)]"),
        ("def g(a): return a.max()", "return a * g(a)"),
        ("", "return a * f(a, b, 0) if k else a.max()"),
        ("", "for i in range(6):\n    for j in range(10):\n        a[i, j] += b[i, j]"),
        ("log = []", "log.append(1)\nreturn a * len(log)"),
        ("log = []; add = log.append; size = log.__len__", "add(1)\nreturn a * size()"),
        ("nest = (1, [])", "nest[1].append(1)\nreturn a * len(nest[1])"),
        ("table = np.ones(3)", "table[0] += 1\nreturn a * table[0]"),
        ("rng = np.random.default_rng(0)", "return a * rng.random()"),
        ("import itertools; ticks = itertools.count()", "return a * next(ticks)"),
        ("class C: n = 0", "C.n += 1\nreturn a * C.n"),
        ("class C: log = []", "getattr(C, 'log').append(1)\nreturn a * len(getattr(C, 'log'))"),
        ("class C: n = 0\nc = C()", "c.n += 1\nreturn a * c.n"),
        ("def g(log=[]):\n    log.append(1)\n    return len(log)", "return a * g()"),
        ("def g(*, log=[]):\n    log.append(1)\n    return len(log)", "return a * g()"),
        ("def g(): pass\ng.log = []", "g.log.append(1)\nreturn a * len(g.log)"),
        ("n = 0\ndef g():\n    global n\n    n += 1\n    return n", "return a * g()"),
        ("def h(n):\n def g():\n  nonlocal n\n  n += 1\n  return n\n return g\ng = h(0)", "return a * g()"),
        ("class C:\n def __init__(self, log=[]): log.append(1)", "C()\nreturn a + b"),
        ("", "print('again')\nreturn a + b"),
        ("", "shared = [a + b]\nreturn shared, shared"),
    ],
)
def test_a_call_that_does_more_than_launch_is_not_replayed(setting, statements, replays, eager):
    plain, _, accelerated = program(setting, *body(statements))
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed))
    assert "Later calls cannot replay" in accelerated.explain(*sent(pair(0)))
    assert not replays


@pytest.mark.parametrize("library", LIBRARIES[:3])
@pytest.mark.parametrize(
    ("statement", "unusual", "error"),
    [
        ("b += a[(a[:, 0] * 6).astype(int)]", 1.5, IndexError),
        ("b[0, :6] += np.bincount((a * 6).astype(int).ravel(), minlength=6)", -1, ValueError),
        ("b[0, :4] += np.histogram(a, 4)[0]", np.nan, ValueError),
        ("b += np.linalg.solve(np.diag(a.T.ravel()[:10]), b[0])", 0, np.linalg.LinAlgError),
    ],
)
def test_a_replay_checks_its_data_again(statement, unusual, error, library, replays, eager):
    plain, _, accelerated = program(*body(statement))
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed), library)
        a, b = pair(seed)
        a[2, 0] = unusual
        given = sent([a, b], library)
        if seed > 1:
            with pytest.raises(error):
                accelerated(*given)
            assert_same(fetched(given), [a, b])
    assert len(replays) == 2 * (CALLS - 2)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("reduction", ["np.square(a - b).sum()", "np.mean(a)", "a.argmax()", "np.linalg.norm(a)"])
def test_a_reduction_that_ends_a_call_is_replayed(reduction, library, replays, eager):
    plain, _, accelerated = program(*body(f"return {reduction}"))
    for seed in range(CALLS):
        result, _ = compare(plain["f"], accelerated, pair(seed, np.float32), library, 1e-5)
        assert type(result) is type(plain["f"](*pair(seed, np.float32)))
    assert len(replays) == CALLS - 2


def test_numpys_own_random_numbers_are_drawn_each_time(eager):
    for draw in (lambda: np.random.rand(), lambda: np.random.RandomState().rand()):
        accelerated = bw.accelerate(lambda a, draw=draw: a * 0 + draw())
        assert len({accelerated(*sent([np.ones(20)]))[0] for _ in range(CALLS)}) == CALLS


@pytest.mark.parametrize(
    "change",
    [
        "gain = 5",
        "C.gain = 5",
        "settings.gain = 5",
        "abs = np.negative",
        "g = h(5)",
        "g.__closure__[0].cell_contents = 5",
        "g.__defaults__ = (5,)",
        "g.__kwdefaults__['last'] = 5",
        "f.__defaults__ = (5,)",
        "one.__code__ = (lambda: 5).__code__",
    ],
)
def test_a_change_to_what_the_function_reads_is_seen(change, replays, eager):
    plain, other, accelerated = program(
        "import types; settings = types.ModuleType('settings'); settings.gain = gain = 1",
        "class C: gain = 1",
        "one, h = lambda: 1, lambda n: lambda first=1, *, last=1: n * first * last",
        "g = h(1)",
        *body("return abs(a) * gain * C.gain * settings.gain * g() * one() * k"),
    )
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed))
    assert len(replays) == CALLS - 2
    exec(change, plain), exec(change, other)
    for seed in range(3):
        compare(plain["f"], accelerated, pair(seed))
    assert len(replays) > CALLS - 2


def test_other_numbers_and_layouts_are_other_calls(eager):
    def f(a, b, k):
        return np.copysign(a, k) + b, np.full(10, k)

    accelerated = bw.accelerate(f)
    a, b = pair(0)
    calls = [(a, b, k) for k in (0.0, -0.0, 0, False, np.float32(0))] + [(a[:3], b[:3], 0.0), (a.T, b.T, 0.0)]
    for arguments in calls:
        for _ in range(CALLS):
            compare(f, accelerated, arguments)


def test_arguments_that_overlap_are_not_taken_for_separate_ones(replays, eager):
    def f(a, b):
        a += b

    accelerated, expected = bw.accelerate(f), np.arange(40.0)
    (whole,) = sent([expected])
    for start in (*[20] * CALLS, 1, 1, 1, 0):
        accelerated(whole[start : start + 20], whole[:20])
        f(expected[start : start + 20], expected[:20])
    assert_same(whole.to_host(), expected)
    assert len(replays) == CALLS - 2


def test_a_division_by_zero_still_raises_when_asked_to(eager):
    accelerated, zeros = bw.accelerate(lambda a: 1 / a), sent([np.zeros(20)])
    for _ in range(3):
        assert accelerated(*zeros)[0] == np.inf
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        accelerated(*zeros)


def test_a_recording_holds_no_device_memory(eager):
    plain, _, accelerated = program(*body("a[1:] += a[:-1]\nreturn a.sum(axis=0)"))
    device = bw.current_device()
    compare(plain["f"], accelerated, pair(0))
    before = device.memory_info().allocated
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed))
    assert device.memory_info().allocated <= before


def test_a_call_with_many_temporaries_runs_as_usual(replays, eager, monkeypatch):
    monkeypatch.setattr(recorder, "_MAX_TEMPORARY_BYTES", 100)
    plain, _, accelerated = program(*body("a[1:] += a[:-1]"))
    for seed in range(CALLS):
        compare(plain["f"], accelerated, pair(seed))
    assert not replays


def test_threads_share_a_recording(replays, eager):
    plain, _, accelerated = program(*body("a[1:] += a[:-1]\nreturn a * a.sum(axis=0)"))
    found = {}

    def work(seed):
        for _ in range(20):
            found[seed] = fetched(accelerated(*sent(pair(seed))))

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same([found[seed] for seed in range(4)], [plain["f"](*pair(seed)) for seed in range(4)])
    assert replays


@pytest.fixture
def cpu_tensors(monkeypatch):
    """Tensors on the CPU count as device arrays, and so take the paths of those on a GPU."""
    torch = pytest.importorskip("torch")
    for module in (decorator, exchange):
        monkeypatch.setattr(module, "is_device_array", lambda value: isinstance(value, torch.Tensor))
    return torch


@pytest.mark.cpu
def test_results_that_move_to_their_librarys_memory_are_replayed_there(replays, eager, cpu_tensors):
    plain, _, accelerated = program(*body("c = a - b\nc[1:] += c[:-1]\nreturn c[::-1], c, a * c, np.sum(b, axis=0)"))
    for seed in range(CALLS):
        result = accelerated(*map(cpu_tensors.tensor, pair(seed)))
        assert_same(fetched(result), fetched(plain["f"](*pair(seed))))
        assert type(result[0]) is cpu_tensors.Tensor
    assert len(replays) == CALLS - 2


@pytest.mark.parametrize("calls", [0, CALLS])
def test_a_written_tensor_is_stale_for_autograd(calls, replays, eager, cpu_tensors, target):
    _, _, accelerated = program(*body("a[1:] += b[1:]"))
    w, a, b = (cpu_tensors.ones(20, device=target, requires_grad=not n) for n in range(3))
    for _ in range(calls):
        accelerated(a, b)
    read, written = (w * b).sum(), (w * a).sum()
    accelerated(a, b)
    read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()
    assert bool(replays) == bool(calls)


@pytest.mark.parametrize(
    "statements",
    [
        "return a[0, 0] + b[1, 1], a.sum() * 2, [1, 2][0] * b.argmax(), a[0, 0] * np.ones(2, np.float32)",
        "def g():\n    a[:] = 7\n    return 2\nreturn a[1, 1] * g()",
        "kept = [0, {}]\nkept[0] = a[1, 1]\nkept[1]['x'] = b.max()\nreturn kept",
        "c = (9 * a).astype(np.int8)\nc[0] = a[0, 0]\nc[1, 1] = b.sum()\nc[c > 7] = c[0, 0]\nreturn c",
        "total = a[0, 0]\ntotal += b[0, 0]\nreturn total, a.sum() + b",
        "for i in range(70):\n    a[i % 6, 0] = b[0, i % 10]\n    if i == 99: print()",
    ],
)
def test_a_number_that_stays_on_the_device_is_a_scalar_wherever_that_shows(statements, eager):
    plain, _, accelerated = program(*body(statements))
    compare(plain["f"], accelerated, pair(0))
