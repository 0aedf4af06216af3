import numpy as np
import pytest

import pyrocrl as crl

QUIET = {"max_steps": 40, "progress": False, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")


def simulate(**options):
    return crl.datasets.make_pairs(3000, 4, num_columns=30, noise=0.01, random_state=0, **options).split(1000)


def test_views_give_the_shared_block():
    train, test = simulate(shared_dim=2, law="uniform")
    model = crl.PairedViews(4, **QUIET).fit(train.X, train.X_other)
    assert (model.kind_, model.shared_dim_) == ("views", 2)
    scores = crl.metrics.block_r2(test.Z, model.transform(test.X), 2)
    assert scores.stable > 0.99
    assert scores.unstable < 0.01


@pytest.mark.slow
def test_the_agreement_penalty_alone_turns_a_rotated_frame():
    train, test = simulate(shared_dim=2, law="uniform")

    def stable(weight):
        model = crl.PairedViews(4, 2, init="affine", penalty_weight=weight, **{**QUIET, "max_steps": 200})
        return crl.metrics.block_r2(test.Z, model.fit(train.X, train.X_other).transform(test.X), 2).stable

    assert stable(10) > 0.97 > 0.8 > stable(0)


@pytest.mark.parametrize("law", ["correlated", "linear"])
def test_one_factor_pairs_give_single_factors(law):
    train, test = simulate(law=law)
    model = crl.PairedViews(4, **QUIET).fit(train.X, train.X_other)
    assert model.kind_ == "one_factor"
    assert crl.metrics.mcc(test.Z, model.transform(test.X)) > 0.98


@pytest.mark.parametrize(("shift", "message"), [(1, "share no direction"), (0, "do not differ")])
def test_unpaired_or_identical_views_identify_nothing_and_say_so(shift, message):
    X = simulate(shared_dim=2)[0].X
    with pytest.warns(UserWarning, match=message):
        crl.PairedViews(4, **QUIET).fit(X, np.roll(X, shift, axis=0))


@pytest.mark.parametrize(
    ("options", "other", "message"),
    [
        ({}, lambda X: X[:-1], "2000 rows and X_other 1999"),
        ({}, lambda X: None, "needs both views"),
        ({"shared_dim": 4}, lambda X: X, "must be below latent_dim"),
    ],
)
def test_bad_input(options, other, message, no_training):
    X = simulate()[0].X
    with pytest.raises(ValueError, match=message):
        crl.PairedViews(4, **options).fit(X, other(X))
