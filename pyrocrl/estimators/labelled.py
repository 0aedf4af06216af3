"""The base of estimators that take a label for each row."""

from collections.abc import Hashable
from typing import Any, Self

from torch import Tensor

from pyrocrl.estimators import fitting
from pyrocrl.estimators.base import LatentEstimator
from pyrocrl.inference.batches import Rows
from pyrocrl.inference.starts.unbending import labelled_entropy
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import check_sizes, code_labels, ordered, read_labels


class LabelledEstimator(LatentEstimator):
    """Adds ``env`` to `LatentEstimator`.

    Attributes
    ----------
    environments_
        The labels. ``model_`` takes a row's position in this list as its ``env``.
    """

    environments_: list[Hashable]
    _saved = (*LatentEstimator._saved, "environments_")

    def fit(self, X: Any, env: Any = None) -> Self:
        """Fit to rows ``X`` with one label each in ``env``. Labels may be of any hashable type."""
        draft, x = fitting.begin(self, X)
        draft.environments_ = ordered(read_labels(env, len(x))[1])
        draft._check_setting()
        rows = Rows(x=x, env=code_labels(env, len(x), draft.environments_))
        draft._check_usable(rows)
        fitting.complete(self, draft, rows)
        return self

    def fit_transform(self, X: Any, env: Any = None) -> Any:
        """Fit, then return the factors of the same rows."""
        return self.fit(X, env).transform(X)

    def prepare(self, X: Any, env: Any = None) -> dict[str, Tensor]:
        return self._rows(X, env).read()

    def score(self, X: Any, env: Any = None) -> float:
        """Return the mean ELBO of a row, in the data's units and without penalties. Higher is better.

        Without ``env``, rows are scored under the law that `sample` draws from.
        """
        return self._score(self._rows(X, env))

    def _rows(self, X: Any, env: Any) -> Rows:
        x = self._standardize(X)
        return Rows(x=x) if env is None else Rows(x=x, env=code_labels(env, len(x), self.environments_))

    def _entropy(self, z: Tensor, env: Tensor) -> Tensor:
        return labelled_entropy(z, env)

    def _check_usable(self, rows: Rows) -> None:
        check_sizes(rows.env, self.environments_, self.latent_dim)

    def _check_setting(self) -> None:
        """Check the setting's own options against ``environments_``, which this may reorder."""
        if len(self.environments_) < 2:
            raise ValueError(
                f"env has only the label {listing(self.environments_)}, and {type(self).__name__} compares at least "
                "two. For rows from one source, use IndependentSupport."
            )
