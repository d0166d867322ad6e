"""Finds what stands for a function of `scipy.special` in a kernel."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from bytewarp.errors import CompileError
from bytewarp.tracer.context import Context
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.library.special import bessel, elementary, gamma, normal
from bytewarp.tracer.library.ufuncs import ufunc_rule
from bytewarp.tracer.semantics.conversion import convert
from bytewarp.tracer.values.abstract import WEAK_FLOAT, Abstract, number_type


def _formulas(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


_IN_OWN_TYPE = {
    **_formulas(math, "erf erfc expm1 log1p cbrt exp2 gamma"),
    **_formulas(elementary, "expit logit log_expit xlogy xlog1py entr huber cosm1 exp10"),
    **_formulas(gamma, "gammaln"),
    **_formulas(normal, "ndtr"),
}
_IN_FLOAT64 = {
    **_formulas(elementary, "rel_entr kl_div pseudo_huber boxcox boxcox1p exprel"),
    **_formulas(normal, "erfcx erfinv erfcinv ndtri log_ndtr"),
    **_formulas(gamma, "gammasgn rgamma psi beta betaln gammainc gammaincc chdtr chdtrc betainc"),
    **_formulas(bessel, "j0 j1 y0 y1 i0 i1 i0e i1e k0 k1 k0e k1e"),
}
_ARRAY_FUNCTIONS = _formulas(elementary, "softplus softmax log_softmax logsumexp")


def implementation(function: Any) -> Any:
    """Return the Primitive or device function that stands for a callable, if it is one of those here."""
    name = getattr(function, "__name__", None)
    if not isinstance(name, str) or getattr(sys.modules.get("scipy.special"), name, None) is not function:
        return None
    if isinstance(function, np.ufunc) and (name in _IN_OWN_TYPE or name in _IN_FLOAT64):
        return _rule_for(function)
    return _ARRAY_FUNCTIONS.get(name)


@functools.cache
def _rule_for(ufunc: np.ufunc) -> Primitive:
    name = ufunc.__name__

    def formula(context: Context, *arguments: Abstract) -> Abstract:
        if any(number and number.complex for number in map(number_type, arguments)):
            raise CompileError(f"in a kernel, scipy.special.{name}() takes only real numbers")
        if name in _IN_OWN_TYPE:
            return context.call(_IN_OWN_TYPE[name], arguments)
        return context.call(_IN_FLOAT64[name], [convert(context, argument, WEAK_FLOAT) for argument in arguments])

    return ufunc_rule(ufunc, Primitive(formula))
