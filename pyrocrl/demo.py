"""The demo: correlated factors, recovered beside the usual methods."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pyro.distributions as dist
import torch
from sklearn.decomposition import PCA, FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrocrl import metrics, plots
from pyrocrl.datasets import make_factors
from pyrocrl.estimators import IndependentSupport
from pyrocrl.inference import AmortizedGuide, Encoder, PenalizedELBO, Rows, Schedule, train
from pyrocrl.inference.isolation import isolated, one_thread
from pyrocrl.io.scaling import Scaling
from pyrocrl.models import Frame, LatentModel, MLPDecoder, NormalLikelihood

_LATENT_DIM = 4


@one_thread()
def run_demo(folder: Path, num_rows: int = 10_000, vae_steps: int = 1500) -> None:
    """Print each method's MCC on held-out rows, and save a picture in ``folder``."""
    folder.mkdir(parents=True, exist_ok=True)
    progress = sys.stderr.isatty()
    data, test = make_factors(num_rows + 3000, _LATENT_DIM, noise=0.05, random_state=0).split(3000)
    print(f"{_LATENT_DIM} correlated factors, mixed by a quadratic into {data.X.shape[1]} noisy columns.")
    print("MCC with the true factors on held-out rows (1 is perfect):", flush=True)
    scaling = Scaling.of(data.X)
    x, x_test = scaling.standardize(data.X), scaling.standardize(test.X)
    ours = IndependentSupport(_LATENT_DIM, progress=progress, random_state=0)
    methods = {
        "PCA": lambda: PCA(_LATENT_DIM, random_state=0).fit(x.numpy()).transform(x_test.numpy()),
        "FastICA": lambda: _fast_ica(x).transform(x_test.numpy()),
        "plain VAE": lambda: _plain_vae(x, vae_steps, progress).mean(x_test).detach().numpy(),
        "pyrocrl": lambda: ours.fit(data.X).transform(test.X),
    }
    estimates = {}
    for name, method in methods.items():
        estimates[name] = method()
        print(f"  {name:<10} {metrics.mcc(test.Z, estimates[name]):.3f}", flush=True)
    _draw(test.Z, {"Before: plain VAE": estimates["plain VAE"], "After: pyrocrl": estimates["pyrocrl"]}, folder)


def _fast_ica(x: Tensor) -> FastICA:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # there are no independent components to converge to
        return FastICA(_LATENT_DIM, random_state=0).fit(x.numpy())


class _StandardPrior(nn.Module):
    def forward(self, env: Tensor | None = None) -> Distribution:
        return dist.Normal(torch.zeros(_LATENT_DIM), 1.0).to_event(1)


def _plain_vae(x: Tensor, steps: int, progress: bool) -> AmortizedGuide:
    with isolated():
        width, frame = x.shape[1], Frame(_LATENT_DIM).requires_grad_(False)
        model = LatentModel(_StandardPrior(), frame, MLPDecoder(_LATENT_DIM, width), NormalLikelihood(width))
        guide = AmortizedGuide(Encoder(width, _LATENT_DIM), frame)
        objective, rows = PenalizedELBO(model, guide), Rows(x=x)
        held, rates = rows.hold_out(), [(list(objective.parameters()), 5e-3)]
        schedule = Schedule(steps, batch_size=256, check_every=100)
        run = train(objective, rates, rows[~held], rows[held], schedule, "plain VAE" if progress else None)
    run.raise_if_interrupted()
    return guide


def _draw(true: np.ndarray, estimates: dict[str, np.ndarray], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.6), layout="constrained")
    first, *others = figure.subplots(1, 1 + len(estimates))
    plots.support_pairs(true, ax=first).set_title("True factors")
    for ax, (title, Z) in zip(others, estimates.items(), strict=True):
        matching = metrics.match_factors(true, Z)
        aligned = Z[:, matching.estimated] * np.sign(matching.correlations)
        plots.support_pairs(aligned, ax=ax).set_title(f"{title} (MCC {metrics.mcc(true, Z):.3f})")
    figure.savefig(folder / "demo.png", dpi=100)
    print(f"Saved {folder / 'demo.png'}")
