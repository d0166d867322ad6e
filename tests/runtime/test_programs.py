"""Compiled kernels inside whole programs. Each launch is repeated, because later ones take a faster path."""

import gc
import os
import tracemalloc
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bytewarp as bw
from tests.runtime.kernels import SLOW, need_gpus, ramp, run_script

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
REPEATS = range(4)


@bw.kernel
def add(x, y):
    i = bw.global_id()
    if i < len(y):
        y[i] += x[i]


@bw.kernel
def slow_add(x, y, steps):
    i = bw.global_id()
    state = np.uint32(1)
    for _ in range(steps):
        state = state * state * np.uint32(3) + np.uint32(2)  # Always odd.
    if state:
        y[i] += x[i]


@pytest.fixture
def steps(target):
    return 2_000_000 if target == "cuda" else 10


@pytest.fixture(params=["bytewarp", "torch", pytest.param("cupy", marks=pytest.mark.gpu)])
def library(request, target):
    """Makes one library's array from a NumPy array."""
    if request.param == "bytewarp":
        return bw.to_device
    module = pytest.importorskip(request.param)
    return module.asarray if request.param == "cupy" else lambda host: module.tensor(host, device=target)


def test_offsets_and_strides(library):
    for start, step in [(0, 1)] * 3 + [(3, 1), (3, 2), (0, 1), (4, 1), (1, 1)]:
        x, y, expected = library(ramp(200)), library(ramp(200)), ramp(200)
        add[2, 32](x[start:][:64], y[start::step][:64])
        expected[start::step][:64] += ramp(200)[start:][:64]
        assert_array_equal(bw.asarray(y).to_host(), expected)


def test_a_jax_array_is_read_and_never_written():
    x = pytest.importorskip("jax.numpy").arange(64.0)
    y = bw.zeros(64, np.float32)
    for _ in REPEATS:
        add[2, 32](x, y)
        with pytest.raises(bw.LaunchError, match="'y' is read-only"):
            add[2, 32](y, x)
    assert_array_equal(y.to_host(), 4 * ramp())
    assert_array_equal(x, ramp())


def test_streams_and_dropped_buffers(steps):
    y, stream = bw.zeros(64, np.float32), bw.Stream()
    for round in REPEATS:
        slow_add[2, 32, stream](bw.to_device(ramp()), y, steps)
        add[2, 32](bw.to_device(np.ones(64, np.float32)), y)
        with stream:
            slow_add[2, 32](bw.to_device(ramp()), y, steps)
        assert_array_equal(y.to_host(), (round + 1) * (2 * ramp() + 1))


def test_a_graph_keeps_its_kernel_and_reports_its_errors():
    indices, counts = bw.zeros(1, np.int32), bw.zeros(4, np.int32)
    with bw.Graph() as graph:

        @bw.kernel
        def count(indices, counts):
            counts[indices[0]] += 1

        for _ in REPEATS:
            count[1, 1](indices, counts)
    del count
    gc.collect()
    graph.launch()
    indices[0] = 9
    with pytest.raises(bw.KernelError, match="9"):
        graph.launch()
        bw.synchronize()
    indices[0] = 2
    graph.launch()
    assert counts.to_host().tolist() == [4, 0, 4, 0]


def test_pinned_arrays_inside_structs_and_closures():
    class Pair(NamedTuple):
        source: np.ndarray
        target: np.ndarray

    @bw.kernel
    def combine(pair, lookup):
        i = bw.global_id()
        pair.target[i] += pair.source[i] + lookup(i)

    pair, table = Pair(bw.pinned(64), bw.pinned(64)), bw.pinned(64)
    pair.source[:], table[:] = ramp(), 1
    with bw.Graph() as graph:  # Only memory that is used in place shows later changes.
        combine[2, 32](pair, lambda i: table[i])
    table[:] = 5
    graph.launch()
    bw.synchronize()
    assert_array_equal(pair.target, ramp() + 5)


def test_a_launch_follows_its_arrays_to_another_gpu():
    need_gpus(2)
    for device in (0, 0, 0, 1, 1, 1, 0):
        x = bw.to_device(ramp(), device=device)
        add[2, 32](x, x)
        assert_array_equal(x.to_host(), 2 * ramp())
    with pytest.raises(bw.LaunchError, match="'x' is on cuda:0, but argument 'y' is on cuda:1"):
        add[2, 32](x, bw.to_device(x, device=1))


@pytest.mark.gpu
def test_order_inside_torch_side_streams(steps):
    torch = pytest.importorskip("torch")
    x = torch.ones(64, device="cuda")
    torch.cuda.synchronize()
    for round in REPEATS:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            y = torch.zeros_like(x)
            torch.cuda._sleep(SLOW)
            y.fill_(1)
            slow_add[2, 32](x, y, steps * 10)
            result = y * 10
            assert round == 0 or not side.query()
            assert result.tolist() == [20] * 64


@pytest.mark.gpu
def test_order_inside_cupy_streams(steps):
    cupy = pytest.importorskip("cupy")
    for _ in REPEATS:
        with cupy.cuda.Stream(non_blocking=True):
            y = cupy.ones(64, "f4")
            slow_add[2, 32](y, y, steps)
            assert (y * 10).tolist() == [20] * 64


@pytest.mark.gpu
def test_compiling_and_launching_inside_a_torch_graph():
    torch = pytest.importorskip("torch")
    fresh = bw.kernel(add.function)
    x, y, graph = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in REPEATS:
            fresh[2, 32](x, y)
    graph.replay()
    graph.replay()
    assert y.tolist() == [8] * 64


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_launch(target):
    result = run_script("""
        import os
        import numpy as np
        import bytewarp as bw

        @bw.kernel
        def store(out, value):
            out[0] = value

        def in_child(value):
            if not os.fork():
                try:
                    store[1, 1](out, value)
                    print(out[0], flush=True)
                except bw.LaunchError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()

        out = np.zeros(1, int)
        in_child(1)
        store[1, 1](out, 2)
        in_child(3)
    """)
    early, late = result.stdout.splitlines()
    assert early == "1" and ("'spawn'" in late if target == "cuda" else late == "3")


def test_ctrl_c_stops_an_endless_cpu_kernel():
    script = """
        import os, signal, threading, time
        import numpy as np
        import bytewarp as bw

        @bw.kernel
        def spin(flags):
            flags[0] = 1
            while bw.atomic.add(flags, 1, 0) == 0:
                pass

        def interrupt():
            while not flags[0]:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        flags = np.array([0, 1], np.int32)
        for _ in range(5):
            spin[4, 32](flags)
        flags[:] = 0
        threading.Thread(target=interrupt).start()
        try:
            spin[4, 32](flags)
        except KeyboardInterrupt:
            flags[:] = 0, 1
            spin[4, 32](flags)
            print(flags)
    """
    assert run_script(script, env=os.environ | {"BYTEWARP_TARGET": "cpu"}).stdout == "[1 1]\n"


def test_launches_leak_nothing():
    def work(rounds):
        for _ in range(rounds):
            with bw.Stream():
                y = bw.zeros(64, np.float32)
                add[2, 32](ramp(), y)
            add[2, 32](y, y)
        del y
        bw.synchronize()
        gc.collect()
        return bw.current_device().memory_info().allocated, tracemalloc.get_traced_memory()[0]

    work(5)
    tracemalloc.start()
    try:
        device, host = zip(work(600), work(600), work(600), strict=True)
    finally:
        tracemalloc.stop()
    assert len(set(device)) == 1
    # A leak shows each time. A table from before the tracing counts once, whenever it is rebuilt.
    assert min(np.diff(host)) < 100_000
