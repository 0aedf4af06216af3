"""Describe factors whose frame is found: the kinds, the graph and the equations, as evidence and a fitted prior."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, main_targets
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.signatures.base import Factors
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.interventions.declared import Knowledge
from pyrocrl.signatures.interventions.equations import fit_prior
from pyrocrl.signatures.interventions.escapers import responses
from pyrocrl.signatures.interventions.graph import is_nonlinear
from pyrocrl.signatures.interventions.standing import is_closed, standing_of
from pyrocrl.signatures.interventions.study import Study, measured_precision, shear_precision


def describe(
    factors: Factors,
    known: Knowledge,
    evidence: Mapping[str, Any],
    new_prior: Callable[[str], InterventionalPrior],
    resume: bool,
    guessed: bool,
) -> tuple[InterventionalPrior, dict[str, Any]]:
    """Standardise the factors on the control, then learn what the labels do, the graph and the equations.

    With ``resume`` the factors' prior is refined if it can be. Otherwise ``new_prior`` is given the mechanisms' name.
    Kinds that were ``guessed``, for want of a warm start, are left as they are.
    """
    factors, kinds, mechanisms = _standardized(factors, flip=not resume), evidence["kinds"], evidence["mechanisms_"]
    seen = responses(factors.z, factors.env, factors.rows.conditions.get("dose"), len(kinds))
    kept, measured = seen.responders(), measured_precision(factors.z, factors.rows)
    own, open_, solved = (torch.as_tensor(evidence[key]) for key in ("own", "ancestral", "solved"))
    # What only these experiments fixed is not settled if they turn out to be soft.
    helped = torch.isin(torch.arange(len(own)), torch.tensor(evidence.get("settled", []))) & (~own | (measured > 0))
    required, forbidden = known.edges(factors.names, main_targets(kinds))
    study = Study(
        z=factors.z[kept],
        env=seen.env[kept],
        strength=seen.strength[kept],
        declared=known.declared(),
        alone=evidence["large"],
        screen=evidence["screen"],
        parts=known.parts,
        settled=torch.as_tensor(evidence["identified"]) | helped,
        precision=shear_precision(factors.z, measured, helped),
        required=required,
        forbidden=forbidden,
    )
    if not resume and (open_ & helped).any():
        frame, kinds = study.anchored(kinds, open_, mechanisms == "neural")
        factors = _standardized(factors.turned(frame), flip=False)
        study = replace(study, z=factors.z[kept])
    if known.options["mechanisms"] == "auto" and not resume:
        mechanisms = "neural" if is_nonlinear(study.structure(kinds, nonlinear=True)) else "linear"

    structure, graph = study.graph(kinds, mechanisms == "neural", ~study.settled)
    probability = (kinds > 0).float()
    if not guessed:
        alone = study.alone[:, None]
        placed = torch.where(alone, (kinds > 0) & ~(open_ & helped), known.mask(factors.names))
        cells = study.cells(kinds, structure, placed)
        before, kinds, probability = kinds, cells.kinds, cells.probability
        if not torch.equal(before[study.single], kinds[study.single]):
            structure, graph = study.graph(kinds, mechanisms == "neural", ~study.settled)
    edges = graph.probability > 0
    closed = mechanisms == "linear" and is_closed(study.z[study.env == 0], edges, kinds)
    roots = (study.forbidden | torch.eye(len(own)).bool()).all(0)
    standing = standing_of(kinds, study.counts * known.single, study.alone, study.declared.kinds, solved, closed, roots)
    settled = standing.identified | helped
    soft = (standing.ancestral & ~settled) | (study.declared.kinds == Kind.SOFT)[:, None]

    resume = resume and torch.equal(edges, factors.prior.scm.mechanisms.adjacency)
    if not resume and known.options["mechanisms"] == "auto" and not edges.any():
        mechanisms = "linear"
    prior = factors.prior if resume else new_prior(mechanisms)
    prior.kinds.copy_(kinds.masked_fill(soft & (kinds == Kind.PERFECT), Kind.SOFT))
    prior.scm.mechanisms.adjacency.copy_(edges)
    # Whatever a small label did unseen, its rows must not pass for the control's.
    trusted = study.single & (study.alone | kinds.any(1) | study.screen)
    fit_prior(
        prior,
        Rows(x=factors.z, env=seen.env, **factors.rows.conditions),
        seen,
        kept & trusted[seen.env],
        study.parts,
        resume,
    )
    # The graph's shears are between factors of unit pooled spread.
    units = (structure.frame.diagonal()[:, None] / structure.frame.diagonal()).flatten()
    return prior, {
        **({"settled": settled.nonzero()[:, 0].tolist()} if "settled" in evidence else {}),
        "kinds": kinds,
        "mechanisms_": mechanisms,
        "identified": standing.identified.numpy(),
        "ancestral": standing.ancestral.numpy(),
        "target_probability": probability.numpy(),
        "edge_probability": graph.probability.numpy(),
        "shear_covariance": (graph.shear_covariance * units * units[:, None]).numpy(),
        "shear_precision": (study.precision * units.reshape(study.precision.shape).pow(-2)).numpy(),
        "required": study.required,
        "forbidden": study.forbidden,
        "partial": prior.efficacy is not None,
        "shared": prior.parts,
    }


def _standardized(factors: Factors, flip: bool) -> Factors:
    control = factors.env == 0
    return factors.turned(*canonical_form(factors.z[control], factors.rows.x[control], reorder=False, flip=flip))
