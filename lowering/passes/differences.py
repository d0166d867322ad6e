"""Shares the work among differences of integers, such as those of the positions in an unrolled tile."""

from __future__ import annotations

from bytewarp.lowering.passes.cursor import rewrite
from bytewarp.lowering.passes.folding import wrapped
from bytewarp.lowering.passes.forms import LinearForms
from bytewarp.tracer.mir import operations as ops
from bytewarp.tracer.mir.ir import Module, Value
from bytewarp.tracer.types import I32


def share_differences(module: Module) -> None:
    """Compute `float((a + 9) - (b + 8))` as `float((a - b) + 1)`, where its block already has `float(a - b)`.

    LLVM can then compute equal ones once. Indices are left alone, since the analyses of loops follow them as written.
    """
    for function in module.functions.values():
        forms = LinearForms({result: it for it in function.operations() for result in it.results})
        firsts: dict[object, tuple[Value, int]] = {}
        for at in rewrite(function):
            operation = at.operation
            if operation.opcode is not ops.CONVERT or not operation.result.type.is_float:
                continue
            if (number := operation.operands[0]).type is I32 and at.definition(number, ops.SUBTRACT):
                terms, constant = forms.form(number, 32)
                first, base = firsts.setdefault((at.block, terms), (number, constant))
                if first is not number:
                    operation.operands = [at.emit(ops.ADD, first, wrapped(I32, constant - base))]
