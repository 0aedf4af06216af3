"""A fit to calibrated rows, made to answer for rows as the domains' sensors read them."""

from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyrocrl.inference.fit import Fit
from pyrocrl.inference.newton import Laplace, laplace
from pyrocrl.inference.row_guide import RowGuide
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.models.latent import LatentModel
from pyrocrl.models.likelihoods import Likelihood
from pyrocrl.models.sensors import SensorModel, Sensors


class _RandomSensors(Likelihood):
    """Noise that includes unknown gains and offsets, of the size that they have at the signal ``expected``."""

    def __init__(self, sensors: Sensors) -> None:
        super().__init__()
        self.sensors = sensors

    def forward(self, output: Tensor) -> Any:
        return dist.Normal(output, self._variance(output).sqrt()).to_event(1)

    def slopes(self, output: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        variance = self._variance(output)
        widening = self.sensors.gain_spread**2 * output / variance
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

    def forward(self, x: Tensor, env: Tensor | None = None) -> Tensor:
        with pyro.plate("rows", len(x), dim=-1):
            return pyro.sample("z", self.z_dist(x, env))

    def z_dist(self, x: Tensor, env: Tensor | None = None) -> dist.TransformedDistribution:
        mean, scale_tril = self.posterior(x, env)
        return self.calibrated.frame.push(dist.MultivariateNormal(mean, scale_tril=scale_tril))

    def mean(self, x: Tensor) -> Tensor:
        return self.calibrated.frame(self.code(x, {}))

    def code(self, x: Tensor, given: dict[str, Tensor]) -> Tensor:
        return self.posterior(x).mean

    def posterior(self, x: Tensor, env: Tensor | None = None) -> Laplace:
        model, sensors = self._model[0].calibrated, self._model[0].sensors
        env = sensors.recognise(x) if env is None else env
        if not (unseen := env == sensors.unseen).any():
            return self.calibrated.posterior(sensors.calibrate(x, env), {})
        found = self.calibrated.posterior(sensors.calibrate(x, env).index_put((unseen,), sensors.denoise(x[unseen])), {})
        wide = LatentModel(model.prior, model.frame, model.decoder, _RandomSensors(sensors))
        moved = laplace(wide, found.mean[unseen].detach(), x[unseen], {}, 10)
        return Laplace(*(old.index_put((unseen,), new) for old, new in zip(found, moved, strict=True)))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "calibrated":
                raise
            return getattr(self.calibrated, name)


def calibrated_rows(sensors: Sensors, rows: Rows) -> Rows:
    """Undo the sensors of each row's label or, without one, those that it is recognised by."""

    def undo(part: Rows) -> Tensor:
        x = read(part.x)
        return sensors.calibrate(x, part.env if "env" in part.tensors else sensors.recognise(x))

    return rows.having(x=rows.mapped(undo))


class SensorFit(Fit):
    """Shares its networks and its record with the ``calibrated`` fit."""

    def __init__(self, calibrated: Fit, sensors: Sensors) -> None:
        model = SensorModel(calibrated.model, sensors)
        super().__init__(calibrated.spec, model, SensorGuide(calibrated.guide, model))
        self.record = calibrated.record

    def plain(self, rows: Rows) -> Rows:
        return calibrated_rows(self.model.sensors, rows)

    @torch.no_grad()
    def simulate(
        self, rows: Rows, z: Tensor | None = None, shared: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if z is None:
            z = self.model.prior(rows.tensors.get("env")).expand((len(rows),)).sample()
        drawn = rows.having(code=z).mapped(
            lambda part: self.model.x_dist(part.code, read(part.x), part.tensors.get("env")).sample()
        )
        return z, drawn
