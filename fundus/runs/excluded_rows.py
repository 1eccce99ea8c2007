"""Compare the rows that a table excludes now with the `excluded.csv` of a finished run."""

from collections import Counter
from pathlib import PureWindowsPath

import pandas as pd

from fundus.cohort.cohort import Cohort
from fundus.core.console import print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.runs.migration import is_migrated
from fundus.runs.run_directory import RunDirectory
from fundus.runs.run_results import read_run_table


def is_finished_with_cohort(run: RunDirectory, input_fingerprint: str, cohort: Cohort) -> bool:
    """Call `run.bind_and_check_finished` with an `input_fingerprint` that covers only the used rows of `cohort`.

    `cohort.table` still has the unreadable and poor images, which `excluded.csv` lists too.
    """
    run.bind_inputs(input_fingerprint)
    if not run.is_finished:
        return False
    if run.command not in ("train", "evaluate"):
        return run.bind_and_check_finished(input_fingerprint)
    stored_rows = read_run_table(run.path / "excluded.csv")
    stored_names, current_names = Counter(_list_file_names(stored_rows)), Counter(_list_file_names(cohort.excluded))
    removed_names = stored_names - current_names - Counter(_list_file_names(cohort.table))
    changed_names = sorted((current_names - stored_names) + removed_names)
    # Another version may exclude other rows of the same table or reword a reason, so those cases are not refused.
    if changed_names and not is_migrated(run.state):
        raise UserError(
            f"{run.path} holds a run on other data: the used rows are the same, but the excluded rows have changed "
            f"({format_truncated_list(changed_names)}). Give another out=."
        )
    changed_reasons = _list_reasons(cohort.excluded) - _list_reasons(stored_rows)
    if changed_names := changed_names or sorted({name for name, _ in changed_reasons}):
        print_message(
            f"{run.path} holds this run, finished, on the same used rows. Its excluded.csv and its report's exclusion "
            f"counts differ from the table's for {format_truncated_list(changed_names)}. To update them, "
            "give another out=."
        )
        return True
    return run.bind_and_check_finished(input_fingerprint)


def _list_file_names(rows: pd.DataFrame) -> list[str]:
    return [PureWindowsPath(image).name for image in rows["image"].fillna("")]


def _list_reasons(rows: pd.DataFrame) -> set[tuple[str, str]]:
    return set(zip(_list_file_names(rows), rows["reason"], strict=True))
