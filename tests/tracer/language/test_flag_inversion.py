"""`~` is refused only on an int that may be a combined `IntFlag`."""

import enum

from tests.tracer.language.oracle import agrees, refused


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


def test_a_plain_int_is_inverted_beside_flags():
    agrees(lambda n, flag: (n & Access.READ, flag | n, ~n, ~n if n & flag else ~(n + 1)), 6, Access.WRITE)


def test_a_combined_flag_is_followed_through_loops_and_calls():
    def grant(bits):
        return [bits | Access.READ]

    def f(bits, count):
        for _ in range(count):
            print(~bits)
            bits = grant(bits)[0] & 3

    refused(f, 2, 3, match="cannot tell this int from a Access")
