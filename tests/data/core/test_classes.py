import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import nnspec
from nnspec.data.core.classes import get_class_indices, infer_classes, normalize_label
from nnspec.data.core.table import CategoricalColumn

VALUES = ["true", "True", "false", "yes", "no", "t", "y", "a", " A", "1", "0", "1.0", "007", 1, 2, 2.5, False]


def make_column(values):
    return CategoricalColumn(values, np.arange(len(values), dtype=np.int32))


@given(st.lists(st.sampled_from(VALUES), min_size=1, max_size=5, unique=True))
@example(["true"])
@example(["true", "1"])
@example(["true", "2", "3"])
@example([False, "0", "a"])
@example([True, "True", "a"])
def test_every_value_maps_to_an_inferred_class(values):
    classes = infer_classes(make_column(values))
    assert get_class_indices(make_column(values), classes).min() >= 0
    assert len(set(classes)) == len(classes)


def test_boolean_strings_become_boolean_classes():
    assert repr(infer_classes(make_column(["TRUE", "false"]))) == "[False, True]"


def test_category_with_one_value_and_missing_values_is_learned():
    rows = {"tick": ["true", None] * 10, "y": [1.0, 0.0] * 10}
    model = nnspec.train({"inputs": {"tick": "category"}, "outputs": {"y": "number"}}, rows)
    np.testing.assert_allclose(model.predict(rows)["y"], rows["y"], atol=0.01)


@pytest.mark.parametrize(
    ("first", "second"),
    [("ΐ", "ΐ".upper()), ("ᾴ", "ΆΙ"), ("5㎏", "5KG."), ("Vi\u00ea\u0323t", "Việt"), ("a\0\0 ", "a")],
)
def test_spellings_normalize_alike(first, second):
    assert normalize_label(first) == normalize_label(second)
