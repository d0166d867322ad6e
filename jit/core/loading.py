"""A compiled variant loaded on one device, and its launches."""

from __future__ import annotations

import logging
import struct
import warnings
import weakref
from contextlib import nullcontext
from types import FunctionType

from bytewarp.core import reports
from bytewarp.core.assembly import assembler_warnings, machine_code
from bytewarp.core.configuration import Configuration, Triple, coarsened
from bytewarp.core.options import Options
from bytewarp.errors import PerformanceWarning
from bytewarp.lowering import status
from bytewarp.lowering.backends.cpu import workers
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import (
    Call,
    CpuFunction,
    Device,
    Function,
    Launcher,
    Module,
    StatusBlock,
    Stream,
    default_stream,
)
from bytewarp.runtime.launch.function import LaunchShape
from bytewarp.tracer.requests import Coarsening

_STATUS_PARAMETERS = struct.Struct("=QQ")


class Loaded:
    """Code that is ready to run on `device`. It is unloaded when this is dropped."""

    def __init__(self, compiled: Compiled, options: Options, device: Device, function: FunctionType) -> None:
        self.compiled = compiled
        self.device = device
        self._options = options
        code = function.__code__
        self._name = code.co_name
        self._token = reports.register(self, compiled.sites)
        self._cpu_functions: dict[StatusBlock, Function] = {}
        self.streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        """Those on which it has been launched."""
        self.misses = 0
        """How many launches took the general path where a plan might have served."""
        self.launchers: dict[tuple[Stream, bytes], Launcher] = {}
        """Those of the plans that end in Python, by stream and shape."""
        self.function: Function
        if device.target == "cpu":
            from bytewarp.lowering.backends.cpu.backend import load

            self._native = load(compiled)
            self.function = self._function_for(reports.stream_block(default_stream(device)))
        else:
            binary = machine_code(compiled, device)
            for message in assembler_warnings(binary.log):
                text = f"{self._name}: {message}"
                if str(function.__module__).startswith("bytewarp."):  # A user can do nothing about the library's code.
                    logging.getLogger("bytewarp").info(text)
                else:
                    warnings.warn_explicit(text, PerformanceWarning, code.co_filename, code.co_firstlineno)
            offsets = [slot.offset for slot in compiled.slots]
            self.function = Module(device, binary.cubin).function(
                compiled.entry, offsets, compiled.parameter_bytes, stack_bytes=compiled.stack_bytes
            )
            self.function.name = self._name

    def _function_for(self, block: StatusBlock) -> Function:
        if self.device.target != "cpu":
            return self.function
        if block not in self._cpu_functions:
            self._cpu_functions[block] = CpuFunction(
                self._name,
                self._native.address,
                self._native,
                abort_address=block.address + status.ABORT,
                shared_bytes=self.compiled.static_shared_bytes,
                max_threads=self.compiled.max_threads or 1024,
                loops=self.compiled.details.get("loops", True),
                worker_code=workers.load,
            )
        return self._cpu_functions[block]

    def status_parameters(self, block: StatusBlock) -> bytes:
        """Return what follows the arguments in the parameter buffer."""
        return _STATUS_PARAMETERS.pack(block.address, self._token) if self.compiled.has_status else b""

    def user_shape(self, configuration: Configuration) -> tuple[Triple, Triple]:
        """Return the grid and the block as the kernel sees them."""
        return configuration.shape_for(self.compiled, self.function)

    def shape(self, configuration: Configuration) -> LaunchShape:
        """Return what the driver is told about a launch. Plans trace this on symbolic integers."""
        compiled = self.compiled
        grid, block = self.user_shape(configuration)
        for extra in compiled.extras:
            if isinstance(extra, Coarsening) and compiled.cluster is None:
                grid = coarsened(grid, block, extra)
        shared_bytes = configuration.shared_bytes + compiled.extra_shared_bytes
        cooperative = self._options.cooperative or "cooperative" in compiled.traits
        return LaunchShape(grid, block, shared_bytes, compiled.cluster, cooperative, self._options.dependent)

    def bind(self, configuration: Configuration, stream: Stream, block: StatusBlock) -> Launcher:
        """Check a launch's shape, and return what launches it with a whole parameter buffer."""
        return self._function_for(block).launcher(self.shape(configuration), stream)

    def run(self, configuration: Configuration, call: Call, written: list[str], arguments: bytes) -> None:
        """Launch with arrays of any kind."""
        stream = call.stream
        reports.raise_pending(stream)
        private = call.waits and self.compiled.has_status
        with reports.borrowed_block(stream) if private else nullcontext(reports.stream_block(stream)) as block:
            launch = self.bind(configuration, stream, block)
            call.begin(written)
            if stream.recorded is not None:
                stream.keep(self)
            launch(arguments + self.status_parameters(block))
            call.finish()

    def launcher(self, configuration: Configuration, stream: Stream) -> Launcher:
        """Return what launches with the arguments' part of the buffer. On the CPU it waits, and raises any error."""
        if self.device.target == "cpu" and stream.recorded is None:
            return self._waiting_launcher(configuration, stream)
        block = reports.stream_block(stream)
        run, tail = self.bind(configuration, stream, block), self.status_parameters(block)
        return lambda arguments: run(arguments + tail)

    def _waiting_launcher(self, configuration: Configuration, stream: Stream) -> Launcher:
        prepared: dict[StatusBlock, tuple[Launcher, bytes]] = {}

        def launch(arguments: bytes) -> None:
            block = reports.take_block(self.device)
            try:
                if block not in prepared:
                    prepared[block] = self.bind(configuration, stream, block), self.status_parameters(block)
                run, tail = prepared[block]
                run(arguments + tail)
            except BaseException:
                reports.abandon(block, stream)
                raise
            reports.give_back(block, self.device)

        return launch
