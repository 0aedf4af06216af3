"""Factors from unlabelled rows that fill a box."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.diagnostics.tolerances import MIN_FLATNESS
from pyrocrl.geometry.box import nearest_box, smallest_box
from pyrocrl.geometry.linear import least_squares
from pyrocrl.geometry.outliers import remote_rows
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.charts import Chart
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.penalties import Penalty, SupportPenalty
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.refits import refit_errors, shear_of
from pyrocrl.signatures.support.charts import box_chart
from pyrocrl.signatures.support.checks import assess_support
from pyrocrl.signatures.support.pursuit import flat_directions, flatness_of, smooth_directions


class Support(Signature):
    """Bounded factors, correlated or not, with no label.

    Assumes that the rows are an injective polynomial of the factors, and that every combination of the factors' values
    can occur, however rarely. The factors are then identified up to order, shift and scale. A linear SCM with bounded
    noise also passes for such data, and yields its noises instead of its factors. The penalty is pairwise IOSS, at
    site ``"ioss"``, with weight 100.

    Rows near a curved surface are unrolled and bent to fill a box. That is a guess, which ``chart_`` describes.

    Examples
    --------
    >>> data = crl.datasets.make_factors(1000, 2, num_columns=10, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.Support()], 2, progress=False).fit(data.X)
    >>> crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.95
    True
    """

    penalty_weight = 100.0
    precedence = 0

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        flat = flat_directions(wide, count, taken)
        return torch.cat([flat, smooth_directions(wide, count - flat.shape[1], flat)], 1)[:, taken.shape[1] :]

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        """Among nuisance the box only sharpens what the search proposed. It would mix in directions without edges."""
        if "chart_" in self.found.evidence:
            return replace(self.found, directions=torch.eye(codes.shape[1]))
        if "proposed" not in rows.tensors or not (flat := flatness_of(rows.get("proposed")) > MIN_FLATNESS).any():
            return Identification(smallest_box(codes))
        directions = normalize(least_squares(codes, rows.get("proposed")), dim=0)
        faces = normalize(directions[:, flat] @ smallest_box(codes @ directions[:, flat]), dim=0)
        if ((faces.T @ directions[:, flat]).abs().amax(0) < 0.98).any():
            faces = directions[:, flat]
        return Identification(torch.cat([faces, directions[:, ~flat]], 1), [[j] for j in range(faces.shape[1])])

    def frame_errors(self, rows: Rows) -> Tensor:
        """Edges are found at the rate 1 / rows. A soft one is biased, which twice the softness shows."""
        faces = [j for (j,) in self.found.groups]

        def solve(codes: Tensor, part: Rows, start: Tensor, levels: tuple[float, ...] = (5, 15, 50)) -> list[Tensor]:
            basis = torch.linalg.qr(start[:, faces]).Q
            return list((basis @ nearest_box(codes @ basis, basis.T @ start[:, faces], levels)).split(1, 1))

        if not faces:  # it was not solved for
            return super().frame_errors(rows)
        errors = refit_errors(solve, rows, self.found.groups, rate=1)
        lean = shear_of(partial(solve, levels=(25,)), rows, rows[:: 1 + len(rows) // 10_000], self.found.groups)
        return errors + torch.randn(len(errors), 1, 1).sign() * lean

    def straighten(self, charts: Sequence[Chart], targets: Tensor) -> Tensor:
        factors, description = box_chart(charts, targets)
        self.found = self.found.having(chart_=description)
        return factors

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        return {"ioss": SupportPenalty(self.setting.penalty_weight)}

    def assess(self, factors: Factors) -> Assessment:
        return assess_support(factors.z, factors.names, factors.held)

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        setting, box = self.setting, torch.eye(self.setting.latent_dim)
        if (
            setting.mixing.spec.image_shape
            and not setting.mixing.unrolled
            and setting.init == "geometric"
            and setting.max_steps
            and setting.penalty_weight
        ):
            # In a batch of images rare corners are always empty, so the penalty leans towards uncorrelated factors.
            box = smallest_box(factors.z)
        weight, bias = canonical_form(factors.z @ box, factors.rows.x)
        return box @ weight, bias

    def findings(self, factors: Factors) -> list[str]:
        return self.assess(factors).warnings()[:1]

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        caption = "Pairs of factors, up to the first six. Independent support shows as full rectangles."
        return [(caption, "support_pairs", {"Z": sample.iloc[:, :6], "max_rows": 2000})]

    def unusable_rows(self, codes: Tensor) -> Tensor:
        return remote_rows(codes)
