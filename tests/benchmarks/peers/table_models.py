"""Fit CatBoost or RealMLP with its defaults: `table_models.py catboost|realmlp TASK TRAIN.parquet`."""

import sys

import pandas as pd


def fit_catboost(inputs, targets, categories, is_regression):
    from catboost import CatBoostClassifier, CatBoostRegressor

    estimator_type = CatBoostRegressor if is_regression else CatBoostClassifier
    estimator_type(verbose=False, allow_writing_files=False, cat_features=categories).fit(inputs, targets)


def fit_realmlp(inputs, targets, categories, is_regression):
    from pytabkit import RealMLP_TD_Classifier, RealMLP_TD_Regressor

    if is_regression:
        estimator = RealMLP_TD_Regressor(device="cpu")
    else:
        estimator = RealMLP_TD_Classifier(device="cpu", val_metric_name="cross_entropy", use_ls=False)
    # RealMLP rejects missing numbers.
    imputed = inputs.fillna(inputs.median(numeric_only=True))
    estimator.fit(imputed, targets.to_numpy(), cat_col_names=categories)


def main():
    peer, task, path = sys.argv[1:]
    inputs = pd.read_parquet(path)
    targets = inputs.pop("target")
    categories = list(inputs.select_dtypes(exclude="number"))
    inputs[categories] = inputs[categories].astype(object).fillna("missing").astype(str)
    fit_peer = {"catboost": fit_catboost, "realmlp": fit_realmlp}[peer]
    fit_peer(inputs, targets, categories, is_regression=task == "regression")


if __name__ == "__main__":
    main()
