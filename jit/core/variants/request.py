"""What is asked of the compiler, and how the disk cache keeps whatever was made of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from types import FunctionType
from typing import Any, NamedTuple

from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.lowering.options import CompileOptions
from bytewarp.tracer.reads import Reads, roots
from bytewarp.tracer.requests import ParameterValues, Question, Requests
from bytewarp.tracer.signature import ArgumentType

_MAX_RECIPES = 8
_OWN_BACKENDS = (None, "nvptx", "cpu")

Overlaps = Sequence[tuple[int, int]]
"""The pairs of a call's arrays, by position, that overlap."""


@dataclasses.dataclass(frozen=True)
class Request:
    """All that decides a variant's code, apart from what tracing reads."""

    function: FunctionType
    types: tuple[ArgumentType, ...]
    options: CompileOptions
    exclusive: bool
    """No array that the kernel writes overlaps another."""
    values: ParameterValues = ()
    """What answers the compiler's requests to the launcher. Only those answers reach the disk cache's key."""
    overlaps: Overlaps = ()
    """If the kernel turns out to write none of these, it is compiled as `exclusive` after all."""

    def settled(self, exclusive: bool) -> Request:
        return dataclasses.replace(self, exclusive=exclusive, overlaps=())

    @functools.cached_property
    def roots(self) -> list[Any]:
        return roots(self.function, self.types)

    @functools.cached_property
    def key(self) -> str:
        """Selects the lists of reads on the disk. Raises `Uncacheable` if there can be none."""
        options = self.options
        backend: Any = options.backend
        if backend not in _OWN_BACKENDS:
            from bytewarp.lowering.backends.protocol import find_backend

            backend = keys.describe_extension(find_backend(backend, options.trace.target))
        machine = ""
        if options.trace.target == "cpu":
            from bytewarp.lowering.backends.cpu.machine import host

            machine = repr(host())
        plain = dataclasses.replace(options, passes=None, transforms=(), backend=None, observe=None)
        passes = [keys.describe_extension(items) if items else items for items in (options.passes, options.transforms)]
        described = keys.describe((self.function.__code__, self.types, plain, self.exclusive))
        return keys.digest(keys.toolchain(), machine, backend, passes, described, Reads(self.roots).digest())


class Inputs(NamedTuple):
    """What a compilation read from the host, and what it asked of the launcher."""

    reads: Reads
    questions: list[Question]

    def key(self, request: Request) -> str:
        """Select the code on the disk, by what was read and by the answers that the request's launch gives."""
        return keys.digest(request.key, self.reads.digest(), Requests(request.values, self.questions).facts)


def load_entry(request: Request, store: Store) -> tuple[Inputs, Entry] | None:
    """Repeat the reads and questions of earlier traces. The same values and answers mean the same code."""
    index = store.load(request.key)
    for recipe, asked in index.record if index else ():
        if (reads := Reads.replay(request.roots, recipe)) is not None:
            inputs = Inputs(reads, [Question(*question) for question in asked])
            if (entry := store.load(inputs.key(request))) is not None:
                return inputs, entry
    return None


def save_entry(request: Request, inputs: Inputs, entry: Entry, store: Store) -> None:
    """Keep what was made of a trace. Raises `Uncacheable` if another process could not repeat its reads."""
    if (recipe := inputs.reads.recipe()) is None:
        raise keys.Uncacheable("it uses a primitive or an object that another process could not check")
    store.save(inputs.key(request), entry)
    index = store.load(request.key)
    known, latest = index.record if index else [], [recipe, list(map(list, inputs.questions))]
    if latest not in known:
        store.save(request.key, Entry([latest, *known][:_MAX_RECIPES]))
