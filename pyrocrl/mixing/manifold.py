"""Affine identification when there are fewer columns than monomials.

No linear encoder exists then, so each row's code is a free parameter, fitted jointly with the polynomial.
"""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from sklearn.manifold import Isomap
from torch import Tensor

from pyrocrl.geometry.linear import least_squares, whiten
from pyrocrl.geometry.polynomial import monomials, polynomial_jacobian


class Surface(NamedTuple):
    """A polynomial, the codes of some rows on it, and each row's mean squared residual."""

    coefficients: Tensor
    codes: Tensor
    errors: Tensor


def fit_surface(x: Tensor, guess: Tensor, degree: int) -> Surface:
    """Fit a polynomial surface through rows ``x``, starting from codes ``guess`` and from embeddings of the rows."""
    x, trials = x.double(), []
    for start in _starts(x, guess.double()):
        trials.append(_refine(x, whiten(start), degree))
        first, *others = sorted(float(trial.errors.quantile(0.75)) for trial in trials)
        # A wrong surface is an accident of its start, so two starts that agree have found the right one.
        if first < 1e-8 or (others and others[0] < 1.1 * first):
            break
    return min(trials, key=lambda trial: float(trial.errors.quantile(0.75)))


def project(x: Tensor, surface: Surface, degree: int) -> Surface:
    """Find the codes of new rows on a surface, starting from those of the nearest points known on it."""
    known = surface.codes[surface.errors <= surface.errors.quantile(0.9)]
    points, x = monomials(known, degree) @ surface.coefficients, x.double()
    nearest = torch.cat([torch.cdist(chunk, points).topk(4, largest=False).indices for chunk in x.split(2048)])
    codes, errors = descend_rows(x, known[nearest[:, 0]], surface.coefficients, degree)
    for neighbour in nearest.T[1:]:
        stuck = (errors > 3 * surface.errors.median()).nonzero().squeeze(1)
        if len(stuck):
            retry, retry_errors = descend_rows(x[stuck], known[neighbour[stuck]], surface.coefficients, degree)
            better = retry_errors < errors[stuck]
            codes[stuck[better]], errors[stuck[better]] = retry[better], retry_errors[better]
    return Surface(surface.coefficients, codes, errors)


def _starts(x: Tensor, guess: Tensor) -> Iterator[Tensor]:
    for index, (rows, neighbours) in enumerate(((whiten(x), 10), (whiten(x), 20), (x, 10))):
        if index == 1:
            yield guess
        embedding = Isomap(n_neighbors=min(neighbours, len(x) - 1), n_components=guess.shape[1], eigen_solver="dense")
        embedding.set_output(transform="default")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a disconnected neighbour graph is only a poor start
            try:
                codes = embedding.fit_transform(rows.numpy())
            except ValueError:  # too few positive eigenvalues for this many factors
                continue
        yield torch.from_numpy(codes)


def _errors(x: Tensor, codes: Tensor, coefficients: Tensor, degree: int) -> Tensor:
    return (x - monomials(codes, degree) @ coefficients).square().mean(1).nan_to_num(torch.inf)


def descend_rows(x: Tensor, codes: Tensor, coefficients: Tensor, degree: int, steps: int = 6) -> tuple[Tensor, Tensor]:
    """Levenberg-Marquardt on every row's code at once, the polynomial held fixed."""
    errors, damping = _errors(x, codes, coefficients, degree), torch.full((len(x), 1, 1), 1e-2, dtype=x.dtype)
    for _ in range(steps):
        jacobian = polynomial_jacobian(codes, coefficients, degree)
        residual = x - monomials(codes, degree) @ coefficients
        system = jacobian @ jacobian.mT + damping * torch.eye(codes.shape[1])
        moved = codes + torch.linalg.solve_ex(system, jacobian @ residual[..., None]).result.squeeze(-1)
        moved_errors = _errors(x, moved, coefficients, degree)
        better = moved_errors < errors
        codes, errors = torch.where(better[:, None], moved, codes), torch.where(better, moved_errors, errors)
        damping = damping * torch.where(better, 0.2, 10.0)[:, None, None]
    return codes, errors


def _refine(x: Tensor, codes: Tensor, degree: int, steps: int = 40) -> Surface:
    """Levenberg-Marquardt on the polynomial, with the codes eliminated and badly fitted rows weighted down."""
    coefficients = least_squares(monomials(codes, degree), x)
    surface = Surface(coefficients, *descend_rows(x, codes, coefficients, degree, 2))
    damping, checkpoint = 1e-2, torch.inf
    for step in range(steps):
        if step % 5 == 4:
            retried = project(x, surface, degree)
            better = retried.errors < surface.errors
            codes = torch.where(better[:, None], retried.codes, surface.codes)
            surface = Surface(surface.coefficients, codes, torch.minimum(retried.errors, surface.errors))
            typical = float(surface.errors.median())
            if typical < 1e-10 or typical > 0.97 * checkpoint:
                break
            checkpoint = typical
        scale = surface.errors.median() + 1e-14
        system, gradient = _normal_equations(x, surface, degree, 1 / (1 + surface.errors / scale))
        for _ in range(6):
            damped = system + torch.diag(damping * system.diagonal() + 1e-9)
            change = torch.linalg.solve_ex(damped, gradient).result.reshape(coefficients.shape)
            moved = surface.coefficients + change
            codes, errors = descend_rows(x, surface.codes, moved, degree, 2)
            if (errors / scale).log1p().sum() < (surface.errors / scale).log1p().sum():
                surface, damping = Surface(moved, codes, errors), max(damping / 5, 1e-7)
                break
            damping *= 5
    return surface


def _normal_equations(x: Tensor, surface: Surface, degree: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Newton equations for the coefficients. A residual along the surface is absorbed by that row's code."""
    features = monomials(surface.codes, degree)
    jacobian = polynomial_jacobian(surface.codes, surface.coefficients, degree)
    gram = jacobian @ jacobian.mT + 1e-6 * torch.eye(jacobian.shape[1])
    normal = (torch.eye(x.shape[1]) - jacobian.mT @ torch.linalg.solve(gram, jacobian)) * weights[:, None, None]
    residual = (normal @ (x - features @ surface.coefficients)[..., None]).squeeze(-1)
    products = (features[:, :, None] * features[:, None]).flatten(1).T @ normal.flatten(1)
    terms, columns = surface.coefficients.shape
    system = products.reshape(terms, terms, columns, columns).transpose(1, 2).reshape(terms * columns, -1)
    return system, (features.T @ residual).flatten()
