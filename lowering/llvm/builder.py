"""Writes LLVM IR as text. It knows LLVM's syntax, and nothing of the MIR but its types."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bytewarp.tracer.types import Type


class Operand(NamedTuple):
    """An LLVM value. It formats as `type name`, which is how most instructions want it."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


TRUE, FALSE = Operand("i1", "true"), Operand("i1", "false")


def i32(value: int) -> Operand:
    return Operand("i32", str(value))


def i64(value: int) -> Operand:
    return Operand("i64", str(value))


def quote(data: str | bytes) -> str:
    """Return an LLVM string literal."""
    raw = data.encode(errors="replace") if isinstance(data, str) else data
    return '"' + raw.decode("latin-1").translate(_ESCAPES) + '"'


_ESCAPES = {code: f"\\{code:02X}" for code in range(256) if not 32 <= code < 127 or chr(code) in '"\\'}
_FLOATS = {"f32": "float", "f64": "double"}


@dataclass(eq=False)
class Label:
    """A basic block. Its parameters become phis."""

    name: str
    parameters: list[Operand]
    incoming: list[tuple[str, Sequence[Operand]]] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def render(self) -> Iterator[str]:
        yield f"{self.name}:"
        for position, parameter in enumerate(self.parameters):
            sources = ", ".join(f"[{values[position].name}, %{source}]" for source, values in self.incoming)
            yield f"  {parameter.name} = phi {parameter.type} {sources}"
        yield from self.lines


class Builder:
    """One LLVM module in the making. Wherever a type is wanted, a MIR type or LLVM's text for one will do.

    A bool is `i1`, a float below 32 bits is an integer of its width, and every pointer is an `i8*` in its space.
    """

    address_spaces: ClassVar[Mapping[str, int]] = {}
    """LLVM's number for each space of the MIR. The default is 0."""
    typed_pointers = False
    """The text is for a compiler that tells pointer types apart. LLVM reads them all as `ptr`, and needs no casts."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}
        """The module's globals, declarations and functions, by name."""
        self.metadata: dict[str, str] = {}
        self.suffix = ""
        """Is appended to each instruction: its debug location."""
        self._numbers = itertools.count()
        self._labels: list[Label] = []
        self._allocations: list[str] = []
        self.current = Label("", [])

    # Types and constants.

    def type(self, type: Type | str) -> str:
        if isinstance(type, str):
            return type
        if type.space:
            space = self.address_spaces.get(type.space, 0)
            return f"i8 addrspace({space})*" if space else "i8*"
        return _FLOATS.get(type.name) or f"i{type.bits}"

    def constant(self, type: Type, value: Any) -> Operand:
        text = self.type(type)
        if type.space:
            return Operand(text, "null")
        if not type.is_float:
            return Operand(text, str(int(value)))
        if type.bits < 32:
            return Operand(text, str(int.from_bytes(np.array(value, type.dtype).tobytes(), "little")))
        (bits,) = struct.unpack("<Q", struct.pack("<d", value if type.bits == 64 else float(np.float32(value))))
        return Operand(text, f"0x{bits:016X}")

    # Instructions.

    def fresh(self, type: Type | str) -> Operand:
        return Operand(self.type(type), f"%v{next(self._numbers)}")

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.current.lines.append(f"  {instruction}{self.suffix}")

    def let(self, type: Type | str, instruction: str) -> Operand:
        """Append an instruction, and return its result."""
        result = self.fresh(type)
        self.current.lines.append(f"  {result.name} = {instruction}{self.suffix}")
        return result

    def binary(self, instruction: str, left: Operand, right: Operand | int) -> Operand:
        return self.let(left.type, f"{instruction} {left}, {right if isinstance(right, int) else right.name}")

    def compare(self, predicate: str, left: Operand, right: Operand | int) -> Operand:
        kind = "fcmp" if left.type in ("float", "double") else "icmp"
        return self.let("i1", f"{kind} {predicate} {left}, {right if isinstance(right, int) else right.name}")

    def fits(self, instruction: str, left: Operand, right: Operand) -> Operand:
        """Say whether `add`, `sub` or `mul` of two signed integers does not overflow."""
        outcome = self.call(struct_of([left.type, "i1"]), f"llvm.s{instruction}.with.overflow.{left.type}", left, right)
        return self.binary("xor", self.let("i1", f"extractvalue {outcome}, 1"), TRUE)

    def select(self, condition: Operand, chosen: Operand, other: Operand) -> Operand:
        return self.let(chosen.type, f"select {condition}, {chosen}, {other}")

    def cast(self, instruction: str, value: Operand, type: Type | str) -> Operand:
        """Apply `zext`, `bitcast` or the like, unless the value has the type already."""
        text = self.type(type)
        if value.type == text:
            return value
        if instruction == "bitcast" and text.endswith("*") and not self.typed_pointers:
            return Operand(text, value.name)
        return self.let(text, f"{instruction} {value} to {text}")

    def call(self, result: Type | str, name: str, *arguments: Operand, attributes: str = "") -> Operand:
        """Call a function, declaring it if it is new. `result` may be "void", and `attributes` "convergent"."""
        text = self.type(result)
        if name not in self.definitions:
            parameters = ", ".join(argument.type for argument in arguments)
            self.definitions[name] = f"declare {text} @{name}({parameters}) {attributes}"
        return self.invoke(text, f"@{name}({', '.join(map(str, arguments))}) {attributes}")

    def invoke(self, result: str, callee_and_arguments: str) -> Operand:
        if result != "void":
            return self.let(result, f"call {result} {callee_and_arguments}")
        self.do(f"call void {callee_and_arguments}")
        return Operand("void", "")

    def pack(self, values: Sequence[Operand], vector: bool = False) -> Operand:
        """Return a struct or a vector of the values."""
        type = f"<{len(values)} x {values[0].type}>" if vector else struct_of([value.type for value in values])
        whole = Operand(type, "undef")
        for index, value in enumerate(values):
            how = f"insertelement {whole}, {value}, i32 {index}" if vector else f"insertvalue {whole}, {value}, {index}"
            whole = self.let(type, how)
        return whole

    def unpack(self, whole: Operand, types: Sequence[Type | str]) -> list[Operand]:
        """Return the members of a struct or a vector."""
        how = f"extractelement {whole}, i32" if whole.type.startswith("<") else f"extractvalue {whole},"
        return [self.let(type, f"{how} {index}") for index, type in enumerate(types)]

    # Memory.

    def pointer_to(self, type: Type | str, pointer: Operand) -> Operand:
        """Return an `i8*` of any space as a pointer to `type`."""
        return self.cast("bitcast", pointer, self.type(type) + pointer.type.removeprefix("i8"))

    def offset(self, pointer: Operand, distance: Operand | int) -> Operand:
        """Return the pointer moved by some bytes."""
        distance = i64(distance) if isinstance(distance, int) else distance
        return self.let(pointer.type, f"getelementptr i8, {pointer}, {distance}")

    def load(self, type: Type | str, pointer: Operand, alignment: int, volatile: bool = False) -> Operand:
        text = self.type(type)
        source = self.pointer_to(text, pointer)
        return self.let(text, f"load {'volatile ' * volatile}{text}, {source}, align {alignment}")

    def store(self, value: Operand, pointer: Operand, alignment: int, volatile: bool = False) -> None:
        self.do(f"store {'volatile ' * volatile}{value}, {self.pointer_to(value.type, pointer)}, align {alignment}")

    def allocate(self, size: int, alignment: int) -> Operand:
        """Return an `i8*` to bytes in the current function's frame."""
        array, pointer = self.fresh(f"[{size} x i8]*"), self.fresh("i8*")
        self._allocations.append(f"  {array.name} = alloca [{size} x i8], align {alignment}")
        self._allocations.append(f"  {pointer.name} = bitcast {array} to i8*")
        return pointer

    def variable(self, name: str, kind: str, size: int, content: str, alignment: int, pointer: Type) -> Operand:
        """Define global bytes, unless they exist. `kind` is as "internal constant", and `content` as "undef"."""
        linkage, _, mutability = kind.rpartition(" ")
        array, space = f"[{size} x i8]", f"addrspace({self.address_spaces.get(pointer.space, 0)})"
        self.definitions[name] = f"@{name} = {linkage} {space} {mutability} {array} {content}, align {alignment}"
        return Operand(self.type(pointer), f"bitcast ({array} {space}* @{name} to {self.type(pointer)})")

    # Control flow.

    def label(self, *types: Type | str) -> Label:
        """Return a new block with parameters of these types. It joins the function when it is started."""
        return Label(f"b{next(self._numbers)}", [self.fresh(type) for type in types])

    def start(self, label: Label) -> list[Operand]:
        """Go on in a block, and return its parameters. The last block must have its terminator."""
        self._labels.append(label)
        self.current = label
        return label.parameters

    def jump(self, target: Label, *arguments: Operand, loop: str = "") -> None:
        """Go to a block. On a back edge, `loop` may name the loop's metadata."""
        target.incoming.append((self.current.name, arguments))
        self.do(f"br label %{target.name}" + (f", !llvm.loop {loop}" if loop else ""))

    def branch(self, condition: Operand, then: Label, otherwise: Label, likely: bool | None = None) -> None:
        """Go to one of two blocks that have no parameters. `likely` is the condition's value nearly always."""
        odds = "i32 1048575, i32 1" if likely else "i32 1, i32 1048575"
        weights = "" if likely is None else ", !prof " + self.node(f'!{{!"branch_weights", {odds}}}')
        self.do(f"br {condition}, label %{then.name}, label %{otherwise.name}{weights}")

    @contextlib.contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        """Run the instructions of the `with` block only if the condition holds."""
        then, after = self.label(), self.label()
        self.branch(condition, then, after)
        self.start(then)
        yield
        self.jump(after)
        self.start(after)

    @contextlib.contextmanager
    def define(self, name: str, header: str) -> Iterator[None]:
        """Write a function's body, starting in its entry block. `header` is all between `define` and the brace."""
        outer = self._labels, self._allocations, self.current, self.suffix
        self._labels, self._allocations, self.suffix = [], [], ""
        self.definitions[name] = ""
        self.start(self.label())
        yield
        self._labels[0].lines[:0] = self._allocations
        body = "\n".join(line for label in self._labels for line in label.render())
        self.definitions[name] = f"define {header} {{\n{body}\n}}"
        self._labels, self._allocations, self.current, self.suffix = outer

    # The module.

    def node(self, text: str) -> str:
        """Return the name of a metadata node."""
        return self.metadata.setdefault(text, f"!{len(self.metadata)}")

    def render(self, *heading: str) -> str:
        """Return the module's text, after lines such as its triple."""
        nodes = (f"{name} = {text}" for text, name in self.metadata.items())
        return "\n".join((*heading, *self.definitions.values(), *nodes, ""))


def struct_of(types: Sequence[str]) -> str:
    return f"{{{', '.join(types)}}}"
