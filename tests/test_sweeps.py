import psutil
import pytest

from fundus.cli.compose import compose, compose_jobs
from fundus.core.errors import UserError
from fundus.launchers import scheduler
from tests.helpers import (
    QUICK,
    capture_cli_error,
    get_table_overrides,
    read_text_table,
    record_directory_state,
    run_cli,
    start_cli,
    wait_until,
)


def test_killed_sweep_goes_on_and_a_failed_job_stops_no_other(sheet, tmp_path, capsys):
    stage = "recipe.stages.finetune"
    command = [
        "train",
        "-m",
        *QUICK,
        *get_table_overrides(sheet),
        "trainer.max_epochs=null",
        f"{stage}.epochs=12",
        f"out={tmp_path}",
    ]
    command += [f"{stage}.optimizer.lr=0.001,0.002,1e30", "backbone.name=test_resnet"]
    first, second, hopeless = (tmp_path / f"{stage}.optimizer.lr={rate}" for rate in ("0.001", "0.002", "1e+30"))
    process = start_cli(*command)
    wait_until((second / "checkpoints/member-0-stage-0.ckpt").exists, process)
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    assert not [worker for worker in psutil.wait_procs(workers, 10)[1] if worker.status() != psutil.STATUS_ZOMBIE]
    assert not (second / "bundle").exists()

    before = record_directory_state(first)
    assert "1 of 3 jobs failed" in capture_cli_error(*command, "launcher.parallel=2")
    assert "no longer finite" in capsys.readouterr().out
    assert record_directory_state(first) == before
    assert (second / "job.log").read_text().count("epoch 1:") == 1
    assert len(read_text_table(second / "history.csv")) == 12
    assert not (hopeless / "bundle").exists()


def test_job_whose_weights_cannot_be_had_fails_before_any_is_launched(sheet, tmp_path, capsys):
    options = ["backbone.pretrained=true", "seed=0,1", "launcher=slurm"]
    assert "2 of 2 jobs failed" in capture_cli_error(
        "train", "-m", *QUICK, *get_table_overrides(sheet), *options, f"out={tmp_path}"
    )
    assert "Cannot load the pretrained weights" in capsys.readouterr().out


def test_job_goes_through_hydras_submitit_launcher(sheet, run, tmp_path):
    run_cli("train", *QUICK, *get_table_overrides(sheet), "hydra/launcher=submitit_local", f"out={tmp_path}")
    assert read_text_table(tmp_path / "predictions.csv").equals(read_text_table(run / "predictions.csv"))
    assert list(tmp_path.glob("slurm/*_result.pkl"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["2", "5", "6", "7"]),
        (["trainer.devices=2"], ["2,5", "6,7"]),
        (["launcher.parallel=2"], ["2", "5"]),
        (["trainer=ddp"], [None]),
        (["trainer=cpu"], [None]),
    ],
)
def test_each_job_gets_gpus_of_its_own(options, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,6,7")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    slots = scheduler.assign_devices(compose_jobs("train", ["seed=range(5)", *options], True, None))
    assert [slot.get("CUDA_VISIBLE_DEVICES") for slot in slots] == expected


def test_users_file_gives_the_allocation_and_the_job_fills_it(tmp_path):
    (tmp_path / "mine.yaml").write_text("partition: gpu\naccount: lab\ngpus_per_node: 4\nnodes: 2\n")
    config = compose("train", ["launcher=slurm", f"launcher.file={tmp_path}/mine.yaml", "hydra.launcher.account=other"])
    assert (config.launcher.partition, config.launcher.account) == ("gpu", "other")
    assert (config.trainer.accelerator, config.trainer.devices, config.trainer.num_nodes) == ("gpu", 4, 2)
    assert "YAML file" in capture_cli_error("train", "launcher=slurm", f"launcher.file={tmp_path}/none.yaml")


def test_scale_shrinks_all_that_the_user_has_not_set():
    config = compose("train", ["experiment=uwf_proposed", "backbone=vit_base", "scale=laptop", "preprocess.size=160"])
    stage = config.recipe.stages["finetune"]
    assert config.backbone.name.startswith("vit_tiny")
    assert (config.preprocess.size, stage.epochs, stage.optimizer["lr"]) == (160, 3, 1e-4)


def test_job_that_ends_with_other_data_than_it_was_asked_for_has_failed(run, sheet):
    sweep_job = scheduler.SweepJob(
        compose("train", [*QUICK, *get_table_overrides(sheet), f"out={run}"]), "other", 1, print
    )
    with pytest.raises(UserError, match="other data"):
        sweep_job.verify_finished()
