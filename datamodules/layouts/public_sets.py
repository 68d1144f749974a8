"""What the public downloads say beyond their class folders. Each function returns None for any other data."""

import re
from dataclasses import replace
from pathlib import Path, PurePosixPath

from chestlab.datamodules.layouts.spreadsheet import read_columns
from chestlab.datamodules.samples import SPLITS, Sample, SampleTable
from chestlab.errors import ChestlabError, some_of
from chestlab.text import read_text

_SARSCOV2_NAME = re.compile(r"(non-)?covid \(\d+\)\.\w+", re.IGNORECASE)
_RADIOGRAPHY_NAME = re.compile(r"(covid|covid-19|normal|viral pneumonia|lung_opacity)( ?\(\d+\)|-\d+)\.\w+", re.I)
_COVID_CT_FOLDERS = {"CT_COVID": ("covid", "COVID"), "CT_NonCOVID": ("non_covid", "NonCOVID")}


def as_sarscov2_ct(table: SampleTable) -> SampleTable | None:
    if {sample.label for sample in table.samples} != {"covid", "non_covid"} or not _named(table, _SARSCOV2_NAME):
        return None
    return replace(table, layout="SARS-CoV-2 CT", numbered_by_patient=not all(s.patient for s in table.samples))


def as_radiography(table: SampleTable) -> SampleTable | None:
    if not {"covid", "viral_pneumonia"} <= {s.label for s in table.samples} or not _named(table, _RADIOGRAPHY_NAME):
        return None
    sources = {
        _radiography_key(row["name"]): row["url"]
        for sheet in sorted(table.root.rglob("[!.~]*.metadata.xlsx"))
        for _, row in read_columns(sheet, {"name": ["file name"], "url": ["url"]}, required=["name", "url"])
    }
    samples = [s._replace(source=sources.get(_radiography_key(PurePosixPath(s.path).stem), "")) for s in table.samples]
    return replace(table, layout="COVID-19 Radiography Database", samples=samples, optional_classes=("lung_opacity",))


def read_covid_ct(root: Path, paths: list[str], notices: list[str]) -> SampleTable | None:
    """UCSD COVID-CT, with its official split and patient ids."""
    by_folder = {name: [p for p in paths if PurePosixPath(p).parent.name == name] for name in _COVID_CT_FOLDERS}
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


def luna_scan(path: str) -> str:
    """The scan of a slice exported as `<series>.mhd_<number>.png`; otherwise empty."""
    named = re.fullmatch(r"(.+)\.mhd_\d+\.\w+", PurePosixPath(path).name)
    return named[1] if named else ""


def _named(table: SampleTable, pattern: re.Pattern[str]) -> bool:
    """Most files, not all: a stray copy must not switch the set's safeguards off."""
    return 2 * sum(bool(pattern.fullmatch(PurePosixPath(s.path).name)) for s in table.samples) > len(table.samples)


def _radiography_key(name: str) -> str:
    return re.sub(r"[\s()-]", "", name).casefold()


def _covid_ct_patients(root: Path, suffix: str) -> dict[str, str]:
    sheet = _find(root, f"{suffix}-CT-MetaInfo.*")
    if sheet is None:
        return {}
    rows = read_columns(sheet, {"name": ["file name", "image name"], "id": ["patient id"]}, required=["name", "id"])
    return {_bare(row["name"]): row["id"] for _, row in rows}


def _bare(name: str) -> str:
    return name.removesuffix(".png")  # many names in the sheet lack it


def _find(root: Path, pattern: str) -> Path | None:
    return min(root.rglob(pattern), default=None)
