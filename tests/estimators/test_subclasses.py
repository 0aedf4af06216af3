"""Users' own estimators and signatures, saved and opened."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.base import clone

import pyrocrl as crl
from pyrocrl.signatures import Assessment, Claim, Identification, Signature, Support

pytestmark = pytest.mark.filterwarnings("ignore:Training reached max_steps")
QUICK = {"max_steps": 0, "progress": False, "random_state": 0}


class Scaled(crl.IndependentSupport):
    def __init__(self, latent_dim=3, gain=2.0):
        super().__init__(latent_dim, **QUICK)
        self.gain = gain

    def fit(self, X, y=None):
        self.rows_seen_ = len(X)
        return super().fit(X)

    def transform(self, X):
        return self.gain * super().transform(X)


def test_a_subclass_reloads_as_itself_or_on_request_as_its_parent(correlated, tmp_path):
    X, path = correlated[1].X, tmp_path / "m.pt"
    model = Scaled(gain=5.0).fit(X)
    model.save(path)
    copy, parent = crl.load(path), crl.load(path, cls=crl.IndependentSupport)
    assert (type(copy), copy.get_params(), copy.rows_seen_) == (Scaled, model.get_params(), len(X))
    np.testing.assert_array_equal(copy.transform(X), model.transform(X))
    np.testing.assert_allclose(5 * parent.transform(X), model.transform(X))
    with pytest.raises(crl.ModelFileError, match="cls must be that class"):
        crl.load(path, cls=crl.MultiDomain)


@pytest.mark.slow
def test_a_class_that_is_not_defined_is_named(correlated, tmp_path):
    def save(X):
        class Gone(crl.IndependentSupport):
            pass

        class Lost(Support):
            pass

        Gone(3, **QUICK).fit(X).save(tmp_path / "estimator.pt")
        crl.CausalRepresentation([Lost()], 3, **QUICK).fit(X).save(tmp_path / "signature.pt")
        Gone.__qualname__ = Lost.__qualname__ = "Renamed"
        return Lost

    renamed = save(correlated[1].X)
    with pytest.raises(crl.ModelFileError, match=r"Gone, a subclass of IndependentSupport.*Import or define"):
        crl.load(tmp_path / "estimator.pt")
    with pytest.raises(crl.ModelFileError, match=r"needs the signature .*Lost.*signatures="):
        crl.load(tmp_path / "signature.pt")
    assert type(crl.load(tmp_path / "signature.pt", signatures=[renamed()]).signatures[0]) is renamed


def test_a_format_2_file_of_a_subclass_opens_with_its_class(tmp_path):
    content = torch.load(Path(__file__).parents[1] / "fixtures" / "format_2" / "support.pt")
    content["metadata"] = content["metadata"].replace('["latent_dim", 2]', '["gain", 3.0], ["latent_dim", 2]', 1)
    torch.save(content, tmp_path / "m.pt")
    with pytest.raises(crl.ModelFileError, match="'gain', so a subclass"):
        crl.load(tmp_path / "m.pt")
    assert crl.load(tmp_path / "m.pt", cls=Scaled).gain == 3


class Column(Signature):
    """The first factor is whatever one column reads."""

    def __init__(self, column=0, shape=None):
        self.column, self.shape = column, shape

    def identify(self, codes, rows, fixed):
        slopes = codes.T @ rows.x[:, [self.column]] / len(codes)
        slopes = slopes if self.shape is None else torch.ones(self.shape)
        return Identification(slopes, names=["probe", "b", "c"], evidence={"slopes_": slopes})

    def assess(self, factors):
        return Assessment([Claim("identified", "A column reads it.")] + [Claim("not identified", "None does.")] * 2)


def test_a_signature_may_fix_some_factors_and_name_them(tmp_path):
    data = crl.datasets.make_factors(1000, 3, degree=1, num_columns=12, noise=0.05, random_state=0)
    model = clone(crl.CausalRepresentation([Column(4)], 3, **QUICK)).set_output(transform="pandas").fit(data.X)
    model.save(tmp_path / "m.pt")
    for each in (model, crl.load(tmp_path / "m.pt"), pickle.loads(pickle.dumps(model))):
        assert abs(np.corrcoef(each.transform(data.X)["probe"], data.X[:, 4])[0, 1]) > 0.99
        assert (each.signatures[0].column, each.slopes_.shape, each.diagnose(data.X).level) == (4, (3, 1), "blocks")
    assert not hasattr(model.signatures[0], "found")
    with pytest.raises(ValueError, match=r"Column.identify must give directions of shape \(3, at most 3\)"):
        crl.CausalRepresentation([Column(shape=(2, 2))], 3, **QUICK).fit(data.X)
