"""What a Numba launch adds to bytewarp's: `In` and `Out`, extensions, Numba's classes of error, and `debug`."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Sequence
from typing import Any

from bytewarp import runtime
from bytewarp.core.configuration import Parser, Triple, parse_subscript
from bytewarp.core.kernel import Kernel, Launch
from bytewarp.core.variants.listing import CompiledKernel
from bytewarp.cuda import errors, types
from bytewarp.cuda.transfers import InOut, Retriever, wrap_arg
from bytewarp.errors import CompileError, KernelError, LaunchError


class Configured(functools.partial[None]):
    """`kernel[blocks, threads]`, which takes the arguments."""

    @property
    def griddim(self) -> Triple:
        return runtime.as_triple(self.args[1][0], "grid")

    @property
    def blockdim(self) -> Triple:
        return runtime.as_triple(self.args[1][1], "block")


class NumbaKernel(Kernel):
    """Only the general path differs. No plan is traced with an `In` or an `Out`, so they always come this way."""

    extensions: Sequence[Any] = ()
    """Objects whose `prepare_args` may replace each argument, from the last to the first."""

    def __getitem__(self, configuration: tuple[Any, ...]) -> Launch:
        if not self._plans.traced:
            _parse(parse_subscript, configuration)
        return Configured(self._plans.launch, parse_subscript, configuration)

    def compile(self, /, *arguments: Any, **keywords: Any) -> CompiledKernel:
        try:
            return super().compile(*[wrap_arg(value).value for value in arguments], **keywords)
        except CompileError as error:
            raise errors.as_typing_error(error) from error.__cause__

    def _launch(self, parse: Parser, key: Any, /, *arguments: Any, **keywords: Any) -> None:
        stream, retrievers = _parse(parse, key), list[Retriever]()
        arguments = tuple(self._prepared(value, stream, retrievers) for value in arguments)
        keywords = {name: self._prepared(value, stream, retrievers) for name, value in keywords.items()}
        with errors.refusals_as(TypeError):
            self._parameters.bind(arguments, keywords)
        try:
            with errors.refusals_as(ValueError):
                super()._launch(parse, key, *arguments, **keywords)
        except CompileError as error:
            raise errors.as_typing_error(error) from error.__cause__
        for retrieve in retrievers:
            retrieve()

    def _prepared(self, value: Any, stream: Any, retrievers: list[Retriever]) -> Any:
        if self.extensions:
            kind = types.typeof(wrap_arg(value).value)
            for extension in reversed(self.extensions):
                kind, value = extension.prepare_args(kind, value, stream=stream, retr=retrievers)
        return value.to_device(retrievers, stream) if isinstance(value, InOut) else value

    def _add_plan(self, *arguments: Any) -> None:
        if not self.extensions:
            super()._add_plan(*arguments)

    def launch_and_wait(self, launch: Launch, /, *arguments: Any) -> None:
        """Make a launch under `debug`, whose failure is also of the class that the kernel raised."""
        try:
            launch(*arguments)
            runtime.synchronize()
        except KernelError as error:
            name = error.cause.partition(":")[0]
            # The error's record has only the name. The class is among what tracing read, unless a check raised it.
            read = (guard.value for variant in self._table.variants() for guard in variant.guards)
            for cls in (*read, getattr(builtins, name, None)):
                if isinstance(cls, type) and issubclass(cls, Exception) and cls.__name__ == name:
                    raise errors.as_both(error, cls) from None
            raise


def _parse(parse: Parser, key: Any) -> Any:
    """Check a launch's shape, and return its stream."""
    try:
        return parse(key, operator.index).stream
    except LaunchError as error:
        shapes = key[:2] if isinstance(key, tuple) else ()
        extents = [item for shape in shapes for item in (shape if isinstance(shape, tuple | list) else [shape])]
        whole = all(item is None or hasattr(item, "__index__") for item in extents)
        raise errors.as_both(error, ValueError if whole else TypeError) from None
