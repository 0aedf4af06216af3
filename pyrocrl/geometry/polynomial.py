"""Distinct monomials of a vector, and their derivatives."""

from functools import cache
from itertools import combinations_with_replacement
from math import comb

import torch
from torch import Tensor


def num_monomials(dim: int, degree: int) -> int:
    """Count the monomials of degree 0 to ``degree`` in ``dim`` variables."""
    return comb(dim + degree, degree)


@cache
def _terms(dim: int, degree: int) -> dict[tuple[int, ...], int]:
    """Map each monomial of exactly this degree, written as sorted variables, to its position."""
    return {term: index for index, term in enumerate(combinations_with_replacement(range(dim), degree))}


@cache
def _recursion(dim: int, degree: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Write each monomial of exactly this degree as one of the degree below, times one variable."""
    below, terms = _terms(dim, degree - 1), _terms(dim, degree)
    with torch.inference_mode(False):
        stems = torch.tensor([below[term[:-1]] for term in terms], device=device)
        return stems, torch.tensor([term[-1] for term in terms], device=device)


def monomials(z: Tensor, degree: int) -> Tensor:
    """Evaluate every monomial up to ``degree``, by degree and then lexicographically: 1, a, b, aa, ab, bb, ...

    ``z`` has shape ``(..., dim)`` and the result ``(..., num_monomials(dim, degree))``.
    """
    dim = z.shape[-1]
    # With variables on the first axis each gather copies whole rows, which is several times faster.
    variables = z.reshape(-1, dim).T.contiguous()
    blocks = [torch.ones_like(variables[:1]), variables][: degree + 1]
    for order in range(2, degree + 1):
        stems, last = _recursion(dim, order, z.device)
        blocks.append(blocks[-1].index_select(0, stems) * variables.index_select(0, last))
    return torch.cat(blocks).T.reshape(*z.shape[:-1], num_monomials(dim, degree))


def polynomial_jacobian(z: Tensor, coefficients: Tensor, degree: int) -> Tensor:
    """Differentiate ``monomials(z, degree) @ coefficients`` at rows ``z``, giving ``(rows, dim, outputs)``."""
    dim = z.shape[-1]
    terms = [term for order in range(degree + 1) for term in _terms(dim, order)]
    position = {term: index for index, term in enumerate(terms)}
    lower = terms[: num_monomials(dim, degree - 1)]
    raised = torch.tensor([[position[tuple(sorted((*term, j)))] for j in range(dim)] for term in lower])
    powers = z.new_tensor([[term.count(j) + 1 for j in range(dim)] for term in lower])
    derivative = coefficients[raised] * powers[..., None]
    return (monomials(z, degree - 1) @ derivative.flatten(1)).unflatten(1, (dim, -1))
