"""Reading the files that are given to a model."""

import threading

import numpy as np
from PIL import Image

from chestlab import cores
from chestlab.datamodules.readers import Preprocessing
from chestlab.experiments.predict import inputs
from tests.support.files import picture

SMALL = Preprocessing(image_size=32)


def test_files_are_decoded_at_the_same_time_and_keep_their_order(tmp_path, monkeypatch):
    files, both, decode = (
        [tmp_path / f"{n}.png" for n in range(20)],
        threading.Barrier(2, timeout=10),
        inputs.decode_file,
    )
    for number, file in enumerate(files):
        Image.new("L", (8, 8), number).save(file)
    files[5].write_text("no image")
    monkeypatch.setattr(cores, "usable_cores", lambda: 2)
    monkeypatch.setattr(inputs, "decode_file", lambda *given: (both.wait(), decode(*given))[1])
    failures = []
    items = inputs.read_inputs(files, SMALL, failures.append, [])
    assert [item.pixels[0, 0] for item in items] == [number for number in range(20) if number != 5]
    assert failures == [f"{files[5]} is not an image in a known format"]


def test_files_that_were_read_ahead_get_the_grey_scale_that_is_inferred_meanwhile(tmp_path):
    for number, white in enumerate([4000, 900, 900]):
        Image.fromarray((picture(0) / 255 * white).astype(np.uint16)).save(tmp_path / f"{number}.png")
    bright, *dim = (item.pixels.mean() for item in inputs.read_inputs([tmp_path], SMALL, print, []))
    np.testing.assert_allclose(dim, bright * 900 / 4000, atol=1)
