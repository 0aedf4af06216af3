"""Sensors that differ from site to site, laid over any labelled simulation."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from pyrocrl.datasets.simulation import Simulation
from pyrocrl.io.labels import code_labels, ordered, read_labels
from pyrocrl.io.options import check_number

Kind = TypeVar("Kind", bound=Simulation)


def make_miscalibrated(
    simulation: Kind,
    *,
    gain: float = 0.3,
    offset: float = 0.3,
    noise: float = 0.0,
    domain: Any = None,
    random_state: int | None = None,
) -> Kind:
    """Give every column of a labelled table a gain and an offset under each label. ``mixing`` stays without them.

    Parameters
    ----------
    gain
        The standard deviation of the gains' logs.
    offset
        That of the offsets, as a share of each column's.
    noise
        That of further noise, in the same units, which is added afterwards and so does not grow with the gain.
    domain
        Each row's plate or site, if the sensors differ by that and not by the simulation's label.
    """
    for name, value in {"gain": gain, "offset": offset, "noise": noise}.items():
        check_number(name, value)
    X, env = simulation.X, getattr(simulation, "env", None) if domain is None else domain
    if env is None or X.ndim != 2:
        raise ValueError("simulation must be a table with a label env for each row, such as one from make_domains.")
    labels, rng = ordered(read_labels(env, len(X), "domain")[1]), np.random.default_rng(random_state)
    gains, offsets = rng.standard_normal((2, len(labels), X.shape[1]))[:, code_labels(env, len(X), labels).numpy()]
    added = offset * offsets + noise * rng.standard_normal(X.shape)
    return replace(simulation, X=X * np.exp(gain * gains) + added * X.std(0))
