"""Directions that are stable but for what uncalibrated sensors could explain.

The share of an offset that lies in the factors' span looks like a shift of the factors, and a gain common to all
columns like a change in their scale. The prior of the sensors says how large each can be.
"""

import torch
from torch import Tensor

from pyrocrl.geometry.linear import group_moments, inverse_root
from pyrocrl.signatures.domains.stable import chance_change, covariance_changes

# These codes are rough, and the signature repeats the test strictly on the final ones.
_LENIENCE = 3


def steady_directions(codes: Tensor, env: Tensor, shifts: Tensor, scale_variance: float, least: int = 0) -> Tensor:
    """Return columns that are white within domains, allowing ``shifts``, a covariance, in each domain's mean.

    ``scale_variance`` is that of the log of a domain's scale. At ``least`` so many directions have their means tested.
    """
    counts, means, covariances = group_moments(codes, env)
    dim, shares = codes.shape[1], (counts / counts.sum()).double()
    whitener = inverse_root(torch.tensordot(shares, covariances, 1))
    values, axes = torch.linalg.eigh(covariance_changes(whitener @ covariances @ whitener, counts))
    count = max(min(least, dim), int((values <= _LENIENCE * chance_change(counts, dim) + 12 * scale_variance).sum()))
    if not count:
        return whitener[:, :0]
    block = whitener @ axes[:, :count]
    means = (means - shares @ means) @ block
    allowed = inverse_root(block.T @ shifts @ block + len(counts) / len(codes) * torch.eye(count))
    values, axes = torch.linalg.eigh(allowed @ (means.T * shares @ means) @ allowed)
    bound = (1 + (count**0.5 + 3) / (len(counts) - 1) ** 0.5) ** 2
    return block @ torch.linalg.qr(allowed @ axes[:, values <= bound]).Q
