"""Baselines in plain torch: the published recipe, and pyrocrl's own loss written without Pyro."""

import math
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

import pyrocrl as crl
from pyrocrl.models.priors import triangular

BATCH, EPOCHS = 16, (39, 200)


def seconds_a_step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer, steps: int) -> float:
    for step in range(-10, steps):
        if step == 0:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return (time.perf_counter() - start) / steps


def published_seconds(x: Tensor, dim: int, steps: int = 300) -> float:
    """Time the recipe of Ahuja, Mahajan, Wang and Bengio (ICML 2023) and scale it to the epochs that their code needed.

    An autoencoder with a quadratic decoder, then an affine autoencoder under IOSS on three random pairs, both at batch
    16. The passes over validation rows are left out, which favours the recipe.
    """
    slope = nn.LeakyReLU(0.5)
    encoder = nn.Sequential(nn.Linear(x.shape[1], 100), slope, nn.Linear(100, 100), slope, nn.Linear(100, dim))
    decoder, turn, back = nn.Linear(dim + dim**2, x.shape[1]), nn.Linear(dim, dim), nn.Linear(dim, dim)
    codes, pairs = encoder(x).detach(), torch.combinations(torch.arange(dim))

    def first() -> Tensor:
        z = encoder(batch := x[torch.randint(len(x), (BATCH,))])
        return nn.functional.mse_loss(decoder(torch.cat([z, (z[:, None] * z[..., None]).flatten(1)], 1)), batch)

    def second() -> Tensor:
        z = turn(batch := codes[torch.randint(len(x), (BATCH,))])
        points = ((z - z.amin(0)) / (z.amax(0) - z.amin(0))).T[pairs[torch.randint(len(pairs), (3,))]].mT
        gaps = torch.cdist(torch.rand(3, 10_000, 2), points).amin(2).kthvalue(9900, 1).values
        return nn.functional.mse_loss(back(z), batch) + 10 * gaps.sum()

    def adam(modules: Iterable[nn.Module]) -> torch.optim.Optimizer:
        return torch.optim.Adam(nn.ModuleList(modules).parameters(), 1e-3, weight_decay=5e-4)

    each = seconds_a_step(first, adam([encoder, decoder]), steps), seconds_a_step(second, adam([turn, back]), steps)
    return sum(epochs * len(x) / BATCH * seconds for epochs, seconds in zip(EPOCHS, each, strict=True))


def support_loss(fitted: crl.IndependentSupport, x: Tensor) -> Tensor:
    """The penalised negative ELBO of a row, on the estimator's own weights, with no trace or distribution object."""
    model, guide, prior = fitted.model_, fitted.guide_, fitted.model_.prior
    mean = guide.encoder(x)
    scale_tril, noise = guide.scale_tril(mean), torch.randn_like(mean)
    code = mean + (scale_tril @ noise[..., None])[..., 0]
    log_guide = -noise.square().sum(1) / 2 - scale_tril.diagonal(dim1=1, dim2=2).log().sum(1)
    whitener = triangular(prior.raw_whitener)
    weights = prior.logits.log_softmax(0) + whitener.diagonal(dim1=1, dim2=2).log().sum(1)
    log_prior = (weights[:, None] - ((code - prior.loc[:, None]) @ whitener).square().sum(2) / 2).logsumexp(0)
    scale = model.likelihood.scale
    errors = (x - model.decoder(code)).square() @ scale.pow(-2)
    elbo = (log_prior - log_guide - errors / 2).mean() - (scale * math.sqrt(2 * math.pi)).log().sum()
    return fitted.penalty_weight * crl.geometry.ioss_penalty(model.frame(code)) - elbo
