"""The methods of the built-in exceptions, which a subclass's own reach through `super()`."""

from __future__ import annotations

import builtins

from bytewarp.tracer.library.registry import implements


def _initialise(self: BaseException, *arguments: object) -> None:
    object.__setattr__(self, "args", arguments)


def _text(self: BaseException) -> str:
    return str(BaseException(*self.args))


for _class in vars(builtins).values():
    if isinstance(_class, type) and issubclass(_class, BaseException):
        implements(vars(_class).get("__init__"))(_initialise)
implements(BaseException.__str__)(_text)
