"""`data.map`: renaming, merging and dropping labels, and turning several findings into one class."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from chestlab.datamodules.class_meanings import sounds_healthy
from chestlab.datamodules.findings import NO_FINDING, as_label, parts_of
from chestlab.datamodules.layouts.labels import findings_in
from chestlab.datamodules.layouts.vocabulary import is_placeholder
from chestlab.datamodules.samples import SampleTable, class_key, class_names
from chestlab.errors import ChestlabError, some_of

EVERY_OTHER = "*"
_WITHOUT_FINDINGS = (NO_FINDING, "No Findings", "normal", "healthy")


class Relabelled(NamedTuple):
    """The result of applying a map to a set's labels."""

    labels: dict[str, str | None]  # for each label as it was, the new one, or None if its images are left out
    findings: list[str]  # the names of the findings, if a new label can list several
    notices: list[str]


class LabelMap:
    """New names for labels. A label that the map does not name takes the name for `*`, or else keeps its own.

    Args:
        mapping: For each label, a list with its one new name, or an empty list to leave its images out.

    Raises:
        ChestlabError: If a label is given several names, or a name that holds a bar or ends in a question mark.
    """

    def __init__(self, mapping: Mapping[str, Sequence[str]]) -> None:
        spelling = class_names(name for names in mapping.values() for name in names)
        self._written = [label for label in mapping if label != EVERY_OTHER]
        self._names: dict[str, str | None] = {}
        for label, names in mapping.items():
            if len(names) > 1 or any("|" in name or name.endswith("?") for name in names):
                raise ChestlabError(
                    f"The map gives '{label}' the name '{','.join(names)}'. A label takes one new name, "
                    "without a comma, a bar or a question mark."
                )
            name = spelling[names[0]] if names else None
            if self._names.setdefault(class_key(label), name) != name:
                raise ChestlabError(f"The map gives '{label}' two meanings, under two spellings. Remove one.")

    def names(self, label: str) -> bool:
        """Return whether the map has an entry for `label` itself, and not just `*`."""
        return class_key(label) in self._names

    def apply(self, labels: Sequence[str], findings: Sequence[str], as_findings: bool | None) -> Relabelled:
        """Relabel a set.

        Args:
            labels: Each image's label.
            findings: The set's findings, or none if it has classes.
            as_findings: Whether findings stay findings. With None they do, unless the map names images that have none.

        Raises:
            ChestlabError: If no image is left, or `*` would put a healthy label into a class of disease.
        """
        counts, notices = Counter(labels), list[str]()
        if not findings:
            known = {class_key(label) for label in counts} | self._names.keys()
            new = {label: self._class_for_class(label, known) for label in counts}
        elif as_findings or (as_findings is None and self._name_without_findings() is None):
            new = {label: self._findings_for(label) for label in counts}
            findings = sorted(set(filter(None, map(self._new_name, findings))))
        else:
            classes = {label: self._possible_classes(label) for label in counts}
            new = {label: next(iter(found)) if len(found) == 1 else None for label, found in classes.items()}
            findings = []
            if undecided := [label for label, found in classes.items() if len(found) > 1]:
                count = sum(counts.pop(label) for label in undecided)
                notices.append(
                    f"Left out {count} images whose findings fit more than one class, such as {undecided[0]}."
                )
        self._refuse_healthy_as_other(new)
        if not any(new.values()):
            raise ChestlabError(f"The map leaves out every image. The labels are {some_of(sorted(new), 15)}.")
        if dropped := [label for label, _ in counts.most_common() if new[label] is None]:
            notices.append(
                f"Left out {sum(counts[one] for one in dropped)} images for their labels: {some_of(dropped)}."
            )
        # A new name may be another spelling of a label that keeps its own.
        if not findings:
            spelling = class_names(filter(None, new.values()))
            new = {label: name and spelling[name] for label, name in new.items()}
        return Relabelled(new, list(findings), notices)

    def unmatched(self, labels: Iterable[str]) -> list[str]:
        """Return the map's entries that name none of `labels`, nor a finding within one."""
        labels = set(labels)
        known = set(map(class_key, labels)) | self._names.keys()
        known = {class_key(part.rstrip("?")) for label in labels for part in [label, *findings_in(label, known)]}
        return [label for label in self._written if class_key(label) not in known]

    def _refuse_healthy_as_other(self, new: dict[str, str | None]) -> None:
        """With `No Finding: healthy, "*": ill`, another set's `normal` would silently be called ill."""
        other = self._names.get(EVERY_OTHER)
        healthy = [name for name in self._names.values() if name and sounds_healthy(name, [])]
        if not other or not healthy or other in healthy:
            return
        for label, name in new.items():
            if name == other and sounds_healthy(label, []) and not self.names(label):
                raise ChestlabError(
                    f"The map's `*` would make '{label}' {other}. Say what it is, as in --map '{label}={healthy[0]}'."
                )

    def _new_name(self, label: str) -> str | None:
        name = self._names.get(class_key(label), self._names.get(EVERY_OTHER, label))
        same = (other for other in self._names.values() if other and name and class_key(other) == class_key(name))
        return next(same, name)

    def _class_for_class(self, label: str, known: set[str]) -> str | None:
        if self.names(label):
            return self._names[class_key(label)]
        if not label or is_placeholder(label) or (label == "-1" and "0" in known):
            return label  # `*` does not give a class to an image that nobody has labelled
        classes = self._classes_of(findings_in(label, known))
        return classes.pop() if len(classes) == 1 else label

    def _classes_of(self, findings: Iterable[str]) -> set[str | None]:
        """A finding that the map names outranks those that it does not, and any class outranks being left out."""
        findings = list(findings)
        named = {self._new_name(name) for name in findings if self.names(name)} - {None}
        return named or set(map(self._new_name, findings)) - {None} or {None}

    def _possible_classes(self, label: str) -> set[str | None]:
        """The classes that an image with these findings could have, whatever the truth about its unknown ones."""
        present, unknown = parts_of(label)
        if (key := self._key_for_combination(present)) is not None:
            return {self._names[key]}
        if present:
            classes = self._classes_of(present)
        else:
            classes = {self._name_without_findings() if self._decides_on_no_finding() else NO_FINDING}
        return classes.union(*(self._classes_of([*present, name]) for name in unknown))

    def _findings_for(self, label: str) -> str | None:
        present, unknown = parts_of(label)
        if (key := self._key_for_combination(present)) is not None:
            return self._names[key]
        if not present and not unknown and (key := self._key_for_no_finding()) and self._names[key] is None:
            return None
        yes, maybe = (set(filter(None, map(self._new_name, names))) for names in (present, unknown))
        return as_label(yes, maybe - yes)

    def _key_for_combination(self, present: list[str]) -> str | None:
        """The entry for just these findings together, such as `COVID-19, ARDS`."""
        wanted = set(map(class_key, present))
        if len(present) < 2:
            return None
        for label in self._written:
            if set(map(class_key, findings_in(label, wanted))) == wanted:
                return class_key(label)
        return None

    def _key_for_no_finding(self) -> str | None:
        """A set of findings may call such images `No Finding`, `normal` or the like."""
        return next((key for key in map(class_key, _WITHOUT_FINDINGS) if key in self._names), None)

    def _decides_on_no_finding(self) -> bool:
        return self._key_for_no_finding() is not None or EVERY_OTHER in self._names

    def _name_without_findings(self) -> str | None:
        return self._names.get(self._key_for_no_finding() or EVERY_OTHER)


def keeping_only(labels: Iterable[str]) -> dict[str, list[str]]:
    """Return the map that keeps `labels` as they are, and leaves out all others."""
    return {label: [label] for label in labels} | {EVERY_OTHER: []}


def with_mapped_labels(
    table: SampleTable, mapping: Mapping[str, Sequence[str]], as_findings: bool | None
) -> SampleTable:
    """Return `table` relabelled by `mapping`. `as_findings` and the errors are those of `LabelMap.apply`."""
    labels, label_map = [sample.label for sample in table.samples], LabelMap(mapping)
    new = label_map.apply(labels, table.findings, as_findings)
    written = {*labels, *table.findings, NO_FINDING} if table.findings else set(labels)
    return replace(
        table,
        samples=[one._replace(label=name) for one in table.samples if (name := new.labels[one.label]) is not None],
        findings=new.findings,
        notices=table.notices + new.notices,
        optional_classes=tuple(name for name in table.optional_classes if not label_map.names(name)),
        labels_before_map=sorted(written),
    )
