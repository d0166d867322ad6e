"""What launches and arrays take and raise under Numba's names."""

import pickle

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cuda
from bytewarp.cuda.cudadrv.devicearray import DeviceRecord
from bytewarp.cuda.transfers import wrap_arg


@cuda.jit
def copy_and_spoil(source, target):
    target[0], source[0] = source[0], -1


def test_in_and_out():
    for _ in range(4):  # Through each tier of the launcher.
        source, target = np.ones(1), np.zeros(1)
        copy_and_spoil[1, 1](cuda.In(source), cuda.Out(target))
        assert (source[0], target[0]) == (1, 1)
    copy_and_spoil[1, 1](cuda.InOut(source), target)
    assert source[0] == -1


def test_an_extension_sees_every_launch():
    class Logged:
        def prepare_args(self, ty, val, stream, retr):
            retr.append(lambda: seen.append(ty))
            return ty, wrap_arg(val, cuda.In)

    kernel, seen, x = cuda.jit(extensions=[Logged()])(lambda x: x.fill(1)), [], np.zeros(1)
    for _ in range(4):
        kernel[1, 1](x)
    assert not x[0] and seen == [cuda.float64[::1]] * 4


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: copy_and_spoil[1.0, 1](x, x), TypeError),
        (lambda x: copy_and_spoil[(1, 1, 1, 1), 1](x, x), ValueError),
        (lambda x: copy_and_spoil[1, 1](x), TypeError),
        (lambda x: cuda.jit("(int8[:],)")(lambda x: None)[1, 1](x), TypeError),
        (lambda x: cuda.device_array(1.5), TypeError),
        (lambda x: cuda.device_array(-1), ValueError),
        (lambda x: x.reshape(5), ValueError),
        (lambda x: x[:, ::2].ravel(), NotImplementedError),
        (lambda x: x.transpose(0, 0), ValueError),
        (lambda x: x.view(np.complex128), ValueError),
        (lambda x: x.setitem(0, [1, 2]), ValueError),
    ],
)
def test_an_error_is_both_ours_and_the_one_that_numba_raises(call, expected):
    with pytest.raises(expected) as raised:
        call(cuda.device_array((2, 3)))
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, bw.Error) and isinstance(error, expected)


def test_debug_keeps_a_class_of_the_user():
    class Overheated(Exception):
        pass

    @cuda.jit(debug=True)
    def check(degrees):
        if degrees > 100:
            raise Overheated("too hot")

    with pytest.raises(Overheated, match="too hot") as raised:
        check[1, 1](101)
    assert isinstance(raised.value, bw.KernelError)


def test_one_signature_gives_one_number_and_a_type_may_be_an_argument():
    @cuda.jit
    def stage(x, dtype):
        buffer = cuda.shared.array(8, dtype)
        buffer[cuda.threadIdx.x] = x[0]
        cuda.syncthreads()
        x[0] = buffer[0]

    assert stage.specialize(np.zeros(1), np.float32).get_shared_mem_per_block() == 32
    assert stage.get_shared_mem_per_block() == {(cuda.float64[::1], cuda.typeof(np.float32)): 32}
    assert (stage[(2, 3), 4].griddim, stage[(2, 3), 4].blockdim) == ((2, 3, 1), (4, 1, 1))


def test_an_address_may_stand_for_a_pointer():
    @cuda.jit("(CPointer(float64), float64[:])")
    def write(pointer, same):
        before = same[5]
        cuda.carray(pointer, (2, 3))[1, 2], cuda.farray(pointer, (2, 3))[1, 1] = 1, 2
        same[0] = same[5] - before + (same.ctypes.data == pointer.ctypes.data)

    array = cuda.to_device(np.zeros(6))
    write[1, 1](int(array.gpu_data.device_pointer), array)
    assert array.copy_to_host().tolist() == [2, 0, 0, 2, 0, 1]


def test_partial_warps_early_returns_and_paths_never_taken():
    @cuda.jit
    def kernel(out, n):
        if (i := cuda.grid(1)) >= n:
            return
        if n < 0:
            out[0] = later  # noqa: F821
        later = cuda.match_all_sync(-1, 7)[0]
        cuda.stcs(out, i, later)
        cuda.cg.this_grid().sync()

    out = np.zeros(8, np.int32)
    kernel[2, 4](out, 6)
    assert out.tolist() == [15, 15, 15, 15, 3, 3, 0, 0]


def test_arrays_stay_in_the_layer_and_keep_their_order_and_stream():
    stream = cuda.stream()
    array = cuda.to_device(np.asfortranarray(np.arange(24.0).reshape(4, 6)))[::2, ::2]
    assert array.copy().copy_to_host().tolist() == [[0, 2, 4], [12, 14, 16]]
    assert cuda.device_array_like(array).is_f_contiguous() and array.bind(stream).stream == stream
    assert cuda.arrays.transpose(array).copy_to_host().tolist() == [[0, 12], [2, 14], [4, 16]]


def test_records():
    dtype = np.dtype([("count", np.int32), ("name", "U3")])
    array = cuda.to_device(np.zeros(2, dtype))
    array[1]["count"], array[1]["name"] = 5, "abc"
    record, host = DeviceRecord(dtype), np.zeros(1, dtype)
    record.copy_to_device(array.copy_to_host()[1])
    record.copy_to_host(host[0])
    assert host.tolist() == [(5, "abc")]


@pytest.mark.cpu
def test_a_tensor_is_a_device_array_on_the_cpu():
    tensor = pytest.importorskip("torch").ones(2, dtype=float)
    array = cuda.as_cuda_array(tensor)
    with cuda.profiling():
        copy_and_spoil[1, 1](array, array[1:])
    assert tensor.tolist() == array.copy_to_host().tolist() == [-1, 1]
