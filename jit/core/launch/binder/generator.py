"""Writes the binder for one variant of a kernel, given a call that the general path has just launched.

A binder checks that a call has the same signature and that the guards hold, packs the parameters and launches. It
raises no error about its arguments: on any doubt it gives up, having changed nothing, and the general path decides.
"""

from __future__ import annotations

import functools
import itertools
import keyword
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MappingProxyType, MethodType
from typing import Any, NamedTuple

from bytewarp.core import reports
from bytewarp.core.arguments import reader
from bytewarp.core.arguments.constants import constants_of, key_of
from bytewarp.core.arguments.facts import Facts
from bytewarp.core.arguments.packing import encode_blob, goes_as_bytes
from bytewarp.core.arguments.parameters import Parameters
from bytewarp.core.configuration import Configuration
from bytewarp.core.launch.binder import arrays
from bytewarp.core.launch.binder.rehearsal import Rehearsal, resolve_stream
from bytewarp.core.launch.binder.source import Source
from bytewarp.core.loading import Loaded
from bytewarp.core.variants.variant import Variant
from bytewarp.lowering import status
from bytewarp.runtime import Launcher, Stream, chosen_stream, current_device, default_stream
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.tracer import signature, types
from bytewarp.tracer.reads import MISSING, Guard
from bytewarp.tracer.values.abstract import members

_MOST_STREAMS = 64

# `launch` is what the user calls, and `probe` is tried when another variant's `launch` has given up.
_TEMPLATE = """
def launch(configuration, /, *values, **keywords):
    if {needs_binding}:
        values = bind(values, keywords)
{attempt}
    if run is None:
        return retry(configuration, values, probe)
{finish}

def probe(configuration, values):
{attempt}
    if run is None:
        return False
{finish}
    return True
"""
_FINISH = """\
    counts.hits += 1
    run(parameters)
    configuration.patience -= 1
    if configuration.patience < 0:
        promote(configuration, values, stream, parameters, run)"""
_ATTEMPT = """\
    run = None
    try:
        while True:
            {body}
            try:
                run = configuration.launchers[loaded][stream]
            except KeyError:
                run = prepare(configuration, stream)
            break
    except Exception:
        pass"""

Probe = Callable[[Configuration, tuple[Any, ...]], bool]


class Binder(NamedTuple):
    launch: Callable[..., None]
    probe: Probe
    source: str


class Host(NamedTuple):
    """What a binder needs of its kernel."""

    parameters: Parameters
    bind: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, ...]]
    retry: Callable[[Configuration, tuple[Any, ...], Probe], None]
    promote: Callable[..., None]
    counts: Any
    follows_current_device: bool


def binder_key(loaded: Loaded, arguments: reader.Arguments) -> tuple[Any, ...] | None:
    """Return what tells a variant's binders apart, or None if only the general path can serve this call."""
    if any(isinstance(leaf.type, reader.SomeArray) and leaf.type.record for leaf in arguments.leaves):
        return None
    if not all(arrays.reader_for(array, loaded.device) for array in arguments.arrays.values()):
        return None
    return loaded, *(type(leaf.value) for leaf in arguments.leaves), *map(type, arguments.arrays.values())


def generate(variant: Variant, loaded: Loaded, call: reader.Arguments, facts: dict[str, Facts], host: Host) -> Binder:
    writer = _Writer(variant, loaded, call, facts)
    writer.write(host.follows_current_device)
    count = len(host.parameters.names)
    text = _TEMPLATE.format(
        needs_binding=f"keywords or len(values) != {count}" if host.parameters.all_positional else "True",
        finish=_FINISH,
        attempt=_ATTEMPT.format(body="\n            ".join(writer.source.lines)),
    )
    small_grid, device = variant.request.options.trace.small_grid, loaded.device

    def prepare(configuration: Configuration, stream: Stream) -> Launcher | None:
        if configuration.small_grid != small_grid or variant.request.options.axes not in ((3, 3), configuration.axes):
            return None
        if device.target == "cpu":
            run = loaded.waiting_launcher(configuration, stream)
        else:
            run = loaded.bind(configuration, stream, reports.shared_block(device))
        if type(configuration.stream) is Rehearsal:
            return configuration.stream.noting(run, variant.guards)
        launchers = configuration.launchers.setdefault(loaded, {})
        if len(launchers) >= _MOST_STREAMS:
            launchers.clear()
        launchers[stream] = run
        return run

    namespace = writer.source.namespace
    namespace.update(bind=host.bind, retry=host.retry, counts=host.counts, loaded=loaded, prepare=prepare)
    namespace.update(promote=functools.partial(host.promote, variant, call.types))
    exec(compile(text, f"<launch of {host.parameters.code.co_name}>", "exec"), namespace)
    return Binder(namespace["launch"], namespace["probe"], text)


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


class _Writer:
    """Writes statements that leave `stream` and `parameters`."""

    def __init__(self, variant: Variant, loaded: Loaded, call: reader.Arguments, facts: dict[str, Facts]) -> None:
        self.source = Source()
        self._variant = variant
        self._loaded = loaded
        self._call = call
        self._facts = facts
        self._leaves = iter(call.leaves)
        self._constants = constants_of(variant.request.types)
        self._readings: list[arrays.Reading] = []
        self._packed: list[str] = []
        self._wide_counts: list[str] = []

    def write(self, follows_current_device: bool) -> None:
        source, loaded, packing = self.source, self._loaded, self._variant.packing
        self._each(self._call.types, "values")
        if self._wide_counts:
            source.give_up_if(" and ".join(f"0 <= {count} <= {types.I32.maximum}" for count in self._wide_counts))
        for guard in self._variant.guards:
            self._guard(guard)
        self._writes()
        if self._variant.admitted:
            dimensions = "".join(f"{reading.dimensions}, " for reading in self._readings)
            source.give_up_if(f"({dimensions}) not in {source.name(self._variant.admitted)}")
        self._stream(follows_current_device)
        block = reports.shared_block(loaded.device)
        source.give_up_if(f"{source.name(block.words)}[{status.FAILED // 4}]")
        tail = b"" if loaded.device.target == "cpu" else loaded.status_parameters(block)
        packed = [*self._packed, source.name(tail)] if tail else self._packed
        source.lines.append(f"parameters = {source.name(packing.with_tail(len(tail)))}({', '.join(packed)})")

    def _guard(self, guard: Guard) -> None:
        name = self.source.name
        broken = f"not {name(guard.holds)}()"
        if guard.kind == "entry" and guard.value is MISSING:
            broken = f"{name(guard.key)} in {name(guard.holder)}"
        elif guard.kind == "entry" and type(guard.holder) in (dict, MappingProxyType):
            broken = f"{name(guard.holder)}[{name(guard.key)}] is not {name(guard.value)} and {broken}"
        elif guard.kind == "attribute" and guard.value is not MISSING and _is_name(guard.key):
            broken = f"{name(guard.holder)}.{guard.key} is not {name(guard.value)} and {broken}"
        elif guard.kind == "class":
            broken = f"type({name(guard.holder)}) is not {name(guard.value)}"
        self.source.give_up_if(broken)

    def _writes(self) -> None:
        """Check that the written arrays may be written, and that they overlap others just if they did."""
        pairs = list(zip(self._readings, self._variant.packing.written, strict=True))
        for reading, written in pairs:
            if written and reading.readonly:
                self.source.give_up_if(reading.readonly)
        overlaps = " or ".join(
            f"{first.low} < {second.high} and {second.low} < {first.high}"
            for (first, first_written), (second, second_written) in itertools.combinations(pairs, 2)
            if first_written or second_written
        )
        if overlaps:
            self.source.give_up_if(overlaps if self._variant.request.exclusive else f"not ({overlaps})")

    def _stream(self, follows_current_device: bool) -> None:
        """Choose the stream as the runtime does, but only where nothing has to wait for another stream."""
        source, device = self.source, self._loaded.device
        name, lines = source.name, source.lines
        libraries = dict.fromkeys(reading.library for reading in self._readings if reading.library)
        producers = [source.let(arrays.CURRENT_STREAMS[library](source, device)) for library in libraries]
        memories = [reading.memory for reading in self._readings if reading.memory]
        owners = "".join(f", {reading.memory or None}" for reading in self._readings)
        if follows_current_device and all(reading.on_host for reading in self._readings):
            source.give_up_if(f"{name(current_device)}() is not {name(device)}")
        lines += [
            "stream = configuration.stream",
            f"if stream is None and (stream := {name(chosen_stream.get)}()) is None:",
        ]
        lines.append(f"    stream = {producers[0] if producers else name(default_stream(device))}")
        for condition in (*(f"{memory}.settled" for memory in memories), *producers[1:]):
            source.give_up_if(f"{condition} is not stream", 1)
        for memory in memories:
            borrowed = f"type({memory}) is {name(Borrowed)}"
            source.give_up_if(f"{borrowed} and {memory}.producer is not None and {memory}.producer is not stream", 1)
        resolved = f"{name(resolve_stream)}(stream, {name(device)}{owners})"
        lines += ["else:", f"    if type(stream) is not {name(Stream)}: stream = {resolved}"]
        source.give_up_if("stream.recorded is not None", 1)
        for memory in memories:
            source.give_up_if(f"{memory}.settled is not stream and not {memory}.visitors.get(stream)", 1)
        for producer in producers:
            source.give_up_if(f"{producer} is not stream", 1)

    # Arguments. Each method checks that a variable has one argument type, as `reader.Arguments` would find it.

    def _each(self, kinds: Sequence[signature.ArgumentType], sequence: str) -> None:
        for kind, variable in zip(kinds, self.source.unpack(sequence, len(kinds)), strict=True):
            _WRITERS[type(kind)](self, kind, variable)

    def _named(self, items: Iterable[tuple[str, signature.ArgumentType]], mapping: str) -> None:
        kinds = dict(items)
        variable = self.source.let(mapping)
        self.source.give_up_if(f"(*{variable},) != {tuple(kinds)!r}")
        if kinds:
            self._each(list(kinds.values()), f"{variable}.values()")

    def _is_a(self, variable: str, cls: type) -> None:
        self.source.give_up_if(f"type({variable}) is not {self.source.name(cls)}")

    def _leaf(self, variable: str) -> reader.Leaf:
        leaf = next(self._leaves)
        self._is_a(variable, type(leaf.value))
        return leaf

    def _scalar(self, kind: signature.ScalarType, variable: str) -> None:
        name = self._leaf(variable).name
        if kind.small:
            self.source.give_up_if(f"{variable} < 0")  # Packing refuses one that is too large.
        elif name in self._call.counts:
            self._wide_counts.append(variable)
        parts = [".tobytes()"] if goes_as_bytes(kind) else [".real", ".imag"] if kind.number.complex else [""]
        self._packed += [variable + part for part in parts]

    def _member(self, kind: signature.EnumType, variable: str) -> None:
        self._leaf(variable)
        indices = {member._name_: index for index, member in enumerate(members(kind.cls))}
        self._packed.append(f"{self.source.name(indices)}[{variable}._name_]")

    def _constant(self, kind: signature.ConstantType, variable: str) -> None:
        name = self.source.name
        # The variant's guards watch the object that it was compiled for, which may not be this call's.
        compiled_for = next(self._constants)
        self.source.give_up_if(
            f"{variable} is not {name(compiled_for.value)} and {name(key_of)}({variable}) != {name(kind.key)}"
        )

    def _read_array(self, name: str, variable: str) -> arrays.Reading:
        device, kind = self._loaded.device, self._facts[name].type
        read = arrays.reader_for(self._call.arrays[name], device)
        assert read is not None
        reading = read(self.source, variable, kind, device)
        self.source.give_up_if(f"{reading.type} is not {self.source.name(kind)}")
        self._readings.append(reading)
        return reading

    def _array(self, kind: reader.SomeArray, variable: str) -> None:
        reading = self._read_array(self._leaf(variable).name, variable)
        self._packed += [reading.pointer, reading.dimensions]

    def _blob(self, kind: signature.BlobType, variable: str) -> None:
        name, source = self._leaf(variable).name, self.source
        source.give_up_if(f"{variable}.blob_size != {kind.size} or {variable}.blob_alignment != {kind.alignment}")
        array = source.let(f"{variable}.array")
        self._is_a(array, type(self._call.arrays[name]))
        reading, target = self._read_array(name, array), self._loaded.device.target
        self._packed.append(f"{source.name(encode_blob)}({variable}, {reading.pointer}, {reading.layout}, {target!r})")

    def _tuple(self, kind: signature.TupleType, variable: str) -> None:
        self._is_a(variable, kind.cls or tuple)
        self._each(kind.items, variable)

    def _struct(self, kind: signature.StructType, variable: str) -> None:
        self._is_a(variable, kind.cls)
        name = self.source.name
        fields = f"{name(reader.fields_of)}({variable})"
        if kind.cls is dict:  # What `**kwargs` collects.
            fields = variable
        elif kind.fields and not reader.slot_names(kind.cls):  # The usual instance holds its fields and no more.
            fields = f"{variable}.__dict__ if len({variable}.__dict__) == {len(kind.fields)} else {fields}"
        self._named(kind.fields, fields)

    def _closure(self, kind: signature.ClosureType, variable: str) -> None:
        name = self.source.name
        self._is_a(variable, FunctionType)
        self.source.give_up_if(f"{variable}.__code__ is not {name(kind.body.code)}")
        self.source.give_up_if(f"{variable}.__globals__ is not {name(kind.body.globals)}")
        self._each(kind.defaults, f"{variable}.__defaults__ or ()")
        self._named(kind.keyword_defaults, f"{variable}.__kwdefaults__ or ()")
        if kind.cells:
            cells = self.source.unpack(f"{variable}.__closure__", len(kind.cells))
            self._each(kind.cells, "".join(f"{cell}.cell_contents, " for cell in cells))
        else:
            self.source.give_up_if(f"{variable}.__dict__.keys() - {{'__wrapped__'}}")

    def _method(self, kind: signature.MethodType, variable: str) -> None:
        self._is_a(variable, MethodType)
        self._each((kind.function, kind.owner), f"{variable}.__func__, {variable}.__self__")

    def _partial(self, kind: signature.PartialType, variable: str) -> None:
        self._is_a(variable, functools.partial)
        self._each((kind.function, *kind.arguments), f"{variable}.func, *{variable}.args")
        self._named(kind.keywords, f"{variable}.keywords")


_WRITERS: dict[type, Callable[[_Writer, Any, str], None]] = {
    signature.ScalarType: _Writer._scalar,
    signature.EnumType: _Writer._member,
    signature.ConstantType: _Writer._constant,
    signature.BlobType: _Writer._blob,
    signature.TupleType: _Writer._tuple,
    signature.StructType: _Writer._struct,
    signature.ClosureType: _Writer._closure,
    signature.MethodType: _Writer._method,
    signature.PartialType: _Writer._partial,
    reader.SomeArray: _Writer._array,
}
