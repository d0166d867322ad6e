"""The `Context` of one trace. It holds the state, and hands each subject to the module that knows it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer import captures, types
from bytewarp.tracer.context import Demands
from bytewarp.tracer.dialect import Dialect
from bytewarp.tracer.interpret import calls, cases, instructions, iteration
from bytewarp.tracer.interpret.findings import Notice
from bytewarp.tracer.interpret.frame import Interpreter
from bytewarp.tracer.interpret.specialise import Specialiser
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.reads import Reads
from bytewarp.tracer.semantics import (
    array_values,
    arrays,
    attributes,
    conversion,
    elements,
    folding,
    operators,
    presence,
)
from bytewarp.tracer.semantics.rules import LIBRARY, Rules
from bytewarp.tracer.types import Type
from bytewarp.tracer.values import abstract, flatten
from bytewarp.tracer.values.abstract import Abstract, Array, Body, Static, lift
from bytewarp.tracer.values.describe import describe

_PLAIN = Dialect()


class Tracer(Interpreter):
    def __init__(self, options: TraceOptions, reads: Reads, demands: Demands) -> None:
        self.options = options
        self.reads = reads
        self.heap = {}
        self.location = None
        self.stripped_classes = set()
        self.demands = demands
        self.findings = []
        self.locations = {}
        self.steps = 0
        self.specialiser = Specialiser(self)
        self.functions = self.specialiser.functions

    def close(self) -> None:
        """Drop what refers back to the tracer, so that all of it is freed without the garbage collector."""
        del self.specialiser, self.frame

    @property
    def rules(self) -> Rules:
        rules, frame = self.options.rules, self.frame
        return rules if not frame.internal or (frame.is_generic and not rules.unifies) else LIBRARY

    @property
    def dialect(self) -> Dialect:
        rules = self.rules
        return rules if isinstance(rules, Dialect) else _PLAIN

    def enter(self, body: Body, registers: Mapping[str, Abstract]) -> Abstract:
        return self.specialiser.call(body, registers)

    def cast(self, value: Value, type: Type) -> Value:
        return conversion.cast(self, value, type)

    def plain(self, value: Abstract) -> Abstract:
        if value.is_bare:
            return value
        value = presence.plain(self, value)
        if isinstance(value, abstract.NumberOrArray):
            self.check(self.truth(value.items[0]), TypeError, "this must be an array, but it is still a number")
            return presence.plain(self, value.items[1])
        return value

    def content(self, value: Abstract) -> Abstract:
        return value if value.is_bare else cases.unify(self, presence.content(self, self.plain(value)))

    def number(self, value: Abstract) -> Abstract:
        if value.is_bare:
            return value
        value = cases.unify(self, self.plain(value))
        if isinstance(value, Array) and not value.ndim and value.dtype.names is None:
            return elements.load(self, value)
        if isinstance(value, abstract.Member) and issubclass(value.tag, (int, float)):
            return self.attribute(value, "value")
        return value

    def scalar(self, value: Abstract, type: Type | None = None) -> Value:
        return conversion.to_real(self, value, type)

    def index(self, value: Abstract, what: str = "an index", type: Type = types.I64) -> Value:
        if isinstance(value, abstract.Scalar) and value.type.is_integer and not value.weak:
            return self.cast(value.ssa, type)
        return self.scalar(conversion.to_integer(self, value, what), type)

    def truth(self, value: Abstract) -> Value:
        if isinstance(value, (abstract.Mixed, abstract.Maybe)):
            return self.scalar(self.operate("truth", value))
        return operators.truth(self, value)

    def static(self, value: Abstract, what: str, hint: str = "") -> Any:
        return folding.static(self, value, what, hint)

    def dtype(self, value: Abstract) -> np.dtype[Any]:
        name = self.static(value, "a dtype")
        try:
            dtype: np.dtype[Any] = np.dtype(name)
        except (TypeError, ValueError):
            raise CompileError(f"{self.describe(value)} is not a dtype", "write one such as np.float32") from None
        if name is None or not types.is_supported(dtype):
            raise CompileError(f"kernels cannot use the dtype {name}", "use a NumPy number type, or a record of them")
        return dtype

    def array(self, value: Abstract, what: str) -> Array:
        value = self.plain(value)
        if not isinstance(value, Array):
            raise CompileError(f"{what} must be an array, but this is {self.describe(value)}")
        return value

    def address(self, array: Array, index: Abstract, count: int = 1, write: bool = False) -> Value:
        return arrays.address(self, array, index, count, write)

    def unpack(self, value: Abstract) -> list[Abstract]:
        return iteration.unpack(self, value)

    def map_scalars(self, value: Abstract, function: Callable[[Value], Value]) -> Abstract:
        def resolve(item: Abstract) -> Abstract:
            if isinstance(item, Array) and (item.source or item.pointer.type is types.LOCAL):
                return array_values.in_registers(self, item)  # Its elements mean nothing to another thread otherwise.
            return self.number(item) if isinstance(item, abstract.Mixed) else item

        (mapped,), heap = flatten.copy([value], self.heap, function, resolve=resolve)
        self.heap.update(heap)
        return mapped

    def describe(self, value: Abstract) -> str:
        return describe(value, self.heap)

    def call(self, callee: Any, arguments: Sequence[Any] = (), keywords: Mapping[str, Any] | None = None) -> Abstract:
        named = {name: lift(value) for name, value in keywords.items()} if keywords else {}
        return calls.call(self, lift(callee), list(map(lift, arguments)), named)

    def resume(self, generator: Abstract) -> Abstract:
        state = self.content(generator)
        assert isinstance(state, abstract.Generator)
        return self.specialiser.call(state.tag[0], {"$generator": generator}, resume=True)

    def variable(self, name: str | int) -> Abstract | None:
        code = self.frame.body.code
        name = code.co_varnames[name] if isinstance(name, int) else name
        value = self.frame.registers.get(name)
        if value is None or name not in code.co_cellvars + code.co_freevars:
            return value
        return instructions.load_cell(self, name, value)

    def operate(self, name: str, *operands: Any) -> Abstract:
        def work(*values: Abstract) -> Abstract:
            return self.dialect.operate(self, name, values) or operators.operate(self, name, values)

        values = list(map(lift, operands))
        if name in ("getitem", "setitem") and isinstance(values[0], Array):
            return cases.by_index_cases(self, values, work)
        return cases.by_cases(self, values, work)

    def attribute(self, owner: Abstract, name: str) -> Abstract:
        return cases.by_cases(self, [owner], lambda case: attributes.get(self, case, name))

    def builtin_attribute(self, owner: Abstract, name: str) -> Abstract | None:
        return self.dialect.attribute(self, owner, name)

    def special(self, owner: Abstract, name: str) -> Abstract | None:
        return None if owner.is_bare else attributes.special(self, owner, name)

    def adopt(self, value: Any) -> Abstract:
        lifted = lift(value)
        if lifted.is_bare:
            return lifted
        if isinstance(lifted, Static) and isinstance(lifted.value, (np.ndarray, np.void)):
            return arrays.table(self, lifted.value)
        if hasattr(type(value), "__kernel_value__"):  # It stands for a run-time value, as `numba.cuda.laneid` does.
            return self.call(type(value).__kernel_value__, [lifted])
        captured = captures.capture(self, lifted.value) if isinstance(lifted, Static) else None
        return captured or lifted

    def set_attribute(self, owner: Abstract, name: str, value: Abstract) -> None:
        attributes.assign(self, owner, name, value)

    def warn(self, category: type[Warning], message: str) -> None:
        self.findings.append(Notice(category, message, self.location))
