"""The declaration of an intrinsic: one object that kernels call, that the MIR names and that back ends lower."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, Unpack

from bytewarp.lowering.architecture import Needs
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Effect, Module, Opcode, Operation
from bytewarp.tracer.values.abstract import Abstract

__all__ = ["Effect", "Example", "Expansion", "Intrinsic", "Lowering", "Needs", "intrinsic"]


@dataclass(frozen=True)
class Expansion:
    """A lowering in device Python. The function is traced and inlined, and may use other intrinsics.

    It is called with each operand as a typed scalar or raw pointer, and each attribute as a keyword. It returns the
    operation's results, in any nesting of tuples.
    """

    function: Callable[..., Any]
    arguments: Callable[[Operation, list[Abstract]], Sequence[Any]] | None = None
    """Builds the positional arguments from the operands instead, for example as tuples and arrays. No keywords are
    passed then. It is given a copy of the operation whose operands are never constants."""


Lowering = str | Expansion | Callable[..., Any]
"""How a back end carries out an operation. One of:

- inline assembly, in which `$0`, `$1`, ... are the results and then the operands, and `$name` is an attribute;
- an `Expansion`;
- `lower(emitter, operation, *operands)`, which returns None, one `Operand`, or one for each result.
"""

Partial = Callable[..., Any] | None
"""A partial derivative in device Python, or None for zero. Its parameters name what it needs of the operands `x`, `y`
and `z` and the `result`, so that nothing else is kept."""

_L = TypeVar("_L", bound=Lowering)


@dataclass(frozen=True)
class Example:
    """A kernel that uses an intrinsic. The reference page shows it, and a test assembles it for each architecture."""

    kernel: Callable[..., Any]
    """An undecorated function."""
    arguments: Callable[[], Sequence[Any]] = tuple
    """Makes the arguments of a launch."""
    block: int = 32
    options: tuple[tuple[str, Any], ...] = ()
    """Keywords for `kernel`."""


class Declaration(TypedDict, total=False):
    """The keywords of `Intrinsic`, whose attributes describe them."""

    name: str
    effects: Effect
    convergent: bool
    needs: Needs | Callable[[Operation], Needs]
    writes: Sequence[int] | Callable[[Operation], Sequence[int]]
    bounds: tuple[int, int] | Callable[[Operation], tuple[int, int]]
    traits: Iterable[str]
    nvptx: Lowering
    cpu: Lowering
    example: Example
    validate: Callable[[Module], None]
    transform: Callable[[Module], None]
    partials: Sequence[Partial]


class Intrinsic(Primitive, Opcode):
    """A hardware operation.

    The rule gives its Python signature, docstring and types. It checks the arguments and emits the operation, with the
    intrinsic itself as the opcode:

        @intrinsic(nvptx="brev.b32 $0, $1;", cpu=Expansion(reverse_slowly))
        def reverse(context, value):
            "Reverse the bits of a uint32."
            return Scalar(*context.emit(reverse, [context.scalar(value, U32)], [U32]))

    An operation with no effects must be a function of its operands and attributes alone, within one thread.
    """

    def __init__(self, rule: Callable[..., Any], **declared: Unpack[Declaration]) -> None:
        if unknown := declared.keys() - Declaration.__annotations__.keys():
            raise TypeError(f"an intrinsic has no property {min(unknown)!r}")
        Primitive.__init__(self, rule)
        name = declared.get("name", rule.__name__.lstrip("_"))
        effects, convergent = declared.get("effects", Effect.NONE), declared.get("convergent", False)
        Opcode.__init__(self, name, effects, convergent, rule.__doc__ or "")
        self._declared = declared
        self.traits = frozenset(declared.get("traits", ()))
        """Words that reach `Compiled.traits`, such as "cooperative". With "waits", a loop whose end depends on the
        result is a spin wait, and is made to give up when another thread fails a check. With "arithmetic", every
        thread gets the same results from the same operands."""
        self.example = declared.get("example")
        self.validate = declared.get("validate")
        """Is called on each inlined module that uses it, to refuse a misuse that spans several operations."""
        self.transform = declared.get("transform")
        """Rewrites each inlined module that uses it, before `expand`. Intrinsics may share one, which runs once."""
        self.partials = declared.get("partials")
        """The derivative of its one float result with respect to each operand. Without them, a gradient is refused."""
        self.lowerings: dict[str, Lowering] = {}
        """By a back end's dialect."""
        if "nvptx" in declared:
            self.nvptx(declared["nvptx"])
        if "cpu" in declared:
            self.cpu(declared["cpu"])

    def nvptx(self, lowering: _L) -> _L:
        """Set the lowering for the GPU. Serves as a decorator."""
        self.lowerings["nvptx"] = lowering
        return lowering

    def cpu(self, lowering: _L) -> _L:
        """Set the behaviour on the CPU. Serves as a decorator."""
        self.lowerings["cpu"] = lowering
        return lowering

    def needs(self, operation: Operation) -> Needs:
        """Return what one use needs of the architecture."""
        needs = self._declared.get("needs", Needs())
        return needs(operation) if callable(needs) else needs

    def writes(self, operation: Operation) -> Sequence[int]:
        """Return the positions of the operands that it may write through. With the effect WRITE, all by default."""
        writes = self._declared.get("writes", range(len(operation.operands) if Effect.WRITE in self.effects else 0))
        return writes(operation) if callable(writes) else writes

    def bounds(self, operation: Operation) -> tuple[int, int] | None:
        """Return the least and the greatest value of its one integer result, if they are declared."""
        bounds = self._declared.get("bounds")
        return bounds(operation) if callable(bounds) else bounds


def intrinsic(**declared: Unpack[Declaration]) -> Callable[[Callable[..., Any]], Intrinsic]:
    """Declare the decorated rule as an `Intrinsic`."""
    return lambda rule: Intrinsic(rule, **declared)
