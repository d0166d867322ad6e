"""The copy between two strided layouts on one GPU, as a small PTX kernel for each rank and word size."""

from __future__ import annotations

import functools
import math
import struct

from bytewarp.runtime.devices.gpu import Gpu
from bytewarp.runtime.launch.function import Function
from bytewarp.runtime.launch.module import Module
from bytewarp.runtime.memory.layout import Shape
from bytewarp.runtime.streams.stream import Stream

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 32
# For each word size: the type that is moved, and the registers that it passes through.
_WORDS = {1: ("u8", "%r0"), 2: ("u16", "%r0"), 4: ("u32", "%r0"), 8: ("u64", "%w0"), 16: ("v2.u64", "{%w0, %w1}")}

_AXIS = """
    ld.param.u64 %extent, [plan + {extent}];
    div.u64 %quotient, %rest, %extent;
    mul.lo.u64 %position, %quotient, %extent;
    sub.u64 %position, %rest, %position;
    mov.u64 %rest, %quotient;
    ld.param.u64 %stride, [plan + {to_stride}];
    mad.lo.u64 %to, %position, %stride, %to;
    ld.param.u64 %stride, [plan + {from_stride}];
    mad.lo.u64 %from, %position, %stride, %from;"""

_KERNEL = """
.version 7.0
.target sm_52
.address_size 64
.visible .entry {name}(.param .align 8 .b8 plan[{nbytes}])
{{
    .reg .pred %done;
    .reg .u32 %r<4>;
    .reg .u64 %w<2>;
    .reg .u64 %index, %step, %count, %rest, %quotient, %position, %extent, %stride, %to, %from;
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mov.u32 %r3, %nctaid.x;
    cvt.u64.u32 %index, %r2;
    mad.wide.u32 %index, %r0, %r1, %index;
    mul.wide.u32 %step, %r3, %r1;
    ld.param.u64 %count, [plan + 16];
next:
    setp.ge.u64 %done, %index, %count;
    @%done ret;
    ld.param.u64 %to, [plan];
    ld.param.u64 %from, [plan + 8];
    mov.u64 %rest, %index;{axes}
    ld.{type} {registers}, [%from];
    st.{type} [%to], {registers};
    add.u64 %index, %index, %step;
    bra next;
}}
"""


def copy_ptx(rank: int, word: int) -> tuple[str, str]:
    """Return a kernel's name and text. Its plan holds two addresses, the count, and the axes from the innermost."""
    name = f"bytewarp_copy_{rank}_{word}"
    axes = "".join(
        _AXIS.format(extent=at, to_stride=at + 8, from_stride=at + 16) for at in range(24, 24 * (rank + 1), 24)
    )
    moved, registers = _WORDS[word]
    return name, _KERNEL.format(name=name, nbytes=24 * (rank + 1), axes=axes, type=moved, registers=registers)


@functools.cache
def _kernel(device: Gpu, rank: int, word: int) -> Function:
    name, ptx = copy_ptx(rank, word)
    return Module(device, ptx).function(name, offsets=[0], nbytes=24 * (rank + 1))


def copy_strided(
    device: Gpu, stream: Stream, shape: Shape, itemsize: int, to: tuple[int, Shape], source: tuple[int, Shape]
) -> None:
    """Queue a copy between two arrays that do not overlap, each given as its address and strides."""
    # An element is one more axis, of bytes. Neighbouring axes merge where both arrays run on without a gap.
    axes = [(itemsize, 1, 1)]
    for extent, to_stride, from_stride in sorted(zip(shape, to[1], source[1], strict=True), key=lambda a: abs(a[1])):
        inner, inner_to, inner_from = axes[-1]
        if (to_stride, from_stride) == (inner * inner_to, inner * inner_from):
            axes[-1] = (inner * extent, inner_to, inner_from)
        elif extent > 1:
            axes.append((extent, to_stride, from_stride))
    run, *outer = axes
    word = math.gcd(16, run[0], to[0], source[0], *(stride for axis in outer for stride in axis[1:]))
    axes = outer if run[0] == word and outer else [(run[0] // word, word, word), *outer]
    count = math.prod(axis[0] for axis in axes)
    plan = struct.pack(f"=3Q{3 * len(axes)}q", to[0], source[0], count, *(value for axis in axes for value in axis))
    blocks = min(-(-count // _THREADS), device.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)
    _kernel(device, len(axes), word).bind(blocks, _THREADS, stream)(plan)
