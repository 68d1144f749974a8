"""The commands that need no model: `audit` and `download`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chestlab.experiments.api.arguments import (
    LabelNames,
    Location,
    Locations,
    as_path,
    data_paths,
    selection_of,
    with_map,
)
from chestlab.experiments.config.nesting import nest

if TYPE_CHECKING:
    from chestlab.datamodules.audit.result import AuditResult


def audit(
    data: Locations,
    *,
    against: Location | None = None,
    out: Location = "runs/audit",
    mapping: LabelNames | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "AuditResult":
    """Check labelled images for duplicates, leaks between splits, and shortcuts to the label.

    Args:
        data: The name of a public set, a folder, a manifest, a sets.yaml, or a list of these.
        against: A second set, to look for images that are in both.
        out: The folder for audit.json and the HTML report.
        mapping: New names for labels, as in `run`.
        settings: The `data` settings that choose rows and columns, such as `data.where` and `data.columns`.

    Returns:
        The contents of audit.json.

    Raises:
        ChestlabError: If the data cannot be read, or `out` holds something else.

    Example:
        ```python
        result = chestlab.audit("scans", against="other-scans")
        print([finding.text for finding in result.findings])
        ```
    """
    from chestlab.experiments.reporting.audit import write_audit

    selection = selection_of(with_map(nest(settings or {}), mapping))
    return write_audit(data_paths(data), Path(out), data_paths(against)[0] if against else None, selection)


def download(name: str, *, out: Location | None = None, yes: bool = False) -> Path:
    """Download a known public set, unless it has been downloaded already. Its name then works as a data path.

    Args:
        name: One of the names that `chestlab data` lists.
        out: The folder in which the set's own folder is made. By default it is `CHESTLAB_DATA`.
        yes: Start a large download without asking.

    Returns:
        The set's folder.

    Raises:
        ChestlabError: If the name is unknown, or the download fails.

    Example:
        ```python
        chestlab.download("sarscov2-ct")
        chestlab.run("robust", data="sarscov2-ct")
        ```
    """
    from chestlab.datamodules.downloads.command import download_set

    return download_set(name, as_path(out), yes)
