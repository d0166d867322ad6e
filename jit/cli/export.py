"""`bytewarp export`: a kernel as PTX or a cubin, or a device function as LTO-IR, each with a header."""

from __future__ import annotations

import argparse

import bytewarp as bw
from bytewarp.cli import UsageError, subject


def configure(parser: argparse.ArgumentParser) -> None:
    subject.configure(parser)
    parser.add_argument(
        "--format", choices=("ptx", "cubin", "ltoir"), help="by default ptx for a kernel, and ltoir for a function"
    )
    parser.add_argument("--name", help="of the files and in the header; by default the function's")
    parser.add_argument("-o", "--output", default=".", metavar="FOLDER", help="by default the current one")


def run(options: argparse.Namespace) -> int:
    from bytewarp import cpp

    found = subject.read(options)
    format = options.format or ("ptx" if isinstance(found.function, bw.Kernel) else "ltoir")
    if format != "ltoir":
        if clash := found.keywords.keys() & {"format", "name", "arch"}:
            raise UsageError(f"give the argument {min(clash)!r} by position")
        settings = {"format": format, "name": options.name, "arch": options.arch, **found.keywords}
        export = cpp.export_kernel(found.kernel(), *found.arguments, **settings)
    elif found.arguments or found.keywords or found.options.keys() - {"boundscheck"}:
        raise UsageError("a device function takes its types from its annotations, and only the option boundscheck")
    else:
        arch = {"arch": options.arch} if options.arch else {}
        export = cpp.export_function(found.function, name=options.name, **arch, **found.options)
    print(*export.write(options.output), sep="\n")
    return 0
