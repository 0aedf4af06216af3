"""Each signature's Pyro program decides: its mode is the frame, and without its evidence it is not."""

from dataclasses import replace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import pyrocrl as crl
from pyrocrl import datasets
from pyrocrl.geometry.linear import random_rotation, whiten
from pyrocrl.inference import Rows
from pyrocrl.inference.box import Box
from pyrocrl.inference.frame import Potential, find_mode
from pyrocrl.models.equations import Kind
from pyrocrl.signatures import Measured
from pyrocrl.signatures.domains.stable import Invariance
from pyrocrl.signatures.interventions.evidence import Experiments
from pyrocrl.signatures.interventions.moments import Moments
from pyrocrl.signatures.interventions.solve import solve
from pyrocrl.signatures.interventions.starts import from_noise_axes
from pyrocrl.signatures.interventions.structure import Said
from pyrocrl.signatures.mixture.signature import Clusters
from pyrocrl.signatures.modulation import Modulation
from pyrocrl.signatures.non_gaussian import Sources
from pyrocrl.signatures.pairs import OneChange, SharedBlock

TINY = {"degree": 1, "num_columns": 4, "random_state": 0}


def mixed(Z):
    """White codes in a frame that is far from the factors'."""
    z = torch.tensor(Z).float()
    far = torch.eye(z.shape[-1]) - 2 / z.shape[-1]
    tilt = torch.linalg.matrix_exp(0.1 * (turn := torch.randn_like(far)) - 0.1 * turn.T)
    return whiten(z.flatten(0, -2)).reshape(z.shape) @ far @ tilt


class Without(crl.models.Evidence):
    def __init__(self, program, site):
        self.program, self.site = program, site

    def __call__(self, temperature):
        poutine.block(self.program, hide=[self.site])(temperature)


def box():
    Z = datasets.make_factors(2000, 4, law="correlated", **TINY).Z
    return Z, (codes := mixed(Z)), Box.of(codes), "independent_support"


def sources():
    Z = datasets.make_non_gaussian(3000, 4, law="laplace", **TINY).Z
    return Z, (codes := mixed(Z)), Sources(codes), "independence"


def clusters():
    Z = datasets.make_mixture(2000, 4, num_components=4, **TINY).Z
    return Z, (codes := mixed(Z)), Clusters.of(codes, 4, 1), "clusters"


def modulation():
    data = datasets.make_modulated(3000, 4, num_domains=8, **TINY)
    return data.Z, (codes := mixed(data.Z)), Modulation.of(codes, torch.tensor(data.env)), "labels"


def one_change():
    Z = np.random.default_rng(0).normal(size=(1500, 1, 4)).repeat(2, 1)
    Z[np.arange(1500), 1, np.arange(1500) % 4] = np.random.default_rng(1).normal(size=1500)
    codes = mixed(Z)
    return Z[:, 0], codes[:, 0], OneChange(codes[:, 1] - codes[:, 0]), "one_change"


def shared_block():
    rng = np.random.default_rng(0)
    Z = np.concatenate([rng.normal(size=(1000, 1, 1)).repeat(2, 1), rng.normal(size=(1000, 2, 3))], 2)
    codes = mixed(Z)
    return Z[:, 0, :1], codes[:, 0], SharedBlock(codes[:, 1] - codes[:, 0], 1), "agreement"


def invariance():
    rng, env = np.random.default_rng(0), np.arange(3000) % 6
    Z = rng.normal(size=(3000, 4))
    Z[:, 1:] = Z[:, 1:] * rng.uniform(0.5, 2, (6, 3))[env] + rng.normal(size=(6, 3))[env]
    return Z[:, :1], (codes := mixed(Z)), Invariance.of(codes, torch.tensor(env), 1), "invariance"


@pytest.mark.parametrize("case", [box, sources, clusters, modulation, one_change, shared_block, invariance])
def test_the_mode_recovers_the_factors_and_needs_the_factor_statement(case):
    Z, codes, program, site = case()
    start = {**program.starts()[0], "frame": torch.eye(4)[:, : Z.shape[1]]}
    if isinstance(program, Clusters):  # the clusters' sites are in the frame's coordinates
        start = replace(program, start=program.start._replace(frame=torch.eye(4).double())).starts()[0]
    with_it, without = (find_mode(each, start=start).frame for each in (program, Without(program, site)))
    assert crl.metrics.mcc(Z, (codes @ with_it).numpy()) > 0.98
    assert crl.metrics.mcc(Z, (codes @ without).numpy()) < 0.8


def test_measured_rows_decide_a_direction_and_shuffled_ones_do_not():
    Z = np.random.default_rng(0).normal(size=(500, 4))
    codes, values = mixed(Z), torch.tensor(Z[:, :1]).float().index_fill(0, torch.arange(60, 500), torch.nan)
    found = [
        crl.metrics.mcc(Z[:, :1], (codes @ find_mode(Measured().evidence(codes, Rows(measured=each))).frame).numpy())
        for each in (values + 0.1 * torch.randn(500, 1), values.roll(60, 0))
    ]
    assert found[0] > 0.99 > 0.9 > found[1]


def program_of(z, env):
    moments = Moments.of(z, env, torch.ones(len(z)), int(env.max()) + 1)
    return Experiments.of(moments, torch.zeros(z.shape[1], z.shape[1]), Said.nothing(*moments.means.shape))


@pytest.mark.parametrize("kind", ["hard", "perfect"])
def test_experiments_decide_the_frame_and_shuffled_labels_do_not(kind):
    data = datasets.make_interventions(2000, 4, kind=kind, **TINY)
    codes, env = mixed(data.Z).double(), torch.tensor(np.unique(data.env, return_inverse=True)[1])
    codes, found = codes - codes[env == 0].mean(0), []
    for labels in (env, env[torch.randperm(len(env))]):
        rows = Rows(x=codes, env=labels, weight=torch.ones(len(env)))
        program = program_of(codes, labels)
        found.append(
            crl.metrics.mcc(
                data.Z, (codes @ solve(program, from_noise_axes(program.moments), rows, False).frame).numpy()
            )
        )
    assert found[0] > 0.98 > 0.9 > found[1]


def test_the_density_of_experiments_is_that_of_the_scm_under_do():
    """Up to a constant, as a function of the frame and the weights. Each label's own parameters are at their best."""
    size, order = 20_000, torch.ones(3, 3).bool().triu(1)

    def scm(weights, bias, scales):
        z = []
        with pyro.plate("rows", size):
            for j in range(3):
                mean = bias[j] + sum(weights[i, j] * z[i] for i in range(j))
                z.append(pyro.sample(f"z{j}", dist.Normal(mean, scales[j])))
        return torch.stack(z, 1)

    true, ones = 0.7 * order.double(), torch.ones(3).double()
    forced = [{}, *({f"z{j}": 2 + 0.5 * torch.randn(size).double()} for j in (1, 2))]
    z = torch.cat([pyro.do(scm, each)(true, 0 * ones, ones) for each in forced])
    env, kinds = torch.arange(3).repeat_interleave(size), Kind.PERFECT * torch.tensor([0, 1, 1]).diag()
    z = (z - z[:size].mean(0)) / z[:size].std(0, correction=0)
    program = replace(program_of(z, env), kinds=kinds, parents=order, free=order, label_spread=0.0)

    def by_program(frame, weights):
        sites = {"frame": frame, "weight": weights[order]}
        return float(poutine.trace(poutine.condition(program, sites)).get_trace().nodes["labels"]["fn"].log_factor)

    def by_do(frame, weights):
        frame = frame / (z[:size] @ frame).std(0, correction=0)
        values, total = z @ frame, len(z) * float(frame.slogdet().logabsdet)
        noise = (values - values @ weights).where(kinds[env] == 0, torch.nan)
        scales = (noise - noise.nanmean(0)).square().nanmean(0).sqrt()
        for part, each in zip(values.split(size), forced, strict=True):
            seen = {f"z{j}": part[:, j] for j in range(3)}
            held = {name: seen.pop(name) for name in each}
            trace = poutine.trace(pyro.do(poutine.condition(scm, seen), held)).get_trace(
                weights, noise.nanmean(0), scales
            )
            total += sum(float(trace.nodes[name]["fn"].log_prob(value).sum()) for name, value in seen.items())
            total += sum(float(dist.Normal(own.mean(), own.std()).log_prob(own).sum()) for own in held.values())
        return total

    points = [
        ((0.2 * torch.randn(3, 3).double()).fill_diagonal_(1), order * torch.rand(3, 3).double()) for _ in range(4)
    ]
    ours, theirs = (np.array([density(*point) for point in points]) for density in (by_program, by_do))
    assert np.ptp(theirs) > 5000
    np.testing.assert_allclose(ours - ours[0], theirs - theirs[0], atol=1e-3 * np.ptp(theirs))


def test_a_plain_function_is_a_program_and_its_potential_its_density():
    target = random_rotation(3)[:, :1]

    def program():
        pyro.factor("near", 50 * (crl.models.sample_frame(3, 1) * target).sum())

    assert float(torch.cosine_similarity(find_mode(program).frame, target, dim=0)) > 0.99
    potential = Potential(program, {"frame": target})
    assert float(potential(potential.start)) == pytest.approx(-50)
