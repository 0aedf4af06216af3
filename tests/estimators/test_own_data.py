"""Counts, gaps, covariates, and rows that are sparse, annotated, wide or on disk."""

import anndata
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyrocrl as crl
from pyrocrl.io.matrices import LazyMatrix

QUICK = {"max_steps": 0, "progress": False, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")


@pytest.fixture(scope="module")
def screen():
    """Counts under hard interventions, in two batches that scale each gene differently."""
    data = crl.datasets.make_interventions(400, 2, law="uniform", degree=1, num_columns=80, random_state=0)
    rng, batch = np.random.default_rng(0), np.arange(1200) % 2
    X = rng.binomial(data.as_counts(15, 0.1, random_state=0).X, np.where(batch[:, None], rng.uniform(0.2, 1, 80), 1))
    obs = pd.DataFrame({"target": data.env, "batch": np.array(["01", "NA"])[batch]}).rename(index="cell {}".format)
    return anndata.AnnData(sparse.csr_matrix(X), obs, pd.DataFrame(index=[f"gene {j}" for j in range(80)])), data.Z


@pytest.fixture(scope="module")
def counted(screen):
    options = {**QUICK, "max_steps": 40, "likelihood": "negative_binomial", "covariates": "batch"}
    return crl.Interventional(**options).fit(screen[0], env="target")


def test_counts_in_an_anndata_give_the_factors_free_of_the_batch(screen, counted):
    cells, Z = screen
    found = counted.transform(cells)
    assert (counted.latent_dim_, counted.degree_, set(counted.kinds_.values())) == (2, 1, {"hard"})
    assert crl.metrics.mcc(Z, found) > 0.98
    assert np.abs(found[::2].mean(0) - found[1::2].mean(0)).max() < 0.15
    assert counted.model_.likelihood.excess.median().item() == pytest.approx(0.1, abs=0.03)
    assert counted.diagnose(cells).level == "factors"


def test_a_model_of_counts_answers_in_counts(screen, counted, tmp_path):
    cells = screen[0][:50]
    drawn, changed = counted.sample(200, random_state=0), counted.counterfactual(cells, {"z0": 1.0}, "target")
    assert (drawn == drawn.round()).all()
    assert drawn.sum(1).mean() == pytest.approx(cells.X.sum(1).mean(), rel=0.25)
    np.testing.assert_allclose(changed.sum(1), cells.X.toarray().sum(1), rtol=0.2)
    counted.save(tmp_path / "model.pt")
    np.testing.assert_array_equal(crl.load(tmp_path / "model.pt").transform(cells), counted.transform(cells))


def test_every_container_of_the_same_cells_gives_the_same_factors(screen, counted, tmp_path):
    cells = screen[0][:60].copy()
    cells.write_h5ad(tmp_path / "cells.h5ad")
    frame, expected = cells.to_df().join(cells.obs), counted.transform(cells)
    for X in (frame.iloc[:, ::-1], cells[:, ::-1], anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")):
        np.testing.assert_allclose(counted.transform(X), expected, atol=1e-4)
    with pytest.raises(ValueError, match="covariates='batch' must name one column"):
        counted.transform(cells.to_df())
    with pytest.raises(ValueError, match="values 'new', which fit did not see"):
        counted.transform(frame.assign(batch="new"))
    with pytest.raises(ValueError, match="needs raw counts"):
        counted.transform(frame.assign(**{"gene 3": 0.5}))


def test_given_size_factors_leave_the_total_to_the_factors():
    rng = np.random.default_rng(0)
    z, size = rng.uniform(-1, 1, (800, 1)), rng.lognormal(0, 0.5, (800, 1))
    X = pd.DataFrame(rng.poisson(5 * size * np.exp(z + np.zeros(30)))).add_prefix("gene").assign(depth=size)
    model = crl.IndependentSupport(1, degree=1, likelihood="poisson", size_factors="depth", **QUICK).fit(X)
    assert crl.metrics.mcc(z, model.transform(X)) > 0.98


def test_a_numeric_covariate_is_no_factor(correlated):
    train = correlated[0]
    heat = np.random.default_rng(0).normal(20, 5, (len(train.X), 1))
    X = pd.DataFrame(train.X + heat * train.X.std(0) * np.linspace(-0.3, 0.3, 20)).add_prefix("c").assign(heat=heat)
    with pytest.warns(UserWarning, match="structure in its residuals"):
        blind = crl.IndependentSupport(3, degree=2, **QUICK).fit_transform(X.drop(columns="heat"))
    told = crl.IndependentSupport(3, covariates=["heat"], **QUICK).fit_transform(X)
    assert crl.metrics.mcc(train.Z, blind) < 0.9 < 0.99 < crl.metrics.mcc(train.Z, told)


def test_a_fifth_of_the_cells_may_be_missing():
    data = crl.datasets.make_factors(2000, 3, num_columns=40, noise=0.05, random_state=0)
    X = np.where(np.random.default_rng(0).random(data.X.shape) < 0.2, np.nan, data.X)
    X[0] = np.nan
    model = crl.IndependentSupport(3, **{**QUICK, "max_steps": 40}).fit(X)
    assert crl.metrics.mcc(data.Z, model.transform(X)) > 0.99
    assert model.model_.likelihood.scale.median().item() == pytest.approx(0.05, abs=0.01)
    spreads = model.to_arviz(X[:2])["posterior"]["z"].std("draw").mean("factor")[0]
    assert spreads[1] < 0.05 < 0.5 < spreads[0]


def test_more_columns_than_rows():
    data = crl.datasets.make_factors(900, 2, num_columns=1000, noise=0.1, random_state=0)
    model = crl.IndependentSupport(**QUICK).fit(data.X)
    assert crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.99


@pytest.mark.parametrize("kind", ["memmap", "sparse", "h5ad"])
def test_large_rows_are_streamed_and_all_screened(kind, tmp_path, monkeypatch):
    data = crl.datasets.make_factors(12_000, 2, num_columns=12, noise=0.02, random_state=0)
    X, gross = data.X.astype(np.float32), np.arange(5, 12_000, 1000)
    X[gross] += 30 * X.std(0) * np.random.default_rng(0).standard_normal((12, 12))
    np.save(tmp_path / "X.npy", X)
    anndata.AnnData(X).write_h5ad(tmp_path / "X.h5ad")
    sources = {
        "memmap": lambda: np.load(tmp_path / "X.npy", mmap_mode="r"),
        "sparse": lambda: sparse.csc_matrix(X),
        "h5ad": lambda: anndata.read_h5ad(tmp_path / "X.h5ad", backed="r"),
    }
    for name in ("budgets.MAX_CELLS", "budgets.SOLVER_ROWS", "mixing.base._MAX_START_ROWS"):
        monkeypatch.setattr(f"pyrocrl.{name}", 2000)
    sizes, standardize = [], crl.io.scaling.Scaling.standardize
    monkeypatch.setattr(crl.io.scaling.Scaling, "standardize", lambda s, X: sizes.append(len(X)) or standardize(s, X))
    with pytest.warns(UserWarning, match="12 rows lie far"):
        model = crl.IndependentSupport(2, **{**QUICK, "max_steps": 5}).fit(source := sources[kind]())
    found = model.transform(source)
    assert max(sizes) <= 2000
    assert model.outliers_.tolist() == gross.tolist()
    assert crl.metrics.mcc(np.delete(data.Z, gross, 0), np.delete(found, gross, 0)) > 0.99


def test_a_lazy_matrix_reads_rows_in_the_order_asked():
    X, rows = np.arange(40.0).reshape(20, 2), np.array([19, 3, 3, 0])
    np.testing.assert_array_equal(LazyMatrix(sparse.csr_matrix(X), np.array([1, 0]))[rows], X[rows][:, ::-1])


CANNOT_APPLY = {
    "check_dtype_object": "It wants NumPy's own TypeError for a dict in a cell. Ours is a ValueError naming the cell.",
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([crl.IndependentSupport(1, degree=1, **QUICK)], expected_failed_checks=lambda _: CANNOT_APPLY)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_faint_factor_is_counted_in_counts():
    data = crl.datasets.make_interventions(1000, 4, degree=1, num_columns=150, noise=0.05, random_state=101)
    model = crl.IndependentSupport(likelihood="negative_binomial", init="random", max_steps=0, progress=False)
    model.fit(data.as_counts(5, random_state=101).X)
    assert (model.latent_dim_, model.degree_) == (4, 1)
