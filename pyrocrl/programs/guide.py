"""An amortised autoguide for any model that observes rows."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn.functional import one_hot

from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.isolation import shielded
from pyrocrl.inference.own_guide import GlobalGuide
from pyrocrl.inference.program import Arrays, Program, arguments, unconstrained
from pyrocrl.models.decoders import perceptron
from pyrocrl.models.priors import triangular


class AutoEncoder(nn.Module):
    """A guide for stock SVI: an encoder for each row's continuous latents, and a normal posterior for the globals.

    It is built on its first call, which takes the model's arguments, and registers its parameters and those of any
    module that the model calls. Discrete latents are left to `pyro.infer.TraceEnum_ELBO`. After `warm_start`, training
    moves a row only on the scale of its posterior spread, so a prior that is wrong about the factors' correlation
    cannot turn them.

    Parameters
    ----------
    model
        A function or module whose first argument holds the rows, which it observes at ``"x"`` inside a plate.
    factors
        The sites that are the factors. By default ``["z"]``.

    Attributes
    ----------
    program, start, network, shared, others
        Once it is built: what is known of the model, the encoder that `warm_start` sets, its trainable correction,
        the guide of the global latents, and the network for a row's other latents.
    effects, centre, spread, gain, levels
        What the encoder takes out of the rows for each column of their design, how it standardises them, the scale of
        the correction, and the number of values of each label that the design reads.

    Examples
    --------
    >>> decoder = crl.models.PolynomialDecoder(2, 6, degree=1)
    >>> def model(x):
    ...     with pyro.plate("rows", len(x)):
    ...         z = pyro.sample("z", pyro.distributions.Normal(torch.zeros(2), 1.0).to_event(1))
    ...         pyro.sample("x", pyro.distributions.Normal(decoder(z), 0.1).to_event(1), obs=x)
    >>> crl.inference.AutoEncoder(model).mean(torch.randn(5, 6)).shape
    torch.Size([5, 2])
    """

    def __init__(self, model: Callable[..., Any], factors: Sequence[str] | None = None) -> None:
        super().__init__()
        self._model, self._factors, self._name = (model,), factors, f"AutoEncoder_{uuid.uuid4().hex[:8]}"

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        given = self.built(*args, **kwargs)
        program, x = self.program, given["x"]
        pyro.module(self._name, nn.ModuleList([self.network, self.shared, self.others, *self._unregistered]))
        self.shared()
        plate = program.row_plate(program.sites["x"])
        with pyro.plate(plate.name, len(x), program.subsample_size or None, dim=plate.dim) as index:
            arrays = {name: given[name][index] for name in ("x", *self.levels)}
            raw = pyro.sample("_rows", self.rows_dist(arrays), infer={"is_auxiliary": True})
            values = program.factors.constrained(raw[..., : program.factors.dim])
            values |= program.others.constrained(raw[..., program.factors.dim :]) if program.others.dim else {}
            events = program.factors.shapes | program.others.shapes
            return {
                name: pyro.sample(name, dist.Delta(value, -volume, len(events[name])))
                for name, (value, volume) in values.items()
            }

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        """Each row's factors, ``(rows, latent_dim)``, given the model's arguments."""
        given = self.built(*args, **kwargs)
        with torch.no_grad():
            return self.program.factors.columns(self.program.factors.inside(self._moments(given)[0], 1e-6)[0])

    def built(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Build the guide if this is its first use. Return the model's arguments by name."""
        given = arguments(self._model[0], args, kwargs)
        if not hasattr(self, "program"):
            with shielded():
                self.build(Program(self._model[0], given, self._factors))
        if missing := [name for name in self.levels if name not in given]:
            raise ValueError(f"The model's rows depend on {missing[0]!r}, so the guide needs it too. Pass it.")
        return given

    def build(self, program: Program, levels: Mapping[str, int] | None = None) -> None:
        x, dim = program.arrays["x"], program.factors.dim
        self.program, self.levels = program, dict(_design_levels(program) if levels is None else levels)
        width = self.design(program.arrays).shape[1]
        self.effects = nn.Buffer(torch.zeros(width, x.shape[1]))
        self.centre = nn.Buffer(x.nanmean(0).nan_to_num())
        self.spread = nn.Buffer((x - self.centre).square().nanmean(0).sqrt().nan_to_num().clamp_min(1e-6))
        self.gain = nn.Buffer(torch.eye(dim))
        self.start = Encoder(x.shape[1], dim).requires_grad_(False)
        self.network = perceptron(x.shape[1] + width, 64, dim + dim * dim)
        self.others = (
            perceptron(x.shape[1] + width, 32, 2 * program.others.dim) if program.others.dim else nn.Identity()
        )
        self.shared = GlobalGuide({name: program.sites[name] for name in program.shared})
        with poutine.trace(param_only=True) as traced:
            program.run(program.arrays)
        known = set(map(id, unconstrained(traced.trace)))
        self._unregistered = [each for each in program.modules if any(id(p) not in known for p in each.parameters())]
        self.start.linear.bias.copy_(
            program.factors.free({name: each["value"] for name, each in program.sites.items()}).mean(0).detach()
        )
        self.start.linear.weight.zero_()

    def design(self, arrays: Arrays) -> Tensor:
        """The labels, as indicators, and the covariates on which the model's rows depend."""
        x, parts = arrays["x"], []
        for name, count in self.levels.items():
            parts.append(one_hot(arrays[name], count) if count else arrays[name].nan_to_num().reshape(len(x), -1))
        return torch.cat([x[:, :0], *(part.to(x) for part in parts)], 1)

    def inputs(self, arrays: Arrays) -> Tensor:
        """The rows without their design's effects, standardised, and 0 in a gap."""
        return ((arrays["x"] - self.design(arrays) @ self.effects - self.centre) / self.spread).nan_to_num()

    def rows_dist(self, arrays: Arrays) -> dist.MultivariateNormal:
        """A normal law of the unconstrained values, which near its mean has the encoder's spread in the free ones."""
        layout, (mean, root, features) = self.program.factors, self._moments(arrays)
        if layout.is_bounded:
            margin = (0.5 * root.detach().norm(dim=-1).mean()).clamp(1e-5, 0.05)
            centre = layout.free(layout.inside(mean, margin)[0])
            mean = layout.unconstrained(layout.inside(mean, margin)[0])
            moved = [layout.inside(centre + 0.05 * step, margin / 4)[0] for step in root.unbind(-1)]
            steps = torch.stack([layout.unconstrained(each) - mean for each in moved], -1) / 0.05
            root = torch.linalg.cholesky((steps @ steps.mT).double() + 1e-8 * torch.eye(layout.dim)).to(mean)
        if count := self.program.others.dim:
            loc, log_scale = self.others(features).chunk(2, -1)
            mean, scale = torch.cat([mean, loc], 1), (log_scale.clamp(-6, 3) - 1).exp().diag_embed()
            root = nn.functional.pad(root, (0, count, 0, count)) + nn.functional.pad(
                scale, (layout.dim, 0, layout.dim, 0)
            )
        return dist.MultivariateNormal(mean, scale_tril=root)

    def _moments(self, arrays: Arrays) -> tuple[Tensor, Tensor, Tensor]:
        """The mean and Cholesky factor in the free coordinates, and the networks' input."""
        inputs, dim = self.inputs(arrays), len(self.gain)
        features = torch.cat([inputs.asinh(), self.design(arrays)], 1)
        shift, stretch = self.network(features).split([dim, dim * dim], -1)
        root = self.gain @ triangular(4 * torch.tanh(stretch / 8).unflatten(-1, (dim, dim)))
        return self.start(inputs) + shift @ self.gain.T, root, features


def _design_levels(program: Program) -> dict[str, int]:
    """The arrays that move the mean of ``x`` when all latents are held, with their numbers of values if whole."""
    levels = {}
    with program.probed() as (arrays, held):
        mean = program.mean(arrays, held)
        for name in (name for name in arrays if name != "x"):
            other = program.arrays[name][torch.randperm(len(program.arrays[name]))[: len(arrays[name])]]
            if not torch.allclose(mean, program.mean({**arrays, name: other}, held), equal_nan=True):
                whole = not other.is_floating_point() and other.dim() == 1
                levels[name] = int(program.arrays[name].max()) + 1 if whole else 0
    return levels
