"""Rows that are already changes from a control, one or a few for each condition."""

from collections.abc import Callable
from typing import Any

import pyro
from torch import Tensor

from pyrocrl.diagnostics.checks import UNIDENTIFIED, Assessment, Claim
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import read
from pyrocrl.models.evidence import sample_frame
from pyrocrl.signatures.base import Factors, Signature

_BY_SPARSITY = Claim(
    UNIDENTIFIED,
    "It is a programme: a direction of the responses, turned so that it loads on few columns. That rests on a prior.",
    "For causal factors and their graph, fit the control's rows and the replicates without relative.",
)


def varimax(loadings: Tensor, weight: float) -> Callable[[], None]:
    r"""A program whose frame turns ``loadings``, ``(columns, factors)``, by the criterion of Kaiser (1958).

    It maximises :math:`\sum_k \text{var}_j L_{jk}^2` over rotations.
    """

    def program() -> None:
        squares = (loadings @ orthonormal(sample_frame(loadings.shape[1]))).square()
        pyro.factor("sparse loadings", weight * (squares - squares.mean(0)).square().sum())

    return program


class Changes(Signature):
    """The signature of ``Interventional(relative=True)``. Such rows show no spread within a condition, so no SCM."""

    reads_dose = True

    def __init__(self, control: Any = "ctrl", separator: str | None = None) -> None:
        self.control, self.separator = control, separator

    def evidence(self, codes: Tensor, rows: Rows) -> Callable[[], None]:
        return varimax(read(rows.x).nan_to_num().T @ codes / len(codes), len(codes))

    def assess(self, factors: Factors) -> Assessment:
        return Assessment([_BY_SPARSITY] * len(factors.names))
