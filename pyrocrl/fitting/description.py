"""What the factors mean in the columns' terms, and what measured quantities read in new rows."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import t
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import Tensor
from torch.nn.functional import pad

from pyrocrl.budgets import FEW_ROWS, SOLVER_ROWS
from pyrocrl.geometry.linear import covariance, group_means, inverse_root
from pyrocrl.inference import crossfit
from pyrocrl.inference.fit import Fit
from pyrocrl.io.rows import Rows
from pyrocrl.io.side import MIN_ROWS
from pyrocrl.io.spec import DataSpec, Examined
from pyrocrl.io.stored import read
from pyrocrl.mixing.calibration import calibrate, measured_units
from pyrocrl.mixing.working import working_values
from pyrocrl.signatures.combination import Combination

if TYPE_CHECKING:
    from pyrocrl.fitting.representation import Representation

# A row is outside the training rows at this many times the distance within which 99% of them lie.
_OUTSIDE = 1.5


@torch.no_grad()
def describe_factors(fit: Fit, rows: Rows) -> dict[str, Tensor]:
    """From training rows with codes: ``loadings``, ``explained`` variance, and the extent of those rows."""
    rows = rows[:: 1 + len(rows) // fit.spec.affordable_rows(SOLVER_ROWS, 1)].flat()
    x = read(rows.x) if fit.guide.preparation is None else fit.guide.preparation(read(rows.x), **rows.given)
    found = describe_columns(fit.factors(rows), x)
    return found | ({"reach": _distances(fit, found, rows).quantile(0.99, 0)} if fit.spec.measured else {})


@torch.no_grad()
def describe_transfer(fit: Fit, signatures: Combination, rows: Rows, label: str | None) -> dict[str, Tensor]:
    """What a reading's squared error gains in each domain of ``label``, and last in an unknown one.

    The domains are taken to hold like values. So where none were measured, a change in the readings' variance is error.
    """
    if label is None or not fit.spec.measured:
        return {}
    rows = rows.first_view()
    domain, known = rows.get(label), ~rows.get("measured").isnan().all(1)
    lacking = domain.bincount(known.double(), len(fit.spec.labels[label])) < MIN_ROWS
    if len(lacking[domain].unique()) < 2:
        return {}
    values = signatures.readings(fit.factors(rows), torch.zeros(len(rows)))[0]
    variances = group_means((values - group_means(values, domain)[domain]).square(), domain)[domain]
    gap = (variances[lacking[domain]] - variances[~lacking[domain]].mean(0)).abs().mean(0)
    return {"transfer": pad(lacking, (0, 1), value=True)[:, None] * gap}


def describe_columns(z: Tensor, x: Tensor) -> dict[str, Tensor]:
    z, x = z.double(), (x - x.nanmean(0)).nan_to_num()
    centred, spread = z - z.mean(0), x.square().mean(0).sqrt()
    loadings = (centred / z.std(0, correction=0).clamp_min(1e-12)).float().T @ x / len(x) / spread.clamp_min(1e-12)
    basis, lengths = torch.linalg.qr(centred)
    basis = basis * (lengths.diagonal().abs() > 1e-4 * centred.norm(dim=0))  # the last of some shares adds nothing
    explained = (basis.float().T @ x).square().sum(1) / x.square().sum().clamp_min(1e-12)
    found = {"loadings": loadings, "explained": explained, "centre": z.mean(0), "whitener": inverse_root(covariance(z))}
    return found | {"num_rows": torch.tensor(len(z))}


def description_tables(spec: DataSpec, description: dict[str, Tensor], names: list[str]) -> dict[str, Any]:
    if not description:  # a file of format 3 or earlier
        return {}
    factors = pd.Index(names, name="factor")
    tables = {
        "loadings_": pd.DataFrame(description["loadings"].double().numpy(), factors, spec.column_names),
        "explained_variance_ratio_": description["explained"].double().numpy(),
    }
    if "stability" in description:
        tables["stability_"] = pd.Series(description["stability"].double().numpy(), factors, name="stability")
    return tables


def readings(representation: "Representation", data: Examined, level: float) -> pd.DataFrame:
    values, errors, freedom, outside = read_rows(representation, data.rows)
    margins, table = errors * torch.as_tensor(t.ppf((1 + level) / 2, freedom)), dict[str, object]()
    for name, value, margin in zip(representation.fit.spec.measured, values.T.numpy(), margins.T.numpy(), strict=True):
        table |= {name: value, f"{name}_low": value - margin, f"{name}_high": value + margin}
    return pd.DataFrame(table, data.names).assign(outside=outside.numpy())


@torch.no_grad()
def read_rows(representation: "Representation", rows: Rows) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The measured quantities' values, their errors and degrees of freedom, and a mask of the rows that lie outside."""
    fit = representation.builtin
    if not fit.spec.measured:
        raise ValueError("readings needs a fit with measured=. Fit again with the values that are known.")
    if not fit.record.description:
        raise ValueError("This model was fitted by an earlier release, which kept too little for intervals. Refit it.")
    label = "domain" if "domain" in fit.spec.labels else "env"
    domain = rows.get(label) if label in rows.tensors else -1
    rows = fit.with_codes(representation.fit.plain(rows))
    distances = _distances(fit, fit.record.description, rows)
    values, errors, freedom, within = representation.signatures.readings(fit.factors(rows), distances[:, 0])
    if (added := fit.record.description.get("transfer")) is not None:
        errors = (errors.square() + added[domain]).sqrt()
    return values, errors, freedom, ~within | (distances > _OUTSIDE * fit.record.description["reach"]).any(1)


def left_out_readings(fit: Fit, rows: Rows) -> pd.DataFrame | None:
    """The measured values among a table's ``rows``, beside their cross-validated readings and ridge regression's."""
    if "measured" not in rows.tensors or fit.spec.image_shape or len(rows.x.shape) > 2:
        return None
    rows = rows[rows.some(FEW_ROWS)]
    if (~rows.get("measured").isnan()).sum(0).min() < 2 * MIN_ROWS:
        return None
    x, measured = working_values(rows, fit.spec.scaling.counts, 100).values, rows.get("measured")
    unseen, tables = calibrate(x, rows).unseen, []
    for k, (name, (centre, spread)) in enumerate(fit.spec.measured.items()):
        seen = ~measured[:, k].isnan()
        folded = measured_units(rows.having(measured=measured[:, [k]]), x[:, :5])
        folds = PredefinedSplit(crossfit.folds(folded, 10).numpy())
        ridge = cross_val_predict(
            RidgeCV(np.logspace(-6, 4, 21)), x[seen].double(), measured[seen, k].numpy(), cv=folds
        )
        values = {"measured": measured[seen, k].numpy(), "reading": unseen[seen, k].numpy(), "ridge": ridge}
        tables.append((centre + spread * pd.DataFrame(values)).assign(quantity=name))
    return pd.concat(tables, ignore_index=True)


def _distances(fit: Fit, description: dict[str, Tensor], rows: Rows) -> Tensor:
    """Each row's distance from the centre of the factors, and from what they decode to: Hotelling's T and root Q."""

    def measure(part: Rows) -> Tensor:
        z, x = fit.factors(part), read(part.x)
        inside = ((z - description["centre"]) @ description["whitener"]).square().mean(1)
        left = fit.decoded(part).residuals if fit.model.nuisance_dim else x - fit.model.decode(z, x, **part.given)
        return torch.stack([inside, left.square().nanmean(1)], 1).sqrt()

    return rows.mapped(measure)
