"""What a repeated launch must notice about an argument whose type stays the same."""

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.runtime.memory.allocation import Borrowed
from bytewarp.runtime.memory.array import DeviceArray
from bytewarp.runtime.memory.view import View


class Scaled(float):
    scale = 3


@pytest.mark.parametrize("kind", ["closure", "number"])
def test_an_attribute_that_stays_on_the_host_is_never_denied(kind):
    @bw.kernel
    def read(out, value):
        out[0] = getattr(value, "scale", 1)

    def closure(offset):
        return lambda x: x + offset

    plain, special = (closure(1), closure(1)) if kind == "closure" else (2.0, Scaled(2))
    special.scale = 3
    out = bw.zeros(1)
    for _ in range(4):
        read[1, 1](out, plain)
    assert out[0] == 1
    with pytest.raises(bw.CompileError, match="cannot tell whether .* 'scale'"):
        read[1, 1](out, special)


def test_a_view_follows_its_library_to_another_stream():
    @bw.kernel
    def bump(x):
        x[0] += 1

    base, streams = bw.zeros(1), [bw.Stream()]
    bw.synchronize()
    memory = Borrowed(base, streams[0], streams[0], lambda device: streams[-1])
    view = DeviceArray.of(View(memory, base.pointer, (1,), (8,), np.dtype(float), False))
    for _ in range(3):
        for _ in range(4):
            bump[1, 1](view)
            assert memory.owner_stream is streams[-1]
        streams.append(bw.Stream())
    assert view[0] == 12
