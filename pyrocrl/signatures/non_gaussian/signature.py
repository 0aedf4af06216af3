"""Factors from unlabelled rows that are independent and not normal."""

from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.latent import Frame
from pyrocrl.models.shapes import IndependentPrior
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.non_gaussian.checks import assess_independence
from pyrocrl.signatures.non_gaussian.ica import independent_frame
from pyrocrl.signatures.non_gaussian.search import shaped_directions
from pyrocrl.signatures.refits import refit_errors


class NonGaussian(Signature):
    """Independent factors that are not normal, with no label: independent component analysis behind a polynomial.

    Assumes that the rows are an injective polynomial of independent factors, of which at most one is normal. They are
    then identified up to order, shift and scale. Of two or more normal factors none is, but the others still are. A
    linear SCM with non-normal noises also passes for such data, and yields its noises instead of its factors. The
    prior learns each factor's density and does the identifying, so there are no options and no penalty.

    Examples
    --------
    >>> data = crl.datasets.make_non_gaussian(1000, 2, num_columns=10, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.NonGaussian()], 2, progress=False).fit(data.X)
    >>> crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.95
    True
    """

    # Beside a signature that allows dependent factors, this prior would pull them apart.
    precedence = -1

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        return shaped_directions(wide, count)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        return Identification(independent_frame(codes))

    def frame_errors(self, rows: Rows) -> Tensor:
        return refit_errors(lambda codes, *_: independent_frame(codes, 1).split(1, 1), rows, self.found.groups)

    def prior(self, frame: Frame) -> nn.Module:
        return IndependentPrior(self.setting.latent_dim)

    def assess(self, factors: Factors) -> Assessment:
        return assess_independence(factors.z, factors.names, factors.held)

    def findings(self, factors: Factors) -> list[str]:
        return self.assess(factors).warnings()[:1]

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        caption = "Pairs of factors, up to the first six. No panel should be round, or lean to one diagonal."
        return [(caption, "support_pairs", {"Z": sample.iloc[:, :6], "max_rows": 2000})]
