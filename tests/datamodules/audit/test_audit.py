import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from chestlab.datamodules.phantoms import write_xray_phantoms
from chestlab.experiments.cli import main
from tests.support.files import picture


@pytest.fixture
def data(tmp_path):
    return write_xray_phantoms(tmp_path / "data", patients=25, size=64)


def audit(path, out, *options):
    assert main(["audit", str(path), "--out", str(out), *map(str, options)]) == 0
    result = json.loads((out / "audit.json").read_text())
    return result, {finding["kind"] for finding in result["findings"]}


def test_clean_phantoms_pass(data, tmp_path, capsys):
    result, kinds = audit(data, tmp_path / "out")
    assert kinds == set()
    assert result["counts"]["by_class"] == {"covid": 25, "normal": 25, "viral_pneumonia": 25}
    assert (result["sizes"], result["modes"]) == ({"64x64": 75}, {"PNG L": 75})
    assert "No problems found" in capsys.readouterr().out


def test_planted_copies_and_broken_files_are_found_and_their_names_stay_text(data, tmp_path):
    first, second = data / "covid/phantom-000/0.png", data / "normal/phantom-001/0.png"
    Image.open(first).resize((150, 150)).save(first.with_name("large.png"))
    Image.open(first).save(first.with_name("small.jpg"), quality=40)
    ImageEnhance.Brightness(Image.open(first)).enhance(1.2).save(first.with_name("bright.png"))
    shutil.copy(second, data / "covid/<script>.png")
    (data / "normal/broken.png").write_text("no picture")
    result, kinds = audit(data, tmp_path / "out")
    assert kinds == {"duplicates", "conflicting_labels", "unreadable"}
    assert result["conflicting_labels"] == [["covid/<script>.png", "normal/phantom-001/0.png"]]
    assert [len(paths) for paths in result["duplicates"]] == [2, 4]
    assert result["unreadable"] == ["normal/broken.png"]
    page = (tmp_path / "out/audit.html").read_text()
    assert "&lt;script&gt;.png" in page
    assert "<script" not in page


def test_a_marker_in_the_border_is_found(data, tmp_path):
    for path in data.glob("covid/*/*.png"):
        pixels = np.array(Image.open(path))
        pixels[:5, :12] = 255
        Image.fromarray(pixels).save(path, compress_level=0)
    result, kinds = audit(data, tmp_path / "out")
    assert kinds == {"border"}
    assert "against 33% by chance" in result["findings"][0]["text"]


def test_a_class_with_its_own_file_size_is_found(data, tmp_path):
    for path in data.glob("covid/*/*.png"):
        Image.open(path).resize((80, 70)).save(path)
    assert audit(data, tmp_path / "out")[1] == {"file_properties"}


def test_patients_that_a_random_split_would_leak_are_found(tmp_path):
    for patient in range(30):
        folder = tmp_path / "data" / "ab"[patient % 2] / str(patient)
        folder.mkdir(parents=True)
        for number in range(5):
            mixed = 0.6 * picture(patient) + 0.4 * picture(100 + 5 * patient + number)
            Image.fromarray(mixed.astype(np.uint8)).save(folder / f"{number}.bmp")
    result, kinds = audit(tmp_path / "data", tmp_path / "out")
    assert kinds == {"leakage"}
    assert result["leakage"]["random"] > 0.95


def test_a_leaking_split_a_source_per_class_and_a_second_set_are_found(data, tmp_path):
    paths = sorted(path.relative_to(data).as_posix() for path in data.glob("*/*/*.png"))
    rows = [
        f"{p},{p.split('/')[0]},{max(i, 1)},{'AB'[p[0] == 'c']},{('train', 'test')[i % 2]}" for i, p in enumerate(paths)
    ]
    (data / "list.csv").write_text("\n".join(["path,label,patient,source,split", *rows]))
    (tmp_path / "other").mkdir()
    Image.open(data / paths[7]).save(tmp_path / "other/x.jpg")
    result, kinds = audit(data / "list.csv", tmp_path / "out", "--against", tmp_path / "other")
    assert kinds == {"given_split_leaks", "source", "shared_with_second_set"}
    assert result["given_split_leaks"] == [paths[:2]]
    assert result["shared_with_second_set"] == [[paths[7], "x.jpg"]]
    assert result["counts"]["by_source"]["B"] == {"covid": 25}


def test_a_folder_without_labels_or_a_single_readable_file_can_be_audited(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.png").touch()
    result, kinds = audit(tmp_path / "data", tmp_path / "out")
    assert (kinds, result["counts"]["images"], result["shortcuts"]) == ({"unreadable"}, 0, None)


@pytest.mark.slow
def test_real_films_16_days_apart_are_one_group_and_no_copies(real_data, tmp_path):
    films, copies = ["7afaaccc.jpg", "ec083e35.jpg"], ["2-chest-filmc.jpg", "7-fatal-covid19.jpg"]
    for label, names in zip(["covid", "normal"], zip(films, copies, strict=True), strict=True):
        (tmp_path / "data" / label).mkdir(parents=True)
        for name in names:
            shutil.copy(real_data / "cohen/images" / name, tmp_path / "data" / label)
    result, _ = audit(tmp_path / "data", tmp_path / "out")
    assert result["counts"]["groups"] == 2
    assert result["similar"] == [[f"covid/{films[0]}", f"normal/{films[1]}"]]
    assert result["conflicting_labels"] == result["duplicates"] == [[f"covid/{copies[0]}", f"normal/{copies[1]}"]]
    assert films[0] not in " ".join(result["notices"])
