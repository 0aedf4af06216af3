import pytest
import torch
from sklearn.preprocessing import PolynomialFeatures

from pyrocrl.geometry.polynomial import monomials, polynomial_jacobian

SHAPES = [(1, 1), (1, 4), (3, 2), (4, 3), (2, 5)]


@pytest.mark.parametrize(("dim", "degree"), SHAPES)
def test_monomials_equal_scikit_learns_and_keep_leading_axes(dim, degree):
    z = torch.randn(6, dim, dtype=torch.float64)
    expected = torch.from_numpy(PolynomialFeatures(degree).fit_transform(z.numpy()))
    torch.testing.assert_close(monomials(z.reshape(2, 3, dim), degree), expected.reshape(2, 3, -1))


@pytest.mark.parametrize(("dim", "degree"), SHAPES)
def test_jacobian_equals_autograd(dim, degree):
    z = torch.randn(1, dim)
    coefficients = torch.randn(monomials(z, degree).shape[1], 5)
    expected = torch.autograd.functional.jacobian(lambda row: monomials(row, degree) @ coefficients, z[0])
    torch.testing.assert_close(polynomial_jacobian(z, coefficients, degree)[0], expected.T)
