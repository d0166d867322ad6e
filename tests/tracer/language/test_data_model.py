"""Descriptors, metaclasses, flags and reflection give Python's answer, or are refused."""

import abc
import collections
import enum
import functools
import math
import sys
import types
import typing

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, refused


class Bits(enum.IntFlag):
    LOW = 1
    HIGH = 2


def test_special_methods_may_be_decorated():
    class Odd:
        __bool__ = staticmethod(lambda: False)
        __hash__ = object.__hash__

        @classmethod
        def __len__(cls):
            return 3

        @functools.cache  # noqa: B019
        def __eq__(self, other):
            return other == 1

    agrees(lambda n: (bool(Odd()), len(Odd()), Odd() == n, Odd() != n), 1)


def test_a_descriptor_is_asked_through_the_class_and_when_it_is_callable():
    class Seven:
        def __get__(self, instance, owner):
            return 7 if instance is None else 8

    class Callable(Seven):
        def __call__(self): ...

    class Wrapper:
        def __init__(self, function):
            self.function = function

        def __call__(self, *arguments):
            return self.function(*arguments) + 1

        def __get__(self, instance, owner):
            return self if instance is None else types.MethodType(self, instance)

    class Forwarder(Wrapper):
        def __get__(self, instance, owner):
            return self.function.__get__(instance, owner)

    class Holder:
        plain, called = Seven(), Callable()
        wrapped, forwarded = Wrapper(lambda self, n: n), Forwarder(lambda self, n: n)

    agrees(lambda: (Holder.plain, Holder().plain, Holder.called, Holder().called))
    agrees(lambda n: (Holder().wrapped(n), Holder.wrapped(0, n), Holder().forwarded(n), Holder.forwarded(0, n)), 3)


def test_a_class_has_the_attributes_of_its_metaclass():
    class Meta(type):
        lent = hidden = 4
        first = property(lambda cls: 5)

        def __getattr__(cls, name):
            return len(name)

    class Made(metaclass=Meta):
        first = hidden = 1

    agrees(lambda: (getattr(Made, "lent", 0), Made.first, Made.hidden, Made.other))


def test_hasattr_and_getattr_never_deny_what_python_has():
    class Slotted:
        __slots__ = ("empty", "full")

        def __init__(self):
            self.full = 1

    items = [1]
    agrees(lambda: (hasattr(Slotted(), "empty"), hasattr(Slotted(), "full"), getattr(Slotted(), "empty", 5)))
    agrees(lambda: (hasattr(items, "__len__"), hasattr(Slotted, "mro"), hasattr(items, "shape")))
    refused(lambda x: print(getattr(x, "flags", None)), np.zeros(1), match="cannot use the attribute 'flags'")


def test_flags_combine_as_flags():
    class Plain(enum.Flag):
        LOW = 1
        HIGH = 2

    agrees(lambda n: (int(~Bits.LOW), int(~(Bits.LOW | Bits.HIGH)), n & ~Bits.LOW, (~Plain.LOW).value), 7)
    refused(lambda n: print(int(~Bits(n))), 1, match="`~` needs a flag that is known at compile time")
    fails(lambda n: print(int(Bits(n))), 3, match="3 is no single member of Bits")


def test_an_enum_is_asked_for_a_missing_value():
    class Level(enum.Enum):
        LOW = 0
        OTHER = 1

        @classmethod
        def _missing_(cls, value):
            return cls.OTHER if value > 0 else None

    agrees(lambda n: (Level(n).value,), 9)
    fails(lambda n: print(Level(n).value), -1, match="-1 is not a valid Level")


def test_corners_of_the_standard_library():
    Item = typing.TypeVar("Item")

    class Box(typing.Generic[Item]):
        def __init__(self, item):
            self.item = item

        def __index__(self):
            return self.item

    agrees(lambda n: (Box[int](n).item, int(Box(n)), float(Box(n)), sys.float_info.epsilon), 3)
    agrees(lambda x: (2 in x, 9 in x, isinstance(enumerate(x), enumerate)), np.arange(6).reshape(2, 3))
    fails(lambda x: print(functools.reduce(max, x[:0])), np.zeros(1), match="TypeError: reduce.. of nothing")


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Blank: ...


ORDERED = collections.OrderedDict(a=1)
KERNEL = bw.kernel(lambda: None)
VECTORISED = np.vectorize(abs)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: Shape().area(), "Shape is an abstract class"),
        (lambda x: setattr(Blank(), "__class__", Shape), "cannot assign to an object's __class__"),
        (lambda x: print(bool(Blank().__dict__)), "cannot use the attribute '__dict__'"),
        (lambda x: print(ORDERED["a"]), "convert it on the host to a plain dict"),
        (lambda x: print(VECTORISED(x[0])), "remove its decorator"),
        (lambda x: print(int(x[0], 2)), "takes a base only with a string"),
        (lambda x: print(round(x[0], x[0])), "must be an integer"),
        (lambda x: print(math.sqrt(x)), "this function needs a number"),
        (lambda x: print(sqrt(x[0])), "did you mean `math.sqrt`"),  # noqa: F821
        (lambda x: print(x[bw.thread_idx]), r"thread_idx \(whose numbers are .x"),
        (lambda x: print(bw.zeros(3)[0]), r"bw.zeros\(\) runs only on the host"),
        (lambda x: KERNEL[1, 1](), "cannot launch a kernel"),
        (lambda x: KERNEL.over(1)(), "cannot launch a kernel"),
        (lambda x: {1}.add(2), "cannot change a set"),
        (lambda x: print(x.reshape(1, copy=True)[0]), r"in a kernel, reshape\(\) got an unexpected keyword"),
        (lambda x: print(x.reshape(1, order="F")[0]), "order of an array.s elements is always"),
    ],
)
def test_a_refusal_names_its_cause(function, message):
    refused(function, np.zeros(1), match=message)
