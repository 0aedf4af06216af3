"""Whether regimes are used and distinct, and switch as a Markov chain."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import (
    MAX_BURSTS_LEFT,
    MAX_FORESEEN,
    MAX_IDENTITY,
    MAX_MEMORY,
    MAX_OFFSETS,
    MAX_TIES,
    MIN_AGREEMENT,
    MIN_JUMP,
    MIN_RARE_DURATION,
    MIN_REGIME_GAIN,
    MIN_REGIME_SHARE,
    MIN_SUBJECT_OVERLAP,
    SIGNIFICANCE,
)
from pyrocrl.dynamics.own import OwnTransitions
from pyrocrl.dynamics.residuals import Residuals, explained
from pyrocrl.dynamics.steps import Steps, positions
from pyrocrl.geometry.linear import covariance, inverse_root, least_squares
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.transitions import Transitions, log_kernel, step_precision
from pyrocrl.models.windows import WindowSwitching

# A budget: the regimes that each is compared with.
_CANDIDATES = 3
# A regime with a smaller share of the steps may be a glitch.
_GLITCH_SHARE = 0.05
# The steps on each side of a switch within which a jump must happen.
_AROUND = 5
DISTINCT = "The regime is distinct"
_WHITE = "The residuals are noise"
_LABEL = "Label a stretch of each behaviour with labels=."
COARSE = (
    "No model explains these recordings step by step, so the regimes are lasting patterns of level and rhythm, and no "
    "theorem vouches for them. One may hold two states that look alike, and one state may be split, say by posture."
)
CAVEAT = (
    "A regime that these sequences never visit cannot be seen, and causes that act within a step look like correlated "
    "noise, not like edges."
)


@torch.no_grad()
def assess_regimes(prior: MarkovSwitching, steps: Steps, names: Sequence[str], lasting: bool) -> Assessment:
    """Every regime must pass: two that are alike could be split, or merged with a third, in many ways.

    Regimes that were made to be ``lasting`` need not switch as a Markov chain.
    """
    transitions, size = prior.transitions, len(names)
    claims = [Claim(IDENTIFIED, "It is used, and its dynamics differ from those of every other regime.")] * size
    if size == 1:
        finding, advice = "There is only one regime, so nothing switches.", "Try more regimes, lags or other dynamics."
        return Assessment(
            claims, [Check("There are several regimes", "regimes", 1, 2, False, finding, advice)], [CAVEAT]
        )
    whole = steps.complete(transitions.lags)
    if (count := int(whole.sum())) < (needed := 10 * size):
        finding, advice = f"Only {count} steps are complete, too few to compare the regimes on.", "Add steps."
        check = Check("There are enough steps", "complete steps", count, needed, False, finding, advice)
        return Assessment(claims, [check], [CAVEAT])
    evidence, chain = steps.evidence(prior), steps.chain(prior)
    posterior = chain.smooth(evidence)
    weights, least = posterior.smoothed.float(), _least_use(steps)
    advice, checks = "Lower num_regimes, or set it to 'auto'.", []
    for k, (name, use) in enumerate(zip(names, weights.sum(0).tolist(), strict=True)):
        checks.append(
            Check("The regime is used", name, use, least, False, f"{name} holds only {use:.0f} steps.", advice, [k])
        )
        if use < _GLITCH_SHARE * len(steps):
            stay = use / max(1e-6, use - float(posterior.counts[k, k]))
            finding = f"{name} is rare and ends at once, as glitches do."
            remedy = "Mark them as NaN, or set likelihood='student_t'."
            checks.append(Check("The regime is no glitch", name, stay, MIN_RARE_DURATION, False, finding, remedy, [k]))
    if isinstance(prior, WindowSwitching):  # the remaining checks need a law of a step
        return Assessment(claims, checks, [CAVEAT])
    past = steps.past(transitions.lags)
    errors = steps.values - transitions(past)
    features = _curves(past, whole, len(steps) // size) if transitions.hidden_dim else transitions.features(past)
    terms = transitions.base.shape[1] * (2 if transitions.hidden_dim else 1)
    parameters = transitions.dim * (terms + (transitions.dim + 1) / 2)

    least_variances = torch.linalg.svdvals(transitions.scale_tril.double())[:, -1].square()
    blurs = transitions.errors().mT @ transitions.errors()

    def merging_loss(a: int, b: int) -> float:
        """The likelihood lost for each of their steps if two regimes become one, beyond what overfitting earns."""
        use = weights[whole][:, [a, b]].sum(0) + 1e-6
        merged = torch.tensordot(use / use.sum(), errors[[a, b]], 1)
        weight = weights[:, [a, b]].sum(1, keepdim=True) * whole[:, None]
        blur, trust = torch.tensordot(use / use.sum(), blurs[[a, b]], 1), torch.ones_like(weight)
        for _ in range(1 if transitions.df is None else 5):
            # Two regimes can share out a misfit that one, trained for longer, would remove.
            root = (weight * trust).sqrt()
            if not transitions.resolution:
                merged = merged - features @ least_squares(features * root, merged * root, ridge=1e-4)
            spread = ((merged * root).T @ (merged * root) + root.square().sum() * blur).double() / use.sum()
            variances, axes = torch.linalg.eigh(spread)  # collinear columns leave none, but the regimes have a floor
            spread = axes * variances.clamp_min(float(least_variances[[a, b]].min())) @ axes.T
            squares = (merged.double() @ spread.inverse() * merged).sum(1) + (spread.inverse() * blur).sum()
            if transitions.df is not None:
                trust = step_precision(squares[:, None], transitions.dim, transitions.df).float()
        density = log_kernel(squares, transitions.dim, transitions.df) - (2 * math.pi * spread).logdet() / 2
        changed = evidence.double().clone()
        changed[:, [a, b]] = torch.where(whole[:, None], density[:, None], changed[:, [a, b]])
        loss = posterior.log_likelihood.sum() - chain.smooth(changed).log_likelihood.sum()
        return float((loss - parameters) / use.sum())

    # A regime's likeliest twins are those that explain its steps best.
    alike = (weights.T @ (evidence - evidence.amax(1, keepdim=True)).clamp_min(-50).float()).fill_diagonal_(-math.inf)
    used = weights.sum(0) >= least
    near = (alike - 100.0 * len(steps) * ~used).topk(min(_CANDIDATES, size - 1)).indices.tolist()
    losses = {(a, b): merging_loss(a, b) for a, b in combinations(range(size), 2) if b in near[a] or a in near[b]}
    for k, name in enumerate(names):
        # Any regime absorbs an unused one at no loss.
        _, _, (a, b) = min((not used[sum(pair) - k], loss, pair) for pair, loss in losses.items() if k in pair)
        finding = f"{names[a]} and {names[b]} have the same dynamics: one regime explains their steps as well."
        subject = f"{name} against {names[a + b - k]}"
        checks.append(Check(DISTINCT, subject, losses[a, b], MIN_REGIME_GAIN, False, finding, advice, [k]))
    if transitions.lags and whole.sum() > 50 and not lasting:
        checks.append(_markov(posterior.filtered - chain.expected(evidence), past, whole))
    if lasting and not transitions.lags:
        for k, share in enumerate(jumps(transitions, steps, chain.viterbi(evidence))):
            finding = (
                f"The readings slide in and out of {names[k]} without a jump, so it may be only a part of a drift."
            )
            remedy = "Remove the drift."
            checks.append(Check("The switches are abrupt", names[k], share, MIN_JUMP, False, finding, remedy, [k]))
    return Assessment(claims, checks, [CAVEAT])


def residual_checks(found: Residuals, columns: Sequence[str], lasting: bool) -> list[Check]:
    """Whether regimes stand in for something else. Those that are ``lasting`` expect no white noise."""
    finding = "Subjects differ in ways that the regimes do not explain, so a regime may stand for a subject."
    advice = "Leave shrinkage='auto', which calibrates subjects, and name them in domain=."
    alike = Check("Subjects are alike", "offsets", max(0, found.offsets), MAX_OFFSETS, True, finding, advice)
    if lasting:
        return [alike]
    advice, column = "Leave lags='auto' and shrinkage='auto', which look for regimes that last.", columns[found.column]
    memory = "Each residual resembles the one before, so the regimes may flicker to mimic dynamics that they lack."
    ties = f"The regimes track whether {column} changed at all, which is only rounding or sticking."
    bursts = "Large residuals come in bursts, so a regime is missing, or the regimes flicker."
    more = f"Try more regimes. {advice}"
    return [
        Check(_WHITE, "memory", found.memory, MAX_MEMORY + found.chance, True, memory, advice),
        Check("Regimes do not track rounding", str(column), max(0, found.ties), MAX_TIES, True, ties, advice),
        Check(_WHITE, "bursts", max(0, found.bursts), MAX_BURSTS_LEFT + found.chance, True, bursts, more),
        alike,
    ]


def agreement_checks(agreement: Tensor, names: Sequence[str], lasting: bool) -> list[Check]:
    """The theorem holds for all regimes or for none. Those that are ``lasting`` rest on their own refits."""
    refits = "Refits at half and at twice the time scale" if lasting else "Refits on each half of the steps"
    advice, checks = _LABEL if lasting else "Lower num_regimes, or add steps.", []
    for k, (name, value) in enumerate(zip(names, agreement.clamp_min(0).tolist(), strict=True)):
        finding, bearing = f"{refits} divide the steps of {name} otherwise.", [k] if lasting else None
        checks.append(
            Check("A refit finds the same regime", name, value, MIN_AGREEMENT, False, finding, advice, bearing)
        )
    return checks


def identity_checks(weights: Tensor, steps: Steps, names: Sequence[str]) -> list[Check]:
    """A regime that is spent on a subject is missing elsewhere, so every regime rests on this."""
    if steps.subjects is None or len(steps.subjects.unique()) < 2:
        return []
    shares = explained(weights, steps.subjects)
    share, k = shares.max(), int(shares.argmax())
    finding = (
        f"{names[k]} fills some subjects or sequences and is absent from the others. It may be who was recorded and no "
        "behaviour, and then other regimes may hold two behaviours."
    )
    return [Check("No regime is only a subject", names[k], max(0, float(share)), MAX_IDENTITY, True, finding, _LABEL)]


def split_checks(weights: Tensor, steps: Steps, names: Sequence[str], lasting: bool) -> list[Check]:
    """Where the model misfits, two regimes that no subject has both of may be one behaviour in two styles.

    Another regime is then likely to hold two behaviours. Only ``lasting`` regimes have refits that would show which.
    """
    if steps.subjects is None or len(steps.subjects.unique()) < 2:
        return []
    use = weights.new_zeros(int(steps.subjects.max()) + 1, len(names)).index_add(0, steps.subjects, weights)
    shares, used, checks = use / use.sum(0), use.sum(0) >= _least_use(steps), []
    overlaps = torch.minimum(shares[:, None], shares[..., None]).sum(0).where(used, 1)
    for k in used.nonzero().flatten().tolist():
        overlap, other = overlaps[k].min(0)
        pair = " and ".join(names[each] for each in sorted((k, int(other))))
        finding = f"Hardly any subject or sequence has both {pair}, so they may be one behaviour in two styles."
        arguments = float(overlap), MIN_SUBJECT_OVERLAP, False, finding, _LABEL, [k] if lasting else None
        checks.append(Check("No behaviour is split by subject", names[k], *arguments))
    return checks


def beyond_theorem(prior: MarkovSwitching) -> list[str]:
    """A caveat, if the model has more than the first-order chain with Gaussian transitions that is guaranteed."""
    is_own = isinstance(prior.transitions, OwnTransitions)
    extensions = {
        "several lags": prior.transitions.lags > 1,
        "explicit durations": max(prior.stage_counts) > 1,
        "a law of your own" if is_own else "Student noise": is_own or prior.transitions.df is not None,
    }
    used = " and ".join(name for name, present in extensions.items() if present)
    guarantee = "The guarantee covers first-order chains with Gaussian transitions."
    return [f"{guarantee} With {used}, this model goes beyond it."] if used else []


def _least_use(steps: Steps) -> float:
    return max(10.0, MIN_REGIME_SHARE * len(steps))


@torch.no_grad()
def jumps(transitions: Transitions, steps: Steps, path: Tensor) -> list[float]:
    """For each regime, the median share of the way between two levels that the steps around a switch cover.

    A drift can be cut into high and low just as stably as two states can, but it has no jump at the cut. Levels
    within the noise of each other are not what tells their regimes apart, and count as a whole jump.
    """
    place, rows = positions(steps.lengths), torch.arange(len(path))
    switches = rows[(path != path.roll(1)) & (place >= _AROUND) & (place.roll(-_AROUND) > place)]
    old, new, levels = path[switches - 1], path[switches], transitions.coefficients[:, 0]
    way, scales = levels[new] - levels[old], transitions.scale_tril
    axis = torch.linalg.solve((scales @ scales.mT)[new] + (scales @ scales.mT)[old], way)
    jump = steps.values[switches + _AROUND - 1] - steps.values[switches - _AROUND]
    distances = (way * axis).sum(1)
    shares = ((jump * axis).sum(1) / distances).where(distances > 1, 1)
    return [max(0.0, float(shares[(old == k) | (new == k)].median().nan_to_num())) for k in range(len(levels))]


def _curves(past: Tensor, whole: Tensor, num_rows: int) -> Tensor:
    """The monomials of the whitened past, to as high a degree as so many rows can determine."""
    white = ((past - past[whole].mean(0)) @ inverse_root(covariance(past[whole]))).clamp(-4, 4)
    degrees = [degree for degree in (2, 3, 4) if num_monomials(past.shape[1], degree) < min(300, num_rows / 20)]
    return monomials(white, max(degrees, default=1))


def _markov(surprise: Tensor, past: Tensor, whole: Tensor) -> Check:
    """Under the model, the past state foretells nothing of the surprise in a step's regime.

    It does if the regimes are only pieces of one curved law, each serving its own part of the space.
    """
    surprise = surprise[whole].double()
    features = _curves(past, whole, len(surprise))[whole].double()
    share = (features @ least_squares(features, surprise)).square().sum() / surprise.square().sum().clamp_min(1e-12)
    limit = MAX_FORESEEN + chi2.isf(SIGNIFICANCE, features.shape[1]) / len(surprise)
    finding = "The state foretells the switches, so the regimes may be pieces of one curved law."
    advice = "Try dynamics='neural', more lags or fewer regimes."
    return Check("Switches do not depend on the state", "all regimes", float(share), limit, True, finding, advice)
