"""Fit a polynomial decoder to counts by their own likelihood, which working values only approximate."""

from typing import cast

import torch
from torch import Tensor

from pyrocrl.geometry.linear import covariance, inverse_root, least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.inference.newton import laplace
from pyrocrl.mixing.working import overdispersion
from pyrocrl.models.decoders import PolynomialDecoder
from pyrocrl.models.gaps import WithGaps
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import NegativeBinomialLikelihood

# Each column solves a system in all the coefficients, which costs rows times columns times their square.
_MAX_WORK = 4e9
_MAX_ROWS = 6000
_MAX_ROUNDS = 40
# The rounds are random, so one of them may gain nothing while a bent code is still straightening.
_WINDOW = 5
_MIN_GAIN = 0.05


def affordable_rows(num_terms: int, num_columns: int) -> int:
    """How many rows to give `fit_rates`, or 0 if too few could be."""
    count = min(_MAX_ROWS, int(_MAX_WORK / (num_terms**2 * num_columns)))
    return count if count >= 10 * num_terms else 0


@torch.no_grad()
def fit_rates(model: LatentModel, codes: Tensor, x: Tensor, given: dict[str, Tensor]) -> Tensor:
    """Alternate Newton steps on the rows' codes and on the columns' coefficients. Return the codes, which are white."""
    decoder, likelihood, seen = cast(PolynomialDecoder, model.decoder), model.likelihood, ~x.isnan()
    coefficients, degree, levels = decoder.coefficients, decoder.degree, []
    terms = len(coefficients)
    for _ in range(_MAX_ROUNDS):
        codes, scale_tril = laplace(model, codes, x, given, 1)
        levels.append(float(WithGaps(likelihood(model.output(codes, x, **given))).log_prob(x).mean()))
        if len(levels) > _WINDOW and levels[-1] < levels[-1 - _WINDOW] + _MIN_GAIN:
            break
        # Coefficients fitted to the modes alone would take the codes' errors for signal.
        drawn = codes + (scale_tril @ torch.randn(*codes.shape, 1))[..., 0]
        centre, whitener = drawn.mean(0), inverse_root(covariance(drawn))
        output, before = model.output(drawn, x, **given), decoder(drawn)
        codes, features = (codes - centre) @ whitener, monomials((drawn - centre) @ whitener, degree)
        gradient, curvature = (part.nan_to_num() * seen for part in likelihood.slopes(output, x))
        systems = sum(
            weights.T @ (part[:, :, None] * part[:, None]).flatten(1)
            for part, weights in zip(features.split(1024), curvature.split(1024), strict=True)
        )
        systems = torch.as_tensor(systems).unflatten(1, (terms, terms)).double() + torch.eye(terms)
        step = torch.linalg.solve(systems, (gradient.T @ features).double()).T.float()
        step = step / ((features @ step).abs().amax(0) / 3).clamp_min(1)
        coefficients.copy_(least_squares(features.double(), before.double(), ridge=1e-9) + step)
        if isinstance(likelihood, NegativeBinomialLikelihood):
            excess = overdispersion(x.nan_to_num(), seen, likelihood.mean(output), likelihood.excess)
            likelihood.log_excess.copy_(excess.log())
    return codes
