"""Which parameters train, and at what share of the learning rate."""

from collections.abc import Callable
from typing import Any

from timm.optim import param_groups_layer_decay
from torch import nn
from torch.optim import Optimizer

from fundus.models.network import Network
from fundus.training.specs.stage import Stage

ParameterGroups = list[dict[str, Any]]
OptimizerFactory = Callable[[ParameterGroups], Optimizer]


def freeze_layers(network: Network, stage: Stage) -> None:
    network.requires_grad_(True)
    if stage.train == "head":
        network.backbone.requires_grad_(False)
    elif stage.keep_early:
        blocks = network.group_backbone_parameters()
        for block in blocks[: int(stage.keep_early * len(blocks))]:
            for parameter in block:
                parameter.requires_grad_(False)


def set_training_mode(network: Network) -> None:
    """Frozen layers stay in eval mode, because BatchNorm would otherwise still update its running statistics."""
    network.train()
    if not any(parameter.requires_grad for parameter in network.backbone.parameters()):
        network.backbone.eval()
    for layer in network.modules():
        if hasattr(layer, "running_mean") and not all(parameter.requires_grad for parameter in layer.parameters()):
            layer.eval()


def build_optimizer(
    factory: OptimizerFactory, module: nn.Module, backbone: nn.Module, head_lr: float | None, layer_decay: float | None
) -> Optimizer:
    """The first parameter group has the factory's learning rate, unless only the head trains at `head_lr`."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not (head_lr or layer_decay):
        return factory([{"params": trainable}])
    backbone_parameters = set(backbone.parameters())
    head_group: dict[str, Any] = {"params": [p for p in trainable if p not in backbone_parameters]}
    if head_lr:
        head_group["lr"] = head_lr
    if layer_decay:
        backbone_groups = _group_by_depth(backbone, layer_decay)
    else:
        backbone_groups = [{"params": [p for p in trainable if p in backbone_parameters]}]
    optimizer = factory([group for group in [*backbone_groups, head_group] if group["params"]])
    for group in optimizer.param_groups:
        group["lr"] *= group.pop("lr_scale", 1)
    return optimizer


def _group_by_depth(backbone: Any, layer_decay: float) -> ParameterGroups:
    """timm's groups, the last layer first. Biases, norms and tokens get no weight decay, as in BEiT and MAE."""
    exempt_names = backbone.no_weight_decay() if hasattr(backbone, "no_weight_decay") else ()
    groups = param_groups_layer_decay(backbone, 1.0, no_weight_decay_list=exempt_names, layer_decay=layer_decay)
    for group in groups:
        if group["weight_decay"]:
            del group["weight_decay"]  # so that the optimizer's own applies
    return sorted(groups, key=lambda group: -group["lr_scale"])
