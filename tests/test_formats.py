"""Files stored by a released version must load and give the same results. Never edit tests/formats.

Each directory is a run on synthetic images. Its small network has random weights, so its output depends on every pixel.
"""

import json
from pathlib import Path

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from tests.helpers import run_cli

FORMAT_DIRECTORIES = sorted(Path(__file__).with_name("formats").glob("[0-9]*"))


@pytest.mark.parametrize("format_directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_bundle_reproduces_stored_predictions(format_directory, tmp_path):
    run_cli(
        "predict", f"bundle={format_directory}/run/bundle", f"images={format_directory}/phantom.png", f"out={tmp_path}"
    )
    expected, actual = pd.read_csv(format_directory / "screened.csv"), pd.read_csv(tmp_path / "predictions.csv")
    pd.testing.assert_frame_equal(actual[expected.columns], expected, atol=1e-3)


@pytest.mark.parametrize("format_directory", FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_run_is_reported_and_compared(format_directory, tmp_path):
    run_cli("report", f"predictions={format_directory}/run/predictions.csv", "resamples=100", f"out={tmp_path}/report")
    run_cli("report", f"runs={format_directory}", "resamples=100", f"out={tmp_path}/compared")
    test_rows = pd.read_csv(format_directory / "run/predictions.csv").query("split == 'test'")
    expected = roc_auc_score(test_rows[["y_amd", "y_dr"]], test_rows[["p_amd", "p_dr"]])
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert metrics["test"]["overall"]["auroc"]["value"] == pytest.approx(expected)
    assert pd.read_csv(tmp_path / "compared/tables/ranking.csv")["Test AUROC"][0] == pytest.approx(expected)
