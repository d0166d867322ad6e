"""The former name of `workers`."""

from bytewarp.lowering.backends.cpu.workers import load

__all__ = ["load"]
