"""A wandb workspace for comparing a sweep's jobs: `python -m fundus.report.dashboard ENTITY PROJECT`."""

import argparse
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

_SWEPT_KEYS = ["backbone.name", "preprocess.size", "preprocess.steps", "datamodule.fold", "seed"]


def build_sweep_workspace(entity: str, project: str) -> Any:
    """Build the workspace. It shows validation metrics only, because a sweep logs no test metrics."""
    axes = [panels.ParallelCoordinatesPlotColumn(metric=panels.Config(key)) for key in _SWEPT_KEYS]
    axes.append(panels.ParallelCoordinatesPlotColumn(metric=panels.SummaryMetric("final/val/auroc")))
    sections = {
        "Which job is best on validation": [
            *(panels.BarPlot(metrics=[f"final/val/{name}"]) for name in ("auroc", "auprc", "kappa")),
            panels.ParallelCoordinatesPlot(columns=axes),
            panels.LinePlot(title="ROC, mean over classes", x="roc/fpr", y=["roc/val"]),
            panels.MediaBrowser(media_keys=["confusion/val"]),
        ],
        "Training, by epoch": [
            panels.LinePlot(x="trainer/global_step", y=[key])
            for key in ("train/loss", "val/loss", "val/auroc", "val/auprc", "train/lr", "train/images_per_second")
        ],
    }
    return workspaces.Workspace(
        name="fundus sweeps",
        entity=entity,
        project=project,
        sections=[
            workspaces.Section(name=name, panels=section_panels, is_open=True)
            for name, section_panels in sections.items()
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entity")
    parser.add_argument("project")
    print(build_sweep_workspace(**vars(parser.parse_args())).save().url)
