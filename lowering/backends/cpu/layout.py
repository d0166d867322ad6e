"""Places a kernel's shared arrays, scratch memory and local arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from bytewarp.errors import CompileError
from bytewarp.lowering.backends.cpu.records import BlockField, ThreadField, WarpField, round_up
from bytewarp.lowering.backends.protocol import Program
from bytewarp.lowering.intrinsics.emulation import scratch
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Operation

_HEADERS = {"thread": 8 * ThreadField.WORDS, "warp": 8 * WarpField.WORDS, "block": 8 * BlockField.WORDS}


@dataclass
class Layout:
    """Sizes in bytes. Each operation that names memory has been given the attribute `offset`."""

    shared: int
    records: dict[str, int]
    """The end of each kind of record's scratch memory."""
    locals_end: int
    """The end of the local arrays, which follow the thread's scratch memory."""


def lay_out_memory(program: Program) -> Layout:
    module = program.module
    operations = [operation for function in module.functions.values() for operation in function.operations()]
    arrays = [operation for operation in operations if operation.opcode is ops.SHARED]
    shared, limit = _place(arrays, 0), program.architecture.shared_limit
    if shared > limit:
        cause = f"the kernel's shared arrays take {shared} bytes, and a block has {limit}"
        raise CompileError(cause, "use smaller tiles", max(arrays, key=lambda it: it.attributes["offset"]).location)

    requests: dict[tuple[str, str], list[Operation]] = {}
    for operation in operations:
        if operation.opcode is scratch:
            requests.setdefault((operation.attributes["scope"], operation.attributes["name"]), []).append(operation)
    records = dict(_HEADERS)
    for (scope, _), users in requests.items():
        record = "warp" if scope == "warpgroup" else scope
        offset = round_up(records[record], 16)
        records[record] = offset + max(user.attributes["size"] for user in users)
        for user in users:
            user.attributes = user.attributes | {"offset": offset}
    locals_end = _place((it for it in module.kernel.operations() if it.opcode is ops.LOCAL), records["thread"])
    return Layout(shared, records, locals_end)


def _place(arrays: Iterable[Operation], end: int) -> int:
    for array in sorted(arrays, key=lambda array: -array.attributes["alignment"]):
        offset = round_up(end, array.attributes["alignment"])
        array.attributes = array.attributes | {"offset": offset}
        end = offset + array.attributes["size"]
    return end
