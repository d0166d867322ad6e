"""What each step does to the symbolic stack, and the instructions that it emits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from bytewarp.tracer.decode.frame import Constant, Frame, Marker, Refusal, Slot
from bytewarp.tracer.decode.program import ARITHMETIC, IN_PLACE, Op
from bytewarp.tracer.decode.steps import Step

Handler = Callable[[Frame, Step], None]

_NONE = Constant(None)
_CONVERSIONS = ("", "s", "r", "a")
_OPERATORS = {symbol: name for name, symbol in (ARITHMETIC | IN_PLACE).items()}
_FUNCTION_PARTS = {1: 0, 2: 1, 8: 2}
"""Which argument of FUNCTION each of CPython's flags stands for. The other flags are annotations."""

_GLOBAL_WAY_OUT = "globals are constants in a kernel; write to an array that the kernel takes as an argument"
_CLASS = ("a class definition inside a kernel", "define the class outside; a kernel can build and use its instances")
_SET = ("a set that is built piece by piece", "use a tuple or a list comprehension")
_GENERIC = ("a type parameter or `type` statement inside a kernel", "define it outside the kernel")
_TEMPLATE = ("a template string", "use an f-string")
_REFUSALS = {
    "TRY": ("a `try` statement", "a kernel cannot catch exceptions; test for the condition with `if`"),
    "STORE_GLOBAL": ("an assignment to a global variable", _GLOBAL_WAY_OUT),
    "DELETE_GLOBAL": ("`del` on a global variable", _GLOBAL_WAY_OUT),
    "DELETE_ATTR": ("`del` on an attribute", "an object keeps its fields in a kernel; assign another value instead"),
    "LOAD_BUILD_CLASS": _CLASS,
    "SET_ADD": _SET,
    **dict.fromkeys(("BUILD_INTERPOLATION", "BUILD_TEMPLATE"), _TEMPLATE),
    **dict.fromkeys(
        ("LOAD_NAME", "STORE_NAME", "DELETE_NAME", "LOAD_LOCALS", "SETUP_ANNOTATIONS"),
        ("the body of a module or class", "put the code in a function"),
    ),
    **dict.fromkeys(
        (
            f"INTRINSIC_{name}"
            for name in ("TYPEVAR", "TYPEVAR_WITH_BOUND", "TYPEVAR_WITH_CONSTRAINTS", "PARAMSPEC", "TYPEVARTUPLE")
        ),
        _GENERIC,
    ),
    "INTRINSIC_TYPEALIAS": _GENERIC,
}


def interpret(frame: Frame, step: Step) -> None:
    """Apply one step to the frame."""
    handler = _HANDLERS.get(step.name)
    if handler is None:
        unknown = (f"the construct that CPython compiles to {step.name}", "write this line in another way")
        raise Refusal(*_REFUSALS.get(step.name, unknown))
    handler(frame, step)


def _operator(name: str, count: int) -> Handler:
    return lambda frame, step: frame.push(Op.OPERATOR, frame.pop(count), name)


def _collection(op: Op, slots_per_item: int = 1) -> Handler:
    return lambda frame, step: frame.push(op, frame.pop(slots_per_item * step.argument))


def _inspection(op: Op, count: int = 1) -> Handler:
    """The operands stay on the stack."""
    return lambda frame, step: frame.push(op, frame.stack[-count:])


def _discard(frame: Frame, step: Step) -> None:
    frame.pop(-step.effect)


def _swap(frame: Frame, step: Step) -> None:
    stack = frame.stack
    stack[-1], stack[-step.argument] = stack[-step.argument], stack[-1]


def _save_variable(frame: Frame, step: Step) -> None:
    frame.push(Op.MOVE, [step.argument])
    frame.emit(Op.CLEAR, (step.argument,))


def _delete_variable(frame: Frame, step: Step) -> None:
    frame.compute(Op.LOAD, [step.argument], step.argument)
    frame.emit(Op.CLEAR, (step.argument,))


def _delete_cell(frame: Frame, step: Step) -> None:
    frame.compute(Op.LOAD_CELL, [step.argument], step.argument)
    frame.emit(Op.STORE_CELL, (), [step.argument, frame.compute(Op.CLEAR)], step.argument)


def _binary(frame: Frame, step: Step) -> None:
    if step.argument == "[]":
        frame.push(Op.ITEM, frame.pop(2))
    else:
        frame.push(Op.OPERATOR, frame.pop(2), _OPERATORS[step.argument])


def _identity(frame: Frame, step: Step) -> None:
    operands = frame.pop(2)
    if Marker.SHORTCUT in operands:
        # Always take the ordinary call, which is all that earlier versions emit.
        frame.stack.append(Constant(bool(step.argument)))
    else:
        frame.push(Op.OPERATOR, operands, "is_not" if step.argument else "is_")


def _contains(frame: Frame, step: Step) -> None:
    frame.push(Op.OPERATOR, frame.pop(2)[::-1], "contains")
    if step.argument:
        frame.push(Op.OPERATOR, frame.pop(1), "not_")


def _pop_tested(frame: Frame) -> Slot:
    """Pop a value whose truth is about to be tested. From 3.13 on CPython converts it first, which adds nothing."""
    slot = frame.stack.pop()
    last = frame.last_result(slot)
    if last is not None and last.op is Op.OPERATOR and last.data == "truth":
        return frame.producer.pop().arguments[0]
    return slot


def _branch(frame: Frame, step: Step) -> None:
    condition = _pop_tested(frame)
    if isinstance(condition, Constant):
        frame.finish(Op.JUMP, ways_out=[0 if condition.value else 1])
    else:
        frame.finish(Op.BRANCH, [condition], ways_out=[0, 1])


def _slice(frame: Frame, count: int) -> str:
    return frame.compute(Op.SLICE, frame.pop(count) + [_NONE] * (3 - count))


def _load_slice(frame: Frame, step: Step) -> None:
    index = _slice(frame, 2)
    frame.push(Op.ITEM, [frame.stack.pop(), index])


def _store_item(frame: Frame, index: Slot) -> None:
    value, owner = frame.pop(2)
    frame.emit(Op.SET_ITEM, (), [owner, index, value])


def _super_attribute(frame: Frame, step: Step) -> None:
    frame.push(Op.ATTRIBUTE, [frame.compute(Op.CALL, frame.pop(3), ())], step.argument)


def _enter(frame: Frame, step: Step) -> None:
    manager = frame.pop(1)
    frame.push(Op.SPECIAL, manager, "__exit__")
    frame.push(Op.CALL, [frame.compute(Op.SPECIAL, manager, "__enter__")], ())


def _special(frame: Frame, step: Step) -> None:
    frame.push(Op.SPECIAL, frame.pop(1), step.argument)
    frame.stack.append(Marker.NULL)


def _values(slots: Sequence[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot is not Marker.NULL]


def _call(frame: Frame, step: Step) -> None:
    keywords = frame.pop_constant() if step.name == "CALL_KW" else ()
    operands = _values(frame.pop(step.argument + 2))
    if operands[0] is Marker.ASSERTION_RAISER:
        frame.finish(Op.RAISE, [frame.compute(Op.CALL, [Constant(AssertionError), operands[-1]], ())])
    else:
        frame.push(Op.CALL, operands, keywords)


def _function(frame: Frame, step: Step) -> None:
    code = frame.pop_constant()
    parts: list[Slot] = [_NONE] * 3
    for flag in (8, 4, 2, 1):
        if (step.argument or 0) & flag:
            part = frame.stack.pop()
            if flag in _FUNCTION_PARTS:
                parts[_FUNCTION_PARTS[flag]] = part
    frame.push(Op.FUNCTION, parts, code)


def _function_part(frame: Frame, step: Step) -> None:
    part, function = frame.pop(2)
    if step.argument in _FUNCTION_PARTS:
        made = frame.last_result(function)
        if made is None or made.op is not Op.FUNCTION:
            raise TypeError("a function is completed away from where it is made")
        frame.producer.pop()
        parts: list[Slot] = list(made.arguments)
        parts[_FUNCTION_PARTS[step.argument]] = part
        frame.emit(Op.FUNCTION, made.targets, parts, made.data)
    frame.stack.append(function)


def _constant_key_dict(frame: Frame, step: Step) -> None:
    keys = frame.pop_constant()
    pairs = zip(map(Constant, keys), frame.pop(step.argument), strict=True)
    frame.push(Op.DICT, [slot for pair in pairs for slot in pair])


def _grow(op: Op, count: int, data: bool | None = None) -> Handler:
    """Add the top `count` slots to a container further down. Loops that began since are a comprehension's."""

    def handler(frame: Frame, step: Step) -> None:
        operands = frame.pop(count)
        depth = len(frame.stack) - step.argument
        for slot in frame.stack[depth + 1 :]:
            if isinstance(slot, str) and slot in frame.loop_headers:
                frame.loop_headers[slot].appends = True
        frame.emit(op, (), [frame.stack[depth], *operands], data)

    return handler


def _update_set(frame: Frame, step: Step) -> None:
    """CPython builds a literal of three or more constants by updating an empty set."""
    target, items = frame.pop(2)
    made = frame.last_result(target)
    is_literal = isinstance(items, Constant) and type(items.value) is frozenset
    if made is None or made.op is not Op.SET or made.arguments or not is_literal:
        raise Refusal(*_SET)
    frame.producer.pop()
    frame.push(Op.CALL, [Constant(set), items], ())  # Adding the items one by one could give another order.


def _unpack(frame: Frame, count: int, starred: int | None) -> None:
    targets = tuple(frame.temporary() for _ in range(count))
    frame.emit(Op.UNPACK, targets, frame.pop(1), starred)
    frame.stack.extend(reversed(targets))


def _unpack_starred(frame: Frame, step: Step) -> None:
    after, before = divmod(step.argument, 256)
    _unpack(frame, before + 1 + after, before)


def _format(frame: Frame, has_spec: bool, conversion: int = 0) -> None:
    spec = frame.stack.pop() if has_spec else Constant("")
    frame.push(Op.FORMAT, [frame.stack.pop(), spec], _CONVERSIONS[conversion])


def _format_converted(frame: Frame, step: Step) -> None:
    """From 3.13 on the conversion is a step of its own. Fold it in, unless the spec was computed in between."""
    spec = frame.stack.pop() if step.name == "FORMAT_WITH_SPEC" else Constant("")
    value = frame.stack.pop()
    made = frame.last_result(value)
    if made is not None and made.op is Op.FORMAT and made.data and made.position == frame.position:
        frame.producer.pop()
        frame.push(Op.FORMAT, [made.arguments[0], spec], made.data)
    else:
        frame.push(Op.FORMAT, [value, spec], "")


def _iterate(frame: Frame, step: Step) -> None:
    frame.push(Op.ITERATE, frame.pop(1))
    frame.stack.extend([Marker.NULL] * step.effect)  # From 3.15 on, an index sits above the iterator.


def _next(frame: Frame, step: Step) -> None:
    depth = len(frame.stack)
    if step.name == "SEND":
        frame.stack.pop()
    iterator = _values(frame.stack)[-1]
    frame.loop_headers[iterator] = frame.draft
    item = frame.compute(Op.NEXT, [iterator])
    exhausted: list[Slot] = [Marker.NULL if slot is iterator else slot for slot in frame.stack]
    exhausted = [*exhausted, Marker.NULL][: depth + step.argument]
    if step.name == "SEND":
        exhausted[-1] = Marker.DELEGATED_RESULT
    frame.exits = [(0, [*frame.stack, item]), (1, exhausted)]


def _end_send(frame: Frame, step: Step) -> None:
    frame.stack.append(frame.pop(1 - step.effect)[-1])


def _yield(frame: Frame, step: Step) -> None:
    frame.finish(Op.YIELD, frame.pop(1), ways_out=[0])
    frame.stack.append(_NONE)


def _raise(frame: Frame, step: Step) -> None:
    if not step.argument:
        raise Refusal("a bare `raise`", "name the exception to raise")
    frame.finish(Op.RAISE, frame.pop(step.argument)[:1])


def _raise_from(frame: Frame, step: Step) -> None:
    frame.finish(Op.RAISE, [frame.compute(Op.CHAIN, frame.pop(2))])


def _enter_try(frame: Frame, step: Step) -> None:
    depth = step.successors[1].argument[0]
    if len(frame.stack) < depth:
        raise IndexError("the stack is too shallow for a handler")
    frame.emit(Op.TRY, ())
    kept, first = frame.stack[:depth], step.successors[1].successors[0]
    first = first.successors[0] if first.name == "ENTER_TRY" else first
    if (first.name, first.argument) == ("SWAP", 2) and first.successors[0].name == "POP_TOP":
        kept[-1] = Marker.NULL  # A comprehension's handler drops this slot, which is its iterator and then its result.
    frame.exits = [(0, frame.stack), (1, kept)]


def _catch(frame: Frame, step: Step) -> None:
    _, has_offset, handler = step.argument
    frame.stack.extend([Marker.NULL] * has_offset)
    frame.push(Op.CAUGHT, (), handler)


def _begin_handling(frame: Frame, step: Step) -> None:
    frame.stack.insert(-1, frame.compute(Op.HANDLE, frame.stack[-1:]))


def _end_handling(frame: Frame, step: Step) -> None:
    frame.compute(Op.HANDLE, frame.pop(1))


def _exit_with_exception(frame: Frame, step: Step) -> None:
    """Above `__exit__` lie an offset, the exception that was being handled before, and the new one."""
    leave, error = _values(frame.stack[:-3])[-1], frame.stack[-1]
    kind = frame.compute(Op.CALL, [Constant(type), error], ())
    frame.push(Op.CALL, [leave, kind, error, frame.compute(Op.ATTRIBUTE, [error], "__traceback__")], ())


_HANDLERS: dict[str, Handler] = {
    # The stack.
    "NOP": _discard,
    "POP_TOP": _discard,
    "POP_ITER": _discard,
    "END_FOR": _discard,
    "SWAP": _swap,
    "COPY": lambda frame, step: frame.stack.append(frame.stack[-step.argument]),
    "PUSH_NULL": lambda frame, step: frame.stack.append(Marker.NULL),
    "LOAD_CONST": lambda frame, step: frame.stack.append(Constant(step.argument)),
    "LOAD_SHORTCUT": lambda frame, step: frame.stack.append(Marker.SHORTCUT),
    # Twice, because a NULL may or may not follow it, and a call takes two slots beside its arguments.
    "LOAD_ASSERTION_RAISER": lambda frame, step: frame.stack.extend([Marker.ASSERTION_RAISER] * 2),
    # Variables.
    "LOAD_FAST": lambda frame, step: frame.push(Op.LOAD, [step.argument], step.argument),
    "STORE_FAST": lambda frame, step: frame.assign(step.argument, frame.stack.pop()),
    "DELETE_FAST": _delete_variable,
    "LOAD_FAST_AND_CLEAR": _save_variable,
    "LOAD_GLOBAL": lambda frame, step: frame.push(Op.GLOBAL, (), step.argument),
    "MAKE_CELL": lambda frame, step: frame.emit(Op.NEW_CELL, (step.argument,), [step.argument]),
    "LOAD_DEREF": lambda frame, step: frame.push(Op.LOAD_CELL, [step.argument], step.argument),
    "STORE_DEREF": lambda frame, step: frame.emit(Op.STORE_CELL, (), [step.argument, *frame.pop(1)], step.argument),
    "DELETE_DEREF": _delete_cell,
    "IMPORT_NAME": lambda frame, step: frame.push(Op.IMPORT, frame.pop(2), step.argument),
    "IMPORT_FROM": lambda frame, step: frame.push(Op.ATTRIBUTE, frame.stack[-1:], step.argument),
    # Operators.
    "BINARY_OP": _binary,
    "COMPARE_OP": lambda frame, step: frame.push(Op.OPERATOR, frame.pop(2), step.argument),
    "IS_OP": _identity,
    "IS_NONE": lambda frame, step: frame.push(Op.OPERATOR, [frame.stack.pop(), _NONE], "is_"),
    "CONTAINS_OP": _contains,
    "TO_BOOL": _operator("truth", 1),
    "UNARY_NOT": lambda frame, step: frame.push(Op.OPERATOR, [_pop_tested(frame)], "not_"),
    "UNARY_NEGATIVE": _operator("neg", 1),
    "UNARY_INVERT": _operator("invert", 1),
    "UNARY_POSITIVE": _operator("pos", 1),
    "INTRINSIC_UNARY_POSITIVE": _operator("pos", 1),
    # Attributes and items.
    "LOAD_ATTR": lambda frame, step: frame.push(Op.ATTRIBUTE, frame.pop(1), step.argument),
    "STORE_ATTR": lambda frame, step: frame.emit(Op.SET_ATTRIBUTE, (), frame.pop(2)[::-1], step.argument),
    "LOAD_SUPER_ATTR": _super_attribute,
    "LOAD_SPECIAL": _special,
    "BEFORE_WITH": _enter,
    "BINARY_SUBSCR": lambda frame, step: frame.push(Op.ITEM, frame.pop(2)),
    "STORE_SUBSCR": lambda frame, step: _store_item(frame, frame.stack.pop()),
    "DELETE_SUBSCR": lambda frame, step: frame.emit(Op.DELETE_ITEM, (), frame.pop(2)),
    "BUILD_SLICE": lambda frame, step: frame.stack.append(_slice(frame, step.argument)),
    "BINARY_SLICE": _load_slice,
    "STORE_SLICE": lambda frame, step: _store_item(frame, _slice(frame, 2)),
    # Functions.
    "CALL": _call,
    "CALL_KW": _call,
    "CALL_FUNCTION_EX": lambda frame, step: frame.push(Op.CALL_UNPACKED, _values(frame.pop(1 - step.effect))),
    "MAKE_FUNCTION": _function,
    "SET_FUNCTION_ATTRIBUTE": _function_part,
    # Containers and strings.
    "BUILD_TUPLE": _collection(Op.TUPLE),
    "BUILD_LIST": _collection(Op.LIST),
    "BUILD_SET": _collection(Op.SET),
    "BUILD_MAP": _collection(Op.DICT, 2),
    "BUILD_STRING": _collection(Op.CONCATENATE),
    "BUILD_CONST_KEY_MAP": _constant_key_dict,
    "LIST_APPEND": _grow(Op.APPEND, 1),
    "LIST_EXTEND": _grow(Op.EXTEND, 1),
    "MAP_ADD": _grow(Op.SET_ITEM, 2),
    "DICT_UPDATE": _grow(Op.UPDATE, 1, False),
    "DICT_MERGE": _grow(Op.UPDATE, 1, True),
    "SET_UPDATE": _update_set,
    "LIST_TO_TUPLE": lambda frame, step: frame.push(Op.TO_TUPLE, frame.pop(1)),
    "INTRINSIC_LIST_TO_TUPLE": lambda frame, step: frame.push(Op.TO_TUPLE, frame.pop(1)),
    "UNPACK_SEQUENCE": lambda frame, step: _unpack(frame, step.argument, None),
    "UNPACK_EX": _unpack_starred,
    "FORMAT_VALUE": lambda frame, step: _format(frame, bool(step.argument & 4), step.argument & 3),
    "CONVERT_VALUE": lambda frame, step: _format(frame, False, step.argument),
    "FORMAT_SIMPLE": _format_converted,
    "FORMAT_WITH_SPEC": _format_converted,
    # Patterns.
    "GET_LEN": _inspection(Op.LENGTH),
    "MATCH_SEQUENCE": _inspection(Op.IS_SEQUENCE),
    "MATCH_MAPPING": _inspection(Op.IS_MAPPING),
    "MATCH_KEYS": _inspection(Op.MATCH_KEYS, 2),
    "MATCH_CLASS": lambda frame, step: frame.push(Op.MATCH_CLASS, frame.pop(3), step.argument),
    # Control.
    "BRANCH": _branch,
    "GET_ITER": _iterate,
    "GET_YIELD_FROM_ITER": _iterate,
    "FOR_ITER": _next,
    "SEND": _next,
    "END_SEND": _end_send,
    "RETURN_GENERATOR": lambda frame, step: frame.stack.append(Marker.NULL),
    "YIELD_VALUE": _yield,
    "RETURN_VALUE": lambda frame, step: frame.finish(Op.RETURN, frame.pop(1)),
    "RAISE_VARARGS": _raise,
    # Exceptions, in a graph for the host.
    "ENTER_TRY": _enter_try,
    "CATCH": _catch,
    "PUSH_EXC_INFO": _begin_handling,
    "POP_EXCEPT": _end_handling,
    "CHECK_EXC_MATCH": lambda frame, step: frame.push(Op.CATCHES, [frame.stack[-2], *frame.pop(1)]),
    "WITH_EXCEPT_START": _exit_with_exception,
    "RERAISE": lambda frame, step: frame.finish(Op.RERAISE, frame.pop(1)),
    "RAISE_AGAIN": lambda frame, step: frame.finish(Op.RERAISE),
    "RAISE_FROM": _raise_from,
}
