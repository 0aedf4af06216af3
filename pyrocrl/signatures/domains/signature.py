"""Stable and unstable factors, from many domains."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.geometry.linear import block_frame, random_rotation
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.options import check_choice, is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.pretraining import fit_flow, labelled_entropy
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.domains import DomainPrior, MMDPenalty, RangePenalty
from pyrocrl.models.latent import Frame
from pyrocrl.models.penalties import Penalty
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import block_evidence, canonical_blocks, check_block_size
from pyrocrl.signatures.domains.checks import assess_domains
from pyrocrl.signatures.domains.search import domain_directions
from pyrocrl.signatures.domains.signal import signal_form
from pyrocrl.signatures.domains.stable import Invariance, Ranking, rank_by_distribution, rank_by_range
from pyrocrl.signatures.searches import differing_directions

_PENALTIES = {"support": RangePenalty, "distribution": MMDPenalty}


class Domains(Signature):
    """The factors that are the same in every domain, apart from those that are not.

    Assumes that the rows are an injective polynomial of the factors, and that every unstable factor varies across
    domains. The stable block is then identified up to an affine map. By itself this signature puts the block first in
    ``transform``, which needs no label and so serves new domains. The other columns complete it, and are not
    identified. It reads ``domain``, or ``env`` if that is the only label.

    Parameters
    ----------
    stable_dim
        The number of stable factors, or ``"auto"``.
    invariance
        What stable factors keep: ``"distribution"``, their ``"support"`` alone, or both. Each is a penalty at the
        site of that name. With ``penalty_weight=0`` nothing beyond means and covariances is compared, in the warm
        start either.

    Attributes
    ----------
    stable_dim_
        The number of stable columns.
    stable_dim_evidence_
        For each size of block, the ``variation`` across domains of its least stable direction, in multiples of its
        null bound, and whether it is ``invariant``.

    Examples
    --------
    >>> data = crl.datasets.make_domains(2000, 2, num_domains=6, num_columns=10, random_state=0)
    >>> crl.CausalRepresentation([crl.signatures.Domains()], 2, progress=False).fit(data.X, domain=data.env).stable_dim_
    1
    """

    label = "domain"
    batch_size = 1024
    precedence = 2
    premise = "these domains change every factor that is not stable"
    holds_encoder = True
    refittable = True
    pools_labels = True

    def __init__(
        self, stable_dim: int | str = "auto", invariance: str | Sequence[str] = ("support", "distribution")
    ) -> None:
        self.stable_dim, self.invariance = stable_dim, invariance

    def declare(self) -> Identification:
        size = check_block_size("stable_dim", self.stable_dim, self.setting.latent_dim, self.setting.init)
        for name in self._invariances or [""]:
            check_choice("invariance", name, _PENALTIES)
        return Identification(evidence={"stable_dim_": size})

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        """The stable directions that explain most of the rows, and those that differ most."""
        given = 0 if is_auto(self.stable_dim) else int(self.stable_dim)
        if "distribution" in self._invariances:
            return domain_directions(wide, rows.env, count, given or None)
        unstable = differing_directions(wide, rows.env, max(1, count - max(1, given)))[0]
        return wide.leading(unstable, min(count, unstable.shape[1] + given) if given else count)

    def evidence(self, codes: Tensor, rows: Rows) -> Invariance:
        return Invariance.of(codes, rows.env, self._size)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        found, directions = self._rank(codes, rows.env, self._signal(codes, rows))
        return replace(found, directions=block_frame(codes, directions, found.evidence["stable_dim_"]))

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return self.found if self.setting.init == "random" else self._rank(codes, rows.env)[0]

    def prior(self, frame: Frame) -> nn.Module:
        # A block that keeps only its support has a density of its own in each domain.
        shared_dim = self._size if "distribution" in self._invariances else 0
        return DomainPrior(self.setting.latent_dim, shared_dim, len(self.setting.labels))

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        names = self._invariances if 0 < self._size < self.setting.latent_dim else []
        return {name: _PENALTIES[name](self.setting.penalty_weight, self._size) for name in names}

    def start_prior(self, factors: Factors) -> nn.Module:
        prior = self.prior(factors.frame) if is_auto(self.stable_dim) else factors.prior
        if self.setting.init == "affine":
            factors = factors.turned(block_frame(factors.z, random_rotation(self.setting.latent_dim), self._size))
        return self.finish_prior(replace(factors, prior=prior))

    def review(self, factors: Factors) -> Identification:
        return self._rank(factors.z, factors.env)[0] if self.setting.init == "random" else self.found

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        return canonical_blocks(factors.z, factors.rows.x, self._size)

    def finish_prior(self, factors: Factors) -> nn.Module:
        factors.prior.start_from(factors.z, factors.env)
        return factors.prior

    def assess(self, factors: Factors) -> Assessment:
        z, env, held, whole_law = factors.z, factors.env, factors.held, "distribution" in self._invariances
        variation = self._ranking(z, env, self._size or None).variation
        z = z if factors.again is None else factors.again
        return assess_domains(
            z[held, : self._size], env[held], self.setting.labels, factors.names, variation, whole_law
        )

    def findings(self, factors: Factors) -> list[str]:
        count = int(self.found.evidence["stable_dim_evidence_"]["invariant"].sum())
        if count == self.setting.latent_dim:
            return ["The domains do not differ visibly, so nothing is identified: any block is as stable as another."]
        if count == 0 and self._size:
            return [
                f"No direction is exactly the same in all domains. The block of stable_dim={self._size} is the nearest "
                "that holds signal; stable_dim_evidence_ shows how much it varies."
            ]
        if count == 0:
            return ["No direction is the same in all domains, so no stable block is identified."]
        if count != self._size:
            problem = "is one of several as stable" if count > self._size else "holds unstable directions too"
            return [f"{count} directions look stable, so the block of stable_dim={self._size} {problem}."]
        return []

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        shown = pd.factorize(labels)[0] < 40
        ranges = {"Z": sample.iloc[shown, :8], "env": labels[shown], "stable_dim": self._size}
        caption = "The range of the first factors in each domain. In a stable one they line up."
        return [(caption, "domain_ranges", ranges)]

    def draw(self, prior: Any, num_rows: int, held: Mapping[int, float]) -> Tensor:
        return prior.draw(num_rows, None, held)

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        fit_flow(flow, Rows(x=codes.code, env=codes.env)[fitting], labelled_entropy)

    @property
    def _size(self) -> int:
        return self.found.evidence["stable_dim_"]

    @property
    def _invariances(self) -> list[Any]:
        return list(self.invariance) if isinstance(self.invariance, list | tuple) else [self.invariance]

    def _ranking(
        self, codes: Tensor, env: Tensor, size: int | None, beyond_moments: bool = True, signal: Tensor | None = None
    ) -> Ranking:
        if "distribution" in self._invariances or not beyond_moments:
            return rank_by_distribution(codes, env, size, beyond_moments, signal, self.setting.mixing.leeway)
        return rank_by_range(codes, env)

    def _signal(self, codes: Tensor, rows: Rows) -> Tensor | None:
        if self.setting.mixing.spec.image_shape:
            return None
        some = slice(None, None, 1 + len(rows) // self.setting.mixing.spec.affordable_rows(4000, 2))
        x = read(rows.x[some])
        return signal_form(codes[some], x.log1p() if self.setting.mixing.spec.scaling.counts else x)

    def _rank(self, codes: Tensor, env: Tensor, signal: Tensor | None = None) -> tuple[Identification, Tensor]:
        """The size of the block with its evidence, and directions from the most stable to the least."""
        auto = is_auto(self.stable_dim)
        ranking = self._ranking(codes, env, None if auto else self._size, self.setting.penalty_weight > 0, signal)
        table = block_evidence("stable_dim", ranking.variation, "variation", "invariant", limit=1)
        size = (ranking.level or int(table["invariant"].sum())) if auto else self._size
        evidence = {"stable_dim_": size, "stable_dim_evidence_": table}
        return Identification(None, [range(size)] if size else [], evidence=evidence), ranking.directions
