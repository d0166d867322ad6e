import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, fails, launch, refused, same

X = np.array([3, -1, 4, 1, -5, 9, 2, 6], np.int64)


def test_branches_loops_and_early_exits():
    def f(x, n):
        total = found = 0
        for i in range(n):
            if x[i] < 0:
                continue
            if x[i] > 8:
                found = i
                break
            total += x[i]
        else:
            found = -1
        steps = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        else:
            steps *= 2
        return total, found, steps, 0 < found < 6, found and steps, found or 7, (k := total + 1) * k

    agrees(f, X, 8)
    agrees(f, X, 5)


@pytest.mark.parametrize("bounds", [(0, 7, 2), (7, 0, -3), (3, 3, 1), (5, 1, 1), (-4, 4, 3)])
def test_ranges(bounds):
    def f(start, stop, step):
        steps = range(start, stop, step)
        forwards = backwards = 0
        for i in steps:
            forwards = forwards * 10 + i
        for i in reversed(steps):
            backwards = backwards * 10 + i
        return forwards, backwards, len(steps), 2 in steps, 4 in steps, steps[-1] if steps else 0

    agrees(f, *bounds)


def test_parameter_is_rebound():
    def f(limit):
        if limit > 9:
            limit = 9
        return (limit,)

    assert agrees(f, 50)[0] == 9


def test_later_iterations_replace_none_and_unassigned_values():
    def f(x):
        previous, total = None, 0
        for i in range(len(x)):
            if i > 0:
                total += previous * x[i] + last  # noqa: F821
            previous, last = x[i], i
        return total, last

    agrees(f, X)


def test_unassigned_variable_fails():
    def f(out, n):
        for i in range(n):
            last = i
        out[0] = last

    fails(f, np.zeros(1), 0, match="`last` is read before it is assigned")
    same(f, np.zeros(1), 3)


def test_accumulators_take_the_type_that_they_meet():
    def f(x):
        total, a, b = 0, 0, 1
        for i in range(len(x)):
            for _ in range(2):
                if x[i] > 1:
                    total += x[i]
            a, b = b, a + b + x[i]
        return total, a, b

    agrees(f, np.array([2**31 + 5, 1, 2**31 + 7, 2**31], np.uint32))


def test_integers_widen_to_hold_both_sides():
    def f(x, n):
        best = -1
        for i in range(n):
            best = x[i]
        return (best,)

    x = np.array([2**32 - 1], np.uint32)
    assert agrees(f, x, 0)[0] == -1
    assert agrees(f, x, 1)[0] == 2**32 - 1


def test_types_belong_to_values_not_names():
    def f(x):
        v = x[0]
        v = (v, 2.5)
        v = v[0] * v[1]
        if v > 0:
            unused = (1, 2)
        else:
            unused = x  # noqa: F841
        return (v,)

    agrees(f, X)


def test_branch_on_a_constant_traces_one_arm():
    def f(out, mode: bw.Const):
        out[0] = 1 if mode == "fast" else open("missing")  # noqa: SIM115

    same(f, np.zeros(1), "fast")
    refused(f, np.zeros(1), "slow", match="open")


def test_loops_unroll_where_the_body_needs_constants():
    def f(x):
        items, mixed, total = [], (1, 2.5, (x[0], x[1])), 0
        for i in range(3):
            items.append(x[i] * 2)
            total += mixed[i] if i < 2 else mixed[i][1]
        width = 4
        while width:
            items.append(sum(items[:width]))
            width //= 2
        for k in bw.unroll(1, 6, 2):
            if x[k] > 5:
                items[0] += (0, 1, 2, 3, 4, 5)[:k][-1]
                break
        return *items, total

    agrees(f, X)


def test_deeply_nested_loops_trace_quickly():
    lines = ["def f(out, n):", " total = 0.0"]
    for depth in range(1, 15):
        lines += [f"{' ' * depth}i{depth} = 0", f"{' ' * depth}while i{depth} < n:", f"{' ' * depth} i{depth} += 1"]
    namespace = {}
    exec("\n".join([*lines, " " * 15 + "total += out[1]", " out[0] = total"]), namespace)
    same(namespace["f"], np.array([0, 2], np.float32), 1)


def test_optional_values():
    def find(x, wanted):
        for i in range(len(x)):
            if x[i] == wanted:
                return i
        return None

    def f(x, wanted):
        at = find(x, wanted)
        pair = (at, 1.5) if at is not None else None
        return (
            -1 if at is None else at,
            at == 2,
            at != 2,
            bool(at),
            at or 11,
            pair[1] if pair else 0,
            isinstance(at, int),
        )

    for wanted in (3, 4, 77):
        agrees(f, X, wanted)
    fails(lambda x: print(find(x, 77) + 1), X, match="None")


def test_unpacking():
    def f(m):
        a, (b, c), *rest = 1, m[0], m[1, 0], m[1, 1], 5
        *front, z = rest
        a, b = b, a
        return a, b, c, *front, z, *[*rest, *(a, b)]

    agrees(f, np.array([[1, 2], [3, 4]]))

    def wrong(m):
        a, b, c = m[0]
        m[0, 0] = a + b + c

    fails(wrong, np.ones((2, 2)), match="cannot unpack 2 values into 3")


def test_with():
    class Counter:
        def __init__(self, log):
            self.log = log

        def __enter__(self):
            self.log[0] += 1
            return 5

        def __exit__(self, *exception):
            self.log[1] += self.log[0]

    def f(log):
        for i in range(4):
            with Counter(log) as five, Counter(log):
                if i == 1:
                    continue
                if i == 2:
                    return
                log[2] += five

    same(f, np.zeros(3))


def test_array_cannot_outlive_its_iteration():
    def f(out, n):
        previous = bw.local(1, np.float64)
        previous[0] = 1
        for _ in range(n):
            current = bw.local(1, np.float64)
            current[0] = 0
            current[0] += previous[0] + 1
            previous = current
        out[0] = previous[0]

    refused(f, np.zeros(1), 3, match="from one iteration to the next")


def test_assert_and_raise():
    def f(n):
        assert n % 2 == 0, "odd size"
        if n > 10:
            raise ValueError(f"{n} is over {10}")

    error = fails(f, 3, match="AssertionError: odd size")
    assert error.location.line == f.__code__.co_firstlineno + 1
    fails(f, 12, match="ValueError: 12 is over 10")
    launch(f, 4)


def test_an_array_that_a_helper_allocates_is_not_kept_across_iterations():
    def filled(value):
        made = bw.local(2, np.int64)
        made[:] = value
        return made

    def kernel(out, n):
        previous = filled(0)
        for j in range(1, n):
            current = filled(j * j)
            out[0] += current[0] - previous[0]
            previous = current

    refused(kernel, np.zeros(1), 4, match="keeps an array from one iteration to the next")


def test_a_signed_result_cannot_update_an_unsigned_array():
    def kernel(x, step):
        x += step[0]

    refused(kernel, np.zeros(2, np.uint8), np.array([-1]), match="does not fit")
