"""Factors from pairs of rows: the directions that they share, and those that change one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.diagnostics.checks import BLOCK, COMPLETES_BLOCK, IDENTIFIED, UNIDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import ON_A_LINE, SHARED, SHARED_RATIO
from pyrocrl.geometry.linear import affine_regression, covariance, inverse_root, random_rotation
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.options import check_choice, is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.pretraining import fit_flow, paired_entropy
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.models.pairs import AgreementPenalty, OneChangePenalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import block_evidence, canonical_blocks, canonical_form, check_block_size


def rank_by_agreement(codes: Tensor) -> tuple[Tensor, Tensor]:
    """For codes ``(pairs, 2, dim)``, return directions, most shared first, and 1 minus each one's correlation."""
    whitener = inverse_root(covariance(codes.flatten(0, 1)))
    change = (codes[:, 1] - codes[:, 0]) @ whitener
    values, axes = torch.linalg.eigh(change.T @ change / (2 * len(change)))
    return whitener @ axes, values.clamp_min(0)


@dataclass(frozen=True, eq=False)
class SharedBlock(Evidence):
    """The two views agree in ``size`` orthogonal directions. The mode is the eigenproblem of `rank_by_agreement`."""

    changes: Tensor
    size: int

    def __call__(self, temperature: float) -> None:
        block = orthonormal(sample_frame(self.changes.shape[1], self.size))
        pyro.factor("agreement", -(self.changes @ block).square().sum() / 2)


@dataclass(frozen=True, eq=False)
class OneChange(Evidence):
    r"""Within a pair one coordinate changes, so the white ``changes`` are sparse in the right frame.

    .. math:: n \log|\det W| - \sum_{i,j} \sqrt{(w_j^\top \Delta_i)^2 + t^2}

    is the likelihood of independent Laplace changes, smoothed at the temperature :math:`t`.
    """

    changes: Tensor
    temperatures = (0.3, 0.03, 0.003)

    def __call__(self, temperature: float) -> None:
        frame = sample_frame(self.changes.shape[1])
        sizes = ((self.changes @ frame).square() + temperature**2).sqrt().mean(0)
        pyro.factor("one_change", len(self.changes) * (frame.slogdet().logabsdet - sizes.log().sum()))


def change_axes(change: Tensor) -> tuple[Tensor, bool]:
    """Return a frame in which each row of ``change`` has one large coordinate, and whether that holds."""
    whitener = inverse_root(change.T @ change / len(change))
    white = change[torch.randperm(len(change))[:FEW_ROWS]] @ whitener
    frame, size = normalize(find_mode(OneChange(white)).frame, dim=0), white.norm(dim=1)
    large = white[size > 0.3 * size.quantile(0.9)] @ frame  # the direction of a small change is mostly noise
    closeness = normalize(large).square().amax(1)
    return whitener @ frame, float(closeness.median()) > ON_A_LINE and float(torch.linalg.cond(frame)) < 10


def causal_directions(noises: Tensor, shared_dim: int) -> Tensor:
    """The matrix from coordinates that change one at a time, ``(pairs, 2, dim)``, to the factors.

    In a linear SCM those coordinates are the noises. An intervention sets a factor without regard to its parents, so
    its new noise is the new value less the parents' part, which a regression on the earlier state reveals. Without
    causal links the regression finds nothing, and the matrix is the identity.
    """
    before, after = noises.double().unbind(1)
    change = (after - before)[:, shared_dim:]
    size, target = (change / change.square().mean(0).sqrt()).abs().max(1)
    matrix = torch.eye(noises.shape[2]).double()
    for j in range(shared_dim, len(matrix)):
        rows = (target == j - shared_dim) & (size > 0.1 * size.quantile(0.9))
        if rows.sum() < 5 * len(matrix):
            continue
        inputs, output = before[rows], after[rows][:, [j]]
        weight, bias = affine_regression(inputs, output)
        variances = (
            (output - inputs @ weight - bias).var() * torch.linalg.pinv(covariance(inputs)).diagonal() / len(inputs)
        )
        parents = (weight[:, 0].square() > 9 * variances) & (torch.arange(len(matrix)) != j)
        matrix[parents, j] = -weight[parents, 0]
    return matrix.float()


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
    premise = "each change within a pair is a change of true factors, and not of a fixed mixture of them"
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

    def evidence(self, codes: Tensor, rows: Rows) -> Evidence:
        changes = codes[:, 1] - codes[:, 0]
        return OneChange(changes) if self.found.evidence["kind_"] == "one_factor" else SharedBlock(changes, self._size)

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
        axes, single = self._changes(codes, directions, self.setting.latent_dim if self.kind == "views" else count)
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


def assess_pairs(z: Tensor, names: Sequence[str], shared_dim: int, one_factor: bool) -> Assessment:
    """Test factors ``(pairs, 2, latent_dim)``, of which the first ``shared_dim`` should not change within a pair."""
    dim, shared, checks = z.shape[2], range(shared_dim), []
    directions, disagreement = rank_by_agreement(z)
    limit = min(SHARED, SHARED_RATIO * float(disagreement.max()) + 1e-6)
    for j in shared:
        value = float((z[:, 0, j] - z[:, 1, j]).square().mean() / (2 * z[..., j].var()))
        finding, advice = f"{names[j]} changes within pairs.", "Check that the rows are paired, or lower shared_dim."
        checks.append(Check("The block is shared", names[j], value, limit, True, finding, advice, shared))
    least = float(disagreement[shared_dim]) if shared_dim < dim else 0.0
    finding, advice = "Directions outside the block do not change within pairs either.", "Set shared_dim='auto'."
    checks.append(
        Check("The views differ enough", "the other factors", least, limit, False, finding, advice, range(dim))
    )
    rest = (
        COMPLETES_BLOCK
        if shared_dim
        else Claim(UNIDENTIFIED, "The views share no direction.", "Check that the rows are paired.")
    )
    if one_factor and shared_dim < dim:
        single = change_axes((z[:, 1] - z[:, 0]) @ directions[:, shared_dim:])[1]
        finding, advice = "Pairs do not change one factor at a time.", "Use kind='views', which finds the shared block."
        changing = range(shared_dim, dim)
        checks.append(Check("One factor changes at a time", "all pairs", single, 0.5, False, finding, advice, changing))
        rest = Claim(IDENTIFIED, "Some pairs differ by an intervention on it alone.")
    claim = Claim(BLOCK if shared_dim > 1 else IDENTIFIED, "It is in the one block that pairs share.")
    caveat = "A factor that the views happen never to change counts as shared."
    return Assessment([claim] * shared_dim + [rest] * (dim - shared_dim), checks, [caveat])
