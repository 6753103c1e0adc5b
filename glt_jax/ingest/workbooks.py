"""Reads xlsx workbooks with calamine, after a scan of the sheet's XML has checked its size.

calamine allocates the whole rectangle that encloses a sheet's cells, and aborts the process if it
cannot, so one stray cell must be found first.
"""

import dataclasses
import re
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from xml.etree import ElementTree

import pandas as pd
import pyarrow as pa
import python_calamine

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names
from glt_jax.errors import InputError
from glt_jax.ingest.columns import make_names_unique
from glt_jax.ingest.dates import DAY
from glt_jax.ingest.headers import HeaderQuery, find_sections
from glt_jax.ingest.tables import MAX_BYTES, Document, SkippedLines, Table

UNCALCULATED = "formula with no stored value"
MAX_SHEET_CELLS = 30_000_000
# A rectangle of over _MAX_SPARSE_AREA cells must have a value in one of _MAX_AREA_PER_VALUE.
_MAX_SPARSE_AREA = 5_000_000
_MAX_AREA_PER_VALUE = 20
_MAX_METADATA_BYTES = 2**28
_CHUNK_SIZE = 2**24
_DAYS_FROM_1900_TO_1904 = 1462
_CELL_START = rb'<(?:\w+:)?c\s(?=[^>]*?\br="([A-Z]{1,3})(\d+)")'
_CELL_WITH_CONTENT = re.compile(_CELL_START + rb"[^>]*(?<!/)>")
_CELL_WITHOUT_RESULT = re.compile(
    _CELL_START + rb'(?![^>]*t="str")[^>]*><f\b[^>]*(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


class _Sheet(NamedTuple):
    name: str
    member_name: str
    is_visible: bool


def read_workbook(path: Path, config: DataConfig, query: HeaderQuery) -> Document:
    """Reads ``data.sheet`` or, if that is empty, the only visible sheet that has a header.

    Args:
        path: An xlsx or xlsm file.
        config: Supplies ``data.sheet`` and ``data.time_format``.
        query: What identifies a header.
    """
    query = dataclasses.replace(query, delimiters="\t")
    documents = {}
    errors = []
    with zipfile.ZipFile(path) as archive:
        _check_expanded_size(archive)
        sheets, is_1904 = _read_metadata(archive)
        for sheet in _select_sheets(sheets, config.sheet):
            rows = _read_rows(path, archive, sheet)
            skipped = SkippedLines()
            try:
                tables = _split_tables(rows, query, skipped)
            except InputError as error:
                errors.append((len(rows), error))
                continue
            format_name = f"xlsx, sheet {sheet.name!r}"
            documents[sheet.name] = Document(str(path), format_name, tables, skipped)

    if not documents:
        raise max(errors, key=lambda item: item[0])[1]  # The error of the longest sheet.
    if len(documents) > 1:
        raise InputError(
            f"The sheets {format_names(list(documents))} all contain data. "
            "Choose with --config.data.sheet=NAME."
        )
    (document,) = documents.values()
    if is_1904 and config.time_format == "excel":
        for table in document.tables:
            table.time_origin = _DAYS_FROM_1900_TO_1904 * DAY
    return document


def _check_expanded_size(archive: zipfile.ZipFile) -> None:
    """The sizes are those that the archive declares. calamine loads shared strings whole."""
    for member in archive.infolist():
        is_loaded_whole = re.search(r"(?:sharedStrings|styles|workbook)\.xml", member.filename)
        limit = _MAX_METADATA_BYTES if is_loaded_whole else MAX_BYTES
        if member.file_size > limit:
            raise InputError(
                f"The workbook's {member.filename} expands to {member.file_size:,} bytes, over the "
                f"limit of {limit:,}. Export less data."
            )


def _read_metadata(archive: zipfile.ZipFile) -> tuple[list[_Sheet], bool]:
    """Returns the worksheets, and whether the workbook counts days from 1904."""
    workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    member_names = {
        item.attrib["Id"]: str(PurePosixPath("/xl", item.attrib["Target"])).lstrip("/")
        for item in relationships
        if item.attrib["Type"].endswith("/worksheet")
    }
    sheets = []
    for sheet in workbook.iterfind("{*}sheets/{*}sheet"):
        is_visible = sheet.get("state", "visible") == "visible"
        for attribute, value in sheet.items():
            if attribute.endswith("}id") and value in member_names:
                sheets.append(_Sheet(sheet.attrib["name"], member_names[value], is_visible))
    properties = workbook.find("{*}workbookPr")
    return sheets, properties is not None and properties.get("date1904") in ("1", "true")


def _select_sheets(sheets: list[_Sheet], name: str) -> list[_Sheet]:
    if name:
        selected = [sheet for sheet in sheets if sheet.name == name]
    else:
        selected = [sheet for sheet in sheets if sheet.is_visible]
    if not selected:
        names = format_names([sheet.name for sheet in sheets])
        raise InputError(f"data.sheet is {name!r}, but the sheets are {names}.")
    return selected


def _scan_sheet(archive: zipfile.ZipFile, sheet: _Sheet) -> list[tuple[int, int]]:
    """Checks the sheet's size. Returns the row and column indices of formulas with no result."""
    row_count = column_count = value_count = 0
    last_column = b""
    uncalculated_cells = []
    remainder = b""
    with archive.open(sheet.member_name) as file:
        while chunk := file.read(_CHUNK_SIZE):
            complete_rows, separator, remainder = (remainder + chunk).rpartition(b"row>")
            if not separator and len(remainder) > _CHUNK_SIZE:
                raise InputError(f"Sheet {sheet.name!r} has a row of over {_CHUNK_SIZE:,} bytes.")
            references = _CELL_WITH_CONTENT.findall(complete_rows)
            value_count += len(references)
            row_count = max([row_count, *{int(row) for _, row in references}])
            columns = {column for column, _ in references}
            last_column = max([last_column, *columns], key=_parse_column_number)
            column_count = _parse_column_number(last_column)
            if row_count * column_count > MAX_SHEET_CELLS:
                break
            if b"<f" in complete_rows:
                for column, row in _CELL_WITHOUT_RESULT.findall(complete_rows):
                    uncalculated_cells.append((int(row) - 1, _parse_column_number(column) - 1))

    limit = min(MAX_SHEET_CELLS, max(_MAX_SPARSE_AREA, _MAX_AREA_PER_VALUE * value_count))
    if row_count * column_count > limit:
        raise InputError(
            f"Sheet {sheet.name!r} extends to column {last_column.decode()} and row {row_count:,}, "
            f"which is over the limit of {limit:,} cells for this sheet. Delete any stray cell, "
            "choose another sheet with --config.data.sheet=NAME, or save it as CSV."
        )
    return uncalculated_cells


def _parse_column_number(letters: bytes) -> int:
    """Converts A to 1 and AA to 27."""
    number = 0
    for letter in letters:
        number = 26 * number + letter - ord("A") + 1
    return number


def _read_rows(path: Path, archive: zipfile.ZipFile, sheet: _Sheet) -> list[list[object]]:
    """Returns the sheet's rectangle, starting at A1."""
    uncalculated_cells = _scan_sheet(archive, sheet)
    with python_calamine.CalamineWorkbook.from_path(path) as workbook:
        worksheet = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
        cells = worksheet.to_python(skip_empty_area=False, preserve_errors=True)
    rows = [[_convert_cell(cell) for cell in row] for row in cells]
    for row_index, column_index in uncalculated_cells:
        if row_index < len(rows) and column_index < len(rows[row_index]):
            rows[row_index][column_index] = UNCALCULATED
    return rows


def _convert_cell(cell: object) -> object:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)  # A tag, a label or a year must convert to text without ".0".
    return cell.value if isinstance(cell, python_calamine.CellError) else cell


def _split_tables(
    rows: list[list[object]], query: HeaderQuery, skipped: SkippedLines
) -> list[Table]:
    to_spaces = str.maketrans('\t\r\n"', "    ")
    lines = ["\t".join(str(cell).translate(to_spaces) for cell in row) for row in rows]
    tables = []
    for section in find_sections(pa.array(lines, pa.large_string()), query, skipped):
        cells = pd.DataFrame(
            rows[section.start : section.stop],
            index=pd.RangeIndex(section.start + 1, section.stop + 1),
            columns=make_names_unique(section.header.names),
            dtype=object,
        )
        tables.append(Table(cells))
    return tables
