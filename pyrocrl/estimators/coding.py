"""The way from a user's rows to codes and factors and back, in chunks of bounded size."""

from typing import Any

import torch
from torch import Tensor

from pyrocrl.estimators.estimator import Estimator
from pyrocrl.geometry.outliers import unexplained_rows
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.residuals import Decoded, LackOfFit, decoded, lack_of_fit
from pyrocrl.inference.training import evaluate
from pyrocrl.io.images import as_images
from pyrocrl.io.matrices import as_rows, without_columns
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.models.likelihoods import NormalLikelihood


class RowCoder(Estimator):
    """Runs the programs of `LatentEstimator`, which documents the options."""

    decoder: Any
    encoder: Any
    init: str
    degree_: int

    @property
    def _is_polynomial(self) -> bool:
        """Whether reconstruction alone keeps the codes an affine image of the factors."""
        return self.decoder == "polynomial" and self.encoder is None

    def _unusable_rows(self, codes: Tensor) -> Tensor:
        """Mask the rows that the decoder explains but this setting cannot use."""
        return torch.zeros(len(codes), dtype=torch.bool)

    def _standardize(self, X: Any) -> Rows:
        self._check_fitted()
        return self._read(X, "X")

    def _read(self, X: Any, name: str) -> Rows:
        if self._scaling.image_shape:
            return Rows(x=self._scaling.observations(as_images(X, name, self._scaling.image_shape), name))
        given = self._side.read(X)
        values = as_rows(without_columns(X, self._side.names), name, getattr(self, "feature_names_in_", None))
        if values.shape[1] != self.n_features_in_:
            raise ValueError(
                f"{name} has {values.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass the columns it was fitted on."
            )
        return Rows(x=self._scaling.observations(values, name), **given)

    @torch.no_grad()
    def _with_codes(self, rows: Rows) -> Rows:
        """Encode the rows once, so that `_factors` can follow a changing frame cheaply."""
        guide = self.guide_.eval()
        return rows.having(code=rows.mapped(lambda part: guide.code(read(part.x), part.given)))

    @torch.no_grad()
    def _factors(self, rows: Rows) -> Tensor:
        return self.model_.frame(rows.code)

    def _encode(self, rows: Rows) -> Tensor:
        return self._factors(self._with_codes(rows))

    @torch.no_grad()
    def _decode(self, z: Tensor) -> Tensor:
        return torch.cat([self.model_.decode(chunk) for chunk in z.split(chunk_rows(self.n_features_in_))])

    @torch.no_grad()
    def _emit(self, z: Tensor) -> Tensor:
        """Draw a standardised row for each row of factors."""
        return torch.cat([self.model_.x_dist(chunk).sample() for chunk in z.split(chunk_rows(self.n_features_in_))])

    def _decoded(self, rows: Rows) -> Decoded:
        return decoded(self.model_, rows.code, read(rows.x), rows.given)

    def _misfit(self, rows: Rows) -> LackOfFit:
        """The structure that the decoder leaves in some of the rows."""
        some = self._with_codes(rows[:: 1 + len(rows) // min(1500, 2 * chunk_rows(rows.x.shape[1:].numel()))].flat())
        found = self._decoded(some)
        return lack_of_fit(
            found.codes[found.usual], found.signal[found.usual], found.residuals[found.usual], self.degree_
        )

    def _score(self, rows: Rows) -> float:
        objective, total = PenalizedELBO(self.model_.without_penalties(), self.guide_), 0.0
        with isolated():
            for seed, part in enumerate(rows.chunks()):
                part = Rows(**part.read())
                total += (
                    len(part) * evaluate(objective, part, seed)["elbo"]
                    - self._scaling.log_volumes(read(part.x)).sum().item()
                )
        return total / rows.x.shape[:-1].numel()

    @torch.no_grad()
    def _screen(self, rows: Rows) -> Tensor:
        """Mask the rows that are no gross outliers, in one pass."""
        if not (self._is_polynomial and isinstance(self.model_.likelihood, NormalLikelihood)) or self.init == "random":
            return torch.ones(len(rows), dtype=torch.bool)

        def measure(part: Rows) -> Tensor:
            x = read(part.x)
            code = part.code if "code" in part.tensors else self.guide_.guess(x, part.given)
            residuals = x - self.model_.output(code, **part.given)
            return torch.cat([*(each.square().nanmean(-1, True).nan_to_num() for each in (x, residuals)), code], -1)

        found = rows.mapped(measure).flatten(0, -2)
        unusable = unexplained_rows(found[:, 0], found[:, 1]) | self._unusable_rows(found[:, 2:])
        return ~unusable.reshape(len(rows), -1).any(1)
