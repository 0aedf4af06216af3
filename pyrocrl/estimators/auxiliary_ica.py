"""Factors that are independent given a label."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pyrocrl.docstrings import documented
from pyrocrl.estimators.one_signature import OneSignature
from pyrocrl.estimators.representation import CausalRepresentation
from pyrocrl.signatures import Auxiliary, Signature


@documented(Auxiliary, CausalRepresentation)
@dataclass(eq=False, repr=False)
class AuxiliaryICA(OneSignature):
    """Recover factors that are independent given a label, as in the iVAE of Khemakhem et al. (AISTATS 2020).

    {assumptions}

    Examples
    --------
    >>> data = crl.datasets.make_modulated(1000, 2, num_domains=5, num_columns=10, random_state=0)
    >>> model = crl.AuxiliaryICA(2, progress=False, random_state=0).fit(data.X, data.env)
    >>> crl.metrics.mcc(data.Z, model.transform(data.X)) > 0.95
    True
    """

    penalty_weight: None = field(init=False)

    def _signatures(self, options: Mapping[str, Any]) -> Sequence[Signature]:
        return [Auxiliary()]
