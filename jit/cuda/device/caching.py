"""Loads and stores with a hint to the caches, such as `ldcs(array, index)` and `stwt(array, index, value)`."""

from __future__ import annotations

from typing import Any

from bytewarp.cuda.semantics.numbers import primitive, typed
from bytewarp.lowering.intrinsics.memory import access
from bytewarp.tracer.context import Context
from bytewarp.tracer.values.abstract import Abstract, Tuple


def _load(name: str, hint: str) -> Any:
    @primitive(name)
    def rule(context: Context, array: Abstract, i: Abstract) -> Abstract:
        return context.unpack(context.call(access.load, [array, i, 1, hint]))[0]

    return rule


def _store(name: str, hint: str) -> Any:
    @primitive(name)
    def rule(context: Context, array: Abstract, i: Abstract, value: Abstract) -> None:
        context.call(access.store, [array, i, Tuple([typed(value)]), hint])

    return rule


ldca, ldcg, ldcs = _load("ldca", "all"), _load("ldcg", "l2"), _load("ldcs", "streaming")
ldlu, ldcv = _load("ldlu", "last_use"), _load("ldcv", "uncached")
stwb, stcg = _store("stwb", "write_back"), _store("stcg", "l2")
stcs, stwt = _store("stcs", "streaming"), _store("stwt", "write_through")
