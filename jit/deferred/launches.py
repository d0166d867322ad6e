"""What a framework must know about a launch before its arrays exist: which of them it writes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bytewarp.core.interception import Interceptable, intercepting
from bytewarp.core.kernel import Launch, without_frames
from bytewarp.deferred.templates import Template, build
from bytewarp.errors import Error, LaunchError
from bytewarp.runtime import Device, DeviceArray, default_stream
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.tracer.reads import Guard

_SPACING = 1 << 44
"""The distance between the made-up addresses of examples, which keeps them from overlapping."""


class Untraceable(LaunchError, NotImplementedError):
    """A call has effects that a graph cannot show. Dynamo breaks the graph at a NotImplementedError."""


class Analysis(NamedTuple):
    """A launch, as a compiler of graphs sees it."""

    names: dict[int, str]
    """What the kernel calls each array, by the position of its leaf."""
    written: set[int]
    run: Launch
    """Takes the launch's shape and arguments, and refuses to write any other array."""
    guards: list[Guard]


def open_launch(launch: Launch) -> tuple[Any, Any, list[Any]]:
    """Return a launch's kernel, its shape, and the arguments that it has already, as a method has its instance."""
    found: list[Any] = []
    with intercepting(lambda *arguments: found.extend(arguments)):
        launch()
    if not found:
        raise LaunchError(f"expected a launch, such as kernel.over(n) or kernel[grid, block], not {launch!r}")
    return found[0], found[1], found[2:]


def example_array(
    position: int, device: Device, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any], offset: int = 0
) -> DeviceArray:
    """Return an array with no memory, for the leaf at this position. `strides` and `offset` count elements."""
    pointer, steps = (position + 1) * _SPACING + offset * dtype.itemsize, [step * dtype.itemsize for step in strides]
    return DeviceArray(Borrowed(None, default_stream(device)), pointer, tuple(shape), tuple(steps), dtype)


def analyse(kernel: Interceptable, call: Template, examples: Sequence[Any]) -> Analysis:
    """Compile a launch for example leaves. `call` describes its shape and positional arguments, and its keywords."""
    try:
        with intercepting(None):
            arguments, keywords = build(call, examples)
            candidates = kernel._candidates(*arguments, **keywords)
    except Error as error:
        raise without_frames(error) from error.__cause__
    if candidates[0].configuration.stream is not None:
        raise Untraceable(f"{kernel.__name__} runs on the stream of the compiled function, so it cannot name another")
    if any(launch.variant.captured for launch in candidates):
        raise Untraceable(f"{kernel.__name__} uses a global array, which a graph cannot follow; pass it as an argument")
    positions = {id(example): position for position, example in enumerate(examples)}
    leaves = {name: positions[id(array)] for name, array in candidates[0].arguments.arrays.items()}
    writable = frozenset(name for launch in candidates for name in launch.written)
    names = {position: name for name, position in leaves.items()}
    guards = [guard for launch in candidates for guard in launch.variant.guards]
    return Analysis(names, {leaves[name] for name in writable}, _launcher(kernel, writable), guards)


@functools.cache
def _launcher(kernel: Interceptable, writable: frozenset[str]) -> Launch:
    return kernel._restricted(writable)._run
