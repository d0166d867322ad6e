"""Tables of roots of unity, computed on the host in float64."""

from typing import Any, TypeAlias

import numpy as np

Table: TypeAlias = np.ndarray[Any, Any]

_MAX_DIRECT_COLUMNS = 1 << 13
_RUN = 64


def _roots(numerators: Table, n: int) -> Table:
    """Return exp(-2πi numerators / n). Quarter turns are exact, and leave a small angle with a small rounding error."""
    quarters, rest = np.divmod(4 * (numerators % n) + n // 2, n)
    roots: Table = np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp(-0.5j * np.pi * ((rest - n // 2) / n))
    return roots


def _outer_roots(rows: Table, columns: int, n: int) -> Table:
    """Return exp(-2πi row column / n). In a long row, most roots are a neighbour's plus a small correction."""
    if columns <= _MAX_DIRECT_COLUMNS:
        return _roots(np.outer(rows, np.arange(columns)), n)
    anchors = _roots(np.outer(rows, np.arange(0, columns, _RUN)), n)[:, :, None]
    roots: Table = anchors * np.expm1(-2j * np.pi / n * np.outer(rows, np.arange(_RUN)))[:, None, :]
    roots += anchors
    return roots.reshape(len(rows), -1)[:, :columns]


def _frozen(table: Table, dtype: type) -> Table:
    """A kernel need not compare an array that can never be written at each launch."""
    return np.frombuffer(table.astype(dtype, copy=False).tobytes(), dtype).reshape(table.shape)


def twiddles(radix: int, span: int, split: int, dtype: type) -> tuple[Table, Table]:
    """Return the factors that join `radix` transforms of length `span`, as two small tables.

    exp(-2πi power k / (radix span)) is `fine[power % split, k] * coarse[power // split, k]`. One product costs less
    than the loads that it saves, and unlike repeated multiplication it lets no error build up.
    """
    fine, coarse = (
        _frozen(_outer_roots(rows, span, radix * span), dtype)
        for rows in (np.arange(min(split, radix)), np.arange(0, radix, split))
    )
    return fine, coarse


def powers(count: int, n: int, dtype: type, step: int = 1) -> Table:
    """Return exp(-2πi k / n) for every `step`th k below `count`."""
    return _frozen(_roots(np.arange(0, count, step), n), dtype)


def split_powers(count: int, n: int, split: int, dtype: type) -> tuple[Table, Table]:
    """Return two small tables, such that exp(-2πi k / n) is `fine[k % split] * coarse[k // split]`."""
    return powers(min(split, count), n, dtype), powers(count, n, dtype, split)


def dft_matrix(rows: int, columns: int, n: int, dtype: type) -> Table:
    """Return exp(-2πi row column / n)."""
    return _frozen(_outer_roots(np.arange(rows), columns, n), dtype)


def chirp(n: int, padded: int, dtype: type) -> tuple[Table, Table]:
    """Return Bluestein's chirp exp(-πi k² / n), and the spectrum of its conjugate wrapped around `padded` points."""
    half = _roots(np.arange(n // 2 + 1, dtype=np.int64) ** 2, 2 * n)
    weights = np.concatenate([half, (-1) ** n * half[(n - 1) // 2 : 0 : -1]])  # (n - k)² = k² + n² - 2nk
    wrapped = np.zeros(padded, np.complex128)
    wrapped[:n] = weights.conj()
    wrapped[padded - n + 1 :] = weights[:0:-1].conj()
    return _frozen(weights, dtype), _frozen(np.fft.fft(wrapped, out=wrapped), dtype)
