"""Stable and unstable factors, from many domains."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.groups import populous
from pyrocrl.diagnostics.report import Picture
from pyrocrl.estimators.labelled import LabelledEstimator
from pyrocrl.estimators.options import block_evidence, check_block_size
from pyrocrl.geometry.linear import block_frame, random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.io.options import check_choice
from pyrocrl.models.domains import DomainPrior, MMDPenalty, RangePenalty
from pyrocrl.models.frame import Frame
from pyrocrl.models.penalties import Penalty
from pyrocrl.signatures.canonical import canonical_blocks
from pyrocrl.signatures.domains.checks import assess_domains
from pyrocrl.signatures.domains.stable import Ranking, rank_by_distribution, rank_by_range

_PENALTIES = {"support": RangePenalty, "distribution": MMDPenalty}


class MultiDomain(LabelledEstimator):
    """Separate the factors that are the same in every domain from those that are not.

    Assumes that the rows are an injective polynomial of the factors, and that every unstable factor varies across
    domains. The stable block is then identified up to an affine map. It comes first in `transform`, which needs no
    label and so serves new domains. The other columns complete it, and are not identified.

    Parameters
    ----------
    stable_dim
        The number of stable factors, or ``"auto"``.
    invariance
        What stable factors keep: ``"distribution"``, their ``"support"`` alone, or both. Each is a penalty at the
        site of that name. With ``penalty_weight=0`` nothing beyond means and covariances is compared, in the warm
        start either.

    The other options are those of `LatentEstimator`.

    Attributes
    ----------
    stable_dim_
        The number of stable columns.
    stable_dim_evidence_
        For each size of block, the ``variation`` across domains of its least stable direction, in multiples of what
        chance allows, and whether it is ``invariant``.
    """

    stable_dim: int | str
    invariance: str | Sequence[str]
    stable_dim_: int
    stable_dim_evidence_: pd.DataFrame
    _saved = (*LabelledEstimator._saved, "stable_dim_", "stable_dim_evidence_")

    _default_batch_size = 1024

    def __init__(
        self,
        latent_dim: int | str = "auto",
        stable_dim: int | str = "auto",
        invariance: str | Sequence[str] = ("support", "distribution"),
        *,
        decoder: str | nn.Module = "polynomial",
        encoder: nn.Module | None = None,
        degree: int | str = "auto",
        likelihood: str = "normal",
        covariates: Hashable | Sequence[Hashable] | None = None,
        size_factors: Hashable | None = None,
        penalty_weight: float = 10.0,
        init: str = "geometric",
        num_restarts: int = 1,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    @property
    def _invariances(self) -> list[str]:
        return list(self.invariance) if isinstance(self.invariance, list | tuple) else [self.invariance]  # type: ignore[list-item]

    def _check_setting(self) -> None:
        super()._check_setting()
        self.stable_dim_ = check_block_size("stable_dim", self.stable_dim, self.latent_dim_, self.init)
        for name in self._invariances or [""]:
            check_choice("invariance", name, _PENALTIES)

    def _make_prior(self, frame: Frame) -> nn.Module:
        # A block that keeps only its support has a density of its own in each domain.
        shared_dim = self.stable_dim_ if "distribution" in self._invariances else 0
        return DomainPrior(self.latent_dim_, shared_dim, len(self.environments_))

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        names = self._invariances if 0 < self.stable_dim_ < self.latent_dim_ else []
        return {name: _PENALTIES[name](self.penalty_weight, self.stable_dim_) for name in names}

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init == "random":
            return
        ranking = self._rank(codes, rows.env)
        if self.stable_dim == "auto":
            self.stable_dim_ = int(self.stable_dim_evidence_["invariant"].sum())
            self._attach_prior()
        directions = ranking.directions if self.init == "geometric" else random_rotation(self.latent_dim_)
        self.model_.frame.compose(block_frame(codes, directions, self.stable_dim_))
        self.model_.prior.start_from(self._factors(rows), rows.env)

    def _ranking(self, codes: Tensor, env: Tensor, size: int | None, beyond_moments: bool = True) -> Ranking:
        if "distribution" in self._invariances or not beyond_moments:
            return rank_by_distribution(codes, env, size, beyond_moments)
        return rank_by_range(codes, env)

    def _rank(self, codes: Tensor, env: Tensor) -> Ranking:
        size = None if self.stable_dim == "auto" else self.stable_dim_
        ranking = self._ranking(codes, env, size, beyond_moments=self.penalty_weight > 0)
        self.stable_dim_evidence_ = block_evidence("stable_dim", ranking.variation, "variation", "invariant", limit=1)
        return ranking

    def _finish(self, rows: Rows) -> None:
        if self.init == "random":
            self._rank(self._factors(rows), rows.env)
        self.model_.frame.compose(*canonical_blocks(self._factors(rows), rows.x, self.stable_dim_))
        self.model_.prior.start_from(self._factors(rows), rows.env)

    def _assess(self, rows: Rows, held: Tensor) -> Assessment:
        z, size = self._factors(rows), self.stable_dim_
        variation = self._ranking(*populous(z, rows.env), size or None).variation
        names, whole_law = list(self.get_feature_names_out()), "distribution" in self._invariances
        return assess_domains(z[held, :size], rows.env[held], self.environments_, names, variation, whole_law)

    def _pictures(self, sample: pd.DataFrame, labels: np.ndarray) -> list[Picture]:
        shown = pd.factorize(labels)[0] < 40
        ranges = {"Z": sample.iloc[shown, :8], "env": labels[shown], "stable_dim": self.stable_dim_}
        return [
            ("The range of the first factors in each domain. In a stable one they line up.", "domain_ranges", ranges)
        ]

    def _findings(self, rows: Rows) -> list[str]:
        return super()._findings(rows) + self._block_findings()

    def _block_findings(self) -> list[str]:
        count = int(self.stable_dim_evidence_["invariant"].sum())
        if count == self.latent_dim_:
            return ["The domains do not differ visibly, so nothing is identified: any block is as stable as another."]
        if count == 0:
            return ["No direction is the same in all domains, so no stable block is identified."]
        if count != self.stable_dim_:
            problem = "is one of several as stable" if count > self.stable_dim_ else "holds unstable directions too"
            return [f"{count} directions look stable, so the block of stable_dim={self.stable_dim_} {problem}."]
        return []

    @torch.no_grad()
    def _sample_factors(self, n: int, held: Mapping[int, float]) -> Tensor:
        return self.model_.prior.draw(n, None, held)
