"""The native launcher: a tiny interpreter, callable from Python, that checks a call and launches with no Python frame.

It is a `METH_FASTCALL | METH_KEYWORDS` function whose `self` is a bytes object, the plan: a 64-bit count of registers,
their first values, and then steps. It knows nothing of kernels, and reaches every function through a register, so one
piece of code with no relocations serves all kernels and can be loaded without LLVM.

When a step fails, the call goes unchanged to the callable in the register FALLBACK.
"""

from __future__ import annotations

import enum
import struct

STEP = struct.Struct("=8H")
"""The operation, then the registers `target`, `a`, `b`, `c`, `d` and `function`, then padding."""


class Operation(enum.IntEnum):
    EXPECT = 0
    """Fail unless a & b == c."""
    OBJECT = 1
    """As CALL, for a new reference, which is released at the end. Fail if it is NULL."""
    CALL = 2
    """target = function(a, b, c, d)"""
    LOAD = 3
    """target = the word at a + b"""
    STORE = 4
    """Replace the bits d of the word at a + b with those of c."""
    SUBTRACT = 5
    """target = a - b"""
    BELOW = 6
    """Fail unless a < b, unsigned."""
    RETURN = 7
    """Return a."""


class Register(enum.IntEnum):
    """The first registers. The launcher fills the first four, and the plan the rest."""

    FRAME = 0
    ARGUMENTS = 1
    COUNT = 2
    KEYWORDS = 3
    FALLBACK = 4
    Exception = 5
    PyObject_Vectorcall = 6
    Py_DecRef = 7
    PyErr_Occurred = 8
    PyErr_ExceptionMatches = 9
    PyErr_Clear = 10


def _fetch(name: str, register: int | str, kind: str = "ptr") -> str:
    return f"%{name}.at = getelementptr i64, ptr %frame, i64 {register}\n  %{name} = load {kind}, ptr %{name}.at"


def _field(name: str, position: int) -> str:
    return (
        f"%{name}.field = getelementptr i16, ptr %step, i64 {position}\n  "
        f"%{name}.short = load i16, ptr %{name}.field\n  %{name}.number = zext i16 %{name}.short to i64"
    )


def _operand(name: str, position: int) -> str:
    return f"{_field(name, position)}\n  {_fetch(name, f'%{name}.number', 'i64')}"


def _set(register: Register, value: str) -> str:
    return f"%{register.name} = getelementptr i64, ptr %frame, i64 {register}\n  store {value}, ptr %{register.name}"


def text(bytes_offset: int) -> str:
    """Return the LLVM IR, for a CPython in which the content of a bytes object starts at `bytes_offset`."""
    cases = " ".join(f"i64 {operation.value}, label %{operation.name}" for operation in Operation)
    return f"""
define ptr @launch(ptr %self, ptr %arguments, i64 %count, ptr %keywords) nounwind "no-jump-tables"="true" {{
entry:
  %held = alloca i64
  store i64 0, ptr %held
  %plan = getelementptr i8, ptr %self, i64 {bytes_offset}
  %size = load i64, ptr %plan
  %values = getelementptr i64, ptr %plan, i64 1
  %first = getelementptr i64, ptr %values, i64 %size
  %frame = alloca i64, i64 %size
  %objects = alloca i64, i64 %size
  br label %copy
copy:
  %index = phi i64 [0, %entry], [%index.next, %copy]
  %from = getelementptr i64, ptr %values, i64 %index
  %to = getelementptr i64, ptr %frame, i64 %index
  %word = load i64, ptr %from
  store i64 %word, ptr %to
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, %size
  br i1 %more, label %copy, label %start
start:
  {_set(Register.FRAME, "ptr %frame")}
  {_set(Register.ARGUMENTS, "ptr %arguments")}
  {_set(Register.COUNT, "i64 %count")}
  {_set(Register.KEYWORDS, "ptr %keywords")}
  br label %decode
decode:
  %step = phi ptr [%first, %start], [%following, %next]
  {_field("operation", 0)}
  {_field("target", 1)}
  %target = getelementptr i64, ptr %frame, i64 %target.number
  {_operand("a", 2)}
  {_operand("b", 3)}
  {_operand("c", 4)}
  {_operand("d", 5)}
  %sum = add i64 %a, %b
  %address = inttoptr i64 %sum to ptr
  switch i64 %operation.number, label %RETURN [{cases}]
next:
  %following = getelementptr i8, ptr %step, i64 {STEP.size}
  br label %decode
EXPECT:
  %masked = and i64 %a, %b
  %equal = icmp eq i64 %masked, %c
  br i1 %equal, label %next, label %release
BELOW:
  %below = icmp ult i64 %a, %b
  br i1 %below, label %next, label %release
LOAD:
  %loaded = load i64, ptr %address, align 1
  store i64 %loaded, ptr %target
  br label %next
STORE:
  %old = load i64, ptr %address, align 1
  %different = xor i64 %old, %c
  %flipped = and i64 %different, %d
  %new = xor i64 %old, %flipped
  store i64 %new, ptr %address, align 1
  br label %next
SUBTRACT:
  %difference = sub i64 %a, %b
  store i64 %difference, ptr %target
  br label %next
OBJECT:
  br label %CALL
CALL:
  {_operand("function", 6)}
  %callee = inttoptr i64 %function to ptr
  %returned = call i64 %callee(i64 %a, i64 %b, i64 %c, i64 %d)
  store i64 %returned, ptr %target
  %owned = icmp eq i64 %operation.number, {Operation.OBJECT.value}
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
RETURN:
  br label %release
release:
  %left = load i64, ptr %held
  %none = icmp eq i64 %left, 0
  br i1 %none, label %end, label %drop
drop:
  %last = sub i64 %left, 1
  store i64 %last, ptr %held
  %place = getelementptr i64, ptr %objects, i64 %last
  %object = load ptr, ptr %place
  {_fetch("decrement", Register.Py_DecRef)}
  call void %decrement(ptr %object)
  br label %release
end:
  %done = icmp eq i64 %operation.number, {Operation.RETURN.value}
  br i1 %done, label %succeed, label %fail
succeed:
  %result = inttoptr i64 %a to ptr
  ret ptr %result
fail:
  {_fetch("occurred", Register.PyErr_Occurred)}
  %error = call ptr %occurred()
  %quiet = icmp eq ptr %error, null
  br i1 %quiet, label %fallback, label %sort
sort:
  {_fetch("matches", Register.PyErr_ExceptionMatches)}
  {_fetch("exception", Register.Exception)}
  %ordinary = call i32 %matches(ptr %exception)
  %interrupt = icmp eq i32 %ordinary, 0
  br i1 %interrupt, label %raise, label %forget
raise:
  ret ptr null
forget:
  {_fetch("clear", Register.PyErr_Clear)}
  call void %clear()
  br label %fallback
fallback:
  {_fetch("vectorcall", Register.PyObject_Vectorcall)}
  {_fetch("other", Register.FALLBACK)}
  %answer = call ptr %vectorcall(ptr %other, ptr %arguments, i64 %count, ptr %keywords)
  ret ptr %answer
}}
"""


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
