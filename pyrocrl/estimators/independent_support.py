"""Factors from unlabelled rows."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import UNIDENTIFIED, Assessment, Claim
from pyrocrl.diagnostics.report import Picture
from pyrocrl.estimators import fitting
from pyrocrl.estimators.diagnosis import Diagnosis
from pyrocrl.geometry.box import smallest_box
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.geometry.outliers import remote_rows
from pyrocrl.inference.batches import Rows
from pyrocrl.models.frame import Frame
from pyrocrl.models.penalties import Penalty, SupportPenalty
from pyrocrl.models.priors import MixturePrior
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.support.checks import assess_support


class IndependentSupport(Diagnosis):
    """Recover bounded factors, correlated or not, from unlabelled rows.

    Assumes that the rows are an injective polynomial of the factors, and that every combination of the factors' values
    can occur, however rarely. The factors are then identified up to order, shift and scale. A linear SCM with bounded
    noise also passes for such data, and yields its noises instead of its factors.

    The options and attributes are those of `LatentEstimator`. The penalty is pairwise IOSS, at site ``"ioss"``.
    """

    _holds_encoder = False

    def __init__(
        self,
        latent_dim: int | str = "auto",
        *,
        decoder: str | nn.Module = "polynomial",
        encoder: nn.Module | None = None,
        degree: int | str = "auto",
        likelihood: str = "normal",
        covariates: Hashable | Sequence[Hashable] | None = None,
        size_factors: Hashable | None = None,
        penalty_weight: float = 100.0,
        init: str = "geometric",
        num_restarts: int = 1,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to rows ``X``, of shape ``(rows, columns)``. ``y`` is ignored."""
        draft, rows = fitting.begin(self, X)
        fitting.settle_size(draft, rows)
        fitting.complete(self, draft, rows)
        return self

    def _make_prior(self, frame: Frame) -> nn.Module:
        return MixturePrior(self.latent_dim_, frame=frame)

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        return {"ioss": SupportPenalty(self.penalty_weight)}

    def _unusable_rows(self, codes: Tensor) -> Tensor:
        return remote_rows(codes)

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init == "random":
            return
        self.model_.frame.compose(
            smallest_box(codes) if self.init == "geometric" else random_rotation(self.latent_dim_)
        )
        self.model_.prior.start_from(self._factors(rows))

    def _finish(self, rows: Rows) -> None:
        if self._scaling.image_shape and self.init == "geometric" and self.max_steps and self.penalty_weight:
            # In a batch of images rare corners are always empty, so the penalty leans towards uncorrelated factors.
            self.model_.frame.compose(smallest_box(self._factors(rows)))
        self.model_.frame.compose(*canonical_form(self._factors(rows), rows.x))

    def _findings(self, rows: Rows) -> list[str]:
        return super()._findings(rows) or self._assess(rows).warnings()[:1]

    def _assess(self, rows: Rows, held: Tensor | None = None) -> Assessment:
        return assess_support(self._factors(rows), list(self.get_feature_names_out()))

    def _without_affine_codes(self, found: Assessment) -> None:
        reason = "A neural decoder can bend many shapes into a box, so a full box is no evidence here."
        found.claims = [Claim(UNIDENTIFIED, reason, "Use decoder='polynomial', or add labels.")] * len(found.claims)

    def _pictures(self, sample: pd.DataFrame, labels: np.ndarray) -> list[Picture]:
        caption = "Pairs of factors, up to the first six. Independent support shows as full rectangles."
        return [(caption, "support_pairs", {"Z": sample.iloc[:, :6], "max_rows": 2000})]
