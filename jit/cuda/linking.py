"""`declare_device`: functions that are defined in CUDA C++, PTX or LTO-IR, and linked with `link=`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from bytewarp.cpp import Library
from bytewarp.cpp.layout import Prototype
from bytewarp.cuda import conventions, types
from bytewarp.cuda.errors import as_both
from bytewarp.cuda.semantics import signatures
from bytewarp.errors import CompileError
from bytewarp.lowering.intrinsics.memory import spaces
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.values.abstract import Abstract


def CUSource(data: str | bytes, name: str | None = None) -> Library:
    return Library(source=data if isinstance(data, str) else data.decode())


def PTXSource(data: str | bytes, name: str | None = None) -> Library:
    return Library(ptx=data)


def LTOIR(data: bytes, name: str | None = None) -> Library:
    return Library(ltoir=data)


def libraries(link: Any) -> tuple[Library, ...]:
    """Read the value of a `link` option: a file, code in memory, or a list of them."""
    items = [link] if isinstance(link, str | os.PathLike | Library) else link or ()
    return tuple(item if isinstance(item, Library) else _from_file(item) for item in items)


def _from_file(path: Any) -> Library:
    try:
        return Library(path)
    except CompileError as error:
        raise as_both(error, RuntimeError) from None


def digest(linked: Iterable[Library]) -> str:
    return " ".join(library._read().digest for library in linked)


class ExternFunction:
    """A linked function. In Numba's ABI it returns a status, and writes its result through a first parameter."""

    def __init__(self, name: str, sig: Any, link: Any = None, use_cooperative: bool = False, abi: str = "numba"):
        if use_cooperative or abi not in ("numba", "c"):
            raise NotImplementedError(f"bytewarp.cuda does not support {'use_cooperative' if use_cooperative else abi}")
        self.name, self.sig, self._abi, self._link = name, types.as_signature(sig), abi, libraries(link)
        if self.sig.return_type is None:
            raise TypeError(f"Return type is missing from the signature of {name}(); write void(...) if it has none")
        self._result = None if self.sig.return_type == types.void else self.sig.return_type
        self._stub = conventions.stub(self.sig, abi)

    @property
    def _identity(self) -> str:
        return repr((self.name, self.sig, self._abi, digest(self._link)))

    @Primitive
    def __call__(context: Any, self: Any, /, *arguments: Abstract) -> Any:
        return self.value._trace(context, arguments)

    def _trace(self, context: Context, arguments: tuple[Abstract, ...]) -> Any:
        context.reads.fixed(self, "_identity")
        linked = self._link or getattr(context.options.rules, "link", ())
        if context.options.target == "cpu":
            raise CompileError(f"{self.name}() is linked code, which cannot run on the CPU target")
        if not linked:
            raise CompileError(f"nothing defines {self.name}()", "give link=[...] to declare_device or to jit")
        signatures.choose(context, self.name, [self.sig], arguments)
        pairs = zip(arguments, self.sig.args, strict=True)
        values = [part for value, kind in pairs for part in conventions.take_apart(context, value, kind)]
        library = Library(source=f'extern "C" __device__ {Prototype.of(self._stub).head(self.name)};')
        library._linked = list(linked)
        function = library.function(self._stub, name=self.name)
        if self._abi == "c":
            return context.call(function, values)
        place = context.call(spaces.local, [1, types.as_dtype(self._result or types.int64)])
        context.call(function, [place, *values])
        return self._result and context.operate("getitem", place, 0)


declare_device = ExternFunction
