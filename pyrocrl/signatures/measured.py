"""Factors whose values are known on a few rows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import norm
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyrocrl.diagnostics.checks import IDENTIFIED, UNIDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import MEASURED_SIGNIFICANCE, MIN_AGREEMENT, SAME_DIRECTION
from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.geometry.subspaces import orthonormal, outside
from pyrocrl.inference.crossfit import cross_fit
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.calibration import Validation, calibrate, correlation, measured_units, validation
from pyrocrl.mixing.pretraining import fit_flow
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.latent import Assay
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.interventions.declared import factor_names

PREDICTED = "The measurements are predicted"
CAVEAT = (
    "A measured factor is whatever the measurement reads. An error that it shares with the columns goes unseen, and "
    "differences between labels that the factors explain are taken to be real."
)
_TRANSFER = (
    "Domains without measured rows were taken to have the same mean values as those with them, so their differences "
    "were put down to their sensors. If they may truly differ, measure five rows or more in each."
)


class Measured(Signature):
    """Factors that were measured, with noise, on a few rows. Passing ``measured=`` to ``fit`` adds this signature.

    Assumes nothing of the factors' law. A measured factor gets its name, sign and units from its column, and its
    values from a Bayesian regression on all rows' components, with a linear and a smooth part. It is identified if
    that predicts measured rows, or groups, that it did not see. A quantity that is a mixture of confirmed factors, or
    that the factors do not predict, names none of them. The values enter the model at site ``"measured"``.

    Attributes
    ----------
    measured_
        For each measured quantity, the number of ``rows``, and the ``correlation`` with the measured values and the
        root mean square error, ``noise``, of its cross-validated readings.

    Examples
    --------
    >>> data = crl.datasets.make_factors(600, 2, law="gaussian", num_columns=10, noise=0.05, random_state=0)
    >>> known = {"heat": np.where(np.arange(600) < 30, data.Z[:, 0], np.nan)}
    >>> model = crl.CausalRepresentation([crl.signatures.Measured()], 2, progress=False, random_state=0)
    >>> model.fit(data.X, measured=known).get_feature_names_out().tolist()
    ['heat', 'z1']
    """

    precedence = -2
    holds_encoder = True
    refittable = True
    anchors = True
    premise = "the measurements read what they are meant to"

    def declare(self) -> Identification:
        count, dim = len(self.setting.mixing.spec.measured), self.setting.latent_dim
        if count > dim:
            raise ValueError(f"measured has {count} columns, but latent_dim={dim}. Raise it.")
        return self._naming(Identification(), range(count))

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        """For counts and pairs. Other wide codes hold the readings already."""
        priors = [(1 + cost * (wide.scale.median() / wide.scale).square()).rsqrt().diag() for cost in (0, 10, 1000)]
        directions = [averaged_ridge(wide.codes[seen], values, priors) for seen, values in _columns(rows)]
        return torch.stack(directions, 1) if directions else taken[:, :0]

    def evidence(self, codes: Tensor, rows: Rows) -> Callable[[], None]:
        """Bayesian regressions of the measured values. `identify` has their closed form, averaged over priors."""
        measured = rows.get("measured")

        def program() -> None:
            zeros = torch.zeros(codes.shape[1] + 2, measured.shape[1])
            frame = pyro.sample("frame", dist.Normal(zeros[2:], 1.0).to_event(2))
            bias, log_noise = pyro.sample("assay", dist.Normal(zeros[:2], 2.0).to_event(2))
            law = dist.Normal(codes @ frame + bias, log_noise.exp()).mask(~measured.isnan())
            pyro.sample("measured", law.to_event(2), obs=measured.nan_to_num())

        return program

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        """A direction that another signature fixed is far sharper than few rows can make it, if it is the same."""
        identity, measured = torch.eye(codes.shape[1]), rows.get("measured")
        blocks = [] if fixed.directions is None else [fixed.directions[:, block] for block in fixed.groups]
        priors = [identity, *(torch.cat([block, 1e-3 * identity], 1) for block in blocks)]
        checked = self.found.evidence.get("validation", self.setting.mixing.validation)
        if "readings" in rows.tensors:
            frame = affine_regression(codes.double(), rows.get("readings").double())[0].float()
        else:
            frame = _regress(codes, measured, priors)[:-1]
        checked = _cross_validated(codes, rows, priors) if checked is None else Validation(*checked)
        frame = normalize(frame + 1e-9 * identity[:, : frame.shape[1]], dim=0)
        # Only a wide code has room for a direction that is mostly noise.
        predicted = checked.correlation > (3 / checked.units.sqrt()).clamp(0.3, 0.8)
        named = predicted | bool(self.setting.mixing.width)
        if (firm := fixed.evidence.get("firm", identity[:, :0])).shape[1]:
            alike = (normalize(firm, dim=0).T @ frame).square().amax(0) > 1 - SAME_DIRECTION
            named &= torch.where(alike, predicted, outside(frame, orthonormal(firm)) > SAME_DIRECTION / 5)
        # Two quantities may be predicted alike, and a frame needs distinct directions.
        q, r = torch.linalg.qr(frame := frame[:, named])
        found = self._naming(self.found, named.nonzero()[:, 0].tolist()).having(validation=list(checked))
        return replace(found, directions=frame + 1e-3 * q * (r.diagonal().abs() < 1e-3))

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        unread = rows.get("measured") * 0
        return super().guess(codes, rows).having(validation=list(validation(unread, unread, rows)))

    def fixes(self, factors: Factors) -> list[list[int]]:
        return self.found.groups

    def observed(self, columns: list[int]) -> nn.Module:
        return Assay(columns[: len(self._named)], self._named)

    def units(self, factors: Factors) -> tuple[Tensor, Tensor]:
        loc, scale = torch.full((2, self.setting.latent_dim), torch.nan)
        units, measured = self.setting.mixing.spec.measured, factors.rows.get("measured")
        (centre, spread), checked = torch.tensor([*units.values()]).T, Validation(*self.found.evidence["validation"])
        for j, k in enumerate(self._named):
            seen = ~measured[:, k].isnan()
            slope, bias = affine_regression(factors.z[seen][:, [j]], measured[seen][:, [k]])
            loc[j], scale[j] = centre[k] + spread[k] * bias[0], spread[k] * slope.where(slope.abs() > 1e-3, 1e-3)[0, 0]
        z = (factors.z * scale.nan_to_num(1) + loc.nan_to_num()).double()
        reader = _regress((z - z.mean(0)) / z.std(0), measured, [torch.eye(z.shape[1])]).double() * spread
        reader[:-1] /= z.std(0)[:, None]
        reader[-1] += centre - z.mean(0) @ reader[:-1]
        reader[:, self._named] = torch.eye(len(reader), len(self._named)).double()
        ends = torch.stack([torch.stack(values.aminmax()) for _, values in _columns(factors.rows)], 1)
        columns = {
            "rows": (~measured.isnan()).sum(0),
            "correlation": checked.correlation,
            "noise": spread * checked.error,
        }
        table = pd.DataFrame({name: each.tolist() for name, each in columns.items()}, pd.Index(units, name="factor"))
        self.found = self.found.having(measured_=table, reader=reader, ends=centre + spread * ends)
        return loc, scale

    def readings(self, z: Tensor, distance: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The values, their errors with degrees of freedom, and a mask of the rows that read within the measured range.

        The error is that of cross-validation, and grows with a row's ``distance`` as a regression's does.
        """
        evidence, (low, high) = self.found.evidence, self.found.evidence["ends"]
        values, units = z.double() @ evidence["reader"][:-1] + evidence["reader"][-1], evidence["validation"][2]
        leverage = (z.shape[1] / units).clamp_max(1)
        growth = ((1 + leverage * distance[:, None].square()) / (1 + leverage)).sqrt()
        within = ((values - (low + high) / 2).abs() <= 0.7 * (high - low)).all(1)
        return values, torch.tensor(evidence["measured_"]["noise"].to_numpy()) * growth, units - 1, within

    def assess(self, factors: Factors) -> Assessment:
        """Measured rows that are passed here may be those of the fit, so they can only lower the verdict."""
        evidence, again, checks = self.found.evidence, list(_columns(factors.rows)), []
        table = evidence["measured_"]
        units = evidence["validation"][2].tolist() if "validation" in evidence else table["rows"].tolist()
        for j, k in enumerate(self._named):
            count, value, name = int(units[k]), table["correlation"].iloc[k], factors.names[j]
            if (
                again
                and len(again[k][1]) >= count
                and (own := correlation(factors.z[again[k][0], j], again[k][1])) < value
            ):
                count, value = len(again[k][1]), own
            margin = norm.isf(MEASURED_SIGNIFICANCE) / math.sqrt(max(count - 3, 1e-3))
            bound = math.tanh(math.atanh(min(max(value, 0), 1 - 1e-6)) - margin)
            finding = f"On {count} measured rows or groups that it was not fitted to, {name} correlates at {value:.2f}."
            advice = "Measure more rows, or more precisely. If that does not help, the columns do not hold it."
            checks.append(Check(PREDICTED, name, bound, MIN_AGREEMENT, False, finding, advice, [j]))
        claims = [Claim(IDENTIFIED, "It predicts measured rows that it was not fitted to.")] * len(checks)
        rest = Claim(UNIDENTIFIED, "It was not measured.", "Measure it on some rows, or add another signature.")
        caveats = [CAVEAT] + [_TRANSFER] * self.setting.mixing.transfers
        return Assessment(claims + [rest] * (len(factors.names) - len(claims)), checks, caveats)

    def findings(self, factors: Factors) -> list[str]:
        unnamed = [
            f"{name} names no factor: "
            + ("it is a mixture of confirmed ones" if value > 0.8 else f"they predict it at only {value:.2f}")
            + ". readings() still gives its values."
            for name, value in self.found.evidence["measured_"]["correlation"].items()
            if name not in (self.found.names or [])
        ]
        failed = self.assess(replace(factors, rows=factors.rows.having(measured=None))).warnings()
        return unnamed + failed + [_TRANSFER] * self.setting.mixing.transfers

    def curved_values(self, wide: Wide, rows: Rows) -> Tensor:
        readout, unseen, _ = calibrate(x := wide.codes * wide.scale, rows)
        values = readout(x)[:, x.shape[1] :]
        self.found = self.found.having(validation=list(validation(unseen, values, rows)))
        return values

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        """The regression fills in the unmeasured rows, and the flow's first coordinates follow it."""
        rows = codes.first_view()[fitting]
        target = self.curved_values(Wide(rows.code, torch.ones(rows.code.shape[1])), rows)
        fit_flow(flow, Rows(x=rows.code, target=target), _entropy)

    @property
    def _named(self) -> list[int]:
        """The positions, among the measured quantities, of those that name a factor."""
        return [k for k, name in enumerate(self.setting.mixing.spec.measured) if name in (self.found.names or [])]

    def _naming(self, found: Identification, named: Sequence[int]) -> Identification:
        quantities = list(self.setting.mixing.spec.measured)
        names, spare = [quantities[k] for k in named], factor_names([], self.setting.latent_dim + len(quantities))
        others = [name for name in factor_names(names, self.setting.latent_dim) + spare if name not in quantities]
        everyone = [*names, *dict.fromkeys(others)][: self.setting.latent_dim]
        return replace(found, blocks=[[j] for j in range(len(names))], names=everyone)


def averaged_ridge(codes: Tensor, values: Tensor, priors: Sequence[Tensor]) -> Tensor:
    """The weights' posterior mean, averaged over noise levels and the square roots of ``priors`` by their evidence."""
    inputs, values = (codes - codes.mean(0)).double(), (values - values.mean()).double()
    gram, moment, weights, evidence = inputs.T @ inputs, inputs.T @ values, [], []
    for root in (prior.double() for prior in priors):
        sizes, axes = torch.linalg.eigh((root.T @ gram @ root).nan_to_num())
        sizes, projected = sizes.clamp_min(0), axes.T @ root.T @ moment
        ridges = torch.logspace(-7, 1, 17).double()[:, None] * sizes.max().clamp_min(1e-30)
        left = (values @ values - (projected.square() / (sizes + ridges)).sum(1)).clamp_min(1e-12)
        evidence.append(-(len(values) - 1) / 2 * left.log() - (sizes / ridges).log1p().sum(1) / 2)
        weights.append(projected / (sizes + ridges) @ (root @ axes).T)
    return (torch.cat(evidence).softmax(0) @ torch.cat(weights)).to(codes)


def _regress(codes: Tensor, measured: Tensor, priors: Sequence[Tensor]) -> Tensor:
    """A column for each quantity, with its weights and then its bias."""
    columns = []
    for seen, values in _columns(Rows(measured=measured)):
        weight = averaged_ridge(codes[seen], values, priors)
        columns.append(torch.cat([weight, (values.mean() - codes[seen].mean(0) @ weight)[None]]))
    return torch.stack(columns, 1)


def _cross_validated(codes: Tensor, rows: Rows, priors: Sequence[Tensor]) -> Validation:
    measured = rows.get("measured")
    known = ~measured.isnan().all(1)

    def predict(seen: Tensor, inputs: Tensor) -> Tensor:
        weights = _regress(codes[known][seen], measured[known][seen], priors)
        return inputs @ weights[:-1] + weights[-1]

    unseen = cross_fit(lambda seen: predict(seen, codes[known][~seen]), measured_units(rows, codes), 10)
    return validation(measured.index_put((known,), unseen), predict(known[known], codes), rows)


def _columns(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """For each measured quantity, a mask of its rows and their standardised values."""
    for column in rows.get("measured").T if "measured" in rows.tensors else ():
        yield ~column.isnan(), column[~column.isnan()]


def _entropy(z: Tensor, target: Tensor) -> Any:
    count = target.shape[1]
    errors = (z[:, :count] - target).square().mean(0) + 1e-4
    # The volume term would trade accuracy for a smoother map, so the targets weigh far more than a likelihood says.
    return 5 * errors.log().sum() + (covariance(z[:, count:]).logdet() / 2 if count < z.shape[1] else 0)
