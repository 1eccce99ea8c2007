"""Which rows `evaluate` and `train init=` score, and when a stored run is reused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.runs.backbone_weights import bind_backbone_weights
from fundus.runs.run_directory import RunDirectory
from fundus.workflows.steps.evaluation_rows import select_evaluation_rows
from tests.helpers import QUICK, capture_cli_error, get_table_overrides, read_text_table, run_cli, write_edited_table
from tests.planning import audit_plan, build_plan

MINIMAL_REPORT = ["figures=false", "gallery=0", "resamples=100"]


def get_images(rows, split_name):
    return set(rows["image"][rows["split"] == split_name])


def evaluate_images(bundle_directory, output_directory, *overrides):
    run_cli("evaluate", f"bundle={bundle_directory}", *overrides, *MINIMAL_REPORT, f"out={output_directory}")
    return set(read_text_table(output_directory / "predictions.csv")["image"])


def select_images(*overrides):
    config = compose("evaluate", ["bundle=unused", "out=unused", *overrides])
    return set(select_evaluation_rows(config.datamodule.read(), config).table["image"])


@pytest.fixture
def copied_bundle(run, tmp_path):
    return shutil.copytree(run / "bundle", tmp_path / "copy")


@pytest.fixture(scope="module")
def limited_run(sheet, tmp_path_factory):
    """A run on the left eyes, with `limit.train`. Its `edited.csv` is in the parent directory."""
    directory = tmp_path_factory.mktemp("limited")
    left_eyes = write_edited_table(sheet, directory, lambda rows: rows[rows["eye"] == "left"])
    overrides = ["datamodule.limit.train=20", "trainer.max_epochs=1"]
    run_cli("train", *QUICK, *left_eyes, *overrides, f"out={directory / 'run'}")
    return directory / "run"


def test_split_column_selects_the_scored_rows(sheet, tmp_path):
    images = read_text_table(sheet)["image"]
    table_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(split=["Train"] * 100 + ["val"] * 20 + ["TEST"] * 20)
    )
    assert select_images(*table_overrides) == set(images[120:])
    assert select_images(*table_overrides, "score_splits=[val]") == set(images[100:120])
    assert select_images(*table_overrides, "score_splits=[train,val,test]") == set(images)
    with pytest.raises(UserError, match=r"No row .* is in split test; its splits are train"):
        select_images(*write_edited_table(sheet, tmp_path, lambda rows: rows.assign(split="train")))


def test_split_settings_select_the_scored_rows(sheet, tmp_path):
    table_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(site=["north"] * 130 + ["south"] * 10)
    )
    assert select_images(*table_overrides, "datamodule.test_site=south") == set(read_text_table(sheet)["image"][130:])
    with pytest.raises(UserError, match="split_from=RUN"):
        select_images(*table_overrides, "datamodule.fold=0")


def test_bundle_without_run_directory_is_rejected_until_run_is_set(run, sheet, copied_bundle, tmp_path):
    output = f"out={tmp_path / 'out'}"
    for command in (["evaluate", f"bundle={copied_bundle}"], ["train", f"init={copied_bundle}", "recipe=recalibrate"]):
        message = capture_cli_error(*command, *get_table_overrides(sheet), output)
        assert "run=DIR" in message
        assert "new_cohort=true" in message
    expected = get_images(read_text_table(run / "cohort.csv"), "test")
    assert (
        evaluate_images(copied_bundle, tmp_path / "out", *get_table_overrides(sheet), f"datamodule.split_from={run}")
        == expected
    )
    config = compose(
        "train", [f"init={copied_bundle}", f"run={run}", *get_table_overrides(sheet), "datamodule.split_seed=1"]
    )
    assert get_images(audit_plan(config).cohort.table, "test") < expected


def test_unchecked_recalibration_excludes_rows_marked_train(sheet, copied_bundle, tmp_path):
    table_overrides = write_edited_table(
        sheet, tmp_path, lambda rows: rows.assign(split=["train"] * 60 + ["val"] * 60 + ["test"] * 20)
    )
    config = compose("train", [f"init={copied_bundle}", "recipe=recalibrate", "new_cohort=true", *table_overrides])
    assert set(build_plan(config).cohort.table["image"]) == set(read_text_table(sheet)["image"][60:])


def test_evaluate_scores_the_runs_test_set_after_a_training_limit(limited_run, sheet, tmp_path):
    table_overrides = [*get_table_overrides(limited_run.parent / "edited.csv"), f"datamodule.images={sheet.parent}"]
    expected = get_images(read_text_table(limited_run / "cohort.csv"), "test")
    assert evaluate_images(limited_run / "bundle", tmp_path / "same", *table_overrides) == expected
    assert select_images(*table_overrides, f"datamodule.split_from={limited_run}") == expected


def test_fellow_eyes_require_shared_ids_setting(limited_run, sheet, tmp_path):
    def select_right_eyes(rows):
        return rows[rows["eye"] == "right"].assign(patient=rows["patient"].str.replace("p0", "P"))

    table_overrides, bundle_directory = write_edited_table(sheet, tmp_path, select_right_eyes), limited_run / "bundle"
    right_eyes = read_text_table(sheet).query("eye == 'right'")
    is_seen = right_eyes["patient"].isin(
        read_text_table(limited_run / "cohort.csv").query("split != 'test'")["patient"]
    )
    assert f"{is_seen.sum()} patients" in capture_cli_error(
        "evaluate", f"bundle={bundle_directory}", *table_overrides, f"out={tmp_path}/a"
    )
    assert "shared_ids=true" in capture_cli_error(
        "train", f"init={bundle_directory}", *table_overrides, f"out={tmp_path}/b"
    )
    scored_images = evaluate_images(bundle_directory, tmp_path / "a", *table_overrides, "shared_ids=true")
    assert scored_images == set(right_eyes["image"][~is_seen])
    assert evaluate_images(bundle_directory, tmp_path / "c", *table_overrides, "shared_ids=false") == set(
        right_eyes["image"]
    )


@pytest.mark.parametrize("finished", [True, False])
def test_format_1_run_and_the_rest_of_its_sweep_keep_their_split(tmp_path, finished):
    stored_run = Path(__file__).with_name("formats") / "1/run"
    state, expected = json.loads((stored_run / "run.json").read_text()), read_text_table(stored_run / "cohort.csv")
    expected.drop(columns="split").to_csv(tmp_path / "labels.csv", index=False)
    overrides = [*get_table_overrides(tmp_path / "labels.csv"), "model=multilabel", "datamodule.val_fraction=0.6"]
    config = compose("train", [*overrides, f"out={tmp_path / 'sweep/first'}"]).model_copy(update={"sweep": True})
    config.out.mkdir(parents=True)
    (config.out / "run.json").write_text(
        json.dumps(state | {"experiment": config.dump_experiment_settings(), "finished": finished})
    )
    (config.out / "config.yaml").write_text(config.model_dump_json())
    for name, is_same in [("sweep/first", True), ("sweep/second", True), ("other/first", False)]:
        rows = build_plan(config.model_copy(update={"out": tmp_path / name})).split.full_cohort.table.set_index("image")
        assert np.array_equal(rows["split"][expected["image"]], expected["split"]) == is_same


@pytest.mark.parametrize("key", ["backbone.weights", "backbone.name", "+recipe.members.main.backbone.weights"])
def test_changed_backbone_weights_are_detected(tmp_path, key):
    weights_path = tmp_path / "weights/model.safetensors"
    weights_path.parent.mkdir()
    weights_path.write_bytes(b"first")
    value = f"local-dir:{weights_path.parent}" if key == "backbone.name" else weights_path
    config = compose("train", [f"{key}={value}", f"out={tmp_path / 'run'}"])

    def check_is_finished():
        with RunDirectory("train", config).lock_for_writing() as run:
            bind_backbone_weights(run, config.plan_members(("abnormal",)).values())
            is_finished = run.bind_and_check_finished("rows")
            if not is_finished:
                run.mark_finished()
        return is_finished

    assert not check_is_finished()
    assert check_is_finished()
    weights_path.write_bytes(b"second")
    with pytest.raises(UserError, match="other backbone weights"):
        check_is_finished()
    state = json.loads((config.out / "run.json").read_text())
    del state["supplementary_data"]  # as in a run that stored no hash
    (config.out / "run.json").write_text(json.dumps(state))
    assert check_is_finished()
