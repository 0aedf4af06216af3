"""How much the present regime tells of the coming steps. It ranks candidates whose likelihoods cannot be compared."""

import torch
from torch import Tensor, nn

from pyrocrl.dynamics.em import NUM_FOLDS, stretches
from pyrocrl.dynamics.segmenters import FEATURE_FLOOR, WINDOW_DIM
from pyrocrl.dynamics.steps import Steps, positions, usual_length
from pyrocrl.geometry.linear import covariance, group_means, least_squares
from pyrocrl.models.windows import around

# Budgets: the lengths of the coming windows, in steps, and how many of each are scored.
_HORIZONS, _MAX_WINDOWS = (8, 32, 128), 5000


class ForecastScore:
    """The gain in held-out log-density, in nats, of a coming window's features from knowing the regime::

        log N(features | subject's mean + probabilities @ effects) - log N(features | subject's mean)

    A regime that only says who was recorded gains nothing, and nor does one that flickers.
    """

    def __init__(self, steps: Steps) -> None:
        left = steps.lengths.repeat_interleave(steps.lengths) - positions(steps.lengths)
        self.subjects = torch.zeros_like(left) if steps.subjects is None else steps.subjects
        self.stretches, self.windows = stretches(len(steps)), []
        for size in _HORIZONS:
            rows = (left > size).nonzero()[:: 1 + len(steps) // _MAX_WINDOWS, 0]
            if len(rows) > 1 and (size == _HORIZONS[0] or 4 * size <= usual_length(steps.lengths)):
                features = around(steps.values, steps.observed.any(1), steps.lengths, rows + size, size, False)[0]
                features = self._within(features, rows)
                axes = torch.linalg.eigh(covariance(features)).eigenvectors[:, -WINDOW_DIM:]
                self.windows.append((rows, features @ axes))

    def __call__(self, probabilities: Tensor) -> Tensor:
        """A score for each stretch, from each step's regime ``probabilities``."""
        scores = torch.zeros(int(self.stretches[-1]) + 1, dtype=torch.float64)
        for rows, features in self.windows:
            regimes, folds = self._within(probabilities[rows], rows), self.stretches[rows] % NUM_FOLDS
            residuals = features.clone()
            for fold in folds.unique():
                held = folds == fold
                # A row for each regime says that it has no effect, which steadies those that are rare.
                seen = torch.cat([regimes[~held], torch.eye(regimes.shape[1])])
                effects = least_squares(seen, nn.functional.pad(features[~held], (0, 0, 0, regimes.shape[1])))
                residuals[held] -= regimes[held] @ effects
            gains = _log_density(residuals) - _log_density(features)
            scores.index_add_(0, self.stretches[rows], gains, alpha=len(scores) / len(rows) / len(self.windows))
        return scores

    def _within(self, values: Tensor, rows: Tensor) -> Tensor:
        return values - group_means(values, self.subjects[rows])[self.subjects[rows]]


def _log_density(residuals: Tensor) -> Tensor:
    spread = residuals.T @ residuals / len(residuals) + FEATURE_FLOOR * torch.eye(residuals.shape[1])
    precision = spread.inverse()
    return -((residuals @ precision * residuals).sum(1) + FEATURE_FLOOR * precision.trace() + spread.logdet()) / 2
