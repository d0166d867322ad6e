"""The switches `--bare` and `--backend`, which run every test's launches through another pipeline.

A kernel that chooses its own passes or back end keeps them. `Kernel.compile` is left alone too, because tests call it
to see what the default pipeline makes.
"""

import contextvars
import dataclasses

import pytest

ABOUT_THE_DEFAULT_PIPELINE = {
    "test_a_kernel_that_never_waits_is_a_vectorised_loop",
    "test_options_and_the_toolchain_are_in_the_key",
    "test_the_comparison_sees_the_last_bit",
}
"""These tests launch a kernel to see that it was optimised, so the switches leave them alone."""

_compiling = contextvars.ContextVar("compiling", default=False)


def pytest_addoption(parser):
    parser.addoption("--bare", action="store_true", help="launch kernels with passes=[] and opt=0")
    parser.addoption("--backend", metavar="NAME", help="launch kernels with this back end, such as nvvm")


@pytest.fixture(autouse=True)
def other_pipeline(request):
    """The options that the switches change in this test."""
    changes = {"passes": (), "opt": 0} if request.config.getoption("bare") else {}
    if backend := request.config.getoption("backend"):
        changes["backend"] = backend
    with pytest.MonkeyPatch.context() as patch:
        if changes and request.node.originalname not in ABOUT_THE_DEFAULT_PIPELINE:
            _apply(patch, changes)
        yield changes


def _apply(patch, changes):
    from bytewarp.core.kernel import Kernel
    from bytewarp.core.options import Options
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
