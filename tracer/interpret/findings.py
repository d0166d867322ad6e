"""Errors and warnings that wait for the end of the trace.

An error ends only the path that meets it. A loop's first pass sees its first iteration's values, such as a None that
a later iteration replaces, so what it finds counts only if the loop's types then prove stable.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from bytewarp.errors import CompileError, Location


class Notice(NamedTuple):
    """A warning."""

    category: type[Warning]
    message: str
    location: Location | None


Finding = CompileError | Notice


def called_from(finding: Finding, caller: Location | None) -> Finding:
    """Return a copy of a finding, as seen through a call."""
    location = finding.location.called_from(caller) if finding.location else caller
    if isinstance(finding, Notice):
        return finding._replace(location=location)
    return type(finding)(finding.cause, finding.hint, location, finding.related)


def first_error(findings: Iterable[Finding]) -> CompileError | None:
    return next((finding for finding in findings if isinstance(finding, CompileError)), None)


def condensed(findings: list[Finding]) -> list[Finding]:
    """Keep the first error, and one warning for each line."""
    notices = {
        (found.message, found.location and found.location.shown[:2]): found
        for found in findings
        if isinstance(found, Notice)
    }
    error = first_error(findings)
    return [*notices.values(), *([error] if error else [])]
