"""Amortised guides. The estimators' is `RowGuide`: an encoder's guess, which Newton steps can improve."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.geometry.components import complete
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.newton import Laplace, laplace, nuisance_dist
from pyrocrl.io.rows import CONDITIONS
from pyrocrl.models.decoders import perceptron
from pyrocrl.models.latent import Frame, LatentModel, default_dtype
from pyrocrl.models.likelihoods import PoissonLikelihood, has_gaps
from pyrocrl.models.priors import triangular

_REACH = 2
_NUM_ANCHORS = 384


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
        self.shared_spread = nn.Buffer(0.3 * torch.eye(latent_dim))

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


class Preparation(nn.Module):
    """Makes rows look standardised and free of nuisance: the logs of counts, less what the covariates predict."""

    def __init__(self, num_columns: int, covariate_dim: int) -> None:
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(num_columns))
        self.spread = nn.Buffer(torch.ones(num_columns))
        self.slope = nn.Buffer(torch.zeros(covariate_dim, num_columns))
        self.shares = nn.Buffer(torch.zeros(num_columns))  # each column's usual count, or 0 if there are none

    def sizes(self, x: Tensor) -> Tensor:
        """Each row's total over the usual total of the cells that it has."""
        usual = (self.shares * ~x.isnan() if has_gaps(x) else self.shares).sum(-1)
        return x.nansum(-1).clamp_min(0.1) / usual.clamp_min(0.1)

    def forward(self, x: Tensor, covariates: Tensor | None = None, size: Tensor | None = None) -> Tensor:
        if self.shares.any():
            x = (x / (self.sizes(x) if size is None else size)[..., None]).log1p()
        return (x - self.centre - (0 if covariates is None else covariates @ self.slope)) / self.spread


class RowGuide(AmortizedGuide):
    """An `AmortizedGuide` that can hand a row over to the Laplace approximation of its posterior.

    An encoder cannot serve every pattern of gaps, and its own error makes intervals too narrow. So ``refines`` names
    the rows that take Newton steps from the encoder's code: ``"all"``, those with ``"gaps"``, or ``"none"``.
    """

    def __init__(self, encoder: Encoder, model: LatentModel, preparation: Preparation | None = None) -> None:
        super().__init__(encoder, model.frame)
        self.preparation, self.refines = preparation, "gaps"
        self._model = (model,)  # in a tuple, so that its parameters do not count as the guide's

    def forward(
        self,
        x: Tensor,
        env: Tensor | None = None,
        code: Tensor | None = None,
        domain: Tensor | None = None,
        measured: Tensor | None = None,
        **given: Tensor,
    ) -> Tensor:
        """Draw factors. ``code`` spares the work of an encoder that is not being trained."""
        given = {name: part for name, part in given.items() if name not in CONDITIONS}
        with default_dtype(self.frame.bias.dtype), pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", self.z_dist(x, code, **given).to_event(x.dim() - 2))
            if self._model[0].nuisance_dim:
                pyro.sample("nuisance", self.rest_dist(z, x, **given).to_event(x.dim() - 2))
            return z

    def rest_dist(self, z: Tensor, x: Tensor, **given: Tensor) -> dist.MultivariateNormal:
        """The posterior of the rows' nuisance."""
        return nuisance_dist(self._model[0], self.frame.inverse(z), x, given)

    def z_dist(self, x: Tensor, code: Tensor | None = None, **given: Tensor) -> dist.TransformedDistribution:
        mean, scale_tril = self.posterior(x, given, code)
        return self.frame.push(dist.MultivariateNormal(mean, scale_tril=scale_tril))

    def mean(self, x: Tensor, **given: Tensor) -> Tensor:
        return self.frame(self.code(x, given))

    def code(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        return self.posterior(x, given).mean if self._chosen(x) is not None else self.guess(x, given)

    def guess(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        """The encoder's code."""
        if self.preparation is not None:
            x = self.preparation(x, **given)
        if has_gaps(x):
            x = x.nan_to_num() if self.refines == "none" else self._filled(x.flatten(0, -2)).reshape(x.shape)
        return self.encoder(x)

    def posterior(self, x: Tensor, given: dict[str, Tensor], code: Tensor | None = None) -> Laplace:
        # A code that is handed in was refined before, and need only follow the decoder's drift.
        steps, code = (10, self.guess(x, given)) if code is None else (1, code)
        if (rows := self._chosen(x)) is None:
            return Laplace(code, self.scale_tril(code))
        found = laplace(self._model[0], code[rows], x[rows], {name: part[rows] for name, part in given.items()}, steps)
        spread = code.new_empty(*code.shape, code.shape[-1]) if rows.all() else self.scale_tril(code)
        return Laplace(code.index_put((rows,), found.mean), spread.index_put((rows,), found.scale_tril))

    def _chosen(self, x: Tensor) -> Tensor | None:
        if self.refines == "all":
            return torch.ones_like(x[..., 0], dtype=torch.bool)
        return x.isnan().any(-1) if self.refines == "gaps" and has_gaps(x) else None

    @torch.no_grad()
    def _filled(self, x: Tensor) -> Tensor:
        """Fill gaps from the subspace that the decoder's rows span, which leaves Newton's method no wrong basin."""
        model, generator = self._model[0], torch.Generator().manual_seed(0)
        codes = torch.randn(_NUM_ANCHORS, len(self.frame.bias) + model.nuisance_dim, generator=generator).to(x)
        anchors, noise = model.likelihood.mean(model.output(codes)), model.likelihood.scale.to(codes).clamp_min(0.02)
        if self.preparation is not None:
            anchors, noise = self.preparation(anchors), noise / self.preparation.spread
        if isinstance(model.likelihood, PoissonLikelihood):
            noise = torch.ones_like(noise)
        centre = anchors.mean(0)
        _, scale, axes = torch.linalg.svd((anchors - centre) / noise / _NUM_ANCHORS**0.5, full_matrices=False)
        loadings = (axes.T * scale)[:, : max(1, int((scale > 0.5).sum()))]
        return torch.where(x.isnan(), noise * complete(x / noise, centre / noise, loadings), x)
