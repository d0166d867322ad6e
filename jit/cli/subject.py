"""Finds the kernel or function that a command line names, and reads its arguments."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import bytewarp as bw
from bytewarp.cli import UsageError
from bytewarp.cli.run import script_traceback


class Subject(NamedTuple):
    function: bw.Kernel | FunctionType
    arguments: list[Any]
    keywords: dict[str, Any]
    options: dict[str, Any]

    def kernel(self) -> bw.Kernel:
        return bw.kernel(self.function, **self.options)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("subject", metavar="FILE:NAME", help="such as saxpy.py:saxpy, or package.module:saxpy")
    parser.add_argument(
        "arguments",
        nargs="*",
        metavar="ARGUMENT",
        help="a type such as 'float32[:, ::1]' or int, or a Python expression; NAME=... gives a keyword",
    )
    parser.add_argument("--arch", help="such as sm_90; by default that of the GPU, or sm_90 if there is none")
    parser.add_argument("--option", action="append", default=[], metavar="NAME=VALUE", help="an option of the kernel")


def read(options: argparse.Namespace) -> Subject:
    """Import the module, whose prints go to stderr, and evaluate the arguments in it."""
    place, _, name = options.subject.rpartition(":")
    if not place or not name:
        raise UsageError(f"write FILE:NAME, such as saxpy.py:saxpy, not {options.subject!r}")
    with contextlib.redirect_stdout(sys.stderr):
        namespace = vars(_import(place))
        if name.isidentifier() and name not in namespace:
            kernels = [key for key, value in namespace.items() if isinstance(value, bw.Kernel)]
            raise UsageError(f"{place} has no {name!r}; its kernels are: {', '.join(kernels) or 'none'}")
        function = _evaluate(name, namespace)
        function = getattr(function, "kernel", function)  # An autotuned one.
        if not isinstance(function, bw.Kernel | FunctionType):
            raise UsageError(f"{name} is a {type(function).__name__}, not a kernel or a function")
        subject = Subject(function, [], {}, {})
        for keyword, text in map(_split, options.arguments):
            if keyword:
                subject.keywords[keyword] = _argument(text, namespace)
            else:
                subject.arguments.append(_argument(text, namespace))
        for keyword, text in map(_split, options.option):
            if not keyword:
                raise UsageError(f"write an option as NAME=VALUE, not {text!r}")
            is_name = keyword == "backend" and text.isidentifier() and text not in namespace
            subject.options[keyword] = text if is_name else _evaluate(text, namespace)
    return subject


def _import(place: str) -> ModuleType:
    is_file = os.path.isfile(place)
    if not is_file and (place.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)*", place)):
        raise UsageError(f"there is no file {place}")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    try:
        if not is_file:
            return importlib.import_module(place)
        name = os.path.splitext(os.path.basename(place))[0]
        while name in sys.modules:
            name += "_"
        loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(place))
        spec = importlib.util.spec_from_loader(name, loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module
    except bw.Error:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no file or module {place}") from None
        raise bw.Error(f"importing {place} failed:\n{script_traceback(error).rstrip()}") from error


def _split(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"(\w+)=(?!=)(.*)", text, re.DOTALL)
    return (match[1], match[2]) if match else ("", text)


def _argument(text: str, namespace: dict[str, Any]) -> Any:
    # NumPy would read a short name such as "f" as a dtype.
    if re.match(r"(bool|u?int|b?float|complex)(\d\w*)?\s*(\[|$)", text):
        try:
            return bw.argument_type(text)
        except bw.LaunchError as error:
            raise UsageError(str(error)) from None
    return _evaluate(text, namespace)


def _evaluate(text: str, namespace: dict[str, Any]) -> Any:
    import numpy as np

    try:
        return eval(text, {"np": np, "bw": bw, **namespace})
    except Exception as error:
        raise UsageError(f"{text!r} cannot be evaluated: {type(error).__name__}: {error}") from None
