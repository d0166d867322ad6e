"""Arguments whose class or memory a kernel would otherwise mistake."""

import dataclasses

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, launch, refused


class Loud(float):
    def __add__(self, other):
        return 42.0


class Metres(float): ...


@dataclasses.dataclass
class Holder:
    value: float


LOUD = Loud(1.0)


@pytest.mark.parametrize("value", [Loud(1.0), np.zeros((2, 2)).view(np.matrix), type("Odd", (int,), {"real": 3})(1)])
def test_an_argument_with_its_own_methods_is_refused(value):
    with pytest.raises(bw.LaunchError, match="would not call"):
        launch(lambda value: None, value)


def test_a_subclass_keeps_its_methods_elsewhere():
    agrees(lambda holder, metres: (holder.value + 1, LOUD + 1, metres + 1), Holder(Loud(1.0)), Metres(2.0))
    refused(lambda value: print(isinstance(value, Metres)), Metres(2.0), match="cannot tell")


def test_a_global_array_cannot_be_read_while_it_is_written_as_an_argument():
    data, other = np.zeros(4), np.zeros(4)

    @bw.kernel
    def chain(x):
        x[0] = 1
        x[1] = data[0]

    for _ in range(50):
        chain[1, 1](other)
    with pytest.raises(bw.LaunchError, match="global array"):
        chain[1, 1](data)
    launch(lambda x, out: out.fill(x[0] + data[0]), data, other)


def test_renaming_the_fields_of_an_argument_reaches_the_next_launch():
    @bw.kernel
    def first(records, out):
        out[0] = records[0]["a"]

    out = np.zeros(1)
    for records in [np.array([(1, 2)], [("a", "i4"), ("b", "i4")]) for _ in range(2)]:
        for _ in range(20):
            first[1, 1](records, out)
        assert out[0] == 1
        records.dtype.names = "b", "a"
        first[1, 1](records, out)
        assert out[0] == 2
