"""Streams, events and graphs: order, lifetime and waiting."""

import asyncio
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import KernelError, LaunchError
from tests.runtime.kernels import SLOW, axpy, need_gpus, ramp


@pytest.fixture
def x():
    return runtime.to_device(ramp())


@pytest.fixture
def y():
    return runtime.zeros(64, np.float32)


def test_work_with_no_stream_is_ordered_with_named_streams(x, y):
    stream = runtime.Stream()
    for round in (1, 2):
        axpy(1, x, y, delay=SLOW)
        axpy(1, y, y, stream, delay=SLOW // 2)
        assert_array_equal(y.to_host(), (2 ** (round + 1) - 2) * ramp())


def test_named_streams_share_an_array(x, y):
    halves = [(runtime.Stream(), np.s_[:32]), (runtime.Stream(), np.s_[32:])]
    axpy(1, x, y, delay=SLOW)
    for stream, half in halves:
        axpy(1, y[half], y[half], stream)
    assert_array_equal(y.to_host(), 2 * ramp())


def test_a_stream_waits_for_an_event(x, y):
    first, second = runtime.Stream(), runtime.Stream()
    axpy(1, x, y, first, delay=SLOW)
    second.wait(first.record())
    axpy(1, y, y, second)
    assert_array_equal(y.to_host(stream=second), 2 * ramp())
    assert second.query()


def test_with_blocks_nest(x, y):
    with runtime.Stream() as outer:
        with runtime.Stream() as inner:
            assert axpy(1, x, y).stream is inner is x.stream
        assert runtime.current_stream() is outer
    assert runtime.current_stream() is runtime.default_stream()


@pytest.mark.parametrize("source", ["device", "pinned"])
def test_a_dropped_buffer_stays_valid(source, y):
    stream = runtime.Stream()
    x = runtime.empty(64, np.float32) if source == "device" else runtime.pinned(64, np.float32)
    x[:] = ramp()
    axpy(1, x, y, stream, delay=SLOW)
    del x
    others = [runtime.to_device(np.full(64, -1, np.float32)) for _ in range(8)]
    assert_array_equal(y.to_host(), ramp())
    assert_array_equal(others[0].to_host(), -1)


def test_a_stream_and_its_buffer_may_be_collected_together(y):
    cycle = [runtime.Stream()]
    cycle += [runtime.to_device(ramp(), stream=cycle[0]), cycle]
    axpy(1, cycle[1], y, cycle[0], delay=SLOW)
    assert_array_equal(y.to_host(), ramp())
    held = y.device.memory_info().allocated
    del cycle
    gc.collect()
    assert y.device.memory_info().allocated <= held - ramp().nbytes


def test_asynchronous_copies(y):
    source, result = runtime.pinned(64, np.float32), runtime.pinned(128, np.float32)
    source[:] = ramp()
    with runtime.Stream() as stream:
        axpy(3, runtime.to_device(source), y, delay=SLOW)
        y.to_host(result[::2])
    stream.synchronize()
    assert_array_equal(result[::2], 3 * ramp())


def test_a_pinned_source_may_change_after_a_plain_copy(x, y):
    source = runtime.pinned(64, np.float32)
    axpy(1, x, y, delay=SLOW)
    y.copy_from(source)
    source[:] = 9
    assert_array_equal(y.to_host(), 0)


def test_events_time_work(x, y):
    start = runtime.Event().record()
    axpy(1, x, y)
    assert start.elapsed_time(runtime.Event().record()) > 0
    with pytest.raises(LaunchError, match="recorded"):
        start.elapsed_time(runtime.Event())
    with pytest.raises(LaunchError, match="timing=True"):
        start.elapsed_time(runtime.Event(timing=False).record())


def test_tasks_await_their_own_streams(x):
    async def scaled(factor):
        result = runtime.pinned(64, np.float32)
        with runtime.Stream() as stream:
            await asyncio.sleep(0)
            assert axpy(factor, x, result, delay=SLOW).stream is stream
        await stream
        return result.copy()

    async def main():
        return await asyncio.gather(scaled(2), scaled(3))

    assert_array_equal(asyncio.run(main()), [2 * ramp(), 3 * ramp()])


@pytest.mark.parametrize("value", ["default", 256, -1, 1.5, True])
def test_what_is_not_a_stream_is_refused(value, x, y):
    with pytest.raises(LaunchError, match="stream"):
        axpy(1, x, y, value)


@pytest.mark.parametrize("kind", [runtime.Stream, runtime.Event, runtime.Graph])
def test_handles_do_not_pickle(kind):
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(kind())


def test_a_graph_runs_only_when_launched(x, y):
    with runtime.Graph() as graph:
        scratch = runtime.zeros(64, np.float32)
        axpy(1, x, scratch, delay=SLOW)
        axpy(1, runtime.to_device(np.ones(64, np.float32)), scratch)
        axpy(2, scratch, y)
        y[:2] = 5
    del scratch
    assert_array_equal(y.to_host(), 0)
    graph.launch()
    x.fill(1)
    graph.launch(runtime.Stream())
    del graph
    assert_array_equal(y.to_host(), [5, 5, *(2 * ramp() + 6)[2:]])


def test_a_graph_copies_pinned_memory_at_each_launch(y):
    source, result = runtime.pinned(64, np.float32), runtime.pinned(64, np.float32)
    with runtime.Graph() as graph:
        y.copy_from(source)
        axpy(1, y, y)
        y.to_host(result)
    for value in (1, 4):
        source[:] = value
        graph.launch()
        runtime.synchronize()
        assert_array_equal(result, 2 * value)


def test_a_failed_recording_leaves_nothing(x, y):
    with pytest.raises(LaunchError, match="being recorded"), runtime.Graph() as graph:
        axpy(1, x, y)
        y.to_host()
    with pytest.raises(LaunchError, match="recorded nothing"):
        graph.launch()
    with pytest.raises(LaunchError, match="records once"), graph:
        pass
    axpy(1, x, y)
    assert_array_equal(y.to_host(), ramp())


def test_a_graph_refuses_arrays_that_need_staging(y):
    need_gpus(1)
    with pytest.raises(LaunchError, match="'x' is a host array"), runtime.Graph():
        axpy(1, ramp(), y)


@pytest.mark.parametrize(
    "wait",
    [
        lambda y: runtime.synchronize(),
        lambda y: runtime.default_stream().synchronize(),
        lambda y: runtime.Event().record().synchronize(),
        lambda y: y.to_host(),
        lambda y: axpy(0, ramp(), ramp()),
    ],
)
def test_every_wait_calls_the_status_hook(wait, y, monkeypatch):
    def hook(block):
        raise KernelError(f"reported on {block.device}")

    block = runtime.StatusBlock(y.device, 8)
    block.words[0] = 1
    monkeypatch.setitem(y.device.stream_status, 0, block)
    previous = runtime.set_status_hook(hook)
    try:
        assert repr(y).startswith("DeviceArray([0.")
        with pytest.raises(KernelError, match=f"reported on {y.device}"):
            wait(y)
    finally:
        runtime.set_status_hook(previous)
