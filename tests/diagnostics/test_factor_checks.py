"""The checks that single factors get, where the decoder's fit cannot vouch for them."""

import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.mixing.repeats import stays_still

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
OUTWEIGHS, KEPT = "The factor outweighs noise and lack of fit", "A wider code keeps the factor"


def diagnosed(missed=0.1, leak=0.0, shuffled=False):
    """Two factors, of which one label moves the first and ``leak``s into four directions that the decoder misses."""
    rng, env = np.random.default_rng(0), np.repeat(["ctrl", "drug"], 800)
    Z, left = rng.normal(size=(1600, 2)), rng.normal(size=(1600, 4))
    Z[800:, 0] = 2 + 0.5 * Z[800:, 0]
    left[800:, 0] += leak
    X = np.hstack([Z, missed * left]) @ rng.normal(size=(6, 40)) + 0.1 * rng.normal(size=(1600, 40))
    env = rng.permutation(env) if shuffled else env
    model = crl.Interventional(2, degree=1, nuisance_dim=0, max_steps=0, progress=False, random_state=0).fit(X, env)
    report = model.diagnose(X, env)
    passed = report.checks.groupby("assumption")["passed"].all()
    assert not passed["The decoder explains the data"]
    return report, passed, abs(np.corrcoef(model.transform(X)[:, 0], Z[:, 0])[0, 1])


def test_a_strong_factor_that_labels_move_stands_despite_lack_of_fit():
    report, _, correlation = diagnosed()
    assert report.factors["verdict"].tolist() == ["identified", "not identified"]
    assert "residuals" in report.factors["reason"].iloc[1]
    assert report.level == "blocks"
    assert correlation > 0.98


def test_a_factor_that_lack_of_fit_outweighs_is_refused():
    report, passed, _ = diagnosed(missed=0.4)
    assert not passed[OUTWEIGHS]
    assert report.level == "none"
    assert "a single row may read it" in report.factors["reason"].iloc[0]
    assert "Raise latent_dim" in report.factors["advice"].iloc[0]


def test_a_factor_is_refused_if_its_label_also_moves_what_the_decoder_misses():
    report, passed, _ = diagnosed(leak=3.0)
    assert passed[OUTWEIGHS]
    assert not passed[KEPT]
    assert report.level == "none"


def test_shuffled_labels_give_no_factor_checks_of_its_own():
    report, passed, _ = diagnosed(shuffled=True)
    assert not {OUTWEIGHS, KEPT} & set(passed.index)
    assert report.level == "none"


@pytest.mark.parametrize(("spread", "blur", "passed"), [(0.1, 0.1, [True]), (0.1, 0.6, [False]), (0.6, 0.1, [])])
def test_a_pin_counts_only_if_it_holds_on_rows_that_the_search_did_not_see(spread, blur, passed):
    env = torch.arange(900) // 300
    z = torch.randn(900, 2)
    z[env == 1, 0] = 2 + spread * z[env == 1, 0]
    checks = stays_still(z, z + blur * torch.randn_like(z), env, ["pinned", "free"])
    assert [check.passed for check in checks] == passed
