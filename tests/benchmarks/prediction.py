"""Prediction time from raw columns, against a scikit-learn pipeline with a network of the same size."""

import logging
import warnings
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nnspec
from tests.benchmarks.harness import get_data_directory, measure_min_seconds, print_table

HIDDEN_WIDTHS = [64, 64]


def train_models(frame, target):
    """Return an nnspec model, a scikit-learn pipeline, and the float32 frame that both were trained on."""
    numeric_columns = list(frame.select_dtypes("number"))
    categorical_columns = [name for name in frame if name not in numeric_columns]
    numeric_inputs = {name: {"type": "number", "bins": 0} for name in numeric_columns}
    spec = {
        "inputs": numeric_inputs | dict.fromkeys(categorical_columns, "category"),
        "hidden": HIDDEN_WIDTHS,
        "outputs": {target.name: "binary"},
        "training": {"epochs": 3},
    }
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
    transformer = make_column_transformer((StandardScaler(), numeric_columns), (encoder, categorical_columns))
    # With float32 columns, the whole pipeline runs in float32, as nnspec does.
    frame = frame.astype(dict.fromkeys(numeric_columns, np.float32))
    pipeline = make_pipeline(transformer, MLPClassifier(HIDDEN_WIDTHS, max_iter=3)).fit(frame, target)
    return nnspec.train(spec, frame.join(target)), pipeline, frame


def main():
    warnings.simplefilter("ignore")
    logging.getLogger("nnspec").setLevel(logging.ERROR)
    frame = pd.read_parquet(get_data_directory() / "splits" / "adult-train.parquet").dropna()
    model, pipeline, frame = train_models(frame, frame.pop("income"))
    single_row, large_frame = frame[:1], frame.sample(1_000_000, replace=True, random_state=0)
    polars_frame = pl.from_pandas(large_frame)
    cases = [
        ("One row, pandas", single_row, single_row, 300),
        ("One row, a dict (pandas for the peer)", single_row.iloc[0].to_dict(), single_row, 300),
        ("A million rows, pandas", large_frame, large_frame, 2),
        ("A million rows, Polars", polars_frame, polars_frame, 2),
    ]
    rows = []
    for name, nnspec_input, peer_input, repeat_count in cases:
        nnspec_seconds = measure_min_seconds(partial(model.predict, nnspec_input), repeat_count)
        peer_seconds = measure_min_seconds(partial(pipeline.predict_proba, peer_input), repeat_count)
        speedup = peer_seconds / nnspec_seconds
        rows.append((name, f"{nnspec_seconds * 1e3:,.2f}", f"{peer_seconds * 1e3:,.2f}", f"{speedup:.1f}x"))
    print_table(("Milliseconds", "nnspec", "scikit-learn", "Speedup"), rows)


if __name__ == "__main__":
    main()
