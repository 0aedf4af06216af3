"""Factors that are independent given a label."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Assessment, min_rows
from pyrocrl.diagnostics.report import Picture
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.pretraining import Labels, PretrainingLoss, fit_flow, labelled_entropy
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.domains import DomainPrior
from pyrocrl.models.latent import Frame
from pyrocrl.signatures.base import Factors, Identification, Signature
from pyrocrl.signatures.canonical import canonical_form
from pyrocrl.signatures.modulation import Modulation, assess_modulation, unmodulated_blocks
from pyrocrl.signatures.searches import differing_directions


class Auxiliary(Signature):
    """Factors that are independent given the label ``env``, as in the iVAE of Khemakhem et al. (AISTATS 2020).

    Assumes that no two factors' variances keep one ratio under all labels. They are then identified up to order, shift
    and scale. For mixing that is not polynomial pass ``decoder="mlp"``, and expect to need more than twice as many
    labels as factors. The prior does the identifying, so there is no penalty.

    Attributes
    ----------
    blocks_
        Groups of factors that the labels do not tell apart.

    Examples
    --------
    >>> data = crl.datasets.make_modulated(1000, 2, num_domains=5, num_columns=10, random_state=0)
    >>> crl.CausalRepresentation([crl.signatures.Auxiliary()], 2, progress=False).fit(data.X, data.env).blocks_
    []
    """

    label = "env"
    precedence = 3
    premise = "the true factors are independent given the label"
    holds_encoder = True
    refittable = True
    pools_labels = True

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        found = differing_directions(wide, rows.env, count)[0]
        # Labels of a few rows show only the strongest differences, so the count of those is no count of the factors.
        return (
            found if found.shape[1] == count or rows.env.bincount()[rows.env].median() >= min_rows(1) else found[:, :0]
        )

    def evidence(self, codes: Tensor, rows: Rows) -> Modulation:
        return Modulation.of(codes, rows.env)

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        directions = super().identify(codes, rows.having(proposed=None), fixed).directions
        return Identification(None if directions is None else _ordered(directions, codes, rows))

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        directions = super().guess(codes, rows).directions
        return Identification(None if directions is None else _ordered(directions, codes, rows))

    def prior(self, frame: Frame) -> nn.Module:
        return DomainPrior(self.setting.latent_dim, 0, len(self.setting.labels), independent=True)

    def start_prior(self, factors: Factors) -> nn.Module:
        factors.prior.start_from(factors.z, factors.env)
        return factors.prior

    def finish_prior(self, factors: Factors) -> nn.Module:
        blocks = unmodulated_blocks(factors.z, factors.env)
        self.found = self.found.having(blocks_=[[factors.names[j] for j in block] for block in blocks])
        return self.start_prior(factors)

    def assess(self, factors: Factors) -> Assessment:
        return assess_modulation(factors.z, factors.env, factors.names)

    def findings(self, factors: Factors) -> list[str]:
        if not (blocks := self.found.evidence["blocks_"]):
            return []
        whole = len(blocks[0]) == self.setting.latent_dim
        scope = "nothing is identified" if whole else "they are identified only as blocks"
        return [f"The labels do not change the variances of {blocks} differently, so {scope}."]

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        shown = pd.factorize(labels)[0] < 40
        ranges = {"Z": sample.iloc[shown, :8], "env": labels[shown]}
        return [("The first factors under each label. Each needs its own pattern of widths.", "domain_ranges", ranges)]

    def pretraining(self, encoder: Encoder, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        return Labels(encoder, len(self.setting.labels)), rows

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        fit_flow(flow, Rows(x=codes.code, env=codes.env)[fitting], partial(labelled_entropy, independent=True))


def _ordered(directions: Tensor, codes: Tensor, rows: Rows) -> Tensor:
    return directions @ canonical_form(codes @ directions, rows.x)[0]
