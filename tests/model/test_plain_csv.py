import numpy as np
import pytest

from nnspec.data.core.table import CategoricalColumn
from nnspec.data.core.writers import to_polars_frame, write_frames
from nnspec.model.plain_csv import MAX_CELLS, format_plain_csv


def build_class_column(*labels):
    return CategoricalColumn(list(labels), np.arange(len(labels), dtype=np.int32))


@pytest.mark.parametrize("labels", [["Adélie", "<=50K", "a b (c)", "NA", "07"], [0, -1, 10**15]])
@pytest.mark.parametrize(("suffix", "separator"), [(".csv", ","), (".tsv", "\t")])
def test_plain_csv_equals_the_general_writer(labels, suffix, separator, tmp_path):
    rng = np.random.default_rng(0)
    random_values = rng.integers(2**32, size=3000, dtype=np.uint32).view(np.float32)
    round_values = np.float32([0, -0.0, 0.5, 16777216, *10.0 ** np.arange(-45, 38)])
    values = np.concatenate([random_values[np.isfinite(random_values)], round_values])
    codes = rng.integers(len(labels), size=len(values), dtype=np.int32)
    columns = {"y": CategoricalColumn(labels, codes), "y_probability": values}
    path = tmp_path / f"expected{suffix}"
    write_frames([to_polars_frame(columns)], path)
    assert format_plain_csv(columns, separator).splitlines() == path.read_text("utf-8").splitlines()


@pytest.mark.parametrize(
    "columns",
    [
        *(
            {"y": build_class_column("a", label)}
            for label in ("=1", "-a", " =1", "a,b", 'a"', "a\n", "\x1b", "")
        ),
        {"y": build_class_column("a", 1)},
        {"y": build_class_column(False, True)},
        {"@y": np.float32([1])},
        {"y": np.float32([np.nan])},
        {"y": np.float64([1])},
        {"y": np.zeros(MAX_CELLS + 1, np.float32)},
    ],
)
def test_other_columns_are_left_to_the_general_writer(columns):
    assert format_plain_csv(columns, ",") is None
