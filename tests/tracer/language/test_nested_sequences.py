"""A run-time index chooses among lists, tuples of any length and global arrays."""

import numpy as np
import pytest

from tests.tracer.language.oracle import agrees, fails, refused

GRID = [[1, 2, 3], [4, 5, 6]]
NEIGHBOURS = [[1, 2], [], [0, 1, 3], [2]]
RAGGED = ((1,), (2, 3.5))
CUBE = [[[1], [2, 3]], [[4, 5, 6]]]
TABLES = (np.arange(3.0), np.arange(10.0, 15.0))
NAMED = [{"taps": np.ones(2), "gain": 2}, {"taps": np.arange(4.0), "gain": 3}]


def of_the_host(i, j):
    row = GRID[i]
    return GRID[i][j], sum(row[1:]), row == [4, 5, 6], isinstance(row, list), RAGGED[i][-1], CUBE[i][-1][j]


def ragged(i, j):
    total = 0
    for neighbour in NEIGHBOURS[i + j]:
        total = 10 * total + neighbour
    return total, len(NEIGHBOURS[i]), 3 in NEIGHBOURS[i + j], bool(NEIGHBOURS[i]), sum(NEIGHBOURS[j][1:])


def tables(i, j):
    return TABLES[i][j], len(TABLES[i]), TABLES[i].sum(), NAMED[i]["taps"][j] * NAMED[i]["gain"]


def changed(i, j):
    m = [[10 * row + column for column in range(3)] for row in range(2)]
    row = m[i]
    m[i][j] += 100
    m[1][2] = -1
    for k in range(j + 1):
        m[k % 2][k] *= 2
    a, b, c = row
    return *m[0], *m[1], row[-1], a, b, c, row == m[1], m[0] != row, sum(row + [1])  # noqa: RUF005


def shared_rows(i, j):
    m = [[0] * 2] * 2
    m[i][j] = 7
    return *m[0], *m[1]


@pytest.mark.parametrize("function", [of_the_host, ragged, tables, changed, shared_rows])
def test_it_gives_pythons_answer(function):
    for i, j in (0, 0), (0, 1), (1, 0), (1, 1), (-1, 1):
        agrees(function, i, j)


def test_an_index_is_checked_against_the_chosen_row():
    def read(out, i):
        out[0] = NEIGHBOURS[i][2]

    fails(read, np.zeros(1), 0, match="index 2 is out of range")


def test_a_row_of_the_host_cannot_change():
    def store(i):
        NEIGHBOURS[i][0] = 1

    refused(store, 0, match="belongs to the host")
