"""Read the label table and validate its labels."""

from dataclasses import dataclass, field

from fundus.cohort.cohort import Cohort
from fundus.cohort.sources.source import CohortSource
from fundus.config.commands import TrainConfig
from fundus.workflows.steps.cohort_preparation import validate_labels
from fundus.workflows.steps.initial_model import InitialModel


@dataclass(frozen=True)
class SourceCohort:
    cohort: Cohort  # every row of the source, not yet split
    initial_model: InitialModel | None  # the `init` bundle


@dataclass
class CohortReader:
    """Reads each source once, so that the jobs of a sweep share it."""

    _cohorts: dict[str, Cohort] = field(default_factory=dict)

    def read_source(self, source: CohortSource) -> Cohort:
        key = source.model_dump_json(exclude={"fold", "batch_size", "num_workers"})
        if key not in self._cohorts:
            self._cohorts[key] = source.read()
        return self._cohorts[key]


def read_cohort(config: TrainConfig, reader: CohortReader | None = None) -> SourceCohort:
    initial_model = InitialModel.from_config(config)
    rules = initial_model.bundle.provenance.get("rules", {}) if initial_model else {}
    cohort = (reader or CohortReader()).read_source(config.datamodule.apply_model_rules(rules))
    validate_labels(cohort, config.model.task, config)
    return SourceCohort(cohort, initial_model)
