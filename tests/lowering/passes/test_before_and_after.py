"""Each pass, as MIR before and after."""

import textwrap

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.errors import CompileError
from bytewarp.lowering.passes import apply_ranges, fuse_multiply_add, remove_dead_code, share_differences, simplify
from bytewarp.lowering.passes.inline import inline
from bytewarp.tracer.mir.parser import parse_module
from bytewarp.tracer.mir.printer import format_module
from bytewarp.tracer.mir.verifier import verify


def after(text, *passes):
    module = parse_module(text)
    for item in passes:
        item(module)
        verify(module)
    return format_module(module).partition("\n")[2]


def body(text):
    return textwrap.dedent(text).lstrip("\n")


def test_simplify_threads_a_conjunction():
    before = """
    kernel k(%a:bool, %b:bool, %n:i32)
      branch %a -> second, join(False:bool)
    second:
      jump -> join(%b)
    join(%both:bool):
      branch %both -> then(%n), end
    then(%m:i32):
      %x:i32 = multiply %m, 1:i32
      %y:i32 = add 2:i32, %x
      %z:i32 = add %m, 2:i32
      %unused:i32 = add %z, %z
      print %y, %z {message=""}
      jump -> end
    end:
      return
    """
    assert after(before, simplify) == body("""
      branch %0 -> b1, b3
    b1:
      branch %1 -> b2, b3
    b2:
      %3:i32 = add %2, 2:i32
      print %3, %3 {message=""}
      jump -> b3
    b3:
      return
    """)


def test_a_loop_bound_removes_the_check_and_narrows_the_index():
    before = """
    kernel k(%x:ptr.global, %size:i32 {nonnegative=True})
      %n:i64 = convert %size
      jump -> head(0:i64)
    head(%i:i64):
      %more:bool = less %i, %n
      branch %more -> turn, end
    turn:
      %negative:bool = less %i, 0:i64
      %from_end:i64 = add %i, %n
      %place:i64 = select %negative, %from_end, %i
      %a:u64 = convert %place
      %b:u64 = convert %n
      %inside:bool = less %a, %b
      check %inside, %i {message="", exception="IndexError"}
      %p:ptr.global = offset %x, %place {scale=4}
      store %p, 0.0:f32 {alignment=4}
      %next:i64 = add %i, 1:i64
      jump -> head(%next)
    end:
      return
    """
    result = after(before, apply_ranges, simplify)
    assert "check" not in result and "select" not in result and "64" not in result
    assert "check" in after(before.replace("less %i, %n", "less_equal %i, %n"), apply_ranges, simplify)


def test_fusion_leaves_a_product_that_is_needed_alone():
    before = """
    kernel k(%a:f32, %b:f32, %c:f32)
      %p:f32 = multiply %a, %b {contract=True}
      %s:f32 = subtract %c, %p {contract=True}
      %q:f32 = multiply %a, %c {contract=True}
      %t:f32 = add %q, %b {contract=True}
      print %s, %t, %q {message=""}
      return
    """
    assert after(before, fuse_multiply_add, remove_dead_code) == (
        "  %3:f32 = negate %0\n  %4:f32 = fma %3, %1, %2\n  %5:f32 = multiply %0, %2 {contract=True}\n"
        "  %6:f32 = add %5, %1 {contract=True}\n"
        '  print %4, %6, %5 {message=""}\n  return\n'
    )


def doubling(levels, leaf):
    lines = ["kernel k(%x:f32)", f'%y:f32 = call %x {{callee="f{levels}"}}', "return"]
    lines += ["function f0(%x:f32) -> f32", leaf, "return %x"]
    for level in range(levels):
        call = f'{{callee="f{level}"}}'
        lines += [f"function f{level + 1}(%x:f32) -> f32", f"%y:f32 = call %x {call}", f"%z:f32 = call %y {call}"]
        lines += ["return %z"]
    return "\n".join(lines)


def test_inlining_is_bounded():
    assert after(doubling(3, "%y:f32 = negate %x"), inline).count("negate") == 8
    assert len(after(doubling(40, "%y:f32 = negate %x"), inline).splitlines()) < 2000
    with pytest.raises(CompileError, match="once its helpers are inlined"):
        after(doubling(40, "%y:ptr.local = local {size=4, alignment=4}"), inline)


def test_inlining_chains_locations_and_keeps_recursion():
    module = parse_module("""
    kernel k()
      call {callee="f"} @("user.py", 1)
      return
    function f()
      call {callee="g"} @("user.py", 2)
      return
    function g()
      call {callee="g"}
      return
    """)
    inline(module)
    call = module.kernel.blocks[0].operations[0]
    assert [link.line for link in call.location.chain()] == [2, 1]
    assert call.attributes == {"callee": "g", "recursive": True} and set(module.functions) == {"k", "g"}


def test_differences_that_become_floats_share_one_subtraction():
    before = """
    kernel k(%a:i32, %b:i32)
      %first:i32 = subtract %a, %b
      %x:f32 = convert %first
      %c:i32 = add %a, 9:i32
      %d:i32 = add %b, 8:i32
      %second:i32 = subtract %c, %d
      %y:f32 = convert %second
      %other:i32 = subtract %b, %a
      %z:f32 = convert %other
      print %x, %y, %z {message=""}
      return
    """
    assert body(after(before, share_differences, remove_dead_code)) == body("""
      %2:i32 = subtract %0, %1
      %3:f32 = convert %2
      %4:i32 = add %2, 1:i32
      %5:f32 = convert %4
      %6:i32 = subtract %1, %0
      %7:f32 = convert %6
      print %3, %5, %7 {message=""}
      return
    """)


def test_shared_differences_wrap_as_the_originals_do():
    @bw.kernel
    def distances(out, a, b):
        for n in bw.unroll(4):
            out[n] = np.float64((a[0] + np.int32(3 * n)) - (b[0] + np.int32(n)))

    a, b, out = np.int32([2**31 - 4]), np.int32([-1]), np.zeros(4)
    distances[1, 1](out, a, b)
    assert out.tolist() == [2**31 - 3, 2**31 - 1, -(2**31) + 1, -(2**31) + 3]
