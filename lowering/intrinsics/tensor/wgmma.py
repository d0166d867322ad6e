"""`wgmma`: a warpgroup multiplies 64 rows asynchronously, into an accumulator in its registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import choice
from bytewarp.lowering.intrinsics.tensor import arguments, descriptors, formats, warpgroup
from bytewarp.lowering.intrinsics.tensor.arguments import SYNCHRONISES
from bytewarp.lowering.intrinsics.tensor.fragments import Fragment, read_fragment
from bytewarp.lowering.intrinsics.tensor.state import check_states
from bytewarp.lowering.intrinsics.tensor.warp_mma import read_sums
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir.ir import Constant, Opcode, Operation, Value
from bytewarp.tracer.types import BOOL, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Struct, Tuple

__all__ = ["Accumulator", "fence", "multiply", "commit", "wait"]

_ROWS = 64
_HOPPER = Needs(ptx=80, only=(90,))
_COLUMNS = {types.F32: range(8, 257, 8), types.I32: (8, 16, 24, *range(32, 257, 16))}


@Primitive
def _zeros(context: Context, columns: Abstract, dtype: Abstract) -> Any:
    type = types.from_dtype(context.dtype(dtype))
    if type not in _COLUMNS:
        raise CompileError(f"an accumulator holds float32 or int32, not {context.dtype(dtype)}")
    count = choice(context, columns, f"the columns of a {type.dtype} accumulator", _COLUMNS[type])
    return (_ROWS, count), type.dtype, (type.dtype.type(0),) * (count // 2)


class Accumulator:
    """64 rows of sums, spread over the threads of a warpgroup. They start as zeros.

    `values` is the tuple of this thread's share, and may be assigned. From a `multiply` until a `wait` that names the
    accumulator and covers that product, reading or assigning them is a compile error.
    """

    shape: tuple[int, int]
    dtype: np.dtype[Any]

    def __init__(self, columns: int, dtype: Any = np.float32) -> None:
        self.shape, self.dtype, self._sums = _zeros(columns, dtype)

    @property
    def values(self) -> Any:
        return self._sums

    @values.setter
    def values(self, sums: Any) -> None:
        self._sums[0].view(np.uint32)  # It generates nothing, but counts as a use of a product that is in flight.
        self._sums = _checked(self, sums)

    def positions(self) -> Any:
        """Return the row and column of each of `values`."""
        warp, lane = divmod(warpgroup.thread(), 32)
        top, left = formats.sum_position(lane, 0)
        top += 16 * warp
        return tuple([(top + row, left + column) for row, column in _offsets(self.shape[1])])


@Primitive
def _offsets(context: Context, columns: Abstract) -> Any:
    return tuple(formats.sum_position(0, register) for register in range(context.static(columns, "columns") // 2))


def _read(context: Context, accumulator: Abstract, sums: Abstract | None = None) -> tuple[list[Value], Type]:
    fields = arguments.fields_of(context, accumulator, Accumulator, "the accumulator")
    type = arguments.element_type(context.dtype(fields["dtype"]), "the accumulator")
    return read_sums(context, sums or fields["_sums"], context.static(fields["shape"], "its shape")[1] // 2, type), type


@Primitive
def _checked(context: Context, accumulator: Abstract, sums: Abstract) -> Abstract:
    return Tuple(map(Scalar, _read(context, accumulator, sums)[0]))


def _write(context: Context, accumulator: Abstract, sums: Sequence[Value]) -> None:
    context.set_attribute(accumulator, "_sums", Tuple(map(Scalar, sums)))


def _pin(context: Context, opcode: Opcode, accumulators: Sequence[Abstract], **attributes: Any) -> None:
    """Emit an operation through which the accumulators pass, so that no use of them moves across it."""
    groups = [_read(context, accumulator)[0] for accumulator in accumulators]
    sums = [value for group in groups for value in group]
    results = iter(context.emit(opcode, sums, [value.type for value in sums], **attributes))
    for accumulator, group in zip(accumulators, groups, strict=True):
        _write(context, accumulator, [next(results) for _ in group])


def _pass_on(*sums: Any) -> Any:
    return sums


@intrinsic(name="wgmma_fence", effects=SYNCHRONISES, convergent=True, needs=_HOPPER, cpu=Expansion(_pass_on))
def fence(context: Context, *accumulators: Abstract) -> None:
    """Order earlier accesses to these accumulators and to A's registers before the products that follow."""
    _pin(context, fence, accumulators)


@fence.nvptx
def _fence(emitter: Any, operation: Operation, *sums: Any) -> Any:
    return emitter.asm("wgmma.fence.sync.aligned;", tied={"sums": sums})


@intrinsic(
    name="wgmma_commit",
    effects=SYNCHRONISES,
    convergent=True,
    needs=_HOPPER,
    nvptx="wgmma.commit_group.sync.aligned;",
    cpu=arguments.NOTHING,
)
def commit(context: Context) -> None:
    """Make a group of the products that the warpgroup has started since the last one."""
    context.emit(commit)


def _wait_on_cpu(*sums: Any, pending: int) -> Any:
    cpu.sync_warpgroup()
    return sums


@intrinsic(name="wgmma_wait", effects=SYNCHRONISES, convergent=True, needs=_HOPPER, cpu=Expansion(_wait_on_cpu))
def wait(context: Context, pending: Any = 0, *accumulators: Abstract) -> None:
    """Wait for all groups but the latest `pending`. Name the accumulators that are to be read afterwards."""
    _pin(context, wait, accumulators, pending=choice(context, pending, "pending", range(8)))


@wait.nvptx
def _wait(emitter: Any, operation: Operation, *sums: Any) -> Any:
    return emitter.asm(f"wgmma.wait_group.sync.aligned {operation.attributes['pending']};", tied={"sums": sums})


def _element(descriptor: Any, position: Any, k: Any, dtype: Any, transposed: bool) -> Any:
    address = descriptors.locate(descriptor, position, k, dtype.itemsize, transposed)
    return cpu.view(cpu.own_shared(address), (1,), dtype)[0]


def _multiply_on_cpu(sums: Any, accumulate: Any, b: Any, a: Any, dtypes: Any, transposed: Any) -> Any:
    a_dtype, b_dtype, dtype = dtypes
    depth = formats.DEPTH_BYTES // a_dtype.itemsize
    warp, lane = divmod(cpu.thread_rank() % warpgroup.THREADS, 32)
    if len(a) > 1:
        cpu.sync_warp()
        rows = formats.gather("a", a, 2, a_dtype)
        cpu.sync_warp()
    # The sums go through memory so that the loop over them need not be unrolled.
    held = cpu.scratch("block", "sums", (len(sums),), dtype)
    for register in unroll(len(sums)):
        held[register] = sums[register]
    for register in range(len(sums)):
        row, column = formats.sum_position(lane, register)
        total = formats.factor(a_dtype.type(0), a_dtype) + (held[register] if accumulate else dtype.type(0))
        for k in range(depth):
            left = rows[row, k] if len(a) > 1 else _element(a[0], 16 * warp + row, k, a_dtype, transposed[0])
            right = _element(b, column, k, b_dtype, transposed[1])
            total += formats.factor(left, a_dtype) * formats.factor(right, b_dtype)
        held[register] = total.astype(dtype)
    return tuple([held[register] for register in unroll(len(sums))])


def _cpu_arguments(operation: Operation, operands: list[Abstract]) -> list[Any]:
    count, attributes = len(operation.results), operation.attributes
    dtypes = (*(types.named(attributes[name]).dtype for name in "ab"), operation.results[0].type.dtype)
    accumulate, b, *a = operands[count:]
    return [tuple(operands[:count]), accumulate, b, tuple(a), dtypes, attributes["transposed"]]


def _needs(operation: Operation) -> Needs:
    mixes_signs = {operation.attributes["a"], operation.attributes["b"]} == {types.I8.name, types.U8.name}
    return Needs(ptx=84, only=(90,)) if mixes_signs else _HOPPER


@intrinsic(
    name="wgmma_multiply",
    effects=SYNCHRONISES,
    convergent=True,
    needs=_needs,
    validate=check_states,
    cpu=Expansion(_multiply_on_cpu, _cpu_arguments),
)
def multiply(context: Context, accumulator: Abstract, a: Abstract, b: Abstract, *, accumulate: Any = True) -> None:
    """Start to add `a @ b` to an `Accumulator`, or to overwrite it if `accumulate` is false.

    `b` is a swizzled `Tile` of K x N. `a` is one of 64 x K, or a `Fragment` that has, for each 32 bytes of K, the four
    registers that `mma` takes for the warp's 16 rows. float32 operands are read as tf32.
    """
    sums, type = _read(context, accumulator)
    right = descriptors.describe(context, b, "b", k_axis=0)
    content = context.content(a)
    if isinstance(content, Struct) and content.cls is Fragment:
        registers, a_type = read_fragment(context, a, "a")
        shape, a_transposed = (_ROWS, len(registers) * formats.DEPTH_BYTES // 4 // a_type.size), False
        steps = [registers[at : at + 4] for at in range(0, len(registers), 4)]
    else:
        left = descriptors.describe(context, a, "a", k_axis=1)
        a_type, shape, a_transposed = left.type, (left.extent, left.depth), left.transposed
        steps = [[descriptor] for descriptor in left.steps]
    if (wanted := formats.common_format(a_type, right.type).sums) is not type:
        raise CompileError(f"products of {a_type.dtype} need an accumulator of {wanted.dtype}, not {type.dtype}")
    if shape != (_ROWS, right.depth) or right.extent != 2 * len(sums):
        raise CompileError(
            f"cannot add the product of {shape[0]} x {shape[1]} and {right.depth} x {right.extent} "
            f"to an accumulator of {_ROWS} x {2 * len(sums)}",
            "b is K x N; pass b.T for a tile that is stored N x K",
        )
    keep = context.truth(accumulate)
    attributes = {"a": a_type.name, "b": right.type.name, "transposed": (a_transposed, right.transposed)}
    for step, descriptor in zip(steps, right.steps, strict=True):
        sums = context.emit(multiply, [*sums, keep, descriptor, *step], [type] * len(sums), **attributes)
        keep = Constant(BOOL, True)
    _write(context, accumulator, sums)


@multiply.nvptx
def _multiply(emitter: Any, operation: Operation, *operands: Any) -> Any:
    count, attributes = len(operation.results), operation.attributes
    a_type, b_type = (types.named(attributes[name]) for name in "ab")
    accumulate, b, *a = operands[count:]
    left, right = formats.FORMATS[a_type], formats.FORMATS[b_type]
    shape = f"m{_ROWS}n{2 * count}k{formats.DEPTH_BYTES // a_type.size}"
    immediates = [1, 1] if a_type.is_float else []  # Neither operand is negated.
    if a_type.size == 2:
        immediates += attributes["transposed"][len(a) > 1 :]
    text = (
        f"wgmma.mma_async.sync.aligned.{shape}.{formats.SUMS_NAMES[left.sums]}.{left.name}.{right.name} "
        f"$sums, $a, $b, $accumulate{''.join(f', {int(value)}' for value in immediates)};"
    )
    return emitter.asm(text, tied={"sums": operands[:count]}, a=a if len(a) > 1 else a[0], b=b, accumulate=accumulate)
