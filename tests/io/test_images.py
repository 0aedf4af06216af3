import numpy as np
import pytest
import torch

import pyrocrl as crl
from pyrocrl.io.matrices import as_images
from pyrocrl.io.scaling import Scaling
from pyrocrl.io.stored import read

IMAGES = np.random.default_rng(0).integers(256, size=(60, 10, 12, 3), dtype=np.uint8)


def with_nan(images):
    images = images / 255
    images[7, 2, 3, 1] = np.nan
    return images


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (IMAGES.transpose(0, 3, 1, 2), {}, r"channels first.*moveaxis"),
        ([*IMAGES[:30], IMAGES[0, :8]], {}, r"mixed sizes.*image 30 is \(8, 12, 3\)"),
        (with_nan(IMAGES), {}, r"image 7, at pixel \(2, 3, 1\)"),
        (IMAGES[..., None], {}, "must hold images"),
        (IMAGES.astype(str), {}, "must hold numbers"),
        (IMAGES / 100, {"likelihood": "bernoulli"}, "between 0 and 1"),
        (IMAGES.reshape(60, -1), {}, "needs images"),
        (IMAGES, {"decoder": "polynomial"}, "Use decoder='conv'"),
        (IMAGES, {"encoder": torch.nn.Conv2d(1, 2, 3)}, "encoder must map.*channels=3, height=10, width=12"),
        (IMAGES, {"decoder": torch.nn.Linear(2, 5)}, r"decoder must map.*\(rows, 3, 10, 12\)"),
        (0 * IMAGES, {}, "constant"),
    ],
)
def test_bad_images_are_refused_before_training(X, options, message):
    with pytest.raises(ValueError, match=message):
        crl.IndependentSupport(2, **{"decoder": "conv", **options}).fit(X)


def test_later_images_must_have_the_training_size():
    with pytest.raises(ValueError, match=r"size \(8, 12, 3\).*training images had size \(10, 12, 3\)"):
        as_images(IMAGES[:, :8], shape=(10, 12, 3))
    with pytest.raises(ValueError, match="single image"):
        as_images(IMAGES[0], shape=(10, 12, 3))
    assert as_images(IMAGES[..., :1], shape=(10, 12)).shape == (60, 10, 12)


def test_images_stay_in_the_users_array_until_read():
    scaling = Scaling.of(as_images(IMAGES))
    rows = scaling.observations(as_images(IMAGES))[torch.tensor([5, 2])]
    assert rows.sources[0] is IMAGES
    np.testing.assert_allclose(scaling.restore(read(rows)), IMAGES[[5, 2]], atol=1e-3)


def test_images_on_another_scale_get_a_warning():
    with pytest.warns(UserWarning, match="same scale"):
        Scaling.of(IMAGES).observations(IMAGES / 255)
