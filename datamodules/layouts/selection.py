"""Which of the data's images are used, and where their labels and patients are found."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from chestlab.datamodules.layouts.manifest import Columns
from chestlab.datamodules.samples import SampleTable, class_names
from chestlab.errors import ChestlabError, did_you_mean
from chestlab.settings import Listed, Settings


class Selection(Settings):
    """Each field is a keyword of `find_samples`, and a `data.*` setting."""

    classes: Annotated[list[str], Listed] | None = None
    columns: Columns = Columns()
    where: dict[str, str] = {}  # a manifest's column, and the values to keep, with commas between them
    patient_pattern: str | None = None  # a regular expression for the id in a path, or `none`; by default inferred


def choose_classes(table: SampleTable, wanted: Sequence[str] | None) -> SampleTable:
    """Keep the `wanted` classes; by default, all that the layout does not mark as optional."""
    present = {sample.label for sample in table.samples}
    notices = list(table.notices)
    if wanted is None:
        chosen = present - set(table.optional_classes)
        for name in sorted(present - chosen):
            option = ",".join(sorted(present))
            notices.append(f"{name} is left out, as in the paper. To include it: --data.classes {option}")
    else:
        spelling = class_names([*present, *wanted])
        chosen = {label for label in present if spelling[label] in {spelling[name] for name in wanted}}
        for name in wanted:
            if spelling[name] not in {spelling[label] for label in present}:
                found = ", ".join(sorted(present))
                raise ChestlabError(f"{table.root} has no class '{name}', only {found}.{did_you_mean(name, present)}")
    return replace(table, samples=[sample for sample in table.samples if sample.label in chosen], notices=notices)
