"""The benchmark command: runs the selected benchmarks, prints the table of ratios and writes it as JSON."""

import argparse
import sys
from pathlib import Path

import pytest

from bench.harness import rows
from bench.report import table

FOLDER = Path(__file__).parent


class Collector:
    """A pytest plug-in that gathers the rows, and saves after each so that an interrupted run loses nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: list[rows.Row] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and (fields := dict(report.user_properties).get("row")):
            self.rows.append(rows.Row(**fields))
            rows.save(self.rows, self.path)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    suites = sorted(path.stem.removeprefix("bench_") for path in FOLDER.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}; all by default")
    parser.add_argument("-k", metavar="EXPRESSION", default="", help="select benchmarks by name, as pytest does")
    parser.add_argument("--check", action="store_true", help="only compile and check, which also fills the cache")
    parser.add_argument("-j", "--jobs", type=int, default=0, help="with --check, the number of processes")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="where to write (%(default)s)")
    parser.add_argument("--load", type=Path, nargs="+", metavar="JSON", help="report earlier runs and run nothing")
    parser.add_argument("--publish", action="store_true", help="put the figures and charts in docs/performance.md")
    options = parser.parse_args(arguments)
    if unknown := set(options.suites) - set(suites):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; there are {', '.join(suites)}")
    if options.jobs and not options.check:
        parser.error("--jobs needs --check: timings need the machine to themselves")
    if missing := [str(path) for path in options.load or () if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")
    return options


def run(options: argparse.Namespace, collector: Collector) -> int:
    files = [str(FOLDER / f"bench_{suite}.py") for suite in options.suites] or [str(FOLDER)]
    arguments = [*files, "-c", str(FOLDER / "pytest.ini"), "-k", options.k, "-q", "--tb=short", "--benchmark-quiet"]
    arguments += ["--continue-on-collection-errors"]
    if options.check:
        arguments += ["--check-only", *(["-n", str(options.jobs)] if options.jobs else [])]
    return pytest.main(arguments, plugins=[collector])


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if options.load:
        status, measured = 0, rows.merge(row for path in options.load for row in rows.load(path))
    else:
        collector = Collector(options.json)
        status, measured = run(options, collector), collector.rows
    if measured:
        print(f"\n{table.report(measured)}")
    if options.publish:
        from bench.report import page  # Only this needs matplotlib.

        page.publish(measured, FOLDER.parent / "docs" / "performance.md")
    return status


if __name__ == "__main__":
    sys.exit(main())
