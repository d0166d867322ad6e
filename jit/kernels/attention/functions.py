"""The functions that users call: they check the arguments, allocate the results and launch the kernels."""

import math
import numbers
from typing import Any

import ml_dtypes
import numpy as np

import bytewarp as bw
from bytewarp.core import replay
from bytewarp.core.arguments.facts import VECTOR_BYTES
from bytewarp.core.library_call import LibraryCall
from bytewarp.kernels.arrays import Array, Shape, ceil_divide, narrow, with_extent
from bytewarp.kernels.attention import backward, forward, tilings
from bytewarp.kernels.attention.planning import kernel_of, plan
from bytewarp.kernels.attention.scores import MAX_LENGTH, Rules

_DTYPES = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
_FLOAT32 = np.dtype(np.float32)
_STATISTICS_GRANULE = 16
"""Every length of the statistics is then aligned alike, and compiles no variant of its own."""
_FOLDED_SCALES = 2.0**-100, 2.0**100
"""A scale in this range keeps the order of the products, so it can wait until their greatest is subtracted."""

Layout = tuple[Shape, Any]


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    score: Any = None,
    mask: Any = None,
    out: Any = None,
) -> Any:
    """Return `softmax(scale * q @ k.mT) @ v`, for float16 or bfloat16 arrays of batch × heads × length × depth.

    Depths are at most 256, and `scale` defaults to `1 / sqrt(depth)`. `k` and `v` may have fewer heads than `q`, each
    for a group of successive heads of `q`. With `causal`, query `i` attends to the keys up to `i`.

    `score(s, batch, head, query, key)` replaces each scaled score, and `mask(batch, head, query, key)` says whether a
    query attends to a key. Both are compiled into the kernel. A query that attends to nothing gives zeros.
    """
    call = LibraryCall("attention", out, q=q, k=k, v=v)
    result, statistics = call.check(forward_results, *call.inputs.values())
    rules = _rules(call, causal, scale, score, mask)
    _forward(call, rules, call.output(*result), call.scratch(*statistics))
    return call.finish()


def attention_forward(
    q: Any, k: Any, v: Any, *, causal: bool = False, scale: float | None = None, score: Any = None, mask: Any = None
) -> Any:
    """Return the result of `attention`, and the statistics of its softmax that `attention_backward` needs."""
    call = LibraryCall("attention_forward", q=q, k=k, v=v)
    results = call.check(forward_results, *call.inputs.values())
    rules = _rules(call, causal, scale, score, mask)
    _forward(call, rules, *[call.output(*layout) for layout in results])
    return call.finish()


def attention_backward(
    grad: Any,
    q: Any,
    k: Any,
    v: Any,
    result: Any,
    statistics: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    score: Any = None,
    mask: Any = None,
) -> Any:
    """Return the gradients of `q`, `k` and `v`, from that of the result.

    `result` and `statistics` are what `attention_forward` gave for the same arrays and settings.
    """
    call = LibraryCall("attention_backward", grad=grad, q=q, k=k, v=v, result=result, statistics=statistics)
    results = call.check(backward_results, *call.inputs.values())
    rules = _rules(call, causal, scale, score, mask)
    _backward(call, rules, *[call.output(*layout) for layout in results])
    return call.finish()


def forward_results(q: Any, k: Any, v: Any) -> list[Layout]:
    """Return the shapes and dtypes of the result and the statistics, or raise a ValueError."""
    if not q.ndim == k.ndim == v.ndim == 4:
        cause = "each array has the axes batch, head, position and depth"
    elif q.dtype not in _DTYPES or not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must all be float16 or all bfloat16, not {q.dtype}, {k.dtype} and {v.dtype}")
    elif q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        cause = "q and k must agree in batch and depth"
    elif k.shape[:3] != v.shape[:3]:
        cause = "k and v must agree in batch, heads and length"
    elif q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        cause = "the heads of q must be a multiple of those of k"
    elif not (0 < q.shape[3] <= tilings.MAX_DEPTH and 0 < v.shape[3] <= tilings.MAX_DEPTH):
        cause = f"a depth must be from 1 to {tilings.MAX_DEPTH}"
    else:
        statistics = *q.shape[:2], 2, _round_up(q.shape[2], _STATISTICS_GRANULE)
        return [((*q.shape[:3], v.shape[3]), q.dtype), (statistics, _FLOAT32)]
    raise ValueError(f"{cause}, but q, k and v have the shapes {q.shape}, {k.shape} and {v.shape}")


def backward_results(grad: Any, q: Any, k: Any, v: Any, result: Any, statistics: Any) -> list[Layout]:
    """Return the shapes and dtypes of the gradients, or raise a ValueError."""
    like_result, like_statistics = forward_results(q, k, v)
    given = ("grad", grad, like_result), ("result", result, like_result), ("statistics", statistics, like_statistics)
    for name, array, (shape, dtype) in given:
        if array.shape != shape or array.dtype != dtype:
            raise ValueError(f"`{name}` must be {dtype} of shape {shape}, not {array.dtype} of shape {array.shape}")
    return [(array.shape, array.dtype) for array in (q, k, v)]


def _unchanged(score: Any, *position: int) -> Any:
    return score


def _rules(call: LibraryCall, causal: Any, scale: Any, score: Any, mask: Any) -> Rules:
    q, k = call.inputs["q"], call.inputs["k"]
    if max(q.shape[2], k.shape[2]) > MAX_LENGTH:
        raise call.error(f"a length must be at most {MAX_LENGTH}")
    if not isinstance(causal, bool | np.bool_):
        raise call.error(f"`causal` must be True or False, not {causal!r}")
    if not (scale is None or isinstance(scale, numbers.Real)):
        raise call.error(f"`scale` must be a number, not {type(scale).__name__}")
    for name, function, first in (("score", score, "score, "), ("mask", mask, "")):
        if not (function is None or callable(function)):
            cause = f"`{name}` must be a function of ({first}batch, head, query, key), not {type(function).__name__}"
            raise call.error(cause)
    scale = 1 / math.sqrt(q.shape[3]) if scale is None else float(scale)
    if score is None and not _FOLDED_SCALES[0] < scale < _FOLDED_SCALES[1]:
        score = _unchanged
    return Rules(np.float32(scale), bool(causal), score, mask)


def _round_up(extent: int, multiple: int) -> int:
    return ceil_divide(extent, multiple) * multiple


def _aligned(call: LibraryCall, name: str) -> bw.DeviceArray:
    """Return an input, or else a copy that can be fetched ahead. The kernels read it many times, and the copy once."""
    array = call.inputs[name]
    if array.strides[3] == array.itemsize and math.gcd(array.pointer, *array.strides[:3]) % VECTOR_BYTES == 0:
        return array
    padded = with_extent(array.shape, 3, _round_up(array.shape[3], VECTOR_BYTES // array.itemsize))
    copy = narrow(call.scratch(padded, array.dtype), 3, 0, array.shape[3])
    replay.copy(copy, array, call.stream)
    return copy


def _is_empty(call: LibraryCall, *results: bw.DeviceArray) -> bool:
    """Say whether there are no queries or no keys, and in that case fill the results with zeros."""
    if call.inputs["q"].size and call.inputs["k"].size:
        return False
    for result in results:
        replay.copy(result, np.zeros((), result.dtype), call.stream)
    return True


def _launch(call: LibraryCall, body: Any, rules: Rules, tiling: tilings.Tiling, *passes: tuple[Array, ...]) -> None:
    """Launch a kernel once for each tuple of arrays."""
    q, k, v = (call.inputs[name] for name in "qkv")
    schedule, blocks = plan(call, rules, tiling, body is backward.key_gradients, q, k)
    depths = tilings.tile_depth(q.shape[3]), tilings.tile_depth(v.shape[3])
    for arrays in passes:
        kernel_of(body, tiling.threads, tiling.blocks)[blocks, tiling.threads, call.stream](
            *arrays, rules, schedule, depths
        )


def _forward(call: LibraryCall, rules: Rules, result: bw.DeviceArray, statistics: bw.DeviceArray) -> None:
    if not _is_empty(call, result, statistics):
        q, k, v = (_aligned(call, name) for name in "qkv")
        chosen = tilings.choose_tilings(call.device, max(q.shape[3], v.shape[3]), q.shape[2], k.shape[2], rules)
        _launch(call, forward.attend, rules, chosen.forward, (q, k, v, result, statistics))


def _backward(call: LibraryCall, rules: Rules, grad_q: Array, grad_k: Array, grad_v: Array) -> None:
    if _is_empty(call, grad_q, grad_k, grad_v):
        return
    grad, q, k, v, result, statistics = (_aligned(call, name) for name in call.inputs)
    means = call.scratch((*q.shape[:2], statistics.shape[3]), _FLOAT32)
    chosen = tilings.choose_tilings(call.device, max(q.shape[3], v.shape[3]), q.shape[2], k.shape[2], rules)
    _launch(call, backward.query_gradients, rules, chosen.queries, (grad, q, k, v, result, statistics, means, grad_q))
    passes = [(grad_k, grad_v)] if chosen.one_pass else [(grad_k, None), (None, grad_v)]
    _launch(
        call, backward.key_gradients, rules, chosen.keys, *[(grad, q, k, v, statistics, means, *it) for it in passes]
    )
