"""Bayesian regressions of one measured factor on codes, from few rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyrocrl.geometry.roughness import neighbour_covariance
from pyrocrl.mixing.wide_code import Wide

# From the codes and values of measured rows to a function that predicts the value from any codes.
Regression = Callable[[Tensor, Tensor], Callable[[Tensor], Tensor]]


def wide_priors(wide: Wide) -> list[Tensor]:
    """Square roots of prior covariances for a direction on a wide code. The unmeasured rows shape them.

    A direction is likelier if it leans on large components, and if neighbouring rows agree on it.
    """
    cost = (wide.scale.median() / wide.scale).square().diag().double()
    roughness, identity = neighbour_covariance(wide.codes).double(), torch.eye(len(cost))
    precisions = [identity + a * cost + b * roughness for a in (0, 1, 10, 100, 1000) for b in (0, 10, 100, 1000)]
    return [torch.linalg.cholesky(precision).inverse().T for precision in precisions]


def averaged_ridge(codes: Tensor, values: Tensor, priors: Sequence[Tensor]) -> Tensor:
    """The posterior mean of the weights, averaged over ``priors`` and noise levels by their marginal likelihoods."""
    inputs, values = (codes - codes.mean(0)).double(), (values - values.mean()).double()
    gram, moment, weights, evidence = inputs.T @ inputs, inputs.T @ values, [], []
    for root in priors:
        sizes, axes = torch.linalg.eigh(root.T @ gram @ root)
        sizes, projected = sizes.clamp_min(0), axes.T @ root.T @ moment
        ridges = torch.logspace(-7, 1, 17).double()[:, None] * sizes.max().clamp_min(1e-30)
        left = (values @ values - (projected.square() / (sizes + ridges)).sum(1)).clamp_min(1e-12)
        evidence.append(-(len(values) - 1) / 2 * left.log() - (sizes / ridges).log1p().sum(1) / 2)
        weights.append(projected / (sizes + ridges) @ (root @ axes).T)
    return (torch.cat(evidence).softmax(0) @ torch.cat(weights)).float()


def linear(priors: Sequence[Tensor]) -> Regression:
    def regress(codes: Tensor, values: Tensor) -> Callable[[Tensor], Tensor]:
        weight = averaged_ridge(codes, values, priors)
        return lambda new: (new - codes.mean(0)) @ weight + values.mean()

    return regress


def cross_validated(regress: Regression, codes: Tensor, values: Tensor, num_folds: int = 10) -> Tensor:
    """Each measured row's value, as a regression without its fold predicts it."""
    folds, predicted = torch.arange(len(values)) % num_folds, torch.empty_like(values)
    for fold in folds.unique():
        predicted[folds == fold] = regress(codes[folds != fold], values[folds != fold])(codes[folds == fold])
    return predicted
