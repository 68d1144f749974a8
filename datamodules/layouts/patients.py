"""Patient ids in paths."""

import re
from dataclasses import replace

from chestlab.datamodules.samples import SampleTable


def with_patients_by_pattern(table: SampleTable, pattern: str) -> SampleTable:
    def patient(path: str) -> str:
        found = None if pattern == "none" else re.search(pattern, path)
        return "-".join(found.groups("")) or found[0] if found else ""

    return replace(table, samples=[sample._replace(patient=patient(sample.path)) for sample in table.samples])
