"""Signatures together."""

import numpy as np
import pandas as pd
import pytest
import torch

import pyrocrl as crl
from pyrocrl.geometry.invariance import balanced_rows
from pyrocrl.signatures import Auxiliary, Domains, Interventions, Pairs, Support
from pyrocrl.signatures.merging import merged

pytestmark = pytest.mark.filterwarnings("ignore")
QUICK = {"degree": 1, "max_steps": 40, "progress": False, "random_state": 0}


def mixed(Z, rng):
    X = Z @ rng.normal(size=(Z.shape[1], 20))
    return X + 0.05 * X.std(0) * rng.normal(size=X.shape)


def study(pinned, unstable, dim=3, bounded=(), seed=0):
    """Correlated factors. An experiment pins some, and six sites shift and scale some."""
    rng = np.random.default_rng(seed)
    env, site = rng.choice(["ctrl", "drug"], 4000), rng.integers(6, size=4000)
    Z = rng.normal(size=(4000, dim))
    Z[:, list(bounded)] = rng.uniform(-2, 2, (4000, len(bounded)))
    if 0 not in bounded:
        Z[:, 0] += 0.7 * Z[:, 1]
    for j in unstable:
        Z[:, j] = Z[:, j] * rng.uniform(0.5, 2, 6)[site] + rng.normal(0, 1.5, 6)[site]
    Z[np.ix_(env == "drug", pinned)] = 1.5
    return mixed(Z, rng), Z, env, site


def found(model, X, Z, report):
    """For each true factor, its correlation with its match, and that one's verdict."""
    matching = crl.metrics.match_factors(Z, model.transform(X))
    return np.abs(matching.correlations), report.factors["verdict"].to_numpy()[matching.estimated]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("pinned", "unstable"), [([0], [2]), ([0, 1], [0])], ids=["spared", "pinned together"])
@pytest.mark.slow_after_first
def test_interventions_with_domains_identify_what_neither_does(pinned, unstable, order, tmp_path):
    X, Z, env, site = study(pinned, unstable)
    model = crl.CausalRepresentation([Interventions(), Domains()][::order], 3, **QUICK).fit(X, env, domain=site)
    report = model.diagnose(X, env, domain=site)
    correlations, verdicts = found(model, X, Z, report)
    assert correlations[1] > 0.98
    assert (correlations[verdicts == "identified"] > 0.98).all()
    # The direction that the experiment spares could be the noise of a factor that it causes.
    assert verdicts[1] == ("identified" if 1 in pinned else "identified up to its ancestors")
    assert verdicts[len(pinned)] != "identified"
    assert {"do", "distribution"} <= set(model.history_)
    for alone, labels in (
        ((crl.Interventional(3, **QUICK), env), (crl.MultiDomain(3, **QUICK), site)) if order > 0 else ()
    ):
        assert found(alone.fit(X, labels), X, Z, alone.diagnose(X, labels))[1][1] != "identified"
    model.save(tmp_path / "m.pt")
    copy = crl.load(tmp_path / "m.pt")
    assert copy.score(X, env, domain=site) == model.score(X, env, domain=site)
    pd.testing.assert_frame_equal(copy.diagnose(X, env, domain=site).factors, report.factors)
    assert (copy.stable_dim_, copy.targets_, copy.domains_) == (2, model.targets_, list(range(6)))


@pytest.mark.slow
def test_sites_that_do_not_differ_add_nothing():
    X, Z, env, site = study([0], [])
    model = crl.CausalRepresentation([Interventions(), Domains()], 3, **QUICK).fit(X, env, domain=site)
    verdicts = found(model, X, Z, model.diagnose(X, env, domain=site))[1]
    assert list(verdicts == "identified") == [True, False, False]


@pytest.mark.slow
def test_an_experiment_run_at_one_site_is_not_taken_for_a_difference_between_sites(tmp_path):
    X, Z, env, site = study([0], [2])
    table = pd.DataFrame(X).add_prefix("x").assign(drug=env, site=site)[keep := (env == "ctrl") | (site == 0)]
    model = crl.CausalRepresentation([Interventions(), Domains()], 3, **QUICK).fit(table, "drug", domain="site")
    report = model.diagnose(table)
    correlations, verdicts = found(model, table, Z[keep], report)
    assert (correlations[:2] > 0.97).all()
    assert list(verdicts) == ["identified", "identified up to its ancestors", "not identified"]
    assert report.to_html(tmp_path / "report.html").read_text().count("<img") > 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.slow_after_first
def test_support_settles_what_an_experiment_leaves(order):
    rng = np.random.default_rng(0)
    env, Z = rng.choice(["ctrl", "drug"], 4000), np.column_stack([rng.normal(size=4000), rng.uniform(-2, 2, (4000, 2))])
    Z[env == "drug", 0] = 0.5
    X = mixed(Z, rng)
    model = crl.CausalRepresentation([Interventions(targets={"drug": "heat"}), Support()][::order], 3, **QUICK).fit(
        X, env
    )
    assert crl.metrics.mcc(Z, model.transform(X)) > 0.99
    assert (model.diagnose(X, env).level, model.blocks_, model.targets_) == ("factors", [], {"drug": ["heat"]})


@pytest.mark.slow
def test_support_splits_the_stable_block():
    X, Z, _, site = study([], [2], bounded=(0, 1))
    model = crl.CausalRepresentation([Domains(), Support()], 3, **QUICK).fit(X, domain=site)
    correlations, verdicts = found(model, X, Z, model.diagnose(X, domain=site))
    assert (correlations[:2] > 0.99).all()
    assert list(verdicts) == ["identified", "identified", "not identified"]


@pytest.mark.slow
def test_support_splits_the_shared_block():
    rng = np.random.default_rng(0)
    Z = np.column_stack([rng.uniform(-2, 2, (3000, 2)), rng.normal(size=3000)])
    X, other = np.split(mixed(np.vstack([Z, np.column_stack([Z[:, :2], rng.normal(size=3000)])]), rng), 2)
    model = crl.CausalRepresentation([Pairs(), Support()], 3, **QUICK).fit(X, X_other=other)
    correlations, verdicts = found(model, X, Z, model.diagnose(X, X_other=other))
    assert (correlations[:2] > 0.99).all()
    assert list(verdicts) == ["identified", "identified", "not identified"]
    assert "z_other" in model.to_arviz(X[:5], X_other=other[:5])["posterior"]


@pytest.mark.slow
def test_support_splits_what_a_label_does_not_modulate():
    X, Z, _, site = study([], [2], bounded=(0, 1))
    model = crl.CausalRepresentation([Auxiliary(), Support()], 3, **QUICK).fit(X, site)
    assert crl.metrics.mcc(Z, model.transform(X)) > 0.99
    assert model.diagnose(X, site).level == "factors"


def test_a_named_estimator_is_its_signature(fitted, correlated):
    model = crl.CausalRepresentation([Support()], 3, progress=False, random_state=0).fit(correlated[0].X)
    np.testing.assert_array_equal(model.transform(correlated[1].X), fitted.transform(correlated[1].X))
    assert not hasattr(model, "graph_")
    assert not hasattr(model, "counterfactual")


def test_merging_finds_the_line_in_which_two_planes_meet():
    axes = torch.eye(4)
    result = merged([[axes[:, :2] @ torch.tensor([[1.0, 1], [1, -1]])], [axes[:, 1:3]]], 4)
    assert result.groups == [[0], [0, 1], [0, 2]]
    torch.testing.assert_close(result.directions.abs(), axes[:, [1, 0, 2]])


def test_balanced_rows_have_one_mix_of_strata():
    groups, strata = torch.randint(3, (3000,)), torch.randint(3, (3000,))
    strata[(groups == 0) & (torch.rand(3000) < 0.5)] = 0
    strata[(groups == 1) & (strata == 2)] = 1
    keep = balanced_rows(groups, strata)
    shares = pd.crosstab(groups[keep].numpy(), strata[keep].numpy(), normalize="index")
    assert list(shares) == [0, 1]
    assert np.ptp(shares[0]) < 0.01
    assert keep.sum() > 1200


@pytest.mark.parametrize(
    ("signatures", "given", "message"),
    [
        (Support(), (), "must be a list"),
        ([Support], (), "must be a list"),
        ([], (), "at least one"),
        ([Support(), Support()], (), "twice"),
        ([Interventions(), Auxiliary()], ("env",), "each read env"),
        ([Pairs(), Domains()], ("env", "X_other"), "a pair has no label"),
        ([Pairs()], (), "Pass X_other"),
        ([Support()], ("X_other",), "no signature reads pairs"),
        ([Interventions()], (), "env must hold one label"),
        ([Interventions(), Domains()], ("env",), "Pass domain="),
        ([Auxiliary()], ("env", "domain"), "no signature reads it"),
        ([Domains()], ("env", "domain"), "Pass one of them"),
    ],
)
def test_what_does_not_go_together_is_refused(signatures, given, message, no_training):
    X, _, env, site = study([0], [2])
    every = {"env": env, "domain": site, "X_other": X}
    with pytest.raises(ValueError, match=message):
        crl.CausalRepresentation(signatures, 3, degree=1).fit(X, **{name: every[name] for name in given})
