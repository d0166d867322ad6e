"""`vectorize` and `guvectorize`, and the builders that Numba's decorators of those names use for `target="cuda"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import bytewarp
from bytewarp.cuda import types
from bytewarp.cuda.arrays import as_cuda_array, is_cuda_array
from bytewarp.cuda.cudadrv.driver import native_stream
from bytewarp.cuda.dispatcher import jit, unknown_options
from bytewarp.cuda.generalized import GeneralizedUFunc
from bytewarp.cuda.semantics.rules import NumbaRules
from bytewarp.runtime import DeviceArray


def _plain(value: Any) -> Any:
    """Return any library's device array as bytewarp's own, so that the result is one too."""
    return DeviceArray.of(as_cuda_array(value)) if is_cuda_array(value) else value


class CUDAUFunc:
    """A function of numbers, applied to each element of arrays."""

    def __init__(self, ufunc: Any) -> None:
        self._ufunc = ufunc
        self.__name__ = ufunc.function.__name__

    def __call__(self, *arguments: Any, out: Any = None, stream: Any = 0) -> Any:
        """Return a device array if any argument is one, and otherwise a NumPy array."""
        result = self._ufunc(*map(_plain, arguments), out=_plain(out), stream=native_stream(stream))
        out = arguments[-1] if len(arguments) > self._ufunc.nin else out
        result = result if out is None else out
        return as_cuda_array(result) if is_cuda_array(result) else result

    def reduce(self, arg: Any, stream: Any = 0) -> Any:
        result = self._ufunc.reduce(_plain(arg), stream=native_stream(stream))
        return result[()] if isinstance(result, DeviceArray) else result


class _Builder:
    """Collects signatures, as Numba's own decorators expect of a target."""

    def __init__(self, function: Any, options: Any) -> None:
        self._function, self._options = function, dict(options or {})
        self._signatures: list[types.Signature] = []
        if not self._options.get("nopython", True):
            raise TypeError("nopython flag must be True")

    def add(self, sig: Any) -> None:
        self._signatures.append(types.as_signature(sig))

    def disable_compile(self) -> None:
        """Do nothing: only the signatures that have been added are ever compiled."""


class CUDAVectorize(_Builder):
    def __init__(self, func: Any, identity: Any = None, cache: bool = False, targetoptions: Any = None) -> None:
        super().__init__(func, targetoptions)
        self._identity = "reorderable" if identity is None else identity
        if unknown := unknown_options(self._options):
            raise KeyError(f"Unrecognized options: {unknown}")

    def build_ufunc(self) -> CUDAUFunc:
        return CUDAUFunc(self._vectorized(list(map(self._loop, self._signatures))))

    def _vectorized(self, loops: list[str]) -> Any:
        function, rules = jit(self._function).py_func, NumbaRules(bool(self._options.get("fastmath")))
        return bytewarp.vectorize(function, types=loops, identity=self._identity, rules=rules, boundscheck=False)

    def _loop(self, signature: types.Signature) -> str:
        """Return a signature as NumPy writes it. A result that it leaves out is inferred, by a call on no elements."""
        inputs = list(map(types.as_dtype, signature.args))
        result = signature.return_type or self._vectorized([])(*[np.empty(0, dtype) for dtype in inputs]).dtype
        return f"{''.join(dtype.char for dtype in inputs)}->{types.as_dtype(result).char}"


class CUDAGUFuncVectorize(_Builder):
    def __init__(
        self, func: Any, sig: str, identity: Any = None, cache: bool = False, targetoptions: Any = None,
        writable_args: Any = (),
    ) -> None:  # fmt: skip
        super().__init__(func, targetoptions)
        self._layout = sig
        if unknown := unknown_options(self._options) + ["writable_args"] * bool(writable_args):
            raise TypeError(f"The following target options are not supported: {', '.join(unknown)}")

    def build_ufunc(self) -> GeneralizedUFunc:
        return GeneralizedUFunc(self._function, self._layout, self._signatures, self._options)


def _decorator(builder: Callable[[Any], Any], signatures: Any, target: str) -> Callable[[Any], Any]:
    if target != "cuda":
        raise NotImplementedError(f"target={target!r} needs Numba itself")

    def decorate(function: Any) -> Any:
        built = builder(function)
        for signature in signatures if isinstance(signatures, list | tuple) else [signatures]:
            built.add(signature)
        return built.build_ufunc()

    return decorate


def vectorize(ftylist_or_function: Any = (), *, target: str = "cuda", identity: Any = None, **options: Any) -> Any:
    """Make a function of numbers apply to each element of arrays. With no signatures, it takes any types."""
    if callable(ftylist_or_function) and not hasattr(ftylist_or_function, "return_type"):
        return vectorize(target=target, identity=identity, **options)(ftylist_or_function)
    return _decorator(lambda it: CUDAVectorize(it, identity, targetoptions=options), ftylist_or_function, target)


def guvectorize(ftylist: Any, signature: str, *, target: str = "cuda", **options: Any) -> Callable[[Any], Any]:
    """Make a function that fills its last arguments apply along the leading axes of arrays.

    `signature` names the axes that the function sees, as in "(m,n),(n)->(m)".
    """
    return _decorator(lambda it: CUDAGUFuncVectorize(it, signature, targetoptions=options), ftylist, target)
