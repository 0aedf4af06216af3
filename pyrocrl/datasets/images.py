"""Images with known factors. ``X`` is uint8, and ``mixing`` draws the image for any factors."""

from dataclasses import dataclass
from functools import partial

import networkx as nx
import numpy as np
from scipy.special import ndtr
from sklearn.datasets import load_digits

from pyrocrl.datasets.causal import Experiments
from pyrocrl.datasets.domains import Domains
from pyrocrl.datasets.drawing import draw_balls, draw_sprites, draw_squares
from pyrocrl.datasets.simulation import Simulation
from pyrocrl.docstrings import documented
from pyrocrl.io.options import check_choice, check_counts

_BALL_FACTORS = ["x1", "y1", "x2", "y2"]
_SPRITE_LEVELS = np.array([3, 6, 40, 32, 32])


def make_balls(
    num_rows: int = 20_000,
    *,
    law: str = "uniform",
    num_values: int = 3,
    hard: bool = False,
    size: int = 64,
    random_state: int | None = None,
) -> Experiments:
    """Simulate two balls, after Ahuja, Mahajan, Wang and Bengio (ICML 2023). The factors are x1, y1, x2 and y2.

    Half the rows are the control. In each of the others one factor is pinned at one of ``num_values`` places.

    Parameters
    ----------
    law
        ``"uniform"``, or ``"linear"`` or ``"nonlinear"``, in which the first ball's place picks the second's quadrant.
    hard
        Give every image its own textured background, and every ball its own brightness and radius.
    """
    check_counts(num_rows=num_rows, num_values=num_values, size=size)
    check_choice("law", law, ("uniform", "linear", "nonlinear"))
    rng = np.random.default_rng(random_state)
    levels = np.linspace(0.25, 0.75, num_values) if num_values > 1 else np.array([0.5])
    plans = {f"{name}={level:.4g}": (name, float(level)) for name in _BALL_FACTORS for level in levels}
    plan, treated = np.divmod(rng.permutation(num_rows) % (2 * len(plans)), 2)
    pinned = (plan[:, None] // num_values == np.arange(4)) & (treated[:, None] == 1)
    held = levels[plan % num_values, None]
    Z = np.where(pinned, held, rng.uniform(0.1, 0.9, (num_rows, 4)))
    graph = nx.empty_graph(_BALL_FACTORS, nx.DiGraph)
    if law != "uniform":
        beyond = (Z[:, :2].sum(1) if law == "linear" else 1.25 * np.square(Z[:, :2]).sum(1)) >= 1
        Z[:, 2:] = rng.uniform(0.1, 0.5, (num_rows, 2)) + 0.4 * np.column_stack([~beyond, beyond])
        Z = np.where(pinned, held, Z)
        graph.add_edges_from((cause, effect) for cause in _BALL_FACTORS[:2] for effect in _BALL_FACTORS[2:])
    colours = np.array([(2, 156, 154), (222, 100, 100)]) / 255
    mixing = partial(draw_balls, size=size, colours=colours)
    if hard:
        brightness, radii = rng.uniform(0.6, 1.1, (num_rows, 2, 1)), rng.uniform(0.06, 0.11, (num_rows, 2))
        X = draw_balls(Z, size, colours * brightness, radii, rng.uniform(0.3, 1, (num_rows, 3, 8, 8)))
    else:
        X = mixing(Z)
    env = np.where(treated, np.array(list(plans))[plan], "ctrl")
    targets, values = {label: [name] for label, (name, _) in plans.items()}, {k: v for k, (_, v) in plans.items()}
    return Experiments(X, Z, mixing, env, targets, values, graph, None)


def make_ball_domains(
    num_rows: int = 20_000,
    *,
    num_domains: int = 16,
    law: str = "independent",
    overlap: bool = False,
    size: int = 64,
    random_state: int | None = None,
) -> Domains:
    """Simulate a stable red ball and an unstable blue one, after Ahuja, Mansouri and Wang (AISTATS 2024).

    The red one is uniform on (0.58, 0.82)², and the blue one in a box drawn for each domain. Under ``law="dynamic"`` a
    coin shifts the blue one by a fifth of the red one's place, backwards if it would leave the view. As published, the
    red ball is redrawn while it touches the blue one, which makes it depend a little on the domain. With ``overlap``
    it is exactly stable, and hides the blue one instead.
    """
    check_counts(num_rows=num_rows, num_domains=num_domains, size=size)
    check_choice("law", law, ("independent", "dynamic"))
    rng = np.random.default_rng(random_state)
    env = rng.permutation(num_rows) % num_domains
    # Two sorted draws from the shortened range are uniform over the boxes that are at least 0.32 wide.
    low, high = np.sort(rng.uniform(0.08, 0.6, (2, num_domains, 2)), 0)
    stable, unstable = rng.uniform(0.58, 0.82, (num_rows, 2)), rng.uniform(low[env] + 0.08, high[env] + 0.24)

    def touching(blue: np.ndarray) -> np.ndarray:
        return (np.linalg.norm(stable - blue, axis=1, keepdims=True) < 0.16) & (not overlap)

    for _ in range(100):
        stable = np.where(touching(unstable), rng.uniform(0.58, 0.82, stable.shape), stable)
    if law == "dynamic":
        shift, unshifted = 0.2 * stable * rng.integers(2, size=(num_rows, 1)), unstable
        for moved in (unshifted - shift, unshifted + shift):
            allowed = (np.abs(moved - 0.5) <= 0.42).all(1, keepdims=True) & ~touching(moved)
            unstable = np.where(allowed, moved, unstable)
    Z, mixing = np.column_stack([stable, unstable]), partial(_red_over_blue, size=size)
    return Domains(mixing(Z), Z, mixing, env, 2)


def _red_over_blue(Z: np.ndarray, size: int) -> np.ndarray:
    return draw_balls(Z[:, [2, 3, 0, 1]], size, np.array([(0, 10, 255), (255, 0, 0)]) / 255)


@documented(Simulation)
@dataclass(frozen=True)
class ColouredDigits(Simulation):
    """Images of digits whose colour depends on the domain. ``Z`` holds each one's red, green and blue.

    Parameters
    ----------
    mixing
        Colours all the digits that were simulated, so it takes a row for each, even after `split`.
    env
        Each row's domain, as an integer, ``(rows,)``.
    source, digit
        The position of each row's grey image among those given, and its class, each ``(rows,)``.

    Examples
    --------
    >>> data = crl.datasets.make_coloured_digits(random_state=0)
    >>> data.X.shape, data.Z.shape
    ((1797, 8, 8, 3), (1797, 3))
    """

    env: np.ndarray
    source: np.ndarray
    digit: np.ndarray


def make_coloured_digits(
    images: np.ndarray | None = None,
    digit: np.ndarray | None = None,
    *,
    num_domains: int = 16,
    copies: int = 1,
    random_state: int | None = None,
) -> ColouredDigits:
    """Colour grey digits, scikit-learn's by default, with each channel uniform on an interval drawn for each domain.

    Each digit appears ``copies`` times, in rows next to each other. Splitting off a multiple of ``copies`` rows thus
    leaves no digit on both sides. ``mixing`` colours the same digits anew.
    """
    check_counts(num_domains=num_domains, copies=copies)
    if images is None:
        digits = load_digits()
        images, digit = digits.images, digits.target
    if digit is None or np.ndim(images) != 3 or np.shape(digit) != (len(images),):
        raise ValueError("Pass grey images of shape (rows, height, width), and one class for each in digit.")
    rng = np.random.default_rng(random_state)
    source = rng.permutation(len(images)).repeat(copies)
    env = rng.permutation(len(source)) % num_domains
    low, high = np.sort(rng.random((2, num_domains, 3)), 0)
    grey = (np.asarray(images) / np.max(images)).astype(np.float32)[source]
    Z, mixing = rng.uniform(low[env], high[env]), partial(_colour, np.where(grey > 0.3, grey, 0))
    return ColouredDigits(mixing(Z), Z, mixing, env, source, np.asarray(digit)[source])


def _colour(grey: np.ndarray, Z: np.ndarray) -> np.ndarray:
    return (grey[..., None] * (255 * Z[:, None, None]).astype(np.float32)).round().astype(np.uint8)


def make_sprites(
    num_rows: int = 20_000,
    *,
    correlation: float = 0.9,
    independent: float = 0.0,
    size: int = 64,
    random_state: int | None = None,
) -> Simulation:
    """Simulate one grey sprite an image, whose shape, scale, orientation, x and y are all correlated.

    As in Wang and Jordan (JMLR 2024), equicorrelated normals are clipped at their 10% and 90% points and cut into the
    3, 6, 40, 32 and 32 levels of dSprites. Such a sample never reaches most corners of the support. It does if a share
    ``independent`` of the rows is drawn with no correlation.
    """
    check_counts(num_rows=num_rows, size=size)
    if not 0 <= correlation < 1:
        raise ValueError(f"correlation must be at least 0 and below 1, got {correlation!r}.")
    if not 0 <= independent <= 1:
        raise ValueError(f"independent must be a share from 0 to 1, got {independent!r}.")
    rng = np.random.default_rng(random_state)
    shared, own = rng.standard_normal((num_rows, 1)), rng.standard_normal((num_rows, 5))
    tied = correlation * (rng.random((num_rows, 1)) >= independent)
    position = (tied**0.5 * shared + (1 - tied) ** 0.5 * own) / (2 * 1.2816) + 0.5
    Z = np.floor(position * _SPRITE_LEVELS).clip(0, _SPRITE_LEVELS - 1) / (_SPRITE_LEVELS - 1)
    mixing = partial(draw_sprites, size=size)
    return Simulation(mixing(Z), Z, mixing)


def make_squares(
    num_rows: int = 5000, *, correlation: float = 0.6, size: int = 32, random_state: int | None = None
) -> Simulation:
    """Simulate one square an image, whose x, y and size are correlated and yet take every combination of values.

    Each is uniform. In a quarter of the rows they are independent, and in the rest a normal copula ties them so that
    every pair has the given ``correlation`` over all rows.
    """
    check_counts(num_rows=num_rows, size=size)
    if not 0 <= correlation < 0.75:
        raise ValueError(f"correlation must be at least 0 and below 0.75, got {correlation!r}.")
    rng = np.random.default_rng(random_state)
    tied = 2 * np.sin(np.pi / 6 * correlation / 0.75) * (rng.random((num_rows, 1)) < 0.75)
    Z = ndtr(tied**0.5 * rng.standard_normal((num_rows, 1)) + (1 - tied) ** 0.5 * rng.standard_normal((num_rows, 3)))
    mixing = partial(draw_squares, size=size)
    return Simulation(mixing(Z), Z, mixing)
