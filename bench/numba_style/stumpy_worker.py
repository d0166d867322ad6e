"""Runs STUMPY on request, in a process of its own: `python stumpy_worker.py bytewarp|numba-cuda LENGTH`.

Each line of input names a function. The answer is a line of JSON: the seconds, the distances and the neighbours.
"""

import json
import sys
import time
import warnings

import numpy as np

WINDOW = 50


def series(length):
    return np.random.default_rng(0).standard_normal(length).cumsum()


def main(side, length):
    if side == "bytewarp":
        from bytewarp import cuda

        cuda.install()
    elif not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # NumPy 2.5 dropped the name, and numba-cuda 0.30 still imports it.
    import stumpy

    warnings.simplefilter("ignore")
    values = series(int(length))
    for name in sys.stdin:
        start = time.perf_counter()
        profile = getattr(stumpy, name.strip())(values, WINDOW)
        print(json.dumps([time.perf_counter() - start, *profile[:, :2].astype(float).T.tolist()]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
