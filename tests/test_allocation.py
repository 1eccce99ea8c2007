"""What a job requests from Slurm, with no cluster."""

import shlex

import pytest
from submitit.slurm.slurm import SlurmExecutor

from fundus.cli.compose import compose
from fundus.core.errors import UserError
from fundus.launchers import slurm


class SubmissionCaptured(Exception):
    pass


@pytest.fixture
def get_sbatch_options(tmp_path, monkeypatch):
    """The `#SBATCH` options of the script that submitit would submit."""

    def capture_script(executor, command):
        raise SubmissionCaptured(executor._make_submission_file_text(command, "uid"))

    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(slurm.Queue, "_ask", staticmethod(dict))
    monkeypatch.setattr(slurm.SlurmJob, "watcher", slurm.SlurmJob.watcher)
    monkeypatch.setattr(SlurmExecutor, "_submit_command", capture_script)

    def get_options(*overrides, out=tmp_path / "run"):
        config = compose("train", ["launcher=slurm", *overrides, f"out={out}"])
        with pytest.raises(SubmissionCaptured) as captured:
            slurm.Cluster(config.launcher).run(print, config, out / "job.log")
        lines = [line for line in str(captured.value).splitlines() if line.startswith("#SBATCH")]
        return dict(shlex.split(line)[1].removeprefix("--").partition("=")[::2] for line in lines)

    return get_options


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["trainer=ddp", "trainer.devices=4"], ("4", None, "32")),
        (["trainer=gpu"], ("1", None, "8")),
        (["launcher.gpus_per_node=2"], ("2", None, "16")),
        (["trainer=ddp", "+launcher.gres=gpu:a100:2"], (None, "gpu:a100:2", "16")),
        (["trainer=gpu", "+launcher.gres=gpu:2"], (None, "gpu:2", "16")),
        (["trainer=gpu", "+launcher.gres=gpu:a100"], (None, "gpu:a100", "8")),
        (["trainer=gpu", "+launcher.gres=tmp:10G"], ("1", "tmp:10G", "8")),
        (["trainer=gpu", "+launcher.cpus_per_task=3"], ("1", None, "3")),
        (["trainer=cpu", "trainer.devices=2"], (None, None, "2")),
    ],
)
def test_job_requests_the_gpus_and_cores_that_the_trainer_needs(overrides, expected, get_sbatch_options):
    options = get_sbatch_options(*overrides)
    assert (options.get("gpus-per-node"), options.get("gres"), options.get("cpus-per-task")) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["trainer=ddp"], "how many GPUs"),
        (["trainer.devices=4", "launcher.gpus_per_node=2"], "contradicts"),
        (["trainer.devices=4", "+launcher.gres=gpu:2"], "contradicts"),
        (["trainer=cpu", "launcher.gpus_per_node=2"], "contradicts"),
        (["trainer.num_nodes=3", "launcher.nodes=2"], "contradicts"),
        (["launcher.gpus_per_node=2", "+launcher.gres=gpu:4"], "differ"),
        (["launcher.gpus_per_node=3"], "batch_size=16"),
        (["launcher.gpus_per_node=4", "launcher.nodes=4"], "batch_size=16"),
    ],
)
def test_contradiction_is_rejected_before_the_job_is_queued(overrides, message):
    with pytest.raises(UserError, match=message):
        compose("train", ["launcher=slurm", *overrides])


def test_percent_sign_in_out_leaves_slurm_logs_in_the_run_directory(tmp_path, get_sbatch_options):
    out = tmp_path / "10%jobs" / "run"
    log_directory = get_sbatch_options(out=out)["output"].rpartition("/")[0]
    assert "%" not in log_directory
    assert (out / "slurm").samefile(log_directory)
