"""Shifts, soft changes, escapers, doses, screens and combinations."""

import warnings

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import pyrocrl as crl
from pyrocrl.metrics import affine_r2, match_factors, mcc, shd

ANCESTRAL = "identified up to its ancestors"
pytestmark = pytest.mark.filterwarnings(
    "ignore:Shifts and soft", "ignore:The experiments (do not single out|seem to cut)"
)


def simulate(rows=1500, latent_dim=3, **setting):
    setting = {"num_columns": 12, "degree": 1, "noise": 0.02, "random_state": 0, **setting}
    return crl.datasets.make_interventions(rows, latent_dim, **setting)


def fit(data, env=None, measured=None, **options):
    model = crl.Interventional(data.Z.shape[1], degree=1, max_steps=0, progress=False, random_state=0, **options)
    return model.fit(data.X, data.env if env is None else env, dose=data.dose, measured=measured)


def verdicts(model, data, **side):
    return model.diagnose(data.X, data.env, dose=data.dose, **side).factors["verdict"].tolist()


def recovered(model, data):
    return mcc(data.Z[data.env == "ctrl"], model.transform(data.X[data.env == "ctrl"]))


def assert_alike(drawn, data, env, dose=None, tolerance=0.12):
    truth, control = (data.mixing(data.rerun(20_000, each, dose, random_state=0)) for each in (env, ()))
    miss, shift = (np.linalg.norm((rows.mean(0) - truth.mean(0)) / control.std(0)) for rows in (drawn, control))
    assert miss < tolerance * shift
    assert np.abs(drawn.std(0) / truth.std(0) - 1).mean() < 0.08


@pytest.fixture(scope="module")
def shifted():
    data = simulate(kind="shift")
    with pytest.warns(UserWarning, match="only up to their ancestors"):
        return data, fit(data)


@pytest.fixture(scope="module")
def perfect():
    data = simulate(kind="perfect")
    return data, fit(data, kind="perfect")


@pytest.fixture(scope="module")
def dosed():
    data = simulate(2400, kind="perfect", doses=[0.3, 1, 3, 10])
    return data, fit(data)


@pytest.fixture(scope="module")
def escaping():
    data = simulate(kind=["hard", "perfect", "perfect"], efficacy=0.6, shift=1.5)
    return data, fit(data)


def test_shifts_identify_a_factor_only_up_to_its_ancestors(shifted):
    data, model = shifted
    assert model.kinds_ == data.kinds
    assert verdicts(model, data) == [ANCESTRAL] * 3
    control = data.env == "ctrl"
    for j, factor in enumerate(model.transform(data.X[control]).T):
        columns = [int(name[1:]) for name in {f"z{j}", *nx.ancestors(data.graph, f"z{j}")}]
        assert affine_r2(factor, data.Z[control][:, columns]) > 0.98
    with pytest.warns(UserWarning, match="no causal answer"):
        model.counterfactual(data.X[:5], {"z1": 1.0})


def test_measured_rows_settle_what_shifts_leave_open(shifted):
    data = shifted[0]
    measured = pd.DataFrame(data.Z, columns=list("abc")).where(pd.Series(np.arange(len(data.Z)) % 150 == 0))
    model = fit(data, measured=measured)
    assert recovered(model, data) > 0.99
    assert verdicts(model, data, measured=measured) == ["identified"] * 3
    assert shd(data.graph, model.graph_, match_factors(data.Z, model.transform(data.X))) == 0


def test_a_shifted_factor_without_causes_is_identified_once_that_is_said(shifted):
    data = shifted[0]
    root = next(name for name in data.graph if not data.graph.in_degree(name)).replace("z", "env")
    model = fit(data, forbidden=[(label, root) for label in data.kinds if label != root])
    assert verdicts(model, data) == ["identified" if label == root else ANCESTRAL for label in data.kinds]


def test_kinds_are_told_apart_label_by_label():
    kinds = ["hard", "perfect", "hard", "shift", "shift", "soft"]
    data = simulate(kind=kinds, targets=[[0], [1], [2]] * 2, random_state=1)
    model = fit(data)
    assert model.kinds_ == data.kinds
    assert recovered(model, data) > 0.98


@pytest.mark.slow
def test_of_two_experiments_that_disagree_the_one_said_to_be_perfect_settles_the_factor():
    data = simulate(kind=["hard", "perfect", "perfect", "soft"], targets=[[0], [1], [2], [2]], random_state=2)
    assert verdicts(fit(data), data)[2] == ANCESTRAL
    model = fit(data, kind={"env1": "perfect", "env2": "perfect"})
    assert verdicts(model, data) == ["identified"] * 3
    assert model.kinds_ == data.kinds
    assert recovered(model, data) > 0.99


def test_a_lone_experiment_identifies_up_to_ancestors_until_it_is_said_to_be_perfect(perfect):
    data = simulate(kind="soft")
    with pytest.warns(UserWarning, match="kind='perfect'"):
        model = fit(data)
    assert verdicts(model, data) == [ANCESTRAL] * 3
    assert all(model.edges_.set_index(["cause", "effect"])["probability"][edge] > 0.3 for edge in data.graph.edges)
    model = fit(data, kind="soft")
    assert set(nx.transitive_closure(model.graph_).edges) == set(nx.transitive_closure(data.graph).edges)
    assert verdicts(perfect[1], perfect[0]) == ["identified"] * 3


@pytest.mark.slow
def test_off_target_shifts_are_among_the_targets():
    data = simulate(latent_dim=4, kind="perfect", off_target=0.5)
    model = fit(data)
    found = match_factors(data.Z, model.transform(data.X)).estimated
    names = {f"z{ours}": f"z{true}" for true, ours in enumerate(found)}
    assert {label: sorted(map(names.get, hit)) for label, hit in model.targets_.items()} == {
        label: sorted(hit) for label, hit in data.targets.items()
    }


def test_escapers_are_counted_and_named(escaping):
    data, model = escaping
    assert recovered(model, data) > 0.98
    assert list(model.efficacy_.values()) == pytest.approx([0.6] * 3, abs=0.1)
    chance = model.responded(data.X, data.env)
    assert not chance[data.env == "ctrl"].any()
    assert ((chance > 0.5) == data.responded)[data.env == "env0"].mean() > 0.98
    assert_alike(model.sample(20_000, env="env0", random_state=0), data, "env0", tolerance=0.15)


def test_every_row_responds_where_none_escapes(perfect, shifted):
    assert [share for _, model in (perfect, shifted) for share in model.efficacy_.values()] == [1] * 6


def test_enumerating_the_responses_gives_the_prior(escaping):
    data, model = escaping
    prior, env = model.model_.prior, model.prepare(data.X[::60], data.env[::60])["env"]
    z = torch.tensor(model.transform(data.X[::60])).float()
    loss = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1).loss(prior.with_responses, lambda *_: None, env, z)
    assert -loss == pytest.approx(prior(env).log_prob(z).sum().item(), rel=1e-3, abs=0.01)


def test_an_unseen_dose_is_predicted(dosed):
    data, model = dosed
    halves = [treatment.half for treatment in data.rerun.treatments.values()]
    assert np.abs(np.log(model.experiments_["half_dose"] / halves)).median() < 0.2
    assert_alike(model.sample(20_000, env="env0", dose=5.0, random_state=0), data, "env0", 5.0)
    untreated = model.counterfactual(data.X[:20], under="env0", dose=0)
    np.testing.assert_allclose(untreated, data.X[:20], atol=1e-3)


def test_dose_curves_pass_through_the_rows(dosed):
    data, model = dosed
    ax = crl.plots.dose_response(model, data.X, data.env, data.dose, labels=["env1"])
    (doses, means), curve = ax.containers[0].lines[0].get_data(), ax.lines[1].get_data()
    assert list(doses) == pytest.approx([0.3, 1, 3, 10])
    assert np.interp(list(doses), *curve) == pytest.approx(list(means), abs=0.2)
    plt.close(ax.figure)
    assert "dose_response" in [name for _, name, _ in model.diagnose(data.X, data.env, dose=data.dose).pictures]


def test_a_dose_plot_needs_doses(perfect, dosed):
    with pytest.raises(ValueError, match="with dose="):
        crl.plots.dose_response(perfect[1])
    with pytest.raises(ValueError, match="'ctrl' have no dose curve"):
        crl.plots.dose_response(dosed[1], labels=["ctrl"])


@pytest.mark.parametrize("kind", ["perfect", "shifted"])
def test_an_unseen_combination_is_predicted(kind, request):
    data, model = request.getfixturevalue(kind)
    assert_alike(model.sample(20_000, env=["env0", "env2"], random_state=0), data, ["env0", "env2"])
    assert_alike(model.counterfactual(data.X[data.env == "ctrl"], under=["env0", "env2"]), data, ["env0", "env2"])
    rows = data.mixing(data.rerun(300, ["env0", "env2"], random_state=1))
    assert model.score(rows, [("env0", "env2")] * 300) > model.score(rows, ["env0"] * 300) + 0.3


def with_combination(data, acting):
    X = data.mixing(data.rerun(600, acting, random_state=1))
    X = X + (data.X - data.mixing(data.Z)).std(0) * np.random.default_rng(0).normal(size=X.shape)
    model = crl.Interventional(3, separator="+", degree=1, max_steps=0, progress=False, random_state=0)
    return model.fit(np.vstack([data.X, X]), [*data.env, *["env0+env1"] * 600])


@pytest.mark.slow
def test_a_label_that_names_a_combination_shares_its_parts(perfect, tmp_path):
    with_combination(perfect[0], ["env0", "env1"]).save(tmp_path / "model.pt")
    model = crl.load(tmp_path / "model.pt")
    assert model.targets_["env0+env1"] == ["z0", "z1"]
    named, listed = (model.sample(50, env=env, random_state=0) for env in ("env0+env1", ["env0", "env1"]))
    np.testing.assert_array_equal(named, listed)


def test_a_combination_that_is_not_its_parts_is_reported(perfect):
    with pytest.warns(UserWarning, match="do not act as their parts do"):
        with_combination(perfect[0], ["env2"])


def test_doses_and_efficacy_survive_a_file(dosed, escaping, tmp_path):
    for _, model in (dosed, escaping):
        model.save(tmp_path / "model.pt")
        pd.testing.assert_frame_equal(crl.load(tmp_path / "model.pt").experiments_, model.experiments_)


@pytest.mark.parametrize("kind", ["hard", "perfect"])
@pytest.mark.slow_after_first
def test_a_screen_finds_factors_from_labels_of_ten_rows(kind):
    data = simulate(10, kind=kind, targets=[[k // 2 % 3] * (k % 2) for k in range(400)], control_rows=2000)
    model = fit(data)
    assert recovered(model, data) > 0.98
    names = {f"z{j}": f"z{true}" for true, j in enumerate(match_factors(data.Z, model.transform(data.X)).estimated)}
    assert np.mean([[*map(names.get, model.targets_[label])] == hit for label, hit in data.targets.items()]) > 0.9
    likely = model.target_probabilities_ > 0.5
    assert {label: row.index[row].tolist() for label, row in likely.iterrows()} == model.targets_
    assert verdicts(model, data) == ["identified"] * 3


def test_a_screen_without_effects_has_no_targets():
    data = simulate(10, targets=[[]] * 300, control_rows=1500)
    with pytest.warns(UserWarning, match="No experiment has an effect"):
        model = fit(data)
    assert not any(model.targets_.values())
    assert verdicts(model, data) == ["not identified"] * 3


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.slow_after_first
def test_a_direction_gives_the_factor_its_sign(perfect, sign):
    data = perfect[0]
    assert fit(data, direction={"env1": sign}).transform(data.X[data.env == "env1"])[:, 1].mean() * sign > 0.5


@pytest.mark.slow
def test_known_edges_are_kept_to(perfect):
    data, model = perfect
    edge = next(iter(model.graph_.edges))
    with pytest.warns(UserWarning, match="also changes the equations|still depends on other factors"):
        assert edge not in fit(data, forbidden=[edge]).graph_.edges
    unlinked = simulate(kind="perfect", law="uniform")
    assert list(fit(unlinked, required=[("env2", "env0")]).graph_.edges) == [("z2", "z0")]


def test_values_of_noisy_knock_downs_leave_them_perfect(perfect):
    data, model = perfect
    values = {label: data.Z[data.env == label, j].mean() for j, label in enumerate(data.kinds)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        valued = fit(data, values=values)
    assert valued.kinds_ == data.kinds
    assert set(valued.graph_.edges) == set(model.graph_.edges)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": {"nothing": "shift"}}, "env has only"),
        ({"kind": {"ctrl": "shift"}}, "a control does nothing"),
        ({"direction": {"env0": "down"}}, "-1 if it lowers"),
        ({"required": [("env0", "nothing")]}, "no factor"),
        ({"required": [("z0", "z1"), ("z1", "z0")]}, "cycle"),
        ({"required": [("z0", "z1")], "forbidden": [("z0", "z1")]}, "both required and forbidden"),
        ({"kind": "shift", "values": {"env0": 1.0}}, "hard or perfect"),
        ({"separator": 1}, "must be a text"),
    ],
    ids=str,
)
def test_knowledge_that_cannot_hold_is_refused(perfect, options, message):
    with pytest.raises(ValueError, match=message):
        fit(perfect[0], **options)
