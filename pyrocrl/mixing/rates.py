"""Fit a polynomial decoder to counts by their own likelihood, which working values only approximate."""

from typing import cast

import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.geometry.linear import covariance, inverse_root, least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.inference.newton import laplace
from pyrocrl.io.stored import cached_blocks
from pyrocrl.mixing.working import overdispersion
from pyrocrl.models.decoders import PolynomialDecoder
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import NegativeBinomialLikelihood, WithGaps, has_gaps

# Each column solves a system in all the coefficients, which costs rows times columns times their square.
_MAX_WORK = 4e9
_MAX_ROUNDS = 40
# The rounds are random, so one of them may gain nothing while a bent code is still straightening.
_WINDOW = 5
_MIN_GAIN = 0.05


def affordable_rows(num_terms: int, num_columns: int) -> int:
    """How many rows to give `fit_rates`, or 0 if too few could be."""
    count = min(budgets.SOLVER_ROWS // 2, int(_MAX_WORK / (num_terms**2 * num_columns)))
    return count if count >= 10 * num_terms else 0


@torch.no_grad()
def fit_rates(model: LatentModel, codes: Tensor, x: Tensor, given: dict[str, Tensor]) -> Tensor:
    """Alternate Newton steps on the rows' codes and on the columns' coefficients. Return the codes, which are white."""
    decoder, likelihood = cast(PolynomialDecoder, model.decoder), model.likelihood
    coefficients, degree, levels, gappy = decoder.coefficients, decoder.degree, list[float](), has_gaps(x)
    terms, window, blocks = len(coefficients), _WINDOW if degree > 1 else 2, cached_blocks(x)
    judged = slice(None, None, 1 + x.numel() // budgets.CHUNK_CELLS)

    def output(codes: Tensor, rows: slice) -> Tensor:
        return model.output(codes[rows], x[rows], **{name: part[rows] for name, part in given.items()})

    def seen(cells: Tensor, rows: slice) -> Tensor:
        return cells.nan_to_num() * ~x[rows].isnan() if gappy else cells

    for _ in range(_MAX_ROUNDS):
        codes, scale_tril = laplace(model, codes, x, given, 1 if levels else 10)
        levels.append(float(WithGaps(likelihood(output(codes, judged))).log_prob(x[judged]).mean()))
        if len(levels) > window and levels[-1] < levels[-1 - window] + max(_MIN_GAIN, 2e-4 * x.shape[1]):
            break
        # Coefficients fitted to the modes alone would take the codes' errors for signal.
        drawn = codes + (scale_tril @ torch.randn(*codes.shape, 1))[..., 0]
        centre, whitener = drawn.mean(0), inverse_root(covariance(drawn))
        codes, features = (codes - centre) @ whitener, monomials((drawn - centre) @ whitener, degree)
        systems, gradients = torch.zeros(x.shape[1], terms**2), torch.zeros_like(coefficients)
        for rows in blocks:
            gradient, curvature = (seen(part, rows) for part in likelihood.slopes(output(drawn, rows), x[rows]))
            systems.addmm_(curvature.T, (features[rows, :, None] * features[rows, None]).flatten(1))
            gradients.addmm_(features[rows].T, gradient)
        if isinstance(likelihood, NegativeBinomialLikelihood):
            pairs = ((seen(x[rows], rows), seen(likelihood.mean(output(drawn, rows)), rows)) for rows in blocks)
            likelihood.log_excess.copy_(overdispersion(pairs, likelihood.excess).log())
        systems = systems.unflatten(1, (terms, terms)).double() + torch.eye(terms)
        step = torch.linalg.solve(systems, gradients.T.double()).T.float()
        reach = torch.stack([(features[rows] @ step).abs_().amax(0) for rows in blocks]).amax(0)
        whitening = least_squares(features.double(), monomials(drawn.double(), degree), ridge=1e-9)
        coefficients.copy_(whitening @ coefficients.double() + step / (reach / 3).clamp_min(1))
    return codes
