"""The tracer as an intrinsic or a library function sees it."""

from __future__ import annotations

import abc
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import types
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Effect, Opcode, Operation, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.reads import Reads
from bytewarp.tracer.semantics.rules import Rules
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Abstract, Aggregate, Array, Entry, Heap, Reference

_keys = itertools.count()
_CONTRACTIBLE = (ops.ADD, ops.SUBTRACT, ops.MULTIPLY)

REQUEST = Opcode("request", Effect.ORDER, doc="Asks for the operand as a constant, if it is from 0 to `limit`.")
DEFINE = Opcode("define", Effect.ORDER, doc="The token of an expression from `site`, which reads through the operands.")
USE = Opcode("use", Effect.ORDER, doc="Reads the expression whose token is the operand.")
REPLACE = Opcode("replace", Effect.ORDER, doc="Updates in place the expression whose token is the operand.")
ASSIGN = Opcode(
    "assign", Effect.ORDER, doc="Writes through the first `targets` operands what it reads through the rest."
)
"""These are markers that never leave the tracer."""

TOKEN = types.CONSTANT
"""The type of an expression's token. It is a pointer, so it is followed as those to the memory that it reads are."""


class Demand(enum.Enum):
    """What a trace has found that the next one must do at some site."""

    KEEP = enum.auto()
    """Compute the array that is made there at once."""
    CARRY = enum.auto()
    """With no site: a loop carries a kept array, so keep in registers all that fit."""
    CHECK_OVERLAP = enum.auto()
    """Assign there in a way that is right even if the value reads the target."""


Demands = set[tuple[Demand, Location | None]]


def fresh_key() -> int:
    """Return an unused heap key. Keys never reach the output."""
    return next(_keys)


class NeedsConstant(CompileError):
    """A value must be known at compile time. An enclosing loop of known length responds by unrolling."""

    culprit: Abstract | None = None


class LimitExceeded(CompileError):
    """The kernel is too large or too deep. Unlike other errors, this one stops the trace at once."""


class Unreachable(Exception):
    """The path being traced has ended: its block has a terminator."""


class Context(abc.ABC):
    """Emits operations at the current point of the trace, and applies Python's semantics to abstract values.

    To refuse, raise a `CompileError(cause, hint)`: the tracer adds the line and the chain of calls.
    """

    options: TraceOptions
    reads: Reads
    block: Block
    heap: Heap
    location: Location | None
    stripped_classes: set[type]
    """The classes as which some argument has arrived without its own attributes."""
    demands: Demands
    """Adding one has the kernel traced again, so what this trace goes on to emit does not matter."""

    @property
    @abc.abstractmethod
    def rules(self) -> Rules:
        """The typing rules of the function being traced."""

    # SSA values.

    def emit(
        self, opcode: Opcode, operands: Sequence[Value] = (), result_types: Sequence[Type] = (), **attributes: Any
    ) -> list[Value]:
        """Append an operation, and return its results."""
        results = list(map(Value, result_types))
        self.block.operations.append(Operation(opcode, list(operands), results, attributes, self.location))
        return results

    def compute(self, opcode: Opcode, *operands: Value, **attributes: Any) -> Value:
        """Append a core operation whose type follows from its operands."""
        type = types.BOOL if opcode in ops.COMPARISONS else operands[opcode is ops.SELECT].type
        if type.is_float:
            options = self.options
            if opcode in _CONTRACTIBLE and (options.fastmath or options.rules.contracts):
                attributes["contract"] = True
            elif opcode is ops.MATH and options.fastmath:
                attributes["approximate"] = True
        return self.emit(opcode, operands, [type], **attributes)[0]

    def check(
        self, condition: Value, exception: type[BaseException], message: str, *values: Value, kind: str = "value"
    ) -> None:
        """Fail at run time unless `condition` holds. `message` is a `str.format` template for `values`."""
        if not self.options.boundscheck and kind in ("index", "fit", "alignment"):
            return
        if not (isinstance(condition, Constant) and condition.value):
            self.emit(ops.CHECK, [condition, *values], kind=kind, exception=exception.__name__, message=message)

    @abc.abstractmethod
    def cast(self, value: Value, type: Type) -> Value:
        """Convert as `astype` does, with no check. Also converts pointers."""

    # From abstract values to SSA values and Python objects. `what` names the value in an error.

    @abc.abstractmethod
    def plain(self, value: Abstract) -> Abstract:
        """Return a value that is about to be used. If it may be None, check that it is not."""

    @abc.abstractmethod
    def number(self, value: Abstract) -> Abstract:
        """Return the number that a 0-D array or an IntEnum's member stands for, and any other value `plain`."""

    @abc.abstractmethod
    def scalar(self, value: Abstract, type: Type | None = None) -> Value:
        """Convert a real number as assignment to an array of `type` does. Without `type`, keep its own."""

    @abc.abstractmethod
    def index(self, value: Abstract, what: str = "an index", type: Type = types.I64) -> Value:
        """Convert an integer to `type`, refusing any other value."""

    @abc.abstractmethod
    def truth(self, value: Abstract) -> Value:
        """Return `bool(value)`, as a Constant where it is known."""

    @abc.abstractmethod
    def static(self, value: Abstract, what: str, hint: str = "") -> Any:
        """Return the Python object that a compile-time value stands for, or raise `NeedsConstant`."""

    @abc.abstractmethod
    def dtype(self, value: Abstract) -> np.dtype[Any]:
        """Return the supported dtype that a value names."""

    @abc.abstractmethod
    def array(self, value: Abstract, what: str) -> Array:
        """Return the value as an array, or refuse it."""

    @abc.abstractmethod
    def address(self, array: Array, index: Abstract, count: int = 1, write: bool = False) -> Value:
        """Return a pointer to `array[index]`, checking that `count` elements along the last axis are in bounds."""

    @abc.abstractmethod
    def unpack(self, value: Abstract) -> list[Abstract]:
        """Return the items of any iterable whose length is known at compile time."""

    @abc.abstractmethod
    def map_scalars(self, value: Abstract, function: Callable[[Value], Value]) -> Abstract:
        """Return a copy of any value, with `function` applied to each SSA value in it."""

    @abc.abstractmethod
    def describe(self, value: Abstract) -> str:
        """Name a value's type for a message: "float32", "a 2-D int32 array"."""

    # Requests to the launcher.

    def request_value(self, value: Abstract, limit: int) -> int | None:
        """Return an integer as a constant if it is one, or if the launch's extents and int arguments decide it.

        Each of those that it depends on must be from 0 to `limit`, and becomes a condition of the variant. On None,
        fall back or raise a `CompileError`: if the request can be granted, the kernel is traced again.
        """
        number = self.index(value, "a requested value")
        if isinstance(number, Constant):
            return int(number.value)
        self.emit(REQUEST, [number], limit=limit)
        return None

    def request_shape(self, array: Array, limit: int) -> tuple[int, ...] | None:
        """Return `request_value` of every extent of a view, or None if any is declined."""
        extents = [self.request_value(extent, limit) for extent in array.shape]
        return None if None in extents else tuple(extent for extent in extents if extent is not None)

    # Python's operations. An argument may be abstract, or anything that `lift` takes.

    @abc.abstractmethod
    def call(self, callee: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Abstract:
        """Trace a call of any callable."""

    @abc.abstractmethod
    def resume(self, generator: Abstract) -> Abstract:
        """Run a generator to its next `yield`. The result is, or may be, `EXHAUSTED`."""

    @abc.abstractmethod
    def variable(self, name: str | int) -> Abstract | None:
        """Return a live variable of the function being traced, by name or by position, as `super()` needs."""

    @abc.abstractmethod
    def operate(self, name: str, *operands: Any) -> Abstract:
        """Trace the function of this name in `operator`: "add", "lt", "getitem", "setitem"."""

    @abc.abstractmethod
    def attribute(self, owner: Abstract, name: str) -> Abstract:
        """Trace `owner.name`."""

    @abc.abstractmethod
    def builtin_attribute(self, owner: Abstract, name: str) -> Abstract | None:
        """Return the library's attribute of a number, array or built-in container, or None if it has none."""

    @abc.abstractmethod
    def special(self, owner: Abstract, name: str) -> Abstract | None:
        """Return the bound method that the owner's class defines in Python under this name, if there is one."""

    @abc.abstractmethod
    def adopt(self, value: Any) -> Abstract:
        """Return the abstract value of an object that was read from the host. An array becomes a read-only table."""

    @abc.abstractmethod
    def set_attribute(self, owner: Abstract, name: str, value: Abstract) -> None:
        """Trace `owner.name = value`."""

    @abc.abstractmethod
    def warn(self, category: type[Warning], message: str) -> None:
        """Record a warning about the current line."""

    # Mutable objects.

    def allocate(self, content: Aggregate) -> Reference:
        reference = Reference(fresh_key())
        self.heap[reference.key] = Entry(content)
        return reference

    @abc.abstractmethod
    def content(self, value: Abstract) -> Abstract:
        """Return what a reference, or a list or dict of the host, holds now, and any other value `plain`."""

    def mutate(self, reference: Reference, content: Aggregate) -> None:
        if self.heap[reference.key].ambiguous:
            raise NeedsConstant(
                f"cannot change {self.describe(reference)} that may also go by another name, depending on a branch",
                "change it inside each branch, or build a new object instead",
            )
        self.heap[reference.key] = Entry(content)
