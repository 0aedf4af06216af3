"""Causally connected factors, from experiments."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.geometry.linear import random_rotation
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import needed_rows, ordered, plain
from pyrocrl.io.options import check_choice
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.flows import fit_flow, labelled_entropy
from pyrocrl.mixing.pretraining import Labels, PinnedValues, PretrainingLoss
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.frame import Frame
from pyrocrl.models.interventions import CutSupportPenalty, InterventionalPrior, Kind, PinPenalty
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.scm import LatentSCM
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.interventions.checks import assess_experiments
from pyrocrl.signatures.interventions.declared import Knowledge, value_units
from pyrocrl.signatures.interventions.directions import experiment_directions
from pyrocrl.signatures.interventions.discovery import Discovery
from pyrocrl.signatures.interventions.equations import fit_equations
from pyrocrl.signatures.interventions.graph import is_nonlinear, learn_graph
from pyrocrl.signatures.interventions.small import among, declared_among, large_labels
from pyrocrl.signatures.interventions.spared import spared_factors
from pyrocrl.signatures.interventions.structure import structure_of
from pyrocrl.signatures.interventions.subspace_search import codes_from_experiments
from pyrocrl.signatures.interventions.summary import Summary, unsettled_blocks
from pyrocrl.signatures.interventions.targets import assume, discover


class Interventions(Signature):
    """Factors that cause each other, and their graph, from rows labelled by experiment in ``env``.

    Assumes that the rows are an injective polynomial of the factors. A factor that some experiment pins, or cuts from
    its parents, is identified up to shift and scale; the others remain in ``blocks_``. Factors have mean 0 and
    standard deviation 1 in the control, unless ``values`` gives them units. The penalties are at the sites ``"do"``
    and ``"ioss"``. The estimator gains ``counterfactual`` and ``effect``.

    Parameters
    ----------
    control
        The label of the rows without intervention, or a list of such labels, which are pooled under the first.
    targets
        For the experiments where it is known, label -> the name, or names, of the factors hit.
    values
        For hard interventions where it is known, label -> do-value, or label -> {name: do-value}.
    kind
        ``"hard"``, ``"perfect"`` or ``"imperfect"`` for all experiments, or ``"auto"`` to decide for each.
    mechanisms
        ``"linear"``, ``"neural"``, or ``"auto"`` to take neural ones where they fit clearly better.
    separator
        The text between the parts of a label that names a combination, as ``"+"`` in ``"A+B"``. A tuple needs none.

    Attributes
    ----------
    graph_
        The acyclic graph. Nodes carry ``identified``; edges carry ``probability``, and ``weight`` if linear.
    targets_
        The factors that each experiment hit. For an imperfect one, the block that holds its target.
    kinds_
        Each experiment's kind: ``"hard"``, ``"perfect"``, ``"imperfect"``, or ``"none"`` if it had no visible effect.
    values_
        The value at which each hard experiment pinned its targets.
    blocks_
        The factors that are not identified singly, grouped by the experiments that hit them.
    scm_, mechanisms_
        The fitted equations, as a Pyro program with one site for each factor, and whether they are linear or neural.

    Examples
    --------
    >>> data = crl.datasets.make_interventions(300, 2, num_columns=10, random_state=0)
    >>> signature = crl.signatures.Interventions(control="ctrl", targets={"env1": "heat"})
    >>> crl.CausalRepresentation([signature], 2, progress=False).fit(data.X, data.env).targets_["env1"]
    ['heat']
    """

    label = "env"
    precedence = 4
    holds_encoder = True
    needs_errors = True
    pools_labels = True
    reads_dose = True

    def __init__(
        self,
        control: Any = "ctrl",
        targets: Mapping[Hashable, Any] | None = None,
        values: Mapping[Hashable, Any] | None = None,
        kind: str = "auto",
        *,
        mechanisms: str = "auto",
        separator: str | None = None,
    ) -> None:
        self.control, self.targets, self.values, self.kind, self.mechanisms = control, targets, values, kind, mechanisms
        self.separator = separator

    def order_labels(self, labels: list[Hashable]) -> list[Hashable]:
        controls = self._controls
        if not controls or not all(isinstance(label, Hashable) and label in set(labels) for label in controls):
            raise ValueError(
                f"control={self.control!r} is not among the labels in env: {listing(labels, 20)}. "
                "Set control to the label of the rows without intervention, or to a list of such labels."
            )
        return super().order_labels([controls[0], *(label for label in labels if label not in controls)])

    def reading(self, spec: DataSpec) -> DataSpec:
        if not (self.separator is None or isinstance(self.separator, str) and self.separator):
            raise ValueError(f"separator must be a text such as '+', or None, got {self.separator!r:.80}.")
        first, *others = self._controls
        return replace(spec, aliases=dict.fromkeys(others, first), combines=True, separator=self.separator)

    def declare(self) -> Identification:
        check_choice("kind", self.kind, ("auto", "hard", "perfect", "imperfect"))
        check_choice("mechanisms", self.mechanisms, ("auto", "linear", "neural"))
        if self.values and self.kind not in ("auto", "hard"):
            raise ValueError(f"values are for hard interventions, but kind={self.kind!r}. Use kind='auto' or 'hard'.")
        mechanisms = "neural" if self.mechanisms == "neural" else "linear"
        return Identification(names=self._known.names, evidence={"mechanisms_": mechanisms})

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        return experiment_directions(wide, rows.env, count)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        large = self._large(rows.env)
        codes, rows = codes[large[rows.env]], among(rows, large)
        mixing, errors = self.setting.mixing, rows.tensors.get("error")
        many_columns = mixing.affine and mixing.spec.num_columns >= 5 * mixing.latent_dim
        declared = declared_among(self._known.declared(self.kind, self.mechanisms), large)
        found = discover(codes, rows.env, None if errors is None else read(errors), declared, many_columns)
        found.kinds = found.kinds.new_zeros(len(large), codes.shape[1]).index_put((large,), found.kinds)
        return self._ordered(found).having(**({} if large.all() else {"large": large}))

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return self._ordered(assume(random_rotation(codes.shape[1]), self._known.declared(self.kind, self.mechanisms)))

    def fixes(self, factors: Factors) -> list[list[int]]:
        """A lone factor that is not identified is no block: it may hold any share of its causes."""
        return [block for block in self.found.groups if len(block) > 1 or self.found.evidence["identified"][block[0]]]

    def prior(self, frame: Frame) -> InterventionalPrior:
        dim, evidence = self.setting.latent_dim, self.found.evidence
        scm = LatentSCM(self.found.names or [], torch.zeros(dim, dim), evidence["mechanisms_"], "flexible")
        return InterventionalPrior(scm, len(self.setting.labels))

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        weight = self.setting.penalty_weight
        return {"do": PinPenalty(weight, prior), "ioss": CutSupportPenalty(weight, prior)}

    def start_prior(self, factors: Factors) -> nn.Module:
        factors.prior.kinds.copy_(self.found.evidence["kinds"])
        return self._describe(factors, resume=False) if self.setting.init == "geometric" else factors.prior

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """`finish_prior` sets the units, which are those of the SCM."""
        return torch.eye(self.setting.latent_dim), torch.zeros(self.setting.latent_dim)

    def finish_prior(self, factors: Factors) -> nn.Module:
        prior = self._describe(factors, resume=self.setting.init == "geometric")
        with torch.no_grad():
            loc, scale = self._units(prior, factors.frame(factors.rows.code), factors.env)
        factors.frame.compose(scale.diag(), loc)
        prior.scm.loc.copy_(loc)
        prior.scm.scale.copy_(scale)
        return prior

    def rescale_prior(self, factors: Factors, loc: Tensor, scale: Tensor) -> nn.Module:
        factors.prior.scm.loc.mul_(scale).add_(loc)
        factors.prior.scm.scale.mul_(scale)
        return factors.prior

    def assess(self, factors: Factors) -> Assessment:
        z, env, prior = factors.z, factors.env, factors.prior
        found = assess_experiments(z, env, prior, list(self.found.evidence["identified"]), self.setting.labels)
        return replace(found, spared=spared_factors(z, env, prior.kinds))

    def summary(self, prior: InterventionalPrior) -> Summary:
        """What the fitted prior says of the experiments and the graph."""
        return Summary(prior, self.setting.labels, self._settled, self.found.evidence)

    def findings(self, factors: Factors) -> list[str]:
        summary, findings = self.summary(factors.prior), []
        targets, blocks = summary.targets_, summary.blocks_
        small = [label for label, large in zip(self.setting.labels, self._placed, strict=True) if not large]
        if small:
            findings.append(
                f"{listing(small, 30)} have too few rows to place, and are reported as having no visible effect. Each "
                f"needs about {needed_rows(self.setting.latent_dim)}; merge those that hit the same factor."
            )
        if unseen := [label for label, hit in targets.items() if not hit and label not in small]:
            findings.append(
                f"No target was found for {listing(unseen, 30)}: their effect is too slight to see or place."
            )
        if blocks:
            findings.append(
                f"The experiments do not single out every factor: {blocks} are identified only as blocks. "
                "Each factor needs a hard or perfect intervention of its own."
            )
        if differing := [
            label for label, hit in self._known.targets.items() if set(hit) - set(targets[label]) and label not in small
        ]:
            findings.append(f"The data contradict the targets given for {listing(differing)}. See targets_.")
        return findings

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        summary = self.summary(prior)
        shifts = {"Z": sample, "env": labels, "control": self.setting.labels[0], "targets": summary.targets_}
        return [
            ("The graph, from causes on the left. Grey factors are mixtures.", "graph", {"model": summary.graph_}),
            ("How far each experiment moves each factor. Its targets are outlined.", "environment_shifts", shifts),
        ]

    def draw(self, prior: Any, num_rows: int, held: Mapping[int, float]) -> Tensor:
        return prior.scm(num_rows, {prior.scm.names[index]: value for index, value in held.items()})

    def revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        large = self._large(rows.env[fitting])
        return codes_from_experiments(read(rows.x), (large.cumsum(0) - 1)[rows.env], codes, fitting & large[rows.env])

    def pretraining(self, encoder: Encoder, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        known = self._known
        table = known.value_table(known.mask(known.names))
        if ((table - table.nanmean(0)).abs() > 0).any(0).all():
            return PinnedValues(encoder, table), rows[~table.isnan().all(1)[rows.env]]
        return (Labels(encoder, len(table)), rows) if len(table) > self.setting.latent_dim else None

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        fit_flow(flow, Rows(x=codes.code, env=codes.env)[fitting], labelled_entropy)

    @property
    def _controls(self) -> list[Any]:
        """A tuple is one label."""
        control = ordered(list(self.control)) if isinstance(self.control, set) else self.control
        return list(map(plain, control if isinstance(control, list | np.ndarray | pd.Index | pd.Series) else [control]))

    @property
    def _known(self) -> Knowledge:
        return Knowledge(self.targets, self.values, self.setting.labels, self.setting.latent_dim)

    @property
    def _settled(self) -> np.ndarray:
        """Masks the factors that are identified singly, by the experiments or with other signatures' help."""
        evidence = self.found.evidence
        return evidence["identified"] | np.isin(np.arange(self.setting.latent_dim), evidence.get("settled", []))

    @property
    def _placed(self) -> Tensor:
        """Masks the labels that had the rows to be placed."""
        return self.found.evidence.get("large", torch.ones(len(self.setting.labels), dtype=torch.bool))

    def _large(self, env: Tensor) -> Tensor:
        return large_labels(env, self.setting.labels, self.setting.latent_dim)

    def _ordered(self, found: Discovery) -> Identification:
        """Named factors go to their places, and the others follow the first experiment that hits them."""
        known = self._known
        named = dict(zip(known.declared_names, found.named.tolist(), strict=True))
        first_hit = torch.cat([found.kinds > 0, torch.ones(1, self.setting.latent_dim).bool()]).int().argmax(0)
        others = (j for j in first_hit.argsort(stable=True).tolist() if j not in named.values())
        order = [named[name] if name in named else next(others) for name in known.names]
        kinds, identified = found.kinds[:, order], found.identified[order].numpy()
        blocks = [[j] for j in np.flatnonzero(identified).tolist()] + unsettled_blocks(kinds, identified)
        result = replace(self.found, directions=found.frame[:, order], blocks=blocks)
        return result.having(kinds=kinds, identified=identified)

    def _describe(self, factors: Factors, resume: bool) -> InterventionalPrior:
        """Standardise the factors on the control, then learn their graph and equations."""
        prior, env, mechanisms = factors.prior, factors.env, self.found.evidence["mechanisms_"]
        control, kinds = env == 0, prior.kinds.clone()
        standard = canonical_form(factors.z[control], factors.rows.x[control], reorder=False, flip=not resume)
        z, identity = factors.turned(*standard).z, torch.eye(self.setting.latent_dim)
        # Whatever a small label did, its rows must not pass for the control's.
        large = self._placed
        z, env, kinds = z[large[env]], env[large[env]], kinds[large]
        setting = (
            z,
            (large.cumsum(0) - 1)[env],
            identity,
            kinds > 0,
            (kinds == Kind.HARD).any(0),
            ~(kinds == Kind.IMPERFECT).any(1),
        )
        if self.mechanisms == "auto" and not resume:
            mechanisms = "neural" if is_nonlinear(structure_of(*setting, nonlinear=True)) else "linear"
        mixed = torch.from_numpy(~self._settled)
        structure = structure_of(*setting, nonlinear=mechanisms == "neural").with_loose_pins(kinds == Kind.HARD, ~mixed)
        graph = learn_graph(structure, forbidden=mixed & mixed[:, None] & (kinds[:, :, None] == kinds[:, None]).all(0))
        edges = graph.probability > 0
        resume = resume and torch.equal(edges, prior.scm.mechanisms.adjacency)
        # The graph's shears are between factors of unit pooled spread.
        units = (structure.frame.diagonal()[:, None] / structure.frame.diagonal()).flatten()
        self.found = self.found.having(
            mechanisms_="linear" if not resume and self.mechanisms == "auto" and not edges.any() else mechanisms,
            edge_probability=graph.probability.numpy(),
            shear_covariance=(graph.shear_covariance * units * units[:, None]).numpy(),
        )
        if not resume:
            prior = self.prior(factors.frame)
            prior.kinds[large] = kinds
            prior.scm.mechanisms.adjacency.copy_(edges)
        fit_equations(prior, z, env, resume)
        self._fix_values(prior, z, env)
        return prior

    def _units(self, prior: InterventionalPrior, z: Tensor, env: Tensor) -> tuple[Tensor, Tensor]:
        means = torch.stack([z[env == code].mean(0) for code in range(len(prior.kinds))])
        return value_units(means, self._known.value_table(prior.kinds == Kind.HARD))

    @torch.no_grad()
    def _fix_values(self, prior: InterventionalPrior, z: Tensor, env: Tensor) -> None:
        """Hold given do-values, in the standardised units that training uses, instead of learning them."""
        table, (loc, scale) = self._known.value_table(prior.kinds == Kind.HARD), self._units(prior, z, env)
        prior.given.copy_(~table.isnan())
        prior.loc.copy_(torch.where(table.isnan(), prior.loc, (table - loc) / scale))
