"""The estimators' guide: an encoder's guess, which Newton steps through the model can improve."""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.geometry.completion import complete
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.guides import AmortizedGuide
from pyrocrl.inference.newton import Laplace, laplace
from pyrocrl.inference.nuisance import nuisance_dist
from pyrocrl.io.rows import CONDITIONS
from pyrocrl.models.dtypes import default_dtype
from pyrocrl.models.gaps import has_gaps
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import PoissonLikelihood

_NUM_ANCHORS = 384


class Preparation(nn.Module):
    """Makes rows look standardised and free of nuisance: the logs of counts, less what the covariates predict."""

    centre: Tensor
    spread: Tensor
    slope: Tensor
    shares: Tensor

    def __init__(self, num_columns: int, covariate_dim: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(num_columns))
        self.register_buffer("spread", torch.ones(num_columns))
        self.register_buffer("slope", torch.zeros(covariate_dim, num_columns))
        self.register_buffer("shares", torch.zeros(num_columns))  # each column's usual count, or 0 if there are none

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
