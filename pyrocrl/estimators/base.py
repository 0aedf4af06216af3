"""What a fitted estimator offers, whatever its setting."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pyrocrl.estimators.options import own_decoder
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.guides import AmortizedGuide, Encoder
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.starts.codes import Codes
from pyrocrl.inference.training import evaluate
from pyrocrl.io.arrays import as_matrix, as_tensor, listing
from pyrocrl.io.model_file import write_model
from pyrocrl.io.options import as_seed, check_count, check_value
from pyrocrl.io.scaling import Scaling
from pyrocrl.models.decoders import MLPDecoder, PolynomialDecoder
from pyrocrl.models.frame import Frame
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import LIKELIHOODS
from pyrocrl.models.penalties import Penalty

_CHUNK_ROWS = 8192


class LatentEstimator(TransformerMixin, BaseEstimator):
    """The base of all estimators.

    Parameters
    ----------
    latent_dim
        The number of factors.
    decoder
        ``"polynomial"``, ``"mlp"``, or a module from ``(rows, latent_dim)`` to standardised ``(rows, columns)``.
    degree
        The degree of the polynomial, in the decoder and in the warm start.
    likelihood
        ``"normal"`` or ``"student_t"``, with a learned scale for each column.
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
        Rows in a step; where SVI runs; whether to show a bar; the seed.

    Attributes
    ----------
    model_, guide_
        The Pyro programs. They work in standardised units: call them as ``model_(**estimator.prepare(X))``.
    history_
        Held-out ``loss``, ``elbo`` and each weighted penalty, by ``restart`` and ``step``. ``kept`` marks the row whose
        weights the estimator holds.
    outliers_
        Positions of the training rows that were set aside as gross outliers.
    """

    latent_dim: int
    decoder: str | nn.Module
    degree: int
    likelihood: str
    penalty_weight: float
    init: str
    num_restarts: int
    max_steps: int
    batch_size: int
    device: str
    progress: bool
    random_state: int | None

    history_: pd.DataFrame
    outliers_: np.ndarray
    n_features_in_: int
    feature_names_in_: np.ndarray
    _scaling: Scaling
    _fitted_options: dict[str, Any]

    # The fitted attributes that a model file holds, besides the scaling and the weights.
    _saved: ClassVar[tuple[str, ...]] = ("n_features_in_", "feature_names_in_", "history_", "outliers_")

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
        return {"x": self._standardize(X)}

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean ELBO of a row, in the data's units and without penalties. Higher is better."""
        return self._score(Rows(**self.prepare(X)))

    def sample(self, n: int, do: Mapping[str, float] | None = None, *, random_state: int | None = None) -> np.ndarray:
        """Draw ``n`` new observations from the model, with the factors named in ``do`` held at the given values."""
        check_count("n", n)
        held = self._held_factors(do)
        with isolated(as_seed(random_state)), torch.no_grad():
            return self._scaling.restore(self.model_.x_dist(self._sample_factors(n, held)).sample())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fitted estimator to one file, atomically. `pyrocrl.load` opens it."""
        self._check_fitted()
        options = {**self._fitted_options, "device": "cpu"}
        if isinstance(options["decoder"], nn.Module):
            options["decoder"] = {"module": type(options["decoder"]).__name__}
        if isinstance(options["random_state"], np.random.RandomState | np.random.Generator):
            options["random_state"] = None
        metadata = {
            "estimator": next(kind for kind in type(self).__mro__ if kind.__module__.startswith("pyrocrl.")).__name__,
            "options": options,
            "scaling": vars(self._scaling),
            "attributes": {name: getattr(self, name) for name in self._saved if hasattr(self, name)},
            "output": getattr(self, "_sklearn_output_config", {}),
        }
        write_model(path, metadata, self._objective().state_dict())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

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

    def _findings(self) -> list[str]:
        """What the fit could not identify, for the user to be warned of."""
        return []

    def _revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        """Improve on the codes that reconstruction alone gave, using the rows masked by ``fitting``."""
        return codes

    def _unusable_rows(self, codes: Tensor) -> Tensor:
        """Mask the rows that the decoder explains but this setting cannot use."""
        return torch.zeros(len(codes), dtype=torch.bool)

    def _sample_factors(self, n: int, held: Mapping[int, float]) -> Tensor:
        """Draw factors from the prior. With no causal links, holding one leaves the others as they were."""
        z = self.model_.prior(None).sample((n,))
        for index, value in held.items():
            z[:, index] = value
        return z

    # Shared machinery.

    def _keep_options(self, arguments: Mapping[str, Any]) -> None:
        """Store a constructor's arguments untouched, as scikit-learn requires."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _build(self) -> None:
        """Create untrained programs."""
        dim, width = self.latent_dim, self.n_features_in_
        frame = Frame(dim)
        if isinstance(self.decoder, nn.Module):
            decoder = own_decoder(self.decoder, dim, width)
        else:
            decoder = MLPDecoder(dim, width) if self.decoder == "mlp" else PolynomialDecoder(dim, width, self.degree)
        likelihood = LIKELIHOODS[self.likelihood](width)
        self.model_ = LatentModel(None, frame, decoder, likelihood)
        self._attach_prior()
        self.guide_ = AmortizedGuide(Encoder(width, dim), frame)

    def _attach_prior(self) -> None:
        """Give the model an untrained prior and penalties. A warm start that decides their shape calls this again."""
        self.model_.prior = self._make_prior(self.model_.frame)
        self.model_.penalties = nn.ModuleDict(self._make_penalties(self.model_.prior))

    def _objective(self) -> PenalizedELBO:
        return PenalizedELBO(self.model_, self.guide_)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first, or use pyrocrl.load.")

    def _standardize(self, X: Any) -> Tensor:
        self._check_fitted()
        return self._read(X, "X")

    def _read(self, X: Any, name: str) -> Tensor:
        values = as_matrix(X, name, getattr(self, "feature_names_in_", None))
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"{name} has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass the columns it was fitted on."
            )
        return self._scaling.standardize(values)

    @torch.no_grad()
    def _encode(self, x: Tensor) -> Tensor:
        return torch.cat([self.guide_.mean(chunk) for chunk in x.split(_CHUNK_ROWS)])

    @torch.no_grad()
    def _decode(self, z: Tensor) -> Tensor:
        return torch.cat([self.model_.decode(chunk) for chunk in z.split(_CHUNK_ROWS)])

    def _score(self, rows: Rows) -> float:
        objective = PenalizedELBO(self.model_.without_penalties(), self.guide_)
        chunks = [rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS)]
        with isolated():
            total = sum(len(chunk) * evaluate(objective, chunk, seed)["elbo"] for seed, chunk in enumerate(chunks))
        return total / len(rows) - self._scaling.log_volume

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
