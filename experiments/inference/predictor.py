"""Predicting on users' files with a finished run."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.layouts.files import walk_images
from chestlab.datamodules.readers import LeftOutError, Preprocessing, UnreadableError, read_pictures
from chestlab.datamodules.readers.evidence import Evidence
from chestlab.datamodules.readers.grey_scale import choose_scale, has_scale, infer_scale
from chestlab.datamodules.readers.notes import Notes
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.inference.batching import BATCH_SIZE, as_input
from chestlab.experiments.inference.model import Model
from chestlab.experiments.tables import to_csv
from chestlab.experiments.training.cluster import choose_device
from chestlab.storage import atomic_write
from chestlab.terminal import notify, progress

Location = str | os.PathLike[str]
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
        self.notices: list[str] = []  # what the latest prediction inferred or left out

    def predict(self, *paths: Location) -> pd.DataFrame:
        """`path, predicted, p_<class>...` for files, and for all images beneath folders.

        Files that cannot be read are named in a warning and in the table's `attrs["unreadable"]`. What was
        inferred or left out is printed, and is in `attrs["notices"]`.
        """
        failures: list[str] = []
        table = pd.DataFrame(self.rows(paths, failures.append), columns=self._columns(gradcam=False))
        if failures:
            warnings.warn(f"No prediction for:{bullet_list(failures)}", stacklevel=2)
        table.attrs.update(unreadable=failures, notices=self.notices)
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
                raise ChestlabError(f"Nothing to predict on:{bullet_list(failures or self.notices)}")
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
        preprocessing, notes, notices = self.model.card.preprocessing, Notes(), list[str]()
        surveyed = has_scale(preprocessing)
        for file in _files(paths, on_failure, notices):
            try:
                pictures = read_pictures(file, preprocessing)
                evidence = pictures[0].evidence
                if not surveyed and evidence and evidence.kind != "hounsfield":
                    # The model has no grey scale for such files, so they are a set of their own, as in `evaluate`.
                    preprocessing, inferred = infer_scale(_survey(paths, preprocessing), preprocessing)
                    notices += inferred
                    surveyed, pictures = True, read_pictures(file, preprocessing)
            except LeftOutError as error:
                notes.add(str(file), [error.note])
                continue
            except UnreadableError as error:
                on_failure(str(error))
                continue
            notes.add(str(file), [*pictures[0].notes, choose_scale(evidence, preprocessing).note])
            for picture in pictures:
                name = f"{file}#{picture.slice}" if picture.slice >= 0 else str(file)
                series = (file.parent, picture.series) if picture.series else None
                yield _Item(name, picture.resized(preprocessing.image_size), series, picture.position)
        self.notices = notices + notes.notices()
        for notice in self.notices:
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


def _files(paths: Sequence[Location], on_failure: Callable[[str], None], notices: list[str]) -> Iterator[Path]:
    for path in map(Path, paths):
        file = None
        try:
            for file in walk_images(path, notices) if path.is_dir() else [path]:
                yield file
        except OSError as error:
            on_failure(f"{error.filename or path} cannot be read: {error.strerror}")
        else:
            if file is None:
                on_failure(f"{path} holds no images")


def _survey(paths: Sequence[Location], preprocessing: Preprocessing) -> Iterator[Evidence | None]:
    """Faults are passed over here, since they are reported when their turn comes."""
    for file in progress(_files(paths, lambda failure: None, []), "Finding the grey scale"):
        with suppress(UnreadableError):
            yield read_pictures(file, preprocessing)[0].evidence


def _check_outputs(paths: Sequence[Location], out: Path, gradcam: Path | None) -> None:
    if out.is_dir():
        raise ChestlabError(f"{out} is a folder. --out takes the name of a CSV file.")
    if out.is_file():
        with out.open("rb") as file:
            if not b"path,predicted,".startswith(file.read(15)):
                raise ChestlabError(f"{out} exists and is not an earlier output of predict. Choose another --out.")
    # Unlike `Path.resolve`, `realpath` does not raise on a link that loops.
    if gradcam and any(Path(os.path.realpath(gradcam)).is_relative_to(os.path.realpath(path)) for path in paths):
        raise ChestlabError(f"Overlays in {gradcam} would be read as input. Choose a folder outside it.")
