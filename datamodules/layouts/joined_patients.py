"""Merging the patient ids under which one file is listed, since they must be one person."""

from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.samples import Sample, natural_order
from chestlab.errors import some_of


def with_joined_patients(samples: list[Sample], shared: Iterable[Sequence[str]], notices: list[str]) -> list[Sample]:
    """Give the patients that share a file, directly or through others, the first of their ids.

    Args:
        samples: The samples, with their patients' ids.
        shared: For each file that has several ids, those ids.
        notices: A list to which any notice is appended.
    """
    people, spelling = DisjointSet(), dict[str, str]()
    for ids in shared:
        for one in ids:
            spelling.setdefault(patient_key(one), one)
            people.add(patient_key(one))
            people.merge(patient_key(ids[0]), patient_key(one))
    persons = [sorted(map(spelling.__getitem__, keys), key=natural_order) for keys in people.subsets() if len(keys) > 1]
    if not persons:
        return samples
    notices.append(f"Ids that share a file are one patient: {some_of(map(' = '.join, persons), 3)}.")
    ids_of = {patient_key(one): ids for ids in persons for one in ids}
    joined = []
    for sample in samples:
        if same := ids_of.get(patient_key(sample.patient)):
            sample = sample._replace(patient=same[0], aliases=tuple(same[1:]), scan_id=sample.scan_id or sample.patient)
        joined.append(sample)
    return joined
