"""A user's own law of a step in each regime. The regimes are summed out along the chain."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import pyro
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from pyrocrl.dynamics.steps import Steps
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.program import Program
from pyrocrl.io.arrays import listing
from pyrocrl.io.options import is_auto
from pyrocrl.models.switching import MarkovSwitching, given_labels
from pyrocrl.models.transitions import Transitions
from pyrocrl.programs.frame import Globals, maximize
from pyrocrl.programs.parameters import KeptParameters

_ADVICE = 'Draw it as pyro.sample("regime", dist.Categorical(torch.ones(num_regimes))) inside the plate over steps.'


class OwnTransitions(Transitions):
    """Scores and draws steps by a user's ``model``. The built-in ``stand_in`` still gives the graphs and residuals.

    The model takes ``x``, ``(steps, columns)``, and may take ``past``, ``(steps, lags, columns)`` with the latest
    first, and ``covariates``. The chain replaces the law at its site ``"regime"``. Global latents take their mode.
    """

    def __init__(self, stand_in: Transitions, model: Callable[..., Any]) -> None:
        sizes = (stand_in.num_regimes, stand_in.dim, stand_in.lags, stand_in.degree, stand_in.hidden_dim)
        super().__init__(*sizes, stand_in.covariance, covariate_dim=stand_in.covariate_dim, df=stand_in.df)
        self.load_state_dict(stand_in.state_dict())
        with pyro.get_param_store().scope():
            self.program = _read_program(model, self.dim, self.lags, self.covariate_dim)
            self.kept = KeptParameters(self.program.tensors, isinstance(model, nn.Module))
        self.shared = Globals(self.program)
        self.modes = nn.ParameterList(nn.Parameter(each.data) for each in self.shared.raw.values())

    def log_prob(self, past: Tensor, z: Tensor, observed: Tensor | None = None, doubt: Tensor | None = None) -> Tensor:
        """As `Transitions.log_prob`. A gap in the past, or among cells that are not independent, stays filled in."""
        observed = torch.ones_like(z, dtype=torch.bool) if observed is None else observed
        independent = isinstance(self.program.sites["x"]["fn"], torch.distributions.Independent)
        runs = self._runs(past, z.masked_fill(~observed, torch.nan) if independent else z)
        return torch.stack([self.program.by_row(sites["x"]) for sites in runs], 1) * observed.any(1, keepdim=True)

    def draw(self, past: Tensor) -> Tensor:
        runs = self._runs(past, past.new_zeros(len(past), self.dim))
        return torch.stack([sites["x"]["fn"].sample().expand(len(past), -1) for sites in runs])

    def reorder(self, order: Tensor) -> None:
        if (order != torch.arange(len(order))).any():
            raise ValueError("Your model numbers its own regimes, so they cannot be reordered.")

    def log_prior(self, past: Tensor, z: Tensor) -> Tensor:
        """That of the global latents and of any factor statements outside the plate."""
        with self.kept.active():
            found = self.program.density(self._arrays(past[:2], z[:2]), self.shared.values())
        return found.shared + self.shared.log_volume()

    def _runs(self, past: Tensor, x: Tensor) -> list[Any]:
        arrays, shared = self._arrays(past, x), self.shared.values()
        with self.kept.active():
            return [self.program.run(arrays, shared | each) for each in self.program.configurations(len(x))]

    def _arrays(self, past: Tensor, x: Tensor) -> dict[str, Tensor]:
        earlier, covariates = past.split([self.lags * self.dim, self.covariate_dim], 1)
        given = {"x": x, "past": earlier.reshape(len(x), self.lags, self.dim), "covariates": covariates}
        return {name: given[name] for name in self.program.arrays}


def own_options(options: Mapping[str, Any], dim: int, covariate_dim: int) -> dict[str, Any]:
    """The options of the built-in fit that starts a user's model, which decides the number of regimes."""
    if not callable(options["model"]):
        raise ValueError(f"model must be a function or a torch module, got {options['model']!r:.80}.")
    for name in ("latent_dim", "expected_duration"):
        if options[name] is not None:
            raise ValueError(f"model is the law of the observed steps, and takes no {name}. Leave one of them out.")
    lags = 1 if is_auto(options["lags"]) else options["lags"]
    with isolated(), pyro.get_param_store().scope():
        count = len(_read_program(options["model"], dim, lags, covariate_dim).discrete["regime"])
    if not is_auto(options["num_regimes"]) and options["num_regimes"] != count:
        raise ValueError(f"num_regimes={options['num_regimes']}, but site 'regime' has {count} values. Leave it out.")
    return {**options, "num_regimes": count, "lags": lags, "dynamics": "linear", "likelihood": "student_t"}


def fit_own(prior: MarkovSwitching, model: Callable[..., Any], steps: Steps, may_renumber: bool) -> None:
    r"""Give the ``prior`` the user's law, at the maximum of :math:`\log \sum_s p(s) \prod_t p(x_t | x_{<t}, s_t)`.

    It starts from the prior's own regimes, each matched with the one of the user's that explains its steps best.
    """
    lags, weights = prior.transitions.lags, steps.posterior(prior).smoothed.float()
    parts = steps.past(lags), steps.values, steps.scored(lags)
    own = OwnTransitions(prior.transitions, model)
    if may_renumber:
        with torch.no_grad():
            gains = (own.log_prob(*parts).T @ weights).nan_to_num()
        order = torch.as_tensor(linear_sum_assignment(gains.numpy(), maximize=True)[1])
        prior.reorder(order)
        own, weights = OwnTransitions(prior.transitions, model), weights[:, order]
    prior.transitions, tensors = own, [*own.program.tensors, *own.shared.raw.values()]

    def marginal() -> Tensor:
        evidence = given_labels(own.log_prob(*parts), steps.labels)
        return steps.chain(prior).log_marginal(evidence).sum().float() + own.log_prior(*parts[:2])

    with own.kept.active():
        tolerance = 1e-5 * len(steps)
        maximize(lambda: (weights * own.log_prob(*parts)).sum() + own.log_prior(*parts[:2]), tensors, 100, tolerance)
        maximize(marginal, [*tensors, prior.logits], 100, tolerance)


def _read_program(model: Callable[..., Any], dim: int, lags: int, covariate_dim: int) -> Program:
    takes, size = inspect.signature(getattr(model, "forward", model)).parameters, 17
    given = {"past": torch.zeros(size, lags, dim), "covariates": torch.zeros(size, covariate_dim)}
    arrays = {"x": torch.zeros(size, dim)} | {name: each for name, each in given.items() if name in takes}
    program = Program(deepcopy(model) if isinstance(model, nn.Module) else model, arrays, [])
    if "regime" not in program.discrete:
        raise ValueError(
            f"model has no discrete site 'regime'; its sites are {listing(list(program.sites))}. {_ADVICE}"
        )
    if others := [name for name in (*program.discrete, *program.others.shapes) if name != "regime"]:
        raise ValueError(f"Site {others[0]!r} is a latent of each step beside 'regime'. Integrate it out of x's law.")
    if program.subsample_size:
        raise ValueError(f"Plate {program.plate!r} subsamples, but the chain needs every step. Remove subsample_size.")
    return program
