"""Polynomial mixing among nuisance. The signatures pick the factors' subspace in a wide code; variance does not."""

import torch
from torch import Tensor, nn

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.inference.crossfit import cross_fit
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.newton import laplace
from pyrocrl.inference.training import FitOptions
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

    def should_refine(self, fit: Fit, rows: Rows) -> bool:
        return fit.guide.refines == "all"

    def proposed(self, rows: Rows) -> Tensor | None:
        if self.directions is None or self.num_found is None or len(rows.x.shape) > 2:
            return None
        return self._values(rows) @ self.directions[:, : self.num_found]

    def screen(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor:
        def ordinary(part: Rows) -> Tensor:
            values = self._values(part)
            kept = widen(values, torch.ones(len(values), dtype=torch.bool), min(self.width, len(values) // 3))[2]
            return self._kept(values, kept).reshape(len(part), -1).all(1)

        parts = torch.arange(len(rows)).tensor_split(-(-len(rows) // start_rows(rows)))
        return torch.cat([ordinary(rows[part]) for part in parts])

    def checks(self, fit: Fit, rows: Rows, held: Tensor, signatures: Guidance) -> Examination:
        """Nuisance soaks up any lack of fit, so that cannot vouch for the subspace. Repeating the search can."""
        found = super().checks(fit, rows, held, signatures)
        rows, order = rows[found.usual], torch.randperm(int(found.usual.sum()))[:SOLVER_ROWS]
        rows = rows[order.sort().values]
        values, z = self._values(rows), fit.factors(rows)
        everyone, labelled = torch.ones(len(values), dtype=torch.bool), "env" in rows.tensors
        wide = widen(values, everyone, min(self.width, len(rows) // 5), labelled)[0].of(rows)
        count = self.latent_dim if self.num_found is None else self.num_found

        def search_again(seen: Tensor) -> Tensor:
            """The other rows' factors, as far as the directions of a search on these rows span them."""
            some = wide.select(seen)
            directions = signatures.search(some, rows[seen], self.latent_dim)
            inputs = wide.codes[~seen] @ some.leading(directions, max(count, directions.shape[1]))
            weight, bias = affine_regression(inputs.flatten(0, -2), z[~seen].flatten(0, -2))
            return inputs @ weight + bias

        if not count:
            return found
        again = cross_fit(search_again, rows)
        checks = search_repeats(z, again, signatures.names)
        if labelled and z.dim() == 2:
            checks += check_held_out_variance(z, again, rows.env, signatures.names)
        # A measured factor has its own cross-validation.
        found.checks.extend(check for check in checks if check.subject not in self.spec.measured)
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
        codes = linear_codes(work.values, self.directions, fitting, fitting)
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
        return self._encoded(fit, inputs), usable

    def _make_decoder(self) -> nn.Module:
        return NuisanceDecoder(self.latent_dim, self.spec.num_columns, self.degree, self.nuisance_dim)

    def _values(self, rows: Rows) -> Tensor:
        flat = rows.flat()
        return working_values(read(flat.x), flat.given, self.spec.scaling.counts, self.width).values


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
