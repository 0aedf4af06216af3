import networkx as nx
import numpy as np
import pytest

from pyrocrl import metrics

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(4000, 3))


def test_mcc_ignores_order_sign_shift_and_scale():
    estimate = Z[:, [2, 0, 1]] * [-3, 1, 1e-6] + 5
    matching = metrics.match_factors(Z, estimate)
    assert matching.estimated.tolist() == [1, 2, 0]
    np.testing.assert_allclose(matching.correlations, [1, 1, -1])
    assert metrics.mcc(Z, estimate) == pytest.approx(1)


def test_only_spearman_forgives_a_monotone_map():
    assert metrics.mcc(Z, np.exp(2 * Z), "spearman") == pytest.approx(1)
    assert metrics.mcc(Z, np.exp(2 * Z)) < 0.7


def test_missing_and_constant_estimates_count_as_zero():
    assert metrics.mcc(Z, Z[:, :2]) == metrics.mcc(Z, Z * [1, 1, 0]) == pytest.approx(2 / 3)


def test_affine_r2_is_held_out():
    assert metrics.affine_r2(Z, Z @ RNG.normal(size=(3, 3)) + 1) == pytest.approx(1)
    assert metrics.affine_r2(Z[:200], RNG.normal(size=(200, 60))) < 0


def test_gaussian_dependence_scores_match_closed_forms():
    pair = np.column_stack([Z[:, 0], 0.8 * Z[:, 0] + 0.6 * Z[:, 1]])
    assert metrics.total_correlation(pair) == pytest.approx(-np.log(0.36) / 2, abs=0.03)
    assert metrics.wasserstein_dependency(pair) == pytest.approx(2 - 1.8**0.5 - 0.2**0.5, abs=0.02)


def test_irs_and_ioss_prefer_the_true_factors():
    levels = RNG.integers(5, size=(2000, 2))
    mixed = levels @ [[1, 1], [1, -1]]
    assert metrics.irs(levels, levels) == pytest.approx(1)
    assert metrics.irs(levels, mixed) == pytest.approx(0.5, abs=0.05)
    assert metrics.ioss(levels) < 0.01 < metrics.ioss(mixed)


def test_unequal_rows_are_refused():
    with pytest.raises(ValueError, match="4000 rows and Z_estimated 10"):
        metrics.mcc(Z, Z[:10])


def test_graph_scores_count_missing_extra_and_reversed_edges():
    true = nx.DiGraph([("a", "b"), ("b", "c"), ("c", "d")])
    estimate = nx.DiGraph([("c", "b"), ("a", "d"), ("a", "b")])
    assert metrics.shd(true, estimate) == 3
    assert metrics.edge_f1(true, estimate) == pytest.approx(1 / 3)
    assert metrics.edge_f1(np.zeros((2, 2)), np.zeros((2, 2))) == 1


def test_graph_scores_follow_a_matching():
    chain, order = np.eye(3, k=1), [2, 0, 1]
    shuffled = chain[np.ix_(order, order)]
    assert metrics.shd(chain, shuffled, metrics.match_factors(Z, Z[:, order])) == 0 < metrics.shd(chain, shuffled)


def test_block_r2_reads_only_the_stable_columns():
    estimate = np.column_stack([Z[:, 0] + Z[:, 1], Z[:, 1:]])
    assert metrics.block_r2(Z, estimate, 1) == pytest.approx((0.5, 0.25), abs=0.05)


def test_regimes_are_matched_before_they_are_scored():
    matching = metrics.match_regimes(list("aaabbc"), [np.array([1, 1, 0]), np.array([0, 0, 0])])
    assert matching == ({"a": 1, "b": 0}, pytest.approx(4 / 6), pytest.approx((4 / 5 + 2 / 3) / 3))
    true, estimated = np.array([np.eye(2), np.ones((2, 2))]), np.array([np.tri(2), np.eye(2)])
    swapped = metrics.match_regimes([0, 1], [1, 0])
    assert metrics.regime_graph_f1(true, estimated, swapped) == pytest.approx((1 + 2 / 3) / 2)
