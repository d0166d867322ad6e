"""The shape of a decoded program: loops, liveness, refusals, assertions and the cache."""

import argparse
import dataclasses
import gc
import inspect
import sys
import weakref
from types import CodeType

import pytest

from bytewarp.tracer.decode import Op, decode, decode_for_host
from tests.tracer.decode.reference import Unsupported, check_structure, instructions, run


def define(source):
    namespace = {}
    exec(source, namespace)
    return namespace["function"]


def operations(program):
    return [each.op for block in program.blocks for each in block.instructions]


def test_temporaries_are_renamed_and_not_copied():
    def function(pairs, flag):
        total = 0
        for pair in pairs:
            a, b = pair
            total = total + (a if flag else 1) * b
        return total

    program = decode(function.__code__)
    assert Op.MOVE not in operations(program)
    assert instructions(program, Op.NEXT)[0].targets == ("pair",)
    assert instructions(program, Op.UNPACK)[0].targets == ("a", "b")


def test_a_for_loop_holds_its_early_exits_and_not_what_follows():
    def function(values):
        for value in values:
            if value == 1:
                return inside(value)  # noqa: F821
            if value == 2:
                inside(value)  # noqa: F821
                break
        else:
            return outside()  # noqa: F821
        outside()  # noqa: F821
        return outside(value, value)  # noqa: F821

    program = decode(function.__code__)
    (loop,) = program.loops.values()
    body = [each for block in program.blocks[loop.header : loop.end] for each in block.instructions]
    assert [each.data for each in body if each.op is Op.GLOBAL] == ["inside", "inside"]
    assert not loop.yields and not loop.appends


def test_loops_say_whether_they_yield_or_append():
    def delegate(values):
        yield from values

    def comprehension(values):
        return [item for value in values for item in value]

    assert [loop.yields for loop in decode(delegate.__code__).loops.values()] == [True]
    programs = [decode(code) for code in nested(comprehension.__code__)]
    assert [loop.appends for program in programs for loop in program.loops.values()] == [True, True]


def test_the_variable_of_a_comprehension_is_not_live_around_it():
    def function(rows):
        for row in rows:
            print([item for item in row])

    program = decode(function.__code__)
    assert program.blocks[0].live == {"rows"}
    assert not any("item" in program.blocks[header].live for header in program.loops)


def test_an_empty_endless_loop():
    program = decode(define("def function():\n    while True:\n        pass").__code__)
    check_structure(program)
    assert len(program.loops) == 1


def test_positions_name_the_line_and_columns():
    (call,) = instructions(decode(define("def function(x):\n\n    return 1 + abs(x)").__code__), Op.CALL)
    assert call.position == (3, 15, 21)


@pytest.mark.parametrize(
    ("statement", "construct"),
    [
        ("try:\n            x()\n        except ValueError:\n            pass", "`try`"),
        ("try:\n            x()\n        finally:\n            x()", "`try`"),
        ("try:\n            y = [i for i in x]\n        except ValueError:\n            pass", "`try`"),
        ("global y; y = 1", "global variable"),
        ("del x.y", "`del` on an attribute"),
        ("class Inner: pass", "class definition"),
        ("raise", "bare `raise`"),
        ("y = {i for i in (1, 2)}", "set"),
    ],
)
def test_a_refusal_is_met_only_on_its_own_path(statement, construct):
    function = define(f"def function(x):\n    if x:\n        {statement}\n    return 7")
    assert run(function, 0) == 7
    with pytest.raises(Unsupported, match=construct):
        run(function, 1)
    refusals = [each for code in nested(function.__code__) for each in instructions(decode(code), Op.UNSUPPORTED)]
    assert refusals[0].position.line == 3


def test_async_functions_and_the_value_of_yield_from_are_refused():
    with pytest.raises(Unsupported, match="async"):
        run(define("async def function(): pass"))
    with pytest.raises(Unsupported, match="value of `yield from`"):
        list(run(define("def function():\n    yield (yield from ())")))


def test_bytecode_that_no_compiler_made_is_refused():
    code = define("def function(x):\n    return x + 1").__code__
    (refusal,) = instructions(decode(code.replace(co_code=code.co_code[:-2])), Op.UNSUPPORTED)
    assert "the bytecode of `function`" in refusal.data[0]


def checked(n, limits):
    assert n != 1
    assert 0 <= n < limits[0] and not (n == 2 or abs(n) == 3), "bad " + ("two" if n == 2 else str(n))
    assert isinstance(n, int), abs(n)
    while n > 5:
        assert n != 7, "seven"
        n -= 1
    return n


def test_an_assertion_that_pytest_rewrote_is_plain_again():
    assert "@pytest_ar" in checked.__code__.co_names
    program = decode(checked.__code__)
    assert {each.data for each in instructions(program, Op.GLOBAL)} == {"abs", "str", "isinstance", "int"}
    assert not {Op.LIST, Op.DICT, Op.ATTRIBUTE} & set(operations(program))
    assert [run(checked, n, [9]) for n in (0, 4, 6)] == [0, 4, 5]
    for n, arguments in {1: (), 2: ("bad two",), 3: ("bad 3",), 9: ("bad 9",), 4.5: (4.5,), 8: ("seven",)}.items():
        with pytest.raises(AssertionError) as caught:
            run(checked, n, [9])
        assert caught.value.args == arguments


def test_a_traced_function_decodes_the_same():
    source = "def function(n):\n    while n > 0:\n        n = abs(n) - 1\n    return n"
    plain, traced, previous = define(source), define(source), sys.gettrace()

    def tracer(frame, event, argument):
        return tracer

    sys.settrace(tracer)
    try:
        traced(5000)
        program = decode(traced.__code__)
    finally:
        sys.settrace(previous)
    assert [block.instructions for block in program.blocks] == [
        block.instructions for block in decode(plain.__code__).blocks
    ]


def test_the_cache_goes_by_identity_and_keeps_no_code_alive():
    first, second = (define("def function(): return 1").__code__ for _ in range(2))
    assert first == second
    assert decode(first) is decode(first)
    assert decode(second).code is second
    reference = weakref.ref(first)
    del first
    gc.collect()
    assert reference() is None


def test_a_long_function_does_not_exhaust_the_stack():
    body = "".join(f"    if x > {i}:\n        y += {i}\n" for i in range(1000))
    assert run(define(f"def function(x, y):\n{body}    return y"), 700, 0) == sum(range(700))


def nested(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@pytest.mark.parametrize("module", [argparse, dataclasses], ids=lambda module: module.__name__)
def test_every_function_of_a_standard_module_decodes(module):
    for code in nested(compile(inspect.getsource(module), module.__file__, "exec")):
        program = decode(code)
        check_structure(program)
        assert not [each for each in instructions(program, Op.UNSUPPORTED) if "the bytecode of" in each.data[0]]


def test_a_filtered_comprehension_stays_within_its_handler():
    def positive(rows):
        try:
            return [[item for item in row if item > 0] for row in rows if row is not None]
        except TypeError:
            return None

    steps = [step for block in decode_for_host(positive.__code__).blocks for step in block.instructions]
    assert Op.CAUGHT in {step.op for step in steps} and Op.UNSUPPORTED not in {step.op for step in steps}
