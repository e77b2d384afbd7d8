"""Trains a scikit-learn model with its defaults. Arguments: TRAIN TEST TARGET TASK MODEL.

Prints the scoring time in seconds, for the caller to subtract, then the error and the log loss.
"""

import json
import sys
import time
import warnings

import polars as pl
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler


def build_mlp_pipeline(frame, is_classification, **options):
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    categorical_columns = [name for name, dtype in frame.schema.items() if not dtype.is_numeric()]
    if frame.width > 200:
        # Standardising each pixel separately would lower the peer's accuracy.
        encoder = FunctionTransformer(lambda pixels: pixels.to_numpy().astype("float32") / 255)
    else:
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        encoder = ColumnTransformer(
            [("categorical", one_hot, categorical_columns)],
            remainder=make_pipeline(SimpleImputer(), StandardScaler()),
        )
    if is_classification:
        return make_pipeline(encoder, MLPClassifier(random_state=0, **options))
    regressor = TransformedTargetRegressor(
        MLPRegressor(random_state=0, **options), transformer=StandardScaler()
    )
    return make_pipeline(encoder, regressor)


def build_boosting_pipeline(is_classification):
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    estimator_class = HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    categorical_encoder = FunctionTransformer(
        lambda frame: frame.with_columns(pl.col(pl.String).cast(pl.Categorical))
    )
    return make_pipeline(categorical_encoder, estimator_class(random_state=0))


def build_text_pipeline(model_name):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier

    vectorizer_options, classifier = {
        "words": ({"ngram_range": (1, 2)}, LogisticRegression(alpha=0.1)),
        "characters": ({"analyzer": "char_wb", "ngram_range": (2, 5)}, LogisticRegression(alpha=0.1)),
        "early_stopping": ({}, MLPClassifier(random_state=0, early_stopping=True)),
    }[model_name]
    return make_pipeline(
        FunctionTransformer(pl.DataFrame.to_series),
        TfidfVectorizer(sublinear_tf=True, **vectorizer_options),
        classifier,
    )


def main(train_path, test_path, target, task, model_name):
    warnings.simplefilter("ignore")
    train, is_classification = pl.read_parquet(train_path), task != "regression"
    train_targets = train.drop_in_place(target)
    classes = train_targets.unique().sort()

    def encode_targets(column):
        return classes.search_sorted(column).to_numpy() if is_classification else column.to_numpy()

    if task == "text":
        pipeline = build_text_pipeline(model_name)
    elif model_name == "boosting":
        pipeline = build_boosting_pipeline(is_classification)
    else:
        pipeline = build_mlp_pipeline(train, is_classification, early_stopping=model_name == "early_stopping")
    pipeline.fit(train, encode_targets(train_targets))

    scoring_start = time.perf_counter()
    test = pl.read_parquet(test_path)
    expected = encode_targets(test.drop_in_place(target))
    if is_classification:
        probabilities = pipeline.predict_proba(test)
        metrics = [
            100 * float((probabilities.argmax(axis=1) != expected).mean()),
            log_loss(expected, probabilities),
        ]
    else:
        metrics = [root_mean_squared_error(expected, pipeline.predict(test)), None]
    print(json.dumps([time.perf_counter() - scoring_start, *metrics]))


if __name__ == "__main__":
    main(*sys.argv[1:])
