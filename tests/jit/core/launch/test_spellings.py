"""Every spelling of a launch reaches a plan, which then refuses all that the general path refuses."""

import pickle
import warnings

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core import tensor_map
from bytewarp.core.loading import Loaded
from tests.jit.support import builds, evaluate, forbid_general_path

TABLE = np.arange(8.0)


def scale(x, out, factor=2.0, *, offset=1):
    i = bw.global_id()
    if i < len(out):
        out[i] = factor * x[i] + offset


def test_new_sizes_grids_and_keywords(monkeypatch):
    kernel = bw.kernel(scale)

    def run(n):
        x, outs = bw.to_device(np.arange(n, dtype=float)), [bw.zeros(n) for _ in range(3)]
        kernel[(n + 63) // 64, 64](x, outs[0], 3.0, offset=n)
        kernel.over(n)(out=outs[1], x=x)
        kernel[(np.int64(n), 1), [1], None, n](x, **{"out": outs[2], "factor": 0.5})
        for out, factor, offset in zip(outs, (3, 2, 0.5), (n, 1, 1), strict=True):
            np.testing.assert_array_equal(out.to_host(), factor * np.arange(n) + offset)

    run(300), run(300)
    forbid_general_path(monkeypatch)
    for n in (129, 1000, 4097):
        run(n)


def test_defaults_are_read_at_each_launch():
    def store(out, a=1.0, *rest, b=10.0, **more):
        out[0] = a + b + sum(rest) + sum(more.values())

    kernel = bw.kernel(store)
    assert (evaluate(kernel), evaluate(kernel, 2.0, 3, 4, c=100)) == (11, 119)
    store.__defaults__, store.__kwdefaults__["b"] = (5.0,), 20.0
    assert (evaluate(kernel), evaluate(kernel, 2.0, 5, 6, c=200)) == (25, 233)


@pytest.mark.parametrize(
    ("options", "launch", "message"),
    [
        ({}, lambda k, x, out: k[0, 64](x, out), "must be positive"),
        ({}, lambda k, x, out: k[1.0, 64](x, out), "must be an integer"),
        ({}, lambda k, x, out: k[2**32 + 1, 64](x, out), "x extent"),
        ({}, lambda k, x, out: k[2**64 + 1, 64](x, out), "too many"),
        ({}, lambda k, x, out: k[1, 2048](x, out), "x extent"),
        ({}, lambda k, x, out: k.over(-1)(x, out), "negative"),
        ({}, lambda k, x, out: k[1, 64](x, out, out=out), "multiple values"),
        ({}, lambda k, x, out: k[1, 64](x, bw.asarray(np.broadcast_to(np.zeros(8), 8))), "read-only|is on"),
        ({"block": 64}, lambda k, x, out: k[1, 32](x, out), "declared with"),
        ({"max_threads": 64}, lambda k, x, out: k[1, 65](x, out), "declared with"),
        ({"shapes": {"x": "n", "out": "n"}}, lambda k, x, out: k[1, 64](x[:6], out), "states the shape"),
    ],
)
def test_a_plan_accepts_no_wrong_launch(options, launch, message):
    kernel, x, out = bw.kernel(scale, **options), bw.zeros(8), bw.zeros(8)
    for _ in range(3):
        kernel[1, 64](x, out), kernel.over(200)(x, out)
    out.fill(7)
    with pytest.raises(bw.LaunchError, match=message):
        launch(kernel, x, out)
    assert set(out.to_host()) == {7}


def test_tensor_maps_of_new_arrays(monkeypatch):
    from tests.lowering.intrinsics.tensor.support import require_hopper
    from tests.lowering.intrinsics.tensor.test_tma import fetch

    require_hopper()

    @bw.kernel
    def corner(source, out):
        out[0] = fetch(source, (source.shape[0] - 1, 0))[0, 3]

    for launches, (rows, columns) in enumerate([(8, 32), (8, 32), (20, 64), (9, 48)]):
        if launches == 2:
            forbid_general_path(monkeypatch)
        x, out = np.arange(rows * columns, dtype=np.float32).reshape(rows, columns), bw.zeros(1, np.float32)
        corner[1, 32](bw.TensorMap(bw.to_device(x), (8, 32), 128), out)
        assert out.to_host()[0] == x[-1, 3]


def test_a_plan_makes_no_wrong_tensor_map(target):
    torch = pytest.importorskip("torch")
    base = torch.zeros(64, 48, device=target)
    for rows in range(8, 16):
        assert bw.TensorMap(base[:rows], (8, 32), 128).shape == (rows, 48)
    before = tensor_map._plans.hits
    made = bw.TensorMap(base[4:, :36], (8, 32), 128)
    assert (made.shape, made.box, made.dtype) == ((60, 36), (8, 32), np.float32) and tensor_map._plans.hits > before
    shrunk = torch.zeros(64, 48, device=target)[8:]
    shrunk.untyped_storage().resize_(64 * 48 * 4 - 16)
    for array, box in [(base[:, 1:], (8, 32)), (base[:, ::2], (8, 32)), (base, (8.0, 32)), (shrunk, (8, 32))]:
        with pytest.raises(bw.LaunchError, match="tensor map"):
            bw.TensorMap(array, box, 128)


def test_a_written_argument_that_is_a_captured_array():
    @bw.kernel
    def shift(out):
        for i in range(1, 8):
            out[i] = TABLE[i - 1]

    for _ in range(3):
        shift[1, 1](np.zeros(8))
    with pytest.raises(bw.LaunchError, match="'out' is written, and shares memory with a global array"):
        shift[1, 1](TABLE)
    assert TABLE.tolist() == list(range(8))


class Counter:
    plain = bw.kernel(scale)

    def __init__(self):
        self.total = bw.zeros(4)

    @bw.kernel
    def bump(self, amount):
        if (i := bw.global_id()) < 4:
            self.total[i] += amount

    @staticmethod
    @bw.kernel
    def clear(x):
        x[bw.global_id()] = 0


def test_a_kernel_as_a_method():
    first, second = Counter(), Counter()
    for _ in range(3):
        first.bump[1, 4](2.0)
        second.bump.over(4)(amount=1.0)
    Counter.bump[1, 4](second, 10.0)
    first.bump.with_options(boundscheck=False)[1, 4](1.0)
    assert (set(first.total.to_host()), set(second.total.to_host())) == ({7}, {13})
    assert builds(first.bump) == 1 and "bump" in first.bump.compile(1.0, arch="sm_90").ptx
    first.plain[1, 4](second.total, first.total)
    second.clear[1, 4](second.total)
    assert (set(first.total.to_host()), set(second.total.to_host())) == ({27}, {0})
    bw.kernel(lambda counter, x: counter.plain.function(x, counter.total))[1, 4](second, first.total)
    assert set(second.total.to_host()) == {55}


@pytest.mark.parametrize("launches", [0, 3])
def test_a_launch_pickles(launches):
    kernel, x = bw.kernel(scale), bw.to_device(np.ones(8))
    for _ in range(launches):
        kernel[1, 8](x, bw.zeros(8))
    for launch in (kernel[2, 4], kernel.over(8)):
        restored, out = pickle.loads(pickle.dumps(launch)), bw.zeros(8)
        for _ in range(3):
            restored(x, out)
        assert set(out.to_host()) == {3}


def test_a_block_too_large_for_the_registers_is_compiled_to_fit(target, monkeypatch):
    @bw.kernel
    def hungry(out):
        values = [out[bw.thread_idx.x, i] for i in range(48)]
        bw.sync_threads()
        for i in bw.unroll(48):
            out[bw.thread_idx.x, i] = values[47 - i]

    def as_if_with_many_registers(loaded, block, original=Loaded._function_for):
        function = original(loaded, block)
        function.resources = function.resources._replace(max_threads=loaded.compiled.max_threads or 896)
        return function

    if target == "cpu":
        monkeypatch.setattr(Loaded, "_function_for", as_if_with_many_registers)
    with warnings.catch_warnings(action="ignore", category=bw.PerformanceWarning):
        for threads in (64, 1024, 1000, 64, 1024, 1024):
            x = np.arange(threads * 48.0).reshape(threads, 48)
            hungry[1, threads](out := bw.to_device(x))
            assert (out.to_host() == x[:, ::-1]).all()
    assert builds(hungry) == 2 and hungry.cache_info().hits == 4
