"""Checksummed entries in a private folder. Any damage or I/O failure is a miss, and no entry is ever unpickled."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import re
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import platformdirs

DEFAULT_CAPACITY = 1 << 30
_MAGIC = b"bytewarp cache 1"
_LENGTH = struct.Struct("<Q")
_CHECKSUM_SIZE = hashlib.sha256().digest_size
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(entry|[0-9a-f]{16}\.partial)")
_ABANDONED_AFTER_SECONDS = 3600
_SIZE = re.compile(r"\s*(\d+)\s*([KMG]?)(?:i?B)?\s*", re.IGNORECASE)

_log = logging.getLogger("bytewarp")
_room: dict[tuple[str, int], int] = {}
"""For each folder and capacity, how many more bytes this process may write before it measures the folder again."""


class Entry(NamedTuple):
    record: Any
    """Anything that JSON can hold."""
    blobs: Sequence[bytes] = ()


class Usage(NamedTuple):
    entries: int
    size: int


class Store:
    """A folder of entries, each under a SHA-256 key in hexadecimal. The least recently used go first."""

    def __init__(self, folder: str, capacity: int = DEFAULT_CAPACITY) -> None:
        self.folder = folder
        self.capacity = capacity

    @classmethod
    def default(cls) -> Store:
        """Return the store that BYTEWARP_CACHE_DIR and BYTEWARP_CACHE_SIZE describe."""
        folder = os.environ.get("BYTEWARP_CACHE_DIR") or platformdirs.user_cache_dir("bytewarp", appauthor=False)
        return cls(os.path.abspath(os.path.expanduser(folder)), _capacity(os.environ.get("BYTEWARP_CACHE_SIZE")))

    def load(self, key: str) -> Entry | None:
        path = self._path(key)
        try:
            if not self._usable():
                return None
            with open(path, "rb") as file:
                entry = _decode(key, file.read()) if _is_private(os.fstat(file.fileno())) else None
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def save(self, key: str, entry: Entry) -> None:
        """Publish an entry whole or not at all."""
        content = _encode(key, entry)
        if len(content) > self.capacity:
            return
        partial = os.path.join(self.folder, f"{key}.{os.urandom(8).hex()}.partial")
        try:
            os.makedirs(self.folder, 0o700, exist_ok=True)
            if not self._usable():
                return
            with open(partial, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
            os.replace(partial, self._path(key))
            self._account(len(content))
        except OSError as error:
            _log.info("cannot write to the cache in %s: %s", self.folder, error)
        finally:
            _remove(partial)

    def usage(self) -> Usage:
        files = self._files()
        return Usage(len(files), sum(status.st_size for _, status in files))

    def clear(self) -> None:
        """Remove every entry, and nothing else that the folder holds."""
        for path, _ in self._files():
            _remove(path)

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, f"{key}.entry")

    def _usable(self) -> bool:
        # Entries hold native code, so whoever can write here can run code as this user.
        if self.capacity and not _is_private(os.stat(self.folder), group_may_write=True):
            _log.info("not using the cache in %s, because other users can write there", self.folder)
            return False
        return self.capacity > 0

    def _files(self) -> list[tuple[str, os.stat_result]]:
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                if _OUR_FILE.fullmatch(file.name):
                    with contextlib.suppress(OSError):
                        files.append((file.path, file.stat()))
        return files

    def _account(self, written: int) -> None:
        place = self.folder, self.capacity
        _room[place] = _room.get(place, 0) - written
        if _room[place] < 0:
            # Other processes write too, so this one claims only a part of what is free.
            _room[place] = (self.capacity - self._evict()) // 16

    def _evict(self) -> int:
        """Remove entries until the rest fit, and return the size of the rest."""
        files = sorted(self._files(), key=lambda file: file[1].st_mtime_ns)
        size = sum(status.st_size for _, status in files)
        limit = self.capacity if size <= self.capacity else self.capacity * 7 // 8
        abandoned = time.time() - _ABANDONED_AFTER_SECONDS
        for path, status in files:
            if status.st_mtime < abandoned if path.endswith(".partial") else size > limit:
                _remove(path)
                size -= status.st_size
        return size


def _capacity(text: str | None) -> int:
    if not text:
        return DEFAULT_CAPACITY
    match = _SIZE.fullmatch(text)
    if match is None:
        _log.warning("BYTEWARP_CACHE_SIZE=%r is ignored: it must be a number of bytes, such as 500M or 2G", text)
        return DEFAULT_CAPACITY
    return int(match[1]) << {"": 0, "K": 10, "M": 20, "G": 30}[match[2].upper()]


def _is_private(status: os.stat_result, group_may_write: bool = False) -> bool:
    """Say whether only this user, or the administrator, can write to a file or folder.

    Systems that give each user a group of their own make new folders writable by that group.
    """
    if not hasattr(os, "geteuid"):
        return True
    own_group = group_may_write and status.st_gid == os.getegid() == os.geteuid()
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (0o002 if own_group else 0o022)


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def _encode(key: str, entry: Entry) -> bytes:
    sections = (json.dumps(entry.record).encode(), *entry.blobs)
    body = b"".join(_LENGTH.pack(len(section)) + section for section in sections)
    return _MAGIC + _checksum(key, body) + body


def _decode(key: str, content: bytes) -> Entry | None:
    start = len(_MAGIC) + _CHECKSUM_SIZE
    if content[:start] != _MAGIC + _checksum(key, content[start:]):
        return None
    sections = []
    while start < len(content):
        (length,) = _LENGTH.unpack_from(content, start)
        start += _LENGTH.size + length
        sections.append(content[start - length : start])
    return Entry(json.loads(sections[0]), sections[1:])
