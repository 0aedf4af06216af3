"""Objectives that train an encoder before SVI, where no code can be solved for.

A flow makes codes affine in the factors, when they are a smooth and invertible but nonlinear image of them. It is
fitted by maximum likelihood, with the factors normal in each environment or pair. The normals are profiled out, which
leaves an entropy to minimise. SVI has a like optimum, but would need encoder and decoder to bend together.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pyrocrl import budgets
from pyrocrl.geometry.linear import covariance, group_moments
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import PoissonLikelihood

# A pinned or shared direction counts as having this share of its pooled variance, or its density would be unbounded.
_FLOOR = 0.003

Entropy = Callable[..., Tensor]


class PretrainingLoss(nn.Module):
    """A loss on an encoder's codes, in logarithmic units, so that the schedule's tolerance is a relative gain."""

    rate = 4e-3

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self.encoder = encoder

    def pretrain(self, rows: Rows, batch_size: int, progress: str | None, device: str) -> None:
        held = rows.hold_out(limit=8 * batch_size)
        own = {id(parameter) for parameter in self.encoder.parameters()}
        others = [parameter for parameter in self.parameters() if id(parameter) not in own]
        # These steps pass through a backbone, and cost far more than those of a flow.
        schedule = Schedule(budgets.WARM_START_STEPS // 3, batch_size, check_every=100, patience=1, tolerance=0.04)
        rates = [*self.encoder.rates(self.rate), (others, self.rate)]
        train(self, rates, rows[~held], rows[held], schedule, progress, device=device).raise_if_interrupted()


class Reconstruction(PretrainingLoss):
    """Train the model's decoder too, on standardised codes. Noise on them keeps similar rows close.

    Counts are given as their logarithms.
    """

    rate = 2e-3

    def __init__(self, encoder: Encoder, model: LatentModel, noise: float) -> None:
        super().__init__(encoder)
        self.decoder, self.noise = model.decoder, noise
        self.mean = nn.Identity() if isinstance(model.likelihood, PoissonLikelihood) else model.likelihood.mean

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        x = x.flatten(0, -2)
        code = self.encoder(x)
        code = (code - code.mean(0)) / (code.std(0) + 1e-6) + self.noise * torch.randn_like(code)
        return {"loss": (nn.functional.mse_loss(self.mean(self.decoder(code)), x) + 1e-6).log()}


class PinnedValues(PretrainingLoss):
    """Regress each code on the do-values in ``table``, environments by factors, which is NaN where there is none."""

    def __init__(self, encoder: Encoder, table: Tensor) -> None:
        super().__init__(encoder)
        centred = table - table.nanmean(0)
        self.table = nn.Buffer(centred / centred.square().nanmean(0).sqrt())

    def forward(self, x: Tensor, env: Tensor) -> dict[str, Tensor]:
        values = self.table[env]
        given = ~values.isnan()
        return {"loss": (nn.functional.smooth_l1_loss(self.encoder(x)[given], values[given], beta=0.3) + 1e-3).log()}


class Labels(PretrainingLoss):
    """Tell the environments apart, as if the codes were normal in each. It finds only factors that they change."""

    def __init__(self, encoder: Encoder, num_environments: int) -> None:
        super().__init__(encoder)
        dim = encoder.linear.out_features
        self.level = nn.Parameter(torch.zeros(num_environments))
        self.slope = nn.Parameter(0.3 * torch.randn(dim, num_environments))
        self.curvature = nn.Parameter(torch.zeros(dim * dim, num_environments))

    def forward(self, x: Tensor, env: Tensor) -> dict[str, Tensor]:
        code = self.encoder(x)
        logits = 3 * (self.level + code @ self.slope + (code[:, None] * code[..., None]).flatten(1) @ self.curvature)
        return {"loss": nn.functional.cross_entropy(logits, env)}


def labelled_entropy(z: Tensor, env: Tensor, independent: bool = False) -> Tensor:
    """The entropy of a row, up to a constant, if each environment is normal. ``independent`` makes them diagonal."""
    counts, _, covariances = group_moments(z, env.unique(return_inverse=True)[1])
    covariances = covariances + _FLOOR * covariance(z)
    volumes = covariances.diagonal(dim1=1, dim2=2).log().sum(1) if independent else covariances.logdet()
    return (counts * volumes).sum() / (2 * len(z))


def paired_entropy(z: Tensor) -> Tensor:
    """The entropy of a view, up to a constant, if the pairs ``(rows, 2, dim)`` are jointly normal."""
    both = covariance(z.sum(1))
    return (both.logdet() + (covariance(z[:, 0] - z[:, 1]) + _FLOOR * both).logdet()) / 4


class _FlowLoss(nn.Module):
    def __init__(self, flow: Flow, entropy: Entropy) -> None:
        super().__init__()
        self.flow, self.entropy = flow, entropy

    def forward(self, x: Tensor, **labels: Tensor) -> dict[str, Tensor]:
        z, log_volume = self.flow(x)
        return {"loss": self.entropy(z, **labels) - log_volume.mean()}


def fit_flow(flow: Flow, codes: Rows, entropy: Entropy) -> None:
    """Train ``flow`` on rows whose ``x`` holds white codes."""
    held = codes.hold_out(0.15)
    schedule = Schedule(budgets.WARM_START_STEPS, batch_size=768, check_every=100, patience=3, tolerance=0.005)
    rates = [(list(flow.parameters()), 2e-2)]
    train(_FlowLoss(flow, entropy), rates, codes[~held], codes[held], schedule).raise_if_interrupted()
