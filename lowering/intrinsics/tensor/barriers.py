"""mbarriers: barriers in shared memory that count arrivals and the bytes of asynchronous copies."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np

from bytewarp.lowering.intrinsic import Expansion, Needs, intrinsic
from bytewarp.lowering.intrinsics import emulation as cpu
from bytewarp.lowering.intrinsics.arguments import Bool, choice, is_none
from bytewarp.lowering.intrinsics.collectives import cluster
from bytewarp.lowering.intrinsics.tensor.arguments import (
    NOTHING,
    SYNCHRONISES,
    advance,
    bounded,
    fields_of,
    in_range,
    ssa_of,
)
from bytewarp.lowering.intrinsics.tensor.state import check_states
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Constant, Operation, Value
from bytewarp.tracer.types import BOOL, SHARED, U32
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static, Struct

_SIZE = 8
_COUNT_BITS = 20
_MOST = (1 << _COUNT_BITS) - 1
_PATIENCE = 2_000_000
"""In the multiprocessor's cycles, about a millisecond. The global timer is too slow to read in every wait."""
_AMPERE, _HOPPER = Needs(sm=80, ptx=71), Needs(sm=90, ptx=80)
_SCOPES = {"block": "cta", "cluster": "cluster"}


def barrier_pointer(context: Context, barrier: Abstract) -> Value:
    return ssa_of(fields_of(context, barrier, MBarrier, "the barrier", "make one with bw.mbarrier()")["_pointer"])


# On the CPU the word holds, from its lowest bit: the phase, the arrivals in a phase, those to come, the bytes to come.


def _read(pointer: Any) -> tuple[int, int, int, int]:
    word = int(cpu.view(pointer, (1,), np.int64)[0])
    arrivals = word >> 1 & _MOST
    assert arrivals > 0, "the mbarrier is not initialised"
    return word & 1, arrivals, word >> 1 + _COUNT_BITS & _MOST, word >> 1 + 2 * _COUNT_BITS


def _write(pointer: Any, phase: int, arrivals: int, pending: int, due: int) -> None:
    cpu.view(pointer, (1,), np.int64)[0] = ((due << _COUNT_BITS | pending) << _COUNT_BITS | arrivals) << 1 | phase


def account(pointer: Any, arrived: int, more_bytes: int) -> None:
    """Count arrivals and bytes on the CPU, and begin the next phase if that completes this one."""
    phase, arrivals, pending, due = _read(pointer)
    pending, due = pending - arrived, due + more_bytes
    assert pending >= 0, "the mbarrier has had more arrivals in one phase than it was initialised for"
    assert -_MOST <= due <= _MOST, "a phase of an mbarrier cannot count 2**20 bytes or more"
    if pending == 0 and due == 0:
        phase, pending = 1 - phase, arrivals
    _write(pointer, phase, arrivals, pending, due)


def require_rank(rank: Any) -> None:
    assert 0 <= rank < cluster.size(), "the cluster has no block of this rank"


def _init_on_cpu(pointer: Any, arrivals: Any) -> None:
    assert cpu.shared_address(pointer) % _SIZE == 0, "an mbarrier must lie at a multiple of 8 bytes"
    assert 0 < arrivals <= _MOST, "an mbarrier counts from 1 to 2**20 - 1 arrivals"
    _write(pointer, 0, int(arrivals), int(arrivals), 0)


@intrinsic(
    name="mbarrier_init",
    effects=SYNCHRONISES,
    validate=check_states,
    needs=_AMPERE,
    nvptx="mbarrier.init.shared.b64 [$0], $1;",
    cpu=Expansion(_init_on_cpu),
)
def init(context: Context, barrier: Abstract, arrivals: Abstract) -> None:
    """Begin phase 0 of an mbarrier. Each phase takes this many arrivals. One thread does it, before a block's sync."""
    context.emit(init, [barrier_pointer(context, barrier), in_range(context, arrivals, 1, _MOST, "the arrivals")])


def _invalidate_on_cpu(pointer: Any) -> None:
    _write(pointer, 0, 0, 0, 0)


@intrinsic(
    name="mbarrier_invalidate",
    effects=SYNCHRONISES,
    validate=check_states,
    needs=_AMPERE,
    nvptx="mbarrier.inval.shared.b64 [$0];",
    cpu=Expansion(_invalidate_on_cpu),
)
def invalidate(context: Context, barrier: Abstract) -> None:
    """End an mbarrier's life. It may then be initialised again."""
    context.emit(invalidate, [barrier_pointer(context, barrier)])


def _arrive_on_cpu(pointer: Any, amount: Any, block: Any, form: str, remote: bool, scope: str) -> None:
    if remote:
        require_rank(block)
    target = cpu.peer(pointer, block) if remote else pointer
    account(target, 1, int(amount) if form == "bytes" else 0)


def _arrive_needs(operation: Operation) -> Needs:
    plain = operation.attributes == {"form": "plain", "remote": False, "scope": "cta"}
    return _AMPERE if plain else _HOPPER


@intrinsic(
    name="mbarrier_arrive",
    effects=SYNCHRONISES,
    needs=_arrive_needs,
    validate=check_states,
    cpu=Expansion(_arrive_on_cpu),
)
def arrive(
    context: Context, barrier: Abstract, *, expect_bytes: Any = None, block: Any = None, scope: Any = "block"
) -> None:
    """Arrive at an mbarrier, without waiting.

    With `expect_bytes` the phase also waits for that many more bytes of TMA loads. With `block` the barrier is that of
    the block of this rank in the cluster. Earlier writes become visible to the waiters in `scope`, "block" or
    "cluster".
    """
    zero = Constant(U32, 0)
    operands = [
        barrier_pointer(context, barrier),
        zero if is_none(expect_bytes) else in_range(context, expect_bytes, 0, _MOST, "expect_bytes"),
        zero if is_none(block) else in_range(context, block, 0, 15, "the block's rank"),
    ]
    form = "plain" if is_none(expect_bytes) else "bytes"
    context.emit(arrive, operands, form=form, remote=not is_none(block), scope=_scope(context, scope))


def _scope(context: Context, scope: Abstract) -> str:
    return _SCOPES[choice(context, scope, "the scope", _SCOPES)]


@arrive.nvptx
def _arrive(emitter: Any, operation: Operation, pointer: Any, amount: Any, block: Any) -> None:
    attributes = operation.attributes
    expecting = attributes["form"] == "bytes"
    name = "mbarrier.arrive" + ".expect_tx" * expecting + ".release.cluster" * (attributes["scope"] == "cluster")
    rest = ", $amount;" if expecting else ";"
    if attributes["remote"]:
        mapping = ".reg .b32 remote; mapa.shared::cluster.u32 remote, $barrier, $block;"
        text = f"{{ {mapping} {name}.shared::cluster.b64 _, [remote]{rest} }}"
    else:
        text = f"{name}.shared.b64 _, [$barrier]{rest}"
    emitter.asm(text, barrier=pointer, amount=amount, block=block)


def _completed(pointer: Any, parity: Any) -> bool:
    return _read(pointer)[0] != int(parity)


def _test_on_cpu(pointer: Any, parity: Any, scope: str, patient: bool) -> bool:
    assert parity <= 1, "the parity must be 0 or 1"
    if patient:
        cpu.wait_until(lambda: _completed(pointer, parity))
        return True
    if not _completed(pointer, parity):
        cpu.pause()
    return _completed(pointer, parity)


def _emit_test(context: Context, barrier: Abstract, parity: Abstract, scope: Abstract, patient: bool) -> Abstract:
    operands = [barrier_pointer(context, barrier), in_range(context, parity, 0, 1, "the parity")]
    return Scalar(context.emit(test, operands, [BOOL], scope=_scope(context, scope), patient=patient)[0], True)


@intrinsic(
    name="mbarrier_test",
    effects=SYNCHRONISES,
    needs=lambda operation: _AMPERE if operation.attributes["scope"] == "cta" else _HOPPER,
    traits={"waits"},
    validate=check_states,
    cpu=Expansion(_test_on_cpu),
)
def test(context: Context, barrier: Abstract, parity: Abstract, *, scope: Any = "block") -> Bool:
    """Say whether the mbarrier's phase of this parity, 0 or 1, has completed."""
    return _emit_test(context, barrier, parity, scope, False)


@test.nvptx
def _test(emitter: Any, operation: Operation, pointer: Any, parity: Any) -> Any:
    attributes = operation.attributes
    # `try_wait` puts the thread to sleep for a while, which leaves the scheduler's slots to the threads at work.
    name = "try_wait" if attributes["patient"] and emitter.sm >= 90 else "test_wait"
    scope = ".acquire.cluster" * (attributes["scope"] == "cluster")
    text = f"mbarrier.{name}.parity{scope}.shared.b64 $done, [$barrier], $parity;"
    if attributes["patient"] and emitter.program.has_status:
        # A wait may end its thread if another has failed. It does so only once it is truly stuck: by then the rest of
        # its warpgroup is stuck too, and not in a wgmma, and no other block is still writing to this one.
        attempt = f"{text} @$done bra over;"
        text = (
            f"{{ .reg .b32 start, time; .reg .pred early; {attempt} mov.u32 start, %clock; again: {attempt} "
            f"mov.u32 time, %clock; sub.u32 time, time, start; setp.lt.u32 early, time, {_PATIENCE}; "
            "@early bra again; over: }"
        )
    return emitter.asm(text, {"done": BOOL}, barrier=pointer, parity=parity)


@Primitive
def _try_wait(context: Context, barrier: Abstract, parity: Abstract, scope: Abstract) -> Abstract:
    return _emit_test(context, barrier, parity, scope, True)


class MBarrier:
    """A barrier that goes through phases. One ends when its arrivals, and the bytes that they announced, are in."""

    init = init
    invalidate = invalidate
    arrive = arrive
    test = test

    def wait(self, parity: Any, *, scope: str = "block") -> None:
        """Wait until the phase of this parity has completed. A new barrier counts as having completed parity 1."""
        while not _try_wait(self, parity, scope):
            pass


class MBarriers:
    """A row of mbarriers."""

    count: int

    @Primitive
    def __getitem__(context: Any, barriers: Abstract, index: Abstract) -> Abstract:
        fields = fields_of(context, barriers, MBarriers, "the barriers")
        position = bounded(context, index, context.static(fields["count"], "the count"), "the row of mbarriers")
        return Struct.of(MBarrier, {"_pointer": Scalar(advance(context, ssa_of(fields["_pointer"]), position, _SIZE))})

    def __len__(self) -> int:
        return self.count


def _allocate(context: Context, count: int) -> Scalar:
    return Scalar(context.emit(ops.SHARED, [], [SHARED], size=count * _SIZE, alignment=_SIZE)[0])


@Primitive
def mbarrier(context: Context) -> Annotated[Abstract, "MBarrier"]:
    """Return an uninitialised `MBarrier`, one for each block."""
    return Struct.of(MBarrier, {"_pointer": _allocate(context, 1)})


@Primitive
def mbarriers(context: Context, count: Abstract) -> Abstract:
    """Return a row of uninitialised `MBarrier`s, which a run-time index may choose among."""
    number = choice(context, count, "the number of mbarriers", range(1, 1025))
    return Struct.of(MBarriers, {"_pointer": _allocate(context, number), "count": Static(number)})


@intrinsic(
    effects=SYNCHRONISES,
    needs=_HOPPER,
    nvptx="fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;",
    cpu=NOTHING,
)
def fence_mbarrier_init(context: Context) -> None:
    """Make the mbarriers that this thread initialised known to the copy engine and, after a sync, to the cluster."""
    context.emit(fence_mbarrier_init)
