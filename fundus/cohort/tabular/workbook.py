"""Read the worksheets of a workbook as rows of strings."""

import datetime
import zipfile
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fundus.cohort.labels.label import normalize_text
from fundus.core.errors import UserError, format_truncated_list

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_worksheets(path: Path, tab: str | None, max_bytes: int) -> dict[str, list[list[str]]]:
    """Return the rows of the worksheet named `tab` or, without one, of all visible worksheets."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > max_bytes:
                    raise UserError(f"{path} unpacks to more than the size limit ({max_bytes // 10**9} GB).")
        with open(path, "rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            worksheets = [metadata for metadata in workbook.sheets_metadata if metadata.typ == SheetTypeEnum.WorkSheet]
            visible_names = [metadata.name for metadata in worksheets if metadata.visible == SheetVisibleEnum.Visible]
            names = (
                [metadata.name for metadata in worksheets if normalize_text(metadata.name) == normalize_text(tab)]
                if tab
                else visible_names
            )
            if tab and not names:
                all_names = format_truncated_list((metadata.name for metadata in worksheets), 20)
                raise UserError(f"datamodule.tab={tab} names no worksheet of {path}; it has {all_names}.")
            load_merged_cells = path.suffix.lower() != ".ods"  # calamine lacks them for ODS
            return {
                name: _read_rows(
                    workbook.get_sheet_by_name(name, load_merged_cells=load_merged_cells), load_merged_cells
                )
                for name in names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise UserError(
            f"{path} cannot be read as a workbook: {error}. Save it again, with no password, or as CSV."
        ) from None


def _read_rows(worksheet: CalamineSheet, load_merged_cells: bool) -> list[list[str]]:
    """Return the cells as strings. A vertically merged cell, such as an id over two eyes, fills each of its rows."""
    rows = [list(map(_format_cell, row)) for row in worksheet.to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in worksheet.merged_cell_ranges if load_merged_cells else []:
        for row in rows[top + 1 : bottom + 1]:
            if left < len(row) and any(row):
                row[left] = rows[top][left]
    return rows


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() and abs(cell) < 2**53 else f"{cell:.15g}"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return str(cell.date())
    return str(cell)
