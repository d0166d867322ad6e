import numpy as np
import pytest

import bytewarp as bw


@pytest.mark.parametrize("statement", ["out[0] = table[0]", "out[0] = table[bw.global_id()]", "table[0] = out[0]"])
def test_a_global_device_array_is_refused_with_the_remedy(statement):
    namespace = {"bw": bw, "table": bw.to_device(np.ones(4))}
    exec(f"def f(out): {statement}", namespace)
    with pytest.raises(bw.CompileError, match=r"(?s)DeviceArray cannot be indexed.*pass device arrays"):
        bw.kernel(namespace["f"])[1, 1](np.zeros(1))
