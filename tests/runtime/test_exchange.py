"""DLPack and the CUDA array interface, with producers and consumers that follow only the specifications."""

import gc
import threading
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import LaunchError
from bytewarp.runtime.exchange import dlpack
from tests.runtime.kernels import SLOW, axpy, need_gpus, ramp


class Producer:
    """Offers an array through DLPack alone, after `edit` has changed the tensor."""

    def __init__(self, array, edit=lambda tensor: None):
        self.array, self.edit = array, edit

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        self.edit(dlpack.open_capsule(capsule)[0])
        return capsule


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Interface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("kind", [Producer, OldProducer])
@pytest.mark.parametrize("dtype", [bool, "i1", "u4", "f2", "c8", "c16", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dlpack_keeps_layout_and_dtype(kind, dtype):
    host = np.arange(12).reshape(3, 4).astype(dtype)
    array = runtime.to_device(host)[1:, ::-2].T
    view = runtime.asarray(kind(array))
    assert (view.pointer, view.strides, view.device) == (array.pointer, array.strides, array.device)
    assert_array_equal(view.to_host(), host[1:, ::-2].T, strict=True)


def test_byte_offset_and_missing_strides():
    def edit(tensor):
        tensor.data, tensor.byte_offset, tensor.strides = tensor.data - 12, 12, None

    y = np.zeros(61, np.float32)
    axpy(1, Producer(runtime.to_device(ramp())[3:], edit), y)
    assert_array_equal(y, ramp()[3:])


@pytest.mark.parametrize("field", ["lanes", "code"])
def test_unknown_element_types(field):
    with pytest.raises(LaunchError, match="argument 'x'.*element type"):
        axpy(1, Producer(ramp(), lambda tensor: setattr(tensor, field, 99)), ramp())


def test_the_read_only_flag_travels():
    host = ramp()
    host.flags.writeable = False
    view = runtime.asarray(Producer(runtime.asarray(host)))
    assert view.readonly and not np.from_dlpack(view).flags.writeable
    with pytest.raises(LaunchError, match="'y' is read-only"):
        axpy(1, ramp(), view)
    with pytest.raises(LaunchError, match="read-only"):
        view[0] = 1


def test_the_consumer_waits_for_pending_work():
    y, consumer = runtime.zeros(64, np.float32), runtime.Stream()
    axpy(1, runtime.to_device(ramp()), y, runtime.Stream(), delay=SLOW)
    axpy(1, Producer(y), Producer(y), consumer)
    consumer.synchronize()
    assert_array_equal(y.to_host(), 2 * ramp())


def test_a_producer_lives_until_the_launch_ends_and_no_longer():
    y, x = runtime.zeros(64, np.float32), Producer(runtime.to_device(ramp()))
    alive = weakref.ref(x.array)
    axpy(1, x, y, runtime.Stream(), delay=SLOW)
    del x
    assert_array_equal(y.to_host(), ramp())
    runtime.synchronize()
    gc.collect()
    assert alive() is None


def test_export_as_a_copy_and_to_the_host():
    array = runtime.to_device(ramp())
    copies = np.from_dlpack(array, device="cpu", copy=True), np.array(array)
    array[...] = 0
    assert not array.to_host().any()
    for copied in copies:
        assert_array_equal(copied, ramp())
    with pytest.raises(BufferError):
        runtime.empty(2, "u1,f4").__dlpack__()


def test_the_cuda_array_interface():
    need_gpus(1)
    with runtime.Stream() as stream:
        y = runtime.zeros(64, np.float32)
        axpy(1, runtime.to_device(ramp()), y, delay=SLOW)
    foreign = Interface(y[3::2])
    assert axpy(1, foreign, foreign).stream is stream
    assert_array_equal(y.to_host()[3::2], 2 * ramp()[3::2])
    assert Interface(y[:0]).__cuda_array_interface__["data"] == (0, False)
    assert runtime.asarray(Interface(runtime.zeros(2, "u1,f4"))).dtype == np.dtype("u1,f4")
    assert not hasattr(runtime.zeros(2, ml_dtypes.bfloat16), "__cuda_array_interface__")


def test_interfaces_that_cannot_be_used():
    need_gpus(1)
    y, host = runtime.zeros(64, np.float32), ramp()
    for changes, message in [
        ({"data": (y.pointer, True)}, "read-only"),
        ({"data": (y.pointer + 1, False), "shape": (8,)}, "not aligned"),
        ({"data": (host.ctypes.data, False)}, "not device memory"),
        ({"typestr": ">f4"}, "byte order"),
        ({"mask": y}, "mask"),
    ]:
        with pytest.raises(LaunchError, match=f"argument 'y'.*{message}"):
            axpy(1, y, Interface(y, **changes))


def test_a_copy_is_flagged():
    array = runtime.to_device(ramp())
    for options in ({}, {"copy": True}, {"dl_device": (dlpack.CPU, 0)}):
        capsule = array.__dlpack__(max_version=(1, 0), **options)
        tensor, header = dlpack.open_capsule(capsule)
        assert header.flags == (0 if tensor.data == array.pointer else 2)


def test_an_exported_stream_outlives_the_array():
    need_gpus(1)
    with runtime.Stream() as stream:
        array = runtime.zeros(64, np.float32)
    assert array.__cuda_array_interface__["stream"] == stream.handle
    alive = weakref.ref(stream)
    del stream
    array.to_host()  # This moves the array to the default stream.
    gc.collect()
    assert alive() is not None


def test_the_per_thread_stream_is_ordered_between_threads():
    need_gpus(1)
    x, y = runtime.to_device(ramp()), runtime.zeros(64, np.float32)
    for _ in range(2):
        thread = threading.Thread(target=axpy, args=(1, Interface(x, stream=2), y), kwargs={"delay": SLOW})
        thread.start()
        thread.join()
    assert_array_equal(y.to_host(), 2 * ramp())


def test_memory_comes_and_goes_while_a_blocking_stream_captures():
    need_gpus(1)
    device, stream = runtime.current_device(), runtime.Stream(blocking=True)
    x, y, dropped = runtime.to_device(ramp()), runtime.zeros(64, np.float32), runtime.zeros(64)
    borrowed = runtime.asarray(Interface(runtime.zeros(64)))
    axpy(0, x, y)
    runtime.synchronize()
    device.begin_graph(stream.handle)
    del dropped, borrowed
    axpy(1, x, y, stream)
    axpy(1, runtime.to_device(ramp(), stream=stream), y, stream)
    graph = device.end_graph(stream.handle)
    device.launch_graph(graph, 0)
    assert_array_equal(y.to_host(), 2 * ramp())
    device.destroy_graph(graph)
