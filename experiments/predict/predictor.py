"""Predicting on users' files with a finished run."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import count, groupby, islice, repeat, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.downloads.store import locate_images
from chestlab.datamodules.scans import with_all_slices
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.model.batching import BATCH_SIZE
from chestlab.experiments.model.encoding import Encoding
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.model import NO_GUARD, Model
from chestlab.experiments.model.scan_answers import answer_scan
from chestlab.experiments.model.target import Answers, Rule
from chestlab.experiments.predict.inputs import Input, Item, Location, read_inputs, whole_scans
from chestlab.experiments.predict.masks import MaskWriter
from chestlab.experiments.predict.outputs import check_prediction_outputs
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.tables import to_csv
from chestlab.ownership import remember
from chestlab.storage import atomic_write
from chestlab.terminal import notify, progress

Row = dict[str, Any]

_SLICES_SHOWN = 3


class Embeddings(NamedTuple):
    paths: list[str]
    vectors: np.ndarray  # float32 (pictures, features); members and a tree's nodes lie side by side, the root first


class Predictor:
    """`Predictor("runs/tsrnet").predict("scans/")`, with the preprocessing that the run was trained with."""

    def __init__(
        self,
        run: Location,
        accelerator: str = "auto",
        *,
        trust: bool = False,
        rule: Rule | None = None,
        per_scan: bool = False,
        devices: int | None = None,
    ) -> None:
        self.device = choose_device(accelerator)
        self._executor = Executor(Cluster(self.device), devices)
        self.model = Model.load(Path(run), trust).use_rule(rule)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._run = RunFolder(Path(run).parent if Path(run).name == "model" else Path(run))
        self.classes: list[str] = self.model.card.classes
        self.per_scan = per_scan or self.model.card.level == "scan"  # a row is then a scan, and not a picture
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

    def predict_slices(self, *inputs: Input) -> pd.DataFrame:
        """`scan, path, score, p_<class>...` for each slice of each scan. A scan's scores add up to 1."""
        failures, slices = list[str](), list[Row]()
        for _ in self._of_scans(inputs, failures.append, None, slices.extend):
            pass
        _warn_of(failures)
        return pd.DataFrame(slices)

    def embed(self, *inputs: Input) -> Embeddings:
        """The features that the model decides on, for the inputs of `predict`. Of a scan, they are each slice's."""
        failures, paths = list[str](), list[str]()
        vectors = [np.empty((0, sum(node.network.num_features for node in self.model.nodes)), np.float32)]
        for (_, batch), encoding in self._batches(inputs, failures.append):
            paths += [item.path for item in batch]
            vectors.append(torch.cat(list(encoding.features), dim=1).cpu().numpy())
        _warn_of(failures)
        return Embeddings(paths, np.concatenate(vectors))

    def write_csv(
        self,
        paths: Sequence[Location],
        out: Path,
        gradcam: Path | None = None,
        slices: Path | None = None,
        masks: Path | None = None,
    ) -> tuple[int, list[str]]:
        """Stream the rows to `out`. Returns their number, and what could not be read."""
        if slices and not self.per_scan:
            raise ChestlabError("This model gives a row for each slice already. --slices goes with --per-scan.")
        if masks and not self.model.views:
            raise ChestlabError("This model was trained without --lungs, so it has no segmenter for --masks.")
        files = [out, *filter(None, [slices])]
        check_prediction_outputs([*map(locate_images, paths), *self._run.data_places()], files, gradcam, masks)
        columns, count, failures = self._columns(gradcam is not None), 0, list[str]()
        with ExitStack() as stack:
            file, *slice_file = (stack.enter_context(atomic_write(one)) for one in files)

            def write_slices(rows: list[Row]) -> None:
                for one in slice_file:
                    one.write(to_csv(pd.DataFrame(rows), header=not one.tell()).encode())

            rows = iter(progress(self.rows(paths, failures.append, gradcam, write_slices, masks), "Predicting"))
            while portion := list(islice(rows, 1000)):
                file.write(to_csv(pd.DataFrame(portion, columns=columns), header=not count).encode())
                count += len(portion)
            if not count:
                raise ChestlabError(f"Nothing to predict on:{bullet_list(failures or self.notices)}")
        remember(*files, by="predict")
        return count, failures

    def rows(
        self,
        inputs: Sequence[Input],
        on_failure: Callable[[str], None],
        gradcam: Path | None = None,
        on_slices: Callable[[list[Row]], None] | None = None,
        masks: Path | None = None,
    ) -> Iterator[Row]:
        """A few batches of pixels are held at a time. A DICOM series comes out in the order of its slices."""
        count = marked = 0
        writer = MaskWriter(masks) if masks else None
        rows = (
            self._of_scans(inputs, on_failure, gradcam, on_slices, writer)
            if self.per_scan
            else self._of_pictures(inputs, on_failure, gradcam, writer)
        )
        for row in rows:
            count, marked = count + 1, marked + row.get("unfamiliar", False)
            yield row
        if marked or not self.model.guards:
            unlike = (
                f"{marked} of {count} are unlike the training data and marked `unfamiliar`. Distrust their answers."
            )
            self.notices.append(unlike if marked else NO_GUARD)
            notify(self.notices[-1])

    def _columns(self, gradcam: bool) -> list[str]:
        optional = (
            ["gradcam"] * gradcam + ["unfamiliar"] * bool(self.model.guards) + self.model.target.threshold_columns
        )
        return ["path", *self.model.target.answer_columns, *optional]

    def _items(self, inputs: Sequence[Input], on_failure: Callable[[str], None], in_scans: bool) -> Iterator[Item]:
        self.notices, preprocessing = [], self.model.card.preprocessing
        yield from read_inputs(
            inputs, with_all_slices(preprocessing) if in_scans else preprocessing, on_failure, self.notices, in_scans
        )
        for notice in self.notices:
            notify(notice)

    def _batches(
        self, inputs: Sequence[Input], on_failure: Callable[[str], None]
    ) -> Iterator[tuple[tuple[str, list[Item]], Encoding]]:
        items = self._items(inputs, on_failure, in_scans=False)
        return self._encoded(("", batch) for batch in iter(lambda: list(islice(items, BATCH_SIZE)), []))

    def _encoded(self, batches: Iterable[tuple[str, list[Item]]]) -> Iterator[tuple[tuple[str, list[Item]], Encoding]]:
        tagged = ((batch, _pixels_of(batch[1])) for batch in batches)
        for batch, encoding in self.model.encode_batches(tagged, self._executor):
            marked = self.model.with_other_modalities(encoding.marked, (item.modality for item in batch[1]))
            yield batch, encoding._replace(marked=marked)

    def _of_pictures(
        self, inputs: Sequence[Input], on_failure: Callable[[str], None], gradcam: Path | None, masks: MaskWriter | None
    ) -> Iterator[Row]:
        def results() -> Iterator[tuple[Item, Row]]:
            numbers = count(1)
            for (_, batch), encoding in self._batches(inputs, on_failure):
                if masks:
                    masks.write(batch, encoding.lungs)
                with torch.no_grad():
                    answers = self.model.conclude(encoding)
                for item, answer in zip(batch, _each(answers), strict=True):
                    yield item, self._row(item.path, answer, [item], gradcam, next(numbers))

        for series, members in groupby(results(), key=lambda result: result[0].series):
            yield from (row for _, row in (sorted(members, key=lambda one: one[0].position) if series else members))

    def _of_scans(
        self,
        inputs: Sequence[Input],
        on_failure: Callable[[str], None],
        gradcam: Path | None,
        on_slices: Callable[[list[Row]], None] | None,
        masks: MaskWriter | None = None,
    ) -> Iterator[Row]:
        scans = whole_scans(self._items(inputs, on_failure, in_scans=True))
        for number, ((name, items), encoding) in enumerate(self._encoded(scans), 1):
            scan = answer_scan(self.model, encoding)
            if masks:
                masks.write(items, encoding.lungs)
            if on_slices:
                table = pd.DataFrame({"scan": name, "path": [item.path for item in items], "score": scan.scores})
                on_slices(table.assign(**scan.slices).to_dict("records"))
            deciding = [items[place] for place in scan.deciding(_SLICES_SHOWN)]
            yield self._row(name, next(_each(scan.answers)), deciding, gradcam, number)

    def _row(self, path: str, answer: Answers, shown: list[Item], gradcam: Path | None, number: int) -> Row:
        """`answer` has one sample's values."""
        model, cells = self.model, [path, *self.model.target.answer_cells(answer)]
        if gradcam:
            about = model.target.explained(answer.probabilities, answer.predicted)
            cells.append(self._write_overlay(shown, about, gradcam / f"{number:05}-{Path(path).stem[:50]}.png"))
        if model.guards:
            cells.append(answer.unfamiliar)
        if answer.above_threshold is not None:
            cells += np.ravel(answer.above_threshold).tolist()
        return dict(zip(self._columns(bool(gradcam)), cells, strict=True))

    def _write_overlay(self, items: list[Item], about: str, path: Path) -> str:
        from chestlab.experiments.model.gradcam import explain

        with atomic_write(path) as file:
            explain(self.model, _pixels_of(items), about).save(file, "PNG")
        remember(path)
        return str(path)


def _pixels_of(items: list[Item]) -> np.ndarray:
    return np.stack([item.pixels for item in items])


def _each(answers: Answers) -> Iterator[Answers]:
    columns = (repeat(None) if one is None else one.tolist() for one in answers)
    return starmap(Answers, zip(*columns, strict=False))


def _warn_of(failures: list[str]) -> None:
    if failures:
        warnings.warn(f"No prediction for:{bullet_list(failures)}", stacklevel=3)
