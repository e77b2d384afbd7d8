import json

import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec import NnspecError
from nnspec.data.splits import DataSources
from nnspec.training.tuning import _generate_folds
from tests.training.specs import make_ring_data, make_ring_spec

SPEC = """\
# A ring.
inputs: {a: number, b: number}
hidden: [8]  # small
outputs: {inside: binary}
data: {train: ring.csv}
training: {epochs: 30, optimizer: sgd}
"""


def test_tune_ranks_trials_and_writes_the_best_spec(tmp_path, cli):
    pl.DataFrame(make_ring_data()).write_csv(tmp_path / "ring.csv")
    (tmp_path / "ring.yaml").write_text(SPEC)
    best = tmp_path / "elsewhere" / "best.yaml"
    arguments = [
        "tune",
        tmp_path / "ring.yaml",
        "--grid",
        "training.learning_rate=1e38,1e-6,0.5",
        "--folds",
        2,
        "--seeds",
        2,
    ]
    table = cli(*arguments, "-o", best).out.splitlines()
    assert [line.split()[:2] for line in table[2:]] == [["1", "0.5"], ["2", "1e-06"], ["3", "1e+38"]]
    assert "overflowed" in table[-1]
    assert "# small" in best.read_text()
    best_spec = nnspec.load_spec(best)
    assert (best_spec.training.learning_rate, best_spec.data_files[0].resolve()) == (
        0.5,
        tmp_path / "ring.csv",
    )
    trials = json.loads(cli(*arguments, "--json", "--metric", "accuracy").out)["trials"]
    assert trials[0]["settings"] == {"training.learning_rate": 0.5}
    assert len(trials[0]["scores"]["accuracy"]) == 4


@pytest.mark.parametrize("seed", [0, 1])
def test_folds_cover_the_training_rows_and_exclude_the_test_rows(seed):
    sources = DataSources(nnspec.load_spec(make_ring_spec(data={"test": 0.2})), make_ring_data())
    test, folds = sources.load_splits(0).test.line_numbers, list(_generate_folds(sources, seed, 4))
    assert sorted(np.concatenate([test, *(fold.test.line_numbers for fold in folds)])) == list(range(1, 301))
    for fold in folds:
        assert sorted(
            np.concatenate([test, *(table.line_numbers for table in fold.tables.values())])
        ) == list(range(1, 301))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metric": "rmse"}, "no metric 'rmse'"),
        ({"output": "insde"}, "Did you mean 'inside'"),
        ({"grid": {"training.epochs": []}}, "got 0"),
        ({"grid": {"training.epoch": [1]}}, "epochs"),
        ({"folds": 301}, "cannot make 301 folds"),
    ],
)
def test_tune_rejects_invalid_arguments(arguments, message):
    with pytest.raises(NnspecError, match=message):
        nnspec.tune(make_ring_spec(), data=make_ring_data(), **arguments)
