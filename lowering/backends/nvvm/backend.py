"""Compiles a kernel to PTX with libNVVM. One that calls C++ becomes LTO-IR, and is linked to a cubin."""

from __future__ import annotations

import dataclasses
import re

from bytewarp.lowering.backends import toolkit
from bytewarp.lowering.backends.nvptx import errata, libdevice
from bytewarp.lowering.backends.nvptx.backend import admit_parameters, bound_stack
from bytewarp.lowering.backends.nvvm.emitter import NvvmEmitter
from bytewarp.lowering.backends.protocol import Artifact, Program

_LEAST_PTX = 83
"""libNVVM marks loads with the pragma `used_bytes_mask`, whatever the architecture."""


class NvvmBackend:
    name = "nvvm"
    target = "cuda"
    dialect = "nvptx"

    def __init__(self) -> None:
        self.library = toolkit.library("nvvm").identity
        """A back end's attributes are part of the cache key."""

    def compile(self, program: Program) -> Artifact:
        admit_parameters(program)
        emitter = NvvmEmitter(program)
        code = translate(emitter)
        artifact = Artifact(
            "ptx",
            code,
            emitter.entry,
            static_shared_bytes=0 if emitter.extra_shared_bytes else emitter.shared_bytes,
            extra_shared_bytes=emitter.extra_shared_bytes,
        )
        if emitter.to_lto:
            return _link(emitter, artifact)
        program.show("ptx", code.decode)
        depth = program.options.max_depth
        return dataclasses.replace(artifact, stack_bytes=bound_stack(code.decode(), depth) * emitter.is_recursive)


BACKEND = NvvmBackend()


def translate(emitter: NvvmEmitter) -> bytes:
    """Emit a program, and return its PTX or LTO-IR."""
    program = emitter.program
    with program.timing("emit"):
        emitter.emit_module()
        text = emitter.text()
    program.show("llvm", lambda: text)
    options = [f"-arch={str(program.architecture).replace('sm', 'compute')}"]
    options += ["-gen-lto"] if emitter.to_lto else ["-fma=0", f"-opt={3 if program.options.opt else 0}"]
    libraries = [libdevice.bitcode()] if any(name.startswith("__nv_") for name in emitter.definitions) else []
    with program.timing("nvvm"):
        code = toolkit.compile_nvvm(text, options, libraries)
    if emitter.to_lto:
        return code
    # libNVVM claims the newest PTX that it knows, which would shut out every driver that is older than the library.
    ptx = code.rstrip(b"\0").decode()
    if claimed := re.search(r"(?m)^\.version (\d+)\.(\d+)", ptx):
        major, minor = map(int, claimed.groups())
        needed = max(program.architecture.ptx, _LEAST_PTX) - 10 * major
        ptx = ptx.replace(claimed[0], f".version {major}.{min(max(needed, 0), minor)}", 1)
    return errata.corrected(ptx).encode()


def _link(emitter: NvvmEmitter, artifact: Artifact) -> Artifact:
    program, inputs = emitter.program, [toolkit.Input("ltoir", emitter.entry, artifact.code)]
    arch = str(program.architecture)
    with program.timing("c++"):
        inputs += [item for build, pieces in emitter.links.items() for item in build(arch, tuple(pieces))]
    inputs = list(dict.fromkeys(inputs))
    options = ["-lineinfo"] * program.options.lineinfo
    with program.timing("link"):
        cubin, log = toolkit.link(inputs, arch, options)
    program.show("ptx", lambda: toolkit.link_to_ptx(inputs, arch, options))
    if emitter.is_recursive:
        artifact.stack_bytes = bound_stack(toolkit.link_to_ptx(inputs, arch, options), program.options.max_depth)
    return dataclasses.replace(artifact, format="cubin", code=cubin, details={"log": log})
