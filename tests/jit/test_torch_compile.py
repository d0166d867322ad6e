"""Plain launches inside torch.compile."""

import dataclasses
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import kernels, tiles

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

SWAPPED, TABLE = False, None


@bw.kernel
def scale(x, factor, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = x[i] * factor


@bw.kernel
def apply(function, y):
    i = bw.global_id()
    if i < len(y):
        y[i] = function(i)


def scaled(x, factor=2.0):
    y = torch.empty_like(x)
    scale.over(len(x))(x, factor, y)
    return y


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


@pytest.fixture
def ramp(target):
    torch.compiler.reset()
    return lambda n=8: torch.arange(float(n), device=target)


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_both_spellings_in_place_and_on_views(ramp, backend):
    def step(x):
        y = scaled(x + 1)
        scale[1, 32](y[:4], y=y[4:], factor=3.0)
        scale[1, 32](x, 5.0, x)
        return y + 1

    ours, theirs = ramp(), ramp()
    for _ in range(3):
        assert torch.equal(compiled(step, backend)(ours), step(theirs)) and torch.equal(ours, theirs)


def test_sizes_and_numbers_stay_dynamic(ramp):
    def step(x, factor):
        y = torch.empty_like(x)
        scale[(len(x) + 31) // 32, 32](x, factor, y)
        return y

    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(step, counter)
    for n in range(40, 52):
        assert torch.equal(function(ramp(n), n / 4), ramp(n) * (n / 4))
    assert counter.frame_count <= 3


class Pair(NamedTuple):
    first: object
    second: object


@dataclasses.dataclass
class Affine:
    pair: Pair
    offset: object

    def __call__(self, i):
        return self.pair.first[i] * self.pair.second + self.offset

    @bw.kernel
    def store(self, y, dtype: bw.Const = np.float32):
        y[bw.global_id()] = dtype(self(bw.global_id()))


@pytest.mark.parametrize("number", [float, np.float32])
def test_an_instance_that_is_made_inside(ramp, number):
    def step(x):
        y = torch.empty_like(x)
        Affine(Pair(x, 3), number(0.5)).store[1, 8](y, np.int32)
        return y

    assert torch.equal(compiled(step)(ramp()), ramp() * 3)


def test_closures_from_inside_and_outside(ramp):
    def shifted(table):
        return lambda i, step=1: table[i] + step

    def step(x, outer):
        y, z, half = torch.empty_like(x), torch.empty_like(x), x / 2
        apply.over(8)(outer, y)
        apply.over(8)(lambda i: half[i] + y[i], z)
        return z

    for table in (ramp(), ramp() * 7):
        assert torch.equal(compiled(step)(ramp(), shifted(table)), ramp() / 2 + table + 1)


def test_an_instance_from_outside_is_read_at_each_call(ramp):
    class Shift:
        offset = 0

        def __call__(self, i):
            return self.table[i] + self.offset

    function, shift, y = compiled(lambda shift, y: apply.over(8)(shift, y)), Shift(), ramp()
    for name, value in (("table", ramp()), ("table", ramp() * 2), ("offset", 5)):
        setattr(shift, name, value)
        function(shift, y)
        assert torch.equal(y, shift.table + shift.offset)


def test_an_autotuned_kernel(ramp):
    @bw.autotune({"each": [1, 2]}, progress=False)
    def add_one(x, each: bw.Const):
        for i in range(bw.global_id() * each, min(len(x), (bw.global_id() + 1) * each)):
            x[i] += 1

    def step(x):
        y = x * 2
        add_one.over(lambda choice: -(-y.numel() // choice["each"]))(y)
        return y

    function = compiled(step, dynamic=True)
    for n in (300, 500):
        assert torch.equal(function(ramp(n)), ramp(n) * 2 + 1)


@bw.kernel(block=32)
def softmax_rows(x, y):
    row = tiles.load(x[bw.block_idx.x], 32, -np.inf)
    powers = np.exp(row - row.max())
    tiles.store(y[bw.block_idx.x], powers / powers.sum())


def test_a_tile_kernel_with_dynamic_shapes_and_its_gradient(ramp):
    def softmax(x):
        y = torch.empty_like(x)
        softmax_rows[x.shape[0], 32](x, y)
        return y

    counter = CompileCounterWithBackend("aot_eager")
    ours = compiled(softmax, counter, dynamic=True)
    for rows, width in ((3, 5), (2, 7)):
        x = ramp(rows * width).view(rows, width).sin().requires_grad_()
        found = [(y, torch.autograd.grad(y, x, x.detach())) for y in (ours(x), x.softmax(1))]
        torch.testing.assert_close(*found)
    assert counter.frame_count == 1


def test_a_modules_buffer_gets_a_hint(ramp):
    module = torch.nn.BatchNorm1d(8)
    with pytest.raises(bw.CompileError, match="running_mean = self.running_mean"):
        apply.over(8)(lambda i: module.running_mean[i], ramp())


def test_a_launch_has_a_gradient(ramp):
    def into(x, y):
        scale.over(8)(x, 2.0, y)

    x, y = ramp().requires_grad_(), ramp()
    compiled(into)(x, y)
    for result in (y, compiled(scaled)(x)):
        assert torch.equal(result, 2 * x)
        assert torch.autograd.grad(result.sum(), x)[0].tolist() == [2] * len(x)


def test_launches_inside_an_autograd_function(ramp):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(x, 3.0)

        @staticmethod
        def backward(ctx, grad):
            return scaled(grad, 3.0)

    x = ramp().requires_grad_()
    compiled(lambda x: Triple.apply(x).square().sum())(x).backward()
    assert torch.equal(x.grad, 18 * x)


def test_a_write_that_the_graph_does_not_know_is_refused(ramp, monkeypatch):
    @bw.kernel
    def copy(x, y):
        source, target = (y, x) if SWAPPED else (x, y)
        target[0] = source[0]

    function = compiled(lambda x, y: copy[1, 1](x, y))
    for _ in range(3):
        function(ramp(), ramp())
    monkeypatch.setitem(globals(), "SWAPPED", True)
    with pytest.raises(bw.LaunchError, match=r"now writes \['x'\]"):
        function(ramp(), ramp())


def test_a_kernel_that_only_checks_is_kept(ramp):
    @bw.kernel
    def check(x):
        assert x[0] > 0, "not positive"

    def step(x):
        check[1, 1](x)
        return x + 1

    with pytest.raises(bw.KernelError, match="not positive"):
        compiled(step)(ramp())
        bw.synchronize()


def test_other_arrays_break_the_graph_and_nothing_more(ramp):
    y, counter = bw.zeros(8, np.float32), CompileCounterWithBackend("eager")

    def step(x):
        scale.over(8)(x + 1, 2.0, y)
        return x * 2

    assert torch.equal(compiled(step, counter, fullgraph=False)(ramp()), ramp() * 2)
    assert y.to_host().tolist() == (2 * ramp() + 2).tolist() and counter.frame_count == 2


def test_a_global_tensor_breaks_the_graph(ramp, monkeypatch):
    @bw.kernel
    def fetch(y):
        y[0] = TABLE[1]

    def step(x):
        TABLE.add_(1)
        fetch[1, 1](x)
        TABLE.add_(1)
        return kernels.matmul(x[None, :1], x[:1, None], epilogue=lambda total, row, column: total + TABLE[1])

    monkeypatch.setitem(globals(), "TABLE", ramp())
    assert compiled(step, fullgraph=False)(ramp()).item() == 2 * 2 + 3
    torch.compiler.reset()
    with pytest.raises(Exception, match="uses a global array"):
        compiled(step)(ramp())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "dynamic"), [("default", None), ("reduce-overhead", False), ("reduce-overhead", None)]
)
def test_inductor_and_cuda_graphs(ramp, mode, dynamic):
    function = compiled(
        lambda x, factor: scaled(scaled(x + 1, factor), 3.0) - 1, "inductor", mode=mode, dynamic=dynamic
    )
    for step in range(12):
        factor = 2.0 if dynamic is False else float(step)
        assert torch.equal(function(ramp() + step, factor), (ramp() + step + 1) * factor * 3 - 1)


def test_a_tensor_map_that_is_made_inside(ramp):
    @bw.kernel
    def extent(source, y):
        y[0] = source.shape[1] + source.box[0]

    def step(x):
        y = x.new_empty(1)
        extent[1, 1](bw.TensorMap(x.view(8, 16), (8, 16)), y)
        return y

    assert compiled(step)(ramp(128)).item() == 24


@pytest.mark.filterwarnings("error:Dynamo")
def test_vectorized_and_accelerated_functions_run_between_graphs(ramp):
    @bw.vectorize(identity=0)
    def add(a, b):
        return a + b

    @bw.accelerate
    def square(x):
        return x * x

    def step(x):
        fixed = x.detach() + 1
        return add(square(x + 1), x).sum() + add.outer(fixed, fixed).sum() + add.accumulate(fixed).sum()

    x = ramp(4).requires_grad_()
    result = compiled(step, fullgraph=False)(x)
    result.backward()
    assert result.item() == 36 + 80 + 20 and x.grad.tolist() == [3, 5, 7, 9]


def test_torch_may_be_imported_last_and_is_never_imported_for_the_user(tmp_path):
    script = """
import sys, numpy as np, bytewarp as bw
from bytewarp import kernels

@bw.kernel
def double(x):
    x[bw.global_id()] *= 2

for _ in range(3):
    double[1, 4](kernels.sort(np.ones(0, np.float32)).sum() + np.ones(4, np.float32))
assert not {"torch", "jax"} & set(sys.modules)
import torch, bytewarp.torch.eager
assert "torch._dynamo" not in sys.modules  # It takes over a second to import.
x = torch.ones(4)
torch.compile(lambda x: double[1, 4](x), fullgraph=True, backend="aot_eager")(x)
assert x.tolist() == [2] * 4 and "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


EDITED_SCRIPT = """
import sys, torch
from bytewarp import kernels
from bytewarp.torch import operator

device, is_edited = sys.argv[1], sys.argv[2] == "edited"
x = torch.tensor([3.0, 1.0, 2.0], device=device, requires_grad=True)
order = kernels.argsort if is_edited else kernels.sort

@operator("edited::twice", backward=(lambda grad_result, x: x) if is_edited else (lambda grad_result: grad_result * 2))
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

@operator("edited::convert")
def convert(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.int32 if is_edited else torch.float32, copy=True)

ours, theirs = (torch.autograd.grad(function(x), x, x + 1) for function in (torch.compile(lambda x: twice(x)), twice))
torch.testing.assert_close(ours, theirs)
for function in (lambda x: order(x) + x, lambda x: convert(x) + x):
    torch.testing.assert_close(torch.compile(function, fullgraph=True)(x.detach()), function(x.detach()))
"""


@pytest.mark.slow
def test_an_edited_script_is_not_given_the_graphs_of_its_last_run(tmp_path, target, monkeypatch):
    if target == "cpu" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler on the CPU")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Probing the processor would take half the time.
    for version in ("first", "edited"):
        subprocess.run([sys.executable, "-c", EDITED_SCRIPT, target, version], cwd=tmp_path, check=True)
