"""Fragments: a thread's share of a tensor-core operand, and `ldmatrix` and `stmatrix`, which move them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import choice, is_none, pack_word, reinterpret
from bytewarp.lowering.intrinsics.tensor.arguments import SYNCHRONISES, calculate, element_type, fields_of
from bytewarp.lowering.intrinsics.tensor.tiles import CHUNK, shared_run
from bytewarp.tracer import types
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.compile_time import unroll
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import BF16, F16, F32, U32, Type
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static, Struct, Tuple, number_type

_COUNTS = (1, 2, 4)


def _fragment(registers: Sequence[Value], type: Type) -> Struct:
    if type.size > 4:
        raise CompileError(f"a fragment's elements have at most 32 bits, and these are {type.dtype}")
    return Struct.of(Fragment, {"registers": Tuple(map(Scalar, registers)), "dtype": Static(type.dtype)})


def read_fragment(context: Context, fragment: Abstract, what: str) -> tuple[list[Value], Type]:
    """Return a fragment's registers and the type of its elements."""
    fields = fields_of(context, fragment, Fragment, what, "make one with bw.load_matrix or bw.Fragment.of")
    registers = [context.scalar(register, U32) for register in context.unpack(fields["registers"])]
    return registers, element_type(context.dtype(fields["dtype"]), what)


def _pack(context: Context, elements: Sequence[Abstract], type: Type) -> Value:
    numbers = [number_type(element) for element in elements]
    if type in (F16, BF16) and context.options.target == "cuda" and all(n and n.type is F32 for n in numbers):
        return context.emit(round_pair, [context.scalar(element) for element in elements], [U32], to=type.name)[0]
    return pack_word(context, [context.scalar(element, type) for element in elements])


def _of(context: Context, values: Abstract, dtype: Any = None) -> Annotated[Abstract, "Fragment"]:
    """Return a `Fragment` of these numbers, converted to `dtype`. That defaults to the first number's own."""
    elements = context.unpack(values)
    if not elements:
        raise CompileError("a fragment needs at least one element")
    type = context.scalar(elements[0]).type if is_none(dtype) else element_type(context.dtype(dtype), "a fragment")
    share = max(4 // type.size, 1)
    if len(elements) % share:
        raise CompileError(f"a register holds {share} {type.dtype} elements, and {len(elements)} do not fill the last")
    _fragment([], type)
    return _fragment([_pack(context, elements[at : at + share], type) for at in range(0, len(elements), share)], type)


round_pair = intrinsic(name="fragment_of", needs=Needs(sm=80, ptx=70), nvptx="cvt.rn.${to}x2.f32 $0, $2, $1;")(_of)


class Fragment:
    """Elements of one dtype, packed into 32-bit registers with the first element lowest. It never changes.

    Indices and slices count registers, as `len` does, and `+` joins two fragments.
    """

    registers: tuple[np.uint32, ...]
    dtype: np.dtype[Any]

    of = round_pair

    @Primitive
    def _unpack(context: Any, fragment: Abstract) -> Abstract:
        registers, type = read_fragment(context, fragment, "the fragment")
        words = (calculate(context, ops.SHIFT_RIGHT, r, shift) for r in registers for shift in range(0, 32, type.bits))
        unsigned = types.integer(type.bits, False)
        return Tuple(Scalar(reinterpret(context, context.cast(word, unsigned), type)) for word in words)

    @property
    def values(self) -> Any:
        """The elements, as a tuple."""
        return self._unpack()

    @Primitive
    def __getitem__(context: Any, fragment: Abstract, index: Abstract) -> Abstract:
        registers, type = read_fragment(context, fragment, "the fragment")
        chosen = context.static(index, "an index into a fragment", "loop with bw.unroll")
        try:
            return _fragment(registers[chosen] if isinstance(chosen, slice) else [registers[chosen]], type)
        except (IndexError, TypeError, ValueError):
            raise CompileError(f"{chosen!r} is no index into a fragment of {len(registers)} registers") from None

    @Primitive
    def __add__(context: Any, fragment: Abstract, other: Abstract) -> Abstract:
        (first, type), (second, other_type) = (read_fragment(context, f, "each side of +") for f in (fragment, other))
        if type is not other_type:
            raise CompileError(f"cannot join fragments of {type.dtype} and {other_type.dtype}")
        return _fragment(first + second, type)

    def __len__(self) -> int:
        return len(self.registers)


def _transposing(context: Context, transpose: Abstract, type: Type) -> bool:
    chosen = bool(choice(context, transpose, "transpose", (False, True)))
    if chosen and type.size != 2:
        raise CompileError(f"only matrices of 16-bit elements can be transposed, and these are {type.dtype}")
    return chosen


def _suffix(operation: Operation, count: int) -> str:
    return f".sync.aligned.m8n8.x{count}{'.trans' * operation.attributes['transpose']}.shared.b16"


def _halves(matrix: int, transpose: bool) -> Any:
    """Return where the two halves of this lane's register lie in the matrices, stacked."""
    row, pair = divmod(cpu.lane(), 4)
    if transpose:
        return (8 * matrix + 2 * pair, row), (8 * matrix + 2 * pair + 1, row)
    return (8 * matrix + row, 2 * pair), (8 * matrix + row, 2 * pair + 1)


def _rows(pointer: Any, count: int) -> Any:
    """Return the warp's copy of the matrices, and the row that this lane points at."""
    assert cpu.lane() >= 8 * count or cpu.is_aligned(pointer, CHUNK), "a matrix's row must be aligned to 16 bytes"
    return cpu.scratch("warp", "matrices", (32, 8), np.uint16), cpu.view(pointer, (8,), np.uint16)


def _load_on_cpu(pointer: Any, count: int, transpose: bool) -> Any:
    rows, own = _rows(pointer, count)
    cpu.sync_warp()
    for column in range(8):
        rows[cpu.lane(), column] = own[column]
    cpu.sync_warp()
    places = [_halves(matrix, transpose) for matrix in unroll(count)]
    return tuple([np.uint32(rows[low]) | np.uint32(rows[high]) << 16 for low, high in places])


@intrinsic(effects=Effect.READ | Effect.ORDER, convergent=True, needs=Needs(sm=75, ptx=65), cpu=Expansion(_load_on_cpu))
def load_matrix(
    context: Context, source: Abstract, index: Abstract, count: Any = 4, transpose: Any = False
) -> Annotated[Abstract, "Fragment"]:
    """Load 1, 2 or 4 matrices of 8 rows of 16 bytes from a `Tile` or a shared array, as a warp (`ldmatrix`).

    Lane `8 * m + r` gives the index of row `r` of matrix `m`. Register `m` of the `Fragment` in lane `l` gets the
    four bytes at `4 * (l % 4)` in row `l // 4` of that matrix, or of its transpose.
    """
    pointer, type = shared_run(context, source, index, CHUNK, "the source")
    number, transposing = choice(context, count, "count", _COUNTS), _transposing(context, transpose, type)
    return _fragment(context.emit(load_matrix, [pointer], [U32] * number, count=number, transpose=transposing), type)


@load_matrix.nvptx
def _load(emitter: Any, operation: Operation, pointer: Any) -> Any:
    count = len(operation.results)
    return emitter.asm(f"ldmatrix{_suffix(operation, count)} $words, [$row];", {"words": [U32] * count}, row=pointer)


def _store_on_cpu(pointer: Any, *registers: Any, transpose: bool) -> None:
    rows, own = _rows(pointer, len(registers))
    cpu.sync_warp()
    for matrix in unroll(len(registers)):
        low, high = _halves(matrix, transpose)
        rows[low], rows[high] = np.uint16(registers[matrix] & 0xFFFF), np.uint16(registers[matrix] >> 16)
    cpu.sync_warp()
    if cpu.lane() < 8 * len(registers):
        for column in range(8):
            own[column] = rows[cpu.lane(), column]


@intrinsic(effects=SYNCHRONISES, convergent=True, needs=Needs(sm=90, ptx=78), cpu=Expansion(_store_on_cpu))
def store_matrix(
    context: Context, destination: Abstract, index: Abstract, fragment: Abstract, transpose: Any = False
) -> None:
    """Store a `Fragment` of 1, 2 or 4 registers where `load_matrix` would have found it (`stmatrix`)."""
    pointer, type = shared_run(context, destination, index, CHUNK, "the destination", write=True)
    registers, given = read_fragment(context, fragment, "what is stored")
    if given is not type:
        raise CompileError(f"cannot store a fragment of {given.dtype} as {type.dtype}", "convert with bw.Fragment.of")
    if len(registers) not in _COUNTS:
        raise CompileError(f"store_matrix takes a fragment of 1, 2 or 4 registers, not {len(registers)}")
    context.emit(store_matrix, [pointer, *registers], transpose=_transposing(context, transpose, type))


@store_matrix.nvptx
def _store(emitter: Any, operation: Operation, pointer: Any, *registers: Any) -> None:
    emitter.asm(f"stmatrix{_suffix(operation, len(registers))} [$row], $words;", row=pointer, words=registers)
