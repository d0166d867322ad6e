"""Repeated launches skip the general path, on every stream, and a plan gives up wherever it would be wrong."""

import dataclasses
import enum
import functools

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.support import forbid_general_path


def accumulate(x, out):
    i = bw.global_id()
    if i < len(out):
        out[i] += x[i]


def test_alternating_signatures_sizes_and_shapes_all_stay_fast(monkeypatch):
    kernel = bw.kernel(accumulate)
    held = kernel[1, 64]

    def run(n, dtype, launch):
        x, out = bw.to_device(np.arange(n, dtype=dtype)), bw.zeros(n, dtype)
        launch(x, out=out)
        np.testing.assert_array_equal(out.to_host(), np.arange(n))

    for dtype in [np.float32, np.int32] * 2:
        for launch in (held, kernel.over(8), kernel.over(40)):
            run(8, dtype, launch)
    forbid_general_path(monkeypatch)
    for n in (5, 64):
        for dtype in (np.float32, np.int32):
            for launch in (held, kernel[n, 1], kernel.over(n)):
                run(n, dtype, launch)


def test_nested_arguments_stay_fast(monkeypatch):
    Mode = enum.Enum("Mode", "OFF ON")

    @dataclasses.dataclass
    class Job:
        mode: Mode
        span: tuple
        function: object
        out: object

    @bw.kernel
    def work(job):
        job.out[0] = job.function(job.span[1]) if job.mode is Mode.ON else -1.0

    def run(mode, k):
        job = Job(mode, (0.0, k), functools.partial(lambda a, v: a + v * k, k), bw.zeros(1, np.float64))
        work[1, 1](job)
        return job.out.to_host()[0]

    assert (run(Mode.ON, 1.0), run(Mode.ON, 2.0)) == (2, 6)
    forbid_general_path(monkeypatch)
    assert (run(Mode.ON, 3.0), run(Mode.OFF, 3.0)) == (12, -1)


def test_views_of_another_librarys_memory_stay_fast(monkeypatch):
    kernel, x, out = bw.kernel(accumulate), bw.to_device(np.ones(8)), bw.zeros(8, np.float64)

    def run():
        call = bw.Call({"x": Foreign(x), "out": Foreign(out)})
        kernel[1, 8, call.stream](*call.arrays.values())

    class Foreign:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    for launches in range(8):
        if launches == 2:
            forbid_general_path(monkeypatch)
        run()
    assert out.to_host().tolist() == [8] * 8


def test_streams_and_graphs():
    kernel, stream = bw.kernel(accumulate), bw.Stream()
    x, out = bw.to_device(np.ones(1 << 16)), bw.zeros(1 << 16, np.float64)
    for _ in range(3):
        for _ in range(3):
            kernel[256, 256](x, out)
        for _ in range(3):
            kernel[256, 256, stream](x, out)
        with stream:
            kernel[256, 256](x, out)
    with bw.Graph() as graph:
        kernel[256, 256](x, out)
    assert set(out.to_host()) == {21}
    graph.launch()
    graph.launch()
    assert set(out.to_host()) == {23}


def test_torch_tensors(target, monkeypatch):
    torch = pytest.importorskip("torch")
    kernel = bw.kernel(accumulate)
    base = torch.arange(64.0, device=target)

    def check(x):
        out = torch.zeros(len(x), dtype=x.dtype, device=target)
        kernel[1, 64](x, out)
        assert torch.equal(out, x)

    views = [base, base[3:], base[::2], base.double(), torch.complex(base, base)]
    for x in views * 2:
        check(x)
    for lazy in (views[-1].conj(), views[-1].conj().imag):
        with pytest.raises(bw.LaunchError, match="'x'.*pending"):
            check(lazy)
    forbid_general_path(monkeypatch)
    for x in views:
        check(x)


@pytest.mark.gpu
def test_launches_follow_torchs_stream_and_graph():
    torch = pytest.importorskip("torch")
    kernel, side = bw.kernel(accumulate), torch.cuda.Stream()
    x, out = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    for _ in range(3):
        kernel[1, 64](x, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(2)
        kernel[1, 64](x, out)
        assert not side.query()
        assert out.tolist() == [2] * 64
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel[1, 64](x, out)
    graph.replay()
    graph.replay()
    assert out.tolist() == [6] * 64


@pytest.mark.gpu
def test_cupy_arrays(monkeypatch):
    cupy = pytest.importorskip("cupy")
    kernel, x, out = bw.kernel(accumulate), cupy.ones(64), cupy.zeros(64)
    for _ in range(2):
        kernel[1, 64](x, out)
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        x.fill(5)
        kernel[1, 64](x, out)
        forbid_general_path(monkeypatch)
        x.fill(10)
        kernel[1, 64](x, out)
        assert out.tolist() == [17] * 64
