"""Calls from kernels to C++ device functions."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bytewarp.cpp.bridge import PRELUDE, bridge
from bytewarp.cpp.layout import Prototype
from bytewarp.cpp.values import put_together, take_apart
from bytewarp.errors import CompileError, Error
from bytewarp.lowering.backends import toolkit
from bytewarp.lowering.intrinsic import Effect, intrinsic
from bytewarp.lowering.llvm.builder import Operand
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.mir.ir import Operation
from bytewarp.tracer.values.abstract import Abstract, lift

_FORMATS = dict.fromkeys((".cu", ".cuh", ".cpp", ".hpp", ".h"), "source") | {".ptx": "ptx", ".ltoir": "ltoir"}
_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*(?:["<]([^">\n]+)[">])?', re.MULTILINE)
_SLOT = 16
"""The alignment of each argument in a frame."""


class Library:
    """CUDA C++ for kernels to call: a .cu, .ptx or .ltoir file, or one of `source`, `ptx` and `ltoir` in memory.

    `include` lists folders of headers, and `options` are NVRTC's, such as "-DWIDTH=4". `link` lists more files, which
    define what this code only declares. Files are read when a kernel is compiled or fetched from the disk cache.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        source: str | None = None,
        ptx: str | bytes | None = None,
        ltoir: bytes | None = None,
        include: Iterable[str | os.PathLike[str]] = (),
        options: Iterable[str] = (),
        link: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        given = {name: code for name, code in (("source", source), ("ptx", ptx), ("ltoir", ltoir)) if code is not None}
        if len(given) + (path is not None) != 1:
            raise TypeError("a Library takes exactly one of a path, source=, ptx= and ltoir=")
        if any(isinstance(items, str | os.PathLike) for items in (include, options, link)):
            raise TypeError("include=, options= and link= are lists")
        self._code: Path | bytes
        if path is None:
            ((self._format, code),) = given.items()
            self._code = code.encode() if isinstance(code, str) else bytes(code)
        else:
            self._code = Path(path).absolute()
            if self._code.suffix not in _FORMATS or not os.path.isfile(self._code):
                shown = os.fspath(path).strip().partition("\n")[0]
                raise CompileError(f"{shown!r} is no .cu, .ptx or .ltoir file", "give C++ text as source=...")
            self._format = _FORMATS[self._code.suffix]
        self._options = tuple(options)
        if hidden := [option for option in self._options if re.match(r"-I|--?(pre-)?include", option)]:
            raise CompileError(f"the cache cannot follow the option {hidden[0]}", "use include=[...] and #include")
        self._folders = tuple(Path(folder).absolute() for folder in include)
        self._linked = [Library(file, include=self._folders, options=self._options) for file in link]

    def function(
        self,
        stub: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        cpu: Callable[..., Any] | None = None,
    ) -> Any:
        """Declare one of the library's device functions by a Python function's annotations. Its body is not used.

        `name` is the name in C++, such as "geometry::norm<3>". `cpu` is device Python that stands in on the CPU.
        """
        if stub is None:
            return functools.partial(self.function, name=name, cpu=cpu)
        return Foreign(self, stub, name or stub.__name__, cpu)

    def _read(self) -> _Unit:
        path = self._code if isinstance(self._code, Path) else None
        try:
            code = self._code if isinstance(self._code, bytes) else self._code.read_bytes()
            folders = (*([path.parent] if path else []), *self._folders)
            headers = list(_headers(code, folders, set())) if self._format == "source" else []
        except OSError as error:
            raise CompileError(f"the C++ library cannot be read: {error}") from None
        tools = [toolkit.library(name).identity for name in toolkit.PACKAGES]
        tools += [f"{folder} {os.stat(folder).st_mtime_ns}" for folder in toolkit.header_folders()]
        options = (*self._options, *(f"-I{folder}" for folder in folders))
        unit = _Unit(
            self._format, str(path or f"<{self._format}>"), code, options, tuple(it._read() for it in self._linked)
        )
        return unit._replace(digest=hashlib.sha256(repr((unit, headers, tools)).encode()).hexdigest()[:32])


def _headers(code: bytes, folders: Sequence[Path], seen: set[Path]) -> Iterator[bytes]:
    """Yield the contents of every header of the user's that some code may include."""
    for match in _INCLUDE.finditer(code):
        if match[1] is None:  # A macro names the header, so no earlier compile can be trusted.
            yield os.urandom(16)
            continue
        for folder in (*folders, Path.cwd()):
            header = (folder / os.fsdecode(match[1])).resolve()
            if header not in seen and header.is_file():
                seen.add(header)
                yield (text := header.read_bytes())
                yield from _headers(text, (header.parent, *folders), seen)


class _Unit(NamedTuple):
    """The contents of a library's files, read at one time."""

    format: str
    name: str
    code: bytes
    options: tuple[str, ...]
    linked: tuple[_Unit, ...]
    digest: str = ""

    def __call__(self, arch: str, bridges: tuple[str, ...]) -> list[toolkit.Input]:
        return [*_compile(self, arch, bridges), *(item for unit in self.linked for item in unit(arch, ()))]


@functools.lru_cache(32)
def _compile(unit: _Unit, arch: str, bridges: tuple[str, ...]) -> list[toolkit.Input]:
    joined = PRELUDE + "".join(bridges)
    if unit.format == "source":
        return [toolkit.compile_cpp(unit.code.decode(errors="replace") + joined, unit.name, arch, unit.options)]
    compiled = [toolkit.compile_cpp(joined, "<bytewarp>", arch)] if bridges else []
    return [*compiled, toolkit.Input(unit.format, unit.name, unit.code)]


_BRIDGES: dict[str, tuple[_Unit, str]] = {}
"""The library and the C++ of each bridge that has been traced, by its symbol."""


@intrinsic(
    effects=Effect.READ | Effect.WRITE | Effect.ORDER,
    convergent=True,
    writes=lambda operation: operation.attributes["writes"],
    traits={"links"},
)
def call_cpp(context: Context) -> None:
    """Put the operands at `offsets` in a frame of `size` bytes, call `bridge`, and read the results that follow."""
    raise CompileError("call the function that Library.function() returns")


@call_cpp.nvptx
def _lower(emitter: Any, operation: Operation, *operands: Operand) -> list[Operand]:
    if not hasattr(emitter, "link"):
        raise CompileError("this back end cannot link C++", "leave the back end out, or choose 'nvvm'")
    symbol, offsets = operation.attributes["bridge"], iter(operation.attributes["offsets"])
    emitter.link(*_BRIDGES[symbol])
    frame = emitter.allocate(operation.attributes["size"], _SLOT)
    for value, operand in zip(operation.operands, operands, strict=True):
        emitter.put(operand, value.type, frame, next(offsets))
    emitter.call("void", symbol, frame, attributes="convergent nounwind")
    return [emitter.get(value.type, frame, next(offsets)) for value in operation.results]


class Foreign(Primitive):
    """A C++ device function."""

    def __init__(self, library: Library, stub: Callable[..., Any], name: str, cpu: Callable[..., Any] | None) -> None:
        super().__init__(self._trace)
        functools.update_wrapper(self, stub, ("__name__", "__qualname__", "__doc__"), ())
        self.name, self.cpu = name, cpu
        self._library, self._prototype, self._signature = library, Prototype.of(stub), inspect.signature(stub)
        self.declaration = self._prototype, stub.__defaults__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.cpu is None:
            raise Error(f"{self.name}() is C++, and can only be called inside a kernel")
        bound = self._signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        return self.cpu(*bound.args)

    @property
    def digest(self) -> str:
        return self._library._read().digest

    def _trace(self, context: Context, /, *arguments: Abstract, **keywords: Abstract) -> Any:
        context.reads.fixed(self, "declaration")  # What is read is part of the key on the disk.
        try:
            bound = self._signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise CompileError(f"{self.name}(): {error}") from None
        bound.apply_defaults()
        given = list(zip(self._prototype.parameters, map(lift, bound.args), strict=True))
        scalars = [
            take_apart(context, value, type, f"argument {name!r} of {self.name}()") for (name, type), value in given
        ]
        result = self._prototype.result
        if context.options.target != "cpu":
            results = self._emit_call(context, [scalar for group in scalars for scalar in group])
        elif (cpu := context.reads.attribute(self, "cpu")) is None:
            raise CompileError(f"{self.name}() is C++, which cannot run on the CPU", "declare it with cpu=function")
        else:
            pairs = zip(self._prototype.parameters, scalars, strict=True)
            returned = context.call(cpu, [put_together(context, iter(group), type) for (_, type), group in pairs])
            results = take_apart(context, returned, result, f"the result of {self.name}()") if result else []
        return put_together(context, iter(results), result) if result else None

    def _emit_call(self, context: Context, operands: list[Any]) -> list[Any]:
        context.reads.fixed(self, "digest")
        unit, frame = self._library._read(), self._prototype.frame(_SLOT)
        symbol, text = bridge(self.name, self._prototype, frame, unit.digest, declares=unit.format != "source")
        _BRIDGES[symbol] = unit, text
        leaves = list(frame.leaves())
        return context.emit(
            call_cpp,
            operands,
            [type for _, type, _ in leaves[len(operands) :]],
            bridge=symbol,
            size=max(frame.dtype.itemsize, 1),
            offsets=tuple(offset for offset, _, _ in leaves),
            writes=tuple(place for place, (_, _, written) in enumerate(leaves[: len(operands)]) if written),
        )
