"""A fit to calibrated rows, made to answer for rows as the domains' sensors read them."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.inference.fit import Fit
from pyrocrl.inference.importance import Draws
from pyrocrl.inference.newton import Laplace, laplace
from pyrocrl.inference.nuisance import nuisance_dist
from pyrocrl.inference.row_guide import RowGuide
from pyrocrl.io.memory import check_memory
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import Likelihood
from pyrocrl.models.sensors import SensorModel, Sensors


class _RandomSensors(Likelihood):
    """Noise that includes unknown gains and offsets."""

    def __init__(self, sensors: Sensors) -> None:
        super().__init__()
        self.sensors = sensors

    def forward(self, output: Tensor) -> Any:
        return dist.Normal(output, self._variance(output).sqrt()).to_event(1)

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        variance = self._variance(output)
        widening = self.sensors.gain_spread**2 * (output - self.sensors.pivot) / variance
        gradient = (x - output) / variance + widening * ((x - output) ** 2 / variance - 1)
        return gradient, 1 / variance + 2 * widening**2

    def _variance(self, output: Tensor) -> Tensor:
        return self.sensors.noise**2 + self.sensors.random_variance(output)


class SensorGuide(nn.Module):
    """Calibrates each row by the sensors that it is recognised to come from, and hands it to a `RowGuide`.

    A row of an unseen domain takes Newton steps under the wider noise of random sensors.
    """

    def __init__(self, calibrated: RowGuide, model: SensorModel) -> None:
        super().__init__()
        self.calibrated, self._model = calibrated, (model,)  # in a tuple, so that its parameters are not the guide's

    def forward(self, x: Tensor, env: Tensor | None = None, domain: Tensor | None = None, **_: Tensor) -> Tensor:
        model = self._model[0]
        env = env if model.label == "env" else domain
        env = model.sensors.recognise(x) if env is None else env
        with pyro.plate("rows", len(x), dim=-1):
            z = pyro.sample("z", self.z_dist(x, env))
            if model.nuisance_dim:
                pyro.sample("nuisance", self.rest_dist(z, x, env))
            return z

    def rest_dist(self, z: Tensor, x: Tensor, env: Tensor) -> dist.MultivariateNormal:
        """The posterior of the rows' nuisance."""
        model, code = self._model[0], self.calibrated.frame.inverse(z)
        known = nuisance_dist(model.calibrated, code, model.sensors.calibrate(x, env), {})
        if not (unseen := env == model.sensors.unseen).any():
            return known
        wide = nuisance_dist(self._random_model(), code, x, {})
        scale_tril = torch.where(unseen[:, None, None], wide.scale_tril, known.scale_tril)
        return dist.MultivariateNormal(torch.where(unseen[:, None], wide.mean, known.mean), scale_tril=scale_tril)

    def z_dist(self, x: Tensor, env: Tensor | None = None) -> dist.TransformedDistribution:
        mean, scale_tril = self.posterior(x, env)
        return self.calibrated.frame.push(dist.MultivariateNormal(mean, scale_tril=scale_tril))

    def mean(self, x: Tensor) -> Tensor:
        return self.calibrated.frame(self.code(x, {}))

    def code(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        return self.posterior(x).mean

    def posterior(self, x: Tensor, env: Tensor | None = None) -> Laplace:
        sensors = self._model[0].sensors
        env = sensors.recognise(x) if env is None else env
        if not (unseen := env == sensors.unseen).any():
            return self.calibrated.posterior(sensors.calibrate(x, env), {})
        found = self.calibrated.posterior(
            sensors.calibrate(x, env).index_put((unseen,), sensors.denoise(x[unseen])), {}
        )
        moved = laplace(self._random_model(), found.mean[unseen].detach(), x[unseen], {}, 10)
        return Laplace(*(old.index_put((unseen,), new) for old, new in zip(found, moved, strict=True)))

    def _random_model(self) -> LatentModel:
        model = self._model[0]
        return LatentModel(model.prior, model.frame, model.decoder, _RandomSensors(model.sensors))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "calibrated":
                raise
            return getattr(self.calibrated, name)


def calibrated_rows(sensors: Sensors, label: str, rows: Rows) -> Rows:
    """Undo the sensors of each row's ``label`` or, without one, those that it is recognised by."""
    check_memory(4 * rows.x.shape.numel(), "A calibrated copy of X", "Pass fewer rows or columns.")
    x = rows.mapped(lambda part: sensors.calibrate(read(part.x), _domains(sensors, label, part)))
    return rows.having(x=x, domain=None)


def _domains(sensors: Sensors, label: str, rows: Rows) -> Tensor:
    return rows.get(label) if label in rows.tensors else sensors.recognise(read(rows.x))


class SensorFit(Fit):
    """Shares its networks and its record with the ``calibrated`` fit."""

    def __init__(self, calibrated: Fit, sensors: Sensors) -> None:
        model = SensorModel(calibrated.model, sensors, label=calibrated.spec.sensor_label)
        super().__init__(calibrated.spec, model, SensorGuide(calibrated.guide, model))
        self.record = calibrated.record

    def plain(self, rows: Rows) -> Rows:
        return calibrated_rows(self.model.sensors, self.model.label, rows)

    @torch.no_grad()
    def with_codes(self, rows: Rows) -> Rows:
        """Rows that name their batch need not be recognised."""
        if "domain" not in rows.tensors:
            return super().with_codes(rows)
        guide = self.guide.eval()
        return rows.having(code=rows.mapped(lambda part: guide.posterior(read(part.x), part.get("domain")).mean))

    @torch.no_grad()
    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        is_posterior = z is not None
        if z is None:
            z = self.model.prior(rows.tensors.get("env"), **rows.conditions).expand((len(rows),)).sample()

        def draw_rows(part: Rows) -> Tensor:
            x, env, rest = read(part.x), _domains(self.model.sensors, self.model.label, part), None
            if self.model.nuisance_dim and is_posterior:
                rest = self.guide.rest_dist(part.code, x, env).sample()
            return self.model.x_dist(part.code, x, rest, env).sample()

        return z, rows.having(code=z).mapped(draw_rows)

    @torch.no_grad()
    def draws(self, rows: Rows, num_draws: int, shared: dict[str, Tensor]) -> Draws:
        x, env = read(rows.x), _domains(self.model.sensors, self.model.label, rows)
        posterior, prior = self.guide.z_dist(x, env), self.model.prior(rows.tensors.get("env"), **rows.conditions)

        def densities(z: Tensor) -> tuple[Tensor, Tensor]:
            rest, ratio = None, torch.zeros(())
            if self.model.nuisance_dim:  # it is integrated out, by one draw from its posterior
                law = self.guide.rest_dist(z, x, env)
                ratio = dist.Normal(0.0, 1.0).log_prob(rest := law.sample()).sum(-1) - law.log_prob(rest)
            return self.model.x_dist(z, x, rest, env).log_prob(x) + ratio, prior.log_prob(
                z
            ).double() - posterior.log_prob(z)

        z = posterior.sample((num_draws,))
        parts = map(densities, z.split(chunk_rows(x.numel() * (1 + self.model.nuisance_dim))))
        likelihood, log_ratio = (torch.cat(part) for part in zip(*parts, strict=True))
        return Draws(z, {"x": likelihood}, log_ratio)
