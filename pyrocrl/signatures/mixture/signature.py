"""Factors from unlabelled rows that form clusters."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.io.options import check_count
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.latent import Frame
from pyrocrl.models.shapes import DiagonalMixturePrior
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.mixture.checks import assess_mixture
from pyrocrl.signatures.mixture.em import row_products
from pyrocrl.signatures.mixture.search import diagonal_mixture
from pyrocrl.signatures.non_gaussian.search import shaped_directions
from pyrocrl.signatures.refits import refit_errors

# What "auto" means when `init` skips the search.
_DEFAULT_COMPONENTS = 8


class Mixture(Signature):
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

    def __init__(self, num_components: int | str = "auto") -> None:
        self.num_components = num_components

    def declare(self) -> Identification:
        return Identification(evidence={"num_components_": self._given() or _DEFAULT_COMPONENTS})

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        return shaped_directions(wide, count)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        if (given := self._given()) and given > len(codes) // 5:
            raise ValueError(f"num_components={given} is too many for {len(codes)} training rows. Lower it.")
        mixture = diagonal_mixture(codes, given)
        self._shares = mixture.log_joint(row_products(codes)).softmax(0)
        directions = mixture.frame.float()
        return Identification(
            directions / (codes @ directions).std(0), evidence={"num_components_": len(mixture.weights)}
        )

    def frame_errors(self, rows: Rows) -> Tensor:
        count = self.found.evidence["num_components_"]
        return refit_errors(
            lambda codes, *_: diagonal_mixture(codes, count, 2).frame.split(1, 1), rows, self.found.groups
        )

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

    def assess(self, factors: Factors) -> Assessment:
        return assess_mixture(factors.z, factors.names, factors.held)

    def findings(self, factors: Factors) -> list[str]:
        return self.assess(factors).warnings()[:1]

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        caption = "Pairs of factors, up to the first six. Each cluster should be an upright ellipse."
        return [(caption, "support_pairs", {"Z": sample.iloc[:, :6], "max_rows": 2000})]

    def _given(self) -> int | None:
        if self.num_components == "auto":
            return None
        check_count("num_components, if not 'auto',", self.num_components)
        return int(self.num_components)
