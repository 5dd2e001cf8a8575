"""The quick median is NumPy's."""

import numpy as np
import pytest

from stepring.steps import median


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1,), (2,), (599,), (600,), (7, 3), (40, 2), (100, 100)])
def test_it_has_the_same_bits_and_leaves_its_argument_alone(kind, shape):
    values = np.random.default_rng(shape).normal(size=shape).astype(kind)
    before = values.copy()
    assert median(values).tobytes() == np.median(values).tobytes()
    assert np.array_equal(values, before)
    values.flat[0] = np.nan
    assert np.isnan(median(values))
