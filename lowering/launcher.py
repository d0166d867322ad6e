"""The native launcher: a small interpreter, callable from Python, that runs launch plans with no Python frame.

It is a `METH_FASTCALL | METH_KEYWORDS` function whose `self` is the list `[context, plans, fallback]`. `context` is a
bytes object of the words that `Context` names. `plans` is a tuple of bytes objects, each a `HEADER`, the first values
of the registers, and `STEP`s. The plans are tried in turn, from the one that last ran. A plan *misses* if one of its
steps does, and if all miss, the call goes unchanged to `fallback`.

The interpreter knows nothing of kernels, and reaches every function through a word that it is given. So one piece of
code with no relocations serves all kernels, and can be loaded without LLVM.
"""

from __future__ import annotations

import enum
import struct
from typing import Any

HEADER = struct.Struct("=2q")
"""The bytes of the registers that have a first value, and of the temporaries, which are the registers below 0."""
STEP = struct.Struct("=8h")
"""The operation, then the registers `target`, `a`, `b`, `c`, `d` and `function`, then padding."""
FRAME_ALIGNMENT = 64
WIDE_ARGUMENTS = 12

# Where CPython keeps the parts of its objects.
TYPE_OFFSET = object.__basicsize__ - 8
SIZE_OFFSET = VALUE_OFFSET = object.__basicsize__
TUPLE_OFFSET = tuple.__basicsize__
BYTES_OFFSET = bytes.__basicsize__ - 1
_LIST_OFFSET = SIZE_OFFSET + 8


class Operation(enum.IntEnum):
    """What a step does. Numbers are signed 64-bit words."""

    EQUAL = 0
    """Miss unless a == b. The next three are !=, < and <=."""
    DIFFERENT = 1
    LESS = 2
    AT_MOST = 3
    LOAD = 4
    """target = the word at a + b"""
    STORE = 5
    """Replace the bits b of the word at byte c of the frame with those of a."""
    ADD = 6
    """target = a + b. This and the next two miss if they overflow."""
    SUBTRACT = 7
    MULTIPLY = 8
    AND = 9
    SHIFT = 10
    """target = a >> b"""
    DIVIDE = 11
    """target = a // b, for a positive b."""
    UNBOX = 12
    """target = the value of the Python integer a. Miss if it has none that fits."""
    CALL = 13
    """target = function(a, b, c, d)"""
    OBJECT = 14
    """As CALL, for a new reference, which is released at the end. Miss if it is NULL."""
    CALL_WIDE = 15
    """target = b(the `WIDE_ARGUMENTS` words at a)"""
    SKIP = 16
    """If a == b, skip as many steps as the field `target` says."""
    RETURN = 17
    """If b is 0, return a: a new reference, or NULL with an exception set."""


_MISSES_IF = {Operation.EQUAL: "!=", Operation.DIFFERENT: "==", Operation.LESS: ">=", Operation.AT_MOST: ">"}
_CHECKED = {
    Operation.ADD: "sadd_with_overflow",
    Operation.SUBTRACT: "ssub_with_overflow",
    Operation.MULTIPLY: "smul_with_overflow",
}


class Register(enum.IntEnum):
    """The registers that the launcher fills."""

    FRAME = 0
    ARGUMENTS = 1
    COUNT = 2
    KEYWORDS = 3


class Context(enum.IntEnum):
    """The words of `context`. All but the first two are functions of CPython's C API."""

    STATE = 0
    """The address of two words: how many calls the plans have taken, and the index of the plan to try first."""
    EXCEPTION = 1
    PyObject_Vectorcall = 2
    Py_IncRef = 3
    Py_DecRef = 4
    PyErr_Occurred = 5
    PyErr_ExceptionMatches = 6
    PyErr_Clear = 7
    PyLong_AsLongLong = 8


class _Function:
    """Builds a function in which every value is a 64-bit word. Python ints stand for constants."""

    def __init__(self, module: Any, name: str, count: int) -> None:
        from llvmlite import ir

        self.word, self.short, self._signature = ir.IntType(64), ir.IntType(16), ir.FunctionType
        self.function = ir.Function(module, ir.FunctionType(self.word, [self.word] * count), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def __call__(self, instruction: str, *operands: Any) -> Any:
        return getattr(self.builder, instruction)(*(self.word(it) if isinstance(it, int) else it for it in operands))

    def at(self, address: Any, offset: Any = 0) -> Any:
        return self("inttoptr", self("add", address, offset), self.word.as_pointer())

    def load(self, address: Any, offset: Any = 0) -> Any:
        return self.builder.load(self.at(address, offset), align=1)

    def store(self, value: Any, address: Any, offset: Any = 0) -> None:
        self("store", value, self.at(address, offset)).align = 1

    def call(self, address: Any, *arguments: Any) -> Any:
        callee = self("inttoptr", address, self._signature(self.word, [self.word] * len(arguments)).as_pointer())
        return self.builder.call(callee, arguments)

    def api(self, context: Any, function: Context, *arguments: Any) -> Any:
        return self.call(self.load(context, 8 * function), *arguments)

    def when(self, left: Any, comparison: str, right: Any) -> Any:
        return self.builder.if_then(self("icmp_signed", comparison, left, right))

    def variable(self, first: Any) -> Any:
        self("store", first, variable := self.builder.alloca(self.word))
        return variable

    def label(self) -> Any:
        """Continue in a new block, to which later code can jump back."""
        self("branch", block := self.function.append_basic_block())
        self.builder.position_at_end(block)
        return block


def _build_entry(f: _Function, run: Any) -> None:
    """Build the function that Python calls, which tries each plan with `run`."""
    holder, *call = f.function.args
    context, plans, fallback = (f.load(f.load(holder, _LIST_OFFSET), 8 * item) for item in range(3))
    context = f("add", context, BYTES_OFFSET)
    state = f.load(context, 8 * Context.STATE)
    index = f.variable(first := f.load(state, 8))
    f.api(context, Context.Py_IncRef, plans)
    attempt = f.label()
    plan = f("add", f.load(f("add", plans, TUPLE_OFFSET), f("mul", f("load", index), 8)), BYTES_OFFSET)
    with f.when(result := f("call", run, [plan, context, *call]), "!=", plan):
        f.store(f("add", f.load(state), 1), state)
        f.store(f("load", index), state, 8)
        f.api(context, Context.Py_DecRef, plans)
        f("ret", result)
    with f.when(f.api(context, Context.PyErr_Occurred), "!=", 0):
        ordinary = f.api(context, Context.PyErr_ExceptionMatches, f.load(context, 8 * Context.EXCEPTION))
        with f.when(f("and_", ordinary, 1), "==", 0):  # Such as KeyboardInterrupt.
            f.api(context, Context.Py_DecRef, plans)
            f("ret", 0)
        f.api(context, Context.PyErr_Clear)
    f("store", following := f("urem", f("add", f("load", index), 1), f.load(plans, SIZE_OFFSET)), index)
    with f.when(following, "!=", first):
        f("branch", attempt)
    f.api(context, Context.Py_DecRef, plans)
    f("ret", f.api(context, Context.PyObject_Vectorcall, fallback, *call))


def _build_interpreter(f: _Function) -> None:
    """Build the function that runs one plan. It returns the plan's own address for a miss."""
    plan, context, *call = f.function.args
    size, temporaries, values = f.load(plan), f.load(plan, 8), f("add", plan, HEADER.size)
    step, answer, copied, held = (f.variable(first) for first in (f("add", values, size), plan, 0, 0))
    objects, registers = (
        f.builder.alloca(f.word, f("lshr", it, 3)) for it in (temporaries, f("add", temporaries, size))
    )
    registers.align = FRAME_ALIGNMENT
    objects, frame = f("ptrtoint", objects, f.word), f("add", f("ptrtoint", registers, f.word), temporaries)
    copy = f.label()
    source, destination = (f("add", base, f("load", copied)) for base in (values, frame))
    for offset in range(0, FRAME_ALIGNMENT, 8):
        f.store(f.load(source, offset), destination, offset)
    f("store", f("add", f("load", copied), FRAME_ALIGNMENT), copied)
    with f.when(f("load", copied), "<", size):
        f("branch", copy)
    for register, value in zip(Register, (frame, *call), strict=True):
        f.store(value, frame, 8 * register)

    decode, release, current = f.label(), f.function.append_basic_block(), f("load", step)
    f("store", f("add", current, STEP.size), step)

    def field(position: int) -> Any:
        return f("sext", f("load", f("inttoptr", f("add", current, 2 * position), f.short.as_pointer())), f.word)

    def operand(position: int) -> Any:
        return f.load(frame, f("mul", field(position), 8))

    def end_if(left: Any, comparison: str, right: Any, result: Any = plan) -> None:
        with f.when(left, comparison, right):
            f("store", result, answer)
            f("branch", release)

    a, b = operand(2), operand(3)
    switch = f.builder.switch(field(0), release)
    for operation in Operation:
        switch.add_case(f.word(operation.value), block := f.function.append_basic_block())
        f.builder.position_at_end(block)
        result = None
        match operation:
            case _ if operation in _MISSES_IF:
                end_if(a, _MISSES_IF[operation], b)
            case _ if operation in _CHECKED:
                pair = f(_CHECKED[operation], a, b)
                end_if(f("zext", f.builder.extract_value(pair, 1), f.word), "!=", 0)
                result = f.builder.extract_value(pair, 0)
            case Operation.AND | Operation.SHIFT:
                result = f("and_" if operation is Operation.AND else "ashr", a, b)
            case Operation.DIVIDE:
                result = f("add", f("sdiv", a, b), f("ashr", f("srem", a, b), 63))
            case Operation.LOAD:
                result = f.load(a, b)
            case Operation.STORE:
                old = f.load(frame, offset := operand(4))
                f.store(f("xor", old, f("and_", f("xor", old, a), b)), frame, offset)
            case Operation.UNBOX:
                with f.when(result := f.api(context, Context.PyLong_AsLongLong, a), "==", -1):
                    end_if(f.api(context, Context.PyErr_Occurred), "!=", 0)
            case Operation.CALL:
                result = f.call(operand(6), a, b, operand(4), operand(5))
            case Operation.OBJECT:
                end_if(result := f.call(operand(6), a, b, operand(4), operand(5)), "==", 0)
                f.store(result, objects, f("load", held))
                f("store", f("add", f("load", held), 8), held)
            case Operation.CALL_WIDE:
                result = f.call(b, *(f.load(a, 8 * index) for index in range(WIDE_ARGUMENTS)))
            case Operation.SKIP:
                with f.when(a, "==", b):
                    f("store", f("add", f("load", step), f("mul", field(1), STEP.size)), step)
            case Operation.RETURN:
                end_if(b, "==", 0, a)
        if result is not None:
            f.store(result, frame, f("mul", field(1), 8))
        f("branch", decode)

    f.builder.position_at_end(release)
    with f.when(f("load", held), "!=", 0):
        f("store", last := f("sub", f("load", held), 8), held)
        f.api(context, Context.Py_DecRef, f.load(objects, last))
        f("branch", release)
    f("ret", f("load", answer))


def machine_code() -> bytes | None:
    """Compile the launcher for any processor of this kind. Return None if the code would need a linker."""
    import llvmlite.binding as llvm
    from llvmlite import ir

    from bytewarp.lowering.llvm import native

    module = ir.Module()
    entry, interpreter = _Function(module, "launch", 4), _Function(module, "run", 5)  # The entry point comes first.
    interpreter.function.linkage = "internal"
    interpreter.function.attributes.add("noinline")
    _build_entry(entry, interpreter.function)
    _build_interpreter(interpreter)
    # A jump table, or a call to memcpy, would need a relocation.
    source = str(module).replace(" noinline", ' noinline "no-jump-tables"="true" "no-builtins"')
    with native.LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
        native.optimise(parsed := native.parse(source), machine, 1)
        image = llvm.ObjectFileRef.from_data(machine.emit_object(parsed))
        sections = {section.name(): section.data() for section in image.sections()}
    return None if b".rela.text" in sections or b".rel.text" in sections else sections.get(b".text")
