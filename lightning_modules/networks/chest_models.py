"""Models that others pretrained on chest X-rays, which a short name stands for."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ChestModel:
    """What is published about such a model. With it, the model can be built and normalised without a download.

    Attributes:
        title: Its name in messages.
        repository: Its weights on the Hugging Face hub.
        config: The configuration of its image encoder in transformers, where it differs from the defaults.
        mean: The mean by which it normalises grey values in [0, 1].
        std: The standard deviation, likewise.
        blocks: The blocks that replace those of a shipped recipe.
        trained_on: The public sets that it is known to have seen.
    """

    title: str
    repository: str
    config: dict[str, Any]
    mean: float
    std: float
    blocks: tuple[int, ...]
    trained_on: tuple[str, ...]

    @property
    def image_size(self) -> int:
        """The side in pixels of the images that it was trained on."""
        return self.config["image_size"]


# A recipe takes middle blocks because the last ones of a network trained on photographs are specific to photographs.
# These models were trained on medical images, so their blocks are spread over the last third instead.
CHEST_MODELS = {
    "rad-dino": ChestModel(
        title="RAD-DINO",
        repository="microsoft/rad-dino",
        config={
            "model_type": "dinov2",
            "image_size": 518,
            "patch_size": 14,
            "hidden_size": 768,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
        },
        mean=0.5307,
        std=0.2583,
        blocks=(8, 10, 12),
        trained_on=("MIMIC-CXR", "CheXpert", "ChestX-ray14", "PadChest", "BRAX"),
    ),
    "medsiglip": ChestModel(
        title="MedSigLIP",
        repository="google/medsiglip-448",
        config={
            "model_type": "siglip_vision_model",
            "image_size": 448,
            "patch_size": 14,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
        },
        mean=0.5,
        std=0.5,
        blocks=(18, 23, 27),
        trained_on=("MIMIC-CXR",),
    ),
}


def short_name_of(repository: str) -> str | None:
    """Return the key in `CHEST_MODELS` of the model in a repository of the hub, or None for any other repository."""
    return next((name for name, model in CHEST_MODELS.items() if model.repository == repository.casefold()), None)
