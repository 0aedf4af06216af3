"""The posterior of a row's nuisance given its factors, which needs no encoder: the decoder is linear in it."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrocrl.models.gaps import has_gaps
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import NormalLikelihood

_NUM_STEPS = 3


@torch.no_grad()
def nuisance_dist(model: LatentModel, code: Tensor, x: Tensor, given: dict[str, Tensor]) -> dist.MultivariateNormal:
    """Exact under a normal likelihood, and Laplace's approximation under another.

    No gradient flows through it, and none need: the ELBO is flat in the mean and spread of an exact posterior.
    """
    decoder: Any = model.decoder
    loadings, likelihood, gappy = decoder.loadings, model.likelihood, has_gaps(x)
    is_normal, mean = type(likelihood) is NormalLikelihood, code.new_zeros(*code.shape[:-1], len(loadings))
    for _ in range(1 if is_normal else _NUM_STEPS):
        gradient, curvature = likelihood.slopes(model.output(torch.cat([code, mean], -1), x, **given), x.nan_to_num())
        if gappy:
            gradient, curvature = gradient * ~x.isnan(), curvature * ~x.isnan()
        elif is_normal:
            curvature = likelihood.scale.pow(-2).expand(x.shape[-1])
        precision = ((loadings * curvature[..., None, :]) @ loadings.T).double() + torch.eye(len(loadings)).to(x)
        covariance = torch.cholesky_inverse(torch.linalg.cholesky_ex(precision).L)
        mean = mean + ((gradient @ loadings.T - mean).double()[..., None, :] @ covariance)[..., 0, :].to(mean)
    return dist.MultivariateNormal(
        mean, scale_tril=torch.linalg.cholesky_ex(covariance).L.to(mean), validate_args=False
    )
