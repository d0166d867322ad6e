"""Requests to the launcher, through real launches: facts that are compiled in, and parameters that are supplied."""

import dataclasses

import numpy as np
import pytest

import bytewarp as bw
from bytewarp import extend, tma
from bytewarp.core.configuration import parse_subscript
from bytewarp.core.variants import table
from bytewarp.extend import Constant, Value, ops, types
from bytewarp.tracer.intrinsic import Primitive
from bytewarp.tracer.requests import Question
from tests.listings import opcodes

LAUNCHES = 8
"""Enough for a repeated launch to take its fastest path."""


@Primitive
def known_length(context, view):
    """The length of a view as a constant, or -1."""
    shape = context.request_shape(context.array(view, "the view"), 8)
    return -1 if shape is None else shape[0]


@Primitive
def required(context, number):
    if (value := context.request_value(number, 8)) is None:
        raise bw.CompileError("this must be a small constant")
    return value


def through_a_helper(view):
    return known_length(view)


def row_lengths(x, y, out):
    for i in range(len(x)):
        out[:] = through_a_helper(x[i]), through_a_helper(y[i]), known_length(x[i, 1:])


def lengths_of(kernel, first, second):
    out = bw.zeros(3, np.int64)
    x, y = (bw.zeros((2, 16), np.float32)[:, :width] for width in (first, second))
    for _ in range(LAUNCHES):
        kernel[1, 1](x, y, out)
    return out.to_host().tolist()


def test_a_small_extent_is_compiled_in_and_becomes_a_condition():
    kernel = bw.kernel(row_lengths)
    for _ in range(2):
        assert lengths_of(kernel, 9, 12) == lengths_of(kernel, 16, 9) == [-1, -1, -1]
        assert lengths_of(kernel, 3, 4) == [3, 4, 2]
        assert lengths_of(kernel, 8, 4) == [8, 4, 7]
        assert lengths_of(kernel, 3, 12)[::2] == [3, 2]
    assert kernel.cache_info().compiles == 4


def test_only_the_requested_extent_is_a_condition():
    @bw.kernel
    def total(x, out):
        for row in x:
            for k in bw.unroll(required(len(row))):
                out[0] += row[k]

    for rows in (2, 5, 100):
        total[1, 1](np.ones((rows, 4), np.int32), out := np.zeros(1, np.int32))
        assert out[0] == 4 * rows
    assert total.cache_info().compiles == 1
    with pytest.raises(bw.CompileError, match="small constant"):
        total[1, 1](np.ones((2, 12), np.int32), out)


def test_an_int_argument_can_be_requested_but_no_number_that_threads_compute():
    @bw.kernel
    def kernel(x, n, out):
        out[:] = required(n + 1), known_length(x[: bw.global_id() + 1]), known_length(x[: x[0]])

    for n in (0, 5, 0, 0, 0, 0, 0, 0, 7):
        kernel[1, 1](x := bw.to_device(np.ones(4, np.int32)), n, out := bw.zeros(3, np.int64))
        assert out.to_host().tolist() == [n + 1, -1, -1]
    with pytest.raises(bw.CompileError, match="small constant"):
        kernel[1, 1](x, -2, out)


def test_past_the_bound_a_request_is_declined(monkeypatch):
    monkeypatch.setattr(table, "_MAX_SPECIALISED", 2)
    kernel = bw.kernel(row_lengths)
    assert [lengths_of(kernel, width, 2)[0] for width in (2, 3, 4, 5, 6)] == [2, 3, -1, -1, -1]
    assert kernel.cache_info().compiles == 3


def test_compile_answers_from_its_examples_and_declines_for_types():
    kernel, out = bw.kernel(lambda x, out: out.fill(required(x.shape[1]) * 1001)), np.zeros(1, np.int64)
    assert "5005" in kernel.compile(np.zeros((2, 5)), out, arch="sm_90").ptx
    with pytest.raises(bw.CompileError, match="small constant"):
        kernel.compile(bw.argument_type("float64[:, ::1]"), out, arch="sm_90")


def stamp(module):
    """Store the alignment of the second argument in place of 0, and its length in place of 1."""
    pointer, length = module.kernel.parameters[2:4]
    answers = extend.request_alignment(module, pointer, 64), extend.request_value(module, length, 100)
    for operation in module.kernel.operations():
        if operation.opcode is ops.STORE:
            operation.operands[1] = Constant(types.I64, answers[operation.operands[1].value] or -1)


def two_stores(out, x):
    out[0] = 0
    out[1] = 1


def test_a_transforms_facts_select_variants_in_memory_and_on_disk(cache):
    out, memory = bw.zeros(2, np.int64), bw.zeros(512, np.uint8)
    memory = memory[-memory.pointer % 128 :]
    cases = {(16, 7): [16, 7], (32, 7): [32, 7], (128, 7): [64, 7], (64, 7): [64, 7], (16, 200): [16, -1]}
    for expected_counts in ((0, 4), (4, 0)):
        kernel = bw.kernel(two_stores, transforms=[stamp])
        for (start, length), expected in cases.items():
            for _ in range(LAUNCHES):
                kernel[1, 1](out, memory[start : start + length])
                assert out.to_host().tolist() == expected
        assert kernel.cache_info()[1:] == expected_counts


@pytest.mark.parametrize("kind", ["value", "alignment", "at_least"])
def test_a_fact_holds_wherever_the_answer_is_the_same(kind):
    question, numbers = Question(kind, 0, 8), range(-20, 40)
    for number in numbers:
        answer, fact = question.answer([number])
        same = [it for it in numbers if question.answer([it])[0] == answer]
        assert fact.holds([number]) and all(it in same for it in numbers if fact.holds([it]))
        assert answer is None or all(fact.holds([it]) for it in same)


def supply_scratch(module):
    for at in extend.rewrite(module):
        if at.operation.opcode is workspace:
            at.replace(extend.request_scratch(module, 8, *at.operation.operands, "threads", zeroed=True))


@extend.intrinsic(transform=supply_scratch, effects=extend.Effect.ALLOCATE)
def workspace(context, like):
    """Zeros, with room for an int64 array as long as `like` for each thread."""
    view = context.array(like, "the model")
    (pointer,) = context.emit(workspace, [context.index(view.shape[0])], [types.GLOBAL])
    return extend.Array.contiguous(pointer, [1 << 30], np.dtype(np.int64))


def test_each_launch_gets_scratch_memory_of_its_own_size():
    @bw.kernel
    def reverse(x, out):
        i, n = bw.global_id(), len(x)
        mine, spare = workspace(x)[i * n :], workspace(x)
        for k in range(n):
            mine[k] += x[k] + i
            spare[i * n + k] = -1
        for k in range(n):
            out[i, k] = mine[n - 1 - k]

    for blocks, n in [(1, 4)] * LAUNCHES + [(5, 1000)]:
        reverse[blocks, 32](bw.to_device(x := np.arange(n)), out := bw.zeros((32 * blocks, n), np.int64))
        np.testing.assert_array_equal(out.to_host(), x[::-1] + np.arange(32 * blocks)[:, None])
    assert reverse.cache_info().compiles == 1


def store_to_the_array_instead(module):
    descriptor = extend.request_tensor_map(module, module.kernel.parameters[0], (4, 8))
    for operation in module.kernel.operations() if descriptor else ():
        if operation.opcode is tma.store:
            operation.operands[1] = descriptor


def store_a_box(array, fallback):
    tile = bw.shared_tile(fallback.box, fallback.dtype, fallback.swizzle)
    tile[bw.thread_idx.y, bw.thread_idx.x] = 7
    tma.fence()
    bw.sync_threads()
    if bw.thread_idx.x == bw.thread_idx.y == 0:
        tma.store(fallback, (1, 8), tile)
        tma.commit()
        tma.wait(0)


def test_a_tensor_map_is_supplied_where_the_array_allows_one(cache):
    if bw.current_device().compute_capability < (9, 0):
        pytest.skip("needs TMA")
    expected = np.zeros((6, 16), np.float32)
    expected[1:5, 8:] = 7
    for _ in ("compiled", "from the disk"):
        kernel = bw.kernel(store_a_box, transforms=[store_to_the_array_instead])
        for suits in [True] * LAUNCHES + [False, True]:
            array, other = bw.zeros((6, 16), np.float32), bw.zeros((6, 16), np.float32)
            kernel[1, (8, 4)](array if suits else array[::-1], bw.TensorMap(other, (4, 8)))
            np.testing.assert_array_equal((array if suits else other).to_host(), expected)
            assert not (other if suits else array).to_host().any()
    assert kernel.cache_info().compiles == 0
    kernel[1, (8, 4)](on_host := np.zeros((6, 16), np.float32), bw.TensorMap(other, (4, 8)))
    np.testing.assert_array_equal(on_host, expected)


def write_gradient_instead(module):
    gradient = extend.request_gradient(module, module.kernel.parameters[0], np.int64)
    for operation in module.kernel.operations():
        operation.operands = [gradient if it is module.kernel.parameters[0] else it for it in operation.operands]


def test_the_caller_of_a_launch_supplies_a_gradient_array():
    kernel = bw.kernel(two_stores, transforms=[write_gradient_instead])
    out, x, gradient = (bw.to_device(np.full(2, 9)) for _ in range(3))
    kernel._prepare(parse_subscript((1, 1), int), (out, x), {"out": gradient}).run()
    assert out.to_host().tolist() == [9, 9] and gradient.to_host().tolist() == [0, 1]
    with pytest.raises(bw.LaunchError, match="gradient"):
        kernel[1, 1](out, x)


def append_a_parameter(module):
    module.parameters.append(dataclasses.replace(module.parameters[-1], name="more"))
    module.kernel.parameters.append(Value(module.parameters[-1].type))


def drop_a_parameter(module):
    del module.parameters[-1], module.kernel.parameters[-1]


def swap_two_arrays(module):
    for parameters in (module.parameters, module.kernel.parameters):
        parameters[:] = parameters[2:] + parameters[:2]


def forget_the_parameters(module):
    module.parameters = []


@pytest.mark.parametrize("option", ["passes", "transforms"])
@pytest.mark.parametrize("change", [append_a_parameter, drop_a_parameter, swap_two_arrays, forget_the_parameters])
def test_only_a_request_may_change_the_parameters(change, option):
    with pytest.raises(bw.CompileError, match=f"{change.__name__} changed the kernel's parameters"):
        bw.kernel(two_stores, **{option: [change]})[1, 1](np.zeros(2), np.zeros(2))


def test_a_safe_kernel_takes_no_transform():
    with pytest.raises(bw.SafetyError, match="transforms"):
        bw.kernel(two_stores, safe=True, transforms=[stamp])


def test_a_requested_extent_still_proves_a_stated_shape():
    @bw.kernel(safe=True, shapes={"x": "n k", "weights": "k", "out": "n"})
    def weigh(x, weights, out: bw.DisjointSlice):
        for i in out.indices():
            out[i] = sum([x[i, k] * weights[k] for k in bw.unroll(required(len(weights)))])

    arguments = np.ones((4, 3)), np.arange(3.0), np.zeros(4)
    weigh[1, 4](*arguments)
    assert arguments[2].tolist() == [3] * 4
    assert "check" not in opcodes(weigh.compile(*arguments))
