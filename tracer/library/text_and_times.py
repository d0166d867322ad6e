"""The functions that make or take run-time times and text."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from bytewarp.tracer.library.numeric import fold, is_constant
from bytewarp.tracer.library.registry import implements
from bytewarp.tracer.semantics import coded_elements, times

implements(np.datetime64)(functools.partial(times.construct, "M"))
implements(np.timedelta64)(functools.partial(times.construct, "m"))


@implements(ord)
def _ord(text: Any, /) -> Any:
    return fold(ord, text) if is_constant(text) else coded_elements.code_point(text)
