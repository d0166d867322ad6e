"""Arrays and records of text, `datetime64` and `timedelta64` give NumPy's results."""

import numpy as np
import pytest

import bytewarp as bw
from tests.tracer.language.oracle import agrees, launch, refused, same

PERSON = np.dtype([("name", "S5"), ("score", "f4"), ("city", "U3"), ("born", "M8[D]"), ("spare", "V3")])
EPOCH = np.datetime64("2000-03-01")


def test_a_record_keeps_the_fields_that_a_kernel_does_not_touch():
    def double(people):
        for person in people:
            person["score"] *= 2

    people = np.array([(b"ann", 1.5, "Åre", "1990-01-02", b"xyz"), (b"bobby", 2, "", "NaT", b"abc")], PERSON)
    assert same(double, people[["name", "score", "city", "spare"]].copy())[0]["score"].tolist() == [3, 4]

    def read_spare(people):
        people[0]["spare"] = people[1]["spare"]

    refused(read_spare, people, match="an element of .V3")


def test_text_is_copied_cut_and_padded():
    def shuffle(letters, words, names):
        for i in range(len(letters)):
            if letters[i] in (b"a", b""):
                letters[i] = b"?"
            else:
                letters[i] = words[i]
        words[0], words[1] = letters[1], "toolong"
        names[:] = names[::-1]
        names[0] = "é"

    same(shuffle, np.array([b"a", b"b", b""]), np.array([b"one", b"two", b"x"]), np.array(["αβ", "c", "de"]))


@pytest.mark.parametrize("word", [b"", b"ab", b"abc", b"a\0c", b"b"])
def test_text_compares_as_bytes_do(word):
    def facts(words, letters):
        word = words[0]
        comparisons = word == b"ab", word != words[1], word < b"abc", b"ab" >= word, word == "ab", word == b"ab\0"
        return *comparisons, len(word), sum(word), bool(word), words[1][-1], ord(letters[0]), type(word) is np.bytes_

    agrees(facts, np.array([word, b"ab"], "S3"), np.array(["é"]))


@pytest.mark.parametrize(("date_unit", "span_unit"), [("D", "D"), ("s", "ms"), ("M", "h")])
def test_arithmetic_on_times(date_unit, span_unit):
    def compute(dates, spans, start, later, gaps, months, numbers):
        for i in range(len(dates)):
            date, span = dates[i], spans[i]
            later[i, 0], later[i, 1], later[i, 2] = date + span, start - span, max(date, dates[0])
            gaps[i, 0], gaps[i, 1], gaps[i, 2] = date - EPOCH, abs(span) * 3 + np.timedelta64(i, "m"), -span / 2
            gaps[i, 3], gaps[i, 4], gaps[i, 5] = span * 1.5, span % spans[0], span // -4
            months[i] = date
            numbers[i, 0], numbers[i, 1], numbers[i, 2] = span / spans[0], span // spans[0], date.astype(np.int64)
            numbers[i, 3], numbers[i, 4], numbers[i, 5] = date < start, date != date, date >= np.datetime64("2001")

    dates = np.array(["2024-02-29", "1969-12-31", "NaT", "1900-03-01", "2000-01-31"], f"M8[{date_unit}]")
    spans = np.array([7, -9, 3, "NaT", 0], f"m8[{span_unit}]")
    outputs = np.zeros((5, 3), "M8[ms]"), np.zeros((5, 6), "m8[ms]"), np.zeros(5, "M8[M]"), np.zeros((5, 6))
    same(compute, dates, spans, np.datetime64("2010-05-06T07"), *outputs)


def test_times_accumulate_and_go_through_ufuncs():
    def total(spans, out):
        total = np.timedelta64(0, "s")
        for span in spans:
            if not np.isnat(span):
                total += np.maximum(span, np.timedelta64(-1, "s"))
        out[0] = total

    same(total, np.array([5, "NaT", -7], "m8[s]"), np.zeros(1, "m8[ms]"))


def test_two_dates_cannot_be_added():
    refused(lambda dates: dates[0] + dates[0], np.zeros(1, "M8[D]"), match="does not take datetime64")


def test_a_byte_swapped_argument_shows_its_own_dtype():
    def facts(x):
        return x.dtype == np.float32, x[1:].dtype.isnative, x.dtype == ">f4", x[0].dtype.isnative, (x.copy() + 1)[1]

    agrees(facts, np.arange(3, dtype=">f4"))


def test_a_copy_of_a_byte_swapped_argument_shows_its_dtype():
    def facts(x):
        total = x.copy()
        for _ in range(int(x[2])):
            total = total + x
        return *[copy.dtype.isnative for copy in (x.copy(), np.array(x), x.flatten(), x[[0]], x + 1)], total[1]

    agrees(facts, np.arange(3, dtype=">f4"))


def test_the_bytes_of_a_byte_swapped_argument_cannot_be_viewed():
    refused(lambda x: print(x.view(np.uint8)[3]), np.arange(3, dtype=">i4"), match="byte-swapped")


def test_local_memory_may_take_a_byte_swapped_arguments_dtype():
    def swap(x):
        held = bw.local(1, x.dtype)
        held[0], x[0] = x[0], x[1]
        x[1] = held[0]

    launch(swap, x := np.arange(2, dtype=">i4"))
    assert x.tolist() == [1, 0]
