"""Factors that are independent given a label."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import nn

from pyrocrl.docstrings import documented
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Auxiliary, Signature


@documented(Auxiliary, CausalRepresentation)
class AuxiliaryICA(CausalRepresentation):
    """Recover factors that are independent given a label, as in the iVAE of Khemakhem et al. (AISTATS 2020).

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_modulated(1000, 2, num_domains=5, num_columns=10, random_state=0)
    >>> model = crl.AuxiliaryICA(2, progress=False, random_state=0).fit(data.X, data.env)
    >>> crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.95
    True
    """

    def __init__(
        self,
        latent_dim: int | str = "auto",
        *,
        nuisance_dim: int | str = "auto",
        decoder: str | nn.Module = "auto",
        encoder: nn.Module | None = None,
        degree: int | str = "auto",
        likelihood: str = "normal",
        covariates: Hashable | Sequence[Hashable] | None = None,
        size_factors: Hashable | None = None,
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
        return [Auxiliary()]
