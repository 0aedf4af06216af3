"""Factors from unlabelled rows that form clusters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyrocrl.budgets import FEW_ROWS, SOLVER_ROWS
from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.options import check_count
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.models.latent import Frame
from pyrocrl.models.shapes import DiagonalMixturePrior
from pyrocrl.signatures.base import Factors, Identification, searched_span
from pyrocrl.signatures.mixture.checks import assess_mixture
from pyrocrl.signatures.mixture.em import Components, fit_components
from pyrocrl.signatures.non_gaussian import NonGaussian
from pyrocrl.signatures.subspace import Proposal
from pyrocrl.signatures.unlabelled import Unlabelled

# What "auto" means when `init` skips the search.
_DEFAULT_COMPONENTS = 8


@dataclass(frozen=True, eq=False)
class Clusters(Evidence):
    r"""Within each cluster the factors are independent normals. The cluster is summed out.

    .. math:: n \log|\det W| + \sum_i \log \sum_k \pi_k \prod_j N(w_j^\top y_i; \mu_{kj}, \sigma_{kj}^2)

    No gradient step finds a cluster that the start missed, so the ``start`` and its size come from EM with merging.
    """

    codes: Tensor
    start: Components

    @classmethod
    def of(cls, codes: Tensor, num_components: int | None = None, num_starts: int = 3) -> "Clusters":
        codes = codes[torch.randperm(len(codes))[:SOLVER_ROWS]]
        trials = [fit_components(codes[:FEW_ROWS], "diagonal", num_components) for _ in range(num_starts)]
        return cls(codes, max(trials, key=lambda trial: trial.score))

    def __call__(self, temperature: float) -> None:
        (count, dim), frame = self.start.means.shape, sample_frame(self.codes.shape[1])
        logits = pyro.sample("logits", dist.Normal(torch.zeros(count), 3.0).to_event(1))
        loc = pyro.sample("loc", dist.Normal(torch.zeros(count, dim), 3.0).to_event(2))
        log_scale = pyro.sample("log_scale", dist.Normal(-torch.ones(count, dim), 1.0).to_event(2))
        each = self.log_joint(self.codes, frame, logits, loc, log_scale).logsumexp(0)
        pyro.factor("clusters", each.sum() + len(each) * frame.slogdet().logabsdet)

    def starts(self) -> list[dict[str, Tensor]]:
        start = self.start._replace(frame=normalize(self.start.frame, dim=0))
        sites = [start.frame, start.weights.log(), start.means @ start.frame, start.variances().log() / 2]
        return [dict(zip(("frame", "logits", "loc", "log_scale"), (site.float() for site in sites), strict=True))]

    @staticmethod
    def log_joint(codes: Tensor, frame: Tensor, logits: Tensor, loc: Tensor, log_scale: Tensor) -> Tensor:
        """Of each cluster and row, up to a constant."""
        z, precision = (codes @ normalize(frame, dim=0)).T, (-2 * log_scale).exp()
        constant = logits.log_softmax(0) - (log_scale + precision * loc.square() / 2).sum(1)
        return constant[:, None] + (precision * loc) @ z - precision @ z.square() / 2


class Mixture(Unlabelled):
    """Factors that form clusters, with no label, as in Kivva et al. (NeurIPS 2022).

    Assumes that the rows are an injective polynomial of the factors, that these are independent normals within each
    cluster, and that no two factors' variances keep one ratio in all clusters. They are then identified up to order,
    shift and scale. The clusters' means may make them correlated. The prior does the identifying, so there is no
    penalty.

    Parameters
    ----------
    num_components
        The number of clusters. ``"auto"`` chooses from 1 to 20 by penalised likelihood.

    Attributes
    ----------
    num_components_
        The number of clusters in the prior.

    Examples
    --------
    >>> data = crl.datasets.make_mixture(1000, 2, num_components=3, num_columns=10, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.Mixture()], 2, progress=False, random_state=0).fit(data.X)
    >>> model.num_components_
    3
    """

    # Which rows form a cluster does not depend on the frame, so this carries the clusters from one frame to the next.
    _shares: Tensor | None = None
    look = "Each cluster should be an upright ellipse."
    premise = "the true factors are uncorrelated within the clusters"

    def __init__(self, num_components: int | str = "auto") -> None:
        self.num_components = num_components

    def declare(self) -> Identification:
        return Identification(evidence={"num_components_": self._given() or _DEFAULT_COMPONENTS})

    def evidence(self, codes: Tensor, rows: Rows) -> Clusters:
        return Clusters.of(codes, self._given())

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        if (given := self._given()) and given > len(codes) // 5:
            raise ValueError(f"num_components={given} is too many for {len(codes)} training rows. Lower it.")
        if not (basis := searched_span(codes, rows)).shape[1]:
            return replace(self.found, directions=basis)
        refit = "start" in fixed.evidence
        count = self.found.evidence["num_components_"] if refit else given
        mode = find_mode(Clusters.of(codes @ basis, count, 1 if refit else 3))
        self._shares = mode.program.log_joint(codes @ basis, **mode.sites).softmax(0).detach()
        return Identification(basis @ normalize(mode.frame, dim=0), evidence={"num_components_": len(self._shares)})

    def proposals(self, wide: Wide, rows: Rows) -> list[Proposal]:
        return NonGaussian().proposals(wide, rows)

    def contrast(self, values: Tensor, rows: Rows) -> Tensor:
        return NonGaussian().contrast(values, rows)

    def prior(self, frame: Frame) -> nn.Module:
        return DiagonalMixturePrior(self.setting.latent_dim, self.found.evidence["num_components_"])

    def start_prior(self, factors: Factors) -> nn.Module:
        prior = DiagonalMixturePrior(self.setting.latent_dim, self.found.evidence["num_components_"])
        prior.start_from(factors.z, self._shares)
        self._shares = None
        return prior

    def review(self, factors: Factors) -> Identification:
        self._shares = None if factors.prior is None else factors.prior.shares(factors.z).detach()
        return self.found

    def _assess(self, z: Tensor, names: Sequence[str], again: Tensor | None) -> Assessment:
        return assess_mixture(z, names)

    def _given(self) -> int | None:
        if self.num_components == "auto":
            return None
        check_count("num_components, if not 'auto',", self.num_components)
        return int(self.num_components)
