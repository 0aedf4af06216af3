"""A user's Pyro program: what its sites are, and its density for given values of them."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from pyrocrl.inference.layout import Layout, cell_support
from pyrocrl.inference.objective import Sites, samples, sums_over_rows
from pyrocrl.io.arrays import listing
from pyrocrl.models.likelihoods import make_scorable

# A budget: the joint values of a row's discrete latents, each of which costs one run.
_MAX_CONFIGURATIONS = 64

Arrays = Mapping[str, Tensor]


class Density(NamedTuple):
    """Log densities: of each row's ``latent`` sites, of each site that it has ``observed``, given those before it, of
    the ``shared`` sites, and of the factor statements that sum over the ``batch``."""

    latent: Tensor
    observed: dict[str, Tensor]
    shared: Tensor
    batch: Tensor

    @property
    def of_rows(self) -> Tensor:
        """The sum of all but the ``shared`` sites."""
        return sum(self.observed.values(), self.latent).sum() + self.batch


class _Rows(Messenger):
    """Makes a subsampling plate take the rows as they are given, and integrates missing cells out."""

    def __init__(self, plate: str) -> None:
        super().__init__()
        self.plate = plate

    def _pyro_sample(self, msg: Any) -> None:
        if not site_is_subsample(msg):
            make_scorable(msg)
        elif msg["name"] == self.plate and msg["value"] is None and msg["fn"].subsample_size:
            msg["value"] = torch.arange(msg["fn"].subsample_size)


def arguments(model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. The first is called ``"x"``, whatever the model calls it."""
    parameters = inspect.signature(getattr(model, "forward", model)).parameters
    named = [
        name for name, each in parameters.items() if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    given = dict(zip(named or ["x"], args, strict=False)) | dict(kwargs)
    x = given.pop(named[0] if named else "x", None)
    if not isinstance(x, Tensor) or x.dim() != 2:
        raise ValueError("The model's first argument must be a tensor of shape (rows, columns), for the site 'x'.")
    return {"x": x, **{name: value for name, value in given.items() if value is not None}}


class Program:
    """A ``model``, a function or a module, as one call with these ``arguments`` shows it.

    Attributes
    ----------
    arrays, constants
        The arguments that have an entry for each row, and the others.
    sites
        That call's sample statements.
    plate, subsample_size
        The plate over rows, and the rows that it takes at a time if it subsamples.
    factors
        The `Layout` of the sites that are the factors.
    latents, shared, continuous
        The names of all latents, of the global ones, and of a row's continuous ones.
    discrete
        The values that each of a row's discrete latents can take.
    tensors, modules
        The parameters and the modules that the call used.
    """

    def __init__(self, model: Callable[..., Any], arguments: Mapping[str, Any], factors: Sequence[str] | None) -> None:
        x = arguments["x"]
        self.model, self.plate, self.subsample_size = model, "", 0
        self.arrays = {name: each for name, each in arguments.items() if getattr(each, "shape", ())[:1] == x.shape[:1]}
        self.constants = {name: each for name, each in arguments.items() if name not in self.arrays}
        with recorded_parameters(model) as (self.tensors, self.modules):
            self.sites = self.run(self.arrays)
        self._find_plate(len(x))
        latents = {name: site for name, site in self.sites.items() if not site["is_observed"]}
        local = {name: site for name, site in latents.items() if self.has_rows(site)}
        names = [factors] if isinstance(factors, str) else list(["z"] if factors is None else factors)
        _check_latents(latents, local, names)
        self.latents, self.shared = list(latents), [name for name in latents if name not in local]
        self.discrete = {name: _values_of(name, site) for name, site in local.items() if site["fn"].support.is_discrete}
        self.factors = Layout({name: local[name] for name in names})
        self.continuous = [name for name in local if name not in self.discrete]
        if math.prod(map(len, self.discrete.values())) > _MAX_CONFIGURATIONS:
            raise ValueError(
                f"The discrete sites {listing(list(self.discrete))} take more than {_MAX_CONFIGURATIONS} joint values. "
                "Sum some out, with MixtureSameFamily say."
            )
        self._sums_rows: dict[str, bool] = {}

    @property
    def statements(self) -> list[str]:
        """The factor statements that stand for a signature. They are no likelihood."""
        return [name for name, site in self.sites.items() if "signature" in site["infer"]]

    @cached_property
    def others(self) -> Layout:
        """A row's continuous latents besides the factors."""
        return Layout({name: self.sites[name] for name in self.continuous if name not in self.factors.shapes})

    @property
    def support(self) -> Any:
        """That of a cell of ``x``."""
        return cell_support(self.sites["x"]["fn"])

    @contextmanager
    def probed(self) -> Iterator[tuple[Arrays, Arrays]]:
        """Some rows and a draw of all latents, with the parameters jittered so that effects that start at 0 show."""
        saved, arrays = [each.clone() for each in self.tensors], self.first_part(self.arrays)
        with torch.no_grad():
            try:
                for each in self.tensors:
                    each.add_(0.1 * torch.randn_like(each))
                sites = self.run(arrays)
                yield arrays, {name: site["value"] for name, site in sites.items() if not site["is_observed"]}
            finally:
                for each, value in zip(self.tensors, saved, strict=True):
                    each.copy_(value)

    def mean(self, arrays: Arrays, values: Arrays) -> Tensor:
        """That of each row's ``x``, with latents at ``values``."""
        return self.read(arrays, values, lambda sites: {"x": mean_of(sites["x"]["fn"])})["x"]

    @cached_property
    def is_affine(self) -> bool:
        """Whether the mean of ``x`` is an affine function of the factors."""
        with self.probed() as (arrays, held):
            moved = [
                {name: held[name].lerp(held[name].roll(1, 0), share) for name in self.factors.shapes}
                for share in (0, 0.5, 1)
            ]
            first, middle, last = (self.mean(arrays, {**held, **each}) for each in moved)
        return bool((first + last - 2 * middle).norm() <= 1e-3 * (first - last).norm())

    def has_rows(self, site: Any) -> bool:
        return self.row_plate(site) is not None

    def row_plate(self, site: Any) -> Any:
        return next((plate for plate in site["cond_indep_stack"] if plate.name == self.plate), None)

    def run(self, arrays: Arrays, values: Arrays | None = None, program: Callable[..., Any] | None = None) -> Sites:
        """The sample statements of one call of the model, or of another ``program``, with latents at ``values``."""
        others = {name: each for name, each in arrays.items() if name != "x"} | self.constants
        replayed: Any = poutine.condition(program or self.model, dict(values or {}))
        try:
            with poutine.trace() as traced, _Rows(self.plate), pyro.validation_enabled(False):
                replayed(arrays["x"], **others)
        except Exception as error:
            given = ", ".join(name for name in arrays if name != "code")  # that is for the guide alone
            raise ValueError(
                f"Calling model with {given} failed ({type(error).__name__}: {error}). It must take x and "
                "then its other arrays by name, for any number of rows. Pass those as env or in data={...}."
            ) from error
        return samples(traced.trace)

    def parts(self, arrays: Arrays, values: Arrays) -> Iterator[tuple[int, Arrays, Arrays]]:
        """Cut the rows to the size that the plate takes. The last part repeats rows, so each comes with its count."""
        total = len(arrays["x"])
        if not self.subsample_size:
            yield total, arrays, values
            return
        for start in range(0, total, self.subsample_size):
            index = torch.arange(start, start + self.subsample_size) % total
            own = {name: each if name in self.shared else each[index] for name, each in values.items()}
            yield min(self.subsample_size, total - start), {name: each[index] for name, each in arrays.items()}, own

    def first_part(self, arrays: Arrays) -> Arrays:
        return next(self.parts(arrays, {}))[1]

    def read(
        self, arrays: Arrays, values: Arrays, reader: Callable[[Sites], Arrays], program: Any = None
    ) -> dict[str, Tensor]:
        """Join what ``reader`` makes of each part's sites: tensors with an entry for each row."""
        if not self.subsample_size:
            return dict(reader(self.run(arrays, values, program)))
        found = [(count, reader(self.run(part, held, program))) for count, part, held in self.parts(arrays, values)]
        return {name: torch.cat([each[name][:count] for count, each in found]) for name in found[0][1]}

    def density(self, arrays: Arrays, values: Arrays, without: Sequence[str] = ()) -> Density:
        """With discrete latents summed out. The sites ``without``, and outcomes that are not given, are left out."""
        rows, shared, batch = list[Arrays](), torch.zeros(()), torch.zeros(())
        for count, part, given in self.parts(arrays, values):
            runs = [self.run(part, {**given, **each}) for each in self.configurations(len(part["x"]))]
            kept = [name for name, site in runs[0].items() if _is_scored(site) and name not in without]
            local = [name for name in kept if self.has_rows(runs[0][name])]
            observed = sorted((name for name in local if name not in (*given, *self.discrete)), key="x".__ne__)
            total = torch.stack(
                [
                    sum((self.by_row(run[n]) for n in local if n not in observed), torch.zeros(len(part["x"])))
                    for run in runs
                ]
            )
            own = {"": total.logsumexp(0)[:count]}
            for name in observed:
                before, total = total.logsumexp(0), total + torch.stack([self.by_row(run[name]) for run in runs])
                own[name] = (total.logsumexp(0) - before)[:count]
            outside = {name: _log_density(runs[0][name]).sum() for name in kept if name not in local}
            summed = [name for name in outside if self._sums_over_rows(name, runs[0], part)]
            shared = sum((value for name, value in outside.items() if name not in summed), torch.zeros(()))
            plate = self.row_plate(runs[0]["x"])
            batch = batch + count / (plate.full_size or plate.size) * sum(outside[name] for name in summed)
            rows.append(own)
        joined = {name: torch.cat([each[name] for each in rows]) for name in rows[0]}
        return Density(joined.pop(""), joined, shared, batch)

    def configurations(self, num_rows: int) -> list[dict[str, Tensor]]:
        """Every joint value of the discrete latents, the same in all rows."""
        each = [[value.expand(num_rows, *value.shape) for value in values] for values in self.discrete.values()]
        return [dict(zip(self.discrete, values, strict=True)) for values in product(*each)]

    def by_row(self, site: Any) -> Tensor:
        """Each row's log density at a site, without the weight that a subsampling plate gives it."""
        plate = self.row_plate(site)
        density = _log_density(site).movedim(plate.dim, 0).reshape(plate.size, -1).sum(1)
        return density * plate.size / (plate.full_size or plate.size)

    def _sums_over_rows(self, name: str, sites: Sites, arrays: Arrays) -> bool:
        site = sites[name]
        if not isinstance(site["fn"], dist.Unit) or site["infer"].get("sums_rows") or self.subsample_size:
            return bool(site["infer"].get("sums_rows"))
        if name not in self._sums_rows and site["fn"].log_factor.any():
            latents = {**sites, **{key: sites[key] | {"is_observed": False} for key in self.latents}}
            call, plates = partial(self.model, **self.constants), {self.plate: self.row_plate(sites["x"])}
            self._sums_rows[name] = sums_over_rows(name, call, latents, plates, arrays)
        return self._sums_rows.get(name, False)

    def _find_plate(self, num_rows: int) -> None:
        site = self.sites.get("x")
        if site is None or not site["is_observed"] or site["value"].dim() != 2:
            raise ValueError(
                f"Site 'x' must observe the rows, and the model's sites are {listing(list(self.sites), 20)}. Add "
                'pyro.sample("x", noise.to_event(1), obs=x).'
            )
        plates = [
            plate for plate in site["cond_indep_stack"] if plate.vectorized and plate.dim == site["fn"].event_dim - 2
        ]
        if not plates or plates[0].size != len(site["value"]):
            raise ValueError("Site 'x' must be inside pyro.plate(\"rows\", len(x)), with .to_event(1). Move it there.")
        self.plate = plates[0].name
        self.subsample_size = plates[0].size if plates[0].size != num_rows else 0


@contextmanager
def recorded_parameters(*programs: Any) -> Iterator[tuple[list[Tensor], list[nn.Module]]]:
    """Collect the modules that are called inside the block, and their parameters with those of `pyro.param`."""
    tensors, modules = list[Tensor](), [each for each in programs if isinstance(each, nn.Module)]
    hook = nn.modules.module.register_module_forward_pre_hook(lambda module, _: modules.append(module))
    try:
        with poutine.trace(param_only=True) as traced:
            yield tensors, modules
    finally:
        hook.remove()
    loose = unconstrained(traced.trace)
    found = [*(parameter for module in modules for parameter in module.parameters()), *loose]
    tensors += {id(tensor): tensor for tensor in found}.values()


def _is_scored(site: Any) -> bool:
    return bool(site["is_observed"]) and not site["infer"].get("_deterministic")


def _log_density(site: Any) -> Tensor:
    return dist.util.scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])


def _values_of(name: str, site: Any) -> Tensor:
    if not site["fn"].has_enumerate_support or len(site["fn"].batch_shape) > 1:
        raise ValueError(
            f"Site {name!r} is a discrete latent whose values cannot be listed. If it is measured, pass it in "
            "data={...}. Otherwise give it a Categorical or Bernoulli law, with one value for each row."
        )
    return site["fn"].enumerate_support(expand=False)[:, 0]


def _check_latents(latents: Sites, local: Sites, factors: Sequence[str]) -> None:
    for name in factors:
        if name not in latents:
            raise ValueError(
                f"model has no site {name!r} that is latent; its latents are {listing(list(latents), 20)}. Name the "
                "sites that are the factors in factors=[...]."
            )
        if name not in local or local[name]["fn"].support.is_discrete:
            raise ValueError(f"Site {name!r} is a factor, so it must be continuous and inside the plate over rows.")
    for name, site in latents.items():
        if name not in local and site["fn"].support.is_discrete:
            raise ValueError(f"Site {name!r} is a discrete latent that all rows share. Fit a model for each value.")


def unconstrained(trace: Any) -> list[Tensor]:
    """The tensors that an optimiser moves for a trace's ``pyro.param`` statements."""
    return [site["value"].unconstrained() for site in trace.nodes.values() if site["type"] == "param"]


def mean_of(law: Any) -> Tensor:
    """A law's mean or, where it has none in closed form, the median of some draws."""
    with suppress(NotImplementedError):
        if (mean := getattr(law, "whole", law).mean).isfinite().all():
            return mean
    return law.sample((51,)).median(0).values
