"""A seeded set of random kernels, whose derived gradients must match finite differences."""

import pytest

from tests.gradients.programs import check_program


@pytest.mark.parametrize("seed", [*range(8), 15, 3122, 6170])
def test_random_program(seed):
    check_program(seed)
