"""Generalised linear models with normal priors on the coefficients, in double precision."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The prior's standard deviations: that of the plain terms, and the candidates for the others, from the widest.
_PLAIN_SCALE = 10.0
_SCALES = (3.0, 1.0, 0.3, 0.1, 0.03)


class Family(NamedTuple):
    """An exponential family, by its log normaliser and that one's two derivatives."""

    cumulant: Callable[[Tensor], Tensor]
    mean: Callable[[Tensor], Tensor]
    variance: Callable[[Tensor], Tensor]


NORMAL = Family(lambda eta: eta.square() / 2, torch.clone, torch.ones_like)
BERNOULLI = Family(softplus, torch.sigmoid, lambda eta: eta.sigmoid() * (-eta).sigmoid())
POISSON = Family(torch.exp, torch.exp, torch.exp)


class GLM(NamedTuple):
    """``coefficients`` under a prior of diagonal ``precision``. The log-likelihood is divided by ``dispersion``."""

    family: Family
    precision: Tensor
    dispersion: float
    coefficients: Tensor

    def mean(self, design: Tensor) -> Tensor:
        return self.family.mean(design @ self.coefficients)

    def jacobian(self, design: Tensor) -> Tensor:
        """The derivative of each row's mean by the coefficients."""
        return design * self.family.variance(design @ self.coefficients)[:, None]

    def refit(self, design: Tensor, y: Tensor, weights: Tensor) -> "GLM":
        """Newton's method from the present coefficients, with steps halved until they gain."""
        best, loss = self, self.loss(design, y, weights)
        for _ in range(100):
            gradient = best.scores(design, y, weights).sum(0) - self.precision * best.coefficients
            step = torch.linalg.solve(best.hessian(design, weights), gradient)
            if gradient @ step < 1e-6:
                break
            for halvings in range(60):
                trial = self._replace(coefficients=best.coefficients + step / 2**halvings)
                if (lower := trial.loss(design, y, weights)) < loss:
                    best, loss = trial, lower
                    break
            else:
                break
        return best

    def covariance(self, design: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """A sandwich, which holds whatever the outcome's variance. Each score is corrected for its leverage."""
        inverse = self.hessian(design, weights).inverse()
        leverage = (self.jacobian(design) @ inverse * design).sum(1) * weights / self.dispersion
        scores = self.scores(design, y, weights) / (1 - leverage).clamp_min(0.01).sqrt()[:, None]
        return inverse @ (scores.T @ scores + self.precision.diag()) @ inverse

    def log_evidence(self, design: Tensor, y: Tensor, weights: Tensor) -> float:
        """Laplace's approximation, up to a constant."""
        occam = self.hessian(design, weights).logdet() - self.precision.log().sum()
        return -self.loss(design, y, weights) - float(occam) / 2

    def loss(self, design: Tensor, y: Tensor, weights: Tensor) -> float:
        eta = design @ self.coefficients
        misfit = weights @ (self.family.cumulant(eta) - y * eta) / self.dispersion
        return float(misfit + self.precision @ self.coefficients.square() / 2)

    def scores(self, design: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        return design * (weights * (y - self.mean(design)) / self.dispersion)[:, None]

    def hessian(self, design: Tensor, weights: Tensor) -> Tensor:
        return self.jacobian(design).T * (weights / self.dispersion) @ design + self.precision.diag()


def fit_glm(family: Family, design: Tensor, y: Tensor, weights: Tensor, num_plain: int) -> GLM:
    """Shrink all terms after the first ``num_plain`` by as much as gives the most evidence.

    The terms, and ``y`` unless it is binary, should be of about unit size.
    """

    def fits(start: GLM, scales: Sequence[float]) -> list[GLM]:
        found = [start]
        for scale in scales:
            precision = torch.full_like(start.precision, scale**-2)
            precision[:num_plain] = _PLAIN_SCALE**-2
            found.append(found[-1]._replace(precision=precision).refit(design, y, weights))
        return found[1:]

    zeros = design.new_zeros(design.shape[1])
    start = GLM(family, zeros, 1.0, zeros)
    if family is not BERNOULLI:
        (start,) = fits(start, [1.0])
        residuals = weights @ (y - start.mean(design)).square()
        dispersion = residuals / (weights @ family.variance(design @ start.coefficients))
        start = start._replace(dispersion=max(float(dispersion), 1e-6))
    return max(fits(start, _SCALES), key=lambda each: each.log_evidence(design, y, weights))
