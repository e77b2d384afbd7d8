"""Reading of Excel and OpenDocument workbooks."""

import logging
from pathlib import Path

import fastexcel
import polars as pl

from nnspec.data.readers.batch import POINT_GROUPED, RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ReadRequest
from nnspec.data.readers.layout import HEAD_ROW_COUNT, TableLayout, TextRow, detect_layout, trim_row
from nnspec.data.readers.row_parser import RowParser
from nnspec.data.readers.workbook_size import validate_xls_size, validate_zipped_size
from nnspec.errors import Location, NnspecError, suggest_name

logging.getLogger("fastexcel").addHandler(logging.NullHandler())  # It logs a warning for every empty column.


def read_workbook(path: Path, request: ReadRequest, metadata: SourceMetadata, is_zipped: bool) -> RawBatch:
    """Read one worksheet as a single batch. `is_zipped` is true for xlsx and ods, and false for xls."""
    (validate_zipped_size if is_zipped else validate_xls_size)(path, metadata.source)
    try:
        workbook = fastexcel.read_excel(path.read_bytes())
        sheet_name, layout = _select_worksheet(workbook, request, metadata.source)
        rows, numeric_mask = _read_text_rows(workbook, sheet_name)
    except fastexcel.FastExcelError as error:
        message = f"cannot be read as a workbook: {str(error).splitlines()[0]}"
        raise NnspecError(
            message, "Save it again as .xlsx, without a password.", Location(metadata.source)
        ) from None
    # The decimal mark is inferred from text cells alone, and applies only to them.
    text_head = [
        ["" if is_numeric else cell for cell, is_numeric in zip(row, row_mask, strict=False)]
        for row, row_mask in zip(rows, numeric_mask.head(HEAD_ROW_COUNT).rows(), strict=False)
    ]
    batch = RowParser(layout, text_head, metadata).build_batch(
        list(enumerate(rows, 1))[layout.start :], is_last=True
    )
    for name, column_mask in zip(layout.names, numeric_mask[batch.line_numbers - 1], strict=False):
        cells = batch.columns[name]
        if metadata.decimal_mark == "," or "," in "".join(cells) or any(map(POINT_GROUPED.match, cells)):
            batch.columns[name] = [
                float(cell) if is_numeric and "." in cell else cell
                for cell, is_numeric in zip(cells, column_mask, strict=True)
            ]
    return batch


def _select_worksheet(
    workbook: fastexcel.ExcelReader, request: ReadRequest, source: str
) -> tuple[str, TableLayout]:
    """Return the worksheet `data.sheet` or, by default, the first with the most requested columns."""
    requested, names = request.options.sheet, workbook.sheet_names
    if requested is not None and requested not in names and len(names) > 1:
        raise NnspecError(
            f"no sheet is named {requested!r}", suggest_name(requested, names), Location(source)
        )
    heads = {
        name: _convert_to_rows(_load_cells(workbook, name, "string", HEAD_ROW_COUNT))
        for name in names
        if requested not in names or name == requested
    }
    nonempty_heads = {name: head for name, head in heads.items() if any(map(trim_row, head))} or heads
    layouts = {name: detect_layout(head, request, source) for name, head in nonempty_heads.items()}
    name = max(layouts, key=lambda name: (layouts[name].match_count, len(layouts[name].names) > 1))
    if len(layouts) > 1:
        logging.getLogger("nnspec").info("%s: read the sheet %r; `data.sheet` chooses another", source, name)
    return name, layouts[name]


def _load_cells(
    workbook: fastexcel.ExcelReader, name: str, dtype: fastexcel.DType, row_count: int | None = None
) -> pl.DataFrame:
    return workbook.load_sheet(name, header_row=None, skip_rows=0, n_rows=row_count, dtypes=dtype).to_polars()


def _read_text_rows(workbook: fastexcel.ExcelReader, name: str) -> tuple[list[TextRow], pl.DataFrame]:
    """Return every cell as text at full precision, and a mask of the cells that are stored as numbers."""
    # fastexcel converts numeric cells to Booleans, and gives null for text cells.
    numeric_mask = _load_cells(workbook, name, "boolean").select(pl.all().is_not_null())
    # It rounds fractions when it converts them to strings, so those are formatted from the floats.
    exact_columns = (
        pl.when(numeric_mask[column.name] & (column != column.floor()))
        .then(column.cast(pl.String))
        .otherwise(pl.col(column.name))
        for column in _load_cells(workbook, name, "float")
        if column.count()
    )
    return _convert_to_rows(_load_cells(workbook, name, "string").with_columns(exact_columns)), numeric_mask


def _convert_to_rows(frame: pl.DataFrame) -> list[TextRow]:
    # Empty rows share one short list, so that one cell far below the table costs little memory.
    rows = [["", ""][: frame.width]] * frame.height
    if not frame.is_empty():
        nonempty_indices = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series().arg_true()
        for index, row in zip(
            nonempty_indices, frame[nonempty_indices].fill_null("").iter_rows(), strict=True
        ):
            rows[index] = list(row)
    return rows
