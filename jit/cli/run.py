"""`bytewarp run`: a script, as Python would run it, under the settings that the options give."""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import traceback

from bytewarp.cli import UsageError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", choices=("cuda", "cpu"), help="by default, the GPU if there is one")
    parser.add_argument(
        "--sanitize",
        action="store_true",
        help="check kernels for races, on the CPU; with --target cuda, give compute-sanitizer the Python lines",
    )
    parser.add_argument("--as-numba", action="store_true", help="make bytewarp.cuda answer for numba.cuda")
    parser.add_argument("script", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def run(options: argparse.Namespace) -> int:
    if not (os.path.isfile(options.script) or os.path.isfile(os.path.join(options.script, "__main__.py"))):
        raise UsageError(f"there is no file {options.script}")
    # The script's child processes inherit these.
    if options.target or options.sanitize:
        os.environ["BYTEWARP_TARGET"] = options.target or "cpu"
    if options.sanitize:
        os.environ["BYTEWARP_SANITIZE"] = "1"
    if options.as_numba:
        from bytewarp import cuda

        cuda.install()
    sys.argv = [options.script, *options.arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(options.script)))
    try:
        runpy.run_path(options.script, run_name="__main__")
    except SystemExit as request:
        if request.code not in (None, 0):
            raise
    except Exception as error:
        print(script_traceback(error), end="", file=sys.stderr)
        return 1
    # A kernel that is still running may yet fail.
    for device in getattr(sys.modules.get("bytewarp.runtime.devices.device"), "_reporting", ()):
        device.synchronize()
    return 0


def script_traceback(error: BaseException) -> str:
    """Format an exception without the frames that led into the user's file."""
    frames = error.__traceback__
    while frames and str(frames.tb_frame.f_globals.get("__name__")).startswith(("bytewarp.cli", "runpy", "importlib")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
