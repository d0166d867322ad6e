"""Random integer programs in the MIR, and an interpreter that is strict about what the MIR leaves undefined."""

import operator
import random

from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Block, Constant, Edge, Function, Module, Operation, Parameter, Value
from bytewarp.tracer.types import BOOL, GLOBAL, I32, I64, U8, U32, U64

NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 31, 32, 255, -1, -1, -2, 2**31 - 1, 2**31, -(2**31), 2**32 - 1, 2**63 - 1]
POISON = object()


def wrap(type, value):
    return bool(value & 1) if type is BOOL else (value - type.minimum) % 2**type.bits + type.minimum


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    **{ops.ADD: operator.add, ops.SUBTRACT: operator.sub, ops.MULTIPLY: operator.mul},
    **{ops.AND: operator.and_, ops.OR: operator.or_, ops.XOR: operator.xor, ops.MINIMUM: min, ops.MAXIMUM: max},
    **{ops.EQUAL: operator.eq, ops.NOT_EQUAL: operator.ne, ops.LESS: operator.lt, ops.LESS_EQUAL: operator.le},
    **{ops.SHIFT_LEFT: operator.lshift, ops.SHIFT_RIGHT: operator.rshift, ops.CONVERT: int, ops.OFFSET: operator.add},
    **{ops.DIVIDE: truncated, ops.REMAINDER: lambda a, b: a - b * truncated(a, b)},
}


def evaluate(operation, operands):
    opcode, type = operation.opcode, operation.result.type
    if opcode is ops.SELECT:
        return POISON if operands[0] is POISON else operands[2 - operands[0]]
    if POISON in operands:
        return POISON
    if opcode in (ops.SHIFT_LEFT, ops.SHIFT_RIGHT) and not 0 <= operands[1] < type.bits:
        return POISON
    if opcode in (ops.DIVIDE, ops.REMAINDER):
        assert wrap(type, truncated(*operands)) == truncated(*operands)
    exact = MEANINGS[opcode](*operands)
    return POISON if operation.attributes.get("exact") and wrap(type, exact) != exact else wrap(type, exact)


def interpret(module, arguments, most=60):
    """Return the first things that a program prints, and then the check that ends it."""
    block, values, seen = module.kernel.blocks[0], {}, []
    while len(seen) < most:
        values.update(zip(block.parameters, arguments, strict=True))
        for operation in block.operations:
            operands = [it.value if isinstance(it, Constant) else values[it] for it in operation.operands]
            if operation.opcode is ops.LOAD:
                assert POISON not in operands
                values[operation.result] = operands[0] % 7
                continue
            if operation.results:
                values[operation.result] = evaluate(operation, operands)
                continue
            assert POISON not in operands
            if operation.opcode is ops.PRINT:
                seen.append(operands)
            elif operation.opcode is ops.RETURN or operation.opcode is ops.CHECK and not operands[0]:
                return [*seen, operation.attributes.get("message"), operands[1:]][:most]
            elif operation.edges:
                edge = operation.edges[bool(operands and not operands[0])]
                block, arguments = (
                    edge.target,
                    [it.value if isinstance(it, Constant) else values[it] for it in edge.arguments],
                )
    return seen[:most]


class Generator:
    """Writes what the tracer would: structured control flow over a few variables, all passed along every edge."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        facts = [Parameter("n", I32, nonnegative=True), Parameter("m", I32, nonnegative=True), Parameter("s", I32)]
        facts += [Parameter("w", I64), Parameter("b", U8)]
        self.block = Block([Value(fact.type) for fact in facts])
        self.blocks = [self.block]
        self.variables = [self.emit(ops.CONVERT, value, type=I64) for value in self.block.parameters]
        self.statements(3)
        self.end(ops.RETURN)
        function = Function("random", self.blocks)
        self.module = Module(function, facts, {"random": function})

    def arguments(self):
        def number():
            return self.random.choice(NUMBERS) + self.random.choice([0, 0, 1, -1])

        return [number() % 2**31, number() % 2**31, wrap(I32, number()), wrap(I64, number()), number() % 256]

    def emit(self, opcode, *operands, type=None, **attributes):
        type = type or (BOOL if opcode in ops.COMPARISONS else operands[-1].type)
        self.block.operations.append(Operation(opcode, list(operands), [Value(type)], attributes))
        return self.block.operations[-1].result

    def effect(self, opcode, *operands):
        attributes = {"message": str(self.random.random()), "exception": "ValueError"}
        self.block.operations.append(Operation(opcode, list(operands), [], attributes))

    def end(self, opcode, operands=(), targets=()):
        edges = tuple(Edge(target, list(self.variables)) for target in targets)
        self.block.operations.append(Operation(opcode, list(operands), edges=edges))

    def new_block(self):
        self.blocks.append(Block([Value(I64) for _ in self.variables]))
        return self.blocks[-1]

    def start(self, block):
        self.block, self.variables = block, list(block.parameters)

    def constant(self, small=False):
        return Constant(I64, self.random.choice(NUMBERS[:15] if small or self.random.random() < 0.7 else NUMBERS))

    def number(self, depth=2):
        choice, kind = self.random.choice, self.random.random()
        if not depth or kind < 0.4:
            return choice(self.variables) if self.random.random() < 0.7 else self.constant()
        left, right = self.number(depth - 1), self.number(depth - 1)
        if kind < 0.7:
            return self.emit(choice([ops.ADD, ops.ADD, ops.SUBTRACT, ops.MULTIPLY]), left, right)
        if kind < 0.8:
            return self.emit(choice([ops.AND, ops.OR, ops.XOR, ops.MINIMUM, ops.MAXIMUM]), left, right)
        if kind < 0.85:
            count = choice(
                [self.emit(ops.AND, right, Constant(I64, choice([3, 63]))), Constant(I64, choice([1, 5, 32]))]
            )
            return self.emit(choice([ops.SHIFT_LEFT, ops.SHIFT_RIGHT]), left, count)
        if kind < 0.9:
            return self.emit(choice([ops.DIVIDE, ops.REMAINDER]), left, self.emit(ops.MAXIMUM, right, Constant(I64, 1)))
        if kind < 0.95:
            return self.emit(ops.SELECT, self.condition(0), left, right)
        return self.emit(ops.CONVERT, self.emit(ops.CONVERT, left, type=choice([I32, U32, U8, U64])), type=I64)

    def condition(self, depth=1):
        choice, kind = self.random.choice, self.random.random()
        if depth and kind < 0.2:
            other = choice([self.condition(0), self.condition(0), Constant(BOOL, True)])
            return self.emit(choice([ops.AND, ops.OR, ops.XOR]), self.condition(0), other)
        operands = [self.number(depth), self.number(depth)]
        if kind > 0.85:
            operands = [self.emit(ops.CONVERT, operand, type=U64) for operand in operands]
        return self.emit(choice([ops.LESS, ops.LESS, ops.LESS_EQUAL, ops.EQUAL, ops.NOT_EQUAL]), *operands)

    def statements(self, depth):
        for _ in range(self.random.randint(1, 4)):
            kind = self.random.random()
            if depth and kind < 0.5:
                (self.loop if kind < 0.22 else self.choice)(depth - 1)
            elif kind < 0.55:
                for _ in range(self.random.randint(1, 3)):
                    self.effect(ops.CHECK, self.condition(), self.number(1))
            elif kind < 0.8:
                self.variables[self.random.randrange(5)] = self.number()
            else:
                address = self.emit(ops.OFFSET, Constant(GLOBAL, 0), self.number(), type=GLOBAL, scale=1)
                self.effect(ops.PRINT, self.number(), self.condition(), address)

    def choice(self, depth):
        ways, join = [self.new_block(), self.new_block()], self.new_block()
        self.end(ops.BRANCH, [self.condition()], ways)
        if self.random.random() < 0.4:
            self.start(ways[side := self.random.randrange(2)])
            ways[side] = self.new_block()
            self.end(ops.BRANCH, [self.condition()], ways)
        for way in ways:
            self.start(way)
            if self.random.random() < 0.8:
                self.statements(depth)
            self.end(ops.JUMP, targets=[join])
        self.start(join)

    def loop(self, depth):
        header, body, after = self.new_block(), self.new_block(), self.new_block()
        index, rising = self.random.randrange(5), self.random.random() < 0.7
        self.variables[index] = self.number(1)
        self.end(ops.JUMP, targets=[header])
        self.start(header)
        sides = [self.variables[index], self.number(1)]
        self.end(ops.BRANCH, [self.emit(ops.LESS, *(sides if rising else sides[::-1]))], [body, after])
        self.start(body)
        self.effect(ops.PRINT, self.variables[index], self.condition())
        if self.random.random() < 0.5:
            self.statements(depth)
        else:
            self.effect(ops.CHECK, self.emit(ops.LESS, self.variables[index], self.number(0)))
            address = self.emit(ops.OFFSET, Constant(GLOBAL, 0), self.variables[index], type=GLOBAL, scale=1)
            self.variables[index - 1] = self.emit(ops.LOAD, address, type=I64, alignment=8)
            if self.random.random() < 0.5:
                self.choice(0)
            self.effect(ops.CHECK, self.condition(), self.variables[index - 1])
        step = self.random.choice([Constant(I64, 1), Constant(I64, 32), self.number(0)])
        self.variables[index] = self.emit(ops.ADD if rising else ops.SUBTRACT, self.variables[index], step)
        self.end(ops.JUMP, targets=[header])
        self.start(after)
