"""Fit an SCM's equations, and its interventions, to factors."""

import torch
from torch import Tensor, nn

from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.interventions import MIN_SCALE, InterventionalPrior, Kind

# Noises that correlate less than this, or by no more than chance, are taken to be independent.
_MIN_CORRELATION = 0.05


class _NegativeLogDensity(nn.Module):
    def __init__(self, prior: InterventionalPrior) -> None:
        super().__init__()
        self.prior = prior

    def forward(self, x: Tensor, env: Tensor) -> dict[str, Tensor]:
        return {"loss": -self.prior.log_prob(x, env).mean()}


def fit_equations(prior: InterventionalPrior, z: Tensor, env: Tensor, resume: bool = False) -> None:
    """Fit the prior's mechanisms, noise and replaced equations, given its graph and kinds.

    With ``resume`` the mechanisms are already close, and are only refined; Ctrl-C then just cuts that short.
    """
    scm, natural = prior.scm, (prior.kinds == Kind.NONE)[env]
    mechanisms, neural = scm.mechanisms, scm.mechanisms.hidden_bias.numel() > 0
    with torch.no_grad():
        standard = scm.standardize(z)
        scm.noise.correlation.copy_(torch.eye(z.shape[1]))
        if not resume:
            _least_squares(prior, standard.double(), natural)
        for code, j in prior.kinds.nonzero().tolist():
            rows, imperfect = standard[env == code], prior.kinds[code, j] == Kind.IMPERFECT
            parents = mechanisms.adjacency[:, j] & imperfect
            slope, loc = affine_regression(rows[:, parents], rows[:, [j]])
            prior.slope[code, parents, j], prior.loc[code, j] = slope[:, 0], loc[0]
            prior.log_scale[code, j] = (rows[:, [j]] - rows[:, parents] @ slope).std().clamp_min(MIN_SCALE / 10).log()
    # Least squares is already the best a linear mechanism can do.
    trained = [*scm.noise.parameters(), *(mechanisms.parameters() if neural else [mechanisms.bias])]
    sample = Rows(x=z, env=env)
    held = sample.hold_out()
    schedule = Schedule(2000 if neural else 150, check_every=50, patience=2 if neural else 1, tolerance=0.005)
    rates = [(trained, 0.002 if resume else 0.02)]
    run = train(_NegativeLogDensity(prior), rates, sample[~held], sample[held], schedule)
    if not resume:
        run.raise_if_interrupted()
    with torch.no_grad():
        scm.noise.correlation.copy_(_noise_correlation((standard - mechanisms(standard))[env == 0]))


def _least_squares(prior: InterventionalPrior, standard: Tensor, natural: Tensor) -> None:
    mechanisms, noise = prior.scm.mechanisms, prior.scm.noise
    for parameter in (mechanisms.weight, mechanisms.output_weight, noise.shape):
        parameter.zero_()
    for j, parents in enumerate(mechanisms.adjacency.T):
        rows = standard[natural[:, j]]
        weight, bias = affine_regression(rows[:, parents], rows[:, [j]])
        mechanisms.weight[parents, j], mechanisms.bias[j] = weight[:, 0].float(), bias[0]
        noise.log_scale[j] = (rows[:, [j]] - rows[:, parents] @ weight).std().clamp_min(MIN_SCALE).log()


def _noise_correlation(residuals: Tensor) -> Tensor:
    """The normal-scores correlation of the control's residuals, with small entries set to 0."""
    scores = torch.special.ndtri((residuals.argsort(0).argsort(0) + 0.5) / len(residuals))
    correlation, identity = covariance(scores / scores.std(0, correction=0)), torch.eye(residuals.shape[1])
    correlation = correlation * (correlation.abs() > max(_MIN_CORRELATION, 4 / len(residuals) ** 0.5)) * (1 - identity)
    # Zeroing entries can leave the matrix indefinite; shrinking the rest restores it.
    return identity + correlation * (0.98 / (-torch.linalg.eigvalsh(correlation)[0]).clamp_min(0.98))
