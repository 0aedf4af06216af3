"""What the signatures that read only the shape of the factors' law have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, UNIDENTIFIED, Assessment, Claim
from pyrocrl.diagnostics.report import Picture
from pyrocrl.signatures.base import Factors, Signature
from pyrocrl.signatures.canonical import with_components

_UNCLAIMED = Claim(
    UNIDENTIFIED,
    "It shows no signature. It is a principal component of the columns.",
    "Add labels, or measure it on some rows.",
)


class Unlabelled(Signature):
    """Among nuisance, only the directions that the search found are claimed. ``look`` says what their picture shows."""

    look: ClassVar[str]
    refittable = True

    def assess(self, factors: Factors) -> Assessment:
        dim = len(factors.names)
        count = len(self.found.groups) if self.setting.mixing.width else dim
        if dim == 1:
            return Assessment([Claim(IDENTIFIED, "A single factor has nothing to be mixed with.")])
        if not count:
            return Assessment([_UNCLAIMED] * dim)
        again = None if factors.again is None else factors.again[:, :count]
        found = self._assess(factors.z[:, :count], factors.names[:count], again)
        return replace(found, claims=found.claims + [_UNCLAIMED] * (dim - count))

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        if self.setting.mixing.width and (count := len(self.found.groups)) < factors.z.shape[-1]:
            return with_components(factors.z, factors.rows.x, count)
        return super().canonical(factors)

    def findings(self, factors: Factors) -> list[str]:
        if self.setting.mixing.width and not self.found.groups:
            return [
                f"No direction shows the signature of {type(self).__name__}, so the factors are principal components."
            ]
        return self.assess(factors).warnings()[:1]

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        caption = f"Pairs of factors, up to the first six. {self.look}"
        return [(caption, "support_pairs", {"Z": sample.iloc[:, :6], "max_rows": 2000})]

    def _assess(self, z: Tensor, names: Sequence[str], again: Tensor | None) -> Assessment:
        """Test the claimed factors ``z``. ``again`` has them from fits to other rows, unless this is a quick look."""
        raise NotImplementedError
