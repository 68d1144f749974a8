import shutil

import pytest

from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.run.plan import make_plan
from chestlab.experiments.tables import read_csv
from tests.experiments.running import chestlab, read_json, smoke, succeed
from tests.files import picture, write_dicom, write_pictures


def write_manifest(folder, patients, first_seed, heading="patient"):
    """A picture for each entry of `patients`, in the classes 0 and 1."""
    write_pictures(folder, [f"films/{number}.png" for number in range(len(patients))], first_seed)
    rows = [f"films/{number}.png,{number % 2},{patient}" for number, patient in enumerate(patients)]
    (folder / "list.csv").write_text("\n".join([f"path,label,{heading}", *rows]))
    return folder / "list.csv"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on patients 000 to 029, of whom the first and third share a picture, and each patient's side."""
    folder = tmp_path_factory.mktemp("trained")
    manifest = write_manifest(folder / "data", [f"{number:03}" for number in range(30)], 0)
    shutil.copy(folder / "data/films/0.png", folder / "data/films/2.png")
    succeed(*smoke("probe", manifest, folder / "run"))
    shutil.rmtree(folder / "data")
    return folder / "run", read_csv(folder / "run/splits.csv")["split"].tolist()


def test_evaluate_leaves_out_new_pictures_of_known_patients_however_their_ids_are_written(trained, tmp_path):
    run, sides = trained
    later = write_manifest(tmp_path / "data", [f"{number}.0" for number in range(34)], 100, "Subject ID")
    printed = succeed("evaluate", run, "--data", later, "--out", tmp_path / "out")
    scored = read_csv(tmp_path / "out/splits.csv")["split"] == "test"
    assert scored.tolist() == [side == "test" for side in sides] + [True] * 4
    assert "share only a patient id" in printed


def test_ids_of_another_hospital_are_scored_on_request(trained, tmp_path):
    run, sides = trained
    other = write_manifest(tmp_path / "data", [number for number, side in enumerate(sides) if side != "test"], 100)
    words = ["evaluate", run, "--data", other, "--out", tmp_path / "out"]
    assert "--other-patients" in chestlab(*words).err
    succeed(*words, "--other-patients")
    assert read_json(tmp_path / "out/metrics.json")["left_out_as_trained_on"] == 0


def test_a_dicom_id_is_the_same_patient_as_in_the_runs_manifest(trained, tmp_path):
    run, sides = trained
    for number in range(30):
        write_dicom(tmp_path / f"data/{number % 2}/{number}.dcm", picture(100 + number), PatientID=f"{number:05}")
    succeed("evaluate", run, "--data", tmp_path / "data", "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/metrics.json")["test"]["n"] == sides.count("test")


def test_pretraining_leaves_out_other_pictures_of_held_out_patients(tmp_path):
    labelled, unlabelled = (write_manifest(tmp_path / str(seed), range(30), seed) for seed in (0, 100))
    data = make_plan(
        load_config("tsrnet", {"profile": "smoke", "data": {"path": labelled, "unlabeled": unlabelled}})
    ).data
    assert set(data.unlabeled.rows["patient"]) == set(data.split.part("train").rows["patient"])


def test_classes_named_0_and_1_are_scored_and_audited(trained, tmp_path):
    assert read_json(trained[0] / "metrics.json")["classes"] == ["0", "1"]
    succeed("audit", write_manifest(tmp_path / "data", range(20), 0), "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/audit.json")["shortcuts"]["chance"] == 0.5
