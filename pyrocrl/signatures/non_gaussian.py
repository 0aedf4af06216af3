"""Factors from unlabelled rows that are independent and not normal."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from scipy.stats import chi2, rankdata
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyrocrl.budgets import SOLVER_ROWS
from pyrocrl.diagnostics.checks import IDENTIFIED, Assessment, Check, Claim
from pyrocrl.diagnostics.tolerances import INDEPENDENCE_SIGNIFICANCE, MAX_SCORE_DEPENDENCE, MIN_SHAPE, MIN_TURN_CONTRAST
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.evidence import Evidence, sample_frame
from pyrocrl.models.latent import Frame
from pyrocrl.models.shapes import IndependentPrior
from pyrocrl.signatures.refits import standardize, too_few_rows
from pyrocrl.signatures.subspace import Proposal
from pyrocrl.signatures.unlabelled import Unlabelled


@dataclass(frozen=True, eq=False)
class Sources(Evidence):
    r"""Independent factors, each with a density of its own: a mixture of three normals (Attias, 1999).

    .. math:: n \log|\det W| + \sum_{i,j} \log \sum_k \pi_{jk} \, N(w_j^\top y_i; \mu_{jk}, \sigma_{jk}^2)

    The ``codes`` are ``(rows, dim)``. A floor under the scales keeps the density of a discrete factor finite.
    """

    codes: Tensor

    def __call__(self, temperature: float) -> None:
        frame, prior = sample_frame(self.codes.shape[1]), dist.Normal(torch.zeros(3, self.codes.shape[1], 1), 1.0)
        logits, loc, log_scale = (pyro.sample(name, prior.to_event(3)) for name in ("logits", "loc", "log_scale"))
        scale = log_scale.exp() + 0.1
        each = (
            logits.log_softmax(0) - scale.log() - ((frame.T @ self.codes.T - loc) / scale).square().clamp_max(100) / 2
        )
        pyro.factor("independence", each.logsumexp(0).sum() + len(self.codes) * frame.slogdet().logabsdet)

    def starts(self) -> list[dict[str, Tensor]]:
        """Far from the answer every projection is nearly normal, and a learned density would chase noise."""
        return [{"frame": independent_components(self.codes, fun), **self.shapes()} for fun in ("logcosh", "cube")]

    def shapes(self) -> dict[str, Tensor]:
        ones = torch.ones(3, self.codes.shape[1], 1)
        return {
            "logits": 0 * ones,
            "loc": torch.tensor([-0.8, 0.0, 0.8])[:, None, None] * ones,
            "log_scale": -0.4 * ones,
        }


def independent_components(white: Tensor, fun: str = "logcosh") -> Tensor:
    """FastICA's directions of ``white`` rows, as unit columns."""
    ica = FastICA(fun=fun, max_iter=100, random_state=int(torch.randint(2**31, ()))).set_output(transform="default")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # normal factors have no sources; callers check
        return normalize(torch.from_numpy(ica.fit(white.double().numpy()).components_)).T.to(white)


def distance_from_normal(values: Tensor) -> Tensor:
    """The squared Wasserstein distance of each standardised column from the standard normal."""
    normal = torch.special.ndtri((torch.arange(len(values)) + 0.5) / len(values))[:, None]
    return (standardize(values).sort(0).values - normal).square().mean(0)


class NonGaussian(Unlabelled):
    """Independent factors that are not normal, with no label: independent component analysis behind a polynomial.

    Assumes that the rows are an injective polynomial of independent factors, of which at most one is normal. They are
    then identified up to order, shift and scale. Of two or more normal factors none is, but the others still are. A
    linear SCM with non-normal noises also passes for such data, and yields its noises instead of its factors. The
    prior learns each factor's density and does the identifying, so there are no options and no penalty.

    Examples
    --------
    >>> data = crl.datasets.make_non_gaussian(1000, 2, num_columns=10, random_state=0)
    >>> model = crl.CausalRepresentation([crl.signatures.NonGaussian()], 2, progress=False).fit(data.X)
    >>> crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.95
    True
    """

    # Beside a signature that allows dependent factors, this prior would pull them apart.
    precedence = -1
    premise = "none of them causes another linearly (if so, these are their noises)"
    look = "No panel should be round, or lean to one diagonal."

    def evidence(self, codes: Tensor, rows: Rows) -> Sources:
        return Sources(codes[torch.randperm(len(codes))[:SOLVER_ROWS]])

    def proposals(self, wide: Wide, rows: Rows) -> list[Proposal]:
        return [lambda wide, rows: independent_components(wide.codes)]

    def contrast(self, values: Tensor, rows: Rows) -> Tensor:
        return distance_from_normal(values) / MIN_SHAPE

    def prior(self, frame: Frame) -> nn.Module:
        return IndependentPrior(self.setting.latent_dim)

    def _assess(self, z: Tensor, names: Sequence[str], again: Tensor | None) -> Assessment:
        return assess_independence(z, names, again)


_JITTER = 0.15
_ORDERS = torch.arange(1, 5)
# Pairs of orders that move together: skewness, kurtosis (where symmetric dependence shows), and the next. Products of
# still higher orders are mostly noise.
_GROUPS = torch.stack([torch.isin(_ORDERS[:, None] + _ORDERS, torch.tensor(total)) for total in ([3], [2, 4], [5])])

CAVEATS = [
    "A linear causal model with non-normal noises looks exactly like independent factors. If the factors cause each "
    "other linearly, those found here are their noises.",
    "Strongly correlated factors with heavy tails come close to such a model, and telling them apart can take more "
    "than 10,000 rows. Dependence that leaves every pair of factors independent is not tested.",
]


def assess_independence(z: Tensor, names: Sequence[str], again: Tensor | None = None) -> Assessment:
    """Test factors ``z``. A search can overfit their orientation, so that is judged on the factors ``again``."""
    claims = [Claim(IDENTIFIED, "It is independent of each other factor, and a mixture of the two is not.")] * len(
        names
    )
    if failed := too_few_rows(z):
        return Assessment(claims, failed, list(CAVEATS))
    some = torch.randperm(len(z))[:SOLVER_ROWS]
    checks = _independence(standardize(z[some]), names) + _orientation(
        standardize((z if again is None else again)[some]), names
    )
    return Assessment(claims, checks if len(names) > 1 else [], list(CAVEATS))


def _independence(z: Tensor, names: Sequence[str]) -> list[Check]:
    """For each factor, its strongest dependence of any kind on another."""
    # Ranks magnify a sharp edge or a discrete level until a harmless tilt of a degree looks like dependence.
    features, checks = _rank_features(z.T + _JITTER * torch.randn(z.T.shape)), []
    limit = MAX_SCORE_DEPENDENCE + chi2.isf(
        INDEPENDENCE_SIGNIFICANCE / len(names) ** 2, int(_GROUPS.sum((1, 2)).max())
    ) / len(z)
    for j, name in enumerate(names):
        values = _dependence(features[j], features).amax(1).index_fill(0, torch.tensor(j), 0)
        value, i = float(values.max()), int(values.argmax())
        finding = f"{name} and {names[i]} depend on each other."
        advice = "Support, Mixture and Interventions allow dependent factors."
        subject = f"{name} with {names[i]}"
        checks.append(Check("The factors are independent", subject, value, limit, True, finding, advice, [j]))
    return checks


def _orientation(z: Tensor, names: Sequence[str]) -> list[Check]:
    """For each factor, the least gain in dependence, in standard errors, when it and another turn by 45 degrees.

    Only two normals stay independent (Darmois and Skitovich). Unlike a test of each factor's normality, this accepts
    one normal factor, and refuses a round law such as a multivariate t, whose every direction is non-normal.
    """
    dim, columns = len(names), z.T.contiguous()
    features, contrast = _rank_features(columns), torch.full((dim, dim), math.inf)
    for j in range(dim - 1):
        own, others = columns[j], columns[j + 1 :]
        turned = _dependence(_rank_features(own + others), _rank_features(own - others)).sum(1)
        gain = math.sqrt(len(z)) * (turned.sqrt() - _dependence(features[j], features[j + 1 :]).sum(1).sqrt())
        contrast[j, j + 1 :] = contrast[j + 1 :, j] = gain
    assumption, checks = "At most one factor is normal", []
    for j, i in enumerate(contrast.argmin(1).tolist()):
        finding = f"{names[j]} and {names[i]} could be turned into each other, as two normal factors can."
        advice, subject = "Add rows, or labels that change them.", f"{names[j]} with {names[i]}"
        checks.append(Check(assumption, subject, float(contrast[j, i]), MIN_TURN_CONTRAST, False, finding, advice, [j]))
    return checks


def _rank_features(columns: Tensor) -> Tensor:
    """Orthonormal polynomials of normal scores, as ``(columns, rows, orders)``. Ranks give all laws one null."""
    size = columns.shape[1]
    # Clipping keeps one extreme row from passing for dependence.
    scores = torch.special.ndtri((torch.arange(size) + 0.5) / size).clamp(-2.0, 2.0)
    basis = torch.linalg.qr(torch.linalg.vander(scores, N=len(_ORDERS) + 1)).Q[:, 1:]
    return basis[torch.from_numpy(rankdata(columns.numpy(), "ordinal", axis=1)).long() - 1]


def _dependence(first: Tensor, second: Tensor) -> Tensor:
    """Squared correlations between features, summed in each group. All add to about twice the mutual information."""
    return torch.tensordot((first.mT @ second).square(), _GROUPS.to(first), ([-2, -1], [1, 2]))
