import base64
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid
from pydicom.encaps import encapsulate

from chestlab.datamodules import Preprocessing, read_image
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.readers import LeftOutError, UnreadableError, decode_file
from chestlab.datamodules.scans import as_scans
from chestlab.errors import ChestlabError
from chestlab.experiments.predict.inputs import read_inputs, whole_scans
from tests.support.chests import draw_xray
from tests.support.files import chest_slice, chest_volume, item, lung_window, picture, up_to, write_dicom

TWELVE_BITS = up_to(4095)
JPEG_12_BIT = Path(pydicom.__file__).parent / "data/test_files/JPGExtended.dcm"  # nothing installed can write one


def load(folder):
    return load_images(find_samples(folder, labelled=False), Preprocessing(image_size=32))


def write_without_picture(path, sop_class, **tags):
    header = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), **tags)
    header.save_as(path, implicit_vr=True, little_endian=True, enforce_file_format=True)
    return path


@pytest.mark.parametrize("bits", [9, 11, 12, 13, 15])
@pytest.mark.parametrize("negative", [False, True])
def test_bits_stored_says_what_white_is_however_dark_the_picture(tmp_path, bits, negative):
    white = 2**bits - 1
    dark = up_to(white // 5)
    tags = {"PhotometricInterpretation": "MONOCHROME1"} if negative else {}
    path = write_dicom(tmp_path / "a.dcm", white - dark if negative else dark, bits=bits, **tags)
    np.testing.assert_allclose(read_image(path), dark / white, atol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "bits", "centre", "width"),
    [
        (picture(), 8, 2048, 3000),
        (picture(), 8, 512, 1024),
        (up_to(255), 12, 2048, 4096),
        (TWELVE_BITS, 12, 128, 256),
        (TWELVE_BITS, 16, 32768, 65536),
    ],
)
def test_a_window_for_another_depth_is_ignored_with_a_notice(tmp_path, pixels, bits, centre, width):
    path = write_dicom(tmp_path / "a.dcm", pixels, bits=bits, WindowCenter=centre, WindowWidth=width)
    np.testing.assert_allclose(read_image(path), picture() / 255, atol=0.004)
    assert "Ignored the DICOM window of 1 file (a.dcm)" in load(tmp_path).notices[-1]


@pytest.mark.parametrize(
    ("function", "width", "formula"),
    [
        ("SIGMOID", 1500, lambda x: 1 / (1 + np.exp(-4 * x / 1500))),
        ("LINEAR_EXACT", 20, lambda x: x / 20 + 0.5),
        ("LINEAR", 20, lambda x: (x + 0.5) / 19 + 0.5),
    ],
)
def test_each_voi_function_follows_the_standard(tmp_path, function, width, formula):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    tags = {"RescaleSlope": 2, "RescaleIntercept": 100, "WindowCenter": 4000, "WindowWidth": width}
    path = write_dicom(tmp_path / "a.dcm", ramp, bits=12, VOILUTFunction=function, **tags)
    np.testing.assert_allclose(read_image(path), formula(2.0 * ramp + 100 - 4000).clip(0, 1), atol=1e-6)


@pytest.mark.parametrize(("bits", "packing"), [(8, None), (8, "u1"), (8, "<u2"), (12, "<u2"), (16, None)])
def test_a_voi_table_may_have_more_entries_than_grey_levels(tmp_path, bits, packing):
    entries = np.rint(np.linspace(0, 1, 4096) ** 0.5 * (2**bits - 1)).astype(int)
    table = item()
    table.add_new("LUTDescriptor", "US", [4096, 10, bits])
    table.add_new("LUTData", *(("OW", entries.astype(packing).tobytes()) if packing else ("US", entries.tolist())))
    path = write_dicom(tmp_path / "a.dcm", TWELVE_BITS, bits=12, VOILUTSequence=[table])
    expected = entries[(TWELVE_BITS.astype(int) - 10).clip(0)] / (2**bits - 1)
    np.testing.assert_allclose(read_image(path), expected, atol=1e-6)


@pytest.mark.parametrize("shared", [False, True])
def test_enhanced_ct_is_turned_upright_and_ordered_by_position(tmp_path, shared):
    voxels, stored_order = chest_volume(), np.random.default_rng(0).permutation(20)
    common = {
        "PlaneOrientationSequence": [item(ImageOrientationPatient=[-1, 0, 0, 0, -1, 0])],
        "PixelValueTransformationSequence": [item(RescaleSlope=1, RescaleIntercept=-1024)],
    }
    frames = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, 2.5 * z])], **{} if shared else common)
        for z in stored_order.tolist()
    ]
    groups = {"PerFrameFunctionalGroupsSequence": frames, "SharedFunctionalGroupsSequence": [item(**common)] * shared}
    path = write_dicom(tmp_path / "a.dcm", voxels[stored_order, ::-1, ::-1] + 1024, Modality="CT", **groups)
    pictures = decode_file(path, Preprocessing(slices_per_scan=5))
    np.testing.assert_allclose([one.pixels for one in pictures], lung_window(voxels[6:15:2]), atol=1e-6)
    assert stored_order[load(tmp_path).rows["slice"]].tolist() == [6, 8, 9, 10, 11, 12, 13, 14]


def test_the_frames_of_a_file_share_one_scale(tmp_path):
    frames = np.stack([np.full((8, 8), value, np.uint16) for value in (4000, 1000)])
    pictures = decode_file(write_dicom(tmp_path / "a.dcm", frames), Preprocessing())
    np.testing.assert_allclose([one.pixels for one in pictures], frames / 4095, atol=1e-6)


def test_12_bit_jpeg_is_read_like_its_plain_copy(tmp_path, capfd):
    stored = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(JPEG_12_BIT)))[0]
    tags = {"PhotometricInterpretation": "MONOCHROME1", "RescaleSlope": 2, "RescaleIntercept": 5}
    header = pydicom.dcmread(JPEG_12_BIT)
    header.update(tags)
    header.save_as(tmp_path / "jpeg.dcm")
    capfd.readouterr()
    plain = read_image(write_dicom(tmp_path / "plain.dcm", stored, bits=12, **tags))
    np.testing.assert_array_equal(read_image(tmp_path / "jpeg.dcm"), plain)
    assert plain.std() > 0.05
    assert not capfd.readouterr().err


def test_a_cut_off_12_bit_jpeg_is_refused(tmp_path):
    (tmp_path / "a.dcm").write_bytes(JPEG_12_BIT.read_bytes()[:-2000])
    with pytest.raises(UnreadableError, match=r"a\.dcm"), pytest.warns(UserWarning, match="End of file"):
        read_image(tmp_path / "a.dcm")


def test_of_a_scanners_export_only_the_slices_are_used(tmp_path):
    for name, tags in {
        "slice": {"ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"], "SeriesDescription": "Low dose chest"},
        "scout": {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        "topogram": {"SeriesDescription": "Topogram 0.6 T20f"},
        "screen": {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]},
        "protocol": {"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]},
        "dose": {"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Dose Report"},
        "segmentation": {"Modality": "SEG"},
    }.items():
        write_dicom(tmp_path / name, chest_slice(), **{"Modality": "CT"} | tags)
    write_without_picture(tmp_path / "report", uid.XRayRadiationDoseSRStorage, Modality="SR")
    write_without_picture(tmp_path / "state", uid.GrayscaleSoftcopyPresentationStateStorage)
    write_without_picture(tmp_path / "raw", "1.3.12.2.1107.5.9.1", Modality="CT")
    for images in (load(tmp_path), load(tmp_path)):  # decoded, then cached
        assert images.rows["path"].tolist() == ["slice"]
        assert sorted(notice.split()[2] for notice in images.notices) == ["1", "2", "3", "3"]
    (tmp_path / "slice").unlink()
    with pytest.raises(ChestlabError, match=r"(?s)no image to classify.*localizer"):
        load(tmp_path)


def test_a_captured_x_ray_is_read_and_a_picture_that_lost_its_pixels_is_not_passed_over(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", picture(), Modality="CR", ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"])
    np.testing.assert_allclose(read_image(path), picture() / 255, atol=1e-6)
    with pytest.raises(UnreadableError, match="cut off") as caught:
        read_image(write_without_picture(path, uid.CTImageStorage, Modality="CT"))
    assert not isinstance(caught.value, LeftOutError)


def test_ct_that_is_not_axial_gets_a_notice(tmp_path):
    write_dicom(tmp_path / "a.dcm", chest_slice(), Modality="CT", ImageOrientationPatient=[1, 0, 0, 0, 0, -1])
    assert ["not axial" in notice for notice in load(tmp_path).notices] == [True]


@pytest.mark.parametrize(
    ("photometric", "shape", "stored_as_negative", "contradict"),
    [
        ("MONOCHROME2", None, False, False),
        ("MONOCHROME2", "IDENTITY", False, False),
        ("MONOCHROME1", None, True, False),
        ("MONOCHROME1", "INVERSE", True, False),
        ("MONOCHROME2", "INVERSE", True, True),
        ("MONOCHROME2", "INVERSE", False, True),
        ("MONOCHROME1", "IDENTITY", True, True),
        ("MONOCHROME1", "IDENTITY", False, True),
    ],
)
def test_dense_tissue_is_bright_whatever_the_tags(tmp_path, photometric, shape, stored_as_negative, contradict):
    film = draw_xray(0)[0]
    tags = {"PhotometricInterpretation": photometric, "PresentationLUTShape": shape}
    path = write_dicom(tmp_path / "a.dcm", 255 - film if stored_as_negative else film, **tags)
    np.testing.assert_allclose(read_image(path), film / 255, atol=1e-6)
    assert ("contradict each other in 1 file" in " ".join(load(tmp_path).notices)) == contradict


@pytest.mark.parametrize(("photometric", "shape"), [("MONOCHROME2", "INVERSE"), ("MONOCHROME1", "IDENTITY")])
def test_without_clear_anatomy_either_tag_inverts(tmp_path, photometric, shape):
    tags = {"PhotometricInterpretation": photometric, "PresentationLUTShape": shape}
    np.testing.assert_allclose(
        read_image(write_dicom(tmp_path / "a.dcm", ~picture(), **tags)), picture() / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    ("tags_of", "sizes"),
    [
        (lambda n: {}, [8]),
        (lambda n: {"SeriesInstanceUID": None}, [8]),
        (lambda n: {"SeriesNumber": n // 4}, [4, 4]),
        (lambda n: {"PatientID": "AB"[n // 4]}, [4, 4]),
        (lambda n: {"SeriesInstanceUID": f"1.2.{n // 4}"}, [4, 4]),
        (lambda n: {"ImagePositionPatient": [0, 0, 0]}, [1] * 8),
    ],
)
def test_slices_with_a_series_uid_each_are_one_scan_if_they_stack(tmp_path, tags_of, sizes):
    for n in range(8):
        tags = {"Modality": "CT", "StudyInstanceUID": "1.2.3", "SeriesNumber": 2, "SeriesInstanceUID": f"1.2.3.{n}"}
        tags |= {"ImagePositionPatient": [0, 0, -5 * n], "RescaleSlope": 1, "RescaleIntercept": 0}
        write_dicom(tmp_path / f"{n}.dcm", chest_slice(n), **tags | tags_of(n))
    scans = as_scans(load(tmp_path))
    assert scans.rows["count"].tolist() == sizes
    items = read_inputs([tmp_path], scans.preprocessing, pytest.fail, [], in_scans=True)
    predicted = [[Path(item.path).name for item in slices] for _, slices in whole_scans(items)]
    assert predicted == [
        part.tolist() for part in np.split(scans.slices.rows["file"].to_numpy(), np.cumsum(sizes)[:-1])
    ]


def test_high_throughput_jpeg_2000_is_read(tmp_path):
    ramp = 60 * np.arange(64, dtype=np.uint16).reshape(8, 8)
    # Nothing installed can write one. This is that ramp, from OpenJPH's `ojph_compress -reversible true`.
    codestream = base64.b64decode(
        "/0//UQApQAAAAAAIAAAACAAAAAAAAAAAAAAACAAAAAgAAAAAAAAAAAABCwEB/1AACAACAAAABv9SAAwAAgABAAIEBEAB/1wACiBocHBw"
        "aGho/2QAFwABT3BlbkpQSCBWZXIgMC4zMS4wLv+QAAoAAAAAAEcAAf+TwAKo/1eR7frsAYC0AMABNAATgAwMAYJ0AG7ohgDDVADAAqIA"
        "FWC2bduqcIJ1AL779u37wEIB7LYA/9k="
    )
    header = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", ramp, bits=12))
    header.file_meta.TransferSyntaxUID = uid.HTJ2KLossless
    header.add_new("PixelData", "OB", encapsulate([codestream]))
    header.save_as(tmp_path / "a.dcm")
    np.testing.assert_allclose(read_image(tmp_path / "a.dcm"), ramp / 4095, atol=1e-6)
