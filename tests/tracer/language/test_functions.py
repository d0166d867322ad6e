import contextlib
import functools
import itertools
import math
import operator

import numpy as np
import pytest

import bytewarp as bw
from bytewarp.tracer.options import TraceOptions
from bytewarp.tracer.signature import ArrayType
from bytewarp.tracer.trace import trace_kernel
from tests.tracer.language.oracle import agrees, fails, refused, same

X = np.array([3, -1, 4, 1, -5, 9, 2, 6], np.int64)


def weighted(a, b=2, /, c=3, *rest, d=4, **more):
    return a + 10 * b + 100 * c + 1000 * d + sum(rest) + more.get("e", 0) * len(more)


def doubled(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return 2 * function(*arguments, **keywords)

    return wrapper


def test_every_kind_of_argument():
    twice, preset = doubled(weighted), functools.partial(weighted, 7, d=1)

    def f(n):
        options = {"d": n, "e": 2}
        return (
            weighted(n),
            weighted(n, 1, 2, 3, 4, d=5, e=6),
            weighted(*(n, n), c=1, **options),
            twice(n, c=0),
            preset(n),
            functools.partial(weighted, n, e=n)(1),
            doubled(lambda v, k=n: v * k)(3),
        )

    agrees(f, 5)


def test_decorated_kernel():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*arguments, **keywords):
            function(*arguments, **keywords)

        return wrapper

    @logged
    def f(out, n):
        out[0] = n

    assert same(f, np.zeros(1), 3)[0][0] == 3


def test_closures_share_their_cells():
    def f(x):
        count = 0

        def bump(by):
            nonlocal count
            count += by
            return count

        def adder(k):
            return lambda v: v + k + count

        add = adder(x[0])
        for v in x:
            if v > 0:
                bump(v)
        late = [lambda: i for i in range(3)]  # noqa: B023
        return count, add(1), bump(1), add(1), late[0]()

    agrees(f, X)


def test_closure_argument_does_not_recompile():
    @bw.kernel
    def apply(function, x, y):
        y[bw.global_id()] = function(x[bw.global_id()])

    def scale(k):
        y = np.zeros(8)
        apply[1, 8](lambda v: v * k, X, y)
        return y

    for k in (2, -3, 7):
        np.testing.assert_array_equal(scale(k), X * k)
    assert apply.cache_info().compiles + apply.cache_info().disk_hits == 1


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def is_even(n):
    return True if n == 0 else is_odd(n - 1)


def is_odd(n):
    return False if n == 0 else is_even(n - 1)


def deepest(x, node, depth):
    if node >= len(x):
        return depth, 0.0
    left, right = deepest(x, 2 * node + 1, depth + 1), deepest(x, 2 * node + 2, depth + 1)
    return max(left[0], right[0]), left[1] + right[1] + x[node]


def test_recursion():
    def f(x, n):
        visits = [0]

        def walk(k):
            visits[0] += 1
            if k:
                walk(k - 1)
                walk(k - 1)

        walk(n - 6)
        return fibonacci(n), fibonacci(12), is_even(n), *deepest(x, 0, 0), visits[0]

    agrees(f, X, 9)


def test_endless_recursion():
    def forever(n):
        return forever(n + 1)

    refused(lambda n: print(forever(n)), 1, match="never ends")

    def deep(n):
        return 0 if n == 0 else deep(n - 1) ^ n

    fails(lambda n: print(deep(n)), 10**7, match="RecursionError")


def test_helpers_are_traced_once():
    lines = ["def level0(v): return v * 3"]
    lines += [f"def level{n}(v): return level{n - 1}(v) + level{n - 1}(v + 1)" for n in range(1, 12)]
    namespace = {}
    exec("\n".join([*lines, "def kernel(x): x[0] = level11(x[0])"]), namespace)
    trace = trace_kernel(namespace["kernel"], [ArrayType(np.dtype(np.int64), 1)], TraceOptions())
    assert len(trace.module.functions) == 13
    same(namespace["kernel"], X)


def grid_stride(n):
    i = bw.global_id()
    while i < n:
        yield i
        i += bw.global_size()


def test_grid_stride_generator():
    @bw.kernel
    def increment(x):
        for i in grid_stride(len(x)):
            x[i] += i

    x = np.ones(1000)
    increment[3, 32](x)
    np.testing.assert_array_equal(x, np.arange(1000) + 1)


def framed(x):
    yield 100
    for v in x:
        if v < 0:
            continue
        for k in range(v % 3):
            yield v * 10 + k
        if v == 9:
            return
    yield 200


def chained(x):
    yield from framed(x)
    yield from (1, 2)


def digest(items):
    result = 0
    for item in items:
        result = (result * 31 + item) % 1000003
    return result


@pytest.mark.parametrize("x", [X, X[:4], X[:0]])
def test_generators(x):
    def f(x):
        items = framed(x)
        first = next(items)
        pairs = digest(a * b + i for i, (a, b) in enumerate(zip(chained(x), x, strict=False), 1))
        return first, digest(items), next(items, -1), digest(chained(x)), pairs

    agrees(f, x)


def test_reducers():
    def f(x):
        scale = x[0]
        return (
            sum(v * scale for v in x if v > 0),
            any(v > 8 for v in x),
            all(v > 0 for v in x),
            max(x),
            min(abs(v) for v in x),
            max(range(len(x)), key=lambda i: x[i]),
            min((v for v in x if v > 99), default=-7),
            min(x[0], 2, x[2]),
            max((x[0], 1), (x[0], 2))[1],
            sum(i * j for i in range(3) for j in range(i)),
            sum(v / 2 for v in (x[0], 2.5, True)),
            sum(v for v in (x[0], x[1], x[2]) if v > 0),
            math.prod(x[:4]),
            functools.reduce(operator.xor, x),
            digest(map(operator.mul, x, reversed(x))),
            digest(filter(lambda v: v % 2, x)),
            digest(i * j for i, j in itertools.product(range(len(x)), x)),
            digest(itertools.chain(x, range(3), itertools.repeat(4, 2))),
            digest(a - b for a, b in itertools.pairwise(itertools.islice(x, 1, 7, 2))),
            digest(i * 3 + j for i, j in np.ndindex(len(x), 2)),
        )

    agrees(f, X)


def test_comprehensions_lists_and_dicts():
    def f(x, i):
        squares = [x[k] ** 2 for k in range(4)]
        grid = [[a * b for a in squares[:2]] for b in (1, 2) if b]
        alias = grid[1]
        alias[0] += 1
        squares[i] = -1
        squares += [5]
        squares.insert(0, squares.pop())
        table = {name: x[k] for k, name in enumerate("abc")} | dict(d=4)
        table["e"] = table.pop("a")
        by_code = {1: 2.5, 2: 3.5}
        return (
            *squares,
            *grid[1],
            squares[i],
            squares[-i],
            *table.values(),
            "a" in table,
            by_code[i],
            by_code.get(i + 5, 0),
            *tuple(v + 1 for v in squares),
            *sorted(squares, reverse=True),
            squares.index(-1),
            x[2] in (1, 4),
            i in {1, 3},
            (x[0], i) < (3, 5),
            squares == [1],
        )

    agrees(f, X, 2)


def test_objects_shared_through_generators():
    def f(x):
        state, items = [0], iter(x)

        def running():
            for v in x:
                state[0] += v
                yield state

        for seen in running():
            seen[0] += 1
        return state[0], digest(a * b for a, b in zip(items, (10 * v for v in items), strict=False))

    agrees(f, X)


def test_generator_as_context_manager():
    @contextlib.contextmanager
    def bracket(x):
        x[0] += 1
        yield 3
        x[0] *= 2

    def f(x):
        with bracket(x) as three:
            x[0] += three

    same(f, X)


def test_recursive_generator_is_refused():
    def walk(x, node):
        if node < len(x):
            yield x[node]
            yield from walk(x, 2 * node + 1)

    refused(lambda x: print(sum(walk(x, 0))), X, match="generator walk recurses")


def test_user_iterator():
    class Countdown:
        def __init__(self, n):
            self.n = n

        def __iter__(self):
            return self

        def __next__(self):
            if self.n == 0:
                raise StopIteration
            self.n -= 1
            return self.n

    agrees(lambda n: (digest(Countdown(n)),), 5)


def test_import_inside_a_kernel():
    def f(v):
        import math as m
        from operator import neg

        return m.sqrt(v), neg(v)

    agrees(f, 2.0)
