"""Recognising public data sets, and reading their patients, sites and splits beyond what class folders give."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from chestlab.datamodules.layouts.spreadsheet import read_columns
from chestlab.datamodules.layouts.vocabulary import is_storage, mostly
from chestlab.datamodules.samples import SPLITS, Sample, SampleTable, split_name
from chestlab.errors import ChestlabError, some_of
from chestlab.text import read_text

_SARSCOV2_NAME = re.compile(r"(non-)?covid \(\d+\)\.\w+", re.IGNORECASE)
_RADIOGRAPHY_NAME = re.compile(r"(COVID(-19)?|NORMAL|Normal|Viral Pneumonia|Lung_Opacity)( ?\(\d+\)|-[1-9]\d*)\.\w+")
_NLM_NAME = re.compile(r"(?:.*/)?(?P<patient>(?P<site>MCUCXR|CHNCXR)_\d{4})_(?P<label>[01])\.\w+")
_NLM_FOLDER = re.compile(r"montgomery|china|shenzhen|cxr|annotation", re.IGNORECASE)
_NLM_WORDS = {"0": "normal", "1": "tuberculosis", "MCUCXR": "montgomery", "CHNCXR": "shenzhen"}
_COVID_CT_FOLDERS = {"CT_COVID": ("covid", "COVID"), "CT_NonCOVID": ("non_covid", "NonCOVID")}


def as_sarscov2_ct(table: SampleTable) -> SampleTable | None:
    """Return `table` marked as numbered by patient if it is the SARS-CoV-2 CT set, and otherwise None."""
    if {sample.label for sample in table.samples} != {"covid", "non_covid"} or not _named(
        table.samples, _SARSCOV2_NAME
    ):
        return None
    return replace(table, layout="SARS-CoV-2 CT", numbered_by_patient=True)


def as_radiography(table: SampleTable) -> SampleTable | None:
    """Return `table` with each image's source if it is the COVID-19 Radiography Database, and otherwise None.

    Raises:
        ChestlabError: If one of the set's metadata sheets cannot be read.
    """
    telling = [[s for s in table.samples if s.label == label] for label in ("covid", "viral_pneumonia")]
    if not all(_named(samples, _RADIOGRAPHY_NAME) for samples in [*telling, table.samples]):
        return None
    sources = {
        _radiography_key(row["name"]): row["url"]
        for sheet in sorted(table.root.rglob("[!.~]*.metadata.xlsx"))
        for row in read_columns(sheet, {"name": ["file name"], "url": ["url"]})
    }
    samples = [s._replace(source=sources.get(_radiography_key(PurePosixPath(s.path).stem), "")) for s in table.samples]
    return replace(table, layout="COVID-19 Radiography Database", samples=samples, optional_classes=("lung_opacity",))


def as_nlm_tuberculosis(table: SampleTable, paths: list[str], notices: list[str]) -> SampleTable | None:
    """Read the Montgomery and Shenzhen sets, in which the last digit of a file's name is its class.

    Args:
        table: The set as it was read from its folders.
        paths: All of its images.
        notices: The notices with which the new table starts.

    Returns:
        The table, or None for other data and for a copy that was sorted into class folders.
    """
    folders = {sample.label for sample in table.samples}
    has_classes = len(folders) > 1 and not all(_NLM_FOLDER.search(name) or is_storage(name) for name in folders)
    if has_classes or not mostly(map(_NLM_NAME.fullmatch, paths)):
        return None
    names = list(filter(None, map(_NLM_NAME.fullmatch, paths)))
    sites = sorted({_NLM_WORDS[name["site"]] for name in names})
    samples = [
        Sample(
            name[0],
            _NLM_WORDS[name["label"]],
            name["patient"],
            source=_NLM_WORDS[name["site"]] if len(sites) > 1 else "",
            split=next(filter(None, map(split_name, name[0].split("/")[:-1])), ""),
        )
        for name in names
    ]
    if len({sample.split for sample in samples}) == 1:  # a lone `train` folder is a wrapper, not a split
        samples = [sample._replace(split="") for sample in samples]
    notices = [*notices, "The last digit of each name is its class: 0 is normal, and 1 is tuberculosis."]
    if others := [path for path in paths if not _NLM_NAME.fullmatch(path)]:
        notices.append(f"Left out, as their names give no class: {some_of(others, 3)}.")
    return SampleTable(table.root, f"{' and '.join(map(str.title, sites))} tuberculosis X-rays", samples, notices)


def read_covid_ct(root: Path, paths: list[str], notices: list[str]) -> SampleTable | None:
    """Read UCSD COVID-CT with its official split and patient ids, or return None for other data.

    Args:
        root: The set's folder.
        paths: The images' paths, relative to `root`.
        notices: A list to which any notice is appended.

    Raises:
        ChestlabError: If the split and the ids lie in the folder above `root`, or cannot be read.
    """
    by_folder = {name: [p for p in paths if p.split("/")[-2:-1] == [name]] for name in _COVID_CT_FOLDERS}
    if not all(by_folder.values()):
        return None
    samples = []
    for folder, (label, suffix) in _COVID_CT_FOLDERS.items():
        lists = {split: _find(root, f"{split}CT_{suffix}.txt") for split in SPLITS}
        splits = {name.strip(): split for split, path in lists.items() if path for name in read_text(path).splitlines()}
        patients = _covid_ct_patients(root, suffix)
        if missing := sorted(splits.keys() - {PurePosixPath(path).name for path in by_folder[folder]} - {""}):
            notices.append(f"The official split lists images that are not in {folder}: {some_of(missing, 3)}.")
        for path in by_folder[folder]:
            name = PurePosixPath(path).name
            samples.append(Sample(path, label, patients.get(_bare(name), ""), split=splits.get(name, "")))
    if any(s.split for s in samples) and not all(s.patient for s in samples if s.split):
        notices.append("Some COVID-CT images have no patient id; the ids are in the repository's two MetaInfo files.")
    if not any(s.split for s in samples):
        if not any(s.patient for s in samples) and (root.parent / "Data-split").is_dir():
            raise ChestlabError(f"COVID-CT's split and patient ids are one folder up. Give {root.parent} as the data.")
        notices.append("COVID-CT's Data-split folder was not found, so the official split is not used.")
    return SampleTable(root, "UCSD COVID-CT", samples, notices)


def _named(samples: list[Sample], pattern: re.Pattern[str]) -> bool:
    """Return whether most names match. A few stray files must not switch the set's safeguards off."""
    return mostly(pattern.fullmatch(sample.path.rpartition("/")[2]) for sample in samples)


def _radiography_key(name: str) -> str:
    return re.sub(r"[\s()-]", "", name).casefold()


def _covid_ct_patients(root: Path, suffix: str) -> dict[str, str]:
    sheet = _find(root, f"{suffix}-CT-MetaInfo.*")
    if sheet is None:
        return {}
    rows = read_columns(sheet, {"name": ["file name", "image name"], "id": ["patient id"]})
    return {_bare(row["name"]): row["id"] for row in rows}


def _bare(name: str) -> str:
    return name.removesuffix(".png")  # many names in the sheet have no suffix


def _find(root: Path, pattern: str) -> Path | None:
    return min(root.rglob(pattern), default=None)
