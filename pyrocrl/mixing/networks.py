"""The decoder and encoder that an estimator's options ask for, and their starting weights, given codes."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pyrocrl import budgets
from pyrocrl.geometry.components import principal_components
from pyrocrl.geometry.linear import affine_regression, least_squares
from pyrocrl.geometry.polynomial import monomials
from pyrocrl.inference.backbones import Backbone, ConvBackbone, OwnBackbone
from pyrocrl.inference.encoders import Encoder
from pyrocrl.inference.guides import AmortizedGuide
from pyrocrl.inference.newton import decoder_slopes
from pyrocrl.inference.training import Schedule, train
from pyrocrl.io.rows import Rows
from pyrocrl.io.stored import chunk_rows
from pyrocrl.models.decoders import ConvDecoder, MLPDecoder, PolynomialDecoder
from pyrocrl.models.latent import LatentModel

Shape = tuple[int, ...] | None
_MAX_COMPONENTS = 256


def make_decoder(decoder: str | nn.Module, latent_dim: int, num_columns: int, degree: int, shape: Shape) -> nn.Module:
    """``shape`` is that of an image, or ``None`` for vectors."""
    if isinstance(decoder, nn.Module):
        return _own_decoder(decoder, latent_dim, num_columns, shape)
    if decoder == "mlp":
        return MLPDecoder(latent_dim, num_columns)
    if decoder == "conv":
        if shape is None:
            raise ValueError(
                "decoder='conv' needs images, (rows, height, width[, channels]), but X has only rows and columns. "
                "Reshape X, or use decoder='mlp'."
            )
        return ConvDecoder(latent_dim, shape)
    if shape is not None:
        raise ValueError(
            f"X holds images of size {shape}, which decoder='polynomial' does not read. Use decoder='conv', or pass "
            "shape (rows, columns) with X.reshape(len(X), -1)."
        )
    return PolynomialDecoder(latent_dim, num_columns, degree)


def make_backbone(encoder: nn.Module | None, num_columns: int, shape: Shape) -> Backbone | None:
    """A user's module is copied, so that fitting leaves theirs alone."""
    if encoder is None:
        return None if shape is None else ConvBackbone(shape)
    try:
        return OwnBackbone(deepcopy(encoder).float().cpu(), num_columns, shape)
    except Exception as error:
        given = num_columns if shape is None else f"channels={(*shape, 1)[2]}, height={shape[0]}, width={shape[1]}"
        raise ValueError(f"encoder must map (rows, {given}) to (rows, features), but failed: {error}") from error


class _Flattened(nn.Module):
    """Reads a module's images as flat rows."""

    def __init__(self, module: nn.Module, channels_first: bool) -> None:
        super().__init__()
        self.module, self.channels_first = module, channels_first

    def forward(self, z: Tensor) -> Tensor:
        images = self.module(z.flatten(0, -2))
        return (images.movedim(1, -1) if self.channels_first else images).reshape(*z.shape[:-1], -1)


def _own_decoder(decoder: nn.Module, latent_dim: int, num_columns: int, shape: Shape) -> nn.Module:
    decoder = deepcopy(decoder).float().cpu().eval()
    planes = None if shape is None else ((*shape, 1)[2], *shape[:2])
    expected = (
        f"decoder must map (rows, latent_dim={latent_dim}) to (rows, {', '.join(map(str, planes or [num_columns]))})"
    )
    try:
        with torch.no_grad():
            found = tuple(decoder(torch.zeros(2, latent_dim)).shape)
    except Exception as error:
        raise ValueError(f"{expected}, but calling it failed: {error}") from error
    if found[1:] in (shape, planes):
        return _Flattened(decoder, found[1:] == planes)
    if found != (2, num_columns):
        raise ValueError(f"{expected}, but for 2 rows it returned shape {found}. Change its last layer.")
    return decoder


class _Regression(nn.Module):
    """The log of a network's squared error, so that the schedule's tolerance is a relative gain."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, target: Tensor) -> dict[str, Tensor]:
        return {"loss": (nn.functional.smooth_l1_loss(self.network(x), target, beta=0.3) + 1e-6).log()}


def start_encoder(encoder: Encoder, x: Tensor, codes: Tensor, linear: tuple[Tensor, Tensor] | None) -> None:
    """Make the encoder produce ``codes``, exactly if they are the ``linear`` map given."""
    if linear is None:
        _imitate(encoder, x, codes)
    else:
        assign(encoder.linear, *linear)


def nearest_linear(x: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias that best predict ``codes`` from the leading components of ``x``."""
    components = principal_components(x[:6000], min(_MAX_COMPONENTS, len(x) // 3))
    weight, bias = affine_regression((x @ components.axes).double(), codes.double(), ridge=1e-6)
    return components.axes @ weight.float(), bias.float()


def start_decoder(model: LatentModel, targets: Tensor, codes: Tensor) -> None:
    """Fit the decoder to ``targets``, which are in the units of its output."""
    if isinstance(model.decoder, PolynomialDecoder):
        features = monomials(codes.double(), model.decoder.degree)
        model.decoder.coefficients.data.copy_(least_squares(features, targets.double(), ridge=1e-9))
    else:
        _regress(model.decoder, codes, targets)


@torch.no_grad()
def start_noise(model: LatentModel, guide: AmortizedGuide, x: Tensor, codes: Tensor, trained: bool) -> None:
    """Set the noise and the posterior's spread. A decoder not yet ``trained`` would learn nothing from a wide one."""
    model.likelihood.start_from(x - model.decoder(codes))
    guide.shared_spread.copy_(_laplace_spread(model, codes[:256]) if trained else 0.03 * torch.eye(codes.shape[1]))


@torch.no_grad()
def assign(layer: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    layer.weight.copy_(weight.T)
    layer.bias.copy_(bias)


def _imitate(encoder: Encoder, x: Tensor, codes: Tensor) -> None:
    """Train the encoder to produce the codes.

    A faint factor lives in small principal components, which gradient descent would take very long to find. So a copy
    learns from half-whitened components, and that map is then folded into its first layers.
    """
    components = principal_components(x[: budgets.FEW_ROWS], _MAX_COMPONENTS)
    projection = components.axes / (components.scale + 3e-4).sqrt()
    projection = projection / ((x - components.centre) @ projection).std()
    inputs, copy = (x - components.centre) @ projection, Encoder(projection.shape[1], codes.shape[1])
    assign(copy.linear, *affine_regression(inputs.double(), codes.double(), ridge=1e-4))
    _regress(copy, inputs, codes)
    state = copy.state_dict()
    for layer in ("linear", "correction.0"):
        state[f"{layer}.weight"] = state[f"{layer}.weight"] @ projection.T
        state[f"{layer}.bias"] = state[f"{layer}.bias"] - state[f"{layer}.weight"] @ components.centre
    encoder.load_state_dict(state, strict=False)  # a flow stays as it is


def _regress(network: nn.Module, inputs: Tensor, targets: Tensor) -> None:
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not parameters:
        return
    rows = Rows(x=inputs, target=targets)
    held = rows.hold_out()
    schedule = Schedule(budgets.WARM_START_STEPS, batch_size=256, check_every=100, tolerance=0.05)
    train(_Regression(network), [(parameters, 5e-3)], rows[~held], rows[held], schedule).raise_if_interrupted()


def _laplace_spread(model: LatentModel, codes: Tensor) -> Tensor:
    """The Cholesky factor of a typical row's posterior covariance, from the decoder's slope and the noise."""
    scale, precision = model.likelihood.scale.to(codes), torch.eye(codes.shape[1]).double()
    for part in codes.split(chunk_rows(codes.shape[1] * len(scale))):
        slopes = (decoder_slopes(model, part) / scale).double()
        precision += (slopes @ slopes.mT).sum(0) / len(codes)
    return torch.linalg.cholesky(precision.inverse())
