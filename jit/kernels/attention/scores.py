"""What becomes of the products of queries and keys before the softmax: the scale, `score`, and the masks."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import bytewarp as bw
from bytewarp import tiles

Tile = Any
LOG2_E = math.log2(math.e)
MAX_LENGTH = 1 << 30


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
    """The rules for one head of the queries. A user's function sees no position that lies beyond the lengths."""

    rules: Rules
    batch: int
    index: int
    queries: int
    keys: int

    def logits(self, products: Tile, query: Tile, key: Tile) -> Tile:
        return products if self.rules.score is None else tiles.map(self._score, products, query, key)

    def logits_and_slopes(self, products: Tile, query: Tile, key: Tile) -> tuple[Tile, Tile | None]:
        """Also return the derivative of `score` by its first argument, if there is a `score`."""
        if self.rules.score is None:
            return products, None
        both: tuple[Tile, Tile] = tiles.map(self._score_and_slope, products, query, key)
        return both

    def masked(self, logits: Tile, query: Tile, key: Tile) -> Tile:
        return tiles.map(self._masked, logits, query, key)

    def allows(self, query: Any, key: Any) -> Any:
        """Say whether a key exists, and a query attends to it."""
        last = np.int32(self.keys - 1)
        allowed = key <= (min(query, last) if self.rules.causal else last)
        if self.rules.mask is not None:
            allowed &= bool(bw.checked(self.rules.mask, *self._arguments(query, key)))
        return allowed

    def _arguments(self, query: Any, key: Any) -> tuple[int, int, int, int]:
        return self.batch, self.index, _clamped(query, self.queries), _clamped(key, self.keys)

    def _modified(self, score: Any, query: Any, key: Any) -> Any:
        return np.float32(bw.checked(self.rules.score, score, *self._arguments(query, key)))

    def _score(self, product: Any, query: Any, key: Any) -> Any:
        return self._modified(product * self.rules.scale, query, key)

    def _score_and_slope(self, product: Any, query: Any, key: Any) -> Any:
        return bw.value_and_derivative(self._modified, product * self.rules.scale, query, key)

    def _masked(self, logit: Any, query: Any, key: Any) -> Any:
        # A query beyond the length is zeros, which add nothing to a gradient unless `score` makes them infinite.
        counts = self.rules.score is None or query < self.queries
        return np.where(counts & self.allows(query, key), logit, -np.inf)


def _clamped(position: Any, length: int) -> int:
    """The mask shows the compiler that sums and differences of positions fit 32 bits."""
    return int(min(position, np.int32(length - 1))) & (MAX_LENGTH - 1)


def positions(start: int, count: int) -> Tile:
    return np.int32(start) + tiles.arange(count, np.int32)
