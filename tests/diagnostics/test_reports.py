import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import pyrocrl as crl
from pyrocrl.diagnostics import export
from pyrocrl.geometry.chains import draw_paths, smooth

QUICK = {"max_steps": 0, "progress": False, "random_state": 0}
SMALL = {"num_columns": 30, "noise": 0.05, "random_state": 0}


@pytest.mark.parametrize(
    ("options", "finding", "advice"),
    [
        ({"latent_dim": 3, "degree": 1}, "residuals", "degree=2"),
        ({"latent_dim": 2, "degree": 2, "nuisance_dim": 0}, "residuals", "latent_dim"),
        ({"latent_dim": 4, "degree": 2}, "spare", "Lower latent_dim"),
    ],
    ids=str,
)
@pytest.mark.slow_after_first
def test_wrong_sizes_give_no_false_claim_and_fit_warns(correlated, options, finding, advice):
    with pytest.warns(UserWarning, match="diagnose"):
        model = crl.IndependentSupport(**options, **QUICK).fit(correlated[0].X)
    report = model.diagnose(correlated[1].X)
    best = abs(crl.metrics.match_factors(correlated[1].Z, model.transform(correlated[1].X)).matrix).max(0)
    assert report.level == "none" or options["latent_dim"] == 4 and report.level == "blocks"
    assert (best[report.factors["verdict"] == "identified"] > 0.97).all()
    assert advice in report.factors.loc[report.factors["reason"].str.contains(finding), "advice"].iloc[0]


def test_a_sound_fit_is_confirmed_with_its_caveat(fitted, correlated):
    report = fitted.diagnose(correlated[1].X)
    assert report.level == "factors"
    assert "linear causal model" in str(report)
    assert (report.pointwise["pareto_k"] < 0.7).mean() > 0.9
    assert not report.predictive["flagged"].any()


def test_labels_that_do_not_belong_to_the_rows_are_seen():
    data = crl.datasets.make_interventions(400, 2, targets=[[0], [1], []], **SMALL)
    with pytest.warns(UserWarning, match="No target was found for 'env2'"):
        model = crl.Interventional(2, **QUICK).fit(data.X, data.env)
    report = model.diagnose(data.X, data.env)
    assert report.level == "factors"
    assert "No visible effect: env2." in report.notes
    shuffled = model.diagnose(data.X, np.random.default_rng(0).permutation(data.env))
    assert shuffled.level == "affine"
    assert shuffled.predictive["flagged"].mean() > 0.2 > report.predictive["flagged"].mean()
    with pytest.raises(ValueError, match=r"Call diagnose\(X, env\)"):
        model.diagnose(data.X)


def test_the_page_is_self_contained_and_escapes_the_users_text(tmp_path):
    data, attack = crl.datasets.make_interventions(150, 2, **SMALL), "<script>$x_$"
    X, env = pd.DataFrame(data.X).add_prefix(attack), np.where(data.env == "env0", attack, data.env)
    report = crl.Interventional(2, targets={attack: "<b>"}, **QUICK).fit(X, env).diagnose(X, env)
    figures = plt.get_fignums()
    page = report.to_html(tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "<b>" not in page
    assert "&lt;script&gt;$x_$" in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == len(report.pictures) + 3 >= 7
    assert page.index(report.headline) < page.index("<img")
    assert plt.get_fignums() == figures


def test_intervals_cover_the_true_factors_without_a_rotation(fitted, correlated):
    test = correlated[1]
    draws = fitted.to_arviz(test.X)["posterior"]["z"].to_numpy()[0]
    matching = crl.metrics.match_factors(test.Z, draws.mean(0))
    true, draws = test.Z[:, matching.true], draws[..., matching.estimated]
    true = np.stack([np.polyval(np.polyfit(a, b, 1), a) for a, b in zip(true.T, draws.mean(0).T, strict=True)], 1)
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    assert 0.8 < ((low < true) & (high > true)).mean() < 0.97


@pytest.mark.filterwarnings("ignore")
def test_arviz_summarises_plots_and_stores_the_export(fitted, correlated, tmp_path):
    X = pd.DataFrame(correlated[1].X[:4], pd.MultiIndex.from_product([["a", "b"], [1, 2]]))
    data = fitted.to_arviz(X, [("x", 1), ("x", 1), 2.5, 2.5], num_draws=30)
    means = az.summary(data, var_names=["z"], kind="stats")["mean"].astype(float)
    np.testing.assert_allclose(means, fitted.transform(X).ravel(), atol=0.05)
    (az.plot_ppc if hasattr(az, "plot_ppc") else az.plot_ppc_dist)(data)
    assert plt.get_fignums()
    plt.close("all")
    data.to_netcdf(str(tmp_path / "posterior.nc"))
    again = az.from_netcdf(tmp_path / "posterior.nc")
    np.testing.assert_array_equal(again["posterior"]["z"], data["posterior"]["z"])
    assert again["constant_data"]["env"].values.tolist() == ["('x', 1)", "('x', 1)", "2.5", "2.5"]


def test_the_exported_likelihood_of_a_linear_fit_is_the_normal_density_in_the_users_units():
    rng = np.random.default_rng(0)
    loadings, units = rng.normal(size=(1, 6)), 10.0 ** np.arange(6)
    X = (rng.normal(size=(3005, 1)) @ loadings + 0.3 * rng.normal(size=(3005, 6))) * units
    model, X = crl.IndependentSupport(1, degree=1, progress=False, random_state=0).fit(X[100:]), X[:100]
    X[:50, :3] = np.nan
    covariance = loadings.T @ loadings + 0.09 * np.eye(6)
    exact = []
    for row, seen in zip(X / units, ~np.isnan(X), strict=True):
        law = stats.multivariate_normal(cov=covariance[np.ix_(seen, seen)])
        exact.append(law.logpdf(row[seen]) - np.log(units[seen]).sum())
    # The fitted prior is not quite normal, which shows in single rows far out.
    assert abs(model.to_arviz(X)["log_likelihood"]["x"][0].mean("draw") - np.array(exact)).mean() < 0.15


def test_whole_observations_stay_within_their_budget(fitted, correlated, monkeypatch):
    monkeypatch.setattr(export, "_BUDGET", 200_000)
    data = fitted.to_arviz(correlated[1].X)
    assert data["posterior"]["z"].shape == (2, 8, 1000, 3)
    assert data["posterior_predictive"]["x"].nbytes <= 200_000
    kept = data["observed_data"]["row"].to_numpy()
    np.testing.assert_allclose(data["observed_data"]["x"], correlated[1].X[kept], rtol=1e-4, atol=1e-3)
    with pytest.raises(ValueError, match="GB are free. Lower num_draws"):
        fitted.to_arviz(correlated[1].X, num_draws=10**10)


def test_pareto_k_is_the_shape_of_the_tail():
    shapes = np.array([0.1, 0.5, 0.9])
    weights = stats.genpareto.rvs(shapes[:, None], size=(20_000, 3, 8), random_state=0)
    found = crl.diagnostics.pareto_k(np.log(weights).reshape(20_000, -1)).reshape(3, 8).mean(1)
    np.testing.assert_allclose(found, shapes, atol=0.07)


def test_importance_sampling_bounds_the_elbo_and_ranks_models(fitted, correlated):
    X = correlated[1].X[:100]
    with pytest.warns(UserWarning, match="structure"):
        straight = crl.IndependentSupport(3, degree=1, **QUICK).fit(correlated[0].X)
    table = crl.diagnostics.compare({"straight": straight, "curved": fitted}, X)
    assert list(table.index) == ["curved", "straight"]
    assert table["difference"]["straight"] < -10 * table["error"]["straight"] < 0
    assert -0.1 < table["log_likelihood"]["curved"] - fitted.score(X) < 0.5


def test_restarts_that_disagree_overrule_a_full_box(correlated):
    model = crl.IndependentSupport(3, num_restarts=2, **QUICK).fit(correlated[0].X)
    assert model.restart_agreement_["correlation"].min() > 0.99
    model.restart_agreement_.loc[1, "correlation"] = 0.6
    assert model.diagnose(correlated[1].X).factors["reason"]["z1"] == "Restarts disagree on z1."
    Z = correlated[1].Z
    table = crl.diagnostics.agreement(Z, {"same": -Z[:, ::-1], "mixed": Z.cumsum(1)}).groupby("fit").min()
    assert table["correlation"]["mixed"] < 0.9 < 0.999 < min(table["correlation"]["same"], table["r2"].min())


def test_top_columns_name_what_each_factor_moves():
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (2, 1500))
    X = pd.DataFrame({"a up": a, "a down": -9 * a, "a bent": a * a, "b": b, "b too": b, "b bent": b * b})
    model = crl.IndependentSupport(2, degree=2, **QUICK).fit(X + 0.01 * rng.standard_normal(X.shape))
    table = model.top_columns(X, top=3).set_index("column")
    assert sorted(table.index[table["factor"] == table["factor"]["a up"]]) == ["a bent", "a down", "a up"]
    assert table["slope"]["a up"] * table["slope"]["a down"] < -0.9
    assert abs(table["slope"]["a bent"]) < 0.2 < 0.8 < table["effect"]["a bent"]


@pytest.mark.parametrize(("true_regimes", "level"), [(2, "factors"), (1, "none")])
def test_regimes_must_be_distinct(true_regimes, level, tmp_path, recwarn):
    rng, regimes = np.random.default_rng(0), np.arange(2000) // 20 % true_regimes
    X = np.zeros((2000, 2))
    for step in range(1, 2000):
        X[step] = (0.8 - 1.4 * regimes[step]) * X[step - 1] + rng.standard_normal(2)
    model, sequences = crl.SwitchingDynamics(2, dynamics="linear", **QUICK).fit(X), {"a": X[:1200], "b": X[1200:]}
    report, data = model.diagnose(sequences), model.to_arviz(sequences, num_draws=50)
    assert report.level == level
    assert any("regime" in str(warning.message).lower() for warning in recwarn) == (level == "none")
    assert report.headline in report.to_html(tmp_path / "report.html").read_text()
    assert model.pointwise(sequences)["log_likelihood"].sum() == pytest.approx(model.log_likelihood(sequences))
    assert (
        np.abs(data["posterior"]["z"].mean(["chain", "draw"]) - np.vstack(model.predict_proba(sequences))).mean() < 0.07
    )
    assert data["constant_data"]["sequence"].values.tolist() == ["a"] * 1200 + ["b"] * 800


def test_drawn_paths_switch_as_often_as_the_posterior_expects():
    evidence, lengths = torch.randn(9, 2), torch.tensor([3, 6])
    matrix = torch.tensor([[0.9, 0.1], [0.3, 0.7]])
    posterior = smooth(evidence, lengths, matrix, torch.tensor([0.5, 0.5]))
    paths = draw_paths(posterior.filtered, lengths, matrix, 20_000)
    np.testing.assert_allclose(paths.double().mean(0), posterior.smoothed[:, 1], atol=0.015)
    leaving = sum((part.diff() == 1).sum() for part in paths.split([3, 6], 1)) / 20_000
    assert float(leaving) == pytest.approx(float(posterior.counts[0, 1]), abs=0.02)
