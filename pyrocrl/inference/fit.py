"""A model, its guide and their history: the way from rows to factors and back, in chunks of bounded size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.inference.importance import Draws, draw, log_mean_weight, pareto_k
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.objective import PenalizedELBO
from pyrocrl.inference.residuals import Decoded, LackOfFit, decoded
from pyrocrl.inference.sensor_guide import SensorGuide, calibrated_rows, groups_of
from pyrocrl.inference.training import evaluate
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.models.decoders import PolynomialDecoder
from pyrocrl.models.sensors import SensorModel, Sensors


@dataclass
class Record:
    """What training did. ``held_out`` and ``outliers`` are positions among the rows with this ``fingerprint``."""

    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    fingerprint: str = ""
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    outliers: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    outlier_columns: list[Any] = field(default_factory=list)
    agreement: pd.DataFrame | None = None
    # What is known of batches that the experiments cannot be told from.
    confounded: dict[str, Any] | None = None
    # The ``moves`` between regimes. In files of format 3 also the factors ``x`` of training rows, with their labels.
    sample: dict[str, Tensor] | None = None
    # What the posterior of a representation's parameters is worked out from.
    summary: dict[str, Tensor] | None = None
    # The factors' loadings, explained variance and stability, and the limits of what the fit was shown.
    description: dict[str, Tensor] = field(default_factory=dict)
    # The covariance of a row's error in its factors.
    error: Tensor | None = None
    # Each condition's mean response, with its sampling error.
    responses: dict[str, Any] | None = None


class Fit:
    """A `LatentModel` and its `RowGuide`. Rows are standardised, and densities are in the user's units."""

    def __init__(self, spec: DataSpec, model: Any, guide: Any) -> None:
        self.spec, self.model, self.guide, self.record = spec, model, guide, Record()

    @property
    def latent_dim(self) -> int:
        return len(self.model.frame.bias)

    @property
    def weights(self) -> nn.ModuleDict:
        """The module whose state a model file holds."""
        return nn.ModuleDict({"model": self.model, "guide": self.guide})

    def objective(self) -> PenalizedELBO:
        return PenalizedELBO(self.model, self.guide)

    def plain(self, rows: Rows) -> Rows:
        """The rows as the built-in model was fitted to them: calibrated, and without the arrays of a user's model."""
        model = self.model
        return calibrated_rows(model.sensors, model.label, rows) if isinstance(model, SensorModel) else rows

    def with_sensors(self, sensors: Sensors) -> "Fit":
        """The fit for rows as these sensors read them. It shares its networks and its record with this one."""
        model = SensorModel(self.model, sensors, label=self.spec.sensor_label)
        fit = Fit(self.spec, model, SensorGuide(self.guide, model))
        fit.record = self.record
        return fit

    def given(self, rows: Rows) -> dict[str, Tensor]:
        """What the programs are told of each row besides its cells: covariates and size, or the code of its sensors."""
        model = self.model
        return {"env": groups_of(model.sensors, model.label, rows)} if isinstance(model, SensorModel) else rows.given

    @torch.no_grad()
    def with_codes(self, rows: Rows) -> Rows:
        """Encode the rows once, so that `factors` can follow a changing frame cheaply."""
        guide = self.guide.eval()
        return rows.having(code=rows.mapped(lambda part: guide.code(read(part.x), self.given(part))))

    @torch.no_grad()
    def factors(self, rows: Rows) -> Tensor:
        return self.model.frame(rows.code)

    def transform(self, rows: Rows) -> Tensor:
        """The posterior mean of each row's factors."""
        return self.factors(self.with_codes(rows))

    @torch.no_grad()
    def decode(self, z: Tensor) -> Tensor:
        """The noise-free row for each row of factors."""
        return torch.cat([self.model.decode(chunk) for chunk in z.split(chunk_rows(self.spec.num_columns))])

    @torch.no_grad()
    def emit(self, z: Tensor) -> Tensor:
        """Draw a row for each row of factors."""
        return torch.cat([self.model.x_dist(chunk).sample() for chunk in z.split(chunk_rows(self.spec.num_columns))])

    @torch.no_grad()
    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw factors for the rows from the prior, unless they are given, and then a row from each.

        Global latents come from their posterior. With ``shared`` they take its values, or else come from their prior.
        """
        model, is_posterior = self.model, z is not None
        if z is None:
            z = model.prior(rows.tensors.get("env"), **rows.conditions).expand((len(rows),)).sample()

        def draw_rows(part: Rows) -> Tensor:
            x, given, rest = read(part.x), self.given(part), None
            if model.nuisance_dim and is_posterior:
                rest = self.guide.rest_dist(part.code, x, **given).sample()
            return model.x_dist(part.code, x, rest, **given).sample()

        return z, rows.having(code=z).mapped(draw_rows)

    @torch.no_grad()
    def error(self, rows: Rows) -> Tensor:
        """The covariance of the noise in a typical row's factors, from rows with codes.

        That is their posterior's, less what it owes to structure that a polynomial decoder takes for noise.
        """
        some = rows[:: 1 + len(rows) // min(500, chunk_rows(rows.x.shape[1:].numel()))].flat()
        spread = self.model.frame.weight.T @ self.guide.posterior(read(some.x), some.given, some.code).scale_tril
        variances = spread.square().sum((1, 2))
        error = (spread @ spread.mT)[variances <= variances.quantile(0.98)].mean(0)
        if not isinstance(self.model.decoder, PolynomialDecoder) or self.spec.split:
            return error
        found = self.decoded(some)
        signal, left = (float(each[found.usual].var(0).sum()) for each in (found.signal, found.residuals))
        return error * max(0.1, 1 - found.lack_of_fit(self.model.decoder.degree).share * signal / (left + 1e-12)) ** 2

    def decoded(self, rows: Rows) -> Decoded:
        return decoded(self.model, rows.code, read(rows.x), rows.given)

    def lack_of_fit(self, rows: Rows, degree: int) -> LackOfFit:
        """The structure that a decoder of this degree leaves in some of the rows."""
        some = rows[:: 1 + len(rows) // min(1500, 2 * chunk_rows(rows.x.shape[1:].numel()))]
        return self.decoded(self.with_codes(some.flat())).lack_of_fit(degree)

    @torch.no_grad()
    def response(self, rows: Rows) -> tuple[Callable[[Tensor], Tensor], Tensor]:
        """The map from factors to columns on which effects are compared, and each column's spread on that scale."""
        scaling = self.spec.scaling
        if scaling.bounded and not scaling.image_shape:
            return self.decode, read(rows.x).flatten(0, -2).nan_to_num().std(0)
        return self.decode, torch.from_numpy(scaling.spread > 0).float()

    def score(self, rows: Rows) -> float:
        """The mean ELBO of a row, without penalties."""
        objective, total = PenalizedELBO(self.model.without_penalties(), self.guide), 0.0
        with isolated():
            for seed, part in enumerate(rows.chunks()):
                part = Rows(**part.read())
                total += len(part) * evaluate(objective, part, seed)["elbo"]
                total -= self.spec.scaling.log_volumes(read(part.x)).sum().item()
        return total / rows.x.shape[:-1].numel()

    def draw_globals(self, num_draws: int) -> dict[str, Tensor]:
        """Draws of the latents that all rows share. The built-in model has none."""
        return {}

    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        """Draws of the guide for a chunk of rows, given those of `draw_globals`."""
        return draw(self.model, self.guide, rows, self.given(rows), num_draws)

    def draw_chunks(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Iterator[Draws]:
        """Yield `draws` for consecutive rows, with the density of ``"x"`` in the user's units."""
        for part in rows.chunks(copies=1 + num_draws * self.latent_dim // self.spec.num_columns):
            found = self.draws(part, num_draws, shared)
            found.observed["x"] = found.observed["x"].double() - self.spec.scaling.log_volumes(read(part.x))
            yield found

    def pointwise(self, rows: Rows, num_draws: int) -> pd.DataFrame:
        """Each row's importance-sampled ``log_likelihood`` and ``pareto_k``, and that of any outcome given the row."""
        tables = []
        for found in self.draw_chunks(rows, num_draws, self.draw_globals(num_draws)):
            weights = (found.observed.pop("x") + found.log_ratio).nan_to_num(-1e30, 1e30, -1e30)
            table = {"log_likelihood": log_mean_weight(weights), "pareto_k": pareto_k(weights)}
            for name, density in found.observed.items():
                table[f"log_likelihood_{name}"] = log_mean_weight(weights + density) - log_mean_weight(weights)
            tables.append(pd.DataFrame(table))
        return pd.concat(tables)
