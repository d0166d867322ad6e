"""`bytewarp cache`: the disk cache's place and size, and a way to empty it."""

from __future__ import annotations

import argparse

_MEBIBYTE = 1 << 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="clear removes the entries, and no other file")


def run(options: argparse.Namespace) -> int:
    from bytewarp.core.cache.store import Store

    store = Store.default()
    before = store.usage()
    if options.action == "info":
        print(f"folder   {store.folder}\nentries  {before.entries}")
        print(f"size     {before.size / _MEBIBYTE:.1f} MiB of {store.capacity / _MEBIBYTE:.0f} MiB")
        return 0
    store.clear()
    left = store.usage().entries
    print(f"removed {max(before.entries - left, 0)} entries from {store.folder}" + f"; {left} remain" * bool(left))
    return 1 if left else 0
