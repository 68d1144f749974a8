import shutil

import pytest

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.splits.groups import find_groups
from tests.support.files import write_pictures


def groups_of(path):
    return find_groups(load_images(find_samples(path), Preprocessing(image_size=32)))


@pytest.mark.parametrize(
    "spellings",
    [
        ["007", "7", "7.0", " 7,00", "\uff17"],
        ["1000", "1,000", "1.000,00", "1\xa0000"],
        ["P-07", "p7", "P_007", "p 7"],
        ["Müller", "MU\u0308LLER"],
    ],
)
def test_spellings_of_one_id_are_one_patient(spellings):
    assert len(set(map(patient_key, spellings))) == 1


def test_different_ids_stay_different():
    ids = ["7", "70", "0", "7.5", "75", "1-23", "12-3", "A7", "B7", "7A", "*", "#", "王", "李"]
    assert len(set(map(patient_key, ids))) == len(ids)


def test_a_manifests_spellings_of_one_id_are_one_group(tmp_path):
    write_pictures(tmp_path, [f"{number}.png" for number in range(4)])
    (tmp_path / "m.csv").write_text("path,label,patient\n0,a,007\n1,b,7\n2,a,7.0\n3,b,70\n")
    names, *rest = groups_of(tmp_path / "m.csv")
    assert (names.tolist(), *rest) == (["007", "007", "007", "70"], "patients", [])


def test_missing_ids_are_said_plainly(tmp_path):
    groups = groups_of(write_pictures(tmp_path, ["a/1.png", "a/2.png", "b/3.png"]))
    assert groups.kept_together == "duplicates only"
    assert groups.notices[0].startswith("No patient ids were found.")


def test_one_picture_under_two_labels_is_named(tmp_path):
    write_pictures(tmp_path, ["a/ann/1.png", "a/bo/2.png", "b/cy/3.png"])
    shutil.copy(tmp_path / "a/bo/2.png", tmp_path / "b/cy/4.png")
    assert "different labels: a/bo/2.png = b/cy/4.png." in groups_of(tmp_path).notices[0]
