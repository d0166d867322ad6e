"""Kernels written without the compiler, in PTX and in Python, so that the runtime is tested alone."""

import ctypes
import functools
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from bytewarp import runtime
from bytewarp.lowering.backends.cpu import workers

HEADER = ".version 8.0\n.target {arch}\n.address_size 64\n"
AXPY_LAYOUT = struct.Struct("=f4xQqQqQQ")
AXPY_OFFSETS = (0, 8, 16, 24, 32, 40, 48)
AXPY_PTX = """
.visible .entry axpy(.param .f32 a, .param .u64 x, .param .u64 x_stride, .param .u64 y, .param .u64 y_stride,
                     .param .u64 n, .param .u64 delay)
{
    .reg .pred %p;
    .reg .u32 %r<3>;
    .reg .u64 %i, %limit, %now, %x, %y, %stride;
    .reg .f32 %f<3>;
    ld.param.u64 %limit, [delay];
    mov.u64 %now, %globaltimer;
    add.u64 %limit, %limit, %now;
spin:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %p, %now, %limit;
    @%p bra spin;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    cvt.u64.u32 %i, %r2;
    mad.wide.u32 %i, %r0, %r1, %i;
    ld.param.u64 %limit, [n];
    setp.ge.u64 %p, %i, %limit;
    @%p ret;
    ld.param.u64 %x, [x];
    ld.param.u64 %stride, [x_stride];
    mad.lo.u64 %x, %i, %stride, %x;
    ld.param.u64 %y, [y];
    ld.param.u64 %stride, [y_stride];
    mad.lo.u64 %y, %i, %stride, %y;
    ld.param.f32 %f0, [a];
    ld.volatile.f32 %f1, [%x];
    ld.volatile.f32 %f2, [%y];
    fma.rn.f32 %f2, %f0, %f1, %f2;
    st.f32 [%y], %f2;
    ret;
}
"""
SLOW = 20_000_000
"""Nanoseconds of delay: long enough for work that is wrongly unordered to overtake."""

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint32), ctypes.c_int64, ctypes.c_int64)


def axpy_in_python(parameters, first, last):
    a, x, x_stride, y, y_stride, n, _ = AXPY_LAYOUT.unpack(parameters)
    for i in range(first, min(last, n)):
        ctypes.c_float.from_address(y + i * y_stride).value += a * ctypes.c_float.from_address(x + i * x_stride).value


def cpu_function(body, **options):
    entry = Entry(body)
    address = ctypes.cast(entry, ctypes.c_void_p).value
    return runtime.CpuFunction(body.__name__, address, entry, worker_code=workers.load, **options)


def gpu_function(name, ptx, offsets, nbytes, device=None, **options):
    device = runtime.get_device(device)
    return runtime.Module(device, HEADER.format(arch=device.arch) + ptx).function(name, offsets, nbytes, **options)


@functools.cache
def axpy_function(device):
    def axpy(parameters, launch, first, last):
        axpy_in_python(ctypes.string_at(parameters, AXPY_LAYOUT.size), first * launch[3], last * launch[3])

    if device.target == "cpu":
        return cpu_function(axpy)
    return gpu_function("axpy", AXPY_PTX, AXPY_OFFSETS, AXPY_LAYOUT.size, device)


def pack_axpy(a, x, y, delay=0):
    return AXPY_LAYOUT.pack(a, x.pointer, x.strides[0], y.pointer, y.strides[0], len(y), delay)


def axpy(a, x, y, stream=None, delay=0):
    """y += a * x, on one-dimensional float32 arrays of any library."""
    call = runtime.Call({"x": x, "y": y}, stream)
    x, y = call.arrays.values()
    launch = axpy_function(call.device).bind(-(-len(y) // 32), 32, call.stream)
    call.begin({"y"})
    launch(pack_axpy(a, x, y, delay))
    call.finish()
    return call


def ramp(n=64):
    return np.arange(n, dtype=np.float32)


def need_gpus(count):
    """Skip unless there are this many GPUs, real or simulated."""
    if len(runtime.gpus()) < count:
        pytest.skip(f"needs {count} GPU(s)")
    return runtime.gpus()[:count]


def run_script(source, **options):
    """Run Python in a new process that can import these helpers."""
    prologue = f"import sys\nsys.path.append({__file__.rpartition('tests')[0]!r})\n"
    command = [sys.executable, "-P", "-c", prologue + textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
