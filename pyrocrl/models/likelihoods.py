"""Likelihoods: modules from a decoder's output to a distribution over one row, in which NaN is a missing cell."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from pyrocrl.docstrings import documented

_MAX_LOG_RATE = 25.0
_TABLE_ROWS = 16


class Likelihood(nn.Module):
    """The law of a row, given the decoder's output. Both are ``(..., num_columns)``.

    Subclasses define ``forward(output)``, and say how that output relates to a row. The base takes no arguments.

    Attributes
    ----------
    scale
        The size of the noise, in the units of the decoder's output. It is 1 for binary cells and counts.

    Examples
    --------
    >>> class Laplace(crl.models.Likelihood):
    ...     def forward(self, output):
    ...         return pyro.distributions.Laplace(output, self.scale).to_event(1)
    >>> Laplace()(torch.zeros(5, 3)).event_shape
    torch.Size([3])
    """

    @property
    def scale(self) -> Tensor:
        """The size of the noise, in the units of the decoder's output."""
        return torch.ones(1)

    def mean(self, output: Tensor) -> Tensor:
        """The expected row."""
        return output

    def target(self, x: Tensor) -> Tensor:
        """A rough inverse of `mean`, for a warm start to fit the decoder to by least squares."""
        return x

    def start_from(self, residuals: Tensor) -> None:
        """Match the noise to residuals of shape ``(rows, num_columns)``."""

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of each cell's log-density in ``output``, and the curvature that a Newton step should use."""
        return (x - output) / self.scale**2, self.scale.pow(-2).expand_as(output)

    def log_kernel(self, output: Tensor, x: Tensor) -> Tensor:
        """Each cell's log-density, up to terms that do not depend on ``output``."""
        return self(output).base_dist.log_prob(x)


class _ColumnNormal(dist.Normal):
    """A normal that takes the log and the inverse of each column's scale once, not once for every cell."""

    def __init__(self, loc: Tensor, scale: Tensor) -> None:
        super().__init__(loc, scale)
        self.column_scale = scale

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_ColumnNormal":
        return _ColumnNormal(self.loc.expand(batch_shape), self.column_scale)

    def log_prob(self, value: Tensor) -> Tensor:
        constant = -(self.column_scale * math.sqrt(2 * math.pi)).log()
        return torch.addcmul(constant, (value - self.loc).square(), -0.5 / self.column_scale.square())


@documented(Likelihood)
class NormalLikelihood(Likelihood):
    """Normal noise with a learned scale for each column. With ``num_columns=1`` any number of columns share one.

    Parameters
    ----------
    num_columns
        The width of a row.
    min_scale
        The scale's floor, without which noise-free, constant and duplicated columns would have unbounded density.

    Attributes
    ----------
    log_scale
        The log of ``scale - min_scale``, ``(num_columns,)``.

    Examples
    --------
    >>> crl.models.NormalLikelihood(3)(torch.zeros(5, 3)).log_prob(torch.randn(5, 3)).shape
    torch.Size([5])
    """

    def __init__(self, num_columns: int, min_scale: float = 1e-3) -> None:
        super().__init__()
        self.min_scale = min_scale
        self.log_scale = nn.Parameter(torch.zeros(num_columns))

    @property
    def scale(self) -> Tensor:
        return self.log_scale.exp() + self.min_scale

    @torch.no_grad()
    def start_from(self, residuals: Tensor) -> None:
        scale = self._measure(residuals.reshape(-1, len(self.log_scale)))
        self.log_scale.copy_((scale - self.min_scale).clamp_min(1e-4 * self.min_scale).log())

    def _measure(self, residuals: Tensor) -> Tensor:
        return residuals.square().mean(0).sqrt()

    def forward(self, output: Tensor) -> Distribution:
        return _ColumnNormal(output, self.scale).to_event(1)


@documented(NormalLikelihood)
class StudentTLikelihood(NormalLikelihood):
    """Heavy-tailed noise, for data in which single cells are sometimes far off. The degrees of freedom are learned.

    Attributes
    ----------
    log_excess_df
        The log of the degrees of freedom beyond 2, one number for all columns.

    Examples
    --------
    >>> crl.models.StudentTLikelihood(3)(torch.zeros(5, 3)).log_prob(torch.randn(5, 3)).shape
    torch.Size([5])
    """

    def __init__(self, num_columns: int, min_scale: float = 1e-3) -> None:
        super().__init__(num_columns, min_scale)
        self.log_excess_df = nn.Parameter(torch.tensor(1.0))

    def _measure(self, residuals: Tensor) -> Tensor:
        return residuals.abs().median(0).values / 0.73  # the upper quartile at the starting df

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        df = 2 + self.log_excess_df.exp()
        weight = (df + 1) / (df * self.scale**2 + (x - output) ** 2)
        return weight * (x - output), weight

    def forward(self, output: Tensor) -> Distribution:
        return dist.StudentT(2 + self.log_excess_df.exp(), output, self.scale).to_event(1)


@documented(Likelihood)
class BernoulliLikelihood(Likelihood):
    """Binary cells, given logits. Values between 0 and 1, such as grey pixels, are scored by cross-entropy.

    Parameters
    ----------
    num_columns
        Ignored, since no column has a parameter.

    Examples
    --------
    >>> crl.models.BernoulliLikelihood()(torch.zeros(2)).mean.tolist()
    [0.5, 0.5]
    """

    def __init__(self, num_columns: int = 1) -> None:
        super().__init__()

    def mean(self, output: Tensor) -> Tensor:
        return output.sigmoid()

    def target(self, x: Tensor) -> Tensor:
        return x.logit(eps=0.05)

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = output.sigmoid()
        return x - mean, mean * (1 - mean)

    def forward(self, output: Tensor) -> Distribution:
        return dist.Independent(dist.Bernoulli(logits=output, validate_args=False), 1, validate_args=False)


@documented(Likelihood)
class PoissonLikelihood(Likelihood):
    """Counts, given log-rates. `sized` turns a decoder's output into those of a row of known size.

    Parameters
    ----------
    num_columns
        The width of a row, which only the negative binomial needs.

    Attributes
    ----------
    usual_total
        The expected total of a simulated row. While it is 0, as at first, rates are not matched to totals.
    excess
        The variance beyond the mean, over the squared mean. It is 0 for Poisson counts.

    Examples
    --------
    >>> crl.models.PoissonLikelihood()(torch.zeros(2)).mean.tolist()
    [1.0, 1.0]
    """

    def __init__(self, num_columns: int = 1) -> None:
        super().__init__()
        self.usual_total = nn.Buffer(torch.zeros(()))

    @property
    def excess(self) -> Tensor:
        """The variance beyond the mean, over the squared mean."""
        return torch.zeros_like(self.usual_total)

    def sized(self, output: Tensor, x: Tensor | None, size: Tensor | None) -> Tensor:
        """Multiply each row's rates by its ``size``. With a ``usual_total``, match the total of ``x`` instead."""
        if not self.usual_total:
            return output if size is None else output + size.log()[..., None]
        if x is None:
            return output.log_softmax(-1) + self.usual_total.log()
        if not has_gaps(x):
            return output.log_softmax(-1) + x.sum(-1, keepdim=True).clamp_min(0.1).log()
        seen = output.masked_fill(x.isnan() & ~x.isnan().all(-1, keepdim=True), -torch.inf)
        return output - seen.logsumexp(-1, keepdim=True) + x.nansum(-1, keepdim=True).clamp_min(0.1).log()

    def mean(self, output: Tensor) -> Tensor:
        return output.clamp(-_MAX_LOG_RATE, _MAX_LOG_RATE).exp()

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(output)
        dispersion = (self.excess * mean).add_(1)
        return (x - mean) / dispersion, mean / dispersion

    def log_kernel(self, output: Tensor, x: Tensor) -> Tensor:
        return x * output.clamp(-_MAX_LOG_RATE, _MAX_LOG_RATE) - self.mean(output)

    def forward(self, output: Tensor) -> Distribution:
        return dist.Poisson(self.mean(output)).to_event(1)


class _ColumnNegativeBinomial(dist.NegativeBinomial):
    """Most counts are small, so their gamma functions are looked up in a table with a row for each value."""

    def __init__(self, total_count: Tensor, logits: Tensor) -> None:
        super().__init__(total_count, logits=logits)
        self.column_count = total_count

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_ColumnNegativeBinomial":
        return _ColumnNegativeBinomial(self.column_count, self.logits.expand(batch_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        count, cells = self.column_count, value.reshape(-1, value.shape[-1] if value.dim() else 1)
        if cells.shape[1:] != count.shape or len(cells) < _TABLE_ROWS or has_gaps(cells):
            return super().log_prob(value)
        if self._validate_args:
            self._validate_sample(value)
        small = cells.clamp(0, _TABLE_ROWS - 1).long()
        ways = _log_ways(torch.arange(_TABLE_ROWS).to(count)[:, None], count).gather(0, small)
        rows, columns = (cells != small).nonzero().T
        ways = ways.index_put((rows, columns), _log_ways(cells[rows, columns], count[columns]).to(ways))
        failures = nn.functional.logsigmoid(-self.logits)
        return ways.reshape(value.shape) + value * (self.logits + failures) + count * failures


def _log_ways(value: Tensor, count: Tensor) -> Tensor:
    return (value + count).lgamma() - count.lgamma() - (value + 1).lgamma()


@documented(PoissonLikelihood)
class NegativeBinomialLikelihood(PoissonLikelihood):
    """Counts that vary more than Poisson ones do, by a learned amount in each column.

    Attributes
    ----------
    log_excess
        The log of ``excess - 0.001``, ``(num_columns,)``.

    Examples
    --------
    >>> law = crl.models.NegativeBinomialLikelihood(3)(torch.zeros(5, 3))
    >>> bool((law.variance > law.mean).all())
    True
    """

    def __init__(self, num_columns: int) -> None:
        super().__init__()
        self.log_excess = nn.Parameter(torch.full((num_columns,), -2.0))

    @property
    def excess(self) -> Tensor:
        return self.log_excess.exp() + 1e-3  # nearer to Poisson, the density loses its digits in float32

    def log_kernel(self, output: Tensor, x: Tensor) -> Tensor:
        output = output.clamp(-_MAX_LOG_RATE, _MAX_LOG_RATE)
        return x * output - (x + 1 / self.excess) * (self.excess * output.exp()).log1p()

    def forward(self, output: Tensor) -> Distribution:
        logits = output.clamp(-_MAX_LOG_RATE, _MAX_LOG_RATE) + self.excess.log()
        return _ColumnNegativeBinomial(1 / self.excess, logits).to_event(1)


COUNTS = ("poisson", "negative_binomial")
LIKELIHOODS: dict[str, type[NormalLikelihood | BernoulliLikelihood | PoissonLikelihood]] = {
    "normal": NormalLikelihood,
    "student_t": StudentTLikelihood,
    "bernoulli": BernoulliLikelihood,
    "poisson": PoissonLikelihood,
    "negative_binomial": NegativeBinomialLikelihood,
}


def has_gaps(x: Tensor) -> bool:
    return bool(x.sum().isnan())  # several times cheaper than looking at each cell


class WithGaps(dist.TorchDistribution):
    """A law of rows with independent cells, in which a missing cell is integrated out."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.dependent

    def __init__(self, whole: Any) -> None:
        self.whole = whole
        super().__init__(whole.batch_shape, whole.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "WithGaps":
        return WithGaps(self.whole.expand(batch_shape))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.whole.sample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        cells = self.whole.base_dist if self.event_shape else self.whole
        filled = value.nan_to_num()
        if not self.event_shape and not cells.support.check(filled).all():  # 0 will not do for a positive outcome, say
            filled = torch.where(value.isnan(), cells.sample(), value)
        return dist.util.sum_rightmost(cells.log_prob(filled) * ~value.isnan(), len(self.event_shape))


def make_scorable(msg: Any) -> None:
    """At an observed site of a user's program, integrate missing cells out, and let torch score whole numbers."""
    value, law = msg["value"], msg["fn"]
    if not msg["is_observed"] or not isinstance(value, Tensor) or msg["infer"].get("_deterministic"):
        return
    cells = law.base_dist if isinstance(law, torch.distributions.Independent) else law
    if not value.is_floating_point() and not isinstance(law, dist.Categorical):
        msg["value"] = value.float()
    elif has_gaps(value) and not cells.event_shape and not isinstance(law, WithGaps):
        msg["fn"] = WithGaps(law)
