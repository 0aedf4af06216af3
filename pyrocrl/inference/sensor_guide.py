"""Apply each group's gains and offsets around a guide that was fitted to calibrated rows."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrocrl.inference.guides import RowGuide
from pyrocrl.inference.newton import Laplace, laplace, nuisance_dist
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import check_memory, read
from pyrocrl.models.latent import LatentModel, Wrapper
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


class SensorGuide(Wrapper):
    """Calibrates each row by the sensors that it is recognised to come from, and hands it to a `RowGuide`.

    A row of an unseen domain takes Newton steps under the wider noise of random sensors.
    """

    _inner = "calibrated"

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
        return self.posterior(x, given.get("env")).mean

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


def calibrated_rows(sensors: Sensors, label: str, rows: Rows) -> Rows:
    """Undo the sensors of each row's ``label`` or, without one, those that it is recognised by."""
    check_memory(4 * rows.x.shape.numel(), "A calibrated copy of X", "Pass fewer rows or columns.")
    x = rows.mapped(lambda part: sensors.calibrate(read(part.x), groups_of(sensors, label, part)))
    return rows.having(x=x, domain=None)


def groups_of(sensors: Sensors, label: str, rows: Rows) -> Tensor:
    """The code of each row's sensors."""
    return rows.get(label) if label in rows.tensors else sensors.recognise(read(rows.x))
