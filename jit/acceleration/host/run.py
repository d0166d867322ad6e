"""One call of an accelerated function: for each step, whether kernels do it, and what the host needs first if not."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

import bytewarp.acceleration.operations  # noqa: F401
from bytewarp.acceleration.arrays.buffers import Array
from bytewarp.acceleration.arrays.engine import Engine
from bytewarp.acceleration.arrays.nodes import Unsupported
from bytewarp.acceleration.cost_model import Account, CostModel
from bytewarp.acceleration.host import reach
from bytewarp.acceleration.host.generators import Generators
from bytewarp.acceleration.host.launches import KernelLaunches
from bytewarp.acceleration.host.loop_replay import LoopReplay
from bytewarp.acceleration.host.operands import LateNumber, reduced_whole
from bytewarp.acceleration.host.reach import ATOMS, CONTAINERS
from bytewarp.acceleration.host.results import largest_new_array
from bytewarp.acceleration.host.translate import Translation, has_few_iterations, translation_of
from bytewarp.acceleration.loops.inputs import ranges_of
from bytewarp.acceleration.loops.launch import ShortLoop, UnfitLoop, run_loop
from bytewarp.acceleration.loops.nest import Nest
from bytewarp.acceleration.loops.trial import Trial
from bytewarp.acceleration.method import AcceleratedMethod
from bytewarp.acceleration.operations.compounds import grid
from bytewarp.acceleration.operations.elementwise import handler_for_scipy
from bytewarp.acceleration.operations.indexing import element_index, is_view
from bytewarp.acceleration.operations.registry import FUNCTIONS, HOST, METHODS, Handler, are_few, scipy_handler
from bytewarp.acceleration.operations.segments import CSR_METADATA, csr_product, is_csr
from bytewarp.acceleration.report import CallSite
from bytewarp.acceleration.vectorize import Vectorized, handler_for
from bytewarp.core.replay import abort_recording
from bytewarp.errors import CompileError

Function = Callable[..., Any]
_RANGE_ITERATOR = type(iter(range(0)))
_UNJUDGED_CALLS = 64
_MAX_IDLE_CALLS = 16
_SHORT_PATIENCE = 0.1
_OFFER_INSTRUCTIONS = 200
"""The cost of a loop's analysis, in followed instructions."""


def must_report_errors(strict: bool) -> bool:
    """Say whether a division by zero or an overflow would raise, or without `strict` would always give a warning."""
    actions = ("error",) if strict else ("error", "always")
    if not {"ignore", "warn"}.issuperset(modes := np.geterr().values()):
        return True
    for action, message, category, module, _ in warnings.filters if "warn" in modes else ():
        if issubclass(RuntimeWarning, category) and (action in actions or (message is None and module is None)):
            return action in actions
    return False


class Run:
    """The hooks of one call. Each takes a step's site, function and arguments, and returns the function to call."""

    def __init__(self, engine: Engine, package: str, strict: bool) -> None:
        self.engine, self.report = engine, engine.report
        self.cost_model = CostModel(engine)
        self._package, self._strict = package, strict
        self.checks_results = strict or self.report.keeps_lines
        engine.weighs_copies = not strict
        self._idle = 0, 0
        """The count of operations at the latest call of an installed function, and the calls at that count."""
        self._accounts: dict[Translation, Account] = {}
        self.unlisted = ""
        """Why the latest step ran on the host, if only its result can show whether that is worth listing."""
        self.refusal: CompileError | None = None
        """The error that `strict` has raised, which the function's own handlers must not hide."""
        self._cell = CellType(self)
        self._result: Any = None
        self._trials: dict[Nest, Trial] = {}
        self._refused: set[Nest] = set()
        self._unfit: dict[tuple[Any, ...], int] = {}
        """For a loop and the classes of its values: its runs since it was first found unfit for a kernel."""
        self._patience = 1.0
        """That of the loop that has just been offered."""
        self._latest_product: list[range] = []
        self._generators = Generators()
        self._launches = KernelLaunches(engine)
        self._reports_errors: bool | None = None

    def close(self) -> None:
        del self._cell.cell_contents

    def follow(self, function: FunctionType, arguments: Sequence[Any], internal: bool = False) -> Function:
        """Return a function as one whose steps come here too, if it can be rewritten."""
        translation = translation_of(function.__code__, self.checks_results, internal)
        if translation.fallback_reason is not None:
            return self._foreign(function, arguments, f"{function.__name__} holds {translation.fallback_reason}")
        if (account := self._accounts.get(translation)) is None:
            account = self._accounts[translation] = Account(self.cost_model, translation.instructions, _UNJUDGED_CALLS)
        if account.is_losing() and reach.largest_array(arguments) < self.engine.smallest and self.gives_up(None):
            return function
        return translation.bind(function, self._cell)

    def account(self, instructions: int) -> Account:
        """Open the account of a loop, just after it has been offered."""
        patience, self._patience = self._patience, 1
        return Account(self.cost_model, instructions, 1, patience)

    def gives_up(self, site: CallSite | None) -> bool:
        """Say whether code that does not pay may run as it is, and if so make every array ready for it."""
        if self._strict:
            return False
        self.report.site = site or self.report.site
        self.report.note("Python: kernels do not pay for following these steps, so the rest run as they are")
        abort_recording("its steps are too small for kernels")
        self._reports_errors = None
        self.engine.sync_to_host()
        return True

    def _take(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, self._result = self._result, None
        return result

    # Hooks.

    def operate(self, site: CallSite | None, function: Function, left: Any, *others: Any) -> Function:
        kind, other = type(left), type(others[0]) if others else int
        if kind in ATOMS and other in ATOMS:
            return function
        if kind is np.ndarray and (other is np.ndarray or other in ATOMS) and id(function) in FUNCTIONS:
            if site is not None:
                self.report.site = site
            arguments = left, *others
            if not left.dtype.hasobject and not (other is np.ndarray and others[0].dtype.hasobject):
                return self._attempt(FUNCTIONS[id(function)], function, arguments, {})
        elif kind in (list, tuple) and (other, function) in (
            (kind, operator.add),
            (kind, operator.iadd),
            (int, operator.mul),
        ):
            if function is operator.iadd:
                self.report.effect()
            return function
        return self.step(site, function, left, *others)

    def item(self, site: CallSite | None, function: Function, owner: Any, index: Any) -> Function:
        kind = type(owner)
        if kind is np.ndarray:
            if is_view(owner, index):
                return function
            if site is not None and site.is_operand and self.engine.mirrored:
                self.report.site = site
                if (late := LateNumber.element(self.engine, owner, index)) is not None:
                    self._result = late
                    return self._take
        elif kind in CONTAINERS and reach.arrays_in([index]) == []:
            return function
        elif kind in reach.GRIDS and reach.arrays_in([index]) == []:
            self.report.site = site or self.report.site
            return self._attempt(grid, function, (owner, index), {})
        return self.step(site, function, owner, index)

    def set_item(self, site: CallSite | None, function: Function, owner: Any, index: Any, value: Any) -> Function:
        if type(owner) in (list, dict) and type(index) is not slice and reach.arrays_in([index]) == []:
            self.report.effect()
            return function
        if type(owner) is np.ndarray and (type(value) is np.ndarray or type(value) in ATOMS):
            is_plain = is_view(owner, index) or element_index(index) is not None
            if is_plain and not owner.dtype.hasobject and not (type(value) is np.ndarray and value.dtype.hasobject):
                self.report.site = site or self.report.site
                return self._attempt(FUNCTIONS[id(function)], function, (owner, index, value), {})
        return self.step(site, function, owner, index, value)

    def attribute(self, site: CallSite | None, function: Function, owner: Any, name: str) -> Function:
        kind = type(owner)
        if kind is super:
            if any(reach.descriptor(base, name) is not None for base in owner.__self_class__.__mro__):
                self._foreign(function, (), f"the attribute {name} runs code of its own", site)
            return function
        if kind is np.ndarray and name in reach.ADDRESSES:
            self._foreign(function, (), f"the attribute {name} gives an array's address", site)
        elif isinstance(owner, (ModuleType, type)) and reach.computes_attribute(owner, name):
            self._foreign(function, (), f"the attribute {name} runs code of its own", site)
        if (
            kind in reach.TRANSPARENT
            or isinstance(owner, (ModuleType, type))
            or (name in CSR_METADATA and is_csr(owner))
        ):
            return function
        found = reach.descriptor(kind, name)
        if type(found) is property and type(found.fget) is FunctionType:
            getter = self.step(site, found.fget, owner)
            return function if getter is found.fget or hasattr(kind, "__getattr__") else lambda *_: getter(owner)
        custom = type(kind.__getattribute__) is FunctionType or hasattr(kind, "__getattr__")
        if (found is not None and not reach.is_numpy(kind)) or custom or isinstance(owner, (np.ndarray, np.void)):
            self._foreign(function, (), f"the attribute {name} runs code of its own", site)
        return function

    def set_attribute(self, site: CallSite | None, function: Function, owner: Any, name: str, value: Any) -> Function:
        self.report.effect()
        kind = type(owner)
        if kind is np.ndarray and name in ("real", "imag") and owner.dtype.kind == "c":
            store = self.step(site, operator.setitem, part := getattr(owner, name), ..., value)
            return lambda *_: store(part, ..., value)
        if type(kind.__setattr__) is FunctionType or reach.descriptor(kind, name) is not None:
            self._foreign(function, (), f"assigning to {name} runs code of its own", site)
        return function

    def advance(self, site: CallSite | None, function: Function, iterator: Any, default: Any) -> Function:
        if type(iterator) is not _RANGE_ITERATOR and self.engine.buffers:
            self._read_by_iterating(site, iterator)
        return function

    def iterable(self, site: CallSite | None, value: Any) -> Any:
        """Make ready whatever unpacking a value reads, and return what to unpack."""
        if type(value) not in reach.TRANSPARENT:
            self.report.effect()
            if (twin := self._generators.unpacked(value, self.follow)) is not None:
                return twin
        return self._read_by_iterating(site, value)

    def _read_by_iterating(self, site: CallSite | None, value: Any) -> Any:
        arrays = reach.read_by_iterating(value)
        if arrays is None:
            self._foreign(iter, (), f"a {type(value).__name__} runs code of its own", site)
        for array in arrays or ():
            self.engine.expose(array)
        return value

    def release(self, array: Array) -> Any:
        """Return what a dead variable holds from now on. An array that nothing else holds is then never computed."""
        buffer = self.engine.buffers.get(id(array))
        return array if buffer is None or buffer.keeper is None else buffer.keeper

    def check_result(self, holder: list[Any]) -> None:
        """List or refuse the latest step on the host, if its result, which one variable holds, is a large new array."""
        text, self.unlisted = self.unlisted, ""
        if largest_new_array(holder, 1) >= self.engine.smallest:
            self.report.note(text)
            if self._strict:
                raise self._refusal(text)

    def hash_keys(self, site: CallSite | None, keys: tuple[Any, ...]) -> None:
        """Prepare to build a set or a dict, which calls its keys' `__hash__` and `__eq__`."""
        if reach.arrays_in([key for key in keys if _has_own_hash(key)]) is None:
            self._foreign(hash, (), "a key's hash runs code of its own", site)

    def unpack_mapping(self, site: CallSite | None, mapping: Any) -> None:
        if type(mapping) is not dict:
            self._foreign(dict, (), f"a {type(mapping).__name__} runs code of its own", site)

    def import_module(self, site: CallSite | None, name: str, level: int, names: Sequence[str] | None) -> None:
        if level or name not in sys.modules or not vars(sys.modules[name]).keys() >= {*(names or ())}:
            self._foreign(__import__, (), f"importing {name} may run code", site)

    def next_iteration(self) -> None:
        """Take a loop's back edge. Computing what is pending gives every iteration the same kernels."""
        if self.engine.buffers:
            self.engine.flush()

    def repeat(self, history: LoopReplay | None, iterator: Any, variables: tuple[Any, ...]) -> LoopReplay | None:
        """Take the back edge of a loop that ignores its counter, whose iterations may be replayed."""
        self.next_iteration()
        if type(iterator) is _RANGE_ITERATOR and self.report.tape:
            history = history or LoopReplay(self.engine)
            history.next_iteration(iterator, variables)
        return history

    def loop(
        self, site: CallSite, nest: Nest, namespace: dict[str, Any], values: tuple[Any, ...]
    ) -> Sequence[Any] | None:
        if nest in self._refused and has_few_iterations(values[0]):  # The loops within it are still offered.
            return None
        runs = self._unfit.pop(kinds := (nest, *[id(type(value)) for value in values]), 0) + 1
        if runs.bit_count() > 1 and not self._strict:  # It is looked at again ever more rarely.
            self._unfit[kinds] = runs
            return None
        self.report.site = site
        self.cost_model.instructions += _OFFER_INSTRUCTIONS
        if (trial := self._trials.get(nest)) is not None and trial.runs_plain():
            if trial.is_lost:
                self.cost_model.retract(trial.credit)
                trial.credit = 0
            self._patience = 0
            return None
        before = self.cost_model.balance()
        try:
            left = run_loop(self.engine, nest, namespace, values, self._must_report_errors, self._latest_product)
        except Unsupported as error:
            self.report.note(f"Python: {error}")
            self._trials.pop(nest, None)
            self._refused.add(nest)
            if type(error) is UnfitLoop:
                self._unfit[kinds] = runs
            self._patience = _SHORT_PATIENCE if type(error) is ShortLoop and not nest.is_while else 1
            return None
        if nest.is_while or self._strict or not self.cost_model.outweighs_copies():
            self._trials.pop(nest, None)
        else:
            self._trials.setdefault(nest, Trial(nest)).launched(self.cost_model.balance() - before)
        return left

    def step(self, site: CallSite | None, callee: Any, /, *arguments: Any, **keywords: Any) -> Function:
        """Any call, operator or subscript."""
        if site is not None:
            self.report.site = site
            if site.is_operand and self.engine.mirrored and not keywords:
                array = reduced_whole(callee, arguments)
                if array is not None and (array.size >= self.engine.smallest or self.engine.is_away(array)):
                    return functools.partial(self._reduce_late, self.step(site, callee, *arguments, keepdims=True))
        kind, key = type(callee), id(callee)
        values = (*arguments, *keywords.values()) if keywords else arguments
        handler = FUNCTIONS.get(key)
        owner: tuple[Any, ...] = ()
        if handler is None:
            if reach.ignores_items(callee, values):
                return callee  # type: ignore[no-any-return]
            if (callee is getattr or callee is hasattr) and len(values) > 1 and type(values[1]) is str:
                if type(values[0]) in reach.TRANSPARENT:
                    Run.attribute(self, site, getattr, *values[:2])
            elif callee is np.ndindex or callee is itertools.product:
                self._latest_product = ranges_of(callee, arguments, keywords)
            elif callee is id and len(values) == 1 and type(values[0]) is np.ndarray:
                self.engine.escape(values[0])
            if reach.is_blind(callee, values):
                if callee is not len and (callee is not iter or type(values[0]) not in reach.TRANSPARENT):
                    self.report.effect()  # It may change a container, or use up an iterator.
                return callee  # type: ignore[no-any-return]
            if kind is BuiltinMethodType:
                holder, name = callee.__self__, callee.__name__
                if type(holder) in (np.ndarray, np.ufunc):
                    handler, owner = METHODS.get(name if type(holder) is np.ndarray else f"ufunc.{name}"), (holder,)
            elif callee is np.fromfunction:  # Its function is followed in turn.
                return self.follow(reach.FOLLOWED[key], values, internal=True)
            elif kind is Vectorized:
                handler = handler_for(callee)
            elif kind is np.ufunc:
                handler = handler_for_scipy(callee)
            elif (handler := scipy_handler(callee)) is None:
                if (stand_in := self._stand_in(callee, values)) is not None:
                    return stand_in
        arrays = reach.arrays_in((*owner, *values))
        if arrays is None:
            stand_in = self._launches.maker(callee, values) or self._sparse_product(callee, values)
            stand_in = stand_in or self._generators.consumer(callee, values, self.follow, self._call)
            return stand_in or self._foreign(callee, values, reach.blame(callee, values))
        for array in arrays:
            if not array.ndim:  # It may stand for a number, such as an axis or the end of a slice.
                self.engine.expose(array)
        if handler is not None and (arrays or key not in reach.READING and not _is_operator(callee)):
            return self._attempt(handler, callee, (*owner, *arguments), keywords)
        if key in reach.FOLLOWED and not are_few(self.engine, arrays):
            return self.follow(reach.FOLLOWED[key], values, internal=True)
        if logs := reach.is_logging(callee):
            abort_recording("it writes to a log")
        if key in reach.SHOWING or key in reach.OUTWARD or logs:
            if key not in reach.SHOWING:
                self.report.effect()
            for array in arrays:
                self.engine.expose(array)
            return callee  # type: ignore[no-any-return]
        reads = key in reach.READING or (_is_operator(callee) and not arrays)
        if reads or _is_operator(callee) or reach.is_numpy(callee) or (owner and type(owner[0]) is np.ndarray):
            self._reports_errors = self._reports_errors if reads else None
            if key not in reach.READING:
                self.report.effect()
            written = not reads and not reach.only_reads(callee, arguments, keywords)
            return self._fall_back(callee, arrays, f"kernels have no {reach.name_of(callee)}", written)
        return self._foreign(callee, values, reach.blame(callee, values))

    # The ways in which a step can go.

    def _reduce_late(self, reduce: Function, *arguments: Any) -> LateNumber:
        return LateNumber(self.engine, reduce(*arguments, keepdims=True).reshape(()))

    def _stand_in(self, callee: Any, values: Sequence[Any]) -> Function | None:
        """Return what runs in place of a callable that has no handler, if anything does."""
        stand_in = self._launches.maker(callee, values) or self._launches.launcher(callee, values)
        return stand_in or self._sparse_product(callee, values) or self._helper(callee, values)

    def _sparse_product(self, callee: Any, values: Sequence[Any]) -> Function | None:
        is_dot = type(callee) is MethodType and is_csr(callee.__self__) and callee.__name__ == "dot"
        operands = (callee.__self__, *values) if is_dot else tuple(values)
        if not (is_dot or callee is operator.matmul) or len(operands) != 2 or not is_csr(operands[0]):
            return None
        matrix, x = operands
        if type(x) is not np.ndarray or x.dtype.hasobject:
            return None
        abort_recording("it uses a sparse matrix")
        arrays = matrix.data, matrix.indices, matrix.indptr, x
        return self._attempt(functools.partial(csr_product, matrix.shape), callee, arrays, {})

    def _helper(self, callee: Any, values: Sequence[Any]) -> Function | None:
        kind = type(callee)
        if kind is AcceleratedMethod:
            return self._helper(callee.function, values)
        if kind is FunctionType:
            callee = reach.undecorated(callee)
            if reach.is_followed(callee, self._package) and self._is_worth_following(callee, values):
                if callee.__code__.co_name == "<genexpr>":
                    return None if None in map(reach.read_by_iterating, values) else self._generators.maker(callee)
                return self.follow(callee, values, internal=str(callee.__module__).startswith("numpy."))
        elif kind is MethodType and (function := self._helper(callee.__func__, values)) is not None:
            return MethodType(function, callee.__self__)
        elif kind is functools.partial:
            return functools.partial(self._call, callee.func, *callee.args, **callee.keywords)
        elif kind is type and callee.__new__ is object.__new__ and type(callee.__init__) is FunctionType:
            return self._constructor(callee, self._helper(callee.__init__, values))
        elif type(call := getattr(kind, "__call__", None)) is FunctionType:  # noqa: B004
            return self._helper(MethodType(call, callee), values)
        return None

    def _is_worth_following(self, function: FunctionType, values: Sequence[Any]) -> bool:
        """An installed function is followed if it has arrays at stake, until many have given kernels nothing to do."""
        if reach.is_users(function, self._package) or reach.package_of(function) == "numpy":
            return True
        if not self.engine.buffers and reach.largest_array(values) < self.engine.smallest:
            return False
        operations, calls = self._idle
        self._idle = self.report.operations, calls + 1 if operations == self.report.operations else 1
        return self._idle[1] <= _MAX_IDLE_CALLS

    def _call(self, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return self.step(None, callee, *arguments, **keywords)(*arguments, **keywords)

    @staticmethod
    def _constructor(cls: type, initialise: Function | None) -> Function | None:
        def construct(*arguments: Any, **keywords: Any) -> Any:
            instance: Any = object.__new__(cls)
            assert initialise is not None
            initialise(instance, *arguments, **keywords)
            return instance

        return construct if initialise else None

    def _must_report_errors(self) -> bool:
        if self._reports_errors is None:
            self._reports_errors = must_report_errors(self._strict)
        return self._reports_errors

    def _attempt(self, handler: Handler, callee: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Function:
        try:
            if self._reports_errors is not False and self._must_report_errors():
                raise Unsupported("kernels cannot report floating-point errors")
            result = handler(self.engine, *arguments, **keywords)
        except Unsupported as error:
            reason = str(error)
        except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, MemoryError, Warning):
            reason = f"kernels have no {reach.name_of(callee)} with these arguments"
        else:
            if result is HOST:
                return callee  # type: ignore[no-any-return]
            self._result = result
            return self._take
        self.report.effect()
        written = not reach.only_reads(callee, arguments, keywords)
        return self._fall_back(callee, reach.arrays_in((*arguments, *keywords.values())) or [], reason, written)

    def _fall_back(self, callee: Function, arrays: Sequence[Any], reason: str, written: bool) -> Function:
        if not reach.is_pure(callee):
            abort_recording(f"it calls {reach.name_of(callee)}")
            if self.engine.has_borrowed_memory and not reach.is_random(callee):
                self.engine.sync_to_host()  # It may read or write a file that an array maps.
        for array in arrays:
            self.engine.expose(array, written)
            self.engine.escape(array)
        if reach.name_of(callee) in ("resize", "setflags"):
            self.engine.sync_to_host()
        if arrays and all(array.size < self.engine.smallest for array in arrays):
            self.report.small()
        return self._on_host(callee, arrays, f"NumPy: {reason}")

    def _foreign(self, callee: Function, values: Sequence[Any], reason: str, site: CallSite | None = None) -> Function:
        if site is not None:
            self.report.site = site
        abort_recording(reason)
        self._reports_errors = None
        self.report.effect()
        if self.engine.buffers:
            self.report.note(f"host: {reason}, so all come back first")
            self.engine.sync_to_host()
        return self._on_host(callee, values, f"Python: {reason}")

    def _on_host(self, callee: Function, values: Sequence[Any], text: str) -> Function:
        """List a step that runs on the host, or refuse it, if it is given a large array."""
        if not self.checks_results:
            return callee
        if reach.largest_array(values) < self.engine.smallest:
            self.unlisted = text
            return callee
        self.report.note(text)
        if not self._strict:
            return callee

        def refuse(*arguments: Any, **keywords: Any) -> Any:
            callee(*arguments, **keywords)  # Where NumPy raises, that is the error to give.
            raise self._refusal(text)

        return refuse

    def _refusal(self, text: str) -> CompileError:
        reason = text.partition(": ")[2]
        hint = "rewrite the line, or drop strict=True to let it run there"
        self.refusal = CompileError(f"this would run on the host: {reason}", hint, self.report.site.location)
        return self.refusal


def _has_own_hash(value: Any) -> bool:
    method: Any = type(value).__hash__
    return method is not object.__hash__


def _is_operator(callee: Any) -> bool:
    return type(callee) is BuiltinMethodType and callee.__module__ == "_operator" and callee is not operator.call
