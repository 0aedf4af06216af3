"""The scikit-learn face of a fit to rows."""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.metaestimators import available_if
from torch import Tensor, nn

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.diagnostics.report import Report
from pyrocrl.estimators.estimator import Estimator, entry_point, entry_points
from pyrocrl.fitting import answers
from pyrocrl.fitting.description import description_tables, readings
from pyrocrl.fitting.design import sensor_tables
from pyrocrl.fitting.export import to_arviz
from pyrocrl.fitting.representation import Representation
from pyrocrl.fitting.session import check_options
from pyrocrl.fitting.study import fit_representation
from pyrocrl.fitting.verdict import diagnose
from pyrocrl.inference.importance import MIN_DRAWS
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.laplace import NO_SAMPLE
from pyrocrl.io.arrays import as_matrix, as_tensor
from pyrocrl.io.options import as_seed, check_count, check_level
from pyrocrl.io.side import DOSE_WITHOUT_ENV
from pyrocrl.programs import queries as own
from pyrocrl.programs.export import to_arviz as export_program
from pyrocrl.programs.representation import ProgramRepresentation, fit_program, needs_program
from pyrocrl.programs.verdict import diagnose as diagnose_program
from pyrocrl.responses import tables
from pyrocrl.responses.annotate import annotate
from pyrocrl.responses.tables import Interval
from pyrocrl.signatures import Interventions, Signature
from pyrocrl.signatures.interventions import effects, queries
from pyrocrl.signatures.interventions.effects import Effect

_CAUSAL_ATTRIBUTES = (
    "graph_",
    "targets_",
    "kinds_",
    "values_",
    "blocks_",
    "scm_",
    "efficacy_",
    "experiments_",
    "target_probabilities_",
)
_POSTERIOR_TABLES = ("edges_", "shifts_")
_RESPONSE_TABLES = ("response_evidence_", "hits_", "similarity_")


@entry_points
@dataclass(eq=False, repr=False)
class CausalRepresentation(TransformerMixin, Estimator):
    """Find the factors behind rows, from any signatures, under the built-in Pyro model or one of your own.

    Parameters
    ----------
    signatures
        A list of kinds of evidence, from `pyrocrl.signatures` or of your own. Where two disagree, the earlier holds.
        Their fitted attributes, such as ``graph_`` or ``stable_dim_``, appear on the estimator.
    latent_dim
        The number of factors of interest. ``"auto"`` takes the fewest that explain the rows down to their noise or,
        among nuisance, those for which there is evidence.
    nuisance_dim
        Further latent directions, which are modelled but not returned. The factors are then sought among them, however
        faint. ``"auto"`` adds them where a table holds more than a polynomial of the factors spans.
    model
        A function or torch module of ``(x, env=None, **data)``, where ``x`` is a standardised batch. Inside a plate
        over its rows it samples the factors, and observes ``"x"``. Sites outside that plate are global latents, and
        get posteriors. The signatures find its factors or, with ``signatures=[]``, its own prior and factor statements.
    factors
        The sites of ``model`` that are the factors. By default ``["z"]``.
    guide
        A module with the same arguments, for ``model``. The built-in guide serves the sites that it lacks.
    decoder
        ``"polynomial"``, ``"mlp"``, ``"conv"`` for images, or a module from ``(rows, latent_dim)`` to standardised
        ``(rows, columns)`` or ``(rows, channels, height, width)``. ``"auto"`` gives images ``"conv"``, and tables
        the polynomial unless they have no labels and lie near a curved surface that it misses.
    encoder
        A module from standardised rows, or from ``(rows, channels, height, width)`` images between 0 and 1, to any
        number of features, such as a pretrained backbone. The guide puts its own head on them. It is copied, and
        parameters that do not require gradients stay frozen.
    degree
        The degree of the polynomial, in the decoder and in the warm start, or ``"auto"`` to choose from 1 to 3.
    likelihood
        ``"normal"`` or ``"student_t"``, with a learned scale for each column (one for all pixels), ``"bernoulli"``,
        or for raw counts ``"poisson"`` or ``"negative_binomial"``.
    covariates
        The name, or names, of nuisance columns such as batch, in the DataFrame or in an AnnData's ``obs``. Each adds
        an effect of its own to the decoder's output.
    size_factors
        For counts, the name of such a column that multiplies each row's rates. By default the row's total sets them.
    penalty_weight
        The weight of the penalties beside the ELBO of one row. 0 turns them off, and ``None`` leaves each signature
        its own.
    outliers
        ``"auto"`` sets lone rows aside that lie far from all others, and ``"keep"`` fits every row.
    init
        ``"geometric"`` solves for the factors before SVI. ``"affine"`` solves only up to an affine map and starts from
        a random rotation. ``"random"`` starts from random weights.
    num_restarts
        The number of independent fits. The one with the best held-out loss is kept.
    max_steps
        The most SVI steps in a fit, which stops earlier once the held-out loss is flat. 0 keeps the warm start.
    batch_size
        The rows in a step, by default 64 images or several hundred vectors.
    device
        Where SVI runs.
    n_jobs
        The number of joblib workers for the restarts.
    checkpoint
        A folder in which training keeps its state. Repeating a fit that was killed resumes it.
    progress
        Whether to show a bar.
    random_state
        The seed. It repeats a fit on the same machine and thread count.

    Attributes
    ----------
    model_, guide_
        The Pyro programs. They work in standardised units: call them as ``model_(**estimator.prepare(X))``.
    latent_dim_, nuisance_dim_, degree_, size_evidence_
        The sizes in use and, if one was ``"auto"``, the candidates that were weighed.
    decoder_
        The decoder in use, which is never ``"auto"``.
    environments_, domains_
        The labels in ``env`` and ``domain``, where the model reads them. It takes a row's position in these lists.
    measured_
        For each measured factor, its ``rows``, cross-validated ``correlation`` and ``noise``.
    gains_, offsets_
        Only if the domains' sensors were found to differ: a domain reads a column as ``gain * value + offset``.
    loadings_
        Factors by columns: the correlation of each factor with each column, or with the logs of normalised counts.
    explained_variance_ratio_
        The share of the standardised columns' variance that each factor explains beyond those before it.
    stability_
        Each factor's correlation with itself, as refits on other blocks of rows find it again.
    restart_agreement_
        With several restarts, how well each of the others found each factor.
    history_
        Held-out ``loss``, ``elbo`` and each weighted penalty, by ``restart`` and ``step``. ``kept`` marks the row whose
        weights the estimator holds.
    outliers_, outlier_columns_
        Positions of the training rows that were set aside as gross outliers, and the column furthest out in each.
    n_features_in_, feature_names_in_, spec_
        The number of columns, their names if they had any, and all that was learned of the data's form and units.

    Examples
    --------
    >>> data = crl.datasets.make_factors(1000, 2, num_columns=10, noise=0.05, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.Support()], progress=False, random_state=0).fit(data.X)
    >>> model.transform(data.X).shape, model.diagnose(data.X).level
    ((1000, 2), 'factors')
    """

    # A pipeline's labels are for `fit`. Only a model of the user's reads them in `transform`.
    __metadata_request__transform = {"env": UNUSED}

    signatures: Sequence[Signature]
    latent_dim: int | str = "auto"
    _: KW_ONLY
    model: Callable[..., Any] | None = None
    factors: Sequence[str] | None = None
    guide: nn.Module | None = None
    nuisance_dim: int | str = "auto"
    decoder: str | nn.Module = "auto"
    encoder: nn.Module | None = None
    degree: int | str = "auto"
    likelihood: str = "normal"
    covariates: Hashable | Sequence[Hashable] | None = None
    size_factors: Hashable | None = None
    penalty_weight: float | None = None
    outliers: str = "auto"
    init: str = "geometric"
    num_restarts: int = 1
    max_steps: int = 3000
    batch_size: int | None = None
    device: str = "cpu"
    n_jobs: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    progress: bool = True
    random_state: int | None = None

    def fit(
        self,
        X: Any,
        env: Any = None,
        *,
        domain: Any = None,
        X_other: Any = None,
        measured: Any = None,
        data: Any = None,
        dose: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit to rows ``X``, of shape ``(rows, columns)`` or images.

        Parameters
        ----------
        env, domain
            Each row's experiment, and its site or batch: labels of any hashable type, or the name of a column of a
            DataFrame or of an AnnData's ``obs``.
        X_other
            The other view of each row, or its state afterwards.
        measured
            A DataFrame or dict with a column for each factor that was measured on some rows, and NaN in the others, or
            the names of such columns of ``X``. It gives those factors their names, signs and units.
        data
            For a model of your own, a dict of arrays with an entry for each row, or of columns' names.
        dose
            Under `Interventions`, how much of its experiment each row got, or the name of such a column. 0 is
            untreated and NaN the full effect. Each experiment may have its own unit.
        groups
            A label that rows share if they are not independent, such as their well, animal or specimen, or the name of
            such a column. Without it, the dependence between neighbouring rows is measured.
        """
        options = self._options()
        side = {"domain": domain, "X_other": X_other, "measured": measured, "data": data}
        side |= {"dose": dose, "groups": groups}
        check_options(options)
        signatures = self._signatures(options)
        if options.get("factors") is not None and (options["model"] is None or options["guide"] is not None):
            raise ValueError("factors names sites of model=, with no guide=. For a guide of your own, use from_pyro.")
        fit = fit_program if needs_program(signatures, options, env) else fit_representation
        self._conclude(fit(type(self).__name__, signatures, options, X, env, **side), options)
        return self

    def fit_transform(self, X: Any, env: Any = None, **side: Any) -> Any:
        """Fit, with the keywords of `fit`, then return the factors of the same rows."""
        given = {name: side[name] for name in {"data", "domain"} & {*side}}
        return self.fit(X, env, **side).transform(X, env if self._is_program() else None, **given)

    def transform(self, X: Any, env: Any = None, *, data: Any = None, domain: Any = None) -> Any:
        """Return the posterior mean of each row's factors, shape ``(rows, latent_dim)``.

        Only a model or guide of your own can need ``env`` or ``data``. Where batches have sensors, ``domain`` names
        each row's batch, which may be new. Without it, or the column that `fit` read, its cells give it away.
        """
        examined = self._fitted.examine(X, env if self._is_program() else None, data=data, domain=domain)
        factors = self._fitted.fit.transform(examined.rows).double().numpy()
        # scikit-learn would take the rows' names only from a DataFrame.
        return pd.DataFrame(factors, examined.names, self.get_feature_names_out()) if self._gives_frames() else factors

    def readings(self, X: Any, level: float = 0.9, *, domain: Any = None) -> pd.DataFrame:
        """Tabulate what each quantity in ``measured`` would read in rows ``X``, with a prediction interval.

        The columns are its name, and that with ``_low`` and ``_high``. ``outside`` marks the rows that are unlike any
        that `fit` was shown, or that read beyond the measured values: their intervals cannot be trusted.
        """
        check_level(level)
        return readings(self._fitted, self._fitted.examine(X, domain=domain), level)

    def inverse_transform(self, Z: Any) -> np.ndarray:
        """Return the noise-free observations for factors ``Z``, in the units of the training data."""
        fit, names = self._fitted.fit, self._fitted.names
        values = as_matrix(Z, "Z", names)
        if values.shape[1] != len(names):
            raise ValueError(f"Z has {values.shape[1]} columns, but there are {len(names)} factors. Pass one for each.")
        return fit.spec.scaling.restore(fit.decode(as_tensor(values)))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the factors' names: any that a signature gave, and ``z0, z1, ...`` for the rest."""
        self._check_input_features(input_features)
        return np.array(self._fitted.names, dtype=object)

    def prepare(self, X: Any, env: Any = None, **side: Any) -> dict[str, Tensor]:
        """Return the keyword arguments with which ``model_`` and ``guide_`` see these rows. ``side`` is as in `fit`."""
        return self._fitted.examine(X, env, **side).rows.read()

    def score(self, X: Any, env: Any = None, **side: Any) -> float:
        """Return the mean ELBO of a row, in the data's units and without penalties. Higher is better.

        Without ``env``, rows are scored under the law that `sample` draws from. ``side`` is as in `fit`.
        """
        return self._fitted.fit.score(self._fitted.examine(X, env, **side).rows)

    def sample(
        self,
        n: int,
        do: Mapping[str, float] | None = None,
        *,
        env: Any = None,
        dose: Any = None,
        random_state: int | None = None,
    ) -> np.ndarray:
        """Draw ``n`` new observations from the model, with the factors named in ``do`` held at the given values.

        Under `Interventions`, ``env`` applies an experiment, or a list of them that need never have been seen together.
        ``dose`` is one number, one for each of those, or label -> number. By default each has its full effect.
        """
        self._check_draws("n", n)
        held = self._fitted.held_factors(do)
        if env is None and dose is not None:
            raise ValueError(DOSE_WITHOUT_ENV)
        if self._is_program():
            with isolated(as_seed(random_state)), torch.no_grad():
                rows = self._fitted.labelled(self._fitted.fit.blank(n), env)
                return self._fitted.fit.spec.scaling.restore(own.draw(self._fitted.fit, rows, held))
        if env is not None and not self._has_experiments():
            raise ValueError("env applies experiments, which needs Interventions and the built-in model. Leave it out.")
        with isolated(as_seed(random_state)), torch.no_grad():
            return answers.sample(self._fitted, n, held, env, dose)

    def diagnose(self, X: Any, env: Any = None, **side: Any) -> Report:
        """Test the assumptions on rows ``X``, and say what they identify. No true factor is needed.

        ``X`` may be the training rows: what a search could overfit is always judged on folds. Of many rows, a
        sample is examined. ``side`` is as in `fit`, and where that took something from a column, so does this.
        """
        data = self._fitted.examine(X, env, **side, whole=True)
        if self._is_program():
            with isolated(), torch.enable_grad():
                return diagnose_program(self._fitted.fit, data, self._fitted_options["signatures"])
        return diagnose(self._fitted, data, self)

    def to_arviz(
        self,
        X: Any,
        env: Any = None,
        *,
        method: str = "laplace",
        num_draws: int | None = None,
        random_state: int | None = 0,
        **side: Any,
    ) -> Any:
        """Return the installed ArviZ's container, with draws of each row's factors ``z`` and of the parameters.

        Those are the ``frame``, whose error ``z`` carries; under `Interventions` ``edge_weight``, ``shift``,
        ``efficacy``, ``half_dose`` and ``hill_slope``; or else the global latents of your own model.
        ``log_likelihood["x"]`` has the factors integrated out, so ``az.loo`` and ``az.compare`` apply. The other groups
        hold whole observations, so they keep only the draws and the evenly spaced rows that fit in 100 MB.

        Parameters
        ----------
        method
            ``"laplace"`` gives two chains of independent draws, and ``"nuts"`` four chains. For your own model, NUTS
            draws the global latents given these rows alone, with their factors held at one draw.
        num_draws
            Those of each chain: by default 100, or up to 750 under NUTS, and fewer for large data.
        side
            As in `fit`. The variables of ``X_other`` end in ``_other``.
        """
        data = self._fitted.examine(X, env, **side)
        if self._fitted_options.get("model") is not None:
            with isolated(as_seed(random_state)):
                fit = self._fitted.fit
                return export_program(fit, data, list(self.get_feature_names_out()), method, num_draws)
        return to_arviz(self._fitted, data, method, num_draws, as_seed(random_state))

    def pointwise(
        self, X: Any, env: Any = None, *, num_draws: int = 500, random_state: int | None = 0, data: Any = None
    ) -> pd.DataFrame:
        """Tabulate each row's importance-sampled ``log_likelihood``, in the data's units, and its ``pareto_k``.

        Each further site that your own model observes, say ``"y"``, adds ``log_likelihood_y``, given the row.
        """
        self._check_draws("num_draws", num_draws, MIN_DRAWS)
        examined = self._fitted.examine(X, env, data=data)
        with isolated(as_seed(random_state)):
            return self._fitted.fit.pointwise(examined.rows, num_draws).set_axis(examined.names)

    def top_columns(self, X: Any, top: int = 10, *, data: Any = None) -> pd.DataFrame:
        """Tabulate the ``top`` columns that each factor moves most, over rows like ``X``.

        ``effect`` is the standard deviation that the factor causes in the column, over the column's own, and ``slope``
        is the straight part of that, with its sign. ``low`` and ``high`` are its 90% interval over the frame's
        posterior. For counts, ``slope`` is the correlation with the logs of normalised counts, as in ``loadings_``.
        """
        check_count("top", top)
        fit, rows = self._fitted.fit, self._fitted.examine(X, data=data).rows
        with isolated():
            z = fit.transform(
                rows := rows[rows.some(fit.spec.affordable_rows(SOLVER_ROWS, 1) if fit.spec.scaling.counts else 1000)]
            )
            return self._fitted.top_columns(rows, z, top)

    def _is_causal(self) -> bool:
        options = self._fitted_options if self.__sklearn_is_fitted__() else self._options()
        return options.get("model") is None and any(isinstance(s, Interventions) for s in self._signatures(options))

    def _is_relative(self) -> bool:
        return bool(vars(self).get("_fitted_options", vars(self)).get("relative"))

    def _has_experiments(self) -> bool:
        return self._is_causal() or self._is_relative()

    def _is_program(self) -> bool:
        return self.__sklearn_is_fitted__() and isinstance(self._fitted, ProgramRepresentation)

    def _answers_queries(self) -> bool:
        return self._has_experiments() or self._is_program()

    @available_if(_answers_queries)
    @entry_point
    def counterfactual(
        self,
        X: Any,
        do: Mapping[str, float] | None = None,
        env: Any = None,
        *,
        under: Any = None,
        dose: Any = None,
        env_dose: Any = None,
        num_draws: int | None = None,
        random_state: int | None = 0,
    ) -> np.ndarray:
        """Under `Interventions` or your own program, return what rows ``X`` would have been under ``do``.

        Each row keeps its own noise, in the factors and in the measurements. Give ``env``, and any ``env_dose``, for
        rows from experiments, which go on acting. ``under`` and ``dose``, which are as in `sample`, replace them by
        others, to which every row is taken to respond. With ``num_draws`` the result has a first axis of draws from the
        posterior of the frame, the weights and the experiments' moves.
        """
        fitted = self._fitted
        if do is None and under is None:
            raise ValueError("counterfactual needs a change. Pass do={name: value}, or experiments as under=.")
        if under is None and dose is not None:
            raise ValueError("dose goes with under. Pass the doses that the rows got as env_dose.")
        held = fitted.held_factors(do)
        if self._is_program():
            rows = fitted.examine(X, env, dose=env_dose, argument="env_dose").rows
            with isolated(as_seed(random_state)):
                changed = own.counterfactual_rows(fitted.fit, rows, held, fitted.labelled(rows, under), num_draws)
            restored = np.stack([fitted.fit.spec.scaling.restore(each) for each in changed])
            return restored[0] if num_draws is None else restored
        query = partial(answers.counterfactual, fitted, X, env, env_dose, held, under, dose)
        if num_draws is None:
            return query([None])[0]
        check_count("num_draws", num_draws)
        if self._is_relative():
            raise ValueError("relative=True fits no causal model to draw from. Use response(level=) for intervals.")
        if (uncertainty := fitted.uncertainty()) is None:
            raise ValueError(NO_SAMPLE)
        with isolated(as_seed(random_state)):
            return query(uncertainty.worlds(num_draws))

    @available_if(_is_causal)
    @entry_point
    def responded(self, X: Any, env: Any, *, dose: Any = None) -> np.ndarray:
        """Under `Interventions`, return the probability that each row's experiment acted on it.

        It is 0 in the control and where an experiment has no visible effect, and 1 where none of its rows escape.
        """
        if env is None:
            raise ValueError("responded needs each row's experiment. Pass env.")
        return queries.responded(self._fitted.fit, self._fitted.examine(X, env, dose=dose).rows)

    @available_if(_answers_queries)
    @entry_point
    def effect(
        self,
        X: Any,
        outcome: Any,
        factor: str,
        env: Any = None,
        *,
        level: float = 0.9,
        family: str = "auto",
        contrast: Sequence[float] | None = None,
        dose: Any = None,
        domain: Any = None,
        groups: Any = None,
    ) -> Effect:
        """Under `Interventions` or your own program, estimate the total effect of ``factor`` on ``outcome``.

        Adjusts for every factor that ``factor`` does not cause. Assumes that the outcome causes no factor, and shares
        no cause with ``factor`` beyond the factors. The interval allows for sampling, and for the posterior of the
        frame and of edges that the graph left out.

        Parameters
        ----------
        outcome
            A number for each row, or NaN. Which rows have one may depend on the factors, but not on the outcome itself.
        env, dose, domain, groups
            As in `fit`. Rows whose experiment hit a descendant of ``factor`` are left out, and a curved effect is
            averaged over the untreated rows, if there are some.
        family
            ``"normal"``, ``"bernoulli"`` or ``"poisson"``, which also serves for overdispersed counts. The effect is a
            difference of means, risks or counts, never of logits or logs. ``"auto"`` is ``"normal"``, except for a
            ``contrast`` on an outcome of 0 or 1.
        contrast
            Two values of the factor, from and to, in the units of `transform`. By default, the slope for one unit.
        """
        fitted = self._fitted
        (index,) = fitted.held_factors({factor: 0.0}, "factor")
        rows = fitted.examine(X, env, dose=dose, domain=domain, groups=groups).rows
        if self._is_program():
            with isolated():
                return own.effect(fitted.fit, rows, outcome, index, level, contrast)
        drawn = None if (uncertainty := fitted.uncertainty()) is None else uncertainty.drawn
        return effects.effect(fitted.fit, fitted.summary, drawn, rows, outcome, index, level, family, contrast)

    @available_if(_has_experiments)
    @entry_point
    def response(self, env: Any = None, dose: Any = None, level: float | None = None) -> pd.DataFrame | Interval:
        """Under `Interventions`, tabulate the expected change of each column from the control's mean, in its units.

        Parameters
        ----------
        env
            A label, or a list of them with a row for each. A combination, which need never have been seen, is a tuple
            of labels or a text that ``separator`` divides. By default, every condition that `fit` saw.
        dose
            One value for all, or one for each: a number or, for a combination, part -> number. By default, the full
            effect.
        level
            With a level such as 0.9, the result is three tables: ``mean``, ``low`` and ``high``. Where the rows had no
            replicates, the interval is for a repeat measurement.
        """
        return tables.response(self._fitted.predictor(), env, dose, level)

    @available_if(_has_experiments)
    @entry_point
    def interactions(self, level: float | None = None) -> pd.DataFrame | Interval:
        """Under `Interventions`, tabulate how far each combination that `fit` saw departs from adding its parts.

        Counts are compared as the log of one more than their mean. ``level`` is as in `response`.
        """
        return tables.interactions(self._fitted.predictor(), level)

    def annotate(self, adata: Any, key: str = "pyrocrl", **side: Any) -> None:
        """Write the results into an AnnData, in place. ``side`` is as in `transform`.

        ``obsm["X_pyrocrl"]`` gets the factors, ``varm["pyrocrl_loadings"]`` their loadings, and ``uns["pyrocrl"]`` the
        tables. Under `Interventions`, ``varm["pyrocrl_response"]`` has each condition's effect on each column.
        """
        annotate(self, adata, np.asarray(self.transform(adata, **side)) if hasattr(adata, "obsm") else None, key)

    @entry_point
    def __getattr__(self, name: str) -> Any:
        if name in _CAUSAL_ATTRIBUTES and (summary := self._fitted.summary) is not None:
            return getattr(summary, name)
        if name in _POSTERIOR_TABLES and self._fitted.summary is not None:
            if (uncertainty := self._fitted.uncertainty()) is None:
                raise AttributeError(f"{name}: {NO_SAMPLE}")
            return getattr(uncertainty, name.rstrip("_")).copy()
        if name in _RESPONSE_TABLES and self._fitted.builtin.record.responses is not None:
            return getattr(self._fitted, name.rstrip("_")).copy()
        return super().__getattr__(name)

    def __dir__(self) -> list[str]:
        causal = (*_CAUSAL_ATTRIBUTES, *_POSTERIOR_TABLES) if hasattr(self, "graph_") else ()
        responses = self.__sklearn_is_fitted__() and self._fitted.fit.record.responses is not None
        return sorted({*super().__dir__(), *causal, *_RESPONSE_TABLES * responses})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.three_d_array = True
        signatures = self._signatures(self._options())
        members = signatures if isinstance(signatures, Sequence) else ()
        tags.target_tags.required = any(getattr(each, "label", None) or getattr(each, "paired", 0) for each in members)
        return tags

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return options["signatures"]

    def _from_state(self, state: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
        if "program" in state:
            return ProgramRepresentation.from_state(state, options)
        return Representation.from_state(state, self._signatures(options), options)

    def _attributes(self) -> dict[str, Any]:
        if self._is_program():
            fit = self._fitted.fit
            sizes = {"latent_dim_": fit.latent_dim, "environments_": fit.spec.labels.get("env")}
            return (
                self._common_attributes(fit)
                | sizes
                | description_tables(fit.spec, fit.record.description, self._fitted.names)
            )
        fit, signatures = self._fitted.fit, self._fitted.signatures
        mixing, found = signatures.mixing, [each.found.evidence for each in signatures.members]
        return {
            **{name: value for evidence in found for name, value in evidence.items() if name.endswith("_")},
            **self._common_attributes(fit),
            **sensor_tables(fit.spec, self._fitted.sensors),
            **{"latent_dim_": mixing.latent_dim, "degree_": mixing.degree, "size_evidence_": mixing.evidence},
            **description_tables(fit.spec, self._fitted.builtin.record.description, signatures.names),
            "decoder_": mixing.decoder,
            **{"environments_": fit.spec.labels.get("env"), "domains_": fit.spec.labels.get("domain")},
            **{"outliers_": fit.record.outliers, "outlier_columns_": fit.record.outlier_columns},
            **{"nuisance_dim_": mixing.nuisance_dim, "restart_agreement_": fit.record.agreement},
        }
