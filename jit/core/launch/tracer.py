"""The steps that every plan has: reading the call, checking guards, and telling the stream and autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

from bytewarp.core import replay, reports
from bytewarp.core.launch.arrays import TracedArray
from bytewarp.core.launch.program import WORD, Program
from bytewarp.core.launch.symbolic import Ref, evaluate, invoke, require
from bytewarp.lowering import status
from bytewarp.lowering.launcher import Operation, Register
from bytewarp.runtime import (
    Call,
    TorchAdapter,
    as_stream,
    autograd,
    chosen_stream,
    current_device,
    default_stream,
)
from bytewarp.runtime.memory.allocation import Memory
from bytewarp.tracer.reads import MISSING, Guard
from bytewarp.tracer.values.abstract import constant_key


class CallTracer:
    """Traces a call that has queued work on some arrays, of which it wrote those with the names in `written`."""

    def __init__(self, name: str, call: Call, written: Sequence[str], forces_cpu: bool = False) -> None:
        self._name, self._written, self._forces_cpu = name, written, forces_cpu
        self._stream, self._named = call.stream, call.named
        self._program = Program()
        self._arrays: dict[str, TracedArray] = {}

    def _read_call(self, call: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Ref], dict[str, Ref]]:
        program = self._program
        program.expect(Register.COUNT, len(call))
        if keywords:
            program.guard(Operation.DIFFERENT, Register.KEYWORDS, program.constant(0))
            Ref(program, Register.KEYWORDS, tuple(keywords)).expect_equal(tuple(keywords))
        else:
            program.expect(Register.KEYWORDS, 0)
        values = enumerate((*call, *keywords.values()))
        references = [Ref(program, program.load(Register.ARGUMENTS, WORD * index), value) for index, value in values]
        return references[: len(call)], dict(zip(keywords, references[len(call) :], strict=True))

    def _guard(self, guard: Guard) -> None:
        """Check a guard of the variant. The usual kinds need no Python while the same object is found."""
        program, key = self._program, guard.key
        holder = Ref.known(program, guard.holder)
        if guard.kind == "class":
            return holder.expect_type(guard.value)
        is_entry = guard.kind == "entry" and type(guard.holder) in (dict, MappingProxyType)
        if is_entry and guard.value is MISSING:
            return program.expect_status(program.call("PySequence_Contains", holder.register, program.known(key)), 0)
        if not is_entry and (guard.kind != "attribute" or guard.value is MISSING):
            return evaluate(program, guard.holds).expect_is(True)
        found = holder.item(key) if is_entry else holder.attribute(key)
        require(constant_key(found.value) == constant_key(guard.value))
        with program.unless_equal(found.register, program.known(found.value)):
            return evaluate(program, guard.holds).expect_is(True)

    def _check_not_traced(self) -> None:
        """Leave the call to the general path while torch may be recording, since only that can refuse it."""
        for adapter in dict.fromkeys(array.adapter for array in self._arrays.values()):
            for sign in adapter.tracing_signs if isinstance(adapter, TorchAdapter) else ():
                require(not _is_true(evaluate(self._program, sign)))

    # The stream. The plan takes the same one if all that chose it is the same.

    def _check_stream(self, given: Ref | None) -> None:
        program, stream, device = self._program, self._stream, self._stream.device
        if given is None:
            evaluate(program, chosen_stream.get).expect_is(chosen_stream.get())
        else:
            with program.unless_equal(given.register, program.known(given.value)):
                given.apply(as_stream, device).expect_is(stream)
        evaluate(program, replay.capturing.get).expect_is(None)
        Ref.known(program, stream).slot("recorded").expect_is(None)
        failed = program.load(program.constant(reports.stream_block(stream).address), status.FAILED)
        program.expect_status(failed, 0)
        placed = any(array.adapter is None for array in self._arrays.values())
        for adapter in dict.fromkeys(array.adapter for array in self._arrays.values()):
            if adapter is not None and (handle := adapter.stream_handle(device)) is not None:
                placed = True
                current = evaluate(program, handle)
                current.expect_equal(current.value)
                require(adapter.current_stream(device) is stream)
        if not placed and not self._forces_cpu:
            evaluate(program, current_device).expect_is(device)

    def _order_stream(self) -> None:
        program, stream, named = self._program, self._stream, self._named
        own = [array.reference for array in self._arrays.values() if array.adapter is None]
        for array in own:
            memory = array.slot("memory")
            if named:
                array.slot("device").expect_is(stream.device)
            else:
                memory.slot("synced_stream").expect_is(stream)
                pool_stream = memory.slot("pool_stream")
                if pool_stream.value is not None:
                    pool_stream.expect_equal(pool_stream.value)
                    evaluate(program, functools.partial(pool_stream.value, stream.device)).expect_is(stream)
                    continue
                pool_stream.expect_is(None)
                if stream is not default_stream(stream.device):
                    memory.slot("first_producer").expect_is(memory.value.first_producer)
        for memory in (array.slot("memory") for array in own if named):
            with program.unless_equal(memory.slot("synced_stream").register, program.known(stream)):
                invoke(program, Memory.use, memory, stream, True)

    def _tell_autograd(self) -> None:
        """Call `autograd.record`, or only raise the version counters where it would do no more."""
        program = self._program
        tensors, torch, needs_record = {}, None, False
        for name, (array, _, adapter) in self._arrays.items():
            if isinstance(adapter, TorchAdapter):
                tensors[name], torch = array, adapter
            elif adapter is None:
                tensor = array.slot("memory").slot("tensor")
                if tensor.value is None:
                    tensor.expect_is(None)
                needs_record |= tensor.value is not None
        written = tuple(tensors[name] for name in self._written if name in tensors)
        if torch is not None and written and not needs_record:
            level = Ref.known(program, torch.forward_ad).attribute("_current_level").integer()
            # Either condition alone can rule out recording, so one that does so now is tested first.
            conditions: list[Callable[[], bool]] = [
                lambda: any(_is_true(tensor.attribute("requires_grad")) for tensor in tensors.values()),
                lambda: _is_true(evaluate(program, torch.is_grad_enabled)),
            ][:: 1 if torch.is_grad_enabled() else -1]
            needs_record = level >= 0 or all(holds() for holds in conditions)
            if not needs_record:
                invoke(program, torch.increment_version, written)
        if needs_record:
            arrays = {name: array.reference for name, array in self._arrays.items()}
            written = tuple(arrays[name] for name in self._written)
            used = tuple(arrays.values()), written, self._stream
            # Only the general path keeps what a backward kernel needs.
            Ref(program, invoke(program, autograd.extends_graph, *used), False).expect_is(False)
            invoke(program, autograd.record, self._name, *used)


def _is_true(flag: Ref) -> bool:
    flag.expect_is(flag.value)
    return bool(flag.value)
