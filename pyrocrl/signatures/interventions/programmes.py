"""Where experiments leave the frame free, a prior that each factor loads on few columns fixes it."""

from dataclasses import dataclass

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl import budgets
from pyrocrl.geometry.linear import affine_regression, inverse_root
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.models.equations import Kind
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.signatures.changes import varimax
from pyrocrl.signatures.interventions.solve import Solved

# The columns for each factor that can show its loadings to be sparse, and their least kurtosis then: a Laplace law's.
_COLUMNS_EACH, _LEAST_KURTOSIS = 20, 6.0
# What the experiments' evidence may lose, in nats a row, for the frame to count as free.
_MAX_LOSS = 0.05


@dataclass(frozen=True, eq=False)
class SparseLoadings(Evidence):
    r"""Loadings :math:`L = S W` with a Cauchy prior, from ``white`` slopes :math:`S`, ``(columns, factors)``.

    .. math:: p \log|\det W| - \sum_{jk} \log(1 + L_{jk}^2 / t^2)

    is maximised over :math:`W` with unit columns, as the scale :math:`t` falls. That is independent component analysis
    of the columns by maximum likelihood (Pham and Garat, 1997), so the factors themselves may be correlated.
    """

    white: Tensor
    temperatures = (1.0, 0.3, 0.15)

    def __call__(self, temperature: float) -> None:
        frame = normalize(sample_frame(self.white.shape[1], dtype=torch.float64), dim=0)
        # The weight keeps the volume in balance with the prior's pull at every scale.
        weight = 2 * len(self.white) / (1 + temperature) ** 2
        pyro.factor(
            "sparse", weight * frame.slogdet().logabsdet - (self.white @ frame / temperature).square().log1p().sum()
        )


def with_sparse_loadings(found: Solved, codes: Tensor, rows: Rows, counts: bool) -> tuple[Solved, bool]:
    """Turn all factors if experiments mostly shift, or else those that none hits. Also return whether it was all.

    Nothing is turned unless the loadings turn out sparse, and the experiments do not object.
    """
    program, dim = found.program, codes.shape[1]
    if rows.x.shape[-1] < _COLUMNS_EACH * dim or program.rows is not None or dim < 2:
        return found, False
    kinds, said, unhit = program.kinds[program.kinds > 0], program.said.kinds, ~program.kinds.any(0)
    shifts = bool((kinds == Kind.SHIFT).double().mean() > 0.5 and (said[said > 0] == Kind.SHIFT).all())
    if not shifts and unhit.sum() < 2:
        return found, False
    slopes, covariance = _slopes(codes @ found.frame.float(), rows, counts), program.moments.covariances[0]
    if shifts:
        whitener = inverse_root(slopes.T @ slopes / len(slopes))
        unmixing = whitener @ normalize(find_mode(SparseLoadings(slopes @ whitener)).frame, dim=0)
        turn, loadings = program.moments.unit(unmixing.inverse().T), slopes @ unmixing
        # A factor holds its own noise and its ancestors', so only the right matching has no zero.
        turn = turn[:, linear_sum_assignment((turn.abs() + 0.02).log().numpy(), maximize=True)[1]]
    else:
        turn, whitener = program.identity.clone(), inverse_root(covariance[unhit][:, unhit])
        loadings = (slopes @ covariance)[:, unhit] @ whitener
        rotation = orthonormal(find_mode(varimax(loadings.float(), len(codes))).frame).double()
        turn[unhit.outer(unhit)], loadings = (whitener @ rotation).flatten(), loadings @ rotation
    if (loadings.pow(4).mean(0) / loadings.square().mean(0).square()).median() < _LEAST_KURTOSIS:
        return found, False
    turned = found.turned(turn).ordered().climbed(torch.zeros(dim, dtype=torch.bool))
    free = found.value() - turned.value() < _MAX_LOSS * program.moments.counts.sum()
    return (turned, shifts) if free else (found, False)


def _slopes(z: Tensor, rows: Rows, counts: bool) -> Tensor:
    """``(columns, factors)``, over each column's noise. Counts are normalised, and taken as logs."""
    some = slice(None, None, 1 + len(rows) * rows.x.shape[-1] // budgets.MAX_CELLS)
    x, z = read(rows.x[some]).nan_to_num(), z[some]
    x = (x / x.sum(1, keepdim=True).clamp_min(1) * x.sum(1).mean()).log1p() if counts else x
    weight = affine_regression(z, x)[0]
    return (weight / ((x - z @ weight).std(0) + 0.1 * x.std(0) + 1e-12)).T.double()
