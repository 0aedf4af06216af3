"""Factors that are independent given a label."""

import networkx as nx
import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.checks import populous
from pyrocrl.diagnostics.tolerances import SIGNIFICANCE
from pyrocrl.geometry.linear import group_moments, inverse_root, random_rotation
from pyrocrl.geometry.optimize import minimize
from pyrocrl.signatures.auxiliary.pooled import pooled_contrast, pooled_frame

_NUM_STARTS = 3


def diagonalizing_frame(codes: Tensor, env: Tensor) -> Tensor:
    """The frame of greatest likelihood for factors that are independent normals within each label."""
    if (large := populous(codes, env)) is None:
        return pooled_frame(codes, env)
    counts, _, covariances = group_moments(large[0].double(), large[1])
    shares, dim = (counts / counts.sum()).double(), codes.shape[1]
    whitener = inverse_root(torch.tensordot(shares, covariances, 1))
    covariances = whitener @ covariances @ whitener + 1e-6 * torch.eye(dim)

    def loss(frame: Tensor) -> Tensor:
        return shares @ (frame * (covariances @ frame)).sum(1).log().sum(1) / 2 - frame.slogdet().logabsdet

    trials = [minimize(loss, random_rotation(dim).double(), 200, tolerance=1e-6) for _ in range(_NUM_STARTS)]
    return (whitener @ min(trials, key=lambda trial: trial[1])[0]).float()


def modulation_contrast(z: Tensor, env: Tensor) -> Tensor:
    """For each pair of factors, how much the ratio of their variances moves with the label. Chance stays below 1."""
    if (large := populous(z, env)) is None:
        return pooled_contrast(z, env)
    counts, _, covariances = group_moments(*large)
    log_variances = covariances.diagonal(dim1=1, dim2=2).clamp_min(1e-12).log()
    ratios = log_variances[:, :, None] - log_variances[:, None]
    ratios = ratios - torch.tensordot(counts / counts.sum(), ratios, 1)
    # The frame was chosen to spread these ratios, which gives chance two directions to work in.
    null_bound = chi2.isf(SIGNIFICANCE, 2 * (len(counts) - 1)) + 4 * z.shape[1]
    return torch.tensordot(counts / 4, ratios.square(), 1) / null_bound


def unmodulated_blocks(z: Tensor, env: Tensor) -> list[list[int]]:
    """Group the factors whose variances keep one ratio under every label. They could be rotated into each other."""
    alike = modulation_contrast(z, env) < 1
    return [sorted(block) for block in nx.connected_components(nx.from_numpy_array(alike.numpy())) if len(block) > 1]
