"""Writes a plan: the checks and the packing of one launch as data, which the native launcher repeats for later ones.

The plan is traced. The functions that decided the launch on the general path run again on symbolic integers, so the
rules about shapes, strides, alignment, overlap and limits are stated nowhere here. What is no integer is pinned.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from bytewarp.core import descriptors, preconditions, reports
from bytewarp.core.arguments import lists, reader
from bytewarp.core.arguments.facts import Facts, Strided, derive_facts, overlaps
from bytewarp.core.arguments.packing import encode_blob
from bytewarp.core.configuration import Configuration, Parser
from bytewarp.core.launch.arguments import TracedArguments
from bytewarp.core.launch.arrays import TracedArray, read_array
from bytewarp.core.launch.columns import ArrayColumn, record_columns
from bytewarp.core.launch.prepared import Prepared
from bytewarp.core.launch.program import WORD, Plan
from bytewarp.core.launch.symbolic import Int, Number, Ref, invoke, register_of, require, value_of
from bytewarp.core.launch.tracer import CallTracer
from bytewarp.core.loading import Loaded
from bytewarp.lowering import launcher
from bytewarp.lowering.launcher import FRAME_ALIGNMENT, Operation, Register
from bytewarp.runtime import (
    Device,
    Stream,
    adapter_for,
)
from bytewarp.runtime.launch import tensor_map as encoding
from bytewarp.runtime.launch.function import DriverCall, LaunchShape
from bytewarp.runtime.launch.module import driver_entry
from bytewarp.tracer import signature
from bytewarp.tracer.requests import CapturedArray, Coarsening, TensorMapOf
from bytewarp.tracer.values.abstract import members

_DIMENSIONS = struct.Struct("=7I")
"""The grid, the block and the bytes of dynamic shared memory, as at the start of a CUlaunchConfig."""
_MAX_SHAPES = 256


def write_plan(launch: Prepared, call: tuple[Any, ...], keywords: dict[str, Any]) -> Plan:
    """Trace a launch that has been made. `call` is its parser, what that parsed, and its positional arguments.

    Raises `Untraceable` if only the general path can make such a launch.
    """
    return _Tracer(launch).trace(call, keywords)


class _Tracer(CallTracer):
    def __init__(self, launch: Prepared) -> None:
        super().__init__(launch.name, launch.call, launch.written, launch.forces_cpu)
        self._launch, self._compiled = launch, launch.variant.compiled
        self._parameters = launch.parameters + launch.loaded.status_parameters(reports.stream_block(self._stream))
        self._buffer = self._program.reserve(self._parameters + bytes(WORD), FRAME_ALIGNMENT)
        self._values: list[Any] = []
        """One for each slot so far."""
        self._facts: dict[str, Facts] = {}
        self._columns: dict[str, Ref] = {}
        """Each column of arrays, by the name of its first."""

    def trace(self, call: tuple[Any, ...], keywords: dict[str, Any]) -> Plan:
        launch, program = self._launch, self._program
        (parser, key, *positional), named = self._read_call(call, keywords)
        parser.expect_is(call[0])
        arguments = TracedArguments(program, launch.arguments, launch.variant.request.types)
        arguments.bind(launch.formals, tuple(positional), named)
        for guard in launch.variant.guards:
            self._guard(guard)
        self._pack(arguments.leaves)
        self._check_arrays()
        configuration = self._read_configuration(call[0], key)
        grid, block = launch.loaded.user_shape(configuration)
        self._pack_extras(grid)
        shape = launch.loaded.shape(configuration)
        launch.loaded.function.check(shape)
        require(0 not in shape.grid)
        self._check_not_traced()
        self._check_stream(configuration.stream)
        run = launch.loaded.bind(launch.configuration, self._stream, reports.stream_block(self._stream))
        native = getattr(run, "native", None)
        require(native is None or shape.shared_bytes <= native.max_shared_bytes)
        program.kept += [launch.loaded, run]
        # The steps so far change nothing. Should a later one miss, the general path can safely repeat the others.
        self._order_stream()
        if self._columns:
            self._record_columns()
        else:
            self._tell_autograd()
        if native is not None:
            self._call_driver(shape, native)
        return program.finish(self._call_python(*grid, *block, configuration.shared_bytes))

    # The call.

    def _read_configuration(self, parser: Parser, key: Ref) -> Configuration:
        def unpack(part: Ref) -> Any:
            if part.value is None:
                return part.expect_is(None)
            if type(part.value) is list:
                part.expect_type(list)
                part = part.apply(tuple)
            return tuple(map(unpack, part.items())) if isinstance(part.value, tuple) else part

        configuration = parser(unpack(key), lambda part: part.integer() if isinstance(part, Ref) else part)
        options = self._launch.variant.request.options
        require(configuration.small_grid == options.trace.small_grid)
        require(options.axes == (3, 3) or options.axes == configuration.axes)
        return configuration

    # The parameters.

    def _pack(self, references: list[Ref]) -> None:
        launch, counts = self._launch, []
        for (kind, name, _), value in zip(launch.arguments.leaves, references, strict=True):
            if name in launch.arguments.columns:
                self._pack_column(kind, name, value)
            elif isinstance(kind, signature.ScalarType):
                self._pack_number(kind, value)
                if name in launch.arguments.counts:
                    counts.append(self._values[-1])
            elif isinstance(kind, signature.EnumType):
                indices = {member._name_: index for index, member in enumerate(members(kind.cls))}
                self._put(Ref.known(self._program, indices).item(value.attribute("_name_")).integer())
            elif isinstance(kind, signature.BlobType):
                self._pack_blob(kind, value, self._read_array(name, value.attribute("array")))
            else:
                require(isinstance(kind, reader.SomeArray) and not kind.record)
                for number in (self._read_array(name, value).pointer, *self._facts[name].dimensions):
                    self._put(number)
        require(all(map(reader.is_small, counts)) == launch.arguments.small)
        require(all(fact.holds(self._values) for fact in self._compiled.facts))

    def _pack_extras(self, grid: Sequence[Number]) -> None:
        for extra in self._compiled.extras:
            if isinstance(extra, TensorMapOf):
                layout = self._arrays[self._launch.array_at(extra.array)].layout
                self._pack_tensor_map(layout, descriptors.tiling_of(extra.box, layout.dtype, extra.swizzle, extra.axes))
            elif isinstance(extra, CapturedArray):
                array = Ref.known(self._program, self._launch.variant.captured[extra.number])
                self._put(self._read_array(self._launch.array_at(len(self._values)), array).pointer)
            else:
                require(isinstance(extra, Coarsening))
                assert isinstance(extra, Coarsening)
                self._put(grid[extra.axis])

    def _put(self, number: Number) -> None:
        """Store the next parameter."""
        slot = self._compiled.slots[len(self._values)]
        packed = int.from_bytes(self._parameters[slot.offset : slot.offset + slot.size], "little")
        require(value_of(number) % (1 << 8 * slot.size) == packed)
        if isinstance(number, Int):
            self._program.store(self._buffer, slot.offset, number.register, slot.size)
        self._values.append(number)

    def _put_bytes(self, function: Callable[..., bytes], *arguments: Any) -> None:
        """Store what a Python function returns as the next parameter."""
        program, slot = self._program, self._compiled.slots[len(self._values)]
        content = invoke(program, function, *arguments)
        start = program.compute(Operation.ADD, content, program.constant(launcher.BYTES_OFFSET))
        copy = ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
        program.call(copy, program.address(self._buffer, slot.offset), start, program.constant(slot.size))
        self._values.append(None)

    def _pack_number(self, kind: signature.ScalarType, value: Ref) -> None:
        is_asked = any(len(self._values) in (fact.position, fact.origin) for fact in self._compiled.facts)
        if isinstance(value.value, int) or is_asked:
            self._put(value.integer())
        else:
            for part in range(1 + kind.number.complex):
                size = kind.number.type.size
                word = value.bits(part * size // WORD * WORD)
                self._put(word // (1 << 8 * (part * size % WORD)))

    def _pack_column(self, kind: signature.ArgumentType, name: str, column: Ref) -> None:
        launch, program = self._launch, self._program
        if isinstance(kind, reader.SomeArray):
            require(not kind.record and not preconditions.has_preconditions(launch.variant, launch.arguments))
            self._columns[name], first = column, column.item(0)
            # The others are of the same class as the first, which so speaks for them in the choice of a stream.
            self._arrays[name] = TracedArray(
                first, Strided.of(launch.call.arrays[name]), adapter_for(type(first.value))
            )
            table = column.apply(ArrayColumn(launch.kinds[name], self._stream, self._named, name in launch.written))
        else:
            table = column.apply(functools.partial(lists.number_table, kind)).apply(lists.upload, self._stream)
        slot = self._compiled.slots[len(self._values)]
        program.store(self._buffer, slot.offset, table.slot("pointer").integer().register)
        self._values.append(None)

    def _record_columns(self) -> None:
        groups = {name: self._columns.get(name, (array.reference,)) for name, array in self._arrays.items()}
        written = tuple(group for name, group in groups.items() if name in self._launch.written)
        invoke(self._program, record_columns, self._name, tuple(groups.values()), written, self._stream)

    def _pack_blob(self, kind: signature.BlobType, blob: Ref, layout: Strided) -> None:
        if type(blob.value) is descriptors.Descriptor:
            blob.attribute("tiling").expect_equal(blob.value.tiling)
            self._pack_tensor_map(layout, blob.value.tiling)
        else:
            blob.attribute("blob_size").expect_equal(kind.size)
            blob.attribute("blob_alignment").expect_equal(kind.alignment)
            self._put_bytes(encode_blob, blob, *layout, self._stream.device)

    def _pack_tensor_map(self, layout: Strided, tiling: descriptors.Tiling) -> None:
        program, device = self._program, self._stream.device
        if (entry := _native_encoder(device)) is None:
            self._put_bytes(descriptors.encode, tiling, *layout, device)
            return
        arguments = [
            program.words([register_of(program, item) for item in argument.items], argument.item_size)
            if isinstance(argument, encoding.Vector)
            else register_of(program, argument)
            for argument in descriptors.encoder_arguments(tiling, *layout, device)
        ]
        result = program.address(self._buffer, self._compiled.slots[len(self._values)].offset)
        program.expect_status(program.call(entry, result, *arguments), 0)
        self._values.append(None)

    # The arrays.

    def _read_array(self, name: str, value: Ref) -> Strided:
        array = self._arrays[name] = read_array(value, self._stream.device, name in self._launch.written)
        self._facts[name] = derive_facts(*array.layout)
        require(self._facts[name].type == self._launch.facts[name].type)
        return array.layout

    def _check_arrays(self) -> None:
        launch, layouts = self._launch, {name: array.layout for name, array in self._arrays.items()}
        ranges = {
            name: (layouts[name].pointer + it.low, layouts[name].pointer + it.high) for name, it in self._facts.items()
        }
        pairs = [pair for pair in itertools.combinations(ranges, 2) if set(pair).intersection(launch.written)]
        hazard = any(overlaps(ranges[first], ranges[second]) for first, second in pairs)
        require(not (hazard and launch.variant.request.exclusive))
        preconditions.check_preconditions(launch.variant, launch.arguments, layouts, launch.written)

    # The launch.

    def _call_driver(self, shape: LaunchShape, driver: DriverCall) -> None:
        """Launch and return, unless the driver refuses, as it does while another context is current."""
        program = self._program
        settings = program.reserve(driver.configuration)
        for index, number in enumerate((*shape.grid, *shape.block, shape.shared_bytes)):
            if isinstance(number, Int):
                program.store(settings, 4 * index, number.register, 4)
        table = program.temporary(len(self._compiled.slots))
        for index, slot in enumerate(self._compiled.slots):
            offset = program.constant(WORD * self._buffer + slot.offset)
            program.emit(Operation.ADD, Register.FRAME, offset, target=table + index)
        arguments = program.address(settings), program.constant(driver.function), program.address(table)
        # A launch blocks when the driver's queue is full, and the work ahead of it may be waiting for Python.
        thread = program.call("PyEval_SaveThread")
        result = program.call(driver.entry, *arguments, program.constant(0))
        program.call("PyEval_RestoreThread", thread)
        program.return_none_unless(result)

    def _call_python(self, *numbers: Number) -> int:
        """Launch through `_send`, with the user's grid, block and bytes of shared memory."""
        program, loaded, stream = self._program, self._launch.loaded, self._stream

        def as_bytes(address: int, size: int) -> Ref:
            return Ref(program, program.new("PyBytes_FromStringAndSize", address, program.constant(size)), None)

        dimensions = as_bytes(program.words([register_of(program, number) for number in numbers], 4), _DIMENSIONS.size)
        parameters = as_bytes(program.address(self._buffer), len(self._launch.parameters))
        return invoke(program, _send, loaded, stream, dimensions, parameters, last=True)


def _native_encoder(device: Device) -> int | None:
    return None if device.target == "cpu" else driver_entry(encoding.ENCODER)


def _send(loaded: Loaded, stream: Stream, dimensions: bytes, parameters: bytes) -> None:
    """End a plan in Python: on the CPU, and where the driver cannot be called directly or has refused."""
    launchers = loaded.launchers
    if (run := launchers.get((stream, dimensions))) is None:
        if len(launchers) >= _MAX_SHAPES:
            launchers.clear()
        numbers = _DIMENSIONS.unpack(dimensions)
        configuration = Configuration(numbers[:3], numbers[3:6], stream, numbers[6])
        run = launchers[stream, dimensions] = loaded.launcher(configuration, stream)
    run(parameters)
