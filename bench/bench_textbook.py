"""Eight textbook kernels against the same algorithms in CUDA C++, and what their bounds checks cost."""

import functools
import pathlib

import numpy as np
import pytest

import bytewarp as bw
from bench.harness import machine
from bench.textbook import with_bytewarp
from bench.textbook.problems import PROBLEMS


def side(problem, launch, arguments):
    def run():
        launch(*arguments)
        return problem.outputs

    return run


def converted(problem, convert):
    return [argument if np.isscalar(argument) else convert(argument) for argument in problem.arguments]


def ours(name, problem, boundscheck):
    kernel = bw.kernel(boundscheck=boundscheck)(getattr(with_bytewarp, name))
    return side(problem, kernel[problem.grid, problem.block], problem.arguments)


@functools.cache
def cuda_module():
    """Compiled by NVRTC with its defaults. CuPy's own route would add --ftz=true, which changes the arithmetic."""
    from cuda.core import Device, Program, ProgramOptions

    source = (pathlib.Path(__file__).parent / "textbook" / "with_cuda.cu").read_text()
    Device().set_current()
    return Program(source, "c++", ProgramOptions(arch=f"sm_{Device().arch}", std="c++17")).compile("cubin")


def through_nvrtc(name, problem):
    if not machine.gpu:
        return None
    from cuda.core import Device, LaunchConfig, launch

    kernel, shape = cuda_module().get_kernel(name), LaunchConfig(grid=problem.grid, block=problem.block)
    stream = Device().create_stream(machine.xp.cuda.current_stream())
    arguments = [*converted(problem, lambda tensor: tensor.data_ptr()), *map(np.int32, problem.extents)]
    return side(problem, functools.partial(launch, stream, shape, kernel), arguments)


def through_numba(name, problem):
    if not machine.gpu or machine.optional("numba_cuda") is None:
        return None
    cuda = machine.optional("numba.cuda")
    from bench.textbook import with_numba

    arguments = converted(problem, lambda tensor: cuda.as_cuda_array(tensor, sync=False))
    return side(problem, getattr(with_numba, name)[problem.grid, problem.block], arguments)


def through_triton(name, problem):
    if not machine.gpu or machine.optional("triton") is None:
        return None
    from bench.textbook import with_triton

    return side(problem, getattr(with_triton, name), problem.arguments) if hasattr(with_triton, name) else None


def checking(problem):
    return {"reference": problem.reference, "outputs": problem.outputs, "reset": problem.reset, "tolerance": 2e-5}


@pytest.mark.parametrize("name", PROBLEMS)
def bench_unchecked(compare, name):
    problem = PROBLEMS[name]()
    peers = {
        "CUDA C++": through_nvrtc(name, problem),
        "numba-cuda": through_numba(name, problem),
        "Triton": through_triton(name, problem),
    }
    unchecked = ours(name, problem, boundscheck=False)
    compare("Textbook kernels", problem.name, unchecked, peers, target=0.9, mean_target=1.0, **checking(problem))


@pytest.mark.parametrize("name", PROBLEMS)
def bench_default_options(compare, name):
    problem = PROBLEMS[name]()
    checked, peers = ours(name, problem, boundscheck=True), {"CUDA C++": through_nvrtc(name, problem)}
    compare("Textbook kernels, checks on", problem.name, checked, peers, mean_target=1.2, **checking(problem))


@pytest.mark.parametrize("name", PROBLEMS)
def bench_checked(compare, name):
    problem = PROBLEMS[name]()
    checked, peers = ours(name, problem, boundscheck=True), {"unchecked": ours(name, problem, boundscheck=False)}
    compare("Bounds checks", problem.name, checked, peers, mean_target=1 / 1.05, **checking(problem))
