"""Predicting on users' files with a finished run."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chestlab.datamodules.readers import looks_like_image
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.evaluation.target import Rule
from chestlab.experiments.inference.batching import BATCH_SIZE, as_input
from chestlab.experiments.inference.inputs import Input, Item, Location, read_inputs
from chestlab.experiments.inference.model import NO_GUARD, Model
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.tables import to_csv
from chestlab.experiments.training.cluster import choose_device
from chestlab.ownership import check_outside_data, check_replaceable, foreign, remember
from chestlab.storage import atomic_write
from chestlab.terminal import notify, progress

Row = dict[str, Any]


class Embeddings(NamedTuple):
    paths: list[str]
    vectors: np.ndarray  # float32 (pictures, features); members and a tree's nodes lie side by side, the root first


class Predictor:
    """`Predictor("runs/tsrnet").predict("scans/")`, with the preprocessing that the run was trained with."""

    def __init__(
        self, run: Location, accelerator: str = "auto", *, trust: bool = False, rule: Rule | None = None
    ) -> None:
        self.device = choose_device(accelerator)
        self.model = Model.load(Path(run), trust).use_rule(rule)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._run = RunFolder(Path(run).parent if Path(run).name == "model" else Path(run))
        self.classes: list[str] = self.model.card.classes
        self.notices: list[str] = []  # what the latest prediction inferred or left out

    def predict(self, *inputs: Input) -> pd.DataFrame:
        """`path, predicted, p_<class>..., unfamiliar, above_threshold` for files, folders' images, and arrays.

        Files that cannot be read are named in a warning and in the table's `attrs["unreadable"]`. What was
        inferred or left out is printed, and is in `attrs["notices"]`.
        """
        failures: list[str] = []
        table = pd.DataFrame(self.rows(inputs, failures.append), columns=self._columns(gradcam=False))
        _warn_of(failures)
        table.attrs.update(unreadable=failures, notices=self.notices)
        return table

    def embed(self, *inputs: Input) -> Embeddings:
        """The features that the model decides on, for the inputs of `predict`."""
        failures, paths = list[str](), list[str]()
        vectors = [np.empty((0, sum(node.network.num_features for node in self.model.nodes)), np.float32)]
        for batch, images in self._batches(inputs, failures.append):
            paths += [item.path for item in batch]
            with torch.no_grad():
                vectors.append(torch.cat(self.model.features(images), dim=1).cpu().numpy())
        _warn_of(failures)
        return Embeddings(paths, np.concatenate(vectors))

    def write_csv(self, paths: Sequence[Location], out: Path, gradcam: Path | None = None) -> tuple[int, list[str]]:
        """Stream the rows to `out`. Returns their number, and what could not be read."""
        _check_outputs([*map(Path, paths), *self._run.data_places()], out, gradcam)
        columns, count, failures = self._columns(gradcam is not None), 0, list[str]()
        rows = iter(progress(self.rows(paths, failures.append, gradcam), "Predicting"))
        with atomic_write(out) as file:
            while portion := list(islice(rows, 1000)):
                file.write(to_csv(pd.DataFrame(portion, columns=columns), header=not count).encode())
                count += len(portion)
            if not count:
                raise ChestlabError(f"Nothing to predict on:{bullet_list(failures or self.notices)}")
        remember(out, by="predict")
        return count, failures

    def rows(
        self, inputs: Sequence[Input], on_failure: Callable[[str], None], gradcam: Path | None = None
    ) -> Iterator[Row]:
        """One batch of pixels is held at a time. A DICOM series comes out in the order of its slices."""
        results = self._results(self._batches(inputs, on_failure), gradcam)
        for series, members in groupby(results, key=lambda result: result[0]):
            yield from (row for _, _, row in (sorted(members, key=lambda result: result[1]) if series else members))

    def _columns(self, gradcam: bool) -> list[str]:
        optional = ["gradcam"] * gradcam + self.model.output_names[2:]
        return ["path", "predicted", *(f"p_{name}" for name in self.classes), *optional]

    def _batches(
        self, inputs: Sequence[Input], on_failure: Callable[[str], None]
    ) -> Iterator[tuple[list[Item], Tensor]]:
        self.notices = []
        items = read_inputs(inputs, self.model.card.preprocessing, on_failure, self.notices)
        while batch := list(islice(items, BATCH_SIZE)):
            yield batch, as_input(np.stack([item.pixels for item in batch]), self.device)
        for notice in self.notices:
            notify(notice)

    def _results(
        self, batches: Iterator[tuple[list[Item], Tensor]], gradcam: Path | None
    ) -> Iterator[tuple[Any, float, Row]]:
        count, marked, model = 0, 0, self.model
        for batch, images in batches:
            with torch.no_grad():
                answers = [output.tolist() for output in model(images)]
            for item, image, values, best, *flags in zip(batch, images, *answers, strict=True):
                count += 1
                cells = [item.path, self.classes[best], *values]
                if gradcam:
                    cells.append(self._write_overlay(item, image, self.classes[best], gradcam, count))
                row = dict(zip(self._columns(bool(gradcam)), cells + flags, strict=True))
                if model.guards:
                    row["unfamiliar"] |= model.is_other_modality(item.modality)
                    marked += row["unfamiliar"]
                yield item.series, item.position, row
        if marked or not model.guards:
            unlike = f"{marked} of {count} images are unlike the training data, so do not trust their answers."
            self.notices.append(f"{unlike} They are marked `unfamiliar`." if marked else NO_GUARD)
            notify(self.notices[-1])

    def _write_overlay(self, item: Item, image: Tensor, class_name: str, folder: Path, number: int) -> str:
        from chestlab.experiments.inference.gradcam import grad_cam, overlay

        path = folder / f"{number:05}-{Path(item.path).stem[:50]}.png"
        with atomic_write(path) as file:
            overlay(item.pixels, grad_cam(self.model, image, class_name)).save(file, "PNG")
        remember(path)
        return str(path)


def _warn_of(failures: list[str]) -> None:
    if failures:
        warnings.warn(f"No prediction for:{bullet_list(failures)}", stacklevel=3)


def _check_outputs(data: list[Path], out: Path, gradcam: Path | None) -> None:
    if out.is_dir():
        raise ChestlabError(f"{out} is a folder. --out takes the name of a CSV file.")
    check_outside_data(out, data)
    check_replaceable([out], by="predict")
    if gradcam:
        check_outside_data(gradcam, data, "--gradcam")
        if others := foreign(file for file in gradcam.glob("[!.]*") if file.is_file() and looks_like_image(file)):
            raise ChestlabError(
                f"{gradcam} holds images that are not earlier overlays, or were changed since, such as "
                f"{others[0].name}. Choose another --gradcam."
            )
