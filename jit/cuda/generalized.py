"""`guvectorize`: a function of small arrays, applied along the leading axes of larger ones, by one thread each."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bytewarp.cuda import types
from bytewarp.cuda.arrays import as_cuda_array, device_array, is_cuda_array, to_device
from bytewarp.cuda.cudadrv.devicearray import DeviceNDArray
from bytewarp.cuda.device.threads import grid
from bytewarp.cuda.dispatcher import jit

Shape = tuple[int, ...]
Core = tuple[str, ...]
"""The names of the axes that the function sees of one argument."""

_CORE = r"\((?:\w+(?:,\w+)*,?)?\)"


def _apply(function: Any, loop: Shape, arrays: tuple[Any, ...]) -> None:
    rest = grid(1)
    index: Shape = ()
    for extent in loop[:0:-1]:
        rest, index = rest // extent, (rest % extent, *index)
    if rest < loop[0]:
        function(*[array[(rest, *index)] for array in arrays])


def _parse_layout(layout: str) -> tuple[list[Core], list[Core]]:
    """Return the cores of the inputs and of the outputs of a layout such as "(m,n),(n)->(m)"."""
    found = re.fullmatch(rf"({_CORE}(?:,{_CORE})*)->({_CORE}(?:,{_CORE})*)?", "".join(layout.split()))
    if found is None:
        raise ValueError(f'{layout!r} is not a layout such as "(m,n),(n)->(m)"')
    inputs, outputs = (
        [tuple(re.findall(r"\w+", core)) for core in re.findall(_CORE, side or "")] for side in found.groups()
    )
    if unknown := {name for core in outputs for name in core}.difference(*inputs):
        raise ValueError(f"no input of {layout!r} has the axis {min(unknown)}")
    return inputs, outputs


def _dtype(kind: types.Type) -> np.dtype[Any]:
    return types.as_dtype(kind.dtype if isinstance(kind, types.Array) else kind)


def _broadcast(array: DeviceNDArray, loop: Shape, core: Core, kind: types.Type) -> Any:
    """Return a view with the axes of `loop` first. A number that is declared as an array gets an axis of length 1."""
    own = array.ndim - len(core)
    steps = [0 if extent == 1 else stride for extent, stride in zip(array.shape[:own], array.strides, strict=False)]
    shape, strides = array.shape[own:], array.strides[own:]
    if isinstance(kind, types.Array) and kind.ndim > len(core):
        shape, strides = (1,), (array.itemsize,)
    return array.as_strided((*loop, *shape), (*[0] * (len(loop) - own), *steps, *strides))


class GeneralizedUFunc:
    """What `guvectorize` makes of a function."""

    def __init__(self, function: Any, layout: str, signatures: Sequence[types.Signature], options: Any) -> None:
        self._inputs, self._outputs = _parse_layout(layout)
        self._function, self._kernel = jit(function, **options), jit(_apply, **options)
        self._signatures = [self._checked(signature) for signature in signatures]
        self.__name__, self.__doc__, self.signature = function.__name__, function.__doc__, layout
        self.nin, self.nout = len(self._inputs), len(self._outputs)

    def _checked(self, signature: types.Signature) -> tuple[types.Type, ...]:
        if signature.return_type not in (None, types.void):
            raise TypeError(
                f"guvectorized functions cannot return values, but {signature} specifies "
                f"{signature.return_type} return type"
            )
        allowed = [{len(core)} if core else {0, 1, None} for core in self._inputs]
        allowed += [{len(core)} if core else {0, 1} for core in self._outputs]
        ranks = [getattr(kind, "ndim", None) for kind in signature.args]
        if len(ranks) != len(allowed) or not all(map(set.__contains__, allowed, ranks)):  # type: ignore[arg-type]
            raise TypeError(f"the signature {signature.args} does not suit the layout, in which outputs are arrays")
        return signature.args

    def __call__(self, *arguments: Any, out: Any = None, stream: Any = 0) -> Any:
        """Return the outputs: as device arrays if any argument is one, and otherwise as NumPy arrays."""
        given = self._given_outputs(arguments, out)
        inputs = [as_cuda_array(it) if is_cuda_array(it) else np.asarray(it) for it in arguments[: self.nin]]
        kinds = self._choose(inputs, given)
        loop, extents = self._shapes(inputs)
        sources = [_uploaded(array, _dtype(kind), stream) for array, kind in zip(inputs, kinds, strict=False)]
        targets = [
            _output(array, (*loop, *map(extents.__getitem__, core)), _dtype(kind), stream)
            for array, core, kind in zip(given, self._outputs, kinds[self.nin :], strict=True)
        ]
        loop, cores = loop or (1,), (*self._inputs, *self._outputs)
        if count := math.prod(loop):
            parts = zip((*sources, *targets), cores, kinds, strict=True)
            views = tuple(_broadcast(array, loop, core, kind) for array, core, kind in parts)
            self._kernel.forall(count, stream=stream)(self._function, loop, views)
        on_device = any(map(is_cuda_array, (*inputs, *given)))
        results = [_result(*pair, on_device, stream) for pair in zip(targets, given, strict=True)]
        return results[0] if len(results) == 1 else tuple(results) or None

    def _given_outputs(self, arguments: tuple[Any, ...], out: Any) -> list[Any]:
        """Return each output that the caller gave, or None."""
        count, most = len(arguments), self.nin + self.nout
        if count not in (self.nin, most):
            raise TypeError(
                f"This gufunc accepts {self.nin} positional arguments (its inputs) or {most} positional arguments "
                f"(its inputs and outputs). Got {count} positional argument{'s' * (count != 1)}."
            )
        if out is None:
            outputs = arguments[self.nin :] or [None] * self.nout
        elif count > self.nin:
            raise ValueError("cannot specify argument 'out' as both positional and keyword")
        else:
            outputs = out if isinstance(out, tuple) else [out]
        if len(outputs) != self.nout or not all(
            it is None or isinstance(it, np.ndarray) or is_cuda_array(it) for it in outputs
        ):
            raise TypeError(f"the outputs of {self.__name__}() must be {self.nout} arrays")
        return [as_cuda_array(it) if is_cuda_array(it) else it for it in outputs]

    def _choose(self, inputs: list[Any], outputs: list[Any]) -> tuple[types.Type, ...]:
        """Return the first signature that needs the mildest casts. Only inputs on the host are ever cast."""
        for casting in ("equiv", "safe", "same_kind"):
            rules: list[Any] = ["equiv" if is_cuda_array(array) else casting for array in inputs]
            rules += ["equiv"] * self.nout
            for kinds in self._signatures:
                parts = zip((*inputs, *outputs), kinds, rules, strict=True)
                if all(it is None or np.can_cast(it.dtype, _dtype(kind), rule) for it, kind, rule in parts):
                    return kinds
        given = ", ".join(str(array.dtype) for array in (*inputs, *outputs) if array is not None)
        raise TypeError(
            f"no signature of {self.__name__}() takes ({given}), since an output or a device array does not support "
            f".astype() here; it takes {' or '.join(map(str, self._signatures))}"
        )

    def _shapes(self, inputs: list[Any]) -> tuple[Shape, dict[str, int]]:
        """Return the shape to which the inputs' leading axes broadcast, and the extent of each named axis."""
        loops, extents = [], dict[str, int]()
        for place, (array, core) in enumerate(zip(inputs, self._inputs, strict=True)):
            if (own := array.ndim - len(core)) < 0:
                raise ValueError(f"input {place} has the shape {array.shape}, with too few axes for {self.signature}")
            loops.append(array.shape[:own])
            for name, extent in zip(core, array.shape[own:], strict=True):
                if extents.setdefault(name, extent) != extent:
                    raise ValueError(f"{name} is {extent} in input {place}, but {extents[name]} before")
        return np.broadcast_shapes(*loops), extents


def _uploaded(array: Any, dtype: np.dtype[Any], stream: Any) -> Any:
    if is_cuda_array(array):
        return array
    converted = array.astype(dtype, copy=False)
    if dtype.kind in "iu" and not np.can_cast(array.dtype, dtype) and (converted != array).any():
        raise OverflowError(f"an input of {array.dtype} has values that do not fit {dtype}")
    return to_device(converted, stream)


def _output(given: Any, shape: Shape, dtype: np.dtype[Any], stream: Any) -> Any:
    """Return the device array for an output. One that is given may differ from `shape` by axes of length 1."""
    if given is None:
        return device_array(shape, dtype, stream=stream)
    return to_device(given, stream).with_unit_axes(shape)


def _result(target: DeviceNDArray, given: Any, on_device: bool, stream: Any) -> Any:
    if given is None:
        return target if on_device else target.copy_to_host(stream=stream)[()]
    return given if is_cuda_array(given) else target.copy_to_host(given, stream)
