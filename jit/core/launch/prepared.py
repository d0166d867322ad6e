"""The general path of a launch: it reads any arguments, finds or compiles the variant, and raises the errors."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bytewarp.core import descriptors, preconditions, replay
from bytewarp.core.arguments import lists, packing
from bytewarp.core.arguments.facts import Strided, array_facts, overlapping
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.arguments.reader import Arguments
from bytewarp.core.configuration import Configuration
from bytewarp.core.loading import Loaded
from bytewarp.core.options import Options
from bytewarp.core.variants.table import Signature, Table, backend_target, compiler_lock
from bytewarp.core.variants.variant import Variant
from bytewarp.errors import LaunchError
from bytewarp.runtime import Call, Device, DeviceArray, cpu_device, empty, zeros
from bytewarp.tracer.requests import (
    GRADIENT_ALIGNMENT,
    CapturedArray,
    Coarsening,
    Extra,
    GradientOf,
    Scratch,
    TensorMapOf,
)
from bytewarp.tracer.signature import BlobType

DEFAULT_ARCH = "sm_90"
"""What `compile` targets on a machine with no GPU, and what the CPU stands in for."""
_REGISTER_GRANULE = 128
"""Blocks whose sizes round up to the same multiple of this leave each thread as many registers."""


def load(variant: Variant, device: Device, options: Options) -> Loaded:
    """Return a variant's code on a device, loading it the first time."""
    if device not in variant.loaded:
        with compiler_lock:
            if device not in variant.loaded:
                variant.loaded[device] = Loaded(variant.compiled, options, device, variant.request.function)
    return variant.loaded[device]


class Prepared:
    """A launch whose arrays are on a device, whose code is loaded there, and whose `parameters` are packed.

    `gradients` gives the array for a gradient that the kernel requests, or None. It is told the argument's name, the
    request, and whether the kernel writes there.
    """

    def __init__(
        self,
        table: Table,
        options: Options,
        formals: Parameters,
        configuration: Configuration,
        arguments: Arguments,
        gradients: Callable[[str, GradientOf, bool], DeviceArray | None],
    ) -> None:
        self.formals, self.configuration = formals, configuration
        self.name = formals.function.__name__
        self.arguments, self.table, self.options = arguments, table, options
        self.forces_cpu = backend_target(options) == "cpu"
        self.given = given = arguments.arrays
        """Every array as the caller has it, by name."""
        with cpu_device if self.forces_cpu else contextlib.nullcontext():
            self.call = call = Call(given, configuration.stream, self.name, upload=False)
        self.facts = {name: array_facts(name, call.arrays[name]) for name in arguments.arrays}
        self.kinds = lists.array_types(arguments, {name: facts.type for name, facts in self.facts.items()})
        self._tables: list[DeviceArray] = []
        self._values: list[packing.Value] = []
        self._pointers: list[tuple[int, str, replay.Encode | None]] = []
        """For each parameter that depends on an array's address: its position, the array's name, and how."""
        self._scratch: dict[int, tuple[Scratch, DeviceArray]] = {}
        for kind, name, value in arguments.leaves:
            if name in arguments.columns:
                self._add_column(name)
            elif isinstance(kind, BlobType):
                self._add_array(name, packing.encoder_of(value))
            elif name in self.facts:
                self._add_array(name)
                self._values += self.facts[name].dimensions
            else:
                self._values += packing.scalar_values(kind, value)

        self._select(table, options)
        compiled = self.variant.compiled
        for extra in compiled.extras:
            self._supply(extra, gradients)
        heads = dict.fromkeys(name for position, name, _ in self._pointers if position in compiled.written)
        self.written = [name for head in heads for name in arguments.column_names(head)]
        if preconditions.has_preconditions(self.variant, arguments):
            # A host array may reach the device as a packed copy, which would hide its address and its layout.
            arrays = {name: it if isinstance(it, np.ndarray) else call.arrays[name] for name, it in given.items()}
            layouts = {name: Strided.of(array) for name, array in arrays.items()}
            preconditions.check_preconditions(self.variant, arguments, layouts, self.written)
        self.parameters = packing.pack(compiled, self._values)
        """The parameter buffer, up to the status block's address."""
        call.upload(self._overwrites)

    def run(self) -> None:
        """Queue the launch, and wait for it if its arrays need that."""
        self.loaded.run(self.configuration, self.call, self.written, self.parameters)
        if (capture := replay.capturing.get()) is not None:
            if any(scratch.zeroed for scratch, _ in self._scratch.values()):
                capture.abort("a kernel needs zeroed scratch memory")
            if self._tables:
                capture.abort("a kernel takes a list")
            if self.variant.captured:
                capture.abort("a kernel uses a global device array")
            bind = functools.partial(self.loaded.launcher, self.configuration)
            capture.add_launch(bind, self.parameters, list(self._relocations()), self.variant.guards)

    @property
    def is_repeatable(self) -> bool:
        """Whether a plan is worth tracing: the arrays were used where they are, and nothing is being recorded."""
        call = self.call
        in_place = call.device.target == "cpu" or not call.waits
        return in_place and not self._scratch and call.stream.recorded is None and replay.capturing.get() is None

    def scratch(self, name: str) -> DeviceArray | None:
        """Return the bytes of the scratch memory that was requested under this name, if any was."""
        return next((array for request, array in self._scratch.values() if request.name == name), None)

    def array_at(self, position: int) -> str:
        """Return the name of the array whose address is the parameter at this position."""
        return next(name for at, name, _ in self._pointers if at == position)

    def _overwrites(self, name: str) -> bool:
        """Say whether the launch is proved to write every byte of an array, and to read none."""
        positions, array = [at for at, given, _ in self._pointers if given == name], self.call.arrays[name]
        for proof in self.variant.compiled.overwrites:
            if positions == [proof.parameter] and array.byte_range == (array.pointer, array.pointer + array.nbytes):
                grid, block = self.loaded.user_shape(self.configuration)
                threads = [blocks * extent for blocks, extent in zip(grid, block, strict=True)]
                return proof.covers(array.nbytes, self._values, threads)
        return False

    def _add_array(self, name: str, encode: Any = None) -> None:
        """Add an array's address as the next parameter, or `encode(address, shape, strides, dtype, device)`."""
        array = self.call.arrays[name]
        at_address = encode and functools.partial(_encode_at, encode, *Strided.of(array)[1:], array.device)
        self._pointers.append((len(self._values), name, at_address))
        self._values.append(at_address(array.pointer) if encode else array.pointer)

    def _add_column(self, name: str) -> None:
        """Add the address of the table for one part of a list's items as the next parameter."""
        column = self.arguments.columns[name]
        if name in self.kinds:
            content = lists.array_table(self.kinds[name], (self.call.arrays[leaf.name] for leaf in column))
            self._pointers.append((len(self._values), name, None))
        else:
            content = lists.number_table(column[0].type, (leaf.value for leaf in column))
        self._tables.append(lists.upload(content, self.call.stream))
        self._values.append(self._tables[-1].pointer)

    def _select(self, table: Table, options: Options) -> None:
        device, configuration, arrays = self.call.device, self.configuration, self.call.arrays
        arch = DEFAULT_ARCH if device.target == "cpu" else device.arch
        signature = Signature.of(self.arguments, self.kinds, device.target, arch, configuration.small_grid)
        if options.safe or self.arguments.disjoint:
            signature = signature._replace(axes=configuration.axes)
        spans = {
            name: (arrays[name].pointer + it.low, arrays[name].pointer + it.high) for name, it in self.facts.items()
        }
        ranges = lists.address_ranges(self.arguments, spans)
        overlaps, values = list(overlapping(ranges)), packing.integers(self._values)
        self.variant, self.seen = table.select(signature, overlaps, values=values)
        self.loaded = load(self.variant, device, options)

        threads = 0 if configuration.threads else math.prod(configuration.block)
        bounded = options.block or options.max_threads or options.max_registers
        if self.loaded.function.resources.max_threads < threads <= device.limits.threads_per_block and not bounded:
            # The code has too many registers for this block, so it is compiled again to fit.
            table.hits -= self.seen
            signature = signature._replace(max_threads=threads + -threads % _REGISTER_GRANULE)
            self.variant, self.seen = table.select(signature, overlaps, values=values)
            self.loaded = load(self.variant, device, options)

    def _supply(self, extra: Extra, gradients: Callable[[str, GradientOf, bool], DeviceArray | None]) -> None:
        """Add a parameter that the compiler requested."""
        if isinstance(extra, TensorMapOf):
            name = self.array_at(extra.array)
            tiling = descriptors.tiling_of(extra.box, self.call.arrays[name].dtype, extra.swizzle, extra.axes)
            self._add_array(name, functools.partial(descriptors.encode, tiling))
        elif isinstance(extra, CapturedArray):
            name = f"<global array {extra.number}>"
            self.call.include(name, self.variant.captured[extra.number])
            self.given = self.given | {name: self.variant.captured[extra.number]}
            self.facts[name] = array_facts(name, self.call.arrays[name])
            self._add_array(name)
        elif isinstance(extra, GradientOf):
            name = self.array_at(extra.array)
            gradient = gradients(name, extra, len(self._values) in self.variant.compiled.written)
            shape = self.call.arrays[name].shape
            if gradient is None or (gradient.shape, gradient.dtype) != (shape, np.dtype(extra.dtype)):
                raise LaunchError(f"the gradient of {name!r} needs an array of {extra.dtype} with shape {shape}")
            if not gradient.is_contiguous() or gradient.pointer % GRADIENT_ALIGNMENT:
                raise LaunchError(f"the array for the gradient of {name!r} must be C-contiguous, and aligned")
            self.call.include(name := f"the gradient of {name}", gradient)
            self._add_array(name)
        elif isinstance(extra, Coarsening):
            self._values.append(self.loaded.user_shape(self.configuration)[0][extra.axis])
        else:
            grid, block = self.loaded.user_shape(self.configuration)
            counts = {"blocks": math.prod(grid), "threads": math.prod(grid) * math.prod(block)}
            values: Sequence[Any] = self._values
            factors = [
                counts[factor] if isinstance(factor, str) else max(values[factor], 0) for factor in extra.factors
            ]
            allocate, stream = zeros if extra.zeroed else empty, self.call.stream
            scratch = allocate(extra.size * math.prod(factors), np.uint8, device=stream.device, stream=stream)
            scratch.memory.use(stream, self.call.named)
            self._scratch[len(self._values)] = extra, scratch
            self._values.append(scratch.pointer)

    def _relocations(self) -> Iterator[replay.Pointer]:
        compiled = self.variant.compiled
        for position, name, encode in self._pointers:
            yield replay.Pointer(compiled.slots[position].offset, self.call.arrays[name], name in self.written, encode)
        for position, (_, array) in self._scratch.items():
            yield replay.Pointer(compiled.slots[position].offset, array, True)


def _encode_at(encode: Any, shape: Any, strides: Any, dtype: Any, device: Device, address: int) -> bytes:
    content: bytes = encode(address, shape, strides, dtype, device)
    return content
