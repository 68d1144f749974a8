import shutil

import numpy as np
import pydicom
import pytest
from pydicom.pixels import apply_modality_lut

from chestlab.datamodules import (
    CovidCTDataModule,
    LunaDataModule,
    Preprocessing,
    RadiographyDataModule,
    SarsCov2CTDataModule,
    SplitSettings,
    read_image,
)
from chestlab.datamodules.audit.checks import audit_images
from chestlab.datamodules.audit.shortcuts import thumbnail_lookup
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.splits.splitting import make_split
from chestlab.errors import ChestlabError

pytestmark = pytest.mark.slow


def prepared(kind, path, **options):
    module = kind(path, preprocessing=Preprocessing(image_size=32, slices_per_scan=4), **options)
    module.setup()
    return module


def test_thumbnails_cannot_solve_the_default_split_of_sarscov2_ct(real_data):
    images = prepared(SarsCov2CTDataModule, real_data / "sarscov2-ct").split.images.assign(split="")

    def lookup_accuracy(kind, seed):
        split = make_split(images, SplitSettings(kind=kind), seed)
        return (thumbnail_lookup(split.part("train"), split.part("test")) == split.part("test").rows["label"]).mean()

    assert len(images) == 2481
    assert np.mean([lookup_accuracy("grouped", seed) for seed in range(5)]) < 0.68
    assert lookup_accuracy("random", 0) > 0.88


def test_covid_ct_keeps_its_test_set_and_drops_the_leaking_patient(real_data):
    split = prepared(CovidCTDataModule, real_data / "covid-ct").split
    assert split.images.rows["split"].value_counts().to_dict() == {"train": 423, "val": 114, "test": 203, "unused": 6}
    copies = [*(f"2020.03.22.20040782-p24-1533-{number}.png" for number in range(4, 8)), "71%0.jpg", "71%1.jpg"]
    assert [path.rsplit("/")[-1] for path in split.part("unused").rows["path"]] == copies
    assert split.kept_together == "patients"


def test_radiography_layouts(real_data):
    three = ["covid", "normal", "viral_pneumonia"]
    first = RadiographyDataModule(real_data / "layouts/radiography-v1")
    assert (first.classes, len(first.table.samples)) == (three, 6)
    assert all("kaggle" in sample.source for sample in first.table.samples if sample.label == "normal")
    fifth = prepared(RadiographyDataModule, real_data / "layouts/radiography-v5", classes=[*three, "lung_opacity"])
    assert len(fifth.split.images) == 40
    assert not fifth.split.images.rows["path"].str.contains("masks").any()


def test_the_audit_finds_the_radiography_border_shortcut(real_data):
    audit = audit_images(
        prepared(RadiographyDataModule, real_data / "radiography").split.images.assign(split="")
    ).content
    assert 0.82 < audit["shortcuts"]["border"] < 0.92
    assert "border" in [finding["kind"] for finding in audit["findings"]]


def test_a_real_manifest(real_data):
    table = find_samples(real_data / "figure1/metadata.csv")
    assert (len(table.samples), sum(sample.label == "covid" for sample in table.samples)) == (40, 35)


def test_real_dicom_x_rays_have_a_bright_spine_between_dark_lungs(real_data):
    for path in (real_data / "dicom/xray").iterdir():
        pixels = read_image(path)
        band = pixels[len(pixels) // 3 : len(pixels) // 2]
        parts = [part.mean() for part in np.array_split(band, 9, axis=1)]
        assert parts[4] > max(parts[2], parts[6]) + 0.1


def test_luna16_headers_with_real_slices(real_data, tmp_path):
    with pytest.raises(ChestlabError, match="is missing its voxel file"):
        prepared(LunaDataModule, real_data / "layouts/luna16")

    files = sorted((real_data / "dicom/ct-series").iterdir(), key=lambda p: pydicom.dcmread(p).ImagePositionPatient[2])
    slices = [apply_modality_lut(one.pixel_array, one) for one in map(pydicom.dcmread, files)]
    shutil.copytree(
        real_data / "layouts/luna16/seg-lungs-LUNA16", tmp_path / "seg-lungs-LUNA16", copy_function=shutil.copyfile
    )
    (tmp_path / "seg-lungs-LUNA16").chmod(0o755)
    header = min((real_data / "layouts/luna16/subset0").iterdir())
    (tmp_path / "subset0").mkdir()
    shutil.copyfile(header, tmp_path / "subset0" / header.name)
    voxels = np.full((121, 512, 512), 40, np.int16)
    voxels[50:56] = slices
    voxels.tofile((tmp_path / "subset0" / header.name).with_suffix(".raw"))

    images = prepared(LunaDataModule, tmp_path).parts["train"]
    assert images.rows["slice"].tolist() == [51, 53, 54, 55]
    series = prepared(LunaDataModule, real_data / "dicom/ct-series").parts["train"]
    assert series.rows["path"].tolist() == [file.name for file in files]
    np.testing.assert_array_equal(images.pixels([0, 1, 2, 3]), series.pixels([1, 3, 4, 5]))
