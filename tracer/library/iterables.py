"""Built-ins that make or consume iterables. The reducers are ordinary loops in device Python."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Iterator as Lazy
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.interpret import iteration, limits
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.array_members import Flat
from bytewarp.tracer.library.registry import PROPERTIES, implements, member
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.semantics import folding
from bytewarp.tracer.semantics.conversion import choose, to_integer
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.semantics.slicing import is_writable
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, Iterator, List, Range, Scalar, Slice, Static, Tuple

_NOTHING: Any = object()


def new_range(context: Context, bounds: Sequence[Abstract]) -> Range:
    if not 1 <= len(bounds) <= 3:
        raise CompileError(f"a range takes 1 to 3 arguments, but got {len(bounds)}")
    given = [to_integer(context, bound, "the bound of a range") for bound in bounds]
    start, stop, step = (*[Static(0)] * (len(given) == 1), *given, Static(1))[:3]
    if isinstance(step, Static) and not step.value:
        raise CompileError("a range's step cannot be zero")
    context.check(context.truth(step), ValueError, "a range's step cannot be zero", kind="index")
    return Range((start, stop, step), False)


implements(range)(Primitive(lambda context, *bounds: new_range(context, bounds)))
implements(iter)(Primitive(iteration.iterate))
implements(tuple)(Primitive(lambda context, items=(): Tuple(context.unpack(items))))
implements(list)(Primitive(lambda context, items=(): context.allocate(List(context.unpack(items)))))
for _position, _name in enumerate(("start", "stop", "step")):
    member(PROPERTIES, _name, range, slice)(Primitive(lambda context, owner, at=_position: owner.items[at.value]))


@implements(slice)
@Primitive
def _slice(context: Context, first: Abstract, *rest: Abstract) -> Abstract:
    return Slice((first, *rest, abstract.NONE)[:3] if rest else (abstract.NONE, first, abstract.NONE))


@implements(enumerate)
@Primitive
def _enumerate(context: Context, iterable: Abstract, start: Any = 0) -> Abstract:
    count = to_integer(context, start, "the start")
    return context.allocate(Iterator((count, iteration.iterate(context, iterable)), "enumerate"))


@implements(zip)
@Primitive
def _zip(context: Context, *iterables: Abstract, strict: Any = False) -> Abstract:
    if context.static(strict, "`strict`") and len(iterables) > 1:
        classes = [context.content(iterable) for iterable in iterables]
        if any(isinstance(content, (Iterator, abstract.Generator)) for content in classes):
            iterables = tuple(Tuple(context.unpack(iterable)) for iterable in iterables)
        lengths = [context.operate("len", iterable) for iterable in iterables]
        for length in lengths[1:]:
            same = context.truth(context.operate("eq", lengths[0], length))
            shown = context.scalar(lengths[0]), context.scalar(length)
            context.check(same, ValueError, "zip() got {} items from one argument and {} from another", *shown)
    return context.allocate(Iterator([iteration.iterate(context, iterable) for iterable in iterables], "zip"))


@implements(reversed)
@Primitive
def _reversed(context: Context, sequence: Abstract) -> Abstract:
    method, content = context.special(sequence, "__reversed__"), context.content(sequence)
    if method is not None:
        return context.call(method)
    if isinstance(content, Range):
        start, _, step = content.items
        before = context.operate("sub", start, step)
        last = context.operate("add", before, context.operate("mul", context.operate("len", content), step))
        return iteration.iterate(context, Range((last, before, context.operate("neg", step)), content.tag))
    if isinstance(content, List) and isinstance(sequence, abstract.Reference):
        return context.call(_backwards, [sequence, tuple(reversed(range(len(content.items))))])
    if context.special(sequence, "__getitem__") is not None:
        positions = context.call(reversed, [context.call(range, [context.operate("len", sequence)])])
        return context.call(_backwards, [sequence, positions])
    if isinstance(content, abstract.Dict):
        content = abstract.lift(content.tag)
    return iteration.iterate(context, context.operate("getitem", content, slice(None, None, -1)))


def _backwards(sequence: Any, positions: Any) -> Lazy[Any]:
    """Read each item only when it is due, because the loop may change the sequence."""
    for position in positions:
        if position >= len(sequence):
            return
        yield sequence[position]


@implements(next)
def _next(iterator: Any, default: Any = _NOTHING) -> Any:
    for item in iterator:
        return item
    if default is _NOTHING:
        raise StopIteration
    return default


@implements(map)
def _map(function: Any, *iterables: Any) -> Any:
    return (function(*items) for items in zip(*iterables))  # noqa: B905


@implements(filter)
def _filter(function: Any, iterable: Any) -> Any:
    return (item for item in iterable if (item if function is None else function(item)))


@implements(math.prod)
def _product(iterable: Any, *, start: Any = 1) -> Any:
    total = start
    for item in iterable:
        total = total * item
    return total


@implements(any)
def _any(iterable: Any) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@implements(all)
def _all(iterable: Any) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


@implements(functools.reduce)
def _reduce(function: Any, iterable: Any, initial: Any = _NOTHING) -> Any:
    items = iter(iterable)
    total = _first(items) if initial is _NOTHING else initial
    for item in items:
        total = function(total, item)
    return total


def _first(items: Any) -> Any:
    for item in items:
        return item
    raise TypeError("reduce() of nothing, with no initial value")


def _search(comparison: Any, iterable: Any, key: Any, default: Any) -> Any:
    items = iter(iterable)
    for best in items:
        best_score = best if key is None else key(best)
        for item in items:
            score = item if key is None else key(item)
            if _beats(comparison, score, best_score):
                best, best_score = item, score
        return best
    if default is _NOTHING:
        raise ValueError("min() or max() of nothing")
    return default


@Primitive
def _beats(context: Context, comparison: Abstract, left: Abstract, right: Abstract) -> Abstract:
    return context.operate(context.static(comparison, "a comparison"), left, right)


def _is_number(value: Abstract) -> bool:
    return isinstance(value, abstract.Mixed) or abstract.number_type(value) is not None


def _extreme(comparison: str, opcode: Any) -> Primitive:
    def extreme(context: Context, *values: Abstract, key: Any = None, default: Any = _NOTHING) -> Abstract:
        if not values:
            raise CompileError("min() and max() need an argument")
        items = values if len(values) > 1 else getattr(context.content(values[0]), "items", ())
        listed = len(values) > 1 or isinstance(context.content(values[0]), (Tuple, List))
        if not (listed and items and getattr(key, "value", key) is None and all(map(_is_number, items))):
            return context.call(_search, [comparison, Tuple(values) if len(values) > 1 else values[0], key, default])
        best = items[0]
        for item in items[1:]:
            is_alike = context.rules.unifies or abstract.number_type(best) == abstract.number_type(item)
            number = context.rules.join([best, item]) if is_alike else None
            if number and number.type.is_integer and not (isinstance(best, Static) and isinstance(item, Static)):
                operands = (context.scalar(side, number.type) for side in (best, item))
                best = Scalar(context.compute(opcode, *operands), number.weak)
            else:
                best = choose(context, context.truth(context.operate(comparison, item, best)), item, best)
        return best

    return TakesMixed(extreme)


implements(min)(_extreme("lt", ops.MINIMUM))
implements(max)(_extreme("gt", ops.MAXIMUM))


@implements(sorted)
def sorted_list(iterable: Any, *, key: Any = None, reverse: bool = False) -> list[Any]:
    """An insertion network, which is stable and indexes only with constants."""
    pairs = [(item if key is None else key(item), item) for item in iterable]
    for end in tuple(range(1, len(pairs))):
        for place in tuple(range(end, 0, -1)):
            left, right = pairs[place - 1], pairs[place]
            if left[0] < right[0] if reverse else right[0] < left[0]:
                pairs[place - 1], pairs[place] = right, left
    return [item for _, item in pairs]


@implements(itertools.count)
def _count(start: Any = 0, step: Any = 1) -> Lazy[Any]:
    while True:
        yield start
        start = start + step


@implements(itertools.chain)
def _chain(*iterables: Any) -> Lazy[Any]:
    if len(iterables) > 1:
        yield from _chain(*iterables[: len(iterables) // 2])
        yield from _chain(*iterables[len(iterables) // 2 :])
    elif iterables:
        yield from iterables[0]


@implements(itertools.repeat)
def _repeat(item: Any, times: Any = None) -> Any:
    return (item for _ in (_count() if times is None else range(times)))


@implements(itertools.islice)
def _islice(iterable: Any, *bounds: Any) -> Any:
    start, stop, step = slice(*bounds).start or 0, slice(*bounds).stop, slice(*bounds).step or 1
    numbered = zip(_count() if stop is None else range(max(start, stop)), iterable)  # noqa: B905
    return (item for position, item in numbered if position >= start and (position - start) % step == 0)


@implements(itertools.pairwise)
def _pairwise(iterable: Any) -> Lazy[Any]:
    items = iter(iterable)
    for previous in items:
        for item in items:
            yield previous, item
            previous = item


@implements(itertools.accumulate)
def _accumulate(iterable: Any, func: Any = None, *, initial: Any = None) -> Lazy[Any]:
    items = iter(iterable) if initial is None else _chain((initial,), iterable)
    for total in items:
        yield total
        for item in items:
            total = (operator.add if func is None else func)(total, item)
            yield total


def _arrangements(function: Any) -> Primitive:
    """Return what stands for `itertools.combinations` or its kin. The host arranges the positions."""

    def arrange(context: Context, iterable: Abstract, r: Any = None) -> Abstract:
        items, length = context.unpack(iterable), context.static(r, "the length of an arrangement")
        places = folding.evaluate(context, _first_arrangements, function, len(items), length)
        chosen = [tuple(items[place] for place in each) for each in context.static(places, "the positions")]
        if len(chosen) > limits.UNROLL:
            raise CompileError(f"{function.__name__}() gives more than {limits.UNROLL} items", "write nested loops")
        return iteration.iterate(context, abstract.lift(tuple(chosen)))

    return Primitive(arrange)


def _first_arrangements(function: Any, count: int, length: int | None) -> tuple[tuple[int, ...], ...]:
    return tuple(itertools.islice(function(range(count), length), limits.UNROLL + 1))


for _function in (itertools.combinations, itertools.combinations_with_replacement, itertools.permutations):
    implements(_function)(_arrangements(_function))


def first_position(low: int, high: int, is_before: Any) -> int:
    """Return the first position from `low` to `high` for which `is_before` is false, by bisection."""
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if is_before(middle) else (low, middle)
    return low


def _bisection(is_before: Any) -> Any:
    def search(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
        if lo < 0:
            raise ValueError("lo must be non-negative")
        high = len(a) if hi is None else int(hi)
        return first_position(int(lo), high, lambda place: is_before(a[place] if key is None else key(a[place]), x))

    return search


implements(bisect.bisect_left)(_bisection(lambda item, x: item < x))
implements(bisect.bisect_right)(_bisection(lambda item, x: not x < item))


@implements(np.ndenumerate)
def _enumerate_elements(arr: Any) -> Any:
    return ((index, arr[index]) for index in _indices(arr.shape))


@implements(getattr(np, "ndindex", None))
def _indices(*shape: Any) -> Any:
    return itertools.product(*[range(extent) for extent in (shape[0] if isinstance(shape[0], tuple) else shape)])


@implements(itertools.product)
def _cartesian(*iterables: Any, repeat: int = 1) -> Any:
    return _nested((), *[_pool(items) for items in iterables] * repeat)


def _pool(items: Any) -> Any:
    """Return the items as they are now. Rows and records are views, so they show later stores in Python too."""
    array = items.array if isinstance(items, Flat) else items
    if not isinstance(array, np.ndarray):
        return items if isinstance(items, range) else tuple(items)
    holds_numbers = array.dtype.names is None and (array.ndim == 1 or isinstance(items, Flat))
    return array.flatten() if holds_numbers and is_writable(array) else items


def _nested(prefix: tuple[Any, ...], *pools: Any) -> Any:
    if not pools:
        return iter((prefix,))
    if len(pools) == 1:
        return ((*prefix, item) for item in pools[0])
    return (items for item in pools[0] for items in _nested((*prefix, item), *pools[1:]))
