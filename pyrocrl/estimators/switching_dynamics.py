"""Regimes, their graphs and latent states, from sequences."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import networkx as nx
import numpy as np
import pandas as pd
import torch
from sklearn.utils import TransformerTags
from torch import Tensor, nn

from pyrocrl.diagnostics import export
from pyrocrl.diagnostics.report import Report
from pyrocrl.docstrings import documented
from pyrocrl.dynamics import posterior
from pyrocrl.dynamics.durations import duration_law
from pyrocrl.dynamics.fit import SequenceFit
from pyrocrl.dynamics.forecast import Forecast, forecasts
from pyrocrl.dynamics.graphs import regime_graphs
from pyrocrl.dynamics.run import fit_sequences
from pyrocrl.dynamics.segments import each_step, segment_table, typical_segments, usage_table
from pyrocrl.dynamics.steps import Steps
from pyrocrl.dynamics.verdict import diagnose
from pyrocrl.estimators.estimator import Estimator, entry_points
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.fitting.description import description_tables
from pyrocrl.inference.importance import MIN_DRAWS
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.options import as_seed, check_choice, check_count, check_level
from pyrocrl.io.sequences import by_lengths
from pyrocrl.models.switching import SwitchingModel


@documented(CausalRepresentation, attributes_of=slice(0))
@entry_points
class SwitchingDynamics(Estimator):
    """Find the regimes that sequences switch between, and each regime's dynamics and graph.

    Assumes that the regimes follow a semi-Markov chain, that no two have the same dynamics, and that each adds noise
    of its own constant covariance. They are then identified up to order, and are numbered from the most used to the
    least. Where no such model explains the single steps, its likelihood is tempered so that regimes last. A
    latent state is identified only up to an affine map. Results for sequences are lists, with a row for each step.

    Parameters
    ----------
    num_regimes
        A number, or ``"auto"`` to choose by held-out likelihood.
    lags
        How many earlier steps drive a step. 0 gives a hidden Markov model. ``"auto"`` also chooses the noise's tails
        and the time scale, which a number leaves alone.
    dynamics
        ``"linear"``, ``"polynomial"`` or ``"neural"``.
    latent_dim
        ``None`` if the columns themselves follow the regimes, or the size of a hidden state that a decoder shows,
        which may be ``"auto"``.
    model
        A Pyro program of your own for one step, ``model(x, past)``. In a plate over steps it draws a Categorical site
        ``"regime"``, whose law the chain replaces, and observes ``"x"``. ``past`` is ``(steps, lags, columns)``.
    covariance
        The noise: ``"full"`` or ``"diagonal"`` in each regime, or one full covariance ``"shared"`` by all.
    expected_duration
        The steps that a visit to a regime should last, on average. The search charges for switches until it does.
    covariates
        The columns, by name or position, that may drive the dynamics and the switches, and are not modelled themselves.
    shrinkage
        How many steps' worth of the pooled data each regime borrows. ``"auto"`` learns that; 0 is maximum likelihood.
    degree
        The degree of polynomial dynamics, and of a polynomial decoder.
    num_restarts
        The number of starts for the regimes. They are ranked on all the data.
    batch_size
        The steps in a batch.
    decoder
        For a latent state: ``"mlp"``, ``"polynomial"``, ``"conv"`` for sequences of images, or a module.
    likelihood
        ``"normal"`` or ``"student_t"``. For a latent state also ``"bernoulli"``, or for counts ``"poisson"`` or
        ``"negative_binomial"``.
    init
        For a latent state: ``"geometric"`` solves for it before SVI, and ``"random"`` starts from random weights.

    Attributes
    ----------
    num_regimes_, num_regimes_evidence_
        The number of regimes and, under ``"auto"``, each number's held-out ``log_likelihood`` for a step, with its
        ``gain`` over the best smaller one and that gain's standard ``error``. For regimes that last, a forecast score.
    candidates_
        The laws of a step that were tried, from a Gaussian hidden Markov model on, with their held-out likelihoods.
    lags_, latent_dim_
        Those sizes, as given or chosen.
    loadings_, explained_variance_ratio_
        The columns' correlations with the latent state or, without one, with each regime's probability, and the
        share of their variance that each of those adds.
    regime_names_
        Any labels, which name the first regimes, and then ``"regime 3"`` and so on.
    segmenter_, time_scale_evidence_
        Where the regimes were made to last, ``model_`` with the tempered evidence that finds them, and the candidates.
    stability_
        For each regime, how well refits find it again, as a correlation.
    offsets_, gains_
        Where subjects differ, a row for each that fitting saw.
    model_, guide_
        The Pyro programs, called as ``model_(**estimator.prepare(sequences))``.
    history_
        The last stage of training, per step of a sequence.
    transition_matrix_, expected_durations_, duration_laws_, graphs_
        The chain of regimes, the mean and the law of the length of a visit to each, and each one's graph.
    switch_weights_
        With covariates, what a unit of each adds to the log-odds of being in each regime.
    sequence_, layout_
        The column that told the sequences apart in fitting, if one did, and all the columns that are no readings.
    n_features_in_, feature_names_in_, spec_
        The number of columns, their names if they had any, and all that was learned of the data's form and units.

    Examples
    --------
    >>> data = crl.datasets.make_switching(8, 50, num_regimes=2, random_state=0)
    >>> model = crl.SwitchingDynamics(2, dynamics="linear", progress=False, random_state=0).fit(data.X)
    >>> model.predict(data.X)[0].shape, model.transition_matrix_.shape
    ((50,), (2, 2))
    """

    _fitted: SequenceFit

    def __init__(
        self,
        num_regimes: int | str = "auto",
        lags: int | str = "auto",
        dynamics: str = "neural",
        latent_dim: int | str | None = None,
        *,
        model: Callable[..., Any] | None = None,
        covariance: str = "full",
        expected_duration: float | None = None,
        covariates: Any = None,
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

    def fit(
        self,
        sequences: Any,
        y: Any = None,
        *,
        sequence: Hashable | None = None,
        time: Hashable | None = None,
        domain: Any = None,
        labels: Any = None,
    ) -> Self:
        """Fit to sequences of any lengths. NaN marks a missing cell, step or whole frame.

        Parameters
        ----------
        sequences
            A list or dict of ``(steps, columns)`` arrays or DataFrames, one of them alone, or an array with sequences
            on its first axis. A video is ``(steps, height, width[, channels])``.
        y
            The lengths of the sequences in one array, as hmmlearn takes them. A value for each step is ignored.
        sequence
            The column of a long DataFrame that says which sequence each row belongs to. Rows must be in time order,
            and sequences count in order of first appearance. Later calls remember it, as they do the columns below.
        time
            The column of times or dates. Where it skips steps, those are missing.
        domain
            Each sequence's subject, as a column or a list. By default each sequence is a subject of its own.
            Subjects are calibrated only where that gains on held-out stretches.
        labels
            The regime of some steps, as a column or an array for each sequence, with NaN, None or -1 elsewhere.
        """
        options, columns = self._options(), {"sequence": sequence, "time": time, "domain": domain, "labels": labels}
        self._conclude(fit_sequences(type(self).__name__, options, by_lengths(sequences, y), **columns), options)
        return self

    def fit_transform(self, sequences: Any, y: Any = None, **columns: Any) -> list[Any]:
        """`fit`, and then `transform` the same sequences."""
        return self.fit(sequences, y, **columns).transform(by_lengths(sequences, y))

    def set_output(self, *, transform: str | None = None) -> Self:
        """With ``"pandas"``, `transform` returns a DataFrame for each sequence, indexed as that was or by its time."""
        if transform is not None:
            check_choice("transform", transform, ("default", "pandas"))
            self._sklearn_output_config = {"transform": transform}
        return self

    @property
    def transition_matrix_(self) -> np.ndarray:
        """The probability that the regime of a row is followed by the regime of a column."""
        return self._fitted.prior.chain()[0].detach().numpy()

    @property
    def expected_durations_(self) -> np.ndarray:
        """The mean number of steps in a visit to each regime."""
        leaving = (self.transition_matrix_ * (1 - np.eye(self._fitted.regimes.count))).sum(1)
        return np.divide(1, leaving, out=np.full_like(leaving, np.inf), where=leaving > 0)

    @property
    def duration_laws_(self) -> list[Any]:
        """For each regime, SciPy's frozen law of the number of steps in a visit."""
        return list(map(duration_law, self.expected_durations_, self._fitted.prior.stage_counts))

    @property
    def graphs_(self) -> list[nx.DiGraph]:
        """For each regime, which variables' pasts drive which variables, themselves included.

        Edges carry the ``lags`` at which they act and a ``strength`` without units. Under ``latent_dim`` the state is
        identified only affinely, and the edges with it: each graph then says so in ``graph.graph["caveat"]``.
        """
        return regime_graphs(self._fitted.regimes.strengths, self._fitted.state_names, bool(self._fitted.latent_dim))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the names of the variables that follow the regimes: the data's columns, or the latent state's."""
        self._check_input_features(input_features)
        return np.array(self._fitted.state_names, dtype=object)

    def predict(self, sequences: Any, *, sequence: Hashable | None = None) -> list[np.ndarray]:
        """Return each sequence's most probable path of regimes, the Viterbi path."""
        return each_step(self._fitted, sequences, sequence, lambda states: states.path(self._fitted.finder))[1]

    def segments(self, sequences: Any, *, sequence: Hashable | None = None) -> pd.DataFrame:
        """Tabulate each stay in one regime along the path of `predict`.

        The columns are ``sequence``, ``start``, ``end``, ``regime``, its ``name``, and its mean ``probability`` there.
        ``start`` and ``end`` count a sequence's rows, as a slice does. With a time column, ``start_time`` and
        ``end_time`` are those of the first and the last row.
        """
        return segment_table(self._fitted, sequences, sequence)

    def typical_segments(self, sequences: Any, count: int = 3, *, sequence: Hashable | None = None) -> pd.DataFrame:
        """Return up to ``count`` rows of `segments` for each regime, to look at or to play back.

        They are of at least median length. ``distance`` is how far their means and spreads are from those of the
        regime's median stay, in standard deviations of a column.
        """
        check_count("count", count)
        return typical_segments(self._fitted, sequences, sequence, count)

    def usage(
        self, sequences: Any, by: Any = None, *, sequence: Hashable | None = None, level: float = 0.9
    ) -> pd.DataFrame:
        """Tabulate each regime's ``stays``, ``share`` of the steps and mean ``duration`` in each ``group``.

        ``by`` gives each sequence's group, as a list or a dict, and is by default its subject. The columns that end in
        ``_low`` and ``_high`` are a bootstrap's interval, which needs two stays. They take the path of `predict` as
        known, and a stay that a sequence cuts short counts as it is.
        """
        check_level(level)
        return usage_table(self._fitted, sequences, sequence, by, level)

    def predict_proba(
        self, sequences: Any, *, sequence: Hashable | None = None, kind: str = "smoothed"
    ) -> list[np.ndarray]:
        """Return each step's regime probabilities, given its whole sequence or, if ``kind="filtered"``, only so far."""
        check_choice("kind", kind, ("smoothed", "filtered"))
        fit = self._fitted
        return each_step(
            fit, sequences, sequence, lambda states: getattr(states.posterior(fit.finder), kind), kind == "smoothed"
        )[1]

    def transform(self, sequences: Any, *, sequence: Hashable | None = None) -> list[Any]:
        """Return the posterior mean of the latent state. Without one, return the data with its gaps filled."""
        fit = self._fitted

        def values(states: Steps) -> Any:
            return states.values.double() if fit.latent_dim else fit.spec.scaling.restore(states.as_read(states.values))

        index, parts = each_step(fit, sequences, sequence, values)
        if not self._gives_frames():
            return parts
        return [pd.DataFrame(part, rows, fit.state_names) for part, rows in zip(parts, index.values(), strict=True)]

    def inverse_transform(self, Z: Any) -> Any:
        """Return the noise-free observations for states ``Z``, one sequence or a list, in the data's units."""
        if isinstance(Z, list | tuple) or np.ndim(Z) == 3:
            return [self.inverse_transform(np.asarray(part)) for part in Z]
        fit = self._fitted
        if (values := as_matrix(Z, "Z", fit.state_names)).shape[1] != fit.plan.dim:
            raise ValueError(f"Z has {values.shape[1]} columns, but the state has {fit.plan.dim}. Pass one for each.")
        return fit.spec.scaling.restore(fit.coder.decode(as_tensor(values))) if fit.latent_dim else values

    def log_likelihood(self, sequences: Any, *, sequence: Hashable | None = None) -> float:
        """Return the total log-likelihood, in the data's units, given each sequence's first ``lags`` steps.

        Under ``latent_dim`` it is the ELBO, a lower bound, and covers those steps too.
        """
        return self._fitted.likelihood(self._fitted.load(sequences, sequence))[0]

    def score(self, sequences: Any, y: Any = None, *, sequence: Hashable | None = None) -> float:
        """Return `log_likelihood` divided by the number of steps that it covers. Higher is better."""
        total, count = self._fitted.likelihood(self._fitted.load(by_lengths(sequences, y), sequence))
        return total / max(1, count)

    def forecast(
        self,
        sequences: Any,
        steps: int = 1,
        *,
        sequence: Hashable | None = None,
        level: float = 0.9,
        num_samples: int = 1000,
        covariates: Any = None,
        random_state: int | None = 0,
    ) -> list[Forecast]:
        """Simulate each sequence onwards. The interval holds ``level`` of the draws.

        Each draw has its own transition matrix from the posterior. The dynamics within a regime are as fitted.
        ``covariates`` are those of the coming steps, in one table or one for each sequence. By default the last stay.
        """
        check_count("steps", steps)
        check_count("num_samples", num_samples, minimum=2)
        check_level(level)
        with isolated(as_seed(random_state)):
            states = self._fitted.states(self._fitted.load(sequences, sequence, only_past=True))
            return forecasts(self._fitted, states, steps, level, num_samples, covariates)

    def sample(self, n: int, *, return_regimes: bool = False, random_state: int | None = None) -> Any:
        """Draw one new sequence of ``n`` steps, and its regimes too if asked."""
        self._check_draws("n", n)
        with isolated(as_seed(random_state)):
            paths = self._fitted.prior.draw(1, n)
            observations = self._fitted.emit(paths.states[0])
        return (observations, paths.regimes[0].numpy()) if return_regimes else observations

    def prepare(self, sequences: Any, *, sequence: Hashable | None = None) -> dict[str, Tensor]:
        """Return the keyword arguments for ``model_`` and ``guide_``. Shorter sequences end in unobserved steps."""
        fit, data = self._fitted, self._fitted.load(sequences, sequence)
        parts = torch.arange(len(data.observed)).split(data.lengths.tolist())
        index = nn.utils.rnn.pad_sequence(list(parts), batch_first=True, padding_value=-1)
        batch = fit.windows(data, fit.codes(data), index).having(code=None).read()
        return {**batch, "observed": batch["observed"] & (index >= 0)[..., None]}

    def to_arviz(
        self,
        sequences: Any,
        *,
        sequence: Hashable | None = None,
        method: str = "laplace",
        num_draws: int | None = None,
        random_state: int | None = 0,
    ) -> Any:
        """As for the other estimators, with whole paths of regimes in ``posterior["regime"]``.

        The parameters are the ``transition`` matrix and each regime's mean ``duration``. A step's log-likelihood is
        given the steps before it.
        Without a latent state ``z`` holds those paths as indicators, and the posterior predictive is one step ahead
        from the real past. The prior is a new sequence, of up to 500 steps.
        """
        with isolated(as_seed(random_state)):
            found = posterior.step_groups(self._fitted, self._fitted.load(sequences, sequence), method, num_draws)
        return export.container(*found)

    def pointwise(
        self, sequences: Any, *, sequence: Hashable | None = None, num_draws: int = 500, random_state: int | None = 0
    ) -> pd.DataFrame:
        """Tabulate the ``log_likelihood`` of each step that has a past, given that past, in the data's units.

        Without a latent state it is exact, and ``pareto_k`` is NaN. With one, the step's state is importance-sampled
        and the earlier states are held at their posterior means.
        """
        self._check_draws("num_draws", num_draws, MIN_DRAWS)
        fit, data = self._fitted, self._fitted.load(sequences, sequence)
        with isolated(as_seed(random_state)):
            return posterior.pointwise(fit, data, fit.states(data), None, num_draws)

    def top_columns(self, sequences: Any, top: int = 10, *, sequence: Hashable | None = None) -> pd.DataFrame:
        """Tabulate the columns that each latent variable moves most or, if none, in which each regime stands out."""
        check_count("top", top)
        with isolated():
            return posterior.top_columns(self._fitted, self._states(sequences, sequence), top)

    def diagnose(self, sequences: Any, *, sequence: Hashable | None = None) -> Report:
        """Test that the regimes are used, distinct and Markov. The report's ``factors`` lists regimes, then any state.

        The level is ``"factors"`` if the regimes are identified, or ``"affine"`` if they and a latent state are.
        """
        return diagnose(self._fitted, self._fitted.load(sequences, sequence))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.one_d_array = tags.input_tags.three_d_array = tags.input_tags.dict = True
        tags.transformer_tags = TransformerTags(preserves_dtype=[])
        return tags

    def _states(self, sequences: Any, sequence: Hashable | None) -> Steps:
        return self._fitted.states(self._fitted.load(sequences, sequence))

    def _from_state(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> SequenceFit:
        return SequenceFit.from_state(state, options)

    def _attributes(self) -> dict[str, Any]:
        fit = self._fitted
        found, switch_weights = fit.regimes, None
        stability = None
        if found.agreement is not None:
            stability = pd.Series(
                found.agreement.clamp(0, 1), pd.Index(fit.regime_names, name="regime"), name="stability"
            )
        if fit.layout.units is not None:
            weights = fit.prior.switch_weight.detach().numpy() / fit.layout.units[1][:, None]
            switch_weights = pd.DataFrame(
                weights - weights.mean(1, keepdims=True), fit.layout.covariates, fit.regime_names
            )
        return {
            **self._common_attributes(fit),
            **description_tables(
                fit.spec, fit.record.description, fit.state_names if fit.latent_dim else fit.regime_names
            ),
            "num_regimes_": found.count,
            "num_regimes_evidence_": found.evidence,
            "regime_names_": fit.regime_labels,
            "lags_": fit.plan.lags,
            "latent_dim_": fit.latent_dim,
            "candidates_": found.candidates,
            "segmenter_": fit.segmenter and SwitchingModel(fit.finder),
            "stability_": stability,
            "time_scale_evidence_": found.time_scales,
            "offsets_": found.offsets,
            "gains_": found.gains,
            "switch_weights_": switch_weights,
            "sequence_": fit.layout.sequence,
            "layout_": fit.layout,
        }
