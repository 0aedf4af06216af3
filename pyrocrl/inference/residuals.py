"""Whether what a decoder leaves is noise: independent between columns, and no function of the factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.components import distinct_columns, noise_edge, principal_components
from pyrocrl.geometry.linear import least_squares, whiten
from pyrocrl.geometry.outliers import unexplained_rows
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.newton import laplace, nuisance_dist
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import NormalLikelihood

_MAX_TERMS = 300


class LackOfFit(NamedTuple):
    """Residual variance, over the signal's, that columns have ``shared`` and that a ``curved`` decoder would remove."""

    shared: float
    curved: float

    @property
    def share(self) -> float:
        return max(self)


class Decoded(NamedTuple):
    """Rows at their best ``codes``. ``signal`` and ``residuals`` are in the same units, and 0 in a gap."""

    codes: Tensor
    scale_tril: Tensor
    signal: Tensor
    residuals: Tensor
    usual: Tensor
    nuisance_dim: int

    def lack_of_fit(self, degree: int) -> LackOfFit:
        """That of the rows which are no outliers."""
        return lack_of_fit(
            self.codes[self.usual], self.signal[self.usual], self.residuals[self.usual], degree, self.nuisance_dim
        )


@torch.no_grad()
def decoded(model: LatentModel, code: Tensor, x: Tensor, given: dict[str, Tensor]) -> Decoded:
    """Refine the codes first, since an encoder's error would pass for a decoder's. ``usual`` masks all but outliers."""
    code, scale_tril = laplace(model, code, x, given, 6)
    whole = torch.cat([code, nuisance_dist(model, code, x, given).mean], 1) if model.nuisance_dim else code
    output, seen = model.output(whole, x, **given), ~x.isnan()
    signal, residuals = model.decoder(whole), x - output
    if not isinstance(model.likelihood, NormalLikelihood):
        gradient, curvature = model.likelihood.slopes(output, x.nan_to_num())
        weight = curvature.mean(0).clamp_min(1e-12)
        residuals = gradient / curvature.maximum(0.1 * weight).sqrt()
        if getattr(model.likelihood, "usual_total", 0):
            signal = signal - (signal @ weight / weight.sum())[:, None]
        signal = signal * weight.sqrt()
    signal, residuals = (signal - signal.median(0).values) * seen, residuals.nan_to_num() * seen
    usual = ~unexplained_rows((signal + residuals).square().mean(1), residuals.square().mean(1))
    return Decoded(code, scale_tril, signal, residuals, usual, model.nuisance_dim)


def lack_of_fit(codes: Tensor, signal: Tensor, residuals: Tensor, degree: int, nuisance_dim: int = 0) -> LackOfFit:
    """Measure the structure in ``residuals``, beyond chance. ``degree`` is that of the decoder which left them."""
    total = max(float(signal.var(0).sum()), 1e-12)
    residuals = residuals[:, (residuals.std(0) > 0) & distinct_columns(signal + residuals)]
    (rows, columns), dim, spread = residuals.shape, codes.shape[1], residuals.std(0)
    if not columns:
        return LackOfFit(0.0, 0.0)
    components = principal_components(residuals / spread, 40)
    # Each code absorbs one direction of its row's noise, which concentrates the correlations on the others.
    edge = noise_edge(rows, columns) * columns / max(1, columns - dim - nuisance_dim)
    shared = (components.scale.square() - edge).clamp_min(0) @ (components.axes * spread[:, None]).square().sum(0)
    white, limit = whiten(codes).clamp(-6, 6), min(_MAX_TERMS, rows // 5)
    if num_monomials(dim, degree + 1) <= limit:
        features = monomials(white, degree + 1)
    else:
        ridges = white @ torch.randn(dim, max(1, limit), generator=torch.Generator().manual_seed(0)) / dim**0.5
        features = torch.cat([monomials(white, 1), ridges ** (degree + 1)], 1)
    centred = residuals - residuals.mean(0)
    left = float((centred - features @ least_squares(features, centred, ridge=1e-5)).square().sum())
    null_bound = 2 * left * features.shape[1] / max(1, rows - features.shape[1])
    return LackOfFit(float(shared) / total, max(0.0, float(centred.square().sum()) - left - null_bound) / rows / total)
