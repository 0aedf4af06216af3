"""One way from factors to rows, and the first half of every warm start: codes that hold the factors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import pandas as pd
import torch
from torch import Tensor, nn

from pyrocrl.diagnostics.checks import Check
from pyrocrl.diagnostics.tolerances import EXPLAINED
from pyrocrl.geometry.outliers import clustered_rows
from pyrocrl.inference import ranks
from pyrocrl.inference.backbones import Backbone
from pyrocrl.inference.encoders import Encoder, Flow
from pyrocrl.inference.fit import Fit
from pyrocrl.inference.guides import Preparation, RowGuide
from pyrocrl.inference.isolation import isolated
from pyrocrl.inference.training import FitOptions, Schedule
from pyrocrl.io.rows import Rows
from pyrocrl.io.spec import DataSpec
from pyrocrl.io.stored import chunk_rows, read, some_rows
from pyrocrl.mixing import checks
from pyrocrl.mixing.affine import explains
from pyrocrl.mixing.calibration import Validation
from pyrocrl.mixing.charts import Chart
from pyrocrl.mixing.codes import Codes, affine_codes
from pyrocrl.mixing.factor_checks import each_factor
from pyrocrl.mixing.networks import make_backbone, make_decoder
from pyrocrl.mixing.pretraining import PretrainingLoss
from pyrocrl.mixing.sizing import span
from pyrocrl.mixing.wide_code import Wide
from pyrocrl.mixing.working import Working, start_preparation, working_values
from pyrocrl.models.latent import Frame, LatentModel
from pyrocrl.models.likelihoods import LIKELIHOODS, NegativeBinomialLikelihood, has_gaps
from pyrocrl.progress import stage

# Beyond this many factors a neural decoder gets neither a polynomial start nor a flow.
MAX_FLOW_DIM = 12
# The warm start and the final description see this many rows, or cells. SVI draws on all of them.
_MAX_START_ROWS = 40_000
_MAX_START_CELLS = 20_000_000


class Guidance(Protocol):
    """What a mixing asks of the signatures. `pyrocrl.signatures.Signature` says what each answer means."""

    @property
    def holds_encoder(self) -> bool: ...
    @property
    def names(self) -> list[str]: ...
    def search(self, wide: Wide, rows: Rows, count: int) -> Tensor: ...
    def curved_values(self, wide: Wide, rows: Rows) -> Tensor | None: ...
    def unusable_rows(self, codes: Tensor) -> Tensor: ...
    def check_rows(self, rows: Rows) -> None: ...
    def revise_codes(self, rows: Rows, codes: Codes, fitting: Tensor) -> Codes: ...
    def pretraining(self, encoder: Encoder, rows: Rows) -> tuple[PretrainingLoss, Rows] | None: ...
    def fit_flow(self, flow: Flow, codes: Rows, fitting: Tensor) -> None: ...
    def straighten(self, charts: Sequence[Chart], targets: Tensor) -> Tensor | None: ...


class Started(NamedTuple):
    """The rows with their codes, which the frame makes white, and a mask of those that are usable.

    The codes are ``refined`` if Newton steps, and not the encoder alone, gave them.
    """

    rows: Rows
    usable: Tensor
    refined: bool


class Examination(NamedTuple):
    """The decoder's ``checks``, a mask of the rows that are no outliers, and whether the codes are surely affine."""

    checks: list[Check]
    usual: Tensor
    affine: bool


def start_rows(rows: Rows) -> int:
    return min(_MAX_START_ROWS, max(2000, _MAX_START_CELLS // rows.x.shape[1:].numel()))


@dataclass(frozen=True)
class Mixing:
    """A decoder, encoder and likelihood, as the options of those names ask. ``evidence`` is for the sizes.

    The rows are ``steps`` if they belong to sequences. The guide is then only part of a later one, which needs the
    encoder's own code of every step. Only a wide mixing has a ``width`` and nuisance. Its codes span the columns'
    ``directions``, of which a search among the nuisance found the first ``num_found``. With measured rows, a
    ``readout`` of ``readout_dim`` components adds its readings to the columns. The measured quantities are then at
    ``measured_directions``, with this ``validation``, and the mixing ``transfers`` if some domains had no such rows.
    """

    spec: DataSpec
    latent_dim: int
    degree: int
    decoder: str | nn.Module
    encoder: nn.Module | None
    likelihood: str
    evidence: pd.DataFrame | None = None
    steps: bool = False
    nuisance_dim: int = 0
    width: int = 0
    directions: Tensor | None = None
    num_found: int | None = None
    readout: Backbone | None = None
    readout_dim: int = 0
    measured_directions: Tensor | None = None
    validation: Validation | None = None
    transfers: bool = False
    outliers: str = "auto"
    # How much calibrated sensors may still vary a stable direction between domains, as a share of its variance.
    leeway: float = 0.0

    # Whether reconstruction alone keeps the codes an affine image of the factors.
    affine: ClassVar[bool] = False
    # Whether the codes are a chart of a curved surface.
    unrolled: ClassVar[bool] = False
    max_examined: ClassVar[int] = 20_000

    @property
    def misfits(self) -> bool:
        """Whether the choice of sizes showed that the rows hold more than the factors and noise."""
        if self.width or self.evidence is None:
            return bool(self.width)
        return self.evidence["unexplained"][self.evidence["chosen"]].max() > EXPLAINED

    @property
    def start_degree(self) -> int:
        """A neural decoder allows more factors than a polynomial start can handle."""
        return self.degree if self.decoder == "polynomial" or self.latent_dim <= MAX_FLOW_DIM else 1

    def check_networks(self) -> None:
        """Refuse a decoder or encoder that does not suit the rows."""
        width, shape = self.spec.num_columns, self.spec.image_shape
        with isolated():
            if self.decoder != "polynomial" or shape:
                make_decoder(self.decoder, self.latent_dim, width, self.degree, shape)
            make_backbone(self.encoder, width, shape)

    def build(self, make_prior: Callable[[Frame], nn.Module], holds_encoder: bool) -> Fit:
        """Create untrained programs."""
        dim, width, shape = self.latent_dim, self.spec.num_columns, self.spec.image_shape
        frame, decoder = Frame(dim), self._make_decoder()
        extra = self.spec.side.covariate_dim
        nuisance = nn.Linear(extra, width, bias=False) if extra else None
        likelihood = LIKELIHOODS[self.likelihood](1 if shape else width)
        model = LatentModel(make_prior(frame), frame, decoder, likelihood, nuisance=nuisance)
        flow = Flow(dim) if holds_encoder and not self.affine and dim <= MAX_FLOW_DIM else None
        encoder = Encoder(width, dim, backbone=self._make_backbone(), flow=flow)
        preparation = Preparation(width, extra) if extra or self.spec.scaling.counts else None
        return Fit(self.spec, model, RowGuide(encoder, model, preparation))

    @stage("Warm start")
    def codes(self, fit: Fit, rows: Rows, held: Tensor, signatures: Guidance, options: FitOptions) -> Started:
        """Start the encoder, and a decoder that inverts it, on the rows that are not ``held`` out."""
        inputs, work = self._prepared(fit, rows)
        if (backbone := fit.guide.encoder.backbone) is not None:
            sample = some_rows(inputs.x, 500)
            backbone.start_from(sample)
            if hasattr(fit.model.decoder, "start_from"):
                fit.model.decoder.start_from(fit.model.likelihood.target(sample.mean(0)))
        if options.init == "random":
            fit.guide.refines = "none"  # an untrained decoder would lead the steps astray
            return Started(fit.with_codes(rows), torch.ones(len(rows), dtype=torch.bool), False)
        codes, usable = self._start(fit, rows, inputs, work, held, signatures, options)
        refined = fit.guide.refines == "all" or (work is not None and has_gaps(read(rows.x)))
        return Started(fit.with_codes(rows) if refined else rows.having(code=codes), usable, refined)

    def with_searched(self, rows: Rows) -> Rows:
        """Add the values that a search among nuisance ``proposed``, and any ``readings`` of measured quantities."""
        return rows

    def searched_again(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor | None:
        """The rows' factors, as far as a search among nuisance on other rows spans them, if there was one."""
        return None

    def holds_encoder(self, signatures: Guidance) -> bool:
        """Under a neural decoder, reconstruction would undo what labels or pairs identified."""
        return signatures.holds_encoder and not self.affine

    def too_wide(self, rows: Rows) -> bool:
        """Whether there are so many columns for each row that an encoder, once solved for, could learn only noise."""
        return self.affine and self.spec.num_columns > max(2000, len(rows))

    def starts_on_all(self, rows: Rows) -> bool:
        return self.steps or len(rows) <= start_rows(rows)

    def max_held_out(self, rows: Rows) -> int:
        return max(100, min(2048, start_rows(rows) // 10))

    def batch_size(self, usual: int) -> int:
        return min(usual, max(128, chunk_rows(self.spec.num_columns)))

    def schedule(self, row_size: int, options: FitOptions) -> Schedule:
        # A thousandth of a nat for each column is a 0.1% change in the noise. An unsolved frame crosses plateaus.
        warm = options.init == "geometric"
        tolerance, patience = (0.02 + 1e-3 * row_size, 1) if warm else (0.05, 5)
        return Schedule(
            options.max_steps,
            options.batch_size,
            20 if warm and self.affine else 40,
            patience,
            tolerance=tolerance,
            warm=warm,
        )

    def rates(self, noise: float, init: str) -> tuple[float, float]:
        """The decoder's and the encoder's learning rates. Steps larger than the noise would undo a good start."""
        rate = (3e-3 if init == "random" else 1e-3) * noise
        return rate, rate * min(1, 1000 / self.spec.num_columns)  # the steps of all its inputs add up

    def screen(self, fit: Fit, rows: Rows, signatures: Guidance) -> Tensor:
        """Mask the rows that are no gross outliers, in one pass."""
        return torch.ones(len(rows), dtype=torch.bool)

    def should_refine(self, fit: Fit, rows: Rows) -> bool:
        """Whether the trained guide should take Newton steps for every row."""
        return fit.guide.refines == "all"

    def findings(self, fit: Fit, rows: Rows) -> list[str]:
        """What `fit` warns of."""
        return []

    def checks(self, fit: Fit, rows: Rows, signatures: Guidance) -> Examination:
        """Test the decoder on rows with codes."""
        usual = torch.ones(len(rows), dtype=torch.bool)
        degree = self.degree if self.decoder == "polynomial" else None
        count = self.spec.affordable_rows(3000, 2) // rows.x.shape[1:-1].numel()
        some = rows[torch.randperm(len(rows))[:count].sort().values].flat()
        found = fit.decoded(some)
        left, keep = found.lack_of_fit(self.degree), found.usual
        results = [checks.explains_data(left, degree), checks.above_noise(found)]
        values = working_values(some, self.spec.scaling.counts, 100).values
        if degree and results[0].passed and not self.width:
            results += checks.none_to_spare(values, self.latent_dim, degree, left.share)
            results.append(checks.none_left_out(values, self.latent_dim, degree))
        if degree and degree > 1 and not self.width:
            results.append(checks.pays_its_way(values, self.latent_dim, degree))
        if degree:
            env = some.env if signatures.holds_encoder and "env" in some.tensors else None
            results = each_factor(results, found, fit.model.frame, env, signatures.names)
        affine = bool(degree) or (
            explains(found.codes[keep], values[keep], self.start_degree)
            and not explains(found.codes[keep], values[keep], 1)
        )
        return Examination(results, usual if keep.all() else self.screen(fit, rows, signatures), affine)

    def _make_decoder(self) -> nn.Module:
        return make_decoder(self.decoder, self.latent_dim, self.spec.num_columns, self.degree, self.spec.image_shape)

    def _kept(self, x: Tensor, ordinary: Tensor) -> Tensor:
        """Mask the rows that are not set aside: the ``ordinary`` ones, and any cluster of like rows."""
        return torch.ones_like(ordinary) if self.outliers == "keep" else ordinary | clustered_rows(x, ~ordinary)

    def _start(
        self,
        fit: Fit,
        rows: Rows,
        inputs: Rows,
        work: Working | None,
        held: Tensor,
        signatures: Guidance,
        options: FitOptions,
    ) -> tuple[Tensor, Tensor]:
        """Return the encoder's code of each of the ``inputs``, and the usable rows' mask."""
        raise NotImplementedError

    @torch.no_grad()
    def _prepared(self, fit: Fit, rows: Rows) -> tuple[Rows, Working | None]:
        """Start whatever concerns counts and covariates. Return what the encoder reads, and the working values."""
        flat, counts, model, preparation = rows.flat(), self.spec.scaling.counts, fit.model, fit.guide.preparation
        x = read(flat.x)
        work = working_values(flat, counts, span(self.latent_dim, self.start_degree))
        if preparation is not None:
            start_preparation(preparation, flat, counts)
        if work.slope is not None:
            model.nuisance.weight.copy_(work.slope.T)
        if counts:
            fit.guide.refines = "all"
            model.likelihood.usual_total.fill_(0 if "size" in flat.given else preparation.shares.sum())
        if isinstance(model.likelihood, NegativeBinomialLikelihood) and work.excess is not None:
            model.likelihood.log_excess.copy_(work.excess.log())
        inputs = preparation(x, **flat.given).nan_to_num() if counts else work.values
        return rows.having(x=inputs.reshape(rows.x.shape), covariates=None, size=None), work

    def _make_backbone(self) -> Backbone | None:
        return make_backbone(self.encoder, self.spec.num_columns, self.spec.image_shape)

    def _solve(self, rows: Rows, work: Working, held: Tensor, signatures: Guidance) -> tuple[Codes, Tensor, Tensor]:
        """Fit a polynomial. Return the codes, the usable rows, and the positions of the views to start networks on."""
        # Each view of a row, where there are several, is a row to the decoder.
        views, env = rows.x.shape[1:-1].numel(), rows.env if "env" in rows.tensors else None
        codes = affine_codes(work.values, (~held).repeat_interleave(views), self.latent_dim, self.start_degree, env)
        usable = (
            self._kept(work.values, codes.inliers & ~signatures.unusable_rows(codes.values)).reshape(-1, views).all(1)
        )
        signatures.check_rows(rows[usable])
        codes = signatures.revise_codes(rows.having(x=work.values.reshape(rows.x.shape)), codes, usable & ~held)
        chosen = (usable & ~held).repeat_interleave(views).nonzero().squeeze(1)
        return codes, usable, chosen[torch.randperm(len(chosen))[:20_000]]

    @torch.no_grad()
    def _encoded(self, fit: Fit, inputs: Rows) -> Tensor:
        """Each rank encodes its share of the rows."""
        share = inputs[slice(*(len(inputs) * (ranks.rank() + k) // ranks.world_size() for k in (0, 1)))]
        return torch.cat(ranks.gather(share.mapped(lambda part: fit.guide.encoder.eval()(read(part.x)))))
