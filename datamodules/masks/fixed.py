"""Recording a set's masks at the start of a run, so that a later change to their files is ignored or refused."""

from dataclasses import replace
from pathlib import Path

from chestlab.datamodules.cache.decoding import hash_files
from chestlab.datamodules.cache.digests import HashedFile
from chestlab.datamodules.masks.finding import LESIONS, LUNGS, Mask, MaskKind, find_masks
from chestlab.datamodules.readers.volume import is_volume
from chestlab.datamodules.samples import SampleTable
from chestlab.errors import ChestlabError


def with_fixed_masks(table: SampleTable, cache: Path) -> SampleTable:
    """Return `table` with its masks found and hashed, so that `find_masks` returns these whatever changes on disk.

    A table that already has them is returned as it is. The hashes of large files are kept in `cache`.
    """
    if table.masks:
        return table
    return replace(table, masks={kind: _hashed_masks(table, kind, cache) for kind in (LUNGS, LESIONS)})


def _hashed_masks(table: SampleTable, kind: MaskKind, cache: Path) -> dict[str, Mask] | str:
    """Return the masks, or else why they cannot be used, which is raised only if a run needs them."""
    try:
        masks = find_masks(table, kind)
    except (ChestlabError, OSError) as error:
        return str(error)
    # A mask is fitted to its volume by the volume's header, so that file is read again too.
    read = {path: [*mask.files, mask.image] if is_volume(mask.image) else mask.files for path, mask in masks.items()}
    digests = {table.root / path: digest for path, digest in table.digests.items()}
    new = list({file: None for files in read.values() for file in files if file not in digests})
    digests |= dict(zip(new, hash_files(new, cache), strict=True))
    return {
        path: mask._replace(hashed=tuple(HashedFile(file, digests[file], cache) for file in read[path]))
        for path, mask in masks.items()
    }
