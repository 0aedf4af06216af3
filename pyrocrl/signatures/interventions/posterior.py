"""The posterior of the experiments' evidence, from moments that hold nothing about single rows."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrocrl.geometry.linear import affine_regression
from pyrocrl.inference.dependence import label_effects
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Kind, is_kind
from pyrocrl.models.interventions import InterventionalPrior
from pyrocrl.models.parameters import SHEAR_SCALE, ParameterModel
from pyrocrl.signatures.interventions.doses import curve_errors, levelled, mean_strength
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.moments import Moments
from pyrocrl.signatures.interventions.structure import Said, ancestors

# The probability beyond which an edge rules out the edges that would close a cycle with it.
_SURE = 0.95


class World(NamedTuple):
    """The ``prior`` of the factors that are the fitted ones, standardised, times ``frame``."""

    prior: InterventionalPrior
    frame: Tensor


@torch.no_grad()
def label_moments(prior: InterventionalPrior, sample: Rows, error: Tensor) -> dict[str, Tensor]:
    """What `ExperimentPosterior` needs of a ``sample`` of the factors, whose encoder has the covariance ``error``."""
    scm, num_labels = prior.scm, len(prior.kinds)
    codes, strengths = prior.acting(sample.env, **sample.conditions)
    env, strength, z = (
        sample.env * codes.any(1),
        strengths[:, 0].where(codes.any(1), 1),
        scm.standardize(sample.get("x")),
    )
    responded = prior.responded(sample.get("x"), sample.env, **sample.conditions)
    chance = responded.where(codes > 0, 1).prod(1)
    straight, seen = (
        Moments.of(levelled((each - each[env == 0].mean(0)).double(), env, strength, chance), env, chance, num_labels)
        for each in (_straightened(prior, z, env, codes * (responded > 0.5), strengths), z)
    )
    # The mean of one row would give that row away, and the covariance of two would give both.
    sizes = env.bincount(minlength=num_labels)
    covariances = straight.covariances.where((sizes > 2)[:, None, None], straight.covariances[0])
    # Louis's observed information for the log odds of responding.
    share = (env.bincount(chance, num_labels) / sizes.clamp_min(1))[env]
    mean_effects, effects = label_effects(z, sample.having(env=env), num_labels)
    effects = effects.minimum((straight.counts / 3).clamp_min(1))
    return {
        "counts": straight.counts * (sizes > 1) / effects,
        "mean_effects": mean_effects / effects[:, None],
        "means": straight.means * (sizes > 1)[:, None],
        "covariances": covariances,
        "shifts": seen.means * (sizes > 1)[:, None],
        "error": error.double() / scm.scale / scm.scale[:, None],
        "strength": mean_strength(env, strength, chance, num_labels).clamp_min(1e-3),
        "efficacy_error": (env.bincount((chance - share).square(), num_labels) + 1 / 3).rsqrt(),
        "curve_error": curve_errors(prior, seen, env, sample.conditions.get("dose"), strength, chance),
    }


@dataclass(frozen=True, eq=False)
class ExperimentPosterior(ParameterModel):
    """`Experiments` with its weights as latent sites, given the fitted kinds.

    A label's mean, efficacy and dose curve are drawn from normal approximations, given the frame.
    """

    prior: InterventionalPrior
    summary: Mapping[str, Tensor]
    evidence: Mapping[str, Any]

    @cached_property
    def program(self) -> Experiments:
        summary, evidence, scm = self.summary, self.evidence, self.prior.scm
        moments = Moments(summary["counts"], summary["means"], summary["covariances"])
        program = Experiments.of(moments, summary["error"], Said.nothing(*moments.means.shape))
        others = ~program.identity.bool()
        known = evidence["identified"] | np.isin(np.arange(len(others)), evidence.get("settled", []))
        sure = torch.from_numpy((evidence["edge_probability"] > _SURE) & known & known[:, None])
        presumed, offsets = torch.as_tensor(evidence.get("presumed", False)), (summary["mean_effects"] - 1).clamp_min(0)
        return replace(
            program,
            said=program.said._replace(required=evidence["required"], forbidden=evidence["forbidden"]),
            frame_scale=(torch.as_tensor(evidence["shear_precision"]) + SHEAR_SCALE**-2).rsqrt(),
            kinds=self.prior.kinds.masked_fill(presumed & (self.prior.kinds == Kind.PERFECT), Kind.SOFT),
            label_spread=(offsets / summary["counts"].clamp_min(1)[:, None]).sqrt(),
            parents=scm.mechanisms.adjacency,
            confounded=(scm.noise.correlation != 0) & others,
            free=others & ~evidence["forbidden"] & ~ancestors(sure).T & (not evidence.get("programmes")),
        )

    def __call__(self) -> None:
        self.program()

    def start(self) -> dict[str, Tensor]:
        return self.program.starts()[0]

    def derived(self, sites: Mapping[str, Tensor], scatter: float = 1.0) -> dict[str, Tensor]:
        """In factors of unit spread in the control. ``shift`` is that of a responder's mean at the full dose."""
        program, summary, prior = self.program, self.summary, self.prior
        frame, count = sites["frame"] * (1 - program.identity) + program.identity, len(sites["frame"])
        frame = (frame / (frame * (summary["covariances"][0] @ frame)).sum(1, keepdim=True).sqrt()).float()
        weight = torch.zeros_like(frame)
        if "weight" in sites:
            weight[:, program.free] = sites["weight"].float()

        def noise(*shape: int) -> Tensor:
            return scatter * torch.randn(count, len(prior.kinds), *shape)

        # One row's worth of the control's covariance stands in for what a tiny label cannot show.
        counts = summary["counts"].clamp_min(0.01)[:, None, None]
        roots = torch.linalg.cholesky((summary["covariances"] + summary["covariances"][0] / counts) / counts).float()
        error = torch.einsum("lij,slj->sli", roots, noise(frame.shape[1])) * summary["mean_effects"].sqrt().float()
        curve = torch.einsum("lij,slj->sli", summary["curve_error"].float(), noise(3))
        size = (curve[..., 2].exp() / summary["strength"].float())[..., None]
        means, shifts = ((summary[name].float() + error) @ frame for name in ("means", "shifts"))
        left, cut = means - means @ weight, is_kind(prior.kinds, Kind.HARD, Kind.PERFECT)
        codes = prior.acting(torch.arange(len(prior.kinds)))[0]
        chance = torch.ones(len(codes)) if prior.efficacy is None else prior.efficacy(codes).detach().prod(1)
        found = {
            "frame": frame,
            "edge_weight": weight,
            "bias": left[:, 0],
            "move": torch.where(cut, means, left - left[:, :1]) * size,
            "shift": (shifts - shifts[:, :1]) * size,
            "efficacy": (chance.logit() + noise() * summary["efficacy_error"].float()).sigmoid(),
        }
        if (curves := prior.curves) is not None:
            found["half_dose"] = (curves.log_half.detach()[codes[:, 0]] + curve[..., 0]).exp()
            found["hill_slope"] = (curves.log_slope.detach()[codes[:, 0]] + curve[..., 1]).exp()
        return found

    @torch.no_grad()
    def worlds(self, drawn: Mapping[str, Tensor]) -> list[World]:
        """The prior, moved by as much as each draw differs from the fitted values."""
        fitted, worlds = self.derived({name: value[None] for name, value in self.start().items()}, 0), []
        for index, frame in enumerate(drawn["frame"]):
            prior, change = deepcopy(self.prior), {name: drawn[name][index] - fitted[name][0] for name in drawn}
            mechanisms = prior.scm.mechanisms
            mechanisms.hidden_weight.mul_(mechanisms.adjacency[..., None])
            mechanisms.weight.mul_(mechanisms.adjacency).add_(change["edge_weight"])
            mechanisms.adjacency |= change["edge_weight"] != 0
            mechanisms.bias.add_(change["bias"])
            prior.loc.add_(change["move"])
            if prior.curves is not None:
                prior.curves.log_half.add_((drawn["half_dose"][index] / fitted["half_dose"][0]).log())
                prior.curves.log_slope.add_((drawn["hill_slope"][index] / fitted["hill_slope"][0]).log())
            worlds.append(World(prior, frame))
        return worlds


def _straightened(prior: InterventionalPrior, z: Tensor, env: Tensor, codes: Tensor, strength: Tensor) -> Tensor:
    """The standardised factors that the mechanisms' straight parts alone would give from the same noise."""
    mechanisms = prior.scm.mechanisms
    if not mechanisms.hidden_bias.numel():
        return z
    usual, weight, bias = mechanisms(z), torch.zeros_like(mechanisms.weight), torch.zeros_like(mechanisms.bias)
    for j, parents in enumerate(mechanisms.adjacency.T):
        slope, level = affine_regression(z[env == 0][:, parents], usual[env == 0][:, [j]])
        weight[parents, j], bias[j] = slope[:, 0], level[0]
    gain, change = prior.equations(codes, strength).gain, torch.zeros_like(z)
    for _ in prior.scm.names:  # each pass settles one more generation
        change = gain * ((z + change) @ weight + bias - usual)
    return z + change
