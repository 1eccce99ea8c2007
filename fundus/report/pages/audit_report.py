"""The HTML report of `fundus check`. Unlike a run's report, it shows patient images and file names."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from fundus.audit.deduplication import DUPLICATE_SEARCH_PREPROCESS
from fundus.audit.file_checks import MIN_PATIENTS_PER_CLASS
from fundus.audit.shortcuts import SHORTCUT_FOLD_COUNT, STRONG_SHORTCUT_AUROC, Shortcut
from fundus.cohort.cached_cohort import CachedCohort
from fundus.cohort.cohort import CONTRADICTORY_LABEL_REASON
from fundus.cohort.sources.source import CONFLICTING_ROWS_REASON
from fundus.cohort.splits.predefined_splits import SPLITS
from fundus.core.files import compute_fingerprint
from fundus.imaging.field import NO_FIELD_REASON
from fundus.imaging.formats.decode import Photograph, Pixels
from fundus.imaging.formats.files import MISSING_FILE_REASON, UnreadableImageError
from fundus.imaging.formats.reading import read_bytes
from fundus.imaging.preprocess import Preprocess
from fundus.report.pages.audit_results import PAIR_TITLES, AuditResults
from fundus.report.rendering.document import Document
from fundus.report.rendering.image_figures import encode_image_row
from fundus.report.rendering.table import Table, format_estimate

_CaptionedImage = tuple[str, list[str]]  # a data URI and the lines of its caption

_MAX_IMAGES = 12
_MAX_PAIRS = 60
_MAX_FILE_NAMES = 30
_MAX_SHORTCUTS = 6


def write_audit_report(path: Path, audit: AuditResults) -> None:
    page, counts = Document(path, "What could spoil a study of this cohort", private=True), audit.count_findings()
    findings_text = "; ".join(f"{title[0].lower()}{title[1:]}: {count:,}" for title, count in counts.items() if count)
    image_count = len(audit.cohort.table) + len(audit.cohort.excluded)
    verdict = "are not excluded, but fundus train would stop" if audit.training_errors else "can be used"
    page.add_paragraph(
        f"{len(audit.cohort.table):,} of {image_count:,} images {verdict}. Found: {findings_text or 'nothing'}.",
        "answer",
    )
    page.add_paragraph(
        "This directory holds patients' photographs and file names. Treat it as patient data.", "caution"
    )
    for caution in [*(f"fundus train would stop. {error}" for error in audit.training_errors), *audit.cohort.notes]:
        page.add_paragraph(caution, "caution")
    page.add_table(
        Table("findings", "Every check", [{"Check": title, "Found": count} for title, count in counts.items()])
    )
    reason_counts = audit.cohort.excluded["reason"].value_counts()
    exclusion_rows = [{"Reason": reason, "Images": int(count)} for reason, count in reason_counts.items()]
    page.add_table(Table("excluded", "What training would leave out", exclusion_rows, "excluded.csv names each."))
    for add_section in (
        _add_file_sections,
        _add_label_sections,
        _add_pair_sections,
        _add_shortcut_section,
        _add_preprocessing_section,
    ):
        add_section(page, audit)
    page.write_html()


def _add_file_sections(page: Document, audit: AuditResults) -> None:
    for title, rows in [
        ("Rows with no file", audit.select_failed_rows(MISSING_FILE_REASON)),
        ("Unreadable files", audit.unreadable_rows),
    ]:
        if _add_heading_if_nonempty(page, title, len(rows), _MAX_FILE_NAMES, "excluded.csv"):
            listed_rows = pd.DataFrame({"Image": rows["image"], "Reason": audit.source.failures[rows.index]})[
                :_MAX_FILE_NAMES
            ]
            page.add_table(Table(title.lower().replace(" ", "_"), title, listed_rows.to_dict("records")))
    if _add_heading_if_nonempty(page, "Files with no row", len(audit.paths_without_row), _MAX_IMAGES, "unlisted.csv"):
        page.add_image_grid(
            [(encode_image_row(_load_thumbnail(path)), [path]) for path in audit.paths_without_row[:_MAX_IMAGES]]
        )
    failed_crops = audit.select_failed_rows(NO_FIELD_REASON)
    if _add_heading_if_nonempty(
        page, "Failed crops, which are left out", len(failed_crops), _MAX_IMAGES, "excluded.csv"
    ):
        page.add_image_grid([_render_original(row) for row in failed_crops[:_MAX_IMAGES].to_dict("records")])
    if _add_heading_if_nonempty(page, "Doubtful crops", len(audit.crop_warnings), _MAX_IMAGES, "crops.csv"):
        crops = audit.crop_warnings[:_MAX_IMAGES].items()
        page.add_image_grid(
            [
                _render_before_and_after(
                    audit.source, row, DUPLICATE_SEARCH_PREPROCESS, f"{reason}; {audit.describe_row_outcome(row)}"
                )
                for row, reason in crops
            ]
        )


def _add_label_sections(page: Document, audit: AuditResults) -> None:
    rows = audit.select_excluded_rows(CONTRADICTORY_LABEL_REASON, CONFLICTING_ROWS_REASON)
    if _add_heading_if_nonempty(
        page, "Contradictory labels, which are left out", len(rows), _MAX_IMAGES, "excluded.csv"
    ):
        page.add_image_grid([_render_original(row, row["reason"]) for row in rows[:_MAX_IMAGES].to_dict("records")])
    if _add_heading_if_nonempty(
        page, "One photograph with two labels", len(audit.label_conflict_pairs), _MAX_PAIRS, "duplicates.csv"
    ):
        page.add_paragraph(
            f"{audit.describe_pair_outcomes(audit.label_conflict_pairs)} Correct the label in the table."
        )
        page.add_image_grid(_render_pairs(audit.label_conflict_pairs, audit))
    page.add_heading("Classes")
    splits = [split for split in SPLITS if split in audit.class_sizes] or list(audit.class_sizes.columns)
    size_rows = [
        {"Class": name}
        | {split: int(row[split]) for split in splits}
        | {"Too small": "yes" if audit.is_small_class[name] else ""}
        for name, row in audit.class_sizes.iterrows()
    ]
    note = (
        f"Too small is under {MIN_PATIENTS_PER_CLASS} patients in {audit.scored_split or 'the whole cohort'}. "
        "K-fold (datamodule.fold) "
        "tests on every patient outside a given test set."
    )
    page.add_table(Table("classes", "Patients with each class", size_rows, f"{note} {audit.cohort.splitting}"))


def _add_pair_sections(page: Document, audit: AuditResults) -> None:
    for kind, title in PAIR_TITLES.items():
        links = audit.links[audit.links["kind"] == kind]
        if _add_heading_if_nonempty(page, title, len(links), _MAX_PAIRS, "duplicates.csv"):
            page.add_paragraph(f"{audit.describe_pair_outcomes(links)} The least certain come first.")
            page.add_image_grid(_render_pairs(links, audit))
    overlap = audit.overlap
    if overlap is not None and _add_heading_if_nonempty(
        page, "Also in the second cohort", len(overlap), _MAX_PAIRS, "overlap.csv"
    ):
        page.add_paragraph("The second cohort is on the right. With these patients, it is not external.")
        page.add_image_grid(_render_pairs(overlap, audit, with_outcomes=False))


def _add_shortcut_section(page: Document, audit: AuditResults) -> None:
    page.add_heading("Shortcuts")
    rows_by_class: dict[str, dict[str, object]] = {}
    for shortcut in audit.shortcuts:
        rows_by_class.setdefault(shortcut.label, {"Class": shortcut.label})[shortcut.trait.capitalize()] = (
            shortcut.auroc
        )
    note = (
        "A small decision tree sees one trait and no retina, "
        f"and is scored on {SHORTCUT_FOLD_COUNT} folds of patients. 0.5 is "
        f"chance; a shortcut has its whole 95% interval above {STRONG_SHORTCUT_AUROC}. Traits that never vary, "
        "and classes of under "
        f"{MIN_PATIENTS_PER_CLASS} patients, are left out."
    )
    page.add_table(Table("shortcuts", "AUROC from one trait alone", list(rows_by_class.values()), note))
    if not rows_by_class:
        page.add_paragraph("No trait varies, or no class has enough patients.")
    strong_shortcuts = sorted(
        (shortcut for shortcut in audit.shortcuts if shortcut.is_strong), key=lambda shortcut: -shortcut.auroc["value"]
    )
    for shortcut in strong_shortcuts[:_MAX_SHORTCUTS]:
        page.add_paragraph(
            f"The {shortcut.trait} alone predicts {shortcut.label} with an AUROC of {format_estimate(shortcut.auroc)}. "
            "A model may learn that instead of the disease.",
            "caution",
        )
        page.add_image_grid(list(_iter_shortcut_examples(audit, shortcut)))


def _iter_shortcut_examples(audit: AuditResults, shortcut: Shortcut) -> Iterator[_CaptionedImage]:
    """Yield two images each for the trait values with the highest and the lowest prevalence of the class."""
    y = audit.labels[shortcut.label].dropna()
    trait_values = audit.confounders[shortcut.trait].loc[y.index].astype(str).agg(" by ".join, axis=1)
    counts = y.groupby(trait_values).agg(["sum", "size"])
    smoothed_prevalence = (counts["sum"] + 10 * y.mean()) / (counts["size"] + 10)
    sorted_values = smoothed_prevalence.sort_values().index
    for value in (sorted_values[-1], sorted_values[0]):
        prevalence_text = f"{counts['sum'][value]:.0f} of {counts['size'][value]} are {shortcut.label}"
        title = "This border" if shortcut.trait == "border shape" else value or "Not given"
        rows = audit.source_table.loc[trait_values.index[trait_values == value][:2]]
        yield encode_image_row(*map(_load_thumbnail, rows["_path"])), [f"{title}: {prevalence_text}", *rows["image"]]


def _add_preprocessing_section(page: Document, audit: AuditResults) -> None:
    page.add_heading("Before and after preprocessing")
    page.add_paragraph("A sample, stratified by label. The image on the right is the network's input.")
    table = audit.cohort.table.sort_values("image", key=lambda names: names.map(compute_fingerprint))
    sample = table.groupby("label").cumcount().sort_values(kind="stable").index[: 2 * _MAX_IMAGES]
    page.add_image_grid(
        [_render_before_and_after(audit.source, row, audit.preprocess, table["label"][row]) for row in sample]
    )


def _add_heading_if_nonempty(page: Document, title: str, count: int, max_count: int, file_name: str) -> bool:
    """Add a heading if `count` is positive, with a note if it exceeds `max_count`. Return whether one was added."""
    if count:
        page.add_heading(title)
    if count > max_count:
        page.add_paragraph(f"{max_count} of {count:,} are shown. {file_name} has all.", "note")
    return bool(count)


def _render_pairs(links: pd.DataFrame, audit: AuditResults, with_outcomes: bool = True) -> list[_CaptionedImage]:
    """With `with_outcomes`, both images are rows of `audit`, and each caption states the row's outcome."""

    def format_caption(link: dict[str, Any], suffix: str) -> str:
        image, patient, label = (link[f"{name}_{suffix}"] for name in ("image", "patient", "label"))
        outcome = audit.describe_row_outcome(link[suffix]) if with_outcomes else ""
        return ", ".join(filter(None, [image, f"patient {patient}" if patient != image else "", label, outcome]))

    partition = audit.source.cache.get_partition(DUPLICATE_SEARCH_PREPROCESS)
    return [
        (
            encode_image_row(partition.read_pixels(link["digest_a"]), partition.read_pixels(link["digest_b"])),
            [format_caption(link, "a"), format_caption(link, "b"), f"Score {link['score']:.2f}"],
        )
        for link in links[::-1][:_MAX_PAIRS].to_dict("records")
    ]


def _render_original(row: dict[str, str], *extra_lines: str) -> _CaptionedImage:
    return encode_image_row(_load_thumbnail(row["_path"])), [row["image"], *extra_lines]


def _render_before_and_after(
    source: CachedCohort, row_index: int, preprocess: Preprocess, caption: str
) -> _CaptionedImage:
    row = source.table.loc[row_index]
    preprocessed = _resize_and_pad(source.cache.get_partition(preprocess).read_pixels(source.digests[row_index]))
    return encode_image_row(_load_thumbnail(row["_path"]), preprocessed), [row["image"], caption]


def _load_thumbnail(path: str) -> Pixels:
    """Return a thumbnail of the image at `path`, or a gray square if it is unreadable."""
    try:
        photograph = Photograph(read_bytes(Path(path)))
        return _resize_and_pad(
            photograph.decode_pixels(photograph.list_reductions(DUPLICATE_SEARCH_PREPROCESS.size)[0])
        )
    except UnreadableImageError:
        return np.full(DUPLICATE_SEARCH_PREPROCESS.shape, 128, np.uint8)


def _resize_and_pad(pixels: Pixels) -> Pixels:
    """Resize `pixels` to fit a gray square, preserving the aspect ratio."""
    height, width = (
        max(1, length * DUPLICATE_SEARCH_PREPROCESS.size // max(pixels.shape[:2])) for length in pixels.shape[:2]
    )
    square, top, left = (
        np.full(DUPLICATE_SEARCH_PREPROCESS.shape, 128, np.uint8),
        (DUPLICATE_SEARCH_PREPROCESS.size - height) // 2,
        (DUPLICATE_SEARCH_PREPROCESS.size - width) // 2,
    )
    square[top : top + height, left : left + width] = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    return square
