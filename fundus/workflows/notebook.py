"""Train with your own `lightning.Trainer`, between the steps that `fundus train` takes before and after fitting."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fundus.cohort.task import Task
from fundus.config.commands import TrainConfig
from fundus.core.console import open_log
from fundus.core.errors import UserError
from fundus.imaging.cache import PixelCache
from fundus.models.network import Network
from fundus.models.pretrained import create_network
from fundus.runs.run_directory import RunDirectory
from fundus.runs.stored_split import restore_stored_defaults
from fundus.training.data.augment import Augmenter
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import CachedImageDataset
from fundus.training.runner import TrainedMember, initialize_head
from fundus.training.specs.recipe import MemberRecipe
from fundus.workflows.train.audit_cohort import audit_cohort
from fundus.workflows.train.export_bundle import export_bundle, score_splits
from fundus.workflows.train.fit_recipe import build_examples, get_datamodule_class
from fundus.workflows.train.job import TrainingJob
from fundus.workflows.train.plan_run import plan_run
from fundus.workflows.train.prepare_job import prepare_job
from fundus.workflows.train.read_cohort import read_cohort


@dataclass(frozen=True)
class PreparedRun:
    """A cohort that is validated, audited, split by patient and cached, with the config's one network."""

    job: TrainingJob
    member: MemberRecipe

    @property
    def task(self) -> Task:
        return self.job.targets.task

    def build_datamodule(self, num_workers: int = 0) -> FundusDataModule:
        config, partition = self.job.config, self.job.images.cache.get_partition(self.member.preprocess)
        augmenters = {"train": Augmenter(self.member.augment), "val": None, "test": None}
        datasets = {
            split: CachedImageDataset(build_examples(self.job, self.member, split), partition, augmenter)
            for split, augmenter in augmenters.items()
        }
        return get_datamodule_class(self.job)(datasets, config.datamodule.batch_size, num_workers, config.seed)

    def build_network(self) -> Network:
        """The config's backbone with every layer trainable, and a head that predicts each class's frequency."""
        torch.manual_seed(self.job.config.seed)
        network = create_network(self.member.backbone, self.member.preprocess.size, len(self.task.classes))
        initialize_head(network, self.task, build_examples(self.job, self.member, "train"))
        return network

    def export_bundle(self, network: Network) -> Path:
        """Finish the run with the network's present weights: write `out/bundle`, the predictions and the report."""
        config = self.job.config
        with RunDirectory("train", config).lock_for_writing() as run:
            _require_no_results(run)
            member = TrainedMember(self.member, network, np.zeros(len(self.task.classes), np.float32))
            provenance = {
                "own_trainer": True,
                "settings": config.dump_shareable_settings() | {"recipe": "the user's own Trainer"},
            }
            score_splits(self.job, export_bundle(self.job, {"main": member}, provenance))
            run.mark_finished()
        return config.out / "bundle"


def prepare_run(config: TrainConfig) -> PreparedRun:
    """Run the steps before fitting. The stages and the trainer, logger, loss and callback settings are ignored."""
    config = restore_stored_defaults(config)
    plan, cache = plan_run(config, read_cohort(config)), PixelCache()
    if config.init or len(plan.members) != 1:
        raise UserError("prepare_run builds one new network. Drop init=, or choose a recipe with one member.")
    with RunDirectory("train", config).lock_for_writing() as run:
        _require_no_results(run)
        with open_log(run.path):
            job = prepare_job(config, audit_cohort(config, plan, cache), cache, run)
    assert job
    return PreparedRun(job, *job.members.values())


def _require_no_results(run: RunDirectory) -> None:
    if run.has_results:
        raise UserError(f"{run.path} already holds a trained model. Give another out=.")
