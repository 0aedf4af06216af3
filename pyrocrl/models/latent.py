"""The generative process that every estimator shares, and the affine map from its networks' code to the factors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from pyro.poutine import runtime
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints

from pyrocrl.io.rows import CONDITIONS
from pyrocrl.models.likelihoods import Likelihood, PoissonLikelihood, WithGaps, has_gaps
from pyrocrl.models.penalties import Penalty, add_penalties


class Frame(nn.Module):
    """``z = code @ weight + bias``, shared by a model and its guide.

    Reconstruction fixes a code only up to an affine map. To choose among those maps a plain VAE has to turn encoder
    and decoder together, which gradient descent barely manages. Here both networks work on the code, so turning the
    frame costs no reconstruction and a penalty or a prior can do it alone.

    Parameters
    ----------
    latent_dim
        The width of the code and of the factors.

    Attributes
    ----------
    weight, bias
        Shapes ``(latent_dim, latent_dim)`` and ``(latent_dim,)``. They start as the identity map.

    Examples
    --------
    >>> frame = crl.models.Frame(2)
    >>> frame.compose(2 * torch.eye(2), 1.0)
    >>> frame(torch.tensor([0.0, 1.0])).tolist()
    [1.0, 3.0]
    """

    def __init__(self, latent_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(latent_dim))
        self.bias = nn.Parameter(torch.zeros(latent_dim))
        self._last_draw: tuple[Tensor, Tensor] | None = None

    def forward(self, code: Tensor) -> Tensor:
        return code @ self.weight + self.bias

    def remembered(self, code: Tensor) -> Tensor:
        """The factors of a drawn code, which `inverse` will hand back."""
        z = self(code)
        self._last_draw = (code, z) if z.requires_grad else None
        return z

    def inverse(self, z: Tensor) -> Tensor:
        """Return the code behind factors ``z``."""
        # Handing back the very code that a guide drew makes the likelihood's gradient on the frame exactly zero.
        # Solving for it would leave rounding noise, which Adam inflates to full-sized steps.
        last = self._last_draw
        if last is not None and last[1] is z and z._version == 0:
            return last[0]
        return (z - self.bias) @ torch.linalg.inv_ex(self.weight).inverse

    def push(self, code_dist: Distribution) -> dist.TransformedDistribution:
        """Turn a distribution over codes into the distribution of the factors."""
        return dist.TransformedDistribution(code_dist, [_FrameTransform(self)])

    @torch.no_grad()
    def compose(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        """Replace the factors ``z`` by ``z @ weight + bias``."""
        self.bias.copy_(self.bias @ weight.to(self.bias) + bias)
        self.weight.copy_(self.weight @ weight.to(self.weight))
        self._last_draw = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last_draw": None}


class _FrameTransform(Transform):
    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, frame: Frame) -> None:
        super().__init__()
        self.frame = frame

    def _call(self, x: Tensor) -> Tensor:
        return self.frame.remembered(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.frame.inverse(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.linalg.slogdet(self.frame.weight).logabsdet.expand(x.shape[:-1])


class LatentModel(nn.Module):
    """Prior, then decoder, then likelihood, with penalties as factor statements.

    The sites are ``"z"``, ``"x"`` and one for each penalty. The module owns its parameters and leaves Pyro's store
    alone; `pyrocrl.inference.register` hands it to stock `pyro.infer.SVI`. Cells that are NaN are left out of the
    likelihood.

    Parameters
    ----------
    prior
        A module from environment codes, or ``None``, to the distribution of a row's factors.
    frame
        The `Frame` from the code to the factors.
    decoder
        A module from codes, ``(..., latent_dim)``, to ``(..., num_columns)``.
    likelihood
        The `Likelihood` of a row, given the decoder's output.
    penalties
        Each `Penalty`, under the name of its site.
    nuisance
        A module from a row's covariates to what they add to the decoder's output.

    Attributes
    ----------
    nuisance_dim
        The number of further directions that the decoder takes, which are standard normal at the site ``"nuisance"``.
    names
        The factors' names, by which `pyro.do` and ChiRho's ``do`` reach them. An estimator sets them.

    Examples
    --------
    >>> from pyrocrl.models import Frame, LatentModel, MixturePrior, MLPDecoder, NormalLikelihood
    >>> model = LatentModel(MixturePrior(2), Frame(2), MLPDecoder(2, 10), NormalLikelihood(10))
    >>> pyro.poutine.trace(model).get_trace(num_rows=5).nodes["z"]["value"].shape
    torch.Size([5, 2])
    """

    names: Sequence[str] = ()

    def __init__(
        self,
        prior: Any,
        frame: Frame,
        decoder: nn.Module,
        likelihood: Likelihood,
        penalties: Mapping[str, Penalty] | None = None,
        nuisance: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.prior, self.frame, self.decoder, self.likelihood = prior, frame, decoder, likelihood
        self.penalties, self.nuisance = nn.ModuleDict(penalties), nuisance

    def forward(
        self,
        x: Tensor | None = None,
        env: Tensor | None = None,
        *,
        num_rows: int = 1,
        domain: Tensor | None = None,
        measured: Tensor | None = None,
        **given: Tensor,
    ) -> Tensor:
        """Score ``x``, of shape ``(rows[, views], columns)``, or draw ``num_rows`` new rows if it is ``None``.

        ``given`` may hold each row's ``covariates`` and, for counts, its ``size``. Only penalties read ``domain``,
        and only a model that was given an ``assay`` reads ``measured``. A ``dose``, and the further ``parts`` of a
        combination, are for the prior.
        """
        conditions = {name: given.pop(name) for name in CONDITIONS if name in given}
        return self.generate(partial(self.x_dist, **given), x, env, num_rows, domain, measured, conditions)

    def generate(
        self,
        x_dist: Callable[..., Any],
        x: Tensor | None,
        env: Tensor | None,
        num_rows: int,
        domain: Tensor | None,
        measured: Tensor | None,
        conditions: Mapping[str, Tensor],
    ) -> Tensor:
        """The program, for any law ``x_dist(z, x, rest)`` of the rows."""
        num_rows, views = (num_rows, ()) if x is None else (len(x), x.shape[1:-1])
        with default_dtype(self.frame.bias.dtype), pyro.plate("rows", num_rows, dim=-1):
            z = pyro.sample("z", self.prior(env, **conditions).expand_by(views).to_event(len(views)))
            if z.dim() < 2 + len(views):  # pyro.do leaves a forced value as it was given
                z = z.expand(num_rows, *views, len(self.frame.bias))
            z, rest = self._intervened(z), None
            if self.nuisance_dim:
                rest = pyro.sample(
                    "nuisance", dist.Normal(z.new_zeros(*views, self.nuisance_dim), 1.0).to_event(1 + len(views))
                )
            drawn = pyro.sample("x", x_dist(z, x, rest).to_event(len(views)), obs=x)
            if measured is not None and hasattr(self, "assay"):
                self.get_submodule("assay")(z[..., 0, :] if views else z, measured)
        if x is not None:
            add_penalties(self.penalties, z, env, domain, num_rows)
        return drawn

    @property
    def nuisance_dim(self) -> int:
        """The size of the site ``"nuisance"``: further latents of each row, which a decoder may have."""
        return getattr(self.decoder, "nuisance_dim", 0)

    def output(
        self, code: Tensor, x: Tensor | None = None, covariates: Tensor | None = None, size: Tensor | None = None
    ) -> Tensor:
        """What the likelihood is given. Of the rows ``x``, only the totals of counts are used."""
        output = self.decoder(code)
        if self.nuisance is not None and covariates is not None:
            output = output + self.nuisance(covariates)
        return self.likelihood.sized(output, x, size) if isinstance(self.likelihood, PoissonLikelihood) else output

    def decode(self, z: Tensor, x: Tensor | None = None, **given: Tensor) -> Tensor:
        """The noise-free rows for factors ``z``."""
        return self.likelihood.mean(self.output(self.frame.inverse(z), x, **given))

    def x_dist(
        self, z: Tensor, x: Tensor | None = None, rest: Tensor | None = None, **given: Tensor
    ) -> TorchDistribution:
        """The law of rows given their factors and ``rest``, their nuisance. That is drawn here if it is not given."""
        code = self.frame.inverse(z)
        if self.nuisance_dim:
            rest = torch.randn(*z.shape[:-1], self.nuisance_dim).to(z) if rest is None else rest
            batch = torch.broadcast_shapes(z.shape[:-1], rest.shape[:-1])
            code = torch.cat([code.expand(*batch, -1), rest.expand(*batch, -1)], -1)
        law = self.likelihood(self.output(code, x, **given))
        return WithGaps(law) if x is not None and has_gaps(x) else law

    def without_penalties(self) -> "LatentModel":
        """The same process and parameters with no factor statements, for likelihoods and model comparison."""
        plain = LatentModel(self.prior, self.frame, self.decoder, self.likelihood, nuisance=self.nuisance)
        plain.names = self.names
        if hasattr(self, "assay"):
            plain.assay = self.assay
        return plain

    def _intervened(self, z: Tensor) -> Tensor:
        """The factors share one site, so a ``do`` that names one of them is applied here, through any SCM."""
        # Neither library shows its handlers in public.
        handlers = [each for each in runtime._PYRO_STACK if type(each).__name__ in ("DoMessenger", "Interventions")]  # noqa: SLF001
        asked = {
            name: value
            for each in handlers
            for name, value in vars(each).get("data", vars(each).get("actions", {})).items()
        }
        if not self.names or not (asked := {name: asked[name] for name in asked.keys() - {"z", "x", "nuisance"}}):
            return z
        if unknown := [name for name in asked if name not in self.names]:
            raise ValueError(f"Cannot intervene on {unknown[0]!r}. The factors are {', '.join(self.names)}.")
        held = torch.tensor([name in asked for name in self.names], device=z.device)
        columns = [asked.get(name, column) for name, column in zip(self.names, z.unbind(-1), strict=True)]
        columns = [each(column) if callable(each) else each for each, column in zip(columns, z.unbind(-1), strict=True)]
        values = torch.stack([torch.as_tensor(each).to(z).expand(z.shape[:-1]) for each in columns], -1)
        return self.prior.scm.counterfactual(z, held, values) if hasattr(self.prior, "scm") else values


class Wrapper(nn.Module):
    """Shows the public attributes of the submodule that ``_inner`` names."""

    _inner: str

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == self._inner:
                raise
            return getattr(getattr(self, self._inner), name)


class Assay(nn.Module):
    """Site ``"measured"``: the standardised values of the factors in ``columns``, which are NaN where unknown.

    They are the ``named`` ones among the measured quantities.
    """

    def __init__(self, columns: Sequence[int], named: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.named = list(columns), list(named)
        self.slope, self.level, self.log_scale = (
            nn.Parameter(torch.full((len(columns),), v)) for v in (1.0, 0.0, -1.0)
        )

    def forward(self, z: Tensor, measured: Tensor) -> None:
        measured = measured[..., self.named]
        law = dist.Normal(self.level + self.slope * z[..., self.columns], self.log_scale.exp() + 1e-3)
        pyro.sample("measured", law.mask(~measured.isnan()).to_event(1), obs=measured.nan_to_num())

    @torch.no_grad()
    def start_from(self, z: Tensor, measured: Tensor) -> None:
        for k, (factor, values) in enumerate(zip(z[:, self.columns].T, measured.T[self.named], strict=True)):
            factor, values = factor[~values.isnan()], values[~values.isnan()]
            self.slope[k] = torch.stack([factor, values]).cov()[0, 1] / factor.var().clamp_min(1e-30)
            self.level[k] = (values - self.slope[k] * factor).mean()
            self.log_scale[k] = (values - self.slope[k] * factor).std().clamp_min(1e-3).log()


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)
