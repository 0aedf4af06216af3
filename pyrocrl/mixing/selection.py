"""The mixing that the options ask for, at a size that the rows can hold."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyrocrl.geometry.components import principal_components, some_columns
from pyrocrl.geometry.polynomial import num_monomials
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.labels import MIN_LABEL_ROWS
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import Observations, check_memory, some_rows
from pyrocrl.mixing.base import MAX_FLOW_DIM, Mixing, start_rows
from pyrocrl.mixing.neural import ImageMixing, NeuralMixing
from pyrocrl.mixing.polynomial import PolynomialMixing
from pyrocrl.mixing.sizing import MAX_AUTO_DIM, choose_size
from pyrocrl.mixing.unrolled import UnrolledImageMixing, UnrolledMixing, surface_dim
from pyrocrl.mixing.views import ViewsMixing
from pyrocrl.mixing.wide import WideMixing
from pyrocrl.mixing.working import working_values
from pyrocrl.progress import stage


def make_mixing(spec: DataSpec, options: Mapping[str, Any], latent_dim: int, degree: int, **more: Any) -> Mixing:
    """A model file gives, in ``more``, the ``decoder`` that was chosen and whether the rows were ``unrolled``."""
    decoder, encoder = more.pop("decoder", None) or options["decoder"], options["encoder"]
    if is_auto(decoder):
        decoder = "conv" if spec.image_shape else "mlp" if more.get("unrolled") else "polynomial"
    kind: type[Mixing] = PolynomialMixing if decoder == "polynomial" and encoder is None else NeuralMixing
    kind = ImageMixing if spec.image_shape else WideMixing if more.get("width") else kind
    if more.pop("unrolled", False):
        kind = UnrolledImageMixing if spec.image_shape else UnrolledMixing
    return (ViewsMixing if spec.split else kind)(
        spec,
        latent_dim,
        degree,
        decoder,
        encoder,
        options["likelihood"],
        outliers=options.get("outliers", "auto"),
        **more,
    )


@stage("Choosing sizes")
def select_size(spec: DataSpec, options: Mapping[str, Any], rows: Rows, pooled: bool = False) -> Mixing:
    """Decide the sizes that are "auto", and refuse those that the rows or the networks do not suit.

    Labels that are ``pooled`` need no rows of their own for each factor.
    """
    dim, degree = (None if is_auto(options[name]) else int(options[name]) for name in ("latent_dim", "degree"))
    counts = spec.scaling.counts
    if spec.image_shape and (dim is None or counts):
        raise ValueError(
            f"X has shape {(len(rows), *spec.image_shape)}, so it holds images. They need a number for latent_dim, "
            "and a likelihood that is not for counts. For a table, pass shape (rows, columns)."
        )
    if degree is None and (spec.image_shape or spec.scaling.bounded or options["encoder"] is not None):
        degree = 2  # a backbone leaves the warm start's polynomial unused, and binary cells hide the degree of logits
    if dim is None and isinstance(options["decoder"], nn.Module):
        raise ValueError("latent_dim='auto' cannot size a decoder of your own. Give the width of its input.")
    mixing = make_mixing(spec, options, dim or 1, degree or 1)
    if isinstance(mixing, ViewsMixing):
        return mixing.sized(options, rows)
    check_suited(mixing, rows.x)
    if dim is None or (degree is None and (mixing.decoder == "polynomial" or dim <= MAX_FLOW_DIM)):
        with isolated(), torch.enable_grad():
            sample = rows[rows.some(min(4000, start_rows(rows)))].flat()
            values = working_values(sample, counts, 60 if counts else 100).values
            size = choose_size(values, dim, degree, counts, _most_factors(rows, pooled))
        mixing = replace(mixing, latent_dim=size.latent_dim, degree=size.degree, evidence=size.evidence)
        check_suited(mixing, rows.x)
    if dim := surface_dim(mixing, options, rows):
        passed_over = None if mixing.evidence is None else mixing.evidence.assign(chosen=False)
        return make_mixing(spec, options, dim, mixing.degree, evidence=passed_over, unrolled=True)
    return mixing


def _most_factors(rows: Rows, pooled: bool) -> int:
    """Each label needs a few rows for each factor. More labels than there can be factors share them, and their rows."""
    sizes = rows.env.bincount() if "env" in rows.tensors and not pooled else torch.tensor([len(rows)])
    if len(sizes) > MAX_AUTO_DIM + 1:
        return int(sizes.max()) // 4
    return int(sizes[sizes >= min(MIN_LABEL_ROWS, int(sizes.max()))].min()) // 4


def check_suited(mixing: Mixing, x: Observations) -> None:
    mixing.check_networks()
    _check_enough_data(x, mixing.latent_dim, mixing.start_degree)


def _check_enough_data(x: Observations, latent_dim: int, degree: int) -> None:
    """Refuse standardised rows that are too few, or vary in too few directions, for this many factors."""
    needed = max(10, 2 * num_monomials(latent_dim, degree))
    if len(x) < needed:
        raise ValueError(
            f"X has too few rows: latent_dim={latent_dim} at degree={degree} needs at least {needed}, got {len(x)} "
            f"(n_samples={len(x)}). Add rows, or lower latent_dim or degree."
        )
    # Training holds each weight five times over, and a batch's covariances and activations about twenty times.
    numbers = 5 * x.shape[-1] * (3 * num_monomials(latent_dim, degree) + 256) + 20 * 512 * (latent_dim**2 + x.shape[-1])
    what = f"A fit of {x.shape[-1]:,} columns with latent_dim={latent_dim} at degree={degree}"
    check_memory(4 * numbers, what, "Select columns, or lower latent_dim or degree.")
    for thorough in (False, True):
        rows = (
            some_rows(x, len(x) if isinstance(x, torch.Tensor) else 2000)
            if thorough
            else some_columns(some_rows(x, 500))
        )
        rows = rows.nan_to_num()
        # Beside one enormous row all the others would look flat.
        size = rows.norm(dim=1, keepdim=True)
        rank = len(principal_components(rows[size[:, 0] <= 1e3 * (1 + size.median())], latent_dim).scale)
        if rank == latent_dim:
            return
    remedy = f"Lower latent_dim to {rank} or less." if rank else "Every column is constant; check the input."
    raise ValueError(
        f"latent_dim={latent_dim} is above the rank of X, which varies in only {rank} directions "
        f"(n_features={x.shape[-1]}). {remedy}"
    )
