"""Turns PTX into a device's machine code, through the cache, and reads the assembler's log."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable

from bytewarp.core.cache import keys
from bytewarp.core.cache.store import Entry, Store
from bytewarp.lowering.compiled import Compiled
from bytewarp.runtime import Binary, Device, assemble, driver_version

_ADVICE = re.compile(r"\(C75\d\d\).*")
_SPILLS = re.compile(r"([1-9]\d*) bytes spill stores, (\d+) bytes spill loads")
_REGISTERS = re.compile(r"[Uu]sed (\d+) registers")
_BLOCK = re.compile(r"^\.reqntid (\d+(?:, \d+)*)$", re.MULTILINE)
_RATIONED = re.compile(r"\.minnctapersm|\.maxnreg|setmaxnreg|wgmma")
"""The kernel's author has shared out its registers, or its shared memory decides how many blocks fit."""
_REGISTER_FILE, _GRANULE = 65536, 8
_FEW_BLOCKS = 3
"""Beyond so many on a multiprocessor, one more gains little."""


def machine_code(compiled: Compiled, device: Device) -> Binary:
    if compiled.format != "ptx":
        return Binary(compiled.code, "")
    store, key = Store.default(), keys.digest("cubin", compiled.code, device.arch, driver_version())
    if (entry := store.load(key)) is not None:
        return Binary(entry.blobs[0], entry.record)
    binary = assemble_for_occupancy(compiled.code.decode(), functools.partial(assemble, device))
    store.save(key, Entry(binary.log, [binary.cubin]))
    return binary


def assemble_for_occupancy(ptx: str, assemble: Callable[[str], Binary]) -> Binary:
    """Assemble again if a few registers fewer let one more block onto a multiprocessor, and keep that if it is free."""
    binary, block = assemble(ptx), _BLOCK.search(ptx)
    if block is None or _RATIONED.search(ptx) or (used := _REGISTERS.search(binary.log)) is None:
        return binary
    threads, registers = math.prod(map(int, block[1].split(","))), int(used[1])
    room = _REGISTER_FILE // (threads + -threads % 32)
    blocks = room // (registers + -registers % _GRANULE) + 1
    if blocks > _FEW_BLOCKS or registers > room // blocks // _GRANULE * _GRANULE + _GRANULE:
        return binary
    tighter = assemble(f"{ptx[: block.end()]}\n.minnctapersm {blocks}{ptx[block.end() :]}")
    return binary if assembler_warnings(tighter.log) else tighter


def assembler_warnings(log: str) -> list[str]:
    """Return what in ptxas's log costs speed."""
    spills = [
        f"registers spill to local memory ({stores} bytes stored and {loads} loaded by each thread); keep fewer values "
        "alive, or allow more registers with max_threads, min_blocks or max_registers"
        for stores, loads in _SPILLS.findall(log)
    ]
    return [*dict.fromkeys(f"ptxas: {advice}" for advice in _ADVICE.findall(log)), *spills[:1]]
