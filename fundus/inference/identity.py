"""Compute the identity of a bundle, which is the same in every format that the bundle is stored in."""

from typing import Any

from fundus.cohort.labels.roles import get_default_role
from fundus.cohort.task import Task
from fundus.core.files import compute_fingerprint
from fundus.core.spec import Spec

# Identities key stored screenings and runs, so this set must never change. Any other field is hashed only if it differs
# from its default, and so a new field leaves existing identities as they are.
_ALWAYS_HASHED_FIELDS = frozenset(
    [
        *("combine", "calibration", "thresholds", "kind", "classes", "ordered", "parents", "rest"),
        *("crop", "pad", "resample", "steps", "name", "scale", "clip_limit", "tiles", "gain", "offset", "target"),
        *("strength", "diameter", "channel", "sigma", "slope", "intercept", "method", "tuned", "flaws", "ranges"),
    ]
)


def compute_identity(bundle: Spec, task: Task) -> str:
    """Fingerprint all fields but `provenance`. `task` is the bundle's."""
    values, non_default_values = (
        bundle.model_dump(mode="json", exclude={"provenance"}, exclude_defaults=exclude_defaults)
        for exclude_defaults in (False, True)
    )
    content = _select_hashed_values(values, non_default_values) | {"format": 1}
    if all(role == get_default_role(name) for name, role in task.roles.items()):
        content["task"].pop("roles", None)
    return compute_fingerprint(content)


def _select_hashed_values(values: Any, non_default_values: Any) -> Any:
    if isinstance(values, list):
        return list(map(_select_hashed_values, values, non_default_values))
    if not isinstance(values, dict):
        return values
    return {
        key: _select_hashed_values(value, non_default_values.get(key, value))
        for key, value in values.items()
        if key in non_default_values or key in _ALWAYS_HASHED_FIELDS
    }
