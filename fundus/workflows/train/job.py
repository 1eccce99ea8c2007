"""The validated inputs of a training run."""

import os
from dataclasses import dataclass

from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import Cohort
from fundus.cohort.targets import TargetEncoder
from fundus.config.commands import TrainConfig
from fundus.core.errors import UserError
from fundus.training.specs.recipe import MemberRecipe
from fundus.workflows.steps.initial_model import InitialModel


@dataclass(frozen=True)
class TrainingJob:
    config: TrainConfig
    id: str
    images: CachedCohort
    targets: TargetEncoder
    members: dict[str, MemberRecipe]
    target_digests: list[str]  # the digests of the unlabeled images
    node_rank: int
    initial_model: InitialModel | None

    @property
    def cohort(self) -> Cohort:
        return self.images.cohort


def get_node_rank(config: TrainConfig) -> int:
    """Return the rank of this node. Node 0 locks and writes the run directory."""
    node_count = config.trainer.num_nodes
    if node_count == 1:
        return 0
    if (
        os.environ.get("NODE_RANK", "") not in map(str, range(node_count))
        or {"MASTER_ADDR", "MASTER_PORT"} - os.environ.keys()
    ):
        raise UserError(
            f"trainer.num_nodes={node_count} needs launcher=slurm, or the same command on each node with NODE_RANK "
            f"(0 to {node_count - 1}), MASTER_ADDR and MASTER_PORT set."
        )
    return int(os.environ["NODE_RANK"])
