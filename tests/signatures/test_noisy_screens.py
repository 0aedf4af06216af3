"""Pins and escapers in codes as rough as those of counts."""

import pytest
import torch

from pyrocrl.geometry.linear import whiten
from pyrocrl.signatures.interventions.discovery import Declared
from pyrocrl.signatures.interventions.escapers import responses
from pyrocrl.signatures.interventions.pinned import pinned_factors


def test_small_labels_are_not_pinned_by_chance():
    env = torch.cat([torch.zeros(2000), torch.arange(1, 41).repeat_interleave(40)]).long()
    z, errors = torch.randn(len(env), 8).double(), 0.5 * torch.randn(len(env), 8)
    z[env == 1, 0] *= 0.3
    no = torch.zeros(41, dtype=torch.bool)
    declared = Declared(no, torch.zeros(41, 0, dtype=torch.bool), no, None, None, no.long())
    found = pinned_factors(z, env, errors, declared, many_columns=True)
    assert found.kinds.any(1).nonzero().flatten().tolist() == [1]


@pytest.mark.parametrize("efficacy", [0.75, 1.0])
def test_escapers_are_seen_though_other_factors_are_skewed(efficacy):
    env = torch.arange(4000) // 2000
    z = torch.randn(4000, 5)
    z[:, 1:] = (0.4 * z[:, 1:]).exp()
    z[:, 0] += 3.0 * (env == 1) * (torch.rand(4000) < efficacy)
    assert float(responses(whiten(z), env, None, 2).efficacy[1]) == pytest.approx(efficacy, abs=0.05)
