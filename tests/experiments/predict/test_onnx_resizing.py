"""The trimming and resizing inside an exported model give the pixels that `predict` gives its networks."""

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chestlab.datamodules.readers import DecodedImage, Preprocessing
from chestlab.experiments.predict.onnx_resizing import OPSET, with_any_size
from tests.support.files import picture

SIZE = 32


def session_of(trims, output_is_map=False):
    """A model that returns its own input, and so shows what a real one would be given."""
    square = ir.val("images", ir.DataType.FLOAT, ["batch", 1, SIZE, SIZE])
    copy = ir.node("Identity", [square], outputs=[ir.val("seen", ir.DataType.FLOAT, square.shape)])
    graph = ir.Graph([square], copy.outputs, nodes=[copy], opset_imports={"": OPSET}, name="model")
    model = ir.Model(graph, ir_version=10)
    with_any_size(model, Preprocessing(image_size=SIZE, trim_margins=trims), output_is_map)
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


@pytest.fixture(scope="module")
def sessions():
    return {trims: session_of(trims) for trims in (False, True)}


sides = st.tuples(*[st.integers(0, 40)] * 2)
margins = st.lists(st.tuples(st.sampled_from([0, 0.03, 0.05, 0.5, 0.97, 1]), sides, sides), max_size=3)


@given(st.integers(0, 99), st.tuples(*[st.integers(3, 200)] * 2), margins, st.booleans())
def test_any_image_with_any_margins_gives_the_same_pixels(sessions, seed, shape, margins, has_label):
    image = picture(seed, shape) / np.float32(255)
    for grey, rows, columns in margins:
        image = np.pad(image, [rows, columns], constant_values=grey)
    if has_label:
        image[1:3, 1:3] = 0.8
    batch = np.stack([image, image[::-1, ::-1], np.zeros_like(image)])
    for trims, session in sessions.items():
        settings = Preprocessing(image_size=SIZE, trim_margins=trims)
        expected = np.stack([DecodedImage(one.copy(), "", "").for_model(settings)[0] for one in batch])
        differences = np.abs(255 * session.run(None, {"images": batch[:, None]})[0][:, 0] - expected)
        # A grey that lies halfway between two levels may be rounded either way.
        assert differences.max() < 1.01
        assert differences.mean() < 0.05 or any(grey == 0.5 for grey, *_ in margins)


@pytest.mark.parametrize("trims", [False, True])
def test_a_segmenters_map_lies_over_the_image_that_was_given(trims):
    ramp = np.linspace(0.2, 0.8, 90, dtype=np.float32) * np.linspace(0.5, 1, 70, dtype=np.float32)[:, None]
    image = np.pad(ramp, [(5, 20), (30, 0)])
    (returned,) = session_of(trims, output_is_map=True).run(["seen"], {"images": image[None, None]})
    assert returned.shape == (1, 1, *image.shape)
    assert np.abs(returned[0, 0] - image).mean() < (0.002 if trims else 0.02)
