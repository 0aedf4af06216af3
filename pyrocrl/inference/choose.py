"""The one rule for discrete choices, such as a size, a degree or a form."""

from collections.abc import Sequence

from torch import Tensor


def choose(scores: Sequence[Tensor], least_gain: float) -> int:
    """The index of the simplest candidate that does about as well as the best.

    ``scores`` has a vector for each candidate, simplest first, with a held-out score for each independent row or
    window. Higher is better. Candidate ``k`` will do if, with ``gap = scores[best] - scores[k]``::

        mean(gap) <= std(gap) / sqrt(len(gap)) + least_gain

    This is the one-standard-error rule of Breiman et al. (1984) on paired differences. With many rows any misfit is
    significant, so a richer candidate must also gain ``least_gain``, in the scores' unit.
    """
    usable = [k for k, each in enumerate(scores) if each.isfinite().all()] or [0]
    best = max(usable, key=lambda k: float(scores[k].mean()))

    def will_do(k: int) -> bool:
        gap = (scores[best] - scores[k]).double()
        error = float(gap.std()) / len(gap) ** 0.5 if len(gap) > 1 else 0.0
        return k == best or float(gap.mean()) <= error + least_gain

    return next(filter(will_do, usable))
