"""Two views with different columns, so that each has its own part of the encoder and of the decoder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl import budgets
from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry.linear import least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.newton import laplace
from pyrocrl.inference.training import FitOptions
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import Examination, Guidance, Mixing
from pyrocrl.mixing.codes import affine_codes
from pyrocrl.mixing.networks import assign
from pyrocrl.mixing.sizing import choose_size, span
from pyrocrl.mixing.wide import factor_analysis
from pyrocrl.mixing.wide_code import Wide, wide_width, widen
from pyrocrl.mixing.working import Working
from pyrocrl.models.decoders import NuisanceDecoder


class _View(NamedTuple):
    """A wide code, the map to it, and a basis of its part that is affine in the factors."""

    wide: Wide
    weight: Tensor
    basis: Tensor


class ViewsMixing(Mixing):
    """Canonical correlations align the views' codes. A view that a polynomial explains is unmixed first."""

    affine = True

    def sized(self, options: Mapping[str, Any], rows: Rows) -> "ViewsMixing":
        """Decide the sizes that are "auto", from each view by itself."""
        usual = {"likelihood": ("normal", "student_t"), "decoder": ("auto", "polynomial"), "init": ("geometric",)}
        for name in (*usual, "encoder", "covariates"):
            if options[name] not in usual.get(name, (None,)):
                raise ValueError(f"Views with different columns do not take this value of {name}. Leave it out.")
        with isolated(), torch.enable_grad():
            parts = self._parts(rows[rows.some(3000)])
            sizes = [choose_size(x, None, None if is_auto(options["degree"]) else options["degree"]) for x in parts]
            widths = [wide_width(x) for x in parts]
        evidence = pd.concat([size.evidence.assign(view=j) for j, size in enumerate(sizes)], ignore_index=True)
        dim, degree = options["latent_dim"], max(size.degree for size in sizes)
        dim = max(1, min(max(size.latent_dim for size in sizes), *widths)) if is_auto(dim) else int(dim)
        if dim > (most := min(len(rows) // 10, *(int((x.std(0) > 0).sum()) for x in parts))):
            raise ValueError(f"latent_dim={dim}, but the narrower view and the number of pairs allow {most}. Lower it.")
        count = max(0, max(widths) - span(dim, degree)) if is_auto(options["nuisance_dim"]) else options["nuisance_dim"]
        return replace(
            self, latent_dim=dim, degree=degree, nuisance_dim=count, width=max(dim, *widths), evidence=evidence
        )

    def holds_encoder(self, signatures: Guidance) -> bool:
        return True

    def checks(self, fit: Fit, rows: Rows, signatures: Guidance) -> Examination:
        """The views' agreement is the evidence here, and the signature tests that."""
        return Examination([], torch.ones(len(rows), dtype=torch.bool), True)

    def _prepared(self, fit: Fit, rows: Rows) -> tuple[Rows, Working | None]:
        fit.guide.refines = "none"  # the other view's columns are no gaps to be filled
        return rows.having(x=read(rows.x).nan_to_num()), None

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
        some, model, dim = rows[~held][rows[~held].some(budgets.SOLVER_ROWS)], fit.model, self.latent_dim
        parts = self._parts(some)
        views = [self._view(x, j) for j, x in enumerate(parts)]
        first, second = (view.wide.codes @ view.basis for view in views)
        left, _, right = torch.linalg.svd(first.T @ second / len(first))
        weights, coefficients, loadings, noises = [], [], [], []
        for x, view, axes in zip(parts, views, (left, right.T), strict=True):
            weights.append(view.weight @ view.wide.leading(view.basis @ axes, dim))
            features = monomials(x @ weights[-1], self.degree)
            coefficients.append(least_squares(features.double(), x.double(), ridge=1e-9).float())
            own, noise = factor_analysis(x - features @ coefficients[-1], self.nuisance_dim)
            loadings.append(own)
            noises.append(noise.clamp_min(0.01))
        assign(fit.guide.encoder.linear, torch.cat(weights), torch.zeros(dim))
        with torch.no_grad():
            model.decoder.coefficients.copy_(torch.cat(coefficients, 1))
            model.decoder.loadings.copy_(torch.cat(loadings, 1))
            model.likelihood.start_from(torch.cat(noises)[None])
            x = read(some[:128].flat().x)
            spread = laplace(model, fit.guide.guess(x, {}), x, {}, 1).scale_tril
            fit.guide.shared_spread.copy_(torch.linalg.cholesky((spread @ spread.mT).double().mean(0)))
        return self._encoded(fit, inputs), torch.ones(len(rows), dtype=torch.bool)

    def _view(self, x: Tensor, index: int) -> _View:
        everyone = torch.ones(len(x), dtype=torch.bool)
        wide, weight, _ = widen(x, everyone, max(self.latent_dim, wide_width(x[:3000])))
        assert self.evidence is not None
        size = self.evidence[self.evidence["chosen"] & (self.evidence["view"] == index)].iloc[0]
        if size["degree"] > 1 and not size["unexplained"] > EXPLAINED:
            codes = affine_codes(x, everyone, int(size["latent_dim"]), int(size["degree"])).values
            return _View(wide, weight, orthonormal(least_squares(wide.codes, codes - codes.mean(0))))
        return _View(wide, weight, torch.eye(len(wide.scale)))

    def _parts(self, rows: Rows) -> list[Tensor]:
        x = read(rows.x).nan_to_num()
        return [x[:, 0, : self.spec.split], x[:, 1, self.spec.split :]]

    def _make_decoder(self) -> nn.Module:
        return NuisanceDecoder(self.latent_dim, self.spec.num_columns, self.degree, self.nuisance_dim)
