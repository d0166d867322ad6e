"""Lets a plan take a list of any length. The steps for one item are a plan of their own, which is mapped over it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from bytewarp.core.arguments import lists
from bytewarp.core.arguments.facts import derive_facts
from bytewarp.core.launch.arrays import read_array
from bytewarp.core.launch.program import WORD, Plan, Plans
from bytewarp.core.launch.symbolic import register_of, require
from bytewarp.core.launch.tracer import CallTracer
from bytewarp.runtime import Call, DeviceArray, Stream, autograd
from bytewarp.tracer.signature import ArrayType


class _RowTracer(CallTracer):
    """Traces the reading of one array into its row of a table."""

    def trace(self, array: Any, kind: ArrayType, written: bool) -> Plan:
        program = self._program
        (reference,), _ = self._read_call((array,), {})
        self._arrays[self._name] = traced = read_array(reference, self._stream.device, written)
        own = derive_facts(*traced.layout).type
        require(own.dtype == kind.dtype and lists.common_type([kind, own]) == kind)
        row = [register_of(program, number) for number in lists.array_row(kind, traced.layout)]
        self._order_stream()
        return program.finish(
            program.call("PyBytes_FromStringAndSize", program.words(row), program.constant(WORD * len(row)))
        )


class ArrayColumn:
    """Makes the table for any arrays that are like those of one column of a launch. It raises for others."""

    def __init__(self, kind: ArrayType, stream: Stream, named: bool, written: bool) -> None:
        self._kind, self._written = kind, written
        self._call = Call({}, stream)  # The launch's own would keep its arrays alive.
        self._call.named = named
        self._plans = Plans(self._trace_row)

    def __call__(self, arrays: Iterable[Any]) -> DeviceArray:
        return lists.upload(b"".join(map(self._plans.launch, arrays)), self._call.stream)

    def _trace_row(self, array: Any) -> bytes:
        plan = _RowTracer("a row", self._call, ()).trace(array, self._kind, self._written)
        require(plan not in self._plans[1])
        self._plans.add(plan)
        row: bytes = self._plans.launch(array)
        return row


def record_columns(
    name: str, arrays: Sequence[Iterable[Any]], written: Sequence[Iterable[Any]], stream: Stream
) -> None:
    """Call `autograd.record` with the arrays of all of these groups."""
    autograd.record(name, [*itertools.chain(*arrays)], [*itertools.chain(*written)], stream)
