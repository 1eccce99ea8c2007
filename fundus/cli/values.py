"""One job's overrides into plain config values, and the job's name."""

import difflib
import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fundus.cli import start
from fundus.cli.commands import CONF, choices
from fundus.cli.overrides import NESTED, Override
from fundus.cli.scale import shrink
from fundus.cli.sources import nested_sources
from fundus.cli.user_code import extend_import_path, reject_shadowed_choices, with_custom_datamodule
from fundus.core.errors import UserError
from fundus.core.files import compute_fingerprint


def compose_values(command: str, overrides: list[Override], config_dir: Path | None) -> dict[str, Any]:
    nested = {key: _source(key, own, config_dir) for key, own in nested_sources(overrides)}
    overrides = [override for override in overrides if not NESTED.match(override.key)]
    overrides = with_custom_datamodule(start.with_recipe(overrides))
    reject_shadowed_choices(overrides, config_dir)
    composable = [override for override in overrides if not override.literal]
    try:
        values = _hydra(command, composable, config_dir)
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error, command, composable, config_dir)) from None
    if "_target_" in values.get("datamodule", {}):  # the user's own file need not list the keys of the split
        values["datamodule"] = (
            _hydra("check", [Override("datamodule", "custom")], None)["datamodule"] | values["datamodule"]
        )
    if command == "train" or values.get("datamodule", {}).get("kind") == "custom":
        extend_import_path(config_dir)
    if command == "train":
        shrink(values, {override.key for override in overrides})
    values.pop("scales", None)
    for override in overrides:
        if override.literal:
            _set(values, override.key, override.value, command)
    for key, source in nested.items():
        _set(values, key, source, command)
    if values.get("init"):
        start.from_bundle(values, {override.key for override in overrides})
    return values


def _source(key: str, overrides: list[Override], config_dir: Path | None) -> Any:
    try:
        return compose_values("check", overrides, config_dir)["datamodule"]
    except UserError as error:
        raise UserError(f"In {key}: {str(error).replace('fundus check has', 'There is')}") from None


def _hydra(command: str, overrides: list[Override], config_dir: Path | None) -> Any:
    arguments = tuple(map(str, overrides))
    if config_dir:  # the user's files may change between calls, so the result is not cached
        search_path = f"hydra.searchpath=[{json.dumps(f'file://{config_dir.absolute()}', ensure_ascii=False)}]"
        config = _compose_with_hydra.__wrapped__(command, (search_path, *arguments))
    else:
        config = _compose_with_hydra(command, arguments)
    return OmegaConf.to_container(config, resolve=True)


@functools.lru_cache(maxsize=256)
def _compose_with_hydra(command: str, arguments: tuple[str, ...]) -> DictConfig:
    """Composing takes a third of a second, and a study composes the same overrides many times."""
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return hydra.compose(command, list(arguments))


def _set(values: dict[str, Any], key: str, value: Any, command: str) -> None:
    *parents, name = key.split(".", 2)
    node: Any = values
    for parent in parents:
        node = node.get(parent) if isinstance(node, dict) else None
    is_open = parents[-1:] in (["label_map"], ["rules"], ["cohorts"]) or (isinstance(node, dict) and "_target_" in node)
    if not isinstance(node, dict) or (name not in node and not is_open):
        raise UserError(_unknown_key(key, values, command))
    node[name] = value


def name_job(values: dict[str, Any], overrides: list[Override], sweep: bool) -> None:
    telling = [o for o in overrides if not re.match(r"(out|logger|launcher|datamodule\.num_workers)\b", o.key)]
    out = Path(values["out"] or Path("runs", title_of(telling)))
    name = title_of([o for o in overrides if o.swept] if sweep else telling)
    values |= {"sweep": sweep, "out": out / name if sweep else out}
    logger = values.setdefault("logger", {})
    if logger.get("kind") == "wandb":
        logger["name"] = logger["name"] or name
        logger["group"] = logger["group"] or (
            f"sweep-{compute_fingerprint(str(out.absolute()))[:8]}" if sweep else None
        )


def title_of(overrides: list[Override]) -> str:
    title = ",".join(sorted(override.title for override in overrides)) or "default"
    return title if len(title) <= 200 else f"{title[:190]}-{compute_fingerprint(title)[:8]}"


def _explain(error: Exception, command: str, overrides: list[Override], config_dir: Path | None) -> str:
    message = str(error).split("\nConfig search path")[0].strip()
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        hint = "\nGive any other timm model as backbone.name=." if group == "backbone" else ""
        return f"There is no {group}={name}. Choose from {', '.join(choices(group))}.{hint}"
    if found := re.match(r"Could not override '([^']+)'", message):
        groups = [o for o in overrides if o.key != found[1] and (CONF / o.key).is_dir()]
        return _unknown_key(found[1], _hydra(command, groups, config_dir), command)
    return f"{message}\n{error.__cause__ or ''}".strip()


def _unknown_key(key: str, values: dict[str, Any], command: str) -> str:
    close = difflib.get_close_matches(key, list(_keys(values)), n=1)
    hint = f"Did you mean {close[0]}?" if close else f"See `fundus {command} --help`."
    if key.startswith("datamodule.cohorts."):
        hint = "Several cohorts need datamodule=joined."
    elif key.startswith("datamodule.") and values.get("datamodule", {}).get("kind") == "phantom":
        hint += " The keys of your own data need datamodule=table or datamodule=folders."
    return f"fundus {command} has no key {key}. {hint}"


def _keys(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        yield f"{prefix}{name}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{name}.")
