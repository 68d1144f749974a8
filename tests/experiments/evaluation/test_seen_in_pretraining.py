"""Test images are recognised as those of a public set that a published backbone has seen."""

import numpy as np
import pytest
from PIL import Image

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.sets import find_sets
from chestlab.experiments.evaluation.seen_in_pretraining import seen_in_pretraining
from chestlab.lightning_modules.networks.sources import Architecture


def write_set(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (32, 32), np.uint8)).save(folder / name)
    rows = "".join(f"{name},{'ab'[number % 2]}\n" for number, name in enumerate(names))
    (folder / "list.csv").write_text(f"path,label\n{rows}")
    return folder / "list.csv"


def concerns(data, model="rad-dino"):
    images = load_images(find_sets(data), Preprocessing(image_size=32))
    backbone = Architecture(library="transformers", name="any", config={}, known_as=model)
    return seen_in_pretraining(["resnet50.tv_in1k", backbone, backbone], images)


@pytest.mark.parametrize(
    ("name", "origin"),
    [
        ("images/00000506_013.png", "on ChestX-ray14, and 1 of the 3 test images seem to come from that set"),
        ("stage_2_train_images/0004cfab-14fd-4e49-80ba-63a80b6bddd6.png", "RSNA's pneumonia set, which draws on it"),
        ("Normal/images/Normal-100.png", "Radiography"),
        ("Lung_Opacity/Lung_Opacity-7.png", "Radiography"),
        ("Test/Non-COVID/images/non_COVID (3297).png", "COVID-QU-Ex"),
        ("train/patient00001/study1/view1_frontal.jpg", "CheXpert"),
        ("p10/p10000032/s50414267/02aa804e-bde0afdd-112c0b34-7bc16630-4e384014.jpg", "MIMIC-CXR"),
        ("216840111366964012989926673512011074122523403_00-163-058.png", "PadChest"),
        ("images/id_a/Study_1.1/Series_1/image-1.png", "BRAX"),
    ],
)
def test_each_set_is_known_by_its_file_names(tmp_path, name, origin):
    data = write_set(tmp_path, [name, "first.png", "second.png"])
    (sentence,) = concerns(data)
    assert origin in sentence
    assert len(concerns(data, "medsiglip")) == (origin == "MIMIC-CXR")


def test_a_hospitals_own_names_raise_no_concern(tmp_path):
    names = ["20240131_001.png", "normal/12.png", "0004cfab-14fd-4e49-80ba-63a80b6bddd6.png", "CHNCXR_0230_0.png"]
    assert concerns(write_set(tmp_path / "nihon-radiography", names)) == []


def test_renamed_files_are_known_by_their_folder_or_their_name_in_a_sets_yaml(tmp_path):
    for folder in ("CheXpert-v1.0-small", "download", "ours"):
        write_set(tmp_path / folder, ["first.png", "second.png"])
    (tmp_path / "sets.yaml").write_text(
        "sets: {a: {path: CheXpert-v1.0-small/list.csv}, nih: {path: download/list.csv}, b: {path: ours/list.csv}}"
    )
    nih, chexpert = concerns(tmp_path / "sets.yaml")
    assert "ChestX-ray14, and 2 of the 6" in nih
    assert "CheXpert, and 2 of the 6" in chexpert
