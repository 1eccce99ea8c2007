"""`datamodule._target_`: a label table that the user's own code supplies."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
from hydra.utils import get_object
from pydantic import ConfigDict, model_validator

from fundus.cohort.cohort import Cohort
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.sources.table_source import TableColumns, TableSource
from fundus.core.errors import UserError

_REQUIRED_COLUMNS = ("image", "patient", "label")


class CustomSource(CohortSource):
    """`_target_` is a function that returns a DataFrame, or a class with such a static `read_table`.

    It receives every extra key as an argument. Its rows are then validated like those of a file.
    """

    model_config = ConfigDict(extra="allow")

    kind: Literal["custom"]

    @model_validator(mode="after")
    def _require_target(self) -> Self:
        if not isinstance((self.model_extra or {}).get("_target_"), str):
            raise ValueError("needs a _target_: the import path of your function or class")
        return self

    @property
    def target(self) -> str:
        return (self.model_extra or {})["_target_"]

    def read(self) -> Cohort:
        settings: dict[str, Any] = {name: getattr(self, name) for name in CohortSource.model_fields}
        settings |= {"kind": "table", "images": Path.cwd(), "encoding": "utf-8", "findings": None}
        settings |= {
            "patient_pattern": None,
            "columns": TableColumns(**{name: name for name in TableColumns.model_fields}),
        }
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "table.csv")
            self._call_target().to_csv(path, index=False)
            try:
                return replace(TableSource.model_construct(path=path, **settings).read(), source=self.target)
            except UserError as error:
                raise UserError(str(error).replace(str(path), f"The table of {self.target}")) from None

    def _call_target(self) -> pd.DataFrame:
        arguments = {name: value for name, value in (self.model_extra or {}).items() if name != "_target_"}
        try:
            target = get_object(self.target)
            table = getattr(target, "read_table", target)(**arguments)
        except Exception as error:  # whatever the user's code raises
            raise UserError(f"Cannot use datamodule._target_={self.target}: {type(error).__name__}: {error}") from error
        if not isinstance(table, pd.DataFrame) or not set(_REQUIRED_COLUMNS) <= set(table.columns):
            raise UserError(f"{self.target} must return a DataFrame with the columns {', '.join(_REQUIRED_COLUMNS)}.")
        if missing_count := int((table["patient"].isna() | (table["patient"] == "")).sum()):
            raise UserError(f"{self.target} must give every image a patient id; {missing_count:,} rows have none.")
        return table
