"""Amortised guides, which are the encoders."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.inference.encoders import Encoder
from pyrocrl.models.decoders import perceptron
from pyrocrl.models.frame import Frame
from pyrocrl.models.priors import triangular

_REACH = 2


class AmortizedGuide(nn.Module):
    """A normal posterior for each row, at site ``"z"``.

    The covariance is full, because posteriors are correlated in the identified frame. It is a shared matrix times a
    correction that depends on where the row's code lies, as the decoder's slope does.

    Parameters
    ----------
    encoder
        The `Encoder` from rows, ``(rows[, views], columns)``, to the means of their codes.
    frame
        The model's own `Frame`, from the code to the factors.

    Attributes
    ----------
    shared_spread, spread
        The shared Cholesky factor, ``(latent_dim, latent_dim)``, and the network that gives its correction.

    Examples
    --------
    >>> guide = crl.inference.AmortizedGuide(crl.inference.Encoder(10, 2), crl.models.Frame(2))
    >>> guide(torch.randn(5, 10)).shape
    torch.Size([5, 2])
    """

    def __init__(self, encoder: Encoder, frame: Frame) -> None:
        super().__init__()
        latent_dim = len(frame.bias)
        self.encoder, self.frame = encoder, frame
        self.spread = perceptron(latent_dim, 32, latent_dim**2)
        self.shared_spread: Tensor
        self.register_buffer("shared_spread", 0.3 * torch.eye(latent_dim))

    def forward(self, x: Tensor, env: Tensor | None = None, code: Tensor | None = None) -> Tensor:
        """Draw factors. ``code`` spares the work of an encoder that is not being trained."""
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.z_dist(x, code).to_event(x.dim() - 2))

    def z_dist(self, x: Tensor, code: Tensor | None = None) -> dist.TransformedDistribution:
        code = self.encoder(x) if code is None else code
        return self.frame.push(dist.MultivariateNormal(code, scale_tril=self.scale_tril(code)))

    def guess(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        """The encoder's code. What is ``given`` with the rows is for subclasses."""
        return self.encoder(x)

    def scale_tril(self, code: Tensor) -> Tensor:
        """The Cholesky factor of the posterior covariance of each code."""
        # The squashing keeps the covariance finite for rows far from any seen in training.
        raw = 6 * torch.tanh(self.spread(code.detach()) / 6).unflatten(-1, self.shared_spread.shape)
        return self.shared_spread @ triangular(raw)

    def mean(self, x: Tensor) -> Tensor:
        """The posterior mean of each row's factors."""
        return self.frame(self.encoder(x))


class SequenceGuide(nn.Module):
    """A normal posterior for each step of ``(sequences, steps, columns)``, at site ``"z"``.

    It is the posterior of the step by itself, moved and rescaled by a network that reads the two steps on each side.

    Parameters
    ----------
    each_step
        The `AmortizedGuide` of a step by itself.

    Attributes
    ----------
    context
        The network that reads a step and its neighbours. It starts by changing nothing.

    Examples
    --------
    >>> each_step = crl.inference.AmortizedGuide(crl.inference.Encoder(6, 2), crl.models.Frame(2))
    >>> crl.inference.SequenceGuide(each_step)(torch.randn(4, 10, 6)).shape
    torch.Size([4, 10, 2])
    """

    def __init__(self, each_step: AmortizedGuide) -> None:
        super().__init__()
        dim = len(each_step.frame.bias)
        self.each_step, self.context = each_step, perceptron((2 * _REACH + 1) * 2 * dim, 64, 2 * dim)

    def forward(
        self,
        x: Tensor,
        observed: Tensor | None = None,
        doubt: Tensor | None = None,
        code: Tensor | None = None,
        **_: Tensor,
    ) -> Tensor:
        """Draw states. ``doubt`` is the variance of each ``code`` that stands in for a missing step."""
        code = self.each_step.guess(x, {}) if code is None else code
        with pyro.plate("sequences", len(x), dim=-1):
            return pyro.sample("z", self.each_step.frame.push(self.code_dist(code, doubt)).to_event(1))

    def code_dist(self, code: Tensor, doubt: Tensor | None = None) -> dist.MultivariateNormal:
        extra = torch.zeros_like(code) if doubt is None else doubt.sqrt()
        scale = self.each_step.scale_tril(code) + extra.diag_embed()
        # Beyond the ends the network sees what it would for a step about which nothing is known.
        known = nn.functional.pad(torch.cat([code, 1 - extra], -1), (0, 0, _REACH, _REACH))
        shift, stretch = self.context(known.unfold(-2, 2 * _REACH + 1, 1).flatten(-2)).chunk(2, -1)
        mean = code + (scale @ shift[..., None])[..., 0]
        return dist.MultivariateNormal(mean, scale_tril=scale * (3 * torch.tanh(stretch / 3)).exp()[..., None, :])


class EmptyGuide(nn.Module):
    """The guide of a model with no latent site, for which the ELBO is the likelihood.

    Examples
    --------
    >>> model = crl.models.SwitchingModel(crl.models.MarkovSwitching(crl.models.Transitions(3, dim=2)))
    >>> list(crl.inference.PenalizedELBO(model, crl.inference.EmptyGuide())(torch.randn(4, 10, 2)))
    ['loss', 'elbo']
    """

    def forward(self, *args: object, **kwargs: object) -> None:
        """Sample nothing."""
