"""The tile sizes for each card and depth."""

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
    widens: bool = False
    """The products are of float32. The CPU compiles and runs those faster than its stand-ins for tensor cores."""


class Tilings(NamedTuple):
    """The tilings of the three kernels. Rows are queries, except in the one for the gradients of keys and values."""

    forward: Tiling
    queries: Tiling
    keys: Tiling
    one_pass: bool = True
    """The gradients of the keys and of the values fit the registers together."""


_HOPPER = {
    64: Tilings(Tiling(128, 128, 256, overlaps=True), Tiling(128, 128, 256), Tiling(128, 128, 256)),
    128: Tilings(Tiling(128, 128, 256, overlaps=True), Tiling(128, 128, 256), Tiling(128, 64, 256)),
    256: Tilings(Tiling(128, 64, 256, overlaps=True), Tiling(128, 32, 256), Tiling(128, 32, 256), one_pass=False),
}
_TALL = Tiling(192, 128, 384, overlaps=True)
"""At depth 64 the softmax takes as long as the products, and a third warpgroup fills the gaps."""
_TALL_FROM = 2048
"""Below this many queries, or twice as many if causal, the taller tiles cover over a tenth more than is needed."""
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


def choose_tilings(device: bw.Device, depth: int, queries: int, rules: Rules) -> Tilings:
    if device.target == "cpu":
        return _CPU
    if device.compute_capability < (8, 0):
        return _TURING
    chosen = (_HOPPER if device.compute_capability == (9, 0) else _AMPERE)[max(tile_depth(depth), 64)]
    if rules.score is not None:  # Its slopes are one more tile to hold.
        return chosen._replace(queries=_narrower(chosen.queries), keys=_narrower(chosen.keys))
    if chosen is _HOPPER[64] and rules.mask is None and queries >= _TALL_FROM << rules.causal:
        return chosen._replace(forward=_TALL)
    return chosen


def _narrower(tiling: Tiling) -> Tiling:
    return tiling._replace(columns=max(tiling.columns // 2, 16))
