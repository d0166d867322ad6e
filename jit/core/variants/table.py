"""A kernel's variants in memory: picks the one for a call, and fetches or compiles it when there is none."""

from __future__ import annotations

import dataclasses
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import NamedTuple

from bytewarp.core import preconditions
from bytewarp.core.arguments.facts import RecordType
from bytewarp.core.arguments.reader import Arguments, SomeArray, with_arrays
from bytewarp.core.cache.keys import Uncacheable
from bytewarp.core.cache.store import Store
from bytewarp.core.options import Options
from bytewarp.core.variants.explanation import explain
from bytewarp.core.variants.request import Overlaps, Request
from bytewarp.core.variants.variant import Variant, compile_variant, is_hazard, load_variant, save_variant
from bytewarp.tracer.requests import ParameterValues
from bytewarp.tracer.signature import ArgumentType, ArrayType

_MAX_SIGNATURES = 1024
_MAX_VARIANTS_OF_A_SIGNATURE = 16
_MAX_SPECIALISED = 32
"""A signature may have this many more variants with facts compiled in. After that, requests for facts are declined."""

_log = logging.getLogger("bytewarp")
compiler_lock = threading.RLock()
"""LLVM is not safe for threads, and the rest of the compiler holds the GIL anyway."""


class CacheInfo(NamedTuple):
    """How often a kernel's code was found in memory, found on the disk, and compiled."""

    hits: int
    disk_hits: int
    compiles: int


class Signature(NamedTuple):
    types: tuple[ArgumentType, ...]
    """With `SomeArray` for each array."""
    arrays: tuple[ArrayType, ...]
    target: str
    arch: str
    small_grid: bool
    axes: tuple[int, int] | None = (3, 3)
    max_threads: int | None = None
    """The size of block that the code must fit, where it came out with too many registers for a launch."""

    @classmethod
    def of(cls, arguments: Arguments, types: dict[str, ArrayType], target: str, arch: str, small: bool) -> Signature:
        arrays = tuple(
            RecordType(**vars(types[name])) if kind.record else preconditions.annotated(types[name], name, arguments)
            for kind, name, _ in arguments.leaves
            if isinstance(kind, SomeArray)
        )
        return cls(arguments.types, arrays, target, arch, small)


class Table:
    """The variants of one kernel."""

    def __init__(self, function: FunctionType, options: Options) -> None:
        self._function = function
        self._options = options
        self._variants: dict[Signature, tuple[Variant, ...]] = {}
        self._latest: Variant | None = None
        self.hits = self.disk_hits = self.compiles = 0

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.disk_hits, self.compiles)

    def variants(self) -> list[Variant]:
        return [variant for variants in self._variants.values() for variant in variants]

    def select(
        self, signature: Signature, overlaps: Overlaps, observe: bool = False, values: ParameterValues = ()
    ) -> tuple[Variant, bool]:
        """Return the variant for a call whose arrays at these positions overlap, and whether it was in memory.

        The call's `values` must meet the variant's facts, and answer the compiler's requests if there is none yet.
        """
        variant = self._find(signature, overlaps, values)
        if variant is None:
            with compiler_lock:
                variant = self._find(signature, overlaps, values)
                if variant is None:
                    return self._create(signature, overlaps, values, observe), False
        self.hits += 1
        return variant, True

    def _current(self, signature: Signature) -> Iterator[Variant]:
        return filter(Variant.is_current, self._variants.get(signature, ()))

    def _find(self, signature: Signature, overlaps: Overlaps, values: ParameterValues) -> Variant | None:
        for variant in self._current(signature):
            if variant.suits(overlaps) and all(fact.holds(values) for fact in variant.compiled.facts):
                return variant
        return None

    def _create(self, signature: Signature, overlaps: Overlaps, values: ParameterValues, observe: bool) -> Variant:
        options = self._options.for_compiler(signature.target, signature.arch, signature.small_grid)
        options = dataclasses.replace(
            options, axes=signature.axes, max_threads=signature.max_threads or options.max_threads
        )
        if options.backend is not None and backend_target(self._options) != signature.target:
            options = dataclasses.replace(options, backend=None)
        types = with_arrays(signature.types, iter(signature.arrays))
        siblings = list(self._current(signature))
        exclusive = not (is_hazard(siblings[0].written, overlaps) if siblings else overlaps)
        answers = tuple(values) if _count_specialised(siblings) < _MAX_SPECIALISED else ()
        request = Request(self._function, types, options, exclusive, answers, () if siblings else overlaps)
        variant, compiled = self._obtain(request, signature, observe)
        if not variant.suits(overlaps):
            # Only the whole compiler knows for sure which arrays are written, and so whether the overlap matters.
            other, again = self._obtain(request.settled(not variant.request.exclusive), signature, observe)
            compiled |= again
            if variant.request.exclusive or other.suits(overlaps):
                variant = other
        for notice in variant.notices:
            warnings.warn_explicit(notice.message, notice.cls, notice.file, notice.line)
        self.compiles += compiled
        self.disk_hits += not compiled
        self._remember(signature, variant)
        return variant

    def _obtain(self, request: Request, signature: Signature, observe: bool) -> tuple[Variant, bool]:
        """Return a variant, and whether it had to be compiled."""
        _honour_log_switch()
        name, store, start = self._function.__qualname__, Store.default(), time.perf_counter()
        try:
            variant = load_variant(request, store)
        except Uncacheable:
            variant = None
        if variant is not None:
            _log.info("loaded %s for %s from %s", name, signature.arch, store.folder)
            return variant, False
        variant, inputs = compile_variant(request, observe)
        if _log.isEnabledFor(logging.INFO):
            reason = explain(variant.request, self._variants.get(signature, ()), self._latest)
            milliseconds = 1e3 * (time.perf_counter() - start)
            _log.info("compiled %s for %s in %.0f ms: %s", name, variant.compiled.target, milliseconds, reason)
        try:
            save_variant(variant, inputs, store)
        except Uncacheable as error:
            _log.info("%s is not kept on the disk: %s", name, error)
        return variant, True

    def _remember(self, signature: Signature, variant: Variant) -> None:
        variants = (variant, *self._variants.get(signature, ()))
        # A variant keeps its captured arrays alive. One that is out of date stays, for two globals that take turns.
        stale = [known for known in variants if known.captured and not known.is_current()][1:]
        variants = tuple(known for known in variants if known not in stale)
        room = _MAX_VARIANTS_OF_A_SIGNATURE + min(_count_specialised(variants), _MAX_SPECIALISED)
        # A variant whose requests were declined suits every launch, so it is tried last.
        self._variants[signature] = tuple(sorted(variants[:room], key=lambda known: not known.compiled.facts))
        self._latest = variant
        if len(self._variants) > _MAX_SIGNATURES:
            del self._variants[next(iter(self._variants))]


def _count_specialised(variants: Sequence[Variant]) -> int:
    return sum(bool(variant.compiled.facts) for variant in variants)


def backend_target(options: Options) -> str | None:
    """Return where the code of the back end that the options name runs."""
    backend = options.backend
    if backend is None or backend in ("nvptx", "nvvm", "cpu"):
        return backend and ("cpu" if backend == "cpu" else "cuda")
    from bytewarp.lowering.backends.protocol import find_backend

    return find_backend(backend, "cuda").target


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"bytewarp: {record.getMessage()}", file=sys.stderr)


def _honour_log_switch() -> None:
    if os.environ.get("BYTEWARP_LOG", "0") not in ("", "0") and not any(type(h) is _Stderr for h in _log.handlers):
        _log.addHandler(_Stderr())
        _log.setLevel(logging.INFO)


if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread is halfway through.
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )
