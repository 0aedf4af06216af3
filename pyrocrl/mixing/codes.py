"""Codes that are an affine image of the factors: the first half of every warm start."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyrocrl.geometry.components import row_space
from pyrocrl.geometry.linear import covariance, inverse_root, least_squares
from pyrocrl.geometry.outliers import typical_rows, unexplained_rows
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.io.stored import chunks
from pyrocrl.mixing.affine import EXACT, MAX_COEFFICIENTS, linear_encoder, log_residual
from pyrocrl.mixing.manifold import descend_rows, fit_surface, project

_LINEAR_ROWS = 3000
_SURFACE_ROWS = 1000
# So few rows, if they have many more columns, are solved for in the space that they span.
_MAX_TURNED = 2500
# Below this share of the variance, what a linear encoder leaves is too little to risk bending the codes for.
_CLOSE_ENOUGH = 0.002


class Codes(NamedTuple):
    """White codes for all rows, and a mask of the rows that the polynomial explains.

    ``linear`` holds a weight and bias for which ``x @ weight + bias`` gives the codes, or ``None`` if there are none.
    Codes that are ``nearly_linear`` are a Newton step or two from a linear map.
    """

    values: Tensor
    inliers: Tensor
    linear: tuple[Tensor, Tensor] | None
    nearly_linear: bool = False


def affine_codes(x: Tensor, fitting: Tensor, latent_dim: int, degree: int, env: Tensor | None = None) -> Codes:
    """Fit a polynomial to the rows of ``x`` that the mask ``fitting`` selects, and encode all rows.

    An environment that looks like outliers may be all that shows a factor which barely varies elsewhere. It is taken
    in if the polynomial can then explain it at no cost to the other rows.
    """
    if len(x) <= _MAX_TURNED and x.shape[1] > max(4 * len(x), _MAX_TURNED):
        turned, widened = row_space(x)
        codes = affine_codes(turned, fitting, latent_dim, degree, env)
        return codes if codes.linear is None else codes._replace(linear=(widened(codes.linear[0]), codes.linear[1]))
    codes = _solve(x, fitting, latent_dim, degree, torch.zeros_like(fitting))
    if env is None or not (lost := (env.bincount(codes.inliers.double()) < 0.7 * env.bincount())[env]).any():
        return codes
    wider, rows = _solve(x, fitting, latent_dim, degree, lost), codes.inliers.nonzero().squeeze(1)[:_LINEAR_ROWS]

    before, after = (
        log_residual(each.values[rows].double(), x[rows].double(), degree).exp() for each in (codes, wider)
    )
    return wider if after < 1.2 * before + 100 * EXACT else codes


def _solve(x: Tensor, fitting: Tensor, latent_dim: int, degree: int, trusted: Tensor) -> Codes:
    terms, sizes = num_monomials(latent_dim, degree), x.square().mean(1)
    sample = fitting.nonzero().squeeze(1)
    sample = sample[torch.randperm(len(sample))[: max(_LINEAR_ROWS, 3 * terms)]]

    def judge(rows: Tensor, start: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        weight, bias = linear_encoder(x[rows], latent_dim, degree, start)
        coefficients = least_squares(monomials(x[rows] @ weight + bias, degree), x[rows])
        residuals = (chunk - monomials(chunk @ weight + bias, degree) @ coefficients for chunk in chunks(x))
        errors = torch.cat([residual.square().mean(1) for residual in residuals])
        # An extreme but genuine row may be on the polynomial where the linear encoder misses it.
        doubtful = unexplained_rows(sizes, errors)
        if doubtful.any():
            errors[doubtful] = gauss_newton(x[doubtful], x[doubtful] @ weight + bias, coefficients, degree)[1]
        return weight, bias, coefficients, errors

    core = sample[typical_rows(x[sample], terms - 1) | trusted[sample]]
    weight, bias, coefficients, errors = judge(core, None)
    inliers = ~unexplained_rows(sizes, errors)
    if int(inliers[sample].sum()) > 1.002 * len(core):
        weight, bias, coefficients, errors = judge(sample[inliers[sample]], weight)
        inliers = ~unexplained_rows(sizes, errors)
    values, is_linear = x @ weight + bias, True

    varying = x[core].std(0) > 0
    width = int(varying.sum())
    few_columns = latent_dim < width < terms - 1 and terms * width <= MAX_COEFFICIENTS
    if few_columns and errors[fitting].median() > _CLOSE_ENOUGH:
        rows = core[: min(_SURFACE_ROWS, 30 * terms)]
        surface = project(x[:, varying], fit_surface(x[rows][:, varying], values[rows], degree), degree)
        # Free codes can always absorb some noise, and bend to do so. Only a large gain shows real curvature.
        if surface.errors[fitting].median() < 0.2 * errors[fitting].median():
            values, is_linear, inliers = surface.codes.float(), False, ~unexplained_rows(sizes, surface.errors)
    if is_linear:
        # With noise and few spare columns, a linear encoder is right on average but much noisier than it need be.
        rows = core[:300]
        if gauss_newton(x[rows], values[rows], coefficients, degree)[1].median() < 0.7 * errors[rows].median() - EXACT:
            codes = nonlinear_codes(gauss_newton(x, values, coefficients, degree)[0], inliers, fitting)
            return codes._replace(nearly_linear=width >= terms - 1)
    if not is_linear:
        return nonlinear_codes(values, inliers, fitting)
    return linear_codes(x, weight, inliers, fitting)


def linear_codes(x: Tensor, weight: Tensor, inliers: Tensor, fitting: Tensor) -> Codes:
    """Whiten the codes ``x @ weight``."""
    values = x @ weight
    centre, whitener = _whitening(values[fitting & inliers])
    return Codes((values - centre) @ whitener, inliers, (weight @ whitener, -centre @ whitener))


def nonlinear_codes(values: Tensor, inliers: Tensor, fitting: Tensor) -> Codes:
    """Whiten codes that are not linear in the data."""
    centre, whitener = _whitening(values[fitting & inliers])
    return Codes((values - centre) @ whitener, inliers, None)


def _whitening(values: Tensor) -> tuple[Tensor, Tensor]:
    radius = (values - values.median(0).values).norm(dim=1)
    bulk = values[radius <= 5 * radius.quantile(0.9)]
    return bulk.mean(0), inverse_root(covariance(bulk))


def gauss_newton(x: Tensor, codes: Tensor, coefficients: Tensor, degree: int, steps: int = 4) -> tuple[Tensor, Tensor]:
    """Move each row's code to where the polynomial is nearest to the row. Return the codes and their errors."""
    size = max(1, min(512, 2**20 // x.shape[1]))
    parts = zip(x.split(size), codes.split(size), strict=True)
    found = [descend_rows(rows.double(), guess.double(), coefficients.double(), degree, steps) for rows, guess in parts]
    return torch.cat([codes for codes, _ in found]).float(), torch.cat([errors for _, errors in found]).float()
