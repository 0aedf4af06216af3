"""The posterior of an estimator of factors: its draws for ArviZ, its quality in each row, and what its factors mean."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.effects import column_effects
from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.importance import MIN_DRAWS, draw, log_mean_weight, pareto_k
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.labels import code_labels, labels_in, ordered, read_labels
from pyrocrl.io.matrices import row_names, without_columns
from pyrocrl.io.options import as_seed, check_count
from pyrocrl.io.stored import read


class Examined(NamedTuple):
    """Rows with their ``names``, and each one's position ``env`` among the ``labels``, which is 0 if there are none."""

    rows: Rows
    names: pd.Index
    env: Tensor
    labels: list[Hashable]

    def select(self, positions: Tensor) -> "Examined":
        return Examined(self.rows[positions], self.names[positions.numpy()], self.env[positions], self.labels)


class PosteriorQueries(LatentEstimator):
    """Adds what is read off the guide's draws."""

    def to_arviz(self, X: Any, env: Any = None, *, num_draws: int | None = None, random_state: int | None = 0) -> Any:
        """Return the installed ArviZ's container, with one chain of independent draws from the guide.

        ``posterior["z"]`` has the dimensions (chain, draw, row, factor), and ``log_likelihood["x"]`` is in the data's
        units and free of penalties. ``num_draws`` is 200 by default, or down to 10 for large data. The
        other groups hold whole observations, so they keep only the draws and the evenly spaced rows that fit in 100 MB.
        """
        return export.container(self._groups(self._examine(X, env), num_draws, random_state))

    def pointwise(self, X: Any, env: Any = None, *, num_draws: int = 500, random_state: int | None = 0) -> pd.DataFrame:
        """Tabulate each row's importance-sampled ``log_likelihood``, in the data's units, and its ``pareto_k``."""
        check_count("num_draws", num_draws, MIN_DRAWS)
        with isolated(as_seed(random_state)):
            return self._pointwise(self._examine(X, env), num_draws)

    def top_columns(self, X: Any, top: int = 10) -> pd.DataFrame:
        """Tabulate the ``top`` columns that each factor moves most, over rows like ``X``.

        ``effect`` is the standard deviation that the factor causes in the column, over the column's own, and ``slope``
        is the straight part of that, with its sign. Counts are compared as log-rates, with their noise.
        """
        check_count("top", top)
        rows = self._standardize(X)
        with isolated():
            return self._top_columns(self._with_codes(rows[rows.some(1000)]), top)

    def _examine(self, X: Any, env: Any) -> Examined:
        """Here labels only group the rows. An estimator whose prior takes them puts them among the rows too."""
        rows = self._standardize(without_columns(X, [env] if isinstance(env, str) else []))
        if env is None:
            return Examined(rows, row_names(X, len(rows)), torch.zeros(len(rows), dtype=torch.long), ["all"])
        labels = ordered(read_labels(labels_in(X, env), len(rows))[1])
        return Examined(rows, row_names(X, len(rows)), code_labels(labels_in(X, env), len(rows), labels), labels)

    def _pointwise(self, data: Examined, num_draws: int) -> pd.DataFrame:
        tables = []
        for part in data.rows.chunks(copies=1 + num_draws * self.latent_dim_ // self.n_features_in_):
            weights = draw(self.model_, self.guide_, part, num_draws).log_weights.nan_to_num(-1e30, 1e30, -1e30)
            likelihood = log_mean_weight(weights) - self._scaling.log_volumes(read(part.x))
            tables.append(pd.DataFrame({"log_likelihood": likelihood, "pareto_k": pareto_k(weights)}))
        return pd.concat(tables).set_axis(data.names)

    @torch.no_grad()
    def _top_columns(self, rows: Rows, top: int) -> pd.DataFrame:
        model, z = self.model_, self._factors(rows).flatten(0, -2)
        decode, spread = model.decode, torch.from_numpy(self._scaling.spread > 0).float()
        if self._scaling.counts:  # a rare column's log-rate swings most, and is seen least

            def decode(z: Tensor) -> Tensor:
                return model.output(model.frame.inverse(z))

            logs = decode(z)
            spread = (logs.var(0, correction=0) + 1 / model.likelihood.slopes(logs, logs)[1].median(0).values).sqrt()
        if self._scaling.bounded and not self._scaling.image_shape:
            spread = read(rows.x).flatten(0, -2).nan_to_num().std(0)
        names = list(self.get_feature_names_out())
        table = column_effects(decode, z, spread, names, self._column_names())
        return table.groupby("factor", sort=False).head(top).reset_index(drop=True)

    @torch.no_grad()
    def _simulate(self, rows: Rows, z: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Draw factors for the rows from the prior, unless they are given, and then a standardised row from each."""
        if z is None:
            z = self.model_.prior(rows.env if "env" in rows.tensors else None).expand((len(rows),)).sample()
        drawn = rows.having(code=z).mapped(
            lambda part: self.model_.x_dist(part.code, read(part.x), **part.given).sample()
        )
        return z, drawn

    def _groups(self, data: Examined, num_draws: int | None, random_state: int | None) -> export.Groups:
        rows, dim, scaling = data.rows, self.latent_dim_, self._scaling
        num_draws = export.posterior_draws(num_draws, len(rows), dim, self._decoding_work)
        count, kept = export.predictive_plan(num_draws, len(rows), self.n_features_in_)
        z, likelihood = np.empty((num_draws, len(rows), dim), np.float32), np.empty((num_draws, len(rows)), np.float32)
        some, start = Rows(**rows[torch.from_numpy(kept)].read()), 0
        shape = scaling.image_shape or (self.n_features_in_,)
        prior_z = np.empty((min(count, export.PRIOR_DRAWS), len(kept), dim), np.float32)
        after, before = (np.empty((size, len(kept), *shape), np.float32) for size in (count, len(prior_z)))
        with isolated(as_seed(random_state)):
            for part in rows.chunks(copies=1 + num_draws * dim // self.n_features_in_):
                draws, span = draw(self.model_, self.guide_, part, num_draws), slice(start, start + len(part))
                z[:, span], likelihood[:, span] = draws.z, draws.log_likelihood - scaling.log_volumes(read(part.x))
                start += len(part)
            for index in range(count):
                after[index] = scaling.restore(self._simulate(some, torch.from_numpy(z[index, kept]))[1])
            for index in range(len(prior_z)):
                prior_z[index], drawn = self._simulate(some)
                before[index] = scaling.restore(drawn)
        cells, columns = export.cell_axes(scaling.image_shape, self._column_names())
        every = {"row": export.storable(data.names), "factor": self.get_feature_names_out()}
        thinned = {**every, **columns, "row": every["row"][kept]}
        groups: export.Groups = {
            "posterior": ({"z": (["draw", "row", "factor"], z)}, every),
            "log_likelihood": ({"x": (["draw", "row"], likelihood)}, every),
            "posterior_predictive": ({"x": (["draw", "row", *cells], after)}, thinned),
            "prior": ({"z": (["draw", "row", "factor"], prior_z)}, thinned),
            "prior_predictive": ({"x": (["draw", "row", *cells], before)}, thinned),
            "observed_data": ({"x": (["row", *cells], scaling.restore(read(some.x), clip=False))}, thinned),
        }
        if data.labels != ["all"]:
            groups["constant_data"] = ({"env": (["row"], export.storable(data.labels)[data.env.numpy()])}, every)
        return groups
