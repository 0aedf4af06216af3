"""Factors from unlabelled rows."""

from typing import Any, Self

from torch import Tensor, nn

from pyrocrl.estimators import fitting
from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.estimators.canonical import canonical_form
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.starts.box import smallest_box
from pyrocrl.inference.starts.outliers import remote_rows
from pyrocrl.models.frame import Frame
from pyrocrl.models.penalties import Penalty, SupportPenalty
from pyrocrl.models.priors import MixturePrior


class IndependentSupport(LatentEstimator):
    """Recover bounded factors, correlated or not, from unlabelled rows.

    Assumes that the rows are an injective polynomial of the factors, and that every combination of the factors' values
    can occur, however rarely. The factors are then identified up to order, shift and scale. A linear SCM with bounded
    noise also passes for such data, and yields its noises instead of its factors.

    The options and attributes are those of `LatentEstimator`. The penalty is pairwise IOSS, at site ``"ioss"``.
    """

    _holds_encoder = False

    def __init__(
        self,
        latent_dim: int,
        *,
        decoder: str | nn.Module = "polynomial",
        encoder: nn.Module | None = None,
        degree: int = 2,
        likelihood: str = "normal",
        penalty_weight: float = 100.0,
        init: str = "geometric",
        num_restarts: int = 1,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to rows ``X``, of shape ``(rows, columns)``. ``y`` is ignored."""
        draft, x = fitting.begin(self, X)
        fitting.complete(self, draft, Rows(x=x))
        return self

    def _make_prior(self, frame: Frame) -> nn.Module:
        return MixturePrior(self.latent_dim, frame=frame)

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        return {"ioss": SupportPenalty(self.penalty_weight)}

    def _unusable_rows(self, codes: Tensor) -> Tensor:
        return remote_rows(codes)

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init == "random":
            return
        self.model_.frame.compose(smallest_box(codes) if self.init == "geometric" else random_rotation(self.latent_dim))
        self.model_.prior.start_from(self._factors(rows))

    def _finish(self, rows: Rows) -> None:
        if self._scaling.image_shape and self.init == "geometric" and self.max_steps and self.penalty_weight:
            # In a batch of images rare corners are always empty, so the penalty leans towards uncorrelated factors.
            self.model_.frame.compose(smallest_box(self._factors(rows)))
        self.model_.frame.compose(*canonical_form(self._factors(rows), rows.x))
