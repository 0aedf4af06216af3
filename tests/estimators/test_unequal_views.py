import numpy as np
import pandas as pd
import pytest
from sklearn.cross_decomposition import CCA

import pyrocrl as crl

QUICK = {"progress": False, "random_state": 0, "max_steps": 40}


@pytest.fixture(scope="module")
def views():
    data = crl.datasets.make_pairs(1500, 4, shared_dim=2, num_columns=70, noise=0.05, random_state=0)
    first, second = pd.DataFrame(data.X[:, :40]).add_prefix("gene"), pd.DataFrame(data.X_other[:, 40:])
    return first, 1000 * second.add_prefix("protein"), data.Z[:, :2]


@pytest.fixture(scope="module")
def model(views):
    return crl.PairedViews(**QUICK).fit(views[0][:1000], views[1][:1000])


def test_either_view_gives_the_shared_block_at_least_as_well_as_cca(views, model):
    first, second, shared = views
    baseline = CCA(2).fit(first[:1000], second[:1000]).transform(first[1000:])
    z, other = (model.transform(view[1000:])[:, :2] for view in (first, second))
    assert model.shared_dim_ == 2
    assert crl.metrics.affine_r2(shared[1000:], z) > max(0.98, crl.metrics.affine_r2(shared[1000:], baseline))
    assert np.abs(z - other).mean() < 0.1


def test_one_view_predicts_the_columns_of_both(views, model):
    restored = model.inverse_transform(model.transform(views[1]))
    assert restored.shape == (1500, 70)
    assert np.square(restored[:, 40:] - views[1]).mean(axis=None) < 0.05 * views[1].var().mean()


def test_the_verdict_the_draws_and_the_file_cover_both_views(views, model, tmp_path):
    first, second = views[0][1000:], views[1][1000:]
    report = model.diagnose(first, second)
    assert report.level == "blocks"
    assert report.to_html(tmp_path / "report.html").stat().st_size > 1000
    assert np.isfinite(model.score(first, second))
    assert np.isfinite(model.to_arviz(first[:20], second[:20], num_draws=10)["posterior"]["z_other"]).all()
    model.save(tmp_path / "model.pt")
    shuffled = second[second.columns[::-1]]
    np.testing.assert_array_equal(crl.load(tmp_path / "model.pt").transform(shuffled), model.transform(second))


@pytest.mark.slow
def test_views_that_are_not_paired_share_nothing(views):
    first, second = views[0].to_numpy(), views[1].to_numpy()[::-1]
    with pytest.warns(UserWarning, match="share no direction"):
        model = crl.PairedViews(4, degree=1, **QUICK).fit(first, second)
    assert model.shared_dim_ == 0
    with pytest.raises(ValueError, match="the views 40 and 30"):
        model.transform(first[:, :20])


def test_what_such_views_cannot_do_is_refused(views):
    with pytest.raises(ValueError, match="value of decoder"):
        crl.PairedViews(2, decoder="mlp", **QUICK).fit(views[0], views[1])
    with pytest.raises(ValueError, match="1500 rows and X_other 10"):
        crl.PairedViews(2, **QUICK).fit(views[0], views[1][:10])
