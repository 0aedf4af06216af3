"""Causally connected factors, from experiments."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pyrocrl.docstrings import documented
from pyrocrl.estimators.one_signature import OneSignature
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Interventions, Signature
from pyrocrl.signatures.changes import Changes


@documented(Interventions, CausalRepresentation)
@dataclass(eq=False, repr=False)
class Interventional(OneSignature):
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

    control: Any = "ctrl"
    targets: Mapping[Hashable, Any] | None = None
    values: Mapping[Hashable, Any] | None = None
    kind: str | Mapping[Hashable, str] = "auto"
    _: KW_ONLY
    direction: Mapping[Hashable, int] | None = None
    required: Any = None
    forbidden: Any = None
    mechanisms: str = "auto"
    separator: str | None = None
    relative: bool = False
    penalty_weight: float = 10.0

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        if options["relative"]:
            return [Changes(options["control"], options["separator"])]
        return [Interventions(**{name: options[name] for name in Interventions().get_params()})]
