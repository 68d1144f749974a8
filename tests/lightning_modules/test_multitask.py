import pytest
import torch

from chestlab.datamodules.batch import Batch, Task
from chestlab.lightning_modules import Network, create_backbone
from chestlab.lightning_modules.multitask import MultiTask, task_outputs
from chestlab.lightning_modules.networks.patch_dropping import without_black_patches
from chestlab.lightning_modules.networks.publishing import publish_backbone

TASKS = [
    Task(set="a", kind="classes", outputs=["x", "y"]),
    Task(set="b", kind="findings", outputs=["p", "q"], weights=[3, 1]),
    Task(set="c", kind="number", outputs=["age"]),
]
NAN = torch.nan


def vit():
    return create_backbone("tiny_vit", pretrained=False, image_size=32, blocks=[1, 2])


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize(
    ("label", "trained"),
    [([1, 0, NAN, NAN, NAN], [0, 1]), ([NAN, NAN, 1, NAN, NAN], [2]), ([NAN, NAN, NAN, NAN, 2], [4]), ([NAN] * 5, [])],
)
def test_only_the_outputs_whose_label_is_known_are_trained(label, trained):
    network = Network([vit()], 0)
    network.output = task_outputs(network.num_features, TASKS)
    batch = Batch(torch.rand(4, 1, 32, 32), torch.tensor([label] * 4), torch.arange(4), torch.arange(4))
    MultiTask(network, TASKS).training_step(batch, 0)["loss"].backward()
    assert network.output[1].bias.grad.nonzero().flatten().tolist() == trained


def test_dropped_patches_are_black_ones_and_the_others_keep_their_places():
    backbone, images = vit().eval(), torch.rand(2, 1, 32, 32) + 0.1
    images[0, :, :16], images[1, :, :, 16:] = 0, 0
    maps, kept = without_black_patches(backbone, images, 0.5)
    assert torch.equal(kept > 0, images[..., ::4, ::4] > 0)
    assert torch.equal(maps.abs().amax(dim=1, keepdim=True) > 0, kept > 0)
    nearly_all = without_black_patches(backbone, images, 0.999)[0]  # all 64, in another order
    assert torch.allclose(nearly_all, backbone(images), atol=1e-5)


@pytest.mark.parametrize(("name", "size"), [("test_vit.r160_in1k", 64), ("test_resnet.r160_in1k", 64)])
def test_plain_timm_loads_a_published_backbone_and_gives_the_same_features(name, size, tmp_path):
    import timm

    backbone = create_backbone(name, pretrained=False, image_size=size, blocks=[2]).eval()
    assert publish_backbone(backbone, tmp_path) == "timm"
    plain = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    config, images = timm.data.resolve_model_data_config(plain), torch.rand(2, 1, size, size)
    assert config["input_size"] == (3, size, size)
    mean, std = (torch.tensor(config[key]).view(3, 1, 1) for key in ("mean", "std"))
    features = plain.forward_features((images - mean) / std)
    if features.ndim == 3:
        features = features[:, 1:].transpose(1, 2)
    assert torch.allclose(features.flatten(2), backbone(images).flatten(2), atol=1e-5)
