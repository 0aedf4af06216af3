"""Factors from pairs of rows."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from torch import Tensor

from pyrocrl.diagnostics.report import Report
from pyrocrl.docstrings import documented
from pyrocrl.estimators.estimator import entry_points
from pyrocrl.estimators.one_signature import OneSignature
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Pairs, Signature


@documented(Pairs, CausalRepresentation)
@entry_points
@dataclass(eq=False, repr=False)
class PairedViews(OneSignature):
    """Recover what two views of the same thing share, or single factors from before-and-after pairs.

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_pairs(500, 3, shared_dim=2, num_columns=20, random_state=0)
    >>> crl.PairedViews(3, progress=False, random_state=0).fit(data.X, data.X_other).shared_dim_
    2
    """

    shared_dim: int | str = "auto"
    kind: str = "auto"
    _: KW_ONLY
    penalty_weight: float = 10.0

    def fit(self, X: Any, X_other: Any = None, *, measured: Any = None, groups: Any = None) -> Self:  # type: ignore[override]
        """Fit to pairs: row i of ``X_other`` is the other view of row i of ``X``, or its state afterwards.

        The views may have different columns. `transform` then takes either, and knows it by its names or its width.
        ``measured`` is a table of the known values of factors of ``X``, with NaN in other rows. Pairs that are
        not independent share a label in ``groups``.
        """
        return super().fit(X, X_other=X_other, measured=measured, groups=groups)

    def fit_transform(self, X: Any, X_other: Any = None, *, measured: Any = None, groups: Any = None) -> Any:  # type: ignore[override]
        """Fit, then return the factors of ``X``."""
        return self.fit(X, X_other, measured=measured, groups=groups).transform(X)

    def prepare(self, X: Any, X_other: Any = None) -> dict[str, Tensor]:  # type: ignore[override]
        """Return the keyword arguments with which ``model_`` and ``guide_`` see pairs: ``x`` is (pairs, 2, columns)."""
        return self._fitted.examine(X, X_other=X_other, whole=True).rows.read()

    def score(self, X: Any, X_other: Any = None) -> float:  # type: ignore[override]
        """Return the mean ELBO of a row, over both views if given, in the data's units and without penalties."""
        return super().score(X, X_other=X_other)

    def diagnose(self, X: Any, X_other: Any = None, *, measured: Any = None, groups: Any = None) -> Report:  # type: ignore[override]
        """Test the method's assumptions on pairs, and say what they identify."""
        return super().diagnose(X, X_other=X_other, measured=measured, groups=groups)

    def to_arviz(  # type: ignore[override]
        self,
        X: Any,
        X_other: Any = None,
        *,
        method: str = "laplace",
        num_draws: int | None = None,
        random_state: int | None = 0,
    ) -> Any:
        """As for the other estimators. The variables of ``X_other``, if it is given, end in ``_other``."""
        return super().to_arviz(X, X_other=X_other, method=method, num_draws=num_draws, random_state=random_state)

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return [Pairs(shared_dim=options["shared_dim"], kind=options["kind"])]
