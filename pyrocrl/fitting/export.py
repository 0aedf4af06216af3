"""A representation's draws for some rows, in ArviZ's container."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import StudentT

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.posterior import Parameters, pair_groups, row_groups
from pyrocrl.fitting.description import read_rows
from pyrocrl.fitting.representation import Representation
from pyrocrl.fitting.study import fingerprint
from pyrocrl.geometry.linear import inverse_root, whiten
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import Examined
from pyrocrl.progress import stage


@stage("Drawing from the posterior")
def to_arviz(representation: Representation, data: Examined, method: str, num_draws: int | None, seed: int) -> Any:
    fit, names, rows = representation.fit, representation.signatures.names, data.rows
    plan = export.sampling(method, num_draws, len(rows), len(names), fit.spec.decoding_work)
    uncertainty = representation.uncertainty(method == "nuts")
    with isolated(seed):
        groups = row_groups if len(rows.x.shape) == 2 else pair_groups
        found = groups(fit, data, names, plan, _optimism(representation, rows))
        for name in {"z", "z_other"} & {*found["posterior"][0]}:
            _widen(representation, found["posterior"][0][name][1])
        _read_with_error(representation, rows, found["posterior"][0]["z"][1])
        drawn = Parameters()
        if uncertainty is not None and (uncertainty.causal or len(names) > 1):
            drawn = uncertainty.parameters(plan.num_draws, method, plan.num_chains)
    return export.container(drawn.add_to(found), plan.num_chains)


def _widen(representation: Representation, z: np.ndarray) -> None:
    """Add a polynomial decoder's own error to draws, and the noise that it absorbed, as in a prediction interval."""
    mixing, summary = representation.signatures.mixing, representation.builtin.record.summary
    if mixing.decoder != "polynomial" or summary is None:
        return
    absorbed = min(
        0.5, (num_monomials(mixing.latent_dim, mixing.degree) + mixing.nuisance_dim) / int(summary["num_rows"])
    )
    z += (math.sqrt((1 + absorbed) / (1 - absorbed)) - 1) * (z - z.mean(0))


def _read_with_error(representation: Representation, rows: Rows, z: np.ndarray) -> None:
    """A factor that a regression reads is as uncertain as that regression's predictions are."""
    if representation.signatures.mixing.readout_dim:
        values, errors, freedom, _ = read_rows(representation, rows)
        drawn, names = values + errors * StudentT(freedom).sample(z.shape[:2]), representation.signatures.names
        for k, name in enumerate(representation.fit.spec.measured):
            if name in names:
                z[..., names.index(name)] = drawn[..., k]


def _optimism(representation: Representation, rows: Rows) -> Tensor:
    """What each row's log-likelihood owes to its having trained a polynomial decoder, the noise and the prior.

    To first order that is the row's leverage on each column's coefficients, and its share of the other parameters.
    """
    fit, mixing, record = representation.fit, representation.signatures.mixing, representation.builtin.record
    trained = torch.full((len(rows),), record.fingerprint == fingerprint(fit.plain(rows)))
    if not trained.any() or mixing.decoder != "polynomial":
        return torch.zeros(len(rows))
    trained[record.held_out] = trained[record.outliers] = False
    features = monomials(whiten(fit.transform(rows.first_view()).double()), mixing.degree)
    leverage = (features @ inverse_root(features[trained].T @ features[trained])).square().sum(1)
    leverage = (leverage + mixing.nuisance_dim / trained.sum()).clamp_max(0.5)
    columns, shared = fit.spec.num_columns, sum(int(each.count_nonzero()) for each in fit.model.prior.parameters())
    return trained * (leverage / (1 - leverage) * (columns - mixing.latent_dim) + (columns + shared) / trained.sum())
