"""Emits the code of one thread: positions, branches, barriers and shared memory."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from bytewarp.errors import CompileError
from bytewarp.lowering.architecture import Architecture
from bytewarp.lowering.intrinsics.arguments import from_bits, pack_word
from bytewarp.lowering.intrinsics.collectives import warp
from bytewarp.lowering.intrinsics.collectives.barriers import sync_threads
from bytewarp.lowering.intrinsics.position import thread_rank
from bytewarp.lowering.intrinsics.tensor import wgmma
from bytewarp.lowering.intrinsics.tensor.fragments import round_pair
from bytewarp.lowering.passes.cursor import clone, clone_blocks
from bytewarp.lowering.requests import VECTOR_BYTES
from bytewarp.tiles.lower.layouts import WARP, Layout, Shape
from bytewarp.tracer import reads
from bytewarp.tracer.interpret.blocks import BlockTracer
from bytewarp.tracer.interpret.tracer import Tracer
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Opcode, Operation, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.types import BF16, BOOL, F16, F32, I32, I64, LOCAL, SHARED, U32, Type
from bytewarp.tracer.values.abstract import Body, Scalar

Int = int | Value
Condition = bool | Value
"""Each is a Python value where it is known while compiling."""

_FIRST_BARRIER = 8
"""Each warpgroup that owns tiles takes one, from this on."""
_SMALL_SCRATCH = 256
"""Uses of up to so many bytes, as of a reduction, take turns at two buffers."""
_FOLDS: dict[Opcode, Callable[[int, int], Any]] = {
    ops.ADD: operator.add,
    ops.SUBTRACT: operator.sub,
    ops.MULTIPLY: operator.mul,
    ops.DIVIDE: operator.floordiv,
    ops.REMAINDER: operator.mod,
    ops.MINIMUM: min,
    ops.MAXIMUM: max,
    ops.LESS: operator.lt,
    ops.EQUAL: operator.eq,
}


class Share(NamedTuple):
    """A thread's registers of a tile, by their offsets in the layout."""

    layout: Layout
    type: Type
    values: dict[Shape, Value]

    def __str__(self) -> str:
        return f"{self.type.dtype} {self.layout.shape}"

    def transposed(self, axes: Sequence[int | None]) -> Share:
        values = {tuple(0 if axis is None else at[axis] for axis in axes): it for at, it in self.values.items()}
        return Share(self.layout.transposed(axes), self.type, values)


class Variable(NamedTuple):
    builder: Builder
    pointer: Value
    type: Type

    def get(self) -> Value:
        return self.builder.emit(ops.LOAD, [self.pointer], [self.type], alignment=self.type.size)[0]

    def set(self, value: Value) -> None:
        self.builder.emit(ops.STORE, [self.pointer, value], alignment=self.type.size)

    def increment(self) -> Value:
        """Add 1, and return the number as it was."""
        self.set(self.builder.calculate(ops.ADD, old := self.get(), 1))
        return old


class _Allocation(NamedTuple):
    whole: Operation
    part: Operation
    """It gives the pointer for this thread's owner."""


class OutOfSharedMemory(CompileError):
    """The kernel's buffers outgrow the block's."""


class Builder(Tracer):
    """A tracer that appends to blocks of a finished module, so that it can also call intrinsics and device Python."""

    def __init__(self, module: Module, threads: int, target: str, arch: str, owners: int) -> None:
        super().__init__(
            TraceOptions(target, arch, boundscheck=False), reads.Reads(reads.roots(thread_rank, ())), set()
        )
        self.threads, self.architecture = threads, Architecture.parse(arch)
        self.specialiser.functions.update(module.functions)
        self.frame = BlockTracer(self, Body.of(thread_rank.__code__, {}), module.kernel)
        self.block = self.prologue = Block()
        """What must run before the kernel's own code."""
        self.rank = self.index(self.call(thread_rank), type=I32)
        self.owners = owners
        """How many groups of `threads` threads have tiles of their own."""
        if owners > 1:
            self.rank = self.calculate(ops.REMAINDER, self.rank, threads)
            self._owner = self.calculate(ops.DIVIDE, self.index(self.call(warp.index), type=I32), threads // WARP)
        self.repeats = False
        """Whether the current point may lie in a loop, or follow code that is not yet emitted."""
        allocations = (it for it in module.kernel.operations() if it.opcode is ops.SHARED)
        self.shared_bytes = sum(it.attributes["size"] for it in allocations)
        self._scratch: _Allocation | None = None
        self._halves: tuple[Value, Variable] | None = None
        """The small buffers, and the offset of the one that was used last."""
        self.scratch_readers: set[Value] = set()
        """The sums of the products in flight that read the scratch memory."""
        self._unrounded: dict[Value, Value] = {}
        self._words: dict[tuple[Value, ...], Value] = {}
        """The word from which each run of narrow numbers was unpacked."""
        self._upper_halves: dict[Value | None, Value] = {}
        """The same, for each bfloat16 that is the upper half of one."""

    # Integers and conditions.

    def integer(self, number: Int, type: Type = I32) -> Value:
        return self.cast(number, type) if isinstance(number, Value) else Constant(type, number)

    def calculate(self, opcode: Opcode, left: Int, right: Int) -> Any:
        """Apply an operation that cannot overflow, in the type of the first run-time operand."""
        if not (isinstance(left, Value) or isinstance(right, Value)):
            return _FOLDS[opcode](left, right)
        type = left.type if isinstance(left, Value) else right.type  # type: ignore[union-attr]
        facts = {"exact": True} if opcode in (ops.ADD, ops.SUBTRACT, ops.MULTIPLY) else {}
        return self.compute(opcode, self.integer(left, type), self.integer(right, type), **facts)

    def all_of(self, conditions: Iterable[Condition]) -> Condition:
        unknown = [condition for condition in conditions if condition is not True]
        values = [condition for condition in unknown if isinstance(condition, Value)]
        if len(values) < len(unknown):
            return False
        return functools.reduce(functools.partial(self.compute, ops.AND), values) if values else True

    def select(self, condition: Condition, chosen: Value, otherwise: Value) -> Value:
        if isinstance(condition, Value):
            return self.compute(ops.SELECT, condition, chosen, otherwise)
        return chosen if condition else otherwise

    def advanced(self, pointer: Value, count: Int, stride: Int) -> Value:
        """Return a pointer `count` strides of so many bytes further on."""
        if count == 0 or stride == 0:
            return pointer
        if isinstance(stride, int) and stride > 0:
            return self.compute(
                ops.OFFSET, pointer, count if isinstance(count, Value) else Constant(I64, count), scale=stride
            )
        return self.compute(
            ops.OFFSET, pointer, self.calculate(ops.MULTIPLY, self.integer(stride, I64), count), scale=1
        )

    # Positions.

    def digit(self, size: int, step: int) -> Any:
        return self.calculate(ops.REMAINDER, self.calculate(ops.DIVIDE, self.rank, step), size)

    def _total(self, terms: Iterable[tuple[int, int, int]]) -> Int:
        """Add up digits of the thread's rank, each given as its size, step and weight."""
        parts = [self.calculate(ops.MULTIPLY, self.digit(size, step), weight) for size, step, weight in terms]
        total: Int = functools.reduce(functools.partial(self.calculate, ops.ADD), parts) if parts else 0
        return total

    def corner(self, layout: Layout) -> list[Int]:
        """Return the position of the thread's first element."""
        return [
            self._total((*digit, weight) for digit, weight in layout.weighted(axis) if digit.step)
            for axis in range(len(layout.shape))
        ]

    def is_owner(self, layout: Layout) -> Condition:
        """Say whether the thread is the first of those that hold the same elements."""
        if math.prod(digit.size for digit in layout.thread_digits) == self.threads:
            return True
        first = self._total((*digit, digit.step) for digit in layout.thread_digits)
        return self.compute(ops.EQUAL, self.rank, self.integer(first))

    def bounds_test(self, layout: Layout, extents: Sequence[Int | None]) -> Callable[[Shape], Condition]:
        """Return a function that says whether the element at an offset lies within the extents that are not None."""
        corner, reaches = self.corner(layout), [layout.reach(axis) for axis in range(len(extents))]

        def is_before(start: Int, distance: int, extent: Int) -> Any:
            """Compare with a constant, so that the offsets take no registers."""
            if isinstance(extent, Value):
                return self.calculate(ops.LESS, distance, self.calculate(ops.SUBTRACT, extent, start))
            return self.calculate(ops.LESS, start, extent - distance)

        def is_inside(offset: Shape) -> Condition:
            return self.all_of(
                is_before(start, distance, extent)
                for start, reach, distance, extent in zip(corner, reaches, offset, extents, strict=True)
                if extent is not None and (isinstance(extent, Value) or reach + distance >= extent)
            )

        return is_inside

    # Control flow.

    def _leave(self, opcode: Opcode, operands: list[Value], *edges: Edge) -> None:
        self.block.operations.append(Operation(opcode, operands, [], {}, self.location, edges))

    def branch(self, condition: Condition, then: Callable[[], Any], otherwise: Callable[[], Any] = list) -> list[Value]:
        """Emit an `if`, and return the list of values, if any, that the side which runs gives."""
        if not isinstance(condition, Value):
            return list((then() if condition else otherwise()) or ())
        sides, after = (Block(), Block()), Block()
        self._leave(ops.BRANCH, [condition], *map(Edge, sides))
        for self.block, side in zip(sides, (then, otherwise), strict=True):  # noqa: B020
            values = list(side() or ())
            self._leave(ops.JUMP, [], Edge(after, values))
        after.parameters, self.block = [Value(value.type) for value in values], after
        return after.parameters[:]

    def loop(
        self,
        start: Int,
        stop: Int,
        step: Callable[..., list[Value]],
        initial: Sequence[Value] = (),
        stride: int = 1,
        **hints: bool,
    ) -> list[Value]:
        """Emit a loop whose `step` takes the counter and the carried values, and gives the next ones."""
        first = start if isinstance(start, Value) else Constant(I32, start)
        header, body, after = Block([Value(value.type) for value in (first, *initial)]), Block(), Block()
        number, *carried = header.parameters
        self._leave(ops.JUMP, [], Edge(header, [first, *initial]))
        self.block = header
        self._leave(ops.BRANCH, [self.calculate(ops.LESS, number, stop)], Edge(body), Edge(after))
        header.terminator.attributes.update(hints)
        self.block = body
        following = step(number, *carried)
        self._leave(ops.JUMP, [], Edge(header, [self.calculate(ops.ADD, number, stride), *following]))
        self.block = after
        return carried

    @contextlib.contextmanager
    def in_prologue(self) -> Iterator[None]:
        block, self.block = self.block, self.prologue
        yield
        self.block = block

    def new_variable(self, initial: Value) -> Variable:
        """Return a number that each thread can change anywhere. LLVM keeps it in a register."""
        with self.in_prologue():
            size = initial.type.size
            made = Variable(self, self.emit(ops.LOCAL, [], [LOCAL], size=size, alignment=size)[0], initial.type)
            made.set(initial)
        return made

    def paste(self, region: Function, arguments: Sequence[Value]) -> list[Value]:
        """Emit a copy of a region for these elements, and return its results."""
        copies = dict(zip(region.parameters, arguments, strict=True))
        if len(region.blocks) == 1:
            *body, end = region.blocks[0].operations
            for operation in body:
                self._append(clone(operation, copies))
            return clone(end, copies).operands
        blocks = clone_blocks(region.blocks, {})
        self._leave(ops.JUMP, [], Edge(blocks[0], list(arguments)))
        self.block = next(block for block in blocks if block.terminator.opcode is ops.RETURN)
        return self.block.operations.pop().operands

    def _append(self, operation: Operation) -> None:
        """Add a copied operation. A conversion of a narrow float works on the word that it shares with another."""
        source = operation.operands[0] if operation.opcode is ops.CONVERT else None
        if source in self._upper_halves and operation.result.type is F32:
            bits = self.compute(ops.AND, self._upper_halves[source], Constant(U32, 0xFFFF0000))
            operation.opcode, operation.operands = ops.BITCAST, [bits]
        elif source and source.type is F32:
            self._unrounded[operation.result] = source
        self.block.operations.append(operation)

    def barrier(self) -> None:
        """Wait for the other threads that share the tiles."""
        if self.owners == 1:
            self.call(sync_threads)
        elif self.threads == WARP:
            self.call(warp.sync)
        else:
            self.call(sync_threads, [Scalar(self.calculate(ops.ADD, self._owner, _FIRST_BARRIER)), self.threads])

    def shuffle(self, values: Sequence[Value], bits: int) -> list[Value]:
        """Return the values of the lane that differs from this one in these bits."""
        return list(map(self.scalar, self.unpack(self.call(warp.shuffle_xor, [tuple(map(Scalar, values)), bits]))))

    def is_first_warp(self) -> Value:
        return self.truth(self.operate("eq", self.call(warp.index), 0))

    # Narrow numbers in 32-bit words.

    def pack(self, values: Sequence[Value]) -> Value:
        type, is_ampere = values[0].type, self.options.target == "cuda" and self.architecture.sm >= 80
        if word := self._words.get(tuple(values)):
            return word
        if is_ampere and type in (F16, BF16) and all(value in self._unrounded for value in values):
            return self.emit(round_pair, [self._unrounded[value] for value in values], [U32], to=type.name)[0]
        return pack_word(self, values)

    def unpack_word(self, word: Value, type: Type) -> list[Value]:
        assert type is not BOOL
        shifts = (self.compute(ops.SHIFT_RIGHT, word, Constant(U32, shift)) for shift in range(0, 32, type.bits))
        values = [from_bits(self, bits, type) for bits in shifts]
        self._words[tuple(values)] = word
        if type is BF16:
            self._upper_halves[values[1]] = word
        return values

    # Shared memory.

    def reserve(self, size: int, what: str) -> None:
        if self.shared_bytes + size > (limit := self.architecture.shared_limit):
            total = f"which brings the kernel to {self.shared_bytes + size}, and {self.architecture} has {limit}"
            raise OutOfSharedMemory(f"{what} of shared memory, {total}", "use smaller tiles, or fewer stages")
        self.shared_bytes += size

    def _allocate(self) -> _Allocation:
        with self.in_prologue():
            (pointer,) = self.emit(ops.SHARED, [], [SHARED], size=0, alignment=1)
            if self.owners > 1:
                self.compute(ops.OFFSET, pointer, self._owner, scale=1)
        return _Allocation(self.prologue.operations[-1 - (self.owners > 1)], self.prologue.operations[-1])

    def _grow(self, allocation: _Allocation, size: int, what: str, alignment: int) -> Value:
        attributes = allocation.whole.attributes
        alignment, size = max(alignment, attributes["alignment"]), max(size, attributes["size"] // self.owners)
        if self.owners > 1:
            size = allocation.part.attributes["scale"] = size + -size % alignment
            what += f" for each of {self.owners} owners"
        self.reserve(size * self.owners - attributes["size"], what)
        attributes.update(size=size * self.owners, alignment=alignment)
        return allocation.part.result

    def shared(self, size: int, what: str, alignment: int) -> Value:
        """Return shared memory that lasts for the whole kernel."""
        return self._grow(self._allocate(), size, f"{what} take {size} bytes", alignment)

    def scratch(self, size: int, what: str, alignment: int = VECTOR_BYTES) -> Value:
        """Return shared memory that lasts until the next call. It may be written now, and a barrier must follow."""
        if size <= _SMALL_SCRATCH and alignment <= VECTOR_BYTES:
            # The barrier of the last use comes after every read of the use before it, so none is needed here.
            if self._halves is None:
                halves = self.shared(2 * _SMALL_SCRATCH, "the buffers of reductions", VECTOR_BYTES)
                self._halves = halves, self.new_variable(Constant(I32, 0))
            halves, turn = self._halves
            turn.set(offset := self.compute(ops.XOR, turn.get(), Constant(I32, _SMALL_SCRATCH)))
            return self.advanced(halves, offset, 1)
        if self.scratch_readers:
            self.emit(wgmma.wait, pending=0)
        if self._scratch is not None or self.repeats:
            self.barrier()
        self._scratch = self._scratch or self._allocate()
        return self._grow(self._scratch, size, f"{what} takes {size} bytes", alignment)

    @property
    def scratch_room(self) -> int:
        """The most bytes that `scratch` can give."""
        held: int = self._scratch.whole.attributes["size"] if self._scratch else 0
        return (self.architecture.shared_limit - self.shared_bytes + held) // self.owners
