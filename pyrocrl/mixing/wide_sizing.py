"""Whether to model nuisance, and how many factors there is evidence for beside it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyrocrl.budgets import FEW_ROWS, SOLVER_ROWS
from pyrocrl.diagnostics.tolerances import EXPLAINED, MAX_LEFT, MIN_DEGREE_GAIN, MIN_READING_GAIN
from pyrocrl.geometry.components import distinct_columns, signal_rank
from pyrocrl.geometry.linear import affine_regression, least_squares, whiten
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.choose import choose
from pyrocrl.inference.isolation import isolated
from pyrocrl.io.options import is_auto
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.affine import log_residual
from pyrocrl.mixing.base import Mixing, start_rows
from pyrocrl.mixing.calibration import calibrate
from pyrocrl.mixing.codes import affine_codes
from pyrocrl.mixing.polynomial import PolynomialMixing
from pyrocrl.mixing.readings import with_readings
from pyrocrl.mixing.sizing import MAX_AUTO_DEGREE, MAX_AUTO_DIM, span, unexplained, usual_rows
from pyrocrl.mixing.wide import WideMixing
from pyrocrl.mixing.wide_code import Wide, wide_width, widen
from pyrocrl.mixing.working import working_values
from pyrocrl.progress import stage

# From a wide code, its rows and the most directions wanted, to those for which the signatures have evidence.
Search = Callable[[Wide, Rows, int], Tensor]

# Without labels, what the signatures leave is returned too, as principal components, for this many factors in all.
_MIN_RETURNED = 16
# Rows that a linear code explains whole lose factors to the nuisance only where the search has this many for each.
_ROWS_TO_PRUNE = 50


@stage("Looking for nuisance")
def with_nuisance(narrow: Mixing, options: Mapping[str, Any], rows: Rows, search: Search, domain: str | None) -> Mixing:
    """Return a `WideMixing` if the options ask for one, or if the rows hold more than the ``narrow`` mixing spans.

    ``domain`` names the rows' label that tells instruments or sites apart, if they have one.
    """
    wanted, auto_dim, spec = options["nuisance_dim"], is_auto(options["latent_dim"]), narrow.spec
    if narrow.width or not _may_widen(narrow, options):
        return narrow
    with isolated(), torch.enable_grad():
        rows = rows[rows.some(min(SOLVER_ROWS, start_rows(rows)))]
        values, explained = working_values(rows, spec.scaling.counts, 100).values, _explains(narrow, EXPLAINED / 30)
        width, least = wide_width(values[:: 1 + len(values) // 3000]), max(1, len(spec.measured))
        reads = bool(spec.measured) and len(rows.x.shape) == 2 and not spec.scaling.counts
        needed = cache(partial(_is_needed, narrow, values, rows, wanted, reads))
        if not is_auto(wanted):
            width = max(width, wanted + (1 if auto_dim else narrow.latent_dim))
        elif not (_leaves_directions(narrow, values, width, explained, auto_dim) or needed()):
            return narrow
        labelled, everyone = "env" in rows.tensors, torch.ones(len(values), dtype=torch.bool)
        wide, weight, ordinary = widen(values, everyone, max(width, least if auto_dim else narrow.latent_dim), labelled)
        keep, width = ordinary.reshape(len(rows), -1).all(1), len(wide.scale)
        most = min(MAX_AUTO_DIM, width - (0 if is_auto(wanted) else wanted)) if auto_dim else narrow.latent_dim
        if not is_auto(wanted) and not 0 < most <= width - wanted:
            raise ValueError(f"nuisance_dim={wanted} and the factors exceed the {width} directions of X. Lower it.")
        directions = search(wide.of(rows).select(keep), (rows.having(measured=None) if reads else rows)[keep], most)
        found, fills = directions.shape[1], auto_dim and is_auto(wanted) and not labelled and len(rows.x.shape) == 2
        dim = max(found, least, min(most, max(_MIN_RETURNED, 2 * found) if fills else narrow.latent_dim * (not found)))
        if not ((_prunes(narrow, found, explained, len(rows), fills) if auto_dim else most < width) or needed()):
            return narrow
        if (dim := dim if auto_dim else most) >= width and not (fills or reads):
            return narrow
        more: dict[str, Any] = {"directions": weight @ wide.leading(directions, dim), "num_found": found}
        if reads:
            labels = rows.get(domain) if domain else None
            more = with_readings(values, rows, weight @ wide.leading(directions, width), found, dim, auto_dim, labels)
        features = more["readout"](values) if reads else values
        z, values = (each[ordinary] for each in (features @ more["directions"], values))
        (degree, residuals), dim = _degree(whiten(z.double()).float(), values, options["degree"]), z.shape[1]
        room = width - dim if degree == 1 else min(width - dim, signal_rank(residuals[:3000]))
    count = max(0, min(room, spec.num_varying - dim - 2)) if is_auto(wanted) else wanted
    row = {"latent_dim": dim, "degree": degree, "nuisance_dim": count, "directions": span(dim, degree) + count}
    table = pd.DataFrame([{**row, "directions_seen": width, "with_evidence": more["num_found"], "chosen": True}])
    if narrow.evidence is not None:
        table = pd.concat([narrow.evidence.assign(chosen=False, nuisance_dim=0), table], ignore_index=True)
    more |= {"latent_dim": dim, "degree": degree, "nuisance_dim": count, "width": width, "evidence": table}
    more["num_found"] = more["num_found"] if found or fills or reads else None
    return WideMixing(**vars(replace(narrow, **more)))


def _may_widen(narrow: Mixing, options: Mapping[str, Any]) -> bool:
    wanted, scaling = options["nuisance_dim"], narrow.spec.scaling
    suited = isinstance(narrow, PolynomialMixing) and options["init"] != "random"
    if not is_auto(wanted) and wanted and not suited:
        raise ValueError(
            f"nuisance_dim={wanted} needs a table, the polynomial decoder, the built-in encoder and a warm start. "
            "Leave it out, or raise latent_dim instead."
        )
    # Counts and binary cells show their directions too faintly to be searched unasked.
    return suited and wanted != 0 and not (is_auto(wanted) and (scaling.counts or scaling.bounded))


def _is_needed(narrow: Mixing, x: Tensor, rows: Rows, wanted: int | str, reads: bool) -> bool:
    return not is_auto(wanted) or (reads and _outgrows_regression(narrow, x, rows))


def _outgrows_regression(narrow: Mixing, x: Tensor, rows: Rows) -> bool:
    """Whether the narrow code misses part of the rows, has too many directions for a line, or bends the quantities.

    A line on a linear code is the simpler reading, and wins a tie. One on a polynomial code must earn its place.
    """
    if (explains := _explains(narrow, EXPLAINED)) is not True:
        return explains is False
    measured, dim, degree = rows.get("measured"), narrow.latent_dim, narrow.degree
    if degree == 1 and (~measured.isnan()).sum(0).min() < 5 * dim:
        return True
    known = ~measured.isnan().all(1)
    x, rows = x[kept := known | (torch.arange(len(x)) % (1 + len(x) // FEW_ROWS) == 0)], rows[kept]
    codes = affine_codes(x, torch.ones(len(x), dtype=torch.bool), dim, degree).values
    curved, gains = (calibrate(x, rows).unseen - measured[kept]).square(), []
    for column, errors in zip(measured[kept].T, curved.T, strict=True):
        weight, bias = affine_regression(codes[seen := ~column.isnan()], column[seen, None])
        straight = (codes[seen] @ weight + bias - column[seen, None]).var()
        gains.append((straight / errors[seen].mean()).log() / 2)
    return bool(torch.stack(gains).mean() > (MIN_READING_GAIN if degree == 1 else -MIN_DEGREE_GAIN))


def _explains(narrow: Mixing, tolerance: float) -> bool | None:
    """Whether the choice of sizes found no lack of fit, or ``None`` if none was made."""
    if narrow.evidence is None:
        return None
    return not (narrow.evidence["unexplained"][narrow.evidence["chosen"]] > tolerance).any()


def _leaves_directions(narrow: Mixing, x: Tensor, width: int, explained: bool | None, auto_dim: bool) -> bool:
    spanned = span(narrow.latent_dim, narrow.degree)
    if auto_dim and narrow.degree == 1:
        return width > 3
    # With few columns the width is theirs, and says nothing of the signal.
    if width == int((distinct_columns(x) & (x.std(0) > 0)).sum()):
        return explained is False and width > spanned
    if width > spanned:
        # Gross rows, and the clipping that tames them, each add directions that are no nuisance.
        usual = usual_rows(x)
        width = min(width, signal_rank(usual))
        # Where too low a degree was asked for, the warning that names the right one helps more than nuisance would.
        for degree in range(narrow.degree + 1, MAX_AUTO_DEGREE + 1):
            if span(narrow.latent_dim, degree) == width and unexplained(usual, narrow.latent_dim, degree) <= EXPLAINED:
                return False
    if width > spanned + (0 if explained is False else max(2, spanned // 7)):
        return True
    if explained is not False or narrow.degree == 1 or width < narrow.latent_dim + 3:
        return False
    # A high degree can follow the large components of any rows. A true polynomial explains the small ones too.
    x = x[torch.randperm(len(x))[: max(1500, 5 * spanned)]]
    codes = affine_codes(x, torch.ones(len(x), dtype=torch.bool), narrow.latent_dim, narrow.degree)
    white = widen(x, codes.inliers, max(width, signal_rank(x[codes.inliers])))[0].codes[codes.inliers]
    left = float(log_residual(codes.values[codes.inliers].double(), white.double(), narrow.degree).exp())
    return left > MAX_LEFT * (1 - spanned / len(white))


def _prunes(narrow: Mixing, found: int, explained: bool | None, num_rows: int, fills: bool) -> bool:
    """Whether to prefer the ``found`` directions to the narrow code. Principal components beat a code that misfits.

    A linear code that nearly explains the rows also holds what no label moves, so only fewer directions beat it.
    """
    if narrow.degree == 1 and not fills and found >= narrow.latent_dim and _explains(narrow, EXPLAINED):
        return False
    if not explained or narrow.degree > 1:
        return found > 0 or (fills and not explained)
    seen = narrow.latent_dim
    return 0 < found <= min(seen - 3, 2 * seen // 3) and num_rows >= _ROWS_TO_PRUNE * seen


def _degree(z: Tensor, x: Tensor, given: int | str) -> tuple[int, Tensor]:
    """The lowest degree that no higher one clearly beats on held-out rows, and its residuals."""
    affordable = [d for d in range(2, MAX_AUTO_DEGREE + 1) if num_monomials(z.shape[1], d) < min(300, len(z) / 20)]
    degrees, held = [1, *affordable] if is_auto(given) else [int(given)], torch.arange(len(z)) % 4 == 0
    features = [monomials(z.clamp(-5, 5), degree) for degree in degrees]
    residuals = [x - each @ least_squares(each[~held], x[~held], ridge=1e-6) for each in features]
    # Each row's normal log-likelihood for one column, at the candidate's own noise.
    errors = [each[held].square().mean(1) + 1e-12 for each in residuals]
    best = choose([-(error / error.mean() + error.mean().log()) / 2 for error in errors], MIN_DEGREE_GAIN)
    return degrees[best], residuals[best]
