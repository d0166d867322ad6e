"""Block-level NumPy: arrays of constant shape that the threads of a block hold together. See docs/tiles.md."""

from bytewarp.tiles import operations as _operations
from bytewarp.tiles.functions import (
    add,
    arange,
    for_each,
    from_values,
    full,
    load,
    map,
    ones,
    scan,
    store,
    stream,
    zeros,
)
from bytewarp.tiles.owners import owned_by
from bytewarp.tiles.ring import Ring
from bytewarp.tiles.tile import BlockTile
from bytewarp.tracer.mir.ir import Module as _Module

__all__ = [
    "BlockTile",
    "Ring",
    "add",
    "arange",
    "for_each",
    "from_values",
    "full",
    "load",
    "map",
    "ones",
    "owned_by",
    "scan",
    "store",
    "stream",
    "zeros",
]


def _lower_tiles(module: _Module) -> None:
    from bytewarp.tiles.lower.transform import lower_tiles  # Slow to import.

    lower_tiles(module)


for _opcode in _operations.ALL:
    _opcode.transform = _lower_tiles
