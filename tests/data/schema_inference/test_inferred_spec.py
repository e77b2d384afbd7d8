from itertools import product

import numpy as np
import pytest
from PIL import Image

import nnspec
from nnspec import NnspecError
from nnspec.data.schema_inference.inferred_spec import build_inferred_spec, infer_spec
from nnspec.data.schema_inference.rendering import build_full_document
from nnspec.spec.schema.read_options import ReadOptions

ROW_COUNT = 30
NUMBERS = np.random.default_rng(0).normal(size=(ROW_COUNT, 216))


def fit_inferred_spec(table):
    return nnspec.compile(infer_spec(table, "y"), table).fitted


@pytest.mark.parametrize("classes", [["001", "002", "010"], ["01", "02"], ["01", "02", "other"]])
def test_target_codes_keep_their_leading_zeros(classes):
    table = {"x": NUMBERS[:, 0], "y": np.resize(classes, ROW_COUNT)}
    assert fit_inferred_spec(table).outputs["y"].classes == classes


def test_list_column_name_may_contain_a_space():
    assert (
        fit_inferred_spec({"word vector": NUMBERS[:, :3], "y": NUMBERS[:, 3]}).inputs["word_vector"].width
        == 3
    )


def test_list_column_with_unmatchable_name_is_rejected():
    with pytest.raises(NnspecError, match="Rename the column, for example to vector_v1"):
        infer_spec({"vector (v1)": NUMBERS[:, :3], "y": NUMBERS[:, 3]}, "y")


def test_image_target_is_rejected():
    with pytest.raises(NnspecError, match="holds images"):
        infer_spec({"x": NUMBERS[:, 0], "y": [Image.new("L", (4, 4))] * ROW_COUNT}, "y")


def test_column_named_like_the_numbers_vector_is_renamed():
    numeric_columns = dict(zip(map("".join, product("abcdef", repeat=3)), NUMBERS.T, strict=True))
    inputs = fit_inferred_spec(numeric_columns | {"numbers": ["a", "b", "c"] * 10, "y": [0, 1] * 15}).inputs
    assert (inputs["numbers"].width, inputs["numbers_"].classes) == (216, ["a", "b", "c"])


def test_majority_class_prediction_fails_the_baseline_claim():
    inferred_spec = build_inferred_spec(
        {"x": NUMBERS[:, 0], "y": ["a", "b", "c"] * 10}, "y", None, ReadOptions()
    )
    (claim,) = build_full_document(inferred_spec, {"train": "rows.csv"})["claims"].values()
    assert claim["measured"] == "accuracy > 0.334"


@pytest.mark.parametrize("labels", [["a", "b"] * 25, NUMBERS[0, :50].tolist()], ids=["binary", "number"])
def test_claim_needs_no_validation_rows_if_few_rows_have_a_target(labels):
    table = {"x": NUMBERS[1, :75], "y": labels + [None] * 25}
    document = build_full_document(build_inferred_spec(table, "y", None, ReadOptions()), {})
    assert [claim["split"] for claim in document["claims"].values()] == ["train"]
