"""A call that is written once is decoded once, however CPython copied it."""

import functools
import os
import random
import subprocess
import sys
import textwrap
from collections import Counter

import pytest

from bytewarp.tracer.decode import Op, decode
from tests.tracer.decode.reference import check_structure, instructions, run


def define(body, **namespace):
    exec("def function(t, v):\n" + textwrap.indent(textwrap.dedent(body), "    "), namespace)
    return namespace["function"]


ONE_CALL = {
    "last statement": "if t:\n    v[0] = 1\nelse:\n    v[0] = 2\nsync()",
    "returned": "if t:\n    v = 1\nelse:\n    v = 2\nreturn shuffle(v)",
    "conditional argument": "return shuffle(1 if t < 16 else 2)",
    "nested conditional argument": "return shuffle(v, 1 if t < 8 else 2 if t < 16 else 3)",
    "conditional keyword": "return warp.shuffle(v, lane=1 if t else 2)",
    "short circuit argument": "return shuffle(t and v)",
    "after a loop": "for i in v:\n    if i:\n        break\nsync()",
    "while": "while vote(t):\n    t -= 1",
    "while on one line": "while t or vote(t): t = t - 1",
    "while with continue": "while vote(t):\n    t -= 1\n    if t % 2:\n        continue\n    v += 1\nreturn v",
    "while with a chain": "while 0 < vote(t) < v:\n    t -= 1",
    "while with none": "while vote(t) is not None:\n    t -= 1",
    "while with else": "while not vote(t):\n    if v:\n        break\nelse:\n    t = 0",
    "empty while": "while vote(t):\n    pass",
    "while in a while": "while t:\n    while v and vote(t):\n        v -= 1",
}


@pytest.mark.parametrize("body", ONE_CALL.values(), ids=ONE_CALL)
def test_one_call_in_the_source_is_one_call(body):
    program = decode(define(body).__code__)
    check_structure(program)
    assert len(instructions(program, Op.CALL)) == 1


def test_the_condition_of_a_while_loop_is_its_header():
    program = decode(define(ONE_CALL["while with continue"]).__code__)
    (loop,) = program.loops.values()
    header = program.blocks[loop.header]
    assert [each.op for each in header.instructions] == [Op.GLOBAL, Op.LOAD, Op.CALL, Op.BRANCH]
    assert header.live == {"t", "v"}


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("if t:\n    sync()\nelse:\n    sync()", Op.CALL),
        ("return first(v) if t else second(v)", Op.CALL),
        ("return first(1) if t else first(2.5)", Op.CALL),
        ("return t + 1 if t else v + 1", Op.OPERATOR),
    ],
)
def test_operations_that_only_look_alike_stay_apart(body, op):
    assert len(instructions(decode(define(body).__code__), op)) == 2


class RandomFunction:
    """Writes control flow whose every decision and effect is a call to a global of its own: f0(), f1(), ..."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0
        self.body = self.block(3, in_loop=False)

    def call(self, argument=""):
        self.count += 1
        return f"f{self.count - 1}({argument})"

    def expression(self, depth=2):
        if not depth or self.random.random() < 0.4:
            return self.call() if self.random.random() < 0.85 else self.random.choice(["t", "v", "1"])
        template = self.random.choice(
            ["({} and {})", "({} or {})", "(not {})", "({} if {} else {})", "({} < {} <= {})", "(t := {})", "({} + {})"]
            + ["({} is None)", self.call("{}"), self.call("key={}"), "([{} for _ in v_] == [1])"]
        )
        parts = [self.expression(depth - 1) for _ in range(template.count("{}"))]
        return template.format(*parts)

    def block(self, depth, in_loop):
        lines = [self.statement(depth, in_loop) for _ in range(self.random.randint(1, 2))]
        if self.random.random() < 0.3:
            lines.append(
                self.random.choice(["return", f"return {self.expression()}"] + ["break", "continue"] * in_loop)
            )
        return "\n".join(lines)

    def statement(self, depth, in_loop):
        kind = self.random.choice(["if", "if", "while", "for", "assign", "call"] if depth else ["assign", "call"])
        if kind in ("assign", "call"):
            return f"v = {self.expression()}" if kind == "assign" else self.call()
        head = {"if": "if {}:", "while": "while {}:", "for": "for t in range({}):"}[kind].format(self.expression())
        body = self.block(depth - 1, in_loop or kind != "if")
        if kind == "while":
            body = f"{self.call()}\n{body}"
        text = f"{head}\n{textwrap.indent(body, '    ')}"
        if self.random.random() < 0.4:
            text += f"\nelse:\n{textwrap.indent(self.block(depth - 1, in_loop), '    ')}"
        return text


def observe(execute, function, count, seed):
    """Return the calls that a function makes, and its result. It is stopped after 60 calls."""
    log, answers = [], random.Random(seed)

    def answer(number, *arguments, **keywords):
        log.append((number, arguments, keywords))
        if len(log) > 60:
            raise TimeoutError
        return answers.randrange(3)

    for number in range(count):
        function.__globals__[f"f{number}"] = functools.partial(answer, number)
    try:
        return log, execute(function, 1, 0)
    except TimeoutError:
        return log


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
def test_random_control_flow_keeps_its_meaning_and_its_calls():
    for seed in range(int(os.environ.get("BYTEWARP_DECODER_PROGRAMS", 120))):
        source = RandomFunction(seed)
        function = define(source.body, v_=[0])
        program = decode(function.__code__)
        assert not instructions(program, Op.UNSUPPORTED), source.body
        callees = Counter(each.arguments[0] for each in instructions(program, Op.CALL))
        names = Counter(each.data for each in instructions(program, Op.GLOBAL) if each.data.startswith("f"))
        assert max([*callees.values(), *names.values()], default=1) == 1, source.body
        for answers in range(3):
            expected = observe(lambda function, *arguments: function(*arguments), function, source.count, answers)
            assert observe(run, function, source.count, answers) == expected, source.body


@pytest.mark.parametrize("flags", [["-X", "no_debug_ranges"], ["-O"]], ids=" ".join)
def test_the_same_holds_under_interpreter_flags(flags, tmp_path):
    """The checks run as plain functions, compiled with their assertions, since -O would remove those."""
    script = f"""
import sys
sys.path.insert(0, {os.path.abspath(os.path.join(__file__, "../../../.."))!r})
checks = {{"__file__": {__file__!r}}}
exec(compile(open({__file__!r}, encoding="utf-8").read(), {__file__!r}, "exec", optimize=0), checks)
for name, check in list(checks.items()):
    if name.startswith("test_") and "flags" not in name:
        marks = [mark for mark in getattr(check, "pytestmark", ()) if mark.name == "parametrize"]
        for case in marks[0].args[1] if marks else [()]:
            check(*case) if isinstance(case, tuple) else check(case)
"""
    result = subprocess.run([sys.executable, *flags, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
