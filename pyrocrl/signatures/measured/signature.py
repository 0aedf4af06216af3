"""Factors whose values are known on a few rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy.stats import norm
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import IDENTIFIED, UNIDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import MEASURED_SIGNIFICANCE, MIN_AGREEMENT, MIN_CURVE_GAIN
from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.pretraining import fit_flow
from pyrocrl.mixing.wide_code import CLIP, Wide, widen
from pyrocrl.models.latent import Assay
from pyrocrl.signatures.base import Factors, Identification, Signature, searched_span
from pyrocrl.signatures.interventions.declared import factor_names
from pyrocrl.signatures.measured.regression import (
    NUM_FOLDS,
    Curve,
    averaged_ridge,
    cross_validated,
    fit_curve,
    linear,
    wide_priors,
)
from pyrocrl.signatures.merging import completed

_MIN_FRESH_ROWS = 20
_MIN_CURVE_ROWS = 30
CAVEAT = "A measured factor is whatever the measurement reads. An error that it shares with the columns goes unseen."


class Measured(Signature):
    """Factors that were measured, with noise, on a few rows. Passing ``measured=`` to ``fit`` adds this signature.

    Assumes nothing of the factors' law. A measured factor gets its name, sign and units from its column, and its
    direction from a regression that the unmeasured rows help to shrink. It is identified if that regression predicts
    measured rows that it did not see. The values enter the model at site ``"measured"``, with a learned noise.

    Attributes
    ----------
    measured_
        For each measured factor, the number of ``rows``, the cross-validated ``correlation`` with the measured values,
        and the ``noise`` that this leaves between the two, in its units.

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

    def declare(self) -> Identification:
        names, dim = list(self.setting.mixing.spec.measured), self.setting.latent_dim
        if len(names) > dim:
            raise ValueError(f"measured has {len(names)} columns, but latent_dim={dim}. Raise it.")
        others = [name for name in factor_names(names, dim) if name not in names]
        return Identification(None, [[j] for j in range(len(names))], [*names, *others])

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        priors = wide_priors(wide)
        directions = [
            averaged_ridge(wide.codes[seen], values, priors) for seen, values in _columns(rows) if seen.sum() > 2
        ]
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
        basis = searched_span(codes, rows)
        if basis.shape[1] < len(self.found.groups):  # the values are collinear, as fractions are
            basis = completed(basis)[:, : len(self.found.groups)]
        codes, identity, directions = codes @ basis, torch.eye(basis.shape[1]).double(), list[Tensor]()
        singles = [
            (basis.T @ fixed.directions[:, block]).double() for block in fixed.groups if fixed.directions is not None
        ]
        priors = [identity, *(torch.cat([single, 1e-3 * identity], 1) for single in singles)]
        for seen, values in _columns(rows):
            # The few codes among nuisance came from a regression already. A wild row must not decide this one.
            tame = _tame(rows)[seen] if "proposed" in rows.tensors else torch.ones_like(values, dtype=torch.bool)
            direction = averaged_ridge(codes[seen][tame], values[tame], priors)
            direction = direction + 1e-9 * identity[len(directions)].float()
            directions.append(direction / direction.norm())
        # Two measured factors may be predicted alike, and a frame needs distinct directions.
        frame = torch.stack(directions, 1)
        frame = frame + 0.02 * torch.linalg.qr(frame).Q * (torch.linalg.qr(frame).R.diagonal().abs() < 0.02)
        return replace(self.found, directions=basis @ frame).having(validated=self._validated(codes, rows, priors))

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return super().guess(codes, rows).having(validated=[0.0] * len(self.found.groups))

    def fixes(self, factors: Factors) -> list[list[int]]:
        return self.found.groups

    def observed(self, columns: list[int]) -> nn.Module:
        return Assay(columns[: len(self.setting.mixing.spec.measured)])

    def units(self, factors: Factors) -> tuple[Tensor, Tensor]:
        loc, scale = torch.full((2, self.setting.latent_dim), torch.nan)
        table, validated = {}, self.found.evidence["validated"]
        columns = zip(_columns(factors.rows), self.setting.mixing.spec.measured.items(), strict=True)
        for j, ((seen, values), (name, (centre, spread))) in enumerate(columns):
            tame = _tame(factors.rows)[seen]
            slope, bias = affine_regression(factors.z[seen][tame][:, [j]], values[tame, None])
            slope = slope.flatten().where(slope.flatten().abs() > 1e-3, 1e-3)
            loc[j], scale[j] = centre + spread * bias[0], spread * slope[0]
            noise = spread * math.sqrt(1 - min(max(validated[j], 0), 1) ** 2)
            table[name] = {"rows": int(seen.sum()), "correlation": validated[j], "noise": noise}
        self.found = self.found.having(measured_=pd.DataFrame.from_dict(table, "index").rename_axis("factor"))
        return loc, scale

    def assess(self, factors: Factors) -> Assessment:
        table, checks = self.found.evidence["measured_"], []
        fresh = list(_columns(factors.rows)) if factors.held.all() and "measured" in factors.rows.tensors else []
        for j, (count, correlation) in enumerate(zip(table["rows"], table["correlation"], strict=True)):
            if fresh and fresh[j][0].sum() >= _MIN_FRESH_ROWS:
                count, correlation = len(fresh[j][1]), _correlation(factors.z[fresh[j][0], j], fresh[j][1])
            margin = norm.isf(MEASURED_SIGNIFICANCE) / math.sqrt(max(count - 3, 1e-3))
            bound, name = (
                math.tanh(math.atanh(min(abs(correlation), 1 - 1e-6)) - margin) * (correlation > 0),
                factors.names[j],
            )
            finding = f"On {count} measured rows that it was not fitted to, {name} correlates at {correlation:.2f}."
            advice = "Measure more rows, or more precisely. If that does not help, the columns do not hold it."
            checks.append(
                Check("The measurements are predicted", name, bound, MIN_AGREEMENT, False, finding, advice, [j])
            )
        claims = [Claim(IDENTIFIED, "It predicts measured rows that it was not fitted to.")] * len(table)
        rest = Claim(UNIDENTIFIED, "It was not measured.", "Measure it on some rows, or add another signature.")
        return Assessment(claims + [rest] * (len(factors.names) - len(table)), checks, [CAVEAT])

    def findings(self, factors: Factors) -> list[str]:
        return self.assess(replace(factors, rows=factors.rows.having(measured=None))).warnings()

    def wants_curve(self, wide: Wide, rows: Rows) -> bool:
        columns, priors = list(_columns(rows)), wide_priors(wide)
        if min(len(values) for _, values in columns) < _MIN_CURVE_ROWS:
            return False
        lines = [cross_validated(linear(priors), wide.codes[seen], own, NUM_FOLDS) - own for seen, own in columns]
        straight = torch.stack([errors.square().mean() for errors in lines])
        if straight.mean() < 0.01:
            return False
        # A curve must also predict, or two failures would be compared.
        curved = _curve(wide, rows).errors
        return bool(curved.mean() < 0.5 and (curved / straight).log().mean().exp() < 1 - MIN_CURVE_GAIN)

    def curved_values(self, wide: Wide, rows: Rows) -> Tensor:
        curve = _curve(wide, rows)
        self.found = self.found.having(validated=curve.correlations)
        return curve.values

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        """Small networks fill in the unmeasured rows, and the flow's first coordinates follow them."""
        rows = codes.first_view()[fitting]
        target = self.curved_values(Wide(rows.code, torch.ones(rows.code.shape[1])), rows)
        fit_flow(flow, Rows(x=rows.code, target=target), _entropy)

    def _validated(self, codes: Tensor, rows: Rows, priors: list[Tensor]) -> list[float]:
        """Codes that were shaped by the measured rows cannot test them, so the step that shaped them is repeated."""
        if "validated" in self.found.evidence:
            return self.found.evidence["validated"]
        if width := self.setting.mixing.width:
            wide = widen(read(rows.x).nan_to_num(), torch.ones(len(rows), dtype=torch.bool), width)[0]
            codes, priors = wide.codes, wide_priors(wide)
        return [
            _correlation(cross_validated(linear(priors), codes[seen], values), values)
            for seen, values in _columns(rows)
        ]


def _columns(rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
    """For each measured factor, a mask of its rows and their standardised values."""
    for column in rows.get("measured").T if "measured" in rows.tensors else ():
        yield ~column.isnan(), column[~column.isnan()]


def _curve(wide: Wide, rows: Rows) -> Curve:
    return fit_curve(wide.codes * wide.scale / wide.scale[0], rows.get("measured"))


def _tame(rows: Rows) -> Tensor:
    """Mask the rows that lie within the range of a wide code, unless that is a minority."""
    within = rows.mapped(lambda part: read(part.x).nan_to_num().abs().flatten(1).amax(1)) <= CLIP
    return within if within.float().mean() > 0.8 else torch.ones_like(within)


def _correlation(first: Tensor, second: Tensor) -> float:
    return float(torch.stack([first, second]).corrcoef()[0, 1].nan_to_num())


def _entropy(z: Tensor, target: Tensor) -> Any:
    count = target.shape[1]
    errors = (z[:, :count] - target).square().mean(0) + 1e-4
    # The volume term would trade accuracy for a smoother map, so the targets weigh far more than a likelihood says.
    return 5 * errors.log().sum() + (covariance(z[:, count:]).logdet() / 2 if count < z.shape[1] else 0)
