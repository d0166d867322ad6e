"""What `numba.vectorize(..., target="cuda")` builds its functions with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import bytewarp
from bytewarp.cuda import types
from bytewarp.cuda.arrays import as_cuda_array, is_cuda_array
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.dispatcher import jit
from bytewarp.cuda.semantics.rules import NumbaRules
from bytewarp.runtime import DeviceArray


def _plain(value: Any) -> Any:
    """Return any library's device array as bytewarp's own, so that the result is one too."""
    return DeviceArray.view(array := as_cuda_array(value), array.dtype) if is_cuda_array(value) else value


class CUDAUFunc:
    """A function of numbers, applied to each element of arrays."""

    def __init__(self, ufunc: Any) -> None:
        self._ufunc = ufunc
        self.__name__ = ufunc.function.__name__

    def __call__(self, *arguments: Any, out: Any = None, stream: Any = 0) -> Any:
        """Return a device array if any argument is one, and otherwise a NumPy array."""
        result = self._ufunc(*map(_plain, arguments), out=_plain(out), stream=native_stream(stream))
        out = arguments[-1] if len(arguments) > self._ufunc.nin else out
        return out if out is not None else as_cuda_array(result) if is_cuda_array(result) else result

    def reduce(self, arg: Any, stream: Any = 0) -> Any:
        result = self._ufunc.reduce(_plain(arg), stream=native_stream(stream))
        return result[()] if isinstance(result, DeviceArray) else result


class CUDAVectorize:
    """Collects signatures, as `numba.vectorize` expects of a target."""

    def __init__(self, func: Any, identity: Any = None, cache: bool = False, targetoptions: Any = None) -> None:
        self._function, self._identity = jit(func, **(targetoptions or {})), identity
        self._loops: list[str] = []

    def add(self, sig: Any) -> None:
        signature = types.as_signature(sig)
        if signature.return_type is None:
            raise NotImplementedError("bytewarp.cuda does not support vectorize with a signature that has no result")
        inputs = "".join(types.as_dtype(kind).char for kind in signature.args)
        self._loops.append(f"{inputs}->{types.as_dtype(signature.return_type).char}")

    def disable_compile(self) -> None:
        """Do nothing: only the signatures that have been added are ever compiled."""

    def build_ufunc(self) -> CUDAUFunc:
        options = self._function.targetoptions
        rules = NumbaRules(bool(options.get("fastmath")))
        identity = "reorderable" if self._identity is None else self._identity
        function, loops = self._function.py_func, self._loops or None
        return CUDAUFunc(bytewarp.vectorize(function, types=loops, identity=identity, rules=rules, boundscheck=False))


def CUDAGUFuncVectorize(*arguments: Any, **keywords: Any) -> Any:
    raise NotImplementedError('bytewarp.cuda does not support guvectorize(target="cuda"); write a kernel instead')


def vectorize(signatures: Any, *, target: str = "cpu", identity: Any = None, **options: Any) -> Callable[[Any], Any]:
    """`numba.vectorize`, for a machine without Numba."""
    if target != "cuda":
        raise NotImplementedError(f"vectorize(target={target!r}) needs Numba itself")

    def decorate(function: Any) -> CUDAUFunc:
        builder = CUDAVectorize(function, identity, targetoptions=options)
        for signature in signatures if isinstance(signatures, list | tuple) else [signatures]:
            builder.add(signature)
        return builder.build_ufunc()

    return decorate
