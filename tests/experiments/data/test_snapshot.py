"""Data that changes while a command runs has no effect on it, or stops it by name."""

import pickle
import shutil

import numpy as np
import pytest
import torch

from chestlab.datamodules.masks.pairs import read_pairs
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits import groups
from chestlab.errors import DataChangedError
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.run import runner
from chestlab.experiments.run.identity import identity_of
from chestlab.experiments.run.preparation import prepare
from chestlab.experiments.stages.plan import make_plan
from chestlab.experiments.store.stored import split_fingerprint
from chestlab.experiments.store.tables import read_csv
from chestlab.experiments.study.study import check_study, load_study
from tests.support.chests import save, write_xrays
from tests.support.files import picture, write_pictures, write_volume

CPU = Cluster(torch.device("cpu"))


@pytest.fixture
def manifest(tmp_path):
    write_pictures(tmp_path / "data", [f"{number}.png" for number in range(30)])
    rows = [f"{number}.png,{number % 2},p{number}" for number in range(30)]
    (tmp_path / "data/list.csv").write_text("\n".join(["path,label,patient", *rows]))
    return tmp_path / "data/list.csv"


def settings_for(data, cache, **more):
    return {"profile": "smoke", "data": {"path": data, "cache": cache}} | more


def meddle(manifest):
    """Replace an image, delete another, and give the manifest other rows and patients."""
    save(manifest.with_name("0.png"), picture(100))
    manifest.with_name("1.png").unlink()
    manifest.write_text(manifest.read_text().replace("1.png,1,p1\n", "", 1).replace(",p", ",q"))


def as_a_worker_gets(snapshot):
    return pickle.loads(pickle.dumps(snapshot))


def test_a_workers_fold_has_the_data_that_was_read_at_the_start(manifest, tmp_path):
    prepared = prepare(
        load_config("probe", settings_for(manifest, tmp_path / "cache", folds=3)), CPU, tmp_path / "run", []
    )
    fold = prepared.folds[1]
    job = pickle.dumps(runner.as_job("fold 1", fold, []).work)
    meddle(manifest)
    pickle.loads(job)()
    assert split_fingerprint(read_csv(fold.folder / "splits.csv")) == fold.plan.data.fingerprint
    assert {name: fold.folder.done(name)["key"] for name in identity_of(fold.plan)["steps"]} == {
        step.name: step.key for step in fold.plan.steps
    }


def test_a_worker_without_the_cache_decodes_again_and_names_what_has_changed(manifest, tmp_path):
    config = load_config("probe", settings_for(manifest, tmp_path / "cache"))
    first = make_plan(config)
    shutil.rmtree(tmp_path / "cache")
    assert identity_of(make_plan(config, snapshot=as_a_worker_gets(first.data.snapshot))) == identity_of(first)
    shutil.rmtree(tmp_path / "cache")
    meddle(manifest)
    with pytest.raises(DataChangedError, match=r"/0\.png, .*/1\.png"):
        make_plan(config, snapshot=as_a_worker_gets(first.data.snapshot))
    write_pictures(manifest.parent, ["0.png", "1.png"])  # the cache has not kept the other image under its hash
    again = make_plan(config, snapshot=as_a_worker_gets(first.data.snapshot))
    assert np.array_equal(*(plan.data.split.images.pixels(slice(None)) for plan in (first, again)))


def test_a_studys_later_runs_have_the_data_of_its_first(manifest, tmp_path):
    (tmp_path / "two.yaml").write_text("{recipe: probe, variants: {plain: }, seeds: [0, 1]}")
    study = load_study(str(tmp_path / "two.yaml"), settings_for(manifest, tmp_path / "cache"))
    expected = identity_of(make_plan(study.trials[1].config))
    check_study(study, CPU, tmp_path / "study", [])
    meddle(manifest)
    assert identity_of(make_plan(study.trials[1].config, snapshot=study.snapshot)) == expected


def test_folds_and_their_workers_search_for_duplicates_once(manifest, tmp_path, monkeypatch):
    searches, search = [], groups.kept_duplicate_sets
    monkeypatch.setattr(groups, "kept_duplicate_sets", lambda *given: searches.append(1) or search(*given))
    config = load_config("probe", settings_for(manifest, tmp_path / "cache", folds=5))
    prepared = prepare(config, CPU, tmp_path / "run", [])
    make_plan(prepared.folds[4].plan.config, snapshot=as_a_worker_gets(prepared.plan.data.snapshot))
    assert len(searches) == 1
    assert len({id(fold.plan.data.split.images.cached_pixels) for fold in prepared.folds}) == 1


def test_a_run_on_slices_records_its_volumes_though_they_are_gone(tmp_path):
    for number in range(10):
        slices = np.stack([picture(10 * number + place) for place in range(10)])
        write_volume(tmp_path / f"data/{number % 2}/{number}.nii.gz", slices)
    plan = make_plan(load_config("probe", settings_for(tmp_path / "data", tmp_path / "cache", level="image")))
    before = plan.trained_on().thumbnails
    shutil.rmtree(tmp_path / "data")
    assert np.array_equal(plan.trained_on().thumbnails, before)


@pytest.mark.parametrize("change", ["replaced", "deleted", "added", "saved again"])
def test_a_segmenter_learns_the_masks_in_its_key_or_names_the_one_that_changed(tmp_path, change):
    films, snapshot = write_xrays(tmp_path / "films"), Snapshot()
    config = load_config("robust", settings_for(films, tmp_path / "cache"))
    used = make_plan(config).steps[0].parts["train"]
    masks = next(iter(used.table.masks.values()))
    (file,) = masks[used.rows["file"][0]].files
    content = file.read_bytes()
    if change == "added":
        file.unlink()
    step = make_plan(config, snapshot=snapshot).steps[0]
    expected = read_pairs(step.parts["train"], 32)[1]

    if change == "deleted":
        file.unlink()
    else:
        file.write_bytes(masks[used.rows["file"][1]].files[0].read_bytes() if change == "replaced" else content)
    later = make_plan(config, snapshot=as_a_worker_gets(snapshot)).steps[0]
    assert later.key == step.key
    if change in ("replaced", "deleted"):
        with pytest.raises(DataChangedError, match=file.name):
            read_pairs(later.parts["train"], 32)
    else:
        assert np.array_equal(read_pairs(later.parts["train"], 32)[1], expected)
