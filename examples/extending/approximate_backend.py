"""A back end that builds on the default one, and trades the last bits of float32 division for speed."""

import dataclasses

import numpy as np

import bytewarp as bw
from bytewarp import extend


class Approximate:
    name = "approximate"
    target = "cuda"
    dialect = "nvptx"

    def compile(self, program):
        artifact = extend.find_backend("nvptx", "cuda").compile(program)
        return dataclasses.replace(artifact, code=artifact.code.replace(b"div.rn.f32", b"div.full.f32"))


extend.register_backend(Approximate())


@bw.kernel(backend="approximate")
def reciprocal(x):
    x[bw.thread_idx.x] = 3 / x[bw.thread_idx.x]


def main():
    x = np.arange(1, 33, dtype=np.float32)
    assert "div.full.f32" in reciprocal.compile(x, arch="sm_90").ptx
    reciprocal[1, 32](x)
    np.testing.assert_allclose(x, 3 / np.arange(1, 33), rtol=1e-6)
    print(x[:4])


if __name__ == "__main__":
    main()
