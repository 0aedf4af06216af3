"""The base of estimators that take a label for each row."""

from collections.abc import Hashable
from typing import Any, Self

from torch import Tensor

from pyrocrl.diagnostics.report import Report
from pyrocrl.estimators import fitting
from pyrocrl.estimators.diagnosis import Diagnosis
from pyrocrl.estimators.posterior import Examined
from pyrocrl.inference.batches import Rows
from pyrocrl.io.arrays import listing
from pyrocrl.io.labels import check_sizes, code_labels, labels_in, ordered, read_labels
from pyrocrl.io.matrices import row_names, without_columns
from pyrocrl.mixing.flows import labelled_entropy


class LabelledEstimator(Diagnosis):
    """Adds ``env`` to `LatentEstimator`.

    Attributes
    ----------
    environments_
        The labels. ``model_`` takes a row's position in this list as its ``env``.
    """

    environments_: list[Hashable]
    _saved = (*Diagnosis._saved, "environments_")

    def fit(self, X: Any, env: Any = None) -> Self:
        """Fit to rows ``X`` with one label each in ``env``.

        Labels may be of any hashable type. ``env`` may also name a column of a DataFrame, or of an AnnData's ``obs``.
        """
        draft, rows = fitting.begin(self, X, env)
        env = labels_in(X, env)
        draft.environments_ = ordered(read_labels(env, len(rows))[1])
        rows = rows.having(env=code_labels(env, len(rows), draft.environments_))
        fitting.settle_size(draft, rows)
        draft._check_setting()
        rows = rows.having(env=code_labels(env, len(rows), draft.environments_))  # the check may have reordered them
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
        rows = self._standardize(without_columns(X, [env] if isinstance(env, str) else []))
        return rows if env is None else rows.having(env=code_labels(labels_in(X, env), len(rows), self.environments_))

    def diagnose(self, X: Any, env: Any = None) -> Report:
        """Test the method's assumptions on rows ``X`` with labels ``env``, and say what they identify.

        ``X`` may be the training rows: the checks that overfitting could pass then use only the rows that training held
        out. If `fit` took the labels from a column, so does this.
        """
        self._check_fitted()
        if env is None and self._side.env is None:
            raise ValueError(f"{type(self).__name__}'s assumptions are about the labels. Call diagnose(X, env).")
        return super().diagnose(X, self._side.env if env is None else env)

    def _examine(self, X: Any, env: Any) -> Examined:
        if env is None:
            return super()._examine(X, None)
        rows = self._rows(X, env)
        return Examined(rows, row_names(X, len(rows)), rows.env, self.environments_)

    def _entropy(self, z: Tensor, env: Tensor) -> Tensor:
        return labelled_entropy(z, env)

    def _check_usable(self, rows: Rows) -> None:
        check_sizes(rows.env, self.environments_, self.latent_dim_)

    def _check_setting(self) -> None:
        """Check the setting's own options against ``environments_``, which this may reorder."""
        if len(self.environments_) < 2:
            raise ValueError(
                f"env has only the label {listing(self.environments_)}, and {type(self).__name__} compares at least "
                "two. For rows from one source, use IndependentSupport."
            )
