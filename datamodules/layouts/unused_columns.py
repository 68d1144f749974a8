"""The notice of a manifest's columns that nothing uses."""

from collections.abc import Iterable, Sequence

from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import some_of


def unused_notice(headings: Sequence[str]) -> str:
    """Return the notice which says that the columns with these `headings` are not used."""
    return f"Columns not used: {some_of(headings, 12)}."


def notices_when_using(table: SampleTable, names: Iterable[str | None]) -> list[str]:
    """Return the table's notices for a command that uses the columns `names`, such as for subgroups."""
    used, notices = {heading_key(name) for name in names if name}, table.notices
    for own in [one.table for one in table.sets] or [table]:
        before = unused_notice(own.unused_columns)
        if left := [heading for heading in own.unused_columns if heading_key(heading) not in used]:
            notices = [one.replace(before, unused_notice(left)) if before in one else one for one in notices]
        else:
            notices = [one for one in notices if before not in one]
    return notices
