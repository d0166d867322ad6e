"""The `bytewarp` command. Each subcommand is a module with `configure(parser)` and `run(options) -> int`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

import bytewarp
from bytewarp.errors import Error

_COMMANDS = {
    "run": "run a script on a chosen target, or under the sanitizer",
    "inspect": "show what each stage of the compiler makes of a kernel",
    "export": "write a kernel or a device function, and its header, for C++",
    "doctor": "check the driver, the GPUs and NVIDIA's libraries",
    "cache": "show or clear the disk cache",
    "demo": "compile a GEMM and an FFT, check them against NumPy and time them",
}
_INTERRUPTED = 130


class UsageError(Error):
    """The command line names something that does not exist, or cannot be read."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Return 0 for success, 1 for a failure, 2 for wrong usage and 130 for Ctrl-C."""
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
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would fail again.
        return 1
    except (Error, OSError) as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return _INTERRUPTED
