"""A kernel's error reaches those who wait for its stream, and nobody else."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import bytewarp as bw

pytestmark = pytest.mark.gpu


@bw.kernel
def poke(x, at):
    x[at] = 1


def work_on_a_new_stream():
    with bw.Stream() as stream:
        y = bw.zeros(4)
        for _ in range(8):
            poke[1, 1](y, 0)
        stream.synchronize()
        return y.to_host().tolist()


@pytest.mark.parametrize("warmup", [0, 16])
def test_another_stream_does_not_get_the_error(warmup):
    with bw.Stream() as stream:
        x = bw.zeros(4)
        for at in [0] * warmup + [9]:
            poke[1, 1](x, at)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work_on_a_new_stream).result() == [1, 0, 0, 0]
    del x
    assert not bw.zeros(4).to_host().any()
    with pytest.raises(bw.KernelError):
        stream.synchronize()
    bw.synchronize()


@pytest.mark.parametrize(
    "wait",
    [lambda x, stream: x.to_host(), lambda x, stream: stream.record().synchronize(), lambda *_: bw.synchronize()],
)
def test_whoever_waits_for_the_stream_gets_the_error(wait):
    x, stream = bw.zeros(4), bw.Stream()
    poke[1, 1, stream](x, 9)
    with pytest.raises(bw.KernelError):
        wait(x, stream)
    stream.synchronize()


def test_a_graphs_error_goes_to_the_stream_that_runs_it():
    x, stream = bw.zeros(4), bw.Stream()
    with bw.Graph() as graph:
        poke[1, 1](x, 9)
    graph.launch(stream)
    with pytest.raises(bw.KernelError):
        stream.synchronize()


def test_the_error_of_a_dropped_stream_is_kept():
    with bw.Stream():
        poke[1, 1](bw.zeros(4), 9)
    assert work_on_a_new_stream() == [1, 0, 0, 0]
    with pytest.raises(bw.KernelError):
        bw.synchronize()
