import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import pyrocrl as crl
from pyrocrl.datasets import make_imperfect_intervention, make_interventions
from pyrocrl.metrics import affine_r2, match_factors, mcc, shd

pytestmark = pytest.mark.filterwarnings("ignore:The experiments (do not single out|seem to cut)")


def simulate(latent_dim=3, rows=1500, **setting):
    return make_interventions(rows, latent_dim, **{"num_columns": 12, "degree": 1, "random_state": 0, **setting})


def fit(data, env=None, **options):
    options = {"degree": 1, "max_steps": 0, "progress": False, "random_state": 0, **options}
    return crl.Interventional(data.Z.shape[1], **options).fit(data.X, data.env if env is None else env)


def control(data):
    return data.X[data.env == "ctrl"], data.Z[data.env == "ctrl"]


@pytest.mark.parametrize(
    "setting",
    [
        {"kind": "hard"},
        {"kind": "perfect"},
        {"kind": ["hard", "perfect", "hard"]},
        {"kind": "hard", "law": "nonlinear"},
        {"kind": "perfect", "law": "nonlinear"},
        {"kind": "hard", "law": "correlated"},
        {"kind": "perfect", "law": "uniform"},
    ],
    ids=str,
)
@pytest.mark.slow_after_first
def test_recovers_factors_targets_kinds_and_graph(setting):
    data = simulate(degree=2, num_columns=40, noise=0.02, **setting)
    model, (X, Z) = fit(data, degree=2, max_steps=3000), control(data)
    assert mcc(Z, model.transform(X)) > 0.98
    assert match_factors(Z, model.transform(X)).estimated.tolist() == [0, 1, 2]
    assert model.targets_ == data.targets
    assert list(model.kinds_.values()) == np.broadcast_to(setting["kind"], 3).tolist()
    assert set(model.graph_.edges) <= set(data.graph.edges)
    assert shd(data.graph, model.graph_) <= (
        setting.get("law") == "nonlinear"
    )  # a random network may barely use a parent
    assert all(0.5 < probability <= 1 for *_, probability in model.graph_.edges(data="probability"))
    assert (model.mechanisms_ == "neural") == (setting.get("law") == "nonlinear")
    assert model.blocks_ == [[f"z{j}"] for j, kind in enumerate(model.kinds_.values()) if kind == "perfect"]
    np.testing.assert_allclose(model.transform(model.sample(5000, random_state=0)).std(0), 1, atol=0.15)


def test_shuffled_labels_identify_nothing_and_say_so():
    data = simulate()
    with pytest.warns(UserWarning, match="identified only as blocks"):
        model = fit(data, np.random.default_rng(0).permutation(data.env))
    assert set(model.kinds_.values()) == {"none"}
    assert model.blocks_ == [["z0", "z1", "z2"]]
    assert mcc(data.Z, model.transform(data.X)) < 0.95
    with pytest.warns(UserWarning, match="mixture of factors"):
        model.sample(2, do={"z0": 1})


@pytest.mark.parametrize("kind", ["hard", "perfect"])
@pytest.mark.slow_after_first
def test_repeated_joint_idle_and_missing_experiments(kind):
    data = simulate(5, 2000, kind=kind, targets=[[0], [0], [1], [], [2], [1, 2]], value=[2, -1, 2, 0, 1, 0])
    model, (X, Z) = fit(data, kind="perfect" if kind == "perfect" else "auto"), control(data)
    assert model.targets_ == data.targets
    assert model.blocks_ == [["z3", "z4"]]
    assert mcc(Z[:, :3], model.transform(X)[:, :3]) > 0.99


def test_factors_pinned_only_together_stay_a_block():
    data = simulate(targets=[[0], [1, 2]])
    model = fit(data)
    assert model.blocks_ == [["z1", "z2"]]
    assert affine_r2(data.Z[:, 1:], model.transform(data.X)[:, 1:]) > 0.999


@pytest.mark.slow
def test_perfect_interventions_on_factors_with_a_hidden_common_cause():
    data = simulate(4, law="correlated", kind="perfect")
    model, (X, Z) = fit(data), control(data)
    assert model.targets_ == data.targets
    assert mcc(Z, model.transform(X)) > 0.97


@pytest.mark.parametrize("kind", ["auto", "imperfect"])
@pytest.mark.slow
def test_an_imperfect_intervention_separates_two_blocks(kind):
    data = make_imperfect_intervention(4000, 4, degree=1, num_columns=12, random_state=0)
    model, (X, Z) = fit(data, kind=kind), control(data)
    hit = np.isin(model.get_feature_names_out(), model.targets_["env0"])
    assert model.kinds_ == {"env0": "imperfect"}
    assert sorted(map(len, model.blocks_)) == [2, 2]
    assert affine_r2(model.transform(X)[:, hit], Z[:, 2:]) > 0.97
    assert affine_r2(model.transform(X)[:, ~hit], Z[:, :2]) > 0.97


@pytest.mark.parametrize("kind", ["hard", "perfect"])
@pytest.mark.slow_after_first
def test_partly_known_targets_name_their_factors(kind):
    data = simulate(kind=kind)
    model = fit(data, targets={"env2": "heat", "env0": [2]})
    assert model.get_feature_names_out().tolist() == ["heat", "z1", "z2"]
    assert model.targets_ == {"env0": ["z2"], "env1": ["z1"], "env2": ["heat"]}
    assert mcc(data.Z[:, 2], model.transform(data.X)[:, 0]) > 0.99


@pytest.mark.slow
def test_values_give_the_factors_their_units(tmp_path):
    data = simulate(2, targets=[[0], [0], [1], [1]], value=[2, -1, 1, 3])
    values = {label: 10 - 50 * value for label, value in data.values.items()}
    fit(data, targets=data.targets, values=values, max_steps=3000).save(tmp_path / "model.pt")
    model = crl.load(tmp_path / "model.pt")
    np.testing.assert_allclose(model.transform(data.X), 10 - 50 * data.Z, atol=0.5)
    assert model.values_["env1"] == pytest.approx({"z0": 60}, abs=0.01)
    ((cause, effect, weight),) = model.graph_.edges(data="weight")
    assert weight == pytest.approx(data.scm.mechanisms.weight[int(cause[1]), int(effect[1])].item(), abs=0.05)


@pytest.mark.slow
def test_contradicted_targets_are_reported():
    with pytest.warns(UserWarning, match="contradict the targets given for 'env[01]'"):
        fit(simulate(targets=[[0], [0], [1]]), targets={"env0": "a", "env1": "b"})


@pytest.mark.slow
def test_svi_alone_turns_a_rotated_start():
    data = simulate(noise=0.05, law="uniform")
    assert mcc(data.Z, fit(data, init="affine", kind="hard", max_steps=600).transform(data.X)) > 0.97


def test_labels_of_any_type_are_matched_by_value(tmp_path):
    data = simulate(2)
    relabel = {"ctrl": 0, "env0": ("drug", 1.5), "env1": "0"}
    env = pd.Series([relabel[label] for label in data.env], index=np.arange(len(data.env))[::-1])
    fit(data, env, control=np.int64(0)).save(tmp_path / "model.pt")
    model = crl.load(tmp_path / "model.pt")
    assert set(model.targets_) == {("drug", 1.5), "0"}
    assert model.score(data.X, env) > model.score(data.X) + 1
    with pytest.raises(ValueError, match="'ctrl'.*fit did not see"):
        model.score(data.X[:1], ["ctrl"])


@pytest.fixture(scope="module")
def study():
    data = simulate(degree=2, num_columns=20, targets=[[0], [0], [1], [1], [2], [2]], value=[1, -1] * 3)
    order = list(nx.topological_sort(data.graph))
    return data, fit(data, degree=2, targets=data.targets, values=data.values), order


def test_counterfactual_matches_the_simulator(study):
    data, model, (root, *_) = study
    X, Z = control(data)
    held = torch.tensor([name == root for name in data.graph])
    truth = data.mixing(data.scm.counterfactual(torch.tensor(Z).float(), held, torch.tensor(0.5)).numpy())
    assert r2_score(truth, model.counterfactual(X, do={root: 0.5})) > 0.99 > r2_score(truth, X) + 0.3
    np.testing.assert_allclose(model.counterfactual(X + 0.01, do={}), X + 0.01, atol=1e-3)


def test_counterfactual_leaves_a_rows_own_intervention_in_place(study):
    data, model, (root, _, last) = study
    rows = data.env == f"env{2 * int(last[1])}"
    changed = model.transform(model.counterfactual(data.X[rows], {root: 2.0}, data.env[rows]))
    np.testing.assert_allclose(changed[:, int(last[1])], 1, atol=0.01)


def test_unseen_double_intervention(study):
    data, model, (root, middle, _) = study
    do = {root: 0.3, middle: -0.7}
    drawn, truth = model.transform(model.sample(5000, do, random_state=0)), data.scm(5000, do).numpy()
    np.testing.assert_allclose([drawn.mean(0), drawn.std(0)], [truth.mean(0), truth.std(0)], atol=0.07)


def test_effect_is_total_and_adjusted(study):
    data, model, order = study
    root, middle, last = (int(name[1]) for name in order)
    outcome = (
        2 * data.Z[:, root] + data.Z[:, middle] + data.Z[:, last] + np.random.default_rng(0).normal(size=len(data.Z))
    )
    truth = 1 + data.scm.mechanisms.weight[middle, last].item()
    result = model.effect(data.X, outcome, order[1], data.env, level=0.99)
    assert result.low < truth < result.high < result.low + 0.2
    assert result.adjusted_for == (order[0],)


def test_bad_queries(study):
    data, model, _ = study
    X, pinned = data.X[:50], data.X[data.env == "env0"]
    calls = {
        "unknown factor 'z9'": lambda: model.sample(2, do={"z9": 1}),
        "unknown factor 'w'": lambda: model.counterfactual(X, do={"w": 1}),
        r"do\['z0'\] must be one finite": lambda: model.sample(2, do={"z0": np.nan}),
        "unknown factor 'y'": lambda: model.effect(X, X[:, 0], "y"),
        "each of 50 rows": lambda: model.effect(X, X[:9, 0], "z0"),
        "level": lambda: model.effect(X, X[:, 0], "z0", level=90),
        "barely varies": lambda: model.effect(pinned, pinned[:, 0], "z0"),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


ENV = ["ctrl"] * 50 + ["drug"] * 50


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (ENV, {"control": "obs"}, "control='obs' is not among .*'ctrl', 'drug'"),
        (ENV, {"control": None}, "control=None is not among"),
        (None, {}, "one label for each row"),
        (ENV[1:], {}, "99 labels, but X has 100 rows"),
        ([None, np.nan, *ENV[2:]], {}, "missing label at rows 0, 1"),
        ([["a"]] * 100, {}, "hashable"),
        (["ctrl"] * 100, {}, "only the label 'ctrl'"),
        (["ctrl", *range(99)], {}, "too few rows that share a label"),
        (ENV, {"targets": {"drgu": "a"}}, "targets has the labels 'drgu'"),
        (ENV, {"targets": {"ctrl": "a"}}, "control 'ctrl' hits"),
        (ENV, {"targets": {"drug": ["a", "b", "c"]}}, "names 3 factors"),
        (ENV, {"targets": {"drug": 7}}, "7, given for 'drug'"),
        (ENV, {"values": {"drug": {"a": 1}}}, "targets does not list it"),
        (ENV, {"values": {"drug": "high"}}, r"values\['drug'\] must be one finite"),
        (ENV, {"values": {"drug": 1}, "kind": "shift"}, "values are for hard"),
        (ENV, {"kind": "gentle"}, "kind must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_training(env, options, message, no_training):
    with pytest.raises(ValueError, match=message):
        crl.Interventional(2, **options).fit(np.random.default_rng(0).random((100, 4)), env)


@pytest.mark.slow
def test_simulated_tunnel_whose_faint_factor_reconstruction_would_drop(data_folder):
    table = pd.read_csv(data_folder / "light_tunnel_simulated.csv")
    model = crl.Interventional(5, "obs", max_steps=0, random_state=0, progress=False).fit(
        table.iloc[:, 6:], table["env"]
    )
    assert mcc(table.iloc[:, 1:6], model.transform(table.iloc[:, 6:])) > 0.98


@pytest.mark.slow
def test_an_experiment_that_alone_shows_a_factor_is_not_taken_for_outliers():
    data = crl.datasets.make_interventions(300, 6, law="scm_dense", control_rows=3000, num_columns=40, random_state=2)
    assert np.abs(np.corrcoef(data.Z[data.env == "ctrl"].T) - np.eye(6)).max() > 0.999
    model = fit(data, degree=2)
    assert not len(model.outliers_)
    assert affine_r2(data.Z, model.transform(data.X)) > 0.999


def test_pins_of_several_factors_at_once_give_each_where_they_meet():
    data = simulate(4, 600, kind="hard", targets=[[0, 1], [1, 2], [2, 3], [3]], noise=0.02, random_state=1)
    model = fit(data)
    assert list(map(len, model.values_.values())) == [2, 2, 2, 1]
    X, Z = control(data)
    assert np.abs(match_factors(Z, model.transform(X)).correlations)[1:].min() > 0.99


@pytest.mark.parametrize("seed", [3, 0])
@pytest.mark.slow
def test_an_imperfect_intervention_shows_beside_a_control_with_heavier_tails(seed):
    model = fit(make_imperfect_intervention(6000, 6, random_state=seed).split(2000)[0], degree=2)
    assert (model.kinds_["env0"], len(model.targets_["env0"])) == ("imperfect", 3)
