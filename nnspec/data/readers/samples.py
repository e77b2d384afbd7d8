"""scikit-learn's bundled datasets, read directly from its files because importing it takes a second."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnspec.data.readers.batch import PythonBatch, RawBatch, SourceMetadata
from nnspec.data.readers.column_names import ColumnResolver
from nnspec.spec.schema.columns import MultiColumnField
from nnspec.spec.schema.spec import Spec

NUCLEUS_FEATURES = (
    "radius,texture,perimeter,area,smoothness,compactness,concavity,concave points,symmetry,fractal dimension"
)
WINE_FEATURES = (
    "alcohol malic_acid ash alcalinity_of_ash magnesium total_phenols flavanoids nonflavanoid_phenols "
    "proanthocyanins color_intensity hue od280/od315_of_diluted_wines proline"
)
FEATURE_NAMES = {
    "iris": [
        f"{organ} {dimension} (cm)" for organ in ("sepal", "petal") for dimension in ("length", "width")
    ],
    "digits": [f"pixel_{row}_{column}" for row in range(8) for column in range(8)],
    "wine": WINE_FEATURES.split(),
    "breast_cancer": [
        template.format(feature)
        for template in ("mean {}", "{} error", "worst {}")
        for feature in NUCLEUS_FEATURES.split(",")
    ],
    "diabetes": ["age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6"],
}


def read_sample_dataset(dataset: str, spec: Spec) -> RawBatch:
    """Return `dataset` with its columns named for `spec`.

    A spec's only input, if it is a vector without `columns`, gets all features. Its only output gets the
    target, unless it names a feature. Otherwise the target's column is `target`.
    """
    features, targets, class_names = _load_dataset(dataset)
    columns: dict[str, Any] = dict(zip(FEATURE_NAMES[dataset], features.T, strict=True))
    (input_name, input_spec), *other_inputs = spec.inputs.items()
    if not other_inputs and isinstance(input_spec, MultiColumnField) and input_spec.columns is None:
        columns = {input_name: features}
    (output_name, output_spec), *other_outputs = spec.outputs.items()
    classes = getattr(output_spec, "classes", None)
    if (
        class_names
        and output_spec.type in ("binary", "category")
        and (not classes or isinstance(classes[0], str))
    ):
        targets = np.array(class_names)[targets.astype(int)]
    output_column = spec.get_column_name(output_name)
    is_target = (
        not other_outputs and ColumnResolver(list(columns), dataset).find_column(output_column) is None
    )
    return PythonBatch(columns | {output_column if is_target else "target": targets}, SourceMetadata(dataset))


def _load_dataset(dataset: str) -> tuple[NDArray[Any], NDArray[Any], list[str]]:
    """Return the features `[rows, features]`, the targets `[rows]`, and the class names, if any."""
    directory = Path(str(getattr(find_spec("sklearn"), "origin", ""))).parent / "datasets" / "data"
    if dataset == "diabetes":
        return (
            np.loadtxt(directory / "diabetes_data_raw.csv.gz"),
            np.loadtxt(directory / "diabetes_target.csv.gz"),
            [],
        )
    rows: NDArray[Any]
    if dataset == "digits":
        rows, class_names = np.loadtxt(directory / "digits.csv.gz", np.uint8, delimiter=","), []
    else:
        header, *lines = (directory / f"{dataset.replace('wine', 'wine_data')}.csv").read_text().splitlines()
        rows, class_names = np.loadtxt(lines, delimiter=","), header.split(",")[2:]
    return rows[:, :-1], rows[:, -1], class_names
