"""From labelled factors to what is reported of them: the kinds, the graph and the equations."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.inference.dependence import design_effects
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.mixing.wide_code import wide_code_of
from pyrocrl.models.equations import Kind, is_kind, main_targets
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.models.parameters import SHEAR_SCALE
from pyrocrl.signatures.base import Factors
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.interventions.declared import Knowledge
from pyrocrl.signatures.interventions.edges import probable_edges
from pyrocrl.signatures.interventions.equations import fit_prior
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.hits import FALSE_DISCOVERY_RATE, false_discovery_rates
from pyrocrl.signatures.interventions.identifiability import identifiability, varied_spreads
from pyrocrl.signatures.interventions.moments import Moments
from pyrocrl.signatures.interventions.non_responders import responses
from pyrocrl.signatures.interventions.solve import Solved, anchored, with_features
from pyrocrl.signatures.interventions.structure import Said, ancestors

# The precision of a shear of a factor that another signature settled without measuring it.
_SETTLED_PRECISION = 2500.0
# The prior probability of an edge: a pair has one in either direction, or none.
_UNDETERMINED = 1 / 3


def program_of(
    rows: Rows, error: Tensor, known: Knowledge, pinning: bool = False, rates: Tensor | None = None, fixed: bool = False
) -> tuple[Experiments, Tensor]:
    """The evidence of weighted ``rows``, with the kinds that were declared, and each label's false discovery rate.

    A label that does not differ from the control gets no target, unless the user gave it one. ``rates`` that are
    known already stand, but where they are NaN.
    """
    control, own = rows.get("x")[rows.env == 0], false_discovery_rates(rows.get("x"), rows, len(known.labels))
    rates = own if rates is None else own.where(rates.isnan(), rates)
    tails = (((control / control.std(0)).pow(4).mean(0) - 1) / 2).clamp(1, 10)
    idle = known.idle | (rates > FALSE_DISCOVERY_RATE) & known.single & ~known.mask(known.names).any(1)
    said = Said.nothing(len(known.labels), len(error))._replace(kinds=known.said(pinning), idle=idle, tails=tails)
    moments = Moments.of(rows.get("x"), rows.env, rows.get("weight"), len(known.labels))
    program = Experiments.of(moments, error, said).with_dependence(rows, fixed)
    act = (rates < FALSE_DISCOVERY_RATE / 10) & ~idle & (program.overcount > 1)
    return replace(program, said=said._replace(act=act)), rates


def describe(
    factors: Factors,
    known: Knowledge,
    evidence: Mapping[str, Any],
    new_prior: Callable[[str], InterventionalPrior],
    final: bool,
    guessed: bool,
    searched: bool,
) -> tuple[InterventionalPrior, dict[str, Any]]:
    """Standardise the factors on the control, and return their prior with the evidence behind it.

    The ``final`` description, of all rows, takes the graph from the posterior and moves the frame to its mode under
    that graph. A frame and kinds that were ``guessed``, for want of a warm start, are left as they are. The factors
    were ``searched`` for if the labels chose them among nuisance.
    """
    factors, kinds = _standardized(factors, flip=guessed or not final), evidence["kinds"]
    seen = responses(factors.z, factors.env, factors.rows.conditions.get("dose"), len(kinds))
    rows = seen.rows(factors.z).having(unit=factors.rows.tensors.get("unit"))
    measured = _measured_precision(factors.z, factors.rows)
    own, open_, solved = (torch.as_tensor(evidence[key]) for key in ("own", "ancestral", "solved"))
    # What only these experiments fixed is not settled if they turn out to be soft.
    helped = torch.isin(torch.arange(len(own)), torch.tensor(evidence.get("settled", []))) & (~own | (measured > 0))
    sparse = evidence.get("sparse", False)  # the loadings fix the frame, which the experiments leave free
    precision = (helped | sparse) * measured.where(measured > 0, _SETTLED_PRECISION) / _inflation(factors.z)[:, None]

    program, rates = program_of(rows, factors.error, known, rates=_unsearched_rates(factors, rows, kinds, searched))
    kinds = kinds if guessed else kinds * ~program.said.idle[:, None]
    own = own & kinds.any(0)
    required, forbidden = known.edges(factors.names, main_targets(kinds))
    # Factors that the same experiments leave mixed get no edge between them.
    mixed = ~(own | helped)
    together = mixed & mixed[:, None] & (kinds[:, :, None] == kinds[:, None]).all(0)
    targets = known.mask(factors.names) | (kinds[known.parts] > 0).any(1) & ~known.single[:, None]
    said = program.said._replace(targets=targets, required=required, forbidden=forbidden | together & ~required)
    scale = (precision + SHEAR_SCALE**-2).rsqrt()
    kinds = torch.where(known.single[:, None], kinds, Kind.SOFT * targets)
    start = {name: evidence.get(name, program.parents) for name in ("parents", "confounded")}
    found = Solved(program.identity, replace(program, kinds=kinds, said=said, frame_scale=scale, **start))
    if not final and (open_ & helped).any():
        found = anchored(found, own | helped, open_)

    found, declared = found.ordered(), known.options["mechanisms"]
    if declared != "linear" and (guessed or not final or evidence["mechanisms_"] == "neural"):
        found = with_features(found, rows, forced=evidence["mechanisms_"] == "neural") or found
    neural = declared == "neural" or found.program.rows is not None
    movable = (
        is_kind(kinds, Kind.HARD, Kind.PERFECT, Kind.SHIFT, Kind.SOFT).any(0) & ~helped & (not guessed and not sparse)
    )
    found = found.ordered() if guessed else found.climbed(movable)
    chance = found.program.edge_odds(found.program.parents).sigmoid()
    edges = chance > 0.5
    if final and found.program.rows is None:
        chance = probable_edges(replace(found.program, parents=edges))
        edges = _acyclic(chance) & (found.program.edge_odds(chance > 0.5) > 0)
    kinds, probability = found.program.kinds, found.program.target_probabilities()
    if "lost_edges" in evidence:  # a label that acts keeps a target, and what the user declared stands
        lost = evidence["lost_targets"] & ~targets & (kinds * ~evidence["lost_targets"]).any(1, keepdim=True)
        lost &= kinds != Kind.IMPERFECT  # that is a block, in which refits match no single factor
        kinds, probability = kinds * ~lost, probability.where(~lost, probability.clamp_max(_UNDETERMINED))
        lost = evidence["lost_edges"] & ~required
        edges, chance = edges & ~lost, chance.where(~lost, chance.clamp_max(_UNDETERMINED))
    if final and movable.any():
        found = Solved(found.frame, replace(found.program, parents=edges, searches=False)).climbed(movable)
    factors = _standardized(factors.turned(found.frame.float()), flip=False)

    counts, mechanisms = program.moments.counts * known.single, "neural" if neural else "linear"
    varied = varied_spreads(found.program.strict().moments, kinds * known.single[:, None])
    roots = (forbidden | torch.eye(len(own)).bool()).all(0)
    alone = evidence["large"] & (not evidence["screen"])
    standing = identifiability(kinds, counts, alone, said.kinds, solved, varied, roots)
    settled = standing.identified | helped
    presumed = standing.presumed & ~settled
    # A factor that may hold a share of its causes would hide the edges from them.
    hidden = ~settled & ~edges & ~ancestors(edges).T & ~forbidden & ~program.identity.bool()
    chance = chance.where(~hidden, chance.clamp_min(_UNDETERMINED))
    soft = (standing.ancestral & ~settled & ~presumed) | (said.kinds == Kind.SOFT)[:, None]
    mechanisms = "linear" if declared == "auto" and not edges.any() else mechanisms
    resume = final and not guessed and mechanisms == evidence["mechanisms_"]
    resume = resume and torch.equal(edges, factors.prior.scm.mechanisms.adjacency) and neural
    prior = factors.prior if resume else new_prior(mechanisms)
    prior.kinds.copy_(kinds.masked_fill(soft & (kinds == Kind.PERFECT), Kind.SOFT))
    prior.scm.mechanisms.adjacency.copy_(edges)
    # Leave out small labels with no detected target: an undetected effect would bias the control's equations.
    trusted = known.single & (evidence["large"] | kinds.any(1) | evidence["screen"])
    sample = Rows(x=factors.z, env=seen.env, **factors.rows.conditions)
    fit_prior(prior, sample, seen, (seen.chance > torch.rand(len(sample))) & trusted[seen.env], known.parts, resume)
    return prior, {
        **({"settled": settled.nonzero()[:, 0].tolist()} if "settled" in evidence else {}),
        "kinds": kinds,
        "parents": edges,
        "confounded": found.program.confounded,
        "mechanisms_": mechanisms,
        "identified": standing.identified.numpy(),
        "ancestral": standing.ancestral.numpy(),
        "presumed": presumed.numpy(),
        "false_discovery_rate": rates.numpy(),
        "target_probability": (kinds > 0).float().numpy() if guessed else probability.float().numpy(),
        "edge_probability": chance.numpy(),
        "shear_precision": precision.numpy(),
        "required": required,
        "forbidden": forbidden,
        "partial": prior.efficacy is not None,
        "shared": prior.parts,
    }


def describe_programmes(
    factors: Factors, known: Knowledge, prior: InterventionalPrior, final: bool, searched: bool
) -> tuple[InterventionalPrior, dict[str, Any]]:
    """As `describe`, for a frame that rests on sparse loadings. There is no graph: the factors only correlate.

    Each label is compared with the control alone, since treated rows tend to vary more in every direction.
    """
    factors, dim = _standardized(factors, flip=not final), len(factors.names)
    seen = responses(factors.z, factors.env, factors.rows.conditions.get("dose"), len(known.labels))
    rows = seen.rows(factors.z).having(unit=factors.rows.tensors.get("unit"))
    free = (Kind.PERFECT * (torch.arange(len(known.labels)) > 0))[:, None].expand(-1, dim)
    unsearched = _unsearched_rates(factors, rows, free, searched)
    program, rates = program_of(rows, factors.error, known, rates=unsearched, fixed=True)
    program = replace(program, kinds=free)
    found = program.with_best_kinds(program.identity)
    kinds = found.kinds.masked_fill(is_kind(found.kinds, Kind.HARD, Kind.PERFECT), Kind.SOFT)
    prior.kinds.copy_(kinds)
    trusted = (known.single & kinds.any(1)).index_fill(0, torch.tensor(0), True)
    sample = Rows(x=factors.z, env=seen.env, **factors.rows.conditions)
    fit_prior(prior, sample, seen, (seen.chance > torch.rand(len(sample))) & trusted[seen.env], known.parts, False)
    forbidden = known.edges(factors.names, main_targets(kinds))[1]
    return prior, {
        "kinds": kinds,
        "parents": program.parents,
        "false_discovery_rate": rates.numpy(),
        "target_probability": replace(program, log_prior=found.log_prior).target_probabilities().float().numpy(),
        "edge_probability": (_UNDETERMINED * (1 - program.identity) * ~forbidden).numpy(),
        "shear_precision": torch.full((dim, dim), _SETTLED_PRECISION).double().numpy(),
        "required": program.parents,
        "forbidden": forbidden,
        "partial": prior.efficacy is not None,
        "shared": prior.parts,
    }


def _unsearched_rates(factors: Factors, rows: Rows, kinds: Tensor, searched: bool) -> Tensor | None:
    """A search shuffles single rows, so it finds the directions in which wells differ. Test those labels without it."""
    if not searched or design_effects(factors.z, rows, compared=True).effects.median() < 1.5:
        return None
    codes = wide_code_of(read(factors.rows.x).nan_to_num()).codes
    return false_discovery_rates(codes, rows, len(kinds)).masked_fill((kinds == Kind.HARD).any(1), torch.nan)


def _standardized(factors: Factors, flip: bool) -> Factors:
    control = factors.env == 0
    return factors.turned(*canonical_form(factors.z[control], factors.rows.x[control], reorder=False, flip=flip))


def _acyclic(chance: Tensor) -> Tensor:
    """The edges that are likelier than not, less the least likely one of any cycle."""
    graph = nx.DiGraph((chance > 0.5).numpy())
    while not nx.is_directed_acyclic_graph(graph):
        graph.remove_edge(*min(nx.find_cycle(graph), key=lambda edge: float(chance[edge])))
    return torch.from_numpy(nx.to_numpy_array(graph, weight=None) > 0)


def _inflation(z: Tensor) -> Tensor:
    """Each factor's variance over what the others leave of it."""
    return covariance((z / z.std(0)).double()).inverse().diagonal()


def _measured_precision(z: Tensor, sample: Rows) -> Tensor:
    """The rows that measure each factor, over their noise's share of its variance, and 0 if there are none."""
    z, weight = ((z - z.mean(0)) / z.std(0)).double(), torch.zeros(z.shape[1]).double()
    for column in sample.get("measured").double().T if "measured" in sample.tensors else ():
        rows, values = z[~column.isnan()], column[~column.isnan(), None]
        if len(rows) > z.shape[1] + 2:
            j = ((rows - rows.mean(0)) / rows.std(0) * (values - values.mean())).sum(0).abs().argmax()
            slope, bias = affine_regression(rows[:, [j]], values)
            noise = (values - rows[:, [j]] @ slope - bias).var() / slope[0, 0].square().clamp_min(1e-12)
            weight[j] = (len(rows) - z.shape[1]) / noise.clamp_min(1e-3)
    return weight
