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


class Changes(Signature):
    r"""The signature of ``Interventional(relative=True)``. Such rows show no spread within a condition, so no SCM.

    The frame maximises :math:`\sum_k \operatorname{var}_j L_{jk}^2` over rotations, for the covariances :math:`L`,
    ``(columns, factors)``, of the columns with white factors (varimax: Kaiser, 1958).
    """

    reads_dose = True

    def __init__(self, control: Any = "ctrl", separator: str | None = None) -> None:
        self.control, self.separator = control, separator

    def evidence(self, codes: Tensor, rows: Rows) -> Callable[[], None]:
        loadings = read(rows.x).nan_to_num().T @ codes / len(codes)

        def program() -> None:
            squares = (loadings @ orthonormal(sample_frame(codes.shape[1]))).square()
            pyro.factor("sparse loadings", len(codes) * (squares - squares.mean(0)).square().sum())

        return program

    def assess(self, factors: Factors) -> Assessment:
        return Assessment([_BY_SPARSITY] * len(factors.names))
