"""Tests of assumptions, the comparisons between labels that they share, and the verdict that follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_POPULOUS, STRICT_SIGNIFICANCE
from pyrocrl.geometry.linear import covariance, inverse_root

IDENTIFIED, BLOCK, UNIDENTIFIED = "identified", "identified as a block", "not identified"
ANCESTRAL = "identified up to its ancestors"
VISIBLE, EXPLAINS = "The experiment is visible", "The decoder explains the data"
SPARE, COMPLETE = "No factor is spare", "Nothing above the noise is left out"
CONSTRAINED = "The rows constrain the decoder"
_MAX_MARGIN = 10.0


@dataclass(frozen=True)
class Check:
    """One test of an assumption: a measured value against a limit.

    Parameters
    ----------
    assumption
        What is tested, as a short sentence. `fit` warns once for each that fails.
    subject
        What it was measured on, such as a factor's name.
    value, limit, below
        It passes if ``value <= limit`` when ``below`` is true, and otherwise if ``value >= limit``. NaN fails.
    finding, advice
        What a failure means and what to try, as sentences.
    factors
        The positions of the factors that rest on it. ``None`` means all.
    joint
        Whether it can fail through another factor's fault.

    Attributes
    ----------
    passed, margin
        Whether it is met, and how many times over, from 0.1 to 10. The margin is a ratio, so it needs a value and a
        limit that are not negative.

    Examples
    --------
    >>> check = crl.signatures.Check("It is skewed", "z0", 1.0, 0.5, False, "z0 is symmetric.", "Add labels.", [0])
    >>> check.passed, check.margin
    (True, 2.0)
    """

    assumption: str
    subject: str
    value: float
    limit: float
    below: bool
    finding: str
    advice: str
    factors: Sequence[int] | None = None
    joint: bool = False

    @property
    def passed(self) -> bool:
        return bool(self.value <= self.limit if self.below else self.value >= self.limit)

    @property
    def margin(self) -> float:
        """How many times over the check is met. Below 1 it fails."""
        top, bottom = (self.limit, self.value) if self.below else (self.value, self.limit)
        return float(np.nan_to_num(np.clip(top / max(bottom, 1e-12), 1 / _MAX_MARGIN, _MAX_MARGIN), nan=0.1))


class Claim(NamedTuple):
    """What a signature says of a factor, provided that its checks pass.

    Attributes
    ----------
    verdict
        ``"identified"``, ``"identified up to its ancestors"``, ``"identified as a block"`` or ``"not identified"``.
    reason
        Why, as a sentence.
    advice
        What to try, if it is less than identified.

    Examples
    --------
    >>> crl.signatures.Claim("identified as a block", "It is stable.", "Add experiments.").verdict
    'identified as a block'
    """

    verdict: str
    reason: str
    advice: str = ""


COMPLETES_BLOCK = Claim(UNIDENTIFIED, "It only completes the block, and the method says nothing of it.")


@dataclass
class Assessment:
    """What a signature's ``assess`` returns. A factor keeps its claim unless a check that it rests on fails.

    Parameters
    ----------
    claims
        A `Claim` for each factor, in order.
    checks
        Each `Check` that the claims rest on.
    caveats
        What no test can see, as sentences.
    spared
        The positions of factors that are not claimed, but are shown to form a block that another signature may cut
        into.
    premises
        What the claims rest on that no data can test, as clauses. By default, the signature's ``premise``.

    Examples
    --------
    >>> from pyrocrl.signatures import Assessment, Check, Claim
    >>> failed = Check("It is skewed", "z1", 0.1, 0.5, False, "z1 is symmetric.", "Add labels.", [1])
    >>> found = Assessment([Claim("identified", "It is skewed.")] * 2, [failed])
    >>> found.factor_table(["z0", "z1"])["verdict"].tolist()
    ['identified', 'not identified']
    """

    claims: list[Claim]
    checks: list[Check] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    spared: Sequence[int] = ()
    premises: Sequence[str] = ()

    def factor_table(self, names: Sequence[str]) -> pd.DataFrame:
        """Each factor's verdict. ``strength`` is the least margin among the checks that it alone can fail, if any."""
        rows = []
        for index, claim in enumerate(self.claims):
            own = [check for check in self.checks if check.factors is not None and index in check.factors]
            general = [check for check in self.checks if check.factors is None]
            failed = [check for check in general + sorted(own, key=lambda c: (c.joint, c.margin)) if not check.passed]
            strength = min((c.margin for c in [c for c in own if not c.joint] or own), default=np.nan)
            if failed:
                reason = " ".join(dict.fromkeys(check.finding for check in failed[:2]))
                claim, strength = Claim(UNIDENTIFIED, reason, failed[0].advice), min(strength, 1.0)
            rows.append((claim.verdict, strength, claim.reason, claim.advice))
        return pd.DataFrame(rows, pd.Index(names, name="factor"), ["verdict", "strength", "reason", "advice"])

    def check_table(self) -> pd.DataFrame:
        rows = [
            (c.assumption, c.subject, float(c.value), "at most" if c.below else "at least", c.limit, c.passed)
            + ("" if c.passed else c.finding,)
            for c in self.checks
        ]
        return pd.DataFrame(
            rows, columns=["assumption", "subject", "value", "needs", "limit", "passed", "finding"]
        ).astype({"passed": bool})

    def level(self, affine: bool) -> str:
        """``affine`` says whether the general checks alone identify the factors up to an affine map."""
        if not all(check.passed for check in self.checks if check.factors is None):
            return "none"
        verdicts = set(self.factor_table([""] * len(self.claims))["verdict"])
        if verdicts == {UNIDENTIFIED}:
            explained = all(check.passed for check in self.checks if check.assumption in (EXPLAINS, SPARE, COMPLETE))
            return "affine" if affine and explained else "none"
        return "factors" if verdicts == {IDENTIFIED} else "blocks"

    def warnings(self) -> list[str]:
        """One line for each assumption that fails, for `fit` to warn of."""
        worst: dict[str, Check] = {}
        for check in sorted((check for check in self.checks if not check.passed), key=lambda check: check.margin):
            worst.setdefault(check.assumption, check)
        return [f"{check.finding} {check.advice} diagnose() has the evidence." for check in worst.values()]


def min_rows(latent_dim: int) -> int:
    """The rows that a label needs for its mean and covariance to be compared."""
    return max(10, 2 * latent_dim + 2)


def divergence(rows: Tensor, reference: Tensor) -> tuple[float, float]:
    """The divergence between normal fits to two sets of rows, and a bound on what chance would give."""
    dim = rows.shape[1]
    if not dim:
        return 0.0, 1.0
    white = (rows - reference.mean(0)).double() @ inverse_root(covariance(reference.double()))
    spread = covariance(white) + 1e-6 * torch.eye(dim)
    value = (spread.trace() - dim + white.mean(0).square().sum() - spread.logdet()) / 2
    # Heavy tails make a covariance noisier than a normal's.
    tails = float((((reference - reference.mean(0)) / reference.std(0).clamp_min(1e-12)).pow(4).mean() - 1) / 2)
    share = 1 / max(1, len(rows) - dim) + 1 / max(1, len(reference) - dim)
    return float(value), chi2.isf(STRICT_SIGNIFICANCE, dim * (dim + 3) // 2) / 2 * share * min(3.0, max(1.0, tails))


def populous(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor] | None:
    """The rows and new codes of the labels that are large enough to compare, or ``None`` if all must be pooled."""
    keep = env.bincount()[env] >= min_rows(z.shape[1])
    present, codes = env[keep].unique(return_inverse=True)
    enough = len(present) >= min(4, max(2, len(env.unique()) // 2)) and keep.float().mean() >= MIN_POPULOUS
    if not enough and (env.bincount() > 1).sum() < 2:
        raise ValueError("Comparing labels needs at least two of them with two rows each. Add rows.")
    return (z[keep], codes) if enough else None
