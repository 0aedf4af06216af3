"""Stable and unstable factors, from many domains."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pyrocrl.docstrings import documented
from pyrocrl.estimators.one_signature import OneSignature
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Domains, Signature


@documented(Domains, CausalRepresentation)
@dataclass(eq=False, repr=False)
class MultiDomain(OneSignature):
    """Separate the factors that are the same in every domain from those that are not.

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_domains(2000, 2, num_domains=6, num_columns=10, random_state=0)
    >>> model = crl.MultiDomain(2, progress=False, random_state=0).fit(data.X, data.env)
    >>> model.transform(data.X)[:, : model.stable_dim_].shape
    (2000, 1)
    """

    stable_dim: int | str = "auto"
    invariance: str | Sequence[str] = ("support", "distribution")
    _: KW_ONLY
    penalty_weight: float = 10.0

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return [Domains(stable_dim=options["stable_dim"], invariance=options["invariance"])]
