"""A sample table joined with its decoded images."""

import os
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.cache.decoding import BOX_COLUMNS, Decoded, cache_folder, decode_once
from chestlab.datamodules.cache.packs import JoinedRows
from chestlab.datamodules.patients.sites import with_issuers
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.readers.margins import Box
from chestlab.datamodules.readers.notes import Notes
from chestlab.datamodules.samples import SET_COLUMN, Sample, SampleTable
from chestlab.datamodules.series import rejoined_series
from chestlab.datamodules.skipped import SKIP_ADVICE, Skipped, skipped_notices
from chestlab.errors import ChestlabError, bullet_list, some_of
from chestlab.ownership import data_places
from chestlab.storage import fingerprint

KEY_SLICES = 8  # how many of a scan's slices are used to recognise it


@dataclass(frozen=True)
class ImageSet:
    """The decoded images or scans of a data set, with what is known of each.

    Attributes:
        table: The sample table that they were decoded from.
        rows: A row for each image, with the fields of `Sample`, an `id` made from its content, and its place in the
            cached arrays, `cache_row`. A set of scans has a row for each scan instead, whose `count` slices start at
            the row `first` of `slices`.
        cached_pixels: uint8 (cache rows, size, size). Read it through `pixels`.
        cached_thumbnails: uint8 (cache rows, 32, 32). Read it through `thumbnails`.
        unreadable: Why each unreadable file could not be read, by path.
        preprocessing: The settings that were used, including those inferred from the set.
        notices: What the readers have to tell the user.
        cache: The cache folder.
        slices: All slices, if the rows are scans.
        altered: Names what was done to the pixels after decoding, such as masking. It enters cache keys.
        skipped: The rows and files that `skip_bad` left out.
    """

    table: SampleTable
    rows: pd.DataFrame
    cached_pixels: np.ndarray | JoinedRows
    cached_thumbnails: np.ndarray | JoinedRows
    unreadable: dict[str, str]
    preprocessing: Preprocessing
    notices: list[str]
    cache: Path
    slices: "ImageSet | None" = None
    altered: str = ""
    skipped: list[Skipped] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classes(self) -> list[str]:
        """The names of a network's outputs for this set: its classes, its findings, or its number's heading."""
        return self.table.label_kind.outputs(self.rows["label"].unique())

    @property
    def level(self) -> Literal["image", "scan"]:
        """Whether a row is an image or a whole scan."""
        return "image" if self.slices is None else "scan"

    @property
    def set_names(self) -> pd.Series:
        """Each row's set, where the table was joined from several."""
        return self.rows["file"].map(self.table.attributes[SET_COLUMN])

    @property
    def thumbnails(self) -> np.ndarray:
        """A 32x32 thumbnail of each row's whole image, as uint8 (n, 32, 32)."""
        return np.asarray(self.cached_thumbnails[self.rows["cache_row"].to_numpy()])

    @property
    def boxes(self) -> list[Box]:
        """For each row, the part of its file that `pixels` show. Thumbnails show the whole file."""
        return list(map(Box._make, self.rows[BOX_COLUMNS].to_numpy().tolist()))

    def pixels(self, positions: Any) -> np.ndarray:
        """Return the images of the rows at `positions`, as uint8 (n, size, size)."""
        return np.asarray(self.cached_pixels[self.rows["cache_row"].to_numpy()[positions]])

    def single_images(self, most: int | None = None) -> tuple["ImageSet", np.ndarray]:
        """Return the set as single images, with the slices of each scan in its place.

        Args:
            most: Take at most this many evenly spaced slices of each scan. By default all are taken.

        Returns:
            The images, and for each the position of the row that it belongs to. A set of images returns itself.
        """
        if self.slices is None:
            return self, np.arange(len(self))
        first, count = (self.rows[column].to_numpy() for column in ("first", "count"))
        taken = np.minimum(count, most or count)
        owner = np.arange(len(self)).repeat(taken)
        place = np.arange(len(owner)) - (taken.cumsum() - taken)[owner]
        rows = self.slices.rows.iloc[first[owner] + (2 * place + 1) * count[owner] // (2 * taken[owner])]
        scans = self.rows.assign(series=self.rows["series"].mask(self.rows["series"] == "", self.rows["id"]))
        inherited = {
            name: scans[name].to_numpy()[owner] for name in ("label", "series", "group", "split") if name in scans
        }
        return replace(self, rows=rows.reset_index(drop=True).assign(**inherited), slices=None), owner

    def with_one_label(self) -> Self:
        """Return the set with one class for each image, such as its rarest finding."""
        return replace(
            self.assign(label=self.table.label_kind.strata(self.rows["label"])), table=self.table.as_classes()
        )

    def each_set(self) -> list[tuple[SampleTable, np.ndarray]]:
        """Return each set that the table was joined from, as its own table and a boolean mask of its rows."""
        if not self.table.sets:
            return [(self.table, np.ones(len(self), bool))]
        names = self.set_names
        return [(one.table, (names == one.name).to_numpy()) for one in self.table.sets]

    def where(self, keep: Any) -> Self:
        """Return the set with only the rows for which the boolean mask `keep` is true."""
        return replace(self, rows=self.rows[np.asarray(keep, bool)].reset_index(drop=True))

    def assign(self, **columns: Any) -> Self:
        """Return the set with `columns` added to its rows or replaced, as `DataFrame.assign` does."""
        return replace(self, rows=self.rows.assign(**columns))

    def fingerprint(self, *columns: str) -> str:
        """Return a hash of the images' content and order, and of their values in `columns`. It ignores file names."""
        return fingerprint([self.rows[column].tolist() for column in ("id", *columns)])


def data_folders(table: SampleTable) -> list[Path]:
    """Return the paths that hold nothing but `table`'s data. A manifest's own folder may be a whole project's."""
    if not table.sets:
        return [] if table.layout == "manifest" else [table.root]
    return [place for one in table.sets for place in data_places(one.location, (own.path for own in one.table.samples))]


def cache_for(table: SampleTable, chosen: Path | None) -> Path:
    """Return the cache folder to use for `table`: the `chosen` one, or else the default.

    Raises:
        ChestlabError: If it would lie inside the data.
    """
    cache = cache_folder(chosen)
    for place in data_folders(table):
        if Path(os.path.realpath(cache)).is_relative_to(place.resolve()):
            raise ChestlabError(f"The cache {cache} would lie inside the data, {place}. Set CHESTLAB_CACHE elsewhere.")
    return cache


def load_images(
    table: SampleTable, preprocessing: Preprocessing, cache: Path | None = None, *, allow_unreadable: bool = False
) -> ImageSet:
    """Decode a table's files, or open them from the cache.

    Args:
        table: The files and their labels.
        preprocessing: How to turn each file into square 8-bit images.
        cache: The cache folder, or None for the default.
        allow_unreadable: List unreadable files in the result instead of refusing them.

    Returns:
        A set with a row for each image. A volume gives several rows.

    Raises:
        ChestlabError: If a file is unreadable, no file holds an image to classify, or the cache cannot be used.
        DataChangedError: If a file has changed since a snapshot hashed it.
    """
    cache = cache_for(table, cache)
    files = [table.root / sample.path for sample in table.samples]
    fixed = [table.digests[sample.path] for sample in table.samples] if table.digests else None
    decoded = decode_once(files, preprocessing, cache, fixed)
    unreadable = {table.samples[number].path: reason for number, reason in decoded.unreadable.items()}
    bad = _bad_files(table, decoded)
    images = decoded.images[~decoded.images["file"].isin(bad)]
    if not allow_unreadable and (blocking := [path for path in unreadable if path not in table.skippable]):
        listed = bullet_list(f"{path} {unreadable[path]}" for path in blocking)
        raise ChestlabError(f"Unreadable files in {table.name}; repair or remove them:{listed}\n{SKIP_ADVICE}")

    notes = Notes()
    for number, said in decoded.notes.items():
        notes.add(table.samples[number].path, said)
    notices = decoded.scale_notices + notes.notices() + skipped_notices(list(bad.values()), "file")
    if images.empty and (decoded.notes or bad) and not allow_unreadable:
        raise ChestlabError(f"{table.name} holds no image to classify:{bullet_list(notices)}")

    samples = pd.DataFrame(table.samples, columns=list(Sample._fields)).assign(digest=decoded.digests)
    rows = images.join(samples, on="file")
    series = rejoined_series(*(rows[column].tolist() for column in ("series", "stack", "position")))
    if moved := int((rows["series"] != series).sum()):
        notices.append(f"{moved} CT slices have no series UID in common, and were joined by their study and positions.")
    rows = _in_series_order(rows.assign(series=pd.Series(series, rows.index, dtype=str)))
    in_volume = rows["slice"] >= 0
    suffix = ("#" + rows["slice"].astype(str)).where(in_volume, "")
    content = "img-" + rows["digest"] + suffix.str.replace("#", "s")
    repeat = content.groupby(content).cumcount()
    rows = rows.assign(
        id=content + ("-" + (repeat + 1).astype(str)).where(repeat > 0, ""),
        file=rows["path"],
        path=rows["path"] + suffix,
        series=rows["series"].mask(in_volume & (rows["series"] == ""), rows["digest"]),
    )
    return ImageSet(
        table,
        with_issuers(rows.drop(columns="digest"), table, notices),
        decoded.pixels,
        decoded.thumbnails,
        unreadable,
        decoded.preprocessing,
        notices,
        cache,
        skipped=[*table.skipped, *bad.values()],
    )


def _bad_files(table: SampleTable, decoded: Decoded) -> dict[int, Skipped]:
    """The files that `skip_bad` leaves out, by their place in the table."""
    if not table.skippable:
        return {}
    paths = [sample.path for sample in table.samples]
    reasons = {number: f"{paths[number]} {reason}" for number, reason in decoded.unreadable.items()}
    for number in decoded.notes.keys() - set(decoded.images["file"]):  # such as a scanner's localizer
        reasons[number] = decoded.notes[number][0].replace("{files}", paths[number]).rstrip(".")
    duplicates = defaultdict(list)
    for number, sample in enumerate(table.samples):
        if sample.label and number not in reasons and table.label_kind.are_classes:
            duplicates[decoded.digests[number]].append(number)
    for numbers in duplicates.values():
        if len({table.samples[number].label for number in numbers}) > 1:
            names = some_of((paths[number] for number in numbers), 3)
            reasons |= dict.fromkeys(numbers, f"these identical files have different labels: {names}")
    return {
        number: table.skippable[paths[number]]._replace(reason=reason)
        for number, reason in sorted(reasons.items())
        if paths[number] in table.skippable
    }


def _in_series_order(rows: pd.DataFrame) -> pd.DataFrame:
    """Sort each series by position, which DICOM file names do not follow. Ties keep their order."""
    first_file = rows.groupby("series")["file"].transform("min").where(rows["series"] != "", rows["file"])
    return rows.iloc[np.lexsort((rows["position"], first_file))].reset_index(drop=True)
