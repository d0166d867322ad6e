"""Turns an `assert` that pytest has rewritten back into a plain one.

pytest evaluates the condition into variables, which is harmless, and then explains a failure by calling its own
helpers. It reaches those through globals whose names no source can spell.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType

from bytewarp.tracer.decode.steps import Step

_HELPER_MODULES = ("@pytest_ar", "@py_builtins")


def restore_assertions(entry: Step, code: CodeType) -> None:
    """Replace each explanation of a failure by `raise AssertionError(message)`."""
    if _HELPER_MODULES[0] not in code.co_names:
        return
    replacements: dict[Step, Step] = {}
    seen = {entry}
    pending = [entry]
    while pending:
        step = pending.pop()
        for index, successor in enumerate(step.successors):
            helper = _first_helper(successor) if step.name == "BRANCH" else None
            if helper == "_check_if_assertion_pass_impl":
                test = next(later for later in _path(successor) if later.name == "BRANCH")
                successor = step.successors[index] = test.successors[1]
            elif helper is not None:
                if successor not in replacements:
                    replacements[successor] = _plain_failure(successor)
                step.successors[index] = replacements[successor]
                continue
            if successor not in seen:
                seen.add(successor)
                pending.append(successor)


def _path(step: Step) -> Iterator[Step]:
    """Yield the steps along one way onward. It leaves each loop at once."""
    seen = set()
    while step not in seen:
        seen.add(step)
        yield step
        if not step.successors:
            return
        step = step.successors[-1]


def _first_helper(start: Step) -> str | None:
    """Return the name of the first pytest helper used before the next fork, if any."""
    for step in _path(start):
        if step.name == "LOAD_GLOBAL" and step.argument in _HELPER_MODULES:
            return str(step.successors[0].argument)
        if len(step.successors) != 1:
            break
    return None


def _plain_failure(start: Step) -> Step:
    for step in _path(start):
        if step.name == "LOAD_ATTR" and step.argument == "_format_assertmsg":
            # The message is computed next and passed to this helper, so a stand-in for the helper can raise it.
            return Step("LOAD_ASSERTION_RAISER", None, step.span, start.offset, 2, list(step.successors))
    failure = Step("RAISE_VARARGS", 1, step.span, start.offset, -1)
    return Step("LOAD_CONST", AssertionError, step.span, start.offset, 1, [failure])
