import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import zoom

from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.label_kinds import ClassLabels
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.scans import load_at_level
from chestlab.experiments.config.recipes import dump_config, load_config
from chestlab.experiments.data.earlier_runs import EarlierRun, with_unseen_held_out_sets
from chestlab.experiments.evaluation.assessment import members_of
from chestlab.experiments.run.folds import fold_config, whole_plan
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.tables import read_csv
from chestlab.experiments.store.trained_on import Seen
from chestlab.experiments.study.study import load_study
from tests.support.chests import save
from tests.support.files import picture, write_dicom, write_pictures, write_volume
from tests.support.running import chestlab, read_json, smoke, succeed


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


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """Six scans of 20 unlike slices with a given split, and the same slices as PNG files under other names."""
    folder, rows = tmp_path_factory.mktemp("volumes"), ["path,label,split"]
    for scan in range(6):
        slices = np.stack([picture(20 * scan + place, (48, 48)) for place in range(20)])
        write_volume(folder / f"scans/{scan}.nii.gz", slices)
        rows.append(f"scans/{scan}.nii.gz,{scan % 2},{['train', 'val', 'test'][scan // 2]}")
    for number in range(120):
        save(folder / f"slices/{number}.png", picture(number, (48, 48)))
    (folder / "list.csv").write_text("\n".join(rows))
    return folder


@pytest.mark.parametrize("level", ["scan", "image"])
def test_no_slice_of_a_held_out_scan_is_pretrained_on(volumes, level):
    paths = {"path": volumes / "list.csv", "unlabeled": volumes / "slices"}
    data = make_plan(load_config("tsrnet", {"profile": "smoke", "level": level, "data": paths})).data
    assert set(data.unlabeled.rows["path"]) == {f"{number}.png" for number in range(40)}


@pytest.mark.parametrize("level", ["scan", "image"])
def test_a_scan_is_recognised_by_any_one_slice_and_any_slice_by_its_scan(volumes, level):
    reading = Preprocessing(image_size=32, slices_per_scan=2)
    scans = load_at_level(find_samples(volumes / "list.csv"), reading, level)
    slices = load_images(find_samples(volumes / "slices", labelled=False), reading)
    third, number = scans.rows["file"] == "scans/2.nii.gz", slices.rows["path"].str[:-4].astype(int)
    assert Seen.of([scans.where(third)]).images_in(slices, None).tolist() == (number // 20 == 2).tolist()
    for place in (40, 47, 59):
        found = Seen.of([slices.where(number == place)]).images_in(scans, scans.rows["file"].to_numpy())
        assert found.tolist() == third.tolist()


def test_a_long_scan_of_thin_slices_is_recorded_in_few_and_recognised_by_all(tmp_path):
    thick = np.stack([picture(seed, (48, 48)) for seed in range(5)])
    write_volume(tmp_path / "a/scan.nii.gz", zoom(thick, (60, 1, 1), order=1))
    scan = load_at_level(find_samples(tmp_path, labelled=False), Preprocessing(image_size=32), "scan")
    seen = Seen.of([scan])
    assert len(seen.thumbnails) < 60
    assert seen.images_in(scan.single_images()[0], None).sum() == 300


def test_an_older_record_of_eight_slices_is_completed_from_the_runs_data(volumes, tmp_path):
    plan = make_plan(load_config("probe", {"profile": "smoke", "data": {"path": volumes / "list.csv"}}))
    folder, used = RunFolder(tmp_path), plan.data.split.part("train", "val")
    Seen.of([used.single_images(8)[0]]).write(folder)
    (folder / "config.yaml").write_text(dump_config(plan.config))
    (folder / "run.json").write_text(json.dumps({"format": 3, "identity": {"level": "scan"}}))
    slices = load_images(find_samples(volumes / "slices", labelled=False), plan.config.preprocessing)
    assert [read(folder).images_in(slices, None).sum() for read in (Seen.as_recorded, Seen.read)] == [32, 80]


def test_every_seed_of_a_nested_study_leaves_out_the_final_runs_test_set(ct):
    settings = {"profile": "smoke", "data": {"path": ct}}
    study = load_study("tsrnet-tuning", settings | {"study": {"seeds": [0, 1], "only_folds": [0], "only": "Untuned"}})
    final = make_plan(load_config("tsrnet", settings)).data.split
    splits = [make_plan(one.config).data.split for one in study.trials]
    assert {tuple(one.part("unused").rows["id"]) for one in splits} == {tuple(final.part("test").rows["id"])}
    assert len({tuple(one.part("test").rows["id"]) for one in splits}) > 1


def test_with_folds_what_a_segmenter_saw_is_counted_once_and_called_never_tested(small_run, ct, tmp_path):
    grown = write_ct_phantoms(shutil.copytree(ct, tmp_path / "data"), patients=12, slices=1, size=64, seed=5)
    config = load_config("probe", {"profile": "smoke", "folds": 2, "data": {"path": grown}})
    run = EarlierRun.read(RunFolder(small_run), "the segmenter's run")
    plans = [make_plan(fold_config(config, number)) for number in range(2)]
    exposure = run.exposure(plans[0].data.split.images, plans[0].data.split.images.rows["group"].to_numpy())
    splits = [with_unseen_held_out_sets(plan.data.split, [exposure], True) for plan in plans]
    plans = [
        replace(plan, data=replace(plan.data, split=split, notices=split.notices))
        for plan, split in zip(plans, splits, strict=True)
    ]
    whole, seen = whole_plan(config, plans).data, (read_csv(small_run / "splits.csv")["split"] != "test").sum()
    rows = whole.split.images.rows
    members = {name: part.images for name, part in members_of(rows, ClassLabels(), out_of_fold=True).items()}
    assert members == {"test": len(rows) - seen, "never_tested": seen}
    (notice,) = [one for one in whole.notices if "test set" in one]
    assert f"the segmenter's run {small_run.name}" in notice
    assert f"{seen} of the set's {len(rows)} images ({seen / len(rows):.0%})" in notice


def test_classes_named_0_and_1_are_scored_and_audited(trained, tmp_path):
    assert read_json(trained[0] / "metrics.json")["classes"] == ["0", "1"]
    succeed("audit", write_manifest(tmp_path / "data", range(20), 0), "--out", tmp_path / "out")
    assert read_json(tmp_path / "out/audit.json")["shortcuts"]["chance"] == 0.5


def test_the_real_test_set_of_a_nested_run_does_not_come_back_as_unlabelled_images(ct):
    settings = {"profile": "smoke", "data": {"path": ct, "unlabeled": ct}, "split": {"nested": True}}
    data = make_plan(load_config("tsrnet", settings)).data
    assert set(data.unlabeled.rows["id"]) == set(data.split.part("train").rows["id"])
