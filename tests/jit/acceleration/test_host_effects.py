"""What host code can see of an accelerated function's arrays, and what `strict` sees of host code."""

import ctypes
import enum
import mmap
import pickle
import sys
import types
import weakref

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import check, totals

pytestmark = pytest.mark.usefixtures("either", "eager")


@pytest.mark.parametrize(
    "address",
    [
        "y.ctypes.data",
        "y.reshape(4, 5)[0].ctypes.data",
        "y.__array_interface__['data'][0]",
        "getattr(y, '__array_interface__')['data'][0]",
        "np.lib.array_utils.byte_bounds(y[:])[0]",
        "[y].pop().ctypes.data",
        "y.ctypes.data; kept = y; y = None",
        "y.ctypes.data; kept = [y]; del y",
    ],
)
def test_an_array_lives_while_a_variable_holds_it(address):
    lines = [
        "def f(x, out):",
        "    y = x * 2 + 1",
        f"    address = {address}",
        "    others = [x - n for n in range(3)] + [np.fromiter(range(20), float) for _ in range(9)]",
        "    ctypes.memmove(out.ctypes.data, address, out.nbytes)",
        "    return others",
    ]
    exec("\n".join(lines), namespace := {"np": np, "ctypes": ctypes})
    check(namespace["f"], np.arange(20.0), np.zeros(20), strict=False)


def test_identities_and_weak_references():
    def f(x):
        y = x + 1
        first = id(y)
        z = x + 2
        distinct = first != id(z)
        w = x + 3
        view = w[1:]
        references = weakref.ref(w), weakref.ref(view)
        alive = [reference() is not None for reference in references]
        del w, view
        return distinct, alive, [reference() is None for reference in references]

    check(f, np.arange(20.0), strict=False)


def test_a_dead_variable_is_still_not_computed():
    def f(x):
        y = x * 2
        z = y + 1
        sys.getswitchinterval()
        return z

    x = np.arange(20.0)
    assert totals(bw.accelerate(f).explain(x))[3] <= x.nbytes


@pytest.mark.parametrize(
    "statements",
    [
        "x += 1; return np.fromfile(path)",
        "y = x * 2; np.ones(20).tofile(path); return y, x * 2",
        "x += 1; return twin * 2",
        "y = twin * 2; x += 1; return y, twin.sum()",
    ],
)
@pytest.mark.parametrize("raw", [False, True])
def test_a_mapped_file_is_up_to_date(statements, raw, tmp_path):
    def mapped(path):
        with path.open("r+b") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0)) if raw else np.asarray(np.memmap(path, float))

    exec(f"def f(x, twin, path): {statements}", namespace := {"np": np})
    results = []
    for n, function in enumerate([namespace["f"], bw.accelerate(namespace["f"])]):
        np.arange(20.0).tofile(path := tmp_path / str(n))
        results.append(function(mapped(path), mapped(path), str(path)))
    np.testing.assert_equal(*results)


@pytest.mark.parametrize(
    "read",
    [
        "WithMeta.by_property",
        "WithMeta.missing",
        "Plain.by_descriptor",
        "getattr(Plain, 'by_descriptor')",
        "lazy.missing",
        "special.by_property",
        "{key: 0}.popitem()[0].seen",
        "[*{key}][0].seen",
        "{**mapping}['total']",
        "dict(**mapping)['total']",
    ],
)
def test_hidden_code_sees_new_elements(read):
    x = np.zeros(20)

    def total(*_):
        return x.sum()

    members = {"by_property": property(total), "__getattr__": total}
    names = {
        "WithMeta": type("Meta", (type,), members)("WithMeta", (), {}),
        "Plain": type("Plain", (), {"by_descriptor": type("Descriptor", (), {"__get__": total})()}),
        "lazy": types.ModuleType("lazy"),
        "special": type("Special", (types.ModuleType,), members)("special"),
        "mapping": type("Mapping", (), {"keys": lambda _: ["total"], "__getitem__": total})(),
        "key": type("Key", (), {"__hash__": lambda self: hash(vars(self).setdefault("seen", total()))})(),
    }
    names["lazy"].__getattr__ = total
    exec(f"def f(x):\n    x += 1\n    return {read}", names)
    assert bw.accelerate(names["f"])(x) == 20


def test_an_import_sees_new_elements(tmp_path, monkeypatch):
    def f(x):
        x += 1
        import reads_at_import

        return reads_at_import.total

    (tmp_path / "reads_at_import.py").write_text("import sys; total = sys.shared_array.sum()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "shared_array", np.zeros(20), raising=False)
    try:
        assert bw.accelerate(f)(sys.shared_array) == 20
    finally:
        del sys.modules["reads_at_import"]


class Mode(enum.Enum):
    DOUBLE = 2


def test_plain_attributes_of_classes_and_modules_bring_nothing_back():
    def f(x):
        y = x + 1
        return y * np.pi, Mode.DOUBLE, np.ndarray.sum, Scaler.scale, Scaler.__name__

    assert "come back" not in bw.accelerate(f).explain(np.arange(20.0))


@pytest.mark.parametrize(
    "made",
    [
        "np.random.normal(size=x.shape)",
        "np.random.default_rng(0).random(20)",
        "np.hanning(20)",
        "np.array([1.0] * 20)",
        "np.linspace(0, 9, 20, dtype=int)",
        "np.ogrid[0:20,][0]",
        "np.triu_indices(7)[0][:20]",
        "np.random.rand(4, 5).T.ravel('K')",
        "pickle.loads(saved)",
        "pickle.loads(older)",
        "len(pickle.dumps([x]))",
    ],
)
def test_strict_refuses_and_explain_lists_host_work(made):
    names = {"np": np, "pickle": pickle, "saved": pickle.dumps(np.ones(20), 5)}
    names["older"] = pickle.dumps(np.ones(20), 4)
    exec(f"def f(x):\n    y = {made}\n    return x + y", names)
    explanation = bw.accelerate(names["f"]).explain(np.ones(20))
    assert "NumPy: " in explanation or "Python: " in explanation
    with pytest.raises(bw.CompileError, match="would run on the host"):
        bw.accelerate(names["f"], strict=True)(np.ones(20))


def test_strict_allows_the_host_to_hand_over_an_array_that_exists():
    table = types.MappingProxyType({"weights": np.arange(20.0)})
    check(lambda x: x * table["weights"] + np.random.default_rng(0).random(), np.ones(20))


@pytest.mark.parametrize("bounds", [(20.0,), (0.1, 7.3, 0.1), (5, -3.0, -0.3), (-0.0, 20), (np.int64(3), 30)])
def test_a_range_of_floats_has_numpys_bits(bounds):
    found, expected = bw.accelerate(lambda: np.arange(*bounds), strict=True)(), np.arange(*bounds)
    assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("index", [np.s_[:20], np.s_[-1:2:0.1], np.s_[0.1:3:20j]])
def test_a_grid_of_one_axis_has_numpys_bits(index):
    found, expected = bw.accelerate(lambda: np.mgrid[index], strict=True)(), np.mgrid[index]
    assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize("product", ["v @ a", "a @ v", "a @ a[0]", "np.dot(a, 2)", "np.dot(2.0, a[0])"])
def test_products_have_numpys_memory_order(product, dtype):
    a = np.arange(6**3).astype(dtype).reshape(6, 6, 6)
    for axes in [(2, 1, 0), (1, 0, 2)]:
        check(eval(f"lambda a, v: {product.replace('a', f'a.transpose{axes}')}"), a, a[0, 0])


def test_an_infinity_in_einsum_lands_where_numpy_puts_it():
    a, b, c = np.ones((3, 8, 8))
    a[0, 0], c[0] = np.inf, -1
    for operands in [(a, b, c), (c.T, b, a.T)]:
        check(lambda *operands: np.einsum("ij,jk,kl->il", *operands), *operands)


@pytest.mark.parametrize("expression", ["a * b", "a / b", "a**2", "a**-1", "a**3", "np.power(a, 2)", "np.fft.fft(a)"])
def test_complex_arithmetic_has_numpys_bits(expression):
    parts = [0.0, 0.1, -2.3, 1e200, np.inf, -np.inf]
    numbers = [complex(real, imaginary) for real in parts for imaginary in parts]
    function, operands = eval(f"lambda a, b: {expression}"), np.meshgrid(numbers, numbers)
    with np.errstate(all="ignore"):
        found, expected = bw.accelerate(function)(*operands), function(*operands)
    np.testing.assert_array_equal(found.view(float), expected.view(float))


class Scaler:
    gain = 3

    @bw.accelerate
    def scale(self, x, offset=0):
        """Scale an array."""
        return x * self.gain + offset

    @classmethod
    @bw.accelerate
    def by_class(cls, x):
        return x * cls.gain

    @staticmethod
    @bw.accelerate
    def double(x):
        return x * 2


def test_a_bound_method_explains_itself():
    scaler, x = Scaler(), np.ones(20)
    assert "fused" in scaler.scale.explain(x) and "fused" in Scaler.scale.explain(scaler, x)
    assert "fused" in scaler.double.explain(x)
    assert scaler.scale == scaler.scale and scaler.scale.__doc__ == "Scale an array."
    assert (pickle.loads(pickle.dumps(scaler.scale))(x) + Scaler.by_class(x) == 6).all()
    check(lambda scaler, x: scaler.scale(x + 1) + scaler.double(x) + scaler.by_class(x), scaler, x)
