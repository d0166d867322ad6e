"""Guards a plan on the types of a launch's arguments, and finds their run-time parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any

from bytewarp.core.arguments import reader
from bytewarp.core.arguments.constants import constants_of, key_of
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.launch.program import Plans, Program, Untraceable
from bytewarp.core.launch.symbolic import Ref, box, require
from bytewarp.lowering.launcher import Register
from bytewarp.tracer import signature
from bytewarp.tracer.signature import ArgumentType
from bytewarp.tracer.values.abstract import constant_key


class TracedArguments:
    """The symbolic counterpart of `reader.Arguments`. `leaves` has a `Ref` for each of that one's leaves.

    For a leaf that heads a column, it is to the tuple of the whole column's values.
    """

    def __init__(
        self, program: Program, arguments: reader.Arguments, compiled_for: Sequence[ArgumentType], skipped: int = 0
    ) -> None:
        self.leaves: list[Ref] = []
        self._skipped = skipped
        """The number of leaves that come before this one's first."""
        self._program = program
        self._arguments = arguments
        self._constants = constants_of(compiled_for)

    def bind(self, parameters: Parameters, positional: tuple[Ref, ...], keywords: dict[str, Ref]) -> None:
        """Bind a call as Python does, and expect arguments of the same types."""
        values = parameters.bind(positional, keywords)
        for position, (name, kind) in enumerate(zip(parameters.names, self._arguments.types, strict=True)):
            value = values[position]
            if name == parameters.keywords:
                self._each([item for _, item in kind.children()], value.values())
            elif name == parameters.variadic and isinstance(kind, signature.TupleType):
                self._each(kind.items, value)
            elif name == parameters.variadic:
                self._each([kind], [Ref(self._program, box(self._program, value), tuple(ref.value for ref in value))])
            else:
                self._each([kind], [value if isinstance(value, Ref) else self._default(parameters, position)])

    def _default(self, parameters: Parameters, position: int) -> Ref:
        function, count = Ref.known(self._program, parameters.function), parameters.code.co_argcount
        if position < count:
            return function.attribute("__defaults__").items()[position - count]
        return function.attribute("__kwdefaults__").item(parameters.names[position])

    def _each(self, kinds: Iterable[ArgumentType], values: Iterable[Ref]) -> None:
        for kind, value in zip(kinds, values, strict=True):
            _GUARDS.get(type(kind), TracedArguments._leaf)(self, kind, value)

    def _named(self, kinds: Sequence[tuple[str, ArgumentType]], mapping: Ref) -> None:
        """Expect a dict with just these keys, or None for an empty one."""
        if mapping.value is None:
            require(not kinds)
            mapping.expect_is(None)
            return
        require(len(mapping.value) == len(kinds))
        self._program.expect(self._program.call("PyObject_Size", mapping.register), len(kinds))
        self._each([kind for _, kind in kinds], [mapping.item(name) for name, _ in kinds])

    def _ordered(self, kinds: Sequence[tuple[str, ArgumentType]], mapping: Ref) -> None:
        """As `_named`, where the kernel can see the order of the keys."""
        if len(kinds) > 1:
            mapping.apply(tuple).expect_equal(tuple(name for name, _ in kinds))
        self._named(kinds, mapping)

    def _leaf(self, kind: ArgumentType, value: Ref) -> None:
        value.expect_type(type(self._arguments.leaves[self._skipped + len(self.leaves)].value))
        self.leaves.append(value)

    def _constant(self, kind: signature.ConstantType, value: Ref) -> None:
        # The variant's guards watch the object that it was compiled for. Another that is equal only in content may
        # change unnoticed, so it is compared at each launch.
        compiled_for = next(self._constants).value
        trusted = value.value if constant_key(value.value) == kind.key else compiled_for
        with self._program.unless_equal(value.register, self._program.known(trusted)):
            if type(trusted) in (bool, int, str, type(None)):
                value.expect_type(type(trusted))
                value.expect_equal(trusted)
            else:
                value.apply(key_of).expect_equal(kind.key)

    def _tuple(self, kind: signature.TupleType, value: Ref) -> None:
        value.expect_type(kind.cls or tuple)
        self._each(kind.items, (value.apply(tuple) if kind.cls is list else value).items())

    def _list(self, kind: signature.ListType, value: Ref) -> None:
        """Trace a plan of its own that checks one item and returns its leaves, and map that over the list."""
        value.expect_type(list)
        self.leaves.append(value.apply(len))
        compiled_for = [next(self._constants) for _ in constants_of([kind])]
        item = TracedArguments(program := Program(), self._arguments, compiled_for, len(self.leaves))
        item._each([kind.item], [Ref(program, program.load(Register.ARGUMENTS), value.value[0])])
        program.call("Py_IncRef", leaves := box(program, tuple(item.leaves)))
        plans = Plans(_refuse_item)
        plans.add(program.finish(leaves))
        self.leaves += value.apply(_columns, plans.launch).items()

    def _struct(self, kind: signature.StructType, value: Ref) -> None:
        value.expect_type(kind.cls)
        # The usual instance holds its fields and no more.
        plain = not reader.slot_names(kind.cls) and len(vars(value.value)) == len(kind.fields) if kind.fields else False
        self._named(kind.fields, value.attribute("__dict__") if plain else value.apply(reader.fields_of))

    def _closure(self, kind: signature.ClosureType, value: Ref) -> None:
        value.expect_type(FunctionType)
        value.attribute("__code__").expect_is(kind.body.code)
        value.attribute("__globals__").expect_is(kind.body.globals)
        defaults = value.attribute("__defaults__")
        if defaults.value is None and not kind.defaults:
            defaults.expect_is(None)
        else:
            self._each(kind.defaults, defaults.items())
        self._named(kind.keyword_defaults, value.attribute("__kwdefaults__"))
        if not kind.has_attributes:
            self._named((), value.attribute("__dict__"))
        if kind.cells:
            self._each(kind.cells, [cell.attribute("cell_contents") for cell in value.attribute("__closure__").items()])
        else:
            value.apply(reader.is_constant_function).expect_is(False)

    def _method(self, kind: signature.MethodType, value: Ref) -> None:
        value.expect_type(MethodType)
        self._each((kind.function, kind.owner), (value.attribute("__func__"), value.attribute("__self__")))

    def _partial(self, kind: signature.PartialType, value: Ref) -> None:
        value.expect_type(functools.partial)
        self._each((kind.function, *kind.arguments), (value.attribute("func"), *value.attribute("args").items()))
        self._ordered(kind.keywords, value.attribute("keywords"))


def _refuse_item(item: Any) -> None:
    raise Untraceable


def _columns(items: list[Any], leaves_of: Callable[[Any], tuple[Any, ...]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*map(leaves_of, items), strict=True))


_GUARDS: dict[type, Callable[[TracedArguments, Any, Ref], None]] = {
    signature.ConstantType: TracedArguments._constant,
    signature.TupleType: TracedArguments._tuple,
    signature.ListType: TracedArguments._list,
    signature.StructType: TracedArguments._struct,
    signature.ClosureType: TracedArguments._closure,
    signature.MethodType: TracedArguments._method,
    signature.PartialType: TracedArguments._partial,
}
