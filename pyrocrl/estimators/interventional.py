"""Causally connected factors, from experiments."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrocrl.estimators.causal_queries import CausalQueries
from pyrocrl.geometry.linear import group_moments, random_rotation
from pyrocrl.inference.batches import Rows
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import plain
from pyrocrl.io.options import check_choice
from pyrocrl.io.stored import read
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.pretraining import Labels, PinnedValues, PretrainingLoss
from pyrocrl.models.frame import Frame
from pyrocrl.models.interventions import CutSupportPenalty, InterventionalPrior, Kind, PinPenalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.scm import LatentSCM
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.interventions.declared import factor_names, read_targets, read_values, target_names, value_units
from pyrocrl.signatures.interventions.equations import fit_equations
from pyrocrl.signatures.interventions.graph import is_nonlinear, learn_graph
from pyrocrl.signatures.interventions.structure import structure_of
from pyrocrl.signatures.interventions.subspace_search import codes_from_experiments
from pyrocrl.signatures.interventions.targets import Declared, Discovery, assume, discover


class Interventional(CausalQueries):
    """Recover factors that cause each other, and their graph, from rows labelled by experiment.

    Assumes that the rows are an injective polynomial of the factors. A factor that some experiment pins, or cuts from
    its parents, is identified up to shift and scale; the others remain in ``blocks_``. Factors have mean 0 and
    standard deviation 1 in the control, unless ``values`` gives them units.

    Parameters
    ----------
    control
        The label of the rows without intervention.
    targets
        For the experiments where it is known, label -> the name, or names, of the factors hit.
    values
        For hard interventions where it is known, label -> do-value, or label -> {name: do-value}.
    kind
        ``"hard"``, ``"perfect"`` or ``"imperfect"`` for all experiments, or ``"auto"`` to decide for each.
    mechanisms
        ``"linear"``, ``"neural"``, or ``"auto"`` to take neural ones where they fit clearly better.

    The other options are those of `LatentEstimator`. The penalties are at the sites ``"do"`` and ``"ioss"``.
    """

    control: Hashable
    targets: Mapping[Hashable, Any] | None
    values: Mapping[Hashable, Any] | None
    kind: str
    mechanisms: str

    def __init__(
        self,
        latent_dim: int | str = "auto",
        control: Hashable = "ctrl",
        targets: Mapping[Hashable, Any] | None = None,
        values: Mapping[Hashable, Any] | None = None,
        kind: str = "auto",
        *,
        mechanisms: str = "auto",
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

    def _check_setting(self) -> None:
        check_choice("kind", self.kind, ("auto", "hard", "perfect", "imperfect"))
        check_choice("mechanisms", self.mechanisms, ("auto", "linear", "neural"))
        control = plain(self.control)
        if not isinstance(control, Hashable) or control not in set(self.environments_):
            raise ValueError(
                f"control={self.control!r} is not among the labels in env: {listing(self.environments_, 20)}. "
                "Set control to the label of the rows without intervention."
            )
        super()._check_setting()
        self.environments_.sort(key=lambda label: label != control)
        if self.values and self.kind not in ("auto", "hard"):
            raise ValueError(f"values are for hard interventions, but kind={self.kind!r}. Use kind='auto' or 'hard'.")
        self._given_values()
        self._names = factor_names(target_names(self._given_targets()), self.latent_dim_)
        self.mechanisms_ = "neural" if self.mechanisms == "neural" else "linear"

    def _given_targets(self) -> dict[Hashable, list[str]]:
        return read_targets(self.targets, self.environments_, self.latent_dim_)

    def _given_values(self) -> dict[Hashable, dict[str | None, float]]:
        return read_values(self.values, self._given_targets(), self.environments_, self.latent_dim_)

    def _make_prior(self, frame: Frame) -> nn.Module:
        scm = LatentSCM(self._names, torch.zeros(self.latent_dim_, self.latent_dim_), self.mechanisms_, "flexible")
        return InterventionalPrior(scm, len(self.environments_))

    def _make_penalties(self, prior: Any) -> dict[str, Penalty]:
        return {"do": PinPenalty(self.penalty_weight, prior), "ioss": CutSupportPenalty(self.penalty_weight, prior)}

    def _revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        return codes_from_experiments(read(rows.x), rows.env, codes, fitting)

    def _lesson(self, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        targets = self._given_targets()
        declared = torch.tensor(
            [[name in targets.get(label, []) for name in self._names] for label in self.environments_]
        )
        table, encoder = self._value_table(declared), self.guide_.encoder
        if ((table - table.nanmean(0)).abs() > 0).any(0).all():
            return PinnedValues(encoder, table), rows[~table.isnan().all(1)[rows.env]]
        return (Labels(encoder, len(table)), rows) if len(table) > self.latent_dim_ else None

    def _start_factors(self, rows: Rows, codes: Tensor) -> None:
        targets, values, dim = self._given_targets(), self._given_values(), self.latent_dim_
        names, labels = target_names(targets), self.environments_
        declared = Declared(
            known=torch.tensor([label in targets for label in labels]),
            targets=torch.tensor([[name in targets.get(label, []) for name in names] for label in labels]).bool(),
            hard=torch.tensor(
                [code > 0 and (self.kind == "hard" or label in values) for code, label in enumerate(labels)]
            ),
            kind=None if self.kind == "auto" else Kind[self.kind.upper()],
            nonlinear=None if self.mechanisms == "auto" else self.mechanisms == "neural",
        )
        if self.init == "geometric":
            many_columns = self._is_polynomial and self.n_features_in_ >= 5 * dim
            found = discover(codes, rows.env, self._encoder_errors(rows), declared, many_columns)
        else:
            found = assume(random_rotation(dim), declared)
        order = self._order(found, names)
        self.model_.frame.compose(found.frame[:, order])
        self._prior.kinds.copy_(found.kinds[:, order])
        self._identified = found.identified[order].numpy()
        if self.init == "geometric":
            self._describe(rows, resume=False)

    def _finish(self, rows: Rows) -> None:
        self._describe(rows, resume=self.init == "geometric")
        loc, scale = self._units(self._factors(rows), rows.env)
        self.model_.frame.compose(scale.diag(), loc)
        self.scm_.loc.copy_(loc)
        self.scm_.scale.copy_(scale)

    def _findings(self, rows: Rows) -> list[str]:
        findings = super()._findings(rows)
        if unseen := [label for label, hit in self.targets_.items() if not hit]:
            findings.append(
                f"No target was found for {listing(unseen, 30)}: their effect is too slight to see or place."
            )
        if self.blocks_:
            findings.append(
                f"The experiments do not single out every factor: {self.blocks_} are identified only as blocks. "
                "Each factor needs a hard or perfect intervention of its own."
            )
        differing = [label for label, hit in self._given_targets().items() if set(hit) - set(self.targets_[label])]
        if differing:
            findings.append(f"The data contradict the targets given for {listing(differing)}. See targets_.")
        return findings

    def _order(self, found: Discovery, names: list[str]) -> list[int]:
        """Named factors go to their places, and the others follow the first experiment that hits them."""
        named = dict(zip(names, found.named.tolist(), strict=True))
        first_hit = torch.cat([found.kinds > 0, torch.ones(1, self.latent_dim_).bool()]).int().argmax(0)
        others = (j for j in first_hit.argsort(stable=True).tolist() if j not in named.values())
        return [named[name] if name in named else next(others) for name in self._names]

    @torch.no_grad()
    def _encoder_errors(self, rows: Rows) -> Tensor | None:
        """The encoder's error on a row that the model simulates from each code, if the model is exact enough."""

        def errors(part: Rows) -> Tensor:
            z, x = self._factors(part), read(part.x)
            drawn = self.model_.x_dist(z, x, **part.given).sample()
            return self._encode(part.having(x=drawn.masked_fill(x.isnan(), torch.nan))) - z

        return rows.mapped(errors) if self._is_polynomial else None

    def _describe(self, rows: Rows, resume: bool) -> None:
        """Standardise the factors on the control, then learn their graph and equations."""
        control, kinds = rows[rows.env == 0], self._prior.kinds.clone()
        self.model_.frame.compose(*canonical_form(self._factors(control), control.x, reorder=False, flip=not resume))
        z, identity = self._factors(rows), torch.eye(self.latent_dim_)
        setting = (z, rows.env, identity, kinds > 0, (kinds == Kind.HARD).any(0), ~(kinds == Kind.IMPERFECT).any(1))
        if self.mechanisms == "auto" and not resume:
            self.mechanisms_ = "neural" if is_nonlinear(structure_of(*setting, nonlinear=True)) else "linear"
        structure = structure_of(*setting, nonlinear=self.mechanisms_ == "neural")
        mixed = torch.from_numpy(~self._identified)
        structure = structure.with_loose_pins(kinds == Kind.HARD, ~mixed)
        one_block = mixed & mixed[:, None] & (kinds[:, :, None] == kinds[:, None]).all(0)
        graph = learn_graph(structure, forbidden=one_block)
        edges = graph.probability > 0
        # The graph's shears are between factors of unit pooled spread.
        units = (structure.frame.diagonal()[:, None] / structure.frame.diagonal()).flatten()
        self._edge_probability = graph.probability.numpy()
        self._shear_covariance = (graph.shear_covariance * units * units[:, None]).numpy()
        resume = resume and torch.equal(edges, self.scm_.mechanisms.adjacency)
        if not resume:
            if self.mechanisms == "auto" and not edges.any():
                self.mechanisms_ = "linear"
            self._attach_prior()
            self._prior.kinds.copy_(kinds)
            self.scm_.mechanisms.adjacency.copy_(edges)
        fit_equations(self._prior, z, rows.env, resume)
        self._fix_values(z, rows.env)

    def _value_table(self, pinned: Tensor) -> Tensor:
        """The given do-values of the ``pinned`` cells, environments by factors, and NaN elsewhere."""
        table = torch.full(self._prior.kinds.shape, torch.nan)
        for label, given in self._given_values().items():
            code = self.environments_.index(label)
            for j in pinned[code].nonzero().flatten().tolist():
                table[code, j] = given.get(self._names[j], given.get(None, torch.nan))
        return table

    def _units(self, z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
        return value_units(group_moments(z, env)[1], self._value_table(self._prior.kinds == Kind.HARD))

    @torch.no_grad()
    def _fix_values(self, z: Tensor, env: Tensor) -> None:
        """Hold given do-values, in the standardised units that training uses, instead of learning them."""
        table, (loc, scale) = self._value_table(self._prior.kinds == Kind.HARD), self._units(z, env)
        self._prior.given.copy_(~table.isnan())
        self._prior.loc.copy_(torch.where(table.isnan(), self._prior.loc, (table - loc) / scale))
