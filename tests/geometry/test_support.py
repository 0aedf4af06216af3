import pytest
import torch

from pyrocrl.geometry import ioss, ioss_penalty

TURN = torch.tensor([[1.0, 1.0], [-1.0, 1.0]])


def test_published_estimator_matches_its_calibration():
    square = torch.rand(1000, 2)
    assert ioss(square, estimator="published") == pytest.approx(0.039, abs=0.005)
    assert ioss(square @ TURN, estimator="published") == pytest.approx(0.224, abs=0.02)


def test_plain_estimator_approaches_the_hausdorff_distance_of_a_diagonal():
    diagonal = torch.linspace(0, 1, 500)[:, None].repeat(1, 2)
    assert ioss(diagonal, estimator="published", trim=0) == pytest.approx(0.5**0.5, abs=0.02)


def test_two_outliers_fool_only_the_published_estimator():
    diamond = torch.rand(1000, 2) @ TURN
    gamed = torch.cat([diamond, torch.tensor([[-100.0, -100.0], [100.0, 100.0]])])
    assert ioss(gamed, estimator="published") < 0.01
    assert ioss(gamed) == pytest.approx(ioss(diamond).item(), abs=0.02)


def test_discrete_factors_fool_only_the_published_estimator():
    levels = torch.randint(3, (500, 2)).float()
    assert ioss(levels, estimator="published") > 0.25
    assert ioss(levels) < 1e-6
    assert ioss(levels[levels.sum(1) < 4]) == pytest.approx(0.5)


def test_only_the_joint_score_sees_a_three_way_dependence():
    bits = torch.randint(2, (400, 2))
    parity = torch.cat([bits, bits.sum(1, keepdim=True) % 2], 1).float()
    assert ioss(parity, pairwise=True) < 1e-6
    assert ioss(parity) == pytest.approx(1)


def test_both_neighbour_searches_agree(monkeypatch):
    z = torch.randn(300, 3)
    first = ioss_penalty(z, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("pyrocrl.geometry.support._MAX_BRUTE_FORCE", 0)
    assert ioss_penalty(z, generator=torch.Generator().manual_seed(0)) == pytest.approx(first.item(), rel=1e-4)


def test_penalty_gradient_turns_a_square_upright():
    angle = torch.tensor(0.3, requires_grad=True)
    rotation = torch.stack([angle.cos(), angle.sin(), -angle.sin(), angle.cos()]).reshape(2, 2)
    ioss_penalty(torch.rand(1000, 2) @ rotation, num_probes=2000).backward()
    assert angle.grad > 0.02


def test_penalty_gradient_is_finite_on_constant_and_discrete_factors():
    z = torch.stack([torch.ones(50), torch.arange(50.0) % 2], 1).requires_grad_()
    ioss_penalty(z).backward()
    assert z.grad.isfinite().all()
