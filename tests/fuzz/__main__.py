"""Runs the random programs of a range of seeds, goes on after failures and prints them: `python -m tests.fuzz`."""

import argparse
import collections
import os
import random
import time

from tests.fuzz.array_programs import ArrayGenerator, compare_arrays
from tests.fuzz.comparison import compare, source
from tests.fuzz.generator import Generator
from tests.fuzz.structures import StructureGenerator


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="the number of programs")
    parser.add_argument("--size", type=int, default=7, help="the most statements at the top of a program")
    parser.add_argument("--arrays", action="store_true", help="write programs of array values, not of numbers")
    parser.add_argument("--opt", type=int, help="LLVM's optimisation level; 0 compiles fastest")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--show", action="store_true", help="print the source of each program that fails")
    arguments = parser.parse_args()
    os.environ["BYTEWARP_CACHE_SIZE"] = "0"  # No program is compiled twice.
    options = {} if arguments.opt is None else {"opt": arguments.opt}
    counts, start = collections.Counter(), time.monotonic()
    for seed in range(arguments.first, arguments.first + arguments.count):
        generator = ArrayGenerator if arguments.arrays else StructureGenerator if seed % 2 else Generator
        program = generator(random.Random(seed), arguments.size).program()
        check = compare_arrays if arguments.arrays else compare
        try:
            counts["agreed" if check(program, seed, **options) else "had nothing to compare"] += 1
        except Exception as error:
            counts["failed"] += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:300]}", flush=True)
            if arguments.show:
                print(program if arguments.arrays else f"x0, x1, ... are {program.dtypes}\n{source(program)}")
        is_last = counts.total() == arguments.count or time.monotonic() - start > arguments.seconds
        if is_last or counts.total() % 1000 == 0:
            print(f"up to seed {seed}, in {time.process_time():.0f} s of CPU: {dict(counts)}", flush=True)
        if is_last:
            break
    raise SystemExit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
