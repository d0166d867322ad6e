"""Functions that hold `try` or `with` are followed, and handle their exceptions as Python does."""

import contextlib
import sys

import numpy as np
import pytest

import bytewarp as bw
from tests.jit.acceleration.support import check, totals

pytestmark = pytest.mark.usefixtures("eager")
CASES = []


def described(error):
    return error and (repr(error), described(error.__cause__), described(error.__context__), error.__suppress_context__)


@CASES.append
def values_that_only_a_handler_reads(x, log):
    y = x + 1
    try:
        z = y * 2
        y = y - 5
        z = x[100]
    except (KeyError, IndexError) as error:
        log.append((described(error), sys.exception() is error))
        return y + z
    finally:
        log.append(sys.exception())


@CASES.append
def handlers_in_loops(x, log):
    for i in range(6):
        try:
            try:
                x = x + [1, 2, 3][i]
                if i == 1:
                    continue
            except KeyError:
                log.append("never")
            else:
                log.append([1 / (k - i) for k in (2, 7)])
            finally:
                x = x * 2
        except ZeroDivisionError:
            log.append("zero")
        except IndexError:
            if i == 4:
                break
    return x, i


@CASES.append
def chains(x, log):
    def fail(how):
        try:
            return {}[how]
        except KeyError as error:
            if how == 0:
                raise
            if how == 1:
                raise ValueError(how) from error
            if how == 2:
                raise ValueError from None
            return 1 / 0
        finally:
            log.append(described(sys.exception()))

    for how in range(4):
        try:
            raise OSError
        except OSError:
            try:
                fail(how)
            except Exception as error:
                log.append(described(error))
            log.append(described(sys.exception()))
    return x + 1, sys.exception()


class Manager:
    def __init__(self, log, swallows):
        self.log, self.swallows = log, swallows

    def __enter__(self):
        return self.log

    def __exit__(self, kind, error, traceback):
        self.log.append((kind, described(error), traceback is None))
        return self.swallows


@CASES.append
def managers(x, log):
    with Manager(log, True), Manager(log, False) as same:
        x += 1
        same.append(x[100])
    with contextlib.suppress(TypeError), 5:
        log.append("never")
    with Manager(log, False), np.errstate(all="ignore"):
        return x * 2


@CASES.append
def retries(x, log):
    while True:
        try:
            x = x * 2
            log.append(0)
            return x, 1 / (len(log) // 3)
        except ZeroDivisionError:
            pass


@CASES.append
def a_loop_that_is_left_alone(x, log):
    total = 0
    for i in range(3000):
        try:
            total += 6 // (i % 3)
        except ZeroDivisionError:
            total += 1
    return x + total


@pytest.mark.parametrize("function", CASES)
def test_handlers(function):
    check(function, np.arange(20.0), [], strict=False)
    assert totals(bw.accelerate(function).explain(np.arange(20.0), []))[0]
    assert sys.exception() is None


def test_an_exception_that_no_handler_takes():
    def f(x):
        try:
            x += 1
            return x[100]
        except KeyError:
            return None
        finally:
            x *= 2

    check(f, np.arange(20.0), strict=False, raises=IndexError)
    assert sys.exception() is None


def test_a_loop_within_a_try_is_compiled():
    def f(x):
        try:
            for i in range(len(x)):
                x[i] *= 2
        finally:
            x += 1

    check(f, np.arange(200.0))
    assert "the iterations are a grid" in bw.accelerate(f).explain(np.arange(200.0))


def test_a_handler_cannot_hide_a_refusal():
    @bw.accelerate(strict=True)
    def f(x):
        try:
            return np.partition(x, 3)
        except Exception:
            return None

    with pytest.raises(bw.CompileError, match="partition"):
        f(np.arange(20.0))
