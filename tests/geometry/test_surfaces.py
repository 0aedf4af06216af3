import pytest
import torch

from pyrocrl.geometry import manifolds
from pyrocrl.geometry.manifolds import relaxed
from pyrocrl.inference.box import smallest_box
from pyrocrl.metrics import affine_r2, mcc
from pyrocrl.mixing.charts import Chart
from pyrocrl.signatures.support.charts import bent_box, box_chart, emptiness


@pytest.fixture
def z():
    torch.manual_seed(0)
    return torch.rand(500, 2)


def rolled(z):
    """A strip so long that its first harmonic comes before its width."""
    return torch.stack([(5 * z[:, 0]).cos(), (5 * z[:, 0]).sin(), 2 * z[:, 1]], 1)


@pytest.mark.parametrize("unroll", [manifolds.geodesic_coordinates, manifolds.diffusion_coordinates])
def test_a_rolled_strip_is_unrolled_and_its_harmonics_dropped(z, unroll):
    graph = manifolds.neighbour_graph(torch.cdist(rolled(z), rolled(z)), 10)[0]
    assert mcc(z, manifolds.without_harmonics(unroll(graph, 8), 2), "spearman") > 0.93


def test_separate_parts_are_joined_and_reported(z):
    z[:100] += 10
    graph, share = manifolds.neighbour_graph(torch.cdist(z, z), 8)
    assert share == 0.8
    assert manifolds.geodesic_coordinates(graph, 2).isfinite().all()


def test_spread_rows_skip_copies_and_reach_rare_places(z):
    z = z[:50].repeat(10, 1)
    z[-1] = 3
    chosen = manifolds.spread_rows(z, 100)
    assert len(chosen) == 51
    assert chosen[1] == 499


def test_relaxing_cleans_a_rough_chart_and_prefers_it_to_a_folded_one(z):
    targets = (z @ (3 * torch.randn(2, 12)) + torch.randn(12)).sin() + 0.02 * torch.randn(500, 12)
    codes, loss = relaxed(z + 0.08 * torch.randn(500, 2), targets)
    assert affine_r2(z, codes) > 0.96
    assert loss < relaxed((z - 0.3).abs(), targets)[1] - 0.1


def test_a_bent_box_is_straightened(z):
    wedge = torch.stack([z[:, 0], (z[:, 1] - 0.3) * (1 + z[:, 0]) + z[:, 0] ** 2], 1)
    straight = bent_box(wedge, z)
    assert mcc(z, straight, "spearman") > max(0.99, mcc(z, wedge @ smallest_box(wedge), "spearman"))
    assert emptiness(straight) < 1.2 < emptiness(wedge)


def test_a_surface_that_fills_no_box_keeps_its_axes(z):
    ring = torch.stack([(6.3 * z[:, 0]).cos(), (6.3 * z[:, 0]).sin()], 1) * (1 + z[:, 1:])
    codes, description = box_chart([Chart("ring", ring, 0.1)], ring)
    assert codes is ring
    assert "fills no box" in description
