"""Runs a decoded program as plain Python, and checks the promises of `Program` on the way."""

import builtins
import inspect
import operator
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType

from bytewarp.tracer.decode import Op, decode

UNBOUND = object()
TERMINATORS = {Op.JUMP: 1, Op.BRANCH: 2, Op.NEXT: 2, Op.RETURN: 0, Op.YIELD: 1, Op.RAISE: 0, Op.UNSUPPORTED: 0}


class Unsupported(Exception):
    pass


def instructions(program, op):
    return [each for block in program.blocks for each in block.instructions if each.op is op]


def check_structure(program):
    assert 0 not in program.loops
    assert not any(register.startswith("$") for register in program.blocks[0].live)
    for index, block in enumerate(program.blocks):
        *body, last = block.instructions
        assert len(block.successors) == TERMINATORS[last.op]
        assert not any(each.op in TERMINATORS for each in body)
        if last.op is Op.NEXT:
            assert not body
            assert not index < block.successors[1] < program.loops[index].end
        for successor in block.successors:
            assert successor > index or index < program.loops[successor].end
    for header, loop in program.loops.items():
        assert loop.header == header
        for block in program.blocks[:header] + program.blocks[loop.end :]:
            assert not any(header < successor < loop.end for successor in block.successors)
        assert all(other.end <= loop.end for other in program.loops.values() if header < other.header < loop.end)


def run(function, /, *arguments, **keywords):
    """Call a function through its program. So are the functions of the same file that it calls."""
    program = decode(function.__code__)
    check_structure(program)
    code = function.__code__
    if code.co_varnames[:1] == (".0",):
        registers = {".0": arguments[0]}
    else:
        bound = inspect.signature(function).bind(*arguments, **keywords)
        bound.apply_defaults()
        registers = dict(bound.arguments)
    registers.update(zip(code.co_freevars, function.__closure__ or (), strict=True))
    execution = Execution(function, registers).run(program)
    if program.is_generator:
        return execution
    try:
        next(execution)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a plain function yielded")


def match_class(count, subject, cls, names):
    if not isinstance(subject, cls):
        return None
    if count and cls in (int, float, str, tuple):
        return (subject,)
    return tuple(getattr(subject, name) for name in (*getattr(cls, "__match_args__", ())[:count], *names))


def unpack(count, starred, iterable):
    items = list(iterable)
    if starred is not None and len(items) >= count - 1:
        end = len(items) - (count - 1 - starred)
        items[starred:end] = [items[starred:end]]
    if len(items) != count:
        raise ValueError("wrong number of values")
    return items


def store_cell(name, cell, value):
    if value is UNBOUND:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def load(name, value):
    if value is UNBOUND:
        raise UnboundLocalError(name)
    return value


def load_cell(name, cell):
    if cell == CellType():
        raise NameError(name)
    return cell.cell_contents


def update(refuse_duplicates, target, mapping):
    if refuse_duplicates and target.keys() & mapping.keys():
        raise TypeError("repeated keyword")
    target.update(mapping)


def plain(function):
    return lambda data, *arguments: function(*arguments)


OPERATIONS = {
    Op.CONSTANT: lambda value: value,
    Op.MOVE: lambda data, value: value,
    Op.LOAD: load,
    Op.CLEAR: lambda data: UNBOUND,
    Op.NEW_CELL: lambda data, value: CellType() if value is UNBOUND else CellType(value),
    Op.LOAD_CELL: load_cell,
    Op.STORE_CELL: store_cell,
    Op.ATTRIBUTE: lambda name, owner: getattr(owner, name),
    Op.SPECIAL: lambda name, owner: getattr(type(owner), name).__get__(owner),
    Op.SET_ATTRIBUTE: lambda name, owner, value: setattr(owner, name, value),
    Op.ITEM: plain(operator.getitem),
    Op.SET_ITEM: plain(operator.setitem),
    Op.DELETE_ITEM: plain(operator.delitem),
    Op.OPERATOR: lambda name, *operands: getattr(operator, name)(*operands),
    Op.TUPLE: lambda data, *items: items,
    Op.LIST: lambda data, *items: list(items),
    Op.SET: lambda data, *items: set(items),
    Op.DICT: lambda data, *items: dict(zip(items[::2], items[1::2], strict=True)),
    Op.SLICE: plain(slice),
    Op.APPEND: plain(list.append),
    Op.EXTEND: plain(list.extend),
    Op.UPDATE: update,
    Op.TO_TUPLE: plain(tuple),
    Op.FORMAT: lambda conversion, value, spec: format(
        {"s": str, "r": repr, "a": ascii}[conversion](value) if conversion else value, spec
    ),
    Op.CONCATENATE: lambda data, *strings: "".join(strings),
    Op.ITERATE: plain(iter),
    Op.LENGTH: plain(len),
    Op.IS_SEQUENCE: lambda data, subject: isinstance(subject, Sequence) and not isinstance(subject, str),
    Op.IS_MAPPING: lambda data, subject: isinstance(subject, Mapping),
    Op.MATCH_KEYS: lambda data, subject, keys: tuple(map(subject.get, keys)) if subject.keys() >= set(keys) else None,
    Op.MATCH_CLASS: match_class,
    Op.IMPORT: lambda name, level, names: __import__(name, fromlist=names, level=level),
}


class Execution:
    def __init__(self, function, registers):
        self.function = function
        self.registers = registers
        self.operations = OPERATIONS | {
            Op.GLOBAL: lambda name: function.__globals__.get(name, getattr(builtins, name, None)),
            Op.CALL: self.call_with_names,
            Op.CALL_UNPACKED: lambda data, callee, arguments, keywords=(): self.call(callee, arguments, dict(keywords)),
            Op.FUNCTION: self.make_function,
        }

    def call_with_names(self, names, callee, *arguments):
        split = len(arguments) - len(names)
        return self.call(callee, arguments[:split], dict(zip(names, arguments[split:], strict=True)))

    def call(self, callee, arguments, keywords):
        code = self.function.__code__
        if callee is super and not arguments:
            return super(self.registers["__class__"].cell_contents, self.registers[code.co_varnames[0]])
        if inspect.ismethod(callee):
            callee, arguments = callee.__func__, (callee.__self__, *arguments)
        if isinstance(callee, FunctionType) and callee.__code__.co_filename == code.co_filename:
            return run(callee, *arguments, **keywords)
        return callee(*arguments, **keywords)

    def make_function(self, code, defaults, keyword_defaults, cells):
        function = FunctionType(code, self.function.__globals__, None, defaults, cells)
        function.__kwdefaults__ = keyword_defaults
        return function

    def run(self, program):
        index = 0
        while True:
            block = program.blocks[index]
            # Forgetting all that is not live turns a gap in the liveness into a wrong result.
            self.registers = registers = {name: value for name, value in self.registers.items() if name in block.live}
            way_out = 0
            for op, targets, names, data, _ in block.instructions:
                arguments = [registers.get(name, UNBOUND) for name in names]
                assert all(set(targets) <= loop.assigned for loop in program.loops.values() if _holds(loop, index))
                if op is Op.RETURN:
                    return arguments[0]
                if op is Op.RAISE:
                    raise arguments[0]
                if op is Op.UNSUPPORTED:
                    raise Unsupported(*data)
                if op is Op.YIELD:
                    yield arguments[0]
                elif op is Op.BRANCH:
                    way_out = 0 if arguments[0] else 1
                elif op is Op.NEXT:
                    item = next(arguments[0], UNBOUND)
                    way_out = int(item is UNBOUND)
                    if not way_out:
                        registers[targets[0]] = item
                elif op is Op.UNPACK:
                    registers.update(zip(targets, unpack(len(targets), data, *arguments), strict=True))
                elif op is not Op.JUMP:
                    registers.update(dict.fromkeys(targets, self.operations[op](data, *arguments)))
            index = block.successors[way_out]


def _holds(loop, index):
    return loop.header <= index < loop.end
