"""Polynomial mixing among nuisance. The signatures pick the factors' subspace in a wide code; variance does not."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.inference.backbones import Backbone
from pyrocrl.inference.crossfit import cross_fit
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.newton import laplace
from pyrocrl.inference.readout import Readout
from pyrocrl.inference.training import FitOptions, Schedule
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Examination, Guidance, start_rows
from pyrocrl.mixing.codes import linear_codes
from pyrocrl.mixing.factor_checks import check_held_out_variance, search_repeats
from pyrocrl.mixing.networks import assign, nearest_linear
from pyrocrl.mixing.polynomial import PolynomialMixing
from pyrocrl.mixing.wide_code import widen
from pyrocrl.mixing.working import Working, working_values
from pyrocrl.models.decoders import NuisanceDecoder


class WideMixing(PolynomialMixing):
    """A polynomial of the factors, plus ``nuisance_dim`` linear directions, behind a code of ``width`` components."""

    def holds_encoder(self, signatures: Guidance) -> bool:
        """Reconstruction would trade a faint factor for strong nuisance."""
        return True

    def schedule(self, row_size: int, options: FitOptions) -> Schedule:
        """SVI cannot move the factors here, so it ends once the noise changes by less than 1%."""
        return replace(super().schedule(row_size, options), tolerance=0.1 + 0.01 * row_size, num_decays=1)

    def should_refine(self, fit: Fit, rows: Rows) -> bool:
        return fit.guide.refines == "all"

    def with_searched(self, rows: Rows) -> Rows:
        if self.directions is None or len(rows.x.shape) > 2:
            return rows
        features = self._features(self._values(rows))
        return rows.having(
            proposed=None if self.num_found is None else features @ self.directions[:, : self.num_found],
            readings=None if self.measured_directions is None else features @ self.measured_directions,
        )

    def searched_again(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor | None:
        if not (count := self.latent_dim if self.num_found is None else self.num_found):
            return None
        rows, values, z = (
            rows.having(measured=None) if self.readout_dim else rows,
            self._values(rows),
            fit.factors(rows),
        )
        everyone = torch.ones(len(values), dtype=torch.bool)
        wide = widen(values, everyone, min(self.width, len(rows) // 5), "env" in rows.tensors)[0].of(rows)

        def search_again(seen: Tensor) -> Tensor:
            some = wide.select(seen)
            directions = signatures.search(some, rows[seen], self.latent_dim)
            inputs = wide.codes @ some.leading(directions, max(count, directions.shape[1]))
            weight, bias = affine_regression(inputs.flatten(0, -2), z.flatten(0, -2))
            return inputs[~seen] @ weight + bias

        return cross_fit(search_again, rows)

    def screen(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor:
        def ordinary(part: Rows) -> Tensor:
            values = self._values(part)
            kept = widen(values, torch.ones(len(values), dtype=torch.bool), min(self.width, len(values) // 3))[2]
            return self._kept(values, kept).reshape(len(part), -1).all(1)

        parts = torch.arange(len(rows)).tensor_split(-(-len(rows) // start_rows(rows)))
        return torch.cat([ordinary(rows[part]) for part in parts])

    def checks(self, fit: Fit, rows: Rows, signatures: Guidance) -> Examination:
        """Nuisance soaks up any lack of fit, so that cannot vouch for the subspace. Repeating the search can."""
        found = super().checks(fit, rows, signatures)
        rows = rows[found.usual][torch.randperm(int(found.usual.sum()))[:SOLVER_ROWS].sort().values]
        if (again := self.searched_again(fit, rows, signatures)) is not None:
            found.checks.extend(search_repeats(z := fit.factors(rows), again, signatures.names))
            if "env" in rows.tensors and z.dim() == 2:
                found.checks.extend(check_held_out_variance(z, again, rows.env, signatures.names))
        return found

    def _start(
        self,
        fit: Fit,
        rows: Rows,
        inputs: Rows,
        work: Working | None,
        held: Tensor,
        signatures: Guidance,
        options: FitOptions,
    ) -> tuple[Tensor, Tensor]:
        assert work is not None
        assert self.directions is not None
        views, model, guide = rows.x.shape[1:-1].numel(), fit.model, fit.guide
        ordinary = widen(work.values, (~held).repeat_interleave(views), self.width)[2]
        usable = self._kept(work.values, ordinary).reshape(-1, views).all(1)
        signatures.check_rows(rows[usable])
        fitting = (usable & ~held).repeat_interleave(views)
        codes = linear_codes(self._features(work.values), self.directions, fitting, fitting)
        chosen = fitting.nonzero().squeeze(1)[torch.randperm(int(fitting.sum()))[:SOLVER_ROWS]]
        x, values = read(inputs.x).flatten(0, -2)[chosen], codes.values[chosen]
        assert codes.linear is not None
        assign(guide.encoder.linear, *(nearest_linear(x, values) if guide.refines == "all" else codes.linear))
        with torch.no_grad():
            outputs, features = model.likelihood.target(work.select(chosen).outputs), monomials(values, self.degree)
            coefficients = least_squares(features.double(), outputs.double(), ridge=1e-9).float()
            loadings, noise = factor_analysis(outputs - features @ coefficients, self.nuisance_dim)
            model.decoder.coefficients.copy_(coefficients)
            model.decoder.loadings.copy_(loadings)
            model.likelihood.start_from(noise[None])
            some = rows[usable & ~held][:128].flat()
            spread = laplace(model, guide.guess(read(some.x), some.given), read(some.x), some.given, 1).scale_tril
            guide.shared_spread.copy_(torch.linalg.cholesky((spread @ spread.mT).double().mean(0)))
        found = self._encoded(fit, inputs) if guide.refines == "all" else codes.values
        return found.reshape(*rows.x.shape[:-1], -1), usable

    def _make_decoder(self) -> nn.Module:
        return NuisanceDecoder(self.latent_dim, self.spec.num_columns, self.degree, self.nuisance_dim)

    def _make_backbone(self) -> Backbone | None:
        if self.readout is None and self.readout_dim:
            return Readout(self.spec.num_columns, self.readout_dim, len(self.spec.measured))
        return deepcopy(self.readout)

    def _features(self, values: Tensor) -> Tensor:
        return values if self.readout is None else self.readout(values)

    def _values(self, rows: Rows) -> Tensor:
        return working_values(rows, self.spec.scaling.counts, self.width).values


def factor_analysis(residuals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The loadings, ``(count, columns)``, and each column's own noise, by fixed-point steps on the likelihood."""
    variance, residuals = residuals.square().mean(0), residuals[:4000]
    noise, loadings = (0.1 * variance + 1e-8).sqrt(), residuals.new_zeros(count, residuals.shape[1])
    for _ in range(15 if count else 0):
        found = principal_components(residuals / noise, count)
        loadings[: len(found.scale)] = (found.axes * (found.scale.square() - 1).clamp_min(1e-3).sqrt()).T * noise
        own = residuals.var(0, correction=0) - loadings.square().sum(0)
        noise = (own.maximum(1e-4 * variance) + 1e-8).sqrt()
    return loadings, noise if count else variance.sqrt()
