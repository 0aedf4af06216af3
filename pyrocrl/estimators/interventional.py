"""Causally connected factors, from experiments."""

import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import nn

from pyrocrl.docstrings import documented
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Interventions, Signature
from pyrocrl.signatures.changes import Changes


@documented(Interventions, CausalRepresentation)
class Interventional(CausalRepresentation):
    """Recover factors that cause each other, and their graph, from rows labelled by experiment.

    {assumptions}

    Parameters
    ----------
    relative
        Whether the rows are already changes from an untreated control, such as log ratios. No control rows or
        replicates are needed. `response` then predicts without an SCM, and the factors have sparse loadings.

    Examples
    --------
    >>> data = crl.datasets.make_interventions(300, 2, num_columns=10, random_state=0)
    >>> model = crl.Interventional(2, targets={"env1": "heat"}, progress=False, random_state=0).fit(data.X, data.env)
    >>> model.kinds_["env1"], model.counterfactual(data.X[:5], do={"heat": 1.0}).shape
    ('hard', (5, 10))
    """

    def __init__(
        self,
        latent_dim: int | str = "auto",
        control: Any = "ctrl",
        targets: Mapping[Hashable, Any] | None = None,
        values: Mapping[Hashable, Any] | None = None,
        kind: str | Mapping[Hashable, str] = "auto",
        *,
        direction: Mapping[Hashable, int] | None = None,
        required: Any = None,
        forbidden: Any = None,
        mechanisms: str = "auto",
        separator: str | None = None,
        relative: bool = False,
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
        if options["relative"]:
            return [Changes(options["control"], options["separator"])]
        return [Interventions(**{name: options[name] for name in Interventions().get_params()})]
