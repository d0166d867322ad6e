"""Functions of float16 numbers."""

from bytewarp.cuda import halves
from bytewarp.tracer.types import F16
from bytewarp.tracer.values.abstract import NumberType

globals().update(halves.declare("fp16", NumberType(F16)))
