"""`bytewarp inspect`: a kernel at every stage of the compiler, as text, as JSON or as a page."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import textwrap
import warnings
from typing import TYPE_CHECKING

from bytewarp.cli import UsageError, subject
from bytewarp.errors import Error

if TYPE_CHECKING:
    from bytewarp.cli.inspection.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    subject.configure(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--stage", action="append", help="print only this stage, such as mir or ptx, or only the summary")
    form.add_argument("--json", action="store_true", help="print everything, errors included, as one JSON object")
    form.add_argument("--html", metavar="FILE", help="write a page with the stages side by side")


def run(options: argparse.Namespace) -> int:
    from bytewarp.cli.inspection.report import Report, inspect

    try:
        found = subject.read(options)
        with contextlib.redirect_stdout(sys.stderr):  # A user's pass may print.
            report = inspect(found.kernel(), found.arguments, found.keywords, options.arch)
    except Error as error:
        if not options.json:
            raise
        (report := Report()).fail(error)
        print(json.dumps(dataclasses.asdict(report), indent=2))
        return 2 if isinstance(error, UsageError) else 1
    if options.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    elif options.html:
        with open(options.html, "w", encoding="utf-8", errors="replace") as file:
            file.write(_page(report, found, options.arch))
    if report.error and not options.json:
        print(_summary(report), file=sys.stderr)
    if not (options.json or options.html):
        _print_stages(report, options.stage)
    return 1 if report.error else 0


def _print_stages(report: Report, chosen: list[str] | None) -> None:
    texts = report.stages | ({} if report.error else {"summary": _summary(report)})
    if not report.error and (unknown := set(chosen or ()) - texts.keys()):
        raise UsageError(f"there is no stage {min(unknown)!r}; choose from: {', '.join(texts)}")
    names = [name for name in chosen or (() if report.error else texts) if name in texts]
    for name in names:
        print(f"==== {name} ====\n" * (len(names) > 1) + texts[name].rstrip() + "\n" * (len(names) > 1))


def _summary(report: Report) -> str:
    if report.error:
        return f"{report.error['type']}: {report.error['message']}"
    times = ", ".join(f"{name}\0{1e3 * seconds:.1f}" for name, seconds in report.seconds.items())
    rows = {
        "kernel": [f"{report.kernel} for {report.arch}"],
        "resources": [", ".join(f"{name.replace('_', ' ')} {value}" for name, value in report.resources.items())],
        "float64": [f"{it['file']}:{it['line']}: {it['source']}" for it in report.float64]
        or ["no line computes in it"],
        "tile moves": [f"{it['file']}:{it['line']}: {it['tile']}" for it in report.tile_moves],
        "warnings": report.warnings,
        "time in ms": [line.replace("\0", " ") for line in textwrap.wrap(times, 108)],
    }
    return "\n".join(f"{title * (not n):<12}{line}" for title, lines in rows.items() for n, line in enumerate(lines))


def _page(report: Report, found: subject.Subject, arch: str | None) -> str:
    """Compile once more, with line information, which is kept out of the texts and times of the report."""
    from bytewarp.cli.inspection import page
    from bytewarp.cli.inspection.lines import lines_of
    from bytewarp.cli.inspection.report import Observer

    observer = Observer(found.kernel().with_options(lineinfo=True))
    with contextlib.suppress(Error), warnings.catch_warnings(action="ignore"):
        observer.compile(found.arguments, found.keywords, arch)
    stages = {name: lines_of(name, text) for name, text in observer.stages.items()}
    return page.render(report, _summary(report), {"bytecode": observer.bytecode(), **stages})
