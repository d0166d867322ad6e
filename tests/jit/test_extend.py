"""Passes, intrinsics, taught functions and back ends from outside the package, and what the caches make of them."""

import colorsys
import dataclasses
import math
import operator
import runpy
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import extend
from bytewarp.extend import ops, types
from bytewarp.tracer.reads import OVERLOADS
from tests.jit.support import evaluate, run_script

EXAMPLES = Path(__file__).parents[2] / "examples" / "extending"


def storing(function, **options):
    def kernel(out, *arguments):
        out[0] = function(*arguments)

    return bw.kernel(kernel, **options)


@pytest.fixture(autouse=True)
def forget_what_was_taught():
    before = dict(OVERLOADS)
    yield
    OVERLOADS.clear()
    OVERLOADS.update(before)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_the_examples(path):
    example = runpy.run_path(str(path))
    example["main"]()
    if count := example.get("float_instructions"):
        assert count(example["factored"]) < count(example["transform"])


def test_the_switches_of_the_test_suite_reach_a_launch(other_pipeline):
    """A fused multiply-add keeps the bit that a product loses."""
    kernel = storing(lambda x: x * x - 1, fastmath=True)
    assert (evaluate(kernel, 1 + 2**-30) == 2**-29) == ("passes" in other_pipeline)


def test_a_pass_that_breaks_a_rule_is_named():
    def drop_loads(module):
        for block in module.kernel.blocks:
            block.operations = [it for it in block.operations if it.opcode is not ops.LOAD]

    def sync_twice(module):
        for at in extend.rewrite(module):
            if at.operation.opcode.convergent:
                at.insert(dataclasses.replace(at.operation))

    def kernel(x):
        bw.sync_threads()
        x[0] = x[1]

    for item, message in {drop_loads: "drop_loads broke the MIR", sync_twice: "sync_twice .* copied"}.items():
        with pytest.raises(bw.CompileError, match=message):
            bw.kernel(kernel, passes=[item]).compile(np.zeros(2))


SCALE = """
from bytewarp.extend import Constant, ops, rewrite
{head}

def scale(module):
    {inside}
    for at in rewrite(module):
        if at.operation.opcode is ops.STORE:
            at.operation.operands[1] = Constant(at.operation.operands[1].type, {value})

@bw.kernel(passes=[scale])
def kernel(x):
    x[0] = 1.0

kernel[1, 1](x := np.zeros(1))
print(x[0], kernel.cache_info().disk_hits)
"""


@pytest.mark.parametrize(
    ("head", "inside", "value", "cached"),
    [
        ("import package.helper", "", "package.helper.Settings().value", True),
        ("from package.helper import Settings", "", "Settings().value", True),
        ("", "from package.helper import Settings", "Settings().value", False),
    ],
)
def test_editing_what_a_pass_reaches_recompiles(tmp_path, head, inside, value, cached):
    (tmp_path / "package").mkdir()
    results = []
    for number in ("2.0", "2.0", "30.0"):
        text = f"class Settings:\n    def __init__(self):\n        self.value = {number}\n"
        if len(results) != 1:
            (tmp_path / "package" / "helper.py").write_text(text)
        results.append(run_script(tmp_path, SCALE.format(head=head, inside=inside, value=value)))
    assert results == ["2.0 0", f"2.0 {int(cached)}", "30.0 0"]


def test_an_edited_intrinsic_is_never_stale(cache):
    def result(step):
        @extend.intrinsic(nvptx=f"add.s32 $0, $1, {step};", cpu=extend.Expansion(lambda x: x + step))
        def bump(context, x):
            return extend.Scalar(*context.emit(bump, [context.scalar(x, types.I32)], [types.I32]))

        return evaluate(storing(lambda x: bump(x)), 10)

    assert [result(1), result(2)] == [11, 12]


def test_an_intrinsic_may_share_the_name_of_a_built_in_one():
    @extend.intrinsic(nvptx="mov.s32 $0, 77;", cpu=extend.Expansion(lambda: np.int32(77)))
    def thread_idx(context):
        return extend.Scalar(*context.emit(thread_idx, [], [types.I32]))

    assert evaluate(storing(lambda: thread_idx(), block=1)) == 77


def test_an_intrinsic_is_refused_where_it_cannot_run():
    @extend.intrinsic(nvptx="mov.u32 $0, %clusterid.x;", needs=extend.Needs(sm=90, ptx=78))
    def cluster(context):
        return extend.Scalar(*context.emit(cluster, [], [types.U32]))

    kernel = bw.kernel(lambda: print(cluster()))
    for arch, message in {"sm_80": "needs sm_90", "cpu": "not available on the cpu"}.items():
        with pytest.raises(bw.CompileError, match=message):
            kernel.compile(arch=arch)


def test_teaching_reaches_both_caches(cache):
    def hue(out, x):
        out[0] = colorsys.rgb_to_yiq(x, x, x)[0]

    kernel = bw.kernel(hue)
    assert evaluate(kernel, 2.0) == pytest.approx(2.0)
    for factor in (3, 5):
        extend.teach(colorsys.rgb_to_yiq)(lambda r, g, b, factor=factor: (factor * r,))
        assert evaluate(kernel, 2.0) == evaluate(fresh := bw.kernel(hue), 2.0) == 2 * factor
        assert fresh.cache_info().compiles == 0
    assert colorsys.rgb_to_yiq(2, 2, 2)[0] == pytest.approx(2)


def test_a_function_written_in_c_can_be_taught():
    kernel = storing(lambda x: operator.length_hint(x))
    with pytest.raises(bw.CompileError, match="cannot call .*length_hint"):
        kernel[1, 1](np.zeros(1), (4, 5))
    extend.teach(operator.length_hint)(len)
    assert evaluate(kernel, (4, 5, 6)) == 3


def test_what_kernels_know_cannot_be_taught_again():
    for function in (math.sin, len, bw.sync_threads):
        with pytest.raises(ValueError, match="already"):
            extend.teach(function)
    with pytest.raises(TypeError):
        extend.teach(operator.length_hint)(3)


PLUGIN = """
import os
from bytewarp import extend

class Sevens:
    name, target = "sevens", os.environ["WHERE"]
    dialect = "cpu" if target == "cpu" else "nvptx"

    def compile(self, program):
        for at in extend.rewrite(program.module):
            if at.operation.opcode is extend.ops.STORE:
                at.operation.operands[1] = extend.Constant(extend.types.F64, {})
        return extend.find_backend(None, self.target).compile(program)

BACKEND = Sevens()
"""


def test_a_package_adds_a_back_end_by_an_entry_point(tmp_path, target):
    (metadata := tmp_path / "sevens-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: sevens\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[bytewarp.backends]\nsevens = sevens:BACKEND\nbroken = absent:BACKEND\n"
    )
    script = """
        @bw.kernel(backend="sevens")
        def kernel(x):
            x[0] = 1.0

        kernel[1, 1](x := np.zeros(1))
        print(x[0], kernel.cache_info().disk_hits)
        for name, message in {"broken": "cannot be loaded", "unknown": "'sevens'"}.items():
            try:
                kernel.with_options(backend=name).compile(x)
            except bw.CompileError as error:
                assert message in str(error)
            else:
                raise AssertionError
    """
    results = []
    for number in ("7.0", "7.0", "77.0"):
        (tmp_path / "sevens.py").write_text(PLUGIN.format(number))
        results.append(run_script(tmp_path, script, WHERE=target))
    assert results == ["7.0 0", "7.0 1", "77.0 0"]


def test_a_back_end_may_be_given_as_an_object(target):
    @dataclasses.dataclass
    class Listing:
        name = "listing"
        target: str
        dialect: str
        seen: list

        def compile(self, program):
            self.seen.append(extend.format_module(program.module))
            return extend.find_backend(None, self.target).compile(program)

    backend = Listing(target, "cpu" if target == "cpu" else "nvptx", [])
    assert evaluate(storing(lambda x: -x, backend=backend), 2.0) == -2
    assert len(backend.seen) == 1 and extend.parse_module(backend.seen[0]).kernel


def test_registering_what_is_not_a_back_end_is_refused():
    with pytest.raises(bw.CompileError, match="lacks name, target, dialect, compile"):
        bw.extend.register_backend(3)
