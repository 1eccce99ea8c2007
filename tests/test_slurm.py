"""On the cluster that `make test-slurm` starts."""

import re
import subprocess

import pytest

from tests.helpers import QUICK, get_table_overrides, read_text_table, start_cli, wait_for_success, wait_until

pytestmark = pytest.mark.slurm


def run_slurm_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def list_jobs(states="pending,running"):
    return run_slurm_command("squeue", "--noheader", f"--states={states}", "--format=%i").split()


def count_epochs(out):
    return len(read_text_table(out / "history.csv")) if (out / "history.csv").exists() else 0


def test_study_is_picked_up_after_a_logout_and_nothing_is_submitted_twice(sheet, tmp_path):
    (tmp_path / "mine.yaml").write_text("partition: main\naccount: retina\ntimeout_min: 17\n")
    out, before = tmp_path / "a study", len(list_jobs("all"))
    command = ["reproduce", "study=five_category", "table=5", "scale=smoke", *get_table_overrides(sheet), f"out={out}"]
    command += ["launcher=slurm", f"launcher.file={tmp_path / 'mine.yaml'}"]
    run_slurm_command("scontrol", "update", "partition=main", "state=down")
    first = start_cli(*command)
    wait_until(lambda: len(list(out.glob("jobs/*/slurm/*_submitted.pkl"))) == 3, first)
    first.kill()
    assert run_slurm_command("squeue", "--noheader", "--format=%P %a %l").splitlines() == ["main retina 17:00"] * 3

    second = start_cli(*command)
    while "The jobs go on" not in (line := second.stdout.readline()):
        assert line
    run_slurm_command("scontrol", "update", "partition=main", "state=up")
    wait_for_success(second)
    assert read_text_table(out / "table5.csv")["Accuracy"].astype(float).between(0, 1).all()
    wait_for_success(start_cli(*command))
    assert len(list_jobs("all")) == before + 3


def test_failed_job_stops_no_other_and_says_why(sheet, tmp_path):
    sweep = ["-m", "recipe.stages.finetune.optimizer.lr=0.001,1e30", "hydra/launcher=submitit_slurm"]
    process = start_cli(
        "train", *QUICK, *get_table_overrides(sheet), *sweep, "hydra.launcher.timeout_min=9", f"out={tmp_path}"
    )
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 1
    assert "no longer finite" in output
    assert len(list(tmp_path.glob("*/bundle"))) == 1


def test_refusal_by_slurm_is_passed_on(sheet, tmp_path):
    process = start_cli(
        "train", *QUICK, *get_table_overrides(sheet), "launcher=slurm", "launcher.partition=none", f"out={tmp_path}"
    )
    assert "invalid partition" in process.communicate(timeout=100)[0].lower()
    assert process.returncode == 1


def test_job_of_two_ranks_goes_on_after_it_is_pre_empted_and_after_its_time_is_up(sheet, tmp_path):
    long = ["trainer.max_epochs=null", "recipe.stages.finetune.epochs=80", "launcher=slurm"]
    nodes = int(run_slurm_command("sinfo", "--noheader", "--partition=main", "--format=%D"))
    long += [f"launcher.nodes={nodes}", f"trainer.devices={2 // nodes}", f"launcher.cpus_per_task={2 // nodes}"]
    process = start_cli("train", *QUICK, *get_table_overrides(sheet), *long, f"out={tmp_path}")
    wait_until(lambda: count_epochs(tmp_path) >= 2, process)
    (job,) = list_jobs()
    run_slurm_command("srun", "--partition=urgent", "--ntasks=2", "true")
    reached = count_epochs(tmp_path)
    wait_until(lambda: count_epochs(tmp_path) >= reached + 2, process)
    run_slurm_command("scancel", "--signal=USR2", job)  # what Slurm sends shortly before the limit
    wait_for_success(process)

    assert "Restarts=2" in run_slurm_command("scontrol", "show", "job", job)
    log = (tmp_path / "job.log").read_text()
    assert log.count("Training on 2 cpu devices") == 3
    assert len(re.findall(r"epoch 1:", log)) == 1
    assert read_text_table(tmp_path / "history.csv")["epoch"].tolist() == [str(epoch) for epoch in range(1, 81)]


def test_job_that_runs_out_of_time_is_requeued(sheet, tmp_path):
    endless = ["trainer.max_epochs=null", "recipe.stages.finetune.epochs=100000", "launcher=slurm"]
    limits = ["launcher.timeout_min=1", "launcher.signal_delay_s=10"]
    process = start_cli("train", *QUICK, *get_table_overrides(sheet), *endless, *limits, f"out={tmp_path}")
    wait_until(lambda: count_epochs(tmp_path), process)
    (job,) = list_jobs()
    wait_until(lambda: (tmp_path / "job.log").read_text().count("Training on") == 2, process)
    run_slurm_command("scancel", job)
    assert "cancelled" in process.communicate(timeout=200)[0]
    assert "timed-out" in (tmp_path / "job.log").read_text()
