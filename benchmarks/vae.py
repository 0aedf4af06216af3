"""A plain VAE, or β-VAE, with the networks that pyrocrl uses for images."""

from collections.abc import Callable

import numpy as np
import torch

from pyrocrl.inference import ConvBackbone, Encoder
from pyrocrl.models import ConvDecoder


def fit_vae(X: np.ndarray, latent_dim: int, beta: float, steps: int, seed: int) -> Callable:
    """Return a function from flat images between 0 and 1 to their posterior means and reconstructions."""
    torch.manual_seed(seed)
    rows, backbone = torch.tensor(X).flatten(1), ConvBackbone(X.shape[1:])
    encoder, decoder = Encoder(0, 2 * latent_dim, backbone=backbone), ConvDecoder(latent_dim, X.shape[1:])
    backbone.start_from(rows[:500] / 255)
    decoder.start_from((rows[:500] / 255).mean(0).logit(eps=0.05))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-3, (0.9, 0.99), fused=True)
    decay = torch.optim.lr_scheduler.MultiStepLR(optimizer, [int(0.7 * steps), int(0.85 * steps)], 0.3)
    for _ in range(steps):
        x = rows[torch.randint(len(rows), (64,))] / 255
        mean, log_sd = encoder(x).chunk(2, 1)
        logits = decoder(mean + log_sd.exp() * torch.randn_like(mean))
        divergence = (mean.square() + (2 * log_sd).exp() - 1 - 2 * log_sd).sum() / 2
        optimizer.zero_grad()
        (
            torch.nn.functional.binary_cross_entropy_with_logits(logits, x, reduction="sum") + beta * divergence
        ).backward()
        optimizer.step()
        decay.step()

    @torch.no_grad()
    def apply(x: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        mean = torch.cat([encoder(chunk)[:, :latent_dim] for chunk in x.split(256)])
        return mean.numpy(), torch.cat([decoder(chunk).sigmoid() for chunk in mean.split(256)]).numpy()

    return apply
