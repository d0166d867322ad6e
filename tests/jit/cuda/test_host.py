"""Arrays, streams, events and devices under Numba's names."""

import asyncio
import copy
import pickle

import numpy as np
import pytest

from bytewarp import cuda
from bytewarp.cuda.cudadrv.devicearray import DeviceNDArray


@cuda.jit
def increment(x):
    if (i := cuda.grid(1)) < len(x):
        x[i] += 1


def test_views_are_device_arrays_that_share_memory():
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    array = cuda.to_device(host)
    for _ in range(8):  # Through each tier of the launcher.
        increment[1, 32](array[:, 1])
    array[0, 2:4] = 0.5
    array.reshape(2, 12)[1].copy_to_device(np.ones((1, 12), np.float32))
    host[:, 1] += 8
    host[0, 2:4], host[2:] = 0.5, 1
    views = [
        (array.ravel(), host.ravel()),
        (array.T, host.T),
        (array[1:2].squeeze(), host[1]),
        (array.view(np.int32), host.view(np.int32)),
        (list(array[0].split(4))[1], host[0, 4:]),
        (pickle.loads(pickle.dumps(array)), host),
        (copy.copy(array), host),
        (DeviceNDArray(6, 4, np.float32, gpu_data=array.gpu_data), host[0]),
    ]
    for view, expected in views:
        assert isinstance(view, DeviceNDArray)
        np.testing.assert_array_equal(view.copy_to_host(), expected)
    assert array[1, 1] == 15 and array.T.is_c_contiguous() and cuda.to_device(array) is array


def test_new_arrays_keep_order_and_dtype():
    fortran = np.zeros((3, 5), np.int16, order="F")
    assert cuda.device_array_like(fortran).strides == cuda.pinned_array_like(fortran).strides == fortran.strides
    assert cuda.device_array((3, 5), cuda.types.int16, strides=(2, 6)).is_f_contiguous()
    assert cuda.to_device(2.5).copy_to_host() == 2.5
    assert cuda.is_cuda_array(cuda.device_array(1)) and not cuda.is_cuda_array(fortran)


def test_a_copy_between_unlike_arrays_is_refused():
    array = cuda.device_array(4)
    with pytest.raises(TypeError, match="dtype"):
        array.copy_to_device(np.zeros(4, np.float32))
    with pytest.raises(ValueError, match="shape"):
        array.copy_to_host(np.zeros(5))
    with pytest.raises(TypeError, match="ndarray"):
        cuda.as_cuda_array(np.zeros(4))


def test_streams_and_events_order_work():
    first, second, start, end = cuda.stream(), cuda.stream(), cuda.event(), cuda.event()
    host = cuda.pinned_array(100, np.int32)
    host[:] = 1
    with second.auto_synchronize():
        start.record(first)
        array = cuda.to_device(host, stream=first)
        increment[4, 32, first](array)
        end.record(stream=first)
        end.wait(second)
        increment.forall(100, stream=second)(array)
        array.copy_to_host(host, stream=second)
    assert (host == 3).all() and cuda.event_elapsed_time(start, end) >= 0
    for stream in (0, cuda.default_stream(), cuda.external_stream(int(first)), cuda.per_thread_default_stream()):
        increment[4, 32, stream, 0](array)
        cuda.synchronize()
    assert array[0] == 7

    async def wait():
        return await first.async_done()

    assert asyncio.run(wait()) is first


def test_kernels_use_mapped_arrays_in_place():
    for array in (cuda.mapped_array(8), cuda.managed_array(8)):
        array[:] = 1
        increment[1, 8](array)
        cuda.synchronize()
        assert array.tolist() == array.copy_to_host().tolist() == [2] * 8
    host = np.zeros(4096)
    with cuda.mapped(host) as array:
        increment[1, 8](array)
    assert host.sum() == 8


def test_the_current_device_describes_itself():
    with cuda.gpus[0]:
        device = cuda.get_current_device()
        cuda.current_context().deallocations.clear()
        free, total = cuda.current_context().get_memory_info()
    assert device is cuda.gpus.current and device.id == 0 and 0 < free <= total
    assert device.WARP_SIZE == 32 and device.MAX_THREADS_PER_MULTI_PROCESSOR >= device.MAX_THREADS_PER_BLOCK == 1024
    assert device.uuid.startswith("GPU-") and device.compute_capability >= (7, 0)
    with pytest.raises(AttributeError, match="COLOUR"):
        device.COLOUR  # noqa: B018


@pytest.mark.cpu
def test_the_cpu_counts_as_a_device_only_on_request(monkeypatch, capsys):
    monkeypatch.delenv("BYTEWARP_TARGET", raising=False)
    assert not cuda.is_available() and not cuda.detect()
    monkeypatch.setenv("BYTEWARP_TARGET", "cpu")
    assert cuda.is_available() and [device.id for device in cuda.list_devices()] == [0]


@pytest.mark.gpu
def test_arrays_pass_to_and_from_cupy():
    cupy = pytest.importorskip("cupy")
    theirs = cupy.zeros(8)
    ours = cuda.from_cuda_array_interface(theirs.__cuda_array_interface__, owner=theirs)
    increment[1, 8](ours)
    increment[1, 8](cuda.as_cuda_array(theirs))
    assert cupy.asarray(ours).sum() == 16
