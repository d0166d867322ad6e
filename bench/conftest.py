"""Gives benchmarks the `compare` fixture, and leaves out those that need a GPU when there is none."""

import dataclasses

import pytest

from bench.harness import machine
from bench.harness.comparison import Comparison, Stopwatch


def pytest_addoption(parser):
    parser.addoption("--check-only", action="store_true", help="compile and check each benchmark, but time nothing")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=Stopwatch.read, disable_gc=True))
        if item.get_closest_marker("gpu") and not machine.gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def compare(request):
    check_only = request.config.getoption("--check-only")

    def record(row):
        row.suite = request.path.stem.removeprefix("bench_")
        request.node.user_properties.append(("row", dataclasses.asdict(row)))

    yield Comparison(None if check_only else request.getfixturevalue("benchmark"), record, check_only)
    machine.release_memory()
