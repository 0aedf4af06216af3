"""Comparisons between the rows of different labels."""

import torch
from scipy.stats import chi2
from torch import Tensor

from pyrocrl.diagnostics.tolerances import MIN_POPULOUS, STRICT_SIGNIFICANCE
from pyrocrl.geometry.linear import covariance, inverse_root


def min_rows(latent_dim: int) -> int:
    """The rows that a label needs for its mean and covariance to be compared."""
    return max(10, 2 * latent_dim + 2)


def divergence(rows: Tensor, reference: Tensor) -> tuple[float, float]:
    """The divergence between normal fits to two sets of rows, and a bound on what chance would give."""
    dim = rows.shape[1]
    if not dim:
        return 0.0, 1.0
    white = (rows - reference.mean(0)).double() @ inverse_root(covariance(reference.double()))
    spread = covariance(white) + 1e-6 * torch.eye(dim)
    value = (spread.trace() - dim + white.mean(0).square().sum() - spread.logdet()) / 2
    # Heavy tails make a covariance noisier than a normal's.
    tails = float((((reference - reference.mean(0)) / reference.std(0).clamp_min(1e-12)).pow(4).mean() - 1) / 2)
    share = 1 / max(1, len(rows) - dim) + 1 / max(1, len(reference) - dim)
    return float(value), chi2.isf(STRICT_SIGNIFICANCE, dim * (dim + 3) // 2) / 2 * share * min(3.0, max(1.0, tails))


def populous(z: Tensor, env: Tensor) -> tuple[Tensor, Tensor] | None:
    """The rows and new codes of the labels that are large enough to compare, or ``None`` if all must be pooled."""
    keep = env.bincount()[env] >= min_rows(z.shape[1])
    present, codes = env[keep].unique(return_inverse=True)
    enough = len(present) >= min(4, max(2, len(env.unique()) // 2)) and keep.float().mean() >= MIN_POPULOUS
    if not enough and (env.bincount() > 1).sum() < 2:
        raise ValueError("Comparing labels needs at least two of them with two rows each. Add rows.")
    return (z[keep], codes) if enough else None
