"""Which labels differ from the control at all, against a null made of the control's own rows."""

import torch
from scipy.stats import f, false_discovery_control
from torch import Tensor

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.geometry.linear import group_means
from pyrocrl.inference.dependence import (
    DesignEffects,
    by_unit,
    design_effects,
    residuals,
    second_moment_effect,
    slow_axes,
)
from pyrocrl.io.labels import MIN_LABEL_ROWS
from pyrocrl.io.rows import Rows
from pyrocrl.signatures.interventions.switches import at_switches

# The level of false discoveries among the labels that get a target.
FALSE_DISCOVERY_RATE = 0.05
# Budgets: the labels that are drawn for each size, and the directions whose spreads are compared.
_NUM_SHUFFLES, _MAX_DIRECTIONS = 200, 24


@torch.no_grad()
def false_discovery_rates(values: Tensor, rows: Rows, num_labels: int) -> Tensor:
    """Each label's q-value (Benjamini and Hochberg, 1995) for a mean or covariance of ``values`` unlike label 0's.

    The two statistics are squared distances from the control, over their design effects. Their law under the null is
    that of labels of the same size drawn from the control, so skew and heavy tails do not pass for an effect. Of
    dependent rows, the covariances compared are those of the steps between neighbours, which share no well or drift.
    """
    pins, switches, tests = _pin_chances(values, rows.env), at_switches(values, rows.env, num_labels), 2
    rows = rows.having(x=values.double() @ slow_axes(values, rows))
    means = _clipped(rows.get("x"), rows.env)
    chances, rows = _chances(means, rows.env, _design(means, rows)), rows[by_unit(rows)]
    env = rows.env
    left, kept = residuals(rows.get("x")[:, :_MAX_DIRECTIONS], env), torch.ones(len(env), dtype=torch.bool)
    if design_effects(left, rows).squared.max() > 1.1:
        chances, tests = chances.minimum(pins), 3
        left, kept = left - left.roll(1, 0), (env == env.roll(1)) & (torch.arange(len(env)) % 2 == 1)
    kept &= (env.bincount(kept.double()) >= MIN_LABEL_ROWS)[env]
    if kept[env == 0].any():
        left, rows = _clipped(left[kept] / left[kept].std(0).clamp_min(1e-12), env[kept]), rows[kept]
        first, second = torch.triu_indices(left.shape[1], left.shape[1])
        effects = second_moment_effect(left, rows)[:, None]
        spreads = _chances(left[:, first] * left[:, second], rows.env, DesignEffects(effects, effects, torch.inf))
        chances[rows.env] = chances[rows.env].minimum(spreads[rows.env])
    if switches is not None:
        chances, tests = chances.minimum(switches.chances), tests + 1
    present, rates = env.unique()[1:], torch.ones(num_labels)
    rates[present] = torch.as_tensor(false_discovery_control((tests * chances[present]).clamp_max(1)))
    return rates


def _design(values: Tensor, rows: Rows) -> DesignEffects:
    """Large labels may be only a few wells or slow swings each, of which the label's own mean uses one up.

    Fitting the window and the axes uses up two more. Among so few, some direction shows no dependence by chance, so
    none gets less than the median.
    """
    design = design_effects(values, rows, compared=True)
    if "unit" in rows.tensors or rows.env.bincount().median() < 3 * MIN_LABEL_ROWS:
        return design
    if (freedom := max(2.0, design.freedom - len(design.effects) - 2)) > 4 * values.shape[1]:
        return design._replace(freedom=freedom)
    return design._replace(effects=design.effects.maximum(design.effects.median(1, True).values), freedom=freedom)


def _pin_chances(values: Tensor, env: Tensor) -> Tensor:
    """The chance that a label holds some column as still as it does, if that only wanders as a random walk would.

    A walk's variance grows with its length, and is as certain as that of about six independent rows.
    """
    counts, variances = env.bincount(), group_means(residuals(values, env).square(), env)
    ratios = (variances / variances[0].clamp_min(1e-12)).amin(1) / (counts / counts[0]).clamp(1e-12, 1)
    return (values.shape[1] * torch.as_tensor(f.cdf(ratios, 6, 6))).float().where(counts >= MIN_LABEL_ROWS, 1)


def _clipped(values: Tensor, env: Tensor) -> Tensor:
    """Draw in the rows that lie far beyond nearly all of the control's."""
    values = values - values[env == 0].median(0).values
    radius = values.norm(dim=1, keepdim=True)
    return (values * (1.5 * radius[env == 0].quantile(0.9) / radius.clamp_min(1e-12)).clamp_max(1)).float()


def _chances(features: Tensor, env: Tensor, design: DesignEffects) -> Tensor:
    """Each label's p-value, from an F law with the mean and variance that the statistic has under shuffled labels."""
    counts, means = env.bincount().clamp_min(1)[:, None], group_means(features, env)
    # The spread within a label lacks the part that its dependent rows have in common.
    errors = design.effects / (counts - design.effects + 1).maximum(counts / 10)
    statistic = ((means - means[0]).square() / (errors + errors[0])).sum(1)
    control = (features[env == 0] - means[0])[torch.randperm(int(counts[0]))[:FEW_ROWS]]
    scale = control.var(0).sum()
    if min(design.freedom, len(control)) < 100:  # too few units for the control alone to show their spread
        scale = scale.maximum((features - means[env]).var(0).sum())
    sizes, chances = (2 ** counts[:, 0].log2().floor()).clamp_max(len(control) // 2), torch.ones(len(counts))
    for size in sizes.unique().long().tolist():
        drawn = torch.zeros(_NUM_SHUFFLES, len(control))
        null = (drawn.scatter_(1, torch.rand_like(drawn).topk(size, 1).indices, 1) @ control).square().sum(1)
        terms = min(float(2 * null.mean() ** 2 / null.var().clamp_min(1e-30)), features.shape[1]) or 1.0
        ratios, freedom = statistic[sizes == size] / scale.clamp_min(1e-30), terms * (len(control) - 1)
        chances[sizes == size] = torch.as_tensor(f.sf(ratios, terms, min(design.freedom, freedom))).float()
    return chances
