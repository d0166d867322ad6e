"""The `bytewarp` command. Each subcommand is a module with `configure(parser)` and `run(options) -> int`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import bytewarp
from bytewarp.errors import Error

_COMMANDS = {
    "demo": "compile a GEMM and an FFT, check them against NumPy and time them",
}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a failure and 130 for Ctrl-C. Wrong usage exits with 2."""
    parser = argparse.ArgumentParser(prog="bytewarp", description="Compile Python functions into CUDA kernels.")
    parser.add_argument("--version", action="version", version=f"bytewarp {bytewarp.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"bytewarp.cli.{name}")
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.configure(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except Error as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
