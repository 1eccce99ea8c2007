import errno
import os
import shutil

import psutil
import pytest

from fundus.core.files import write_atomic
from tests.helpers import (
    QUICK,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_cli,
    start_cli,
    wait_for_success,
    wait_until,
    write_edited_table,
)


def test_seed_determines_predictions_but_not_split(run, sheet, tmp_path):
    shuffled_overrides = write_edited_table(sheet, tmp_path, lambda rows: rows.sample(frac=1, random_state=0))
    run_cli("train", *QUICK, *shuffled_overrides, "datamodule.num_workers=1", f"out={tmp_path / 'same'}")
    run_cli("train", *QUICK, *get_table_overrides(sheet), "seed=1", "preprocess=clahe", f"out={tmp_path / 'other'}")
    expected, same_seed, other_seed = (
        read_text_table(directory / "predictions.csv") for directory in (run, tmp_path / "same", tmp_path / "other")
    )
    assert same_seed.equals(expected)
    assert other_seed[["image", "split"]].equals(expected[["image", "split"]])
    assert not other_seed["p_abnormal"].equals(expected["p_abnormal"])


def test_finished_run_is_unmodified_when_runtime_settings_change(run, sheet, tmp_path, capsys):
    initial_snapshot, moved_directory = record_directory_state(run), shutil.copytree(sheet.parent, tmp_path / "moved")
    run_cli(
        "train",
        *QUICK,
        *get_table_overrides(moved_directory / sheet.name),
        "datamodule.num_workers=3",
        "logger=wandb",
        f"out={run}",
    )
    assert "finished. Nothing was changed" in capsys.readouterr().out
    assert record_directory_state(run) == initial_snapshot


def test_run_directory_rejects_other_settings_data_or_command(run, sheet, tmp_path):
    initial_snapshot = record_directory_state(run)
    assert "seed was 0 and is now 1" in capture_cli_error(
        "train", *QUICK, *get_table_overrides(sheet), "seed=1", f"out={run}"
    )
    assert "other data" in capture_cli_error(
        "train", *QUICK, *write_edited_table(sheet, tmp_path, lambda rows: rows[1:]), f"out={run}"
    )
    copied_directory = shutil.copytree(sheet.parent, tmp_path / "copy")
    shutil.copy(*sorted(copied_directory.glob("*.png"))[:2])
    assert "other data" in capture_cli_error(
        "train", *QUICK, *get_table_overrides(copied_directory / sheet.name), f"out={run}"
    )
    assert "fundus train" in capture_cli_error(
        "predict", f"bundle={run / 'bundle'}", f"images={copied_directory}", f"out={run}"
    )
    assert record_directory_state(run) == initial_snapshot


def test_existing_user_files_are_not_overwritten(sheet, tmp_path):
    (tmp_path / "cohort.csv").write_text("mine")
    assert "cohort.csv" in capture_cli_error("train", *QUICK, *get_table_overrides(sheet), f"out={tmp_path}")
    assert (tmp_path / "cohort.csv").read_text() == "mine"


def test_run_deletes_its_partial_files_but_not_those_of_nested_runs(run, sheet, tmp_path):
    own_partial, nested_partial = tmp_path / ".a.partial", tmp_path / "job/checkpoints/.b.partial"
    nested_partial.parent.mkdir(parents=True)
    own_partial.touch()
    nested_partial.touch()
    run_cli("predict", f"bundle={run / 'bundle'}", f"images={sheet}", f"out={tmp_path}")
    assert (own_partial.exists(), nested_partial.exists()) == (False, True)


def test_write_preserves_previous_file_when_disk_is_full(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomic(tmp_path / "state", "good")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space.*state"):
        write_atomic(tmp_path / "state", "new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("state", "good")]


def test_run_blocks_second_process_and_resumes_exactly_after_kill(sheet, tmp_path):
    recipe = ["recipe=head_then_all", "+recipe.members.second.preprocess.size=24", "backbone.dropout=0.3"]
    command = [
        "train",
        *QUICK,
        *get_table_overrides(sheet),
        *recipe,
        "trainer.max_epochs=5",
        "datamodule.num_workers=1",
    ]
    output_directory = tmp_path / "killed"
    process = start_cli(*command, f"out={output_directory}")
    wait_until((output_directory / "checkpoints/member-1-stage-1.ckpt").exists, process)
    psutil.Process(process.pid).suspend()
    assert "Another process" in capture_cli_error(*command, f"out={output_directory}")
    process.kill()
    process.wait()
    assert not (output_directory / "bundle").exists()

    output = wait_for_success(start_cli(*command, f"out={output_directory}"))
    assert "second, finetune, epoch 5" in output
    assert "epoch 1:" not in output
    run_cli(*command, f"out={tmp_path / 'uninterrupted'}")
    for name in ("predictions.csv", "bundle/member-1.safetensors"):
        assert (output_directory / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
    assert len(read_text_table(output_directory / "history.csv")) == 12
