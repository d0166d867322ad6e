"""What bytewarp costs on the host: launching, compiling, loading from the disk and importing."""

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import textwrap
import time
import timeit

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine
from bench.harness.clocks import Timed

SIZE = 1024
SIDE = 64
GAIN = 2.0
BOX = 64, 64
NEW_SIZES = 1500
"""How many problems a row takes in turn: more than a cache of shapes or descriptors would hold."""
_salts = itertools.count(time.time_ns() % 10**6 * 10)
_starting = []
"""The processes, of any side, that have not yet said that they are ready."""
# With one round, the harness runs our side three times, and the main peer, which is also its own control, five.
OUR_RUNS, PEER_RUNS = 3, 5

# One text for both compilers. `salt` changes the code, so that no cache, not even the driver's, has seen it.
DIALECTS = {
    "bytewarp": {
        "setup": "import bytewarp as api; jit = api.kernel; fetch = lambda array: array.to_host()",
        "index": "api.global_id()",
        "thread": "api.thread_idx",
        "block": "api.block_idx",
        "shared": "api.shared",
        "barrier": "api.sync_threads()",
    },
    "numba": {
        "setup": "np.row_stack = np.vstack; from numba import cuda as api; jit = api.jit; "
        "fetch = lambda array: array.copy_to_host(); warnings.simplefilter('ignore')",
        "index": "api.grid(1)",
        "thread": "api.threadIdx",
        "block": "api.blockIdx",
        "shared": "api.shared.array",
        "barrier": "api.syncthreads()",
    },
}
KERNELS = {
    "vector add": """
        @jit
        def kernel(x, y, out):
            i = {index}
            if i < len(out) and i != {salt}:
                out[i] = x[i] + y[i]

        shape, launch_shape, expect = {size}, ({size} // 256, 256), np.add
    """,
    "textbook GEMM": """
        @jit
        def kernel(a, b, c):
            tile_a = {shared}((16, 16), np.float32)
            tile_b = {shared}((16, 16), np.float32)
            tx, ty = {thread}.x, {thread}.y
            row, column = {block}.y * 16 + ty, {block}.x * 16 + tx
            total = np.float32(0)
            for start in range(0, a.shape[1], 16):
                tile_a[ty, tx] = a[row, start + tx]
                tile_b[ty, tx] = b[start + ty, column]
                {barrier}
                for k in range(16):
                    total += tile_a[ty, k] * tile_b[k, tx]
                {barrier}
            if row != {salt}:
                c[row, column] = total

        shape, launch_shape, expect = ({side}, {side}), (({side} // 16, {side} // 16), (16, 16)), np.matmul
    """,
}
FIRST_LAUNCH = """
x, y = np.random.default_rng(0).random((2, *np.atleast_1d(shape)), np.float32)
arrays = [api.to_device(array) for array in (x, y, np.zeros_like(x))]
api.synchronize()

def measure():
    start = time.perf_counter()
    kernel[launch_shape](*arrays)
    api.synchronize()
    return time.perf_counter() - start, float(np.abs(fetch(arrays[2]) / expect(x, y) - 1).max())
"""


def program(dialect, kernel, salt=None, side=SIDE):
    """Return a script that defines `measure`, which times a kernel's first launch and gives its relative error."""
    words = DIALECTS[dialect] | {"size": SIZE, "side": side, "salt": salt or SIZE + next(_salts)}
    definition = textwrap.dedent(KERNELS[kernel]).format(**words)
    return f"import time, warnings\nimport numpy as np\n{words['setup']}\n{definition}{FIRST_LAUNCH}"


def in_this_process(dialect, kernel):
    def side():
        exec(program(dialect, kernel), namespace := {"__name__": "program"})
        return Timed(*namespace["measure"]())

    return side


@contextlib.contextmanager
def in_new_processes(write, count, **environment):
    """Give a side that measures in a fresh process each time. They all import and start CUDA before any measures."""
    ending = "\nprint(flush=True)\ninput()\nprint(*measure(), flush=True)\ninput()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | environment}
    started = []

    def start(count):
        processes = [subprocess.Popen([sys.executable, "-c", write() + ending], **options) for _ in range(count)]
        started.extend(processes)
        _starting.extend(processes)
        return processes

    unused = start(count)

    def side():
        process = (unused or start(1)).pop()
        while _starting:
            _starting.pop().stdout.readline()
        print(file=process.stdin, flush=True)
        return Timed(*map(float, process.stdout.readline().split()))

    try:
        yield side
    finally:
        _starting.clear()
        for process in started:
            process.kill()
        for process in started:
            process.communicate()


def is_accurate(error):
    assert error < 1e-5


def has_numba_cuda():
    return machine.gpu and machine.optional("numba.cuda") is not None


@bw.kernel
def scaled_add(x, y, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = GAIN * x[i] + y[i]


def cupy_launch(x, y, out):
    if (cupy := machine.optional("cupy")) is None:
        return None
    source = """extern "C" __global__ void scaled_add(const float *x, const float *y, float *out) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        out[i] = 2 * x[i] + y[i];
    }"""
    kernel, (x, y, out) = cupy.RawKernel(source, "scaled_add"), map(cupy.from_dlpack, (x, y, out))
    return lambda: kernel((4,), (256,), (x, y, out)) or out


def triton_kernel():
    if (triton := machine.optional("triton")) is None:
        return None
    global tl
    import triton.language as tl

    @triton.jit
    def kernel(x, y, out):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, 2 * tl.load(x + i) + tl.load(y + i))

    @triton.jit
    def masked(x, y, out, n):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(out + i, 2 * tl.load(x + i, i < n) + tl.load(y + i, i < n), i < n)

    return kernel, masked


def launch_operands(kind, size=SIZE):
    """Return three torch tensors, three arrays of a kind with the same values, and the expected result."""
    tensors = machine.random(size), machine.random(size), machine.empty(size)
    convert = {"torch tensors": lambda tensor: tensor, "own arrays": bw.to_device}.get(kind)
    arrays = tuple(map(convert or pytest.importorskip("cupy").from_dlpack, tensors))
    return tensors, arrays, GAIN * machine.wide(tensors[0]) + machine.wide(tensors[1])


def compare_launches(compare, name, ours, peers, target, **checks):
    compare("Latency", name, ours, peers, target=target, clock="host", warm=20, rounds=30, **checks)


SPELLINGS = pytest.mark.parametrize("spelling", ["[grid, block]", "over(n)"])


@pytest.mark.gpu
@SPELLINGS
@pytest.mark.parametrize("kind", ["own arrays", "torch tensors", "CuPy arrays"])
def bench_launch(compare, kind, spelling):
    tensors, (x, y, out), reference = launch_operands(kind)
    triton, (tx, ty, tout) = triton_kernel(), tensors
    peers = {
        "CuPy RawKernel": cupy_launch(*tensors),
        "Triton": triton and (lambda: triton[0][(4,)](tx, ty, tout) and tout),
    }
    if kind == "torch tensors":
        peers = dict(reversed(peers.items()))
    ours = {
        "[grid, block]": lambda: scaled_add[4, 256](x, y, out) or out,
        "over(n)": lambda: scaled_add.over(SIZE)(x, y, out) or out,
    }[spelling]
    name = f"launch with 3 {kind}" + ", by over(n)" * (spelling == "over(n)")
    target = {"own arrays": 1.0, "torch tensors": 2.0}.get(kind)
    compare_launches(compare, name, ours, peers, target, reference=reference, outputs=[out, tout])


@pytest.mark.gpu
@SPELLINGS
def bench_launch_by_keywords(compare, spelling):
    (x, y, out), _, reference = launch_operands("torch tensors")
    triton = triton_kernel()
    peers = {"Triton": triton and (lambda: triton[0][(4,)](x=x, y=y, out=out) and out)}
    ours = {
        "[grid, block]": lambda: scaled_add[4, 256](x=x, y=y, out=out) or out,
        "over(n)": lambda: scaled_add.over(SIZE)(x=x, y=y, out=out) or out,
    }[spelling]
    name = f"launch with 3 torch tensors as keywords, by {spelling}"
    compare_launches(compare, name, ours, peers, 1 / 0.6, reference=reference, outputs=[out])


@pytest.mark.gpu
@SPELLINGS
def bench_launch_of_new_sizes(compare, spelling):
    sizes = [SIZE + 257 * step for step in range(NEW_SIZES)]
    (x, y, out), _, reference = launch_operands("torch tensors", sizes[-1])
    problems = itertools.cycle([(n, x[:n], y[:n], out[:n]) for n in sizes])
    triton, result = triton_kernel(), out[:SIZE]

    def by_grid():
        n, x, y, out = next(problems)
        return scaled_add[(n + 255) // 256, 256](x, y, out) or result

    def by_over():
        n, x, y, out = next(problems)
        return scaled_add.over(n)(x, y, out) or result

    def peer():
        n, x, y, out = next(problems)
        return triton[1][((n + 255) // 256,)](x, y, out, n) and result

    name = f"launch with 3 torch tensors of a new size each time, by {spelling}"
    ours, peers = by_over if spelling == "over(n)" else by_grid, {"Triton": triton and peer}
    compare_launches(compare, name, ours, peers, 1 / 0.6, reference=reference[:SIZE], outputs=[out])


@bw.kernel
def sum_of_corners(first, second, third, out):
    one, two = bw.shared_tile(BOX, first.dtype, 128), bw.shared_tile(BOX, first.dtype, 128)
    three, arrived = bw.shared_tile(BOX, first.dtype, 128), bw.mbarrier()
    if bw.thread_idx.x == 0:
        arrived.init(1)
        bw.fence_mbarrier_init()
        arrived.arrive(expect_bytes=3 * one.nbytes)
        bw.tma.load(one, first, (0, 0), arrived)
        bw.tma.load(two, second, (0, 0), arrived)
        bw.tma.load(three, third, (0, 0), arrived)
        arrived.wait(0)
        out[0] = np.float32(one[0, 0]) + np.float32(two[0, 0]) + np.float32(three[0, 0])


@pytest.mark.gpu
@SPELLINGS
def bench_launch_with_tensor_maps(compare, spelling):
    if bw.current_device().compute_capability < (9, 0):
        pytest.skip("tensor maps need sm_90")
    attention = pytest.importorskip("torch").nn.functional.scaled_dot_product_attention
    rows, out = machine.xp.ones((3 * NEW_SIZES, *BOX), dtype=machine.xp.float16, device="cuda"), machine.empty(1)
    matrices = itertools.cycle(zip(*(part.unbind() for part in rows.chunk(3)), strict=True))
    heads = itertools.cycle(zip(*(part.unbind() for part in rows[:, None, None].chunk(3)), strict=True))

    def ours():
        q, k, v = next(matrices)
        launch = sum_of_corners.over(32) if spelling == "over(n)" else sum_of_corners[1, 32]
        return launch(bw.TensorMap(q, BOX, 128), bw.TensorMap(k, BOX, 128), bw.TensorMap(v, BOX, 128), out) or out

    def check(result):
        assert (result == (3 if result is out else 1)).all()

    name = f"make 3 tensor maps of new torch tensors and launch, by {spelling}"
    peers = {"torch's attention call": lambda: attention(*next(heads))}
    compare_launches(compare, name, ours, peers, 1.0, check=check, outputs=[out])


def bench_first_compile(compare):
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(in_new_processes(lambda: program("bytewarp", "vector add"), OUR_RUNS))
        peer = has_numba_cuda()
        peer = peer and stack.enter_context(in_new_processes(lambda: program("numba", "vector add"), PEER_RUNS))
        name, peers = "compile and launch vector add, first in the process", {"numba-cuda": peer or None}
        compare("Latency", name, ours, peers, check=is_accurate, target=1 / 0.6, clock="own", rounds=1)


@pytest.mark.parametrize(("kernel", "share"), [("vector add", 0.6), ("textbook GEMM", 0.4)])
def bench_later_compile(compare, kernel, share):
    ours, peers = in_this_process("bytewarp", kernel), {"numba-cuda": None}
    if has_numba_cuda():
        peers["numba-cuda"] = in_this_process("numba", kernel)
    name = f"compile and launch {kernel}"
    compare("Latency", name, ours, peers, check=is_accurate, target=1 / share, clock="own", rounds=2)


def bench_disk_hit(compare):
    script = program("bytewarp", "textbook GEMM", salt=SIZE)
    with in_new_processes(lambda: script, 1 + OUR_RUNS) as ours:
        ours()  # This fills the cache.
        peers = {"numba-cuda": in_this_process("numba", "textbook GEMM") if has_numba_cuda() else None}
        name = "load textbook GEMM from the disk in a new process (numba-cuda compiles it)"
        compare("Latency", name, ours, peers, check=is_accurate, target=10, clock="own", rounds=1)


def bench_import(compare):
    def importing(*modules):
        script = f"import time; start = time.perf_counter(); import {', '.join(modules)}; "
        script += "print(time.perf_counter() - start, numpy.__name__)"

        def side():
            seconds, name = subprocess.check_output([sys.executable, "-c", script], text=True).split()
            return Timed(float(seconds), name)

        return side

    def imported(name):
        assert name == "numpy"

    ours, peers = importing("numpy", "bytewarp"), {"NumPy alone": importing("numpy")}
    compare("Latency", "import NumPy and bytewarp", ours, peers, check=imported, target=1 / 1.3, clock="own", rounds=2)


@bw.kernel
def saxpy(a, x, y, out):
    i = bw.global_id()
    if i < len(out):
        out[i] = a * x[i] + y[i]


@bw.kernel
def polynomial(a, x, y, out):
    i = bw.global_id()
    if i < len(out):
        total = y[i]
        for _ in range(16):
            total = total * x[i] + a
        out[i] = total


@bw.kernel
def row_dots(a, x, y, out):
    i = bw.global_id()
    if i < len(out):
        total = a
        for k in range(x.shape[1]):  # A loop of unknown length, in which the launch must listen for Ctrl-C.
            total += x[i, k] * y[i, k]
        out[i] = total


def numba_loops():
    numba = machine.optional("numba")
    if numba is None:
        return {}

    @numba.njit(parallel=True)
    def saxpy(a, x, y, out):
        for i in numba.prange(len(out)):
            out[i] = a * x[i] + y[i]

    @numba.njit(parallel=True)
    def polynomial(a, x, y, out):
        for i in numba.prange(len(out)):
            total = y[i]
            for _ in range(16):
                total = total * x[i] + a
            out[i] = total

    @numba.njit(parallel=True)
    def row_dots(a, x, y, out):
        for i in numba.prange(len(out)):
            total = a
            for k in range(x.shape[1]):
                total += x[i, k] * y[i, k]
            out[i] = total

    return {"saxpy": saxpy, "polynomial": polynomial, "row_dots": row_dots}


@pytest.mark.parametrize("kernel", [saxpy, polynomial, row_dots], ids=lambda kernel: kernel.__name__)
def bench_cpu_loop(compare, kernel):
    a, (x, y, out) = np.float32(0.5), np.random.default_rng(0).random((3, 1 << 23), np.float32)
    if kernel is row_dots:
        x, y, out = x.reshape(-1, 64), y.reshape(-1, 64), out[: len(out) // 64]
        reference = a + (x * y).sum(axis=1)
    else:
        reference = a * x + y if kernel is saxpy else functools.reduce(lambda total, _: total * x + a, range(16), y)
    loop, cpu = numba_loops().get(kernel.__name__), bw.get_device("cpu")

    def in_a_row(launch):
        time.sleep(0.03)  # The other side's threads spin for a while after its last call, on the same cores.
        seconds = timeit.repeat(lambda: launch(a, x, y, out), number=1, repeat=12)
        return Timed(statistics.median(seconds), out)

    def ours():
        with cpu:
            return in_a_row(kernel.over(len(out)))

    def check(result):
        assert (np.abs(result - reference) <= 1e-4 * reference).all()

    peers = {"numba.njit(parallel=True)": loop and functools.partial(in_a_row, loop)}
    name = f"{kernel.__name__.replace('_', ' ')} of 2^23 float32"
    options = {"reset": lambda: out.fill(0), "target": 1 / 1.5, "clock": "own", "rounds": 3, "on_cpu": True}
    compare("CPU target", name, ours, peers, check=check, **options)


def bench_cpu_gemm(compare):
    script = program("bytewarp", "textbook GEMM", salt=SIZE, side=32)
    with bw.get_device("cpu"), contextlib.ExitStack() as stack:
        exec(script, namespace := {"__name__": "program"})
        for _ in range(
            8
        ):  # The first launches compile the kernel and trace its plan, and the simulator compiles nothing.
            namespace["measure"]()
        peer = None
        if machine.optional("numba") is not None:
            script = program("numba", "textbook GEMM", salt=SIZE, side=32)
            peer = stack.enter_context(in_new_processes(lambda: script, PEER_RUNS, NUMBA_ENABLE_CUDASIM="1"))

        def ours():
            return Timed(*namespace["measure"]())

        peers = {"Numba's simulator": peer}
        name = "textbook GEMM 32³"
        compare("CPU target", name, ours, peers, check=is_accurate, target=1000, clock="own", rounds=1, on_cpu=True)
