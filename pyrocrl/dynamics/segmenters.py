"""A candidate for regimes that last, which reads either single steps or the windows around them."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyrocrl.dynamics.em import Assignment, Priors
from pyrocrl.dynamics.fitting import Found, Plan, candidate, fitted_to
from pyrocrl.dynamics.steps import Steps, positions, visits
from pyrocrl.geometry.linear import covariance
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.windows import WindowSwitching, around

# A budget: the principal components of the windows' features. Each regime needs about as many windows.
WINDOW_DIM = 12
# A least effect: the variance of a feature under which differences do not count, which is 3% of a spread.
FEATURE_FLOOR = 1e-3
# The share of the windows, the steadiest, that are taken to lie within one stay. It was chosen on phone recordings.
_STEADY = 0.6


@dataclass(frozen=True, eq=False)
class Segmenter:
    """Regimes that were ``found`` in the ``steps`` or, with ``axes``, in the features of windows of this ``size``."""

    found: Found
    steps: Steps
    size: int = 1
    axes: Tensor | None = None

    @classmethod
    def of_steps(cls, found: Found) -> "Segmenter":
        return cls(found, found.steps)

    @classmethod
    def of_windows(cls, steps: Steps, num_regimes: int, plan: Plan, size: int) -> "Segmenter":
        """A row is a window, and they lie a third of their size apart.

        Windows that straddle a switch are alike, and would take regimes of their own. So only steady ones are fitted.
        """
        hop = max(1, size // 3)
        rows = (positions(steps.lengths) % hop == 0).nonzero()[:, 0]
        features, shares = around(steps.values, steps.observed.any(1), steps.lengths, rows, size)
        axes = torch.linalg.eigh(covariance(features)).eigenvectors[:, -WINDOW_DIM:]
        values, labels = (features @ axes).float(), None if steps.labels is None else steps.labels[rows]
        change = (values.roll(-1, 0) - values.roll(1, 0)).norm(dim=1, keepdim=True)
        seen = ((shares >= shares.median() / 2) & (change <= change.quantile(_STEADY))).expand_as(values)
        windows = Steps(values, seen, torch.zeros_like(values), -(-steps.lengths // hop), labels=labels)
        priors = Priors(plan.priors.shrinkage, FEATURE_FLOOR)
        plan = replace(plan, dim=axes.shape[1], lags=0, covariate_dim=0, resolution=0.0, priors=priors)
        return cls(candidate(windows, num_regimes, plan, None), steps, size, axes)

    def at(self, state: Assignment) -> "Segmenter":
        """The same form with other regimes."""
        self.found.problem.apply(state, prior := self.found.plan.untrained(len(state.moves)))
        return replace(self, found=replace(self.found, prior=prior, state=state))

    @cached_property
    def prior(self) -> MarkovSwitching:
        """The program that gives each step its regime."""
        if self.axes is None:
            return self.found.prior
        prior = WindowSwitching(self.found.prior.transitions, self.size, len(self.axes))
        matrix, stay = self.found.prior.chain()[0], torch.eye(self.found.num_regimes)
        prior.axes.copy_(self.axes)
        prior.logits.data.copy_((stay + (matrix - stay) / prior.hop).log())
        return prior

    @cached_property
    def weights(self) -> Tensor:
        """Each step's regime probabilities."""
        return self.found.state.weights if self.axes is None else self.steps.posterior(self.prior).smoothed

    @property
    def duration(self) -> float:
        return float(visits(self.weights.argmax(1), self.steps.lengths)[1].double().mean())

    def dynamics(self, plan: Plan) -> Found:
        """The dynamics of ``plan``, fitted within these regimes."""
        return fitted_to(self.steps, self.weights.argmax(1), self.found.num_regimes, plan)
