"""Train a recipe's members stage by stage, resuming from whatever the checkpoint directory holds."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger
from numpy.typing import NDArray
from timm.layers import convert_sync_batchnorm
from torch import Tensor

from fundus.cohort.task import Task
from fundus.imaging.cache import PixelCache
from fundus.inference.bundle import Bundle
from fundus.models.network import Network
from fundus.models.pretrained import create_network
from fundus.training.callbacks import RunEpochLogger
from fundus.training.checkpoint import EpochRow, EpochSelection, StageCheckpoint
from fundus.training.data.augment import Augmenter
from fundus.training.data.balance import Balance, compute_balance
from fundus.training.data.datamodule import FundusDataModule
from fundus.training.data.dataset import CachedImageDataset, Examples
from fundus.training.data.samplers import Sampling
from fundus.training.hardware.hardware import Hardware
from fundus.training.methods.hard_examples import find_candidates, select_hardest
from fundus.training.methods.teacher_logits import compute_logits
from fundus.training.objectives import get_objective
from fundus.training.specs.recipe import MemberRecipe
from fundus.training.specs.settings import ComponentSettings
from fundus.training.specs.stage import DistillationSettings, Stage
from fundus.training.stage_builder import StageBuilder
from fundus.training.trainer import run_stage


class TrainedMember(NamedTuple):
    recipe: MemberRecipe
    network: Network
    logit_adjustment: NDArray[np.float32]  # what balancing added to the logits; already subtracted from the head


@dataclass
class RecipeRunner:
    task: Task
    hardware: Hardware
    cache: PixelCache
    checkpoint_directory: Path
    seed: int = 0
    settings: ComponentSettings = field(default_factory=ComponentSettings)
    logger: Logger = field(default_factory=DummyLogger)
    on_epoch: Callable[[list[EpochRow]], None] = lambda history: None  # gets the whole run's history, on rank 0
    unlabeled_digests: NDArray[np.bytes_] = field(default_factory=lambda: np.empty(0, "S32"))
    initial_bundle: Path | None = None
    datamodule_class: type[FundusDataModule] = FundusDataModule
    history: list[EpochRow] = field(default_factory=list)
    trained_members: dict[str, TrainedMember] = field(default_factory=dict)

    def fit_member(self, name: str, member: MemberRecipe, train: Examples, val: Examples) -> None:
        """Add the member to `trained_members`, with the weights that its last stage selected."""
        member_index = len(self.trained_members)
        seeds = np.random.SeedSequence((self.seed, member_index)).generate_state(1 + len(member.stages)).tolist()
        torch.manual_seed(seeds.pop())
        network = self._initialize_network(member, train)
        rolls_back = any(stage.rollback_after is not None for stage in member.stages.values())
        pretrained_weights = copy.deepcopy(network.backbone.state_dict()) if rolls_back else {}
        if member.start:
            network.load_state_dict(self.trained_members[member.start].network.state_dict())

        task = self.task.model_copy(update={"classes": member.classes})
        for stage_index, (stage_name, stage) in enumerate(member.stages.items()):
            builder = StageBuilder(stage, task, self.settings, self.hardware)
            stem = self.checkpoint_directory / f"member-{member_index}-stage-{stage_index}"
            names = {"member": name, "stage": stage_name}
            checkpoint = self._build_checkpoint(stem, builder.get_epoch_selection(val), names)
            balance = self._compute_balance(network, member, stage, train)
            logit_adjustment = torch.tensor(balance.logit_adjustment).float()
            if checkpoint.result_file.exists():
                checkpoint.load_result()
            else:
                if stage.rollback_after is not None:
                    network.restore_pretrained_blocks(pretrained_weights, stage.rollback_after)
                network.head.bias.data += logit_adjustment
                examples = builder.select_training_examples(train, self.unlabeled_digests)
                datamodule = self._build_datamodule(member, stage, balance, examples, val, seeds[stage_index])
                self._fit_stage(builder, network, datamodule, balance, checkpoint)
            network.cpu().load_state_dict(checkpoint.selected_weights)
            network.head.bias.data -= logit_adjustment
            self.history = self._extend_history(checkpoint.history, checkpoint.selection, names)
        network.zero_grad()
        self.trained_members[name] = TrainedMember(member, network, logit_adjustment.numpy())

    def _initialize_network(self, member: MemberRecipe, train: Examples) -> Network:
        backbone, image_size, class_count = member.backbone, member.preprocess.size, len(member.classes)
        stored = None
        if self.initial_bundle and member.init is not None:
            stored = Bundle.load(self.initial_bundle).members[member.init]
            network = Network(stored.architecture, image_size, class_count, backbone.dropout, backbone.noise)
        else:
            network = create_network(backbone, image_size, class_count)
        if self.hardware.synchronizes_batch_norm:
            convert_sync_batchnorm(network)  # torch's own conversion would drop the activations that timm fuses in
        initialize_head(network, self.task, train)
        if stored and self.initial_bundle:
            weights = safetensors.torch.load(stored.read_weights(self.initial_bundle))
            for key, initial in network.head.state_dict(prefix="head.").items():  # a new class keeps its initial row
                rows = dict(zip(member.classes, initial, strict=True))
                rows.update(zip(stored.classes, weights[key], strict=True))
                weights[key] = torch.stack([rows[name] for name in member.classes])
            network.load_state_dict(weights)
        return network

    def _compute_balance(self, network: Network, member: MemberRecipe, stage: Stage, train: Examples) -> Balance:
        objective = get_objective(self.task)
        if not stage.hard:
            return compute_balance(train.targets, objective, stage.balance)
        candidates = find_candidates(train, stage.hard, objective)
        probabilities = objective.compute_probabilities(
            self._compute_logits(member, network, train.digests[candidates])
        )
        hard_indices = candidates[select_hardest(probabilities.numpy(), train.targets[candidates], stage.hard.share)]
        return compute_balance(train.targets, objective, stage.balance, hard_indices, stage.hard.draws)

    def _build_datamodule(
        self, member: MemberRecipe, stage: Stage, balance: Balance, train: Examples, val: Examples, seed: int
    ) -> FundusDataModule:
        hardware, partition = self.hardware, self.cache.get_partition(member.preprocess)
        accumulation_steps = hardware.settings.accumulate_grad_batches
        batch_size = hardware.micro_batch_size * hardware.rank_count * accumulation_steps
        epoch_size = stage.epoch_size if isinstance(stage.epoch_size, int) else None
        sampling = Sampling(epoch_size, balance.sampling_probabilities, pair_domains=stage.adapt is not None)
        if stage.distil:
            epochs = (sampling.sample_epoch(train, batch_size, seed, epoch) for epoch in range(stage.epochs))
            sampled_indices = np.unique(np.concatenate([np.unique(samples[:, 0]) for (samples,) in epochs]))
            logits = self._compute_teacher_logits(member, stage.distil, train, sampled_indices)
            train = replace(train, teacher_logits=(logits + torch.tensor(balance.logit_adjustment).float()).numpy())
        datasets = {
            "train": CachedImageDataset(train, partition, Augmenter(member.augment)),
            "val": CachedImageDataset(val, partition),
        }
        return self.datamodule_class(datasets, batch_size, hardware.worker_count, seed, sampling, accumulation_steps)

    def _compute_teacher_logits(
        self, member: MemberRecipe, distillation: DistillationSettings, train: Examples, indices: NDArray[np.int64]
    ) -> Tensor:
        """The mean over the teachers, in the rows at `indices`."""
        total = torch.zeros(train.targets.shape)
        for teacher, network, _ in map(self.trained_members.__getitem__, distillation.teachers):
            columns = [teacher.classes.index(name) for name in member.classes]
            total[indices] += self._compute_logits(teacher, network, train.digests[indices])[:, columns]
        return total / len(distillation.teachers)

    def _compute_logits(self, member: MemberRecipe, network: Network, digests: NDArray[np.bytes_]) -> Tensor:
        return compute_logits(network, self.cache.get_partition(member.preprocess), digests, self.hardware)

    def _build_checkpoint(self, stem: Path, selection: EpochSelection, names: dict[str, str]) -> StageCheckpoint:
        return StageCheckpoint(
            stem, selection, lambda rows: self.on_epoch(self._extend_history(rows, selection, names))
        )

    def _fit_stage(
        self,
        builder: StageBuilder,
        network: Network,
        datamodule: FundusDataModule,
        balance: Balance,
        checkpoint: StageCheckpoint,
    ) -> None:
        run_stage(
            builder.build_module(network, datamodule, balance, checkpoint.selection),
            datamodule,
            self.hardware,
            callbacks=[RunEpochLogger(len(self.history)), *builder.build_callbacks(datamodule, checkpoint.selection)],
            checkpoint=checkpoint,
            logger=self.logger,
            epoch_count=builder.stage.epochs,
        )

    def _extend_history(self, rows: list[EpochRow], selection: EpochSelection, names: dict[str, str]) -> list[EpochRow]:
        selected_epoch = selection.select_epoch(rows)
        return self.history + [
            names | {"epoch": epoch + 1, "best": epoch == selected_epoch} | row for epoch, row in enumerate(rows)
        ]


def initialize_head(network: Network, task: Task, train: Examples) -> None:
    """Have the network start by predicting each class's frequency."""
    network.head.weight.data.zero_()
    network.head.bias.data = torch.tensor(compute_balance(train.targets, get_objective(task)).prior_logits).float()
