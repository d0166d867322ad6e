"""The MIR operations on whole tiles. A tile is one SSA value, its *token*, until `lower` gives it registers.

An operation that makes tiles has their `shape` and element `types` as attributes. A function of elements is ordinary
MIR in a *region*: it runs from the operation that gives the elements to the next `tile_collect`.
"""

from __future__ import annotations

from bytewarp.lowering.intrinsic import Effect, Intrinsic
from bytewarp.tracer import types

TOKEN = types.U32
ALL: list[Intrinsic] = []


def _declare(name: str, doc: str, *traits: str, effects: Effect = Effect.NONE) -> Intrinsic:
    def rule() -> None:
        """Kernels reach the operation through the functions of `bytewarp.tiles`."""

    rule.__name__, rule.__doc__ = f"tile_{name}", doc
    writes = [0] if Effect.WRITE in effects else []
    ALL.append(
        Intrinsic(rule, effects=effects | Effect.ORDER, convergent=True, traits={"tile", *traits}, writes=writes)
    )
    return ALL[-1]


_VIEW = "The operands start with a view: a pointer, extents and strides in bytes, or with `geometry` a Tile's."
_ORDER = """A load's operands may be followed by the count, the first and the stride of its tiles' numbers. With
`order`, which names their type, the first is a pointer to them."""
_HINTS = """If those are a start plus strides times the index, `affine` has both. `window` has an axis and the range
along it outside of which the results are not used."""

LOAD = _declare("load", f"{_VIEW} The fill follows.", "uniform", effects=Effect.READ)
STREAM = _declare("stream", f"Opens a stream along `axis`. {_ORDER}", "uniform", effects=Effect.READ)
FETCH = _declare(
    "fetch", "A load's operands, a stream and the number of its next tile.", "uniform", effects=Effect.READ
)
STORE = _declare("store", f"{_VIEW} The tile follows.", effects=Effect.WRITE)
ADD = _declare("add", "As `tile_store`, but adds atomically.", "atomic", effects=Effect.READ | Effect.WRITE)
ARANGE = _declare("arange", "The positions along one axis.", "uniform")
TRANSPOSE = _declare("transpose", "Axis `n` is the operand's `axes[n]`, or for None a new one of 1.", "uniform")
GATHER = _declare(
    "gather", f"The first tile's elements at the positions in C order that the second holds. {_HINTS}", "uniform"
)
PRODUCT = _declare("product", "The matrix product of two tiles, plus a third if there is one.", "uniform")
MAP = _declare("map", "Begins a region with one element of each tile. The tiles have one rank, and broadcast.")
REDUCE = _declare("reduce", "Begins a region with two states to merge along `axes`. Takes tiles, then identities.")
SCAN = _declare("scan", "As `tile_reduce`, but gives the running `name`, sum or prod, of one tile along `axis`.")
COLLECT = _declare("collect", "Ends a region, and makes a tile of each operand.", "uniform")
ITEM = _declare("item", "The one element of a tile, in every thread.", "uniform")
VALUES = _declare("values", "Every `threads`th element of a 1-D tile, from the thread's rank on.")
FROM_VALUES = _declare("from_values", "The 1-D tile whose `tile_values` are the operands.", "uniform")
VIEW = _declare("view", "The first tile, which NumPy would make a view of the second.", "uniform")
UPDATE = _declare("update", "Marks that the tile has been updated in place, and so has a new token.")


def _owners() -> None:
    """Marks that the block has `count` owners of `threads`. It is no tile operation, so safe kernels refuse it."""


OWNERS = Intrinsic(_owners, name="tile_owners", effects=Effect.ORDER)
ALL.append(OWNERS)

# Only the lowering makes these.
AWAIT = _declare(
    "await", "Gives the first tile when all products but the latest `pending` have ended and read the rest."
)
RELEASE = _declare("release", "Frees the buffer of a stream's tile, or with `lags` that of its last such release.")
CLOSE = _declare("close", "Ends a stream.")

REGIONS = MAP, REDUCE, SCAN
READS, WRITES = (LOAD, STREAM, FETCH), (STORE, ADD)
