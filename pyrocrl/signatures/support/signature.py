"""Factors from unlabelled rows that fill a box."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.tolerances import MIN_FLATNESS
from pyrocrl.geometry.linear import affine_regression
from pyrocrl.geometry.outliers import remote_rows
from pyrocrl.inference.box import Box, smallest_box
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.charts import Chart
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.penalties import Penalty, SupportPenalty
from pyrocrl.signatures.base import Factors, Identification
from pyrocrl.signatures.subspace import Proposal
from pyrocrl.signatures.support.charts import box_chart
from pyrocrl.signatures.support.checks import assess_support
from pyrocrl.signatures.support.pursuit import RIDGES, flatness_of, flattest
from pyrocrl.signatures.unlabelled import Unlabelled


class Support(Unlabelled):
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
    premise = "none of them causes another linearly (if so, these are their noises)"
    look = "Independent support shows as full rectangles."

    def evidence(self, codes: Tensor, rows: Rows) -> Box:
        return Box.of(codes)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        """Among nuisance the box only sharpens what the search proposed, since rough rows have soft edges."""
        if "chart_" in self.found.evidence and "start" not in fixed.evidence:
            return replace(self.found, directions=torch.eye(codes.shape[1]))
        if "proposed" not in rows.tensors and (start := fixed.evidence.get("start")) is not None:
            # A soft face leans towards dense rows. Refits at both of the last temperatures show that bias too.
            box = self.evidence(codes, rows)
            box = replace(box, temperatures=box.temperatures[: int(torch.randint(-1, 1, ())) or None])
            return Identification(normalize(find_mode(box, start={"frame": start}).frame, dim=0))
        if "proposed" not in rows.tensors or not rows.get("proposed").shape[1]:
            return super().identify(codes, rows, fixed)
        proposed = normalize(affine_regression(codes, rows.get("proposed"))[0], dim=0)
        found = super().identify(codes, rows, fixed.having(start=proposed))
        return found if ((found.directions.T @ proposed).abs().amax(0) > 0.98).all() else Identification(proposed)  # type: ignore[union-attr]

    def proposals(self, wide: Wide, rows: Rows) -> list[Proposal]:
        return [partial(flattest, ridge) for ridge in RIDGES]

    def contrast(self, values: Tensor, rows: Rows) -> Tensor:
        return flatness_of(values) / MIN_FLATNESS

    def straighten(self, charts: Sequence[Chart], targets: Tensor) -> Tensor:
        factors, description = box_chart(charts, targets)
        self.found = self.found.having(chart_=description)
        return factors

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        return {"ioss": SupportPenalty(self.setting.penalty_weight)}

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
        weight, bias = super().canonical(replace(factors, z=factors.z @ box))
        return box @ weight, bias

    def unusable_rows(self, codes: Tensor) -> Tensor:
        return remote_rows(codes)

    def _assess(self, z: Tensor, names: Sequence[str], again: Tensor | None) -> Assessment:
        return assess_support(z, names, again)
