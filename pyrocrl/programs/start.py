"""The warm start of any model: affine codes, their frame, and then the model's parameters and its guide."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrocrl.budgets import FEW_ROWS
from pyrocrl.fitting.representation import Representation
from pyrocrl.fitting.study import fit_representation
from pyrocrl.geometry.linear import covariance, least_squares, whiten
from pyrocrl.geometry.polynomial import monomials, num_monomials
from pyrocrl.inference.isolation import seeded, shielded
from pyrocrl.inference.program import Arrays, Program
from pyrocrl.inference.program_fit import pick
from pyrocrl.io.rows import Rows
from pyrocrl.mixing.codes import affine_codes
from pyrocrl.mixing.networks import nearest_linear, start_encoder
from pyrocrl.mixing.sizing import choose_size
from pyrocrl.mixing.working import working_values
from pyrocrl.models.decoders import PolynomialDecoder
from pyrocrl.programs.frame import FRAME_ROWS, Globals, PriorFrame, maximize, read_by, typical_others
from pyrocrl.programs.guide import AutoEncoder
from pyrocrl.signatures import Domains, Signature, Support

# The options of the built-in fit in which signatures find the factors.
_QUICK: dict[str, Any] = {
    **dict.fromkeys(("encoder", "covariates", "size_factors", "penalty_weight", "batch_size", "n_jobs", "checkpoint")),
    **{"decoder": "polynomial", "nuisance_dim": 0, "init": "geometric", "num_restarts": 1, "max_steps": 0},
    **{"device": "cpu", "progress": False, "random_state": 0, "likelihood": "normal"},
}


class Evidence(NamedTuple):
    """The ``signatures`` that were given or that factor ``statements`` stand for, and the array of their ``label``.

    ``stable`` holds the free coordinates that a statement of invariance is about.
    """

    signatures: list[Signature]
    statements: list[str]
    label: str | None
    stable: list[int]

    @classmethod
    def of(cls, program: Program, given: Sequence[Signature]) -> "Evidence":
        tagged = {name: site["infer"] for name, site in program.sites.items() if "signature" in site["infer"]}
        free = program.factors.free({name: site["value"] for name, site in program.sites.items()})
        signatures, stable = list(given), list[int]()
        for about in tagged.values():
            columns = (about["values"].detach()[:, :, None] == free[:, None]).all(0).nonzero()[:, 1].tolist()
            if about["signature"] == "invariance" and 0 < len(columns) < free.shape[1]:
                stable, own = columns, Domains(len(columns))
            elif about["signature"] == "support" and len(columns) == free.shape[1]:
                own = Support()
            else:
                continue
            signatures += [own] * (not any(isinstance(each, type(own)) for each in signatures))
        label = label_of(program) if any(each.label for each in signatures) else None
        return cls(signatures, list(tagged), label, stable)


def label_of(program: Program) -> str | None:
    """The argument ``env`` or else the first array of whole numbers that no site observes."""
    observed = [site["value"] for site in program.sites.values() if site["is_observed"]]
    whole = [
        name
        for name, each in program.arrays.items()
        if each.dim() == 1 and not each.is_floating_point()
        if not any(value.shape == each.shape and (value == each).all() for value in observed)
    ]
    return "env" if "env" in program.arrays else next(iter(whole), None)


def warm_start(
    model: Callable[..., Any], guide: AutoEncoder, *args: Any, signatures: Sequence[Signature] = (), **kwargs: Any
) -> None:
    """Set the model's parameters and the guide to the mode that its prior, factor statements and signatures single out.

    The rows must be a polynomial of the factors, plus the effects of any labels or covariates that the model adds to
    them. That fixes the factors up to an affine map. `pyrocrl.models.ioss_factor`, `pyrocrl.models.invariance_factor`
    and ``signatures`` then choose the frame. Without any of them, the model's prior does.

    Parameters
    ----------
    model, guide
        A function or module, and its `AutoEncoder`.
    args, kwargs
        The model's arguments, with all the rows.
    signatures
        Further kinds of evidence. One that needs labels reads the model's array of whole numbers.
    """
    if not isinstance(guide, AutoEncoder):
        raise ValueError("warm_start sets the weights of an AutoEncoder. Pass crl.inference.AutoEncoder(model).")
    given = guide.built(*args, **kwargs)
    with shielded(), seeded(int(torch.randint(2**31, ()))), torch.enable_grad():
        start(guide, {name: given[name] for name in guide.program.arrays}, signatures)


def start(guide: AutoEncoder, arrays: Arrays, signatures: Sequence[Signature], labels: Any = None) -> None:
    """``labels`` are the values behind the codes in the model's ``env``, which signatures' options may name."""
    program, some = guide.program, torch.randperm(len(arrays["x"]))[: 2 * FEW_ROWS].sort().values
    arrays, evidence = pick(arrays, some), Evidence.of(program, signatures)
    values, shared = _without_design(guide, arrays), Globals(program)
    degree = _degree(program, values)
    if evidence.signatures:
        builtin = signature_fit(evidence, values, arrays, program.factors.dim, degree, labels)
        codes = builtin.fit.transform(builtin.examine(values.numpy()).rows)
        others = [j for j in range(codes.shape[1]) if j not in evidence.stable]
        codes = ((codes - codes.mean(0)) / codes.std(0))[:, torch.tensor(evidence.stable + others).argsort()]
    else:
        codes = whiten(
            affine_codes(values, torch.ones(len(values), dtype=torch.bool), program.factors.dim, degree).values
        )
    few = slice(None, None, 1 + len(values) // FRAME_ROWS)
    frame = PriorFrame(program, pick(arrays, few), codes[few], shared, evidence.statements)
    weight, bias = frame.place(others) if evidence.signatures else frame.search()
    free = codes @ weight + bias
    _fit_parameters(guide, arrays, free, shared, evidence.statements)
    inputs = guide.inputs(arrays)
    guide.start.requires_grad_(True)
    linear = nearest_linear(inputs, free)
    is_linear = degree == 1 or (inputs @ linear[0] + linear[1] - free).var() < 1e-4 * free.var()
    start_encoder(guide.start, inputs, free, linear if is_linear else None)
    guide.start.requires_grad_(False)


def signature_fit(evidence: Evidence, x: Tensor, arrays: Arrays, dim: int, degree: int, labels: Any) -> Representation:
    """The built-in fit of rows ``x``, without SVI."""
    env = None if evidence.label is None else arrays[evidence.label].tolist()
    env = env if env is None or labels is None else [labels[code] for code in env]
    side = dict.fromkeys(("domain", "X_other", "measured", "data", "dose", "groups"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the verdict has it all
        options = _QUICK | {"latent_dim": dim, "degree": degree}
        return fit_representation("Your model", evidence.signatures, options, x.numpy(), env, **side).fitted


def _degree(program: Program, values: Tensor) -> int:
    decoders = [each for each in program.modules if isinstance(each, PolynomialDecoder)]
    if decoders:
        return decoders[0].degree
    return 1 if program.is_affine else choose_size(values, program.factors.dim, None).degree


@torch.no_grad()
def _without_design(guide: AutoEncoder, arrays: Arrays) -> Tensor:
    """Take the model's own group effects out of the rows, and return those complete and standardised."""
    x, design = arrays["x"], guide.design(arrays)
    if design.shape[1]:
        centred = (x - x.nanmean(0)).nan_to_num()
        guide.effects.copy_(least_squares((design - design.mean(0)).double(), centred.double(), 1e-6))
    left = x - design @ guide.effects
    guide.centre.copy_(left.nanmean(0).nan_to_num())
    guide.spread.copy_((left - guide.centre).square().nanmean(0).sqrt().nan_to_num().clamp_min(1e-6))
    if guide.program.support is constraints.nonnegative_integer and not guide.program.is_affine:
        return working_values(Rows(x=x), True, 60).values
    return working_values(Rows(x=(left - guide.centre) / guide.spread), False, 100).values


def _fit_parameters(guide: AutoEncoder, arrays: Arrays, free: Tensor, shared: Globals, without: Sequence[str]) -> None:
    """Maximise the joint density given the factors, and give the guide the spreads that its curvature shows."""
    program, few = guide.program, slice(None, None, 1 + len(free) // FRAME_ROWS)
    arrays, free = pick(arrays, few), free[few]
    share = len(free) / len(program.arrays["x"])
    others = typical_others(program, len(free))

    def density(free: Tensor = free, with_prior: bool = True) -> Tensor:
        values = program.factors.inside(free, 1e-3 * free.detach().std())[0] | shared.values() | others
        found = program.density(arrays, values, without)
        return found.of_rows + share * (found.shared + shared.log_volume()) if with_prior else found.of_rows

    _start_polynomial(program, arrays, program.factors.inside(free, 1e-6)[0] | shared.values() | others)
    # The joint density has a spike where effects and their spread are all 0, so a hierarchy is climbed level by level.
    tensors = [*program.tensors, *shared.raw.values()]
    lower = read_by(partial(density, with_prior=False), tensors)
    maximize(density, lower, 600, 1e-3 * len(free))
    maximize(density, [each for each in tensors if not any(each is other for other in lower)], 50, 0.01)
    point = free.clone().requires_grad_()
    (slope,) = torch.autograd.grad(density(point), point, create_graph=True)
    rows = [torch.autograd.grad(-column.sum(), point, retain_graph=True)[0].median(0).values for column in slope.T]
    sizes, axes = torch.linalg.eigh((torch.stack(rows) + torch.stack(rows).T).nan_to_num().double() / 2)
    precision = axes * sizes.abs() @ axes.T + covariance(free.double()).inverse()
    with torch.no_grad():
        guide.gain.copy_(torch.linalg.cholesky(precision.inverse()))
    if raw := [shared.raw[name] for name in guide.shared.sites]:
        slopes = torch.cat([each.flatten() for each in torch.autograd.grad(density(), raw, create_graph=True)])
        curvature = torch.zeros(len(slopes))
        for signs in torch.randint(2, (8, len(slopes))) * 2.0 - 1:  # Hutchinson's estimate of the diagonal
            changes = torch.autograd.grad(slopes @ signs, raw, retain_graph=True, materialize_grads=True)
            curvature -= signs * torch.cat([each.flatten() for each in changes]) / 8
        guide.shared.loc.data.copy_(torch.cat([each.detach().flatten() for each in raw]))
        guide.shared.log_scale.data.copy_(-(curvature.abs() / share).nan_to_num().clamp(1, 1e10).log() / 2)


@torch.no_grad()
def _start_polynomial(program: Program, arrays: Arrays, values: Arrays) -> None:
    """If the mean of ``x`` is a polynomial decoder's output plus anything else, solve for its coefficients."""
    decoder = next((each for each in program.modules if isinstance(each, PolynomialDecoder)), None)
    z, x = program.factors.columns(values), arrays["x"]
    if decoder is None or decoder.coefficients.shape != (num_monomials(z.shape[1], decoder.degree), x.shape[1]):
        return
    features, before = monomials(z, decoder.degree), (x - program.mean(arrays, values)).nan_to_num()
    decoder.coefficients.add_(step := least_squares(features.double(), before.double(), 1e-7).to(z))
    if not (x - program.mean(arrays, values)).nan_to_num().square().mean() < before.square().mean():
        decoder.coefficients.sub_(step)
