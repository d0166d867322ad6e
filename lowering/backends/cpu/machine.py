"""The host as an LLVM target: compiles IR to object code, and loads object code. Importing this module loads LLVM."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm

from bytewarp.lowering.llvm import native


@functools.cache
def host() -> tuple[str, str, str]:
    """Return the triple, the processor and the features. Object code is valid only where all three are the same."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:
        features = ""
    if "+avx2" in features:  # Gather instructions that miss the cache are several times slower than single loads.
        features += ",+prefer-no-gather"
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


@functools.cache
def _machine(level: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, processor, features = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(processor, features, opt=level, reloc="pic", codemodel="small")


def heading() -> list[str]:
    """Return the first lines of a module for this machine."""
    with native.LOCK:
        return [f'target datalayout = "{_machine(2).target_data}"', f'target triple = "{host()[0]}"']


def compile_object(text: str, level: int, vectorise: bool, show: Callable[[str, Callable[[], str]], None]) -> bytes:
    with native.LOCK:
        module, machine = native.parse(text), _machine(level)
        native.optimise(module, machine, level, vectorise)
        show("optimised llvm", lambda: str(module))
        code: bytes = machine.emit_object(module)
        return code


def address_of(function: Any) -> int:
    """Return the address of a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _system_functions() -> dict[str, int]:
    """Return the functions that generated code calls and that have no one name on every system."""
    if sys.platform == "win32":
        library = ctypes.cdll.ucrtbase
        functions = library._time64, library._timespec64_get, ctypes.windll.kernel32.SwitchToThread
    else:
        library = ctypes.CDLL(None)
        functions = library.time, library.timespec_get, library.sched_yield
    addresses = map(address_of, functions)
    return dict(zip(("bytewarp_time", "bytewarp_timespec_get", "bytewarp_yield"), addresses, strict=True))


class Loaded:
    """Native code in this process. It is unloaded when this object goes."""

    def __init__(self, code: bytes, symbol: str, imports: dict[str, int], exports: Sequence[str] = ()) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in (symbol, *exports):
            builder.export_symbol(name)
        for name, address in (_system_functions() | imports).items():
            builder.import_symbol(name, address)
        with native.LOCK:
            _machine(2)
            # A linker keeps something of every library that it has ever had, so each library gets its own.
            linker = llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
            self._library = builder.link(linker, "kernel")
        self.address = self[symbol]

    def __getitem__(self, symbol: str) -> int:
        return int(self._library[symbol])
