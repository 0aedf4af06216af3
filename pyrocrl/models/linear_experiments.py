"""A linear normal SCM under experiments, whose frame, weights and responses are all sample sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from pyrocrl.models.equations import hill
from pyrocrl.models.parameters import ParameterModel, filled, masked_normal, unit_frame

# The prior's standard deviation for the weight of an edge between standardised factors.
WEIGHT_SCALE = 0.6


class Site(NamedTuple):
    """The entries of a parameter that are ``free``, their ``fitted`` values, and their normal prior."""

    free: Tensor
    fitted: Tensor
    loc: Tensor | float
    scale: Tensor | float


class Moments(NamedTuple):
    """The ``counts`` and ``means`` of labels whose rows are all alike. ``roots.mT @ roots`` are their covariances."""

    counts: Tensor
    means: Tensor
    roots: Tensor


class Means(NamedTuple):
    """The labels' ``observed`` means, whose errors are white after ``whitener``."""

    observed: Tensor
    whitener: Tensor


class Varied(NamedTuple):
    """The rows ``z``, ``(labels, rows, latent_dim)``, of the labels with doses or escapers. Padding is not ``seen``."""

    labels: Tensor
    z: Tensor
    dose: Tensor
    seen: Tensor


@dataclass(frozen=True)
class LinearExperiments(ParameterModel):
    """Standardised factors ``z`` with the covariance ``error`` of their noise are a shear away from the true ones.

    Under label e those are ``z @ (weight * kept[e] + slope[e]) + bias * kept[e] + move[e]`` plus normal noise. A pair
    whose order is open has a weight each way.

    Attributes
    ----------
    sites
        ``shear``, ``weight``, ``bias``, ``log_noise`` and the ``confounding`` of the usual noises. With a first axis of
        labels, ``move``, ``log_spread``, ``slope``, ``efficacy_logit``, ``log_half`` and ``log_slope``. ``mean`` is a
        label's mean of ``z`` apart from the equations, so that a shift which they deny still shows.
    kept
        Labels by factors: 1 where the usual mechanism goes on acting. Label 0 is the control.
    correlation
        That of ``z`` in the control.
    """

    sites: Mapping[str, Site]
    kept: Tensor
    moments: Moments
    means: Means
    varied: Varied
    error: Tensor
    correlation: Tensor

    def __call__(self) -> None:
        values = {name: masked_normal(name, site.free, site.loc, site.scale) for name, site in self.sites.items()}
        identity, own = torch.eye(len(self.error), dtype=torch.float64), self.sites["log_spread"].free
        to_noise = (identity + values["shear"]) @ (identity - self._weights(values))
        spread = torch.where(own, values["log_spread"], values["log_noise"]).exp()
        shared = identity
        if self.sites["confounding"].free.any():
            hidden = unit_frame(values["confounding"], identity)[0]
            shared = torch.where(own[:, None] | own[..., None], identity, hidden.T @ hidden)
        root = torch.linalg.cholesky_ex(
            shared * spread[:, None] * spread[..., None] + to_noise.mT @ self.error @ to_noise
        ).L
        whitener = torch.linalg.solve_triangular(root, identity, upper=False).mT
        log_volume = to_noise.slogdet().logabsdet - root.diagonal(dim1=1, dim2=2).log().sum(1)
        to_white = to_noise @ whitener
        bias, move = (values["bias"] * self.kept)[:, None] @ whitener, values["move"][:, None] @ whitener

        counts, means, roots = self.moments
        squares = (roots @ to_white).square().sum((1, 2)) + (means[:, None] @ to_white - bias - move).square().sum(
            (1, 2)
        )
        pyro.factor("alike", counts @ (log_volume - squares / 2))
        pyro.factor(
            "means", -((self.means.observed - values["mean"])[:, None] @ self.means.whitener).square().sum() / 2
        )
        labels, z, dose, seen = self.varied
        if len(labels):
            curve = hill(
                dose.nan_to_num(1.0), values["log_half"][labels, None], values["log_slope"][labels, None].exp()
            )
            strength = torch.where(self.sites["log_half"].free[labels, None] & ~dose.isnan(), curve, 1.0)
            noise = z @ to_white[labels] - bias[labels] - strength[..., None] * move[labels]
            responded = log_volume[labels, None] - noise.square().sum(2) / 2
            if (partial := self.sites["efficacy_logit"].free).any():
                escaped = log_volume[0] - (z @ to_white[0] - bias[0]).square().sum(2) / 2
                logit = values["efficacy_logit"][labels, None]
                both = torch.stack([logsigmoid(logit) + responded, logsigmoid(-logit) + escaped]).logsumexp(0)
                responded = torch.where(partial[labels, None], both, responded)
            pyro.factor("varied", (responded * seen).sum())

    def start(self) -> dict[str, Tensor]:
        return {name: site.fitted.double()[site.free] for name, site in self.sites.items() if site.free.any()}

    def owners(self) -> dict[str, Tensor]:
        shared = ("shear", "weight", "bias", "log_noise", "confounding")
        return {name: site.free.nonzero()[:, 0] for name, site in self.sites.items() if name not in shared}

    def derived(self, sites: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In factors of unit spread in the control. ``shift`` is that of a responder's mean at the full dose."""
        values = {name: filled(site.free, sites.get(name)) for name, site in self.sites.items()}
        frame, spread = unit_frame(values["shear"], self.correlation)
        offsets = values["bias"] * self.kept + values["move"]
        means = torch.linalg.solve((torch.eye(len(frame)) - self._weights(values)).mT, offsets)
        shift = (values["mean"] - values["mean"][0]) @ frame
        return {
            "frame": frame,
            "edge_weight": values["weight"] * spread[:, None] / spread,
            "bias": values["bias"] / spread,
            "move": values["move"] / spread,
            "shift": shift.where(self.sites["mean"].free, (means - means[0]) / spread),
            "efficacy": torch.where(self.sites["efficacy_logit"].free, values["efficacy_logit"].sigmoid(), 1.0),
            "half_dose": values["log_half"].exp(),
            "hill_slope": values["log_slope"].exp(),
        }

    def _weights(self, values: Mapping[str, Tensor]) -> Tensor:
        return values["weight"] * self.kept[:, None] + values["slope"]
