"""The directions of a wide code that experiments pin, change or shift."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.diagnostics.tolerances import MAX_BLUR, MAX_PINNED, MIN_LABELS_WORTH
from pyrocrl.geometry.linear import covariance, group_means, inverse_root, least_squares
from pyrocrl.geometry.subspaces import complement, completed, orthonormal
from pyrocrl.mixing.wide_code import Wide, curves_of, independent_columns
from pyrocrl.signatures.interventions.levels import level_directions, winsorised
from pyrocrl.signatures.searches import differing_directions, imagined_noise, white_moments

# The share of what a line of other factors leaves of a new one, that their curves must leave too.
_NO_CURVE = 0.4
_NUM_FLIPS = 10
# The imagined noise on a label's pinned directions, over the variance of the one that is read most easily.
_LEAN = 1.0
# The least shift, in the control's standard deviations, that tells a pinned factor from its curves.
_MIN_SHIFT = 0.25
# The share of the rows at each end of a direction that may be wild.
_WILD = 0.05


def experiment_directions(wide: Wide, env: Tensor, count: int) -> Tensor:
    """Up to ``count`` directions, by the strength of their evidence. Label 0 is the control."""
    env = env.unique(return_inverse=True)[1]
    found, pinning = _pinned_factors(wide, env)
    # What else a pinning label shifts is a curve of its factor, or an effect that its many rows will show below.
    rest = ~pinning[env]
    found = torch.cat([found, _shifted(wide.select(rest), env[rest].unique(return_inverse=True)[1], found)], 1)
    # A label with fewer rows than the code is wide shows its mean, but hardly its covariance.
    large = env.bincount() >= len(wide.scale)
    large[0] = True
    if large[1:].any():
        changed = differing_directions(wide.select(large[env]), env[large[env]], count, True, found)[0]
        codes = wide.codes[:: 1 + len(env) // FEW_ROWS]
        new = [not _is_curve(codes @ each, codes @ found) for each in changed.T[:, :, None]]
        found = torch.cat([found, changed[:, new]], 1)
    return found[:, :count] if found.shape[1] or large.all() else differing_directions(wide, env, count, True)[0]


def _pinned_factors(wide: Wide, env: Tensor) -> tuple[Tensor, Tensor]:
    """The factors that experiments hold still, without their curves, and a mask of those experiments."""
    (found, paired), pins, every = level_directions(wide, env), _pinned(wide, env), 1 + len(env) // FEW_ROWS
    found, pinning, sample = independent_columns(found, 0.02), paired.clone(), (wide.codes[::every], env[::every])
    # Every label's likeliest factor goes first, so that products of two factors are known for what they are.
    for label, directions in pins:
        if not paired[label]:
            found, pinning[label] = _beyond_curves(found, directions[:, :1], *sample, label)[0], True
    for label, directions in pins:
        more, curved = _beyond_curves(found, directions, *sample, label)
        # Whatever a label pins among curves of its factor is most likely a further curve.
        found = found if curved else more
    return found, pinning


def _pinned(wide: Wide, env: Tensor) -> list[tuple[int, Tensor]]:
    """The labels that hold directions far stiller than their few rows could by chance, the stillest first."""
    counts, means, covariances, whitener = white_moments(wide, env, True)
    ratios, axes = torch.linalg.eigh(covariances)
    limits = 0.4 * MAX_PINNED * (1 - (len(whitener) / counts).sqrt()).clamp_min(0).square()
    margins, control, found = ratios / limits[:, None].clamp_min(1e-12), wide.codes[env == 0], []
    for label in margins[:, 0].argsort().tolist():
        if (still := margins[label] < 1).any():
            directions = (whitener @ axes[label][:, still]).float()
            # A few wild rows of the control make any label look still beside it.
            sound = margins[label, still] < winsorised((control @ directions).T, _WILD)[1]
            shift = means[label] @ axes[label][:, still][:, sound]
            # A label that moves its factor does not move the factor's products with others, which it pins too.
            moved = means[label].square().sum() - len(whitener) * (1 / counts[label] + 1 / counts[0]) > 1
            if sound.any() and (shift.norm() >= _MIN_SHIFT or not moved):
                found.append((label, _factor_first(directions[:, sound], shift.float(), wide.scale)))
    return found


def _factor_first(directions: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    """Turn pinned ``directions``, which are white in the control, so that the likeliest factor leads.

    A product of the factor with anything else is pinned but not shifted, and a curve of it leans on smaller components.
    """
    costs, axes = torch.linalg.eigh(directions.T / scale.square() @ directions)
    first = normalize(shift @ axes / (1 + _LEAN * costs / costs[0]), dim=0)[:, None]
    if shift.norm() < _MIN_SHIFT:
        return directions @ axes
    return directions @ axes @ completed(first)


def _beyond_curves(kept: Tensor, directions: Tensor, codes: Tensor, env: Tensor, label: int) -> tuple[Tensor, bool]:
    """Pinning a factor also pins every curve of it. Add the directions that are more than curves of those ``kept``.

    Also return whether any was such a curve.
    """
    curved = False
    for direction in directions.T[:, :, None]:
        more = independent_columns(torch.cat([kept, direction], 1), 0.02)
        if more.shape[1] > kept.shape[1]:
            values, z = codes @ direction, codes @ kept
            if _is_curve(values, z) or _is_still_at_level(values, z, env, label):
                curved = True
            else:
                kept = more
    return kept, curved


def _left(values: Tensor, features: Tensor) -> Tensor:
    values, features = values.double(), features.double()
    return values - features @ least_squares(features, values, ridge=1e-6)


def _is_curve(values: Tensor, z: Tensor) -> bool:
    return bool(z.shape[1] and _left(values, curves_of(z)).var() <= _NO_CURVE * _left(values, z).var())


def _is_still_at_level(values: Tensor, z: Tensor, env: Tensor, label: int) -> bool:
    """Whether other rows are still too where ``z`` is at the ``label``'s level, as in a product of z and nuisance."""
    own, others = z[env == label], z[env != label]
    if not z.shape[1] or not (held := own.var(0) < MAX_BLUR * z[env == 0].var(0)).any():
        return False
    nearest = (others - own.mean(0))[:, held].norm(dim=1).argsort()[: max(20, len(others) // 10)]
    values, features = values[env != label], torch.cat([others, torch.ones_like(others[:, :1])], 1)
    matched, usual = (winsorised(_left(values[k], features[k]).T, _WILD)[1] for k in (nearest, slice(None)))
    return bool(matched < _NO_CURVE * usual)


def _shifted(wide: Wide, env: Tensor, taken: Tensor) -> Tensor:
    """The directions beside those ``taken`` in which the labels' means lie, however few rows each label has.

    Each shift is scaled to a length of at most 1, so that the faint ones are not lost among the strong. The null bound
    comes from flipping the sign of each row about its label's mean, which keeps every label's own spread.
    """
    codes, counts, width = wide.codes.double(), env.bincount().double(), len(wide.scale)
    if taken.shape[1] >= width or len(counts) < 2:
        return taken[:, :0]
    means = group_means(codes, env)
    residuals = (codes - means[env]) * (counts / (counts - 1).clamp_min(1)).sqrt()[env, None]
    # The rows are shared out among as many directions as the labels can span, so each needs that much more ridge.
    ridge = min(len(counts) - 1, width) * imagined_noise(wide)
    whitener = inverse_root(covariance(residuals[counts[env] > 1]) + ridge)
    weights = 1 / (((means - means[0]) @ whitener).square().sum(1) + width / counts)
    known = orthonormal(whitener.inverse() @ taken.double())
    basis = whitener @ complement(known)

    def scaled(means: Tensor) -> Tensor:
        # Labels without effect sharpen the control's mean, whose error would be a shift that all labels share.
        return (means - weights @ means / weights.sum()) * weights.sqrt()[:, None]

    # What the labels' known shifts predict is the error of a known direction, and no new one.
    given = scaled(means) @ whitener @ known
    regression = torch.linalg.solve(given.T @ given + MIN_LABELS_WORTH * torch.eye(known.shape[1]), given.T)

    def scatter(means: Tensor) -> Tensor:
        shifts = scaled(means) @ basis
        shifts = shifts - given @ (regression @ shifts)
        return shifts.T @ shifts

    flips = (group_means(residuals * torch.randn(len(env), 1).sign(), env) for _ in range(_NUM_FLIPS))
    null_bound = max(float(torch.linalg.eigvalsh(scatter(each))[-1]) for each in flips)
    values, axes = torch.linalg.eigh(scatter(means))
    kept = values > max(MIN_LABELS_WORTH, 1.2 * null_bound)
    return normalize((basis @ axes[:, kept]).flip(1).float(), dim=0)
