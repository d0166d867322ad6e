"""The exported launcher's overlap check, against NumPy's."""

import itertools
import shutil
import subprocess

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import cpp


@pytest.mark.cpu
@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_views_overlap_exactly_when_they_share_a_byte(tmp_path):
    @bw.kernel
    def copy(x, y):
        y[0] = x[0]

    cpp.export_kernel(copy, *[bw.argument_type("float32[:]")] * 2).write(tmp_path)
    base = np.zeros((12, 12), np.float32)
    cuts = [np.s_[:5], np.s_[5:], np.s_[::2], np.s_[1::2], np.s_[::-3], np.s_[4:4]]
    views = [base[cut] for cut in itertools.product(cuts, cuts)] + [base.T[2:3], base.ravel()[3::7][None]]
    spans = []
    for view in views:
        span = f"bytewarp_element((void*){view.ctypes.data}, 4)"
        for extent, stride in zip(view.shape, view.strides, strict=True):
            span = f"bytewarp_repeat({span}, {extent}, {stride})"
        spans.append(span)
    (tmp_path / "cuda.h").write_text("""
        typedef int CUresult, CUfunction, CUstream;
        enum { CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE };
        #define cuFuncSetAttribute(...) 0
        #define cuLaunchKernel(...) 0""")
    (tmp_path / "main.c").write_text(f"""
        #include <stdio.h>
        #include "copy.h"
        int main() {{
            bytewarp_span spans[] = {{{", ".join(spans)}}};
            for (int i = 0; i < {len(spans)}; i++)
                for (int j = 0; j < {len(spans)}; j++) printf("%d", bytewarp_overlap(spans[i], spans[j]));
        }}""")
    subprocess.run(["gcc", "-I.", "main.c", "-o", "program"], cwd=tmp_path, check=True)
    answers = subprocess.check_output([tmp_path / "program"], text=True)
    assert answers == "".join(str(int(np.shares_memory(*pair))) for pair in itertools.product(views, views))
