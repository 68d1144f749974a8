"""Equal patient ids at different sites."""

import json
from dataclasses import replace

import numpy as np
import pytest

from chestlab.datamodules import ImageDataModule, Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.scans import as_scans
from chestlab.datamodules.splits.groups import find_groups
from chestlab.errors import ChestlabError
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.trained_on import Seen
from tests.support.files import picture, write_dicom, write_pictures
from tests.support.named_files import save_csv
from tests.support.running import chestlab, succeed

ASKS = r"--data\.patient_ids per_site.*--data\.patient_ids shared"
FROM_ONE = {"east": range(1, 9), "west": range(1, 7)}


def write_sites(root, sites, sex=lambda site, patient: ""):
    visits = [(site, patient) for site, patients in sites.items() for patient in patients]
    write_pictures(root, [f"{row}.png" for row in range(len(visits))])
    rows = [[f"{row}.png", "ab"[row % 2], who, site, sex(site, who)] for row, (site, who) in enumerate(visits)]
    return save_csv(root / "list.csv", [["path", "label", "patient", "Hospital", "Sex"], *rows])


def load(path, patient_ids="auto"):
    return load_images(find_samples(path, patient_ids=patient_ids), Preprocessing(image_size=32))


def count_groups(images):
    return len(set(find_groups(images).names))


@pytest.mark.parametrize(
    "sites",
    [
        FROM_ONE,
        {"east": range(1, 5), "west": range(1, 41), "north": range(500, 510)},
        {"east": [f"P-{n:03}" for n in range(1, 9)], "west": [f"p{n}" for n in range(1, 9)]},
        {"east": range(1001, 1011), "west": range(1004, 1016)},
        {site: np.random.default_rng(seed).choice(100, 25, replace=False) for seed, site in enumerate("ab")},
    ],
)
def test_sites_that_may_each_number_their_own_patients_stop_for_a_setting(tmp_path, sites):
    manifest = write_sites(tmp_path, sites)
    with pytest.raises(ChestlabError, match=ASKS):
        load(manifest)
    assert count_groups(load(manifest, "per_site")) == sum(map(len, sites.values()))
    assert count_groups(load(manifest, "shared")) < sum(map(len, sites.values()))


@pytest.mark.parametrize(
    ("sites", "patients"),
    [
        ({"east": range(10), "west": [*range(10, 20), 0]}, 20),
        ({"east": range(25), "west": [*range(25, 50), 3, 11, 17, 20]}, 50),
        ({"east": range(0, 40, 2), "west": [*range(1, 40, 2), 2, 8, 14, 20, 30]}, 40),
        (dict.fromkeys(["east", "west"], range(4821337, 9000000, 512345)), 9),
        (dict.fromkeys(["east", "west"], ("ann", "bo", "cy", "di")), 4),
    ],
)
def test_patients_who_were_seen_at_two_sites_stay_one(tmp_path, sites, patients):
    assert count_groups(load(write_sites(tmp_path, sites))) == patients


def test_ids_that_differ_in_sex_settle_it(tmp_path):
    images = load(write_sites(tmp_path, FROM_ONE, lambda site, who: "Male" if site == "east" or who % 2 else "F"))
    assert count_groups(images) == len(as_scans(images)) == 14
    assert {"east/1", "west/1"} <= set(images.rows["patient"])
    assert "Each site numbers its own patients" in images.notices[-1]


def test_an_id_that_also_occurs_without_a_site_stays_one_patient(tmp_path):
    assert count_groups(load(write_sites(tmp_path, FROM_ONE | {"": [1]}), "per_site")) == 13


@pytest.mark.parametrize("template", ["{site}/{c}/patient{p}/1.png", "{c}/{town}/{p:03}/1.png"])
def test_folders_of_sites_that_each_count_from_one_stop_too(tmp_path, template):
    places = [("Hospital A", "Oslo"), ("Hospital B", "Lund")]
    names = [template.format(site=s, town=t, c=["flu", "well"][p % 2], p=p) for s, t in places for p in range(1, 13)]
    with pytest.raises(ChestlabError, match=ASKS):
        load(write_pictures(tmp_path, names))
    assert count_groups(load(tmp_path, "per_site")) == 24


def test_ids_in_dicom_headers_belong_to_their_sites_too(tmp_path):
    for row in range(8):
        write_dicom(tmp_path / f"{row}.dcm", picture(row), PatientID=str(row % 4 + 1))
    rows = [[f"{row}.dcm", row % 2, "ab"[row // 4]] for row in range(8)]
    manifest = save_csv(tmp_path / "list.csv", [["path", "label", "site"], *rows])
    with pytest.raises(ChestlabError, match=ASKS):
        load(manifest)
    assert count_groups(load(manifest, "per_site")) == 8


def test_ids_with_different_issuers_are_different_people_without_a_setting(tmp_path):
    table = find_samples(write_sites(tmp_path, FROM_ONE))
    table = replace(table, samples=[sample._replace(issuer=f"set {sample.source}") for sample in table.samples])
    assert count_groups(load_images(table, Preprocessing(image_size=32))) == 14


@pytest.mark.parametrize(
    ("trained", "trained_ids", "new", "new_ids", "known"),
    [
        (FROM_ONE, "per_site", {"East": ["007", 9]}, "auto", [True, False]),
        (FROM_ONE, "per_site", {"west": [1, 7], "north": [2]}, "auto", [True, False, False]),
        (FROM_ONE, "per_site", {"": [7, 9]}, "auto", [True, False]),
        (FROM_ONE, "per_site", {"north": [2, 9]}, "shared", [True, False]),
        ({"east": [1, 2]}, "auto", {"east": [1], "west": [2]}, "per_site", [True, False]),
        ({"east": [1, 2]}, "auto", {"west": [2, 3]}, "auto", [True, False]),
        ({"east": ["7a", "7b"]}, "auto", {"east": ["7c", "8c"]}, "auto", [True, False]),
    ],
)
def test_a_run_knows_its_patients_by_id_and_site(tmp_path, trained, trained_ids, new, new_ids, known):
    Seen.of([load(write_sites(tmp_path / "first", trained), trained_ids)]).write(RunFolder(tmp_path))
    images = load(write_sites(tmp_path / "second", new), new_ids)
    assert Seen.read(RunFolder(tmp_path)).patients_in(images, np.arange(len(images))).tolist() == known


def test_the_audit_and_the_datamodule_take_the_setting(tmp_path):
    manifest = write_sites(tmp_path / "data", {"east": range(1, 5), "west": range(1, 5)})
    assert "--data.patient_ids per_site" in chestlab("audit", manifest, "--out", tmp_path / "out").err
    succeed("audit", manifest, "--against", manifest, "--out", tmp_path / "out", "--data.patient_ids", "per_site")
    assert json.loads((tmp_path / "out/audit.json").read_text())["counts"]["groups"] == 8
    data = ImageDataModule(manifest, image_size=32, patient_ids="per_site")
    data.setup()
    assert data.split.images.rows["group"].nunique() == 8
