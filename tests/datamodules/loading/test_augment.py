import zlib

import pytest
import torch

from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.loading.altering import Variation
from chestlab.datamodules.loading.augment import Augmentation, ContrastiveAugmentation, affine_grid
from chestlab.datamodules.readers import Preprocessing
from tests.support.files import picture

NOTHING = {"min_crop_area": 1, "horizontal_flip": 0}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.device


@pytest.fixture
def copies():
    torch.manual_seed(0)
    return (torch.tensor(picture(shape=(64, 64)), device=DEVICE) / 255).expand(16, 1, 64, 64).clone()


def test_flips_are_exact_and_nothing_else_changes(copies):
    torch.testing.assert_close(Augmentation(**NOTHING)(copies), copies, atol=1e-4, rtol=0)
    flipped = Augmentation(min_crop_area=1, horizontal_flip=1, vertical_flip=1)(copies)
    torch.testing.assert_close(flipped, copies.flip(2, 3), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"min_crop_area": 0.5},
        {"rotation": 15},
        {"brightness": 0.4},
        {"contrast": 0.4},
        {"blur": 1},
        {"gamma": 2},
        {"noise": 0.1},
        {"erase": 1},
    ],
)
def test_every_sample_gets_its_own_draw_and_the_input_is_untouched(copies, change):
    before = copies.clone()
    result = Augmentation(**NOTHING | change)(copies)
    assert len(result.flatten(1).unique(dim=0)) >= 8  # the weakest blurs all change nothing
    assert (result.shape, result.device) == (copies.shape, copies.device)
    assert 0 <= result.min() <= result.max() <= 1
    assert torch.equal(copies, before)


def test_crops_stay_inside_the_picture():
    torch.manual_seed(0)
    ramp = torch.linspace(0, 1, 64, device=DEVICE).expand(200, 1, 64, 64)
    steps = ContrastiveAugmentation(brightness=0, contrast=0, blur=0)(ramp)[:, 0, 0].diff()[:, 1:-1]
    torch.testing.assert_close(steps, steps[:, :1].expand_as(steps), atol=1e-5, rtol=0)  # padding would be flat


@pytest.mark.parametrize(("height", "width"), [(1, 2), (7, 12), (224, 224)])
def test_the_grid_is_torchs(height, width):
    torch.manual_seed(0)
    matrix = torch.randn(5, 2, 3, device=DEVICE)
    expected = torch.nn.functional.affine_grid(matrix, [5, 1, height, width], align_corners=False)
    torch.testing.assert_close(affine_grid(matrix, height, width), expected, atol=1e-5, rtol=0)


def test_erasing_paints_one_flat_box_on_about_its_share_of_the_samples():
    torch.manual_seed(0)
    erased = Augmentation(**NOTHING, erase=0.3)(torch.zeros(400, 1, 40, 40, device=DEVICE))[:, 0]
    boxes = erased[erased.amax(dim=(1, 2)) > 0]
    assert 90 < len(boxes) < 150
    for box in boxes:
        rows, columns = box.any(dim=1), box.any(dim=0)
        assert torch.equal(box, box.max() * (rows[:, None] & columns))
        assert max(rows.sum(), columns.sum()) <= 16


def test_jpeg_loss_is_small_and_sharpening_keeps_the_brightness():
    torch.manual_seed(0)
    images, still = torch.rand(8, 1, 37, 44) / 4 + 0.4, {"min_crop_area": 1, "horizontal_flip": 0}
    compressed, sharpened = (Augmentation(**still, **change)(images) for change in ({"jpeg": 1}, {"sharpen": 1}))
    assert 0.005 < (compressed - images).abs().mean() < 0.05
    assert (sharpened.std(dim=(1, 2, 3)) / images.std()).max() > 1.3
    assert (sharpened.mean() - images.mean()).abs() < 0.005


def test_a_varied_copy_depends_on_its_picture_and_seed_alone(ct):
    pixels, cpu = load_images(find_samples(ct), Preprocessing(image_size=32)).pixels(slice(8)), torch.device("cpu")
    augmentation = Augmentation(rotation=5, contrast=0.2, gamma=1.4, blur=0.5, sharpen=1, noise=0.1, erase=0.5)
    batch = Variation(augmentation, 3)(pixels, cpu)
    for image, copy in zip(pixels, batch, strict=True):
        torch.manual_seed(zlib.crc32(image.tobytes(), 3))  # the draws that stored runs were made with
        alone = augmentation(torch.tensor(image)[None, None] / 255)[0]
        torch.testing.assert_close(copy, alone, atol=0.51 / 255, rtol=0)
    assert (batch != Variation(augmentation, 4)(pixels, cpu)).any()
