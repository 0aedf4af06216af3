"""Regimes, their graphs and latent states, from sequences."""

import os
from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.dynamics.fitting import WINDOW, fit_regimes, per_step
from pyrocrl.dynamics.flows import fit_flow
from pyrocrl.dynamics.graphs import edge_strengths
from pyrocrl.dynamics.selection import choose_num_regimes
from pyrocrl.dynamics.steps import Steps, split_windows
from pyrocrl.estimators import fitting
from pyrocrl.estimators.options import check_switching_data, check_switching_options
from pyrocrl.estimators.regime_diagnosis import RegimeDiagnosis
from pyrocrl.estimators.sequence_base import Loaded
from pyrocrl.estimators.session import Outcome, conduct
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.encoders import Flow
from pyrocrl.inference.training import Run, Schedule, train
from pyrocrl.io.arrays import listing
from pyrocrl.io.sequences import check_columns, read_sequences


class SwitchingDynamics(RegimeDiagnosis):
    """Find the regimes that sequences switch between, and each regime's dynamics and graph.

    Assumes that the regimes follow a Markov chain, that no two have the same dynamics, and that each adds normal noise
    of its own constant covariance. They are then identified up to order, and are numbered from the most used to the
    least. A latent state is identified only up to an affine map.

    Parameters
    ----------
    num_regimes
        A number, or ``"auto"`` to choose by held-out likelihood.
    lags
        How many earlier steps drive a step. 0 gives a hidden Markov model.
    dynamics
        ``"linear"``, ``"polynomial"`` or ``"neural"``.
    latent_dim
        ``None`` if the columns themselves follow the regimes, or the size of a hidden state that a decoder shows.
    covariance
        The noise: ``"full"`` or ``"diagonal"`` in each regime, or one full covariance ``"shared"`` by all.
    expected_duration
        The steps that a visit to a regime should last, on average. Switching is charged for until visits are that long.
    shrinkage
        How many steps' worth of the pooled data each regime borrows. ``"auto"`` learns that; 0 is maximum likelihood.
    degree
        The degree of polynomial dynamics, and of a polynomial decoder.
    num_restarts
        The number of starts for the regimes. They are ranked on all the data.
    batch_size
        The steps in a batch.
    decoder, encoder, likelihood, init
        As in `LatentEstimator`, for a latent state. ``"conv"`` reads sequences of images.
    max_steps, device, n_jobs, checkpoint, progress, random_state
        As in `LatentEstimator`.

    Attributes
    ----------
    num_regimes_, num_regimes_evidence_
        The number of regimes and, under ``"auto"``, each number's held-out ``log_likelihood`` for a step, with its
        ``gain`` over the best smaller one and that gain's standard ``error``.
    model_, guide_
        The Pyro programs, called as ``model_(**estimator.prepare(sequences))``.
    history_
        The last stage of training, per step of a sequence.
    """

    num_regimes: int | str
    init: str
    max_steps: int
    batch_size: int | None
    random_state: int | None

    def __init__(
        self,
        num_regimes: int | str = "auto",
        lags: int = 1,
        dynamics: str = "neural",
        latent_dim: int | None = None,
        *,
        covariance: str = "full",
        expected_duration: float | None = None,
        shrinkage: float | str = "auto",
        decoder: str | nn.Module = "mlp",
        encoder: nn.Module | None = None,
        degree: int = 2,
        likelihood: str = "normal",
        init: str = "geometric",
        num_restarts: int = 4,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    def fit(self, sequences: Any, y: Any = None, *, sequence: Hashable | None = None) -> Self:
        """Fit to sequences of any lengths. NaN marks a missing cell, step or whole frame. ``y`` is ignored.

        Parameters
        ----------
        sequences
            A list or dict of ``(steps, columns)`` arrays or DataFrames, one of them alone, or an array with sequences
            on its first axis. A video is ``(steps, height, width[, channels])``.
        sequence
            The column of a long DataFrame that says which sequence each row belongs to. Rows must be in time order,
            and sequences count in order of first appearance. Later calls remember it.
        """
        draft = self._draft()
        check_switching_options(draft._fitted_options)
        given = read_sequences(sequences, sequence, draft._fitted_options["lags"])
        check_columns(given)
        draft._sequence = sequence
        draft._learn_units(given.values, given.columns)
        data = draft._standardize(given)
        check_switching_data(draft._fitted_options, given.values.shape[1:], data.observed, data.lengths)
        draft._fingerprint = Rows(x=data.x).fingerprint()
        conduct(self, draft._fingerprint, partial(draft._fit, data), stacklevel=3)
        return self

    def _fit(self, data: Loaded) -> Outcome:
        self._make_parts()
        interrupted = bool(self.latent_dim) and self._fit_coder(data)
        plan, states = (
            replace(self._plan, max_steps=0) if interrupted else self._plan,
            self._fill(self._raw_states(data), data),
        )
        if self.num_regimes == "auto":
            self.num_regimes_, self.num_regimes_evidence_ = choose_num_regimes(states, plan)
        else:
            self.num_regimes_ = int(self.num_regimes)
        prior, run = fit_regimes(states, self.num_regimes_, plan)
        self._assemble(prior)
        if interrupted:
            run.status = "interrupted"
        elif self.latent_dim and run.status != "interrupted":
            run = self._train_jointly(data, states)
        history = pd.DataFrame(run.history)
        self.history_ = history.assign(restart=0, kept=history.index == history["loss"].idxmin())
        findings = self._describe(self._states(data), run)
        return Outcome(self, run.status, findings)

    def _fill(self, values: Tensor, data: Loaded) -> Steps:
        self._fillers["states"].start_from(values, data.lengths)
        return self._fillers["states"](values, data.lengths)

    def _fit_coder(self, data: Loaded) -> bool:
        """Return whether the user interrupted it."""
        if "columns" in self._fillers:
            self._fillers["columns"].start_from(data.x, data.lengths)
        x, present = self._encoder_input(data), data.observed.any(1)
        rows, coder = Rows(x=x if present.all() else x[present]), self._coder
        fitting.check_networks(coder, rows.x)
        coder.fit_flow = partial(self._straighten, data)
        self._coder, status, _ = fitting.best_fit(coder, rows)
        del self._coder.fit_flow
        return status == "interrupted"

    def _straighten(self, data: Loaded, flow: Flow, codes: Tensor) -> None:
        values = torch.full((len(data.observed), codes.shape[1]), torch.nan).index_put((data.observed.any(1),), codes)
        steps, plan = self._fill(values, data), self._plan
        prior, run = fit_regimes(
            steps, 5 if self.num_regimes == "auto" else int(self.num_regimes), replace(plan, max_steps=0)
        )
        run.raise_if_interrupted()
        fit_flow(flow, prior, steps, plan.max_steps, plan.progress)

    def _train_jointly(self, data: Loaded, states: Steps) -> Run:
        """SVI on windows. The encoder of single steps is held, or reconstruction would bend the state again."""
        plan, model, frames = self._plan, self.model_, bool(self._scaling.image_shape)
        index = split_windows(data.lengths, 8 if frames else WINDOW, plan.lags, 0.1, 400 if frames else 4000)
        size, title = index[0].shape[1], type(self).__name__ if plan.progress else None
        decoder_rate = 3e-4 if frames else 1e-3 * float(model.likelihood.scale.detach().median().clamp(max=1))
        others = nn.ModuleList([model.prior, model.likelihood, self.guide_.context, self.guide_.each_step.spread])
        rates = [
            (list(model.decoder.parameters()), decoder_rate),
            (list(others.parameters()), 1e-3 if frames else 3e-3),
        ]
        tolerance = size * (0.01 + 2e-3 * self.n_features_in_)
        batch_size = max(2, self._coder._rows_per_step // size)
        schedule = Schedule(self.max_steps, batch_size, check_every=50, patience=1, tolerance=tolerance)
        training, held = (self._windows(data, states, part) for part in index)
        run = train(self._objective(), rates, training, held, schedule, title, device=plan.device)
        if not run.history:
            raise KeyboardInterrupt
        return per_step(run, size)

    def _describe(self, states: Steps, run: Run) -> list[str]:
        """Order the regimes by use and find their graphs. Return what the user should be warned of."""
        weights = states.posterior(self._prior).smoothed
        use, order = weights.sum(0).sort(descending=True, stable=True)
        self._prior.reorder(order)
        describe = partial(edge_strengths, self._prior.transitions, states, weights[:, order])
        try:
            self._strengths = describe(0 if run.status == "interrupted" else self.max_steps).numpy()
        except KeyboardInterrupt:
            self._strengths, run.status = describe(0).numpy(), "interrupted"
        unused = (use < 2).nonzero().flatten().tolist()
        message = (
            f"Regimes {listing(unused)} hold almost no steps. Lower num_regimes or, if they fit a glitch in the data, "
            "mark those cells as NaN."
        )
        return [message] if unused else self._findings(states)
