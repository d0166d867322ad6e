"""Makes bench/ importable, for the kernels that the tests share with it."""

import tests.bench.conftest  # noqa: F401
