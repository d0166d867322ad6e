"""A recorded call, with each array as a place in an argument, a result or one block of temporaries.

It holds no device memory, so threads may share it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from bytewarp.acceleration.arrays import libraries
from bytewarp.acceleration.arrays.exchange import Exchange
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.replay.surroundings import IMMUTABLE
from bytewarp.acceleration.report import Launch
from bytewarp.runtime import DeviceArray
from bytewarp.runtime.memory.allocation import Allocation, Memory

_ALIGNMENT = 256
_TEMPORARIES = -1
Builder = Callable[[list[Any]], Any]


class _Places:
    """Numbers the distinct views of a recording. Its blocks are the arguments, the results and then the temporaries."""

    def __init__(self, exchange: Exchange) -> None:
        self.views: dict[tuple[Any, ...], int] = {}
        """Each is a block, an offset, a shape, strides, a dtype and whether it is read-only."""
        self.result_sizes: list[int] = []
        self.temporary_size = 0
        self._arguments = [(view, *view.byte_range) for view in exchange.views.values()]
        self._origins: dict[Memory, tuple[int, int]] = {}
        """The block that takes the place of some memory, and the address that is then at its start."""
        self._numbers: dict[int, int] = {}
        for _, storage in exchange.results.values():
            if storage.memory not in self._origins and self._in_argument(storage) is None:
                for each in (storage, exchange.moved.get(storage.memory, storage)):
                    self._origins[each.memory] = len(self._arguments) + len(self.result_sizes), each.pointer
                self.result_sizes.append(storage.size)

    def number(self, array: DeviceArray) -> int:
        if id(array) not in self._numbers:
            block, origin = self._in_argument(array) or self._origin(array.memory)
            view = block, array.pointer - origin, array.shape, array.strides, array.dtype, array.readonly
            self._numbers[id(array)] = self.views.setdefault(view, len(self.views))
        return self._numbers[id(array)]

    def _in_argument(self, array: DeviceArray) -> tuple[int, int] | None:
        for block, (view, low, high) in enumerate(self._arguments):
            if view.memory is array.memory and low <= array.pointer < high:
                return block, view.pointer
        return None

    def _origin(self, memory: Memory) -> tuple[int, int]:
        if memory not in self._origins:
            if type(memory) is not Allocation:
                raise Unsupported("a kernel uses memory from elsewhere")
            self._origins[memory] = _TEMPORARIES, memory.pointer - self.temporary_size
            self.temporary_size += -(-memory.nbytes // _ALIGNMENT) * _ALIGNMENT
        return self._origins[memory]


class Script:
    """Raises Unsupported if the call's result is more than arrays and immutable values in plain containers."""

    def __init__(self, launches: Sequence[Launch], exchange: Exchange, result: Any, holds: Callable[[], bool]) -> None:
        places = _Places(exchange)
        self.holds = holds
        """Says whether the function's globals and the like are still as they were."""
        self._library = exchange.library
        self._exports = [places.number(array) for array, _ in exchange.results.values()]
        self._result = _builder(result, {key: n for n, key in enumerate([*exchange.views, *exchange.results])}, set())
        self._constants: list[Any] = []
        self._launches = [
            (launch, operator.itemgetter(*[self._position(value, places) for value in arguments]))
            for launch, arguments in launches
        ]
        self._constants.reverse()
        self._views, self._sizes = list(places.views), [*places.result_sizes, places.temporary_size]

    def _position(self, value: Any, places: _Places) -> int:
        if type(value) is DeviceArray:
            return places.number(value)
        self._constants.append(value)
        return -len(self._constants)

    def allocate(self, like: Any, views: list[DeviceArray]) -> list[DeviceArray]:
        """Return the blocks for a replay on these arguments."""
        return views + [libraries.allocate(self._library, like, views[0].device, n) for n in self._sizes if n]

    def replay(self, given: list[Any], blocks: list[DeviceArray]) -> Any:
        values = [
            DeviceArray(blocks[block].memory, blocks[block].pointer + offset, shape, strides, dtype, readonly)
            for block, offset, shape, strides, dtype, readonly in self._views
        ] + self._constants
        for launch, pick in self._launches:
            launch(*pick(values))
        return self._result(given + [libraries.export(self._library, values[number]) for number in self._exports])


def _builder(value: Any, arrays: dict[int, int], seen: set[int]) -> Builder:
    """Return what makes the like of a result from the arguments and the new arrays, which `arrays` numbers."""
    kind = type(value)
    if id(value) in arrays:
        return operator.itemgetter(arrays[id(value)])
    if kind in IMMUTABLE:
        return lambda _: value
    if kind not in (tuple, list, dict) or (kind is not tuple and id(value) in seen):
        raise Unsupported(f"the result holds a {kind.__name__}")
    seen.add(id(value))
    parts = [_builder(item, arrays, seen) for item in (value.items() if kind is dict else value)]
    return lambda made: kind([part(made) for part in parts])
