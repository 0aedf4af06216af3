import numpy as np
import pytest

import pyrocrl as crl


@pytest.mark.parametrize("law", ["uniform", "linear", "nonlinear"])
def test_balls_are_drawn_at_their_factors_and_pinned_as_labelled(law):
    data = crl.datasets.make_balls(240, law=law, random_state=0)
    assert data.X.dtype == np.uint8
    column, row = np.floor(64 * data.Z[:, 2:]).astype(int).T
    assert (data.X[np.arange(240), 63 - row, column] == (222, 100, 100)).all()
    for label, (name,) in data.targets.items():
        assert (data.Z[data.env == label, list(data.graph).index(name)] == data.values[label]).all()
    dependence = abs(np.corrcoef(data.Z[data.env == "ctrl"].T)[0, 2])
    assert (dependence > 0.3) == (law != "uniform")


def test_only_the_blue_ball_changes_with_the_domain():
    data = crl.datasets.make_ball_domains(4000, num_domains=8, overlap=True, size=8, random_state=0)
    spread = np.std([data.Z[data.env == label].mean(0) for label in range(8)], 0)
    assert spread[:2].max() < 0.01 < 0.04 < spread[2:].min()


def test_no_digit_is_on_both_sides_of_a_split():
    train, test = crl.datasets.make_coloured_digits(copies=3, random_state=0).split(900)
    assert not set(train.source) & set(test.source)
    brightest = test.X.max((1, 2)) / 255
    assert np.corrcoef(brightest.ravel(), test.Z.ravel())[0, 1] > 0.99


def test_sprite_factors_are_correlated_and_visible():
    data = crl.datasets.make_sprites(1000, size=32, random_state=0)
    assert np.corrcoef(data.Z.T).min() > 0.75
    centre = data.X.sum(1) @ np.arange(32) / data.X.sum((1, 2))
    assert np.corrcoef(centre, data.Z[:, 3])[0, 1] > 0.999


def test_independent_sprites_reach_the_corners():
    def in_corner(independent):
        Z = crl.datasets.make_sprites(2000, independent=independent, size=4, random_state=0).Z
        return ((Z[:, 3] < 0.15) & (Z[:, 4] > 0.85)).sum()

    assert in_corner(0) == 0 < 15 < in_corner(0.5)


def test_squares_are_correlated_as_asked_fill_their_box_and_are_drawn_at_their_factors():
    data = crl.datasets.make_squares(4000, correlation=0.5, random_state=0)
    np.testing.assert_allclose(np.corrcoef(data.Z.T)[np.triu_indices(3, 1)], 0.5, atol=0.04)
    assert np.histogramdd(data.Z, 4)[0].min() > 0
    area = data.X.sum((1, 2))
    seen = [data.X.sum(1) @ np.arange(32) / area, -(data.X.sum(2) @ np.arange(32)) / area, area**0.5]
    assert min(np.corrcoef(each, true)[0, 1] for each, true in zip(seen, data.Z.T, strict=True)) > 0.999
