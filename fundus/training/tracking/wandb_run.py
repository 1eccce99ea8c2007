"""The wandb run behind `logger=wandb`, with everything that wandb would collect by itself turned off."""

import os
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from fundus.core.console import print_message
from fundus.core.errors import UserError
from fundus.stats.metrics.curves import compute_confusion_tables, compute_mean_roc_curve
from fundus.stats.predictions import Predictions
from fundus.training.specs.settings import LoggerSettings

EPOCH_KEY = "trainer/global_step"  # under which WandbLogger records the step, here the epoch of the run
_MAX_ROWS_PER_ATTEMPT = 10**7

# Left on, wandb sends the console, the command line, paths, the host, the user and the git state.
_QUIET: dict[str, Any] = {
    "console": "off",
    "silent": True,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "save_code": False,
    "sagemaker_disable": True,
    "label_disable": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
    "host": "withheld",
    "username": "withheld",
    "program": "fundus",
    "program_relpath": "fundus",
    "program_abspath": "fundus",
    "symlink": False,
}
# The only settings taken from wandb's variables and settings files: where to connect, and as whom.
_ALLOWED_FILE_SETTINGS = ("base_url", "api_key", "entity", "organization")
_ALLOWED_VARIABLES = {
    f"WANDB_{name}"
    for name in (
        *("BASE_URL", "API_KEY", "ENTITY", "ORGANIZATION", "IDENTITY_TOKEN_FILE", "CREDENTIALS_FILE", "MODE"),
        *("HTTP_PROXY", "HTTPS_PROXY", "INSECURE_DISABLE_SSL", "HTTP_TIMEOUT", "INIT_TIMEOUT", "_SERVICE_WAIT"),
        *("CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ERROR_REPORTING", "SERVICE"),
    )
}


@contextmanager
def _isolate_settings(working_directory: Path) -> Iterator[wandb.Settings]:
    """Hide what wandb would add to a run: `config-defaults.yaml`, its settings files, and `WANDB_*` variables."""
    config_directory = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    file_settings = wandb.Settings(settings_system=str(config_directory / "settings")).read_system_settings().all()
    allowed_settings: dict[str, Any] = {
        name: os.environ.get(f"WANDB_{name.upper()}", value)
        for name, value in file_settings.items()
        if name in _ALLOWED_FILE_SETTINGS
    }
    settings = wandb.Settings(settings_system=os.devnull, **allowed_settings, **_QUIET)
    hidden_names = [name for name in os.environ if name.startswith("WANDB_") and name not in _ALLOWED_VARIABLES]
    working_directory.mkdir(exist_ok=True)
    hidden_variables = {name: os.environ.pop(name) for name in hidden_names}
    os.environ["WANDB_DOCKER"] = ""  # if unset, wandb asks Kubernetes for the name of the container image
    try:
        with chdir(working_directory):
            wandb.setup(settings)
            yield settings
    finally:
        del os.environ["WANDB_DOCKER"]
        os.environ.update(hidden_variables)


def start_wandb_run(settings: LoggerSettings, run_directory: Path, run_id: str) -> Any:
    earlier_attempt_count = len(list(run_directory.glob("wandb/offline-run-*")))
    try:
        with _isolate_settings(run_directory / "wandb") as isolated_settings:
            run = wandb.init(
                dir=run_directory,
                id=run_id,
                resume="allow" if settings.mode == "online" else None,
                settings=isolated_settings,
                **settings.model_dump(exclude={"kind"}),
            )
    except wandb.Error as error:
        raise UserError(f"wandb cannot start: {error}\nRun `wandb login`, or give logger.mode=offline.") from None
    for prefix in ("train", "val", "final"):
        run.define_metric(f"{prefix}/*", step_metric=EPOCH_KEY)
    run.define_metric("roc/*", step_metric="roc/fpr")
    if settings.mode == "offline":
        if earlier_attempt_count:  # offline, wandb would count its rows from 0 again
            run.log({}, step=earlier_attempt_count * _MAX_ROWS_PER_ATTEMPT)
        print_message(
            f"wandb logs offline to {run_directory / 'wandb'}. Upload with `wandb sync`, or give logger.mode=online."
        )
    return run


def log_curves(run: Any, split: str, predictions: Predictions) -> None:
    """Log curves as series and matrices as HTML, because a `wandb.Table` would record a local path."""
    tables = "".join(table.to_html() for table in compute_confusion_tables(predictions))
    run.log({f"confusion/{split}": wandb.Html(tables, data_is_not_path=True)})
    false_positive_rates = np.linspace(0, 1, 101)
    if (true_positive_rates := compute_mean_roc_curve(predictions, false_positive_rates)) is not None:
        for x, y in zip(false_positive_rates.tolist(), true_positive_rates.tolist(), strict=True):
            run.log({"roc/fpr": x, f"roc/{split}": y})
