"""The native launcher repeats a launch only when nothing that matters has changed.

With no GPU, a stand-in for cuLaunchKernelEx hands the packed parameters to the CPU.
"""

import ctypes
import enum
import gc
import struct
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core import descriptors
from bytewarp.core.configuration import Configuration
from bytewarp.core.launch import plan
from bytewarp.core.loading import Loaded
from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.launch.function import DriverCall

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the native launcher runs on Linux")
GAIN = 2.0
Mode = enum.Enum("Mode", "ADD SKIP")


@pytest.fixture(autouse=True)
def driver(monkeypatch, target):
    original, refusals = Loaded.bind, []

    def bind(loaded, configuration, stream, block):
        run, slots = original(loaded, configuration, stream, block), loaded.compiled.slots

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)
        def entry(settings, handle, table, extra):
            if (handle, extra) != (77, None) or refusals and refusals.pop():
                return 201
            numbers = struct.unpack("=7I", ctypes.string_at(settings, 28))
            parameters = bytearray(loaded.compiled.parameter_bytes)
            for index, slot in enumerate(slots):
                parameters[slot.offset : slot.offset + slot.size] = ctypes.string_at(table[index], slot.size)
            shape = Configuration(numbers[:3], numbers[3:6], stream, numbers[6])
            original(loaded, shape, stream, block)(bytes(parameters))
            return 0

        grid, threads, shared_bytes, *_ = loaded.shape(configuration)
        settings = struct.pack("=7I", *grid, *threads, shared_bytes)
        run.native, run.entry = DriverCall(ctypes.cast(entry, ctypes.c_void_p).value, settings, 77, 1024), entry
        return run

    if target == "cpu":
        monkeypatch.setattr(Loaded, "bind", bind)
    return refusals


def is_native(kernel, *arguments, shape=(1, 1), **keywords):
    """Launch once, and say whether a plan did it."""
    before = kernel._plans.hits
    (kernel.over(shape) if isinstance(shape, int) else kernel[shape])(*arguments, **keywords)
    return kernel._plans.hits > before


def warm(function, *arguments, shape=(1, 1), **keywords):
    kernel = bw.kernel(function)
    assert [is_native(kernel, *arguments, shape=shape, **keywords) for _ in range(3)] == [False, False, True]
    assert kernel.cache_info().hits == 2
    return kernel


def running(x, out):
    for i in range(len(out)):
        out[i] = GAIN * x[i] + 1


def test_a_captured_object_changes_its_class():
    first, second = (type("Setting", (), {"value": value}) for value in (1, 2))
    setting, out = first(), bw.zeros(1, np.int64)

    def read(out):
        out[0] = setting.value

    kernel = warm(read, out)
    setting.__class__ = second
    assert not is_native(kernel, out) and out[0] == 2


def test_new_numbers_and_addresses():
    def total(out, a, b, pair, wide, flag, mode, c: bw.Const):
        if flag and mode is Mode.ADD:
            out[0] = a + float(b) + float(pair[0]) + pair[1] + wide + c

    def arguments(k, **changes):
        values = {"b": np.int8(k), "pair": (np.float32(k), k), "wide": np.int64(k), "flag": True, "mode": Mode.ADD}
        return bw.zeros(1, np.float64), k / 2, *(values | {"c": int("1000")} | changes).values()

    for changes, native, expected in [
        ({}, True, 1013.5),
        ({"pair": (np.float32(3), -3)}, False, 1007.5),
        ({"pair": (np.float32(3), 2**70 // 2**30)}, False, 1010.5 + 2**40),
        ({"b": np.uint8(250)}, False, 1260.5),
        ({"flag": False}, True, 0),
        ({"mode": Mode.SKIP}, True, 0),
        ({"c": 2000}, False, 2013.5),
    ]:
        kernel, values = warm(total, *arguments(1)), arguments(3, **changes)
        assert (is_native(kernel, *values), values[0].to_host()[0]) == (native, expected)
    with pytest.raises(bw.LaunchError, match="64-bit"):
        kernel[1, 1](*arguments(1, pair=(np.float32(1), 2**64)))
    with pytest.raises(bw.LaunchError, match="missing"):
        kernel[1, 1]()


@pytest.mark.parametrize("library", ["bytewarp", "torch", "cupy"])
def test_only_the_same_facts_and_overlap(library, target):
    if library == "cupy" and target == "cpu":
        pytest.skip("needs a GPU")
    module = pytest.importorskip(library)
    place = (lambda a: module.tensor(a, device=target)) if library == "torch" else getattr(module, "to_device", None)
    place = place or module.array
    cases = [
        (np.s_[40:48], np.s_[20:28], True),
        (np.s_[8:16], np.s_[16:24], True),
        (np.s_[16:24], np.s_[8:16], True),
        (np.s_[12:20], np.s_[16:24], False),
        (np.s_[16:24], np.s_[12:20], False),
        (np.s_[1:9], np.s_[16:24], False),
        (np.s_[0:16:2], np.s_[16:24], False),
        (np.s_[0:8], np.s_[16:20], True),
    ]
    for source, destination, native in cases:
        first, expected = place(np.zeros(64, np.float32)), np.arange(64, dtype=np.float32)
        kernel, buffer = warm(running, first[:8], first[32:40]), place(expected)
        assert is_native(kernel, buffer[source], buffer[destination]) == native
        running(expected[source], expected[destination])
        np.testing.assert_array_equal(bw.asarray(buffer).to_host(), expected)
    kernel, integers = warm(running, first[:8], first[32:40]), place(np.ones(8, np.int32))
    assert not is_native(kernel, integers, first[32:40])


def test_torch_tensors_that_hide_a_negation_or_have_no_memory(target):
    torch = pytest.importorskip("torch")
    z, out = torch.ones(8, dtype=torch.complex64, device=target), torch.zeros(8, device=target)
    kernel = warm(running, z.imag, out)
    for x in (z.conj().imag, torch.empty(16, device="meta")[1::2], out.to_sparse()):
        with pytest.raises(bw.LaunchError, match="'x'"):
            kernel[1, 1](x, out)


def test_guards(monkeypatch):
    x, out = bw.to_device(np.ones(4)), bw.zeros(4, np.float64)
    kernel = warm(running, x, out)
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert not is_native(kernel, x, out) and out.to_host()[0] == 6
    assert any([is_native(kernel, x, out) for _ in range(8)])
    monkeypatch.setitem(globals(), "len", lambda array: 0)
    out.fill(0)
    assert not is_native(kernel, x, out) and out.to_host()[0] == 0


def test_streams_and_graphs():
    x, out, stream = bw.to_device(np.ones(4)), bw.zeros(4, np.float64), bw.Stream()
    kernel = warm(running, x, out)
    with stream:
        assert not is_native(kernel, x, out)
    assert not is_native(kernel, x, out)
    out.fill(0)
    with bw.Graph() as graph:
        assert not is_native(kernel, x, out)
    assert not out.to_host().any()
    graph.launch()
    assert out.to_host()[0] == 3
    named = warm(running, x, out, shape=(1, 1, stream))
    fresh = bw.to_device(np.full(4, 2.0))
    assert is_native(named, fresh, out, shape=(1, 1, stream)) and fresh.memory.other_streams[stream]
    assert out.to_host()[0] == 5


def test_errors_still_arrive():
    def poke(x, i):
        x[i] = 1

    x = bw.zeros(4, np.float64)
    kernel = warm(poke, x, 0)
    with pytest.raises(bw.KernelError):
        kernel[1, 1](x, 9)
        x.device.wait_idle()
        kernel[1, 1](x, 1)
    assert is_native(kernel, x, 2) and x.to_host().tolist() == [1, 0, 1, 0]


def test_a_launch_that_the_driver_refuses_is_made_once_from_python(driver):
    def count(x):
        x[0] += 1

    x = bw.zeros(1, np.int64)
    kernel = warm(count, x)
    driver.append(True)
    with ThreadPoolExecutor() as pool:  # On a GPU, no context is current there.
        assert pool.submit(is_native, kernel, x).result()
    assert x.to_host()[0] == 4


@pytest.mark.cpu
def test_a_plan_calls_the_drivers_encoder_of_tensor_maps(monkeypatch):
    calls, wide, narrow = [], ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
    ints = [ctypes.c_int] * 2

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, *ints, ctypes.c_size_t, wide, wide, narrow, narrow, *ints, *ints)
    def encoder(result, dtype, rank, address, shape, strides, box, steps, *modes):
        calls.append((result % 64, dtype, address, shape[:rank], strides[: rank - 1], box[:rank], steps[:rank], modes))
        return 0

    gpu = Gpu.__new__(Gpu)
    gpu.compute_capability, arguments = (9, 0), descriptors.encoder_arguments
    monkeypatch.setattr(descriptors, "encoder_arguments", lambda *given: arguments(*given[:-1], gpu))
    monkeypatch.setattr(plan, "_native_encoder", lambda device: ctypes.cast(encoder, ctypes.c_void_p).value)
    kernel = warm(lambda source: None, bw.TensorMap(bw.zeros((8, 32), np.float32), (8, 32), 128))
    x = bw.zeros((20, 64), np.float32)[:, :48]
    assert is_native(kernel, bw.TensorMap(x, (8, 32), 128))
    assert calls[-1] == (0, 7, x.pointer, [48, 20], [256], [32, 8], [1, 1], (0, 3, 2, 0))


def test_no_reference_leaks():
    x, out = bw.zeros(4, np.float64), bw.zeros(4, np.float64)
    kernel = warm(running, x, out)
    watched = (x, x.memory, x.shape, x.pointer, GAIN, bw.DeviceArray, running.__code__)
    before = [*map(sys.getrefcount, watched)]
    for _ in range(100):
        assert is_native(kernel, x, out)
    assert [*map(sys.getrefcount, watched)] == before
    references = weakref.ref(x), weakref.ref(kernel)
    del x, kernel, watched
    gc.collect()
    assert [reference() for reference in references] == [None, None]
