"""The tile sizes for each card and depth. They fit the registers and shared memory, and are otherwise estimates."""

from typing import NamedTuple

import bytewarp as bw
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
_HOPPER_SHORT = _HOPPER | {64: _HOPPER[64]._replace(queries=_PAIRED), 128: _HOPPER[128]._replace(forward=_PAIRED)}
_SHORT = 2048
"""Where a query attends to fewer keys than this, a block spends much of its time on its start and its end."""
_AMPERE = {
    64: Tilings(Tiling(128, 64, 128), Tiling(64, 64, 128), Tiling(64, 32, 128)),
    128: Tilings(Tiling(64, 64, 128), Tiling(64, 32, 128), Tiling(64, 32, 128)),
    256: Tilings(Tiling(64, 32, 128), Tiling(64, 16, 128), Tiling(64, 16, 128), one_pass=False),
}
_TURING = Tilings(Tiling(32, 32, 256), Tiling(32, 32, 256), Tiling(32, 32, 256))
_CPU = Tilings(*[Tiling(16, 32, 64, 1, widens=True)] * 3)


def tile_depth(depth: int) -> int:
    """Return the depth of the tiles for an array. Zeros make up the difference."""
    return max(1 << (depth - 1).bit_length(), 16)


def choose_tilings(device: bw.Device, depth: int, keys: int, rules: Rules) -> Tilings:
    if device.target == "cpu":
        return _CPU
    if device.compute_capability < (8, 0):
        return _TURING
    depth = max(tile_depth(depth), 64)
    if device.compute_capability != (9, 0):
        chosen = _AMPERE[depth]
    elif rules.score is None and rules.mask is None:
        chosen = (_HOPPER_SHORT if keys >> rules.causal < _SHORT else _HOPPER)[depth]
    else:  # More warps hide the latencies of a user's arithmetic, and narrower tiles follow a mask more closely.
        chosen = _HOPPER[depth]._replace(forward=_PAIRED) if depth < MAX_DEPTH else _HOPPER[depth]
    if rules.score is None:
        return chosen
    return chosen._replace(queries=_narrower(chosen.queries), keys=_narrower(chosen.keys))


def _narrower(tiling: Tiling) -> Tiling:
    """Leave registers for the slopes of a `score`, which are one more tile."""
    return tiling._replace(columns=max(tiling.columns // 2, 16))
