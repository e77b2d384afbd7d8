import io
import json
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import nnspec

SPECS = Path(__file__).parents[2] / "specs"
SHORT_TRAINING = {
    "training.epochs": 3,
    "claims.It misreads at most 2% of new digits.measured": "accuracy >= 0.96",
    "claims.Its probabilities can be relied on.measured": "log_loss <= 0.12",
}
"""The full run on MNIST takes over a minute."""


@pytest.mark.parametrize(
    ("name", "table", "overrides", "max_error"),
    [("income", "adult", {}, 0.15), ("digits", "mnist", SHORT_TRAINING, 0.04)],
    ids=["income", "digits"],
)
def test_bundled_spec_learns_and_predicts_the_same_in_a_new_process(
    shared_data, tmp_path, cli, name, table, overrides, max_error
):
    splits, model_path = shared_data / "splits", tmp_path / "model.safetensors"
    model = nnspec.train(nnspec.load_spec(SPECS / f"{name}.yaml", overrides, splits))
    model.save(model_path)
    (output,) = model.score("test").outputs.values()
    assert 1 - output.metrics["accuracy"] <= max_error
    check_result = cli("check", model_path, "--json")
    assert (check_result.status, {claim["passed"] for claim in json.loads(check_result.out)["claims"]}) == (
        0,
        {True},
    )
    test_path = splits / f"{table}-test.parquet"
    predict_result = subprocess.run(
        [sys.executable, "-m", "nnspec", "predict", model_path, test_path], capture_output=True, check=True
    )
    expected = model.predict(test_path)
    assert pl.read_csv(io.BytesIO(predict_result.stdout), schema=expected.schema).equals(expected)
