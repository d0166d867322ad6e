"""The decoder: the only code that knows an opcode or a CPython version.

`steps` reads the bytecode into a graph, `assertions` and `copies` undo what pytest and CPython did to it, `translate`
turns its stack into registers, and `structure` and `liveness` order and annotate the blocks.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from types import CodeType
from typing import NamedTuple

from bytewarp.tracer.decode.assertions import restore_assertions
from bytewarp.tracer.decode.copies import merge_copies
from bytewarp.tracer.decode.liveness import annotate_liveness
from bytewarp.tracer.decode.program import Block, Instruction, Loop, Op, Position, Program
from bytewarp.tracer.decode.steps import has_handlers, read_steps
from bytewarp.tracer.decode.structure import arrange
from bytewarp.tracer.decode.translate import translate

__all__ = ["Block", "Instruction", "Loop", "Op", "Position", "Program", "decode", "decode_for_host", "define"]

_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class _Decoded(NamedTuple):
    """A cache entry. It must not keep its code alive, so it holds the parts of a program and not the program."""

    blocks: list[Block]
    loops: dict[int, Loop]
    program: weakref.ref[Program]


_cache: dict[int, _Decoded] = {}


def decode(code: CodeType) -> Program:
    """Return the program of a code object. What cannot be decoded becomes an UNSUPPORTED instruction."""
    cached = _cache.get(id(code))
    if cached is None:
        blocks, loops = _decode(code)
        weakref.finalize(code, _cache.pop, id(code), None).atexit = False
    elif (program := cached.program()) is not None:
        return program
    else:
        blocks, loops = cached.blocks, cached.loops
    program = Program(code, blocks, loops, bool(code.co_flags & inspect.CO_GENERATOR))
    _cache[id(code)] = _Decoded(blocks, loops, weakref.ref(program))
    return program


def decode_for_host(code: CodeType) -> Program:
    """Return a program that has its exception handlers, and every store, so that objects live as long as in Python."""
    return Program(code, *_decode(code, for_host=True), bool(code.co_flags & inspect.CO_GENERATOR))


def define(code: CodeType, blocks: list[Block], loops: dict[int, Loop]) -> None:
    """Make a new code object decode as these blocks. Its constants must tell it from any other, for the caches."""
    annotate_liveness(blocks, loops, frozenset())
    _cache[id(code)] = _Decoded(blocks, loops, weakref.ref(Program(code, blocks, loops)))
    weakref.finalize(code, _cache.pop, id(code), None).atexit = False


def _decode(code: CodeType, for_host: bool = False) -> tuple[list[Block], dict[int, Loop]]:
    if code.co_flags & _ASYNCHRONOUS:
        return _refusal(code, "an `async` function", "use a plain function or a generator")
    try:
        entry = read_steps(code, for_host)
        if not (for_host and has_handlers(code)):
            restore_assertions(entry, code)
        merge_copies(entry)
        blocks, loops = arrange(translate(entry))
    except Exception as error:  # Hand-made bytecode, or a later CPython's, can break any assumption above.
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return _refusal(
            code,
            f"the bytecode of `{code.co_name}` ({type(error).__name__}: {error})",
            f"bytewarp reads what the compilers of CPython 3.11 to 3.15 produce, and this is Python {version}",
        )
    annotate_liveness(blocks, loops, _read_implicitly(code), frozenset(code.co_varnames if for_host else ()))
    return blocks, loops


def _refusal(code: CodeType, construct: str, way_out: str) -> tuple[list[Block], dict[int, Loop]]:
    return [Block([Instruction(Op.UNSUPPORTED, (), (), (construct, way_out), Position(code.co_firstlineno))])], {}


def _read_implicitly(code: CodeType) -> frozenset[str]:
    """Return the registers that `super()` finds in its caller's frame."""
    if "__class__" in code.co_freevars and code.co_argcount:
        return frozenset(("__class__", code.co_varnames[0]))
    return frozenset()
