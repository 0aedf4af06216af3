"""Causally connected factors, from experiments."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import UNIDENTIFIED, VISIBLE, Assessment, min_rows
from pyrocrl.diagnostics.report import Picture
from pyrocrl.geometry.linear import covariance, random_rotation
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import ordered, plain
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.pretraining import Labels, PinnedValues, PretrainingLoss, fit_flow, labelled_entropy
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.interventions import CutSupportPenalty, InterventionalPrior, PinPenalty
from pyrocrl.models.latent import Frame
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.scm import LatentSCM
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.interventions.checks import PROGRAMME, PROGRAMMES, assess_experiments, spared_factors
from pyrocrl.signatures.interventions.declared import Knowledge
from pyrocrl.signatures.interventions.describe import describe, describe_programmes, program_of
from pyrocrl.signatures.interventions.directions import experiment_directions
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.identifiability import Identifiability, identifiability, separable
from pyrocrl.signatures.interventions.imperfect import with_supports
from pyrocrl.signatures.interventions.non_responders import responses
from pyrocrl.signatures.interventions.pools import is_screen, large_labels
from pyrocrl.signatures.interventions.programmes import is_diffuse, programme_frame, sparse_frame, sparse_unhit
from pyrocrl.signatures.interventions.refits import refit_evidence
from pyrocrl.signatures.interventions.solve import Solved, first_guess, solve
from pyrocrl.signatures.interventions.starts import from_noise_axes
from pyrocrl.signatures.interventions.subspace_search import codes_from_experiments
from pyrocrl.signatures.interventions.summary import Summary, findings, unsettled_blocks
from pyrocrl.signatures.interventions.units import hold_values, units_of

# The most labels in a picture.
_LABELS_DRAWN = 40
# The standard deviation of a network's error in white codes.
_NETWORK_ERROR = 0.1


class Interventions(Signature):
    """Factors that cause each other, and their graph, from rows labelled by experiment in ``env``.

    Assumes that the rows are an injective polynomial of the factors. A factor that some experiment pins, or is known
    by ``kind`` to cut from its parents, is identified up to shift and scale, and any other that is hit up to its
    ancestors. Rows may escape their experiment, and get it at a ``dose``. Factors have mean 0 and standard deviation 1
    in the control, unless ``values`` gives them units. Where most labels of a screen move several factors at once, the
    factors are programmes instead: they load on few columns, and have no graph. The penalties are at the sites ``"do"``
    and ``"ioss"``. The estimator gains ``response``, ``interactions``, ``counterfactual``, ``effect`` and
    ``responded``.

    Parameters
    ----------
    control
        The label of the rows without intervention, or a list of such labels, which are pooled under the first.
    targets
        For the experiments where it is known, label -> the name, or names, of the factors hit.
    values
        Where it is known, label -> do-value, or label -> {name: do-value}. The target may scatter about that value.
    kind
        ``"hard"``, ``"perfect"``, ``"imperfect"``, ``"soft"`` or ``"shift"`` for all experiments, or label -> one of
        them. ``"auto"`` decides for each.
    direction
        Label -> -1 if it lowers its target and 1 if it raises it. That gives the factor its sign.
    required, forbidden
        Edges that are known to be there or not, as pairs (cause, effect) of factors' names or experiments' labels.
    mechanisms
        ``"linear"``, ``"neural"``, or ``"auto"`` to take neural ones where they fit clearly better.
    separator
        The text between the parts of a label that names a combination, as ``"+"`` in ``"A+B"``. A tuple needs none.

    Attributes
    ----------
    graph_
        The acyclic graph. Nodes carry ``identified``. Edges carry ``probability``, the false discovery rate
        ``fdr`` of those that are as likely, ``weight`` if linear, and
        ``direct``, which is false where a factor that holds a share of its ancestors could feign the edge.
    edges_
        Every ordered pair of factors, as ``cause`` and ``effect``: the ``probability`` of an edge, and the slope's
        posterior median ``weight`` with a 90% interval from ``low`` to ``high``. It is worked out on first use.
    shifts_
        Likewise how far each ``experiment`` moves the mean of each ``factor``, and whether that is a ``target``.
    targets_, target_probabilities_
        The factors that each experiment hit, and the probability of each as a table of labels by factors. For an
        imperfect one, the block that holds its target.
    kinds_
        Each experiment's kind, or ``"none"`` if it had no visible effect.
    efficacy_
        The share of each experiment's rows that responded, or NaN if it had no visible effect.
    experiments_
        A table of the above by label, with the ``main_target``, its ``move`` at full effect, its false discovery
        rate ``fdr`` against labels drawn from the control, and any dose curve's
        ``half_dose`` and ``hill_slope``, from the ``lowest_dose`` to the ``highest_dose``, where it has
        ``reached`` a share of its full effect. A half dose outside that range is NaN, and ``half_dose_note`` says why.
    hits_, similarity_
        Each label's ``fdr``, the ``size`` of its response in standard deviations, and the columns in which it most
        ``rises`` and ``falls``. And the cosine between the responses of every two labels.
    response_evidence_
        The root mean squared error of ``response`` on combinations and doses that were left out, beside no change, the
        mean response, adding effects and the nearest doses, and the ``coverage`` of its 90% intervals.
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
    premise = "each experiment acts on true factors, and not on a fixed mixture of them"
    holds_encoder = True
    pools_labels = True
    reads_dose = True

    def __init__(
        self,
        control: Any = "ctrl",
        targets: Mapping[Hashable, Any] | None = None,
        values: Mapping[Hashable, Any] | None = None,
        kind: str | Mapping[Hashable, str] = "auto",
        *,
        direction: Mapping[Hashable, int] | None = None,
        required: Any = None,
        forbidden: Any = None,
        mechanisms: str = "auto",
        separator: str | None = None,
    ) -> None:
        self.control, self.targets, self.values, self.kind, self.mechanisms = control, targets, values, kind, mechanisms
        self.direction, self.required, self.forbidden, self.separator = direction, required, forbidden, separator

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
        known = self._known
        known.edges(list(dict.fromkeys([*known.names, *self.setting.mixing.spec.measured])))
        mechanisms = "neural" if self.mechanisms == "neural" else "linear"
        return Identification(names=known.names, evidence={"mechanisms_": mechanisms})

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        return experiment_directions(wide, rows.env, count)

    def evidence(self, codes: Tensor, rows: Rows) -> Experiments:
        return self._program(self._responders(codes, rows), torch.zeros(codes.shape[1], codes.shape[1]))

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        if self.found.evidence.get("programmes"):  # a refit, which needs no labels
            return replace(self.found, directions=programme_frame(codes, rows, self.setting.mixing.spec.scaling.counts))
        known, mixing, responders = self._known, self.setting.mixing, self._responders(codes, rows)
        program = self._program(responders, fixed.evidence.get("error", torch.zeros(2 * [codes.shape[1]])))
        start = from_noise_axes(program.moments)
        linear, counts = (
            mixing.affine and mixing.degree == 1 and self.mechanisms != "neural",
            mixing.spec.scaling.counts,
        )
        if linear and mixing.misfits and self._unguided and is_diffuse(program, start):
            return self._programmes(codes, rows)
        sparse = sparse_frame(first_guess(program, start), codes, rows, counts) if linear else None
        nonlinear = None if self.mechanisms == "auto" else self.mechanisms == "neural"
        found = sparse or solve(program, start, responders, nonlinear)
        found = sparse_unhit(found, codes, rows, counts) if mixing.affine and not sparse else found
        if known.declared_names:
            targets = known.mask(known.names)[:, known.places(found.program.kinds).argsort()]
            found = Solved(found.frame, replace(found.program, said=program.said._replace(targets=targets))).climbed()
        z, program = responders.get("x") @ found.frame, found.program
        parents = program.edge_odds(program.parents) > 0
        turn, kinds = with_supports(z, responders.env, program.kinds, parents, program.said)
        order = known.places(kinds := kinds * ~program.said.idle[:, None])
        found_here = self._identification((found.frame @ turn)[:, order], kinds[:, order], rows.env)
        found_here = found_here.having(sparse=sparse is not None)
        return found_here.having(parents=parents[order][:, order], confounded=program.confounded[order][:, order])

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        return self._identification(random_rotation(codes.shape[1]), self._known.assumed_kinds(), rows.env)

    def fixes(self, factors: Factors) -> list[list[int]]:
        """A lone factor that is not identified is no block: it may hold any share of its causes."""
        return [block for block in self.found.groups if len(block) > 1 or self.found.evidence["identified"][block[0]]]

    def prior(self, frame: Frame) -> InterventionalPrior:
        return self._prior(self.found.evidence["mechanisms_"])

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        weight = self.setting.penalty_weight
        return {"do": PinPenalty(weight, prior), "ioss": CutSupportPenalty(weight, prior)}

    def start_prior(self, factors: Factors) -> nn.Module:
        factors.prior.kinds.copy_(self.found.evidence["kinds"])
        return self._describe(factors, final=False) if self.setting.init == "geometric" else factors.prior

    def review(self, factors: Factors) -> Identification:
        """Refits of the experiments alone cannot judge a frame that other signatures helped with."""
        if "parents" not in self.found.evidence or {"settled", "programmes"} & {*self.found.evidence}:
            return self.found
        return self.found.having(**refit_evidence(self, factors))

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """`finish_prior` sets the units, which are those of the SCM."""
        return torch.eye(self.setting.latent_dim), torch.zeros(self.setting.latent_dim)

    def finish_prior(self, factors: Factors) -> nn.Module:
        prior = self._describe(factors, final=True)
        loc, scale = units_of(prior, self._known)
        factors.frame.compose(scale.diag(), loc)
        prior.scm.loc.copy_(loc)
        prior.scm.scale.copy_(scale)
        self._confirm(replace(factors, z=factors.frame(factors.rows.code).detach(), prior=prior))
        return prior

    def rescale_prior(self, factors: Factors, loc: Tensor, scale: Tensor) -> nn.Module:
        factors.prior.scm.loc.mul_(scale).add_(loc)
        factors.prior.scm.scale.mul_(scale)
        return factors.prior

    def assess(self, factors: Factors) -> Assessment:
        z, env, prior, evidence = factors.z, factors.env, factors.prior, self.found.evidence
        if evidence.get("programmes"):
            return Assessment([PROGRAMME] * len(factors.names), caveats=[PROGRAMMES])
        presumed = evidence.get("presumed", self._ancestral & False)
        standing = Identifiability(*map(torch.as_tensor, (evidence["identified"], self._ancestral, presumed)))
        sample = Rows(x=z, env=env, **factors.rows.conditions)
        found = assess_experiments(sample, prior, standing, self.setting.labels, evidence.get("screen", False))
        return replace(found, spared=spared_factors(z, env, prior.kinds))

    def summary(self, prior: InterventionalPrior) -> Summary:
        """What the fitted prior says of the experiments and the graph."""
        settled = self._settled
        return Summary(prior, self.setting.labels, settled, self._ancestral & ~settled, self.found.evidence)

    def findings(self, factors: Factors) -> list[str]:
        return findings(self.summary(factors.prior), self._known)

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        summary, control = self.summary(prior), self.setting.labels[0]
        strongest = summary.moves.abs().nan_to_num(0)[1:].argsort(descending=True, stable=True)[:_LABELS_DRAWN] + 1
        drawn = {control, *(self.setting.labels[code] for code in strongest.tolist())}
        rows = np.array([label in drawn for label in labels])
        targets = {label: hit for label, hit in summary.targets_.items() if label in drawn}
        shifts = {"Z": sample[rows], "env": labels[rows], "control": control, "targets": targets}
        table = summary.experiments_
        curves = [("Each experiment's dose curve, dotted beyond the doses tried.", "dose_response", {"model": table})]
        return [
            ("How far each experiment moves each factor. Its targets are outlined.", "environment_shifts", shifts),
            *(curves if "reached" in table and table["reached"].notna().any() else []),
        ]

    def draw(self, prior: Any, num_rows: int, held: Mapping[int, float]) -> Tensor:
        return prior.scm(num_rows, {prior.scm.names[index]: value for index, value in held.items()})

    def revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        dim, env = self.setting.latent_dim, rows.env[fitting]
        large = large_labels(env, self.setting.labels, dim)
        if is_screen(env.bincount(minlength=len(large)), dim):
            return codes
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
        return Knowledge(vars(self), self.setting.mixing.spec, self.setting.latent_dim)

    @property
    def _unguided(self) -> bool:
        """Whether the user said nothing of the causal model, and the fit is not a refit of one."""
        told = self.targets or self.values or self.required or self.setting.mixing.spec.measured
        return not told and self.kind in ("auto", "shift") and "kinds" not in self.found.evidence

    @property
    def _settled(self) -> np.ndarray:
        """Masks the factors that are identified singly, by the experiments or with other signatures' help."""
        evidence = self.found.evidence
        return evidence["identified"] | np.isin(np.arange(self.setting.latent_dim), evidence.get("settled", []))

    @property
    def _ancestral(self) -> np.ndarray:
        return self.found.evidence.get("ancestral", np.zeros(self.setting.latent_dim, dtype=bool))

    def _prior(self, mechanisms: str) -> InterventionalPrior:
        dim, evidence = self.setting.latent_dim, self.found.evidence
        scm = LatentSCM(self.found.names or [], torch.zeros(dim, dim), mechanisms, "flexible")
        parts = {"efficacy": evidence.get("partial", False), "parts": evidence.get("shared")}
        return InterventionalPrior(scm, len(self.setting.labels), doses=self.setting.mixing.spec.dosed, **parts)

    def _responders(self, codes: Tensor, rows: Rows) -> Rows:
        """Labels that combine others are left out of the search for the frame."""
        large_labels(rows.env, self.setting.labels, codes.shape[1])
        found = responses(codes, rows.env, rows.conditions.get("dose"), len(self.setting.labels)).rows(codes)
        return found.having(unit=rows.tensors.get("unit"))[self._known.single[found.env]]

    def _program(self, rows: Rows, error: Tensor) -> Experiments:
        """A network's codes are blurred and bent by more than its posterior shows, so given values count as pins."""
        bent = not self.setting.mixing.affine
        rows = rows[torch.randperm(len(rows))]  # the rows' order bears on what is claimed, and never on the frame
        return program_of(rows, error + bent * _NETWORK_ERROR**2 * torch.eye(len(error)), self._known, bent)[0]

    def _programmes(self, codes: Tensor, rows: Rows) -> Identification:
        frame = programme_frame(codes, rows, self.setting.mixing.spec.scaling.counts)
        kinds = torch.zeros(len(self.setting.labels), len(frame), dtype=torch.long)
        found = self._identification(frame, kinds, rows.env).having(programmes=True)
        return replace(found, blocks=[[j] for j in range(len(frame))])

    def _identification(self, frame: Tensor, kinds: Tensor, env: Tensor) -> Identification:
        known, counts = self._known, env.bincount(minlength=len(kinds))
        large, screen = large_labels(env, known.labels, len(frame)), is_screen(counts[known.single], len(frame))
        solved = separable(kinds)
        standing = identifiability(kinds, counts * known.single, large & (not screen), known.said(), solved)
        identified = (standing.identified | standing.presumed).numpy()
        blocks = [[j] for j in np.flatnonzero(identified).tolist()] + unsettled_blocks(kinds, identified)
        return replace(self.found, directions=frame / frame.norm(dim=0), blocks=blocks).having(
            kinds=kinds,
            large=large,
            screen=screen,
            solved=solved.numpy(),
            own=identified,
            identified=identified,
            ancestral=standing.ancestral.numpy() & ~identified,
            presumed=standing.presumed.numpy(),
        )

    def _describe(self, factors: Factors, final: bool) -> InterventionalPrior:
        known, guessed = self._known, self.setting.init != "geometric"
        searched = bool(self.setting.mixing.width)
        if not self.setting.mixing.affine:
            factors = replace(factors, error=factors.error + _NETWORK_ERROR**2 * covariance(factors.z))
        if self.found.evidence.get("programmes"):
            prior, evidence = describe_programmes(factors, known, self._prior("linear"), final, searched)
        else:
            prior, evidence = describe(factors, known, self.found.evidence, self._prior, final, guessed, searched)
        self.found = self.found.having(**evidence)
        hold_values(prior, known)
        return prior

    def _confirm(self, factors: Factors) -> None:
        """Keep what `assess` would object to, for `fit` and later queries to warn of."""
        failed, doubted = [], np.zeros(len(factors.names), dtype=bool)
        if (factors.env == 0).sum() >= min_rows(len(doubted)):
            with isolated():
                found = self.assess(factors)
            doubted = (found.factor_table(factors.names)["verdict"] == UNIDENTIFIED).to_numpy()
            doubted = doubted & self.found.evidence["identified"]
            failed = replace(found, checks=[check for check in found.checks if check.assumption != VISIBLE]).warnings()
            failed = list(dict.fromkeys(failed))
        self.found = self.found.having(failed=failed, doubted=doubted)
