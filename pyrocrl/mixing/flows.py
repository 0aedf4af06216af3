"""Make codes affine in the factors, when they are a smooth and invertible but nonlinear image of them.

A flow is fitted by maximum likelihood, with the factors normal in each environment or pair. The normals are profiled
out, which leaves an entropy to minimise. SVI has a like optimum, but would need encoder and decoder to bend together.
"""

from collections.abc import Callable

from torch import Tensor, nn

from pyrocrl.geometry.linear import covariance, group_moments
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows

# A pinned or shared direction counts as having this share of its pooled variance, or its density would be unbounded.
_FLOOR = 0.003
_MAX_STEPS = 4000

Entropy = Callable[..., Tensor]


def labelled_entropy(z: Tensor, env: Tensor, independent: bool = False) -> Tensor:
    """The entropy of a row, up to a constant, if each environment is normal. ``independent`` makes them diagonal."""
    counts, _, covariances = group_moments(z, env.unique(return_inverse=True)[1])
    covariances = covariances + _FLOOR * covariance(z)
    volumes = covariances.diagonal(dim1=1, dim2=2).log().sum(1) if independent else covariances.logdet()
    return (counts * volumes).sum() / (2 * len(z))


def paired_entropy(z: Tensor) -> Tensor:
    """The entropy of a view, up to a constant, if the pairs ``(rows, 2, dim)`` are jointly normal."""
    both = covariance(z.sum(1))
    return (both.logdet() + (covariance(z[:, 0] - z[:, 1]) + _FLOOR * both).logdet()) / 4


class _FlowLoss(nn.Module):
    def __init__(self, flow: Flow, entropy: Entropy) -> None:
        super().__init__()
        self.flow, self.entropy = flow, entropy

    def forward(self, x: Tensor, **labels: Tensor) -> dict[str, Tensor]:
        z, log_volume = self.flow(x)
        return {"loss": self.entropy(z, **labels) - log_volume.mean()}


def fit_flow(flow: Flow, codes: Rows, entropy: Entropy) -> None:
    """Train ``flow`` on rows whose ``x`` holds white codes."""
    held = codes.hold_out(0.15)
    schedule = Schedule(_MAX_STEPS, batch_size=768, check_every=100, patience=3, tolerance=0.005)
    rates = [(list(flow.parameters()), 2e-2)]
    train(_FlowLoss(flow, entropy), rates, codes[~held], codes[held], schedule).raise_if_interrupted()
