"""The solver against enumeration."""

import itertools
import random

from bytewarp.lowering.analysis.solver import All, Either, at_most, constant, equal, is_impossible

ATOMS, REACH = 3, 4


def formula(chance, depth):
    if depth and chance.random() < 0.4:
        return chance.choice([All, Either])([formula(chance, depth - 1) for _ in range(2)])
    terms = tuple((atom, factor) for atom in range(ATOMS) if (factor := chance.choice([0, 0, 1, -1, 2, -3, 4, 6, -7])))
    return chance.choice([at_most, at_most, equal])((terms, 0), constant(chance.randint(-9, 9)))


def holds(part, point):
    if isinstance(part, (All, Either)):
        return (all if isinstance(part, All) else any)(holds(it, point) for it in part.parts)
    return sum(factor * point[atom] for atom, factor in part[0]) + part[1] <= 0


def test_it_refutes_only_what_is_false_and_nearly_all_of_that():
    chance, points = random.Random(1), list(itertools.product(range(-REACH, REACH + 1), repeat=ATOMS))
    box = [(((atom, sign),), -REACH) for atom in range(ATOMS) for sign in (1, -1)]
    false = refuted = 0
    for _ in range(600):
        question = All([formula(chance, 2) for _ in range(4)])
        possible, impossible = any(holds(question, point) for point in points), is_impossible([*box, question])
        assert not (possible and impossible), question
        false, refuted = false + (not possible), refuted + impossible
    assert false > 200 and refuted > 0.95 * false
