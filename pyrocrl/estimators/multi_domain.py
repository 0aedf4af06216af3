"""Stable and unstable factors, from many domains."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import nn

from pyrocrl.docstrings import documented
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Domains, Signature


@documented(Domains, CausalRepresentation)
class MultiDomain(CausalRepresentation):
    """Separate the factors that are the same in every domain from those that are not.

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_domains(2000, 2, num_domains=6, num_columns=10, random_state=0)
    >>> model = crl.MultiDomain(2, progress=False, random_state=0).fit(data.X, data.env)
    >>> model.transform(data.X)[:, : model.stable_dim_].shape
    (2000, 1)
    """

    def __init__(
        self,
        latent_dim: int | str = "auto",
        stable_dim: int | str = "auto",
        invariance: str | Sequence[str] = ("support", "distribution"),
        *,
        nuisance_dim: int | str = "auto",
        decoder: str | nn.Module = "auto",
        encoder: nn.Module | None = None,
        degree: int | str = "auto",
        likelihood: str = "normal",
        covariates: Hashable | Sequence[Hashable] | None = None,
        size_factors: Hashable | None = None,
        penalty_weight: float = 10.0,
        outliers: str = "auto",
        init: str = "geometric",
        num_restarts: int = 1,
        max_steps: int = 3000,
        batch_size: int | None = None,
        device: str = "cpu",
        n_jobs: int | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        progress: bool = True,
        random_state: int | None = None,
    ) -> None:
        self._keep_options(locals())

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return [Domains(stable_dim=options["stable_dim"], invariance=options["invariance"])]
