"""Subspaces of directions, held as matrices with orthonormal columns, and known only approximately."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MAX_SUBSPACES = 200


def orthonormal(directions: Tensor) -> Tensor:
    return torch.linalg.qr(directions).Q


def complement(directions: Tensor) -> Tensor:
    """The directions orthogonal to all the given, linearly independent ones."""
    return torch.linalg.qr(directions, mode="complete").Q[:, directions.shape[1] :]


def completed(directions: Tensor) -> Tensor:
    """A whole frame: the directions, and then the rest of the space."""
    return torch.cat([directions, complement(directions)], 1)


def outside(directions: Tensor, subspace: Tensor) -> Tensor:
    """The squared sine of each unit direction's angle to a subspace."""
    return 1 - (subspace.T @ directions).square().sum(0)


def adapted_basis(subspaces: Sequence[Tensor], tolerance: float) -> Tensor:
    """Find unit directions such that each subspace, and each of their intersections, is spanned by some of them.

    ``tolerance`` is the squared sine up to which a direction counts as lying in a subspace. A new direction needs
    a tenth of that outside the span of the others. Returns the directions as columns.
    """
    found: list[Tensor] = []
    waiting = list(subspaces)
    while waiting and len(found) < _MAX_SUBSPACES:
        new = waiting.pop(0)
        if not any(old.shape == new.shape and outside(new, old).max() < tolerance for old in found):
            meets = [intersection(old, new, tolerance) for old in found]
            waiting += [meet for meet in meets if meet.shape[1]]
            found.append(new)
    basis = subspaces[0][:, :0]
    for subspace in sorted(found, key=lambda subspace: subspace.shape[1]):
        members = basis[:, outside(basis, subspace) < tolerance]
        if members.shape[1] < subspace.shape[1]:
            for direction in (subspace @ complement(subspace.T @ members)).T:
                if outside(direction[:, None], orthonormal(basis)) > tolerance / 10:
                    basis = torch.cat([basis, direction[:, None]], 1)
    return basis


def intersection(first: Tensor, second: Tensor, tolerance: float) -> Tensor:
    """The directions of ``first`` that lie in ``second``, up to a squared sine of ``tolerance``."""
    left, cosines, _ = torch.linalg.svd(first.T @ second, full_matrices=False)
    return first @ left[:, 1 - cosines.square() < tolerance]
