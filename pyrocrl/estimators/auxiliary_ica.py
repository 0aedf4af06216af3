"""Factors that are independent given a label."""

import os
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.groups import populous
from pyrocrl.diagnostics.report import Picture
from pyrocrl.estimators.labelled import LabelledEstimator
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.mixing.flows import labelled_entropy
from pyrocrl.mixing.pretraining import Labels, PretrainingLoss
from pyrocrl.models.domains import DomainPrior
from pyrocrl.models.frame import Frame
from pyrocrl.signatures.auxiliary.checks import assess_modulation
from pyrocrl.signatures.auxiliary.modulation import diagonalizing_frame, unmodulated_blocks
from pyrocrl.signatures.canonical import canonical_form


class AuxiliaryICA(LabelledEstimator):
    """Recover factors that are independent given a label, as in the iVAE of Khemakhem et al. (AISTATS 2020).

    Assumes that no two factors' variances keep one ratio under all labels. They are then identified up to order, shift
    and scale. For mixing that is not polynomial pass ``decoder="mlp"``, and expect to need more than twice as many
    labels as factors.

    The options are those of `LatentEstimator`. The prior does the identifying, so there is no penalty.

    Attributes
    ----------
    blocks_
        Groups of factors that the labels do not tell apart.
    """

    blocks_: list[list[str]]
    _saved = (*LabelledEstimator._saved, "blocks_")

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

    def _make_prior(self, frame: Frame) -> DomainPrior:
        return DomainPrior(self.latent_dim_, 0, len(self.environments_), independent=True)

    def _entropy(self, z: Tensor, env: Tensor) -> Tensor:
        return labelled_entropy(z, env, independent=True)

    def _lesson(self, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        return Labels(self.guide_.encoder, len(self.environments_)), rows

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init != "random":
            solved = self.init == "geometric"
            self.model_.frame.compose(
                diagonalizing_frame(codes, rows.env) if solved else random_rotation(self.latent_dim_)
            )
            self._standardize_factors(rows)

    def _finish(self, rows: Rows) -> None:
        blocks = unmodulated_blocks(self._standardize_factors(rows), rows.env)
        self.blocks_ = [self.get_feature_names_out()[block].tolist() for block in blocks]

    def _standardize_factors(self, rows: Rows) -> Tensor:
        self.model_.frame.compose(*canonical_form(self._factors(rows), rows.x))
        z = self._factors(rows)
        self.model_.prior.start_from(z, rows.env)
        return z

    def _assess(self, rows: Rows, held: Tensor) -> Assessment:
        return assess_modulation(*populous(self._factors(rows), rows.env), list(self.get_feature_names_out()))

    def _pictures(self, sample: pd.DataFrame, labels: np.ndarray) -> list[Picture]:
        shown = pd.factorize(labels)[0] < 40
        ranges = {"Z": sample.iloc[shown, :8], "env": labels[shown]}
        return [("The first factors under each label. Each needs its own pattern of widths.", "domain_ranges", ranges)]

    def _findings(self, rows: Rows) -> list[str]:
        if not self.blocks_:
            return super()._findings(rows)
        scope = (
            "nothing is identified"
            if len(self.blocks_[0]) == self.latent_dim_
            else "they are identified only as blocks"
        )
        return [
            *super()._findings(rows),
            f"The labels do not change the variances of {self.blocks_} differently, so {scope}.",
        ]
