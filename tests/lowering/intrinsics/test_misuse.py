"""A wrong dtype, address space, option or architecture is a compile error at the user's line."""

import numpy as np
import pytest

import bytewarp as bw

MISUSES = [
    (lambda x, n: bw.shared(n, np.float32), "Const.*dynamic_shared"),
    (lambda x, n: bw.shared(-1, np.float32), "at least 0"),
    (lambda x, n: bw.shared(2.5, np.float32), "must be an integer"),
    (lambda x, n: bw.shared(4, np.float32, alignment=3), "alignment cannot be 3"),
    (lambda x, n: bw.local(1 << 20, np.float64), "cannot hold"),
    (lambda x, n: bw.dynamic_shared(np.float64, offset=4), "multiple of 8"),
    (lambda x, n: bw.constant(x), "global NumPy array"),
    (lambda x, n: bw.global_id(3), "axis cannot be 3"),
    (lambda x, n: bw.load(x, 0, 0), "at least 1"),
    (lambda x, n: bw.load(x, 0, 4, "soon"), "cache hint cannot be 'soon'"),
    (lambda x, n: bw.load(bw.shared(4, np.int32), 0, 4, "l2"), "global memory, not in shared"),
    (lambda x, n: bw.store(x, 0, ()), "at least one"),
    (lambda x, n: bw.prefetch(bw.local(4, np.int32), 0), "global memory, not in local"),
    (lambda x, n: bw.atomic.xor(x, 0, 1), "cannot work on float32"),
    (lambda x, n: bw.atomic.add(bw.shared(4, np.int8), 0, 1), "16 bits or more"),
    (lambda x, n: bw.atomic.add(bw.local(4, np.int32), 0, 1), "not local memory"),
    (lambda x, n: bw.atomic.add(n, 0, 1), "array"),
    (lambda x, n: bw.atomic.load(x, 0, "release"), "order cannot be 'release'"),
    (lambda x, n: bw.atomic.add(x, 0, 1, scope="warp"), "scope cannot be 'warp'"),
    (lambda x, n: bw.atomic.add(x, 0, 1, scope="cluster"), "needs sm_90, compiling for sm_80"),
    (lambda x, n: bw.cluster.sync(), "needs sm_90, compiling for sm_80"),
    (lambda x, n: bw.cluster.map(x, 0), "shared memory, not in global"),
    (lambda x, n: bw.sync_threads(16), "from 0 to 15, not 16"),
    (lambda x, n: bw.sync_threads(1, 48), "multiple of 32"),
    (lambda x, n: bw.warp.shuffle(n, 0, width=3), "width cannot be 3"),
    (lambda x, n: bw.warp.shuffle(n, 0.5), "the lane"),
    (lambda x, n: bw.warp.ballot(n, 0), "empty"),
    (lambda x, n: bw.warp.redux(x[0], "add"), "int32 or a uint32"),
    (lambda x, n: bw.warp.Group(12), "size of a group"),
    (lambda x, n: bw.fast.exp(np.float64(n)), "float32"),
    (lambda x, n: bw.packed.add((x[0], x[1]), (1, 2)), "float16"),
    (lambda x, n: bw.bits.popcount(x[0]), "needs an integer"),
    (lambda x, n: bw.inline_ptx("mov.b32 $0, $1;", np.int32, n), "give it a type"),
    (lambda x, n: bw.inline_ptx("mov.b32 $0, $2;", np.int32, x[0]), r"names \$2"),
    (lambda x, n: bw.inline_ptx("fence.proxy.async;", sm=90, ptx=80), "needs sm_90"),
]


@pytest.mark.parametrize(("misuse", "message"), MISUSES, ids=[message for _, message in MISUSES])
def test_misuse(misuse, message):
    @bw.kernel
    def kernel(x, n):
        misuse(x, n)

    with pytest.raises(bw.CompileError, match=f"(?s){message}") as caught:
        kernel.compile(np.zeros(8, np.float32), 4, arch="sm_80")
    line = caught.value.location.visible()[0]
    assert (line.file, line.line) == (__file__, misuse.__code__.co_firstlineno)
