"""Puts calls of bytewarp into the graph that torch is tracing, as operators that hold a handle to the call."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree

from bytewarp import runtime
from bytewarp.core.interception import intercepting, interceptor
from bytewarp.deferred import launches, templates
from bytewarp.deferred.assumptions import Assumptions
from bytewarp.deferred.templates import FunctionParts, Splitter, Template
from bytewarp.runtime.exchange.adapters.torch import no_derivative, numpy_dtype
from bytewarp.torch import caches, views

_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]
_EXAMPLE_SIZE = 8
"""Stands for a size that depends on data, while a kernel is compiled to see what it writes."""

_library = torch.library.Library("bytewarp", "FRAGMENT")
_adapter: Any = runtime.adapter_for(torch.Tensor)


def is_tracing() -> bool:
    """Return whether torch is tracing tensor operations, so that tensors may have no memory."""
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def skip_launch(*arguments: Any, **keywords: Any) -> None:
    """The interceptor of a dry run, which finds the shapes of a function's results."""


def is_dry_run() -> bool:
    return interceptor() is skip_launch


class HostScalar:
    """A number that is in a CPU tensor while torch traces. `convert` takes it out."""

    def __init__(self, convert: Callable[[Any], Any], tensor: Any) -> None:
        self.convert, self.tensor = convert, tensor


def _python_float(tensor: Any) -> float:
    return 1.0 if is_dry_run() else float(tensor)


def numpy_scalar(tensor: Any) -> Any:
    """Return the NumPy scalar that Dynamo holds in a tensor, or a stand-in for it while there is no value."""
    if is_dry_run():
        return numpy_dtype(tensor.dtype).type(1)
    return HostScalar(numpy_scalar, tensor) if interceptor() else np.asarray(tensor)[()]


class _Site:
    """Makes a call from an operator's leaves, which belong at the positions in `order`."""

    structure: Any
    present: list[bool]
    """The tree of the latest call's results, and which of its leaves are tensors and not None."""

    def __init__(self, function: Callable[..., Any], template: Template, order: tuple[int, ...]) -> None:
        self._function, self._build = function, templates.builder(template)
        self._places = sorted(range(len(order)), key=order.__getitem__)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arguments, keywords = self._build([leaves[place] for place in self._places])
        return self._function(*arguments, **keywords)


_site = functools.cache(_Site)


class _Call(Splitter):
    """Splits the arguments of a call into tensors, symbolic sizes, and a template."""

    def __init__(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        super().__init__()
        self.scalars: list[int] = []
        """The positions of the leaves that are the tensors of `HostScalar`s."""
        self.template = self.split((tuple(arguments), keywords))
        if self.foreign:
            raise launches.Untraceable(f"torch cannot trace a call that is given a {self.foreign[0]}; pass tensors")
        self.tensors = {at: leaf for at, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)}

    def split(self, value: Any) -> Template:
        if isinstance(value, torch.Tensor | torch.SymInt):
            return self.leaf(value)
        if isinstance(value, torch.SymFloat):
            # An operator's float would be specialised, and the graph compiled again for each learning rate.
            value = HostScalar(_python_float, torch.ones((), dtype=torch.float64, device="cpu") * value)
        if isinstance(value, HostScalar):
            leaf = self.leaf(value.tensor)
            self.scalars.append(leaf[1])
            return "call", self.constant(value.convert), leaf
        return super().split(bool(value) if isinstance(value, torch.SymBool) else value)

    def function_parts(self, function: FunctionType) -> FunctionParts | None:
        for name in _global_tensors(function, set()):
            raise launches.Untraceable(
                f"{function.__name__} uses the global tensor {name!r}, which a graph cannot follow; make it a local"
            )
        return super().function_parts(function)

    def examples(self) -> list[Any]:
        """Return a value like each leaf, without making the graph depend on its sizes."""
        gpus = [tensor.device.index for tensor in self.tensors.values() if tensor.is_cuda]
        device = runtime.get_device(gpus[0]) if gpus else runtime.current_device()

        def example(position: int, leaf: Any) -> Any:
            if position not in self.tensors:
                return _hint(leaf)
            if position in self.scalars:
                return np.ones((), numpy_dtype(leaf.dtype))
            shape, strides = [*map(_hint, leaf.shape)], [*map(_hint, leaf.stride())]
            offset = _hint(leaf.storage_offset())
            return launches.example_array(position, device, shape, strides, numpy_dtype(leaf.dtype), offset)

        return [example(position, leaf) for position, leaf in enumerate(self.leaves)]

    def emit(
        self, function: Callable[..., Any], written: Collection[int] = (), returns: bool = False
    ) -> tuple[_Site, Any]:
        """Add a node that calls `function`, which either writes the leaves at these positions or returns tensors."""
        # torch may give the node a copy of what it writes, so every alias of that must count as written too.
        storages = {_storage(self.tensors[at]) for at in written}
        changed = [at for at, tensor in self.tensors.items() if _storage(tensor) in storages]
        read = [at for at in self.tensors if at not in changed]
        sizes = [at for at in range(len(self.leaves)) if at not in self.tensors]
        site = _site(function, self.template, (*read, *sizes, *changed))
        groups = [[self.leaves[at] for at in group] for group in (read, sizes, changed)]
        with torch.no_grad():
            results = _operator(bool(changed), returns, not self.scalars)(handle := templates.handle_of(site), *groups)
        caches.add_to_keys(handle, results)
        _adapter.increment_version([self.tensors[at] for at in written])
        return site, results


def trace_launch(kernel: Any, /, *arguments: Any, **keywords: Any) -> None:
    """The interceptor that adds a launch to the graph."""
    call = _Call(arguments, keywords)
    analysis = launches.analyse(kernel, call.template, call.examples())
    tensors, written = call.tensors, sorted(analysis.written)
    outputs = [at for at in written if tensors[at].is_floating_point() or tensors[at].is_complex()]
    reason = next(filter(None, (_obstacle(at, tensors, analysis.names) for at in written)), "")
    if reason or not _adapter.extends_graph(list(tensors.values()), [tensors[at] for at in written]):
        return _trace_writes(kernel.__name__, call, analysis.run, written, reason)
    before = [views.current(leaf).clone() if at in tensors else leaf for at, leaf in enumerate(call.leaves)]
    call.emit(functools.partial((assumptions := Assumptions()).run, analysis.run), written)
    after = {at: tensors[at].detach() for at in outputs}
    for at, joined in zip(outputs, _Derived.apply((kernel, call.template), assumptions, after, *before), strict=True):
        views.writable(tensors[at]).copy_(joined)
    return None


def _obstacle(written: int, tensors: dict[int, Any], names: dict[int, str]) -> str | None:
    """Return why a written leaf is not a value of its own, of which the backward can be given a copy."""
    tensor = tensors[written]
    for at, other in tensors.items():
        if at != written and _storage(other) == _storage(tensor) and not views.are_apart(tensor, other):
            return f"{names[written]!r} may overlap {names.get(at, 'another argument')!r}; pass one tensor, or a clone"
    return views.obstacle_to_writing(names[written], tensor)


def trace_writes(name: str, outputs: Iterable[Any], function: Callable[..., Any], /, *arguments: Any) -> None:
    """Add a call that writes `outputs`, which are among its arguments, and has no derivative."""
    call = _Call(arguments, {})
    _trace_writes(name, call, function, [call.leaf(output)[1] for output in outputs])


def trace_check(assumptions: Assumptions, name: str, gradients: Sequence[Any]) -> None:
    """Add a node to a backward graph, which raises if the forward node's assumptions no longer hold."""
    _Call(gradients, {}).emit(functools.partial(assumptions.require, name))


def trace_call(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Add a call that writes no argument and has no derivative. A dry run of it must give its results' shapes."""
    call = _Call(arguments, keywords)
    site, results = call.emit(function, returns=True)
    _join_graph(name, list(call.tensors.values()), results)
    return site.structure.unflatten([results.pop(0) if present else None for present in site.present])


def _join_graph(name: str, tensors: Sequence[Any], written: Sequence[Any], reason: str = "") -> None:
    """Do for a traced operation what `TorchAdapter.record` does for one that runs."""
    targets, sources = _adapter.dependence(tensors, written)
    if targets:
        for target, joined in zip(
            targets, _Backward.apply(name, reason, len(targets), *targets, *sources), strict=True
        ):
            target.copy_(joined)


def _trace_writes(
    name: str, call: _Call, function: Callable[..., Any], written: Collection[int], reason: str = ""
) -> None:
    call.emit(function, written)
    _join_graph(name, list(call.tensors.values()), [call.tensors[at] for at in written], reason)


class _Derived(torch.autograd.Function):  # type: ignore[misc]
    """A traced launch as a function from its leaves before it, to the tensors that it wrote, by their positions."""

    @staticmethod
    def forward(ctx: Any, call: Any, assumptions: Assumptions, after: dict[int, Any], *before: Any) -> tuple[Any, ...]:
        ctx.call, ctx.assumptions, ctx.outputs = call, assumptions, tuple(after)
        ctx.sizes = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in before]
        ctx.save_for_backward(*[leaf if isinstance(leaf, torch.Tensor) else None for leaf in before])
        return tuple(tensor.clone() for tensor in after.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        from bytewarp.backward import write_leaf_gradients  # Slow to import.

        leaves = [size if tensor is None else tensor for size, tensor in zip(ctx.sizes, ctx.saved_tensors, strict=True)]
        results = {
            at: leaf.new_empty(leaf.shape, dtype=torch.promote_types(leaf.dtype, torch.float32))
            for at, leaf in enumerate(leaves)
            if ctx.needs_input_grad[3 + at]
        }
        outputs = dict(zip(ctx.outputs, gradients, strict=True))
        trace_check(ctx.assumptions, ctx.call[0].__name__, gradients)
        trace_writes(ctx.call[0].__name__, results.values(), write_leaf_gradients, *ctx.call, leaves, outputs, results)
        return None, None, None, *[results.get(at) for at in range(len(leaves))]


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """The backward of a traced operation with no derivative. It is traced even if it never runs, so its node raises."""

    @staticmethod
    def forward(ctx: Any, name: str, reason: str, count: int, *tensors: Any) -> tuple[Any, ...]:
        ctx.operation, ctx.reason = name, reason
        ctx.layouts = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        return tuple(tensor.clone() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in ctx.layouts]
        trace_writes(ctx.operation, results, _launch_backward, ctx.operation, ctx.reason, gradients, results)
        return None, None, None, *results


def _launch_backward(name: str, reason: str, gradients: Sequence[Any], results: Sequence[Any]) -> None:
    raise no_derivative(name, reason)


@functools.cache
def _operator(mutates: bool, returns: bool, capturable: bool) -> Any:
    """Define the operator for one kind of node. A CUDA graph would freeze a number that is read on the host."""
    name = ("launch" if mutates else "call" if returns else "effect") + ("" if capturable else "_with_host_scalars")
    written, result = "Tensor(a!)[]" if mutates else "Tensor[]", "Tensor[]" if returns else "()"
    tags = () if capturable else (torch.Tag.cudagraph_unsafe,)
    _library.define(f"{name}(int site, Tensor[] read, SymInt[] sizes, {written} written) -> {result}", tags=tags)
    _library.impl(name, _compute if returns else _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"bytewarp::{name}", _dry_run if returns else skip_launch, lib=_library)
    operator = getattr(torch.ops.bytewarp, name).default
    return operator if mutates or returns else torch.fx.has_side_effect(operator)


def _run(site: int, read: list[Any], sizes: list[int], written: list[Any]) -> None:
    templates.constant_at(site)(read + sizes + written)


def _compute(handle: int, read: list[Any], sizes: list[int], written: list[Any]) -> list[Any]:
    site = templates.constant_at(handle)
    results, site.structure = _pytree.tree_flatten(site(read + sizes))
    site.present = [result is not None for result in results]
    return _unshared(results, read)


def _dry_run(handle: int, read: list[Any], sizes: list[int], written: list[Any]) -> list[Any]:
    with intercepting(skip_launch):
        return _compute(handle, read, sizes, written)


def _unshared(results: Iterable[Any], arguments: Iterable[Any]) -> list[Any]:
    """Return the results that are not None. An operator's results may share no memory, so some may be copies."""
    storages, tensors = set(map(_storage, arguments)), []
    for result in results:
        if result is not None:
            tensors.append(result.clone() if _storage(result) in storages else result)
            storages.add(_storage(result))
    return tensors


def _global_tensors(function: FunctionType, seen: set[FunctionType]) -> Iterator[str]:
    """Yield the global tensors that a function names, itself or through the functions of its module."""
    seen.add(function)
    for name, value in inspect.getclosurevars(function).globals.items():
        if isinstance(value, torch.Tensor):
            yield name
        elif isinstance(value, FunctionType) and value.__globals__ is function.__globals__ and value not in seen:
            yield from _global_tensors(value, seen)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _hint(size: Any) -> int:
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _EXAMPLE_SIZE if hint is None else int(hint)
