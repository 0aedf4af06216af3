"""The checks that single factors get, where the decoder's fit cannot vouch for them."""

import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.mixing.factor_checks import check_held_out_variance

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
    options = {"kind": "perfect", "degree": 1, "nuisance_dim": 0, "max_steps": 0, "progress": False, "random_state": 0}
    model = crl.Interventional(2, **options).fit(X, env)
    report = model.diagnose(X, env)
    passed = report.checks.groupby("assumption")["passed"].all()
    assert not passed["The decoder explains the data"]
    return report, passed, abs(np.corrcoef(model.transform(X)[:, 0], Z[:, 0])[0, 1])


def test_a_strong_factor_that_labels_move_stands_despite_lack_of_fit():
    report, _, correlation = diagnosed()
    assert report.factors["verdict"].tolist() == ["identified", "not identified"]
    assert any("residuals" in note for note in report.notes)
    assert report.level == "blocks"
    assert correlation > 0.98


def test_a_factor_that_lack_of_fit_outweighs_is_refused():
    report, passed, _ = diagnosed(missed=0.4)
    assert not passed[OUTWEIGHS]
    assert report.level == "none"
    assert "A single row may read z0" in report.factors["reason"].iloc[0]
    assert "Raise latent_dim" in report.factors["advice"].iloc[0]


def test_a_factor_is_refused_if_its_label_also_moves_what_the_decoder_misses():
    report, passed, _ = diagnosed(leak=3.0)
    assert not passed[KEPT]
    assert report.factors["reason"].iloc[0].startswith("Part of what the labels do")
    assert report.level == "none"


def test_shuffled_labels_move_no_factor_that_a_wider_code_could_keep():
    report, passed, _ = diagnosed(shuffled=True)
    assert KEPT not in passed
    assert report.level == "none"


@pytest.mark.parametrize(("spread", "blur", "passed"), [(0.1, 0.1, [True]), (0.1, 0.6, [False]), (0.6, 0.1, [])])
def test_a_pin_counts_only_if_it_holds_on_rows_that_the_search_did_not_see(spread, blur, passed):
    env = torch.arange(900) // 300
    z = torch.randn(900, 2)
    z[env == 1, 0] = 2 + spread * z[env == 1, 0]
    checks = check_held_out_variance(z, z + blur * torch.randn_like(z), env, ["pinned", "free"])
    assert [check.passed for check in checks] == passed


def verdict_on(X, dim, **options):
    options = {"degree": 1, "nuisance_dim": 0, "max_steps": 0, "progress": False, "random_state": 0, **options}
    return crl.IndependentSupport(dim, **options).fit(X).diagnose(X)


def test_bounded_factors_stand_beside_a_small_lack_of_fit():
    rng = np.random.default_rng(0)
    X = np.hstack([rng.uniform(-1, 1, (2000, 2)), 0.08 * rng.normal(size=(2000, 1))]) @ rng.normal(size=(3, 30))
    report = verdict_on(X + 0.02 * rng.normal(size=X.shape), 2)
    assert not report.checks.query("assumption == 'The decoder explains the data'")["passed"].all()
    assert report.level == "factors"


@pytest.mark.slow
def test_a_faint_direction_that_is_left_out_denies_the_affine_level_until_the_advice_is_taken():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3)) * [1, 1, 0.02] @ rng.normal(size=(3, 30)) + 0.01 * rng.normal(size=(2000, 30))
    report = verdict_on(X, 2)
    assert report.checks.query("assumption == 'The decoder explains the data'")["passed"].all()
    assert report.level == "none"
    assert any("span only 2" in note for note in report.notes)
    assert verdict_on(X, 3).level == "affine"


def test_a_factor_that_rows_read_poorly_is_refused_and_more_columns_help():
    rng, env = np.random.default_rng(0), np.repeat(["ctrl", "drug"], 600)
    z, verdicts = np.r_[rng.normal(size=600), np.ones(600)], []
    for columns in (6, 60):
        X = z[:, None] + 1.5 * rng.normal(size=(1200, columns))
        model = crl.Interventional(1, degree=1, max_steps=0, progress=False, random_state=0).fit(X, env)
        verdicts.append(model.diagnose(X, env).factors.iloc[0])
    assert "Measure more columns" in verdicts[0]["advice"]
    assert verdicts[1]["verdict"] == "identified"
