"""Run a sweep's jobs side by side, and say how far they are."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fundus.config.commands import TrainConfig
from fundus.config.launcher import LocalLauncherSettings
from fundus.core.console import print_message
from fundus.core.errors import UserError
from fundus.core.parallel import count_available_cores
from fundus.launchers.worker import Work, Worker
from fundus.runs.run_directory import RunDirectory
from fundus.training.specs.recipe import MemberRecipe

_SECONDS_BETWEEN_REPORTS = 60
_MOST_ON_A_CPU = 4  # each takes a few gigabytes


@dataclass(frozen=True)
class SweepJob:
    config: TrainConfig
    data: str  # the fingerprint of the data that it is to train on
    epochs: int  # with scoring as one more
    work: Work  # training, and whatever follows it

    @classmethod
    def from_members(cls, config: TrainConfig, data: str, members: dict[str, MemberRecipe], work: Work) -> "SweepJob":
        return cls(config, data, 1 + sum(stage.epochs for m in members.values() for stage in m.stages.values()), work)

    @property
    def log(self) -> Path:
        return self.config.out / "job.log"

    def count_finished_epochs(self) -> int:
        history = self.config.out / "history.csv"
        return history.read_bytes().count(b"\n") - 1 if history.exists() else 0

    def verify_finished(self) -> None:
        """A job that an earlier command queued may have had other settings or data."""
        run = RunDirectory("train", self.config).load_state()
        if int(os.environ.get("NODE_RANK", 0)):  # the first node may still be scoring
            return
        if not run.is_finished:
            raise UserError("It ended before it had finished.")
        if run.state["data"] != self.data:
            raise UserError(f"{run.path} holds a run on other data. Give another out=.")


Runner = Callable[[SweepJob], None]


def launch_jobs(sweep_jobs: Sequence[SweepJob]) -> dict[str, str]:
    """Why each job that failed did so, by its name."""
    if not sweep_jobs:
        return {}
    waiting = deque(sorted(sweep_jobs, key=lambda sweep_job: -sweep_job.epochs))
    ended: queue.SimpleQueue[tuple[SweepJob, str]] = queue.SimpleQueue()
    with _runners(sweep_jobs) as runners:
        for run in runners:
            threading.Thread(target=_work_through, args=(waiting, run, ended), daemon=True).start()
        try:
            return _follow(sweep_jobs, ended)
        finally:  # after an interrupt, nothing more starts
            waiting.clear()


@contextmanager
def _runners(sweep_jobs: Sequence[SweepJob]) -> Iterator[list[Runner]]:
    config = sweep_jobs[0].config
    if not isinstance(config.launcher, LocalLauncherSettings):
        from fundus.launchers.slurm import Cluster

        cluster = Cluster(config.launcher)
        print_message("The jobs go on if you leave. The same command picks them up.")
        yield [lambda sweep_job: cluster.run(sweep_job.work, sweep_job.config, sweep_job.log)] * len(sweep_jobs)
        return
    workers = [
        Worker(env | {"HF_HUB_OFFLINE": "1"}) for env in assign_devices([sweep_job.config for sweep_job in sweep_jobs])
    ]

    def runner(worker: Worker) -> Runner:
        return lambda sweep_job: worker.run(sweep_job.work, sweep_job.log)

    print_message(f"Running {len(workers)} at a time. Each job's output is in its job.log.")
    try:
        yield [runner(worker) for worker in workers]
    finally:
        for worker in workers:
            worker.close()


def assign_devices(configs: Sequence[TrainConfig]) -> list[dict[str, str]]:
    """The environment of each job that runs at once: its own GPUs, and its share of the cores."""
    first = configs[0]
    assert isinstance(first.launcher, LocalLauncherSettings)
    gpus = [] if all(config.trainer.accelerator == "cpu" for config in configs) else _gpus()
    each = max(len(gpus) or 1 if c.trainer.devices == "auto" else c.trainer.devices for c in configs)
    groups = [",".join(gpus[start : start + each]) for start in range(0, len(gpus) - each + 1, each)]
    small = all(config.scale != "paper" for config in configs)  # otherwise one job can fill the cores and the memory
    count = len(groups) or (min(count_available_cores() // each, _MOST_ON_A_CPU) if small else 1)
    count = min(count if first.launcher.parallel == "auto" else first.launcher.parallel, len(configs))
    if count <= 1 or any(config.trainer.num_nodes > 1 for config in configs):
        return [{}]
    threads = {
        "OMP_NUM_THREADS": str(max(1, count_available_cores() // (count * each))),
        "FUNDUS_CORES": str(max(1, count_available_cores() // count)),
    }
    return [threads | ({"CUDA_VISIBLE_DEVICES": groups[i % len(groups)]} if groups else {}) for i in range(count)]


def _gpus() -> list[str]:
    import torch

    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else list(map(str, range(count)))


def _work_through(waiting: deque[SweepJob], run: Runner, ended: queue.SimpleQueue[tuple[SweepJob, str]]) -> None:
    while True:
        try:
            sweep_job = waiting.popleft()
        except IndexError:
            return
        try:
            run(sweep_job)
            sweep_job.verify_finished()
            ended.put((sweep_job, ""))
        except Exception as error:  # whatever it was, the other jobs go on
            ended.put((sweep_job, str(error) or type(error).__name__))


def _follow(sweep_jobs: Sequence[SweepJob], ended: queue.SimpleQueue[tuple[SweepJob, str]]) -> dict[str, str]:
    outcomes: dict[str, str] = {}

    def share() -> float:
        done = sum(e.epochs if e.config.out.name in outcomes else e.count_finished_epochs() for e in sweep_jobs)
        return done / sum(sweep_job.epochs for sweep_job in sweep_jobs)

    started, at_first = time.monotonic(), share()
    while len(outcomes) < len(sweep_jobs):
        try:
            sweep_job, failure = ended.get(timeout=_SECONDS_BETWEEN_REPORTS)
            outcomes[sweep_job.config.out.name] = failure
            print_message(
                f"Failed: {sweep_job.config.out.name}: {failure}\nSee {sweep_job.log}"
                if failure
                else f"Done: {sweep_job.config.out.name}"
            )
        except queue.Empty:
            pass
        done, minutes = share(), (time.monotonic() - started) / 60
        left = f"; about {_duration(minutes * (1 - done) / (done - at_first))} left" if at_first < done < 1 else ""
        print_message(
            f"[{done:4.0%}] {len(outcomes)} of {len(sweep_jobs)} jobs have ended after {_duration(minutes)}{left}."
        )
    return {name: failure for name, failure in outcomes.items() if failure}


def _duration(minutes: float) -> str:
    return (
        f"{60 * minutes:.0f} s" if minutes < 1.5 else f"{minutes:.0f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
    )
