"""Markers for the tests that need NVIDIA's compilers."""

import shutil
from pathlib import Path

import pytest

import bytewarp as bw
from bytewarp.lowering.backends import toolkit


def needs(*libraries):
    try:
        for name in libraries:
            toolkit.library(name)
    except bw.CompileError as error:
        return pytest.mark.skip(reason=error.cause)
    return pytest.mark.skipif(False, reason="")


def has_header(name):
    return needs("nvrtc").name != "skip" and any(Path(folder, name).exists() for folder in toolkit.header_folders())


needs_linking = needs(*toolkit.PACKAGES)
needs_headers = pytest.mark.skipif(
    not has_header("cub") or not has_header("cuda_fp16.h"), reason="needs CUDA's headers"
)
needs_nvcc = pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("g++")), reason="needs nvcc and g++")
