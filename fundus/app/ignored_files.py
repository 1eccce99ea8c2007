"""Keep thumbnails and other files that are no photographs out of `fundus serve`, with a record of each."""

from pathlib import Path

import pandas as pd

from fundus.cohort.sources.file_lookup import get_ignore_reason
from fundus.core.console import print_message
from fundus.core.tables import write_csv


def select_photographs(names: list[str], output_directory: Path) -> list[str]:
    """Return the `names` that may be photographs, and record the others in `ignored.csv`."""
    reasons = {name: reason for name in names if (reason := get_ignore_reason(name))}
    path = output_directory / "ignored.csv"
    if reasons:
        files = [name.encode(errors="backslashreplace").decode() for name in reasons]
        write_csv(path, pd.DataFrame({"file": files, "reason": list(reasons.values())}), private=True)
        print_message(f"{len(reasons):,} files are not photographs. They are listed in {path}")
    else:
        path.unlink(missing_ok=True)
    return [name for name in names if name not in reasons]
