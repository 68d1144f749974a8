"""`skipped.csv`, the list of what `data.skip_bad` left out."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from chestlab.datamodules.skipped import Skipped
from chestlab.experiments.store.tables import write_csv
from chestlab.ownership import foreign, make_way, remember
from chestlab.terminal import notify

SKIPPED = "skipped.csv"


def write_skipped(folder: Path, skipped: Iterable[Skipped]) -> None:
    """Write the `skipped` rows into `folder`, which this process has locked.

    If there are none, remove an earlier list.
    """
    path = folder / SKIPPED
    table = pd.DataFrame(list(skipped), columns=list(Skipped._fields)).drop_duplicates(["data", "line", "path"])
    if table.empty:
        if not foreign([path]):
            path.unlink(missing_ok=True)
        return
    make_way(foreign([path]))
    write_csv(path, table)
    remember(path)
    notify(f"{path} lists what was left out, with each reason.")
