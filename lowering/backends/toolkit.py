"""NVIDIA's compilers as functions: libNVVM, NVRTC, nvJitLink and ptxas. None of them needs a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from bytewarp.errors import CompileError

PACKAGES = {"nvvm": "nvidia-nvvm", "nvrtc": "nvidia-cuda-nvrtc", "nvJitLink": "nvidia-nvjitlink"}
"""The package that holds each library."""
HEADERS_HINT = "pip install nvidia-cuda-cccl nvidia-cuda-runtime nvidia-cuda-crt"
_CUDA_12_HINT = "with CUDA 12, pip install 'bytewarp[cu12]'"


class Input(NamedTuple):
    """Code for the linker."""

    format: str
    """Either "ltoir" or "ptx"."""
    name: str
    code: bytes


class Library(NamedTuple):
    bindings: Any
    path: str
    version: tuple[int, int] | None
    """The CUDA release. libNVVM does not tell its own."""

    @property
    def identity(self) -> str:
        """Differs between any two builds of the library."""
        status = os.stat(self.path)
        return f"{self.path} {status.st_size} {status.st_mtime_ns}"


def _cuda_12_file(*patterns: str) -> str | None:
    """Return a file of CUDA 12's compiler package, if the bindings are for CUDA 12 too.

    The search would prefer CUDA 13's libNVVM, which is always installed, but whose output CUDA 12 cannot link.
    """
    from importlib import metadata  # Slow to import.

    with contextlib.suppress(metadata.PackageNotFoundError):
        if metadata.version("cuda-bindings").startswith("12."):
            files = metadata.files("nvidia-cuda-nvcc-cu12") or ()
            return next((str(file.locate()) for file in files if any(map(file.match, patterns))), None)
    return None


@functools.cache
def library(name: str) -> Library:
    """Load one of `PACKAGES`, or say how to install it."""
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        bindings = importlib.import_module(f"cuda.bindings.{name.lower()}")
        if name == "nvvm" and (matching := _cuda_12_file("libnvvm.so*", "nvvm64*.dll")):
            ctypes.CDLL(matching)  # The search takes a library that is already loaded before any other.
        path = load_nvidia_dynamic_lib(name).abs_path
        version = bindings.nvrtcVersion()[1:] if name == "nvrtc" else None if name == "nvvm" else bindings.version()
    except (ImportError, OSError, RuntimeError) as error:
        package = "cuda-bindings cuda-pathfinder" if isinstance(error, ImportError) else PACKAGES[name]
        cause = f"NVIDIA's {name} library cannot be loaded: {str(error).strip().splitlines()[0][:200]}"
        raise CompileError(cause, f"pip install {package}; {_CUDA_12_HINT}") from None
    return Library(bindings, path, version)


def _fetch(size: Callable[[Any], int], read: Callable[[Any, bytearray], Any], handle: Any) -> bytes:
    buffer = bytearray(size(handle))
    read(handle, buffer)
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.decode(errors="replace").strip("\0\n ")


def compile_nvvm(text: str, options: Sequence[str], libraries: Sequence[bytes] = ()) -> bytes:
    """Turn NVVM IR into PTX, or with "-gen-lto" into LTO-IR. Only what it uses is taken from the libraries."""
    nvvm = library("nvvm").bindings
    program, source = nvvm.create_program(), text.encode()
    try:
        nvvm.add_module_to_program(program, source, len(source), "kernel")
        for bitcode in libraries:
            nvvm.lazy_add_module_to_program(program, bitcode, len(bitcode), "library")
        # The compiler proper may abort the process on what the verifier refuses.
        nvvm.verify_program(program, len(options), list(options))
        nvvm.compile_program(program, len(options), list(options))
        return _fetch(nvvm.get_compiled_result_size, nvvm.get_compiled_result, program)
    except nvvm.nvvmError as error:
        log = _text(_fetch(nvvm.get_program_log_size, nvvm.get_program_log, program))
        too_old = "unsupported option" in log
        hint = f"pip install --upgrade {PACKAGES['nvvm']}" if too_old else "try the default back end"
        raise CompileError(f"libNVVM rejected the code: {log or error}", hint) from None
    finally:
        nvvm.destroy_program(program)


@functools.cache
def header_folders() -> tuple[str, ...]:
    """Return the folders of CUDA's own headers and of CUB, Thrust and libcu++, as far as they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(dict.fromkeys(filter(None, map(find_nvidia_header_directory, ("cccl", "cudart", "nvcc")))))


def compile_cpp(source: str, name: str, arch: str, options: Sequence[str] = ()) -> Input:
    """Turn CUDA C++ into LTO-IR."""
    nvrtc = library("nvrtc").bindings
    flags = [f"-arch={arch}", "-dlto", "-rdc=true", *options, *(f"-I{folder}" for folder in header_folders())]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(name), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
        if status:
            log = _text(_fetch(lambda it: nvrtc.nvrtcGetProgramLogSize(it)[1], nvrtc.nvrtcGetProgramLog, program))
            lacks_headers = re.search(r'open source file "(cub/|thrust/|cuda|crt/|nv/|cooperative)', log)
            hint = HEADERS_HINT if lacks_headers else ""
            raise CompileError(f"the C++ compiler reports:\n{log}", hint)
        code = _fetch(lambda it: nvrtc.nvrtcGetLTOIRSize(it)[1], nvrtc.nvrtcGetLTOIR, program)
        return Input("ltoir", name, code)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextlib.contextmanager
def _linked(inputs: Sequence[Input], options: Sequence[str]) -> Iterator[tuple[Any, Any]]:
    found = library("nvJitLink")
    linker, handle = found.bindings, None
    try:
        handle = linker.create(len(options), list(options))
        for format, name, code in inputs:
            code += b"\0" * (format == "ptx")
            linker.add_data(handle, getattr(linker.InputType, format.upper()), code, len(code), name)
        linker.complete(handle)
        yield linker, handle
    except linker.nvJitLinkError as error:
        log = _text(_fetch(linker.get_error_log_size, linker.get_error_log, handle)) if handle else ""
        mismatched = handle is None or re.search(r"newer|Unsupported \.version|nvvmAddNVVMContainerToProgram", log)
        release = ".".join(map(str, found.version or ()))
        hint = (
            f"this is nvJitLink {release}, and it must be as new as each compiler of its input: pip install --upgrade "
            f"{PACKAGES['nvJitLink']}; or, where torch fixes its version, pip install '{PACKAGES['nvvm']}=={release}.*'"
        )
        raise CompileError(f"the linker reports:\n{log or error}", hint if mismatched else "") from None
    finally:
        if handle is not None:
            linker.destroy(handle)


def link(inputs: Sequence[Input], arch: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
    """Return a cubin, and what the assembler said of it."""
    optimises = ["-lto"] * any(item.format == "ltoir" for item in inputs)
    with _linked(inputs, [f"-arch={arch}", "-verbose", *optimises, *options]) as (linker, handle):
        log = _text(_fetch(linker.get_info_log_size, linker.get_info_log, handle))
        return _fetch(linker.get_linked_cubin_size, linker.get_linked_cubin, handle), log


def link_to_ptx(inputs: Sequence[Input], arch: str, options: Sequence[str] = ()) -> str:
    """Return the PTX of the inputs that are LTO-IR, optimised together."""
    optimised = [item for item in inputs if item.format == "ltoir"]
    with _linked(optimised, [f"-arch={arch}", "-lto", "-ptx", *options]) as (linker, handle):
        return _text(_fetch(linker.get_linked_ptx_size, linker.get_linked_ptx, handle)) + "\n"


def find_ptxas() -> str | None:
    with contextlib.suppress(ImportError, RuntimeError):
        from cuda.pathfinder import find_nvidia_binary_utility

        return find_nvidia_binary_utility("ptxas") or shutil.which("ptxas")
    return shutil.which("ptxas")


def assemble(ptx: str, arch: str) -> tuple[bytes, str]:
    """Return a cubin, and what the assembler said of it. ptxas comes first: the linker's code is relocatable."""
    ptxas = find_ptxas()
    if ptxas is None:
        return link([Input("ptx", "kernel.ptx", ptx.encode())], arch)
    with tempfile.TemporaryDirectory() as folder:
        with open(os.path.join(folder, "kernel.ptx"), "w", encoding="utf-8") as file:
            file.write(ptx)
        command = [ptxas, "-v", f"-arch={arch}", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            too_old = re.search(r"Unsupported \.version|not defined for option", done.stderr)
            hint = "pip install --upgrade nvidia-cuda-nvcc" if too_old else ""
            raise CompileError(f"ptxas reports:\n{done.stderr.strip()}", hint)
        with open(os.path.join(folder, "kernel.cubin"), "rb") as cubin:
            return cubin.read(), done.stderr
