"""Kernels that call C++. With no GPU each is compiled and linked, and its stand-in for the CPU gives the result."""

import dataclasses
import pickle
import re
import runpy
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cpp
from bytewarp.lowering.backends import toolkit
from tests.jit.cpp.toolchain import needs_headers, needs_linking

pytestmark = needs_linking


class Inner(NamedTuple):
    tag: np.uint8
    weights: tuple[np.float32, np.float32, np.float32]


@dataclasses.dataclass
class Outer:
    flag: bool
    mass: np.float64
    inner: Inner
    phase: np.complex64
    count: np.int16


class Span(NamedTuple):
    data: cpp.Pointer[np.int32]
    size: np.int32


SOURCE = """
struct Inner { unsigned char tag; float weights[3]; };
struct Outer { bool flag; double mass; Inner inner; float2 phase; short count; };
struct Span { int* data; int size; };
extern "C" __device__ Outer turn(signed char by, Outer o) {
    return {!o.flag, o.mass * by, {(unsigned char)(o.inner.tag + 1),
            {o.inner.weights[2], o.inner.weights[0], o.inner.weights[1]}}, {o.phase.y, o.phase.x},
            (short)(o.count * by)};
}
extern "C" __device__ float blend(float a, const float* __restrict__ b) { return a * b[0] + b[1]; }
__device__ void fill(const Span& span, long first) { for (int i = 0; i < span.size; ++i) span.data[i] = first + i; }
__device__ double heavier(Outer* items) { items[1].count = 7; return items[0].mass + items[1].inner.weights[1]; }
namespace maths { template <int N> __device__ int times(int x) noexcept { return N * x; } }
"""
LIBRARY = cpp.Library(source=SOURCE)


def turn_in_python(by, o):
    a, b, c = o.inner.weights
    inner = Inner(o.inner.tag + 1, (c, a, b))
    return Outer(not o.flag, o.mass * by, inner, np.complex64(complex(o.phase.imag, o.phase.real)), o.count * by)


def turn(by: np.int8, o: Outer) -> Outer: ...


def blend(a: np.float32, b: cpp.ConstPointer[np.float32]) -> np.float32: ...


def declare_blend(library):
    return library.function(blend, cpu=lambda a, b: a * b[0] + b[1])


def blending(library, **options):
    function = declare_blend(library)

    @bw.kernel(**options)
    def kernel(x, out):
        out[0] = function(3, x)

    return kernel


def run(kernel, *arguments):
    """Launch one thread, and return the code for the GPU."""
    kernel[1, 1](*arguments)
    compiled = kernel.compile(*arguments)
    assert ".entry kernel" in compiled.ptx
    return compiled


def ptx_of(source):
    nvrtc = toolkit.library("nvrtc").bindings
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"library.cu", 0, [], [])
    assert not nvrtc.nvrtcCompileProgram(program, 2, [b"-rdc=true", b"-arch=compute_75"])[0]
    text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetPTX(program, text)
    return bytes(text).rstrip(b"\0")


@pytest.mark.parametrize("form", ["source", ".cu", "ptx", ".ptx", "ltoir", ".ltoir"])
def test_scalars_pointers_and_structs_cross_in_every_form(form, tmp_path):
    makers = {"ptx": ptx_of, "ltoir": lambda text: toolkit.compile_cpp(text, "library.cu", "sm_75").code}
    code = makers.get(form.strip("."), str.encode)(SOURCE)
    (path := tmp_path / f"library{form}").write_bytes(code)
    library = cpp.Library(path) if "." in form else cpp.Library(**{form: code})
    turned, blended = library.function(turn, cpu=turn_in_python), declare_blend(library)

    @bw.kernel
    def kernel(x, out):
        o = turned(-2, o=Outer(x[0] < 0, 1.25, Inner(200, (x[0], x[1], 9)), 3 + 4j, 300))
        values = o.flag, o.mass, o.inner.tag, *o.inner.weights, o.phase.real, o.phase.imag, o.count, blended(3, x)
        for index, value in enumerate(values):
            out[index] = value

    x, out = np.float32([5, 6]), np.zeros(10)
    x.flags.writeable = False
    compiled = run(kernel, x, out)
    assert out.tolist() == [1, -2.5, 201, 9, 5, 6, 4, 3, -600, 21]
    if "ptx" not in form:
        assert not re.search(r"\bcall\b|\.local", compiled.ptx), "the calls are inlined and the frames are gone"


def test_references_templates_and_pointers_within_structs():
    def fill_in_python(span, first):
        span.data[: span.size][:] = first
        for index in range(span.size):
            span.data[index] += index

    @LIBRARY.function(cpu=fill_in_python)
    def fill(span: Span, first: np.int64 = 10) -> None: ...

    @LIBRARY.function(name="maths::times<3>", cpu=lambda x: 3 * x)
    def triple(x: np.int32) -> np.int32: ...

    @bw.kernel
    def kernel(rows):
        fill(Span(rows[1], triple(1)))

    rows = np.zeros((2, 4), np.int32)
    run(kernel, rows)
    assert rows.tolist() == [[0, 0, 0, 0], [10, 11, 12, 0]] and triple(2) == 6


def test_an_array_of_structs_has_the_layout_of_cpp():
    def in_python(items):
        items[1]["count"] = 7
        return items[0]["mass"] + items[1]["inner"]["weights"][1]

    @LIBRARY.function(cpu=in_python)
    def heavier(items: cpp.Pointer[Outer]) -> np.float64: ...

    @bw.kernel
    def kernel(items, out):
        out[0] = heavier(items)

    items, out = np.zeros(2, cpp.dtype(Outer)), np.zeros(1)
    items["mass"], items["inner"]["weights"][1] = 2, (1, 0.5, 4)
    run(kernel, items, out)
    assert items.itemsize == 48 and out[0] == 2.5 and items["count"].tolist() == [0, 7]


@needs_headers
def test_small_floats_cross():
    text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\n"
    library = cpp.Library(source=text + "__device__ __nv_bfloat16 twice(__half x) { return 2 * float(x); }")

    @library.function(cpu=lambda x: 2 * np.float32(x))
    def twice(x: np.float16) -> ml_dtypes.bfloat16: ...

    @bw.kernel
    def kernel(x):
        x[0] = twice(x[0])

    run(kernel, x := np.float32([1.75]))
    assert x[0] == 3.5


@needs_headers
def test_the_cub_example(target):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "interop" / "cub_blocks.py"))
    if target == "cuda":
        example["main"]()
    ptx = example["sort_and_sum"].compile(np.zeros((1000, 512), np.float32), np.zeros(1000, np.float32)).ptx
    assert "shfl.sync" in ptx and not re.search(r"\bcall\b|\.local", ptx)


def test_a_strided_array_is_refused_when_it_runs():
    with pytest.raises(bw.KernelError, match="argument 'b' of blend.. must be contiguous"):
        whole = declare_blend(LIBRARY)
        bw.kernel(lambda x: print(whole(1, x[::2])))[1, 1](np.zeros(8, np.float32))


def test_the_disk_cache_follows_headers(tmp_path, cache):
    (tmp_path / "main.cu").write_text('#include "sub/outer.h"\n')
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "outer.h").write_text('#include "inner.h"\n')
    seen = []
    for body in ("a * b[0]", "a * b[0]", "a / b[0]"):
        (tmp_path / "sub" / "inner.h").write_text(
            f"__device__ float blend(float a, const float* b) {{ return {body}; }}"
        )
        kernel = blending(cpp.Library(tmp_path / "main.cu"))
        compiled = kernel.compile(np.ones(2, np.float32), np.ones(1, np.float32))
        seen.append((kernel.cache_info().disk_hits, "div." in compiled.ptx))
    assert seen == [(0, False), (1, False), (0, True)]


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])
def test_line_information_survives_linking(arch):
    x = np.ones(2, np.float32)
    assert "test_calls.py" in blending(LIBRARY, lineinfo=True).compile(x, x.copy(), arch=arch).ptx


def test_a_kernel_that_calls_cpp_pickles():
    kernel, out = pickle.loads(pickle.dumps(blending(LIBRARY))), np.zeros(1, np.float32)
    kernel[1, 1](np.float32([2, 1]), out)
    assert out[0] == 7


def test_only_a_pass_fuses_the_python_side():
    function = declare_blend(LIBRARY)

    @bw.kernel(passes=[])
    def kernel(x, y):
        y[0] = y[1] * y[2] + function(x[2], x)

    ptx = kernel.compile(np.ones(3, np.float32), np.ones(3)).ptx
    assert "mul.rn.f64" in ptx and "fma.rn.f64" not in ptx


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "__device__ float blend(float a, const float* b) {\n return c; }",
            r'\(2\): error: identifier "c" is undefined',
        ),
        ("__device__ float other();", 'global scope has no "blend"'),
        ("__device__ float blend(float a, const float* b);", "(?i)undefined|unresolved"),
        ("__device__ float blend(float a) { return a; }", "declared in Python with 2 parameters"),
        ("__device__ float blend(int a, const float* b) { return a; }", "'a' of blend is declared in Python as float"),
        (
            "__device__ float blend(float& a, const float* b) { return a; }",
            "'a' of blend is declared in Python as float",
        ),
        ("__device__ float blend(float a, float* b) { return a; }", r"declared in Python as const float\*"),
        ("__device__ float blend(float a, const int* b) { return a; }", "an element of the parameter 'b'"),
        ("__device__ double blend(float a, const float* b) { return a; }", "the result of blend"),
    ],
)
def test_errors_show_what_the_cpp_compiler_said(source, message):
    with pytest.raises(bw.CompileError, match=message):
        blending(cpp.Library(source=source)).compile(np.ones(2, np.float32), np.ones(1, np.float32))


def test_a_struct_with_another_layout_is_refused():
    swapped = cpp.Library(source=SOURCE.replace("int* data; int size;", "int size; int* data;"))

    @swapped.function
    def fill(span: Span, first: np.int64) -> None: ...

    with pytest.raises(bw.CompileError, match="with data at byte 0"):
        bw.kernel(lambda x: fill(Span(x, 1), 0)).compile(np.zeros(1, np.int32))


def test_misuse_is_refused():
    def vague(x: int): ...

    x, bare = np.ones(2, np.float32), LIBRARY.function(blend)
    for message, attempt in {
        "must be an array of float": lambda: blending(LIBRARY).compile(np.ones(2), x),
        "missing a required argument": lambda: bw.kernel(lambda: bare(1)).compile(),
        "must be float32, not": lambda: bw.kernel(lambda x: bare(x, x)).compile(x),
        "cannot run on the CPU": lambda: bw.kernel(lambda x: print(bare(1, x))).compile(x, arch="cpu"),
        "cannot link C": lambda: blending(LIBRARY, backend="nvptx").compile(x, x),
        "has no C.. type": lambda: LIBRARY.function(vague),
        "source=": lambda: cpp.Library(SOURCE),
        "cannot follow": lambda: cpp.Library(source="", options=["-Ifolder"]),
        "the linker reports": lambda: blending(cpp.Library(ltoir=b"not LTO-IR" * 9)).compile(x, x),
        "nvidia-nvjitlink": lambda: blending(cpp.Library(ptx=".version 99.0\n.target sm_75\n")).compile(x, x),
    }.items():
        with pytest.raises(bw.CompileError, match=message):
            attempt()


@pytest.mark.parametrize("name", toolkit.PACKAGES)
def test_a_missing_library_names_its_package(name, monkeypatch):
    from cuda import pathfinder

    def missing(name):
        raise pathfinder.DynamicLibNotFoundError(f"no {name}")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", missing)
    with pytest.raises(bw.CompileError, match=f"pip install {toolkit.PACKAGES[name]}"):
        toolkit.library.__wrapped__(name)
