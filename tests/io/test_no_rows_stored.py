"""A model file or pickle holds nothing about single rows."""

import pickle

import numpy as np
import pytest
import torch

import pyrocrl as crl

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"degree": 1, "max_steps": 0, "progress": False, "random_state": 0}


def arrays(item):
    if isinstance(item, dict | list | tuple):
        for each in item.values() if isinstance(item, dict) else item:
            yield from arrays(each)
    elif isinstance(item, np.ndarray | torch.Tensor):
        yield np.asarray(item)


@pytest.mark.parametrize("estimator", [crl.Interventional, crl.AuxiliaryICA, crl.IndependentSupport])
def test_what_is_stored_does_not_grow_with_the_rows(estimator, tmp_path):
    sizes = []
    for rows in (150, 1500):
        data = crl.datasets.make_interventions(rows, 2, degree=1, num_columns=8, noise=0.05, random_state=0)
        model = estimator(2, **QUICK).fit(data.X, data.env)
        model.save(tmp_path / f"{rows}.pt")
        sizes.append(np.array([(tmp_path / f"{rows}.pt").stat().st_size, len(pickle.dumps(model))]))
        assert all(len(data.X) not in each.shape for each in arrays(model.__getstate__()))
    assert (sizes[1] - sizes[0] < 4 * 4050 / 2).all()  # half of one number for each further row


def test_an_unrolled_surface_keeps_no_training_row():
    rng = np.random.default_rng(0)
    Z = rng.uniform(-1.7, 1.7, (300, 2))
    X = np.exp(-np.square(Z[:, None] - rng.uniform(-2, 2, (12, 2))).sum(2) / 4) + 0.01 * rng.normal(size=(300, 12))
    model = crl.IndependentSupport(2, decoder="mlp", **QUICK).fit(X)
    backbone = model.guide_.encoder.backbone
    points = (model.prepare(X)["x"] @ backbone.projection - backbone.centre).double()
    spacing = torch.cdist(points, points).kthvalue(2).values.median()
    nearest = torch.cdist(backbone.anchors[backbone.weights.any(1)].double(), points).amin(1)
    assert nearest.median() > 0.3 * spacing
    assert crl.metrics.mcc(Z, model.transform(X), "spearman") > 0.95
