import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import pyrocrl as crl
from pyrocrl.geometry.glm import BERNOULLI, POISSON, fit_glm

QUICK = {"degree": 1, "mechanisms": "linear", "max_steps": 0, "progress": False, "random_state": 0}


class Study:
    """Three factors in a line of causes. The effect of the middle one is asked for, in the true factor's units."""

    def __init__(self):
        self.data = data = crl.datasets.make_interventions(500, 3, degree=1, num_columns=8, random_state=0)
        order = sorted(range(3), key=lambda j: data.graph.in_degree(f"z{j}"))
        targets = {f"env{j}": f"z{j}" for j in range(3)}
        self.model = crl.Interventional(3, targets=targets, values=data.values, **QUICK).fit(data.X, data.env)
        torch.manual_seed(0)
        self.order, self.name, self.Z = order, f"z{order[1]}", data.scm(4000).double().numpy()
        self.X, self.rng = data.mixing(self.Z), np.random.default_rng(0)
        self.centre, self.spread = self.Z.mean(0), self.Z.std(0)
        self.ends = self.centre[order[1]] + self.spread[order[1]] * np.array([-0.6, 0.6])
        line = np.polyfit(self.Z[:, order[1]], self.model.transform(self.X)[:, order[1]], 1)
        self.contrast, self.unit = tuple(np.polyval(line, self.ends)), line[0]

    def standard(self, Z):
        return ((Z - self.centre) / self.spread)[:, self.order].T

    def truth(self, mean, ends=None):
        def under(value):
            torch.manual_seed(1)
            return mean(*self.standard(self.data.scm(100_000, {self.name: float(value)}).numpy())).mean()

        low, high = self.ends if ends is None else ends
        return under(high) - under(low)


@pytest.fixture(scope="module")
def study():
    return Study()


def risk(root, middle, last):
    return expit(-2 * root + middle + 0.5 * last)


def test_a_risk_difference_is_total_and_adjusted(study):
    y = np.random.default_rng(0).random(4000) < risk(*study.standard(study.Z))
    result, truth = study.model.effect(study.X, y, study.name, contrast=study.contrast, level=0.99), study.truth(risk)
    assert result.low < truth < result.high < result.low + 0.15
    plain = LogisticRegression().fit(study.Z[:, study.order[1], None], y).predict_proba(study.ends[:, None])[:, 1]
    assert abs(plain[1] - plain[0] - truth) > 3 * abs(result.estimate - truth)
    back = study.model.effect(study.X, y, study.name, family="bernoulli", contrast=study.contrast[::-1])
    assert back.estimate == pytest.approx(-result.estimate)


def test_overdispersed_counts_with_and_without_a_contrast(study):
    def mean(root, middle, last):
        return np.exp(1 + 0.4 * root + 0.4 * middle)

    y = np.random.default_rng(0).negative_binomial(2, 2 / (2 + mean(*study.standard(study.Z))))
    result = study.model.effect(study.X, y, study.name, family="poisson", contrast=study.contrast, level=0.99)
    assert result.low < study.truth(mean) < result.high < 1.5 * study.truth(mean)
    slope = 0.4 * mean(*study.standard(study.Z)).mean() / study.spread[study.order[1]] / study.unit
    result = study.model.effect(study.X, y, study.name, family="negative_binomial", level=0.99)
    assert result.low < slope < result.high < result.low + 0.6 * abs(slope)


def test_a_contrast_follows_a_curve_that_a_slope_misses(study):
    def mean(root, middle, last):
        return 1000 + 50 * (middle**2 + root)

    y = mean(*study.standard(study.Z)) + np.random.default_rng(0).normal(0, 20, 4000)
    middle = np.mean(study.contrast), study.contrast[1]
    result = study.model.effect(study.X, y, study.name, contrast=middle)
    assert result.estimate == pytest.approx(50 * 0.6**2, abs=2)
    assert abs(study.model.effect(study.X, y, study.name).estimate * (middle[1] - middle[0])) < 6


def test_gaps_may_depend_on_what_the_factor_causes(study):
    rng, (root, middle, last) = np.random.default_rng(0), study.standard(study.Z)
    known = np.stack([np.ones(4000), root, middle], 1)
    own = last - known @ np.linalg.lstsq(known, last)[0]
    y, seen = own / own.std(), rng.random(4000) < 0.15 + 0.85 * expit(3 * own / own.std() + 3 * middle)
    gappy = pd.Series(y, dtype="Float64").where(seen)
    dropped = study.model.effect(study.X[seen], y[seen], study.name).estimate
    assert abs(study.model.effect(study.X, gappy, study.name).estimate) < 0.4 * abs(dropped)


def test_experiments_on_descendants_are_left_out_unless_their_dose_is_zero():
    data = crl.datasets.make_interventions(
        400, 2, kind="perfect", doses=[1, 4], degree=1, num_columns=6, random_state=0
    )
    model = crl.Interventional(2, targets=data.targets, required=list(data.graph.edges), **QUICK).fit(
        data.X, data.env, dose=data.dose
    )
    ((cause, caused),) = model.graph_.edges
    (label,) = (label for label, hit in model.targets_.items() if hit == [caused])
    y, hit = data.X[:, 0], data.env == label
    without = model.effect(data.X[~hit], y[~hit], cause).estimate
    assert model.effect(data.X, y, cause, data.env, dose=data.dose).estimate == pytest.approx(without, rel=1e-4)
    whole = model.effect(data.X, y, cause).estimate
    assert model.effect(data.X, y, cause, data.env, dose=data.dose * ~hit).estimate == pytest.approx(whole, rel=1e-4)
    assert whole != pytest.approx(without, rel=1e-2)


def test_bad_outcomes_and_contrasts(study):
    X, y = study.X[:50], np.arange(50.0) % 3
    calls = {
        "family must be": {"outcome": y, "family": "logit"},
        "0 or 1, but it also holds 2": {"outcome": y, "family": "bernoulli"},
        "negative at rows 0, 3": {"outcome": y - 1, "family": "poisson"},
        "two values": {"outcome": y, "contrast": 1.0},
        "in contrast must be one finite": {"outcome": y, "contrast": (0, np.nan)},
        "usable rows, got 0": {"outcome": y * np.nan},
        "0 in 49 of the 50": {"outcome": np.arange(50) == 0, "family": "bernoulli"},
    }
    for message, options in calls.items():
        with pytest.raises(ValueError, match=message):
            study.model.effect(X, factor=study.name, **options)
    with pytest.warns(UserWarning, match="extrapolated"):
        study.model.effect(X, y, study.name, contrast=(0, 50))


@pytest.mark.parametrize(
    ("family", "peer"),
    [(BERNOULLI, LogisticRegression(C=1e9, tol=1e-9)), (POISSON, PoissonRegressor(alpha=0, tol=1e-9))],
)
def test_the_regressions_agree_with_scikit_learn(family, peer):
    design, weights = torch.cat([torch.ones(500, 1), torch.randn(500, 2)], 1).double(), torch.rand(500).double()
    y = (torch.bernoulli if family is BERNOULLI else torch.poisson)(family.mean(design.sum(1) / 2))
    peer.fit(design[:, 1:].numpy(), y.numpy(), weights.numpy())
    expected = np.append(peer.intercept_, peer.coef_)
    np.testing.assert_allclose(fit_glm(family, design, y, weights, 3).coefficients, expected, atol=1e-3)
