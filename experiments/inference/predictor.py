"""Predicting on users' files with a finished run."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.layouts.files import walk_images
from chestlab.datamodules.readers import UnreadableError, read_pictures
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.cluster import choose_device
from chestlab.experiments.inference.batching import BATCH_SIZE, as_input
from chestlab.experiments.inference.model import Model
from chestlab.experiments.tables import to_csv
from chestlab.storage import atomic_write
from chestlab.terminal import notify, progress

Location = str | PathLike[str]
Row = dict[str, Any]


class _Item(NamedTuple):
    path: str
    pixels: np.ndarray
    series: tuple[Path, str] | None  # of a DICOM file, with its folder
    position: float


class Predictor:
    """`Predictor("runs/tsrnet").predict("scans/")`, with the preprocessing that the run was trained with."""

    def __init__(self, run: Location, accelerator: str = "auto") -> None:
        self.device = choose_device(accelerator)
        self.model = Model.load(Path(run)).to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.classes: list[str] = self.model.card.classes

    def predict(self, *paths: Location) -> pd.DataFrame:
        """`path, predicted, p_<class>...` for files, and for all images beneath folders.

        Files that cannot be read are named in a warning and in the table's `attrs["unreadable"]`.
        """
        failures: list[str] = []
        table = pd.DataFrame(self.rows(paths, failures.append), columns=self._columns(gradcam=False))
        if failures:
            warnings.warn(f"No prediction for:{bullet_list(failures)}", stacklevel=2)
        table.attrs["unreadable"] = failures
        return table

    def write_csv(self, paths: Sequence[Location], out: Path, gradcam: Path | None = None) -> tuple[int, list[str]]:
        """Stream the rows to `out`. Returns their number, and what could not be read."""
        _check_outputs(paths, out, gradcam)
        columns, count, failures = self._columns(gradcam is not None), 0, list[str]()
        rows = iter(progress(self.rows(paths, failures.append, gradcam), "Predicting"))
        with atomic_write(out) as file:
            while portion := list(islice(rows, 1000)):
                file.write(to_csv(pd.DataFrame(portion, columns=columns), header=not count).encode())
                count += len(portion)
            if not count:
                raise ChestlabError(f"Nothing to predict on:{bullet_list(failures)}")
        return count, failures

    def rows(
        self, paths: Sequence[Location], on_failure: Callable[[str], None], gradcam: Path | None = None
    ) -> Iterator[Row]:
        """One batch of pixels is held at a time. A DICOM series comes out in the order of its slices."""
        results = self._results(self._items(paths, on_failure), gradcam)
        for series, members in groupby(results, key=lambda result: result[0]):
            yield from (row for _, _, row in (sorted(members, key=lambda result: result[1]) if series else members))

    def _columns(self, gradcam: bool) -> list[str]:
        return ["path", "predicted", *(f"p_{name}" for name in self.classes), *["gradcam"] * gradcam]

    def _items(self, paths: Sequence[Location], on_failure: Callable[[str], None]) -> Iterator[_Item]:
        preprocessing = self.model.card.preprocessing
        for path in map(Path, paths):
            notices: list[str] = []
            file = None
            for file in walk_images(path, notices) if path.is_dir() else [path]:
                try:
                    pictures = read_pictures(file, preprocessing)
                except UnreadableError as error:
                    on_failure(str(error))
                    continue
                for picture in pictures:
                    name = f"{file}#{picture.slice}" if picture.slice >= 0 else str(file)
                    series = (file.parent, picture.series) if picture.series else None
                    yield _Item(name, picture.resized(preprocessing.image_size), series, picture.position)
            if file is None:
                on_failure(f"{path} holds no images")
            for notice in notices:
                notify(notice)

    def _results(self, items: Iterator[_Item], gradcam: Path | None) -> Iterator[tuple[Any, float, Row]]:
        count = 0
        while batch := list(islice(items, BATCH_SIZE)):
            images = as_input(np.stack([item.pixels for item in batch]), self.device)
            with torch.no_grad():
                probabilities, predicted = (output.tolist() for output in self.model(images))
            for item, image, values, best in zip(batch, images, probabilities, predicted, strict=True):
                count += 1
                cells = [item.path, self.classes[best], *values]
                if gradcam:
                    cells.append(self._write_overlay(item, image, self.classes[best], gradcam, count))
                yield item.series, item.position, dict(zip(self._columns(bool(gradcam)), cells, strict=True))

    def _write_overlay(self, item: _Item, image: torch.Tensor, class_name: str, folder: Path, number: int) -> str:
        from chestlab.experiments.inference.gradcam import grad_cam, overlay

        path = folder / f"{number:05}-{Path(item.path).stem[:50]}.png"
        with atomic_write(path) as file:
            overlay(item.pixels, grad_cam(self.model, image, class_name)).save(file, "PNG")
        return str(path)


def _check_outputs(paths: Sequence[Location], out: Path, gradcam: Path | None) -> None:
    if out.is_dir():
        raise ChestlabError(f"{out} is a folder. --out takes the name of a CSV file.")
    if out.is_file():
        with out.open("rb") as file:
            if not b"path,predicted,".startswith(file.read(15)):
                raise ChestlabError(f"{out} exists and is not an earlier output of predict. Choose another --out.")
    if gradcam and any(gradcam.resolve().is_relative_to(Path(path).resolve()) for path in paths):
        raise ChestlabError(f"Overlays in {gradcam} would be read as input. Choose a folder outside it.")
