"""Compose `fundus reproduce`: its own keys, and a `fundus train` for each run of the study."""

import copy
import difflib
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from fundus.cli.commands import STUDIES, studies, typed_config
from fundus.cli.overrides import Override, expand
from fundus.cli.values import compose_values, name_job, title_of
from fundus.core.errors import UserError

_OWN = re.compile(r"study|scale|out|table|seeds|random_start|name|external_name|photographs|external(\..+)?")
_NOT_IN_NAME = re.compile(
    r"(out|table|seeds?|random_start|name|external\w*|photographs|launcher|logger|datamodule\.num_workers)\b"
    r"|trainer(\.(accelerator|devices|num_nodes|compile))?$"
)
_OF_THE_PROTOCOL = re.compile(r"datamodule\.(batch_size|num_workers|split_seed|\w+_fraction|limit|exclude_poor)\b")


def own_overrides(overrides: list[Override]) -> list[Override]:
    own = [override for override in overrides if _OWN.fullmatch(override.key)]
    given = {override.key: override for override in overrides}
    if "seed" in given and "seeds" not in given:
        own.append(Override("seeds", f"[{given['seed'].text}]"))
    if "external.path" in given and "external" not in given and os.path.isdir(given["external.path"].value or ""):
        own.append(Override("external", "folders"))
    return own


def compose_study(arguments: list[str], config_dir: Path | None) -> Any:
    overrides = expand(arguments, False)[0]
    own = own_overrides(overrides)
    values = compose_values("reproduce", own, config_dir)
    folder = _folder(values.pop("study"))
    shared = [override for override in overrides if not _OWN.fullmatch(override.key) and override.key != "seed"]
    for override in shared:
        if close := difflib.get_close_matches(override.key, [*values, "study"], 1, 0.8):
            raise UserError(f"fundus reproduce has no key {override.key}. Did you mean {close[0]}?")
    out = values.pop("out") or Path("runs", title_of([o for o in overrides if not _NOT_IN_NAME.match(o.key)]))
    return _resolved(folder, values, own, shared, Path(out).expanduser().absolute(), config_dir or folder)


def _folder(study: str | None) -> Path:
    for folder in [STUDIES / study, Path(study).expanduser()] if study else []:
        if (folder / "study.yaml").is_file():
            return folder
    raise UserError(f"Give study= one of {', '.join(studies())}, or a folder that holds a study.yaml.")


def _resolved(
    folder: Path, values: dict[str, Any], own: list[Override], shared: list[Override], out: Path, config_dir: Path
) -> Any:
    from fundus.studies.config import ReproduceConfig, ReproduceSettings, RunConfigs  # imports pandas
    from fundus.studies.study import Study

    scale, study = values.pop("scale"), Study.from_directory(folder)
    settings = ReproduceSettings.parse(values)
    cells = {
        run: expand(list(run.overrides), False)[0] for run in dict.fromkeys(view.run for view in study.list_queries())
    }
    if fixed := [o.key for o in shared if all(o.key in {own.key for own in cell} for cell in cells.values())]:
        raise UserError(f"The study {study.name} sets {fixed[0]} itself. For another, use fundus train.")
    study = study.select_tables(settings.table) if settings.table else study
    runs, unmatched = {}, set(settings.random_start)
    for run in dict.fromkeys(view.run for view in study.list_queries()):
        cell, second = cells[run], settings.external is not None
        data = [
            o for o in shared if not (run.trains_on_external and o.key.startswith("model"))
        ]  # it has classes of its own
        data = _on_second(data, own) if run.trains_on_external and second else data
        if all(override.key != "datamodule" or override.text == "phantom" for override in data):
            data = [*expand(study.phantoms.split(), False)[0], *data]
        job = compose_values("train", _last([Override("scale", scale), *data, *cell]), config_dir)
        marks = [Override("data", "external")] * (run.trains_on_external and second)
        if run.adapts_to_external and second:
            job["target"]["path"] = out / "external.csv"
            marks.append(Override("target", "external"))
        names = {job["backbone"]["name"], job["backbone"]["name"].split(".")[0]}
        if asked := (names | {o.text for o in cell if o.key == "backbone"}) & set(settings.random_start):
            job["backbone"]["pretrained"] = False
            marks.append(Override("backbone.pretrained", "false"))
            unmatched -= asked
        jobs = tuple(_job(job, _last([*cell, *marks]), seed, out) for seed in settings.seeds)
        runs[run] = RunConfigs(jobs, _job(compose_values("train", cell, config_dir), cell, 0, out))
    if unmatched and not settings.table:
        raise UserError(f"random_start names {', '.join(sorted(unmatched))}, which no job of the study uses.")
    return ReproduceConfig(out=out, scale=scale, study=study, settings=settings, runs=runs)


def _on_second(shared: list[Override], own: list[Override]) -> list[Override]:
    kept = [o for o in shared if not o.key.startswith("datamodule") or _OF_THE_PROTOCOL.match(o.key)]
    second = [o for o in own if re.match(r"external\b", o.key)]
    renamed = [replace(o, target=o.target.replace("external", "datamodule", 1)) for o in second]
    return _last([Override("datamodule", "table"), *kept, *renamed])


def _last(overrides: list[Override]) -> list[Override]:
    return list({override.key: override for override in overrides}.values())


def _job(values: dict[str, Any], overrides: list[Override], seed: int, out: Path) -> Any:
    values = copy.deepcopy(values) | {"seed": seed, "out": out / "jobs"}
    name_job(values, [replace(o, swept=True) for o in [*overrides, Override("seed", str(seed))]], sweep=True)
    return typed_config("train", values)
