"""A timm backbone and a classification head, which map uint8 pixels to logits."""

import torch
from timm.models import get_arch_pretrained_cfgs, group_parameters, model_entrypoint, split_model_name_tag
from timm.models._manipulate import group_with_matcher
from torch import Tensor, nn

from fundus.models.spec import Architecture


class Network(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, architecture: Architecture, image_size: int, class_count: int, dropout: float = 0.0, noise: float = 0.0
    ) -> None:
        super().__init__()
        self.architecture, self.noise = architecture, noise
        name, tag = split_model_name_tag(architecture.name)
        is_registered = architecture.name in get_arch_pretrained_cfgs(name)
        # The entry point, unlike `create_model`, never downloads or unpickles a file.
        self.backbone = model_entrypoint(name)(
            pretrained=False, pretrained_cfg=tag if is_registered else None, **architecture.arguments
        )
        self.backbone.reset_classifier(0)
        for key in ("mean", "std"):
            values = 255 * torch.tensor(getattr(architecture, key)).view(1, 3, 1, 1)
            self.register_buffer(key, values, persistent=False)
        with torch.no_grad():  # `num_features` is not always the pooled width
            embedding_size = (
                self.eval().compute_embeddings(torch.zeros(1, image_size, image_size, 3, dtype=torch.uint8)).shape[1]
            )
        hidden_layers = [nn.Linear(embedding_size, architecture.hidden), nn.ReLU()] if architecture.hidden else []
        self.neck = nn.Sequential(*hidden_layers, nn.Dropout(dropout))
        self.head = nn.Linear(architecture.hidden or embedding_size, class_count)
        self.to(memory_format=torch.channels_last)
        self.register_load_state_dict_pre_hook(_migrate_weight_names)

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        """Return the pooled features of uint8 pixels shaped (batch, height, width, 3)."""
        return self.backbone(self.normalize_pixels(pixels))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std

    def compute_head_features(self, embeddings: Tensor) -> Tensor:
        """Return the input of the last layer, in float32."""
        with torch.autocast(embeddings.device.type, enabled=False):
            features = self.neck(embeddings.float())
        if self.training and self.noise:
            return features + self.noise * torch.randn_like(features)
        return features

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        """Return float32 logits under any autocast, since half precision would create ties among large logits."""
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.head(self.compute_head_features(embeddings))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.compute_logits(self.compute_embeddings(pixels))

    def group_backbone_parameters(self) -> list[list[nn.Parameter]]:
        """Return the backbone's parameters grouped by block, ordered from input to output."""
        groups = group_parameters(self.backbone, self.backbone.group_matcher(coarse=False), return_values=True)
        return [groups[index] for index in sorted(groups)]

    def restore_pretrained_blocks(self, pretrained: dict[str, Tensor], kept_fraction: float) -> None:
        """Reload `pretrained` parameters and buffers, except in the first `kept_fraction` of the backbone's stages."""
        groups = group_with_matcher(iter(pretrained.items()), self.backbone.group_matcher(coarse=True))
        restored_keys = [
            name for index in sorted(groups)[round(kept_fraction * len(groups)) :] for name in groups[index]
        ]
        self.backbone.load_state_dict({name: pretrained[name] for name in restored_keys}, strict=False)


def _migrate_weight_names(module: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Format 1 stores the backbone's weights under `trunk`."""
    for key in [key for key in state_dict if key.startswith(f"{prefix}trunk.")]:
        state_dict[f"{prefix}backbone.{key.removeprefix(f'{prefix}trunk.')}"] = state_dict.pop(key)
