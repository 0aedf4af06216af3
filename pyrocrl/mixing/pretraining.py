"""Objectives that train an encoder before SVI, where no code can be solved for."""

import torch
from torch import Tensor, nn

from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import PoissonLikelihood

_MAX_STEPS = 1500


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
        schedule = Schedule(_MAX_STEPS, batch_size, check_every=100, patience=1, tolerance=0.04)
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
        self.table: Tensor
        self.register_buffer("table", centred / centred.square().nanmean(0).sqrt())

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
