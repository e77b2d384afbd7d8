"""Claim counts with exposure, against a Poisson GLM and LightGBM: `python -m tests.benchmarks.insurance`.

It reads `tables/motorcycle-insurance.csv.gz` under `NNSPEC_DATA`, and needs `pip install lightgbm`. Each seed
draws its own 80/20 split. Every model sees the same rows, without those of zero duration, and without the
column `skadkost`, which is the claims' cost and so reveals the target.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import nnspec
from nnspec.data.schema_inference.inferred_spec import infer_spec

TARGET, EXPOSURE = "antskad", "duration"
NUMBERS, CATEGORIES = ["agarald", "fordald"], ["kon", "zon", "mcklass", "bonuskl"]
FEATURES = NUMBERS + CATEGORIES
SEEDS = (0, 1, 2)


def fit_nnspec(train, seed):
    """Train the spec that `init` writes for the features, with the output's loss and exposure added."""
    spec = infer_spec(train[[*FEATURES, TARGET]], TARGET, "number")
    spec["outputs"] = {TARGET: {"type": "number", "loss": "poisson", "exposure": EXPOSURE}}
    spec["training"] |= {"seed": seed}
    model = nnspec.train(spec, train)
    return lambda rows: model.predict(rows)[TARGET].to_numpy()


def fit_glm(train, alpha):
    encoder = make_column_transformer((StandardScaler(), NUMBERS), (OneHotEncoder(), CATEGORIES))
    model = make_pipeline(encoder, PoissonRegressor(alpha=alpha, solver="newton-cholesky"))
    model.fit(train, train[TARGET] / train[EXPOSURE], poissonregressor__sample_weight=train[EXPOSURE])
    return lambda rows: model.predict(rows) * rows[EXPOSURE].to_numpy()


def fit_lightgbm(train, seed):
    model = LGBMRegressor(objective="poisson", random_state=seed, verbose=-1, n_jobs=1)
    model.fit(train[FEATURES], train[TARGET] / train[EXPOSURE], sample_weight=train[EXPOSURE])
    return lambda rows: model.predict(rows[FEATURES]) * rows[EXPOSURE].to_numpy()


MODELS = {
    "nnspec": fit_nnspec,
    "PoissonRegressor": lambda train, _: fit_glm(train, alpha=1.0),
    "PoissonRegressor, alpha 1e-4": lambda train, _: fit_glm(train, alpha=1e-4),
    "LightGBM": fit_lightgbm,
}


def main():
    frame = pd.read_csv(Path(os.environ["NNSPEC_DATA"]) / "tables" / "motorcycle-insurance.csv.gz")
    frame = frame[frame[EXPOSURE] > 0].astype({"kon": "category"})
    splits = [train_test_split(frame, test_size=0.2, random_state=seed) for seed in SEEDS]
    print(f"{'':30} mean test deviance (each seed); predicted / actual training claims")
    for name, fit_model in MODELS.items():
        deviances, ratios = [], []
        for seed, (train, test) in zip(SEEDS, splits, strict=True):
            predict = fit_model(train, seed)
            deviances.append(mean_poisson_deviance(test[TARGET], predict(test)))
            ratios.append(predict(train).sum() / train[TARGET].sum())
        print(f"{name:30} {np.mean(deviances):.5f} {np.round(deviances, 5)}; {np.round(ratios, 3)}")


if __name__ == "__main__":
    main()
