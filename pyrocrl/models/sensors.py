"""Sensors that differ between domains: a gain and an offset for each column in each."""

from functools import partial
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyrocrl.geometry.components import complete
from pyrocrl.models.latent import LatentModel, Wrapper
from pyrocrl.models.likelihoods import WithGaps, has_gaps

_NUM_CANDIDATES = 16


class Sensors(nn.Module):
    """A domain reads a column as ``gain * (value + offset)``. Log gains and offsets have normal priors about 0.

    The domains that fitting saw hold their most probable values. The last entry stands for any other domain, whose
    gains and offsets are random effects: it has the priors' centres, and their spreads become noise.

    Parameters
    ----------
    num_domains, num_columns
        The domains that were seen, and the width of a row.
    rank
        The number of directions that calibrated rows span, by which `recognise` knows a row's domain.

    Attributes
    ----------
    log_gain, offset
        ``(num_domains + 1, num_columns)``, for standardised rows.
    gain_spread, offset_spread
        The priors' standard deviations: one for all log gains, and one for each column's offsets.
    unseen
        The code of any other domain.
    pivot
        The value in each column that a gain leaves alone, such as the zero of the user's units.
    centre, loadings, noise
        Calibrated rows are about ``centre + loadings @ normal + noise * normal``.

    Examples
    --------
    >>> sensors = crl.models.Sensors(3, 10, rank=2)
    >>> sensors.calibrate(torch.randn(5, 10), torch.tensor([0, 1, 2, 0, 1])).shape
    torch.Size([5, 10])
    """

    def __init__(self, num_domains: int, num_columns: int, rank: int) -> None:
        super().__init__()
        self.log_gain = nn.Buffer(torch.zeros(num_domains + 1, num_columns))
        self.offset = nn.Buffer(torch.zeros(num_domains + 1, num_columns))
        self.gain_spread = nn.Buffer(torch.zeros(()))
        self.offset_spread = nn.Buffer(torch.zeros(num_columns))
        self.pivot = nn.Buffer(torch.zeros(num_columns))
        self.centre = nn.Buffer(torch.zeros(num_columns))
        self.loadings = nn.Buffer(torch.zeros(num_columns, rank))
        self.noise = nn.Buffer(torch.ones(num_columns))

    @property
    def unseen(self) -> int:
        """The code of a domain that fitting did not see."""
        return len(self.offset) - 1

    def forward(self, values: Tensor, env: Tensor) -> Tensor:
        """What the domains' sensors read."""
        return self.log_gain[env].exp() * (values + self.offset[env])

    def calibrate(self, x: Tensor, env: Tensor) -> Tensor:
        """The inverse of `forward`."""
        return x * (-self.log_gain[env]).exp() - self.offset[env]

    def random_variance(self, values: Tensor) -> Tensor:
        """The variance that unknown gains and offsets add to a reading of these values."""
        return self.offset_spread**2 + (self.gain_spread * (values - self.pivot)) ** 2

    @torch.no_grad()
    def recognise(self, x: Tensor) -> Tensor:
        """The domain under whose sensors each row is most probable, which may be `unseen`. Rows do not interact."""
        seen, known = ~x.isnan(), self._whitened(self.noise)
        codes = self._candidates(x, *known)
        costs = [
            _cost(self.calibrate(x, code) - self.centre, *known) + (seen * self.log_gain[code]).sum(1) for code in codes
        ]
        wide = self._usual_variance().sqrt()
        best = torch.stack([*costs, _cost(x - self.centre, *self._whitened(wide))]).argmin(0, keepdim=True)
        return torch.cat([codes, torch.full_like(best, self.unseen)]).gather(0, best)[0]

    @torch.no_grad()
    def denoise(self, x: Tensor) -> Tensor:
        """The expected signal in rows of an unseen domain. A large reading is doubted more, as its gain is unknown."""
        x, identity = x - self.centre, torch.eye(self.loadings.shape[1]).to(x)
        parts = []
        for cells in x.split(max(1, 2**22 // self.loadings.numel())):
            variance = self._usual_variance()
            for _ in range(2):
                weights = ~cells.isnan() / variance
                system = self.loadings.T * weights[:, None] @ self.loadings + identity
                scores = torch.linalg.solve(system.double(), (cells.nan_to_num() * weights @ self.loadings).double())
                signal = scores.to(x) @ self.loadings.T + self.centre
                variance = self.noise**2 + self.random_variance(signal)
            parts.append(signal)
        return torch.cat(parts)

    def _candidates(self, x: Tensor, noise: Tensor, axes: Tensor, strengths: Tensor) -> Tensor:
        """Codes to try, ``(candidates, rows)``. Of many domains without gains, one product finds the nearest."""
        if self.unseen <= _NUM_CANDIDATES or self.log_gain.any():
            return torch.arange(self.unseen, device=x.device)[:, None].expand(-1, len(x))
        white, offsets = (x - self.centre) / noise, self.offset[:-1] / noise
        if has_gaps(x):
            white = complete(white, torch.zeros_like(noise), axes * strengths, 30)
        pulled = offsets - offsets @ axes * (strengths**2 / (1 + strengths**2)) @ axes.T
        sizes, seen = pulled * offsets / 2, (~x.isnan()).to(x)
        parts = zip(white.split(512), seen.split(512), strict=True)
        return torch.cat([(part @ pulled.T - mask @ sizes.T).topk(_NUM_CANDIDATES).indices for part, mask in parts]).T

    def _usual_variance(self) -> Tensor:
        """The noise in a reading of an unseen domain, averaged over the signal."""
        return self.noise**2 + self.random_variance(self.centre) + self.gain_spread**2 * self.loadings.square().sum(1)

    def _whitened(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        axes, strengths, _ = torch.linalg.svd(self.loadings / noise[:, None], full_matrices=False)
        return noise, axes, strengths


def _cost(x: Tensor, noise: Tensor, axes: Tensor, strengths: Tensor) -> Tensor:
    """The negative log-density of centred rows under factor analysis. With gaps, its determinant is approximate."""
    seen, white = (~x.isnan()).to(x), x / noise
    if has_gaps(x):
        white = complete(white, torch.zeros_like(noise), axes * strengths, 30)
    scores = white @ axes
    distance = (white - scores @ axes.T).square().sum(1) + (scores.square() / (1 + strengths**2)).sum(1)
    # Heavy tails keep a domain that is noisier than the others from passing for an unseen one.
    df = 30
    spread = seen @ noise.log() + (seen.mean(1, keepdim=True) * strengths**2).log1p().sum(1) / 2
    return spread + (df + seen.sum(1)) / 2 * (distance / df).log1p()


class Readings(dist.TorchDistribution):
    """The law of what the sensors of domains ``env`` read, if calibrated rows have the law ``values``."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.dependent

    def __init__(self, values: Any, sensors: Sensors, env: Tensor) -> None:
        self.values, self.sensors, self.env = values, sensors, env
        super().__init__(torch.broadcast_shapes(values.batch_shape, env.shape), values.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Readings":
        return Readings(self.values.expand(batch_shape), self.sensors, self.env)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        drawn = self.values.expand(self.batch_shape).sample(sample_shape)
        unseen = (self.env == self.sensors.unseen)[..., None]
        return self.sensors(drawn, self.env) + unseen * self.sensors.random_variance(drawn).sqrt() * torch.randn_like(
            drawn
        )

    def log_prob(self, value: Tensor) -> Tensor:
        sensors, seen = self.sensors, ~value.isnan()
        known = self.values.log_prob(sensors.calibrate(value, self.env)) - (sensors.log_gain[self.env] * seen).sum(-1)
        if not (unseen := self.env == sensors.unseen).any():
            return known
        signal = (self.values.whole if isinstance(self.values, WithGaps) else self.values).mean
        wide = dist.Normal(signal, (sensors.noise**2 + sensors.random_variance(signal)).sqrt())
        return torch.where(unseen, (wide.log_prob(value.nan_to_num()) * seen).sum(-1), known)


class SensorModel(Wrapper):
    """A `LatentModel` whose rows are read by each domain's own `Sensors`. It has the same sites and parts.

    Rows without a label are scored under the sensors that `Sensors.recognise` finds, and are drawn as calibrated.

    Parameters
    ----------
    calibrated
        The model of calibrated rows.
    sensors
        The gains and offsets.
    label
        The argument whose codes say which sensors read a row: ``"env"``, or ``"domain"`` if that holds experiments.

    Examples
    --------
    >>> from pyrocrl.models import Frame, LatentModel, MixturePrior, MLPDecoder, NormalLikelihood
    >>> inner = LatentModel(MixturePrior(2), Frame(2), MLPDecoder(2, 10), NormalLikelihood(10))
    >>> crl.models.SensorModel(inner, crl.models.Sensors(3, 10, rank=2))(num_rows=5).shape
    torch.Size([5, 10])
    """

    label = "env"
    _inner = "calibrated"

    def __init__(self, calibrated: LatentModel, sensors: Sensors, *, label: str = "env") -> None:
        super().__init__()
        self.calibrated, self.sensors, self.label = calibrated, sensors, label

    def forward(
        self,
        x: Tensor | None = None,
        env: Tensor | None = None,
        *,
        num_rows: int = 1,
        domain: Tensor | None = None,
        measured: Tensor | None = None,
        **conditions: Tensor,
    ) -> Tensor:
        """Score ``x``, of shape ``(rows, columns)``, or draw ``num_rows`` new rows if it is ``None``."""
        x_dist = partial(self.x_dist, env=env if self.label == "env" else domain)
        return self.calibrated.generate(x_dist, x, env, num_rows, None, measured, conditions)

    def x_dist(self, z: Tensor, x: Tensor | None = None, rest: Tensor | None = None, env: Tensor | None = None) -> Any:
        """The law of the readings in domains ``env``, given the factors and ``rest``, their nuisance."""
        law = self.calibrated.x_dist(z, x, rest)
        if env is None and x is not None:
            env = self.sensors.recognise(x)
        return law if env is None else Readings(law, self.sensors, env)

    def without_penalties(self) -> "SensorModel":
        """The same process and parameters with no factor statements."""
        return SensorModel(self.calibrated.without_penalties(), self.sensors, label=self.label)
