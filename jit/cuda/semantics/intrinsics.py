"""Numba's `intrinsic`: a function of numbers whose LLVM IR the user builds with llvmlite."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bytewarp.cuda import types
from bytewarp.cuda.semantics import signatures
from bytewarp.cuda.semantics.numbers import primitive
from bytewarp.cuda.semantics.overloading import numba_type
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.lowering.llvm.native import object_ir
from bytewarp.tracer.context import Context
from bytewarp.tracer.mir.ir import Operation, Value
from bytewarp.tracer.types import Type
from bytewarp.tracer.values.abstract import Abstract, NumberType, Scalar, Tuple

_PLACEHOLDER = "user.intrinsic"
_ONLY_ON_A_GPU = re.compile(r"\basm\b|llvm\.nvvm\.|__nv_")


class UserIntrinsic:
    """What `intrinsic` makes of a function that takes the types of a call, and returns a signature and a builder."""

    __kernel_constant__ = True

    def __init__(self, definition: Callable[..., Any]) -> None:
        functools.update_wrapper(self, definition)
        self._defn = definition

    def __call__(self, *arguments: Any) -> Any:
        raise NotImplementedError(f"{self._defn.__name__}() is an intrinsic, which only a kernel can call")


def _number(kind: types.Type) -> Type:
    is_real = isinstance(kind, types.Integer | types.Boolean) or kind in (types.float32, types.float64)
    if not is_real or (number := NumberType.of_dtype(types.as_dtype(kind))) is None:
        raise CompileError(f"bytewarp.cuda does not support {kind} in an intrinsic", "pass real numbers and tuples")
    return number.type


class _TargetContext:
    """The part of Numba's target context that builders of arithmetic and of inline assembly use."""

    def __getattr__(self, name: str) -> Any:
        raise CompileError(f"bytewarp.cuda does not support context.{name} in an intrinsic")

    def get_value_type(self, given: Any) -> Any:
        ir = object_ir()
        if isinstance(kind := types.as_type(given), types.UniTuple):
            return ir.ArrayType(self.get_value_type(kind.dtype), kind.count)
        if isinstance(kind, types.BaseTuple):
            return ir.LiteralStructType(list(map(self.get_value_type, kind)))
        if isinstance(kind, types.Float):
            return ir.FloatType() if _number(kind).bits == 32 else ir.DoubleType()
        return ir.IntType(1 if kind == types.boolean else _number(kind).bits)

    def get_constant(self, kind: Any, value: Any) -> Any:
        return self.get_value_type(kind)(value)

    def get_dummy_value(self) -> None:
        return None

    def make_tuple(self, builder: Any, kind: Any, values: Iterable[Any]) -> Any:
        whole = self.get_value_type(kind)(None)
        for place, value in enumerate(values):
            whole = builder.insert_value(whole, value, place)
        return whole


def _leaves(kinds: Iterable[types.Type]) -> list[types.Type]:
    nested = (_leaves(it) if isinstance(it, types.BaseTuple) else [it] * (it != types.void) for it in kinds)
    return [leaf for leaves in nested for leaf in leaves]


def _nested(kind: types.Type, leaves: Iterator[Any], make_tuple: Callable[[Any, list[Any]], Any]) -> Any:
    if isinstance(kind, types.BaseTuple):
        return make_tuple(kind, [_nested(item, leaves, make_tuple) for item in kind])
    return None if kind == types.void else next(leaves)


def _build(name: str, given: Any, codegen: Callable[..., Any]) -> dict[str, str]:
    """Run a builder, and return the LLVM definitions of a function from the leaves of the arguments to the result's."""
    ir = object_ir()
    target, signature, module = _TargetContext(), types.as_signature(given), ir.Module()
    result = signature.return_type or types.void
    inputs, outputs = (list(map(target.get_value_type, _leaves(it))) for it in (signature.args, [result]))
    function = ir.Function(module, ir.FunctionType(ir.LiteralStructType(outputs), inputs), _PLACEHOLDER)
    function.linkage = "internal"
    function.attributes.add("alwaysinline")
    builder, parameters = ir.IRBuilder(function.append_basic_block()), iter(function.args)
    arguments = [_nested(kind, parameters, functools.partial(target.make_tuple, builder)) for kind in signature.args]
    value = codegen(target, builder, given, tuple(arguments))
    if outputs and getattr(value, "type", None) != target.get_value_type(result):
        raise CompileError(f"the builder of {name}() must give {result}, but this non-void function returns {value}")

    def parts(whole: Any, kind: types.Type) -> list[Any]:
        if not isinstance(kind, types.BaseTuple):
            return [whole] if outputs else []
        return [part for place, item in enumerate(kind) for part in parts(builder.extract_value(whole, place), item)]

    builder.ret(target.make_tuple(builder, types.Tuple(_leaves([result])), parts(value, result)))
    # The builder cannot say that its assembly needs a whole warp, so every call is taken to.
    for instruction in (it for block in function.blocks for it in block.instructions if isinstance(it, ir.CallInstr)):
        instruction.attributes.add("convergent")
    return {item.name: str(item) for item in module.global_values}


def _lower(emitter: Any, operation: Operation, *operands: Operand) -> Any:
    definitions, wanted = dict(operation.attributes["definitions"]), [result.type for result in operation.results]
    name = f"intrinsic_{hashlib.sha256(definitions[_PLACEHOLDER].encode()).hexdigest()[:16]}"
    for key, text in definitions.items():
        emitter.definitions.setdefault(name if key == _PLACEHOLDER else key, text.replace(_PLACEHOLDER, name))
    whole = emitter.call(f"{{{', '.join(map(emitter.type, wanted))}}}", name, *operands, attributes="convergent")
    return emitter.unpack(whole, wanted) or None


@intrinsic(effects=Effect.READ | Effect.WRITE | Effect.ORDER, nvptx=_lower, cpu=_lower)
def _built_by_user(context: Context) -> None:
    """Call a function whose LLVM IR is among the `definitions`."""
    raise CompileError("write a function with extending.intrinsic")


@primitive("intrinsic")
def call(context: Context, function: Abstract, /, *arguments: Abstract) -> Any:
    """Call an intrinsic that our decorator or Numba's own has made."""
    made = context.static(function, "a function")
    context.reads.forbid_replay()  # Nothing records what a builder reads.
    name, is_ours = made._defn.__name__, isinstance(made, UserIntrinsic)
    kinds = [numba_type(context, value, is_ours) for value in arguments]
    if (found := made._defn(None, *kinds)) is None:
        raise CompileError(f"the intrinsic {name}() does not take ({', '.join(map(str, kinds))})")
    signature, definitions = types.as_signature(found[0]), _build(name, *found)
    if context.options.target == "cpu" and any(map(_ONLY_ON_A_GPU.search, definitions.values())):
        raise CompileError(f"the intrinsic {name}() has assembly or calls that cannot run on the CPU target")
    signatures.choose(context, name, [signature], arguments)

    def scalars(value: Abstract) -> list[Value]:
        return (
            [it for item in value.items for it in scalars(item)]
            if isinstance(value, Tuple)
            else [context.scalar(value)]
        )

    converted = [signatures.converted(context, *pair) for pair in zip(arguments, signature.args, strict=True)]
    result = signature.return_type or types.void
    wanted, operands = list(map(_number, _leaves([result]))), scalars(Tuple(converted))
    results = context.emit(_built_by_user, operands, wanted, definitions=tuple(definitions.items()))
    return _nested(result, map(Scalar, results), lambda _, items: Tuple(items))
