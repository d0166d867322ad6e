"""What a type checker must know of a kernel. `make lint` checks this file, and fails on a needless `type: ignore`."""

from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import bytewarp as bw


def well_typed(x: NDArray[np.float32]) -> None:
    assert_type(bw.global_id(), int)
    assert_type(bw.thread_idx.x + bw.warp.lane(), int)
    assert_type(bw.shared(32, np.float32), NDArray[Any])
    assert_type(bw.shared_tile((64, 64), np.float16), bw.Tile)
    bw.atomic.add(x, 0, 1.0, scope="block")
    bw.mbarrier().wait(0)


def ill_typed(x: NDArray[np.float32]) -> None:
    bw.sync_threads(1, 2, 3)  # type: ignore[call-arg]
    bw.global_id("x")  # type: ignore[arg-type]
    bw.atomic.add(x, 1.0)  # type: ignore[call-arg]
    bw.warp.shufle(x[0], 0)  # type: ignore[attr-defined]
    print(bw.thread_idx.w)  # type: ignore[attr-defined]
    bw.sync_thread()  # type: ignore[attr-defined]
