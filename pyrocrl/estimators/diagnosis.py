"""The verdict on an estimator of factors, from the checks that all share and those of its setting."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics.agreement import restarts_agree
from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check
from pyrocrl.diagnostics.page import FACTORS_DRAWN
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Picture, Report
from pyrocrl.estimators.posterior import Examined, PosteriorQueries
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.residuals import lack_of_fit
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.mixing import checks as decoder
from pyrocrl.mixing.affine import explains
from pyrocrl.mixing.working import working_values

_MAX_ROWS = 20_000
_MIN_ROWS = 20
_NETWORK = (
    "A neural decoder can bend a factor without changing the fit, so a factor is identified at best up to a monotone "
    "map, and a block up to a smooth one."
)
_HIDDEN = "A factor that moves only one column, or less than the noise, cannot be told from noise."


class Diagnosis(PosteriorQueries):
    """Adds ``diagnose``. A setting supplies `_assess`."""

    def diagnose(self, X: Any, env: Any = None) -> Report:
        """Test the method's assumptions on rows ``X``, and say what they identify. No true factor is needed.

        ``X`` may be the training rows: the checks that overfitting could pass then use only the rows that training held
        out. Of many rows, a sample is examined.
        """
        return self._diagnose(self._examine(X, env))

    def _assess(self, rows: Rows, held: Tensor) -> Assessment:
        """Test the setting's own assumptions on rows with codes. Training never saw those masked by ``held``."""
        raise NotImplementedError

    def _pictures(self, sample: pd.DataFrame, labels: np.ndarray) -> list[Picture]:
        return []

    def _findings(self, rows: Rows) -> list[str]:
        """What the cheap checks show of the usable ``rows``, for `fit` to warn of."""
        if not self._is_polynomial or (self.max_steps == 0 and self.init == "random"):
            return []
        return Assessment([], [decoder.explains_data(self._misfit(rows), self.degree_)]).warnings()

    def _diagnose(self, data: Examined) -> Report:
        if len(data.rows) < (needed := max(_MIN_ROWS, 3 * self.latent_dim_)):
            raise ValueError(f"diagnose needs at least {needed} rows, got {len(data.rows)}. Pass more of them.")
        with isolated(), torch.enable_grad():
            data, held, basis = self._sample(data)
            rows = self._with_codes(data.rows)
            general, usual, straight = self._decoder_checks(rows, held)
            data, rows, held = data.select(usual.nonzero()[:, 0]), rows[usual], held[usual]
            if not usual.all():
                basis += f" {int((~usual).sum())} outlying rows are left out."
            found, names = self._assess(rows, held), list(self.get_feature_names_out())
            found.checks[:0] = general
            found.caveats += [_HIDDEN] + [_NETWORK] * (not straight)
            if not straight:
                self._without_affine_codes(found)
            if hasattr(self, "restart_agreement_"):
                single = {j: names[j] for j, claim in enumerate(found.claims) if claim.verdict == IDENTIFIED}
                found.checks += restarts_agree(self.restart_agreement_, single, 0.5 + 0.005 * self.n_features_in_)
            first, images = data._replace(rows=rows.first_view()), self._scaling.image_shape
            sample = pd.DataFrame(self._factors(first.rows).numpy(), data.names, names)
            return Report(
                type(self).__name__,
                found.level(straight),
                found.factor_table(names),
                found.check_table(),
                found.caveats,
                basis,
                self._pointwise(first.select(_among(held, self._rows_for(200, 250))), 100 if images else 250),
                self._predictive(first.select(rows.having(env=data.env).some(max(200, self._rows_for(4000, 2))))),
                self._top_columns(first.rows, 10),
                sample,
                getattr(self, "size_evidence_", None),
                getattr(self, "restart_agreement_", None),
                pictures=self._pictures(sample, np.fromiter(data.labels, object)[data.env.numpy()])
                + (self._image_pictures(first.rows) if images else []),
            )

    def _image_pictures(self, rows: Rows) -> list[Picture]:
        given = {"model": self, "X": self._scaling.restore(read(rows.x[:: 1 + len(rows) // 200]))}
        return [
            ("Images above their reconstructions.", "reconstructions", given),
            (
                "Each factor moved by itself.",
                "traversals",
                {**given, "factors": list(self.get_feature_names_out()[:FACTORS_DRAWN])},
            ),
        ]

    def _without_affine_codes(self, found: Assessment) -> None:
        """Weaken the claims that hold only if the codes are an affine image of the factors."""

    def _rows_for(self, count: int, copies: int) -> int:
        """``count``, or fewer if that many copies of each would be slow to decode."""
        return max(_MIN_ROWS, min(count, 10 * chunk_rows(copies * self._decoding_work)))

    def _sample(self, data: Examined) -> tuple[Examined, Tensor, str]:
        """Choose the rows to examine. Return them, a mask of those that training never saw, and that in words."""
        rows, held = data.rows, torch.ones(len(data.rows), dtype=torch.bool)
        chosen = rows.having(env=data.env).some(3000 if self._scaling.image_shape else self._rows_for(_MAX_ROWS, 1))
        known = self._fingerprint == rows.first_view().having(env=None).fingerprint()
        if known:
            held = torch.zeros_like(held).index_fill(0, torch.from_numpy(self._held_out), True)
            chosen = torch.cat([chosen, held.nonzero()[:, 0]]).unique()
        basis = f"Based on {len(chosen):,} of {len(rows):,} rows" + (
            f" of the training data, {int(held.sum()):,} of which were held out." if known else ", taken as held out."
        )
        return data.select(chosen), held[chosen], basis

    def _decoder_checks(self, rows: Rows, held: Tensor) -> tuple[list[Check], Tensor, bool]:
        """Also return a mask of the rows that are no outliers, and whether the codes are known to be affine."""
        usual = torch.ones(len(rows), dtype=torch.bool)
        if self._scaling.image_shape:
            some = rows[_among(held, 400)].flat()
            return [decoder.explains_images(read(some.x), self._decode(self._factors(some)))], usual, False
        polynomial, views = self.decoder == "polynomial", rows.x.shape[1:-1].numel()
        # A polynomial has too few coefficients to overfit, and more rows sharpen the test.
        some = rows[_among(usual if polynomial else held, self._rows_for(3000, 2) // views)].flat()
        fit = self._decoded(some)
        keep, degree = fit.usual, self.degree_ if polynomial else None
        found = lack_of_fit(fit.codes[keep], fit.signal[keep], fit.residuals[keep], self.degree_)
        checks = [decoder.explains_data(found, degree), decoder.above_noise(fit)]
        values = working_values(read(some.x), some.given, self._scaling.counts, 100).values
        if degree and checks[0].passed:
            checks += decoder.none_to_spare(values, self.latent_dim_, degree, found.share)
        straight = polynomial or (
            explains(fit.codes[keep], values[keep], self._start_degree)
            and not explains(fit.codes[keep], values[keep], 1)
        )
        return checks, usual if keep.all() else self._screen(rows), straight

    def _predictive(self, data: Examined) -> pd.DataFrame:
        """Rows are drawn from the prior under each row's label, since a row's own posterior would only copy it."""
        pair, columns = [read(data.rows.x), self._simulate(data.rows)[1]], self._column_names()
        if self._scaling.counts:
            pair = [part.log1p() for part in pair]
        every = 1 + len(columns) * len(data.labels) // 200_000
        observed, simulated = (part[:, ::every].numpy() for part in pair)
        return predictive_table(observed, simulated, data.env.numpy(), data.labels, columns[::every])


def _among(mask: Tensor, count: int) -> Tensor:
    """The positions of up to ``count`` of the masked rows, or of any rows if hardly any are masked."""
    positions = (mask if mask.sum() >= _MIN_ROWS else torch.ones_like(mask)).nonzero()[:, 0]
    return positions[torch.randperm(len(positions))[:count]].sort().values
