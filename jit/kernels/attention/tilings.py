"""The tile sizes for each card and depth. Hopper's are measured, and the others just fit their cards."""

import dis
from types import FunctionType
from typing import Any, NamedTuple

import bytewarp as bw
from bytewarp.deferred.templates import Snapshot
from bytewarp.kernels.attention.scores import Rules

MAX_DEPTH = 256


class Tiling(NamedTuple):
    """A block owns `rows` positions, and takes `columns` of the other kind at each step."""

    rows: int
    columns: int
    threads: int
    stages: int | None = None
    overlaps: bool = False
    """The forward kernel works on a softmax while the tensor cores multiply the weights before it by their values."""
    blocks: int | None = None
    """So many must fit a multiprocessor, where one block's start and end then hide behind another's work."""
    widens: bool = False
    """The products are of float32. The CPU compiles and runs those faster than its stand-ins for tensor cores."""


class Tilings(NamedTuple):
    """The tilings of the three kernels. Rows are queries, except in the one for the gradients of keys and values."""

    forward: Tiling
    queries: Tiling
    keys: Tiling
    one_pass: bool = True
    """The gradients of the keys and of the values fit the registers together."""


_PAIRED = Tiling(128, 64, 256, 2, blocks=2)
_HOPPER = {
    64: Tilings(Tiling(128, 128, 256, 2, blocks=2), Tiling(128, 128, 256), Tiling(128, 128, 256)),
    128: Tilings(Tiling(128, 128, 256, overlaps=True), Tiling(128, 128, 256), Tiling(128, 64, 256)),
    256: Tilings(Tiling(128, 64, 256, overlaps=True), Tiling(128, 32, 256), Tiling(128, 32, 256), one_pass=False),
}
_HOPPER_LONG = {
    64: _HOPPER[64]._replace(queries=Tiling(192, 96, 384)),
    128: _HOPPER[128]._replace(forward=Tiling(128, 160, 256, overlaps=True), queries=Tiling(192, 64, 384)),
    256: _HOPPER[256]._replace(forward=Tiling(128, 80, 256, 2, overlaps=True)),
}
_HOPPER_SHORT = _HOPPER | {64: _HOPPER[64]._replace(queries=_PAIRED), 128: _HOPPER[128]._replace(forward=_PAIRED)}
_SHORT = 2048
"""Where a query attends to fewer keys than this, a block spends much of its time on its start and its end."""
_LONG = 4096
"""From so many on, larger tiles gain more than they waste at the edges. With `causal` it takes twice as many."""
_MAX_LIGHT_STEPS = 24
_AMPERE = {
    64: Tilings(Tiling(128, 64, 128), Tiling(64, 64, 128), Tiling(64, 32, 128)),
    128: Tilings(Tiling(64, 64, 128), Tiling(64, 32, 128), Tiling(64, 32, 128)),
    256: Tilings(Tiling(64, 32, 128), Tiling(48, 16, 96), Tiling(64, 16, 128), one_pass=False),
}
_SQUARE, _SMALL = Tiling(32, 32, 256), Tiling(16, 32, 64, 1, widens=True)
_TURING, _CPU = Tilings(_SQUARE, _SQUARE, _SQUARE), Tilings(_SMALL, _SMALL, _SMALL)


def tile_depth(depth: int) -> int:
    """Return the depth of the tiles for an array. Zeros make up the difference."""
    return max(1 << (depth - 1).bit_length(), 16)


def choose_tilings(device: bw.Device, depth: int, queries: int, keys: int, rules: Rules) -> Tilings:
    if device.target == "cpu":
        return _CPU
    if device.compute_capability < (8, 0):
        return _TURING
    depth, is_hopper = max(tile_depth(depth), 64), device.compute_capability == (9, 0)
    if rules.score is None and rules.mask is None:
        reach = keys >> rules.causal
        hopper = _HOPPER_SHORT if reach < _SHORT else _HOPPER if reach >> rules.causal < _LONG else _HOPPER_LONG
        return (hopper if is_hopper else _AMPERE)[depth]
    forward, by_queries, by_keys, one_pass = (_HOPPER if is_hopper else _AMPERE)[depth]
    gathers = _gathers(rules, keys)
    if is_hopper and depth < MAX_DEPTH and not (gathers or queries % _PAIRED.rows or keys % _PAIRED.columns):
        # More warps hide the functions' latencies, if those need few registers and no clamping.
        is_wide = depth == 64 and not keys % forward.columns and all(map(_is_light, (rules.score, rules.mask)))
        forward = forward if is_wide else _PAIRED._replace(stages=3) if depth == 64 else _PAIRED
    else:
        forward = _narrower(forward)._replace(blocks=None, overlaps=is_hopper)
    if gathers or rules.score is not None:
        by_queries, by_keys = _narrower(by_queries), _narrower(by_keys)
    return Tilings(forward, by_queries, by_keys, one_pass)


def _gathers(rules: Rules, keys: int) -> bool:
    """Guess whether the functions read an array by position, which takes registers: one of theirs is long enough."""
    (captured := Snapshot()).copy((rules.score, rules.mask))
    return any(extent >= keys for array in captured.leaves for extent in getattr(array, "shape", ()))


def _is_light(function: Any) -> bool:
    """Guess whether a function takes few registers: it is a short formula, and calls nothing."""
    if type(function) is not FunctionType:
        return function is None
    steps = list(dis.get_instructions(function))
    return len(steps) <= _MAX_LIGHT_STEPS and not any("CALL" in it.opname or it.argrepr == "**" for it in steps)


def _narrower(tiling: Tiling) -> Tiling:
    """Leave registers for one more tile, such as the slopes of a `score`."""
    return tiling._replace(columns=max(tiling.columns // 2, 16))
