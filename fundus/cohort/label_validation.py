"""Stop at labels that the vocabulary, the model's classes and the user's label map leave undefined."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import pandas as pd

from fundus.cohort.cohort import CONTRADICTORY_LABEL_REASON, Cohort
from fundus.cohort.labels.label import BINARY_SPELLINGS, NORMAL, UNGRADABLE, Label, normalize_text
from fundus.cohort.labels.label_map import PLACEHOLDER, TemplateEntry, format_meaning, format_template, write_template
from fundus.cohort.labels.roles import ABNORMAL, REFERABLE, VOCABULARY, has_builtin_role
from fundus.cohort.sources.source import CohortSource
from fundus.cohort.tabular.codes import is_code_key
from fundus.cohort.targets import get_declared_roles
from fundus.cohort.task import Task
from fundus.core.errors import UserError, format_truncated_list

_MAX_LISTED = 50


def require_defined_labels(
    cohort: Cohort,
    task: Task,
    source: CohortSource,
    output_directory: Path,
    *,
    trained: bool = False,
    readers: Sequence[str] = (),
) -> None:
    """Raise UserError for undefined labels or codes, after writing a label map template to `output_directory`.

    `trained` says that `task` is a bundle's. `readers` names further columns that hold labels.
    """
    label_counts, code_counts = _count_labels(cohort, task, readers), _count_codes(cohort.table)
    findings = {label: Label.parse(label).apply_label_map(source.label_map).names for label in label_counts}
    undefined_findings = _find_undefined_findings(set().union(*findings.values()), cohort, task)
    undefined = {label for label in findings if findings[label] & undefined_findings}
    undefined |= {name for name in task.classes if name in undefined_findings and name not in source.label_map}
    if trained:
        undefined |= _find_unrelated_diseases(cohort, task) & (label_counts.keys() - source.label_map.keys())
    if not trained and all(
        name in task.classes and not task.match_finding(cohort.table["label"], name).any() for name in undefined
    ):
        undefined = set()  # only classes that no image has, which training reports as missing
    if not undefined and not code_counts:
        _require_one_class_directory(cohort, task)
        return
    roles = {name: role for name, role in task.roles.items() if not has_builtin_role(name)} | source.roles

    def create_entry(label: str, image_count: int) -> TemplateEntry:
        if label in undefined or label in code_counts:
            return TemplateEntry(label, image_count, None)
        return TemplateEntry(label, image_count, format_meaning(source.label_map.get(label, label), roles))

    counts = dict.fromkeys([*source.label_map, *undefined], 0) | label_counts | code_counts
    entries = sorted(
        map(create_entry, counts, counts.values()), key=lambda entry: (entry.meaning is not None, entry.label)
    )
    codes = [entry for entry in entries if is_code_key(entry.label)]
    labels = [entry for entry in entries if not is_code_key(entry.label)]
    path = write_template(output_directory, format_template(labels, codes, task.classes, {*VOCABULARY, *task.classes}))
    descriptions = [f"{entry.label!r} ({entry.image_count:,})" for entry in entries if entry.meaning is None]
    lines = [
        f"{cohort.source} has undefined labels (image counts in parentheses): "
        f"{format_truncated_list(descriptions, _MAX_LISTED)}."
    ]
    if new_names := sorted(undefined_findings & _parse_names(source.label_map.values())):
        lines.append(
            f"The label map uses the new names {format_truncated_list(map(repr, new_names))}. "
            "Correct their spelling, or append a role: "
            f"{new_names[0]} (disease), (healthy) or (neither)."
        )
    lines.append(f"Replace each {PLACEHOLDER} in {path}, and run the command again with:")
    raise UserError("\n".join([*lines, "  " + shlex.quote(f"datamodule.label_map={path}")]))


def _parse_names(labels: Iterable[str]) -> set[str]:
    return {name for text in set(labels) for name in Label.parse(text).names}


def _count_labels(cohort: Cohort, task: Task, readers: Sequence[str]) -> Counter[str]:
    """The image count of each finding before the label map. Contradictory rows count, since a map may resolve them."""
    contradictory = cohort.excluded["_source_label"][cohort.excluded["reason"] == CONTRADICTORY_LABEL_REASON]
    cells = Counter([*cohort.table["_source_label"], *contradictory])
    for reader in readers:
        if reader in cohort.table:
            cells.update(
                cell
                for cell in cohort.table[reader]
                if len(task.classes) != 1 or normalize_text(cell) not in BINARY_SPELLINGS
            )
    counts: Counter[str] = Counter()
    for text, count in cells.items():
        counts.update(dict.fromkeys(Label.parse(text).names, count))
    return counts


def _count_codes(table: pd.DataFrame) -> Counter[str]:
    cells = table["_codes"].dropna() if "_codes" in table else []
    return Counter(key for keys in cells for key in keys.splitlines())


def _find_undefined_findings(findings: Collection[str], cohort: Cohort, task: Task) -> set[str]:
    """The findings with no meaning, and the classes with no role."""
    declared = {*task.roles, *get_declared_roles(cohort, task), task.rest}

    def has_role(name: str) -> bool:
        return name in declared or has_builtin_role(name)

    undefined = {name for name in (*findings, *task.classes) if not any(map(has_role, task.get_lineage(name)))}
    undefined -= {
        name for name in findings if name not in task.classes and set(task.get_lineage(name)) & set(task.classes)
    }
    if task.classes and not {REFERABLE, ABNORMAL} & set(task.classes) and REFERABLE in findings:
        undefined |= {REFERABLE} - {*declared, *cohort.rules, *task.parents}
    return undefined


def _find_unrelated_diseases(cohort: Cohort, task: Task) -> set[str]:
    """The cohort's diseases, if none is a class of the trained model: they may be its classes under other names."""
    findings = _parse_names(cohort.table["label"]) - {NORMAL, UNGRADABLE}
    classes = set(task.classes) - {NORMAL, ABNORMAL, task.rest}
    if not classes or any(classes.intersection(task.get_lineage(finding)) for finding in findings):
        return set()
    return findings - set(task.classes)


def _require_one_class_directory(cohort: Cohort, task: Task) -> None:
    if cohort.multi_directory_images and not task.supports_multiple_labels:
        raise UserError(
            f"{cohort.source} has the same image in more than one class directory, but a {task.kind} model takes one "
            f"class per image: {format_truncated_list(' = '.join(paths) for paths in cohort.multi_directory_images)}.\n"
            "Keep each image in one directory, or give model=multilabel."
        )
