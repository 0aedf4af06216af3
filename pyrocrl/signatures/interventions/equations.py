"""Fit an SCM's equations, and its interventions, to factors."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pyrocrl.geometry.linear import affine_regression, covariance
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.models.equations import Efficacy, Kind, is_kind, prevailing
from pyrocrl.models.interventions import MIN_SCALE, InterventionalPrior
from pyrocrl.signatures.interventions.doses import fit_curves
from pyrocrl.signatures.interventions.non_responders import Responses

# Noises that correlate less than this, or by no more than chance, are taken to be independent.
_MIN_CORRELATION = 0.05
# A combination acts as its parts do unless equations of its own gain this many nats a row, beyond chance.
_MAX_DEPARTURE = 0.05


class _NegativeLogDensity(nn.Module):
    def __init__(self, prior: InterventionalPrior) -> None:
        super().__init__()
        self.prior = prior

    def forward(self, x: Tensor, env: Tensor, **conditions: Tensor) -> dict[str, Tensor]:
        return {"loss": -self.prior.log_prob(x, env, torch.tensor(True), **conditions).mean()}


def fit_prior(
    prior: InterventionalPrior, sample: Rows, seen: Responses, usual: Tensor, parts: Tensor, resume: bool
) -> None:
    """Fit all of a prior whose graph and kinds are set. The rows masked by ``usual`` show its mechanisms."""
    partial = (seen.efficacy < 1) & prior.kinds.any(1)
    prior.efficacy, prior.curves, prior.parts = Efficacy(len(parts)) if partial.any() else None, seen.curves, None
    if prior.efficacy is not None:
        prior.efficacy.partial.copy_(partial)
    prior.given.fill_(False)
    fit_equations(prior, sample[usual], resume)
    if prior.curves is not None:
        _refit_curves(prior, sample[usual])
    if prior.efficacy is not None or prior.curves is not None or parts.shape[1] > 1:
        fit_responses(prior, sample, seen.chance)
    if parts.shape[1] > 1:
        share_parts(prior, sample, parts)


def fit_equations(prior: InterventionalPrior, sample: Rows, resume: bool = False) -> None:
    """Fit the prior's mechanisms, noise and changed equations, given its graph and kinds, to responders' factors ``x``.

    With ``resume`` the mechanisms are already close, and are only refined; Ctrl-C then just cuts that short.
    """
    scm, z, env = prior.scm, sample.get("x"), sample.env
    mechanisms, neural = scm.mechanisms, scm.mechanisms.hidden_bias.numel() > 0
    with torch.no_grad():
        standard = scm.standardize(z)
        scm.noise.correlation.copy_(torch.eye(z.shape[1]))
        if not resume:
            _least_squares(prior, standard.double(), (prior.kinds == Kind.NONE)[env])
        _fit_cells(prior, sample, torch.ones(len(z), 1))
    # Least squares is already the best a linear mechanism can do.
    trained = [*scm.noise.parameters(), *(mechanisms.parameters() if neural else [mechanisms.bias])]
    trained += [prior.loc, prior.slope] if neural and is_kind(prior.kinds, Kind.SHIFT, Kind.SOFT).any() else []
    held = sample.hold_out()
    schedule = Schedule(2000 if neural else 150, check_every=50, patience=2 if neural else 1, tolerance=0.005)
    rates = [(trained, 0.002 if resume else 0.02)]
    run = train(_NegativeLogDensity(prior), rates, sample[~held], sample[held], schedule)
    if not resume:
        run.raise_if_interrupted()
    with torch.no_grad():
        scm.noise.correlation.copy_(_noise_correlation((standard - mechanisms(standard))[env == 0]))


@torch.no_grad()
def fit_responses(prior: InterventionalPrior, sample: Rows, chance: Tensor | None = None) -> None:
    """Fit the changed equations and the efficacy to all rows, by EM from each one's ``chance`` of having responded."""
    treated = sample.env > 0
    sample, chance = sample[treated], None if chance is None else chance[treated, None]
    codes = prior.acting(sample.env, **sample.conditions)[0].flatten()
    for _ in range(100):
        chance = prior.responded(sample.get("x"), sample.env, **sample.conditions) if chance is None else chance
        _fit_cells(prior, sample, chance)
        if prior.efficacy is None:
            return
        shares = (codes.bincount(chance.flatten(), len(prior.kinds)) + 1) / (
            codes.bincount(minlength=len(prior.kinds)) + 2
        )
        step = (shares - prior.efficacy.logit.sigmoid())[prior.efficacy.partial].abs()
        prior.efficacy.logit.copy_(shares.logit())
        if not (step > 3e-4).any():
            return
        chance = None


@torch.no_grad()
def share_parts(prior: InterventionalPrior, sample: Rows, parts: Tensor) -> None:
    """Let the labels that name several others use their equations, except where the rows say otherwise."""
    named, counts = (parts[:, 1:] > 0).any(1), sample.env.bincount(minlength=len(parts))
    rows = sample[named[sample.env]]

    def fit_of_each() -> Tensor:
        blurred = deepcopy(prior)  # the encoder's error in a pinned factor is no evidence
        blurred.log_scale.clamp_(min=-2.0)
        densities = blurred.log_prob(rows.get("x"), rows.env, **rows.conditions)
        return rows.env.bincount(densities.clamp_min(-50), len(parts))

    own, state = fit_of_each(), deepcopy(prior.state_dict())
    prior.parts = parts
    fit_responses(prior, sample)
    if (apart := named & (own - fit_of_each() > _MAX_DEPARTURE * counts + 3 * (prior.kinds > 0).sum(1) + 5)).any():
        prior.load_state_dict(state)
        prior.parts = torch.where(
            apart[:, None], torch.arange(len(parts))[:, None] * torch.eye(parts.shape[1])[0].long(), parts
        )
        fit_responses(prior, sample)
    prior.kinds.copy_(prevailing(prior.kinds[prior.parts], 1))


@torch.no_grad()
def _refit_curves(prior: InterventionalPrior, sample: Rows) -> None:
    """The targets' own equations show the curve, which curved mechanisms distort in the factors that follow."""
    assert prior.curves is not None
    equations = prior.equations(*prior.acting(sample.env, **sample.conditions))
    noise = equations.noise(prior.scm, prior.scm.standardize(sample.get("x")))
    moves = (noise + equations.offset / equations.spread(prior.scm)) * (equations.kinds > 0)
    curves = fit_curves(moves, sample.env, sample.get("dose"), len(prior.kinds))
    for name in ("log_half", "log_slope"):
        refitted = curves.graded & prior.kinds.any(1)
        getattr(prior.curves, name)[refitted] = getattr(curves, name)[refitted]


def _fit_cells(prior: InterventionalPrior, sample: Rows, chance: Tensor) -> None:
    """Weighted least squares in each cell that is hit. A row serves the cells that only one of its parts acted on."""
    standard = prior.scm.standardize(sample.get("x")).double()
    usual = prior.scm.mechanisms(standard.float()).double()
    codes, strength = prior.acting(sample.env, **sample.conditions)
    for j, parents in enumerate(prior.scm.mechanisms.adjacency.T):
        acts = chance.double() * (prior.kinds[codes, j] > 0)
        others = [acts.index_fill(1, torch.tensor(part), 0) for part in range(acts.shape[1])]
        weights = acts * torch.stack([(1 - other).prod(1) for other in others], 1)
        rows, part = (weights > 1e-6).nonzero().T
        labels, place = codes[rows, part].unique(return_inverse=True)
        kinds, weight = prior.kinds[codes[rows, part], j, None], weights[rows, part]
        columns = [
            strength[rows, part, None],
            usual[rows, j, None] * (kinds == Kind.SOFT),
            standard[rows][:, parents] * is_kind(kinds, Kind.SOFT, Kind.IMPERFECT),
            standard[rows, j, None] - usual[rows, j, None] * is_kind(kinds, Kind.SOFT, Kind.SHIFT),
        ]
        table = torch.cat(columns, 1)
        blank = table.new_zeros(len(labels), table.shape[1])
        grams = torch.stack([blank.index_add(0, place, table * (weight * column)[:, None]) for column in table.T], 1)
        # Under a linear mechanism the gain and the slopes say the same, and a small label says little of either.
        ridge = torch.ones(table.shape[1] - 1).index_fill(0, torch.tensor(0), 1e-9).diag()
        found = torch.linalg.solve(grams[:, :-1, :-1] + ridge, grams[:, :-1, -1])
        left = place.bincount(weight * (table[:, -1] - (table[:, :-1] * found[place]).sum(1)).square())
        freedom = place.bincount(weight) - 1
        prior.loc[labels, j], prior.slope[labels, j, j] = found[:, 0].float(), found[:, 1].float()
        prior.slope[labels[:, None], parents.nonzero()[:, 0], j] = found[:, 2:].float()
        spread = torch.where(freedom > 0.5, left / freedom, 0.25).sqrt()
        prior.log_scale[labels, j] = spread.clamp_min(MIN_SCALE / 10).log().float()


def _least_squares(prior: InterventionalPrior, standard: Tensor, natural: Tensor) -> None:
    mechanisms, noise = prior.scm.mechanisms, prior.scm.noise
    for parameter in (mechanisms.weight, mechanisms.output_weight, noise.shape):
        parameter.zero_()
    for j, parents in enumerate(mechanisms.adjacency.T):
        rows = standard[natural[:, j]]
        weight, bias = affine_regression(rows[:, parents], rows[:, [j]])
        mechanisms.weight[parents, j], mechanisms.bias[j] = weight[:, 0].float(), bias[0]
        noise.log_scale[j] = (rows[:, [j]] - rows[:, parents] @ weight).std().clamp_min(MIN_SCALE).log()


def _noise_correlation(residuals: Tensor) -> Tensor:
    """The normal-scores correlation of the control's residuals, with small entries set to 0."""
    scores = torch.special.ndtri((residuals.argsort(0).argsort(0) + 0.5) / len(residuals))
    correlation, identity = covariance(scores / scores.std(0, correction=0)), torch.eye(residuals.shape[1])
    correlation = correlation * (correlation.abs() > max(_MIN_CORRELATION, 4 / len(residuals) ** 0.5)) * (1 - identity)
    # Zeroing entries can leave the matrix indefinite; shrinking the rest restores it.
    return identity + correlation * (0.98 / (-torch.linalg.eigvalsh(correlation)[0]).clamp_min(0.98))
