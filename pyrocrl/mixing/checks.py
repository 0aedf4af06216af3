"""Whether the decoder explains the data with the right number of factors, and whether each factor stands."""

import torch
from torch import Tensor

from pyrocrl.diagnostics.checks import COMPLETE, CONSTRAINED, EXPLAINS, SPARE, Check
from pyrocrl.diagnostics.tolerances import (
    EXPLAINED,
    EXPLAINED_BY_NETWORK,
    LEFT_IN_IMAGES,
    MIN_LEFT_OUT,
    MIN_SIGNAL,
    SPARE_MARGIN,
    SPARE_RATIO,
)
from pyrocrl.geometry.components import signal_rank
from pyrocrl.geometry.linear import covariance, inverse_root
from pyrocrl.inference.residuals import Decoded, LackOfFit
from pyrocrl.mixing.sizing import MAX_TERMS_EACH, directions_seen, span, unexplained, usual_rows


def explains_data(found: LackOfFit, degree: int | None) -> Check:
    """``degree`` is that of a polynomial decoder, and ``None`` for a network."""
    advice = "Raise latent_dim. If a batch effect is to blame, name it in covariates."
    if found.curved > 0.5 * found.shared:
        advice = "Raise max_steps." if degree is None else f"Try degree={degree + 1}, or decoder='mlp'."
        advice += " If that does not help, raise latent_dim."
    finding = f"The decoder leaves structure in its residuals, {found.share:.1%} of the signal, that is not noise."
    limit = EXPLAINED_BY_NETWORK if degree is None else EXPLAINED
    return Check(EXPLAINS, "all columns", found.share, limit, True, finding, advice)


def explains_images(x: Tensor, reconstructions: Tensor) -> Check:
    left = float((x - reconstructions).square().mean() / x.var(0).mean().clamp_min(1e-12))
    finding = f"The reconstructions miss {left:.0%} of the images' variance."
    advice = "Raise max_steps, or latent_dim."
    return Check(EXPLAINS, "all pixels", left, LEFT_IN_IMAGES, True, finding, advice)


def above_noise(rows: Decoded) -> Check:
    """The share of signal in the direction of the codes that has least. A spare factor only fits noise."""
    spread = rows.scale_tril[rows.usual].double()
    posterior_variance = (spread @ spread.mT).median(0).values
    whitener = inverse_root(covariance(rows.codes[rows.usual].double()) + posterior_variance)
    share = 1 - float(torch.linalg.eigvalsh(whitener @ posterior_variance @ whitener)[-1])
    finding = f"One direction of the factors is mostly noise: only {max(share, 0):.0%} of its variance is signal."
    advice = "Lower latent_dim, or set it to 'auto'."
    return Check(SPARE, "signal in the faintest direction", share, MIN_SIGNAL, False, finding, advice)


def none_left_out(values: Tensor, latent_dim: int, degree: int) -> Check:
    """However faint, a direction above the noise that the polynomial cannot span may be a factor."""
    seen, spanned = signal_rank(usual_rows(values), MIN_LEFT_OUT), span(latent_dim, degree)
    finding = f"The rows vary above their noise in {seen} directions, and the factors span only {spanned}."
    advice = "Raise latent_dim or degree, or set nuisance_dim='auto'."
    return Check(COMPLETE, "directions above the noise", seen, spanned, True, finding, advice, [])


def none_to_spare(values: Tensor, latent_dim: int, degree: int, share: float) -> list[Check]:
    """If the rows span few enough directions for one factor fewer, fit that. ``share`` is the decoder's misfit."""
    values = usual_rows(values)
    # In few columns a smaller polynomial can pass near any rows, which shows nothing.
    narrow = values.shape[1] < min(3 * latent_dim, span(latent_dim - 1, degree) + 2)
    if latent_dim == 1 or narrow or signal_rank(values) > span(latent_dim - 1, degree):
        return []
    finding = f"{latent_dim - 1} factors explain the data as well as {latent_dim} do, so at least one is spare."
    advice, limit = "Lower latent_dim, or set it to 'auto'.", SPARE_RATIO * share + SPARE_MARGIN
    smaller = min(1.0, unexplained(values, latent_dim - 1, degree))
    return [Check(SPARE, "lack of fit with one factor fewer", smaller, limit, False, finding, advice)]


def pays_its_way(values: Tensor, latent_dim: int, degree: int) -> Check:
    """Reconstruction fixes the factors up to an affine map only if the rows show the polynomial's terms."""
    seen, terms = directions_seen(usual_rows(values)), span(latent_dim, degree)
    finding = f"A polynomial of {terms} terms can bend rows that vary in {seen} directions into almost any shape."
    advice = "Lower degree or latent_dim, or set them to 'auto'."
    return Check(CONSTRAINED, "terms for each direction", terms / seen, MAX_TERMS_EACH, True, finding, advice)
