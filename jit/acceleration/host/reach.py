"""Which arrays a step on the host can reach. Where there is no telling, it can reach them all."""

from __future__ import annotations

import builtins
import enum
import functools
import inspect
import itertools
import logging
import math
import operator
import os
import sys
import sysconfig
import time
import types
import typing
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.host import plain
from bytewarp.acceleration.host.steps import formatted
from bytewarp.acceleration.method import AcceleratedMethod
from bytewarp.acceleration.operations.registry import FUNCTIONS, NUMBERS, is_scipy, scipy_handler
from bytewarp.core.replay.cache import IMMUTABLE
from bytewarp.tracer.decode.program import IN_PLACE

ATOMS = IMMUTABLE | {np.errstate}
_HASHED = frozenset({dict, set, frozenset})
CONTAINERS = _HASHED | {tuple, list}
TRANSPARENT = ATOMS | CONTAINERS | {np.ndarray, slice, type(np.empty(0).flags)}
"""The types whose attributes run no code of the user's."""
_NATIVE_DESCRIPTORS = (
    type(None), types.GetSetDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)  # fmt: skip
"""What `descriptor` can return for an attribute that runs no Python code."""
_MAX_ITEMS = 4096


def _identities(module: ModuleType | type, names: str) -> frozenset[int]:
    return frozenset(id(getattr(module, name)) for name in names.split())


_BLIND = _identities(builtins, "len isinstance issubclass callable enumerate zip reversed iter getattr hasattr")
_BLIND_ON_ANYTHING = _identities(builtins, "type id slice super") | {id(functools.partial), id(typing.cast)}
_BLIND_METHODS: dict[type, set[str]] = {
    list: {"append", "copy", "clear", "reverse"},
    dict: {"items", "keys", "values", "copy", "clear"},
}
_KEYED_METHODS: dict[type, set[str]] = {list: {"insert", "pop"}, dict: {"get", "pop", "setdefault"}}
SHOWING = _identities(builtins, "bool complex float format int range repr str") | {
    id(formatted),
    id(operator.truth),
}
"""Functions that only read their arguments, and that no kernel could stand in for."""
READING = (
    _identities(builtins, "abs all any dict divmod list max min pow round set sorted sum tuple")
    | _identities(operator, "not_ contains index getitem")
    | {id(value) for value in vars(math).values() if callable(value)}
)
"""Other functions that only read their arguments."""
OUTWARD = _identities(time, "time perf_counter monotonic process_time sleep") | {id(print)}
"""Functions that touch no array but their arguments, and whose calls can be told apart."""
_LOG_LEVELS = "debug info warning error critical log"
_LOGGING = _identities(logging, f"{_LOG_LEVELS} getLogger") | _identities(logging.Logger, f"{_LOG_LEVELS} isEnabledFor")
_OPERATORS = {name: f"`{symbol}`" for name, symbol in (plain.BINARY | IN_PLACE).items()} | {
    "getitem": "subscript",
    "setitem": "assignment to a subscript",
    "truth": "test of truth",
    "contains": "`in`",
}
_ARRAY_LIBRARIES = frozenset({"scipy", "torch", "jax", "cupy", "numba"})
"""Their Python only checks arguments for compiled code."""
_COMBINATORS = itertools.product, itertools.combinations, itertools.permutations
"""They read their arguments at once."""
_QUIET: list[Any] = [[], (), {}, {}.items(), {}.values(), set(), "", "é", range(0), range(2**64), reversed([])]
_QUIET_ITERATORS = frozenset(type(iter(example)) for example in _QUIET) | {*_COMBINATORS, np.ndindex}
_ARRAY_ITERATOR = type(iter(np.empty(1)))
_NUMPY_IN_PYTHON = (
    "diff outer vstack hstack dstack column_stack append tril triu split array_split "
    "hsplit vsplit dsplit average cov cross gradient kron nan_to_num sinc take_along_axis put_along_axis "
    "indices fromfunction linalg.multi_dot trapezoid corrcoef meshgrid angle isposinf isneginf allclose array_equal "
    "fft.fft2 fft.ifft2 fft.fftn fft.ifftn fft.rfft2 fft.irfft2 fft.rfftn fft.irfftn fft.fftshift fft.ifftshift"
)
FOLLOWED = {
    id(function): getattr(function, "__wrapped__", function)
    for function in (operator.attrgetter(name)(np) for name in _NUMPY_IN_PYTHON.split())
}
"""NumPy's functions whose own Python is accelerated, as a helper's is."""
_FOLLOWED_HELPERS = frozenset(
    "<listcomp> <genexpr> _raw_fftnd _cook_nd_args _arrays_for_stack_dispatcher _make_along_axis_idx "
    "_weights_are_valid _assert_2d _multi_dot _multi_dot_three _multi_dot_matrix_chain_order".split()
)
_NUMPY_READERS = (
    "sort argsort partition argpartition lexsort unique isin median percentile quantile nanmedian nanpercentile "
    "nanquantile searchsorted digitize interp bincount histogram histogram2d histogramdd polyfit delete insert pad "
    "repeat tile roll take dot convolve correlate corrcoef sum mean std var min max cumsum cumprod nanmean nanstd "
    "nanvar nanmin nanmax diff outer vstack hstack cross average cov kron gradient unravel_index linalg.solve "
    "linalg.inv linalg.pinv linalg.det linalg.slogdet linalg.cholesky linalg.qr linalg.svd linalg.eig linalg.eigh "
    "linalg.eigvals linalg.eigvalsh linalg.lstsq linalg.norm linalg.matrix_power linalg.matrix_rank linalg.cond"
)
_READERS = frozenset(id(operator.attrgetter(name)(np)) for name in _NUMPY_READERS.split())
"""NumPy's functions that write no argument, unless a parameter in `_WRITING` says so."""
_WRITING = frozenset({"out", "output", "overwrite_input", "overwrite_x"})
_PURE_NAMES = "dtype finfo iinfo errstate indices hanning hamming blackman fft.fftfreq fft.rfftfreq"
_PURE = frozenset(id(operator.attrgetter(name)(np)) for name in _PURE_NAMES.split()) | READING
DISPATCHER = type(np.sum)
"""The class of most of NumPy's functions on arrays."""
ADDRESSES = frozenset({"ctypes", "data", "__array_interface__", "__array_struct__"})
"""The attributes of an array through which other code can reach its memory."""
GRIDS = frozenset({type(np.mgrid), type(np.ogrid)})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep, "<frozen"
_INSTALLED = frozenset({"site-packages", "dist-packages"})
"""An environment may see several such folders: its own, the system's and the user's."""


def arrays_in(values: Iterable[Any]) -> list[Array] | None:
    """Return the arrays among plain data, or None if any of it could run code of its own."""
    arrays, pending = [], list(values)
    for value in pending:
        kind = type(value)
        if kind in ATOMS:
            continue
        if kind is np.ndarray and not value.dtype.hasobject:
            arrays.append(value)
        elif kind is slice:
            pending += value.start, value.stop, value.step
        elif kind in CONTAINERS and len(pending) + len(value) < _MAX_ITEMS:
            pending += [*value, *value.values()] if kind is dict else value
        elif kind not in (tuple, list) or not NUMBERS.issuperset(map(type, value)):
            return None
    return arrays


def blame(callee: Any, values: Sequence[Any]) -> str:
    """Say why a call may use any array: for an argument that is not plain data, or else for its own code."""
    name = name_of(callee)
    opaque = [value for value in values if arrays_in([value]) is None]
    if opaque and (is_numpy(callee) or package_of(callee) in ("builtins", "_operator") or callee is formatted):
        kind = type(opaque[0])
        return f"{name} is given a {kind.__name__}, whose {'items' if kind in CONTAINERS else 'code'} may use any array"
    return f"{name} may use any array"


def largest_array(values: Iterable[Any]) -> int:
    """Return the size of the largest array among some values, or within the plain containers among them."""
    pending = list(values)
    for value in pending:
        if type(value) in CONTAINERS and len(pending) + len(value) < _MAX_ITEMS:
            pending += value.values() if type(value) is dict else value
    return max((value.size for value in pending if isinstance(value, np.ndarray)), default=0)


def read_by_iterating(value: Any) -> list[Array] | None:
    """Return the arrays whose elements come out of an iterable or iterator, or None if it could run any code."""
    kind = type(value)
    if kind in _QUIET_ITERATORS or kind in CONTAINERS or kind in ATOMS or kind.__name__.startswith("dict_"):
        return []
    if kind is np.ndarray:
        return [value] if value.ndim == 1 else []
    if kind in (enumerate, zip, reversed, _ARRAY_ITERATOR):
        found = [read_by_iterating(part) for part in value.__reduce__()[1]]
        return None if any(part is None for part in found) else [array for part in found for array in part or ()]
    return [] if isinstance(value, tuple) and kind.__iter__ is tuple.__iter__ else None


def is_blind(callee: Any, values: Sequence[Any]) -> bool:
    """Say whether a call reads no element of an array, and runs no code that might."""
    key, kind = id(callee), type(callee)
    if key in _BLIND:
        if callee in (iter, enumerate, zip) and None not in map(read_by_iterating, values):
            return callee is not iter or len(values) == 1
        return TRANSPARENT.issuperset(map(type, values)) or (callee is isinstance and type(values[-1]) is type)
    if key in _BLIND_ON_ANYTHING:
        return callee is not type or len(values) == 1
    if kind is type and callee in (list, tuple, *_COMBINATORS):
        return all(read_by_iterating(value) == [] for value in values)
    if kind is type:
        return hasattr(callee, "_make") and str(getattr(callee.__new__, "__globals__", {}).get("__name__")).startswith(
            "namedtuple_"
        )
    if callee is object.__setattr__:
        return len(values) == 3 and descriptor(type(values[0]), values[1]) is None
    if kind is not BuiltinFunctionType:
        return False
    holder, name = type(callee.__self__), callee.__name__
    return name in _BLIND_METHODS.get(holder, ()) or (
        name in _KEYED_METHODS.get(holder, ()) and arrays_in(values[:1]) == []
    )


def ignores_items(callee: Any, values: Sequence[Any]) -> bool:
    """Say whether a call tests a plain container without going through what it holds."""
    if len(values) == 1:
        return type(values[0]) in CONTAINERS and (callee is operator.truth or callee is operator.not_ or callee is bool)
    return (
        callee is operator.contains and len(values) == 2 and type(values[0]) in _HASHED and arrays_in(values[1:]) == []
    )


@functools.cache
def _harmless_positions(function: Any) -> int:
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:  # Older versions of NumPy give no signature for some.
        return 1
    return next((position for position, name in enumerate(names) if name in _WRITING), len(names))


def only_reads(callee: Any, arguments: Sequence[Any], keywords: Iterable[str]) -> bool:
    """Say whether a library's function is known to write no argument, so that the device's copies last."""
    known = id(callee) in _READERS or scipy_handler(callee) is not None
    return known and len(arguments) <= _harmless_positions(callee) and _WRITING.isdisjoint(keywords)


def is_logging(callee: Any) -> bool:
    """Say whether a call writes to a log, for which it reads only its arguments."""
    return id(callee.__func__ if type(callee) is types.MethodType else callee) in _LOGGING


def is_numpy(callee: Any) -> bool:
    """Say whether a callable is NumPy's own, or a function of SciPy. Given plain data, it reaches nothing else."""
    if is_scipy(callee):
        return True
    if type(callee) is np.ufunc:
        return any("O" not in loop for loop in callee.types)
    owner = getattr(callee, "__self__", None) if type(callee).__name__.endswith("method") else None
    if owner is not None and not isinstance(owner, ModuleType):
        return is_numpy(owner) if type(owner) is np.ufunc else type(owner) in ATOMS or _is_generator(owner)
    known = isinstance(callee, (type, FunctionType, BuiltinFunctionType, DISPATCHER, type(np.random.default_rng)))
    return known and str(getattr(callee, "__module__", "")).partition(".")[0] == "numpy"


def is_pure(callee: Any) -> bool:
    """Say whether something that NumPy does on the host depends on its arguments alone, and changes only those."""
    if id(callee) in _PURE or id(callee) in FUNCTIONS or type(callee) is np.ufunc:
        return True
    if isinstance(callee, type):
        return callee in ATOMS
    name, owner = name_of(callee), getattr(callee, "__self__", None)
    if type(callee) is DISPATCHER or type(owner) is np.ndarray or type(owner) in ATOMS:
        return not name.startswith(("save", "dump", "tofile"))
    return owner is operator.add.__self__ or name.startswith("normalize_axis")  # type: ignore[attr-defined]


def is_random(callee: Any) -> bool:
    """Say whether a callable draws NumPy's random numbers."""
    return _is_generator(getattr(callee, "__self__", None))


def name_of(callee: Any) -> str:
    """Return what the user would call a function."""
    if callee is formatted:
        return "formatting a string"
    if type(callee) is functools.partial:
        return name_of(callee.func)
    if type(callee) is BuiltinFunctionType and callee.__module__ == "_operator":
        return _OPERATORS.get(callee.__name__, callee.__name__)
    return str(getattr(callee, "__name__", type(callee).__name__)).removeprefix("function ")  # As f2py has it.


def _is_generator(value: Any) -> bool:
    return "numpy.random" in sys.modules and type(value) in (np.random.Generator, np.random.RandomState)


@functools.lru_cache(maxsize=4096)
def _is_library(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) or not _INSTALLED.isdisjoint(filename.split(os.sep))


def package_of(value: Any) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    return str(name).partition(".")[0].replace("cupyx", "cupy")


def undecorated(function: FunctionType) -> FunctionType:
    """See through `accelerate`. `functools.wraps` copies the mark to other wrappers, whose code then differs."""
    code, plain = vars(function).get("_bw_plain", (None, None))
    return plain if code is function.__code__ else function


def is_users(value: Any, package: str) -> bool:
    """Say whether a function, class or module is the user's own: one that is not installed, or any of `package`."""
    own = package_of(value)
    if own in ("numpy", "bytewarp"):
        return False
    if own == package or own in _ARRAY_LIBRARIES:
        return own == package
    if type(value) is FunctionType:
        return not _is_library(value.__code__.co_filename)
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    return not _is_library(getattr(module, "__dict__", {}).get("__file__") or "<frozen>")


def is_followed(function: FunctionType, package: str) -> bool:
    """Say whether a function's steps may be accelerated. Those of the standard and the array libraries are not."""
    own = package_of(function)
    if own in ("numpy", "bytewarp"):
        return function.__name__ in _FOLLOWED_HELPERS
    return is_users(function, package) or (own not in sys.stdlib_module_names and own not in _ARRAY_LIBRARIES)


@functools.lru_cache(maxsize=256)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Return the globals, attributes and keywords that some code uses."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names |= names_in(constant)
        elif type(constant) is tuple:
            names.update(item for item in constant if type(item) is str)
    return frozenset(names)


def captured_by(function: FunctionType) -> list[Any]:
    """Return the values of the globals and the closure variables that a function may use."""
    found = [function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__]
    return found + [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)]


def computes_attribute(owner: ModuleType | type, name: str) -> bool:
    """Say whether reading an attribute of a module or a class may run Python code."""
    kind = type(owner)
    if kind is ModuleType:
        return name not in vars(owner) and "__getattr__" in vars(owner) and not hasattr(kind, name)
    if isinstance(owner, enum.EnumType) and name in owner.__members__:
        return False
    if type(kind.__getattribute__) is FunctionType or not isinstance(descriptor(kind, name), _NATIVE_DESCRIPTORS):
        return True
    holders = *(owner.__mro__ if isinstance(owner, type) else [owner]), *kind.__mro__
    if not any(name in vars(holder) for holder in holders):
        return hasattr(kind, "__getattr__") or "__getattr__" in vars(owner)
    return isinstance(owner, type) and not isinstance(descriptor(owner, name), (property, *_NATIVE_DESCRIPTORS))


def descriptor(kind: type, name: str) -> Any:
    """Return the class attribute whose code runs when an instance's attribute is used, or None."""
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    passive = (FunctionType, MemberDescriptorType, staticmethod, classmethod, AcceleratedMethod)
    if (
        isinstance(found, classmethod)
        and not isinstance(found.__func__, passive)
        and hasattr(found.__func__, "__get__")
    ):
        return found  # Before Python 3.13, it runs the descriptor that it wraps.
    if not hasattr(type(found), "__get__") or isinstance(found, passive) or type(found).__name__ == "_tuplegetter":
        return None
    return found
