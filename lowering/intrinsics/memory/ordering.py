"""Memory orders and scopes, and the fence."""

from __future__ import annotations

from typing import Any

from bytewarp.lowering.intrinsic import Effect, Needs, intrinsic
from bytewarp.lowering.intrinsics.arguments import SCOPES, choice, example
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Operation

ORDERS = {"relaxed": "monotonic", **{order: order for order in ("acquire", "release", "acq_rel", "seq_cst")}}
"""LLVM's name for each order."""


def needs_of_scope(operation: Operation) -> Needs:
    return Needs(90, 78) if operation.attributes["scope"] == "cluster" else Needs()


def _fence_on_gpu(emitter: Any, operation: Operation) -> None:
    order = "sc" if operation.attributes["order"] == "seq_cst" else "acq_rel"
    emitter.asm(f"fence.{order}.{SCOPES[operation.attributes['scope']]};")


def _fence_on_cpu(emitter: Any, operation: Operation) -> None:
    # The threads of a block or a cluster share a worker.
    alone = 'syncscope("singlethread") ' * (operation.attributes["scope"] in ("block", "cluster"))
    emitter.do(f"fence {alone}{operation.attributes['order']}")


@intrinsic(effects=Effect.ORDER, needs=needs_of_scope, traits={"fence"}, nvptx=_fence_on_gpu, cpu=_fence_on_cpu)
def fence(context: Context, scope: Any = "device", order: Any = "seq_cst") -> None:
    """Order this thread's earlier accesses before its later ones, as the threads of a scope see them.

    `scope` is "block", "cluster", "device" or "system". `order` is "seq_cst", or the cheaper "acq_rel".
    """
    scope, order = choice(context, scope, "the scope", SCOPES), choice(context, order, "the order", list(ORDERS)[3:])
    context.emit(fence, scope=scope, order=order, steady=True)


fence.example = example(lambda _: fence())
