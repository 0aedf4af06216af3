"""The signatures of one fit, acting as one. Directions merge and penalties add; one of them supplies the prior."""

import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import UNIDENTIFIED, Assessment, Claim
from pyrocrl.diagnostics.report import Picture
from pyrocrl.geometry.subspaces import completed, orthonormal
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.fit import Fit
from pyrocrl.io.labels import MIN_LABEL_ROWS, check_sizes
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.base import Mixing
from pyrocrl.mixing.charts import Chart
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.pretraining import PretrainingLoss
from pyrocrl.mixing.wide_code import Wide, independent_columns
from pyrocrl.models.penalties import ViewedPenalty
from pyrocrl.progress import stage
from pyrocrl.signatures.base import Factors, Identification, Setting, Signature
from pyrocrl.signatures.canonical import canonical_form, canonical_rest
from pyrocrl.signatures.folds import assess_on_folds, refitted_factors
from pyrocrl.signatures.inputs import rows_for, search_together
from pyrocrl.signatures.measured import Measured
from pyrocrl.signatures.merging import Part, combined, merged, places
from pyrocrl.signatures.refits import NUM_REFITS, agreement, components_again, refit_errors, refit_rows, solver

_BENT = Claim(
    UNIDENTIFIED,
    "A neural decoder can bend the factors into many shapes, so their shape is no evidence here.",
    "Add labels, or use decoder='polynomial' if one explains the data.",
)


class Combination:
    """Bound copies of signatures, in order. The factors are in the order of the ``owner``, which supplies the prior.

    ``columns[k][j]`` is the factor that stands for the j-th direction of the k-th signature.
    """

    def __init__(self, signatures: Sequence[Signature], mixing: Mixing, options: Mapping[str, Any]) -> None:
        self.mixing, self.members, weight = mixing, list[Signature](), options.get("penalty_weight")
        for each in signatures:
            labels = mixing.spec.labels.get(self._label(each), []) if each.label else []
            own_weight = each.penalty_weight if weight is None else weight
            self.members.append(each.bound(Setting(mixing, labels, options["init"], options["max_steps"], own_weight)))
        self.columns = [list(range(mixing.latent_dim)) for _ in signatures]

    def __copy__(self) -> "Combination":
        twin = object.__new__(Combination)
        vars(twin).update(vars(self), members=[copy(each) for each in self.members])
        return twin

    @property
    def owner(self) -> Signature:
        return max(self.members, key=lambda each: each.precedence)

    @property
    def names(self) -> list[str]:
        for each, columns in sorted(self._pairs(), key=lambda pair: pair[0] is not self.owner):
            if each.found.names is not None and (each is self.owner or not each.anchors):
                return [each.found.names[j] for j in np.argsort(columns)]
        return [f"z{j}" for j in range(self.mixing.latent_dim)]

    @property
    def holds_encoder(self) -> bool:
        return any(each.holds_encoder for each in self.members)

    def build(self) -> Fit:
        """Create untrained programs."""
        fit = self.mixing.build(self.owner.prior, self.holds_encoder)
        self._attach(fit, fit.model.prior)
        return fit

    @stage("Finding the factors")
    def start(self, fit: Fit, rows: Rows) -> None:
        """Set the frame, prior and penalties from the training rows, whose codes the frame makes white."""
        codes, frames, sound = fit.factors(rows), [], list[list[Tensor]]()
        dim, alone, firm = self.mixing.latent_dim, len(self.members) == 1, codes.new_zeros(codes.shape[-1], 0)
        for each in self.members:
            own = rows_for(each, rows.having(code=codes))
            if each.setting.init != "geometric":
                each.found = each.guess(own.code, own)
            else:
                fixed = merged(sound, dim).having(error=fit.error(rows.first_view()), firm=firm)
                each.found = _checked(each, each.identify(own.code, own, fixed), dim)
            frames.append(torch.eye(dim) if each.found.directions is None else completed(each.found.directions.float()))
            if not alone and each.setting.init == "geometric":
                seen = Factors(own.code @ frames[-1], self.names, torch.ones(len(own), dtype=torch.bool), own)
                blocks, presumed = each.fixes(seen), each.found.evidence.get("presumed", [False] * dim)
                sound.append([frames[-1][:, block] for block in blocks])
                singles = [j for j, *others in blocks if not others and not presumed[j]]
                firm = torch.cat([firm, frames[-1][:, singles]], 1)
        frame = self._merge(frames, sound) if sound else frames[self.members.index(self.owner)]
        if not alone and any(each.anchors for each in self.members):
            self._name()
        if sound:
            frame = frame @ canonical_form(codes @ frame, rows.x, reorder=False)[0]
        fit.model.frame.compose(frame)
        prior, turns = (
            fit.model.prior,
            [own.inverse() @ frame[:, k] for own, k in zip(frames, self.columns, strict=True)],
        )
        if self.owner.found.directions is not None or self.owner.setting.init != "random":
            prior = self.owner.start_prior(self._factors(self.owner, fit, rows))
        self._attach(fit, prior, turns)
        self._start_assay(fit, rows)

    @stage("Describing the factors")
    def finish(self, fit: Fit, rows: Rows) -> None:
        """Give the trained factors their canonical form, and derive what else the signatures report."""
        for each in self.members:
            each.found = each.review(self._factors(each, fit, rows))
        factors = self._factors(self.owner, fit, rows)
        if len(self.members) == 1:
            weight, bias = self.owner.canonical(factors)
        elif (count := 1 + max(self._claimed, default=-1)) < self.mixing.latent_dim:
            weight, bias = canonical_rest(factors.z, factors.rows.x, count, reorder=False)
        else:
            weight, bias = canonical_form(factors.z, factors.rows.x, False, False)
        self._compose(fit, weight, bias)
        if (prior := self.owner.finish_prior(self._factors(self.owner, fit, rows))) is not fit.model.prior:
            self._attach(fit, prior)
        for each, columns in self._pairs():
            if (units := each.units(self._factors(each, fit, rows))) is not None:
                loc, scale = (
                    part[np.argsort(columns)].nan_to_num(usual) for part, usual in zip(units, (0, 1), strict=True)
                )
                self._compose(fit, scale.diag(), loc)
                fit.model.prior = self.owner.rescale_prior(self._factors(self.owner, fit, rows), loc, scale)
        self._start_assay(fit, rows)

    def findings(self, fit: Fit, rows: Rows, explained: bool) -> list[str]:
        """What a signature leaves open is no finding if the others settle every factor.

        Nor is the factors' shape, unless the decoder has ``explained`` the rows.
        """
        is_open = len(self.owner.found.evidence.get("settled", ())) < self.mixing.latent_dim
        asked = [each for each in self.members if each.anchors or (is_open and (explained or each.holds_encoder))]
        return [finding for each in asked for finding in each.findings(self._factors(each, fit, rows))]

    def assess(self, fit: Fit, rows: Rows, affine: bool, z: Tensor | None = None) -> Assessment:
        """Test the fit's factors, or else ``z``. ``affine`` says whether the codes are known to be an affine image."""
        parts = []
        for each, columns in self._pairs():
            factors = self._factors(each, fit, rows, z=z)
            found = assess_on_folds(each, factors)
            if not affine and not each.holds_encoder:
                found.claims = [_BENT] * len(columns)
            found.premises = found.premises or [each.premise]
            parts.append(Part(type(each).__name__, found, each.found.groups, columns))
        return parts[0].assessment if len(parts) == 1 else combined(parts, self.names)

    def confirmed_by_held_out(self, fit: Fit, rows: Rows, held: Tensor) -> Tensor:
        """Mask the factors that a network did not only fit in its training rows: they pass in the ``held`` ones too."""
        passed = torch.ones(self.mixing.latent_dim, dtype=torch.bool)
        for each, columns in self._pairs():
            if each.holds_encoder and each.refittable and not each.anchors and held.sum() >= MIN_LABEL_ROWS:
                verdicts = [each.assess(self._factors(each, fit, rows, mask)) for mask in (None, held)]
                seen, unseen = (found.factor_table(self.names)["verdict"].to_numpy() for found in verdicts)
                passed[columns] &= torch.from_numpy((seen == UNIDENTIFIED) | (unseen != UNIDENTIFIED))
        return passed

    @stage("Refitting")
    def stability(self, fit: Fit, rows: Rows) -> Tensor:
        """Each factor's correlation with itself as other rows find it, by the signature that finds it most surely."""
        rows = refit_rows(rows, fit.factors(rows))
        z, rows = rows.get("z"), rows.having(z=None)
        stability = components_again(z, rows, [j for j in range(z.shape[-1]) if j not in self._claimed])
        searched = self.mixing.searched_again(fit, rows, self)
        for each, columns in self._pairs():
            factors, own = self._factors(each, fit, rows), [j for block in each.found.groups for j in block]
            if each.anchors:
                found = each.found.evidence["validation"][3][each.observed(columns).named].float()  # type: ignore[union-attr]
            else:
                found = each.found.evidence.get("stability")
                found = (agreement(factors.z, refitted_factors(each, factors)) if found is None else found)[own]
                found = found if searched is None else found.minimum(agreement(z, searched)[columns][own])
            places = [columns[j] for j in own]
            stability[places] = stability[places].maximum(found)
        return stability.clamp(0, 1)

    def readings(self, z: Tensor, distance: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        each, columns = next((each, columns) for each, columns in self._pairs() if isinstance(each, Measured))
        return each.readings(z[:, columns], distance)

    def frame_errors(self, sample: Rows) -> Tensor:
        """Each of the standardised factors ``x`` takes those of the signature that puts it in the smallest block."""
        dim = self.mixing.latent_dim
        errors, sizes = torch.zeros(NUM_REFITS, dim, dim), [dim + 1] * dim
        for each, columns in self._pairs():
            if not each.refittable or each.setting.init != "geometric" or (each.anchors and self.mixing.readout_dim):
                continue
            rows = rows_for(
                each, sample.having(x=sample.get("x")[..., columns], **({} if each.anchors else {"measured": None}))
            )
            drawn = refit_errors(solver(each, warm=True), rows.get("x"), rows, each.found.groups)
            for j, size in ((j, len(block)) for block in each.found.groups for j in block):
                if size < sizes[columns[j]]:
                    errors[:, columns, columns[j]], sizes[columns[j]] = drawn[:, :, j], size
        return errors

    def pictures(self, fit: Fit, sample: pd.DataFrame, labels: Mapping[str, np.ndarray]) -> list[Picture]:
        return [
            picture
            for each, columns in self._pairs()
            for picture in each.pictures(sample.iloc[:, columns], labels[self._label(each)], fit.model.prior)
        ]

    def search(self, wide: Wide, rows: Rows, count: int) -> Tensor:
        return search_together(self.members, wide, rows, count)

    def curved_values(self, wide: Wide, rows: Rows) -> Tensor | None:
        return next((values for each in self.members if (values := each.curved_values(wide, rows)) is not None), None)

    def unusable_rows(self, codes: Tensor) -> Tensor:
        """A row that one signature cannot use may be just what another needs."""
        return torch.stack([each.unusable_rows(codes) for each in self.members]).all(0)

    def check_rows(self, rows: Rows) -> None:
        for name, labels in self.mixing.spec.labels.items():
            if name not in rows.tensors:  # batches, whose sensors were undone
                continue
            pooled = all(each.pools_labels for each in self.members if each.label and self._label(each) == name)
            check_sizes(rows.get(name), labels, self.mixing.latent_dim, name, pooled)

    def revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        return self.owner.revise_codes(rows, codes, fitting)

    def pretraining(self, encoder: Encoder, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        return self.owner.pretraining(encoder, rows.having(domain=None, measured=None))

    def straighten(self, charts: Sequence[Chart], targets: Tensor) -> Tensor | None:
        """Several signatures need the same white codes, so none of them may bend those."""
        return self.owner.straighten(charts, targets) if len(self.members) == 1 else None

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        holder = max(
            (each for each in self.members if each.holds_encoder), key=lambda each: (each.anchors, each.precedence)
        )
        holder.fit_flow(flow, codes, fitting)

    def get_state(self) -> list[dict[str, Any]]:
        return [
            {
                "blocks": each.found.groups,
                "names": each.found.names,
                "evidence": each.found.evidence,
                "columns": columns,
            }
            for each, columns in self._pairs()
        ]

    def set_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        self.columns = [list(state["columns"]) for state in states]
        for each, state in zip(self.members, states, strict=True):
            each.found = Identification(None, state["blocks"], state["names"], state["evidence"])

    @property
    def _claimed(self) -> set[int]:
        """The factors that some signature solved for."""
        return {columns[j] for each, columns in self._pairs() for block in each.found.groups for j in block}

    def _pairs(self) -> list[tuple[Signature, list[int]]]:
        return list(zip(self.members, self.columns, strict=True))

    def _label(self, signature: Signature) -> str:
        """Without a second label, the domains are those in ``env``."""
        return "domain" if signature.label == "domain" and "domain" in self.mixing.spec.labels else "env"

    def _factors(
        self, signature: Signature, fit: Fit, rows: Rows, held: Tensor | None = None, z: Tensor | None = None
    ) -> Factors:
        columns, names = self.columns[self.members.index(signature)], self.names
        z, held = (
            fit.factors(rows) if z is None else z,
            torch.ones(len(rows), dtype=torch.bool) if held is None else held,
        )
        own = rows_for(signature, rows.having(z=z[..., columns], held=held))
        shared = (fit.model.prior, fit.model.frame, fit.error(rows.first_view())) if signature is self.owner else ()
        z, held = own.get("z"), own.get("held")
        return Factors(z, [names[j] for j in columns], held, own.having(z=None, held=None), *shared)

    def _merge(self, frames: list[Tensor], sound: list[list[Tensor]]) -> Tensor:
        """Return the merged frame, in the owner's order, and tell each signature which of its factors are settled."""
        first = sorted(range(len(sound)), key=lambda k: not self.members[k].anchors)
        found, owner = merged([sound[k] for k in first], self.mixing.latent_dim), self.members.index(self.owner)
        assert found.directions is not None
        # What the owner found and could not confirm is still a better factor than any other direction.
        count, width = sum(map(len, self.owner.found.groups)), found.directions.shape[1]
        rest = independent_columns(torch.cat([orthonormal(found.directions), frames[owner][:, :count]], 1), 0.2)
        frame = completed(torch.cat([found.directions, rest[:, width:]], 1))
        columns = [places(own, each.found.groups, frame) for own, each in zip(frames, self.members, strict=True)]
        for block in (*self.owner.found.groups, range(count, len(frame))):  # named factors lead their block
            for j, column in zip(block, sorted(columns[owner][j] for j in block), strict=True):
                columns[owner][j] = column
        for each, own in zip(self.members, columns, strict=True):
            each.found = each.found.having(settled=[j for j, column in enumerate(own) if [column] in found.groups])
        self.columns = [[columns[owner].index(column) for column in own] for own in columns]
        return frame[:, columns[owner]]

    def _compose(self, fit: Fit, weight: Tensor, bias: Tensor) -> None:
        fit.model.frame.compose(weight, bias)
        for penalty in fit.model.penalties.values():
            penalty.reframe(weight)

    def _start_assay(self, fit: Fit, rows: Rows) -> None:
        if hasattr(fit.model, "assay"):
            fit.model.assay.start_from(fit.factors(rows.first_view()), rows.get("measured"))

    def _name(self) -> None:
        """Give the owner, and so its prior, the names that an anchoring signature knows. Its own declared ones stay."""
        names = self.names
        for each, columns in self._pairs():
            for (j,) in each.found.groups if each.anchors and each.found.names else ():
                name = (each.found.names or [])[j]
                if name not in names and re.fullmatch(r"z\d+", names[columns[j]]):
                    names[columns[j]] = name
        self.owner.found = replace(self.owner.found, names=names)

    def _attach(self, fit: Fit, prior: nn.Module, turns: Sequence[Tensor] = ()) -> None:
        """Give the model a prior and new penalties. ``turns`` lead from each signature's frame to the merged one."""
        fit.model.prior, fit.model.penalties = prior, nn.ModuleDict()
        pairs = any(each.paired for each in self.members)
        for k, (each, columns) in enumerate(self._pairs()):
            if (assay := each.observed(columns)) is not None:
                fit.model.assay = assay
            for name, penalty in each.penalties(prior if each is self.owner else None).items():
                if len(self.members) > 1:
                    penalty.reframe(turns[k] if turns else torch.eye(len(columns)))
                    penalty = ViewedPenalty(penalty, columns, self._label(each) == "domain", pairs and not each.paired)
                    name = f"{type(each).__name__}_{name}" if name in fit.model.penalties else name
                fit.model.penalties[name] = penalty


def _checked(signature: Signature, found: Any, dim: int) -> Identification:
    title = f"{type(signature).__name__}.identify"
    if not isinstance(found, Identification):
        raise ValueError(f"{title} must return an Identification, got {found!r:.80}.")
    if found.directions is not None:
        directions = torch.as_tensor(found.directions).detach().float()
        if directions.ndim != 2 or len(directions) != dim or directions.shape[1] > dim:
            raise ValueError(f"{title} must give directions of shape ({dim}, at most {dim}), got {directions.shape}.")
        if not directions.isfinite().all():
            raise ValueError(f"{title} gave directions that are not finite. Check its solver on these rows.")
        found = replace(found, directions=directions)
    if found.names is not None and (len(found.names) != dim or len(set(found.names)) < dim):
        raise ValueError(f"{title} must give {dim} distinct names or none, got {found.names!r:.80}.")
    return found
