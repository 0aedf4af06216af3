"""Responses of the columns to conditions: predictions, the rows that agree with them, and a screen's tables."""

from itertools import combinations

import anndata
import numpy as np
import pandas as pd
import pytest
import torch

import pyrocrl as crl
from pyrocrl.cli import main
from pyrocrl.responses.process import Entries, kernel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"separator": "+", "max_steps": 0, "progress": False, "random_state": 0}
DRUGS = list("abcdef")
PAIRS = ["+".join(pair) for pair in combinations(DRUGS, 2)]
EFFECTS = dict(zip(DRUGS, np.random.default_rng(0).normal(size=(6, 20)), strict=True))


def rmse(first, second):
    return np.sqrt(np.mean(np.square(np.asarray(first) - np.asarray(second))))


def truth(label, dose=1.0):
    """Effects saturate with the dose, and add, but that a and b together also raise the first column."""
    doses = {part: dose[part] if isinstance(dose, dict) else dose for part in label.split("+")}
    total = sum(EFFECTS[part] * 2 * each / (1 + each) for part, each in doses.items())
    return total + 3 * (doses.keys() == {"a", "b"}) * np.eye(20)[0]


def ratios(labels, doses, noise=0.1):
    X = np.array([*map(truth, labels, doses)]) + noise * np.random.default_rng(1).normal(size=(len(labels), 20))
    return pd.DataFrame(X).add_prefix("p").assign(drug=labels, dose=doses)


@pytest.fixture(scope="module")
def table():
    return ratios(DRUGS * 4 + PAIRS[:9], [*np.repeat([0.1, 0.3, 1, 10], 6), *[1] * 9])


@pytest.fixture(scope="module")
def relative(table):
    return crl.Interventional(relative=True, **QUICK).fit(table, "drug", dose="dose")


@pytest.fixture(scope="module")
def pinned():
    """The part x, which is seen only beside others, adds 3 to every column."""
    data = crl.datasets.make_interventions(300, 3, degree=1, num_columns=12, noise=0.05, random_state=0)
    X = np.vstack([data.X, data.mixing(data.rerun(40, ["env0"], random_state=1)) + 3])
    model = crl.Interventional(3, degree=1, nuisance_dim=0, outliers="keep", **QUICK)
    return data, model.fit(data.X, data.env), X


def true_response(data, parts):
    return np.subtract(*(data.mixing(data.rerun(20_000, own, random_state=0)).mean(0) for own in (parts, ())))


def test_the_kernel_is_a_covariance_whose_special_case_adds_effects():
    conditions = Entries.of([{0: 1.0}, {1: 0.3}, {0: 1.0, 1: 0.3}, {0: 0.2, 1: 1.0, 2: 1.0}, {0: 0.1}, {}])
    sizes, theta = torch.rand(3).double() + 0.5, torch.randn(20, 12).double()
    assert torch.linalg.eigvalsh(kernel(theta, sizes, conditions, conditions)).min() > -1e-8
    theta[:, [0, 4, 5]], theta[:, -1] = -torch.inf, 0
    added = kernel(theta, sizes, conditions, conditions)
    torch.testing.assert_close(added[:, 0] + added[:, 1], added[:, 2])


def test_unseen_pairs_and_doses_are_predicted_without_controls_or_replicates(relative):
    mean, low, high = relative.response(PAIRS[9:], dose=1.0, level=0.9)
    true = np.array([*map(truth, PAIRS[9:])])
    assert list(mean.index) == PAIRS[9:]
    assert rmse(mean, true) < 0.15 * rmse(0, true)
    assert ((low < true) & (true < high)).mean(axis=None) > 0.85
    doses = {"c": 0.2, "f": 3.0}
    assert rmse(relative.response(("f", "c"), doses), truth("c+f", doses)) < 0.2 * rmse(0, truth("c+f", doses))
    assert not relative.response(["a", "ctrl"], [0, 1]).any(axis=None)


def test_the_evidence_is_from_conditions_that_were_left_out(relative, table):
    found = relative.response_evidence_
    assert found["conditions"].to_dict() == {"combinations": 9, "doses": 24}
    assert found["no_change"]["doses"] == pytest.approx(rmse(0, table.iloc[:24, :20]))
    assert found["model"]["doses"] < found["nearest_doses"]["doses"]
    noise = table.assign(**{f"p{j}": np.random.default_rng(j).normal(size=len(table)) for j in range(20)})
    found = crl.Interventional(relative=True, **QUICK).fit(noise, "drug", dose="dose").response_evidence_
    assert (found["model"] / found["no_change"]).between(0.95, 1.15).all()


def test_the_one_interaction_stands_out(relative):
    mean, low, _ = relative.interactions(0.9)
    assert mean.stack().idxmax() == ("a+b", 1.0, "p0")
    assert low["p0"]["a+b", 1.0] > 0


def test_fit_takes_a_dose_for_each_part():
    doses = [{"a": 0.1, "c": 10.0}, {"a": 10.0, "c": 0.1}]
    rows = ratios(DRUGS * 2 + ["a+c"] * 2, [0.1] * 6 + [10.0] * 6 + doses)
    model = crl.Interventional(relative=True, **QUICK).fit(rows, "drug", dose="dose")
    assert list(model.interactions().index) == [("a+c", (0.1, 10.0)), ("a+c", (10.0, 0.1))]
    assert rmse(model.response("a+c", doses), rows.iloc[-2:, :20]) < 0.2


def test_the_scm_predicts_what_adding_misses(pinned):
    data, model, _ = pinned
    pairs, control = list(combinations(data.kinds, 2)), data.X[data.env == "ctrl"].mean(0)
    added = [sum(data.X[data.env == part].mean(0) - control for part in pair) for pair in pairs]
    true = [true_response(data, list(pair)) for pair in pairs]
    assert rmse(model.response(pairs), true) < rmse(added, true) / 3


def test_a_part_seen_only_in_pairs_reaches_responses_samples_and_counterfactuals(pinned):
    data, model, X = pinned
    model = crl.Interventional(**model.get_params()).fit(X, [*data.env, *["env0+x"] * 40])
    control, expected = data.X[data.env == "ctrl"], model.response("env1+x")
    assert rmse(expected, true_response(data, ["env1"]) + 3) < 1
    drawn = model.sample(20_000, env="env1+x", random_state=0)
    assert rmse(drawn.mean(0) - control.mean(0), expected) < 0.05 * rmse(0, expected)
    changed = model.counterfactual(control, under=["env1", "x"])
    assert rmse((changed - control).mean(0), expected) < 0.05 * rmse(0, expected)
    same = model.counterfactual(X[-40:], env=["env0+x"] * 40, under="env0+x")
    assert rmse(same.mean(0), X[-40:].mean(0)) < 0.05 * rmse(0, expected)


def test_counts_stay_counts_and_results_reach_an_anndata(tmp_path):
    data = crl.datasets.make_interventions(300, 2, kind="shift", degree=1, num_columns=30, random_state=0)
    X, env = data.as_counts(20, random_state=0).X.astype(np.float32), np.char.replace(data.env.astype(str), "1", "/1")
    X[env == "env0", 0] *= 3
    cells = anndata.AnnData(
        X, pd.DataFrame({"guide": env}).rename(str), pd.DataFrame(index=[f"g{j}" for j in range(30)])
    )
    model = crl.Interventional(2, degree=1, likelihood="negative_binomial", **QUICK).fit(cells, "guide")
    control, expected = X[env == "ctrl"].mean(0), model.response("env0")
    assert rmse(expected, X[env == "env0"].mean(0) - control) < 0.15 * rmse(0, expected)
    drawn = model.sample(5000, env="env0", random_state=0)
    assert (drawn == drawn.round().clip(0)).all()
    assert rmse(drawn.mean(0) - control, expected) < 0.1 * rmse(0, expected)
    leading = model.top_columns(cells, 1).set_index("factor")
    for factor, (column, slope) in leading[["column", "slope"]].iterrows():
        assert slope == pytest.approx(model.loadings_.loc[factor, column], abs=0.03)

    model.annotate(cells := cells[:, ::-1].copy())
    cells.write_h5ad(tmp_path / "cells.h5ad")
    cells = anndata.read_h5ad(tmp_path / "cells.h5ad")
    np.testing.assert_allclose(cells.obsm["X_pyrocrl"], model.transform(cells))
    assert cells.varm["pyrocrl_loadings"]["z1"]["g3"] == model.loadings_["g3"]["z1"]
    assert cells.varm["pyrocrl_response"]["env0"]["g0"] == pytest.approx(expected["g0"]["env0"])
    assert (cells.uns["pyrocrl"]["hits"]["fdr"] < 0.05).all()


def test_labels_with_one_effect_are_similar_and_one_without_is_last():
    rows = ratios([*DRUGS, "a", "a"] * 2, [1.0] * 7 + [0.0] + [3.0] * 7 + [0.0]).assign(
        drug=[*DRUGS, "twin", "idle"] * 2
    )
    model = crl.Interventional(relative=True, **QUICK).fit(rows.drop(columns="dose"), "drug")
    assert model.similarity_["twin"].drop("twin").idxmax() == "a"
    assert model.hits_.index[-1] == "idle"
    assert model.hits_["rises"]["a"][0] == f"p{EFFECTS['a'].argmax()}"


def test_no_half_dose_lies_outside_the_doses_tried():
    data = crl.datasets.make_interventions(
        600,
        2,
        kind="shift",
        shift=3,
        doses=[0.1, 0.3, 1, 3, 10, 30],
        degree=1,
        num_columns=8,
        noise=0.05,
        random_state=0,
    )
    curve = data.rerun.treatments["env0"]
    linear = 1 / (
        1 + (curve.half / data.dose.clip(1e-9)) ** curve.slope
    )  # in these units the response never levels off
    model = crl.Interventional(2, degree=1, **QUICK)
    model.fit(data.X, data.env, dose=np.where(data.env == "env0", linear, data.dose))
    table = model.experiments_
    assert table["half_dose_note"].tolist() == ["not reached", ""]
    assert table["half_dose"].isna().tolist() == [True, False]


def test_the_command_fits_changes_and_predicts_named_conditions(table, tmp_path):
    table.to_csv(tmp_path / "ratios.csv", index=False)
    flags = [
        "--method",
        "interventions",
        "--env",
        "drug",
        "--dose",
        "dose",
        "--separator",
        "+",
        "--relative",
        "--max-steps",
        "0",
        "--quiet",
    ]
    assert main(["fit", str(tmp_path / "ratios.csv"), *flags, "--out", str(tmp_path)]) == 0
    assert len(pd.read_csv(tmp_path / "responses.csv")) == len(table)
    assert set(pd.read_csv(tmp_path / "hits.csv")["experiment"]) == set(table["drug"])
    assert list(pd.read_csv(tmp_path / "loadings.csv")["column"]) == list(table)[:20]
    doses = ["--dose", "e=0.5", "--dose", "f=2"]
    assert main(["predict", str(tmp_path), "e+f", *doses, "--out", str(tmp_path / "new.csv")]) == 0
    expected = crl.load(tmp_path / "model.pt").response("e+f", {"e": 0.5, "f": 2.0})
    np.testing.assert_allclose(pd.read_csv(tmp_path / "new.csv")["change"], expected.iloc[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a+z",), "'z', which fit did not see"),
        ((["a", "b"], [1, 2, 3]), "one for each"),
        (("a+b", {"c": 1}), "not among those applied"),
        (("a", -1), "negative"),
        (("a", 1, 90), "level"),
    ],
    ids=str,
)
def test_a_condition_that_cannot_be_is_refused(relative, arguments, message):
    with pytest.raises(ValueError, match=message):
        relative.response(*arguments)


@pytest.mark.parametrize("options", [{"kind": "hard"}, {"likelihood": "poisson"}, {"relative": "yes"}], ids=str)
def test_options_that_changes_cannot_serve_are_refused(table, options):
    with pytest.raises(ValueError, match="relative"):
        crl.Interventional(**{"relative": True, **options}).fit(table, "drug", dose="dose")


def test_real_drug_pairs_are_predicted_better_than_by_adding(data_folder):
    rows = pd.read_csv(data_folder / "korkut.csv").drop(columns="condition")
    paired = rows["drug"].str.contains("+", regex=False)
    model = crl.Interventional(relative=True, **QUICK).fit(rows[~paired], "drug", dose="rel_dose")
    lower, true = rows[~paired].query("rel_dose == 1").set_index("drug").iloc[:, 1:], rows[paired].iloc[:, 2:]
    added = [lower.loc[pair.split("+")].sum() for pair in rows["drug"][paired]]
    mean, low, high = (each.to_numpy() for each in model.response(rows["drug"][paired], 1.0, 0.9))
    assert rmse(mean, true) < 0.95 * rmse(added, true)
    assert 0.85 < ((low < true) & (true < high)).mean(axis=None) < 0.95


def sparse_screen(moves, seed):
    """Four factors, each on its own 20 of 160 columns. Each label adds a row of ``moves``."""
    rng = np.random.default_rng(seed)
    codes = np.concatenate([np.zeros(600, int), np.arange(1, len(moves) + 1).repeat(100)])
    Z = rng.normal(size=(len(codes), 4)) + np.vstack([np.zeros(4), moves])[codes]
    loadings = np.kron(np.eye(4, 8), np.ones(20)) * rng.normal(size=160)
    return Z, loadings, np.where(codes, np.char.add("guide", codes.astype(str)), "ctrl"), rng


def test_a_screen_whose_labels_move_everything_gets_programmes_and_no_graph():
    moves = np.vstack([np.random.default_rng(0).normal(size=(20, 4)), np.zeros((3, 4))])
    Z, loadings, env, rng = sparse_screen(moves, 0)
    nuisance = rng.normal(size=(len(Z), 3)) @ rng.normal(0, 0.2, (3, 160))
    X = Z @ loadings + nuisance + 0.5 * rng.normal(size=(len(Z), 160))
    model = crl.Interventional(4, degree=1, nuisance_dim=3, **QUICK).fit(X, env)
    assert crl.metrics.mcc(Z, model.transform(X)) > 0.95
    assert model.stability_.min() > 0.95
    assert not model.graph_.edges
    assert (model.edges_["probability"] < 0.5).all()
    assert model.edges_["weight"].isna().all()
    assert [bool(model.targets_[f"guide{k}"]) for k in range(1, 24)] == [True] * 20 + [False] * 3
    assert model.diagnose(X, env).factors["reason"].str.contains("rests on a prior").all()
    assert 0.9 < np.median(model.sample(3000, env="ctrl", random_state=0).std(0) / X[env == "ctrl"].std(0)) < 1.1


def test_sparse_loadings_tell_a_shifted_factor_from_its_own_noise():
    Z, loadings, env, rng = sparse_screen(2 * np.tile(np.eye(4), (2, 1)), 1)
    Z = Z @ np.triu(np.ones((4, 4)))  # a chain, whose noises the labels shift
    X = Z @ loadings + 0.1 * rng.normal(size=(len(Z), 160))
    with pytest.warns(UserWarning, match="rests on a prior"):
        model = crl.Interventional(4, degree=1, nuisance_dim=0, **QUICK).fit(X, env)
    assert crl.metrics.mcc(Z, model.transform(X)) > 0.99
    assert len(model.graph_.edges) == 3


def test_a_small_screen_has_evidence_although_its_folds_differ_in_size():
    rng, labels = np.random.default_rng(0), [*"abcdef", "a+b", "c+d", "e+f", "a+c"]
    X = np.array([[part in label for part in "abcdef"] for label in labels]) @ rng.normal(size=(6, 40))
    model = crl.Interventional(relative=True, separator="+", max_steps=0, progress=False, random_state=0)
    evidence = model.fit(X + 0.1 * rng.normal(size=X.shape), labels).response_evidence_.loc["combinations"]
    assert evidence["model"] < evidence["no_change"] / 2
