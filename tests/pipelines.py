"""The switches `--bare` and `--backend`, which run every test's launches through another pipeline.

A kernel that chooses its own passes or back end keeps them. `Kernel.compile` is left alone too, because tests call it
to see what the default pipeline makes.
"""

import contextvars
import dataclasses

import pytest

_compiling = contextvars.ContextVar("compiling", default=False)


def pytest_addoption(parser):
    parser.addoption("--bare", action="store_true", help="launch kernels with passes=[] and opt=0")
    parser.addoption("--backend", metavar="NAME", help="launch kernels with this back end, such as nvvm")


@pytest.fixture(scope="session", autouse=True)
def other_pipeline(pytestconfig):
    """The options that the switches change."""
    changes = {"passes": (), "opt": 0} if pytestconfig.getoption("bare") else {}
    if backend := pytestconfig.getoption("backend"):
        changes["backend"] = backend
    with pytest.MonkeyPatch.context() as patch:
        if changes:
            _apply(patch, changes)
        yield changes


def _apply(patch, changes):
    from bytewarp.launch.kernel import Kernel
    from bytewarp.launch.options import Options
    from bytewarp.lowering.backends.protocol import find_backend

    for_compiler, compile = Options.for_compiler, Kernel.compile

    def changed_options(self, target, *arguments, **keywords):
        options, wanted = for_compiler(self, target, *arguments, **keywords), dict(changes)
        if options.backend or find_backend(wanted.get("backend"), target).target != target:
            wanted.pop("backend", None)
        return options if _compiling.get() or options.passes is not None else dataclasses.replace(options, **wanted)

    def plain_compile(self, /, *arguments, **keywords):
        token = _compiling.set(True)
        try:
            return compile(self, *arguments, **keywords)
        finally:
            _compiling.reset(token)

    patch.setattr(Options, "for_compiler", changed_options)
    patch.setattr(Kernel, "compile", plain_compile)
