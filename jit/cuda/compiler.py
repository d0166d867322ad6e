"""`compile` and its kin: PTX or LTO-IR of a function, for other code to link with. They need no GPU."""

from __future__ import annotations

from typing import Any

from bytewarp.core.variants.table import compiler_lock
from bytewarp.cpp.exports import checked_name
from bytewarp.cpp.functions import FunctionBackend, compile_function
from bytewarp.cpp.layout import Prototype, identifier
from bytewarp.cuda import conventions, errors, types
from bytewarp.cuda.cudadrv.devices import get_current_device
from bytewarp.cuda.dispatcher import Dispatcher, jit
from bytewarp.cuda.overloads import example
from bytewarp.cuda.semantics.numbers import pointer_to, type_of, typed
from bytewarp.errors import CompileError, Location
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Value
from bytewarp.tracer.trace import trace_function
from bytewarp.tracer.types import I32
from bytewarp.tracer.values.abstract import Abstract, Scalar, Static

_OLDEST = (7, 5)


def compile(
    pyfunc: Any, sig: Any, *, device: bool = True, cc: Any = None, abi: str = "c", abi_info: Any = None,
    output: str = "ptx", **options: Any,
) -> tuple[Any, types.Type]:  # fmt: skip
    """Return a function's code and the type of its result. Other options are those of `jit`.

    A device function is named as in Python, or by `abi_info={"abi_name": ...}`, and needs libNVVM. A kernel takes its
    parameters in bytewarp's layout.
    """
    if abi not in ("numba", "c"):
        raise NotImplementedError(f"Unsupported ABI: {abi}")
    if output not in ("ptx", "ltoir"):
        raise NotImplementedError(f"Unsupported output type: {output}")
    signature, arch = types.as_signature(sig), "sm_" + "".join(map(str, cc or _OLDEST))
    if device:
        name = checked_name((abi_info or {}).get("abi_name") or identifier(pyfunc.__name__))
        try:
            code, result = _compile_device(jit(signature, **options)(pyfunc), signature, name, arch, abi, output)
        except CompileError as error:
            raise errors.as_typing_error(error) from None
        return code.decode() if output == "ptx" else code, result
    if abi == "c":
        raise NotImplementedError("The C ABI is not supported for kernels")
    if output == "ltoir":
        raise NotImplementedError("bytewarp.cuda does not support LTO-IR of a kernel")
    kernel = jit(types.void(*signature.args), **options)(pyfunc).kernel
    return kernel.compile(*map(example, signature.args), arch=arch).ptx, types.void


def _compile_device(
    function: Dispatcher, signature: types.Signature, name: str, arch: str, abi: str, output: str
) -> tuple[bytes, types.Type]:
    results: list[types.Type] = []

    @Primitive
    def entry(context: Context, *scalars: Scalar) -> Any:
        code, parts = function.py_func.__code__, iter(scalars[abi == "numba" :])
        context.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        value = context.call(function, [conventions.put_together(context, parts, kind) for kind in signature.args])
        value, kind = _result(context, value)
        results.append(kind)
        if abi == "c":
            return value
        if isinstance(kind, types.Element):
            context.operate("setitem", pointer_to(scalars[0].ssa, kind.dtype), 0, value)
        return Scalar(context.scalar(Static(0), I32))

    inputs = Prototype.of(conventions.stub(types.void(*signature.args), abi)).parameters
    arguments = [Scalar(Value(leaf)) for _, kind in inputs for _, leaf, _ in kind.leaves()]
    options = function.kernel._options.for_compiler("cuda", arch, small_grid=False)
    with compiler_lock:
        module = trace_function(entry, arguments, options.trace)
    result = results[-1] if results else signature.return_type or types.void
    if any(isinstance(kind, types.Float) and kind.bitwidth < 32 for kind in (result, *signature.args)):
        raise NotImplementedError("bytewarp.cuda does not support 16-bit floats in a separately compiled function")
    prototype = Prototype.of(conventions.stub(types.Signature(result, signature.args), abi))
    return compile_function(module, FunctionBackend(name, prototype, output, returns_structs=True), options), result


def _result(context: Context, value: Abstract) -> tuple[Abstract, types.Type]:
    """Return a function's result as Numba types it, and that type."""
    value = context.number(value)
    if isinstance(value, Static) and value.value is None:
        return value, types.void
    if (number := type_of(value)) is None:
        raise CompileError(f"a separately compiled function returns a number, but this is {context.describe(value)}")
    return typed(value), types.from_dtype(number.dtype)


def compile_all(pyfunc: Any, sig: Any, *, output: str = "ltoir", **options: Any) -> tuple[list[Any], types.Type]:
    """Return a list of all the code that a function needs, and the type of its result."""
    code, result = compile(pyfunc, sig, output=output, **options)
    return [code], result


def compile_ptx(pyfunc: Any, sig: Any, *, device: bool = False, abi: str = "numba", **options: Any) -> tuple[str, Any]:
    """Do as `compile` does, but by default for a kernel."""
    return compile(pyfunc, sig, device=device, abi=abi, **options)


def compile_for_current_device(pyfunc: Any, sig: Any, **options: Any) -> tuple[Any, types.Type]:
    return compile(pyfunc, sig, cc=get_current_device().compute_capability, **options)


def compile_ptx_for_current_device(pyfunc: Any, sig: Any, **options: Any) -> tuple[str, Any]:
    return compile_ptx(pyfunc, sig, cc=get_current_device().compute_capability, **options)
