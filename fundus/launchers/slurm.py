"""Run jobs on Slurm, through Hydra's submitit launcher."""

import getpass
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import hydra
import submitit
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.types import HydraContext
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import LocalLauncher, SlurmLauncher
from omegaconf import OmegaConf
from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

from fundus.config.commands import TrainConfig
from fundus.config.launcher import SubmititSettings
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint, write_atomic
from fundus.launchers.worker import Work, run_with_log
from fundus.training.specs.settings import TrainerSettings

# The run's folder holds everything, so Hydra itself writes nothing.
_NO_OUTPUT = ["hydra.sweep.dir=.", "hydra.sweep.subdir=.", "hydra.output_subdir=null", "hydra/job_logging=none"]
_CORES_PER_GPU = 8
_DEFAULTS = {"timeout_min": 240, "max_num_timeout": 20, "stderr_to_stdout": True}


class Queue(SlurmInfoWatcher):
    """Follows jobs by `squeue`. submitit's own `sacct` needs accounting, without which it waits for ever."""

    def __init__(self) -> None:
        super().__init__()
        self._lock, self._started = threading.Lock(), time.monotonic()
        self._names, self._asked = self._ask(), time.monotonic()

    def register_job(self, job_id: str) -> None:
        with self._lock:
            self._names.setdefault(job_id, "")  # queued, until a later answer says otherwise

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        return job_id not in self.names()

    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        return {}

    def names(self) -> dict[str, str]:
        """Of the user's jobs that wait or run, by id. All threads share one question, asked ever more rarely."""
        with self._lock:
            if time.monotonic() - self._asked > min(60, 2 + (time.monotonic() - self._started) / 20):
                with suppress(UserError):  # a busy controller has not ended any job
                    self._names = self._ask()
                self._asked = time.monotonic()
            return dict(self._names)

    @staticmethod
    def _ask() -> dict[str, str]:
        command = ["squeue", "--noheader", "--all", "--user", getpass.getuser(), "--format", "%i %j"]
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if answer.returncode:
            raise UserError(f"Slurm does not answer: {answer.stderr.strip()}")
        return {job: name for job, _, name in (line.partition(" ") for line in answer.stdout.splitlines())}


class Cluster:
    def __init__(self, settings: SubmititSettings) -> None:
        self._slurm, self._requests_gpus = settings.kind == "slurm", settings.gpu_count > 0
        if self._slurm and not shutil.which("sbatch"):
            raise UserError("launcher=slurm finds no sbatch. Run this on the cluster's login node.")
        choice = f"hydra/launcher={'submitit_slurm' if self._slurm else 'submitit_local'}"
        with hydra.initialize(version_base="1.3"):
            self._config = hydra.compose(overrides=[choice, *_NO_OUTPUT], return_hydra_config=True)
            self._context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks())
        known: Any = OmegaConf.to_container(self._config.hydra.launcher)
        del known["_target_"], known["name"], known["submitit_folder"], known["tasks_per_node"]
        given = settings.model_dump(exclude={"kind"}, exclude_none=True)
        if strange := given.keys() - known.keys():
            raise UserError(
                f"The launcher has no key {format_truncated_list(sorted(strange))}. "
                f"It has {format_truncated_list(sorted(known), 30)}."
            )
        self._options = known | {key: value for key, value in _DEFAULTS.items() if key in known} | given
        if self._slurm:
            self._options["setup"] = [*(self._options["setup"] or []), "export SLURM_KILL_BAD_EXIT=1"]
            self._queue = SlurmJob.watcher = Queue()

    def run(self, work: Work, config: TrainConfig, log: Path) -> None:
        """Submit it, unless an earlier command has, and wait for its end."""
        name, folder = f"fundus-{compute_fingerprint(str(config.out.resolve()))}", config.out / "slurm"
        reason = folder / "failure.txt"
        if self._slurm and name in self._queue.names().values():
            while name in self._queue.names().values():
                time.sleep(1)
            if reason.exists():
                raise UserError(reason.read_text("utf-8"))
            return
        folder.mkdir(0o700, parents=True, exist_ok=True)
        reason.unlink(missing_ok=True)
        launcher = (SlurmLauncher if self._slurm else LocalLauncher)(
            **self._options | self._get_resources(config.trainer),
            name=name,
            submitit_folder=str(_get_literal_path(folder)),
            tasks_per_node=1,
        )
        task = partial(_on_node, work, log, reason, list(sys.path))
        launcher.setup(hydra_context=self._context, task_function=task, config=self._config)
        try:
            _ = launcher.launch([[]], 0)[0].return_value
        except submitit.core.utils.UncompletedJobError as error:
            refused = isinstance(error, submitit.core.utils.FailedJobError)
            unknown = str(error).strip() if refused else f"It was cancelled or killed; Slurm's log is in {folder}."
            raise UserError(reason.read_text("utf-8") if reason.exists() else unknown) from None

    def _get_resources(self, trainer: TrainerSettings) -> dict[str, Any]:
        """One Slurm task per node, which starts a rank for each of its devices."""
        options, on_gpu = self._options, trainer.accelerator == "gpu"
        device_count = 1 if trainer.devices == "auto" else trainer.devices
        resources = {"nodes": trainer.num_nodes}
        if on_gpu and not self._requests_gpus:
            resources["gpus_per_node"] = device_count
        if not (options["cpus_per_task"] or options.get("cpus_per_gpu")):
            resources["cpus_per_task"] = device_count * (_CORES_PER_GPU if on_gpu else 1)
        return resources


def _get_literal_path(directory: Path) -> Path:
    """A path to `directory` without `%`, which submitit and sbatch both expand: a symbolic link if need be."""
    if "%" not in str(directory):
        return directory
    ancestor = next(parent for parent in directory.parents if "%" not in str(parent))
    link = ancestor / f".fundus-slurm-{compute_fingerprint(str(directory))}"
    with suppress(FileExistsError):
        link.symlink_to(directory, target_is_directory=True)
    return link


def _on_node(work: Work, log: Path, reason: Path, import_path: list[str], _: object) -> None:
    """A failure ends the process with no result, which a requeued job would otherwise be taken to have."""
    sys.path += import_path  # for the user's own `_target_` modules
    job, stopped = submitit.JobEnvironment(), threading.Event()
    port = 20000 + zlib.crc32(job.job_id.encode()) % 10000
    os.environ |= {"NODE_RANK": str(job.node), "MASTER_ADDR": job.hostnames[0], "MASTER_PORT": str(port)}
    os.environ["HF_HUB_OFFLINE"] = "1"
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    if failure := run_with_log(work, log):
        # Pre-emption starts with SIGTERM. Stay for the signal that requeues, or for the first node to do it.
        time.sleep(600 if stopped.is_set() else 10 * (job.num_nodes > 1))
        write_atomic(reason, failure)
        sys.exit(1)
