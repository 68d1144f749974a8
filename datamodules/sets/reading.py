"""Reading one set or several into one sample table."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.downloads.store import how_to_get
from chestlab.datamodules.layouts import Selection, choose_classes, find_samples
from chestlab.datamodules.layouts.class_folders import NoClassFoldersError
from chestlab.datamodules.layouts.label_map import LabelMap, keeping_only, with_mapped_labels
from chestlab.datamodules.layouts.labels import matching_classes
from chestlab.datamodules.samples import SampleTable, class_key
from chestlab.datamodules.sets.description import DataSet
from chestlab.datamodules.sets.joining import join_sets
from chestlab.datamodules.sets.labels import (
    check_classes_differ,
    with_common_labels,
    with_one_spelling,
    without_stray_classes,
)
from chestlab.datamodules.sets.locations import Data, as_paths, describe_sets, is_one_plain_set, root_of
from chestlab.errors import ChestlabError, did_you_mean, some_of

Tables = dict[str, SampleTable]  # by the set's name


def find_sets(data: Data, selection: Selection | None = None, *, labelled: bool = True) -> SampleTable:
    """List the images of a folder or manifest, of a sets.yaml, or of several of these.

    Args:
        data: One path or several.
        selection: Of several sets, each takes from it the settings that it does not give itself. Its `map` and
            `classes` apply after each set's own.
        labelled: Whether labels are read. Without them, maps and classes choose nothing.

    Raises:
        ChestlabError: If a set cannot be read, or the sets' labels do not fit together.
    """
    selection = selection or Selection()
    if is_one_plain_set(data):
        return _one_set(data, selection, labelled)
    sets = describe_sets(data)
    if not labelled:
        return join_sets(sets, _each(sets, partial(_unlabelled, common=selection)), root_of(data), selection)
    tables = _labelled_sets(sets, selection, partial(_labelled, common=selection))
    joined = join_sets(sets, with_common_labels(tables, selection.findings), root_of(data), selection)
    return _with_chosen_labels(joined, selection.classes)


def find_sets_to_train_on(data: Data, selection: Selection) -> SampleTable:
    """Like `find_sets`, but leave out optional classes unless `selection` asks for them.

    Raises:
        ChestlabError: As `find_sets` does, and if classes of different sets may overlap or only one finding is left.
    """
    table = choose_classes(find_sets(data, selection), selection.classes)
    _check_has_findings(table)
    if table.sets:
        check_classes_differ(table, [selection, *describe_sets(data).values()])
    return table


def find_sets_to_pretrain_on(labelled: Data | None, unlabelled: Data | None, selection: Selection) -> SampleTable:
    """Like `find_sets`, but each set keeps its own labels, which need not fit those of the others.

    Args:
        labelled: Sets whose labels are read. A folder without class folders may be among them.
        unlabelled: Sets whose labels, if they have any, are not read.
        selection: As in `find_sets`. It does not choose among the images of `unlabelled`.

    Returns:
        A table whose `sets` say what each set's labels mean. An image without labels has the label "".
    """
    paths = [path for data in (labelled, unlabelled) if data for path in as_paths(data)]
    sets, with_labels = describe_sets(paths), {one.path for one in describe_sets(labelled).values()} if labelled else ()

    def read(one: DataSet) -> SampleTable:
        if one.path not in with_labels:
            return _unlabelled(one, selection.for_other_sets())
        try:
            return _labelled(one, selection)
        except NoClassFoldersError:
            return _unlabelled(one, selection)

    joined = join_sets(sets, _labelled_sets(sets, selection, read), root_of(paths), selection)
    return joined.as_classes()


def find_sets_to_audit(data: Data, selection: Selection) -> SampleTable:
    """Like `find_sets`, but sets need no labels, and of several sets an image's rarest finding is its class."""
    if is_one_plain_set(data):
        try:
            return _one_set(data, selection, labelled=True)
        except NoClassFoldersError:
            return _one_set(data, selection, labelled=False)
    sets = describe_sets(data)
    tables = with_one_spelling(_labelled_sets(sets, selection, partial(_with_one_label_or_none, common=selection)))
    return _with_chosen_labels(join_sets(sets, tables, root_of(data), selection), selection.classes)


def _one_set(data: Data, selection: Selection, labelled: bool) -> SampleTable:
    if not labelled:
        selection = selection.model_copy(update={"classes": None, "map": {}})
    table = find_samples(_present(as_paths(data)[0]), labelled=labelled, **dict(selection))
    _check_map(selection.map, table.labels_before_map)
    return table


def _present(path: Path) -> Path:
    if advice := how_to_get(path):
        raise ChestlabError(f"{path} does not exist.{advice}")
    return path


def _each(sets: Mapping[str, DataSet], read: Callable[[DataSet], SampleTable]) -> Tables:
    tables = {}
    for name, one in sets.items():
        try:
            tables[name] = read(one)
        except ChestlabError as error:
            advice = "\nTo change a setting for this set alone, write it in a sets.yaml, without `--data.`."
            raise ChestlabError(f"Set {name}: {error}{advice if '--data.' in str(error) else ''}") from error
    return tables


def _labelled_sets(sets: Mapping[str, DataSet], common: Selection, read: Callable[[DataSet], SampleTable]) -> Tables:
    tables = _each(sets, read)
    _check_map(common.map, (label for table in tables.values() for label in table.labels_before_map))
    return without_stray_classes(sets, tables, common)


def _unlabelled(one: DataSet, common: Selection) -> SampleTable:
    table = _one_set(one.path, one.with_defaults(common).selection, labelled=False)
    return replace(table, samples=[sample._replace(label="") for sample in table.samples])


def _labelled(one: DataSet, common: Selection) -> SampleTable:
    """A set with its own map and classes applied, and then those for all sets."""
    own = one.with_defaults(common.model_copy(update={"map": {}, "classes": None})).selection
    wanted = common.classes or []
    # Classes are chosen set by set, as some may be missing from a set. Findings are chosen once the sets are joined.
    are_classes = not common.findings and any(sounds_healthy(name, wanted) for name in wanted)
    maps = [mapping for mapping in (common.map, keeping_only(wanted) if are_classes else {}) if mapping]
    if maps and not own.map and not own.classes:
        table = _read(one, own.model_copy(update={"map": maps.pop(0)}))  # so that dropped rows need no files
    else:
        table = _read(one, own)
        _check_map(own.map, table.labels_before_map)
    before_common_map = table.labels_before_map
    for mapping in maps:
        table = with_mapped_labels(table, mapping, own.findings)
        if mapping is common.map:
            before_common_map = table.labels_before_map
    asked_for = set(map(class_key, [*wanted, *(own.classes or [])]))
    optional = tuple(name for name in table.optional_classes if class_key(name) not in asked_for)
    return choose_classes(replace(table, optional_classes=optional, labels_before_map=before_common_map), None)


def _read(one: DataSet, selection: Selection) -> SampleTable:
    _present(one.path)
    if selection.findings:
        with suppress(ChestlabError):  # a set with one finding is read as classes, which become findings later
            return find_samples(one.path, **dict(selection))
        selection = selection.model_copy(update={"findings": None})
    return find_samples(one.path, **dict(selection))


def _with_one_label_or_none(one: DataSet, common: Selection) -> SampleTable:
    try:
        table = _labelled(one, common)
    except ChestlabError as error:
        if one.map or one.classes or one.columns.label:
            raise
        table = _unlabelled(one, common)
        return replace(table, notices=[f"No labels are used: {error}", *table.notices])
    kind = table.label_kind
    if kind.are_classes:
        return table
    labels = kind.strata(pd.Series([sample.label for sample in table.samples]))
    return replace(
        table.as_classes(),
        samples=[sample._replace(label=label) for sample, label in zip(table.samples, labels, strict=True)],
        notices=[*table.notices, f"The audit takes each image's {kind.stratum} as its class."],
    )


def _with_chosen_labels(table: SampleTable, wanted: list[str] | None) -> SampleTable:
    if wanted:
        labels = table.findings or [sample.label for sample in table.samples]
        chosen = matching_classes(table.name, set(labels), wanted)
        if table.findings:
            table = with_mapped_labels(table, keeping_only(chosen), as_findings=True)
        else:
            table = choose_classes(table, wanted)
    return table


def _check_map(mapping: Mapping[str, list[str]], labels: Iterable[str]) -> None:
    """A misspelt entry would otherwise change nothing, or send its label to `*`."""
    present = sorted(set(labels))
    if unmatched := LabelMap(mapping).unmatched(present):
        single = [label for label in present if "|" not in label]
        raise ChestlabError(
            f"The map names '{unmatched[0]}', but the labels are {some_of(single, 30) or 'missing'}."
            f"{did_you_mean(unmatched[0], single)}"
        )


def _check_has_findings(table: SampleTable) -> None:
    if len(table.findings) == 1:
        raise ChestlabError(
            f"Only one finding is left, {table.findings[0]}. To make it a class, also say what the other images are, "
            "as in --map 'No Finding=healthy'."
        )
