"""Device arrays that a kernel reaches through a global, a cell or an attribute."""

import gc
import types
import weakref

import numpy as np
import pytest

import bytewarp as bw

TABLE = None


def lookup(i):
    return TABLE[i]


@bw.kernel
def gather(out):
    out[bw.global_id()] = lookup(bw.global_id())


def test_a_global_is_read_at_each_launch_and_may_be_rebound(monkeypatch):
    out = bw.zeros(4)
    for start in range(4):
        monkeypatch.setitem(globals(), "TABLE", bw.to_device(np.arange(8.0) + start)[::2])
        for step in range(4):  # Through each tier of the launcher.
            TABLE[0] = -step
            gather[1, 4](out)
            assert out.to_host().tolist() == [-step, start + 2, start + 4, start + 6]
    assert gather.cache_info().compiles <= 1


def test_arrays_in_cells_attributes_and_tuples_are_written():
    counts, state = bw.zeros((), np.int64), types.SimpleNamespace(pair=(bw.zeros((2, 3)).T, bw.zeros(3)))

    def descend(n):
        if n:
            counts[()] += 1
            descend(n - 1)

    @bw.kernel
    def update(n):
        descend(n)
        first, second = state.pair
        first[2, 1] = len(second)
        for array in state.pair:
            array[0] = 7

    update[1, 1](5)
    assert counts.to_host() == 5
    assert [array.to_host().tolist() for array in state.pair] == [[[7, 7], [0, 0], [0, 3]], [7, 0, 0]]
    with pytest.raises(bw.KernelError, match="out of bounds"):
        bw.kernel(lambda i: print(state.pair[1][i]))[1, 1](3)
        bw.synchronize()


def test_an_argument_may_be_the_captured_array():
    shared = bw.zeros(2)

    @bw.kernel
    def alias(x):
        before = x[0]
        shared[0] = before + 1
        x[1] = x[0]

    alias[1, 1](shared)
    assert shared.to_host().tolist() == [1, 1]


def test_arrays_that_were_replaced_are_freed():
    @bw.kernel
    def touch():
        array[0] = 1

    references = []
    for _ in range(5):
        array = bw.zeros(4)
        references.append(weakref.ref(array))
        touch[1, 1]()
    gc.collect()
    assert [reference() is None for reference in references] == [True, True, True, False, False]


@pytest.mark.cpu
def test_a_tensor_follows_resizing_and_tells_autograd():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(2)

    @bw.kernel
    def fill():
        tensor[len(tensor) - 1] = len(tensor)

    for _ in range(4):
        version = tensor._version
        fill[1, 1]()
        assert tensor._version > version
    tensor.resize_(1000)
    fill[1, 1]()
    assert (tensor[1], tensor[999]) == (2, 1000)


def test_a_safe_kernel_refuses_a_captured_array():
    array = bw.zeros(4)

    @bw.kernel(safe=True)
    def touch():
        array[0] = 1

    with pytest.raises(bw.SafetyError, match="global device array"):
        touch[1, 1]()


def test_an_expression_does_not_see_a_store_through_the_other_name():
    shared = bw.to_device(np.arange(4.0))

    @bw.kernel
    def reverse(x):
        x[:] = shared[::-1] + 1

    reverse[1, 1](shared)
    assert shared.to_host().tolist() == [4, 3, 2, 1]


def test_an_input_keeps_its_read_only_loads_unless_a_global_is_written():
    table, x, out = (bw.to_device(np.zeros(8, np.float32)) for _ in range(3))

    def reads(x, out):
        out[0] = x[0] + table[0]

    def writes(x, out):
        table[0] = 1
        out[0] = x[0]

    assert bw.kernel(reads).compile(x, out, arch="sm_90").ptx.count("ld.global.nc") == 1
    assert "ld.global.nc" not in bw.kernel(writes).compile(x, out, arch="sm_90").ptx
    bw.kernel(writes)[1, 1](table, out)
    assert out.to_host()[0] == 1
