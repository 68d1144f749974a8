import io

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from chestlab.datamodules.duplicates.hashes import have_hash_among, image_hashes


def images(seed):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(40, 128, 128)), (0, 4, 4))
    return [Image.fromarray(one) for one in (128 + 500 * noise).clip(0, 255).astype(np.uint8)]


def thumbnails(some):
    return np.array([one.resize((32, 32)) for one in some])


def as_small_jpeg(image):
    image.resize((90, 90)).save(buffer := io.BytesIO(), "JPEG", quality=70)
    return Image.open(buffer)


def test_a_hash_knows_its_image_after_resizing_and_compression_and_no_other():
    hashes = image_hashes(thumbnails(images(0)))
    assert have_hash_among(thumbnails(map(as_small_jpeg, images(0))), hashes).all()
    assert not have_hash_among(thumbnails(images(1)), hashes).any()
    blank = np.zeros((1, 32, 32), np.uint8)
    assert not have_hash_among(blank, image_hashes(blank)).any()


def test_the_definition_is_that_of_stored_models():
    pattern = (np.arange(1024) ** 2 % 251).astype(np.uint8).reshape(1, 32, 32)
    assert image_hashes(pattern).tobytes().hex() == "dc6fe594ea2484468576cea7a022d696"
