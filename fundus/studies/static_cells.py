"""The cells that need no training: a published network's size, and a run's settings."""

import functools
from typing import Any

from fundus.config.commands import TrainConfig, redact_local_paths
from fundus.studies.cell_query import CellQuery
from fundus.studies.config import RunConfigs


def compute_static_cell(query: CellQuery, run: RunConfigs) -> Any:
    """Return a size of the paper's network, or a setting at the current scale."""
    if query.metric == "network":
        return format_network_name(run.jobs[0])
    if not query.metric.startswith("setting."):
        return _measure_network_size(run.paper.backbone.name, query.outputs)[query.metric]
    value: Any = run.jobs[0].model_dump(mode="json")
    for key in query.metric.split(".")[1:]:
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, bool) or value is None:
        return {True: "yes", False: "no", None: "none"}[value]
    if isinstance(value, int):
        return value
    return f"{value:g}" if isinstance(value, float) else str(value).split(".")[-1]


def format_network_name(config: TrainConfig) -> str:
    architecture = redact_local_paths(config.backbone.name).split(".")[0]
    return architecture if config.backbone.pretrained else f"{architecture} (random start)"


@functools.cache
def _measure_network_size(name: str, output_count: int) -> dict[str, Any]:
    import timm
    import torch

    with torch.device("meta"):
        network = timm.create_model(name, num_classes=output_count)
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "megabytes": f"{sum(tensor.nbytes for tensor in network.state_dict().values()) / 2**20:.2f}",
        "layers": sum(isinstance(layer, torch.nn.Conv2d | torch.nn.Linear) for layer in network.modules()),
    }
