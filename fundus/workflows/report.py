"""`fundus report`: compute the metrics and write the report of a predictions file."""

import hashlib
from pathlib import Path
from typing import Any

from fundus.cohort.labels.label import UNGRADABLE
from fundus.config.commands import ReportConfig
from fundus.core.console import print_message
from fundus.core.errors import UserError
from fundus.core.files import write_json
from fundus.report.pages.run_report import describe_thresholds, summarize_results, write_run_report
from fundus.runs.migration import Format1Inputs
from fundus.runs.run_directory import RunDirectory
from fundus.runs.run_inputs import compute_results_fingerprint, list_result_files
from fundus.runs.run_results import RunResults, require_class_roles
from fundus.stats.analysis import compute_split_metrics
from fundus.stats.metrics.withheld import summarize_withheld
from fundus.stats.predictions_file import PredictionsFile
from fundus.stats.settings import AnalysisConfig, ThresholdRule
from fundus.workflows.compare import compare_runs


def report(config: ReportConfig) -> Path:
    """Report on any program's predictions, or compare runs. Returns the output directory."""
    if config.predictions is None:
        return compare_runs(config)
    results = _load_results(config.predictions, config)
    run = RunDirectory("report", config).load_state()
    input_fingerprint = _compute_input_fingerprint(config.predictions)
    if not results.context and not (run.is_finished and run.state["data"] == input_fingerprint):
        require_class_roles(results)
    format_1_inputs = Format1Inputs(_hash_file(config.predictions), list_result_files(config.predictions.parent))
    with run.lock_for_writing():
        if not run.bind_and_check_finished(input_fingerprint, format_1_inputs):
            write_metrics_and_report(results, config, config.out)
            run.mark_finished()
    return config.out


def write_metrics_and_report(
    results: RunResults, settings: AnalysisConfig, output_directory: Path, figures: bool = True
) -> dict[str, Any]:
    metrics = compute_split_metrics(results.predictions, results.cohort, settings, results.label_map)
    if results.ungradable:
        metrics["test"]["withheld"]["findings"][UNGRADABLE] = summarize_withheld(results.ungradable, settings.resamples)
    write_json(output_directory / "metrics.json", metrics)
    write_run_report(output_directory, results, metrics, settings, figures)
    print_message(summarize_results(*next(iter(metrics.items()))))
    for note in describe_thresholds(results, metrics):
        print_message(note)
    print_message(f"The report is {output_directory / 'report.html'}")
    return metrics


def _belongs_to_run(path: Path) -> bool:
    return path.name == "predictions.csv" and path.with_name("context.json").exists()


def _compute_input_fingerprint(path: Path) -> str:
    if _belongs_to_run(path):
        return compute_results_fingerprint(path.parent)
    return _hash_file(path)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _load_results(path: Path, config: ReportConfig) -> RunResults:
    if not _belongs_to_run(path):
        return RunResults.from_predictions_file(
            PredictionsFile(path, config.encoding), config.task, config.ordered, config.thresholds, config.roles
        )
    if config.thresholds != ThresholdRule() or config.task != "auto" or config.ordered or config.roles:
        raise UserError(
            f"{path} belongs to a run, whose bundle fixes the task and the thresholds.\n"
            "To use other settings, copy the file out of the run directory."
        )
    return RunResults.from_run_directory(path.parent)
