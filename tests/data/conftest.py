import numpy as np
import pytest

from nnspec.data.core.table import CategoricalColumn
from nnspec.data.readers import delimited
from nnspec.data.readers.tables import read_table
from nnspec.spec.loading import load_spec


def convert_to_list(cells):
    if isinstance(cells, CategoricalColumn):
        return [None if code < 0 else cells.values[code] for code in cells.codes]
    rows = np.where(np.isnan(cells), None, cells).tolist()
    return [row[0] for row in rows] if cells.shape[1] == 1 else rows


@pytest.fixture(scope="session")
def read(tmp_path_factory):
    """`read(source, x="number")` returns each column as a list. A str or bytes source is a file's content."""
    path = tmp_path_factory.mktemp("reading") / "table.csv"

    def read_columns(source, options=None, columns=None, **inputs):
        if isinstance(source, str | bytes):
            path.write_bytes(source.encode() if isinstance(source, str) else source)
            source = path
        spec = load_spec({"inputs": inputs, "outputs": {"target": "number"}, "data": options or {}})
        table = read_table(source, spec, outputs="optional", columns=columns)
        return {name: convert_to_list(cells) for name, cells in table.column_data.items()}

    return read_columns


@pytest.fixture(params=["python", "polars"])
def csv_backend(request, monkeypatch):
    """Run a test with the `csv` module, and with the Polars fast path enabled for every block size."""
    if request.param == "polars":
        monkeypatch.setattr(delimited, "MIN_POLARS_BLOCK_SIZE", 0)
