"""Detecting test images that come from a public set on which a published backbone was pretrained."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.vocabulary import mostly
from chestlab.errors import Concern
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS
from chestlab.lightning_modules.networks.sources import Architecture, Source


class _PublicSet(NamedTuple):
    title: str
    name: str  # matches the whole name of its folder, or its name in a sets.yaml, without case and punctuation
    files: str  # matches the end of a file's path, without the suffix
    draws_on: str | None = None  # the set from which some or all of its images were taken


_HEX = "[0-9a-f]"
_PUBLIC_SETS = (
    _PublicSet("ChestX-ray14", r"nih|nihchestxrays?|(nih)?(chestxray|cxr)(8|14)", r"000[0-3]\d{4}_[01]\d\d"),
    _PublicSet(
        "RSNA's pneumonia set",
        r"rsna(pneumonia(detection)?(challenge)?)?",
        rf"stage_[12]_(train|test)_images/{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
        "ChestX-ray14",
    ),
    _PublicSet(
        "COVID-QU-Ex",
        r"covidqu(ex)?(dataset)?",
        r"(COVID-19|Non-COVID|Normal)/images/(covid_\d+|non_COVID \(\d+\)|Normal \(\d+\))",
        "ChestX-ray14",
    ),
    _PublicSet(
        "the COVID-19 Radiography Database",
        r"(covid19)?radiography(database|dataset)?",
        r"(?P<label>COVID|Normal|Lung_Opacity|Viral Pneumonia)/(images/)?(?P=label)-[1-9]\d*",
        "ChestX-ray14",
    ),
    _PublicSet("CheXpert", r"chexpert(v10)?(small|plus)?", r"patient\d{5}[/_]study\d+[/_]view\d_(frontal|lateral)"),
    _PublicSet("MIMIC-CXR", r"mimic(cxr(jpg)?\d*)?", rf"{_HEX}{{8}}(-{_HEX}{{8}}){{4}}"),
    _PublicSet("PadChest", r"(bimcv)?padchest(gr)?", r"\d{30,}(-\d)?_(\d\d-\d{3}-\d{3}|[a-z0-9]{6})"),
    _PublicSet("BRAX", r"brax\d*", r"id_[^/]+/Study_[^/]+/Series_[^/]+/image-[^/]+"),
)


def seen_in_pretraining(backbones: Iterable[Source], images: ImageSet) -> list[Concern]:
    """Return a warning for each backbone and each public set among the test images that it is known to have seen.

    Args:
        backbones: The model's backbones, as its card lists them.
        images: The test images, which may have been joined from several sets.
    """
    names = dict.fromkeys(one.known_as for one in backbones if isinstance(one, Architecture))
    models = [CHEST_MODELS[name] for name in names if name in CHEST_MODELS]
    if not models:
        return []
    counts = dict.fromkeys(_PUBLIC_SETS, 0)
    for public_set, count in _origins(images):
        counts[public_set] += count
    concerns = []
    for model in models:
        for public_set, count in counts.items():
            seen = public_set.draws_on or public_set.title
            if count and seen in model.trained_on:
                origin = f"{public_set.title}, which draws on it" if public_set.draws_on else "that set"
                concerns.append(
                    Concern(
                        f"{model.title} was pretrained on {seen}, and {count} of the {len(images)} test "
                        f"{images.level}s seem to come from {origin}. It may have seen some of them, so the figures "
                        "may be too high."
                    )
                )
    return concerns


def _origins(images: ImageSet) -> Iterator[tuple[_PublicSet, int]]:
    """For each of the joined sets: the public sets that it has images of, and how many."""
    names_in_yaml = [one.name for one in images.table.sets] or [""]
    for name_in_yaml, (table, rows) in zip(names_in_yaml, images.each_set(), strict=True):
        # Joined paths start at the common root, and files are recognised by their nearest folders too.
        paths = [(images.table.root / path).as_posix() for path in images.rows["file"][rows]]
        by_files = {one: _have_its_file_names(one, paths) for one in _PUBLIC_SETS}
        if not any(map(mostly, by_files.values())):  # its files may have been renamed
            names = [_plain(name) for name in (name_in_yaml, Path(table.root).resolve().name, table.layout)]
            named = next((one for one in _PUBLIC_SETS if any(re.fullmatch(one.name, name) for name in names)), None)
            if named:
                yield named, len(paths)
                continue
        yield from ((one, int(matches.sum())) for one, matches in by_files.items())


def _have_its_file_names(public_set: _PublicSet, paths: list[str]) -> np.ndarray:
    pattern = re.compile(rf"(^|/){public_set.files}\.\w+$")
    return np.array([bool(pattern.search(path)) for path in paths], dtype=bool)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()
