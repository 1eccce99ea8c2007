"""An epoch's metrics, from all of its logits. They skip unknown labels, and leave out what is undefined."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional import classification

from fundus.training.objectives import UNKNOWN_LABEL, Objective, binarize_targets

BUILT_IN_METRICS = ("loss", "accuracy", "auroc", "auprc")


def compute_ranking_metrics(probabilities: Tensor, targets: Tensor, classes: Sequence[str]) -> dict[str, Tensor]:
    """AUROC and AUPRC as means over the classes that have both outcomes, and `auroc/CLASS` if there are several."""
    labels = binarize_targets(targets)
    columns = ((labels == 0).any(dim=0) & (labels == 1).any(dim=0)).nonzero()[:, 0].tolist()
    if not columns:
        return {}
    inputs = [(probabilities[:, column], labels[:, column]) for column in columns]
    aurocs = [classification.binary_auroc(*pair, ignore_index=UNKNOWN_LABEL) for pair in inputs]
    auprcs = [classification.binary_average_precision(*pair, ignore_index=UNKNOWN_LABEL) for pair in inputs]
    metrics = {"auroc": torch.stack(aurocs).mean(), "auprc": torch.stack(auprcs).mean()}
    if len(classes) > 1:
        metrics |= {f"auroc/{classes[column]}": auroc for column, auroc in zip(columns, aurocs, strict=True)}
    return metrics


def compute_user_metrics(
    metrics: Mapping[str, Metric], objective: Objective, probabilities: Tensor, targets: Tensor
) -> dict[str, Tensor]:
    """A metric without `ignore_index=-1` sees only the images whose labels are all known."""
    values, fully_known = {}, ~targets.isnan().any(dim=1)
    for name, metric in metrics.items():
        rows = slice(None) if getattr(metric, "ignore_index", None) == UNKNOWN_LABEL else fully_known
        metric.reset()
        metric.to(probabilities.device).update(*objective.get_metric_inputs(probabilities[rows], targets[rows]))
        values[name] = metric.compute()
    return values
