"""Sampling a large set of masks, so that only the images that a segmenter uses are decoded."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from chestlab.datamodules.samples import SampleTable
from chestlab.storage import fingerprint


def drawn_from(table: SampleTable, most: Mapping[str, int]) -> SampleTable:
    """Keep a random part of a table, which is the same in every run and on every machine.

    Args:
        table: The whole set. The samples that stay keep their order.
        most: For each given split, how many samples stay. The key "" is for samples without a split.
    """
    seen, kept = Counter[str](), set()
    for sample in sorted(table.samples, key=lambda sample: fingerprint(sample.path)):
        seen[sample.split] += 1
        if seen[sample.split] <= most[sample.split]:
            kept.add(sample.path)
    if len(kept) == len(table.samples):
        return table
    notice = f"{len(kept):,} of its {len(table.samples):,} files are drawn, as a segmenter needs no more."
    samples = [sample for sample in table.samples if sample.path in kept]
    return replace(table, samples=samples, notices=[*table.notices, notice])
