"""Where sensors that differ between domains are looked for, and what the user is told of them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrocrl.diagnostics.tolerances import SENSOR_LEEWAY
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import read
from pyrocrl.mixing.base import start_rows
from pyrocrl.mixing.calibration import MIN_ROWS_EACH, find_sensors
from pyrocrl.mixing.working import working_values
from pyrocrl.models.gaps import has_gaps
from pyrocrl.models.sensors import Sensors
from pyrocrl.progress import stage
from pyrocrl.signatures import Auxiliary, Domains, Signature
from pyrocrl.signatures.domains.steady import steady_directions

_MAX_ROWS = 12_000


@stage("Calibrating sensors")
def sensors_of(
    spec: DataSpec, signatures: Sequence[Signature], options: Mapping[str, Any], rows: Rows
) -> Sensors | None:
    """The sensors of the labels in ``env``, if those are domains of a table and their sensors differ."""
    readers = [each for each in signatures if each.label]
    if (
        list(spec.labels) != ["env"]
        or not readers
        or not all(isinstance(each, Domains | Auxiliary) for each in readers)
    ):
        return None
    if why_no_sensors(spec, options, rows):
        return None
    if options["init"] == "random" or len(spec.labels["env"]) < 2 or rows.env.bincount().median() < MIN_ROWS_EACH:
        return None
    steady = None
    if isinstance(reader := readers[0], Domains):
        steady = partial(steady_directions, least=reader.stable_dim if isinstance(reader.stable_dim, int) else 0)
    with isolated(), torch.enable_grad():
        chosen = rows.some(max(min(_MAX_ROWS, start_rows(rows)), 3 * MIN_ROWS_EACH * len(spec.labels["env"])))
        missed = ~torch.isin(rows.env, rows.env[chosen])
        sample = rows[torch.cat([chosen, missed.nonzero()[:, 0]])]
        x = read(sample.x).clone()
        for code in sample.env.unique() if has_gaps(x) else ():
            x[sample.env == code] = working_values(x[sample.env == code], {}, False, 100).values
        return find_sensors(x, sample.env, origin(spec), *given_sizes(options), steady)


def why_no_sensors(spec: DataSpec, options: Mapping[str, Any], rows: Rows) -> str | None:
    """What keeps the rows from being calibrated, if anything."""
    obstacles = {
        "images": spec.image_shape,
        "counts": spec.scaling.counts,
        "binary cells": spec.scaling.bounded,
        "covariates": rows.given,
        "a model of your own": options.get("model") is not None,
    }
    return next((name for name, present in obstacles.items() if present), None)


def given_sizes(options: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The number of factors and the degree, unless they are "auto"."""
    dim, degree = (None if is_auto(options[name]) else int(options[name]) for name in ("latent_dim", "degree"))
    return dim, degree


def origin(spec: DataSpec) -> torch.Tensor:
    """Where the user's zero lies in each standardised column."""
    return torch.from_numpy(-spec.scaling.centre / np.where(spec.scaling.spread > 0, spec.scaling.spread, np.inf))


def leeway(sensors: Sensors | None) -> float:
    """What calibration cannot settle is a mean of the columns' errors, so it falls with their number."""
    if sensors is None:
        return 0.0
    return SENSOR_LEEWAY * float(sensors.gain_spread**2 + sensors.offset_spread.square().mean()) / len(sensors.noise)


def sensor_tables(spec: DataSpec, sensors: Sensors | None) -> dict[str, pd.DataFrame | None]:
    """In the user's units, a domain reads ``gain * value + offset``."""
    if sensors is None:
        return {"gains_": None, "offsets_": None}
    gains, scaling = sensors.log_gain[:-1].double().exp().numpy(), spec.scaling
    offsets = gains * sensors.offset[:-1].numpy() * scaling.spread + (1 - gains) * scaling.centre
    index = pd.Index(spec.labels[spec.sensor_label], tupleize_cols=False)
    return {
        "gains_": pd.DataFrame(gains, index, spec.column_names),
        "offsets_": pd.DataFrame(offsets, index, spec.column_names),
    }
