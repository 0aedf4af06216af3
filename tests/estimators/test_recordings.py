"""Recordings as they come: rhythms, rounding, glitches, subjects, covariates, labels, times and files."""

import copy

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pytest
from scipy.signal import resample_poly

import pyrocrl as crl
from pyrocrl.cli import main
from pyrocrl.dynamics import candidates
from pyrocrl.io import stretches

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")


def linear(num_regimes=2, **options):
    options = {"dynamics": "linear", "num_restarts": 2, "progress": False, "random_state": 0, **options}
    return crl.SwitchingDynamics(num_regimes, **options)


def accuracy(true, found):
    return crl.metrics.match_regimes(true, found).accuracy


def failed(report):
    return " ".join(report.checks.query("not passed")["finding"])


def follow(regimes, drive=0.0, seed=0):
    """Two variables that turn one way in regime 0, and the other way about another centre in regime 1."""
    X = 0.3 * np.random.default_rng(seed).normal(size=(*regimes.shape, 2)) + drive
    for step in range(1, regimes.shape[1]):
        sign = 1 - 2 * regimes[:, step, None]
        X[:, step] += 0.7 * sign * X[:, step - 1, ::-1] * [1, -1] + 0.5 * sign
    return X


def alternating(shape, lengths):
    return (np.arange(len(lengths)) % 2).repeat(lengths)[: np.prod(shape)].reshape(shape)


@pytest.fixture(scope="module")
def plain():
    regimes = alternating((12, 200), np.random.default_rng(0).geometric(1 / 15, 400))
    return follow(regimes), regimes


def gaits(seed):
    """Rest, and two paces whose strides each end in a jolt. The sensor rounds."""
    rng = np.random.default_rng(seed)
    regimes = (np.arange(40) % 3).repeat(rng.integers(150, 300, 40))[:3000]
    phase = np.cumsum(np.array([0, 0.3, 0.7])[regimes] * rng.lognormal(0, 0.1, 3000))
    X = (regimes > 0)[:, None] * np.column_stack([np.sin(phase), np.cos(phase)])
    X += rng.normal(size=X.shape) * (0.01 + 0.25 * ((regimes > 0) & (np.cos(phase) > 0.7)))[:, None]
    return X.round(1), regimes


@pytest.fixture(scope="module")
def lasting():
    return linear(3).fit(gaits(0)[0])


def test_rhythms_give_regimes_that_last_where_one_step_flickers(lasting):
    X, regimes = gaits(1)
    path, quick = lasting.predict(X)[0], linear(3, lags=1, shrinkage=1).fit(gaits(0)[0])
    assert accuracy(regimes, path) > 0.95
    assert np.count_nonzero(np.diff(path)) < 20 < 100 < np.count_nonzero(np.diff(quick.predict(X)[0]))
    assert lasting.time_scale_evidence_.query("chosen")["lags"].item() > 0
    assert "no theorem" in str(lasting.diagnose(X))
    assert quick.diagnose(X).level == "none"
    assert "rounding" in failed(quick.diagnose(X))


def test_a_segmented_fit_reloads_and_answers_every_query(lasting, tmp_path):
    X = gaits(1)[0][:600]
    lasting.save(tmp_path / "model.pt")
    again = crl.load(tmp_path / "model.pt")
    pd.testing.assert_frame_equal(again.segments(X), lasting.segments(X))
    assert again.score(X) == lasting.score(X) == pytest.approx(lasting.pointwise(X)["log_likelihood"].mean(), abs=1e-3)
    draws = lasting.to_arviz(X, num_draws=20)
    assert (draws["posterior"]["regime"].to_numpy() == lasting.predict(X)[0]).mean() > 0.95
    assert np.isfinite(az.summary(draws, var_names=["duration"], kind="stats")["mean"].astype(float)).all()
    assert lasting.forecast(X, 3)[0].regimes[0].argmax() == lasting.predict(X)[0][-1]
    assert lasting.predict(X[:2])[0].shape == (2,)
    assert pyro.poutine.trace(lasting.segmenter_).get_trace(**lasting.prepare(X)).log_prob_sum().isfinite()


def test_one_chain_and_one_law_serve_every_query(lasting):
    X, regimes = lasting.sample(4000, return_regimes=True, random_state=0)
    assert (lasting.predict(X)[0] == regimes).mean() > 0.9
    assert set(lasting.model_.parameters()) < set(lasting.segmenter_.parameters())
    X = gaits(1)[0][:600]
    now = lasting.predict_proba(X, kind="filtered")[0][-1]
    np.testing.assert_allclose(lasting.forecast(X)[0].regimes[0], now @ lasting.transition_matrix_, atol=0.01)

    changed = copy.deepcopy(lasting)
    changed.model_.prior.logits.data.zero_()
    changed.model_.prior.stages = ()
    assert len(changed.segments(X)) > 2 * len(lasting.segments(X))


@pytest.mark.filterwarnings("ignore:.*have the same dynamics")
def test_regimes_are_claimed_only_if_refits_find_them(plain):
    right, crowded = (linear(count, lags=1).fit(plain[0]) for count in (2, 4))
    assert crowded.stability_.min() < 0.9 < right.stability_.min()
    assert "Refits on each half" in failed(crowded.diagnose(plain[0]))


def test_ctrl_c_among_the_candidates_keeps_the_first_fit(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(candidates, "LastingSearch", interrupt)
    with pytest.warns(UserWarning, match="interrupted"):
        model = linear(3).fit(gaits(0)[0])
    assert (model.lags_, hasattr(model, "segmenter_")) == (1, False)


def postures(seed):
    """Two rhythms, and two postures at rest that differ only in level. Now and then the sensor is knocked."""
    rng = np.random.default_rng(seed)
    regimes = np.concatenate([rng.permutation(4) for _ in range(3)]).repeat(rng.integers(700, 900, 12))
    phase = np.cumsum(np.array([0, 0, 0.2, 0.35])[regimes] * rng.lognormal(0, 0.3, len(regimes)))
    X = (regimes > 1)[:, None] * np.column_stack([np.sin(phase) ** 3, np.cos(phase)]) + 0.4 * (regimes == 1)[:, None]
    noise = 0.01 + 0.1 * (regimes > 1) + 0.6 * (np.arange(len(X)) % 300 < 20)
    return (X + rng.normal(size=X.shape) * noise[:, None]).round(1), regimes


@pytest.fixture(scope="module")
def windowed():
    return linear(4).fit(postures(0)[0])


def test_windows_tell_postures_and_rhythms_apart(windowed):
    X, regimes = postures(1)
    assert windowed.time_scale_evidence_.query("chosen")["window"].item() > 1
    assert accuracy(regimes, windowed.predict(X)) > 0.9
    assert "goes beyond" in " ".join(windowed.diagnose(X).caveats)


def test_windows_reload_and_are_filtered_without_looking_ahead(windowed, tmp_path):
    X = postures(1)[0][:2000]
    X[300:320] = np.nan
    windowed.save(tmp_path / "model.pt")
    np.testing.assert_array_equal(crl.load(tmp_path / "model.pt").predict_proba(X), windowed.predict_proba(X))
    whole, part = (windowed.predict_proba(rows, kind="filtered")[0] for rows in (X, X[:900]))
    np.testing.assert_allclose(whole[:900], part, atol=1e-5)
    assert windowed.forecast(X, 2)[0].regimes[0].argmax() == windowed.predict(X)[0][-1]
    assert windowed.predict(X[:2])[0].shape == (2,)
    assert (windowed.to_arviz(X, num_draws=20)["posterior"]["regime"] == windowed.predict(X)[0]).mean() > 0.95
    assert pyro.poutine.trace(windowed.segmenter_).get_trace(**windowed.prepare([X, X[:50]])).log_prob_sum().isfinite()


def test_a_saved_model_holds_nothing_of_single_steps(lasting, windowed, plain, tmp_path):
    """No array or list in the file has a side as long as a sequence, and the file is smaller than the steps."""

    def sides(part):
        if isinstance(part, dict | list | tuple):
            inner = part.values() if isinstance(part, dict) else part
            return [len(part), *(side for each in inner for side in sides(each))]
        return list(getattr(part, "shape", ()))

    for model in (lasting, windowed, linear().fit(plain[0])):
        assert max(sides(model.__getstate__())) < 200
        model.save(tmp_path / "model.pt")
        assert (tmp_path / "model.pt").stat().st_size < 40_000


def test_usage_by_group_covers_the_truth():
    rng = np.random.default_rng(0)
    means = np.repeat([[10, 10], [30, 10]], 20, axis=0)
    regimes = np.array([alternating((400,), rng.geometric(1 / np.resize(each, 200))) for each in means])
    model = linear().fit(X := follow(regimes))
    table = model.usage(X, by=["control"] * 20 + ["treated"] * 20, level=0.99)
    assert table[["group", "regime"]].values.tolist() == [
        ["control", 0],
        ["control", 1],
        ["treated", 0],
        ["treated", 1],
    ]
    for name, true in (("share", [0.5, 0.5, 0.75, 0.25]), ("duration", [10, 10, 30, 10])):
        assert ((table[f"{name}_low"] < true) & (true < table[f"{name}_high"])).all()
    assert table["share_high"][0] < table["share_low"][2]
    np.testing.assert_allclose(model.usage(X).query("regime == 1")["share"], np.mean(model.predict(X), 1))
    with pytest.raises(ValueError, match="a group for each of the sequences"):
        model.usage(X, by={0: "control"})


def test_typical_segments_leave_out_an_odd_one(lasting):
    X = gaits(1)[0]
    stays = lasting.segments(X).assign(length=lambda table: table["end"] - table["start"])
    odd = stays.loc[stays.query("regime == 1")["length"].idxmax()]
    X[odd["start"] : odd["end"]] *= 1.3
    ranked = lasting.typical_segments(X, 10).query("regime == 1")
    assert abs(ranked["start"].iloc[-1] - odd["start"]) < 10 < abs(ranked["start"].iloc[0] - odd["start"])
    assert lasting.typical_segments(X, 1)["regime"].tolist() == [0, 1, 2]


def test_a_regime_that_fills_whole_sequences_is_found_but_not_claimed():
    regimes = np.arange(8)[:, None].repeat(200, 1) % 2
    model = linear().fit(X := follow(regimes))
    assert accuracy(regimes, model.predict(X)) > 0.98
    assert model.diagnose(X).level == "none"
    assert "who was recorded" in failed(model.diagnose(X))


def test_the_muscles_gestures_are_no_gains_of_their_takes(data_folder):
    table = pd.read_csv(data_folder / "emg.csv")[::4]
    model = linear(6).fit(readings := table.drop(columns="gesture"), sequence="take")
    assert accuracy(table["gesture"], np.hstack(model.predict(readings))) > 0.77
    assert not hasattr(model, "gains_")


@pytest.mark.slow
def test_no_regime_of_the_bees_is_claimed_wrongly(data_folder):
    table = pd.read_csv(data_folder / "bees.csv")
    model = linear(3).fit(readings := table[["bee", "x", "y", "turn"]], sequence="bee")
    known = table["phase"].notna()
    found = accuracy(table["phase"][known], np.hstack(model.predict(readings))[known])
    assert found > 0.85 or model.diagnose(readings).level == "none"


@pytest.mark.slow
def test_a_phone_at_half_the_rate_gives_activities_and_no_phases_of_a_stride(data_folder):
    data = np.load(data_folder / "activities.npz")
    own = data["user"] == np.unique(data["user"])[2]
    first, second = (own & (data["sequence"] == each) for each in np.unique(data["sequence"][own]))
    train, test = (resample_poly(data["X"][part].astype(float), 1, 2, padtype="line") for part in (first, second))
    path, true = linear(6, num_restarts=4).fit(train).predict(test)[0], data["label"][second][::2]
    scored = (true >= 1) & (true <= 6)
    assert accuracy(true[scored], path[scored]) > 0.7
    assert np.count_nonzero(np.diff(path)) < 3 * np.count_nonzero(np.diff(true))


@pytest.mark.slow
def test_the_offices_drift_adds_no_regimes(data_folder):
    table = pd.read_csv(data_folder / "occupancy.csv").query("sequence == 1")
    assert linear("auto").fit(table.iloc[:, :5]).num_regimes_ <= 3


def test_segments_tile_the_path(lasting):
    X = gaits(1)[0]
    table, path = lasting.segments({"a": X[:1000], "b": X}).query("sequence == 'b'"), lasting.predict(X)[0]
    np.testing.assert_array_equal(np.repeat(table["regime"], table["end"] - table["start"]), path)
    start, end, regime = table.iloc[1][["start", "end", "regime"]]
    assert table["probability"].iloc[1] == pytest.approx(lasting.predict_proba(X)[0][start:end, regime].mean())


def test_the_office_is_cut_into_occupied_and_empty(data_folder):
    table = pd.read_csv(data_folder / "occupancy.csv")
    train, test = (table.query(f"sequence == {k}").drop(columns=["occupied", "sequence"]) for k in (1, 2))
    found = linear().fit(train, time="time").segments(test)
    path = np.repeat(found["regime"], found["end"] - found["start"])
    assert accuracy(table.query("sequence == 2")["occupied"], path) > 0.9
    assert len(found) < 150
    assert found["start_time"][0] == test["time"].iloc[0]


def test_data_that_one_lag_explains_get_nothing_more(plain):
    model = linear().fit(plain[0])
    assert (model.lags_, model.model_.prior.transitions.df, model.model_.prior.stages) == (1, None, ())
    assert not any(hasattr(model, name) for name in ("segmenter_", "offsets_", "time_scale_evidence_"))
    assert model.diagnose(plain[0]).level == "factors"
    assert "goes beyond" not in " ".join(model.diagnose(plain[0]).caveats)


def test_independent_steps_get_a_hidden_markov_model(plain):
    X = np.random.default_rng(0).normal(size=plain[0].shape) + 2 * plain[1][..., None]
    model = linear().fit(X)
    assert (model.lags_, model.candidates_["chosen"][0]) == (0, True)
    assert accuracy(plain[1], model.predict(X)) > 0.97


@pytest.mark.slow
def test_a_regime_with_two_visits_is_counted(plain):
    X = plain[0].copy()
    X[[2, 7], 100:135] = 0.1 * np.random.default_rng(0).normal(size=(2, 35, 2)) + [1, -1]
    model = linear("auto").fit(X)
    assert model.num_regimes_ == 3
    assert model.segments(X).query("regime == 2")["sequence"].tolist() == [2, 7]


def test_a_second_lag_is_found(plain):
    regimes, X = plain[1], np.random.default_rng(1).normal(size=(12, 200, 1))
    for step in range(2, 200):
        X[:, step] += np.where(regimes[:, step, None], 1.2, -1.2) * X[:, step - 1] - 0.7 * X[:, step - 2]
    model = linear().fit(X)
    assert (model.lags_, hasattr(model, "segmenter_")) == (2, False)
    assert accuracy(regimes, model.predict(X)) > 0.93


def test_a_random_walk_has_no_identified_regime():
    X = np.random.default_rng(0).normal(size=(1500, 2)).cumsum(0)
    with pytest.warns(UserWarning, match="same dynamics|almost no steps"):
        assert linear().fit(X).diagnose(X).level == "none"


def test_a_drift_that_is_cut_into_high_and_low_is_not_confirmed():
    X = (np.linspace(0, 60, 2000)[:, None] + 0.3 * np.random.default_rng(0).normal(size=(2000, 2)).cumsum(0)).round()
    report = linear().fit(X).diagnose(X)
    assert report.level == "none"
    assert set(report.checks.query("not passed")["assumption"]) == {"The switches are abrupt"}


def test_glitches_do_not_take_a_regime(plain):
    rng = np.random.default_rng(0)
    X = plain[0] + 30 * rng.normal(size=plain[0].shape) * (rng.random(plain[0].shape) < 0.003)
    normal = linear(lags=1).fit(X)
    assert accuracy(plain[1], normal.predict(X)) < 0.7
    assert "glitches" in failed(normal.diagnose(X))
    for model in (linear(), linear(lags=1, likelihood="student_t")):
        assert accuracy(plain[1], model.fit(X).predict(X)) > 0.97


def test_collinear_columns_change_nothing(plain):
    X = np.concatenate([plain[0], plain[0].sum(2, keepdims=True)], 2)
    model = linear().fit(X)
    assert (model.lags_, model.diagnose(X).level) == (1, "factors")
    assert accuracy(plain[1], model.predict(X)) > 0.98


def test_expected_duration_holds_on_new_data():
    X = (
        np.random.default_rng(0).normal(size=(2, 2000, 1))
        + 5 * (np.arange(2000) // 5 % 2)[:, None]
        + 4 * (np.arange(2000) // 200 % 2)[:, None]
    )
    assert len(linear(lags=0).fit(X[:1]).segments(X[1:])) > 100
    assert 3 < len(linear(lags=0, expected_duration=100).fit(X[:1]).segments(X[1:])) < 30


def test_duration_laws_are_recovered():
    lengths = np.random.default_rng(0).poisson(20, 400)
    lengths[1::2] = np.random.default_rng(1).geometric(1 / 10, 200)
    laws = linear().fit(follow(alternating((4, 1000), lengths))).duration_laws_
    np.testing.assert_allclose([law.mean() for law in laws], [20, 10], rtol=0.15)
    np.testing.assert_allclose([law.std() for law in laws], [20**0.5, 90**0.5], rtol=0.25)


def test_new_subjects_get_offsets_and_gains(plain, tmp_path):
    rng = np.random.default_rng(0)
    offsets, gains = 1.5 * rng.normal(size=(6, 2)), rng.lognormal(0, 0.25, (6, 2))
    X = plain[0] * gains.repeat(2, 0)[:, None] + offsets.repeat(2, 0)[:, None]
    model, blind = linear().fit(X[:10], domain=list("aabbccddee")), linear(shrinkage=1).fit(X[:10])
    assert accuracy(plain[1][10:], model.predict(X[10:])) > 0.97 > 0.9 > accuracy(plain[1], blind.predict(X))
    assert "Subjects differ" in failed(blind.diagnose(X))
    assert model.diagnose(X).level == "factors"
    np.testing.assert_allclose(model.gains_ / model.gains_.loc["a"], gains[:5] / gains[0], rtol=0.1)
    usual = (model.offsets_ - offsets[:5]) / gains[:5]
    np.testing.assert_allclose(usual - usual.mean(), 0, atol=0.1)
    np.testing.assert_allclose(model.transform(X[10:]), X[10:], atol=1e-4)
    np.testing.assert_allclose(model.forecast(X[10] + 1, 2)[0].mean, model.forecast(X[10], 2)[0].mean + 1, atol=0.1)
    assert model.score(X[10:]) == pytest.approx(model.pointwise(X[10:])["log_likelihood"].mean(), abs=1e-3)
    model.save(tmp_path / "model.pt")
    assert crl.load(tmp_path / "model.pt").score(X) == model.score(X)


def test_covariates_drive_the_dynamics_and_the_switches(tmp_path):
    rng, regimes = np.random.default_rng(0), np.zeros((1, 3000), int)
    heat, cue = rng.normal(size=(2, 3000))
    for step in range(1, 3000):
        odds = 3 * (2 * regimes[0, step - 1] - 1) + 1.5 * cue[step]
        regimes[0, step] = rng.random() < 1 / (1 + np.exp(-odds))
    table = pd.DataFrame(follow(regimes, heat[:, None] * [0.8, 0])[0], columns=["a", "b"]).assign(
        heat=10 * heat, cue=cue
    )
    model = linear(covariates=["heat", "cue"]).fit(table)
    pairs = crl.metrics.match_regimes(regimes, model.predict(table)).pairs
    weights = model.switch_weights_.iloc[:, pairs[1]] - model.switch_weights_.iloc[:, pairs[0]]
    np.testing.assert_allclose(weights, [0, 1.5], atol=0.3)
    hot, cold = (model.forecast(table, covariates=[[value, 0]])[0].mean for value in (10, 0))
    np.testing.assert_allclose(hot - cold, [[0.8, 0]], atol=0.06)
    trace = pyro.poutine.trace(model.model_).get_trace(**model.prepare(table))
    volume = 2999 * np.log(model.spec_.scaling.spread).sum()
    assert model.log_likelihood(table) == pytest.approx(trace.log_prob_sum().item() - volume, abs=0.1)
    model.save(tmp_path / "model.pt")
    assert crl.load(tmp_path / "model.pt").score(table) == model.score(table)
    assert model.diagnose(table).level == "factors"
    by_position = linear(covariates=[2, 3]).fit(table.to_numpy())
    assert by_position.score(table.to_numpy()) == pytest.approx(model.score(table))


@pytest.mark.parametrize("names", [("left", "right"), ("right", "left")])
def test_labelled_stretches_name_the_regimes(plain, names):
    true = np.array(names, object)[plain[1]]
    model = linear().fit(plain[0], labels={0: np.where(np.arange(200) < 80, true[0], None)})
    assert (np.array(model.regime_names_)[model.predict(plain[0])] == true).mean() > 0.98
    assert set(model.diagnose(plain[0]).factors.index) == set(names)


def test_a_time_column_makes_skipped_steps_missing(plain):
    table = pd.DataFrame(plain[0].reshape(-1, 2), columns=["a", "b"])
    kept = np.random.default_rng(0).random(len(table)) > 0.05
    kept[[0, -1]], kept[500:540] = True, False
    timed = table.assign(at=pd.date_range("2020-01-01", periods=len(table), freq="20ms"))[kept]
    model = linear().set_output(transform="pandas")
    (filled,) = model.fit_transform(timed, time="at")
    pd.testing.assert_frame_equal(filled, timed.set_index("at"), atol=1e-5, check_freq=False)
    gappy = table.where(pd.Series(kept), axis=0)
    np.testing.assert_allclose(model.predict_proba(timed)[0], model.predict_proba(gappy)[0][kept])
    assert model.score(timed) > model.score(timed.drop(columns="at")) + 0.02


def test_a_sequence_on_disk_is_read_in_pieces(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(stretches, "_MAX_CELLS", 2500)
    monkeypatch.setattr(stretches, "_STRETCH", 200)
    np.save(tmp_path / "long.npy", X := plain[0].reshape(-1, 2))
    model = linear().fit(mapped := np.load(tmp_path / "long.npy", mmap_mode="r"))
    assert accuracy(plain[1], model.predict(mapped)) > 0.98
    np.testing.assert_allclose(model.predict_proba(mapped)[0], model.predict_proba(X)[0], atol=1e-6)
    assert model.score(mapped) == pytest.approx(model.score(X), abs=0.01)


def test_counts_behind_a_latent_state_of_automatic_size(plain):
    rng = np.random.default_rng(0)
    X = rng.poisson(10 * np.exp(plain[0] @ rng.normal(0, 0.5, (2, 30))))
    model = linear(latent_dim="auto", likelihood="poisson", decoder="polynomial", degree=1, max_steps=20).fit(X[:10])
    assert model.latent_dim_ == 2
    assert crl.metrics.regime_f1(plain[1][10:], model.predict(X[10:])) > 0.95
    drawn = model.sample(20, random_state=0)
    assert (drawn == drawn.round()).all()
    assert model.diagnose(X[10:]).factors["verdict"].iloc[0] == "identified"
    assert np.isfinite(model.to_arviz(X[10], num_draws=10)["log_likelihood"]["x"]).all()
    assert pyro.infer.Trace_ELBO().loss(model.model_, model.guide_, **model.prepare(X[10:])) < np.inf


def test_columns_that_are_never_measured_together_are_warned_of(plain):
    X = np.where(np.arange(200)[:, None] % 2 == [0, 1], plain[0][0], np.nan)
    with pytest.warns(UserWarning, match=r"\(0, 1\) are never measured in the same step"):
        linear(1, max_steps=0).fit(X)


TABLE = pd.DataFrame({"a": np.sin(np.arange(60) ** 2), "t": np.arange(60) // 2, "who": list("pq") * 30})


@pytest.mark.parametrize(
    ("options", "given", "message"),
    [
        ({}, {"time": "when"}, "time='when' must name a column"),
        ({}, {"time": "t", "labels": "who"}, "must rise from row to row.*row 1"),
        ({}, {"time": "who"}, "does not hold times"),
        ({}, {"domain": "who"}, "must have one domain, but it has 'p', 'q'"),
        ({}, {"sequence": "who", "domain": ["x"]}, "one entry for each of the 2 sequences"),
        ({}, {"sequence": "who", "labels": "t"}, "labels has 30 values.*num_regimes=2"),
        ({}, {"sequence": "who", "labels": [[1], None]}, "labels of sequence 'p' have shape"),
        ({}, {"sequence": "who", "labels": [None, None]}, "missing at every step"),
        ({"covariates": "wind"}, {"sequence": "who"}, "covariates 'wind' are not among the columns"),
        ({"covariates": "who"}, {}, "code categories as 0 and 1"),
        ({"latent_dim": 1}, {"sequence": "who", "domain": "who"}, "needs latent_dim=None"),
        ({"likelihood": "poisson"}, {}, "needs a latent state"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bad_side_columns_are_refused(options, given, message):
    with pytest.raises(ValueError, match=message):
        linear(**options).fit(TABLE, **given)


def test_the_command_line_writes_segments(plain, tmp_path):
    table = pd.DataFrame(plain[0].reshape(-1, 2), columns=["a", "b"])
    table = table.assign(take=np.arange(2400) // 200, who=np.arange(2400) // 400, clock=np.arange(2400) / 50)
    table["doing"] = np.where(table.index < 80, np.array(["left", "right"])[plain[1].ravel()], "")
    table.drop(range(90, 95)).to_csv(file := tmp_path / "takes.csv", index=False)
    flags = (
        "--method switching --sequence take --domain who --time clock --labels doing --num-regimes 2 --dynamics linear"
    )
    assert main(["fit", str(file), *flags.split(), "--out", str(tmp_path)]) == 0
    assert main(["transform", str(tmp_path), str(file), "--segments", "--out", str(tmp_path / "again.csv")]) == 0
    segments = pd.read_csv(tmp_path / "segments.csv")
    pd.testing.assert_frame_equal(segments, pd.read_csv(tmp_path / "again.csv"))
    names = np.repeat(segments["name"], segments["end"] - segments["start"])
    assert ((names == "right") == np.delete(plain[1], range(90, 95))).mean() > 0.98
    assert segments["end_time"].max() == 47.98
    assert pd.read_csv(tmp_path / "usage.csv").groupby("group")["share"].sum().tolist() == pytest.approx([1] * 6)
