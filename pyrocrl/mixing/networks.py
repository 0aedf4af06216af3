"""The decoder and encoder that an estimator's options ask for."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from pyrocrl.inference.backbones import Backbone, ConvBackbone, OwnBackbone
from pyrocrl.models.decoders import ConvDecoder, MLPDecoder, PolynomialDecoder

Shape = tuple[int, ...] | None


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
