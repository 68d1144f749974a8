"""Making the labels of several sets mean the same thing, and refusing where that cannot be known."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.findings import as_label, parts_of
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.layouts.numbers import with_number_labels
from chestlab.datamodules.samples import SampleTable, class_key, class_names
from chestlab.datamodules.sets.description import DataSet
from chestlab.errors import ChestlabError, some_of

_NAMES_NO_FINDING = re.compile(r"ill|sick|diseased?|abnormal|others?|pos|positive|present|true|yes|[+\d.]+", re.I)
_AS_CLASSES = "To turn findings into classes, map them, as in --map 'No Finding=healthy' --map '*=ill'."


def with_common_labels(tables: Mapping[str, SampleTable], as_findings: bool | None) -> dict[str, SampleTable]:
    """Return `tables` with labels that fit together: all classes, all numbers, or all the same findings.

    If any set has findings, or with `as_findings`, each class but the healthy one becomes a finding. A finding that
    a set does not label is unknown for all of its images.

    Raises:
        ChestlabError: If a set's classes do not name findings, or only some sets have numbers.
    """
    if numbered := [name for name, table in tables.items() if table.number]:
        if others := [name for name in tables if name not in numbered]:
            raise ChestlabError(
                f"The set {numbered[0]} has a number for each image, but {others[0]} does not. "
                "Give every set `target: number`, or add --data.target number."
            )
        return {name: with_number_labels(table) for name, table in tables.items()}  # a map may have relabelled them
    with_findings = [name for name, table in tables.items() if table.findings]
    if not with_findings and not as_findings:
        return with_one_spelling(tables)
    own = {name: table.findings or _classes_as_findings(name, table, with_findings) for name, table in tables.items()}
    spelling: dict[str, str] = {}
    for name in [*with_findings, *tables]:
        for finding in own[name]:
            spelling.setdefault(class_key(finding), finding)
    return {name: _with_findings(table, own[name], spelling) for name, table in tables.items()}


def with_one_spelling(tables: Mapping[str, SampleTable]) -> dict[str, SampleTable]:
    """Return `tables` with one spelling for each class, so that `PNEUMONIA` and `Pneumonia` become one."""
    spelling = class_names(label for table in tables.values() for label in _classes(table))
    return {name: _relabelled(table, spelling) for name, table in tables.items()}


def without_stray_classes(
    sets: Mapping[str, DataSet], tables: Mapping[str, SampleTable], common: Selection
) -> dict[str, SampleTable]:
    """Leave out the labels that no map names and no other set has, in each set whose map gives two classes or more.

    Args:
        sets: The sets' descriptions, by name.
        tables: Each set's table, by name.
        common: The settings for all sets.

    Returns:
        The tables, each with a notice of what it lost.
    """
    result = dict(tables)
    for name, table in tables.items():
        targets = {class_key(target) for names in sets[name].map.values() for target in names}
        if len(targets) < 2 or len(tables) < 2 or not table.label_kind.are_classes or sets[name].classes:
            continue
        elsewhere = [label for other in tables.values() if other is not table for label in _labels(other)]
        known = targets | _named_in(common) | set(map(class_key, elsewhere))
        stray = Counter(sample.label for sample in table.samples if class_key(sample.label) not in known)
        if stray:
            notice = (
                f"Left out {stray.total()} images with labels that its map does not name and no other set has: "
                f"{some_of(label for label, _ in stray.most_common())}. To use them, add them or `*` to the map."
            )
            samples = [sample for sample in table.samples if sample.label not in stray]
            result[name] = replace(table, samples=samples, notices=[*table.notices, notice])
    return result


def check_classes_differ(table: SampleTable, selections: Sequence[Selection]) -> None:
    """Refuse classes of different sets that may hold the same kind of image, such as `normal` and `non_covid`.

    Args:
        table: A table joined from several sets.
        selections: The user's settings. Two classes that their maps or `classes` name are taken to differ.

    Raises:
        ChestlabError: If two such classes are found. The message says how to merge or separate them.
    """
    if not table.label_kind.are_classes:
        return
    used, named = _classes(table), set[str]().union(*map(_named_in, selections))
    classes_of = {one.name: _classes(one.table) & used for one in table.sets}
    for pair in combinations(sorted(used), 2):
        if any(classes >= set(pair) for classes in classes_of.values()) or named >= set(map(class_key, pair)):
            continue
        are_healthy = [sounds_healthy(name, list(used)) for name in pair]
        # `non_covid` is whatever its set did not call covid, and so may include any class of another set.
        is_negation = any(_negates(name, used) and not _negates(name, {other}) for name, other in (pair, pair[::-1]))
        if all(are_healthy) or is_negation:
            first, second = (next(name for name, own in classes_of.items() if label in own) for label in pair)
            raise ChestlabError(
                f"'{pair[0]}' of the set {first} and '{pair[1]}' of the set {second} may be the same kind of image, "
                f"and a model would tell them apart by their site. Merge them with --map '{pair[0]}={pair[1]}', leave "
                f"one out with --map '{pair[0]}=', or use --data.findings true, so that what a set does not label is "
                "unknown. If they do differ, name all the classes with --data.classes."
            )


def _named_in(selection: Selection) -> set[str]:
    """The `class_key` of each class that the user has asked for."""
    targets = [name for names in selection.map.values() for name in names]
    return set(map(class_key, [*targets, *(selection.classes or [])]))


def _negates(name: str, others: set[str]) -> bool:
    letters = {one: re.sub(r"[\W_]", "", one.casefold()) for one in (name, *others)}
    return any(letters[name] == prefix + letters[other] for other in others for prefix in ("no", "non", "not"))


def _classes(table: SampleTable) -> set[str]:
    return {sample.label for sample in table.samples} - {""}


def _labels(table: SampleTable) -> set[str]:
    return set(table.findings) or _classes(table)


def _classes_as_findings(name: str, table: SampleTable, with_findings: list[str]) -> list[str]:
    classes = sorted(_classes(table))
    findings = [label for label in classes if not sounds_healthy(label, classes)]
    if not findings or (with_findings and any(map(_NAMES_NO_FINDING.fullmatch, findings))):
        others = f"The set {with_findings[0]} has several findings for an image, and the" if with_findings else "The"
        raise ChestlabError(
            f"{others} classes of the set {name} ({some_of(classes)}) do not say which findings its images have. "
            f"Map its classes to the names of findings. {_AS_CLASSES}"
        )
    return findings


def _with_findings(table: SampleTable, own: list[str], spelling: dict[str, str]) -> SampleTable:
    findings, names = sorted(spelling.values()), {name: spelling[class_key(name)] for name in own}
    not_labelled = [name for name in findings if name not in names.values()]
    new = {}
    for label in _classes(table):
        present, unknown = parts_of(label) if table.findings else ([label] if label in names else [], [])
        new[label] = as_label(map(names.__getitem__, present), [*map(names.__getitem__, unknown), *not_labelled])
    notices = list(table.notices)
    if not table.findings:
        notices.append(f"Its classes are taken as the findings {some_of(sorted(names.values()))}.")
    if not_labelled:
        notices.append(f"Unknown for its images, as it does not label them: {some_of(not_labelled)}.")
    return replace(_relabelled(table, new), findings=findings, notices=notices)


def _relabelled(table: SampleTable, new: Mapping[str, str]) -> SampleTable:
    return replace(table, samples=[one._replace(label=new.get(one.label, one.label)) for one in table.samples])
