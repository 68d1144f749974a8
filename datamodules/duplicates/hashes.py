"""Hashes of 16 bytes by which an image is recognised where its thumbnail must not be shown.

Each bit says on which side of a fixed random plane the thumbnail's fine detail lies. Resizing, compression and a new
grey scale change few bits, but a crop or a rotation changes many. The outline of the chest does not enter the hash.
Stored models hold these hashes, so their definition must never change.
"""

import hashlib
from functools import cache

import numpy as np
from scipy.fft import dctn

from chestlab.datamodules.duplicates.thumbnails import SIDE, is_blank, portions

HASH_BYTES = 16
MOST_DIFFERING_BITS = 16

_BITS = 8 * HASH_BYTES
_LOWEST, _HIGHEST = 10, 28  # the frequencies that count, in half cycles across the thumbnail
_PAIRS_AT_ONCE = 2**24


def image_hashes(thumbnails: np.ndarray) -> np.ndarray:
    """Return the hashes, uint8 (n, 16), of `thumbnails`, uint8 (n, 32, 32)."""
    hashes = np.empty((len(thumbnails), HASH_BYTES), np.uint8)
    for part in portions(len(thumbnails), 1024):
        spectra = dctn(thumbnails[part].astype(np.float64), axes=(1, 2), norm="ortho").reshape(-1, SIDE * SIDE)
        hashes[part] = np.packbits(spectra @ _planes() > 0, axis=1)
    return hashes


def have_hash_among(thumbnails: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return for each of `thumbnails` whether one of `hashes` is that of the same image. Blanks match nothing."""
    found = np.zeros(len(thumbnails), bool)
    if not len(hashes):
        return found
    asked, known = _signs(image_hashes(thumbnails)), _signs(hashes)
    for part in portions(len(asked), max(1, _PAIRS_AT_ONCE // len(known))):
        found[part] = (asked[part] @ known.T).max(axis=1) >= _BITS - 2 * MOST_DIFFERING_BITS
    return found & ~is_blank(thumbnails)


def _signs(hashes: np.ndarray) -> np.ndarray:
    return 2 * np.unpackbits(hashes, axis=1).astype(np.float32) - 1


@cache
def _planes() -> np.ndarray:
    """The normals of the planes, (1024, 128). They come from SHAKE, as numpy may change its random numbers."""
    noise = np.frombuffer(hashlib.shake_128(b"chestlab image hashes").digest(SIDE * SIDE * HASH_BYTES), np.uint8)
    frequency = np.hypot(*np.indices((SIDE, SIDE))).reshape(-1, 1)
    # Amplitudes fall with the square of the frequency, and the weight evens that out.
    weight = frequency**2 * ((frequency >= _LOWEST) & (frequency < _HIGHEST))
    return weight * _signs(noise.reshape(SIDE * SIDE, HASH_BYTES))
