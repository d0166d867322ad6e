"""Built-in iterators: how they are made, how they advance, and whether a loop over one is unrolled."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

from bytewarp.errors import CompileError
from bytewarp.tracer import types
from bytewarp.tracer.context import Context, LimitExceeded, NeedsConstant
from bytewarp.tracer.interpret import limits
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Value
from bytewarp.tracer.semantics.array_values import MAX_REGISTERS
from bytewarp.tracer.semantics.conversion import NEVER, choose, pick
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Absent, Abstract, Array, Heap, Iterator, Reference, Scalar, Static, Tuple
from bytewarp.tracer.values.flatten import flatten

ContinueIf = Callable[[Value], None]
"""Returns on the path where the condition holds, having dealt with the path where the iterator is exhausted."""


class Schedule(NamedTuple):
    """What is known at compile time of the rest of an iteration."""

    bound: int | None
    """At most this many items remain."""
    unrolled: bool
    """A loop over it is unrolled, as one over a tuple is."""
    open_ended: bool = False
    """Only advancing it can tell whether its length is known."""


def iterate(context: Context, iterable: Abstract) -> Abstract:
    """Return `iter(iterable)`."""
    iterable = context.plain(iterable)
    method = None if isinstance(iterable, Static) and isinstance(iterable.value, type) else "__iter__"
    if method and (bound := context.special(iterable, method)) is not None:
        return context.call(bound)
    content = context.content(iterable)
    if isinstance(content, (Iterator, abstract.Generator)):
        return iterable
    if isinstance(content, abstract.Range):
        return context.allocate(Iterator(content.items, "unroll" if content.tag else "range"))
    if isinstance(content, abstract.Dict):
        return context.allocate(Iterator((Static(0), abstract.lift(content.tag), iterable), "sequence"))
    if isinstance(content, Static) and isinstance(content.value, (str, bytes, frozenset, enum.EnumType)):
        iterable = abstract.lift(context.reads.in_order(content.value))
    elif isinstance(content, Array) and content.layout.record:
        iterable = Tuple(context.operate("getitem", content, name) for name in content.dtype.names or ())
    elif not isinstance(content, (Tuple, abstract.List)) and not (isinstance(content, Array) and content.ndim):
        raise CompileError(f"cannot iterate over {context.describe(iterable)}", "loop over range(...) and index it")
    return context.allocate(Iterator((Static(0), iterable), "sequence"))


def advance(context: Context, iterator: Abstract, continue_if: ContinueIf) -> Abstract:
    """Return the next item."""
    iterator = context.plain(iterator)
    state = context.content(iterator)
    if isinstance(state, Iterator):
        assert isinstance(iterator, Reference)
        item, step = _ADVANCE[state.tag](context, state, continue_if)
        if step is not None:
            context.mutate(iterator, state.with_item(0, _stepped(context, state, step)))
        return item
    method = context.special(iterator, "__next__")
    if method is None and not isinstance(state, abstract.Generator):
        raise CompileError(f"{context.describe(iterator)} is not an iterator", "call iter() on it first")
    item = context.resume(iterator) if method is None else context.call(method)
    if isinstance(item, Static) and item.value is Absent.EXHAUSTED:
        continue_if(NEVER)
    if isinstance(item, abstract.Maybe) and item.tag is Absent.EXHAUSTED:
        continue_if(context.truth(item.items[0]))
        return item.items[1]
    return item


def _stepped(context: Context, state: Iterator, step: Abstract) -> Abstract:
    """Return the next count. A range's may pass 64 bits after its last item, where any value past the stop will do."""
    counter, stop = state.items[:2]
    limit = stop.value if isinstance(stop, Static) and state.tag != "sequence" else 0
    saturates = state.tag != "enumerate" and types.I64.minimum <= limit <= types.I64.maximum
    if isinstance(counter, Static) and isinstance(step, Static):
        count = counter.value + step.value
        saturated = min(count, types.I64.maximum) if step.value > 0 else max(count, types.I64.minimum)
        return Static(saturated if saturates else count)
    if not saturates:
        return context.operate("add", counter, step)
    operands = context.scalar(counter), context.scalar(step)
    if isinstance(step, Static) and abs(step.value) == 1:
        return Scalar(context.compute(ops.ADD, *operands, exact=True), True)
    return Scalar(context.compute(ops.ADD, *operands, overflow="saturate"), True)


def _range(context: Context, state: Iterator, continue_if: ContinueIf) -> tuple[Abstract, Abstract | None]:
    current, stop, step = state.items
    if isinstance(current, Static) and isinstance(stop, Static) and isinstance(step, Static):
        more: Abstract = Static(current.value < stop.value if step.value > 0 else current.value > stop.value)
    elif isinstance(step, Static):
        more = context.operate("lt" if step.value > 0 else "gt", current, stop)
    else:
        rising = context.truth(context.operate("gt", step, 0))
        more = choose(context, rising, context.operate("lt", current, stop), context.operate("gt", current, stop))
    continue_if(context.truth(more))
    return current, step


def _sequence(context: Context, state: Iterator, continue_if: ContinueIf) -> tuple[Abstract, Abstract | None]:
    position, sequence = state.items[0], context.content(state.items[1])
    for source in map(context.content, state.items[2:]):  # The dict whose keys these are.
        if isinstance(source, abstract.Dict) and isinstance(sequence, Tuple) and len(source.tag) != len(sequence.items):
            raise CompileError("the dict changes size during iteration", "loop over list(...) of it")
    if isinstance(sequence, Array):
        continue_if(context.truth(context.operate("lt", position, context.operate("len", sequence))))
        return context.operate("getitem", sequence, position), Static(1)
    assert isinstance(sequence, abstract.Aggregate)
    items = sequence.items
    continue_if(context.truth(context.operate("lt", position, len(items))) if items else NEVER)
    return context.adopt(pick(context, position, items)), Static(1)


def _enumerate(context: Context, state: Iterator, continue_if: ContinueIf) -> tuple[Abstract, Abstract | None]:
    return Tuple((state.items[0], advance(context, state.items[1], continue_if))), Static(1)


def _zip(context: Context, state: Iterator, continue_if: ContinueIf) -> tuple[Abstract, Abstract | None]:
    if not state.items:
        continue_if(NEVER)
    return Tuple([advance(context, inner, continue_if) for inner in state.items]), None


def _map(context: Context, state: Iterator, continue_if: ContinueIf) -> tuple[Abstract, Abstract | None]:
    return context.call(state.items[0], [advance(context, state.items[1], continue_if)]), None


def mapped(context: Context, function: Abstract, iterable: Abstract) -> Abstract:
    """Return `map(function, iterable)`. Unlike a generator's, its items reach a loop's body through no join."""
    return context.allocate(Iterator((function, iterate(context, iterable)), "map"))


_ADVANCE = {"range": _range, "unroll": _range, "sequence": _sequence, "enumerate": _enumerate, "zip": _zip, "map": _map}


def _state(iterator: Abstract, heap: Heap) -> Abstract:
    return heap[iterator.key].content if isinstance(iterator, Reference) else iterator


def counters(iterator: Abstract, heap: Heap) -> list[tuple[int, Iterator]]:
    """Return the built-in iterators that count when this one advances, with their keys."""
    state = _state(iterator, heap)
    if not isinstance(state, Iterator) or not isinstance(iterator, Reference):
        return []
    inner = state.items if state.tag in ("zip", "enumerate", "map") else ()
    own = [] if state.tag in ("zip", "map") else [(iterator.key, state)]
    return own + [found for it in inner for found in counters(it, heap)]


def request_lengths(context: Context, iterator: Abstract, heap: Heap) -> None:
    """Ask the launcher for the length of each array that an iterator goes over, so that its loop can be unrolled."""
    for key in flatten([iterator], heap).keys:
        state = heap[key].content
        if isinstance(state, Iterator) and state.tag == "sequence" and isinstance(state.items[1], Array):
            context.request_value(state.items[1].shape[0], MAX_REGISTERS)


def schedule(iterator: Abstract, heap: Heap) -> Schedule:
    state = _state(iterator, heap)
    if isinstance(state, abstract.Generator):
        held = [item for frame in state.items[1:] if isinstance(frame, abstract.Dict) for item in frame.items]
        inner = [schedule(item, heap) for item in held if isinstance(_state(item, heap), Iterator)]
        known = isinstance(state.items[0], Static)
        return Schedule(None, known and any(found.unrolled for found in inner), known)
    if not isinstance(state, Iterator):
        return Schedule(None, False, True)
    if state.tag in ("enumerate", "map"):
        return schedule(state.items[1], heap)
    if state.tag == "zip":
        inner = [schedule(item, heap) for item in state.items]
        bound = min((found.bound for found in inner if found.bound is not None), default=None)
        return Schedule(bound, any(found.unrolled for found in inner), all(found.open_ended for found in inner))
    ends: tuple[Abstract, ...]
    if state.tag == "sequence":
        sequence = _state(state.items[1], heap)
        if isinstance(sequence, Array):
            length = sequence.shape[0]
        else:
            length = Static(len(sequence.value if isinstance(sequence, Static) else getattr(sequence, "items", ())))
        ends, unrolled = (state.items[0], length, Static(1)), not isinstance(sequence, Array)
    else:
        ends, unrolled = state.items, state.tag == "unroll"
    values = [end.value for end in ends if isinstance(end, Static)]
    if len(values) < 3:
        return Schedule(None, False)
    return Schedule(max(0, -((values[0] - values[1]) // values[2])), unrolled)


class _Exhausted(Exception):
    pass


def unpack(context: Context, iterable: Abstract) -> list[Abstract]:
    """Return all the items of an iterable whose length is known at compile time."""
    content = context.content(iterable)
    if isinstance(content, (Tuple, abstract.List)):
        return [context.adopt(item) for item in content.items]

    def continue_if(condition: Value) -> None:
        if not isinstance(condition, Constant):
            request_lengths(context, iterator, context.heap)
            raise NeedsConstant(
                f"the length of {context.describe(iterable)} must be known at compile time here",
                "build it from constants or bw.Const parameters, or use a loop and a `bw.local` array",
            )
        if not condition.value:
            raise _Exhausted

    iterator = iterate(context, iterable)
    items: list[Abstract] = []
    try:
        while len(items) <= limits.UNROLL:
            items.append(advance(context, iterator, continue_if))
    except _Exhausted:
        return items
    raise LimitExceeded(f"a tuple or list may have at most {limits.UNROLL} items", "use a `bw.local` array")


def unpack_exactly(context: Context, iterable: Abstract, count: int) -> list[Abstract]:
    """Return the items for `count` targets. Where the length is not known, it is checked at run time."""
    content = context.content(iterable)
    if isinstance(content, Array) and content.ndim and not isinstance(content.shape[0], Static):
        length = context.scalar(content.shape[0])
        right = context.compute(ops.EQUAL, length, Constant(types.I64, count))
        context.check(right, ValueError, f"cannot unpack {{}} values into {count} variables", length, kind="index")
        iterable = content.with_item(1, Static(count))
    items = unpack(context, iterable)
    if len(items) != count:
        raise CompileError(f"cannot unpack {len(items)} values into {count} variables")
    return items
