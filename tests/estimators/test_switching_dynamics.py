import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import pyrocrl as crl
from pyrocrl.dynamics import fitting

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")
QUIET = {"progress": False, "random_state": 0}
NOISE = np.random.default_rng(0).normal(size=(60, 2))


def linear(num_regimes=3, **options):
    return crl.SwitchingDynamics(num_regimes, **{"dynamics": "linear", **QUIET, **options})


@pytest.fixture(scope="module")
def curved():
    return crl.datasets.make_switching(60, 200, 3, sparsity=0.5, random_state=0).split(10)


@pytest.fixture(scope="module")
def neural(curved):
    return crl.SwitchingDynamics(3, **QUIET).fit(curved[0].X)


@pytest.fixture(scope="module")
def straight():
    """Sequences of unequal length from two linear regimes. In the commoner one, a drives b."""
    torch.manual_seed(0)
    weights = torch.tensor([[[1.0, 0], [0.5, 0.7], [0, 0.3]], [[-1, 0], [0.2, 0], [0, -0.5]]])
    truth = crl.models.MarkovSwitching.linear(
        torch.tensor([[0.95, 0.05], [0.1, 0.9]]), weights, 0.1 * torch.eye(2)[None]
    )
    paths = [truth.draw(1, length) for length in (900, 2, 400, 1500)]
    frames = [pd.DataFrame(path.states[0].numpy(), columns=["a", "b"]) for path in paths]
    return frames, [path.regimes[0].numpy() for path in paths], truth


@pytest.fixture(scope="module")
def lines(straight):
    return linear(2).fit(straight[0])


def test_neural_regimes_and_their_graphs(curved, neural):
    test = curved[1]
    matching = crl.metrics.match_regimes(test.regimes, neural.predict(test.X))
    assert matching.f1 > crl.metrics.regime_f1(test.regimes, test.dynamics.predict(test.Z)) - 0.01
    assert crl.metrics.regime_graph_f1(test.dynamics.graphs, neural.graphs_, matching) > 0.9
    assert neural.score(test.X) > linear().fit(curved[0].X).score(test.X) + 0.2


def test_steps_in_shuffled_order_have_no_lasting_regimes(curved):
    X = np.random.default_rng(0).permutation(curved[0].X[:10].reshape(-1, 3))
    assert linear(lags=0).fit(X).expected_durations_.max() < 3


def test_linear_regimes_come_in_order_of_use(straight, lines):
    assert (np.concatenate(lines.predict(straight[0])) == np.concatenate(straight[1])).mean() > 0.99
    path = np.concatenate(straight[1])
    np.testing.assert_allclose(lines.expected_durations_, np.bincount(path) / (np.diff(path) > 0).sum(), rtol=0.05)
    assert [sorted(graph.edges) for graph in lines.graphs_] == [
        [("a", "a"), ("a", "b"), ("b", "b")],
        [("a", "a"), ("b", "b")],
    ]


def test_units_change_only_the_likelihood(straight, lines):
    scaled = [frame.astype(float) * [1e4, 1e-2] + 50 for frame in straight[0]]
    other, steps = linear(2).fit(scaled), sum(map(len, scaled)) - len(scaled)
    assert other.log_likelihood(scaled) == pytest.approx(
        lines.log_likelihood(straight[0]) - steps * np.log(100), abs=0.1
    )
    for ours, theirs in zip(lines.graphs_, other.graphs_, strict=True):
        strengths = [[strength for *_, strength in graph.edges(data="strength")] for graph in (ours, theirs)]
        np.testing.assert_allclose(*strengths, rtol=0.05)


def test_likelihood_is_the_pyro_models_and_near_the_truths(straight, lines):
    frames, _, truth = straight
    trace = pyro.poutine.trace(lines.model_).get_trace(**lines.prepare(frames))
    volume = (sum(map(len, frames)) - len(frames)) * np.log(lines.spec_.scaling.spread).sum()
    assert lines.log_likelihood(frames) == pytest.approx(trace.log_prob_sum().item() - volume, abs=0.05)
    best = sum(truth(len(frame), given_start=True).log_prob(torch.tensor(frame.to_numpy())).item() for frame in frames)
    assert 0 < lines.log_likelihood(frames) - best < 20


def test_a_long_frame_is_the_same_as_a_list(straight, lines):
    long = pd.concat([frame.assign(trial=name) for frame, name in zip(straight[0], "dcba", strict=True)])
    model = linear(2).fit(long, sequence="trial")
    assert [len(path) for path in model.predict(long)] == [900, 2, 400, 1500]
    assert model.log_likelihood(long[["trial", "b", "a"]]) == lines.log_likelihood(straight[0])


def test_filtered_probabilities_never_look_ahead(straight, lines):
    X = straight[0][0].mask(np.random.default_rng(0).random((900, 2)) < 0.2)
    whole, part = (lines.predict_proba(rows, kind="filtered")[0] for rows in (X, X[:300]))
    np.testing.assert_allclose(whole[:300], part, atol=1e-5)
    np.testing.assert_allclose(whole[-1], lines.predict_proba(X)[0][-1])


@pytest.mark.parametrize("share", [0.02, 0.35])
@pytest.mark.slow_after_first
def test_missing_cells_and_steps(straight, lines, share):
    rng = np.random.default_rng(0)
    gappy = [frame.mask(rng.random(frame.shape) < share) for frame in straight[0]]
    gappy[0].iloc[100:130] = np.nan
    model = linear(2).fit(gappy)
    assert crl.metrics.match_regimes(straight[1], model.predict(gappy)).accuracy > 0.95
    assert model.score(straight[0]) > lines.score(straight[0]) - 0.05
    filled, truth, missing = model.transform(gappy)[3], straight[0][3].to_numpy(), gappy[3].isna().to_numpy()
    assert np.square(filled - truth)[missing].mean() < 0.4 * truth.var(0).mean()


@pytest.mark.slow
def test_a_sensor_that_is_mostly_dead_is_not_a_regime():
    regimes = np.arange(900) // 50 % 2
    X = np.random.default_rng(0).normal(size=(900, 3)) + 2 * regimes[:, None]
    X[250:, 2] = np.nan
    assert crl.metrics.regime_f1(regimes, linear(2, lags=0).fit(X).predict(X)) > 0.97


@pytest.mark.slow
def test_forecast_intervals_cover(lines):
    X = lines.sample(10_000, random_state=1).reshape(-1, 25, 2)
    mean, low, high, regimes = map(np.array, zip(*lines.forecast(X[:, :20], 5, num_samples=300), strict=True))
    assert ((low < X[:, 20:]) & (X[:, 20:] < high)).mean() == pytest.approx(0.9, abs=0.03)
    assert np.square(mean - X[:, 20:])[:, 0].mean() < 0.3 * X.var((0, 1)).mean()
    np.testing.assert_allclose(regimes[:, 1], regimes[:, 0] @ lines.transition_matrix_)


def test_samples_follow_the_regimes_they_report(lines):
    X, regimes = lines.sample(2000, return_regimes=True, random_state=0)
    assert (lines.predict(X)[0] == regimes).mean() > 0.98


@pytest.mark.parametrize("covariance", ["full", "diagonal", "shared"])
@pytest.mark.parametrize(("dynamics", "lags"), [("linear", 0), ("polynomial", 2), ("neural", 2), ("neural", 0)])
@pytest.mark.slow_after_first
def test_constant_stretches_and_spare_regimes_stay_finite(covariance, dynamics, lags, recwarn):
    X = np.column_stack([np.concatenate([NOISE, np.zeros((80, 2)), NOISE[::-1]]), np.ones(200)])
    model = linear(5, dynamics=dynamics, lags=lags, covariance=covariance, max_steps=20, num_restarts=3).fit(X)
    results = [model.log_likelihood(X), model.predict_proba(X), model.sample(9), model.forecast(X, 2)[0].mean]
    assert all(np.isfinite(result).all() for result in results)
    scale = model.model_.prior.transitions.scale_tril
    assert (scale[:, 1, 0] == 0).all() == (covariance == "diagonal")
    assert (scale == scale[0]).all() == (covariance == "shared")


def test_expected_duration_makes_regimes_last():
    X = np.concatenate([NOISE[:4] + 3 * (index % 2) + 6 * (index // 20 % 2) for index in range(80)]) + np.resize(
        NOISE, (320, 2)
    )
    assert linear(4, lags=0, num_restarts=6).fit(X).expected_durations_.max() < 10
    assert linear(2, lags=0, expected_duration=60).fit(X).expected_durations_.min() > 40


@pytest.mark.slow
def test_auto_finds_the_number_of_regimes(straight):
    model = linear("auto").fit(straight[0])
    assert model.num_regimes_ == 2
    assert model.num_regimes_evidence_["gain"].idxmax() == 2
    assert linear("auto").fit(np.random.default_rng(0).normal(size=(1000, 2))).num_regimes_ == 1


def test_the_federal_funds_rate(data_folder):
    rates = pd.read_csv(data_folder / "fedfunds.csv")["fedfunds"]
    assert linear(2, covariance="shared").fit(rates).log_likelihood(rates) == pytest.approx(-264.71069, abs=0.5)


@pytest.mark.slow
def test_a_latent_state_is_recovered_through_gaps():
    setting = {"emission": "vector", "num_columns": 10, "noise": 0.02, "random_state": 0}
    train, test = crl.datasets.make_switching(30, **setting).split(5)
    X = np.where(np.random.default_rng(0).random(train.X.shape) < 0.05, np.nan, train.X)
    model = crl.SwitchingDynamics(3, latent_dim=2, max_steps=300, **QUIET).fit(X)
    Z = model.transform(test.X)
    assert crl.metrics.affine_r2(np.concatenate(test.Z), np.concatenate(Z)) > 0.95
    assert crl.metrics.regime_f1(test.regimes, model.predict(test.X)) > 0.9
    assert np.square(model.inverse_transform(Z) - test.X).mean() < 0.02 * test.X.var((0, 1)).mean()
    assert "affine" in model.graphs_[0].graph["caveat"]
    assert "affine" in crl.plots.regime_graphs(model).get_title()
    plt.close("all")


def small_case(kind):
    emission = {"observed": None, "polynomial": "vector", "conv": "video"}[kind]
    X = crl.datasets.make_switching(6, 40, emission=emission, random_state=0).X.astype(np.float32)
    X[1, 5:7] = np.nan
    latent = {} if emission is None else {"latent_dim": 2, "decoder": kind}
    return crl.SwitchingDynamics(2, **latent, max_steps=5, **QUIET), [*X[:5], X[5, :3]]


@pytest.mark.parametrize("kind", ["observed", "polynomial", "conv"])
@pytest.mark.slow_after_first
def test_fits_repeat_disturb_nothing_and_reload(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrocrl.budgets.WARM_START_STEPS", 15)
    (model, X), state = small_case(kind), torch.get_rng_state()
    model.fit(X).save(tmp_path / "model.pt")
    for other in (clone(model).fit(X), crl.load(tmp_path / "model.pt"), pickle.loads(pickle.dumps(model))):
        assert other.log_likelihood(X) == model.log_likelihood(X)
        assert [list(graph.edges) for graph in other.graphs_] == [list(graph.edges) for graph in model.graphs_]
        np.testing.assert_array_equal(other.predict_proba(X)[1], model.predict_proba(X)[1])
        np.testing.assert_array_equal(other.sample(4, random_state=0), model.sample(4, random_state=0))
    assert model.forecast(X[:1], 3, num_samples=5)[0].low.shape == (3, *X[0].shape[1:])
    assert torch.equal(state, torch.get_rng_state())
    assert not pyro.get_param_store().keys()
    assert pyro.infer.Trace_ELBO().loss(model.model_, model.guide_, **model.prepare(X)) < np.inf


def test_ctrl_c_keeps_the_best_start_and_a_failure_keeps_the_previous_model(straight, monkeypatch):
    def fail(*_):
        raise failure

    failure = KeyboardInterrupt
    monkeypatch.setattr(fitting, "split_and_merge", fail)
    with pytest.warns(UserWarning, match="interrupted"):
        model = linear(2, dynamics="neural").fit(straight[0])
    failure = RuntimeError
    with pytest.raises(RuntimeError):
        model.fit(NOISE)
    assert crl.metrics.regime_f1(straight[1], model.predict(straight[0])) > 0.98


def with_cell(value):
    X = NOISE.copy()
    X[4, 1] = value
    return X


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ({"walk": NOISE, "run": NOISE[:0]}, {}, "sequence 'run' is empty"),
        ([NOISE, NOISE[:2]], {"lags": 2}, "sequence 1 has 2 steps, and lags=2 needs at least 3"),
        ({"walk": NOISE, "run": NOISE[:, :1]}, {}, r"sequence 'run' has steps of shape \(1,\).*sequence 'walk'"),
        ([NOISE, with_cell(np.inf)], {}, "sequence 1 has an infinite value at row 4, column 1"),
        (pd.DataFrame(NOISE).assign(id="a").rename(columns=str), {}, "pass its name as sequence="),
        ([], {}, "sequences is empty"),
        (NOISE * [1, np.nan], {}, "Columns 1 are missing in every step"),
        (NOISE[:10], {}, "too few steps"),
        (np.ones((2, 30, 8, 8)), {}, "Set latent_dim"),
        (NOISE, {"latent_dim": 3}, "above the rank"),
        (NOISE, {"decoder": "conv"}, "needs a latent state"),
        (NOISE, {"dynamics": "relu"}, "dynamics must be one of"),
        (NOISE, {"expected_duration": 0.5}, "above 1"),
        (NOISE, {"num_regimes": "three"}, "num_regimes, unless it is 'auto'"),
    ],
)
def test_bad_input_is_refused_by_name(sequences, options, message):
    with pytest.raises(ValueError, match=message):
        linear(**options).fit(sequences)


def test_other_mistakes(lines):
    with pytest.raises(NotFittedError):
        linear().predict(NOISE)
    with pytest.raises(ValueError, match=r"sequence 0 has steps of shape \(1,\).*training data"):
        lines.predict(NOISE[:, :1])
    with pytest.warns(UserWarning, match="'t' rise evenly"):
        linear(1).fit(pd.DataFrame({"t": range(60), "x": NOISE[:, 0]}))


def test_regime_pictures(straight, lines):
    probabilities = lines.predict_proba(straight[0])[0]
    ax = crl.plots.regime_probabilities(probabilities, X=straight[0][0], labels=straight[1][0])
    assert [len(panel.collections) for panel in ax.child_axes][-1] == 2
    shown = crl.plots.regime_graphs(lines).child_axes[0].collections[0].get_array().reshape(2, 2)
    assert shown[0, 1] == lines.graphs_[0].edges["a", "b"]["strength"]
    plt.close("all")


def test_the_picture_shows_the_columns_that_tell_regimes_apart():
    regimes = np.arange(400) // 50 % 2
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 9)), columns=list("abcdefghi"))
    X = X.assign(h=X["h"] * (1 + 3 * regimes), i=X["i"] + 2 * regimes)

    def shown(**options):
        ax = crl.plots.regime_probabilities(np.eye(2)[regimes], X=X, **options)
        return "".join(label.get_text() for label in ax.child_axes[0].get_yticklabels())

    assert (shown()[4:], shown(columns="all"), shown(columns=["c", 0])) == ("hi", "abcdefghi", "ca")
    with pytest.raises(ValueError, match="columns 'z' are not in X"):
        shown(columns=["z"])
    plt.close("all")


def test_loadings_name_the_column_that_tells_regimes_apart():
    X = np.random.default_rng(0).normal(size=(600, 3))
    X[:, 1] += 4 * (np.arange(600) // 50 % 2)
    model = crl.SwitchingDynamics(2, lags=0, dynamics="linear", progress=False, random_state=0).fit(X)
    np.testing.assert_allclose(model.loadings_.abs(), [[0, 0.8**0.5, 0]] * 2, atol=0.1)
    np.testing.assert_allclose(model.explained_variance_ratio_, [0.8 / 3, 0], atol=0.03)
