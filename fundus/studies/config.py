"""The resolved config of `fundus reproduce`."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, SkipValidation, field_validator

from fundus.cohort.sources.phantom_source import PhantomSource
from fundus.cohort.sources.public_source import PublicDatasetSource
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.sources.table_source import TableSource
from fundus.config.base import RunConfig
from fundus.config.commands import DatamoduleSettings, TrainConfig
from fundus.core.spec import Spec
from fundus.stats.settings import ColumnNames as Names
from fundus.studies.cell_query import CellQuery, RunKey
from fundus.studies.study import Study


class ReproduceSettings(Spec):
    """The config keys of `fundus reproduce` itself. Every other key is passed to each job."""

    table: Names
    seeds: tuple[NonNegativeInt, ...] = Field(min_length=1)
    random_start: Names
    name: str | None
    external_name: str | None
    photographs: Literal["ordinary", "ultra_wide"]
    external: DatamoduleSettings | None

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seeds(cls, seeds: Any) -> Any:
        if isinstance(seeds, int):
            return range(seeds)
        return list(dict.fromkeys(seeds)) if isinstance(seeds, list) else seeds

    @field_validator("external", mode="before")
    @classmethod
    def _drop_external_without_path(cls, external: dict[str, Any]) -> dict[str, Any] | None:
        return external if external.get("path", True) else None


@dataclass(frozen=True)
class RunConfigs:
    jobs: tuple[TrainConfig, ...]  # one per seed
    paper: TrainConfig  # the same run with the paper's settings


class ReproduceConfig(RunConfig):
    scale: str
    study: Study
    settings: ReproduceSettings
    runs: SkipValidation[dict[RunKey, RunConfigs]] = Field(exclude=True)

    def dump_experiment_settings(self) -> dict[str, Any]:
        """Return the identity of the study.

        Each job validates its own directory, so tables, seeds and a second cohort can be added later.
        """
        return {"study": self.study.name, "scale": self.scale}

    def list_run_queries(self, run: RunKey) -> list[CellQuery]:
        """Return the queries that use the jobs of `run`.

        Two runs can resolve to the same jobs, for example when `random_start` applies to both.
        """
        job_directory = self.runs[run].jobs[0].out
        return [query for query in self.study.list_queries() if self.runs[query.run].jobs[0].out == job_directory]

    def get_cohort_name(self, source: CohortSource, is_external: bool) -> str:
        """Return the configured name of a cohort, or a public dataset's name.

        File names are not used, because they can identify a patient or a site.
        """
        configured_name = self.settings.external_name if is_external else self.settings.name
        if is_synthetic_source(source):
            return f"{configured_name} (drawn phantoms)" if configured_name else "drawn phantoms"
        if isinstance(source, PublicDatasetSource):
            return configured_name or source.name
        return configured_name or ("the second cohort" if is_external else "the first cohort")


def is_synthetic_source(source: CohortSource) -> bool:
    return isinstance(source, PhantomSource) or (isinstance(source, TableSource) and source.path.name == "phantoms.csv")
