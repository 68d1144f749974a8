"""Sets that keep their own labels: their tasks, their split, and their batches."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.pretraining.batches import LESION_SIZE, MultiTaskDataModule
from chestlab.datamodules.pretraining.splitting import healthy_or_ill, split_for_pretraining
from chestlab.datamodules.pretraining.tasks import encode_labels, find_tasks
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.sets import find_sets_to_pretrain_on
from chestlab.datamodules.splits.groups import find_groups
from chestlab.datamodules.splits.splitting import SplitSettings
from chestlab.errors import ChestlabError
from tests.support.chests import write_sets_with_own_labels


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    sets, loose = write_sets_with_own_labels(tmp_path_factory.mktemp("sets"))
    return load_images(find_sets_to_pretrain_on(sets, loose, Selection()), Preprocessing(image_size=LESION_SIZE))


def split(images, probe_sites):
    return split_for_pretraining(images, find_groups(images), SplitSettings(), 0, probe_sites)


def test_each_set_has_tasks_of_its_own_and_is_unknown_in_the_others(images):
    tasks = find_tasks(images, ["Years", "Projection"])
    assert [(task.name, task.kind, task.outputs) for task in tasks] == [
        ("east", "classes", ["effusion", "normal"]),
        ("ward", "findings", ["Fluid", "Scar", "any finding"]),
        ("ward, Years", "number", ["Years"]),
        ("ward, Projection", "classes", ["AP", "PA"]),
        ("west", "classes", ["clear", "shadow"]),
    ]
    labels, sets = encode_labels(images, tasks), images.set_names.to_numpy()
    owners = np.array([task.set for task in tasks for _ in task.outputs])
    assert np.isnan(labels[sets[:, None] != owners]).all()
    ward = labels[sets == "ward"][:, owners == "ward"]
    assert (ward[:, 2] == ward[:, :2].max(axis=1)).all()
    years = tasks[2].decode(torch.from_numpy(ward[:, 3])).numpy()
    assert np.isnan(years[0]) and years[1:] == pytest.approx(np.arange(21, 20 + len(years)))  # the first is blank


def test_a_column_that_no_set_has_is_refused_by_name(images):
    with pytest.raises(ChestlabError, match="'Weight'"):
        find_tasks(images, ["Weight"])


def test_every_sets_labels_become_healthy_or_ill_for_the_probe(images):
    pairs = set(zip(images.rows["label"], healthy_or_ill(images), strict=True))
    assert {label for label, kind in pairs if kind == "healthy"} == {"normal", "clear", "No Finding"}
    assert {label for label, kind in pairs if not kind} == {""}


def test_a_probe_site_is_never_trained_on_and_unlabelled_images_always_are(images):
    divided, probe = split(images, ["WEST"])
    splits = divided.images.rows.groupby("source")["split"].agg(set)
    assert (splits["west"], splits["loose"], splits["ward"]) == ({"val"}, {"train"}, {"train", "val", "test"})
    assert set(probe.rows["split"]) == {"val"}
    assert probe.rows.groupby("source")["held_out"].all().to_dict() == {"east": False, "ward": False, "west": True}


def test_a_large_share_of_the_data_is_not_held_out_unasked(images):
    assert set(split(images, None)[0].part("train").rows["source"]) == {"east", "loose", "ward", "west"}


@pytest.mark.parametrize(("sites", "cause"), [(["wets"], "Did you mean"), (["loose"], "two classes")])
def test_a_probe_site_that_cannot_be_scored_is_refused(images, sites, cause):
    with pytest.raises(ChestlabError, match=cause):
        split(images, sites)


def test_a_lesion_mask_moves_with_its_image_and_a_missing_one_stays_unknown(images):
    # Each image serves as its own mask, so the two must still be equal after augmentation.
    lesions = dict(zip(images.rows["id"][:3], images.pixels([0, 1, 2]), strict=True))
    data = MultiTaskDataModule(
        {"train": images}, find_tasks(images), lesions, False, augmentation=Augmentation(rotation=20)
    )
    data.trainer = SimpleNamespace(training=True)
    plain = data.dataset("train").__getitems__([0, 1, 2, 3])
    batch = data.on_after_batch_transfer(plain, 0)
    assert not torch.allclose(batch.image, plain.image / 255, atol=0.05)
    assert torch.allclose(batch.lesions[:3], batch.image[:3], atol=1e-5)
    assert batch.lesions[3].isnan().all()
    assert pd.notna(batch.image.numpy()).all()
