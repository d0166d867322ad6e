"""Makes bench/ importable without putting the checkout, with its own `runtime` and `tracer`, on the path."""

import importlib.util
import sys
from pathlib import Path

if "bench" not in sys.modules:
    spec = importlib.util.spec_from_file_location("bench", Path(__file__).parents[2] / "bench" / "__init__.py")
    sys.modules["bench"] = importlib.util.module_from_spec(spec)
