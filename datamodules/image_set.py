"""A sample table joined with its decoded pictures."""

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

KEY_SLICES = 8  # of a scan, by which it is recognised


@dataclass(frozen=True)
class ImageSet:
    """`rows` has a row per picture: the `Sample` fields, an opaque `id`, and its place in the cache, `cache_row`.

    A set of scans has a row per scan instead, whose `count` slices start at the row `first` of `slices`.
    """

    table: SampleTable
    rows: pd.DataFrame
    cached_pixels: np.ndarray | JoinedRows
    cached_thumbnails: np.ndarray | JoinedRows
    unreadable: dict[str, str]
    preprocessing: Preprocessing  # with whatever was inferred from the set filled in
    notices: list[str]  # of the readers
    cache: Path
    slices: "ImageSet | None" = None
    altered: str = ""  # how the pixels differ from the decoded ones
    skipped: list[Skipped] = field(default_factory=list)  # the table's, and the files that were of no use

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def classes(self) -> list[str]:
        return self.table.label_kind.outputs(self.rows["label"].unique())

    @property
    def level(self) -> Literal["image", "scan"]:
        return "image" if self.slices is None else "scan"

    @property
    def set_names(self) -> pd.Series:
        """Each row's set, where the table was joined from several."""
        return self.rows["file"].map(self.table.attributes[SET_COLUMN])

    @property
    def thumbnails(self) -> np.ndarray:
        return np.asarray(self.cached_thumbnails[self.rows["cache_row"].to_numpy()])

    @property
    def boxes(self) -> list[Box]:
        """For each row, the part of its file that `pixels` show. Thumbnails show the whole file."""
        return list(map(Box._make, self.rows[BOX_COLUMNS].to_numpy().tolist()))

    def pixels(self, positions: Any) -> np.ndarray:
        """uint8 (n, size, size) of the rows at `positions`."""
        return np.asarray(self.cached_pixels[self.rows["cache_row"].to_numpy()[positions]])

    def pictures(self, most: int | None = None) -> tuple["ImageSet", np.ndarray]:
        """The single pictures, or up to `most` evenly spaced ones of each scan, and the row that each belongs to."""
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
        """For each set that the table was joined from, its own table and which rows are from it."""
        if not self.table.sets:
            return [(self.table, np.ones(len(self), bool))]
        names = self.set_names
        return [(one.table, (names == one.name).to_numpy()) for one in self.table.sets]

    def where(self, keep: Any) -> Self:
        return replace(self, rows=self.rows[np.asarray(keep, bool)].reset_index(drop=True))

    def assign(self, **columns: Any) -> Self:
        return replace(self, rows=self.rows.assign(**columns))

    def fingerprint(self, *columns: str) -> str:
        """Depends on the pictures' content and order and on `columns`, but on no file name."""
        return fingerprint([self.rows[column].tolist() for column in ("id", *columns)])


def data_folders(table: SampleTable) -> list[Path]:
    """The places that are known to hold nothing but the data. A manifest's own folder may be a whole project's."""
    if not table.sets:
        return [] if table.layout == "manifest" else [table.root]
    return [place for one in table.sets for place in data_places(one.location, (own.path for own in one.table.samples))]


def cache_for(table: SampleTable, chosen: Path | None) -> Path:
    """The cache folder to use for a set. One that would lie inside the set is refused."""
    cache = cache_folder(chosen)
    for place in data_folders(table):
        if Path(os.path.realpath(cache)).is_relative_to(place.resolve()):
            raise ChestlabError(f"The cache {cache} would lie inside the data, {place}. Set CHESTLAB_CACHE elsewhere.")
    return cache


def load_images(
    table: SampleTable, preprocessing: Preprocessing, cache: Path | None = None, *, allow_unreadable: bool = False
) -> ImageSet:
    cache = cache_for(table, cache)
    files = [table.root / sample.path for sample in table.samples]
    fixed = [table.digests[sample.path] for sample in table.samples] if table.digests else None
    decoded = decode_once(files, preprocessing, cache, fixed)
    unreadable = {table.samples[number].path: reason for number, reason in decoded.unreadable.items()}
    bad = _bad_files(table, decoded)
    pictures = decoded.pictures[~decoded.pictures["file"].isin(bad)]
    if not allow_unreadable and (blocking := [path for path in unreadable if path not in table.skippable]):
        listed = bullet_list(f"{path} {unreadable[path]}" for path in blocking)
        raise ChestlabError(f"Unreadable files in {table.name}; repair or remove them:{listed}\n{SKIP_ADVICE}")

    notes = Notes()
    for number, said in decoded.notes.items():
        notes.add(table.samples[number].path, said)
    notices = decoded.scale_notices + notes.notices() + skipped_notices(list(bad.values()), "file")
    if pictures.empty and (decoded.notes or bad) and not allow_unreadable:
        raise ChestlabError(f"{table.name} holds no picture to classify:{bullet_list(notices)}")

    samples = pd.DataFrame(table.samples, columns=list(Sample._fields)).assign(digest=decoded.digests)
    rows = pictures.join(samples, on="file")
    series = rejoined_series(*(rows[column].tolist() for column in ("series", "stack", "position")))
    if moved := int((rows["series"] != series).sum()):
        notices.append(f"{moved} CT slices have no series UID in common, and were joined by their study and positions.")
    rows = _in_series_order(rows.assign(series=pd.Series(series, rows.index, dtype=str)))
    in_volume = rows["slice"] >= 0
    suffix = ("#" + rows["slice"].astype(str)).where(in_volume, "")
    content = "img-" + rows["digest"] + suffix.str.replace("#", "s")
    copy_number = content.groupby(content).cumcount()
    rows = rows.assign(
        id=content + ("-" + (copy_number + 1).astype(str)).where(copy_number > 0, ""),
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
    for number in decoded.notes.keys() - set(decoded.pictures["file"]):  # such as a scanner's localizer
        reasons[number] = decoded.notes[number][0].replace("{files}", paths[number]).rstrip(".")
    copies = defaultdict(list)
    for number, sample in enumerate(table.samples):
        if sample.label and number not in reasons and table.label_kind.are_classes:
            copies[decoded.digests[number]].append(number)
    for numbers in copies.values():
        if len({table.samples[number].label for number in numbers}) > 1:
            names = some_of((paths[number] for number in numbers), 3)
            reasons |= dict.fromkeys(numbers, f"these copies of one file have different labels: {names}")
    return {
        number: table.skippable[paths[number]]._replace(reason=reason)
        for number, reason in sorted(reasons.items())
        if paths[number] in table.skippable
    }


def _in_series_order(rows: pd.DataFrame) -> pd.DataFrame:
    """The names of DICOM files do not follow their slices' order. Slices at one position keep theirs."""
    first_file = rows.groupby("series")["file"].transform("min").where(rows["series"] != "", rows["file"])
    return rows.iloc[np.lexsort((rows["position"], first_file))].reset_index(drop=True)
