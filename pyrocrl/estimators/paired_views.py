"""Factors from pairs of rows."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Report
from pyrocrl.estimators import fitting
from pyrocrl.estimators.diagnosis import Diagnosis
from pyrocrl.estimators.options import block_evidence, check_block_size
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.io.options import as_seed, check_choice
from pyrocrl.io.stored import paired
from pyrocrl.mixing.flows import paired_entropy
from pyrocrl.models.frame import Frame
from pyrocrl.models.pairs import AgreementPenalty, OneChangePenalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.priors import MixturePrior
from pyrocrl.signatures.canonical import canonical_blocks, canonical_form
from pyrocrl.signatures.pairs.changes import SHARED, causal_directions, change_axes, rank_by_agreement
from pyrocrl.signatures.pairs.checks import assess_pairs


class PairedViews(Diagnosis):
    """Recover what two views of the same thing share, or single factors from before-and-after pairs.

    Assumes that both rows of a pair are the same injective polynomial of their factors. The block that never changes
    within a pair is identified up to an affine map, and comes first in `transform`. If each pair differs by an
    intervention on one factor, and any causal links are linear, those factors are identified singly.

    Parameters
    ----------
    shared_dim
        The number of factors that never change within a pair, or ``"auto"``.
    kind
        ``"views"``, in which the other factors change freely, ``"one_factor"``, or ``"auto"`` to decide from the pairs.
        Under ``"one_factor"``, ``shared_dim`` is only an upper bound.

    The other options are those of `LatentEstimator`. The penalties are at the sites ``"agreement"`` and
    ``"one_change"``.

    Attributes
    ----------
    kind_, shared_dim_
        What was decided.
    shared_dim_evidence_
        For each size of block, 1 minus the correlation between views in its worst direction (``disagreement``), and
        whether that counts as ``shared``.
    """

    shared_dim: int | str
    kind: str
    shared_dim_: int
    shared_dim_evidence_: pd.DataFrame
    kind_: str
    _one_at_a_time: bool
    _saved = (*Diagnosis._saved, "shared_dim_", "shared_dim_evidence_", "kind_", "_one_at_a_time")

    _default_batch_size = 256

    def __init__(
        self,
        latent_dim: int | str = "auto",
        shared_dim: int | str = "auto",
        kind: str = "auto",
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

    def fit(self, X: Any, X_other: Any = None) -> Self:
        """Fit to pairs: row i of ``X_other`` is the other view of row i of ``X``, or its state afterwards."""
        draft, rows = fitting.begin(self, X)
        check_choice("kind", self.kind, ("auto", "views", "one_factor"))
        rows = draft._pairs(rows, X_other)
        fitting.settle_size(draft, rows)
        one_factor = self.kind == "one_factor"
        size = 0 if one_factor and self.shared_dim == "auto" else self.shared_dim
        draft.shared_dim_ = check_block_size("shared_dim", size, draft.latent_dim_, self.init, minimum=0)
        draft.kind_ = "one_factor" if one_factor else "views"
        fitting.complete(self, draft, rows)
        return self

    def fit_transform(self, X: Any, X_other: Any = None) -> Any:
        """Fit, then return the factors of ``X``."""
        return self.fit(X, X_other).transform(X)

    def prepare(self, X: Any, X_other: Any = None) -> dict[str, Tensor]:
        """Return the keyword arguments with which ``model_`` and ``guide_`` see pairs: ``x`` is (pairs, 2, columns)."""
        return self._pairs(self._standardize(X), X_other).read()

    def score(self, X: Any, X_other: Any = None) -> float:
        """Return the mean ELBO of a row, over both views if given, in the data's units and without penalties."""
        rows = self._standardize(X)
        return self._score(rows if X_other is None else self._pairs(rows, X_other))

    def diagnose(self, X: Any, X_other: Any = None) -> Report:
        """Test the method's assumptions on pairs, and say what they identify."""
        data = self._examine(X, None)
        return self._diagnose(data._replace(rows=self._pairs(data.rows, X_other)))

    def to_arviz(
        self, X: Any, X_other: Any = None, *, num_draws: int | None = None, random_state: int | None = 0
    ) -> Any:
        """As for the other estimators. The variables of ``X_other``, if it is given, end in ``_other``."""
        data = self._examine(X, None)
        groups = self._groups(data, num_draws, random_state)
        if X_other is not None:
            self._pairs(data.rows, X_other)
            other = self._groups(data._replace(rows=self._read(X_other, "X_other")), num_draws, as_seed(random_state))
            for name, (variables, _) in other.items():
                groups[name][0].update({f"{key}_other": variable for key, variable in variables.items()})
        return export.container(groups)

    def _pairs(self, rows: Rows, X_other: Any) -> Rows:
        if X_other is None:
            raise ValueError("PairedViews needs both views. Pass X_other, with one row for each row of X.")
        other = self._read(X_other, "X_other")
        if len(other) != len(rows):
            raise ValueError(
                f"X has {len(rows)} rows and X_other {len(other)}. Pass one row of X_other for each row of X."
            )
        return Rows(**{name: paired(part, other.tensors[name]) for name, part in rows.tensors.items()})

    def _make_prior(self, frame: Frame) -> nn.Module:
        return MixturePrior(self.latent_dim_, frame=frame)

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        penalties: dict[str, Penalty] = {}
        if self.shared_dim_:
            penalties["agreement"] = AgreementPenalty(self.penalty_weight, self.shared_dim_)
        if self.kind_ == "one_factor":
            penalties["one_change"] = OneChangePenalty(self.penalty_weight, self.latent_dim_, self.shared_dim_)
        return penalties

    def _entropy(self, z: Tensor) -> Tensor:
        return paired_entropy(z)

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        if self.init == "random":
            return
        directions, count = self._compare(codes)
        if self.shared_dim != "auto":
            count = min(count, self.shared_dim_)
        axes, self._one_at_a_time = self._changes(codes, directions, count)
        if self.kind == "auto" and self._one_at_a_time and self.latent_dim_ - count > 1:
            self.kind_ = "one_factor"
        if self.shared_dim == "auto" or self.kind_ == "one_factor":
            self.shared_dim_ = count
        self._attach_prior()
        frame = self.model_.frame
        frame.compose(directions if self.init == "geometric" else random_rotation(self.latent_dim_))
        if self.kind_ == "one_factor" and self.init == "geometric":
            frame.compose(torch.block_diag(torch.eye(count), axes))
            self._reframe(causal_directions(self._factors(rows), count))
        self.model_.prior.start_from(self._factors(rows).flatten(0, 1))

    def _compare(self, codes: Tensor) -> tuple[Tensor, int]:
        directions, disagreement = rank_by_agreement(codes)
        # When one factor changes at a time, each changes in few pairs, so shared directions must also stand apart.
        limit = min(SHARED, 0.1 * float(disagreement.max()) + 1e-6)
        self.shared_dim_evidence_ = block_evidence("shared_dim", disagreement, "disagreement", "shared", limit)
        return directions, int(self.shared_dim_evidence_["shared"].sum())

    def _changes(self, codes: Tensor, directions: Tensor, shared_dim: int) -> tuple[Tensor, bool]:
        if shared_dim == self.latent_dim_:
            return torch.zeros(0, 0), False
        return change_axes((codes[:, 1] - codes[:, 0]) @ directions[:, shared_dim:])

    def _reframe(self, weight: Tensor, bias: Tensor | float = 0.0) -> None:
        """Change the factors, keeping the coordinates that change one at a time."""
        self.model_.frame.compose(weight, bias)
        for penalty in self.model_.penalties.values():
            if isinstance(penalty, OneChangePenalty):
                penalty.to_noise.copy_(weight.inverse() @ penalty.to_noise)

    def _finish(self, rows: Rows) -> None:
        z, x, size = self._factors(rows), rows.x, self.shared_dim_
        if self.init == "random":
            self._one_at_a_time = self._changes(z, self._compare(z)[0], size)[1]
        weight, bias = canonical_blocks(z, x, size)
        if self.kind_ == "one_factor":
            single, bias[size:] = canonical_form(z[..., size:], x)
            weight[:, size:] = torch.cat([torch.zeros(size, len(single)), single])
        self._reframe(weight, bias)

    def _assess(self, rows: Rows, held: Tensor) -> Assessment:
        names, unseen = (
            list(self.get_feature_names_out()),
            rows if self._is_polynomial or held.sum() < 100 else rows[held],
        )
        return assess_pairs(self._factors(unseen), names, self.shared_dim_, self.kind_ == "one_factor")

    def _findings(self, rows: Rows) -> list[str]:
        return super()._findings(rows) + self._block_findings()

    def _block_findings(self) -> list[str]:
        count = int(self.shared_dim_evidence_["shared"].sum())
        if count == self.latent_dim_:
            return ["The two views do not differ, so nothing is identified."]
        if self.kind_ == "one_factor":
            return [] if self._one_at_a_time else ["Pairs do not change one factor at a time, so none is identified."]
        if count == 0:
            return ["The views share no direction closely, so nothing is identified. Check that the rows are paired."]
        if count != self.shared_dim_:
            return [f"The views share {count} directions, not shared_dim={self.shared_dim_}. See shared_dim_evidence_."]
        return []
