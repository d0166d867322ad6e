"""A library call is repeated without planning only when nothing that matters has changed."""

import inspect
import pickle
import weakref

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels import convolve, fft, fft_convolve, matmul
from bytewarp.kernels.fourier import passes
from bytewarp.kernels.repeats import repeatable
from bytewarp.runtime.memory.allocation import Allocation

WARM = 14
generator = np.random.default_rng(0)


@pytest.fixture(params=["bytewarp", "torch", "cupy"])
def place(request, target):
    if request.param == "cupy" and target == "cpu":
        pytest.skip("needs a GPU")
    module = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda array: module.tensor(array, device=target)
    return bw.to_device if module is bw else module.array


@pytest.fixture
def planned(monkeypatch):
    """Gets an item for each call that reads its arguments in full."""
    calls, real = [], LibraryCall.__init__
    monkeypatch.setattr(LibraryCall, "__init__", lambda *given, **named: calls.append(1) or real(*given, **named))
    return calls


def integers(*shape, dtype=np.float32):
    return generator.integers(-3, 4, shape).astype(dtype)


def host(array):
    return bw.asarray(array).to_host()


def warm(function, *arguments, **keywords):
    for _ in range(WARM):
        function(*arguments, **keywords)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_repeat_reads_new_contents(place, planned, dtype):
    a, b, out = (place(integers(128, 128, dtype=dtype)) for _ in range(3))
    warm(matmul, a, b, out=out)
    bw.asarray(a).copy_from(integers(128, 128, dtype=dtype))
    planned.clear()
    assert matmul(a, b, out=out) is out and not planned
    np.testing.assert_array_equal(host(out), host(a) @ host(b))


def test_any_change_is_noticed(place):
    a, b, other, out = (place(integers(32, 32)) for _ in range(4))
    warm(matmul, a, b, out=out)
    for left, right, result in [(b, a, out), (a.T, b, out), (a, other, out), (a, b, other), (a, b, out.T)]:
        matmul(left, right, out=result)
        np.testing.assert_array_equal(host(result), host(left) @ host(right))
    matmul(a, b, out=out, epilogue=lambda total, row, column: -total)
    np.testing.assert_array_equal(host(out), -host(a) @ host(b))
    with pytest.raises(bw.LaunchError, match="`out` must be"):
        matmul(a[:16], b, out=out)


def test_each_result_is_new(place):
    a, b = place(integers(32, 32)), place(integers(32, 32))
    warm(matmul, a, b)
    kept = []
    for _ in range(3):
        bw.asarray(a).copy_from(integers(32, 32))
        kept.append((matmul(a, b), host(a) @ host(b)))
    for result, expected in kept:
        assert type(result) is type(a)
        np.testing.assert_array_equal(host(result), expected)


def test_settings_count(place, planned):
    x, out = place(integers(64, 64, dtype=np.complex64)), place(np.zeros((64, 64), np.complex64))
    for settings in [{}, {"norm": "ortho"}, {"axis": 0}, {"axis": 1}]:
        warm(fft, x, out=out, **settings)
        bw.asarray(out).fill(0)
        planned.clear()
        fft(x, out=out, **settings)
        assert not planned
        np.testing.assert_allclose(host(out), np.fft.fft(host(x), **settings), atol=1e-3)
    with pytest.raises(bw.LaunchError, match="axis must be an integer"):
        fft(x, out=out, axis=1.0)


def test_a_capture_runs_nothing_twice(place):
    """Work in place shows any launch too many. The product needs scratch memory, and the prime length tables."""
    for n in (64, 67):
        x, double = place(np.ones((2, n), np.complex64)), place(np.full(n, 2, np.complex64))
        warm(fft_convolve, x, double, out=x)
        np.testing.assert_allclose(host(x), 2**WARM, rtol=1e-3)
    a, double = place(np.ones((32, 32), np.float32)), place(2 * np.eye(32, dtype=np.float32))
    warm(matmul, a, double, out=a)
    assert (host(a) == 2**WARM).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("depth", [128, 67, 4096])
def test_a_recording_serves_other_arrays(place, planned, dtype, depth):
    """The odd depth needs an aligned copy of 16-bit operands, and the long one partial sums."""
    warm(matmul, place(integers(64, depth, dtype=dtype)), place(integers(depth, 64, dtype=dtype)))
    pairs = [(integers(64, depth, dtype=dtype), integers(depth, 64, dtype=dtype)) for _ in range(2)]
    planned.clear()
    results = [matmul(*operands) for operands in [(place(a), place(b)) for a, b in pairs]]
    assert not planned
    for result, (a, b) in zip(results, pairs, strict=True):
        np.testing.assert_array_equal(host(result), (a.astype(float) @ b).astype(dtype))


def test_a_recording_keeps_its_tables(place, planned):
    warm(fft, place(integers(2, 67, dtype=np.complex64)))
    passes._on_device.cache_clear()
    planned.clear()
    x = integers(2, 67, dtype=np.complex64)
    np.testing.assert_allclose(host(fft(place(x))), np.fft.fft(x), atol=1e-3)
    assert not planned


def test_other_overlaps_and_alignments_are_other_calls(place):
    expected = integers(4 * 1024)
    whole = place(expected.copy())
    for starts in [(0, 1024, 2048), (0, 1024, 0), (0, 1024, 512), (1, 1026, 2051), (0, 0, 2048)]:
        a, b, out = (whole[start : start + 1024].reshape(32, 32) for start in starts)
        for _ in range(8):
            bw.asarray(whole).copy_from(expected)
            product = host(a) @ host(b)
            np.testing.assert_array_equal(host(matmul(a, b, out=out)), product)


@pytest.mark.parametrize("calls", [0, WARM])
def test_backward_names_the_function(calls, target):
    torch = pytest.importorskip("torch")
    w = torch.ones(32, 32, device=target, requires_grad=True)
    for _ in range(calls):
        matmul(w.detach(), w.detach())
    with pytest.raises(RuntimeError, match="matmul"):
        (matmul(w, w, out=torch.empty_like(w)) + w).sum().backward()
    warm(matmul, w, w)
    assert (torch.autograd.grad(matmul(w, w).sum(), w)[0] == 64).all()
    x, bias = w.detach(), w[0]
    with pytest.raises(RuntimeError, match="matmul"):
        (matmul(x, x, epilogue=lambda total, row, column: total + bias[column]) + w).sum().backward()


def test_streams_and_graphs():
    a, b, out = (bw.to_device(integers(32, 32)) for _ in range(3))
    warm(matmul, a, b, out=out)
    with bw.Stream():
        warm(matmul, a, b, out=out)
    out.fill(0)
    with bw.Graph() as graph:
        matmul(a, b, out=out)
    assert not out.to_host().any()
    graph.launch()
    np.testing.assert_array_equal(out.to_host(), a.to_host() @ b.to_host())
    with bw.Stream():
        a.fill(1)
    np.testing.assert_array_equal(matmul(a, b, out=out).to_host(), a.to_host() @ b.to_host())


@pytest.mark.gpu
def test_torch_side_streams_and_graphs():
    torch = pytest.importorskip("torch")
    a, b, out = (torch.ones(32, 32, device="cuda") for _ in range(3))
    warm(matmul, a, b, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        for value in range(WARM):
            torch.cuda._sleep(1_000_000)
            a.fill_(value)
            assert (matmul(a, b, out=out) == 32 * value).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        matmul(a, b, out=out)
    a.fill_(-1)
    graph.replay()
    assert (out == -32).all()


@pytest.mark.gpu
def test_an_earlier_error_still_arrives():
    @bw.kernel
    def poke(x, i):
        x[i, 0] = 1

    a, b, out = (bw.to_device(integers(32, 32)) for _ in range(3))
    warm(matmul, a, b, out=out)
    poke[1, 1](a, 99)
    a.device.wait_idle()
    with pytest.raises(bw.KernelError):
        matmul(a, b, out=out)


def test_a_pending_conjugation_is_refused(target):
    torch = pytest.importorskip("torch")
    x, out = (torch.ones(64, 64, dtype=torch.complex64, device=target) for _ in range(2))
    warm(fft, x, out=out)
    with pytest.raises(bw.LaunchError, match="conjugation"):
        fft(x.conj(), out=out)


def test_no_array_is_kept():
    b, out = (bw.to_device(integers(32, 32)) for _ in range(2))
    owner = np.ones((32, 32), np.float32) if b.device.target == "cpu" else bw.to_device(integers(32, 32))
    warm(matmul, bw.asarray(owner), b, out=out)
    reference = weakref.ref(owner)
    del owner
    bw.synchronize()
    assert reference() is None


def test_the_functions_keep_their_signatures_and_pickle_by_name():
    assert list(inspect.signature(matmul).parameters) == ["a", "b", "out", "epilogue"]
    assert pickle.loads(pickle.dumps(matmul)) is matmul


@bw.kernel
def increment(source, target):
    target[0] = source[0] + 1


def test_large_temporaries_share_one_block_and_are_not_kept(monkeypatch):
    length, calls, alive, sizes = 3 << 20, [], weakref.WeakSet(), []

    @repeatable
    def chain(x, *, out=None):
        calls.append(1)
        for _ in range(5):
            source, x = x, bw.empty(length, np.float32)
            alive.add(x.memory)
            increment[1, 1](source, x)
            del source
            assert len(alive) == 1
        last = bw.empty(1, np.float32)
        increment[1, 1](x, last)
        del x
        result = bw.empty(length, np.float32)  # It may well get the address of a temporary.
        increment[1, 1](last, result)
        return result

    warm(chain, bw.zeros(1, np.float32))
    x, allocate = bw.to_device(np.float32([10])), Allocation.__init__
    monkeypatch.setattr(
        Allocation, "__init__", lambda self, size, stream: sizes.append(size) or allocate(self, size, stream)
    )
    calls.clear()
    result = chain(x)
    assert not calls and sizes == [4 * length, 2 * 4 * length]
    assert result[:1].to_host()[0] == 17


def test_a_convolution_with_several_temporaries_is_replayed(planned):
    for _ in range(3):
        x, y = integers(6, 6, dtype=np.complex64), integers(3, 3, dtype=np.complex64)
        planned.clear()
        result = convolve(bw.to_device(x), bw.to_device(y))
        np.testing.assert_allclose(
            host(result), np.fft.ifft2(np.fft.fft2(x, (8, 8)) * np.fft.fft2(y, (8, 8))), atol=1e-4
        )
    assert not planned
