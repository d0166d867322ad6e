"""Block-level NumPy: arrays of constant shape that the threads of a block hold together. See docs/tiles.md."""

from bytewarp.tiles import operations as _operations
from bytewarp.tiles.functions import add, arange, from_values, full, load, map, store, stream, zeros
from bytewarp.tiles.lower.transform import lower_tiles as _lower_tiles
from bytewarp.tiles.ring import Ring
from bytewarp.tiles.tile import BlockTile

__all__ = ["BlockTile", "Ring", "add", "arange", "from_values", "full", "load", "map", "store", "stream", "zeros"]

for _opcode in _operations.ALL:
    _opcode.transform = _lower_tiles
