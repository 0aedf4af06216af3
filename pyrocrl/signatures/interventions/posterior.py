"""From a fitted SCM and a sample of its factors to the Pyro model of its parameters."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression, covariance, inverse_root
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.models.linear_experiments import WEIGHT_SCALE, LinearExperiments, Means, Moments, Site, Varied
from pyrocrl.models.parameters import SHEAR_SCALE

# The rows that are kept of all labels with doses or escapers together, and at least of each.
_VARIED_ROWS, _VARIED_ROWS_EACH = 20_000, 50
# The most of a label's variance, in any direction, that is put down to the encoder's error.
_MAX_ERROR_SHARE = 0.8
_SURE = 0.95
_CONFOUNDING_SCALE = 0.5


class World(NamedTuple):
    """The ``prior`` of the factors that are the fitted ones, standardised, times ``frame``."""

    prior: InterventionalPrior
    frame: Tensor


@torch.no_grad()
def parameter_model(
    prior: InterventionalPrior, sample: Rows, error: Tensor, evidence: Mapping[str, Any]
) -> LinearExperiments:
    """The kinds and targets are taken as fitted. A label with no visible effect may shift every factor."""
    scm, (num_labels, dim) = prior.scm, prior.kinds.shape
    env = sample.env * prior.acting(sample.env, **sample.conditions)[0].any(1)
    z, weight, bias = _straightened(prior, sample)
    each = prior.equations(*prior.acting(torch.arange(num_labels)))
    hit, tied = each.kinds > 0, is_kind(each.kinds, Kind.SOFT, Kind.IMPERFECT)
    kept, others = (each.natural | tied).double(), ~torch.eye(dim, dtype=torch.bool)
    moved = hit | ~hit.any(1, keepdim=True) & (torch.arange(num_labels) > 0)[:, None]
    slope = weight * (each.gain - kept)[:, None] + (0 if each.slope is None else each.slope.mT)
    responses = _responses(prior)
    varies = responses["efficacy_logit"].free | responses["log_half"].free
    moments, spread = _moments(z, env, ~varies), each.scale.log().double()
    precision = torch.as_tensor(evidence["shear_precision"]) + SHEAR_SCALE**-2
    standard = scm.standardize(sample.get("x")).double()
    control = covariance(standard[sample.env == 0])
    counts, means, roots = _moments(standard, env, ~varies)
    # One row's worth of the control's covariance stands in for what a tiny label cannot show.
    pooled = (counts[:, None, None] * roots.mT @ roots + control) / counts.clamp_min(1)[:, None, None]
    sites = {
        "mean": Site(~varies[:, None].expand(-1, dim), means, 0.0, 10.0),
        "shear": Site(others, torch.zeros(dim, dim), 0.0, precision.rsqrt()),
        "weight": Site(others & ~evidence["forbidden"] & ~_upstream(evidence), weight, 0.0, WEIGHT_SCALE),
        "bias": Site(torch.ones(dim, dtype=torch.bool), bias, 0.0, 1.0),
        "log_noise": Site(torch.ones(dim, dtype=torch.bool), scm.noise.log_scale, -0.5, 1.0),
        "confounding": Site(scm.noise.correlation.triu(1) != 0, scm.noise.correlation, 0.0, _CONFOUNDING_SCALE),
        "move": Site(moved, each.offset + (each.gain - kept) * bias, 0.0, 10.0),
        "log_spread": Site(~each.natural, spread, spread * (each.kinds == Kind.HARD), 1.0),
        "slope": Site(tied[:, None] & scm.mechanisms.adjacency, slope, 0.0, WEIGHT_SCALE),
        **responses,
    }
    error = _capped(error.double() / scm.scale / scm.scale[:, None], z, env)
    varied = _varied(z, env, sample.conditions.get("dose"), varies)
    apart = Means(means, inverse_root(pooled) * counts.sqrt()[:, None, None])
    return LinearExperiments(sites, kept, moments, apart, varied, error, control)


@torch.no_grad()
def world_of(prior: InterventionalPrior, fitted: Mapping[str, Tensor], drawn: Mapping[str, Tensor]) -> World:
    """The ``prior``, moved by as much as one draw of the model's derived values differs from the ``fitted`` ones."""
    prior, change = deepcopy(prior), {name: (drawn[name] - fitted[name]).float() for name in drawn}
    mechanisms = prior.scm.mechanisms
    mechanisms.hidden_weight.mul_(mechanisms.adjacency[..., None])
    mechanisms.weight.mul_(mechanisms.adjacency).add_(change["edge_weight"])
    mechanisms.adjacency |= change["edge_weight"] != 0
    mechanisms.bias.add_(change["bias"])
    prior.loc.add_(change["move"])
    if prior.curves is not None:
        prior.curves.log_half.add_((drawn["half_dose"] / fitted["half_dose"]).log())
        prior.curves.log_slope.add_((drawn["hill_slope"] / fitted["hill_slope"]).log())
    return World(prior, drawn["frame"].float())


def _upstream(evidence: Mapping[str, Any]) -> Tensor:
    """Mask the pairs whose edge would close a cycle with sure edges between identified factors."""
    known = evidence["identified"] | np.isin(np.arange(len(evidence["identified"])), evidence.get("settled", []))
    sure = nx.DiGraph((evidence["edge_probability"] > _SURE) & known & known[:, None])
    return torch.from_numpy(nx.to_numpy_array(nx.transitive_closure_dag(sure), weight=None).T > 0)


def _straightened(prior: InterventionalPrior, sample: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """The mechanisms' straight parts, and the standardised factors that those alone would give from the same noise."""
    scm, z = prior.scm, prior.scm.standardize(sample.get("x"))
    mechanisms = scm.mechanisms
    weight, bias = mechanisms.weight * mechanisms.adjacency, mechanisms.bias.clone()
    if mechanisms.hidden_bias.numel():
        usual, (codes, strength) = mechanisms(z), prior.acting(sample.env, **sample.conditions)
        for j, parents in enumerate(mechanisms.adjacency.T):
            slope, level = affine_regression(z[sample.env == 0][:, parents], usual[sample.env == 0][:, [j]])
            weight[parents, j], bias[j] = slope[:, 0], level[0]
        responded = prior.responded(sample.get("x"), sample.env, **sample.conditions) > 0.5
        gain, change = prior.equations(codes * responded, strength).gain, torch.zeros_like(z)
        for _ in scm.names:  # each pass settles one more generation
            change = gain * ((z + change) @ weight + bias - usual)
        z = z + change
    return z.double(), weight.double(), bias.double()


def _responses(prior: InterventionalPrior) -> dict[str, Site]:
    """A combination has sites of its own, which start from those of its first part."""
    codes, acts = prior.acting(torch.arange(len(prior.kinds)))[0], prior.kinds.any(1)
    none = Site(torch.zeros_like(acts), torch.zeros(len(acts)), 0.0, 1.0)
    sites = dict.fromkeys(("efficacy_logit", "log_half", "log_slope"), none)
    if (efficacy := prior.efficacy) is not None:
        chance = efficacy(codes).prod(1)
        sites["efficacy_logit"] = Site(acts & (chance < 1), chance.logit(1e-3), 0.0, 1.7)
    if (curves := prior.curves) is not None:
        graded, middle = acts & curves.graded[codes[:, 0]], curves.tried[codes[:, 0]].log().mean(1)
        sites["log_half"] = Site(graded, curves.log_half[codes[:, 0]], middle, 2.0)
        sites["log_slope"] = Site(graded, curves.log_slope[codes[:, 0]], 0.0, 0.7)
    return sites


def _moments(z: Tensor, env: Tensor, alike: Tensor) -> Moments:
    counts, dim = env.bincount(minlength=len(alike)), z.shape[1]
    means = z.new_zeros(len(alike), dim).index_add(0, env, z) / counts.clamp_min(1)[:, None]
    centred = z - means[env]
    scatter = torch.stack(
        [torch.zeros_like(means).index_add(0, env, centred * column[:, None]) for column in centred.T], 1
    )
    variances, axes = torch.linalg.eigh(scatter / counts.clamp_min(1)[:, None, None])
    return Moments((counts * alike).double(), means, (axes * variances.clamp_min(0).sqrt()[:, None]).mT)


def _varied(z: Tensor, env: Tensor, dose: Tensor | None, varies: Tensor) -> Varied:
    labels = varies.nonzero()[:, 0]
    if not len(labels):
        return Varied(labels, *torch.zeros(3, 0))
    groups, most = env.argsort().split(env.bincount(minlength=len(varies)).tolist()), _VARIED_ROWS // len(labels)
    chosen = [groups[code][torch.randperm(len(groups[code]))[: max(most, _VARIED_ROWS_EACH)]] for code in labels]
    index = torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=-1)
    doses = torch.full(index.shape, torch.nan) if dose is None else dose[index]
    return Varied(labels, z[index], doses.double(), (index >= 0).double())


def _capped(error: Tensor, z: Tensor, env: Tensor) -> Tensor:
    """A pinned factor shows how large the encoder's error can be at most."""
    large = (env.bincount() >= 5 * z.shape[1]).nonzero()[:200, 0]
    whiteners = [inverse_root(covariance(z[env == code])) for code in large]
    share = max((float(torch.linalg.eigvalsh(each @ error @ each)[-1]) for each in whiteners), default=0.0)
    return error * _MAX_ERROR_SHARE / max(share, _MAX_ERROR_SHARE)
