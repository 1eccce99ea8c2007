"""`report runs=` and `join` distinguish runs by their inputs."""

import shutil

import numpy as np
import pytest

from fundus.inference.bundle import Bundle
from fundus.stats.probabilities import Calibration
from tests.helpers import QUICK, capture_cli_error, get_table_overrides, read_text_table, run_cli


@pytest.fixture(scope="module")
def limited_folds(sheet, tmp_path_factory):
    directory = tmp_path_factory.mktemp("limited")
    settings = [
        *QUICK,
        *get_table_overrides(sheet),
        "datamodule.folds=3",
        "datamodule.limit.train=40",
        "trainer.max_epochs=1",
    ]
    for fold in (0, 1):
        run_cli("train", *settings, f"datamodule.fold={fold}", f"out={directory}/fold-{fold}")
    return directory


def read_ranking(runs_directory, tmp_path):
    run_cli("report", f"runs={runs_directory}", "resamples=100", f"out={tmp_path / 'compared'}")
    return read_text_table(tmp_path / "compared/tables/ranking.csv")


def test_limited_folds_are_pooled_and_joined(limited_folds, tmp_path):
    assert read_ranking(limited_folds, tmp_path)["Folds"].tolist() == ["2"]
    run_cli("join", f"runs={limited_folds}", f"out={tmp_path / 'joined'}")
    assert len(list(tmp_path.glob("joined/bundle/*.safetensors"))) == 2


def change_patient_ids(run_directory):
    rows = read_text_table(run_directory / "cohort.csv")
    rows.assign(patient=rows["patient"] + "x").to_csv(run_directory / "cohort.csv", index=False)


def add_source_image(run_directory):
    with open(run_directory / "excluded.csv", "a") as file:
        file.write("new.png,beyond datamodule.limit.train\n")


def change_pixels(run_directory):
    np.save(run_directory / "eyes.npy", 255 - np.load(run_directory / "eyes.npy"))


@pytest.mark.parametrize("change_data", [change_patient_ids, add_source_image, change_pixels])
def test_folds_of_different_data_are_neither_pooled_nor_joined(limited_folds, tmp_path, change_data):
    runs_directory = shutil.copytree(limited_folds, tmp_path / "runs")
    change_data(runs_directory / "fold-1")
    assert sorted(read_ranking(runs_directory, tmp_path)["cohort"]) == ["1", "2"]
    assert "different images, labels" in capture_cli_error(
        "join", f"runs={runs_directory}", f"out={tmp_path / 'joined'}"
    )


@pytest.mark.parametrize(("key", "column"), [("init", "initial weights"), ("target.path", "target images")])
def test_runs_with_different_input_paths_are_distinguished(run, sheet, tmp_path, key, column):
    settings = [*QUICK, *get_table_overrides(sheet), "trainer.max_epochs=1"]
    for index in (0, 1):
        if key == "init":
            bundle_directory = shutil.copytree(run, tmp_path / f"init-{index}") / "bundle"
            calibration = {"abnormal": Calibration(intercept=index)}
            Bundle.load(bundle_directory).model_copy(update={"calibration": calibration}).save(bundle_directory)
            overrides = [f"init={bundle_directory}", "recipe=refine", "datamodule.split_seed=1"]
        else:
            (image_directory := tmp_path / f"target-{index}").mkdir()
            shutil.copy(sorted(sheet.parent.glob("*.png"))[index], image_directory / "same-name.png")
            overrides = [f"target.path={image_directory}", "recipe=adapt"]
        run_cli("train", *settings, *overrides, f"out={tmp_path}/runs/{index}")
    assert sorted(read_ranking(tmp_path / "runs", tmp_path)[column]) == ["1", "2"]
    assert "Only runs that differ" in capture_cli_error(
        "join", f"runs={tmp_path / 'runs'}", f"out={tmp_path / 'joined'}"
    )
