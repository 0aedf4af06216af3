"""Factors that are independent given a label."""

from torch import Tensor, nn

from pyrocrl.estimators.canonical import canonical_form
from pyrocrl.estimators.labelled import LabelledEstimator
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.starts.lessons import Labels, Lesson
from pyrocrl.inference.starts.modulation import diagonalizing_frame, unmodulated_blocks
from pyrocrl.inference.starts.unbending import labelled_entropy
from pyrocrl.models.domains import DomainPrior
from pyrocrl.models.frame import Frame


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
        latent_dim: int,
        *,
        decoder: str | nn.Module = "polynomial",
        encoder: nn.Module | None = None,
        degree: int = 2,
        likelihood: str = "normal",
        init: str = "geometric",
        num_restarts: int = 1,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    def _make_prior(self, frame: Frame) -> DomainPrior:
        return DomainPrior(self.latent_dim, 0, len(self.environments_), independent=True)

    def _entropy(self, z: Tensor, env: Tensor) -> Tensor:
        return labelled_entropy(z, env, independent=True)

    def _lesson(self, rows: Rows) -> tuple[Lesson, Rows] | None:
        return Labels(self.guide_.encoder, len(self.environments_)), rows

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init != "random":
            solved = self.init == "geometric"
            self.model_.frame.compose(
                diagonalizing_frame(codes, rows.env) if solved else random_rotation(self.latent_dim)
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

    def _findings(self) -> list[str]:
        if not self.blocks_:
            return []
        scope = (
            "nothing is identified" if len(self.blocks_[0]) == self.latent_dim else "they are identified only as blocks"
        )
        return [f"The labels do not change the variances of {self.blocks_} differently, so {scope}."]
