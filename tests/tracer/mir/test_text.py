"""The MIR's text form round-trips, and the verifier names what is wrong."""

import pytest

from bytewarp.errors import CompileError
from bytewarp.tracer.mir.flow import Flow
from bytewarp.tracer.mir.parser import parse_module
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.mir.verifier import verify

TEXT = r"""kernel k(%0:ptr.global {name="x", alignment=16}, %1:i32 {name="x.shape[0]", nonnegative=True})
  %2:ptr.constant = table {data=x"00ff", alignment=1}
  jump -> b1(0:i32, -0.0:f32)
b1(%3:i32, %4:f32):
  %5:bool = less %3, %1 @("a # b.py", 3, "f", 0, 4, ("c.py", 1, "k", None, None, None, False), True)
  branch %5 -> b2, b3
b2:
  %6:f32 = call %4 {callee="half"}
  %7:i32 = add %3, -1:i32 {exact=True}
  jump -> b1(%7, %6)
b3:
  store %0, %4, nan:f32, -inf:f32, 1e-05:f32 {alignment=16}
  print True:bool {message="\"{}\" \u00e9\n", nested=((), (1), (1.5, None))}
  return

function half(%0:f32) -> f32
  %1:f32 = multiply %0, 0.5:f32
  return %1
"""


def test_round_trip():
    module = parse_module(TEXT)
    verify(module)
    assert format_module(module, locations=True) == TEXT
    assert format_module(parse_module(format_module(module, lines=True))) == format_module(module)
    assert module.kernel.blocks[1].operations[0].location.caller.file == "c.py"


def test_flow():
    function = parse_module(TEXT).kernel
    entry, header, body, after = function.blocks
    flow = Flow(function)
    assert flow.loops() == {header: [header, body]}
    assert flow.dominates(entry, after) and flow.dominates(header, body) and not flow.dominates(body, after)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("less %3, %1", "lesser %3, %1", "line 5 .* no operation 'lesser'"),
        ("%6:f32 =", "%6:f31 =", "no type 'f31'"),
        ("%7:i32 =", "%6:i32 =", "defined twice"),
        ("-> b2, b3", "-> b2, b4", "uses b4"),
        ("{exact=True}", "{exact=", "ends too early"),
        ("less %3, %1", "less %3, %4", "ill formed"),
        ("less %3, %1", "less %7, %1", "not defined on every path"),
        ("b1(%7, %6)", "b1(%6, %7)", r"passes \[f32, i32\]"),
        ("-> b2, b3", "-> b2", "wrong number of edges"),
        ("-1:i32", "2147483648:i32", "not a value of that type"),
        ("{alignment=16}\n  print", "{alignment=3}\n  print", "ill formed"),
        ('"half"}', '"third"}', "ill formed"),
        ("  return %1\n", "", "no terminator"),
        ("  return %1\n", "  return\n", "ill formed"),
        ("  return\n", "  return\n  return\n", "in the middle"),
    ],
)
def test_faults_are_named(right, wrong, complaint):
    assert right in TEXT
    with pytest.raises(CompileError, match=complaint):
        verify(parse_module(TEXT.replace(right, wrong)))
