"""The factors that hard interventions pin, which need no model of the others."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from pyrocrl.geometry.linear import group_moments
from pyrocrl.geometry.subspaces import adapted_basis, complement, orthonormal, outside
from pyrocrl.models.interventions import Kind
from pyrocrl.signatures.interventions.blocks import pinned_directions
from pyrocrl.signatures.interventions.discovery import Declared, Discovery

_NETWORK_ERROR = 0.15
# The most that a pinned direction may vary, over the least that any does in as many rows of the control.
_BEYOND_CHANCE = 0.6


def pinned_factors(
    codes: Tensor, env: Tensor, errors: Tensor | None, declared: Declared, many_columns: bool
) -> Discovery:
    """Give the first factors to the hard interventions. The other columns of the frame are placeholders."""
    counts, _, covariances = group_moments(codes, env)
    noises = group_moments(_NETWORK_ERROR * torch.randn_like(codes) if errors is None else errors.double(), env)[2]
    dim, subspaces, tolerance = codes.shape[1], {}, 0.2 if errors is None else 0.005
    for code in range(1, len(counts)) if declared.kind in (None, Kind.HARD) else ():
        directions, ratios, count = pinned_directions(covariances[code], covariances[0], noises[code], many_columns)
        # Some direction is still by chance in few rows, and much noise would make that look pinned.
        count = min(count, int((ratios < _BEYOND_CHANCE * max(0.1, 1 - (dim / int(counts[code])) ** 0.5) ** 2).sum()))
        if declared.hard[code]:
            count = max(count, int((ratios < min(0.5, 3 * float(ratios[0]))).sum()))
        if declared.known[code] and (count or declared.hard[code]):
            count = int(declared.targets[code].sum())
            alike = declared.hard & declared.known & (declared.targets == declared.targets[code]).all(1)
            if declared.hard[code]:
                directions = pinned_directions(covariances[alike].mean(0), covariances[0], noises[alike].mean(0))[0]
        if count:
            subspaces[code] = orthonormal(directions[:, :count])
            tolerance = max(tolerance, min(0.2, float(ratios[count - 1]) * (0.5 + 10 * dim / int(counts[code]))))
    kinds, identified = torch.zeros(len(counts), dim).long(), torch.zeros(dim).bool()
    frame = torch.eye(dim).double()
    if subspaces:
        # A child with little noise of its own lies almost in the span of its parents.
        basis, single = adapted_basis(list(subspaces.values()), tolerance, 1.0 if errors is None else 3e-4)
        frame, identified[: len(single)] = torch.cat([basis, complement(basis)], 1), single
        for code, subspace in subspaces.items():
            kinds[code, outside(basis, subspace).argsort()[: subspace.shape[1]]] = Kind.HARD
    return Discovery(frame, kinds, identified, match_names(kinds > 0, declared, kinds.any(1)))


def match_names(replaced: Tensor, declared: Declared, environments: Tensor) -> Tensor:
    """Give each name the factor that was hit in the same ``environments``, or else one that none of them hit."""
    compared = declared.known & environments
    disagreement = (declared.targets[compared][:, :, None] != replaced[compared][:, None]).sum(0)
    return torch.from_numpy(linear_sum_assignment((disagreement + 0.1 * replaced.any(0)).numpy())[1])
