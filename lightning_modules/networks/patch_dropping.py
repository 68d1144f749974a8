"""Training a vision transformer on the lungs' patches alone, which saves the work of the black ones around them."""

import torch
import torch.nn.functional as F
from timm.models import checkpoint
from torch import Tensor

from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.network import visible_shares


def without_black_patches(backbone: Backbone, images: Tensor, keep: float) -> tuple[Tensor, Tensor | None]:
    """Compute a feature map from a fixed share of each image's patches, leaving out the blackest.

    Only timm's `VisionTransformer` can drop patches. Any other network sees the whole image.

    Args:
        backbone: The network.
        images: (B, 1, H, W) in [0, 1].
        keep: The share of the patches to keep. Among patches that are equally visible, the choice is random.

    Returns:
        The feature map (B, C, h, w), which is 0 at dropped patches, and which patches were kept (B, 1, h, w).
        The second is None if all were.
    """
    if keep == 1 or not backbone.is_timm_vit:
        return backbone(images), None
    trunk, pixels = backbone.trunk, backbone.normalise(images)
    side = trunk.patch_embed.dynamic_feat_size(pixels.shape[2:])[0]
    shares = visible_shares(images, backbone, side).flatten(1)
    places = (shares + 0.05 * torch.rand_like(shares)).topk(max(1, round(keep * side**2))).indices

    tokens = _block_outputs(backbone, pixels, places)  # (B, kept, C)
    tokens = F.pad(tokens, [0, 1], value=1)  # one more channel, which marks the kept patches
    grid = tokens.new_zeros(len(tokens), side**2, tokens.shape[2])
    grid = grid.scatter(1, places[..., None].expand_as(tokens), tokens).transpose(1, 2).unflatten(2, (side, side))
    return grid[:, :-1], grid[:, -1:].detach()


def _block_outputs(backbone: Backbone, pixels: Tensor, places: Tensor) -> Tensor:
    """Do what timm's `forward_intermediates` does, with only the patches at `places`."""
    trunk, first = backbone.trunk, backbone.trunk.num_prefix_tokens
    tokens = trunk._pos_embed(trunk.patch_embed(pixels))
    patches = tokens[:, first:].take_along_dim(places[..., None], dim=1)
    tokens, outputs = trunk.norm_pre(torch.cat([tokens[:, :first], patches], dim=1)), []
    for number, block in enumerate(trunk.blocks, 1):
        tokens = checkpoint(block, tokens) if trunk.grad_checkpointing else block(tokens)
        if number in (backbone.blocks or [len(trunk.blocks)]):
            outputs.append(trunk.norm(tokens)[:, first:])
    return torch.cat(outputs, dim=2)
