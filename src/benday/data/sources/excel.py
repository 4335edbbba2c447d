"""Excel's and LibreOffice's workbooks."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benday.base.errors import InputError
from benday.base.extras import import_extra
from benday.data.sources.separated import spreadsheet_cell
from benday.data.tables.decoding import opened
from benday.data.tables.formats import ReadOptions, TableFormat
from benday.data.tables.sheets import Sheet
from benday.data.tables.table import ErrorCell, Table, cell_of


class Workbook(TableFormat):
    """Reads the one visible sheet that has the wanted columns. A formula's cell has its last computed value."""

    suffixes = (".xlsx", ".xlsm", ".xls", ".ods")

    def read(self, path: Path, options: ReadOptions) -> Table:
        name = repr(str(path))
        sheets = {
            title: Sheet(name, partial(_rows, values), options, ",", unit="row")
            for title, values in _visible_sheets(path).items()
        }
        sheets = {title: sheet for title, sheet in sheets.items() if sheet.table.header}
        if not sheets:
            return Table(name, [])
        most_found = max(sheet.fit[0] for sheet in sheets.values())
        title, *rivals = (title for title, sheet in sheets.items() if sheet.fit[0] == most_found)
        if rivals and (most_found or not options.wanted):
            raise InputError(
                f"{name} has examples on several sheets: {[title, *rivals]!r:.200}. Save the one that you mean as a "
                "file of its own, or hide the others."
            )
        if others := [other for other in sheets if other != title]:
            options.notes.append(f"Only the sheet {title!r} of {name} is read, and not {others!r:.200}.")
        sheets[title].read()
        return sheets[title].checked_table()


def _visible_sheets(path: Path) -> dict[str, list[list[Any]]]:
    calamine = import_extra("python_calamine", "data", "Reading a workbook")
    with opened(path) as file:
        try:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
            return {
                sheet.name: _values_of(workbook.get_sheet_by_name(sheet.name, load_merged_cells=False), calamine)
                for sheet in workbook.sheets_metadata
                if sheet.visible == calamine.SheetVisibleEnum.Visible and sheet.typ == calamine.SheetTypeEnum.WorkSheet
            }
        except calamine.CalamineError as error:
            raise InputError(
                f"{str(path)!r} cannot be read as a workbook: {error}. Save it again with no password, or as CSV."
            ) from error


def _values_of(sheet: Any, calamine: Any) -> list[list[Any]]:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)  # or else an error reads as an empty cell
    return [[ErrorCell(cell.value) if isinstance(cell, calamine.CellError) else cell for cell in row] for row in rows]


def _cell(value: Any) -> str:
    if isinstance(value, ErrorCell):
        return value
    if isinstance(value, str):
        return spreadsheet_cell(value.replace("\r\n", "\n"))
    is_whole_number = isinstance(value, float) and value.is_integer()  # a workbook has no integers
    return cell_of(int(value) if is_whole_number else value)


def _rows(values: list[list[Any]]) -> Iterator[tuple[int, list[str]]]:
    for number, row in enumerate(values, 1):
        if any(cells := list(map(_cell, row))):
            yield number, cells
