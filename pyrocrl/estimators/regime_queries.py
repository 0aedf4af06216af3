"""What a fitted `SwitchingDynamics` reports and answers."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import Tensor, nn

from pyrocrl.dynamics.steps import Steps
from pyrocrl.estimators.sequence_base import SequenceEstimator
from pyrocrl.geometry.chains import viterbi
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.training import evaluate
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.options import as_seed, check_choice, check_count, check_level

AFFINE_ONLY = "The state is identified only up to an affine map, which changes these edges. Do not read them causally."


class Forecast(NamedTuple):
    """The coming steps, ``(steps, ...)`` in the data's units, and the probability of each regime at each."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    regimes: np.ndarray


class RegimeQueries(SequenceEstimator):
    """The answering half of `pyrocrl.SwitchingDynamics`. Results for sequences are lists, with a row for each step."""

    _strengths: np.ndarray
    _saved = (*SequenceEstimator._saved, "_strengths")

    @property
    def transition_matrix_(self) -> np.ndarray:
        """The probability that the regime of a row is followed by the regime of a column."""
        return self._prior.chain()[0].detach().numpy()

    @property
    def expected_durations_(self) -> np.ndarray:
        """The mean number of steps in a visit to each regime."""
        leaving = (self.transition_matrix_ * (1 - np.eye(self.num_regimes_))).sum(1)
        return np.divide(1, leaving, out=np.full_like(leaving, np.inf), where=leaving > 0)

    @property
    def graphs_(self) -> list[nx.DiGraph]:
        """For each regime, which variables' pasts drive which variables, themselves included.

        Edges carry the ``lags`` at which they act and a ``strength`` without units. Under ``latent_dim`` the state is
        identified only affinely, and the edges with it: each graph then says so in ``graph.graph["caveat"]``.
        """
        names, graphs = list(self.get_feature_names_out()), []
        for strengths in self._strengths:
            graphs.append(nx.DiGraph(**({"caveat": AFFINE_ONLY} if self.latent_dim else {})))
            graphs[-1].add_nodes_from(names)
            for i, j in np.argwhere(strengths.any(0)):
                lags, strength = np.flatnonzero(strengths[:, i, j]) + 1, np.linalg.norm(strengths[:, i, j])
                graphs[-1].add_edge(names[i], names[j], lags=lags.tolist(), strength=float(strength))
        return graphs

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the variables that follow the regimes: the data's columns, or the latent state's."""
        dim = self._prior.transitions.dim
        if self.latent_dim is None and hasattr(self, "feature_names_in_"):
            return self.feature_names_in_
        return np.array([f"{'z' if self.latent_dim else 'x'}{index}" for index in range(dim)], dtype=object)

    def predict(self, sequences: Any, *, sequence: Hashable | None = None) -> list[np.ndarray]:
        """Return each sequence's most probable path of regimes, the Viterbi path."""
        states = self._states(self._load(sequences, sequence))
        return _apart(viterbi(states.evidence(self._prior), states.lengths, *self._prior.chain()), states)

    def predict_proba(
        self, sequences: Any, *, sequence: Hashable | None = None, kind: str = "smoothed"
    ) -> list[np.ndarray]:
        """Return each step's regime probabilities, given its whole sequence or, if ``kind="filtered"``, only so far."""
        check_choice("kind", kind, ("smoothed", "filtered"))
        states = self._states(self._load(sequences, sequence), look_ahead=kind == "smoothed")
        return _apart(getattr(states.posterior(self._prior), kind), states)

    def transform(self, sequences: Any, *, sequence: Hashable | None = None) -> list[np.ndarray]:
        """Return the posterior mean of the latent state. Without one, return the data with its gaps filled."""
        states = self._states(self._load(sequences, sequence))
        return _apart(states.values.double() if self.latent_dim else self._scaling.restore(states.values), states)

    def inverse_transform(self, Z: Any) -> Any:
        """Return the noise-free observations for states ``Z``, one sequence or a list, in the data's units."""
        if isinstance(Z, list | tuple) or np.ndim(Z) == 3:
            return [self.inverse_transform(np.asarray(part)) for part in Z]
        values, dim = as_matrix(Z, "Z", list(self.get_feature_names_out())), self._prior.transitions.dim
        if values.shape[1] != dim:
            raise ValueError(f"Z has {values.shape[1]} columns, but the state has {dim}. Pass one for each.")
        return self._scaling.restore(self._coder._decode(as_tensor(values))) if self.latent_dim else values

    def log_likelihood(self, sequences: Any, *, sequence: Hashable | None = None) -> float:
        """Return the total log-likelihood, in the data's units, given each sequence's first ``lags`` steps.

        Under ``latent_dim`` it is the ELBO, a lower bound, and covers those steps too.
        """
        return self._likelihood(sequences, sequence)[0]

    def score(self, sequences: Any, y: Any = None, *, sequence: Hashable | None = None) -> float:
        """Return `log_likelihood` divided by the number of steps that it covers. Higher is better."""
        total, count = self._likelihood(sequences, sequence)
        return total / max(1, count)

    @torch.no_grad()
    def forecast(
        self,
        sequences: Any,
        steps: int = 1,
        *,
        sequence: Hashable | None = None,
        level: float = 0.9,
        num_samples: int = 1000,
        random_state: int | None = 0,
    ) -> list[Forecast]:
        """Simulate each sequence onwards. The interval holds ``level`` of the draws, with the parameters as fitted."""
        check_count("steps", steps)
        check_count("num_samples", num_samples, minimum=2)
        check_level(level)
        states, prior = self._states(self._load(sequences, sequence)), self._prior
        filtered, matrix, forecasts = states.posterior(prior).filtered, self.transition_matrix_, []
        with isolated(as_seed(random_state)):
            for end in states.lengths.cumsum(0).tolist():
                last = slice(end - prior.transitions.lags, end)
                past, doubt = (part[last].flip(0).flatten() for part in (states.values, states.doubt))
                past = past + doubt.sqrt() * torch.randn(num_samples, len(past))
                paths = prior.extend(past, torch.multinomial(filtered[end - 1], num_samples, True), steps).states
                summaries, regimes = [], [filtered[end - 1].numpy()]
                for draws in map(self._emit, paths.unbind(1)):
                    summaries.append([draws.mean(0), *np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)])
                    regimes.append(regimes[-1] @ matrix)
                mean, low, high = np.swapaxes(summaries, 0, 1)
                forecasts.append(Forecast(mean, low, high, np.array(regimes[1:])))
        return forecasts

    def sample(self, n: int, *, return_regimes: bool = False, random_state: int | None = None) -> Any:
        """Draw one new sequence of ``n`` steps, and its regimes too if asked."""
        check_count("n", n)
        with isolated(as_seed(random_state)):
            paths = self._prior.draw(1, n)
            observations = self._emit(paths.states[0])
        return (observations, paths.regimes[0].numpy()) if return_regimes else observations

    def prepare(self, sequences: Any, *, sequence: Hashable | None = None) -> dict[str, Tensor]:
        """Return the keyword arguments for ``model_`` and ``guide_``. Shorter sequences end in unobserved steps."""
        data = self._load(sequences, sequence)
        parts = torch.arange(len(data.observed)).split(data.lengths.tolist())
        index = nn.utils.rnn.pad_sequence(list(parts), batch_first=True, padding_value=-1)
        batch = self._windows(data, self._codes(data), index).having(code=None).read()
        return {**batch, "observed": batch["observed"] & (index >= 0)[..., None]}

    def _emit(self, states: Tensor) -> np.ndarray:
        return self._scaling.restore(self._coder._emit(states) if self.latent_dim else states)

    def _likelihood(self, sequences: Any, sequence: Hashable | None) -> tuple[float, int]:
        data = self._load(sequences, sequence)
        codes = self._codes(data)
        if self.latent_dim:
            parts, scored = torch.arange(len(codes)).split(data.lengths.tolist()), data.observed
            with isolated():
                batches = (self._windows(data, codes, part[None]) for part in parts)
                total = sum(evaluate(self._objective(), rows, seed)["elbo"] for seed, rows in enumerate(batches))
        else:
            total, scored = (
                float(codes.posterior(self._prior).log_likelihood.sum()),
                codes.scored(self._prior.transitions.lags),
            )
        return total - self._scaling.log_volume_of(scored.sum(0).numpy()), int(scored.any(1).sum())


def _apart(rows: Tensor | np.ndarray, steps: Steps) -> list[np.ndarray]:
    return np.split(rows.numpy() if isinstance(rows, Tensor) else rows, steps.lengths.cumsum(0)[:-1].tolist())
