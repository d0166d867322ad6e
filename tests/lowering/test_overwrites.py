"""A host array is left off the upload only if the launch is sure to overwrite all of it."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bytewarp as bw
from bytewarp.lowering.overwrites import Overwrite
from bytewarp.runtime.exchange import staging
from bytewarp.runtime.memory.pageable import Transfer


def double(y, x):
    i = bw.global_id()
    if i < len(x):
        y[i] = 2 * x[i]


def either(y, x):
    i = bw.block_idx.x * bw.block_dim.x + bw.thread_idx.x
    if i >= min(len(x), len(y)):
        return
    if x[i] > 0:
        y[i] = x[i]
    else:
        y[i] = 0


def strided(y, x):
    for i in range(bw.global_id(), len(x), bw.global_size()):
        y[i] = x[i]


def transpose(y, x):
    j, i = bw.global_id(0), bw.global_id(1)
    if i < y.shape[0] and j < y.shape[1]:
        y[i, j] = x[j, i]


def add(y, x):
    y[bw.global_id()] += x[0]


def positive(y, x):
    if x[bw.global_id()] > 0:
        y[bw.global_id()] = 1


def gather(y, x):
    y[bw.global_id()] = x[int(x[bw.global_id()])]


def shifted(y, x):
    y[bw.global_id() + 1] = x[0]


def even(y, x):
    y[2 * bw.global_id()] = x[0]


def stopping(y, x):
    for i in range(bw.global_id(), len(y), bw.global_size()):
        y[i] = 1
        if x[0] > 0:
            break


def failing_late(y, x):
    for i in range(bw.global_id(), len(y), bw.global_size()):
        y[i] = 1
        x[i]


def is_proved(function, y, x, threads):
    y, x = np.zeros(y, np.float32), np.zeros(x, np.float32)
    compiled = bw.kernel(function).compile(y, x, arch="sm_90")._variant.compiled
    values = [number for it in (y, x) for number in (None, *it.shape, *(step // 4 for step in it.strides[:-1]))]
    proofs = map(Overwrite.from_json, json.loads(json.dumps(compiled.overwrites)))
    return any(proof.parameter == 0 and proof.covers(y.nbytes, values, (*threads, 1, 1)[:3]) for proof in proofs)


@pytest.mark.parametrize(
    ("function", "y", "x", "threads", "expected"),
    [
        (double, 64, 64, [64], True),
        (double, 1 << 22, 1 << 22, [1 << 22], True),
        (double, 64, 100, [256], True),
        (double, 64, 64, [63], False),
        (double, 64, 63, [64], False),
        (either, 64, 64, [64], True),
        (either, 64, 63, [64], False),
        (strided, 64, 64, [1], True),
        (strided, 64, 64, [0], False),
        (strided, 64, 63, [64], False),
        (transpose, (4, 8), (8, 4), [8, 4], True),
        (transpose, (4, 8), (8, 4), [8, 3], False),
        (transpose, (4, 8), (7, 4), [8, 4], False),
        (failing_late, 64, 64, [8], True),
        (failing_late, 64, 10, [8], False),
        *((function, 64, 64, [64], False) for function in (add, positive, gather, shifted, even, stopping)),
    ],
)
def test_what_is_proved(function, y, x, threads, expected):
    assert is_proved(function, y, x, threads) == expected


@pytest.fixture
def uploads(monkeypatch):
    """The addresses of the host arrays that are uploaded. Any array may be skipped."""
    run, addresses = Transfer.run, []
    monkeypatch.setattr(staging, "_MIN_SKIPPED_BYTES", 0)
    monkeypatch.setattr(
        Transfer, "run", lambda it, stream: (it.to_device and addresses.append(it.address), run(it, stream))
    )
    return addresses


@pytest.mark.gpu
@pytest.mark.parametrize(("threads", "length"), [(64, 64), (32, 64), (64, 40)])
def test_an_output_is_uploaded_unless_it_is_overwritten(threads, length, uploads):
    y, x = np.full(64, -1, np.float32), np.arange(length, dtype=np.float32)
    bw.kernel(double)[1, threads](y, x)
    written = min(threads, length)
    assert_array_equal(y, [*2 * x[:written], *[-1] * (64 - written)])
    assert (y.ctypes.data in uploads) == (written < 64) and x.ctypes.data in uploads


def test_nothing_is_lost_in_place_in_reverse_or_on_failure(uploads):
    y = np.arange(64, dtype=np.float32)
    bw.kernel(double)[1, 64](y, y)
    bw.kernel(double)[1, 32](y[::-1], np.zeros(64, np.float32))
    assert_array_equal(y, [*range(0, 64, 2), *[0] * 32])
    with pytest.raises(bw.KernelError):
        bw.kernel(failing_late)[1, 1](y, y[:3].copy())
    assert_array_equal(y, [1, 1, 1, 1, *range(8, 64, 2), *[0] * 32])
