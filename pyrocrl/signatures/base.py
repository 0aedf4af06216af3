"""A signature: one kind of evidence, with its solver, prior, penalties and checks side by side."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from torch import Tensor, nn
from torch.nn.functional import normalize

from pyrocrl.diagnostics.checks import BLOCK, IDENTIFIED, Assessment
from pyrocrl.diagnostics.report import Picture
from pyrocrl.geometry.linear import affine_regression, random_rotation, whiten
from pyrocrl.geometry.subspaces import orthonormal
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.frame import find_mode
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.mixing.base import Mixing
from pyrocrl.mixing.charts import Chart
from pyrocrl.mixing.codes import Codes
from pyrocrl.mixing.pretraining import PretrainingLoss
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.models.latent import Frame
from pyrocrl.models.penalties import Penalty
from pyrocrl.models.priors import MixturePrior
from pyrocrl.signatures.canonical import canonical_form, canonical_rest
from pyrocrl.signatures.subspace import Proposal, select_subspace


@dataclass(frozen=True, eq=False)
class Identification:
    """What a signature found in the codes.

    Parameters
    ----------
    directions
        ``(latent_dim, count)``: the factors are ``codes @ directions``. Fewer than ``latent_dim`` are completed by
        uncorrelated ones. ``None`` leaves the codes as they are.
    blocks
        Groups of those columns, each identified together. By default every column is identified by itself.
    names
        A name for every factor, in place of ``z0, z1, ...``.
    evidence
        Plain values, arrays, tensors and tables that the model file keeps. Those whose keys end in an underscore
        become attributes of the estimator.

    Examples
    --------
    >>> crl.signatures.Identification(torch.eye(3)[:, :2], evidence={"count_": 2}).groups
    [[0], [1]]
    """

    directions: Tensor | None = None
    blocks: Sequence[Sequence[int]] | None = None
    names: Sequence[str] | None = None
    evidence: Mapping[str, Any] = field(default_factory=dict)

    @property
    def groups(self) -> list[list[int]]:
        """``blocks``, with the default spelt out."""
        count = 0 if self.directions is None else self.directions.shape[1]
        return [[j] for j in range(count)] if self.blocks is None else [list(block) for block in self.blocks]

    def having(self, **evidence: Any) -> "Identification":
        """The same result with more evidence."""
        return replace(self, evidence={**self.evidence, **evidence})


@dataclass(frozen=True)
class Setting:
    """What a signature is told of the fit. ``labels`` are the values of the label that it reads, by their codes."""

    mixing: Mixing
    labels: list[Hashable]
    init: str
    max_steps: int
    penalty_weight: float

    @property
    def latent_dim(self) -> int:
        return self.mixing.latent_dim


@dataclass(frozen=True, eq=False)
class Factors:
    """The factors of some rows, as a signature is shown them.

    Attributes
    ----------
    z
        ``(rows, latent_dim)`` in the order of the signature's directions, or ``(pairs, 2, latent_dim)`` if paired.
    names
        The name of each column.
    held
        Masks the rows to judge on. In `diagnose` that is all: a signature that is not ``refittable`` gets factors in
        frames that were solved for without each row's fold. `fit` also shows it the rows that networks never saw.
    rows
        The standardised cells ``x``, and each row's label code ``env`` if the signature reads a label.
    prior, frame
        The model's. They are ``None`` where another signature supplied the prior.
    again
        In `diagnose`, for a ``refittable`` signature, the standardised factors in frames that were solved for without
        each row's fold.
    error
        For the signature that supplies the prior, the covariance of a row's error in ``z``.

    Examples
    --------
    >>> def assess(self, factors):
    ...     unseen = factors.z[factors.held]
    """

    z: Tensor
    names: list[str]
    held: Tensor
    rows: Rows
    prior: Any = None
    frame: Any = None
    error: Any = None
    again: Tensor | None = None

    @property
    def env(self) -> Tensor:
        return self.rows.env

    def turned(self, weight: Tensor, bias: Tensor | float = 0.0) -> "Factors":
        """Change the model's factors to ``z @ weight + bias``, and return them. Only the prior's supplier can."""
        self.frame.compose(weight, bias)
        return replace(self, z=self.frame(self.rows.code).detach(), error=weight.T @ self.error @ weight)


def searched_span(codes: Tensor, rows: Rows) -> Tensor:
    """An orthonormal basis of the directions that a search among nuisance found, or of all if there was none."""
    if "proposed" not in rows.tensors:
        return torch.eye(codes.shape[-1])
    return orthonormal(affine_regression(codes, rows.get("proposed"))[0])


class Signature(BaseEstimator):
    """One kind of evidence that singles factors out. Subclass it, and define `evidence` and `assess`.

    The constructor only stores options, as in scikit-learn. A fit works on a copy, which it gives a `Setting` as
    ``setting`` and the latest `Identification` as ``found``. Whatever must outlive the fit belongs in its evidence.

    Attributes
    ----------
    label
        ``"env"`` or ``"domain"`` if it needs that label. Either reaches it as ``rows.env``.
    paired
        Whether it needs ``X_other``. Its codes and factors then have an axis for the two views.
    penalty_weight, batch_size
        The estimator's defaults for those options.
    precedence
        Of several signatures, the first with the highest precedence supplies the prior.
    holds_encoder
        Whether its evidence fixes the codes under a neural decoder too, by `fit_flow`. SVI then holds the encoder.
    anchors
        Whether it knows values of factors. It then solves last, and its directions and names hold over the others'.
    pools_labels
        Whether it accepts labels with too few rows for a covariance of their own.
    reads_dose
        Whether it takes a ``dose`` in its rows. Its prior then gets that as a keyword.
    premise
        What its claims rest on that no data can test, as a clause for the verdict's first sentence.
    refittable
        Whether `identify` works with factors in place of the cells ``rows.x``, and on any part of the rows. Refits
        then give its directions a posterior, and `diagnose` asks that they find each factor again.

    Examples
    --------
    >>> from pyrocrl.signatures import Assessment, Check, Claim, Signature
    >>> class Skewed(Signature):
    ...     def evidence(self, codes, rows):
    ...         def program():
    ...             frame = torch.linalg.qr(crl.models.sample_frame(codes.shape[1])).Q
    ...             pyro.factor("skew", len(codes) * (codes @ frame).pow(3).mean(0).square().sum())
    ...
    ...         return program
    ...
    ...     def assess(self, factors):
    ...         skews = factors.z[factors.held].pow(3).mean(0).abs().tolist()
    ...         checks = [
    ...             Check("It is skewed", name, skew, 0.5, False, f"{name} is symmetric.", "Add labels.", [j])
    ...             for j, (name, skew) in enumerate(zip(factors.names, skews))
    ...         ]
    ...         return Assessment([Claim("identified", "It is skewed.")] * len(skews), checks)
    >>> model = crl.CausalRepresentation([Skewed()], latent_dim=3)
    """

    label: ClassVar[str | None] = None
    paired: ClassVar[bool] = False
    penalty_weight: ClassVar[float] = 10.0
    batch_size: ClassVar[int] = 512
    precedence: ClassVar[int] = 1
    holds_encoder: ClassVar[bool] = False
    anchors: ClassVar[bool] = False
    pools_labels: ClassVar[bool] = False
    reads_dose: ClassVar[bool] = False
    refittable: ClassVar[bool] = False
    premise: ClassVar[str] = ""

    setting: Setting
    found: Identification

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, remedy in {"frame_errors": "set refittable = True", "wants_curve": "pass decoder='mlp'"}.items():
            if name in vars(cls):
                raise TypeError(f"{cls.__name__}.{name} would be ignored. Delete it, and {remedy}.")

    def evidence(self, codes: Tensor, rows: Rows) -> Callable[..., Any]:
        """Return a Pyro program of white ``codes``, with a site ``"frame"`` whose mode turns them into the factors.

        It is a function without arguments, or a `pyrocrl.models.Evidence`. Penalties are ``pyro.factor`` statements.
        """
        raise NotImplementedError(f"{type(self).__name__} must define evidence(codes, rows), or identify.")

    def identify(self, codes: Tensor, rows: Rows, fixed: Identification) -> Identification:
        """Solve for the factors, an affine image of the white ``codes``: by default, the mode of `evidence`.

        ``fixed`` holds the directions that earlier signatures settled. Ignoring it is safe: the results are merged.
        Among nuisance, ``rows.get("proposed")`` holds the values along any directions that `search` found.
        """
        if not (basis := searched_span(codes, rows)).shape[1]:
            return Identification(basis)
        start = fixed.evidence.get("start")
        sites = None if start is None else {"frame": basis.T @ start[:, : basis.shape[1]]}
        return Identification(
            basis @ normalize(find_mode(self.evidence(codes @ basis, rows), start=sites).frame.float(), dim=0)
        )

    def assess(self, factors: Factors) -> Assessment:
        """Test the assumptions. Return a claim for each factor, and the checks on which the claims rest."""
        raise NotImplementedError(f"{type(self).__name__} must define assess(factors).")

    def search(self, wide: Wide, rows: Rows, count: int, taken: Tensor) -> Tensor:
        """Among nuisance, return up to ``count`` directions of the wide code for which there is evidence, best first.

        `identify` then works in their span, which is completed by the leading components. ``taken`` holds what earlier
        signatures found. This also decides the number of factors, so it may use the options but not ``setting``.
        """
        return select_subspace(self, wide, rows, count, taken)

    def proposals(self, wide: Wide, rows: Rows) -> Sequence[Proposal]:
        """For the default `search`, functions from a wide code and its rows to promising directions, simplest first."""
        return []

    def contrast(self, values: Tensor, rows: Rows) -> Tensor:
        """How clearly each column of standardised ``values`` shows this signature. Up to 1 is too little to matter."""
        raise NotImplementedError(f"{type(self).__name__} has proposals, so it must define contrast(values, rows).")

    def null(self, wide: Wide, rows: Rows) -> tuple[Wide, Rows]:
        """The same rows without the signature: with shuffled labels if it reads any, and else with normal codes."""
        if self.label:
            return wide, rows.having(env=rows.env[torch.randperm(len(rows))])
        return Wide(whiten(torch.randn_like(wide.codes)), wide.scale), rows

    def prior(self, frame: Frame) -> nn.Module:
        """An untrained module from ``env``, or ``None``, to the law of a row's factors. By default it prefers none."""
        return MixturePrior(self.setting.latent_dim, frame=frame)

    def penalties(self, prior: Any) -> dict[str, Penalty]:
        """The penalties, by the names of their sites."""
        return {}

    def bound(self, setting: Setting) -> Self:
        """The copy that a fit works on."""
        bound = copy(self)
        bound.setting = setting
        bound.found = bound.declare()
        return bound

    def order_labels(self, labels: list[Hashable]) -> list[Hashable]:
        """Check the labels that were seen, and put them in the order that the signature needs."""
        if len(labels) < 2:
            raise ValueError(
                f"{self.label} has only the label {labels[0]!r}, and {type(self).__name__} compares at least two. For "
                "rows from one source, use IndependentSupport."
            )
        return labels

    def reading(self, spec: DataSpec) -> DataSpec:
        """Say how later labels are read, once `order_labels` has ordered them."""
        return spec

    def declare(self) -> Identification:
        """Check the options against the setting. Return what they say by themselves, which `prior` may then use."""
        return Identification()

    def guess(self, codes: Tensor, rows: Rows) -> Identification:
        """Stand in for `identify` under ``init="affine"``, by a random rotation, and under ``init="random"``."""
        return replace(
            self.found, directions=random_rotation(codes.shape[-1]) if self.setting.init == "affine" else None
        )

    def fixes(self, factors: Factors) -> list[list[int]]:
        """The blocks of ``found`` that are sound enough to be kept when signatures combine."""
        verdicts = self.assess(factors).factor_table(factors.names)["verdict"]
        return [block for block in self.found.groups if verdicts.iloc[block].isin([IDENTIFIED, BLOCK]).all()]

    def start_prior(self, factors: Factors) -> nn.Module:
        """Return a prior that is fitted to the factors, before SVI. By default ``prior.start_from(z)`` does that.

        If `identify` decides the prior's shape, build a new one here from ``self.prior(factors.frame)``.
        """
        if hasattr(factors.prior, "start_from"):
            factors.prior.start_from(factors.z.flatten(0, -2))
        return factors.prior

    def canonical(self, factors: Factors) -> tuple[Tensor, Tensor]:
        """The weight and bias that give trained factors a reproducible order, sign and scale."""
        z, x, solved = factors.z, factors.rows.x, sum(map(len, self.found.groups))
        if self.setting.mixing.width and solved < z.shape[-1]:
            return canonical_rest(z, x, solved, reorder=self.found.names is None)
        singles = self.found.groups in ([], [[j] for j in range(self.setting.latent_dim)])
        return canonical_form(z, x, reorder=singles and self.found.names is None)

    def finish_prior(self, factors: Factors) -> nn.Module:
        """Return the prior of the canonical factors. One that lives on the code, behind the frame, is so already."""
        on_code = getattr(factors.prior, "frame", None) is not None
        return factors.prior if on_code else self.start_prior(factors)

    def observed(self, columns: list[int]) -> nn.Module | None:
        """The model's ``assay``, if the signature observes factors. Its own order of them is ``columns``."""
        return None

    def units(self, factors: Factors) -> tuple[Tensor, Tensor] | None:
        """The shift and scale that give finished factors their real units, NaN for those that have none."""
        return None

    def rescale_prior(self, factors: Factors, loc: Tensor, scale: Tensor) -> nn.Module:
        """Return the prior of finished factors that have just been shifted and scaled."""
        return self.finish_prior(factors)

    def curved_values(self, wide: Wide, rows: Rows) -> Tensor | None:
        """Under a neural decoder, the values of its first factors in a table's rows, if it can predict them."""
        return None

    def review(self, factors: Factors) -> Identification:
        """Return ``found`` with the evidence that only trained factors give."""
        return self.found

    def findings(self, factors: Factors) -> list[str]:
        """What the fit could not identify, for the user to be warned of."""
        return []

    def pictures(self, sample: pd.DataFrame, labels: np.ndarray, prior: Any) -> list[Picture]:
        """What the report shows of a ``sample`` of the factors."""
        return []

    def draw(self, prior: Any, num_rows: int, held: Mapping[int, float]) -> Tensor:
        """Draw factors from the prior. With no causal links, holding one leaves the others as they were."""
        z = prior(None).sample((num_rows,))
        for index, value in held.items():
            z[:, index] = value
        return z

    def unusable_rows(self, codes: Tensor) -> Tensor:
        """Mask the rows that the decoder explains but the signature cannot use."""
        return torch.zeros(len(codes), dtype=torch.bool)

    def revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes:
        """Improve on the codes that reconstruction alone gave, using the rows masked by ``fitting``."""
        return codes

    def pretraining(self, encoder: Encoder, rows: Rows) -> tuple[PretrainingLoss, Rows] | None:
        """How the labels can train a backbone, and on which rows, if they suffice to find every factor."""
        return None

    def straighten(self, charts: Sequence[Chart], targets: Tensor) -> Tensor | None:
        """Under curved mixing with no labels, the factors of the rows ``targets``, from one of their ``charts``.

        `identify` is then given those factors, which need not be white. With ``None`` it gets the first chart, white.
        """
        return None

    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None:
        """Train the flow to make the white ``codes.code`` affine in the factors, on the rows masked by ``fitting``."""
        raise NotImplementedError(f"{type(self).__name__} sets holds_encoder, so it must define fit_flow.")
