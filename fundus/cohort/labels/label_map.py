"""Parse `datamodule.label_map`, and write the YAML template that the user completes."""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, cast, get_args

import yaml

from fundus.cohort.labels.label import NORMAL, UNGRADABLE, normalize_text
from fundus.cohort.labels.roles import ABNORMAL, COMMON_DISEASES, Role

PLACEHOLDER = "TODO"
UNKNOWN = "unknown"
_ROLE_SUFFIX = re.compile(rf"(.*?) ?\( ?({'|'.join(get_args(Role))}) ?\)")
_MIN_SIMILARITY = 0.82

_HEADER = f"""\
# Replace each {PLACEHOLDER} with the meaning of its label, save as UTF-8, and pass this file as label_map.
#   normal, ungradable, unknown   a healthy eye, an unusable image, a missing label
#   {", ".join(COMMON_DISEASES)}
#                                 a built-in disease
#   other                         any other disease
#   dr|amd, ?dr                   two findings; a finding that is uncertain
#   NAME (disease)                a new finding and its role: (disease), (healthy) or (neither).
#                                 Without NAME, the label keeps its own name. Only a disease refers an image.
"""
_CODE_HEADER = """
# Values in the columns that a rule compares. Write unknown, ungradable, or the value that
# the rule should compare (the same value, if it is a real grade or measurement).
# A rule on numbers accepts no finding name here: write 0, not normal.
"""


class TemplateEntry(NamedTuple):
    label: str
    image_count: int
    meaning: str | None  # None if the user must define it


def read_label_map(path: Path) -> list[tuple[str, str]]:
    """Return the file's (label, meaning) pairs as text, with repeated labels retained."""
    try:
        with path.expanduser().open("rb") as file:
            root = yaml.compose(file, yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"neither a map like '{{WNL: normal}}' nor a UTF-8 YAML file of one ({error})") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path} must have one line `LABEL: MEANING` for each label")
    for node in itertools.chain.from_iterable(root.value):
        if not isinstance(node, yaml.ScalarNode):
            raise ValueError(f"{path}, line {node.start_mark.line + 1}: expected text. Join findings as dr|amd")
    return [(label.value, meaning.value) for label, meaning in root.value]


def parse_label_map(pairs: Sequence[tuple[str, str]]) -> tuple[dict[str, str], dict[str, Role]]:
    """Split (label, meaning) pairs into the renamings and the declared roles. Placeholders define nothing."""
    label_map: dict[str, str] = {}
    roles: dict[str, Role] = {}
    for label, meaning in (map(normalize_text, pair) for pair in pairs):
        if meaning == normalize_text(PLACEHOLDER):
            continue
        findings = []
        for finding in map(str.strip, meaning.split("|")):
            if match := _ROLE_SUFFIX.fullmatch(finding):
                finding, role = match[1] or label, cast(Role, match[2])
                if finding in (NORMAL, ABNORMAL, UNGRADABLE, UNKNOWN):
                    raise ValueError(f"{label!r}: {finding!r} takes no role. Remove ({role})")
                if roles.setdefault(finding, role) != role:
                    raise ValueError(f"{finding!r} has two roles, {roles[finding]} and {role}")
            findings.append("" if finding == UNKNOWN else finding)
        if label_map.setdefault(label, "|".join(findings)) != "|".join(findings):
            raise ValueError(f"{label!r} has two meanings, {label_map[label]!r} and {meaning!r}")
    return label_map, roles


def format_meaning(meaning: str, roles: Mapping[str, Role]) -> str:
    """The inverse of `parse_label_map` for one meaning."""
    return "|".join(f"{name} ({roles[name]})" if name in roles else name for name in meaning.split("|")) or UNKNOWN


def format_template(
    labels: Sequence[TemplateEntry], codes: Sequence[TemplateEntry], classes: Sequence[str], names: Collection[str]
) -> str:
    """Return the template's YAML. Spelling suggestions from `names` are written only as comments."""
    text = _HEADER
    if classes:
        text += f"# The model's classes: {', '.join(map(_quote, classes))}\n"
    text += "\n" + "".join(_format_entry(entry, names) for entry in labels)
    if codes:
        text += _CODE_HEADER + "".join(_format_entry(entry, ()) for entry in codes)
    return text


def write_template(output_directory: Path, text: str) -> Path:
    """Write to the first unused file name, or return a file that already holds `text`. Never overwrites a file."""
    output_directory.mkdir(parents=True, exist_ok=True)
    path, content, number = output_directory / "label_map.yaml", text.encode(), 1
    while True:
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            if path.read_bytes() != content:
                number += 1
                path = output_directory / f"label_map-{number}.yaml"
                continue
        return path


def _format_entry(entry: TemplateEntry, names: Collection[str]) -> str:
    comment = f"{entry.image_count:,} {'image' if entry.image_count == 1 else 'images'}"
    if entry.meaning is not None:
        return f"{_quote(entry.label)}: {_quote(entry.meaning)}  # {comment}\n"
    # A longer label may negate the name that it contains, as `no glaucoma` does.
    candidates = sorted(name for name in names if abs(len(name) - len(entry.label)) <= 1 and name != entry.label)
    if similar := difflib.get_close_matches(entry.label, candidates, 1, _MIN_SIMILARITY):
        comment += f"; suggestion, by spelling only: {_quote(similar[0])}"
    return f"{_quote(entry.label)}: {PLACEHOLDER}  # {comment}\n"


def _quote(text: str) -> str:
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=float("inf")).strip()
