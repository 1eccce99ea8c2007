import getpass
import json
import os
import socket
import struct
from itertools import pairwise

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from fundus.report.dashboard import build_sweep_workspace
from fundus.training.specs.settings import LoggerSettings
from fundus.training.tracking.loggers import open_logger
from tests.helpers import SMOKE, get_table_overrides, run_cli, start_cli, wait_for_success, wait_until

BLOCK = 32768


def read_records(file):
    """Read a .wandb file, which is a LevelDB log of protocol buffers."""
    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if BLOCK - at % BLOCK < 7:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):
            yield Record.FromString(pieces)
            pieces = b""


def read_history(file):
    found = list(read_records(file))
    rows = [{i.key or i.nested_key[0]: i.value_json for i in r.history.item} for r in found if r.HasField("history")]
    return next(record.run for record in found if record.HasField("run")), rows


def read_config(file):
    configs = [record.run.config if record.HasField("run") else record.config for record in read_records(file)]
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for config in configs for item in config.update}


@pytest.fixture(scope="module")
def sweep(sheet, tmp_path_factory):
    out = tmp_path_factory.mktemp("ward7")
    wait_for_success(
        start_cli(
            "train",
            "-m",
            *SMOKE,
            *get_table_overrides(sheet),
            "model=binary,five_category",
            "logger=wandb",
            f"out={out}",
        )
    )
    return {job.name: next(job.glob("wandb/offline-run-*/*.wandb")) for job in sorted(out.iterdir())}


def test_each_job_is_a_run_of_its_own_with_the_same_keys_and_no_test_metric(sweep):
    runs, histories = zip(*map(read_history, sweep.values()), strict=True)
    assert [run.display_name for run in runs] == list(sweep) == ["model=binary", "model=five_category"]
    assert runs[0].run_id != runs[1].run_id
    assert runs[0].run_group == runs[1].run_group != ""
    assert read_config(sweep["model=binary"])["preprocess"]["size"] == 32
    first, second = ({key for row in rows for key in row} for rows in histories)
    assert first == second >= {"train/loss", "val/auroc", "final/val/auroc", "roc/val", "confusion/val"}
    assert not any("test" in key for key in first)


def test_nothing_about_a_patient_or_the_machine_is_written(sweep, sheet):
    for file in sweep.values():
        media = [path for path in (file.parent / "files").rglob("*") if path.is_file()]
        assert {path.suffix for path in media} == {".html"}
        sent = "".join([*map(str, read_records(file)), *(path.read_text() for path in media)])
        machine = [f'"{socket.gethostname()}"', f'"{getpass.getuser()}"', str(sheet.parent.parent), "site-packages"]
        assert [secret for secret in ["phantom_0", "p000", "ward7", sheet.name, *machine] if secret in sent] == []


def test_no_file_or_variable_adds_to_the_allow_list(tmp_path, monkeypatch):
    output_directory, config_directory = tmp_path / "out", tmp_path / "config"
    for directory in (output_directory, config_directory, tmp_path / "wandb"):
        directory.mkdir()
    for name in ("config-defaults", "listed", "sweep"):
        (tmp_path / f"{name}.yaml").write_text(f"patient_{name}:\n  value: SECRET\n")
    (tmp_path / "wandb/settings").write_text("[default]\nrun_notes = SECRET\nentity = clinic\n")
    (config_directory / "settings").write_text("[default]\nrun_job_type = SECRET\n")
    variables = dict.fromkeys(["NOTES", "TAGS", "JOB_TYPE", "RUN_GROUP", "NAME", "GIT_REMOTE_URL", "DOCKER"], "SECRET")
    variables |= {"LAUNCH": "true", "CONFIG": '{"patient": "SECRET"}', "CONFIG_DIR": config_directory}
    variables |= {"CONFIG_PATHS": tmp_path / "listed.yaml", "SWEEP_PARAM_PATH": tmp_path / "sweep.yaml"}
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.chdir(tmp_path)
    wandb.teardown()  # settings are loaded once per process
    with open_logger(LoggerSettings(kind="wandb", project="fundus"), output_directory, "run1", {"seed": 3}) as logger:
        logger.log_metrics({"val/loss": 0.5}, 1)
    wandb.teardown()
    run_file = next(output_directory.glob("wandb/offline-run-*/*.wandb"))
    run_record, _ = read_history(run_file)
    assert read_config(run_file).keys() - {"_wandb"} == {"seed"}
    assert run_record.entity == "clinic"
    assert b"SECRET" not in run_file.read_bytes()
    assert (os.environ["WANDB_NOTES"], os.getcwd()) == ("SECRET", str(tmp_path))


def test_resumed_job_continues_its_run(sheet, tmp_path):
    long = ["trainer.max_epochs=null", "recipe.stages.finetune.epochs=12"]
    command = ["train", *SMOKE, *get_table_overrides(sheet), *long, "logger=wandb", f"out={tmp_path}"]
    process = start_cli(*command)
    wait_until((tmp_path / "history.csv").exists, process)
    process.terminate()
    assert process.wait() != 0
    run_cli(*command)
    (first, before), (second, after) = map(read_history, sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")))
    assert first.run_id == second.run_id
    rows = [row for row in before + after if "val/loss" in row]
    assert sorted({float(row["trainer/global_step"]) for row in rows}) == list(range(1, 13))
    assert all(int(first["_step"]) < int(second["_step"]) for first, second in pairwise(rows))
    assert any("final/test/auroc" in row for row in after)


def test_dashboard_draws_only_keys_that_are_logged(sweep):
    keys = {key for row in read_history(sweep["model=binary"])[1] for key in row}
    panels = [panel for section in build_sweep_workspace("lab", "fundus").sections for panel in section.panels]
    drawn = {key for panel in panels for name in ("y", "metrics", "media_keys") for key in getattr(panel, name, [])}
    assert len(drawn) > 8
    assert drawn <= keys
