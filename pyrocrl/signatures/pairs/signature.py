"""Factors from pairs of rows."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.tolerances import SHARED, SHARED_RATIO
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.encoders import Flow
from pyrocrl.io.options import check_choice, is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.pretraining import fit_flow, paired_entropy
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.pairs import AgreementPenalty, OneChangePenalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.blocks import block_evidence, check_block_size
from pyrocrl.signatures.canonical import canonical_blocks, canonical_form
from pyrocrl.signatures.pairs.changes import causal_directions, change_axes, rank_by_agreement
from pyrocrl.signatures.pairs.checks import assess_pairs


class Pairs(Signature):
    """What two views of the same thing share, or single factors from before-and-after pairs.

    Assumes that both rows of a pair are the same injective polynomial of their factors. The block that never changes
    within a pair is identified up to an affine map, and by itself this signature puts it first in ``transform``. If
    each pair differs by an intervention on one factor, and any causal links are linear, those factors are identified
    singly. The penalties are at the sites ``"agreement"`` and ``"one_change"``.

    Parameters
    ----------
    shared_dim
        The number of factors that never change within a pair, or ``"auto"``.
    kind
        ``"views"``, in which the other factors change freely, ``"one_factor"``, or ``"auto"`` to decide from the pairs.
        Under ``"one_factor"``, ``shared_dim`` is only an upper bound.

    Attributes
    ----------
    kind_, shared_dim_
        What was decided.
    shared_dim_evidence_
        For each size of block, 1 minus the correlation between views in its worst direction (``disagreement``), and
        whether that counts as ``shared``.

    Examples
    --------
    >>> data = crl.datasets.make_pairs(500, 3, shared_dim=2, num_columns=20, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.Pairs()], 3, progress=False)
    >>> model.fit(data.X, X_other=data.X_other).shared_dim_
    2
    """

    paired = True
    batch_size = 256
    precedence = 0
    holds_encoder = True
    refittable = True

    def __init__(self, shared_dim: int | str = "auto", kind: str = "auto") -> None:
        self.shared_dim, self.kind = shared_dim, kind

    def declare(self) -> Identification:
        check_choice("kind", self.kind, ("auto", "views", "one_factor"))
        one_factor, setting = self.kind == "one_factor", self.setting
        size = 0 if one_factor and is_auto(self.shared_dim) else self.shared_dim
        size = check_block_size("shared_dim", size, setting.latent_dim, setting.init, minimum=0)
        return Identification(evidence={"shared_dim_": size, "kind_": "one_factor" if one_factor else "views"})

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        """The shared directions that explain most, and then the leading ones of those that change."""
        directions, table = _compare(wide.codes)
        shared = orthonormal(directions[:, : int(table["shared"].sum())])
        shared = shared @ torch.linalg.eigh(shared.T * wide.scale.square() @ shared).eigenvectors.flip(1)
        size = max(0, count - 1) if is_auto(self.shared_dim) else int(self.shared_dim)
        return wide.leading(shared[:, :size], count)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        found, directions, axes = self._decide(codes)
        size, dim = found.evidence["shared_dim_"], self.setting.latent_dim
        blocks: list[Any] = [range(size)] if size else []
        if found.evidence["kind_"] == "views":
            return replace(found, directions=directions, blocks=blocks)
        noises = directions @ torch.block_diag(torch.eye(size), axes)
        causal = causal_directions(codes @ noises, size)
        blocks += [[j] for j in range(size, dim)]
        return replace(found, directions=noises @ causal, blocks=blocks).having(to_noise=causal.inverse())

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return self.found if self.setting.init == "random" else self._decide(codes)[0]

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        weight, size, evidence = self.setting.penalty_weight, self._size, self.found.evidence
        penalties: dict[str, Penalty] = {"agreement": AgreementPenalty(weight, size)} if size else {}
        if evidence["kind_"] == "one_factor":
            penalties["one_change"] = penalty = OneChangePenalty(weight, self.setting.latent_dim, size)
            penalty.to_noise.copy_(evidence.get("to_noise", penalty.to_noise))
        return penalties

    def start_prior(self, factors: Factors) -> nn.Module:
        prior = self.prior(factors.frame)
        if self.setting.init == "affine":
            factors = factors.turned(random_rotation(self.setting.latent_dim))
        return super().start_prior(replace(factors, prior=prior))

    def review(self, factors: Factors) -> Identification:
        if self.setting.init != "random":
            return self.found
        directions, table = _compare(factors.z)
        single = self._changes(factors.z, directions, self._size)[1]
        return self.found.having(shared_dim_evidence_=table, one_at_a_time=single)

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        z, x, size = factors.z, factors.rows.x, self._size
        weight, bias = canonical_blocks(z, x, size)
        if self.found.evidence["kind_"] == "one_factor":
            single, bias[size:] = canonical_form(z[..., size:], x)
            weight[:, size:] = torch.cat([torch.zeros(size, len(single)), single])
        return weight, bias

    def assess(self, factors: Factors) -> Assessment:
        z = factors.z if self.setting.mixing.affine or factors.held.sum() < 100 else factors.z[factors.held]
        return assess_pairs(z, factors.names, self._size, self.found.evidence["kind_"] == "one_factor")

    def findings(self, factors: Factors) -> list[str]:
        evidence = self.found.evidence
        count = int(evidence["shared_dim_evidence_"]["shared"].sum())
        if count == self.setting.latent_dim:
            return ["The two views do not differ, so nothing is identified."]
        if evidence["kind_"] == "one_factor":
            return (
                []
                if evidence["one_at_a_time"]
                else ["Pairs do not change one factor at a time, so none is identified."]
            )
        if count == 0:
            return ["The views share no direction closely, so nothing is identified. Check that the rows are paired."]
        if count != self._size:
            return [f"The views share {count} directions, not shared_dim={self._size}. See shared_dim_evidence_."]
        return []

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        fit_flow(flow, Rows(x=codes.code)[fitting], paired_entropy)

    @property
    def _size(self) -> int:
        return self.found.evidence["shared_dim_"]

    def _decide(self, codes: Tensor) -> tuple[Identification, Tensor, Tensor]:
        """Decide the kind and size. Also return directions, the shared first, and the axes of change in the others."""
        directions, table = _compare(codes)
        count, kind, auto = int(table["shared"].sum()), self.found.evidence["kind_"], is_auto(self.shared_dim)
        count = count if auto else min(count, self._size)
        axes, single = self._changes(codes, directions, count)
        if self.kind == "auto" and single and self.setting.latent_dim - count > 1:
            kind = "one_factor"
        size = count if auto or kind == "one_factor" else self._size
        found = self.found.having(kind_=kind, shared_dim_=size, shared_dim_evidence_=table, one_at_a_time=single)
        return found, directions, axes

    def _changes(self, codes: Tensor, directions: Tensor, shared_dim: int) -> tuple[Tensor, bool]:
        if shared_dim == self.setting.latent_dim:
            return torch.zeros(0, 0), False
        return change_axes((codes[:, 1] - codes[:, 0]) @ directions[:, shared_dim:])


def _compare(codes: Tensor) -> tuple[Tensor, Any]:
    directions, disagreement = rank_by_agreement(codes)
    # When one factor changes at a time, each changes in few pairs, so shared directions must also stand apart.
    limit = min(SHARED, SHARED_RATIO * float(disagreement.max()) + 1e-6)
    return directions, block_evidence("shared_dim", disagreement, "disagreement", "shared", limit)
