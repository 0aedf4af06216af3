"""What an estimator of factors offers once fitted, whatever its setting."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from torch import Tensor, nn

from pyrocrl.estimators.coding import RowCoder
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.row_guide import Preparation, RowGuide
from pyrocrl.io.arrays import as_matrix, as_tensor, listing
from pyrocrl.io.options import as_seed, check_count, check_value
from pyrocrl.io.stored import chunk_rows
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.flows import fit_flow
from pyrocrl.mixing.networks import make_backbone, make_decoder
from pyrocrl.mixing.pretraining import PretrainingLoss
from pyrocrl.models.frame import Frame
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import LIKELIHOODS
from pyrocrl.models.penalties import Penalty

# Beyond this many factors a neural decoder gets neither a polynomial start nor a flow.
MAX_BENT_DIM = 12


class LatentEstimator(TransformerMixin, RowCoder):
    """The base of the estimators that find factors in rows.

    Parameters
    ----------
    latent_dim
        The number of factors, or ``"auto"`` for the fewest that explain the rows down to their noise.
    decoder
        ``"polynomial"``, ``"mlp"``, ``"conv"`` for images, or a module from ``(rows, latent_dim)`` to standardised
        ``(rows, columns)`` or ``(rows, channels, height, width)``.
    encoder
        A module from standardised rows, or from ``(rows, channels, height, width)`` images between 0 and 1, to any
        number of features, such as a pretrained backbone. The guide puts its own head on them. It is copied, and
        parameters that do not require gradients stay frozen.
    degree
        The degree of the polynomial, in the decoder and in the warm start, or ``"auto"`` to choose from 1 to 3.
    likelihood
        ``"normal"`` or ``"student_t"``, with a learned scale for each column (one for all pixels), ``"bernoulli"``,
        or for raw counts ``"poisson"`` or ``"negative_binomial"``.
    covariates
        The name, or names, of nuisance columns such as batch, in the DataFrame or in an AnnData's ``obs``. Each adds
        an effect of its own to the decoder's output.
    size_factors
        For counts, the name of such a column that multiplies each row's rates. By default the row's total sets them.
    penalty_weight
        The weight of the setting's penalties beside the ELBO of one row. 0 turns them off.
    init
        ``"geometric"`` solves for the factors before SVI. ``"affine"`` solves only up to an affine map and starts from
        a random rotation. ``"random"`` starts from random weights.
    num_restarts
        The number of independent fits. The one with the best held-out loss is kept.
    max_steps
        The most SVI steps in a fit, which stops earlier once the held-out loss is flat. 0 keeps the warm start.
    batch_size, device, progress, random_state
        Rows in a step, by default 64 images or several hundred vectors; where SVI runs; whether to show a bar; the
        seed.
    n_jobs
        The number of joblib workers for the restarts.
    checkpoint
        A folder in which training keeps its state. Repeating a fit that was killed resumes it.

    Attributes
    ----------
    model_, guide_
        The Pyro programs. They work in standardised units: call them as ``model_(**estimator.prepare(X))``.
    latent_dim_, degree_, size_evidence_
        The sizes in use and, if one was ``"auto"``, the candidates that were weighed.
    restart_agreement_
        With several restarts, how well each of the others found each factor.
    history_
        Held-out ``loss``, ``elbo`` and each weighted penalty, by ``restart`` and ``step``. ``kept`` marks the row whose
        weights the estimator holds.
    outliers_
        Positions of the training rows that were set aside as gross outliers.
    """

    latent_dim: int | str
    decoder: str | nn.Module
    encoder: nn.Module | None
    degree: int | str
    likelihood: str
    covariates: Any = None
    size_factors: Any = None
    penalty_weight: float
    init: str
    num_restarts: int
    max_steps: int
    batch_size: int | None
    device: str
    n_jobs: int | None
    checkpoint: Any
    progress: bool
    random_state: int | None

    latent_dim_: int
    size_evidence_: pd.DataFrame
    restart_agreement_: pd.DataFrame
    outliers_: np.ndarray
    _held_out: np.ndarray
    _refines = "gaps"
    _saved: ClassVar[tuple[str, ...]] = (
        *RowCoder._saved,
        *("latent_dim_", "degree_", "size_evidence_", "restart_agreement_", "outliers_", "_held_out", "_refines"),
    )
    _default_batch_size: ClassVar[int] = 512
    # Under a neural decoder, reconstruction would undo what labels or pairs identified, so SVI holds that encoder.
    _holds_encoder: ClassVar[bool] = True
    # Whether a smooth read-out of a backbone counts as straight, or is unfolded and given to the flow.
    _trusts_readout: ClassVar[bool] = True
    # Whether the guide is the one that will be used. It may then refine codes, and be started on some of the rows.
    _stands_alone: ClassVar[bool] = True
    # What a flow minimises in straightening the codes, for a setting that holds its encoder.
    _entropy: Callable[..., Tensor]

    def transform(self, X: Any) -> np.ndarray:
        """Return the posterior mean of each row's factors, shape ``(rows, latent_dim)``."""
        return self._encode(self._standardize(X)).double().numpy()

    def inverse_transform(self, Z: Any) -> np.ndarray:
        """Return the noise-free observations for factors ``Z``, in the units of the training data."""
        names = list(self.get_feature_names_out())
        values = as_matrix(Z, "Z", names)
        if values.shape[1] != len(names):
            raise ValueError(f"Z has {values.shape[1]} columns, but there are {len(names)} factors. Pass one for each.")
        return self._scaling.restore(self._decode(as_tensor(values)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the factors' names."""
        self._check_fitted()
        return np.array([f"z{index}" for index in range(len(self.model_.frame.bias))], dtype=object)

    def prepare(self, X: Any) -> dict[str, Tensor]:
        """Return the keyword arguments with which ``model_`` and ``guide_`` see these rows."""
        return self._standardize(X).read()

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean ELBO of a row, in the data's units and without penalties. Higher is better."""
        return self._score(self._standardize(X))

    def sample(self, n: int, do: Mapping[str, float] | None = None, *, random_state: int | None = None) -> np.ndarray:
        """Draw ``n`` new observations from the model, with the factors named in ``do`` held at the given values."""
        check_count("n", n)
        held = self._held_factors(do)
        with isolated(as_seed(random_state)), torch.no_grad():
            return self._scaling.restore(self._emit(self._sample_factors(n, held)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    # What a setting supplies.

    def _make_prior(self, frame: Frame) -> nn.Module:
        raise NotImplementedError

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        return {}

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        """Set the frame, prior and penalties from the rows' white codes."""
        raise NotImplementedError

    def _finish(self, rows: Rows) -> None:
        """Give the trained factors their canonical order, sign and scale, and derive what else the setting reports."""
        raise NotImplementedError

    def _check_usable(self, rows: Rows) -> None:
        """Refuse to go on if too little is left once outliers are set aside."""

    def _findings(self, rows: Rows) -> list[str]:
        """What the fit could not identify, for the user to be warned of."""
        return []

    def _revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        """Improve on the codes that reconstruction alone gave, using the rows masked by ``fitting``."""
        return codes

    def _lesson(self, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        """How the labels can train a backbone, and on which rows, if they suffice to find every factor."""
        return None

    def _unbend(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        """Train the flow to straighten the white codes of the rows masked by ``fitting``."""
        fit_flow(flow, codes.having(x=codes.code, code=None)[fitting], self._entropy)

    def _sample_factors(self, n: int, held: Mapping[int, float]) -> Tensor:
        """Draw factors from the prior. With no causal links, holding one leaves the others as they were."""
        z = self.model_.prior(None).sample((n,))
        for index, value in held.items():
            z[:, index] = value
        return z

    # Shared machinery.

    @property
    def _start_degree(self) -> int:
        """A neural decoder allows more factors than a polynomial start can handle."""
        return self.degree_ if self.decoder == "polynomial" or self.latent_dim_ <= MAX_BENT_DIM else 1

    @property
    def _rows_per_step(self) -> int:
        usual = min(self._default_batch_size, max(128, chunk_rows(self.n_features_in_)))
        return self.batch_size or (64 if self._scaling.image_shape else usual)

    def _build(self) -> None:
        """Create untrained programs."""
        dim, width, shape = self.latent_dim_, self.n_features_in_, self._scaling.image_shape
        frame, decoder = Frame(dim), make_decoder(self.decoder, dim, width, self.degree_, shape)
        extra = self._side.covariate_dim
        likelihood, nuisance = LIKELIHOODS[self.likelihood](1 if shape else width), None
        if extra:
            nuisance = nn.Linear(extra, width, bias=False)
        self.model_ = LatentModel(None, frame, decoder, likelihood, nuisance=nuisance)
        self._attach_prior()
        flow = Flow(dim) if self._holds_encoder and not self._is_polynomial and dim <= MAX_BENT_DIM else None
        encoder = Encoder(width, dim, backbone=make_backbone(self.encoder, width, shape), flow=flow)
        self.guide_ = RowGuide(
            encoder, self.model_, Preparation(width, extra) if extra or self._scaling.counts else None
        )
        self.guide_.refines = self._refines

    def _attach_prior(self) -> None:
        """Give the model an untrained prior and penalties. A warm start that decides their shape calls this again."""
        self.model_.prior = self._make_prior(self.model_.frame)
        self.model_.penalties = nn.ModuleDict(self._make_penalties(self.model_.prior))

    def _factor_index(self, name: Any, argument: str) -> int:
        names = list(self.get_feature_names_out())
        if name not in names:
            raise ValueError(f"{argument} names the unknown factor {name!r}. The factors are {listing(names, 20)}.")
        return names.index(name)

    def _held_factors(self, do: Mapping[str, float] | None) -> dict[int, float]:
        self._check_fitted()
        if do is not None and not isinstance(do, Mapping):
            raise ValueError(f"do must map factor names to values, as in {{'z0': 1.5}}, got {do!r}.")
        return {self._factor_index(name, "do"): check_value(f"do[{name!r}]", v) for name, v in (do or {}).items()}
