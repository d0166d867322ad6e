"""The store gives back exactly what was saved, or nothing."""

import errno
import os

import pytest

from bytewarp.core.cache.keys import digest
from bytewarp.core.cache.store import DEFAULT_CAPACITY, Entry, Store

KEY, OTHER = digest(1), digest(2)
ENTRY = Entry({"a": [1, None]}, [b"code", b""])
posix = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")


@pytest.fixture
def store(cache):
    store = Store.default()
    store.save(KEY, ENTRY)
    return store


def test_round_trip(store):
    assert (store.load(KEY), store.load(OTHER)) == (ENTRY, None)


def test_every_truncation_and_flipped_byte_is_a_miss(store, cache):
    (path,) = cache.iterdir()
    content = path.read_bytes()
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]):
            path.write_bytes(damaged)
            assert store.load(KEY) is None


def test_an_entry_under_another_name_is_a_miss(store, cache):
    (cache / f"{KEY}.entry").rename(cache / f"{OTHER}.entry")
    assert store.load(OTHER) is None


@posix
def test_only_the_user_can_write(store, cache):
    (path,) = cache.iterdir()
    assert (cache.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    path.chmod(0o660)
    assert store.load(KEY) is None
    path.chmod(0o600)
    cache.chmod(0o777)
    store.save(OTHER, ENTRY)
    assert store.load(KEY) is None and list(cache.iterdir()) == [path]


def test_a_full_disk_leaves_nothing(store, cache, monkeypatch):
    def full(*paths):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    store.save(OTHER, ENTRY)
    assert store.usage().entries == 1 and store.load(OTHER) is None


def test_the_least_recently_used_go_first(cache):
    store, keys = Store(str(cache), 10_000), [digest(number) for number in range(40)]
    for age, key in enumerate(keys):
        store.save(key, Entry(0, [bytes(1000)]))
        os.utime(cache / f"{key}.entry", (age, age))
        assert store.load(keys[0]) is not None
        assert store.usage().size <= 10_000
    assert store.load(keys[-2]) is not None and store.load(keys[1]) is None


def test_other_files_are_left_alone(store, cache):
    (cache / "notes.txt").write_bytes(bytes(5000))
    Store(str(cache), 200).save(OTHER, ENTRY)
    store.clear()
    assert [path.name for path in cache.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("500M", 500 << 20), ("2 GiB", 2 << 30), ("x", DEFAULT_CAPACITY)])
def test_capacity(monkeypatch, text, size):
    monkeypatch.setenv("BYTEWARP_CACHE_SIZE", text)
    assert Store.default().capacity == size
