"""PyTorch's tensors, and what autograd must be told about work on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import call
from typing import Any

import numpy as np

from bytewarp.errors import LaunchError
from bytewarp.runtime.devices.cpu import cpu_device
from bytewarp.runtime.devices.device import Device
from bytewarp.runtime.devices.selection import get_gpu
from bytewarp.runtime.exchange.adapters.base import Adapter, ArrayLayout, Key
from bytewarp.runtime.exchange.dtypes import dtype_named
from bytewarp.runtime.memory.layout import HostArray, Shape
from bytewarp.runtime.memory.view import View
from bytewarp.runtime.streams.stream import Stream, stream_from_handle


class GradientError(LaunchError, RuntimeError):
    """Autograd needs a derivative that does not exist. torch's own errors of this kind are RuntimeErrors."""


def no_derivative(name: str, reason: str = "") -> GradientError:
    """Return the error for a `backward` that has reached the operation `name`. A `reason` replaces the usual hint."""
    if reason:
        return GradientError(f"backward reached {name}, which has no derivative, since {reason}")
    return GradientError(
        f"backward reached {name}, which has no derivative. Give it one with bytewarp.torch.operator or a "
        "torch.autograd.Function; or, if no gradient should flow through it, call it under torch.no_grad() or on "
        "detached tensors"
    )


class TorchAdapter(Adapter):
    name = "torch"
    pooled = True
    pointer = "{0}.data_ptr()"
    key = ("{0}.dtype", "{0}.shape", "{0}.stride()", "{0}.device", "{0}.is_neg()", "{0}.is_conj()")
    storage_end = "{0}.untyped_storage().data_ptr() + {0}.untyped_storage().nbytes()"

    def __init__(self) -> None:
        super().__init__()
        self.increment_version = self.library._C._increment_version
        """Raises the version counters of a sequence of tensors. It skips inference tensors, which have none."""
        self.is_grad_enabled = self.library.is_grad_enabled
        self.forward_ad = self.library.autograd.forward_ad
        self.tracing_signs = self.library._C._is_tracing, self.library._C._len_torch_dispatch_stack
        """Fast functions. While all their results are false, torch is recording no operations."""

    def is_plain(self, cls: type) -> bool:
        return cls in (self.library.Tensor, self.library.nn.Parameter)

    def describe(self, *key: Any) -> ArrayLayout:
        element, shape, steps, device, negated, conjugated = key
        if negated or conjugated:
            raise BufferError(
                "its memory lacks a pending conjugation or negation; call resolve_conj() or resolve_neg()"
            )
        dtype = numpy_dtype(element)
        return ArrayLayout(dtype, tuple(shape), tuple([step * dtype.itemsize for step in steps]), _device(device))

    def stream_handle(self, device: Device) -> Callable[[], Hashable] | None:
        if device is cpu_device:
            return None
        return functools.partial(self.library._C._cuda_getCurrentRawStream, device.index)

    def current_stream(self, device: Device) -> Stream | None:
        handle = self.stream_handle(device)
        return None if handle is None else _stream(device, handle())

    def empty_like(self, like: Any, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return like.new_empty(shape, dtype=getattr(self.library, _dtype_name(dtype)))

    def export(self, array: Any) -> Any:
        return self.library.from_dlpack(array.copy() if min((0, *array.strides)) < 0 else array)

    def owner(self, array: Any) -> object:
        # A tensor can be given other storage, by `set_` or `.data =`.
        return array.untyped_storage()

    def read(self, array: Any, stream: Stream | None) -> View | HostArray:
        if array.layout is not self.library.strided:
            raise BufferError(f"it is a {array.layout} tensor, not a dense one")
        if array.untyped_storage().device.type != array.device.type:  # As in a FakeTensor.
            raise BufferError("it has no memory behind its elements")
        return super().read(array, stream)

    def identify(self, array: Any) -> tuple[int, Key]:
        if not any(map(call, self.tracing_signs)):
            return super().identify(array)
        if tracer := self._blind_tracer():
            raise BufferError(
                f"{tracer} would leave this work out of its graph; use torch.compile, or bytewarp.torch.operator"
            )
        native = self.library._C
        trace = native._get_tracing_state()
        native._set_tracing_state(None)  # Or the extents would be tensors.
        try:
            return super().identify(array)
        finally:
            native._set_tracing_state(trace)

    def _blind_tracer(self) -> str | None:
        """Name what is recording torch's own operations on real tensors, and will later repeat only those."""
        native = self.library._C
        # A trace holds an `autograd.Function` as one call, within which torch turns forward-mode gradients off.
        if native._is_tracing() and (native._is_fwd_grad_enabled() or self.library.is_inference_mode_enabled()):
            return "torch.jit.trace"
        return "make_fx" if native._get_dispatch_mode(native._TorchDispatchModeKey.PROXY) else None

    def record(self, name: str, tensors: Sequence[Any], written: Sequence[Any], reason: str = "") -> None:
        """Tell autograd that the operation `name` is about to write `written`, which are some of its `tensors`."""
        self.refuse_tangents(name, tensors, written)
        targets, sources = self.dependence(tensors, written)
        if targets and not _are_joined(name, targets, sources):
            self._join_graph(name, reason, targets, sources)
        self.increment_version(written)

    def dependence(self, tensors: Sequence[Any], written: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Return the tensors that an operation gives a new history, and those that require the gradients."""
        sources = _roots(tensor for tensor in tensors if tensor.requires_grad) if self.is_grad_enabled() else []
        # A leaf that requires gradients has no history to falsify, and optimisers write those.
        roots = _roots(written) if sources else []
        return [root for root in roots if _is_inexact(root) and not _is_trainable(root)], sources

    def extends_graph(self, tensors: Sequence[Any], written: Sequence[Any]) -> bool:
        """Say whether an operation gives a tensor a new history, and writes no leaf that requires gradients."""
        targets = self.dependence(tensors, written)[0]
        is_plain = not any(map(_is_trainable, _roots(written))) and not any(it.is_inference() for it in targets)
        return bool(targets) and is_plain

    def refuse_tangents(self, name: str, tensors: Iterable[Any], written: Sequence[Any]) -> None:
        if self.forward_ad._current_level < 0 or not any(map(_is_inexact, written)):
            return
        if any(self.forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
            raise GradientError(f"{name} has no forward-mode derivative, but one of its tensors has a tangent")

    def _join_graph(self, name: str, reason: str, targets: Sequence[Any], sources: Sequence[Any]) -> None:
        if any(target.is_inference() for target in targets):
            raise GradientError(
                f"{name} reads a tensor that requires gradients, and writes an inference tensor, which cannot carry "
                "them; call it under torch.no_grad()"
            )
        self._opaque_node.apply(name, reason, len(targets), *targets, *sources)

    @functools.cached_property
    def _opaque_node(self) -> Any:
        """The autograd function that stands for an in-place operation with no derivative."""

        class BytewarpLaunch(self.library.autograd.Function):  # type: ignore[misc,name-defined]
            @staticmethod
            def forward(ctx: Any, name: str, reason: str, count: int, *tensors: Any) -> tuple[Any, ...]:
                ctx.operation, ctx.leaves = name, [tensor for tensor in tensors if _is_trainable(tensor)]
                ctx.reason = reason
                ctx.set_materialize_grads(False)
                ctx.mark_dirty(*tensors[:count])
                return tensors[:count]

            @staticmethod
            def backward(ctx: Any, *gradients: Any) -> None:
                raise no_derivative(ctx.operation, ctx.reason)

        return BytewarpLaunch


def _roots(tensors: Iterable[Any]) -> list[Any]:
    """Return the distinct roots of these tensors. torch cannot rebase some views, such as `chunk`'s."""
    roots = {}
    for tensor in tensors:
        root = root_of(tensor)
        roots[id(root)] = root
    return list(roots.values())


def root_of(tensor: Any) -> Any:
    """Return the tensor whose history this one shares."""
    base = tensor._base
    return tensor if base is None or (tensor.requires_grad and not base.requires_grad) else base


def _are_joined(name: str, targets: Sequence[Any], sources: Sequence[Any]) -> bool:
    """Return whether the targets' node already says all that a new one would, so an optimiser's state stays small."""
    node = targets[0].grad_fn
    if getattr(node, "operation", None) != name or any(target.grad_fn is not node for target in targets):
        return False
    return set(map(id, sources)) <= set(map(id, (*targets, *node.leaves)))


def _is_trainable(tensor: Any) -> bool:
    return bool(tensor.requires_grad and tensor.is_leaf)


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


@functools.cache
def _device(device: Any) -> Device:
    if device.type not in ("cpu", "cuda"):
        raise BufferError(f"it is on {device}, which is neither the CPU nor a CUDA GPU")
    return cpu_device if device.type == "cpu" else get_gpu(device.index)


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to work this out.


@functools.cache
def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """Return the NumPy dtype for one of torch's."""
    return dtype_named(str(dtype).removeprefix("torch."))


@functools.cache
def _stream(device: Device, handle: int) -> Stream:
    """Return the Stream for a handle of torch, which never destroys its streams."""
    return stream_from_handle(device, handle)
