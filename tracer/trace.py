"""The tracer's entry points: a Python function and argument types in, a MIR module out."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bytewarp.errors import CompileError, Location
from bytewarp.tracer import captures
from bytewarp.tracer import reads as host
from bytewarp.tracer.context import Demands, LimitExceeded, Unreachable
from bytewarp.tracer.interpret.blocks import BlockTracer
from bytewarp.tracer.interpret.calls import closure_of
from bytewarp.tracer.interpret.findings import Notice, condensed, first_error
from bytewarp.tracer.interpret.frame import RESULT, SHARED
from bytewarp.tracer.interpret.hazards import find_demands
from bytewarp.tracer.interpret.paths import Path
from bytewarp.tracer.interpret.requested import assume_declined, grant_requests, with_constants
from bytewarp.tracer.interpret.specialise import run
from bytewarp.tracer.interpret.tracer import Tracer
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Function, Module, Parameter, Value
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.requests import ParameterValues, Requests
from bytewarp.tracer.semantics import flags
from bytewarp.tracer.semantics.arrays import record_table_reads
from bytewarp.tracer.semantics.conversion import to_parts
from bytewarp.tracer.signature import ArgumentType
from bytewarp.tracer.types import I64
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Static
from bytewarp.tracer.values.flatten import copy

_STACK_NEEDED = 4000
"""Python frames for the deepest trace that the limits allow."""
_stack_lock = threading.Lock()
_stack_limits: list[int] = []


@dataclass
class Trace:
    module: Module
    reads: host.Reads
    warnings: list[Notice]
    demands: Demands
    """With none, the trace is the same whether or not the arrays may overlap."""


@contextlib.contextmanager
def _room_to_recurse() -> Iterator[None]:
    with _stack_lock:
        _stack_limits.append(sys.getrecursionlimit())
        sys.setrecursionlimit(_stack_limits[0] + _STACK_NEEDED)
    try:
        yield
    except LimitExceeded as error:
        raise CompileError(error.cause, error.hint, error.location) from None
    except RecursionError:
        raise CompileError("the kernel's values or calls are nested too deeply", "flatten them") from None
    finally:
        with _stack_lock:
            sys.setrecursionlimit(_stack_limits.pop())


def trace_kernel(
    function: Callable[..., Any],
    arguments: Sequence[ArgumentType],
    options: TraceOptions,
    values: ParameterValues = (),
    exclusive: bool = False,
) -> Trace:
    """Trace a kernel. There is one argument type for each parameter; `*args` is a tuple and `**kwargs` a struct.

    Requests to the launcher are answered from `values`. If `exclusive`, no array that is written overlaps another.
    """
    requests = Requests(values)
    constants: dict[int, int] = {}
    demands: Demands = set()
    while True:
        tracer = Tracer(options, host.Reads(host.roots(function, arguments)), set(demands))
        module = _trace_with(tracer, function, arguments, constants)
        tracer.close()
        module.requests = requests
        granted = grant_requests(module)
        if not granted.keys() <= constants.keys():
            constants |= granted  # What this trace demands may be needless once these are constants.
        elif not _add_demands(demands, tracer, module, exclusive):
            break
    assume_declined(module)
    _raise_first_error(tracer)
    flags.refuse_inversions(module.functions)
    captures.pass_addresses(module)
    notices = [found for found in condensed(tracer.findings) if isinstance(found, Notice)]
    return Trace(module, tracer.reads, notices, demands)


def _add_demands(demands: Demands, tracer: Tracer, module: Module, exclusive: bool) -> bool:
    """Add what a finished trace demands of the next, and say whether any of it is new."""
    found, errors = find_demands(module, exclusive)
    tracer.findings.extend(errors)
    new = (tracer.demands | found) - demands
    demands |= new
    return bool(new)


def _trace_with(
    tracer: Tracer, function: Callable[..., Any], arguments: Sequence[ArgumentType], constants: Mapping[int, int]
) -> Module:
    """Trace a kernel once, with constants in place of the parameters at some positions."""
    closure = closure_of(tracer, function, sys.maxsize)
    code = closure.tag.code
    tracer.location = start = Location(code.co_filename, code.co_firstlineno, code.co_name)
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise CompileError("a kernel cannot be a generator or async", "call the generator from a kernel's loop", start)
    kernel = tracer.specialiser.new_function(closure.tag)
    slots = [slot for name, kind in zip(code.co_varnames, arguments, strict=False) for slot in kind.parameters(name)]
    tracer.block = kernel.blocks[0]
    kernel.parameters.extend(Value(slot.type) for slot in slots)
    passed = list(kernel.parameters)
    for position, number in constants.items():
        wide = tracer.cast(passed[position], I64)
        passed[position] = Constant(passed[position].type, number)
        # This passes the value on to the extents that a stated shape ties to this one.
        tracer.emit(ops.ASSUME, [tracer.compute(ops.EQUAL, wide, Constant(I64, number))])
    values = iter(passed)
    registers = {
        name: with_constants(kind.build(tracer, values))
        for name, kind in zip(code.co_varnames, arguments, strict=False)
    }
    if code.co_flags & inspect.CO_VARKEYWORDS:
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)]
        given = registers.get(name)
        fields = given.fields if isinstance(given, abstract.Struct) else {}
        registers[name] = tracer.allocate(abstract.Dict(fields.values(), tuple(fields)))
    registers.update(zip(code.co_freevars, closure.items[2:], strict=True))
    registers[SHARED] = abstract.Tuple(())
    with _room_to_recurse():
        exits = run(tracer, closure.tag, kernel, Path(tracer.block, registers, tracer.heap))
    for path in exits:
        tracer.block, tracer.heap, tracer.location = path.block, path.heap, path.location
        tracer.emit(ops.RETURN)
        result = path.registers[RESULT]
        if not (isinstance(result, Static) and result.value is None):
            cause = f"a kernel returns nothing, but this is {tracer.describe(result)}"
            tracer.findings.append(CompileError(cause, "write the result to an array", path.location))
    return _module(tracer, kernel, slots)


def trace_function(
    function: Any,
    arguments: Sequence[Abstract],
    options: TraceOptions,
    keywords: Mapping[str, Any] | None = None,
) -> Module:
    """Trace a call of device Python. The parameters are the arguments' leaves, and the results its numbers."""
    demands: Demands = set()
    while True:
        tracer = Tracer(options, host.Reads(host.roots(function, ())), set(demands))
        module = _trace_call(tracer, function, arguments, keywords)
        tracer.close()
        grant_requests(module)  # There is no launch, so this only removes the markers.
        if not _add_demands(demands, tracer, module, False):
            break
    _raise_first_error(tracer)
    flags.refuse_inversions(module.functions)
    captures.refuse_captures(module)
    return module


def _trace_call(
    tracer: Tracer, function: Any, arguments: Sequence[Abstract], keywords: Mapping[str, Any] | None
) -> Module:
    body = abstract.Body.of(getattr(function, "__code__", trace_function.__code__), {})
    entry = tracer.specialiser.new_function(body)
    tracer.frame, tracer.block = BlockTracer(tracer, body, entry), entry.blocks[0]

    def parameter(leaf: Value) -> Value:
        entry.parameters.append(Value(leaf.type))
        return entry.parameters[-1]

    with _room_to_recurse(), contextlib.suppress(Unreachable):
        results = _numbers(tracer, tracer.call(function, copy(arguments, {}, parameter)[0], keywords))
        entry.result_types = [result.type for result in results]
        tracer.emit(ops.RETURN, results)
    return _module(tracer, entry, [Parameter(f"argument{n}", it.type) for n, it in enumerate(entry.parameters)])


def _numbers(tracer: Tracer, value: Abstract) -> list[Value]:
    value = tracer.content(value)
    number = abstract.number_type(value)
    if number is not None:
        return to_parts(tracer, value, number)
    if isinstance(value, abstract.Scalar):
        return [value.ssa]
    items = value.items if isinstance(value, abstract.Aggregate) else ()
    return [found for item in items for found in _numbers(tracer, item)]


def _raise_first_error(tracer: Tracer) -> None:
    error = first_error(tracer.findings)
    if error is not None:
        # Users see one class, whatever the tracer used it for.
        public = CompileError if type(error).__module__.startswith("bytewarp.tracer") else type(error)
        raise public(error.cause, error.hint, error.location, error.related)


def _module(tracer: Tracer, kernel: Function, parameters: list[Parameter]) -> Module:
    """Collect the functions that the kernel reaches."""
    functions, waiting = {kernel.name: kernel}, [kernel]
    while waiting:
        for operation in waiting.pop().operations():
            if operation.opcode is ops.CALL and (name := operation.attributes["callee"]) not in functions:
                functions[name] = tracer.specialiser.functions[name]
                waiting.append(functions[name])
    record_table_reads(tracer, functions.values())
    return Module(kernel, parameters, functions)
