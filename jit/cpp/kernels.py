"""Exports a whole kernel as PTX or a cubin, with a C header that launches it through the driver."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from bytewarp.core.kernel import Kernel
from bytewarp.core.variants.table import backend_target
from bytewarp.core.variants.variant import Variant
from bytewarp.cpp.exports import Export, checked_name, use_cuda_assertions
from bytewarp.cpp.layout import identifier, number
from bytewarp.errors import CompileError
from bytewarp.lowering.backends import toolkit
from bytewarp.lowering.passes import DEFAULT_PASSES, coarsen_threads
from bytewarp.tracer import types
from bytewarp.tracer.mir.ir import Module, Parameter
from bytewarp.tracer.signature import ArgumentType, ArrayType, ConstantType, ListType

_HEADER = """\
/* The kernel {title}, compiled by bytewarp for {arch} into {name}.{format}.{overlap} */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <cuda.h>

#define {capitals}_ENTRY "{entry}"

typedef struct {{
{fields}
}} {name}_parameters;

#ifndef BYTEWARP_SPAN
#define BYTEWARP_SPAN
/* An array's bytes lie from `low` up to `high`, and its elements take `bytes` in all. Each byte is at `low` plus, for
   each of the `axes`, up to `steps` times its `stride`. The strides ascend. */
typedef struct {{ uint64_t low, high, bytes, stride[130], steps[130]; int axes; }} bytewarp_span;

static inline void bytewarp_add_axis(bytewarp_span* span, uint64_t steps, uint64_t stride) {{
    if (!steps || !stride) return;
    int at = span->axes++;
    for (; at && span->stride[at - 1] > stride; at--)
        span->stride[at] = span->stride[at - 1], span->steps[at] = span->steps[at - 1];
    span->stride[at] = stride, span->steps[at] = steps;
}}

static inline bytewarp_span bytewarp_element(const void* data, uint64_t bytes) {{
    bytewarp_span span = {{(uintptr_t)data, (uintptr_t)data + bytes, bytes, {{1}}, {{bytes - 1}}, 1}};
    return span;
}}

static inline bytewarp_span bytewarp_repeat(bytewarp_span span, int64_t extent, int64_t stride) {{
    *(stride < 0 ? &span.low : &span.high) += ((uint64_t)extent - 1) * (uint64_t)stride;
    span.bytes *= (uint64_t)extent;
    bytewarp_add_axis(&span, (uint64_t)extent - 1, stride < 0 ? 0 - (uint64_t)stride : (uint64_t)stride);
    return span;
}}

/* Whether steps along the first `axes`, which cover `reach` bytes, add up to `offset`. True once `work` runs out. */
static inline bool bytewarp_reaches(const bytewarp_span* span, int axes, uint64_t reach, uint64_t offset, int* work) {{
    if (!axes--) return !offset;
    uint64_t stride = span->stride[axes], steps = span->steps[axes], rest = reach - steps * stride;
    for (uint64_t n = offset > rest ? (offset - rest - 1) / stride + 1 : 0; n <= steps && n <= offset / stride; n++)
        if (--*work < 0 || bytewarp_reaches(span, axes, rest, offset - n * stride, work)) return true;
    return false;
}}

/* Arrays share a byte if steps up from the start of one and down from the end of the other can meet. */
static inline bool bytewarp_overlap(bytewarp_span a, bytewarp_span b) {{
    if (!a.bytes || !b.bytes || a.low >= b.high || b.low >= a.high) return false;
    for (int axis = 0; axis < b.axes; axis++) bytewarp_add_axis(&a, b.steps[axis], b.stride[axis]);
    int last = 0, work = 1 << 20;
    for (int axis = 1; axis < a.axes; axis++) {{ /* Merge each axis that continues the one before it with no gap. */
        uint64_t ratio = a.stride[axis] / a.stride[last];
        if (a.stride[axis] % a.stride[last] == 0 && ratio <= a.steps[last] + 1) a.steps[last] += ratio * a.steps[axis];
        else last++, a.stride[last] = a.stride[axis], a.steps[last] = a.steps[axis];
    }}
    return bytewarp_reaches(&a, last + 1, a.high - a.low + b.high - b.low - 2, b.high - 1 - a.low, &work);
}}
#endif

/* Returns CUDA_ERROR_INVALID_VALUE for a launch that breaks what the code assumes. */
static inline CUresult {name}_launch(CUfunction function, const unsigned grid[3], const unsigned block[3],
                                     unsigned shared_bytes, CUstream stream, const {name}_parameters* p) {{
    const void* arguments[] = {{{arguments}}};
{spans}{checks}
    shared_bytes += {extra_shared_bytes};
    CUresult status = CUDA_SUCCESS;
    if (shared_bytes > {free_shared_bytes})
        status = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)shared_bytes);
{large_cluster}    if (status != CUDA_SUCCESS) return status;
    return {launch}(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes, stream,
        (void**)arguments{extra});
}}
"""
_LARGE_CLUSTER = """\
    if (status == CUDA_SUCCESS)
        status = cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
"""
_PORTABLE_CLUSTER = 8
_SHARED_WITHOUT_ASKING = 48 * 1024


def _decline_requests(module: Module) -> None:
    """Have the intrinsics' transforms, such as that of tiles, compile for any launch, unless it is too late."""
    if not module.requests.facts:
        module.requests.values = ()


def export_kernel(
    kernel: Kernel,
    /,
    *arguments: Any,
    format: str = "ptx",
    name: str | None = None,
    arch: str | None = None,
    **keywords: Any,
) -> Export:
    """Compile a kernel, as `Kernel.compile` does, into "ptx" or a "cubin" that needs only CUDA's driver."""
    if not isinstance(kernel, Kernel):
        raise CompileError(
            f"export_kernel() takes a kernel, not {kernel!r}", "for a device function, use export_function()"
        )
    if format not in ("ptx", "cubin"):
        raise CompileError(f"a kernel is exported as 'ptx' or 'cubin', not {format!r}")
    if arch == "cpu" or backend_target(kernel._options) == "cpu":
        raise CompileError("a kernel is exported for a GPU", "give an architecture such as arch='sm_90'")
    if kernel._options.safe or kernel._options.shapes:
        cause = "the options safe and shapes rest on checks that bytewarp makes at each launch"
        raise CompileError(cause, "export kernel.with_options(safe=False, shapes={})")
    name, passes = checked_name(name or kernel.function.__name__), kernel._options.passes
    # Whoever launches the export chooses its grid.
    kept = [item for item in (DEFAULT_PASSES if passes is None else passes) if item is not coarsen_threads]
    transforms = *kernel._options.transforms, _decline_requests
    standalone = kernel.with_options(passes=(*kept, use_cuda_assertions), transforms=transforms)
    listing = standalone.compile(*arguments, arch=arch, **keywords)
    compiled = listing._variant.compiled
    if compiled.facts or compiled.extras:
        cause = "the kernel makes requests to the launcher, which only bytewarp's own launches meet"
        raise CompileError(cause, "pass what it needs as arguments, and small extents as `bw.Const`")
    code = compiled.code
    if format == "ptx":
        code = listing.ptx.encode()
        if re.search(
            rb"^\.extern \.func(?!\s*(\([^)]*\))?\s*(__assertfail|vprintf|malloc|free)\b)", code, re.MULTILINE
        ):
            raise CompileError("the kernel calls a function that is itself PTX", "export it with format='cubin'")
    elif compiled.format == "ptx":
        code, _ = toolkit.assemble(code.decode(), compiled.arch)
    return Export(name, format, code, _header(listing._variant, name, format, kernel._options.cooperative))


def _header(variant: Variant, name: str, format: str, cooperative: bool) -> str:
    compiled, request = variant.compiled, variant.request
    names = request.function.__code__.co_varnames
    leaves = [leaf for title, kind in zip(names, request.types, strict=False) for leaf in _leaves(title, kind)]
    fields: dict[str, str] = {}
    conditions = [f"(uint64_t)grid[{axis}] * block[{axis}] > INT32_MAX" for axis in range(3)]
    if compiled.block:
        conditions += [f"block[{axis}] != {extent}" for axis, extent in enumerate(compiled.block)]
    spans: dict[int, str] = {}  # By the position of the array's pointer.
    for title, kind in leaves:
        first = len(fields)
        for parameter in kind.parameters(title):
            field = identifier(parameter.name)
            while field in fields:
                field += "_"
            fields[field] = _field(field, parameter, kind, len(fields) in compiled.written)
            conditions += _violations(f"p->{field}", parameter, kind)
        if isinstance(kind, ArrayType):
            spans[first] = _span(kind, [f"p->{field}" for field in list(fields)[first:]])
            if kind.small:
                length = f"(span{first}.high - span{first}.low) / {_stride_unit(kind)}"
                conditions.append(f"span{first}.bytes && {length} > INT32_MAX")
    for one, other in itertools.combinations(spans if request.exclusive else (), 2):
        if one in compiled.written or other in compiled.written:
            conditions.append(f"bytewarp_overlap(span{one}, span{other})")
    cooperative |= "cooperative" in compiled.traits
    return _HEADER.format(
        title=request.function.__qualname__,
        arch=compiled.arch,
        name=name,
        format=format,
        overlap="\n   An array that it writes must overlap no other." if request.exclusive else "",
        capitals=name.upper(),
        entry=compiled.entry,
        fields="\n".join(f"    {field}" for field in fields.values()) or "    char unused;",
        arguments=", ".join(f"&p->{field}" for field in fields) or "p",
        spans="".join(f"    const bytewarp_span span{at} = {span};\n" for at, span in spans.items()),
        checks="\n".join(f"    if ({condition}) return CUDA_ERROR_INVALID_VALUE;" for condition in conditions),
        extra_shared_bytes=compiled.extra_shared_bytes,
        free_shared_bytes=_SHARED_WITHOUT_ASKING - compiled.static_shared_bytes,
        large_cluster=_LARGE_CLUSTER * (math.prod(compiled.cluster or ()) > _PORTABLE_CLUSTER),
        launch="cuLaunchCooperativeKernel" if cooperative else "cuLaunchKernel",
        extra="" if cooperative else ", 0",
    )


def _leaves(name: str, kind: ArgumentType) -> Iterator[tuple[str, ArgumentType]]:
    if isinstance(kind, ListType):
        raise CompileError(f"an exported kernel cannot take the list {name!r}", "pass a tuple")
    for suffix, child in kind.children():
        yield from _leaves(name + suffix, child)
    if not kind.children() and not isinstance(kind, ConstantType):
        yield name, kind


def _stride_unit(kind: ArrayType) -> int:
    return 1 if kind.packed else max(kind.dtype.itemsize, 1)


def _span(kind: ArrayType, fields: list[str]) -> str:
    """Return the C expression for where an array lies, given its parameters."""
    span, strides = f"bytewarp_element({fields[0]}, {kind.dtype.itemsize})", iter(fields[1 + kind.ndim :])
    for axis in range(kind.ndim):
        stride = kind.dtype.itemsize if axis == kind.unit_axis else f"(int64_t){next(strides)} * {_stride_unit(kind)}"
        span = f"bytewarp_repeat({span}, {fields[1 + axis]}, {stride})"
    return span


def _c_name(dtype: Any) -> str | None:
    """Return a dtype's name in plain C, if it has one."""
    return number(dtype).name if dtype.kind in "biu" or dtype.name in ("float32", "float64") else None


def _field(field: str, parameter: Parameter, kind: ArgumentType, written: bool) -> str:
    if parameter.blob_size:
        is_map = (parameter.blob_size, parameter.alignment) == (128, 64)
        return f"CUtensorMap {field};" if is_map else f"unsigned char {field}[{parameter.blob_size}];"
    if not isinstance(kind, ArrayType):
        name = _c_name(parameter.type.dtype)
        bits = f"uint{parameter.type.bits}_t {field}; /* the bits of a {parameter.type.dtype_name} */"
        return f"{name} {field};" if name else bits
    if parameter.type.is_pointer:
        axes = ", ".join("::1" if axis == kind.unit_axis else ":" for axis in range(kind.ndim))
        limit = "; each element's offset is below 2^31" * kind.small
        element = f"{'const ' * (not written)}{_c_name(kind.dtype) or 'void'}"
        return f"{element}* {field}; /* {kind.dtype}[{axes}]{limit} */"
    unit = f" /* in {'bytes' if kind.packed else 'elements'} */" * _is_stride(parameter)
    return f"{'int32_t' if parameter.type is types.I32 else 'int64_t'} {field};{unit}"


def _is_stride(parameter: Parameter) -> bool:
    return not (parameter.type.is_pointer or parameter.nonnegative)


def _violations(field: str, parameter: Parameter, kind: ArgumentType) -> Iterator[str]:
    if parameter.nonnegative:
        yield f"{field} < 0"
    if isinstance(kind, ArrayType):
        multiple = 16 // math.gcd(16, _stride_unit(kind)) if kind.aligned else 1
        if parameter.type.is_pointer and parameter.alignment > 1:
            yield f"(uintptr_t){field} % {parameter.alignment}"
        elif _is_stride(parameter) and multiple > 1:
            yield f"{field} % {multiple}"
