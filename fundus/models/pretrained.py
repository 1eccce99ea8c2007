"""Create a network and load its backbone's pretrained weights."""

import difflib
import sys
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.models import load_model_config_from_hf, load_state_dict, parse_model_name, split_model_name_tag
from timm.models._hub import load_model_config_from_path

from fundus.core.errors import UserError, format_truncated_list
from fundus.models.network import Network
from fundus.models.spec import LOCAL_FILE_PREFIX, Architecture, BackboneConfig


def _resolve_architecture(backbone: BackboneConfig, image_size: int) -> Architecture:
    """Resolve a timm, `hf-hub:` or `local-dir:` name to an architecture with its normalization statistics."""
    try:
        name, config, arguments = _resolve_model_name(backbone.name)
    except UserError:
        raise
    except Exception as error:  # huggingface_hub raises many exception types
        raise UserError(f"Cannot look up backbone.name={backbone.name}: {error}") from error
    if backbone.drop_path:
        arguments = arguments | {"drop_path_rate": backbone.drop_path}
    return Architecture(
        name=name,
        arguments=arguments | backbone.arguments | ({"img_size": image_size} if config.get("fixed_input_size") else {}),
        mean=backbone.mean or config.get("mean", timm.data.IMAGENET_DEFAULT_MEAN),
        std=backbone.std or config.get("std", timm.data.IMAGENET_DEFAULT_STD),
        pretrained=backbone.pretrained,
        licence=backbone.licence if backbone.weights else config.get("license"),
        hidden=backbone.hidden,
    )


def create_network(backbone: BackboneConfig, image_size: int, class_count: int) -> Network:
    architecture = _resolve_architecture(backbone, image_size)
    try:
        network = Network(architecture, image_size, class_count, backbone.dropout, backbone.noise)
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise UserError(
            f"backbone.name={backbone.name} does not support preprocess.size={image_size}: {error}"
        ) from error
    if backbone.pretrained and backbone.weights:
        _load_checkpoint_file(network, backbone.weights)
    elif backbone.pretrained:
        _load_timm_weights(network, backbone.name, architecture, image_size)
    return network


def _resolve_model_name(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    source, location = parse_model_name(name)
    if source:
        load_config = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        config, architecture, arguments = load_config(location)
        return architecture, config, arguments
    architecture = split_model_name_tag(name)[0]
    if not timm.is_model(architecture):
        close_matches = difflib.get_close_matches(architecture, timm.list_models())
        hint = f"Did you mean {' or '.join(close_matches)}?" if close_matches else "A hub name starts with hf-hub:."
        raise UserError(f"backbone.name={name} is not a timm model. {hint}")
    pretrained_config = timm.get_pretrained_cfg(name)
    config = pretrained_config.to_dict() if pretrained_config else {}
    return ".".join(filter(None, [architecture, config.get("tag")])), config, {}


def _load_timm_weights(network: Network, name: str, architecture: Architecture, image_size: int) -> None:
    try:
        # timm loads strictly only with the original classifier; without it, missing keys are ignored.
        pretrained_model: Any = timm.create_model(name, pretrained=True, **architecture.arguments).eval()
        pretrained_model.reset_classifier(0)
        network.backbone.load_state_dict(pretrained_model.state_dict())
    except Exception as error:
        raise UserError(
            f"Cannot load the pretrained weights of {name}: {str(error)[:500]}\n"
            "Download them once with internet access, or set backbone.pretrained=false for random initialization."
        ) from error
    # Some timm models change their architecture with pretrained=True, which a bundle could not reproduce.
    sample_input = torch.linspace(-1, 1, 3 * image_size * image_size).view(1, 3, image_size, image_size)
    with torch.no_grad():
        expected = pretrained_model(sample_input)
        if (network.backbone(sample_input) - expected).norm() > 1e-3 * expected.norm():
            raise UserError(f"{name} cannot be rebuilt from its name alone. Choose another backbone.")


def _load_checkpoint_file(network: Network, weights: str) -> None:
    """Load the backbone from a checkpoint. Extra keys, such as a decoder's, are ignored; missing keys raise."""
    try:
        path = weights.removeprefix(LOCAL_FILE_PREFIX)
        if weights.startswith("hf-hub:"):
            owner, model, file_name = weights.removeprefix("hf-hub:").split("/", 2)
            path = hf_hub_download(f"{owner}/{model}", file_name)
        state_dict = load_state_dict(path, use_ema=False)  # weights_only, so no code is executed
        if convert_state_dict := getattr(sys.modules[type(network.backbone).__module__], "checkpoint_filter_fn", None):
            state_dict = convert_state_dict(state_dict, network.backbone)  # also resizes position embeddings
        missing_keys = network.backbone.load_state_dict(state_dict, strict=False).missing_keys
        if "norm.weight" in state_dict:  # average pooling replaces a ViT's last norm by a new one, after the pooling
            missing_keys = [key for key in missing_keys if not key.startswith("fc_norm.")]
    except Exception as error:
        cause = str(error)[:500]
        if isinstance(error, FileNotFoundError) and not cause:
            cause = "The file does not exist."
        raise UserError(
            f"Cannot load {weights.removeprefix(LOCAL_FILE_PREFIX)}: {cause}\nDownload it, "
            "and set backbone.weights=FILE."
        ) from error
    if missing_keys:
        raise UserError(
            f"{path} has no weights for {format_truncated_list(missing_keys)}. Check that it matches backbone.name."
        )
