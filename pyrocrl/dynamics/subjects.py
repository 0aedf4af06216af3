"""Each subject's offsets and gains, at their posterior mode given the regimes' dynamics."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrocrl.dynamics.steps import Steps
from pyrocrl.geometry.linear import group_means
from pyrocrl.models.switching import MarkovSwitching
from pyrocrl.models.transitions import step_precision

# A subject's Newton step reads this many of its steps.
_ROWS_EACH = 500
_MIN_SPREAD = 1e-3
# The variance between subjects' moments, over that between their halves, at which calibrating is worth a try.
_MIN_RATIO = 2.5


@dataclass(frozen=True)
class Population:
    """Subjects differ from the ``usual`` means and log deviations, by offsets and log gains of this normal ``spread``.

    Each is ``(2 * dim,)``, with the offsets first.
    """

    usual: Tensor
    spread: Tensor

    @classmethod
    def of(cls, steps: Steps, gains: bool) -> "Population":
        moments = _moments(steps, _subjects(steps))
        spread = moments.std(0).clamp_min(_MIN_SPREAD)
        if not gains:
            spread[steps.values.shape[1] :] = 0
        return cls(moments.mean(0), spread)

    def guess(self, steps: Steps) -> Steps:
        """Match each subject's moments. That also removes what its own mix of regimes adds to them."""
        return _corrected(steps, self._matched(steps))

    @torch.no_grad()
    def calibrate(self, steps: Steps, prior: MarkovSwitching) -> Steps:
        """Climb from no correction and from `guess`, and keep the better for each subject."""
        matched = self._matched(steps)
        modes = [self._climb(steps, prior, start) for start in (torch.zeros_like(matched), matched)]
        first, second = (self.log_joint(_corrected(steps, mode), prior) for mode in modes)
        return _corrected(steps, modes[0].where((first > second)[:, None], modes[1]))

    def log_joint(self, steps: Steps, prior: MarkovSwitching) -> Tensor:
        """For each calibrated subject, up to a constant."""
        subjects, total = _subjects(steps), -(_correction(steps) ** 2 * self._precision).sum(1).double() / 2
        total.index_add_(0, subjects[steps.lengths.cumsum(0) - 1], steps.posterior(prior).log_likelihood)
        return total.index_add_(0, subjects, -steps.log_gains(prior.transitions.lags).double())

    def refitted(self, steps: Steps) -> "Population":
        """With the spread that calibrated ``steps`` show."""
        return replace(
            self, spread=_correction(steps).square().mean(0).sqrt().clamp_min(_MIN_SPREAD) * (self.spread > 0)
        )

    def price(self, steps: Steps) -> float:
        """What integrating the corrections out costs a step, in nats. Each is known as well as a subject's mean is."""
        return float((_subjects(steps).bincount()[:, None] * self.spread.square()).log1p().sum()) / 2 / len(steps)

    @property
    def _precision(self) -> Tensor:
        return self.spread.clamp_min(1e-6) ** -2

    def _matched(self, steps: Steps) -> Tensor:
        moments = _moments(steps, _subjects(steps))
        log_gain = (moments - self.usual).clamp(-3 * self.spread, 3 * self.spread).chunk(2, 1)[1]
        return torch.cat([moments.chunk(2, 1)[0] - self.usual.chunk(2)[0] * log_gain.exp(), log_gain], 1)

    def _climb(self, steps: Steps, prior: MarkovSwitching, point: Tensor) -> Tensor:
        """Gauss-Newton steps, each in the regimes that are then most probable."""
        transitions, subjects, dim = prior.transitions, _subjects(steps), prior.transitions.dim
        usable = steps.complete(transitions.lags).nonzero()[:, 0]
        strides = 1 + subjects[usable].bincount(minlength=len(point)) // _ROWS_EACH
        rows, width = usable[usable % strides[subjects[usable]] == 0], transitions.lags * dim
        inverse = transitions.scale_tril.inverse()
        for _ in range(4):
            now = _corrected(steps, point)
            regimes, pasts = now.posterior(prior).smoothed.argmax(1), now.past(transitions.lags)
            slope, curvature = -point * self._precision, self._precision.diag().repeat(len(point), 1, 1)
            for some in rows.split(1 + 2**22 // (len(inverse) * dim * (width + 4 * dim))):
                z, past, own, who = (
                    now.values[some],
                    pasts[some],
                    (regimes[some], torch.arange(len(some))),
                    subjects[some],
                )
                white = inverse[own[0]] @ (z - transitions(past)[own])[..., None]
                # How a residual falls as each offset, and each log gain, rises.
                by_offset, by_gain = torch.eye(dim).expand(len(z), -1, -1), z.diag_embed()
                if width:
                    slopes = transitions.slopes(past)[own][:, :width].unflatten(1, (-1, dim))
                    by_offset = by_offset - slopes.sum(1)
                    by_gain = by_gain - (slopes * past[:, :width].unflatten(1, (-1, dim))[..., None]).sum(1)
                jacobian = torch.cat([by_offset * (-point[who, dim:, None]).exp(), by_gain], 1) @ inverse[own[0]].mT
                df, weight = transitions.df, strides[who, None, None].float()
                trust = weight * (1 if df is None else step_precision(white.square().sum(1, keepdim=True), dim, df))
                slope.index_add_(
                    0, who, (trust * jacobian @ white)[..., 0] - weight[:, 0] * (torch.arange(2 * dim) >= dim)
                )
                curvature.index_add_(
                    0, who, trust * jacobian @ jacobian.mT + weight * (torch.arange(2 * dim) >= dim).diag()
                )
            point = point + torch.linalg.solve(curvature.double(), slope.double()).float().clamp(-1, 1)
        return point


def subjects_differ(steps: Steps) -> bool:
    """Whether their means or deviations vary more than those of their own two halves do."""
    subjects = _subjects(steps)
    sizes = subjects.bincount()
    if len(sizes) < 2 or sizes.median() < 20:
        return False
    place = subjects.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[subjects]
    halves = _moments(steps, 2 * subjects + (2 * place >= sizes[subjects] - 1)).unflatten(0, (-1, 2))
    ratios = 2 * halves.mean(1).var(0) / halves.var(1).mean(0).clamp_min(1e-6)
    return bool(ratios.unflatten(0, (2, -1)).mean(1).max() > _MIN_RATIO)


def _subjects(steps: Steps) -> Tensor:
    assert steps.subjects is not None
    return steps.subjects


def _moments(steps: Steps, groups: Tensor) -> Tensor:
    values = steps.values.clamp(-8, 8)
    means = group_means(values, groups)
    return torch.cat([means, (group_means((values - means[groups]).square(), groups) + 1e-3).log() / 2], 1)


def _correction(steps: Steps) -> Tensor:
    assert steps.offset is not None
    assert steps.gain is not None
    return torch.cat([steps.offset, steps.gain.log()], 1)


def _corrected(steps: Steps, correction: Tensor) -> Steps:
    (offset, log_gain), subjects = correction.chunk(2, 1), _subjects(steps)
    gain = log_gain.exp()
    values, doubt = (steps.values - offset[subjects]) / gain[subjects], steps.doubt / gain[subjects].square()
    return replace(steps, values=values, doubt=doubt, offset=offset, gain=gain)
