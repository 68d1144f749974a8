"""Feature extractors: a network from any source, and RANet."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from timm.models import checkpoint_seq
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.attention import CBAM
from chestlab.lightning_modules.networks.feature_maps import UnusableOutputError, as_feature_map
from chestlab.lightning_modules.networks.narrow_convolutions import unstride_narrow_convolutions
from chestlab.lightning_modules.networks.sources import RANET, Architecture, Source, users_class
from chestlab.lightning_modules.networks.transformer_trunks import TransformersTrunk
from chestlab.lightning_modules.networks.trunks import create_trunk
from chestlab.lightning_modules.networks.view import View


class Backbone(nn.Module):
    """A feature extractor: grey images (B, 1, H, W) in [0, 1] -> a feature map (B, `num_features`, h, w).

    It normalises the images as its weights expect. `create_backbone` describes the arguments and errors.

    Attributes:
        trunk: The network of timm, of transformers or of the user.
        source: What builds the trunk again without a download.
        num_features: The number of channels in the feature map.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: Source,
        *,
        pretrained: bool = True,
        image_size: int = 224,
        view: View | None = None,
        blocks: Sequence[int] = (),
        timm_vit_only: bool = False,
    ) -> None:
        super().__init__()
        self.view, self.image_size, self.blocks = view or View(), image_size, sorted(set(blocks))
        self.tuning: dict[str, Any] = {}  # the settings of `tuned`, while they apply
        self.trunk, self.source = create_trunk(name, pretrained, image_size - 2 * self.view.margin_pixels(image_size))
        unstride_narrow_convolutions(self.trunk)
        self.is_timm_vit = isinstance(self.trunk, VisionTransformer)
        uses_blocks = self.blocks and (self.is_timm_vit or not timm_vit_only)
        self.blocks_path = _blocks_path(self.trunk) if uses_blocks else None  # within the trunk
        if self.blocks_path:
            self._drop_later_blocks(self.blocks_path, name)
        self.lesion_output: nn.Conv2d | None = None
        self.use_statistics(resolve_model_data_config(self.trunk))
        try:
            self.num_features = self._trace(image_size)
            if users_class(name):
                self._rehearse_training(image_size)
        except UnusableOutputError as error:
            raise ChestlabError(f"{name} {error}") from error
        except Exception as error:  # a network that does not fit the size fails in any way
            cause = str(error) or type(error).__name__
            hint = _own_size(self.trunk, image_size)
            raise ChestlabError(f"{name} cannot take {image_size}-pixel images: {cause}{hint}") from error

    @property
    def reads_blocks(self) -> bool:
        """Whether the features come from `blocks`, and not from the whole network."""
        return self.blocks_path is not None

    def train(self, mode: bool = True) -> Self:
        """Set the mode. During tuning, a frozen BatchNorm layer keeps its running statistics too."""
        super().train(mode)
        if self.tuning:
            for layer in self.trunk.modules():
                if (
                    isinstance(layer, nn.BatchNorm2d | nn.BatchNorm1d)
                    and layer.affine
                    and not layer.weight.requires_grad
                ):
                    layer.eval()
        return self

    def add_lesion_output(self) -> None:
        """Add `lesion_output`, which gives the log odds of a lesion at each place of the feature map."""
        self.lesion_output = nn.Conv2d(self.num_features, 1, kernel_size=1)
        nn.init.zeros_(self.lesion_output.weight)
        # Most places are healthy. Without this start, the weights would spend the first epochs learning only that.
        nn.init.constant_(cast(Tensor, self.lesion_output.bias), -3)

    def use_statistics(self, statistics: Mapping[str, Any]) -> None:
        """Normalise images by the `mean` and `std` in `statistics`: one number each, or one for each colour."""
        for key in ("mean", "std"):
            values = torch.tensor(statistics[key], dtype=torch.float32).view(1, -1, 1, 1)
            if _takes_grey(self.trunk):
                values = values.mean(dim=1, keepdim=True)
            elif values.numel() == 1:
                values = values.repeat(1, 3, 1, 1)
            self.register_buffer(key, values)

    def forward(self, images: Tensor) -> Tensor:
        if self.reads_blocks and isinstance(self.trunk, TransformersTrunk):
            outputs = self.trunk.block_outputs(self.normalise(images), self.blocks)
            return torch.cat([as_feature_map(tokens, self.trunk, images.shape[0]) for tokens in outputs], dim=1)
        if self.reads_blocks:
            places = [block - 1 for block in self.blocks]
            maps = self.trunk.forward_intermediates(self.normalise(images), places, norm=True, intermediates_only=True)
            return torch.cat(maps, dim=1)
        output = getattr(self.trunk, "forward_features", self.trunk)(self.normalise(images))
        return as_feature_map(output, self.trunk, images.shape[0])

    def normalise(self, images: Tensor) -> Tensor:
        """Return images (B, 1, H, W) in [0, 1] as the trunk takes them: cropped, normalised and with its channels."""
        return ((self.view(images) - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def _drop_later_blocks(self, path: str, name: Source) -> None:
        every, last = self.trunk.get_submodule(path), self.blocks[-1]
        if last > len(every):
            raise ChestlabError(f"network.blocks names block {last}, but {name} has {len(every)}.")
        self.trunk.set_submodule(path, every[:last])
        if isinstance(self.trunk, TransformersTrunk):
            self.trunk.model.config.num_hidden_layers = last

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _trace(self, image_size: int) -> int:
        """Count the features, and freeze what is left of the classifier: unused parameters would stall DDP."""
        self.eval()
        features = Backbone.forward(self, torch.zeros(1, 1, image_size, image_size))
        if features.requires_grad:
            features.sum().backward()
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.grad is not None)
            parameter.grad = None
        self.train()
        return features.shape[1]

    @torch.no_grad()
    def _rehearse_training(self, image_size: int) -> None:
        """Some modules return more in training, such as auxiliary logits. Statistics and seeds stay as they were."""
        before = {name: buffer.clone() for name, buffer in self.named_buffers()}
        with torch.random.fork_rng(devices=[]):
            Backbone.forward(self, torch.rand(2, 1, image_size, image_size))
        for name, values in before.items():
            self.get_buffer(name).copy_(values)


class RANet(Backbone):
    """A ResNet with a CBAM after its stem and after its last stage, then a transposed convolution and a max-pool.

    It takes the arguments of `create_backbone`.

    Raises:
        ChestlabError: If `name` is not a ResNet.
    """

    def __init__(
        self,
        name: Source = "resnet50.tv_in1k",
        *,
        pretrained: bool = True,
        image_size: int = 224,
        view: View | None = None,
        blocks: Sequence[int] = (),
    ) -> None:
        super().__init__(name, pretrained=pretrained, image_size=image_size, view=view, blocks=blocks)
        if not isinstance(self.trunk, ResNet):
            raise ChestlabError(f"RANet is built on a ResNet, and {name} is not one.")
        source, channels = self.source, self.num_features
        self.source = (
            source.model_copy(update={"ranet": True}) if isinstance(source, Architecture) else f"{RANET}{source}"
        )
        self.stem_attention = CBAM(cast(int, self.trunk.feature_info[0]["num_chs"]))
        self.final_attention = CBAM(channels)
        # Per channel, each value is spread over 2x2 places, of which the pool takes one back: nearly the identity.
        self.upsample = nn.ConvTranspose2d(channels, channels, kernel_size=2, stride=2, groups=channels, bias=False)
        nn.init.normal_(self.upsample.weight, mean=1, std=0.01)

    def forward(self, images: Tensor) -> Tensor:
        resnet = self.trunk
        x = resnet.maxpool(resnet.act1(resnet.bn1(resnet.conv1(self.normalise(images)))))
        x = self.stem_attention(x)
        for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            x = checkpoint_seq(stage, x) if resnet.grad_checkpointing else stage(x)
        return F.max_pool2d(self.upsample(self.final_attention(x)), kernel_size=2)


def create_backbone(
    name: Source,
    *,
    pretrained: bool = True,
    image_size: int = 224,
    view: View | None = None,
    blocks: Sequence[int] = (),
    timm_vit_only: bool = False,
) -> Backbone:
    """Create a feature extractor for grey images.

    Args:
        name: A timm name, `hf-hub:REPO`, `transformers:REPO`, `rad-dino`, `medsiglip`, or a user's class as
            `module:Class`. With `ranet:` before a ResNet's name, the result is a `RANet`.
        pretrained: Whether to download the published weights.
        image_size: The side of the images in pixels.
        view: How to crop and standardise the images first; by default not at all.
        blocks: The blocks of a vision transformer, counted from 1, whose outputs are concatenated as the features.
            Later blocks are dropped. Any other network is used whole.
        timm_vit_only: Apply `blocks` only to timm's class `VisionTransformer`, as models before 0.4.0 did.

    Raises:
        ChestlabError: If the name is unknown, the download fails, the network cannot take `image_size`, or its output
            is no feature map.
    """
    is_ranet = name.startswith(RANET) if isinstance(name, str) else getattr(name, "ranet", False)
    name = name.removeprefix(RANET) if isinstance(name, str) else name
    options: dict[str, Any] = {"pretrained": pretrained, "image_size": image_size, "view": view, "blocks": blocks}
    return RANet(name, **options) if is_ranet else Backbone(name, **options, timm_vit_only=timm_vit_only)


def _blocks_path(trunk: Any) -> str | None:
    """The name of the trunk's list of blocks, if it can give the output of each, and all are maps of one size."""
    if isinstance(trunk, TransformersTrunk):
        return trunk.blocks_path()
    blocks, outputs = getattr(trunk, "blocks", None), getattr(trunk, "feature_info", None)
    if not (isinstance(blocks, nn.Sequential | nn.ModuleList) and hasattr(trunk, "forward_intermediates")):
        return None
    has_one_scale = isinstance(outputs, list) and len({str(output["reduction"]) for output in outputs}) == 1
    return "blocks" if has_one_scale and len(outputs or []) >= len(blocks) else None


def _takes_grey(trunk: nn.Module) -> bool:
    first = next((module for module in trunk.modules() if isinstance(module, nn.Conv2d)), None)
    return first is not None and first.in_channels == 1


def _own_size(trunk: nn.Module, image_size: int) -> str:
    size = getattr(trunk, "pretrained_cfg", {}).get("input_size", [image_size])[-1]
    return f"\nIt was made for --data.image_size {size}." * (size != image_size)
