"""A classifier and a regressor for scikit-learn, which infer their spec as `nnspec init` does."""

from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, column_or_1d, validate_data

from nnspec.compiler.class_weights import warn_of_absent_class
from nnspec.data.core.classes import UNSEEN, get_class_indices, get_numeric_labels, normalize_label
from nnspec.data.core.table import CategoricalColumn
from nnspec.data.encoding import encode_table
from nnspec.data.readers.column_names import ColumnResolver, deduplicate_names
from nnspec.data.readers.literals import is_missing_value
from nnspec.data.schema_inference.inferred_spec import infer_spec
from nnspec.errors import NnspecError, suggest_name
from nnspec.pipeline.train import train
from nnspec.spec.schema.base import Label
from nnspec.spec.schema.outputs import LOG_LINK_LOSSES
from nnspec.spec.schema.training import TrainingSpec

CATEGORICAL_DTYPES = ("CategoricalDtype", "Categorical", "Enum")
"""The class names in pandas and Polars."""


# A dataclass generates the constructor that scikit-learn requires, which only stores its arguments.
@dataclass(eq=False, repr=False)
class _Estimator(BaseEstimator):  # type: ignore[misc]
    hidden: Any = None
    _: KW_ONLY
    inputs: dict[str, Any] | None = None
    claims: dict[str, Any] | None = None
    optimizer: str | None = None
    learning_rate: float | None = None
    schedule: str | None = None
    epochs: int | None = None
    batch_size: int | str | None = None
    loss: str | None = None
    weight_decay: float | None = None
    early_stopping: bool | dict[str, int] | None = None
    ensemble_size: int | str | None = None
    random_state: Any = 0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @property
    def _column_names(self) -> list[str]:
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return deduplicate_names(getattr(self, "feature_names_in_", default_names))

    @property
    def _head(self) -> Any:
        return next(iter(self.model_.inference.heads.values()))

    def _train_model(
        self,
        X: Any,
        target: str,
        y: Any,
        output: dict[str, Any],
        sample_weight: Any,
        class_weight: Any = None,
    ) -> Self:
        """Infer the inputs from `X`, and train the output named `target`, whose spec is `output`, on `y`."""
        columns = self._split_columns(self._validate_features(X, reset=True))
        check_consistent_length(next(iter(columns.values())), y)
        while target in columns:
            target += "_"
        table = {name: _replace_categorical_values(column) for name, column in columns.items()}
        # Only the inputs are inferred, so the target's values are arbitrary.
        document = infer_spec(table | {target: np.arange(len(y))}, target, "number", keep_all=True)
        ((name, inferred),) = document["outputs"].items()
        document["outputs"] = {name: output | {"column": target} if "column" in inferred else output}
        for name, override in (self.inputs or {}).items():
            if name not in document["inputs"]:
                raise NnspecError(
                    f"inputs: no input is named {name!r}", suggest_name(name, document["inputs"])
                )
            document["inputs"][name] = document["inputs"][name] | (
                {"type": override} if isinstance(override, str) else override
            )
        seed = self.random_state
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        settings = self.get_params(deep=False) | {"class_weight": class_weight, "seed": int(seed)}
        if self.ensemble_size is None and self.hidden is None:
            settings["ensemble_size"] = document.get("training", {}).get("ensemble_size")
        if "loss" in output:
            del settings["loss"]
        document["training"] = {
            key: settings[key] for key in TrainingSpec.model_fields if settings.get(key) is not None
        }
        document["name"], document["claims"] = type(self).__name__, self.claims or {}
        if self.hidden is not None:
            document["hidden"] = self.hidden
        columns[target] = y
        if sample_weight is not None:
            weight_column = "sample_weight"
            while ColumnResolver(list(columns), "X").find_column(weight_column):
                weight_column += "0"
            columns[weight_column] = _check_sample_weight(sample_weight, y, dtype=np.float64)
            document["data"] = document.get("data", {}) | {"sample_weight": weight_column}
        self.model_ = train(document, columns)
        return self

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Return a data frame unchanged, so that its columns keep their dtypes, and otherwise an array."""
        if hasattr(X, "columns") and all(X.shape):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        X = np.array(X, object) if isinstance(X, list | tuple) else X
        return validate_data(self, X, reset=reset, dtype=None, ensure_all_finite=False)

    def _validate_targets(self, y: Any, dtype: Any) -> tuple[str, Any]:
        """Return the name of `y`, which is `y` unless it is a named series, and its values as an array."""
        if y is None:
            raise NnspecError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        name = getattr(y, "name", None)
        name = name.strip() if isinstance(name, str) else ""
        return name or "y", check_array(y, ensure_2d=False, dtype=dtype, input_name="y")

    def _split_columns(self, X: Any) -> dict[str, Any]:
        """Name the columns of `X` by position, which is scikit-learn's convention."""
        return {
            name: X[:, index] if isinstance(X, np.ndarray) else _safe_indexing(X, index, axis=1)
            for index, name in enumerate(self._column_names)
        }

    def _run_forward_pass(self, X: Any) -> NDArray[np.float32]:
        """Return the logits and the activations, stacked as `[2, rows, units]`."""
        check_is_fitted(self)
        model, X = self.model_, self._validate_features(X, reset=False)
        # Splitting a wide frame costs far more than predicting from it.
        has_names = list(getattr(X, "columns", ())) == self._column_names
        table = model.network.read_table(X if has_names else self._split_columns(X), outputs="none")
        encoded, diagnostics = encode_table(model.fitted, table), model.create_diagnostics()
        diagnostics.add_table(table, encoded)
        # Most held-out folds exceed the training range, which matters only to claims.
        if not model.spec.claims:
            diagnostics.out_of_domain_count = 0
        diagnostics.log_warnings()
        return model.run_forward_pass(encoded)


@dataclass(eq=False, repr=False, kw_only=True)
class NnspecClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Predicts a class from numbers, categories, dates and texts, which may have missing values.

    `hidden`, `claims` and the training settings take the values of the spec's keys, and `None` selects the
    default. `inputs` overrides inferred inputs by name. After `fit`, `model_` is the `nnspec.Model`.
    """

    class_weight: str | dict[Any, float] | None = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        target, y = self._validate_targets(y, None)
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise NnspecError(
                f"y has only one class, {self.classes_[0]!r}", "Pass rows of at least two classes."
            )
        labels = self.classes_.tolist()
        # The table reader merges labels such as `a` and `A`, which scikit-learn distinguishes.
        are_valid = all(isinstance(label, Label) for label in labels)
        are_distinct = are_valid and len(set(map(normalize_label, labels))) == len(labels)
        classes = labels if are_distinct else list(range(len(labels)))
        output = {"type": "binary" if len(classes) == 2 else "category", "classes": classes}
        weights = self.class_weight
        if isinstance(weights, dict):
            weights = _select_class_weights(weights, labels, classes)
        return self._train_model(
            X, target, np.array(classes, object)[indices], output, sample_weight, weights
        )

    def predict(self, X: Any) -> NDArray[Any]:
        logits, _ = self._run_forward_pass(X)
        return np.asarray(self.classes_[self._head.predict_class(logits)])

    def predict_proba(self, X: Any) -> NDArray[np.float32]:
        """Return the probabilities `[rows, classes]`, in the order of `classes_`."""
        probabilities: NDArray[np.float32] = self._run_forward_pass(X)[1]
        return np.hstack([1 - probabilities, probabilities]) if self._head.is_scalar else probabilities


class NnspecRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Predicts one number or several. Its parameters are the classifier's, without `class_weight`."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        target, y = self._validate_targets(y, np.float64)
        output: dict[str, Any] = {"type": "number"} if y.ndim == 1 else {"type": "vector", "size": y.shape[1]}
        if self.loss in LOG_LINK_LOSSES:
            output["loss"] = self.loss
        return self._train_model(X, target, y, output, sample_weight)

    def predict(self, X: Any) -> NDArray[np.float64]:
        _, activations = self._run_forward_pass(X)
        return np.asarray(self._head.to_raw_units(activations))


def _replace_categorical_values(column: Any) -> Any:
    """Replace a categorical column by placeholders, so that it is not inferred as numbers, dates or texts."""
    if type(column.dtype).__name__ not in CATEGORICAL_DTYPES:
        return column
    levels = {level for level in column.unique() if not is_missing_value(level)}
    is_binary = len(levels) == 2 and (levels == {0, 1} or not get_numeric_labels(levels))
    return np.resize(["a", "b"] if is_binary else ["a", "b", "c"], len(column))


def _select_class_weights(
    weights: dict[Any, float], labels: list[Any], classes: list[Any]
) -> dict[str, float]:
    """Key `weights` by the spec's `classes`, without those that `labels` lacks, as a fold may."""
    if classes is labels:
        keys = CategoricalColumn(list(map(str, weights)), np.arange(len(weights), dtype=np.int32))
        indices = get_class_indices(keys, classes).tolist()
    else:
        indices = [labels.index(label) if label in labels else UNSEEN for label in weights]
    selected = {}
    for index, (label, weight) in zip(indices, weights.items(), strict=True):
        if index == UNSEEN:
            warn_of_absent_class(label, labels)
        else:
            selected[str(classes[index])] = weight
    return selected
