"""Real torch, CuPy and JAX arrays, in and out."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import LaunchError
from tests.runtime.kernels import SLOW, axpy, ramp

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def torch(target):
    torch = pytest.importorskip("torch")
    with torch.device(target):
        yield torch


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def test_torch_views(torch):
    base = torch.arange(64.0)
    y = torch.zeros(61, 2)
    assert axpy(2, base[3:], y[:, 1]).arrays["x"].pointer == base.data_ptr() + 12
    assert y[:, 1].tolist() == (2 * ramp()[3:]).tolist() and not y[:, 0].any()
    halves = runtime.asarray(torch.nn.Parameter(base.bfloat16()))
    assert_array_equal(halves.to_host(), ramp().astype(ml_dtypes.bfloat16), strict=True)


def test_torch_host_tensors(torch):
    y = torch.ones(64, device="cpu")
    axpy(2, ramp(), y)
    assert_array_equal(y.numpy(), 2 * ramp() + 1)


def test_torch_tensors_that_do_not_mean_their_memory(torch):
    for tensor, message in [
        (torch.ones(4, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.ones(4, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(4).to_sparse(), "sparse"),
        (torch.ones(4, device="meta"), "meta"),
    ]:
        with pytest.raises(LaunchError, match=f"argument 'x'.*{message}"):
            axpy(1, tensor, torch.ones(4))


def test_tensors_with_no_memory_behind_them(torch):
    from torch._subclasses.fake_tensor import FakeTensorMode

    class Wrapper(torch.Tensor):
        def __new__(cls, like):
            return cls._make_wrapper_subclass(cls, (56,), (1,), 8, device=like.device)

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
            raise AssertionError(function)

    with FakeTensorMode():
        fake = torch.ones(64)[8:]
    emptied, shrunk = torch.ones(64)[8:], torch.ones(64)[8:]
    emptied.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(252)
    for tensor in (fake, Wrapper(torch.ones(1)), emptied, shrunk):
        with pytest.raises(LaunchError, match="argument 'x'"):
            axpy(1, tensor, torch.ones(56))


def test_a_view_keeps_the_storage_that_it_was_made_from(torch):
    tensor = torch.ones(1 << 16)
    view = runtime.asarray(tensor)
    tensor.data = torch.zeros(1)
    others = [torch.zeros(1 << 16) for _ in range(4)]
    assert view.to_host().all() and len(others) == 4


def test_torch_is_refused_a_negative_stride(torch):
    with pytest.raises(BufferError, match="negative stride"):
        torch.from_dlpack(runtime.to_device(ramp())[::-1])


@pytest.mark.gpu
def test_cupys_per_thread_stream_and_capture(cupy):
    x, y, dropped = cupy.arange(64, dtype="f4"), runtime.zeros(64, np.float32), runtime.zeros(64)
    cupy.cuda.Device().synchronize()

    def work(delay):
        with cupy.cuda.Stream.ptds:
            axpy(1, x, y, delay=delay)
            return y.to_host() if not delay else None

    for delay in (SLOW, 0):
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(work, delay).result()
    assert_array_equal(result, 2 * ramp())
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        del dropped
        axpy(1, x, y)
        stream.end_capture().launch(stream)
    assert_array_equal(y.to_host(), 3 * ramp())


def test_export_to_torch(torch):
    array = runtime.to_device(ramp().astype(ml_dtypes.bfloat16))[3::2]
    tensor = torch.from_dlpack(array)
    assert (tensor.data_ptr(), tensor.dtype) == (array.pointer, torch.bfloat16)
    del array
    runtime.synchronize()
    runtime.zeros(64, np.float16)
    assert tensor.tolist() == ramp()[3::2].tolist()


@pytest.mark.gpu
def test_order_inside_a_torch_side_stream(torch):
    side, own = torch.cuda.Stream(), runtime.to_device(ramp())
    for delay in (0, 25 * SLOW):  # The first round loads every kernel, which waits for the device.
        with torch.cuda.stream(side):
            y = torch.zeros(64)
            torch.cuda._sleep(SLOW)
            y.fill_(1)
            assert axpy(2, own, y, delay=delay).stream.handle == side.cuda_stream
            result = y * 10
        assert not delay or not side.query()
        side.synchronize()
        assert result.tolist() == (20 * ramp() + 10).tolist()


@pytest.mark.gpu
def test_a_tensor_outlives_a_launch_on_another_stream(torch):
    side, y = torch.cuda.Stream(), torch.zeros(64)
    x = torch.zeros(64)
    torch.cuda._sleep(SLOW)
    x.fill_(3)
    axpy(1, x, y, side, delay=SLOW)
    del x
    reused = [torch.full((64,), -1.0) for _ in range(8)]
    side.synchronize()
    assert y.tolist() == [3] * 64 and reused[0][0] == -1


@pytest.mark.gpu
def test_launches_inside_a_torch_graph(torch):
    x, y, graph = torch.ones(64), torch.zeros(64), torch.cuda.CUDAGraph()
    dropped = runtime.zeros(64)
    with torch.cuda.graph(graph):
        del dropped
        scratch = runtime.zeros(64, np.float32, stream=torch.cuda.current_stream())
        axpy(2, x, scratch)
        axpy(1, scratch, y)
        y *= 2
        del scratch
    others = [runtime.to_device(ramp()) for _ in range(4)]
    graph.replay()
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [28] * 64
    assert_array_equal([other.to_host() for other in others], [ramp()] * 4)


@pytest.mark.gpu
def test_our_graph_on_torch_tensors(torch):
    y = torch.zeros(64)
    x = torch.ones(64)
    with runtime.Graph() as graph:
        axpy(2, x, y, delay=SLOW)
    del x
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        y += 1
        graph.launch()
        assert y.tolist() == [3] * 64


@pytest.mark.gpu
def test_cupy(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, y = cupy.arange(64, dtype="f4"), cupy.zeros(61, "f4")
        assert axpy(2, x[3:], y[::-1], delay=SLOW).stream.handle == stream.ptr
        assert_array_equal(y.get(), 2 * ramp()[:2:-1])
    own = runtime.zeros(64, np.float32)
    axpy(1, x, own, stream, delay=SLOW)
    for view in (cupy.asarray(own[1::2]), cupy.from_dlpack(own[1::2])):
        assert view.data.ptr == own.pointer + 4
        assert_array_equal(view.get(), ramp()[1::2])


@pytest.mark.gpu
def test_two_libraries_in_one_launch(torch, cupy):
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        y = cupy.ones(64, "f4")
        axpy(1, torch.arange(64.0), y, delay=SLOW)
        assert_array_equal(y.get(), ramp() + 1)


def test_jax():
    numpy = pytest.importorskip("jax.numpy")
    x, y = numpy.arange(64.0) * 3, runtime.zeros(64, np.float32)
    assert axpy(1, x, y, delay=SLOW).arrays["x"].pointer == x.unsafe_buffer_pointer()
    assert_array_equal(numpy.from_dlpack(y), 3 * ramp())
    assert runtime.asarray(x.astype("bfloat16")).dtype == ml_dtypes.bfloat16
    with pytest.raises(LaunchError, match="'y' is read-only"):
        axpy(1, y, x)
    assert_array_equal(x, 3 * ramp())
