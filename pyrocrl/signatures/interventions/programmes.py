"""Where experiments leave the frame free, a prior that each factor loads on few columns fixes it."""

from dataclasses import dataclass

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl import budgets
from pyrocrl.diagnostics.tolerances import MAX_PINNED, MIN_AGREEMENT
from pyrocrl.geometry.linear import affine_regression, covariance, inverse_root
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.models.equations import Kind
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.signatures.changes import varimax
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.solve import Solved
from pyrocrl.signatures.interventions.starts import Start

# The columns for each factor that can show its loadings to be sparse, and their least kurtosis then: a Laplace law's.
_COLUMNS_EACH, _LEAST_KURTOSIS = 20, 6.0
# With fewer labels than this for each factor, experiments were designed for the factors, and are no screen.
_LABELS_EACH = 2
# A least effect: the share of the average label's squared move that lies off its best axis, beyond chance.
_MAX_OFF_AXIS = 0.1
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


def is_diffuse(program: Experiments, start: Start) -> bool:
    """Whether no label acts, or a screen's mostly pin nothing and move their means off even the best noise axes."""
    moments, dim = program.moments.turned(start.noises), len(start.noises)
    acting = (moments.counts > 0) & ~program.said.idle
    if not acting[1:].any():
        return True
    spreads = torch.linalg.eigvalsh(moments.covariances + start.noises.T @ program.error @ start.noises)
    pins = acting & (moments.counts >= 10 * dim) & (spreads[:, 0] < MAX_PINNED)
    if moments.counts[1:].count_nonzero() <= _LABELS_EACH * dim or 2 * pins.sum() > acting.sum():
        return False
    squares, total = moments.means.square(), moments.means.square().sum(1)
    off_axis = (total - squares.amax(1) - (dim - 1) * moments.errors) / total
    return bool(off_axis[(total > 3 * dim * moments.errors) & acting].mean() > _MAX_OFF_AXIS)


def programme_frame(codes: Tensor, rows: Rows, counts: bool) -> Tensor:
    """The uncorrelated factors that load on the fewest columns."""
    whitener = inverse_root(covariance(codes))
    return whitener @ _varimax_rotation(_slopes(codes @ whitener, rows, counts), len(codes)).float()


def sparse_frame(guess: Solved, codes: Tensor, rows: Rows, counts: bool) -> Solved | None:
    """Take the frame from the loadings, if they are sparse and the experiments cannot do better.

    Shifts show each factor's own noise, and not its share of its causes. Other kinds show that, but a large error in
    the codes biases it. There the loadings must confirm most of the experiments' factors before they mend the rest.
    """
    program = guess.program.with_best_kinds(guess.program.identity)
    kinds, said, control = program.kinds[program.kinds > 0], program.said.kinds, program.moments.covariances[0]
    shifts = (kinds == Kind.SHIFT).double().mean() > 0.5 and (said[said > 0] == Kind.SHIFT).all()
    white = inverse_root(control + program.error)
    noisy = torch.linalg.eigvalsh(white @ program.error @ white)[-1] > MAX_PINNED
    if not (shifts or noisy) or not 1 < len(guess.frame) <= rows.x.shape[-1] / _COLUMNS_EACH:
        return None
    slopes = _slopes(codes @ guess.frame.float(), rows, counts)
    whitener = inverse_root(slopes.T @ slopes / len(slopes))
    unmixing = whitener @ normalize(find_mode(SparseLoadings(slopes @ whitener)).frame, dim=0)
    turn = program.moments.unit(unmixing.inverse().T)
    # A factor holds its own noise and its ancestors', so only the right matching has no zero.
    turn = turn[:, linear_sum_assignment((turn.abs() + 0.02).log().numpy(), maximize=True)[1]]
    if not shifts and (control @ turn).diagonal().abs().median() < MIN_AGREEMENT:
        return None
    loadings = slopes @ unmixing
    dense = loadings.pow(4).mean(0) < _LEAST_KURTOSIS * loadings.square().mean(0).square()
    # Two dense factors could still be turned into each other.
    return None if dense.sum() > 1 else _if_free(Solved(guess.frame, program).ordered(), turn)


def sparse_unhit(found: Solved, codes: Tensor, rows: Rows, counts: bool) -> Solved:
    """Turn the factors that no experiment hits among themselves, to load on few columns."""
    program, unhit = found.program, ~found.program.kinds.any(0)
    if unhit.sum() < 2 or program.rows is not None:
        return found
    control = program.moments.covariances[0]
    whitener = inverse_root(control[unhit][:, unhit])
    loadings = (_slopes(codes @ found.frame.float(), rows, counts) @ control)[:, unhit] @ whitener
    turn = program.identity.masked_scatter(unhit.outer(unhit), whitener @ _varimax_rotation(loadings, len(codes)))
    return _if_free(found, turn) or found


def _if_free(found: Solved, turn: Tensor) -> Solved | None:
    """The turned factors, if the experiments do not object."""
    turned = found.turned(turn).ordered().climbed(torch.zeros(len(turn), dtype=torch.bool))
    return turned if found.value() - turned.value() < _MAX_LOSS * found.program.moments.counts.sum() else None


def _varimax_rotation(loadings: Tensor, num_rows: int) -> Tensor:
    loadings = loadings / loadings.square().sum(1).mean().sqrt()
    return orthonormal(find_mode(varimax(loadings.float(), num_rows / len(loadings))).frame).double()


def _slopes(z: Tensor, rows: Rows, counts: bool) -> Tensor:
    """``(columns, factors)``, over each column's noise. Counts are normalised, and taken as logs."""
    some = slice(None, None, 1 + len(rows) * rows.x.shape[-1] // budgets.MAX_CELLS)
    x, z = read(rows.x[some]).nan_to_num(), z[some]
    x = (x / x.sum(1, keepdim=True).clamp_min(1) * x.sum(1).mean()).log1p() if counts else x
    weight = affine_regression(z, x)[0]
    return (weight / ((x - z @ weight).std(0) + 0.1 * x.std(0) + 1e-12)).T.double()
