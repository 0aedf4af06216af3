"""What a user's own model and guide must look like, and errors that name the site where they do not."""

from collections.abc import Callable, Mapping
from typing import Any

from pyro import poutine
from pyro.util import check_site_shape
from torch import Tensor

from pyrocrl.inference.layout import cell_support
from pyrocrl.inference.objective import Sites, samples

_INTERVALS = ("_Real", "_GreaterThan", "_GreaterThanEq", "_LessThan", "_Interval", "_HalfOpenInterval")


def sites_of(program: Callable[..., Any], batch: Mapping[str, Tensor], role: str = "model") -> Sites:
    """Run a program. Return its sample statements, without plates and deterministic ones."""
    try:
        trace = poutine.trace(program).get_trace(**batch)
    except Exception as error:
        cause = error.__cause__ or error  # Pyro wraps it in a table of shapes
        raise ValueError(
            f"Calling {role} with {', '.join(batch)} failed ({type(cause).__name__}: {cause}). Its forward must take "
            "(x, env=None, **data), and whatever else it needs must be passed in data={...}."
        ) from error
    return {name: site for name, site in samples(trace).items() if not site["infer"].get("_deterministic")}


def _row_plate(site: Any) -> Any:
    """The site's plate over rows, or ``None``."""
    return next((plate for plate in site["cond_indep_stack"] if plate.name == "rows" and plate.vectorized), None)


def check_model(sites: Sites, others: Sites, x: Tensor, latent_dim: int | None) -> int:
    """Check a model's ``sites`` on batch ``x``, beside the ``others`` of a smaller batch. Return the size of z."""
    for name, example in (("z", 'z = pyro.sample("z", prior.to_event(1))'), ("x", 'pyro.sample("x", noise, obs=x)')):
        if name not in sites:
            raise ValueError(f"model has no site {name!r}; its sites are {list(sites)}. Add {example} for each row.")
        if (plate := _row_plate(sites[name])) is None or not plate.size == (plate.full_size or plate.size) == len(x):
            raise ValueError(
                f'Site {name!r} must be inside pyro.plate("rows", len(x)). Move it there; fit draws the batches.'
            )
    z = sites["z"]
    if z["is_observed"]:
        raise ValueError("Site 'z' is observed, but the factors are latent. Remove its obs=.")
    shape = tuple(z["value"].shape)
    if z["fn"].event_dim != 1 or len(shape) != 2 or latent_dim not in (None, shape[1]):
        raise ValueError(
            f"Site 'z' has event shape {tuple(z['fn'].event_shape)} and shape {shape}, but each row needs an event of "
            f"size latent_dim{'' if latent_dim is None else f'={latent_dim}'}. Use .expand([latent_dim]).to_event(1)."
        )
    if type(cell_support(z["fn"])).__name__ not in _INTERVALS:
        raise ValueError(
            f"Site 'z' has the support {z['fn'].support}. Give each factor a continuous law on an interval."
        )
    if not sites["x"]["is_observed"] or sites["x"]["value"].shape != x.shape:
        raise ValueError(f"Site 'x' must observe the batch, of shape {tuple(x.shape)}. Pass obs=x.")
    for name, site in sites.items():
        _check_site(name, site, others.get(name))
    return shape[1]


def check_guide(model: Sites, guide: Sites) -> None:
    """The built-in guide serves ``z`` and the continuous global latents. The user's must serve any other."""
    latents = {name: site for name, site in model.items() if not site["is_observed"]}
    for name, site in latents.items():
        if site["fn"].support.is_discrete:
            raise ValueError(
                f"Site {name!r} is a discrete latent. If it is measured, pass it in data={{...}}. Otherwise sum it "
                "out, with MixtureSameFamily say."
            )
        if name not in guide and name != "z" and _row_plate(site):
            raise ValueError(
                f"Site {name!r} is a latent of each row, besides 'z'. If it is measured, pass it in data={{...}}. If "
                "all rows share it, move it out of the plate. Otherwise pass a guide= that samples both."
            )
        if name in guide and guide[name]["value"].shape != site["value"].shape:
            shapes = [tuple(each["value"].shape) for each in (guide[name], site)]
            raise ValueError(f"Site {name!r} has shape {shapes[0]} in guide and {shapes[1]} in model. Make them agree.")
    for name, site in guide.items():
        if name not in latents and not site["infer"].get("is_auxiliary") and not site["is_observed"]:
            raise ValueError(f"guide samples {name!r}, which is no latent of model. Remove it, or mark it auxiliary.")
        if not site["is_observed"] and not site["fn"].has_rsample:
            raise ValueError(f"The guide's site {name!r} is not reparameterised. Use a law that has rsample.")
        if (
            name in latents
            and bool(_row_plate(site)) != bool(_row_plate(latents[name]))
            or _row_plate(site)
            and "z" not in guide
        ):
            raise ValueError(f"Site {name!r} of guide must be in the plate 'rows' if it is in the model's, beside 'z'.")


def _check_site(name: str, site: Any, smaller: Any) -> None:
    if smaller is None:
        raise ValueError(f"Site {name!r} appears in some calls of model only. Every call must have the same sites.")
    if not _row_plate(site) and site["value"].shape != smaller["value"].shape:
        raise ValueError(f'Site {name!r} has an entry for each row. Move it inside pyro.plate("rows", len(x)).')
    try:
        site["log_prob"] = site["fn"].log_prob(site["value"])
        if _row_plate(site):
            check_site_shape(site, float("inf"))  # type: ignore[arg-type]
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"Site {name!r} cannot be scored. Check its shape and its values. {error}") from error
    if site["is_observed"] and site["log_prob"].isnan().any():
        raise ValueError(f"Site {name!r} has a log-density of NaN. Check its law, and the data for missing values.")
