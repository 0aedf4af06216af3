"""The expected change of every column under any condition."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl import budgets
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.isolation import isolated
from pyrocrl.responses.means import Means
from pyrocrl.responses.process import Condition, Process


class Posterior(NamedTuple):
    """The ``weights`` of the SCM's two terms, and the ``process`` of what they leave."""

    weights: Tensor
    process: Process


class Predictor:
    r"""Predicts :math:`y(c) = w_1 a(c) + w_2 b(c) + r(c)`, in units of each column's spread within conditions.

    :math:`a` is the sum of what the SCM predicts for each part alone, :math:`b` what it predicts for their combination
    beyond that, and :math:`r` a `Process`. The weights are generalised least squares, with a unit-information prior at
    1 and at the share of the responses that the SCM explains. Counts are modelled as the log of one more than the mean.
    """

    def __init__(self, fit: Fit, means: Means, causal: bool) -> None:
        self.fit, self.means, self.causal = fit, means, causal
        self._decoded: dict[tuple, Tensor] = {}

    def predict(
        self, queries: Sequence[Condition], contrast: Tensor | None = None, posterior: Posterior | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each query's change, or of ``contrast @`` them, on the modelled scale."""
        (weights, process), means = posterior or self.posterior, self.means
        mean, variance = process.predict(self._scaled(queries), contrast)
        mixed = torch.eye(len(queries)).double() if contrast is None else contrast
        treated = torch.tensor([bool(query) for query in queries]).double()
        if weights.any():
            terms = weights[:, None, None] * (mixed @ self._terms(queries))
            # The SCM was fitted to the same rows, so it has their sampling error, which its residuals hide. Its
            # interactions are products of estimates, so their error grows with their size.
            own = [sum(self._errors[part] for part in query) + len(query) ** 2 * means.shared for query in queries]
            errors = (mixed.square() @ torch.tensor(own).double())[:, None] * (1 + terms[1].square())
            mean, variance = mean + terms.sum(0), variance.maximum(weights[0].square() * errors)
        if not means.replicated:
            variance = variance + (mixed.square() @ treated)[:, None] * process.noise
        return mean * means.unit, variance.sqrt() * means.unit

    @property
    def repeat_error(self) -> Tensor:
        """Without replicates, the standard deviation that was learned for a measurement of each column."""
        return self.posterior.process.noise.sqrt() * self.means.unit

    def in_units(self, change: Tensor) -> Tensor:
        """From the modelled scale to a change in the data's units."""
        control, scaling = self.means.control, self.fit.spec.scaling
        if scaling.counts:
            return (control.log1p() + change).expm1().clamp_min(0) - control
        return (control + change).clamp(0, 1) - control if scaling.bounded else change

    @cached_property
    def posterior(self) -> Posterior:
        return self.conditioned(torch.arange(len(self.means.conditions)), self.causal)

    def conditioned(self, rows: Tensor, causal: bool, theta: Tensor | None = None) -> Posterior:
        """Given only the conditions at these positions, and with or without the SCM."""
        means, seen = self.means, [self.means.conditions[row] for row in rows.tolist()]

        def process(residuals: Tensor) -> Process:
            given = (means.errors[rows], means.shared, len(means.naming.parts), theta)
            return Process(self._scaled(seen), residuals.nan_to_num(), *given)

        y = self.observed[rows]
        if not causal:
            return Posterior(torch.zeros(2).double(), process(y))
        terms = self._terms(seen) * ~y.isnan()
        y = y.nan_to_num()
        explained = (1 - (y - terms.sum(0)).square().sum() / y.square().sum().clamp_min(1e-30)).clamp_min(0)
        prior = torch.stack([torch.ones_like(explained), explained])
        some, precision = process(left := y - torch.tensordot(prior, terms, 1)).precision
        stacked = torch.cat([terms, left[None]])[:, some]
        gram = torch.tensordot(stacked, precision @ stacked, ([1, 2], [1, 2]))
        weights = prior + torch.linalg.solve(
            gram[:2, :2] + (gram[2, 2] / len(some) + 1e-12) * torch.eye(2), gram[:2, 2]
        )
        weights = weights.clamp_min(0)
        return Posterior(weights, process(y - torch.tensordot(weights, terms, 1)))

    @cached_property
    def observed(self) -> Tensor:
        return self.change(self.means.control + self.means.changes, self.means.control)

    def model_mean(self, acting: Sequence[tuple[int, float]]) -> Tensor:
        """The mean row of the SCM under these labels' codes and doses, in the data's units.

        Every call draws on the same noise, so differences have little Monte Carlo error.
        """
        prior = self.fit.model.prior
        key = tuple((code, dose) for code, dose in acting if prior.kinds[code].any())
        if key not in self._decoded:
            codes, doses = zip(*key or [(0, math.inf)], strict=True)
            natural, normal, chances = self._noise
            dose = torch.tensor([doses]).float().nan_to_num(posinf=torch.nan).expand(len(normal), -1)
            table = torch.tensor([codes]).expand(len(normal), -1)
            with torch.no_grad():
                table, strength = prior.acting(table[:, 0], dose, table[:, 1:])
                if prior.efficacy is not None:
                    turns = torch.stack([chances.roll(k) for k in range(table.shape[1])], 1)
                    table = table * (turns < prior.efficacy(table))
                equations = prior.equations(table, strength)
                z = prior.scm.loc + prior.scm.scale * equations.solve(
                    prior.scm, natural.where(equations.natural, normal)
                )
            mean = self.fit.decode(z).mean(0, keepdim=True)
            self._decoded[key] = torch.from_numpy(self.fit.spec.scaling.restore(mean)[0])
        return self._decoded[key]

    def acting(self, condition: Condition) -> list[tuple[int, float]]:
        """The labels' codes and doses by which the SCM applies those of a condition's parts that it saw alone."""
        return [(self._alone[part], dose) for part, dose in condition.items() if part in self._alone]

    @cached_property
    def _alone(self) -> dict[int, int]:
        """The SCM's code of the label under which each part was given alone."""
        naming, labels = self.means.naming, self.fit.spec.labels.get("env", [])
        named = {code: parts for code, label in enumerate(labels) if len(parts := naming.split(label)) == 1}
        return {naming.parts.index(part): code for code, (part,) in named.items()}

    @cached_property
    def _errors(self) -> list[float]:
        """The sampling variance of each part's mean, from all the rows that got it alone."""
        precisions = [0.0] * len(self.means.naming.parts)
        for condition, error in zip(self.means.conditions, self.means.errors.tolist(), strict=True):
            precisions[min(condition)] += (len(condition) == 1) / error
        return [1 / each if each else 0.0 for each in precisions]

    @cached_property
    def _noise(self) -> tuple[Tensor, Tensor, Tensor]:
        """Centred noise for the factors that keep theirs and for those that get a normal, and chances to respond."""
        scm, work = self.fit.model.prior.scm, len(self.means.conditions) * self.fit.spec.decoding_work
        count = max(256, min(budgets.SOLVER_ROWS, 4 * budgets.MAX_CELLS // work))
        with isolated(), torch.no_grad():
            usual = scm.standardize(scm.draw(count))
            noise = (usual - scm.mechanisms(usual)) / scm.noise.log_scale.exp()
            normal = torch.special.ndtri((noise.argsort(0).argsort(0) + 0.5) / count)
            return noise - noise.mean(0), normal, (torch.randperm(count) + 0.5) / count

    def change(self, mean: Tensor, control: Tensor) -> Tensor:
        counts = self.fit.spec.scaling.counts
        return (mean.clamp_min(0).log1p() - control.log1p() if counts else mean - control) / self.means.unit

    def _effect(self, condition: Condition) -> Tensor:
        return self.change(self.model_mean(self.acting(condition)), self.model_mean([]))

    def _terms(self, conditions: Sequence[Condition]) -> Tensor:
        """``(2, conditions, columns)``. An interaction is shrunk by the SCM's misfit on its parts (James and Stein)."""
        terms = torch.zeros(2, len(conditions), len(self.means.unit)).double()
        for row, condition in enumerate(conditions):
            terms[0, row] = sum(self._effect({part: dose}) for part, dose in condition.items())
            if len(self.acting(condition)) > 1:
                beyond, doubt = self._effect(condition) - terms[0, row], sum(self._misfit.get(p, 0) for p in condition)
                terms[1, row] = beyond * (1 - doubt / beyond.square().mean().clamp_min(1e-30)).clamp_min(0)
        return terms

    @cached_property
    def _misfit(self) -> dict[int, Tensor]:
        """The mean squared error of the SCM, for each part alone at its highest dose."""
        alone = [(own.copy().popitem(), row) for row, own in enumerate(self.means.conditions) if len(own) == 1]
        return {
            part: (self.observed[row] - self._effect({part: dose})).square().nanmean()
            for (part, dose), row in sorted(alone)
        }

    @cached_property
    def _highest(self) -> dict[int, float]:
        """Where a part was also given in full, that counts as twice its highest dose."""
        doses = sorted(each for condition in self.means.conditions for each in condition.items())
        finite, full = {p: dose for p, dose in doses if dose < math.inf}, {p for p, dose in doses if dose == math.inf}
        return {part: dose * (1 + (part in full)) for part, dose in finite.items()}

    def _scaled(self, conditions: Sequence[Condition]) -> list[Condition]:
        return [
            {part: dose / self._highest.get(part, dose) if dose < math.inf else 1.0 for part, dose in own.items()}
            for own in conditions
        ]
