"""`Predictor`, which runs a trained model on new files and arrays."""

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
from chestlab.experiments.hubs.names import locate_run
from chestlab.experiments.model.encoding import Encoding
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.model import NO_GUARD, Model
from chestlab.experiments.model.scan_answers import answer_scan
from chestlab.experiments.model.target import Answers, Rule
from chestlab.experiments.predict.drift import drift_lines, summarise_answers
from chestlab.experiments.predict.inputs import Input, Item, Location, read_inputs, whole_scans
from chestlab.experiments.predict.masks import MaskWriter
from chestlab.experiments.predict.outputs import check_prediction_outputs
from chestlab.experiments.predict.uids import UID_COLUMNS, uids_of
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.tables import to_csv
from chestlab.ownership import remember
from chestlab.storage import atomic_write
from chestlab.terminal import notify

Row = dict[str, Any]

_SLICES_SHOWN = 3


class Embeddings(NamedTuple):
    """The feature vectors of some images.

    Attributes:
        paths: The path of each image.
        vectors: A float32 array of shape (images, features). The features of an ensemble's members and of a class
            tree's nodes are concatenated, with the root first.
    """

    paths: list[str]
    vectors: np.ndarray


class Predictor:
    """Runs a trained model on new images, with the preprocessing that it was trained with.

    Attributes:
        classes: The names of the model's classes.
        per_scan: Whether a row of predictions is a scan, as opposed to an image.
        notices: Messages about what the latest prediction inferred or left out.
        summary: Lines on the shares that the latest prediction marked and called positive, beside those of the model's
            own test set.

    Args:
        run: The folder of a finished run, its `model` folder, `wandb:ENTITY/PROJECT/NAME:ALIAS` or `hf-hub:OWNER/NAME`.
        accelerator: `"cpu"`, `"cuda"`, or `"auto"` to use a GPU if there is one.
        trust: Import the user-defined classes that the model names. Importing runs their code.
        rule: `"most_probable"` or `"threshold"`: how the predicted class is chosen. By default the run's rule is used.
        per_scan: Pool the predictions for slices into one row for each scan. A model trained on scans always does.
        devices: The number of GPUs, or of CPU threads, to use.
        uids: Add the columns `study_uid`, `series_uid` and `instance_uid`, from the headers of DICOM files.

    Raises:
        ChestlabError: If the folder holds no usable model, or the model needs `trust`.

    Example:
        ```python
        predictor = chestlab.Predictor("runs/robust")
        table = predictor.predict("scans/", "another.dcm")
        print(table[["path", "predicted", "unfamiliar"]])
        ```
    """

    def __init__(
        self,
        run: Location,
        accelerator: str = "auto",
        *,
        trust: bool = False,
        rule: Rule | None = None,
        per_scan: bool = False,
        devices: int | None = None,
        uids: bool = False,
    ) -> None:
        run = locate_run(run)
        self.device = choose_device(accelerator)
        self._executor = Executor(Cluster(self.device), devices)
        self.model = Model.load(run, trust).use_rule(rule)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._run = RunFolder(run.parent if run.name == "model" else run)
        self.classes: list[str] = self.model.card.classes
        self.per_scan = per_scan or self.model.card.level == "scan"
        self.notices: list[str] = []
        self.summary: list[str] = []
        self._has_uids = uids

    def predict(self, *inputs: Input) -> pd.DataFrame:
        """Predict on files, folders or arrays. A file that cannot be read causes a warning, and gets no row.

        Args:
            *inputs: Paths of images, volumes or folders; arrays, tensors or PIL images; or lists of these.

        Returns:
            A table with a row for each image or scan. For a model of classes, the columns are `path`, `predicted`,
            `p_<class>` for each class, and `unfamiliar` and `above_threshold` if the model has a guard and a threshold.
            `attrs["unreadable"]` lists the files that failed, and `attrs["notices"]` says what was inferred or left
            out.

        Raises:
            ChestlabError: If an array is not an image or a stack of images.
        """
        failures: list[str] = []
        table = pd.DataFrame(self.rows(inputs, failures.append), columns=self._columns(gradcam=False))
        _warn_of(failures)
        table.attrs.update(unreadable=failures, notices=self.notices)
        return table

    def predict_slices(self, *inputs: Input) -> pd.DataFrame:
        """Show how much each slice contributes to the prediction for its scan.

        Args:
            *inputs: The same as for `predict`.

        Returns:
            A table with a row for each slice, and the columns `scan`, `path`, `score` and `p_<class>` for each class.
            The scores of one scan add up to 1.
        """
        failures, slices = list[str](), list[Row]()
        for _ in self._of_scans(inputs, failures.append, None, slices.extend):
            pass
        _warn_of(failures)
        return pd.DataFrame(slices)

    def embed(self, *inputs: Input) -> Embeddings:
        """Compute the features from which the model predicts.

        Args:
            *inputs: The same as for `predict`.

        Returns:
            The `paths` and the feature `vectors`, with one row for each image or slice.
        """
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
        """Predict on files and write the rows as they come, so that memory use stays small.

        Args:
            paths: Images, volumes or folders.
            out: The CSV file for the predictions.
            gradcam: A folder for Grad-CAM overlays.
            slices: A CSV file for the score of each slice, when rows are scans.
            masks: A folder for lung masks.

        Returns:
            The number of rows, and a message for each file that could not be read.

        Raises:
            ChestlabError: If an output may not be written or does not suit the model, or no image could be read.
        """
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

            rows = self.rows(paths, failures.append, gradcam, write_slices, masks)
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
        """Predict lazily, holding only a few batches of images in memory.

        Args:
            inputs: The same as for `predict`.
            on_failure: Called with a message for each file that cannot be read.
            gradcam: A folder for Grad-CAM overlays.
            on_slices: Called with the rows of each scan's slices, when rows are scans.
            masks: A folder for lung masks.

        Yields:
            A mapping from column to value for each image or scan. The slices of a DICOM series come in order.
        """
        predicted, marked, self.summary = [], 0, []
        writer = MaskWriter(masks) if masks else None
        rows = (
            self._of_scans(inputs, on_failure, gradcam, on_slices, writer)
            if self.per_scan
            else self._of_images(inputs, on_failure, gradcam, writer)
        )
        for row in rows:
            predicted.append(row["predicted"])
            marked += row.get("unfamiliar", False)
            yield row
        if count := len(predicted):
            card = self.model.card
            self.summary = drift_lines(
                card, summarise_answers(card, predicted, marked, "scan" if self.per_scan else "image")
            )
        if marked or not self.model.guards:
            unlike = (
                f"{marked} of {count} are unlike the training data and marked `unfamiliar`. Distrust their answers."
            )
            self.notices.append(unlike if marked else NO_GUARD)
            notify(self.notices[-1])

    def _columns(self, gradcam: bool) -> list[str]:
        columns = ["path", *self.model.target.answer_columns]
        if gradcam:
            columns.append("gradcam")
        if self.model.guards:
            columns.append("unfamiliar")
        return columns + self.model.target.threshold_columns + (list(UID_COLUMNS) if self._has_uids else [])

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
        return self._encoded(("", batch) for batch in iter(lambda: list(islice(items, self._executor.batch_size)), []))

    def _encoded(self, batches: Iterable[tuple[str, list[Item]]]) -> Iterator[tuple[tuple[str, list[Item]], Encoding]]:
        tagged = ((batch, _pixels_of(batch[1])) for batch in batches)
        for batch, encoding in self.model.encode_batches(tagged, self._executor):
            marked = self.model.with_other_modalities(encoding.marked, (item.modality for item in batch[1]))
            yield batch, encoding._replace(marked=marked)

    def _of_images(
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
                    yield item, self._row(item.path, answer, [item], [item], gradcam, next(numbers))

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
            yield self._row(name, next(_each(scan.answers)), items, deciding, gradcam, number)

    def _row(
        self, path: str, answer: Answers, items: list[Item], shown: list[Item], gradcam: Path | None, number: int
    ) -> Row:
        """Build the row of the sample `items` from its `answer`. `shown` are those of them for its Grad-CAM overlay."""
        model, cells = self.model, [path, *self.model.target.answer_cells(answer)]
        if gradcam:
            about = model.target.explained(answer.probabilities, answer.predicted)
            cells.append(self._write_overlay(shown, about, gradcam / f"{number:05}-{Path(path).stem[:50]}.png"))
        if model.guards:
            cells.append(answer.unfamiliar)
        if answer.above_threshold is not None:
            cells += np.ravel(answer.above_threshold).tolist()
        if self._has_uids:
            cells += uids_of(items)
        return dict(zip(self._columns(bool(gradcam)), cells, strict=True))

    def _write_overlay(self, items: list[Item], about: str, path: Path) -> str:
        from chestlab.experiments.model.overlays import explain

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
