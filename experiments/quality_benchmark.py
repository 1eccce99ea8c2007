"""Train the recipes and the five-category paper's baseline on one label table, and compare them by paired tests.

Runs are kept, so the same command resumes. Test and external images are scored only with --score.
"""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from experiments.benchmarks.support.epoch_timing import estimate_epoch_minutes
from fundus.cli.compose import compose
from fundus.cohort.task import ABNORMAL
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError, handle_user_errors
from fundus.report.rendering.document import Document
from fundus.report.rendering.style import add_side_legend, apply_figure_style, create_subplots, get_line_style
from fundus.report.rendering.table import Table
from fundus.runs.run_results import RunResults
from fundus.stats.intervals.estimate import (
    Estimate,
    average_over_seeds,
    compute_macro_average,
    compute_paired_difference,
)
from fundus.stats.metrics.classification import estimate_metrics
from fundus.stats.predictions import Predictions
from fundus.workflows.evaluate import evaluate
from fundus.workflows.train import train

CLASSES = {"multilabel": ("amd", "cataract", "dr", "erm", "glaucoma", "myopia"), "binary": (ABNORMAL,)}
_BASELINE_OVERRIDES = ["recipe=head_then_all", "backbone=resnet50", "preprocess.size=224"]
_ONE_CYCLE_OVERRIDE = "recipe.stages.finetune.schedule._target_=fundus.training.schedules.one_cycle"
RECIPES = {
    "baseline": _BASELINE_OVERRIDES,
    "fast": ["recipe=fast"],
    "default": [],
    "best": ["recipe=best"],
    "distilled": ["recipe=best_distilled"],
    "longer-baseline": [*_BASELINE_OVERRIDES, _ONE_CYCLE_OVERRIDE, "recipe.stages.finetune.epochs=12"],
}
_NO_FIGURES = ["figures=false", "gallery=0"]


class ScoredRun(NamedTuple):
    history: pd.DataFrame
    predictions: dict[str, Predictions]  # by the name of the evaluation set


def estimate_auroc(predictions: Predictions, split: str, model: str) -> Estimate:
    metrics = estimate_metrics(predictions.select_split(split), 2000).classes
    return compute_macro_average({name: metrics[name]["auroc"] for name in CLASSES[model] if name in metrics})


def estimate_reference_auroc(file: Path, predictions: Predictions, split: str, model: str) -> Estimate:
    """Score another program's probabilities in `file` on the images and labels of `predictions`."""
    table = pd.read_csv(file, index_col="image").reindex(predictions.select_split(split).rows["image"])
    p = table.reindex(columns=[f"p_{name}" for name in predictions.classes], fill_value=0).to_numpy()
    if np.isnan(p).any():
        raise UserError(f"{file} has no prediction for some images of the {split} split.")
    return estimate_auroc(replace(predictions.select_split(split), p=p), split, model)


def compose_config(options: argparse.Namespace, recipe: str, model: str, seed: int) -> TrainConfig:
    overrides = RECIPES[recipe] if recipe in RECIPES else shlex.split(dict(options.variant)[recipe])
    run_overrides = [
        f"model={model}",
        f"seed={seed}",
        "score_test=false",
        f"out={options.out}/{recipe}-{model}-{seed}/train",
    ]
    config: TrainConfig = compose(
        "train",
        [
            "datamodule=table",
            f"datamodule.path={options.label_table}",
            *_NO_FIGURES,
            *overrides,
            *run_overrides,
            *options.overrides,
        ],
    )
    return config


def train_and_score(options: argparse.Namespace, config: TrainConfig) -> ScoredRun:
    run_directory, directory = train(config), config.out.parent
    predictions_by_set = {"val": RunResults.from_run_directory(run_directory).predictions}
    if options.score:
        cohort = pd.read_csv(run_directory / "cohort.csv", dtype=object, keep_default_na=False)
        cohort[cohort["split"] == "test"].to_csv(directory / "test.csv", index=False)
        test_overrides = [
            "datamodule=table",
            f"datamodule.path={directory / 'test.csv'}",
            f"datamodule.images={options.label_table.parent}",
        ]
        for name, overrides in [
            ("test", test_overrides),
            *((name, shlex.split(overrides)) for name, overrides in options.external),
        ]:
            evaluation_directory = evaluate(
                compose(
                    "evaluate",
                    [f"bundle={run_directory / 'bundle'}", *overrides, *_NO_FIGURES, f"out={directory / name}"],
                )
            )
            predictions_by_set[name] = RunResults.from_run_directory(evaluation_directory).predictions
    return ScoredRun(pd.read_csv(run_directory / "history.csv"), predictions_by_set)


def compute_learning_curve(run: ScoredRun, epoch_times: pd.DataFrame, model: str) -> pd.Series:
    """Return the validation AUROC after each epoch, indexed by cumulative minutes. It is NaN for an ensemble."""
    history = run.history.merge(epoch_times, on=["member", "stage", "epoch"])
    columns = [f"val/auroc/{name}" for name in CLASSES[model]] if model == "multilabel" else ["val/auroc"]
    values = history.reindex(columns=columns).mean(axis=1).to_numpy()
    return pd.Series(values if history["member"].nunique() == 1 else np.nan, history["minutes"].cumsum())


@apply_figure_style
def plot_learning_curves(curves: dict[str, list[pd.Series]], final_points: dict[str, tuple[float, float]]) -> Any:
    figure, (axes,) = create_subplots(1, 1, 6.6, 3.5)
    entries = []
    for index, (recipe, final_point) in enumerate(final_points.items()):
        color = get_line_style(index)["color"]
        for curve in curves.get(recipe, []):
            axes.plot(curve, marker=".", linewidth=0.8, color=color)
        entries.append((axes.plot(*final_point, "osD^vP*X"[index % 8], markersize=8, color=color)[0], recipe))
    axes.axhline(next(iter(final_points.values()))[1], color="gray", linewidth=0.6, linestyle=":")
    axes.set(xlabel="Minutes of training", ylabel="Validation AUROC", xlim=(0, None))
    add_side_legend(axes, entries)
    return figure


def compare_recipes(options: argparse.Namespace, model: str, page: Document) -> None:
    recipes = [*options.recipes, *dict(options.variant)]
    seeds = {recipe: range(options.seed_count if recipe == "default" else 1) for recipe in recipes}
    runs = {
        recipe: [train_and_score(options, compose_config(options, recipe, model, seed)) for seed in seeds[recipe]]
        for recipe in recipes
    }
    splits = {name: "val" if name == "val" else "test" for name in runs[recipes[0]][0].predictions}
    estimates = {
        recipe: {
            name: [estimate_auroc(predictions_by_set[name], split, model) for _, predictions_by_set in seed_runs]
            for name, split in splits.items()
        }
        for recipe, seed_runs in runs.items()
    }
    if files := dict(options.reference):
        predictions = runs[recipes[0]][0].predictions
        reference_estimates = {
            name: [estimate_reference_auroc(Path(files[name]), predictions[name], split, model)]
            for name, split in splits.items()
        }
        estimates = {"given": reference_estimates} | estimates
    rows = {recipe: {"Recipe": recipe} | summarize_estimates(estimates, recipe) for recipe in estimates}
    if options.round_count:
        timed_configs = {
            recipe: compose_config(options, "baseline" if recipe == "given" else recipe, model, 0)
            for recipe in estimates
        }
        epoch_times = estimate_epoch_minutes(timed_configs, options.round_count)
        curves = {
            recipe: [compute_learning_curve(run, epoch_times[recipe], model) for run in seed_runs]
            for recipe, seed_runs in runs.items()
        }
        final_points = {
            recipe: (epoch_times[recipe]["minutes"].sum(), average_over_seeds(by_set["val"]).value)
            for recipe, by_set in estimates.items()
        }
        for recipe in rows:
            rows[recipe] |= summarize_times(
                final_points[recipe][0], curves.get(recipe, []), *next(iter(final_points.values()))
            )
        caption = "Large marks are finished models. Lines follow single networks epoch by epoch, one for each seed."
        page.add_figure(model, plot_learning_curves(curves, final_points), caption)
    page.add_table(
        table := Table(model, f"AUROC of model={model}, over {', '.join(CLASSES[model])}", list(rows.values()))
    )
    print(table.to_markdown())


def summarize_estimates(estimates: dict[str, dict[str, list[Estimate]]], recipe: str) -> dict[str, Any]:
    reference, row = next(iter(estimates)), dict[str, Any]()
    for name, seed_estimates in estimates[recipe].items():
        row[name] = average_over_seeds(seed_estimates).to_record()
        if len(seed_estimates) > 1:
            row[f"{name}, SD over seeds"] = float(np.std([estimate.value for estimate in seed_estimates], ddof=1))
        if recipe != reference:
            row[f"{name} minus {reference}"] = compute_paired_difference(seed_estimates, estimates[reference][name])
    return row


def summarize_times(
    minutes: float, curves: list[pd.Series], reference_minutes: float, reference_auroc: float
) -> dict[str, Any]:
    """Report `minutes`, and each seed's time to exceed `reference_auroc`, as fractions of `reference_minutes`."""
    time_fractions = [
        curve.index[curve > reference_auroc].min() / reference_minutes for curve in curves if curve.notna().any()
    ]
    formatted = ", ".join("never" if np.isnan(fraction) else f"{fraction:.2f}" for fraction in time_fractions)
    return {"Minutes": minutes, "Share of the first's": minutes / reference_minutes, "Past its val at": formatted}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("label_table", type=Path)
    parser.add_argument("overrides", nargs="*", default=[], help="for every run, such as datamodule.limit.train=200")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-quality"))
    parser.add_argument(
        "--sides",
        dest="recipes",
        nargs="+",
        choices=RECIPES,
        default=list(RECIPES),
        help="the recipes; the first is the reference",
    )
    help_text = "an additional recipe defined by overrides, such as an ablation"
    parser.add_argument(
        "--variant", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"), help=help_text
    )
    parser.add_argument(
        "--rounds",
        dest="round_count",
        type=int,
        default=3,
        help="timing rounds, which need an idle machine; 0 disables timing",
    )
    parser.add_argument("--models", nargs="+", choices=CLASSES, default=list(CLASSES))
    parser.add_argument(
        "--seeds", dest="seed_count", type=int, default=3, help="the number of seeds for the default recipe"
    )
    parser.add_argument("--score", action="store_true", help="score the test and external sets, after model selection")
    parser.add_argument("--external", nargs=2, action="append", default=[], metavar=("NAME", "OVERRIDES"))
    help_text = "a baseline's predictions.csv for val, test or an external set; it becomes the reference"
    parser.add_argument(
        "--given", dest="reference", nargs=2, action="append", default=[], metavar=("NAME", "FILE"), help=help_text
    )
    options = parser.parse_intermixed_args(arguments)
    page = Document(options.out / "report.html", "Quality against training time")
    for model in options.models:
        compare_recipes(options, model, page)
    page.write_html()


if __name__ == "__main__":
    with handle_user_errors():
        main()
