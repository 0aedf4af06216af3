"""The result of ``diagnose``."""

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pyrocrl.diagnostics.checks import ANCESTRAL, BLOCK, IDENTIFIED, UNIDENTIFIED, VISIBLE, Assessment
from pyrocrl.diagnostics.page import render
from pyrocrl.inference import ranks
from pyrocrl.inference.importance import reliable_k
from pyrocrl.io.arrays import MAX_NAMES, listing
from pyrocrl.io.atomic import replacing

# A caption, the name of a function in `pyrocrl.plots`, and its arguments.
Picture = tuple[str, str, dict[str, Any]]

_MAX_FINDINGS = 6
_HEADLINES = {
    "factors": "Every {noun} is identified, up to {freedom}, provided that {premise}.",
    "blocks": "Part of the structure is identified, provided that {premise}, but not every {noun} by itself.",
    "affine": "The factors are identified only up to an affine map: together they hold the true ones, but each may be "
    "a mixture of them.",
    "none": "The {noun}s are not identified: an assumption that the method needs does not hold here.",
}


@dataclass(repr=False, eq=False)
class Report:
    """What the data identify, judged without the true factors.

    An estimator's ``diagnose`` builds it. The attributes down to ``responses`` are also the constructor's arguments.

    Attributes
    ----------
    level
        ``"factors"``, ``"blocks"``, ``"affine"`` or ``"none"``.
    factors
        For each factor or regime: its ``verdict``, the ``reason``, the ``advice`` on what to try next, and the
        ``strength`` of its evidence, from 0.1 to 10, where a pass is above 1.
    checks
        Every test of an assumption, with its value and limit.
    caveats
        What no test can see.
    pointwise
        The ``log_likelihood`` and ``pareto_k`` of a sample of the rows.
    predictive
        Simulated against real rows, for each label and column.
    columns
        The columns that each factor moves most.
    sizes, restarts
        The evidence for sizes that were ``"auto"``, and the agreement between restarts, or ``None``.
    sample
        The factors, or regime probabilities, of the rows that were examined.
    estimator, basis
        The estimator's name, and a sentence on the rows that the verdict rests on.
    noun
        ``"factor"`` or ``"regime"``: what the verdicts are about.
    pictures
        The figures of `to_html`, each a caption, the name of a function in `pyrocrl.plots`, and its arguments.
    num_draws
        The draws behind ``pointwise``.
    edges, experiments
        Under `Interventions`, the estimator's ``edges_`` and ``experiments_``.
    readings
        Each ``measured`` value of a ``quantity``, with its cross-validated ``reading`` and ``ridge`` regression's.
    premise
        What the claims rest on that no data can test.
    hits, responses
        Under `Interventions`, the estimator's ``hits_`` and ``response_evidence_``.
    headline, weakest, notes, max_k
        The verdict in plain words, the factor with the least support, remarks on the fit, and the limit for Pareto k.

    Examples
    --------
    >>> data = crl.datasets.make_factors(1000, 2, num_columns=10, noise=0.05, random_state=0)
    >>> report = crl.IndependentSupport(2, progress=False, random_state=0).fit(data.X).diagnose(data.X)
    >>> report.level, report.factors["verdict"].tolist()
    ('factors', ['identified', 'identified'])
    """

    estimator: str
    level: str
    factors: pd.DataFrame
    checks: pd.DataFrame
    caveats: list[str]
    basis: str
    pointwise: pd.DataFrame
    predictive: pd.DataFrame
    columns: pd.DataFrame
    sample: pd.DataFrame
    sizes: pd.DataFrame | None = None
    restarts: pd.DataFrame | None = None
    noun: str = "factor"
    pictures: list[Picture] = field(default_factory=list)
    num_draws: int = 250
    edges: pd.DataFrame | None = None
    experiments: pd.DataFrame | None = None
    readings: pd.DataFrame | None = None
    premise: str = ""
    hits: pd.DataFrame | None = None
    responses: pd.DataFrame | None = None

    @classmethod
    def of(cls, estimator: str, found: Assessment, names: Sequence[str], level: str, **tables: Any) -> "Report":
        """The report of an assessment, with the remaining fields in ``tables``."""
        tables["premise"] = ", and that ".join(dict.fromkeys(filter(None, found.premises)))
        return cls(estimator, level, found.factor_table(names), found.check_table(), found.caveats, **tables)

    @property
    def weakest(self) -> str:
        """The factor with the lowest verdict and, among those, the weakest evidence."""
        rank = self.factors["verdict"].map({UNIDENTIFIED: 0, BLOCK: 1, ANCESTRAL: 2, IDENTIFIED: 3})
        return self.factors.assign(rank=rank).sort_values(["rank", "strength"], kind="stable").index[0]

    @property
    def headline(self) -> str:
        """The verdict in plain words."""
        freedom = "order" if self.noun == "regime" else "order, shift and scale"
        premise = self.premise or "the assumptions that no test can see hold"
        text = _HEADLINES[self.level].format(noun=self.noun, freedom=freedom, premise=premise)
        if self.noun == "regime" and self.level == "affine":
            text = _HEADLINES["factors"].format(noun=self.noun, freedom=freedom, premise=premise)
            return f"{text} The latent state is identified up to an affine map."
        if self.level == "blocks":
            for verdict, names in self.factors.groupby("verdict").groups.items():
                text += f" {verdict.capitalize()}: {', '.join(names)}."
        return text

    @property
    def max_k(self) -> float:
        return reliable_k(self.num_draws)

    @property
    def notes(self) -> list[str]:
        """What bears on the uncertainty and the fit, and failed checks that no factor's verdict mentions."""
        notes, shapes = [], self.pointwise["pareto_k"].dropna()
        if len(shapes):
            share = (shapes <= self.max_k).mean()
            notes.append(
                f"The guide is close to the posterior in {share:.0%} of rows (Pareto k under {self.max_k:.2f}; the "
                f"largest is {shapes.max():.2f})." + ("" if share >= 0.8 else " Read its intervals with care.")
            )
        if len(self.predictive):
            flagged = self.predictive["flagged"]
            notes.append(f"Simulated rows differ from the real ones in {flagged.sum()} of {len(flagged)} comparisons.")
        said, failed = " ".join(self.factors["reason"]), self.checks[~self.checks["passed"]]
        unseen = failed["assumption"] == VISIBLE
        if unseen.any():
            notes.append(f"No visible effect: {listing(failed['subject'][unseen].tolist(), MAX_NAMES, str)}.")
        return notes + [found for found in failed["finding"][~unseen].unique() if found not in said][:_MAX_FINDINGS]

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write one self-contained page, atomically, and return its path. Only rank 0 writes."""
        if ranks.rank() == 0:
            with replacing(path) as file:
                file.write(render(self).encode(errors="replace"))
        return Path(path)

    def __repr__(self) -> str:
        lines = [""]
        for (verdict, reason, advice), group in self.factors.groupby(["verdict", "reason", "advice"], sort=False):
            lines.append(f"{', '.join(group.index)}: {verdict}. {reason}" + (f" Next: {advice}" if advice else ""))
        if (self.factors["verdict"] != IDENTIFIED).any() and self.factors["strength"].nunique() > 1:
            lines.append(f"The weakest is {self.weakest}.")
        lines += ["", *self.notes, self.basis, *(f"No test can see this: {caveat}" for caveat in self.caveats)]
        wrapped = (textwrap.fill(line, 110, subsequent_indent="    ") for line in lines)
        return "\n".join([f"{self.estimator}: level {self.level!r}", self.headline, *wrapped])
