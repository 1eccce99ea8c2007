import os
import socket

import pandas as pd
import psutil
import pytest

from tests.helpers import QUICK, get_table_overrides, read_text_table, run_cli, start_cli, wait_for_success, wait_until

DDP = ["trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"]


def test_sweep_on_two_processes_scores_each_image_once_and_matches_one_process(sheet, tmp_path):
    # ConvNeXt has no BatchNorm, so that dividing the batch changes nothing.
    command = ["train", *QUICK, *get_table_overrides(sheet), "backbone.name=test_convnext", "recipe=head_then_all"]
    wait_for_success(start_cli(*command, *DDP, "-m", "seed=0,1", f"out={tmp_path / 'sweep'}"))
    assert sorted(job.name for job in (tmp_path / "sweep").iterdir()) == ["seed=0", "seed=1"]
    job = tmp_path / "sweep/seed=1"
    scored, cohort = read_text_table(job / "predictions.csv"), read_text_table(job / "cohort.csv")
    assert sorted(scored["image"][scored["split"] == "test"]) == sorted(cohort["image"][cohort["split"] == "test"])

    run_cli(*command, "seed=1", f"out={tmp_path / 'single'}")
    two, one = (
        pd.read_csv(folder / "history.csv")[["train/loss", "val/loss"]] for folder in (job, tmp_path / "single")
    )
    assert two.to_numpy() == pytest.approx(one.to_numpy(), abs=1e-4)


def test_no_rank_outlives_a_killed_command(sheet, tmp_path):
    long = ["trainer.max_epochs=null", "recipe.stages.finetune.epochs=5000"]
    process = start_cli("train", *QUICK, *get_table_overrides(sheet), *DDP, *long, f"out={tmp_path}")
    wait_until((tmp_path / "history.csv").exists, process)
    ranks = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate(timeout=30)  # the pipe closes when the last process that holds it has gone
    assert len(ranks) >= 2


def test_two_nodes_on_loopback_adapt_and_distil_as_one_process_does(sheet, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    recipe = ["recipe=ovr_adapted", "model=ovr", "model.classes=[amd]", "target.test=true", "trainer.max_epochs=1"]
    recipe += [f"~recipe.stages.rollback_{n}" for n in (2, 3)]
    command = ["train", *QUICK, *get_table_overrides(sheet), "backbone.name=test_convnext", *recipe]
    out = f"out={tmp_path / 'two'}"
    nodes = [start_cli(*command, "trainer.num_nodes=2", out, env=os.environ | place | {"NODE_RANK": n}) for n in "10"]
    follower, leader = map(wait_for_success, nodes)
    assert "Training on 2 cpu devices" in leader
    assert "epoch 1" not in follower

    run_cli(*command, f"out={tmp_path / 'one'}")
    two, one = (pd.read_csv(tmp_path / name / "predictions.csv", index_col="image") for name in ("two", "one"))
    assert two["p_amd"].to_dict() == pytest.approx(one["p_amd"].to_dict(), abs=2e-3)


FAULTY_SCHEDULE = """
import os, time

def fail_on_one_rank(epoch, epochs, rank, warmup):
    if epoch > 0 and int(os.environ.get("LOCAL_RANK", 0)) == rank:
        raise ArithmeticError("the first error")
    time.sleep(600 * (epoch > 0))  # as a rank that blocks in a collective
    return 1.0
"""


def test_failed_rank_ends_the_job_with_its_error_while_the_other_hangs(sheet, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_SCHEDULE)
    schedule = "recipe.stages.finetune.schedule"
    overrides = [f"{schedule}._target_=faulty.fail_on_one_rank", f"+{schedule}.rank=1", f"out={tmp_path / 'run'}"]
    process = start_cli(
        "train", *QUICK, *get_table_overrides(sheet), *DDP, *overrides, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    output = process.communicate(timeout=200)[0]  # the pipe closes when every rank has exited
    assert process.returncode == 1
    assert "ArithmeticError: the first error" in output.rpartition("\nError: ")[2]
