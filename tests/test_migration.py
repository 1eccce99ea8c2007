"""The commands of the first release, run again on a copy of the format 1 directories that they wrote."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from fundus.app.serve import open_server_state
from fundus.cli.compose import compose
from fundus.config.commands import TrainConfig
from fundus.inference.bundle import Bundle
from fundus.runs.migration import migrate_settings, read_state, restore_former_defaults
from fundus.runs.run_directory import RunDirectory
from fundus.stats.settings import Threshold
from tests.helpers import capture_cli_error, run_cli

WORKSPACE = Path(__file__).with_name("formats") / "workspace-1"
IDENTITY = "2db2f0e9cbbc8342"  # as the first release computed it
IMAGE_MTIME = 1e9  # when the images were screened; git stores no mtime

TABLE = ["datamodule=table", "datamodule.path=cohort/phantoms.csv", "figures=false", "gallery=0"]
TRAIN = [
    *("train", "experiment=smoke", *TABLE, "model=multilabel", "model.classes=[dr,amd]"),
    *("++backbone.arguments={channels:[4,4,4,4],stem_width:4}", "++recipe.stages.finetune.auxiliary=true"),
    *("datamodule.batch_size=4", "datamodule.val_fraction=0.4", "datamodule.num_workers=0", "trainer=cpu"),
]
BUNDLE = "bundle=finished/bundle"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(WORKSPACE, tmp_path / "workspace"))
    for path in Path("images").iterdir():
        os.utime(path, (IMAGE_MTIME, IMAGE_MTIME))


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def read_output(capsys):
    return " ".join(capsys.readouterr().out.split())


def read_json(path):
    return json.loads(Path(path).read_text())


def add_excluded_row():
    with open("cohort/phantoms.csv", "a") as table:
        table.write("absent.png,p00000,left,,0.9,50,female,b\n")


@pytest.mark.parametrize(
    "command",
    [
        [*TRAIN, "out=finished"],
        [*TRAIN, "thresholds.rule=youden", "out=finished"],
        ["evaluate", BUNDLE, *TABLE, "resamples=200", "out=evaluation"],
        ["export", BUNDLE, "out=export"],
        ["predict", BUNDLE, "images=images", "out=screening"],
    ],
    ids=lambda command: command[0],
)
def test_finished_run_is_recognized_and_not_modified(command, capsys):
    files = read_files()
    run_cli(*command)
    assert "finished. Nothing was changed" in read_output(capsys)
    assert read_files() == files


@pytest.mark.parametrize(
    "override",
    ["thresholds.rule=half", "thresholds.sensitivity=0.95", "backbone.drop_path=0.2", "loss.label_smoothing=0.1"],
)
def test_changed_setting_is_refused_by_name(override):
    assert f"another experiment: {override.partition('=')[0]} was" in capture_cli_error(
        *TRAIN, override, "out=finished"
    )


def test_setting_added_later_needs_no_migration():
    class LaterConfig(TrainConfig):
        later_setting: int = 3

    values = dict(compose("train", [*TRAIN[1:], "out=finished"]))
    values["launcher"] = values["launcher"].model_dump()
    assert RunDirectory("train", LaterConfig.parse(values)).load_state().is_finished
    with pytest.raises(Exception, match="later_setting was 3 and is now 4"):
        RunDirectory("train", LaterConfig.parse(values | {"later_setting": 4})).load_state()


def test_retfound_run_keeps_its_former_defaults():
    config, state = compose("train", ["backbone=retfound", "datamodule=phantom"]), read_state(Path("finished/run.json"))
    stored = state["experiment"] = config.dump_experiment_settings()
    del stored["backbone"]["arguments"], stored["backbone"]["drop_path"]
    stage = stored["recipe"]["stages"]["finetune"]
    del stage["layer_decay"]
    stage |= {"head_lr": 1e-3, "keep_early": 0.25, "optimizer": stage["optimizer"] | {"lr": 2e-5, "weight_decay": 0.01}}
    restored = restore_former_defaults(config, state).dump_experiment_settings()
    assert migrate_settings(restored, TrainConfig) == migrate_settings(stored, TrainConfig)


def test_identity_survives_migration_and_changes_with_the_bundle(tmp_path):
    bundle = Bundle.load(Path("finished/bundle"))
    bundle.save(tmp_path)
    assert read_json(tmp_path / "bundle.json")["format"] == 2
    assert {Bundle.load(path).identity for path in (Path("finished/bundle"), Path("export"), tmp_path)} == {IDENTITY}
    updates = [
        {"thresholds": bundle.thresholds | {"dr": Threshold(value=0.123, method="manual")}},
        {"thresholds": bundle.thresholds | {"dr": bundle.thresholds["dr"].model_copy(update={"fault": "collapsed"})}},
        {"members": (bundle.members[0].model_copy(update={"mirrored": True}),)},
        {"scope": bundle.scope.model_copy(update={"two_laser": True})},
    ]
    assert len({IDENTITY, *(bundle.model_copy(update=update).identity for update in updates)}) == len(updates) + 1


def test_serve_finds_the_stored_gradings_and_screenings():
    with closing(sqlite3.connect("served/gradings.sqlite")) as database, database:
        database.execute("UPDATE screenings SET screening = json_set(screening, '$.clarity', 123.0)")
    with open_server_state(compose("serve", [BUNDLE, "images=images", "out=served"])) as study:
        assert [screening.clarity for screening in study.review.screenings.values()] == [123] * 3
        ((photograph, entries),) = study.grading.answers.records.items()
        assert photograph in study.grading.images.available_images
        assert [(entry.person, entry.answer.label) for entry in entries] == [("ann", "dr"), ("bob", "dr")]


def test_interrupted_run_resumes_with_its_split_and_threshold_rule(capsys):
    cohort = Path("interrupted/cohort.csv").read_bytes()
    run_cli(*TRAIN, "seed=1", "out=interrupted")
    output = read_output(capsys)
    assert "epoch 2" in output
    assert "epoch 1:" not in output
    assert len(pd.read_csv("interrupted/history.csv")) == 2
    assert Path("interrupted/cohort.csv").read_bytes() == cohort
    assert Bundle.load(Path("interrupted/bundle")).provenance["settings"]["thresholds"]["rule"] == "youden"
    assert read_json("interrupted/run.json")["format"] == 2
    run_cli(*TRAIN, "seed=1", "out=interrupted")
    assert "Nothing was changed" in read_output(capsys)


def test_runs_of_both_formats_are_one_experiment():
    shutil.copytree("finished", "sweep/old")
    run_cli(*TRAIN, "seed=2", "datamodule.split_method=stratified", "out=sweep/new")
    run_cli("report", "runs=sweep", "resamples=100", "out=comparison")
    assert len(pd.read_csv("comparison/tables/ranking.csv")) == 1
    assert "former default, youden: old" in Path("comparison/report.html").read_text()
    run_cli("join", "runs=sweep", "out=joined")
    assert len(Bundle.load(Path("joined/bundle")).members) == 2


def test_training_starts_from_a_stored_bundle():
    cohort = ["datamodule=phantom", "datamodule.patients=12", "datamodule.plant=[dr,amd]", "datamodule.side=64"]
    settings = [*TRAIN[-4:], "trainer.max_epochs=1", "recipe.stages.finetune.epoch_size=8", "resamples=100"]
    run_cli("train", "init=finished/bundle", *cohort, "datamodule.draw_seed=1", *settings, *TABLE[2:], "out=tuned")
    assert read_json("tuned/run.json")["data"].startswith(IDENTITY)


def test_changed_excluded_rows_are_reported_for_format_1(capsys):
    add_excluded_row()
    run_cli(*TRAIN, "out=finished")
    assert "differ from the table's for absent.png" in read_output(capsys)


def test_changed_excluded_rows_are_refused(capsys):
    command = ["evaluate", BUNDLE, *TABLE, "resamples=100", "out=new"]
    run_cli(*command)
    table = Path("cohort/phantoms.csv").read_bytes()
    add_excluded_row()
    assert "the excluded rows have changed (absent.png)" in capture_cli_error(*command)
    Path("cohort/phantoms.csv").write_bytes(table)
    run_cli(*command)
    assert "Nothing was changed" in read_output(capsys)
