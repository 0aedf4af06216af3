"""Factors from unlabelled rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from pyrocrl.docstrings import documented
from pyrocrl.estimators.one_signature import OneSignature
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Signature, Support


@documented(Support, CausalRepresentation)
@dataclass(eq=False, repr=False)
class IndependentSupport(OneSignature):
    """Recover bounded factors, correlated or not, from unlabelled rows.

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_factors(1000, 2, num_columns=10, noise=0.05, random_state=0)
    >>> model = crl.IndependentSupport(progress=False, random_state=0).fit(data.X)
    >>> model.latent_dim_, model.diagnose(data.X).level
    (2, 'factors')
    """

    _: KW_ONLY
    penalty_weight: float = 100.0

    def fit(self, X: Any, y: Any = None, *, measured: Any = None, groups: Any = None) -> Self:  # type: ignore[override]
        """Fit to rows ``X``, of shape ``(rows, columns)``. ``y`` is ignored.

        ``measured`` is a table of factors' known values, with NaN in other rows, or the names of such columns of ``X``.
        ``groups`` is a label that rows share if they are not independent, such as their specimen.
        """
        return super().fit(X, measured=measured, groups=groups)

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:  # type: ignore[override]
        """Fit, then return the factors of the same rows."""
        return self.fit(X, y, **fit_params).transform(X)

    def score(self, X: Any, y: Any = None) -> float:  # type: ignore[override]
        """Return the mean ELBO of a row, in the data's units and without penalties. Higher is better."""
        return super().score(X)

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return [Support()]
