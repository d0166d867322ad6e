"""What becomes of the products of queries and keys before the softmax: the scale, `score`, and the masks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import tiles
from bytewarp.core.user_functions import with_inexact

Tile = Any
LOG2_E = math.log2(math.e)
MAX_LENGTH = 1 << 30
_NOT_A_BOOL = "`mask` must return a bool. Write `not x`, since `~x` of a Python bool is an int, or compare with `!= 0`"


@dataclass
class Rules:
    """The settings of one call."""

    scale: np.float32
    causal: bw.Const[bool]
    score: Any
    mask: Any

    @property
    def exponent(self) -> Any:
        """What makes a difference of logits a power of two. With no `score`, the scale waits until then."""
        return self.scale * LOG2_E if self.score is None else np.float32(LOG2_E)


@dataclass
class Head:
    """The rules for one head of the queries."""

    rules: Rules
    batch: int
    index: int
    queries: int
    keys: int
    is_ragged: bool
    """A constant: tiles may reach beyond the lengths. The user's functions never see such positions."""

    def logits(self, products: Tile, query: Tile, key: Tile) -> Tile:
        if self.rules.score is None:
            return products
        return tiles.map(with_inexact, self._logit, products, query, key)

    def logits_and_slopes(self, products: Tile, query: Tile, key: Tile) -> Any:
        """Also return the derivatives of `score` by its first argument, or None if there is no `score`."""
        if self.rules.score is None:
            return products, None
        return tiles.map(with_inexact, self._logit_and_slope, products, query, key)

    def masked(self, logits: Tile, query: Tile, key: Tile) -> Tile:
        return tiles.map(self._masked, logits, query, key)

    def allows(self, query: Any, key: Any) -> Any:
        """Say whether a key exists, and a query attends to it."""
        if self.rules.causal:
            allowed = key <= self._clamped(query, self.keys)
        else:
            allowed = not self.is_ragged or key < self.keys
        if self.rules.mask is not None:
            found = bw.checked(self.rules.mask, *self._arguments(query, key))
            bw.static_assert(np.array([found]).dtype == np.bool_, _NOT_A_BOOL)
            allowed &= bool(found)
        return allowed

    def _clamped(self, position: Any, length: int) -> Any:
        return min(position, np.int32(length - 1)) if self.is_ragged else position

    def _arguments(self, query: Any, key: Any) -> tuple[int, int, int, int]:
        return self.batch, self.index, int(self._clamped(query, self.queries)), int(self._clamped(key, self.keys))

    def _modified(self, score: Any, query: Any, key: Any) -> Any:
        return np.float32(bw.checked(self.rules.score, score, *self._arguments(query, key)))

    def _logit(self, product: Any, query: Any, key: Any) -> Any:
        return self._modified(product * self.rules.scale, query, key)

    def _logit_and_slope(self, product: Any, query: Any, key: Any) -> Any:
        return bw.value_and_derivative(self._modified, product * self.rules.scale, query, key)

    def _masked(self, logit: Any, query: Any, key: Any) -> Any:
        # A query beyond the length is zeros, which add nothing to a gradient unless `score` makes them infinite.
        counts = self.rules.score is None or not self.is_ragged or query < self.queries
        return np.where(counts & self.allows(query, key), logit, -np.inf)


def positions(start: int, count: int) -> Tile:
    """The `&` changes nothing, but shows the compiler that differences of positions fit 32 bits."""
    return np.int32(start & (MAX_LENGTH - 1)) + tiles.arange(count, np.int32)
