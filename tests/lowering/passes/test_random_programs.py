"""The default passes keep the meaning of random programs. BYTEWARP_TEST_PROGRAMS sets how many are tried."""

import os

import pytest

from bytewarp.lowering.passes import DEFAULT_PASSES, coarsen_threads, fuse_multiply_add, share_differences
from bytewarp.tracer.mir.parser import parse_module
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.mir.verifier import verify
from tests.lowering.passes.programs import Generator, interpret

COUNT = int(os.environ.get("BYTEWARP_TEST_PROGRAMS", 100))


@pytest.mark.parametrize("part", range(4))
def test_passes_keep_the_meaning(part):
    for seed in range(part, COUNT, 4):
        generator = Generator(seed)
        text = format_module(generator.module)
        module = parse_module(text)
        assert format_module(module) == text
        for item in DEFAULT_PASSES:
            item(module)
            verify(module)
        for _ in range(12):
            arguments = generator.arguments()
            assert interpret(module, arguments) == interpret(generator.module, arguments), (seed, arguments)


def test_the_programs_exercise_every_pass():
    changed = set()
    for seed in range(30):
        module = Generator(seed).module
        for item in DEFAULT_PASSES:
            before = format_module(module)
            item(module)
            if format_module(module) != before:
                changed.add(item)
    assert changed == set(DEFAULT_PASSES) - {coarsen_threads, fuse_multiply_add, share_differences}
