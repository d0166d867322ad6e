"""`bytewarp.vectorize`: a function of numbers, applied to arrays as a ufunc is."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import bytewarp as bw
from bytewarp import runtime
from bytewarp.acceleration.arrays import nodes
from bytewarp.acceleration.arrays.buffers import root_of
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.exchange import Exchange, export, is_device_array
from bytewarp.acceleration.arrays.memory import may_alias
from bytewarp.acceleration.arrays.nodes import BOOL, DTYPES, Node, Unsupported
from bytewarp.acceleration.operations.elementwise import converted, layout_of
from bytewarp.acceleration.operations.reductions import axes_of, folded
from bytewarp.acceleration.operations.scans import scan
from bytewarp.core.interception import breaks_graph, torch_support
from bytewarp.core.kernel import without_frames
from bytewarp.core.launch.prepared import DEFAULT_ARCH
from bytewarp.core.options import Options
from bytewarp.core.variants.table import compiler_lock
from bytewarp.errors import CompileError
from bytewarp.kernels.algorithms.elements import Operator
from bytewarp.tracer.context import Context
from bytewarp.tracer.library.products import outer_operands
from bytewarp.tracer.reads import Guard
from bytewarp.tracer.semantics.mixed import TakesMixed
from bytewarp.tracer.signature import ScalarType, TupleType
from bytewarp.tracer.trace import trace_kernel
from bytewarp.tracer.values import abstract
from bytewarp.tracer.values.abstract import Abstract, NumberType

Dtypes = tuple[np.dtype[Any], ...]
_WEAK = (int, float, complex)


class Vectorized:
    """A function of numbers that takes arrays. `bytewarp.vectorize` makes one."""

    def __init__(self, function: Any, types: Sequence[str] | None, identity: Any, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = function
        """The undecorated function, which kernels can call."""
        self.nin = sum(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in inspect.signature(function).parameters.values()
        )
        self.types = list(types or ())
        self.identity = identity
        self._loops = [self._parse(loop) for loop in self.types]
        if self._loops:
            (self.nin, *others) = {len(inputs) for inputs, _ in self._loops}
            if others:
                raise CompileError("the signatures differ in their numbers of inputs")
        self._options = Options().updated(options)
        self._settings = tuple((name, tuple(each) if type(each) is list else each) for name, each in options.items())
        self._callee = (bw.checked, function) if self._options.boundscheck else (function,)
        self._results: dict[tuple[Any, ...], tuple[Dtypes, bool, list[Guard]]] = {}

    def __repr__(self) -> str:
        return f"<vectorized {getattr(self.function, '__qualname__', self.function)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from bytewarp.core import pickling

        parts: Any = self.function, self.types, self.identity, dict(self._settings)
        return _restore, (pickling.dumps(parts),)

    def _parse(self, loop: str) -> tuple[Dtypes, Dtypes]:
        sides: Sequence[Sequence[str]] = str(loop).partition("->")[::2]
        if named := re.fullmatch(r"(.+)\((.*)\)", str(loop).replace(" ", "")):
            sides = named[2].split(","), named[1].split(",")
        with contextlib.suppress(TypeError):
            inputs, outputs = (tuple(map(np.dtype, side)) for side in sides)
            if inputs and outputs and DTYPES.issuperset(inputs + outputs):
                return inputs, outputs
        raise CompileError(f"{loop!r} is not a signature", 'write "float32(float32, int64)", or as NumPy does, "fl->f"')

    @property
    def nout(self) -> int:
        """The number of results. With no signatures, it is found by tracing the function on the widest types."""
        if self._loops:
            return len(self._loops[0][1])
        *others, last = (np.float64(0), np.int64(0), np.complex128(0))
        for sample in others:
            with contextlib.suppress(CompileError):
                return len(self._resolve(runtime.current_device(), [sample] * self.nin)[1])
        return len(self._resolve(runtime.current_device(), [last] * self.nin)[1])

    @breaks_graph
    def __call__(
        self, /, *arguments: Any, out: Any = None, where: Any = True, dtype: Any = None, stream: Any = None
    ) -> Any:
        """Apply the function to each element of the broadcast arguments, or to those at which `where` holds."""
        is_plain = out is dtype is stream is None and where is True and len(arguments) == self.nin
        if is_plain and _needs_gradient(arguments):
            return torch_support("elementwise").Vectorized.apply(self, *arguments)
        values = self._with_outputs(arguments, out)
        results = self._within(
            stream, (*values, where), values[self.nin :], lambda engine, given: self._map(engine, given, dtype)
        )
        return self._results_of(results, values)

    @breaks_graph
    def outer(
        self, left: Any, right: Any, /, *, out: Any = None, where: Any = True, dtype: Any = None, stream: Any = None
    ) -> Any:
        """Apply the function to every pair of an element of `left` and one of `right`."""
        self._require_pairs("outer")
        values = self._with_outputs((left, right), out)

        def work(engine: Engine, given: list[Any]) -> list[Any]:
            return self._map(engine, [*outer_operands(*given[:2]), *given[2:]], dtype)

        return self._results_of(self._within(stream, (*values, where), values[self.nin :], work), values)

    def _apply(self, engine: Engine, /, *arguments: Any, out: Any = None, where: Any = True, dtype: Any = None) -> Any:
        """Make a call within an accelerated function, fused with what feeds it."""
        values = self._with_outputs(arguments, out)
        results = self._map(engine, [*values, where], dtype)
        engine.flush()
        engine.report.effect()
        engine.device.synchronize()
        return self._results_of(results, values)

    def _with_outputs(self, arguments: tuple[Any, ...], out: Any) -> tuple[Any, ...]:
        if len(arguments) < self.nin or (len(arguments) > self.nin and out is not None):
            raise TypeError(f"{self!r} takes {self.nin} inputs and then its outputs, not {len(arguments)} arguments")
        return (*arguments, *(out if type(out) is tuple else () if out is None else (out,)))

    def _results_of(self, results: Sequence[Any], values: Sequence[Any]) -> Any:
        pairs = itertools.zip_longest(results, values[self.nin :])
        chosen = [result if given is None else given for result, given in pairs]
        return chosen[0] if len(chosen) == 1 else tuple(chosen)

    @breaks_graph
    def reduce(
        self, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keepdims: bool = False, *,
        stream: Any = None,
    ) -> Any:  # fmt: skip
        """Fold along axes: from left to right, or in any order if the function has an `identity`."""
        self._require_pairs("reduce")
        return self._along(stream, array, out, lambda engine, given: self._fold(engine, given, axis, dtype, keepdims))

    @breaks_graph
    def accumulate(self, array: Any, axis: int = 0, dtype: Any = None, out: Any = None, *, stream: Any = None) -> Any:
        """Return the running results of `reduce` along one axis."""
        self._require_pairs("accumulate")
        return self._along(stream, array, out, lambda engine, given: self._scan(engine, given, axis, dtype))

    def _require_pairs(self, method: str) -> None:
        if self.nin != 2:
            raise ValueError(f"{method} needs a function of two inputs")

    def _along(self, stream: Any, array: Any, out: Any, work: Callable[[Engine, Any], Any]) -> Any:
        (out,) = out if type(out) is tuple else (out,)

        def deliver(engine: Engine, given: list[Any]) -> Any:
            result, target = work(engine, _native(given[0])), given[1]
            if target is None:
                return result
            _check_output(target, result.shape, result.dtype)
            if result.size:
                engine.assign(target, converted(engine, np.asarray(result), target.dtype, target.shape))
            return None

        result = self._within(stream, (array, out), [out], deliver)
        return result if out is None else out

    def _within(
        self, stream: Any, values: Sequence[Any], written: Sequence[Any], work: Callable[[Engine, list[Any]], Any]
    ) -> Any:
        with contextlib.nullcontext() if stream is None else runtime.as_stream(stream):
            name = str(getattr(self.function, "__name__", self))
            exchange = Exchange(name, values, options=self._settings)
            try:
                readable = {id(value): _readable(exchange.inward(value)) for value in values}
                copies = _separated(readable, written)
                readable |= copies
                result = exchange.finish(work(exchange.engine, [readable[id(value)] for value in values]))
            except Unsupported as error:
                raise TypeError(f"{self!r}: {error}") from None
            except CompileError as error:
                raise without_frames(error) from None
            exchange.close()
        for value in written:
            if id(value) in copies:
                _readable(value)[...] = copies[id(value)]
        return _hand_to_host_library(name, values, written, result)

    def _map(self, engine: Engine, given: list[Any], wanted: Any) -> list[Any]:
        """`given` holds the inputs, any outputs, and last the mask."""
        inputs = [value if isinstance(value, (np.generic, *_WEAK)) else _native(value) for value in given[: self.nin]]
        *outputs, where = given[self.nin :]
        where = None if where is True else np.asarray(where, None if isinstance(where, np.ndarray) else bool)
        if where is not None and where.dtype != BOOL:
            raise TypeError(f"`where` must hold booleans, not {where.dtype}")
        dtypes, results, several = self._resolve(engine.device, inputs, wanted)
        outputs = outputs or [None] * len(results)
        if len(outputs) != len(results):
            raise TypeError(f"`out` must be {len(results)} arrays")
        shape, order = layout_of([*inputs, *outputs, where])
        for out, dtype in zip(outputs, results, strict=True):
            if out is not None:
                _check_output(out, shape, dtype)
        if 0 in shape:
            return [np.empty(shape, dtype) for dtype in results]
        arguments = [
            nodes.scalar(value) if dtype is None else converted(engine, value, dtype, shape)
            for value, dtype in zip(inputs, dtypes, strict=True)
        ]
        mask = None if where is None else engine.node(where, shape)
        skipped = nodes.constant((False,) * len(results) if several else False)  # It takes the type of what it joins.
        given = [
            nodes.constant(True) if mask is None else mask,
            skipped,
            *map(nodes.constant, self._callee),
            *arguments,
        ]
        call = nodes.apply(_call_where, results[0], *given)
        values = [
            Node(dtype.type, (nodes.item(call, dtype, n) if several else call,), dtype, shape)
            for n, dtype in enumerate(results)
        ]
        for n, out in enumerate(outputs):
            if mask is not None and out is not None:
                values[n] = nodes.select(mask, nodes.cast(values[n], out.dtype), engine.node(out))
        if len(values) == 1 and outputs[0] is not None:
            engine.assign(outputs[0], nodes.cast(values[0], outputs[0].dtype))
            return outputs
        arrays = [engine.result(value, order) for value in values]
        engine.flush()
        for out, array in zip(outputs, arrays, strict=True):
            if out is not None:
                engine.assign(out, nodes.cast(engine.node(array), out.dtype))
            elif not shape:
                engine.expose(array)
        return arrays if shape else [array[()] for array in arrays]

    def _total_types(self, engine: Engine, array: Any, wanted: Any) -> Dtypes:
        """Return the dtype in which totals are held, and that of the result."""
        dtype = array.dtype if wanted is None else np.dtype(wanted)
        for _ in range(2):  # The totals meet elements, and then each other.
            dtypes, (result, *others), _ = self._resolve(engine.device, [dtype.type(0)] * 2, wanted)
            dtype = np.result_type(result, *dtypes)
        if others:
            raise ValueError("reduce and accumulate need a function with one result")
        return dtype, result

    def _scan(self, engine: Engine, array: Any, axis: int, wanted: Any) -> Any:
        if not array.ndim:
            raise TypeError("cannot accumulate on a scalar")
        axis, order = normalize_axis_index(axis, array.ndim), layout_of([array])[1]
        dtype, result = self._total_types(engine, array, wanted)
        if not array.size:
            return np.empty(array.shape, result)
        totals = engine.result(nodes.cast(engine.node(array), dtype), order)
        function, cast = self.function, dtype.type
        combine = Operator(lambda left, right: cast(function(left, right)), dtype)
        scan(engine, combine, totals, totals, axis, serial=self.identity is None)
        return totals if dtype == result else engine.result(nodes.cast(engine.node(totals), result), order)

    def _fold(self, engine: Engine, array: Any, axis: Any, wanted: Any, keepdims: bool) -> Any:
        axes = axes_of(array, axis)
        if self.identity is None and len(axes) > 1:
            raise ValueError('only one axis can be reduced in order; give an identity, or "reorderable"')
        dtype, result = self._total_types(engine, array, wanted)
        if not array.size:
            if not math.prod(array.shape[axis] for axis in axes) and self.identity in (None, "reorderable"):
                raise ValueError("an empty axis cannot be reduced with no identity")
            empty = array.sum(axes, keepdims=keepdims)
            return np.full_like(empty, self.identity if empty.size else 0, result)[()]
        node, combine = nodes.cast(engine.node(array), dtype), _combiner(dtype, *self._callee)
        return folded(engine, array, node, axes, keepdims, result, combine, self.identity is None)

    def _resolve(
        self, device: runtime.Device, inputs: Sequence[Any], wanted: Any = None
    ) -> tuple[Sequence[Any], Dtypes, bool]:
        """Return each input's dtype (None for a Python number), each result's, and whether they come as a tuple."""
        wanted = None if wanted is None else np.dtype(wanted)
        if self._loops:
            return self._choose(inputs, wanted)
        if wanted is None:
            return self._infer(device, inputs)
        if all(_fits(value, wanted, "same_kind") for value in inputs):
            inputs = [wanted.type(0)] * len(inputs)
        dtypes, results, several = self._infer(device, inputs)
        if wanted not in DTYPES or not all(np.can_cast(result, wanted, "same_kind") for result in results):
            raise TypeError(f"{self!r} gives {', '.join(map(str, results))}, which cannot be cast to {wanted}")
        return dtypes, (wanted,) * len(results), several

    def _choose(self, inputs: Sequence[Any], wanted: np.dtype[Any] | None) -> tuple[Dtypes, Dtypes, bool]:
        loops = [loop for loop in self._loops if wanted is None or set(loop[1]) == {wanted}]
        for casting in ("safe",) if wanted is None else ("safe", "same_kind"):
            for dtypes, results in loops:
                if all(_fits(value, dtype, casting) for value, dtype in zip(inputs, dtypes, strict=True)):
                    return dtypes, results, len(results) > 1
        kinds = ", ".join(str(getattr(value, "dtype", type(value).__name__)) for value in inputs)
        giving = "" if wanted is None else f" that gives {wanted}"
        raise TypeError(f"{self!r} has no loop for {kinds}{giving}; it has {', '.join(self.types)}")

    def _infer(self, device: runtime.Device, inputs: Sequence[Any]) -> tuple[Sequence[Any], Dtypes, bool]:
        dtypes = [value.dtype if isinstance(value, (np.ndarray, np.generic)) else None for value in inputs]
        numbers = tuple(
            abstract.number_type(abstract.lift(value)) if dtype is None else NumberType.of_dtype(dtype)
            for value, dtype in zip(inputs, dtypes, strict=True)
        )
        if not DTYPES.issuperset(dtype for dtype in dtypes if dtype is not None):
            raise TypeError(f"{self!r} takes only NumPy's booleans, integers, floats and complex numbers")
        key = device.target, numbers
        if key not in self._results or not all(guard.holds() for guard in self._results[key][2]):
            self._results[key] = self._trace(device, numbers)
        return dtypes, *self._results[key][:2]

    def _trace(self, device: runtime.Device, numbers: tuple[Any, ...]) -> tuple[Dtypes, bool, list[Guard]]:
        found: list[tuple[Dtypes, bool]] = []
        function = self.function

        @TakesMixed
        def record(context: Context, result: Abstract) -> None:
            items = result.items if isinstance(result, abstract.Tuple) else [result]
            items = [item.promoted if isinstance(item, abstract.Mixed) else item for item in items]
            kinds = [abstract.number_type(context.content(item)) for item in items]
            if not kinds or None in kinds:
                raise CompileError(f"a vectorized function returns numbers, but this is {context.describe(result)}")
            found.append((tuple(kind.dtype for kind in kinds if kind), isinstance(result, abstract.Tuple)))

        def probe(*arguments: Any) -> None:
            record(function(*arguments))

        arch = DEFAULT_ARCH if device.target == "cpu" else device.arch
        options = self._options.for_compiler(device.target, arch, True).trace
        with compiler_lock:
            trace = trace_kernel(probe, [TupleType(tuple(map(ScalarType, numbers)), None)], options)
        if not found:
            raise CompileError(f"{self!r} never returns")
        return *found[-1], trace.reads.guards()


def _call_where(mask: Any, skipped: Any, function: Any, *arguments: Any) -> Any:
    return function(*arguments) if mask else skipped


@functools.lru_cache(maxsize=256)
def _combiner(dtype: np.dtype[Any], function: Any, *first: Any) -> Callable[[Any, Any], Any]:
    return lambda left, right: dtype.type(function(*first, left, right))


def handler_for(callee: Any) -> Callable[..., Any] | None:
    """Return how `accelerate` calls a vectorized function, unless it has options that other kernels lack."""
    return callee._apply if type(callee) is Vectorized and not callee._settings else None


def _restore(data: bytes) -> Vectorized:
    from bytewarp.core import pickling

    parts: Any = pickling.loads(data)
    return Vectorized(*parts)


def _needs_gradient(arguments: Sequence[Any]) -> bool:
    """Say whether the arguments are Python numbers and tensors, not all 0-d, and autograd follows one of them."""
    if not any(getattr(it, "requires_grad", False) for it in arguments):
        return False
    tensors = [it for it in arguments if type(it) not in _WEAK]
    adapters: list[Any] = [runtime.adapter_for(type(it)) for it in tensors]
    are_tensors = all(isinstance(it, runtime.TorchAdapter) for it in adapters)
    return are_tensors and adapters[0].is_grad_enabled() and any(it.ndim for it in tensors)


def _readable(value: Any) -> Any:
    """View another library's host array."""
    return runtime.read_array(value, "an argument") if runtime.is_array(value) and not is_device_array(value) else value


def _separated(values: dict[int, Any], written: Sequence[Any]) -> dict[int, Any]:
    """Copy the arrays that overlap others of which they are no views, as two tensors can. Inputs go before outputs."""
    roots: list[Any] = []
    copies = {}
    for key in dict.fromkeys([*map(id, written), *values]):
        if isinstance(array := values[key], np.ndarray):
            root = root_of(array)
            if any(root is not other and may_alias(root, other) for other in roots):
                copies[key] = array.copy("K")
                copies[key].flags.writeable = array.flags.writeable
            else:
                roots.append(root)
    return copies


def _hand_to_host_library(name: str, values: Sequence[Any], written: Sequence[Any], result: Any) -> Any:
    """Do for tensors on the host what `Exchange` does for those on a device: return their kind, and tell autograd."""
    tensors = [value for value in values if isinstance(runtime.adapter_for(type(value)), runtime.TorchAdapter)]
    if not tensors:
        return result
    adapter, tracked = runtime.adapter_for(type(tensors[0])), any(tensor.requires_grad for tensor in tensors)
    results, written = result if type(result) is list else [result], [*itertools.filterfalse(is_device_array, written)]
    for n, each in enumerate(results):
        # A single number stays a NumPy scalar, unless it must carry the error that `backward` will raise.
        if isinstance(each, np.ndarray) or (tracked and isinstance(each, np.generic)):
            results[n] = export(adapter, runtime.borrow(np.asarray(each)))
            written.append(results[n])
    runtime.autograd.record(name, values, written)
    return results if type(result) is list else results[0]


def _native(value: Any) -> Any:
    array = np.asarray(value)
    return array if array.dtype.isnative and array.flags.aligned else array.astype(array.dtype.newbyteorder("="))


def _fits(value: Any, dtype: np.dtype[Any], casting: Any) -> bool:
    if type(value) in _WEAK:
        return bool(np.result_type(value, dtype) == dtype)
    return bool(np.can_cast(np.result_type(value), dtype, casting))


def _check_output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if type(out) is not np.ndarray:
        raise TypeError(f"`out` must be an array, not a {type(out).__name__}")
    if out.shape != shape or not out.flags.writeable:
        raise ValueError(f"`out` must be writable and of shape {shape}")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(f"cannot cast a result of {dtype} to `out`, which is {out.dtype}")


@overload
def vectorize(function: Callable[..., Any], /, **options: Any) -> Vectorized: ...
@overload
def vectorize(types: Sequence[str] = ..., /, **options: Any) -> Callable[[Callable[..., Any]], Vectorized]: ...
def vectorize(first: Any = (), /, *, types: Sequence[str] = (), identity: Any = None, **options: Any) -> Any:
    """Make a function of numbers apply to arrays, with the keywords and methods of a ufunc.

    types     Signatures such as "float32(float32, int64)", which may also come first. The first that fits is used.
              With none, the function computes in the types that it is given.
    identity  What `reduce` gives for no elements, or "reorderable". Either lets it combine elements in any order.

    Other options are those of `bytewarp.kernel`.
    """
    if callable(first):
        return Vectorized(first, types, identity, options)
    if not isinstance(first, (str, list, tuple)):
        raise CompileError(f"vectorize takes a function or signatures, not a {type(first).__name__}")
    return lambda function: Vectorized(
        function, [first] if isinstance(first, str) else first or types, identity, options
    )
