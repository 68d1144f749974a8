"""Joining the tables of several sets into one, with each image's site and the issuer of its patient id."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations
from pathlib import Path

from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.patients.sites import share_more_than_by_chance
from chestlab.datamodules.samples import SET_COLUMN, JoinedSet, Sample, SampleTable
from chestlab.datamodules.sets.description import DataSet
from chestlab.errors import ChestlabError, Concern, some_of


def join_sets(
    sets: Mapping[str, DataSet], tables: Mapping[str, SampleTable], root: Path, common: Selection
) -> SampleTable:
    """Join sets whose labels already fit together.

    Args:
        sets: The sets' descriptions, by name.
        tables: Each set's table as it was read, by name.
        root: Where the joined paths start. Those of a set that lies elsewhere are absolute.
        common: The settings for all sets.

    Raises:
        ChestlabError: If two sets list one file.
    """
    parts = [
        JoinedSet(name, one.path, tables[name], _prefix(tables[name].root, root), _issuer(name, sets, tables[name]))
        for name, one in sets.items()
    ]
    _refuse_shared_files(parts)
    samples = [_in_joined(sample, part, sets[part.name].site) for part in parts for sample in part.table.samples]
    set_of = {part.joined_path(sample.path): part.name for part in parts for sample in part.table.samples}
    notices = [type(notice)(f"{part.name}: {notice}") for part in parts for notice in part.table.notices]
    columns = _joined_columns([(part, part.table.attributes) for part in parts])
    return SampleTable(
        root,
        f"{len(parts)} sets" if len(parts) > 1 else parts[0].table.layout,
        samples,
        notices + list(_ids_in_common(parts)),
        numbered_by_patient=any(part.table.numbered_by_patient for part in parts),
        attributes={SET_COLUMN: set_of} | {name: cells for name, cells in columns.items() if name != SET_COLUMN},
        findings=parts[0].table.findings,
        number=parts[0].table.number,
        site_headings=tuple(dict.fromkeys(name for part in parts for name in part.table.site_headings)),
        patient_ids=common.patient_ids,
        sets=tuple(parts),
        skipped=[row for part in parts for row in part.table.skipped],
        skippable={part.joined_path(path): row for part in parts for path, row in part.table.skippable.items()},
    )


def _prefix(own_root: Path, root: Path) -> str:
    own_root, root = own_root.absolute(), root.absolute()
    if root == Path(root.anchor) or not own_root.is_relative_to(root):
        return own_root.as_posix()
    return "" if own_root == root else own_root.relative_to(root).as_posix()


def _issuer(name: str, sets: Mapping[str, DataSet], table: SampleTable) -> str:
    """Return who issued a set's patient ids. Sets from one manifest share an issuer, as do those given one site."""
    if table.patient_ids == "shared":
        return ""
    first = next(other for other, one in sets.items() if one.path.resolve() == sets[name].path.resolve())
    return sets[first].site or first


def _in_joined(sample: Sample, part: JoinedSet, site: str | None) -> Sample:
    return sample._replace(
        path=part.joined_path(sample.path), source=site or sample.source or part.name, issuer=part.issuer
    )


def _refuse_shared_files(parts: list[JoinedSet]) -> None:
    owners: dict[str, str] = {}
    for part in parts:
        root = os.path.realpath(part.table.root)
        for sample in part.table.samples:
            file = os.path.normpath(Path(root, sample.path))
            if (owner := owners.setdefault(file, part.name)) != part.name:
                raise ChestlabError(
                    f"The sets {owner} and {part.name} both list {file}, and a file can belong to only one. "
                    "Remove one of the sets, or divide the rows between them with `where` in a sets.yaml."
                )


def _joined_columns(tables: list[tuple[JoinedSet, dict[str, dict[str, str]]]]) -> dict[str, dict[str, str]]:
    """Headings such as `Sex` and `sex` become one column."""
    headings: dict[str, str] = {}
    columns: dict[str, dict[str, str]] = defaultdict(dict)
    for part, own in tables:
        for heading, cells in own.items():
            name = headings.setdefault(heading_key(heading), heading)
            columns[name] |= {part.joined_path(path): cell for path, cell in cells.items()}
    return dict(columns)


def _ids_in_common(parts: list[JoinedSet]) -> Iterator[str]:
    keys = {part.name: set(map(patient_key, {one.patient for one in part.table.samples} - {""})) for part in parts}
    for first, second in combinations(parts, 2):
        ours, theirs = keys[first.name], keys[second.name]
        if first.issuer != second.issuer and share_more_than_by_chance(ours, theirs):
            yield Concern(
                f"{first.name} and {second.name} have {len(ours & theirs)} patient ids in common "
                f"({some_of(sorted(ours & theirs), 3)}), which is more than by chance. They are taken for different "
                "people. If they are the same, patients can leak: add --data.patient_ids shared."
            )
