from types import SimpleNamespace

import matplotlib.pyplot as plt
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import pyrocrl as crl


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def test_support_pairs_has_a_panel_for_each_pair_and_factor(correlated, ax):
    assert crl.plots.support_pairs(correlated[1].Z, ax=ax) is ax
    assert sorted(len(panel.lines) + len(panel.patches) > 0 for panel in ax.child_axes) == [True] * 6


def test_recovery_puts_matches_on_the_diagonal(correlated, ax):
    Z = correlated[1].Z
    shown = crl.plots.recovery(Z, -Z[:, ::-1], ax=ax).collections[0].get_array().reshape(3, 3)
    np.testing.assert_allclose(shown.diagonal(), 1)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["z2", "z1", "z0"]


def test_training_curves_keep_elbo_and_penalty_apart(fitted, ax):
    panels = crl.plots.training_curves(fitted, ax=ax).child_axes
    assert [panel.get_ylabel() for panel in panels] == ["elbo", "ioss"]
    np.testing.assert_allclose(panels[1].lines[0].get_ydata(), fitted.history_["ioss"])


def test_graph_labels_doubtful_edges(ax):
    graph = nx.DiGraph([("a", "b", {"probability": 0.7}), ("b", "c", {"probability": 1.0})])
    assert {text.get_text() for text in crl.plots.graph(graph, ax=ax).texts} == {"a", "b", "c", "(0.70)", ""}


def test_environment_shifts_are_in_control_deviations(ax):
    Z, env = [[0.0], [2], [4], [8], [8]], ["ctrl"] * 3 + ["drug"] * 2
    crl.plots.environment_shifts(Z, env, control="ctrl", targets={"drug": ["z0"]}, ax=ax)
    assert ax.collections[0].get_array().ravel().tolist() == [0, 3]
    assert len(ax.patches) == 1


def test_domain_ranges_mark_medians_and_the_stable_block(ax):
    Z, env = [[0.0, 0], [2, 2], [0, 5], [2, 9]], ["a", "a", "b", "b"]
    panels = crl.plots.domain_ranges(Z, env, stable_dim=1, ax=ax).child_axes
    assert [panel.get_xlabel() for panel in panels] == ["z0 (stable)", "z1"]
    assert [panel.lines[0].get_xdata().tolist() for panel in panels] == [[1, 1], [1, 7]]


def test_top_columns_draws_the_strongest_by_name(ax):
    table = pd.DataFrame({"factor": "z0", "column": ["a$", "$b", "c"], "effect": [0.8, 0.4, 0.1], "slope": 0.4})
    (panel,) = crl.plots.top_columns(table.assign(low=0.3, high=0.5), top=2, ax=ax).child_axes
    assert [text.get_text() for text in panel.get_yticklabels()] == ["a$", "$b"]
    assert [line[:, 0].tolist() for line in panel.collections[0].get_segments()] == [[0.3, 0.5]] * 2
    assert panel.get_title() == "z0"


NAMES = ["$5_off_$10", r"$\bad{$", r"_a\$b"]
TABLE = pd.DataFrame(np.random.default_rng(0).random((90, 3)), columns=NAMES)
LABELS = np.repeat(NAMES, 30)
GRAPH = nx.DiGraph([(*NAMES[:2], {"strength": 1.0}), (*NAMES[1:], {"strength": 0.5})])
WITH_NAMES = {
    "domain_ranges": (TABLE, LABELS),
    "embedding": (TABLE, LABELS),
    "environment_shifts": (TABLE, LABELS),
    "explained_variance": (TABLE.mean(),),
    "graph": (GRAPH,),
    "recovery": (TABLE, TABLE),
    "regime_graphs": (SimpleNamespace(graphs_=[GRAPH]),),
    "similarity": (TABLE.corr(),),
    "support_pairs": (TABLE,),
}


def plain_texts(ax):
    ax.figure.canvas.draw()
    texts = [text for text in ax.figure.findobj(Text) if any(name in text.get_text() for name in NAMES)]
    assert not [text for text in texts if text.get_parse_math() and text.get_visible()]
    return {name for name in NAMES for text in texts if name in text.get_text()}


@pytest.mark.parametrize("plot", WITH_NAMES)
def test_names_stay_text(plot, ax):
    assert plain_texts(getattr(crl.plots, plot)(*WITH_NAMES[plot], ax=ax)) == {*NAMES}


def test_names_stay_text_over_time(ax):
    assert plain_texts(crl.plots.regime_probabilities(TABLE, X=TABLE, labels=LABELS, ax=ax)) == {*NAMES}


def test_names_stay_text_in_a_legend(ax):
    data = crl.datasets.make_interventions(
        200, 3, doses=[1, 3, 9], kind="shift", shift=2, degree=1, num_columns=8, noise=0.1, random_state=0
    )
    env = pd.Series(data.env).replace({f"env{j}": name for j, name in enumerate(NAMES)})
    model = crl.Interventional(3, degree=1, max_steps=0, random_state=0).fit(data.X, env, dose=data.dose)
    assert plain_texts(crl.plots.dose_response(model, ax=ax)) == {*NAMES}
    assert plain_texts(crl.plots.shifts(model)) == {*NAMES}
