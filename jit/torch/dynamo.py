"""What Dynamo, the front end of `torch.compile`, traces in place of a launch or a library call.

Dynamo can put a function in its graph without looking inside, if the arguments are tensors and numbers. So the code
here, which Dynamo does trace, only splits the arguments. The function rebuilds them and goes on in ordinary Python.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, GetItemSource
from torch._dynamo.variables.base import AttributeMutationNew
from torch.fx.experimental.symbolic_shapes import has_static_value

from bytewarp.core.arguments.reader import is_constant_function
from bytewarp.core.interception import intercepting
from bytewarp.deferred import templates
from bytewarp.deferred.templates import FunctionBody, FunctionParts, Splitter, Template
from bytewarp.torch import graph


def launch(kernel: Any, /, *arguments: Any, **keywords: Any) -> None:
    """The interceptor of launches."""
    call_in_graph(_launch, (kernel, *arguments), keywords)


def _launch(kernel: Any, /, *arguments: Any, **keywords: Any) -> None:
    if graph.is_tracing():
        graph.trace_launch(kernel, *arguments, **keywords)
    else:
        kernel._run(*arguments, **keywords)


def call_in_graph(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Call a function from a node of the graph, so that Dynamo does not trace it."""
    splitter = _TracedSplitter()
    template = splitter.split((function, arguments, keywords))
    if splitter.foreign:
        return call_outside_graph(function, arguments, keywords)
    return _node(splitter.constant(template)[1], *splitter.leaves)


@torch.compiler.disable(reason="a graph holds only launches and library calls, and only on tensors")  # type: ignore[untyped-decorator]
def call_outside_graph(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(template: int, *leaves: Any) -> Any:
    return _call_from_leaves(template, leaves)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_from_leaves(template: int, leaves: tuple[Any, ...]) -> Any:
    """If the graph breaks at `_node`, that is called as plain Python. Dynamo must not then trace what it calls."""
    with intercepting(graph.trace_launch if graph.is_tracing() else None):
        function, arguments, keywords = templates.build(templates.constant_at(template), leaves)
    return function(*arguments, **keywords)


class _TracedSplitter(Splitter):
    """A splitter for Dynamo to trace. Where Python cannot say what it needs, a `comptime` hook sets a local.

    After a graph break the methods may run as plain Python, where the hooks do nothing.
    """

    def split(self, value: Any) -> Template:
        if isinstance(value, torch.Tensor) or (type(value) in (int, float, bool) and not has_static_value(value)):
            return self.leaf(value)
        if isinstance(value, np.ndarray) and value.ndim == 0:  # Dynamo takes a NumPy scalar for one of these.
            return "call", self.constant(graph.numpy_scalar), self.leaf(torch.from_numpy(value))
        return super().split(value)

    def leaf(self, value: Any) -> Template:
        self.leaves.append(value)
        return "leaf", len(self.leaves) - 1

    def identity(self, value: Any) -> int:
        identity = None  # `id` would compile the graph again for each new object.
        comptime(_find_identity)
        return id(value) if identity is None else identity

    def constant(self, value: Any) -> Template:
        handle = None
        comptime(_find_handle)
        return super().constant(value) if handle is None else ("constant", handle)

    def attribute_names(self, instance: Any) -> tuple[str, ...]:
        attributes = None
        comptime(_find_attributes)
        return super().attribute_names(instance) if attributes is None else attributes

    def function_parts(self, function: FunctionType) -> FunctionParts | None:
        parts = None
        comptime(_open_function)
        return super().function_parts(function) if parts is None else parts or None


def _locals(context: Any) -> tuple[Any, dict[str, Any]]:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    return translator, translator.symbolic_locals


def _find_handle(context: Any) -> None:
    """Set `handle` to that of `value`, and make the graph depend on which object that is."""
    translator, names = _locals(context)
    variable = names["value"].realize()
    if isinstance(variable, variables.UserDefinedObjectVariable) and variable.source is not None:
        variables.BuiltinVariable(id).call_function(translator, [variable], {})
        value = variable.value
    else:
        value = variable.as_python_constant()
    names["handle"] = variables.ConstantVariable.create(templates.handle_of(value))


def _find_identity(context: Any) -> None:
    _, names = _locals(context)
    names["identity"] = variables.ConstantVariable.create(id(names["value"].realize()))


def _find_attributes(context: Any) -> None:
    """Set `attributes` to the names in the `__dict__` of `instance`, with those that the traced code has assigned."""
    translator, names = _locals(context)
    variable = names["instance"].realize()
    if isinstance(variable, variables.UserDefinedObjectVariable) and hasattr(variable.value, "__dict__"):
        if variable.source is not None and not isinstance(variable.mutation_type, AttributeMutationNew):
            install_guard(AttrSource(variable.source, "__dict__").make_guard(GuardBuilder.SEQUENCE_LENGTH))
        assigned = translator.output.side_effects.store_attr_mutations.get(variable, {})
        names["attributes"] = variables.ConstantVariable.create(tuple(vars(variable.value) | assigned))


def _open_function(context: Any) -> None:
    """Set `parts` to those of `function`, or to an empty tuple if it is known by identity."""
    translator, names = _locals(context)
    variable, effects = names["function"].realize(), translator.output.side_effects
    create = variables.ConstantVariable.create
    if isinstance(variable, variables.NestedUserFunctionVariable):  # The traced code itself defined it.
        body = FunctionBody(variable.get_code(), variable.f_globals)
        parts = [create(None) if part is None else part for part in (variable.defaults, variable.kwdefaults)]
        parts += [effects.load_cell(cell) for cell in getattr(variable.closure, "items", ())]
    elif is_constant_function(function := variable.as_python_constant()):
        names["parts"] = variables.TupleVariable([])
        return
    else:
        body, source = FunctionBody.of(function), variable.source
        parts = [variable.var_getattr(translator, name) for name in ("__defaults__", "__kwdefaults__")]
        for index, cell in enumerate(function.__closure__ or ()):
            path = source and AttrSource(GetItemSource(AttrSource(source, "__closure__"), index), "cell_contents")
            parts.append(
                effects.load_cell(effects[cell])
                if cell in effects
                else variables.VariableTracker.build(translator, cell.cell_contents, path)
            )
    names["parts"] = variables.TupleVariable([create(templates.handle_of(body)), *parts])
