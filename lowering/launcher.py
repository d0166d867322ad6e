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

HEADER = struct.Struct("=2q")
"""The number of registers that have a first value, and of temporaries, which are the registers below 0."""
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
    FINISH = 17
    """If the low 32 bits of a are 0, return the object b."""
    RETURN = 18
    """Return a: a new reference, or NULL with an exception set."""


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


def _load(name: str, base: str, index: int | str, kind: str = "ptr", unit: str = "i64") -> str:
    return f"%{name}.at = getelementptr {unit}, ptr %{base}, i64 {index}\n  %{name} = load {kind}, ptr %{name}.at"


def _field(name: str, position: int) -> str:
    return f"{_load(f'{name}.short', 'step', position, 'i16', 'i16')}\n  %{name}.field = sext i16 %{name}.short to i64"


def _operand(name: str, position: int) -> str:
    return f"{_field(name, position)}\n  {_load(name, 'frame', f'%{name}.field', 'i64')}"


def _set(register: Register, value: str) -> str:
    return f"%{register.name} = getelementptr i64, ptr %frame, i64 {register}\n  store {value}, ptr %{register.name}"


def _result(value: str) -> str:
    return f"store i64 %{value}, ptr %target\n  br label %next"


def _guard(operation: Operation, comparison: str) -> str:
    name = operation.name
    return (
        f"{name}:\n  %{name}.holds = icmp {comparison} i64 %a, %b\n  br i1 %{name}.holds, label %next, label %release"
    )


def _checked(operation: Operation, intrinsic: str) -> str:
    name = operation.name
    return f"""{name}:
  %{name}.pair = call {{i64, i1}} @llvm.{intrinsic}.with.overflow.i64(i64 %a, i64 %b)
  %{name}.value = extractvalue {{i64, i1}} %{name}.pair, 0
  %{name}.overflow = extractvalue {{i64, i1}} %{name}.pair, 1
  store i64 %{name}.value, ptr %target
  br i1 %{name}.overflow, label %release, label %next"""


def _entry() -> str:
    return f"""
define ptr @launch(ptr %self, ptr %arguments, i64 %count, ptr %keywords) nounwind {{
entry:
  {_load("items", "self", _LIST_OFFSET, unit="i8")}
  {_load("context.object", "items", 0)}
  {_load("plans", "items", 1)}
  {_load("fallback", "items", 2)}
  {_load("size", "plans", SIZE_OFFSET, "i64", "i8")}
  %context = getelementptr i8, ptr %context.object, i64 {BYTES_OFFSET}
  %plans.items = getelementptr i8, ptr %plans, i64 {TUPLE_OFFSET}
  {_load("state", "context", Context.STATE)}
  {_load("first", "state", 1, "i64")}
  {_load("retain", "context", Context.Py_IncRef)}
  {_load("release", "context", Context.Py_DecRef)}
  call void %retain(ptr %plans)
  br label %try
try:
  %index = phi i64 [%first, %entry], [%index.next, %next]
  {_load("plan.object", "plans.items", "%index")}
  %plan = getelementptr i8, ptr %plan.object, i64 {BYTES_OFFSET}
  %result = call ptr @run(ptr %plan, ptr %context, ptr %arguments, i64 %count, ptr %keywords)
  %missed = icmp eq ptr %result, %plan
  br i1 %missed, label %miss, label %hit
hit:
  %hits = load i64, ptr %state
  %hits.next = add i64 %hits, 1
  store i64 %hits.next, ptr %state
  store i64 %index, ptr %first.at
  call void %release(ptr %plans)
  ret ptr %result
miss:
  {_load("occurred", "context", Context.PyErr_Occurred)}
  %error = call ptr %occurred()
  %quiet = icmp eq ptr %error, null
  br i1 %quiet, label %next, label %sort
sort:
  {_load("matches", "context", Context.PyErr_ExceptionMatches)}
  {_load("exception", "context", Context.EXCEPTION)}
  %ordinary = call i32 %matches(ptr %exception)
  %interrupt = icmp eq i32 %ordinary, 0
  br i1 %interrupt, label %raise, label %forget
raise:
  call void %release(ptr %plans)
  ret ptr null
forget:
  {_load("clear", "context", Context.PyErr_Clear)}
  call void %clear()
  br label %next
next:
  %following = add i64 %index, 1
  %wraps = icmp eq i64 %following, %size
  %index.next = select i1 %wraps, i64 0, i64 %following
  %tried = icmp eq i64 %index.next, %first
  br i1 %tried, label %general, label %try
general:
  call void %release(ptr %plans)
  {_load("vectorcall", "context", Context.PyObject_Vectorcall)}
  %answer = call ptr %vectorcall(ptr %fallback, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %answer
}}"""


def _interpreter() -> str:
    """Return the function that runs one plan. It returns `plan` itself for a miss."""
    cases = " ".join(f"i64 {operation.value}, label %{operation.name}" for operation in Operation)
    wide = range(WIDE_ARGUMENTS)
    load_wide = "\n  ".join(_load(f"wide.{at}", "words", at, "i64") for at in wide)
    return f"""
define internal ptr @run(ptr %plan, ptr %context, ptr %arguments, i64 %count, ptr %keywords)
    nounwind noinline "no-jump-tables"="true" "no-builtins" {{
entry:
  %held = alloca i64
  store i64 0, ptr %held
  %answer = alloca ptr
  store ptr %plan, ptr %answer
  {_load("size", "plan", 0, "i64")}
  {_load("temporaries", "plan", 1, "i64")}
  %values = getelementptr i8, ptr %plan, i64 {HEADER.size}
  %first = getelementptr i64, ptr %values, i64 %size
  %total = add i64 %size, %temporaries
  %registers = alloca i64, i64 %total, align {FRAME_ALIGNMENT}
  %frame = getelementptr i64, ptr %registers, i64 %temporaries
  %objects = alloca i64, i64 %temporaries
  br label %copy
copy:
  %index = phi i64 [0, %entry], [%index.next, %copy]
  %from = getelementptr i64, ptr %values, i64 %index
  %to = getelementptr i64, ptr %frame, i64 %index
  %line = load <{FRAME_ALIGNMENT // 8} x i64>, ptr %from, align 1
  store <{FRAME_ALIGNMENT // 8} x i64> %line, ptr %to, align 16
  %index.next = add i64 %index, {FRAME_ALIGNMENT // 8}
  %more = icmp ult i64 %index.next, %size
  br i1 %more, label %copy, label %start
start:
  {_set(Register.FRAME, "ptr %frame")}
  {_set(Register.ARGUMENTS, "ptr %arguments")}
  {_set(Register.COUNT, "i64 %count")}
  {_set(Register.KEYWORDS, "ptr %keywords")}
  br label %decode
decode:
  %step = phi ptr [%first, %start], [%following, %next], [%beyond, %SKIP]
  {_field("operation", 0)}
  {_field("target", 1)}
  {_operand("a", 2)}
  {_operand("b", 3)}
  %target = getelementptr i64, ptr %frame, i64 %target.field
  %following = getelementptr i8, ptr %step, i64 {STEP.size}
  switch i64 %operation.field, label %RETURN [{cases}]
next:
  br label %decode
{_guard(Operation.EQUAL, "eq")}
{_guard(Operation.DIFFERENT, "ne")}
{_guard(Operation.LESS, "slt")}
{_guard(Operation.AT_MOST, "sle")}
{_checked(Operation.ADD, "sadd")}
{_checked(Operation.SUBTRACT, "ssub")}
{_checked(Operation.MULTIPLY, "smul")}
AND:
  %masked = and i64 %a, %b
  {_result("masked")}
SHIFT:
  %shifted = ashr i64 %a, %b
  {_result("shifted")}
DIVIDE:
  %truncated = sdiv i64 %a, %b
  %remainder = srem i64 %a, %b
  %borrow = ashr i64 %remainder, 63
  %quotient = add i64 %truncated, %borrow
  {_result("quotient")}
SKIP:
  %same = icmp eq i64 %a, %b
  %skipped = select i1 %same, i64 %target.field, i64 0
  %beyond = getelementptr [{STEP.size} x i8], ptr %following, i64 %skipped
  br label %decode
LOAD:
  %sum = add i64 %a, %b
  %address = inttoptr i64 %sum to ptr
  %loaded = load i64, ptr %address, align 1
  {_result("loaded")}
STORE:
  {_operand("offset", 4)}
  %place = getelementptr i8, ptr %frame, i64 %offset
  %old = load i64, ptr %place, align 1
  %different = xor i64 %old, %a
  %flipped = and i64 %different, %b
  %new = xor i64 %old, %flipped
  store i64 %new, ptr %place, align 1
  br label %next
UNBOX:
  {_load("unbox", "context", Context.PyLong_AsLongLong)}
  %unboxed = call i64 %unbox(i64 %a)
  store i64 %unboxed, ptr %target
  %suspect = icmp eq i64 %unboxed, -1
  br i1 %suspect, label %ask, label %next
ask:
  {_load("occurred", "context", Context.PyErr_Occurred)}
  %error = call ptr %occurred()
  %quiet = icmp eq ptr %error, null
  br i1 %quiet, label %next, label %release
CALL_WIDE:
  %words = inttoptr i64 %a to ptr
  {load_wide}
  %wide = inttoptr i64 %b to ptr
  %status = call i64 %wide({", ".join(f"i64 %wide.{at}" for at in wide)})
  {_result("status")}
OBJECT:
  br label %CALL
CALL:
  {_operand("c", 4)}
  {_operand("d", 5)}
  {_operand("function", 6)}
  %callee = inttoptr i64 %function to ptr
  %returned = call i64 %callee(i64 %a, i64 %b, i64 %c, i64 %d)
  store i64 %returned, ptr %target
  %owned = icmp eq i64 %operation.field, {Operation.OBJECT.value}
  br i1 %owned, label %check, label %next
check:
  %null = icmp eq i64 %returned, 0
  br i1 %null, label %release, label %hold
hold:
  %holding = load i64, ptr %held
  %free = getelementptr i64, ptr %objects, i64 %holding
  store i64 %returned, ptr %free
  %holding.next = add i64 %holding, 1
  store i64 %holding.next, ptr %held
  br label %next
FINISH:
  %low = trunc i64 %a to i32
  %failed = icmp ne i32 %low, 0
  br i1 %failed, label %next, label %finish
finish:
  {_load("increment", "context", Context.Py_IncRef)}
  call void %increment(i64 %b)
  store i64 %b, ptr %answer
  br label %release
RETURN:
  store i64 %a, ptr %answer
  br label %release
release:
  %left = load i64, ptr %held
  %none = icmp eq i64 %left, 0
  br i1 %none, label %end, label %drop
drop:
  %last = sub i64 %left, 1
  store i64 %last, ptr %held
  {_load("object", "objects", "%last")}
  {_load("decrement", "context", Context.Py_DecRef)}
  call void %decrement(ptr %object)
  br label %release
end:
  %result = load ptr, ptr %answer
  ret ptr %result
}}"""


def text() -> str:
    """Return the launcher's LLVM IR for this CPython. Its entry point comes first."""
    return _entry() + _interpreter()


def machine_code(source: str) -> bytes | None:
    """Compile the IR for any processor of this kind. Return None if the code would need a linker."""
    import llvmlite.binding as llvm

    from bytewarp.lowering.llvm import native

    with native.LOCK:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
        image = llvm.ObjectFileRef.from_data(machine.emit_object(native.parse(source)))
        sections = {section.name(): section.data() for section in image.sections()}
    return None if b".rela.text" in sections or b".rel.text" in sections else sections.get(b".text")
