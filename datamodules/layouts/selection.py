"""Which of the data's images are used, and where their labels and patients are found."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chestlab.datamodules.layouts.columns import Columns
from chestlab.datamodules.layouts.labels import matching_classes
from chestlab.datamodules.samples import PatientIds, SampleTable
from chestlab.settings import Listed, Settings, as_list


def _as_text(values: Any) -> Any:
    """Convert a list or a boolean, which a YAML file may give, to the text that the command line would give."""
    if isinstance(values, list | tuple):
        return ",".join(map(str, values))
    return str(values) if isinstance(values, bool) else values


def _as_names(value: Any) -> Any:
    """Return a label's new names as a list. It is empty for `todo:` or `--map todo=`, which leave the label out."""
    names = as_list([] if value is None else value)
    return [_as_text(name) for name in names if name != ""] if isinstance(names, list) else names


class Selection(Settings):
    """The settings that choose a set's images and find their labels and patients.

    Each field is a `data.*` setting, and a keyword of `find_samples`.
    """

    classes: Annotated[list[str], Listed] | None = Field(
        default=None, description="The classes or findings; by default all"
    )
    map: dict[str, Annotated[list[str], BeforeValidator(_as_names)]] = Field(
        default={}, description="For a label, its new name, or nothing to leave it out. `*` is every other (`--map`)"
    )
    columns: Columns = Columns()
    # A manifest's column, and the values to keep, with commas between them.
    where: dict[str, Annotated[str, BeforeValidator(_as_text)]] = Field(
        default={}, description="For a manifest's column, the values whose rows are kept"
    )
    patient_pattern: str | None = Field(
        default=None, description="A regular expression for the id in a path, or `none`; else inferred"
    )
    patient_ids: PatientIds = Field(
        default="auto",
        description="Whether sites share their patient ids. `auto` stops where the data does not show it",
    )
    target: Literal["number", "classes"] | None = Field(
        default=None,
        description="`number` predicts the label as a number, such as an age. `classes` takes many numbers as classes",
    )
    findings: bool | None = Field(default=None, description="An image can have several labels; else inferred")
    uncertain: Literal["unknown", "present", "absent"] = Field(
        default="unknown", description="What a finding's -1 counts as. An unknown one is left out of loss and figures"
    )
    unmentioned: Literal["absent", "unknown"] = Field(default="absent", description="What a finding's blank counts as")
    majority: bool = Field(
        default=True, description="Where each reader has a row, an image has the labels that most of its readers gave"
    )
    skip_bad: bool = Field(
        default=False, description="Leave out the rows and files that cannot be used, and list them in `skipped.csv`"
    )

    @model_validator(mode="after")
    def _asks_for_one_target(self) -> Self:
        if self.target and self.findings:
            raise ValueError(f"target {self.target} and findings cannot be combined")
        if self.target == "number" and self.classes:
            raise ValueError("a number has no classes to choose. To leave out a value, use --map VALUE=")
        return self

    def for_other_sets(self) -> "Selection":
        """Return only the settings that also apply to a command's other sets, such as its unlabelled one."""
        return Selection(patient_ids=self.patient_ids, skip_bad=self.skip_bad)


def choose_classes(table: SampleTable, wanted: Sequence[str] | None) -> SampleTable:
    """Return `table` with only the `wanted` classes, or by default all that are not marked as optional.

    Raises:
        ChestlabError: If a wanted class is not in the table.
    """
    if not table.label_kind.are_classes:  # findings were chosen as the manifest was read
        return table
    present = {sample.label for sample in table.samples}
    notices = list(table.notices)
    if wanted is None:
        chosen = present - set(table.optional_classes)
        for name in sorted(present - chosen):
            option = ",".join(sorted(present))
            notices.append(f"{name} is left out, as in the paper. To include it: --data.classes {option}")
    else:
        chosen = matching_classes(table.root, present, wanted)
    return replace(table, samples=[sample for sample in table.samples if sample.label in chosen], notices=notices)
