"""A kernel comes from the disk exactly when compiling it would give the same code."""

import abc
import dataclasses
import logging
import numbers
import os

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp.core.cache import keys
from tests.jit.support import evaluate, finish, run_script, start_script

SCRIPT = """
    import sys
    sys.dont_write_bytecode = True
    sys.path.insert(0, ".")
    import helpers

    @bw.kernel
    def apply(out, mode, function):
        if mode in {"a", "b", "c"}:
            out[0] = helpers.change(function(1.0))

    out, k = np.zeros(1), 2.0
    apply[1, 1](out, "a", (lambda k: lambda v: v * k)(k))
    print(out[0], tuple(apply.cache_info()), "bytewarp.tracer.trace" in sys.modules)
"""


def test_hits_across_processes_and_misses_after_an_edit(tmp_path):
    (tmp_path / "helpers.py").write_text("def change(v): return v + 1")
    assert run_script(tmp_path, SCRIPT, PYTHONHASHSEED="1") == "3.0 (0, 0, 1) True"
    assert run_script(tmp_path, SCRIPT, PYTHONHASHSEED="2") == "3.0 (0, 1, 0) False"
    (tmp_path / "helpers.py").write_text("def change(v): return v + 5")
    output, log = finish(start_script(tmp_path, SCRIPT, BYTEWARP_LOG="1"))
    assert output == "7.0 (0, 0, 1) True" and "bytewarp: compiled apply" in log


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_sixteen_processes_on_one_empty_cache(tmp_path):
    script = """
        import multiprocessing

        @bw.kernel
        def fill(out):
            out[0] = 7

        def work(gate):
            out = np.zeros(1)
            gate.wait()
            fill[1, 1](out)
            assert out[0] == 7

        bw.kernel(lambda: None).compile(arch="cpu")  # So that the children share the imports.
        context = multiprocessing.get_context("fork")
        gate = context.Barrier(16)
        children = [context.Process(target=work, args=(gate,)) for _ in range(16)]
        [child.start() for child in children]
        [child.join() for child in children]
        fill[1, 1](np.zeros(1))
        print({child.exitcode for child in children}, fill.cache_info().disk_hits)
    """
    assert run_script(tmp_path, script) == "{0} 1"
    assert not list(tmp_path.glob("cache/*.partial"))


def seven(out):
    out[0] = 7


def source_of(function, *arguments, expected, **options):
    kernel = bw.kernel(function, **options)
    assert evaluate(kernel, *arguments) == expected
    return "disk" if kernel.cache_info().disk_hits else "compiler"


def test_a_damaged_entry_is_compiled_again_and_mended(cache):
    assert source_of(seven, expected=7) == "compiler"
    for path in list(cache.iterdir()):
        path.write_bytes(path.read_bytes()[:-5])
        source_of(seven, expected=7)
        assert source_of(seven, expected=7) == "disk"


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BYTEWARP_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [source_of(seven, expected=7) for _ in range(2)] == ["compiler"] * 2


def test_options_and_the_toolchain_are_in_the_key(cache, monkeypatch):
    variations = [{}, {"boundscheck": False}, {"opt": 1}, {"passes": []}, {"max_threads": 64}]
    assert {source_of(seven, expected=7, **options) for options in variations} == {"compiler"}
    assert {source_of(seven, expected=7, **options) for options in variations} == {"disk"}
    monkeypatch.setattr(keys, "toolchain", lambda: "another version")
    assert source_of(seven, expected=7) == "compiler"


def test_captured_values_are_in_the_key(cache):
    @dataclasses.dataclass
    class Settings:
        table: np.ndarray

    def make(scale, last):
        settings = Settings(np.array([0.0, last]))

        def read(out):
            out[0] = settings.table[1] * scale

        return read

    cases = [(2, 3.0), (5, 3.0), (2, 4.0)]
    assert {source_of(make(*case), expected=case[0] * case[1]) for case in cases} == {"compiler"}
    assert {source_of(make(*case), expected=case[0] * case[1]) for case in cases} == {"disk"}


def test_a_function_with_no_source_and_a_constant_with_state(cache):
    def build(term):
        exec(f"def read(out, items: bw.Const): out[0] = items[0] + {term}", namespace := {"bw": bw})
        return namespace["read"]

    cases = [(1, 10), (2, 10), (1, 20)]
    for source in ("compiler", "disk"):
        assert {source_of(build(term), [item], expected=term + item) for term, item in cases} == {source}


def test_a_pass_is_known_by_its_code_and_data():
    def make(limit, body="len(module.functions) > LIMIT"):
        exec(f"def helper(module): return {body}\ndef run(module): helper(module)", namespace := {"LIMIT": limit})
        return keys.describe_extension((namespace["run"],))

    assert make([1]) == make([1])
    assert len({make([1]), make([2]), make([1], "LIMIT")}) == 3
    with pytest.raises(keys.Uncacheable):
        make(iter([]))


def test_the_log_says_why(cache, caplog):
    gain = 1

    @bw.kernel
    def scale(out, value):
        out[0] = value * gain

    with caplog.at_level(logging.INFO, "bytewarp"):
        evaluate(scale, 1.0)
        evaluate(scale, np.float32(1))
        gain = 2
        evaluate(scale, np.float32(1))
    first, second, third = caplog.messages
    assert "new to this process" in first
    assert "argument 'value' is float32, and was float" in second
    assert "'gain' changed" in third


def test_classes_with_a_metaclass_reach_the_disk():
    class Shape(abc.ABC):
        sides = 3

        @abc.abstractmethod
        def area(self): ...

    class Triangle(Shape):
        def area(self):
            return 2

    def measure(out):
        out[0] = Triangle().area() + Triangle.sides + isinstance(out[0], numbers.Real) + isinstance(1, Shape)

    for counts in ((0, 0, 1), (0, 1, 0)):
        kernel, out = bw.kernel(measure), np.zeros(1)
        kernel[1, 1](out)
        assert out[0] == 6 and kernel.cache_info() == counts


def test_a_kernel_that_reads_a_dtype_of_ml_dtypes_reaches_the_disk():
    def fill(out):
        out[0] = out.dtype.type(out.dtype.itemsize)

    for counts in ((0, 0, 1), (0, 1, 0)):
        kernel, out = bw.kernel(fill), np.zeros(1, ml_dtypes.bfloat16)
        kernel[1, 1](out)
        assert out[0] == 2 and kernel.cache_info() == counts
