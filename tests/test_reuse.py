"""A stored result is reused only for the same inputs, and only while all its files exist."""

import errno
import json
import os
import platform
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from fundus.app.database import Database
from fundus.app.image_repository import ImageRepository
from fundus.core.files import compute_fingerprint
from fundus.imaging import digests
from fundus.imaging.formats import reading
from fundus.inference.bundle import Bundle
from tests.helpers import (
    SMOKE,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_cli,
)

BUNDLE = Path(__file__).with_name("formats") / "1/run/bundle"  # its output depends on every pixel


@pytest.fixture
def images(sheet, tmp_path):
    """Three images of equal file size and modification time."""
    (directory := tmp_path / "images").mkdir()
    for name, source in zip("abc", sorted(sheet.parent.glob("*.png")), strict=False):
        (directory / f"{name}.png").write_bytes(source.read_bytes().ljust(100_000, b"\0"))
        os.utime(directory / f"{name}.png", (1e9, 1e9))
    return directory


@pytest.fixture
def predict_command(images, tmp_path):
    return ["predict", f"bundle={BUNDLE}", f"images={images}", f"out={tmp_path / 'out'}"]


def replace_content(images):
    """Keep the name, size, modification time and inode."""
    shutil.copy2(images / "c.png", images / "a.png")


def remove_digests(output_directory, images, finished):
    """Rewrite a run of `predict` as the first release stored it."""
    read_text_table(output_directory / "predictions.csv").drop(columns="sha256").to_csv(
        output_directory / "predictions.csv", index=False
    )
    state = json.loads((output_directory / "run.json").read_text())
    metadata = {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in images.iterdir()}
    state = {key: state[key] for key in ("command", "id", "experiment")} | {"format": 1}
    state |= {"data": compute_fingerprint([Bundle.load(BUNDLE).identity, metadata]), "finished": finished}
    (output_directory / "run.json").write_text(json.dumps(state))


@pytest.mark.parametrize("has_digests", [True, False])
def test_predict_reuses_rows_only_for_the_same_content(predict_command, images, tmp_path, capsys, has_digests):
    run_cli(*predict_command)
    if has_digests:
        os.utime(images / "b.png")
    else:
        remove_digests(tmp_path / "out", images, finished=True)
    before = record_directory_state(tmp_path / "out")
    run_cli(*predict_command)
    assert "Nothing was changed" in capsys.readouterr().out
    replace_content(images)
    assert ": a.png. Give another out=" in capture_cli_error(*predict_command)
    assert record_directory_state(tmp_path / "out") == before


def test_predict_screens_interrupted_rows_with_no_digest_again(predict_command, images, tmp_path):
    run_cli(*predict_command)
    remove_digests(tmp_path / "out", images, finished=False)
    replace_content(images)
    run_cli(*predict_command)
    first, second, third = read_text_table(tmp_path / "out/predictions.csv")["p_dr"]
    assert first == third != second


def test_predict_retries_a_file_that_lacked_read_permission(predict_command, tmp_path, monkeypatch):
    def deny_one_file(path, mode):
        if path.name == "b.png":
            raise PermissionError(errno.EACCES, "Permission denied")
        return open(path, mode)

    with monkeypatch.context() as patch:
        patch.setattr(reading, "open", deny_one_file, raising=False)
        run_cli(*predict_command)
    before = read_text_table(tmp_path / "out/predictions.csv")
    assert "Permission denied" in before["reason"][1]
    run_cli(*predict_command)
    after = read_text_table(tmp_path / "out/predictions.csv")
    assert 0 < float(after["p_dr"][1]) < 1
    assert after.drop(1).equals(before.drop(1))


def test_predict_refuses_a_truncated_output_and_restores_a_deleted_one(predict_command, tmp_path):
    run_cli(*predict_command)
    content = (path := tmp_path / "out/predictions.csv").read_bytes()
    path.write_bytes(b"".join(content.splitlines(keepends=True)[:-1]))
    assert "2 of 3 rows" in capture_cli_error(*predict_command)
    path.unlink()
    run_cli(*predict_command)
    assert path.read_bytes() == content


def test_explain_reruns_for_replaced_image(images, tmp_path):
    command = ["explain", f"bundle={BUNDLE}", f"images={images / 'a.png'}", "methods=[gradcam]", "classes=[dr]"]
    run_cli(*command, f"out={tmp_path / 'out'}")
    replace_content(images)
    run_cli(*command, f"out={tmp_path / 'out'}")
    current, earlier = (
        read_text_table(tmp_path / name / "explanations.csv")["p"][0] for name in ("out", "out/superseded/1")
    )
    assert current != earlier


def test_serve_assigns_new_id_to_replaced_image(images, tmp_path):
    def read_item_ids():
        time.sleep(0.03)  # a file that has just changed has no stamp
        image_repository = ImageRepository(database, images, ["a.png", "b.png"], tmp_path / "uploads")
        for item in image_repository.available_images.values():
            image_repository.read_content(item)
        return {item.name: item.id for item in image_repository.available_images.values()}

    database = Database(tmp_path / "gradings.sqlite")
    assert read_item_ids() == {"a.png": 1, "b.png": 2}
    replace_content(images)
    assert read_item_ids() == {"a.png": 3, "b.png": 2}


@pytest.mark.parametrize(
    ("system", "change_time_ns", "is_trusted"),
    [("Linux", 10**18 + 123, True), ("Linux", 10**18, False), ("Windows", 10**18 + 123, False)],
)
def test_metadata_is_trusted_only_with_a_real_change_time(monkeypatch, system, change_time_ns, is_trusted):
    monkeypatch.setattr(platform, "system", lambda: system)
    status = SimpleNamespace(st_size=1, st_ino=1, st_mtime_ns=10**18, st_ctime_ns=change_time_ns, st_ctime=1e9)
    assert bool(digests.read_change_stamp(SimpleNamespace(stat=lambda: status))) == is_trusted


def test_train_names_a_deleted_output_and_changes_nothing(run, sheet, tmp_path, capsys):
    output_directory = shutil.copytree(run, tmp_path / "run")
    command = ["train", *SMOKE, *get_table_overrides(sheet), f"out={output_directory}"]
    shutil.rmtree(output_directory / "checkpoints")
    (output_directory / "errors.html").unlink()
    run_cli(*command, "gallery=0")
    assert "Nothing was changed" in capsys.readouterr().out
    (output_directory / "tables/flow.csv").unlink()
    before = record_directory_state(output_directory)
    assert "errors.html, tables/flow.csv" in capture_cli_error(*command)
    assert record_directory_state(output_directory) == before


def test_report_reruns_after_cohort_correction(tmp_path):
    run_directory, output_directory = shutil.copytree(BUNDLE.parent, tmp_path / "run"), tmp_path / "out"
    command = ["report", f"predictions={run_directory}/predictions.csv", "resamples=100", f"out={output_directory}"]
    run_cli(*command)
    read_text_table(run_directory / "cohort.csv").assign(site="corrected").to_csv(
        run_directory / "cohort.csv", index=False
    )
    run_cli(*command)
    assert "site: corrected" in (output_directory / "report.html").read_text()
    assert "site: corrected" not in (output_directory / "superseded/1/report.html").read_text()


def test_comparison_reruns_for_added_run_and_deleted_output(tmp_path):
    shutil.copytree(BUNDLE.parent, tmp_path / "runs/first")
    command = ["report", f"runs={tmp_path / 'runs'}", "resamples=100", f"out={tmp_path / 'out'}"]
    run_cli(*command)
    shutil.copytree(BUNDLE.parent, tmp_path / "runs/second")
    run_cli(*command)
    assert "repeat of another run: second" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/tables/ranking.csv").unlink()
    run_cli(*command)
    assert len(read_text_table(tmp_path / "out/tables/ranking.csv")) == 1


def test_export_restores_deleted_weights(tmp_path):
    run_cli("export", f"bundle={BUNDLE}", f"out={tmp_path}")
    (tmp_path / "member-0.safetensors").unlink()
    run_cli("export", f"bundle={BUNDLE}", f"out={tmp_path}")
    assert (tmp_path / "member-0.safetensors").read_bytes() == (BUNDLE / "member-0.safetensors").read_bytes()
