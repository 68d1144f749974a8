"""Trimming margins and resizing inside an ONNX graph, so that the exported model takes images of any size.

The functions are compiled by onnxscript, and never run as Python. They do what `DecodedImage.for_model` does, step by
step as in `datamodules/readers/margins.py`. They are not traced from PyTorch, because their loops depend on the pixels.
"""
# mypy: ignore-errors

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass, RemoveUnusedOpsetsPass
from onnxscript import opset20 as op
from onnxscript import script

from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.margins import (
    BLACK,
    FAINT_MEAN,
    FAINT_PEAK,
    FLAT,
    LARGEST_LABEL,
    SMALLEST_CONTENT,
    WHITE,
)

OPSET = 20
_FLOAT, _INT64 = int(ir.DataType.FLOAT), int(ir.DataType.INT64)


def with_any_size(model: ir.Model, preprocessing: Preprocessing, output_is_map: bool) -> None:
    """Change an exported model in place, so that its input may have any height and width.

    Args:
        model: The model, whose one input is (batch, 1, size, size).
        preprocessing: The size that its networks take, and whether margins are trimmed first.
        output_is_map: Whether its first output has a value for each pixel, and so must fit the input again.
    """
    graph, (square,) = model.graph, model.graph.inputs
    shape = ir.Shape([square.shape[0], 1, "height", "width"])
    images, square.name = ir.Value(name=square.name, type=square.type, shape=shape), "square_images"
    size = ir.node("Constant", [], {"value": ir.tensor(np.full(2, preprocessing.image_size, np.int64))})
    if preprocessing.trim_margins:
        resize = _call(_trimmed_and_resized, images, size.outputs[0], outputs=2)
    else:
        resize = _call(_resized, images, size.outputs[0])
    rounding = _call(_in_8_bits, resize.outputs[0])
    square.replace_all_uses_with(rounding.outputs[0])
    graph.inputs[0] = images
    graph.insert_before(graph[0], [size, resize, rounding])
    if output_is_map:
        small, sides = graph.outputs[0], ir.node("Shape", [images], {"start": 2})
        boxes = resize.outputs[1:]
        back = _call(_put_back if boxes else _resized, small, sides.outputs[0], *boxes)
        (large,) = back.outputs
        large.name, large.type, large.shape, small.name = small.name, small.type, shape, "square_map"
        graph.extend([sides, back])
        graph.outputs[0] = large
    for function in _FUNCTIONS:
        compiled = ir.serde.deserialize_function(function.to_function_proto())
        model.functions[compiled.identifier()] = compiled
        model.opset_imports[compiled.domain] = 1
    for tidy in (InlinePass(), NameFixPass(), RemoveUnusedOpsetsPass()):
        tidy(model)


def _call(function, *inputs, outputs=1):
    return ir.node(function.name, inputs, domain=function.opset.domain, num_outputs=outputs)


@script()
def _resized(images, sides):
    """Pillow's bilinear filter, which averages over all the pixels that shrink into one."""
    return op.Resize(images, None, None, sides, axes=[2, 3], mode="linear", antialias=1, exclude_outside=1)


@script()
def _in_8_bits(images):
    return op.Round(images * 255.0) / 255.0


@script()
def _without_labels(counts):
    """Where the content starts and stops, each of shape (1,), from each line's count of content pixels."""
    zero = op.Constant(value_ints=[0])
    filled = op.Concat(zero, op.Sign(counts), zero, axis=0)
    change = op.Slice(filled, [1], op.Shape(filled)) - op.Slice(filled, [0], [-1])
    starts = op.Squeeze(op.NonZero(change > 0), [0])
    stops = op.Squeeze(op.NonZero(change < 0), [0])
    before = op.Concat(zero, op.CumSum(counts, 0), axis=0)
    sizes = op.Cast(op.Gather(before, stops) - op.Gather(before, starts), to=_FLOAT)
    is_large = sizes > op.Cast(op.Gather(before, -1), to=_FLOAT) * LARGEST_LABEL
    start = op.Gather(op.Concat(op.Compress(starts, is_large), zero, axis=0), [0])
    stop = op.Gather(op.Concat(op.Shape(counts), op.Compress(stops, is_large), axis=0), [-1])
    return start, stop


@script()
def _cut(image, origin, rows, columns):
    """The image cut to its content, and where that lies in the whole. `rows` and `columns` count content pixels."""
    top, bottom = _without_labels(op.Cast(rows, to=_INT64))
    left, right = _without_labels(op.Cast(columns, to=_INT64))
    start = op.Concat(top, left, axis=0)
    return op.Slice(image, start, op.Concat(bottom, right, axis=0)), origin + start


@script()
def _around(image, origin, is_content):
    content = op.Cast(is_content, to=_FLOAT)
    rows = op.ReduceSum(content, [1], keepdims=0)
    columns = op.ReduceSum(content, [0], keepdims=0)
    inside, moved = _cut(image, origin, rows, columns)
    return inside, moved


@script()
def _lies_between(line, low, high):
    return op.And(op.ReduceMin(line, keepdims=0) >= low, op.ReduceMax(line, keepdims=0) <= high)


@script()
def _inside_margin_at(image, origin, corner):
    row = op.Gather(image, corner, axis=0)
    grey = op.Gather(row, corner)
    is_white = grey >= WHITE
    low = op.Where(is_white, op.CastLike(WHITE, grey), grey - FLAT)
    high = op.Where(is_white, op.CastLike(1.0, grey), grey + FLAT)
    if op.Or(_lies_between(row, low, high), _lies_between(op.Gather(image, corner, axis=1), low, high)):
        inside, moved = _around(image, origin, op.Or(image < low, image > high))
    else:
        inside = op.Identity(image)
        moved = op.Identity(origin)
    return inside, moved


@script()
def _is_not_faint(image, axis):
    return op.Or(
        op.ReduceMean(image, axis, keepdims=0) > FAINT_MEAN, op.ReduceMax(image, axis, keepdims=0) > FAINT_PEAK
    )


@script()
def _trimmed(whole):
    """An image (H, W) without its margins, and the row and column at which that part starts."""
    image = op.Identity(whole)
    origin = op.Constant(value_ints=[0, 0])
    has_shrunk = op.Size(image) > 0
    while has_shrunk:
        pixels = op.Size(image)
        image, origin = _around(image, origin, image > BLACK)
        image, origin = _inside_margin_at(image, origin, op.Constant(value_int=0))
        image, origin = _inside_margin_at(image, origin, op.Constant(value_int=-1))
        has_shrunk = op.Size(image) < pixels
    rows = _is_not_faint(image, op.Constant(value_ints=[1]))
    columns = _is_not_faint(image, op.Constant(value_ints=[0]))
    image, origin = _cut(image, origin, rows, columns)
    if op.Cast(op.Size(image), to=_FLOAT) < op.Cast(op.Size(whole), to=_FLOAT) * SMALLEST_CONTENT:
        kept = op.Identity(whole)
        start = op.Constant(value_ints=[0, 0])
    else:
        kept = op.Identity(image)
        start = op.Identity(origin)
    return kept, start


@script()
def _trimmed_and_resized(images, sides):
    """Also returns each image's top, left, height and width within its margins, as (batch, 4)."""
    squares = op.SequenceEmpty(dtype=_FLOAT)
    boxes = op.SequenceEmpty(dtype=_INT64)
    count = op.Gather(op.Shape(images), 0)
    for number in range(count):
        image, origin = _trimmed(op.Squeeze(op.Gather(images, number), [0]))
        squares = op.SequenceInsert(squares, _resized(op.Unsqueeze(image, [0, 1]), sides))
        boxes = op.SequenceInsert(boxes, op.Concat(origin, op.Shape(image), axis=0))
    return op.ConcatFromSequence(squares, axis=0), op.ConcatFromSequence(boxes, axis=0, new_axis=1)


@script()
def _put_back(maps, sides, boxes):
    """Square maps stretched over their boxes, with 0 in the margins."""
    wholes = op.SequenceEmpty(dtype=_FLOAT)
    count = op.Gather(op.Shape(maps), 0)
    for number in range(count):
        origin = op.Gather(op.Gather(boxes, number), [0, 1])
        inner = op.Reshape(op.Gather(op.Gather(boxes, number), [2, 3]), [2])  # `Resize` must know the length
        stretched = _resized(op.Unsqueeze(op.Gather(maps, number), [0]), inner)
        margins = op.Concat(origin, sides - origin - inner, axis=0)
        wholes = op.SequenceInsert(wholes, op.Pad(stretched, margins, None, [2, 3]))
    return op.ConcatFromSequence(wholes, axis=0)


_FUNCTIONS = (
    *(_resized, _in_8_bits, _without_labels, _cut, _around, _lies_between, _inside_margin_at, _is_not_faint),
    *(_trimmed, _trimmed_and_resized, _put_back),
)
