"""Keys that hold a source of their own: `against`, and each of `datamodule.cohorts`."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from fundus.cli.commands import choices
from fundus.cli.overrides import NESTED, Override
from fundus.core.errors import UserError

_OF_THE_WHOLE = re.compile(r"datamodule\.(split_|test_|val_|fold|limit|exclude_poor|max_lost|batch_size|num_workers)")


def nested_sources(overrides: list[Override]) -> Iterator[tuple[str, list[Override]]]:
    """Each such key, and its overrides as they would be written for `datamodule`."""
    groups: dict[str, list[Override]] = {}
    for override in overrides:
        if found := NESTED.match(override.key):
            groups.setdefault(found[0], []).append(override)
    for key, group in groups.items():
        own = [replace(o, target=o.target.replace(key, "datamodule", 1)) for o in group if o.key != key]
        if shared := [o.key for o in own if key != "against" and _OF_THE_WHOLE.match(o.key)]:
            raise UserError(f"{key} takes only the keys by which it is read. Give {shared[0]} for all cohorts.")
        head = next((o for o in group if o.key == key), None)
        if head and head.value in choices("datamodule"):
            yield key, [Override("datamodule", head.value), *own]
        elif own or (head and head.value):
            own = [Override("datamodule.path", head.text), *own] if head and head.value else own
            path = next((o.value for o in reversed(own) if o.key == "datamodule.path"), None)
            yield key, [Override("datamodule", _kind(key.rpartition(".")[2], path or "")), *own]


def _kind(name: str, path: str) -> str:
    """A cohort that is named after a public set is that set."""
    return name if name in choices("datamodule") else "folders" if os.path.isdir(os.path.expanduser(path)) else "table"
