import numpy as np
import pytest
from sklearn.preprocessing import PolynomialFeatures

from pyrocrl.datasets import make_factors
from pyrocrl.datasets.observational import LAWS


@pytest.mark.parametrize("law", LAWS)
def test_rows_are_a_repeatable_polynomial_of_the_factors(law):
    data = make_factors(500, 3, law=law, num_columns=30, random_state=0)
    features = PolynomialFeatures(2).fit_transform(data.Z)
    np.testing.assert_allclose(features @ np.linalg.lstsq(features, data.X, rcond=None)[0], data.X, atol=1e-6)
    np.testing.assert_array_equal(make_factors(500, 3, law=law, num_columns=30, random_state=0).X, data.X)


def test_correlated_pairs_fill_a_rectangle():
    Z = make_factors(20_000, 2, random_state=0).Z
    assert np.corrcoef(Z.T)[0, 1] == pytest.approx(0.6, abs=0.02)
    assert np.histogram2d(*Z.T, bins=6, range=[(-5, 5), (-3, 3)])[0].min() > 50


def test_noise_and_curvature_have_the_stated_size():
    data = make_factors(5000, 3, noise=0.1, random_state=0)
    clean, coefficients = data.mixing(data.Z), data.mixing.coefficients
    np.testing.assert_allclose((data.X - clean).std(0) / clean.std(0), 0.1, rtol=0.1)
    linear = coefficients[0] + data.Z @ coefficients[1:4]
    assert np.abs(clean - linear).max() == pytest.approx(2 * np.abs(linear).max())
