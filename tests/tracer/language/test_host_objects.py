"""Host objects that change between launches, and classes that change how Python treats their instances."""

import abc
import dataclasses
import operator
from collections.abc import Sequence

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, refused, same

FROZEN = "A = np.arange(4); V = A[:]; A.flags.writeable = False"
LARGE = FROZEN.replace("(4)", "(4096)")
CLASSES = """
class One:
    def get(self): return 1
class Two:
    def get(self): return 2
class Heir(One): ...
class Base(abc.ABC): ...
A, H = One(), Heir()
"""
HASHED = """
class Hashed:
    def __init__(self, size): self.size = size
    def __hash__(self): return self.size % 2
    def __eq__(self, other): return self.size == other.size
"""
ENUM = """
import enum
N = 1
class E(enum.Enum):
    A, B = 1, 2
    def __str__(self): return "x" * N
    @classmethod
    def _missing_(cls, value): return cls(N)
"""
PROTOCOL = """
import typing
@typing.runtime_checkable
class Sized(typing.Protocol):
    def size(self): ...
"""
PAIR = """
class Pair:
    def __len__(self): return 2
    def __iter__(self): yield from (3, 4)
def first(value):
    match value:
        case [a, _]: return a
    return 0
"""


@dataclasses.dataclass(frozen=True)
class Key:
    size: int


@pytest.mark.parametrize(
    ("before", "expression", "change"),
    [
        ("A = [1]; B = [1]", "A == B", "B[0] = 2"),
        ("A = [1]; B = [2]", "A < B", "B[0] = 0"),
        ("A = [1]; B = [2]", "sum(A + B)", "B[0] = 5"),
        ("A = [1]", "sum(A * 2)", "A.append(3)"),
        ("A = [1]", "len(f'{A}')", "A.append(2)"),
        ("A = ([1],); B = ([1],)", "A == B", "A[0][0] = 2"),
        ("T = {Key(1): 5, Key(2): 6}; A = Key(1)", "T[A]", "A = Key(2)"),
        ("T = {(Key(1), 0): 5, (Key(2), 0): 6}; A = Key(1)", "T[A, 0]", "A = Key(2)"),
        ("A = Key(1); B = Key(1)", "len({A, B})", "B = Key(2)"),
        ("A = {'k': Key(1)}; B = {'k': Key(1)}", "A == B", "B['k'] = Key(2)"),
        ("A = {'k': np.array(1)}", "A != {'k': 1}", "A['k'][()] = 2"),
        (FROZEN, "A[1]", "V[1] = 8"),
        (FROZEN, "A[1]", "A.flags.writeable = True; A[1] = 8; A.flags.writeable = False"),
        (LARGE, "A[1]", "V[1] = 8"),
        (LARGE, "A[-1]", "A.flags.writeable = True; A[-1] = 8; A.flags.writeable = False"),
        (LARGE + "; B = A[::-2]", "B[0]", "V[-1] = 8"),
        ("import ml_dtypes; A = np.zeros(2, ml_dtypes.bfloat16)", "float(A[1])", "A[1] = 8"),
        (CLASSES, "A.get()", "A.__class__ = Two"),
        (CLASSES + "L = [A]", "isinstance(L[0], Two)", "A.__class__ = Two"),
        (CLASSES, "H.get()", "Heir.__bases__ = (Two,)"),
        (CLASSES, "isinstance(A, Base)", "Base.register(One)"),
        (CLASSES + "U = str | Base", "isinstance(Two(), (int, U))", "Base.register(Two)"),
        (CLASSES, "issubclass(float, Base)", "Base.register(float)"),
        (PAIR, "first(Pair())", "Sequence.register(Pair)"),
        ("import typing; T = typing.Optional[int]", "isinstance(1.0, T)", "T = typing.Optional[float]"),
        ("class S(frozenset): ...\nA = S([1])", "len(A)", "A = S([1, 2])"),
        ("class S(bytes): ...\nA = S(b'a')", "len(A)", "A = S(b'ab')"),
        ("get = operator.itemgetter(0)", "get((1, 2))", "get = operator.itemgetter(1)"),
        ("get = operator.attrgetter('real')", "get(1 + 2j)", "get = operator.attrgetter('imag')"),
        (HASHED + "T = {Hashed(1): 5, Hashed(2): 6}; A = Hashed(1)", "T[A]", "A.size = 2"),
        (HASHED + "A = Hashed(1); B = Hashed(1)", "len({A, B})", "B.size = 3"),
        (ENUM, "E(7).value", "N = 2"),
        (ENUM, "len(f'{E.A}')", "N = 2"),
        ("D = np.dtype('i4, i4')", "len(D.names[0])", "D.names = ('one', 'two')"),
        ("A = np.array([(1, 2)], [('a', 'i4'), ('b', 'i4')])", "A['a'][0]", "A.dtype.names = ('b', 'a')"),
        (CLASSES, "len(type(A).__name__)", "One.__name__ = 'Renamed'"),
        (CLASSES, "len(str(One))", "One.__name__ = 'Renamed'"),
        (CLASSES + PROTOCOL, "isinstance(A, Sized)", "One.size = lambda self: 1"),
        (CLASSES + PROTOCOL, "isinstance(A, Sized)", "A.size = len"),
        ("A = {0, 8}", "next(iter(A))", "A.clear(); A.update([8, 0])"),
    ],
)
def test_a_change_reaches_the_next_launch(before, expression, change):
    scope = {"np": np, "operator": operator, "Key": Key, "abc": abc, "Sequence": Sequence}
    exec(f"{before}\ndef f(out): out[0] = {expression}", scope)
    kernel, out = bw.kernel(scope["f"]), np.zeros(1)
    old = eval(expression, scope)
    for _ in range(3):
        kernel[1, 1](out)
        assert out[0] == old
    exec(change, scope)
    for launched in (kernel, bw.kernel(scope["f"])):
        launched[1, 1](out)
        assert out[0] == eval(expression, scope) != old


@pytest.mark.parametrize(
    ("method", "expression"),
    [
        ("def __str__(self): return 'x' * {}", "len(str(E.A))"),
        ("@classmethod\n def _missing_(cls, value): return cls({})", "E(7).value"),
    ],
)
def test_an_edit_to_code_that_the_host_runs_for_a_constant_reaches_the_next_run(method, expression):
    for number in (1, 2):
        scope, out = {}, np.zeros(1)
        exec(f"import enum\nclass E(enum.Enum):\n A, B = 1, 2\n {method.format(number)}", scope)
        exec(f"def f(out): out[0] = {expression}", scope)
        bw.kernel(scope["f"])[1, 1](out)
        assert out[0] == number


def test_a_metaclass_that_tests_instances_is_refused():
    class Even(type):
        def __instancecheck__(cls, value):
            return value % 2 == 0

    even = Even("even", (), {})
    refused(lambda: print(isinstance(2, even)), match="cannot use .*Even.__instancecheck__")


def test_host_code_that_no_guard_sees_is_refused():
    wrapped, count = np.frompyfunc(lambda value: value, 1, 1), [1].count
    refused(lambda: print(wrapped(1)), match="cannot call")
    refused(lambda: print(count(1)), match="cannot call")


def test_a_data_descriptor_precedes_the_instance():
    class Doubled:
        def __get__(self, instance, owner):
            return 2 * instance.raw

        def __set__(self, instance, value):
            vars(instance).update(raw=value, size=value)

    class Box:
        size = Doubled()

    box = Box()
    box.size = 4
    assert agrees(lambda given: (box.size, given.size), box).tolist() == [8, 8]


def test_hooks_that_kernels_do_not_run_are_refused():
    class Spy:
        size = 1

        def __getattribute__(self, name):
            return 7

    class Factory(type):
        def __call__(cls):
            return 9

    class Made(metaclass=Factory):
        pass

    refused(lambda: print(Spy().size), match="__getattribute__")
    refused(lambda: print(Made()), match="Factory.__call__")


def test_dicts_compare_their_run_time_values():
    def f(n):
        mine = {"a": n, "b": 2}
        return mine == {"b": 2, "a": 1}, mine != {"a": 1, "b": 2}, mine == {"a": 1, "c": 2}, mine == {"a": 1}

    agrees(f, 1)
    agrees(f, 3)


def test_getters():
    def f(x, n):
        best = max(((0, x[0]), (1, x[1])), key=operator.itemgetter(1))
        return (*operator.itemgetter(n, 0)(x), best[0], *operator.attrgetter("dtype.itemsize", "size")(x))

    agrees(f, np.array([1.0, 5.0, 3.0]), 2)


def test_a_sequence_pattern_treats_an_array_as_python_does():
    def f(x):
        match x:
            case [first, second]:
                return (first + second,)
        return (-1,)

    agrees(f, np.array([1.0, 5.0]))
    agrees(f, np.array([1.0, 5.0, 3.0]))


def test_reductions_along_an_axis():
    x = np.arange(6.0).reshape(2, 3)
    agrees(lambda x: (x[1].sum(axis=0), np.max(x[0], -1), x.min(None)), x)
    agrees(lambda x: (x.sum(axis=0)[2], x.max(axis=1)[0]), x)


@pytest.mark.parametrize("shape", [(3, 4), (400, 400)])
def test_shifting_a_matrix_onto_itself(shape):
    def f(m):
        m[1:] = m[:-1]
        m[:, :-1] += m[:, 1:]
        m[1:, :-1] = m[:-1, 1:]

    same(f, np.arange(np.prod(shape)).reshape(shape))
