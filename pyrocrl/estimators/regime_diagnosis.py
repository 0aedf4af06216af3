"""The posterior of a fitted `SwitchingDynamics`, and the verdict on it. A row is a step, counted over all sequences."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.checks import BLOCK, Assessment, Check, Claim
from pyrocrl.diagnostics.effects import column_effects, regime_effects
from pyrocrl.diagnostics.predictive import predictive_table
from pyrocrl.diagnostics.report import Report
from pyrocrl.dynamics.checks import DISTINCT, assess_regimes
from pyrocrl.dynamics.steps import Steps, positions, windows
from pyrocrl.estimators.regime_queries import RegimeQueries
from pyrocrl.estimators.sequence_base import Loaded
from pyrocrl.geometry.chains import draw_paths
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.importance import MIN_DRAWS, log_mean_weight, pareto_k
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.residuals import lack_of_fit
from pyrocrl.io.options import as_seed, check_count
from pyrocrl.io.stored import chunk_rows, read
from pyrocrl.mixing import checks as decoder
from pyrocrl.models.transitions import lagged

_MAX_STEPS = 30_000
_MAX_STEPS_AT_FIT = 20_000
_PRIOR_STEPS = 500


class RegimeDiagnosis(RegimeQueries):
    """Adds ``to_arviz``, ``pointwise``, ``top_columns`` and ``diagnose``."""

    @torch.no_grad()
    def to_arviz(
        self,
        sequences: Any,
        *,
        sequence: Hashable | None = None,
        num_draws: int | None = None,
        random_state: int | None = 0,
    ) -> Any:
        """As for the other estimators, with whole paths of regimes in ``posterior["regime"]``.

        Without a latent state ``z`` holds those paths as indicators, and the posterior predictive is one step ahead
        from the real past. The prior is a new sequence, of up to 500 steps.
        """
        data, prior, scaling = self._load(sequences, sequence), self._prior, self._scaling
        states, names = self._states(data), self._factor_names()
        num_draws = export.posterior_draws(num_draws, len(states), len(names), self._decoding_work)
        count, kept = export.predictive_plan(num_draws, len(states), self.n_features_in_)
        with isolated(as_seed(random_state)):
            paths = draw_paths(states.posterior(prior).filtered, states.lengths, prior.chain()[0], num_draws)
            new = prior.draw(min(num_draws, export.PRIOR_DRAWS), min(_PRIOR_STEPS, len(states)))
            if self.latent_dim:
                z = self.model_.frame(torch.cat([law.sample((num_draws,)) for law in self._code_dists(data)], 1))
                likelihood, prior_z = self._emission(data, torch.arange(len(states)), z), new.states
                after = np.stack([self._emit(draw[kept]).astype(np.float32) for draw in z[:count]])
            else:
                z, prior_z = (torch.eye(len(names))[regimes] for regimes in (paths, new.regimes))
                likelihood = (states.evidence(prior) - self._log_volumes(states)[:, None]).T.gather(0, paths)
                after = np.stack(
                    [self._emit(self._ahead(states, path, kept)).astype(np.float32) for path in paths[:count]]
                )
        cells, columns = export.cell_axes(scaling.image_shape, self._column_names())
        every = {"row": np.arange(len(states)), "factor": np.array(names, object)}
        thinned, ids = {**every, **columns, "row": kept}, export.storable(data.names).repeat(states.lengths.numpy())

        def latents(z: Tensor, regimes: Tensor) -> dict[str, export.Variable]:
            return {"z": (["draw", "row", "factor"], z.numpy()), "regime": (["draw", "row"], regimes.int().numpy())}

        steps = positions(states.lengths).numpy()
        observed = scaling.restore(self._cells(data, torch.from_numpy(kept)), clip=False)
        return export.container(
            {
                "posterior": (latents(z, paths), every),
                "log_likelihood": ({"x": (["draw", "row"], likelihood.float().numpy())}, every),
                "posterior_predictive": ({"x": (["draw", "row", *cells], after)}, thinned),
                "prior": (latents(prior_z, new.regimes), {"factor": every["factor"]}),
                "observed_data": ({"x": (["row", *cells], observed)}, thinned),
                "constant_data": ({"sequence": (["row"], ids), "step": (["row"], steps)}, every),
            }
        )

    def pointwise(
        self, sequences: Any, *, sequence: Hashable | None = None, num_draws: int = 500, random_state: int | None = 0
    ) -> pd.DataFrame:
        """Tabulate the ``log_likelihood`` of each step that has a past, given that past, in the data's units.

        Without a latent state it is exact, and ``pareto_k`` is NaN. With one, the step's state is importance-sampled
        and the earlier states are held at their posterior means.
        """
        check_count("num_draws", num_draws, MIN_DRAWS)
        data = self._load(sequences, sequence)
        with isolated(as_seed(random_state)):
            return self._pointwise(data, self._states(data), None, num_draws)

    def top_columns(self, sequences: Any, top: int = 10, *, sequence: Hashable | None = None) -> pd.DataFrame:
        """Tabulate the columns that each latent variable moves most or, if none, in which each regime stands out."""
        check_count("top", top)
        with isolated():
            return self._top_columns(self._states(self._load(sequences, sequence)), top)

    @torch.no_grad()
    def diagnose(self, sequences: Any, *, sequence: Hashable | None = None) -> Report:
        """Test that the regimes are used, distinct and Markov. The report's ``factors`` lists regimes, then any state.

        The level is ``"factors"`` if the regimes are identified, or ``"affine"`` if they and a latent state are.
        """
        whole, prior = self._load(sequences, sequence), self._prior
        data = whole.first(_MAX_STEPS // (10 if self._scaling.image_shape else 1), prior.transitions.lags)
        states, regimes = self._states(data), self._regime_names()
        with isolated():
            found, names = assess_regimes(prior, states, regimes), regimes
            sound = all(check.passed for check in found.checks)
            if self.latent_dim:
                names = regimes + self._factor_names()
                found.checks[:0] = self._decoder_checks(data, states)
                finding = "The state is identified through the regimes, which are not."
                state = range(len(regimes), len(names))
                found.checks.append(
                    Check("The regimes are identified", "the state", sound, 0.5, False, finding, "", state)
                )
                found.claims += [Claim(BLOCK, "Distinct regimes fix the state up to an affine map.")] * self.latent_dim
            posterior = states.posterior(prior)
            sample, path = pd.DataFrame(posterior.smoothed.numpy(), columns=regimes), posterior.smoothed.argmax(1)
            usable = (positions(states.lengths) >= prior.transitions.lags).nonzero()[:, 0]
            some = usable[torch.randperm(len(usable))[: 2 * chunk_rows(self.n_features_in_)]]
            simulated = self._ahead(states, torch.multinomial(posterior.smoothed, 1)[:, 0], some.numpy())
            simulated = self._coder._emit(simulated) if self.latent_dim else simulated
            pair = self._cells(data, some).numpy(), simulated.numpy()
            first = {"probabilities": sample.iloc[: min(1000, int(states.lengths[0]))]}
            return Report(
                type(self).__name__,
                "none"
                if not all(check.passed for check in found.checks)
                else "affine"
                if self.latent_dim
                else "factors",
                found.factor_table(names),
                found.check_table(),
                found.caveats,
                f"Based on {len(states):,} of {len(whole.observed):,} steps, with an allowance for overfitting.",
                self._pointwise(data, states, 200, 100 if self._scaling.image_shape else 250),
                predictive_table(*pair, path[some].numpy(), regimes, self._column_names()),
                self._top_columns(states, 10),
                sample,
                self.num_regimes_evidence_.reset_index() if hasattr(self, "num_regimes_evidence_") else None,
                noun="regime",
                pictures=[("The regimes at the start of the first sequence.", "regime_probabilities", first)],
            )

    def _findings(self, states: Steps) -> list[str]:
        """What `fit` warns of: regimes with the same dynamics."""
        if len(states) > _MAX_STEPS_AT_FIT:
            index = windows(states.lengths, 200, self._prior.transitions.lags)
            states = states.select(index[:: -(-index.numel() // _MAX_STEPS_AT_FIT)])
        found = assess_regimes(self._prior, states, self._regime_names())
        return Assessment([], [check for check in found.checks if check.assumption == DISTINCT]).warnings()

    def _regime_names(self) -> list[str]:
        return [f"regime {k}" for k in range(self.num_regimes_)]

    def _factor_names(self) -> list[str]:
        return list(self.get_feature_names_out()) if self.latent_dim else self._regime_names()

    def _cells(self, data: Loaded, rows: Tensor) -> Tensor:
        return read(data.x[rows]).masked_fill(~data.observed[rows], torch.nan)

    def _log_volumes(self, states: Steps) -> Tensor:
        return self._scaling.log_volumes(
            states.values.masked_fill(~states.scored(self._prior.transitions.lags), torch.nan)
        )

    def _ahead(self, states: Steps, path: Tensor, rows: np.ndarray) -> Tensor:
        """Draw some steps anew from their real past, in the regimes of ``path``. A step without a past stays."""
        transitions, regime = self._prior.transitions, path[rows]
        noise = torch.randn(len(rows), transitions.dim) @ transitions.scale_tril.mT
        drawn = (transitions(lagged(states.values, transitions.lags)[rows]) + noise)[regime, torch.arange(len(rows))]
        return torch.where((positions(states.lengths)[rows] >= transitions.lags)[:, None], drawn, states.values[rows])

    def _emission(self, data: Loaded, rows: Tensor, z: Tensor) -> Tensor:
        """The log-density, in the data's units, of some steps given draws ``z`` of their states."""
        model, size, parts = self._coder.model_, chunk_rows(len(z) * self.n_features_in_), []
        for some, part in zip(rows.split(size), z.split(size, 1), strict=True):
            x = self._cells(data, some)
            parts.append(model.x_dist(part, x).log_prob(x) - self._scaling.log_volumes(x))
        return torch.cat(parts, 1)

    @torch.no_grad()
    def _pointwise(self, data: Loaded, states: Steps, count: int | None, num_draws: int) -> pd.DataFrame:
        prior, place = self._prior, positions(states.lengths)
        (matrix, law), lags = prior.chain(), prior.transitions.lags
        expected = torch.where(place[:, None] == 0, law, states.posterior(prior).filtered.roll(1, 0) @ matrix).log()
        rows = ((place >= lags) & data.observed.any(1)).nonzero()[:, 0]
        if count is not None:
            count = min(count, 20 + 10 * chunk_rows(num_draws * self._decoding_work))
            rows = rows[torch.randperm(len(rows))[:count]].sort().values
        if not self.latent_dim:
            likelihood = (expected + states.evidence(prior)).logsumexp(1) - self._log_volumes(states)
            return pd.DataFrame({"log_likelihood": likelihood[rows], "pareto_k": np.nan}, rows.numpy())
        laws, past, tables = self._code_dists(data), lagged(states.values, lags), []
        mean, scale = (torch.cat([getattr(each, name) for each in laws]) for name in ("mean", "scale_tril"))
        for some in rows.split(1 + 2**15 // num_draws):
            guide = self.model_.frame.push(torch.distributions.MultivariateNormal(mean[some], scale_tril=scale[some]))
            z = guide.sample((num_draws,))
            moves = prior.transitions.log_prob(past[some].repeat(num_draws, 1), z.flatten(0, 1))
            weights = (expected[some] + moves.unflatten(0, z.shape[:2])).logsumexp(2) - guide.log_prob(z)
            weights = weights + self._emission(data, some, z)
            tables.append(pd.DataFrame({"log_likelihood": log_mean_weight(weights), "pareto_k": pareto_k(weights)}))
        return pd.concat(tables).set_axis(rows.numpy())

    @torch.no_grad()
    def _top_columns(self, states: Steps, top: int) -> pd.DataFrame:
        names, columns = self._factor_names(), self._column_names()
        if self.latent_dim:
            spread = torch.from_numpy(self._scaling.spread > 0).float()
            table = column_effects(self._coder.model_.decode, states.values, spread, names, columns)
        else:
            table = regime_effects(states.values, states.posterior(self._prior).smoothed.float(), names, columns)
        return table.groupby("factor", sort=False).head(top).reset_index(drop=True)

    def _decoder_checks(self, data: Loaded, states: Steps) -> list[Check]:
        present, coder = data.observed.any(1).nonzero()[:, 0], self._coder
        rows = present[torch.randperm(len(present))[: 400 if self._scaling.image_shape else 3000]]
        x = self._cells(data, rows)
        if self._scaling.image_shape:
            return [decoder.explains_images(x, coder._decode(states.values[rows]))]
        fit = coder._decoded(Rows(x=x, code=self.model_.frame.inverse(states.values[rows])))
        found = lack_of_fit(fit.codes[fit.usual], fit.signal[fit.usual], fit.residuals[fit.usual], coder.degree_)
        return [
            decoder.explains_data(found, coder.degree_ if coder.decoder == "polynomial" else None),
            decoder.above_noise(fit),
        ]
