"""Exporting a whole model to ONNX."""

import json
import logging
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx_ir
import onnxruntime
import torch
import torch.nn.functional as F

from chestlab.errors import ChestlabError
from chestlab.experiments.model.card import holds_segmenter
from chestlab.experiments.model.model import NO_GUARD, Model
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.model.target import Rule
from chestlab.experiments.predict.onnx_resizing import OPSET, with_any_size
from chestlab.experiments.store.folder import RunFolder
from chestlab.ownership import check_outside_data, check_replaceable, remember
from chestlab.terminal import notify

TOLERANCE = 1e-3
LARGEST_FILE = 2**31 - 2**27  # bytes of weights; protobuf's limit is 2 GiB, and the graph needs room too


def export_onnx(run: Path, out: Path, trust: bool = False, rule: Rule | None = None) -> float:
    """Export a model to ONNX, after checking on random images that onnxruntime agrees with PyTorch.

    Args:
        run: The model's folder.
        out: The file to write, which must end in `.onnx`. Weights of about 2 GiB or more go beside it, in `.onnx.data`.
        trust: Import the user-defined classes that the model names.
        rule: How the predicted class is chosen. By default the run's rule is used.

    Returns:
        The largest difference between onnxruntime and PyTorch in the model's first output.

    Raises:
        ChestlabError: If the model cannot be loaded, `out` may not be written, or the outputs differ too much.
    """
    if out.suffix.lower() != ".onnx":
        raise ChestlabError(f"--out must end in .onnx, and {out} does not.")
    check_outside_data(out, RunFolder(run).data_places())
    weights = out.with_name(f"{out.name}.data")
    check_replaceable([out, weights])
    model = SegmenterModel.load(run) if holds_segmenter(run) else Model.load(run, trust).use_rule(rule)
    if "unfamiliar" not in model.output_names:
        notify(NO_GUARD)
    size = model.card.preprocessing.image_size
    coarse = torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    # In 8 bits and without black or white, so that the resizing and trimming in the graph leave them as they are.
    images = (25 + 200 * F.interpolate(coarse, (size, size), mode="bilinear")).round() / 255

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about torch's own internals
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=model.output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=OPSET,
            verbose=False,
        )
    if program is None:
        raise RuntimeError("torch.onnx.export returned no program.")
    exported = program.model
    for node in exported.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with_any_size(exported, model.card.preprocessing, output_is_map=isinstance(model, SegmenterModel))
    card = model.card.model_dump(mode="json", exclude={"nodes"})
    exported.metadata_props.update({key: json.dumps(value) for key, value in card.items()})
    is_large = (
        sum(one.const_value.nbytes for one in exported.graph.initializers.values() if one.const_value is not None)
        > LARGEST_FILE
    )

    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".chestlab-", dir=out.parent) as folder:
        draft = Path(folder) / out.name
        onnx_ir.save(exported, draft, "protobuf", external_data=weights.name if is_large else None)
        session = onnxruntime.InferenceSession(draft, providers=["CPUExecutionProvider"])
        with torch.no_grad():
            first = model(images)[0]
        if isinstance(model, SegmenterModel):  # its own map has the size of its network
            first = F.interpolate(first, (size, size), mode="bilinear", antialias=True)
        expected = first.numpy()
        difference = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
        del session  # it holds the files open
        if not difference <= TOLERANCE * max(1, np.abs(expected).max()):  # relative, as a regressor has any scale
            raise ChestlabError(f"onnxruntime differs from PyTorch by {difference:.2g}, so {out} was not written.")
        weights.unlink(missing_ok=True)
        for file in [weights, out] if is_large else [out]:
            draft.with_name(file.name).replace(file)
            remember(file)
    if is_large:
        notify(f"An ONNX file holds at most 2 GiB, so the weights are in {weights}. Keep the two files together.")
    return difference
