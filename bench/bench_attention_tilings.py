"""Attention's tile sizes, against others. A ratio below 1 names a tiling to put in jit/kernels/attention/tilings.py."""

import functools
from unittest import mock

import pytest

import bytewarp as bw
from bench.bench_attention import TOLERANCE, backward_of, in_float32, label, operands
from bench.harness import machine
from bytewarp.kernels.attention import functions, tilings
from bytewarp.kernels.attention.scores import Rules
from bytewarp.kernels.attention.tilings import Tiling

OVERLAPPED, PAIRED = functools.partial(Tiling, overlaps=True), functools.partial(Tiling, stages=2, blocks=2)
OTHERS = {
    ("forward", 64): [OVERLAPPED(128, 128, 256), OVERLAPPED(192, 128, 384), PAIRED(128, 64, 256)],
    ("forward", 128): [
        OVERLAPPED(128, 128, 256),
        OVERLAPPED(128, 160, 256),
        Tiling(128, 128, 256),
        PAIRED(128, 64, 256),
    ],
    ("forward", 256): [Tiling(128, 64, 256), OVERLAPPED(128, 80, 256, 2)],
    ("queries", 64): [Tiling(128, 128, 256), Tiling(192, 96, 384), PAIRED(128, 64, 256)],
    ("queries", 128): [Tiling(128, 64, 256), Tiling(192, 64, 384)],
    ("keys", 64): [Tiling(128, 64, 256), Tiling(192, 64, 384), PAIRED(128, 32, 256)],
    ("keys", 128): [Tiling(128, 64, 256, 2), Tiling(128, 48, 256)],
}
"""For each kernel and depth. They suit Hopper; one that does not fit the card is left out, with a warning."""
CASES = machine.choose(OTHERS, {(kernel, 64): [Tiling(16, 16, 32, 1, widens=True)] for kernel in ("forward", "keys")})


@pytest.mark.parametrize(
    ("length", "causal"), machine.choose([(1024, True), (4096, True), (8192, False)], [(45, True)])
)
@pytest.mark.parametrize(("kernel", "depth"), CASES)
def bench_tilings(compare, kernel, depth, length, causal):
    q, k, v, grad = operands(length, depth)
    default = tilings.choose_tilings(bw.current_device(), depth, length, length, Rules(1, causal, None, None))
    # The undeclared functions, since a replayed call would keep its first tiling.
    if kernel == "forward":
        work, reference = functools.partial(functions.attention, q, k, v), in_float32(q, k, v, causal)
    else:
        saved = functions.attention_forward(q, k, v, causal=causal)
        work = functools.partial(functions.attention_backward, grad, q, k, v, *saved)
        reference = backward_of(in_float32, q, k, v, grad, causal)()

    def run(chosen):
        with mock.patch.object(tilings, "choose_tilings", lambda *_: chosen):
            return work(causal=causal)

    def side(tiling):
        return functools.partial(run, default._replace(**{kernel: tiling}))

    ours = side(getattr(default, kernel))
    peers = {"the same": ours} | {str(tuple(tiling[:6])): side(tiling) for tiling in CASES[kernel, depth]}
    compare(
        "Attention's tilings", f"{kernel}, {label(q, causal)}", ours, peers, reference=reference, tolerance=TOLERANCE
    )
