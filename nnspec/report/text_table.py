"""Plain-text tables for a terminal."""

from collections.abc import Container, Sequence

from nnspec.errors import escape_controls


def format_table(rows: Sequence[Sequence[object]], right_aligned: Container[int] = ()) -> str:
    """Return `rows` as an indented table. `right_aligned` holds column indices."""
    from rich.cells import cell_len

    cells = [list(map(escape_controls, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def pad_cell(column_index: int, text: str) -> str:
        padding = " " * (widths[column_index] - cell_len(text))
        return padding + text if column_index in right_aligned else text + padding

    lines = ("  ".join(map(pad_cell, range(len(row)), row, strict=True)) for row in cells)
    return "\n".join(f"  {line.rstrip()}" for line in lines)
