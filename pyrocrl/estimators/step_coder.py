"""The encoder and decoder of a latent switching model, fitted first on the steps one by one."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.scaling import Scaling
from pyrocrl.models.frame import Frame
from pyrocrl.models.priors import MixturePrior
from pyrocrl.signatures.canonical import canonical_blocks


class StepCoder(LatentEstimator):
    """Knows nothing of time. ``straighten`` is given the flow and every step's code, in order, and trains the flow."""

    _trusts_readout = _stands_alone = False
    fit_flow: Callable[[Flow, Tensor], None]

    def __init__(self, options: dict[str, Any], scaling: Scaling, num_columns: int) -> None:
        self._keep_options({**options, "num_restarts": 1})
        self._scaling, self.n_features_in_ = scaling, num_columns
        self.latent_dim_, self.degree_ = options["latent_dim"], options["degree"]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {}

    def _make_prior(self, frame: Frame) -> nn.Module:
        return MixturePrior(self.latent_dim_, frame=frame)

    def _unbend(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        self.fit_flow(flow, codes.code)

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        self.model_.prior.start_from(codes)

    def _finish(self, rows: Rows) -> None:
        self.model_.frame.compose(*canonical_blocks(self._factors(rows), rows.x, self.latent_dim_))
