"""Loading and launch features that only a real GPU shows, with hand-written PTX."""

import ctypes
import struct
import uuid

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bytewarp import runtime
from bytewarp.errors import CompileError, LaunchError
from bytewarp.runtime.devices.driver import cuda
from tests.runtime import kernels
from tests.runtime.kernels import SLOW, axpy, axpy_function, gpu_function, ramp, run_script

pytestmark = pytest.mark.gpu

# Each block stores, at its own index, the value that `body` leaves in %value.
PER_BLOCK = """
{declarations}
.visible .entry per_block(.param .u64 out)
{{
    .reg .u32 %value, %r<2>;
    .reg .u64 %out;
    {body}
    ld.param.u64 %out, [out];
    mov.u32 %r0, %ctaid.x;
    mad.wide.u32 %out, %r0, 4, %out;
    st.u32 [%out], %value;
    ret;
}}
"""
LAST_SHARED_WORD = """
    mov.u32 %r0, room;
    mov.u32 %r1, %dynamic_smem_size;
    add.u32 %r0, %r0, %r1;
    st.volatile.shared.u32 [%r0 + -4], %r1;
    ld.volatile.shared.u32 %value, [%r0 + -4];
"""
SUM_TO = """
.func (.reg .u32 %sum) sum_to(.reg .u32 %n)
{
    .local .align 4 .b8 frame[64];
    .reg .pred %p;
    .reg .u32 %less, %mine, %slot;
    and.b32 %less, %n, 60;
    mov.u32 %slot, frame;
    add.u32 %slot, %slot, %less;
    st.local.u32 [%slot], %n;
    mov.u32 %sum, 0;
    setp.eq.u32 %p, %n, 0;
    @%p ret;
    sub.u32 %less, %n, 1;
    call (%sum), sum_to, (%less);
    ld.local.u32 %mine, [%slot];
    xor.b32 %sum, %sum, %mine;
    add.u32 %sum, %sum, 1;
    ret;
}
"""
TILE_COPY = """
.visible .entry tile_copy(.param .u64 out, .param .align 64 .b8 map[128])
{
    .shared .align 128 .b8 tile[128];
    .shared .align 8 .u64 full;
    .reg .pred %p;
    .reg .u32 %column, %row;
    .reg .u64 %map, %out;
    mov.u64 %map, map;
    cvta.param.u64 %map, %map;
    mov.u32 %column, 8;
    mov.u32 %row, 3;
    mbarrier.init.shared.b64 [full], 1;
    fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [full], 128;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%map, {%column, %row}], [full];
again:
    mbarrier.try_wait.parity.shared.b64 %p, [full], 0;
    @!%p bra again;
    ld.param.u64 %out, [out];
    cp.async.bulk.global.shared::cta.bulk_group [%out], [tile], 128;
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
    ret;
}
"""


def per_block(body, grid, declarations="", stack_bytes=0, **options):
    ptx = PER_BLOCK.format(declarations=declarations, body=body)
    function = gpu_function("per_block", ptx, [0], 8, stack_bytes=stack_bytes)
    out = runtime.zeros(grid, np.uint32)
    function.bind(grid, 1, runtime.default_stream(), **options)(struct.pack("Q", out.pointer))
    return out.to_host().tolist()


@pytest.fixture
def hopper():
    if runtime.current_device().compute_capability < (9, 0):
        pytest.skip("needs sm_90")


def test_a_cubin_loads_without_its_ptx():
    device = runtime.current_device()
    binary = runtime.assemble(device, kernels.HEADER.format(arch=device.arch) + kernels.AXPY_PTX)
    function = runtime.Module(device, binary.cubin).function("axpy", kernels.AXPY_OFFSETS, kernels.AXPY_LAYOUT.size)
    assert binary.cubin.startswith(b"\x7fELF") and f"{function.resources.registers} registers" in binary.log


def test_native_code_can_make_the_launch():
    x = runtime.to_device(ramp())
    launch = axpy_function(x.device).bind(2, 32, x.stream)
    address, configuration, handle, _ = launch.native
    parameters = ctypes.create_string_buffer(kernels.pack_axpy(1, x, x))
    size = ctypes.c_size_t(kernels.AXPY_LAYOUT.size)
    extra = (ctypes.c_void_p * 5)(1, ctypes.addressof(parameters), 2, ctypes.addressof(size), 0)
    assert ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(address)(configuration, handle, None, extra) == 0
    assert_array_equal(x.to_host(), 2 * ramp())


def test_bad_code_is_an_error():
    with pytest.raises(CompileError, match="nonsense"):
        per_block("nonsense.u32 %value;", 1)
    with pytest.raises(LaunchError, match="needs a newer driver"):
        runtime.assemble(runtime.current_device(), ".version 99.0\n.target sm_80\n.address_size 64\n")
    with pytest.raises(LaunchError, match="cuModuleLoadData"):
        runtime.Module(runtime.current_device(), bytes(256))


def test_all_the_dynamic_shared_memory():
    nbytes = runtime.current_device().limits.shared_bytes
    assert per_block(LAST_SHARED_WORD, 1, ".extern .shared .align 4 .b8 room[];", shared_bytes=nbytes) == [nbytes]


@pytest.mark.parametrize("size", [2, 16])
def test_clusters(size, hopper):
    assert per_block("mov.u32 %value, %cluster_ctarank;", 2 * size, cluster=size) == [*range(size)] * 2
    assert axpy_function(runtime.current_device()).resident_clusters(32, size) > 0


def test_registers_can_move_between_warps():
    device = runtime.current_device()
    if device.arch != "sm_90":
        pytest.skip("needs sm_90")
    kernel = ".visible .entry k() .maxntid 384 .minnctapersm 1 { setmaxnreg.dec.sync.aligned.u32 40; ret; }"
    binary = runtime.assemble(device, kernels.HEADER.format(arch="sm_90a") + f"// {uuid.uuid4()}\n" + kernel)
    assert "registers" in binary.log and "C7504" not in binary.log
    assert runtime.Module(device, binary.cubin).function("k", [], 0).resources.max_threads == 384


def test_dependent_launch(hopper):
    assert per_block("griddepcontrol.wait; mov.u32 %value, 7;", 2, dependent=True) == [7, 7]


def test_cooperative_launch():
    # The driver gives only a cooperative launch a workspace, whose address is in two environment registers.
    body = "mov.b32 %r0, %envreg1; mov.b32 %r1, %envreg2; or.b32 %value, %r0, %r1;"
    assert all(per_block(body, 4, cooperative=True))
    with pytest.raises(LaunchError, match="must fit on the GPU at once"):
        per_block(body, 100_000, cooperative=True)


def test_recursion_gets_its_stack():
    expected = 0
    for n in range(1, 41):
        expected = (expected ^ n) + 1
    assert per_block("mov.u32 %r0, 40; call (%value), sum_to, (%r0);", 1, SUM_TO, stack_bytes=8192) == [expected]


def test_a_tensor_map(hopper):
    host = np.arange(16 * 32, dtype=np.float32).reshape(16, 32)
    array, out = runtime.to_device(host), runtime.zeros((4, 8), np.float32)
    layout = array.device, array.pointer, array.dtype, array.shape, array.strides
    launch = gpu_function("tile_copy", TILE_COPY, [0, 8], 136).bind(1, 1, runtime.default_stream())
    launch(struct.pack("Q", out.pointer) + runtime.encode_tensor_map(*layout, (4, 8)))
    assert_array_equal(out.to_host(), host[3:7, 8:16])
    with pytest.raises(LaunchError, match="fit in the 32-byte swizzle"):
        runtime.encode_tensor_map(*layout, (4, 16), swizzle=32)


def test_a_launch_does_not_block_the_host():
    x, stream = runtime.to_device(ramp()), runtime.Stream()
    axpy(1, x, x, stream)
    axpy(1, x, x, stream, delay=25 * SLOW)
    del x
    assert not stream.query()
    stream.synchronize()


@pytest.mark.parametrize("named", [False, True])
def test_another_context_stays_current(named):
    x = runtime.to_device(ramp())
    stream = runtime.Stream() if named else None
    other = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(other), 0, x.device.index) == 0
    try:
        axpy(1, x, x, stream, delay=SLOW)
        assert_array_equal(x.to_host(), 2 * ramp())
        assert int(cuda.cuCtxGetCurrent()) == other.value
    finally:
        cuda.cuCtxDestroy(other.value)


def test_a_large_strided_copy():
    host = np.arange(3000 * 1001, dtype=np.int32).reshape(3000, 1001)
    assert_array_equal(runtime.to_device(host).T[::-1].copy().to_host(), host.T[::-1])


def test_a_lost_context_and_a_late_fork_are_named():
    script = """
        import os
        from bytewarp import runtime
        from tests.runtime.kernels import *
        x = runtime.to_device(ramp())
        launch = axpy_function(x.device).bind(1, 32, x.stream)
        if not os.fork():
            try:
                launch(pack_axpy(1, x, x))
            except Exception as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        launch(AXPY_LAYOUT.pack(1, 8, 0, 8, 0, 1, 0))
        runtime.synchronize()
    """
    result = run_script(script)
    assert "'spawn'" in result.stdout
    assert result.stderr.count("Traceback") == 1 and "the CUDA context is lost" in result.stderr
