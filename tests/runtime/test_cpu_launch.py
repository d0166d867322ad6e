"""The CPU's thread pool."""

import ctypes
import os
import signal
import threading
import time

import pytest

from bytewarp import runtime
from bytewarp.errors import LaunchError
from tests.runtime.kernels import cpu_function, run_script

STREAM = runtime.default_stream("cpu")


@pytest.mark.parametrize(
    ("grid", "options", "units"),
    [(1, {}, 1), (1000, {}, 1000), ((6, 5, 4), {"cluster": (2, 1, 2)}, 30), (9, {"cooperative": True}, 1), (0, {}, 0)],
)
@pytest.mark.parametrize("loops", [False, True])
def test_every_unit_runs_once(grid, options, units, loops):
    ran, seen = [], set()

    def entry(parameters, launch, first, last):
        seen.add((ctypes.string_at(parameters, 3), *launch[:8]))
        ran.extend(range(first, last))

    launch = cpu_function(entry, loops=loops).bind(grid, (8, 2), STREAM, 64, **options)
    for _ in range(5):  # The first launch is spread, and later ones may be inline.
        ran.clear()
        launch(b"a\0c")
        assert sorted(ran) == list(range(units))
    assert seen == (
        {(b"a\0c", *runtime.as_triple(grid, "grid"), 8, 2, 1, 64, "cooperative" in options)} if units else set()
    )


def test_a_cooperative_grid_that_no_gpu_holds_is_refused():
    with pytest.raises(LaunchError, match="must fit on the device at once"):
        cpu_function(lambda *_: None).bind(100_000, 1024, STREAM, cooperative=True)


def test_a_unit_may_wait_for_earlier_ones():
    done = [threading.Event() for _ in range(65)]
    done[0].set()

    def entry(parameters, launch, first, last):
        for unit in range(first, last):
            if done[unit].wait(5):
                done[unit + 1].set()

    cpu_function(entry).bind(64, 1, STREAM)(b"")
    assert done[-1].is_set()


@pytest.mark.skipif(runtime.cpu_device.multiprocessors < 2, reason="needs two cores")
def test_units_run_in_parallel():
    barrier, met = threading.Barrier(2, timeout=5), []
    cpu_function(lambda *arguments: met.append(barrier.wait())).bind(2, 1, STREAM)(b"")
    assert sorted(met) == [0, 1]


def test_ctrl_c_stops_a_long_launch():
    abort, running = ctypes.c_uint32(), []

    def entry(parameters, launch, first, last):
        running.append(first)
        if first == 0 and ctypes.string_at(parameters) == b"long":
            os.kill(os.getpid(), signal.SIGINT)
        while ctypes.string_at(parameters) == b"long" and not abort.value:
            time.sleep(0.001)
        running.remove(first)

    launch = cpu_function(entry, abort_address=ctypes.addressof(abort)).bind(100, 1, STREAM)
    for _ in range(3):  # However short its earlier launches were.
        launch(b"short")
    with pytest.raises(KeyboardInterrupt):
        launch(b"long")
    assert not running and not abort.value
    launch(b"short")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_pool():
    script = """
        import os
        from tests.runtime.kernels import axpy, axpy_function, ramp
        axpy(1, ramp(), ramp())
        if not os.fork():
            axpy_function.cache_clear()
            y = ramp()
            axpy(1, ramp(), y)
            print(y[-1], flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(script, env=os.environ | {"BYTEWARP_TARGET": "cpu"}).stdout == "126.0\n"
