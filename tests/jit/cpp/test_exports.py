"""Functions and kernels that C++ uses. With no GPU the programs are built, and not run."""

import math
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cpp, runtime
from bytewarp.lowering.backends import toolkit
from tests.jit.cpp.test_calls import Outer, turn_in_python
from tests.jit.cpp.toolchain import needs_linking, needs_nvcc

pytestmark = needs_linking
FOLDER = Path(__file__).parents[3] / "examples" / "interop"
EXAMPLE = runpy.run_path(str(FOLDER / "exported.py"))
VECTOR = bw.argument_type("float32[::1]")


def execute(folder, *command, succeeds=True):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout if succeeds else done.stdout + done.stderr


def inputs_of(export, caller):
    """Return a C++ kernel and the exported function that it calls, for the linker."""
    theirs = toolkit.compile_cpp(export.header.replace("#pragma once", "") + caller, "caller.cu", "sm_75")
    return [theirs, toolkit.Input("ltoir", export.name, export.code)]


def simulated():
    particles = [EXAMPLE["Particle"](1.0, speed, 0) for speed in (1.0, 2.0, 3.0, 4.0)]
    for _ in range(40):
        particles = [EXAMPLE["step"](particle, (0.0, 10.0), 0.5) for particle in particles]
    return particles


def test_a_cpp_kernel_inlines_and_runs_an_exported_function(target):
    caller = re.search(r"(?s)__global__.*?\n}", (FOLDER / "call_function.cu").read_text())[0]
    inputs = inputs_of(cpp.export_function(EXAMPLE["step"]), f'extern "C" {caller}')
    ptx = toolkit.link_to_ptx(inputs, "sm_90")
    assert ".entry simulate" in ptx and not re.search(r"\bcall\b|\.local", ptx)
    if target == "cuda":
        device, particles = bw.current_device(), bw.zeros(4, cpp.dtype(EXAMPLE["Particle"]))
        function = runtime.Module(device, toolkit.link(inputs, device.arch)[0]).function("simulate", [0], 8)
        function.bind(1, 4, bw.current_stream(), 0)(particles.pointer.to_bytes(8, "little"))
        assert particles.to_host().tolist() == simulated()


@needs_nvcc
def test_a_program_built_by_nvcc_calls_an_exported_function(tmp_path, target):
    cpp.export_function(EXAMPLE["step"]).write(tmp_path)
    lto = "nvcc", f"-arch={bw.current_device().arch.replace('cpu', 'sm_90')}", "-dlto"
    link = *lto, "-dlink", "call_function.o", "step.ltoir", "-o", "device.o"
    plan = subprocess.run([*link, "--dryrun"], cwd=tmp_path, capture_output=True, text=True).stderr
    if not any(Path(folder, "lib64").exists() for folder in re.findall(r'-nvvmpath="(.*?)"', plan)):
        pytest.skip("this nvcc has no libNVVM where its linker looks for one")
    execute(tmp_path, *lto, "-dc", "-I.", FOLDER / "call_function.cu")
    execute(tmp_path, *link)
    execute(tmp_path, "nvcc", "call_function.o", "device.o", "-o", "program")
    if target == "cuda":
        lines = execute(tmp_path, tmp_path / "program").splitlines()
        assert [tuple(map(float, line.split())) for line in lines] == simulated()


def turn(by: np.int8, o: Outer) -> Outer:
    return turn_in_python(by, o)


def rotate(z: np.complex64, angle: np.float32, clockwise: bool) -> np.complex64:
    return z * np.complex64(math.cos(angle), -math.sin(angle) if clockwise else math.sin(angle))


def clamp(values: cpp.Pointer[np.int16], count: np.uint8, most: np.int16) -> bool:
    changed = False
    for index in range(count):
        changed |= values[index] > most
        values[index] = min(values[index], most)
    return changed


def test_every_kind_of_value_crosses(tmp_path):
    """A kernel calls the exported functions again, through their headers."""
    exports = [cpp.export_function(function) for function in (turn, rotate, clamp)]
    turned, rotated, clamped = (
        cpp.Library(export.write(tmp_path)[1], link=[tmp_path / f"{export.name}.ltoir"]).function(
            function, cpu=function
        )
        for export, function in zip(exports, (turn, rotate, clamp), strict=True)
    )
    assert 'extern "C" __device__ bool clamp(short* values, unsigned char count, short most);' in exports[2].header

    @bw.kernel
    def kernel(items, values, out):
        o = turned(values[0], items[0])
        z = rotated(o.phase, out[0], o.flag)
        results = o.mass, o.inner.tag, o.inner.weights[0], o.count, z.real, z.imag, clamped(values, 2, -1)
        for index, value in enumerate(results):
            out[index] = value

    items = np.array([(False, 1.5, (9, (1, 2, 3)), 1 + 2j, 100)], cpp.dtype(Outer))
    arguments = items, values, out = items, np.int16([-2, 5, 5]), np.full(7, math.pi / 2)
    kernel[1, 1](*arguments)
    np.testing.assert_allclose(out, [-3, 10, 3, -200, 1, -2, 1], atol=1e-6)
    assert values.tolist() == [-2, -1, 5]
    ptx = kernel.compile(*arguments).ptx
    assert ".entry" in ptx and not re.search(r"call.*\n?\s*(turn|rotate|clamp|bytewarp)", ptx)


def test_a_failed_check_in_an_exported_function_is_a_cuda_assertion():
    def ratio(a: np.int32, b: np.int32) -> np.int32:
        assert b > 0, "no denominator"
        return a // b

    inputs = inputs_of(cpp.export_function(ratio), "__global__ void k(int* x) { *x = ratio(x[1], x[2]); }")
    assert "__assertfail" in toolkit.link_to_ptx(inputs, "sm_90") and toolkit.link(inputs, "sm_90")


@needs_nvcc
def test_a_program_built_by_nvcc_launches_an_exported_kernel(tmp_path, target):
    for format in ("ptx", "cubin"):
        cpp.export_kernel(EXAMPLE["saxpy"], np.float32(0), VECTOR, VECTOR, format=format).write(tmp_path)
    assert (tmp_path / "saxpy.cubin").read_bytes().startswith(b"\x7fELF")
    if not any(Path(folder, "cuda.h").exists() for folder in toolkit.header_folders()):
        pytest.skip("needs CUDA's headers")
    execute(tmp_path, "nvcc", "-I.", "-c", FOLDER / "launch_kernel.cpp")
    if target == "cuda":
        execute(tmp_path, "nvcc", "launch_kernel.o", "-Xlinker", "-l:libcuda.so.1", *_driver_folder(), "-o", "program")
        program = tmp_path / "program"
        assert [execute(tmp_path, program, f"saxpy.{format}") for format in ("ptx", "cubin")] == ["1498500\n"] * 2
        assert "INVALID_VALUE" in execute(tmp_path, program, "saxpy.ptx", "-1", succeeds=False)
        failure = execute(tmp_path, program, "saxpy.ptx", "999", succeeds=False)
        assert "CUDA_ERROR_ASSERT" in failure and "exported.py" in failure and "IndexError" in failure


@needs_nvcc
def test_the_launcher_refuses_overlapping_and_oversized_arrays(tmp_path):
    @bw.kernel
    def copy(x, y):
        y[bw.global_id()] = x[bw.global_id()]

    cpp.export_kernel(copy, *[bw.argument_type("float32[:]")] * 2).write(tmp_path)
    (tmp_path / "cuda.h").write_text("""
        typedef int CUresult, CUfunction, CUstream;
        enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
        #define cuFuncSetAttribute(...) 0
        #define cuLaunchKernel(...) 0""")
    (tmp_path / "main.cpp").write_text("""
        #include <stdio.h>
        #include "copy.h"
        alignas(16) float a[64];
        int main() {
            unsigned one[] = {1, 1, 1};
            copy_parameters cases[] = {
                {a, 8, 1, a + 8, 8, 1}, {a, 8, 8, a + 4, 8, 8}, {a, 0, 1, a, 8, 1},
                {a, 9, 1, a + 8, 8, 1}, {a, 8, 4, a, 8, 4}, {a + 8, 8, -1, a + 4, 4, 1}, {a, 1 << 30, 4, a + 4, 1, 4}};
            for (auto& p : cases) printf("%d", copy_launch(0, one, one, 0, 0, &p));
        }""")
    execute(tmp_path, "g++", "-I.", "main.cpp", "-o", "program")
    assert execute(tmp_path, tmp_path / "program") == "0001111"


def test_an_exported_function_keeps_its_shared_memory_between_calls():
    def exchange(value: np.int32) -> np.int32:
        slot = bw.shared(1, np.int32)
        old, slot[0] = slot[0], value
        return old

    inputs = inputs_of(cpp.export_function(exchange), "__global__ void k(int* x) { if (*x) *x = exchange(x[1]); }")
    assert "bar.sync" not in toolkit.link_to_ptx(inputs, "sm_90")


def _driver_folder():
    """The linker does not search wherever the loader finds the driver."""
    bw.gpus()
    return [
        f"-L{Path(path).parent}" for path in re.findall(r"/\S*/libcuda\.so\S*", Path("/proc/self/maps").read_text())[:1]
    ]


def test_the_header_describes_every_parameter():
    @bw.kernel(block=(32, 4))
    def kernel(matrix, pair, default, width: bw.Const):
        tile = bw.shared(width, np.float32)
        tile[bw.thread_idx.x] = pair[0] * default
        bw.sync_threads()
        matrix[0, 0] = tile[pair[1]]

    matrix = bw.argument_type("float16[:, ::1]")
    header = cpp.export_kernel(kernel, matrix, (1.5, 2), np.float16(1), width=20_000, name="tiled").header
    fields = re.findall(r"(?m)^    (\w[\w *]+);", header.partition("tiled_parameters")[0])
    assert fields == [
        *("void* matrix", "int32_t matrix_shape_0", "int32_t matrix_shape_1", "int32_t matrix_strides_0"),
        *("double pair_0", "int pair_1", "uint16_t default_"),
    ]
    assert "p->matrix_strides_0 % 8" in header and "block[1] != 4" in header and "shared_bytes += 80000" in header


def test_what_cannot_be_exported_is_refused():
    def silent(x: np.int32):
        return x

    def chatty(x: np.int32) -> None:
        print(x)

    for message, attempt in {
        "annotate its result": lambda: cpp.export_function(silent),
        "cannot use print": lambda: cpp.export_function(chatty),
        "not a name in C": lambda: cpp.export_function(lambda: None),
        "use export_kernel": lambda: cpp.export_function(EXAMPLE["saxpy"]),
        "use export_function": lambda: cpp.export_kernel(silent),
        "safe=False": lambda: cpp.export_kernel(EXAMPLE["saxpy"].with_options(safe=True), 1.0, VECTOR, VECTOR),
        "shapes rest on": lambda: cpp.export_kernel(EXAMPLE["saxpy"].with_options(shapes={"x": "n", "y": "n"})),
        "for a GPU": lambda: cpp.export_kernel(EXAMPLE["saxpy"], 1.0, VECTOR, VECTOR, arch="cpu"),
        "'ptx' or 'cubin'": lambda: cpp.export_kernel(EXAMPLE["saxpy"], 1.0, VECTOR, VECTOR, format="exe"),
    }.items():
        with pytest.raises(bw.CompileError, match=message):
            attempt()
