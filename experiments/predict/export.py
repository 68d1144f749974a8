"""Exporting a whole model as one ONNX file."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F

from chestlab.errors import ChestlabError
from chestlab.experiments.model.card import holds_segmenter
from chestlab.experiments.model.model import NO_GUARD, Model
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.model.target import Rule
from chestlab.experiments.store.folder import RunFolder
from chestlab.ownership import check_outside_data, check_replaceable, remember
from chestlab.storage import write_file
from chestlab.terminal import notify

TOLERANCE = 1e-3


def export_onnx(run: Path, out: Path, trust: bool = False, rule: Rule | None = None) -> float:
    """Export a model to ONNX, after checking on random images that onnxruntime agrees with PyTorch.

    Args:
        run: The model's folder.
        out: The file to write, which must end in `.onnx`.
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
    check_replaceable([out])
    model = SegmenterModel.load(run) if holds_segmenter(run) else Model.load(run, trust).use_rule(rule)
    if "unfamiliar" not in model.output_names:
        notify(NO_GUARD)
    size = model.card.preprocessing.image_size
    coarse = torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    images = F.interpolate(coarse, (size, size), mode="bilinear")

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # about torch's own internals
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=model.output_names,
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            verbose=False,
        )
    if program is None:
        raise RuntimeError("torch.onnx.export returned no program.")
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    card = model.card.model_dump(mode="json", exclude={"nodes"})
    for key, value in card.items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    content = proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        expected = model(images)[0].numpy()
    difference = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):  # relative, as a regressor has any scale
        raise ChestlabError(f"onnxruntime differs from PyTorch by {difference:.2g}, so {out} was not written.")
    write_file(out, content)
    remember(out)
    return difference
