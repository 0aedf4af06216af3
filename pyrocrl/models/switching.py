"""Sequences whose dynamics switch between regimes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyrocrl.docstrings import documented
from pyrocrl.geometry.chains import stationary_law
from pyrocrl.geometry.semi_markov import Chain, owners, staged
from pyrocrl.models.latent import Frame
from pyrocrl.models.likelihoods import Likelihood, PoissonLikelihood
from pyrocrl.models.priors import over_batch
from pyrocrl.models.transitions import Transitions, lagged, past_of

# What a step's own label takes from the evidence for every other regime.
_LABEL_NATS = 300.0
# A simulated state is held within this range, since a polynomial or an unstable regime can run away.
_LIMIT = 1e4
_MAX_TILT = 20.0


class Paths(NamedTuple):
    """``states`` is ``(sequences, steps, dim)`` and ``regimes`` is ``(sequences, steps)``."""

    states: Tensor
    regimes: Tensor


def given_labels(evidence: Tensor, labels: Tensor | None) -> Tensor:
    """Rule out the other regimes at each step whose label is not -1."""
    if labels is None:
        return evidence
    labels = labels[..., None].expand(*evidence.shape[:-1], 1)
    others = (labels >= 0) & (labels != torch.arange(evidence.shape[-1], device=labels.device))
    return evidence.where(~others, evidence.gather(-1, labels.clamp_min(0)).detach() - _LABEL_NATS)


class MarkovSwitching(nn.Module):
    """A semi-Markov chain of regimes, started from its stationary law, each with its own `Transitions`.

    Parameters
    ----------
    transitions
        The law of a step in each regime. It sets ``num_regimes``, ``dim`` and ``lags``.
    stages
        For each regime, the stages that a visit passes through. With 1, the default, its length is geometric. With more
        it is negative binomial, with the same mean and less spread.

    Attributes
    ----------
    logits
        ``(num_regimes, num_regimes)``. The softmax of row k is the law of the regime that follows k, on average
        over a visit.
    stage_counts
        The ``stages`` of every regime, also where none were given.
    switch_weight
        With covariates, ``(covariate_dim, num_regimes)``: what each adds to the log-odds of being in a regime.
    start_loc, start_scale
        The first ``lags`` steps have no past, and are jointly normal. These are their mean, ``(lags * dim,)`` with the
        latest first, and the Cholesky factor of their covariance.

    Examples
    --------
    >>> paths = crl.models.MarkovSwitching(crl.models.Transitions(3, dim=2)).draw(4, 10)
    >>> paths.states.shape, paths.regimes.shape
    (torch.Size([4, 10, 2]), torch.Size([4, 10]))
    """

    stages: tuple[int, ...] = ()

    def __init__(self, transitions: Transitions, stages: Sequence[int] = ()) -> None:
        super().__init__()
        self.stages = tuple(stages)
        if transitions.covariate_dim:
            self.switch_weight = nn.Parameter(torch.zeros(transitions.covariate_dim, transitions.num_regimes))
        self.transitions, width = transitions, transitions.lags * transitions.dim
        self.logits = nn.Parameter(3 * torch.eye(transitions.num_regimes))
        self.start_loc: Tensor
        self.start_scale: Tensor
        self.register_buffer("start_loc", torch.zeros(width))
        self.register_buffer("start_scale", torch.eye(width))

    @classmethod
    def linear(cls, transition_matrix: Tensor, coefficients: Tensor, covariances: Tensor) -> Self:
        """Regimes with given parameters. ``coefficients`` is ``(regimes, 1 + lags * dim, dim)``, constant first."""
        num_regimes, terms, dim = coefficients.shape
        prior = cls(Transitions(num_regimes, dim, (terms - 1) // dim)).to(coefficients)
        prior.transitions.anchor(coefficients, covariances)
        prior.logits.data.copy_(transition_matrix.clamp_min(1e-30).log())
        return prior

    @property
    def stage_counts(self) -> tuple[int, ...]:
        """The ``stages`` of every regime, also where none were given."""
        return self.stages or (1,) * len(self.logits)

    def chain(self) -> tuple[Tensor, Tensor]:
        """The transition matrix and its stationary law, in float64."""
        matrix = self.logits.double().softmax(1)
        return matrix, stationary_law(matrix)

    def over(self, lengths: Tensor, covariates: Tensor | None = None) -> Chain:
        """The chain over sequences that lie end to end."""
        tilt = None if covariates is None else (covariates @ self.switch_weight).clamp(-_MAX_TILT, _MAX_TILT)
        return Chain(self.logits.double().softmax(1), self.stage_counts, lengths, tilt)

    def forward(
        self,
        num_steps: int,
        observed: Tensor | None = None,
        doubt: Tensor | None = None,
        given_start: bool = False,
        **known: Tensor,
    ) -> "SwitchingLaw":
        """The law of a sequence, ``(steps, dim)``. The masks are as in `Transitions.log_prob`, and of that shape.

        What is ``known`` of each step may be its ``covariates``, and its regime in ``labels``, where -1 is unknown.
        """
        return SwitchingLaw(self, num_steps, observed, doubt, given_start, (), **known)

    def evidence(
        self, z: Tensor, observed: Tensor | None = None, doubt: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        """Each step's log-density in each regime, ``(..., steps, regimes)``, and 0 for the first ``lags`` steps."""
        lags = self.transitions.lags
        scored = (torch.arange(z.shape[-2], device=z.device) >= lags)[:, None].expand_as(z)
        scored = scored if observed is None else scored & observed
        doubt = None if doubt is None else lagged(doubt.expand_as(z), lags).flatten(0, -2)
        result = self.transitions.log_prob(
            past_of(z, lags, covariates).flatten(0, -2), z.flatten(0, -2), scored.flatten(0, -2), doubt
        )
        return result.unflatten(0, z.shape[:-1])

    def start_dist(self) -> dist.MultivariateNormal:
        """The law of the first ``lags`` steps, flattened with the latest first."""
        return dist.MultivariateNormal(self.start_loc, scale_tril=self.start_scale)

    @torch.no_grad()
    def reorder(self, order: Tensor) -> None:
        """Renumber the regimes, so that the new regime k is the old ``order[k]``."""
        self.logits.copy_(self.logits[order][:, order])
        self.transitions.reorder(order)
        self.stages = tuple(self.stages[k] for k in order.tolist()) if self.stages else ()
        if self.transitions.covariate_dim:
            self.switch_weight.copy_(self.switch_weight[:, order])

    @torch.no_grad()
    def draw(self, num_sequences: int, num_steps: int, covariates: Tensor | None = None) -> Paths:
        """Simulate new sequences, with their regimes. ``covariates`` are ``([sequences,] steps, covariate_dim)``."""
        lags, (matrix, law) = self.transitions.lags, self.chain()
        past = self.start_loc + torch.randn(num_sequences, len(self.start_loc)).to(self.start_loc) @ self.start_scale.T
        regimes = [torch.multinomial(law, num_sequences, replacement=True)]
        for _ in range(lags):
            regimes.append(torch.multinomial(matrix[regimes[-1]], 1)[:, 0])
        covariates = None if covariates is None else covariates[..., min(lags, num_steps - 1) :, :]
        later = self.extend(past, regimes[-1], max(1, num_steps - lags), covariates=covariates)
        start = past.reshape(num_sequences, lags, self.transitions.dim).flip(1)
        whole = torch.cat([start, later.states], 1), torch.cat([torch.stack(regimes, 1)[:, 1:], later.regimes], 1)
        return Paths(*(part[:, :num_steps] for part in whole))

    @torch.no_grad()
    def extend(
        self,
        past: Tensor,
        regime: Tensor,
        num_steps: int,
        matrices: Tensor | None = None,
        *,
        stage: Tensor | None = None,
        covariates: Tensor | None = None,
    ) -> Paths:
        """Simulate onwards from each row's ``past``, whose last step was in ``regime``, perhaps by its own chain.

        Its ``stage`` counts over all regimes, and is by default any of that regime's. Covariates are by default 0.
        """
        transitions, rows, stages = self.transitions, torch.arange(len(past)), self.stage_counts
        moves = staged(self.chain()[0] if matrices is None else matrices, stages).expand(len(past), -1, -1)
        owner, states, regimes = owners(stages), [], []
        if stage is None:
            stage = torch.multinomial((owner == regime[:, None]).float(), 1)[:, 0] if max(stages) > 1 else regime
        given = past.new_zeros(num_steps, transitions.covariate_dim) if covariates is None else covariates
        for now in given.expand(len(past), -1, -1).unbind(1):
            tilt = (now @ self.switch_weight).clamp(-_MAX_TILT, _MAX_TILT).exp()[:, owner] if now.shape[1] else 1
            regime = owner[stage := torch.multinomial(moves[rows, stage] * tilt, 1)[:, 0]]
            state = transitions.draw(torch.cat([past, now], 1))
            state = state[regime, rows].nan_to_num().clamp(-_LIMIT, _LIMIT)
            past = torch.cat([state, past], 1)[:, : past.shape[1]]
            states.append(state)
            regimes.append(regime)
        return Paths(torch.stack(states, 1), torch.stack(regimes, 1))


class TemperedSwitching(MarkovSwitching):
    """The chain and dynamics of ``prior``, with tempered evidence and that of a ``summary`` of the steps::

        p(regimes | x) ~ p(regimes) * p(x | regimes) ** (1 / T[0]) * p(summary(x) | regimes) ** (1 / T[1])

    One step's likelihood follows any slow level, so the summary adds where each regime lies and how much it moves.
    The parameters are those of ``prior`` itself.
    """

    def __init__(self, prior: MarkovSwitching, summary: MarkovSwitching, temperatures: Sequence[float]) -> None:
        nn.Module.__init__(self)
        self.prior, self.summary, self.temperatures = prior, summary, temperatures
        self.transitions, self.logits, self.stages = prior.transitions, prior.logits, prior.stages
        self.start_loc, self.start_scale = prior.start_loc, prior.start_scale
        if prior.transitions.covariate_dim:
            self.switch_weight = prior.switch_weight

    def evidence(
        self, z: Tensor, observed: Tensor | None = None, doubt: Tensor | None = None, covariates: Tensor | None = None
    ) -> Tensor:
        return self.tempered(lambda law: law.evidence(z, observed, doubt, covariates))

    def tempered(self, evidence: Callable[[MarkovSwitching], Tensor]) -> Tensor:
        return evidence(self.prior) / self.temperatures[0] + evidence(self.summary) / self.temperatures[1]


class SwitchingLaw(dist.TorchDistribution):
    """The distribution view of `MarkovSwitching`. With ``given_start`` it conditions on the first ``lags`` steps."""

    arg_constraints: dict[str, Any] = {}
    support = constraints.independent(constraints.real, 2)

    def __init__(
        self,
        prior: MarkovSwitching,
        num_steps: int,
        observed: Tensor | None,
        doubt: Tensor | None,
        given_start: bool,
        batch_shape: tuple[int, ...] = (),
        covariates: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> None:
        self.covariates, self.labels = covariates, labels
        self.prior, self.observed, self.doubt, self.given_start = prior, observed, doubt, given_start
        super().__init__(torch.Size(batch_shape), torch.Size([num_steps, prior.transitions.dim]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "SwitchingLaw":
        masks = self.observed, self.doubt, self.given_start
        return SwitchingLaw(self.prior, self.event_shape[0], *masks, batch_shape, self.covariates, self.labels)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        given = None if self.covariates is None else self.covariates.expand(*shape[:-1], -1).flatten(0, -3)
        return self.prior.draw(shape[:-2].numel(), shape[-2], given).states.reshape(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        lags, given = self.prior.transitions.lags, self.covariates
        if given is None and (width := self.prior.transitions.covariate_dim):
            given = value.new_zeros(width)
        evidence = given_labels(self.prior.evidence(value, self.observed, self.doubt, given), self.labels)
        lengths = torch.full((math.prod(value.shape[:-2]),), value.shape[-2])
        chain = self.prior.over(lengths, None if given is None else given.expand(*value.shape[:-1], -1).flatten(0, -2))
        result = chain.log_marginal(evidence.flatten(0, -2)).reshape(value.shape[:-2])
        if lags and not self.given_start:
            result = result + self.prior.start_dist().log_prob(value[..., :lags, :].flip(-2).flatten(-2))
        return over_batch(result, self)


class SwitchingModel(nn.Module):
    """The Markov switching model: the sequences at site "x" follow the regimes, which are summed out.

    Parameters
    ----------
    prior
        The `MarkovSwitching` law of the state.

    Examples
    --------
    >>> prior = crl.models.MarkovSwitching(crl.models.Transitions(3, dim=2))
    >>> crl.models.SwitchingModel(prior)(num_sequences=4, num_steps=10).shape
    torch.Size([4, 10, 2])
    """

    def __init__(self, prior: MarkovSwitching) -> None:
        super().__init__()
        self.prior = prior

    def forward(
        self,
        x: Tensor | None = None,
        observed: Tensor | None = None,
        doubt: Tensor | None = None,
        *,
        num_sequences: int = 1,
        num_steps: int = 100,
        **known: Tensor,
    ) -> Tensor:
        """Score ``x``, of shape ``(sequences, steps, columns)``, or draw new sequences if it is ``None``.

        ``known`` is as for `MarkovSwitching`.
        """
        num_sequences, num_steps = (num_sequences, num_steps) if x is None else x.shape[:2]
        with pyro.plate("sequences", num_sequences, dim=-1):
            return self.story(num_steps, x, observed, doubt, **known)

    def story(
        self, num_steps: int, x: Tensor | None, observed: Tensor | None, doubt: Tensor | None, **known: Tensor
    ) -> Tensor:
        return pyro.sample("x", self.prior(num_steps, observed, doubt, given_start=True, **known), obs=x)


@documented(SwitchingModel)
class LatentSwitchingModel(SwitchingModel):
    """The switching dynamical system: a state at site "z" follows the regimes, and a decoder emits each step.

    Parameters
    ----------
    frame
        The `Frame` from the code to the state.
    decoder, likelihood
        A module from codes, ``(..., dim)``, to ``(..., num_columns)``, and the `Likelihood` of a step given that.

    Examples
    --------
    >>> from pyrocrl.models import Frame, MarkovSwitching, MLPDecoder, NormalLikelihood, Transitions
    >>> prior = MarkovSwitching(Transitions(3, dim=2))
    >>> model = crl.models.LatentSwitchingModel(prior, Frame(2), MLPDecoder(2, 6), NormalLikelihood(6))
    >>> model(num_sequences=4, num_steps=10).shape
    torch.Size([4, 10, 6])
    """

    def __init__(self, prior: MarkovSwitching, frame: Frame, decoder: nn.Module, likelihood: Likelihood) -> None:
        super().__init__(prior)
        self.frame, self.decoder, self.likelihood = frame, decoder, likelihood

    def story(
        self, num_steps: int, x: Tensor | None, observed: Tensor | None, doubt: Tensor | None, **known: Tensor
    ) -> Tensor:
        z = pyro.sample("z", self.prior(num_steps, **known))
        output = self.decoder(self.frame.inverse(z))
        if isinstance(self.likelihood, PoissonLikelihood):
            output = self.likelihood.sized(
                output, x if x is None or observed is None else x.where(observed, torch.nan), None
            )
        cells = self.likelihood(output).base_dist
        return pyro.sample("x", cells.mask(True if observed is None else observed).to_event(2), obs=x)
