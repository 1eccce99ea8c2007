"""Fingerprint the local files that a run's backbones are initialized from."""

import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from fundus.core.console import print_message
from fundus.core.errors import UserError, format_truncated_list
from fundus.core.files import compute_fingerprint
from fundus.models.spec import LOCAL_FILE_PREFIX, BackboneConfig
from fundus.runs.run_directory import RunDirectory
from fundus.training.specs.recipe import MemberRecipe

_LOCAL_DIRECTORY = "local-dir:"
_MODEL_SUFFIXES = {".json", ".safetensors", ".bin", ".pth", ".pt"}  # the files that timm reads from a directory


def bind_backbone_weights(run: RunDirectory, members: Iterable[MemberRecipe]) -> None:
    """Set `run.supplementary_fingerprint`. Raises if the stored results were computed from other weights."""
    backbones = [member.backbone for member in members if member.init is None]
    stored_fingerprint = run.state.get("supplementary_data")
    try:
        paths = list(dict.fromkeys(path for backbone in backbones for path in _list_local_files(backbone)))
        digests = [_hash_file(path, _get_file_stamp(path)) for path in paths]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        run.supplementary_fingerprint = (
            stored_fingerprint or ""
        )  # a finished run needs no file; training names a missing one
        return
    run.supplementary_fingerprint = compute_fingerprint(digests) if digests else ""
    if not (paths and run.has_results):
        return
    if stored_fingerprint is None:
        print_message(
            f"{run.path} stored no hash of its backbone weights, "
            f"so a change to {format_truncated_list(paths)} cannot be detected."
        )
    elif stored_fingerprint != run.supplementary_fingerprint:
        raise UserError(
            f"{run.path} holds a run on other backbone weights: "
            f"the content of {format_truncated_list(paths)} has changed. "
            "Give another out=."
        )


def _list_local_files(backbone: BackboneConfig) -> list[Path]:
    paths = []
    if backbone.name.lower().startswith(_LOCAL_DIRECTORY):
        directory = Path(backbone.name[len(_LOCAL_DIRECTORY) :])
        paths += sorted(path for path in directory.iterdir() if path.suffix in _MODEL_SUFFIXES)
    if backbone.pretrained and backbone.weights and backbone.weights.startswith(LOCAL_FILE_PREFIX):
        paths.append(Path(backbone.weights.removeprefix(LOCAL_FILE_PREFIX)))
    return paths


def _get_file_stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.cache
def _hash_file(path: Path, stamp: tuple[int, ...]) -> str:
    """`stamp` is part of the cache key, so that a sweep reads an unchanged file once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
