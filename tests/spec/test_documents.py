import math

import pytest

from nnspec.data.schema_inference.fields import InferredField
from nnspec.data.schema_inference.inferred_spec import InferredSpec
from nnspec.data.schema_inference.rendering import build_full_document, render_yaml
from nnspec.errors import NnspecError
from nnspec.spec.documents import YamlDocument

STRING_SCALARS = [
    "18_25",
    "1_000.5",
    "0b11",
    "0x_1",
    "-0x1F",
    "+0o7",
    "_",
    "12:30",
    "2024-01-31",
    "no",
    "=",
    "<<",
]
TYPED_SCALARS = {
    "010": 10,
    "0o17": 15,
    "0x1F": 31,
    "+3": 3,
    "1e-3": 0.001,
    ".5e1": 5,
    "-.inf": -math.inf,
    "~": None,
}


@pytest.mark.parametrize(
    ("scalar", "expected"), [*((text, text) for text in STRING_SCALARS), *TYPED_SCALARS.items()]
)
def test_plain_scalars_follow_yaml_core_schema(scalar, expected):
    assert YamlDocument(f"key: {scalar}", "spec.yaml").value == {"key": expected}


def test_inferred_spec_quotes_classes_that_would_parse_as_non_strings():
    classes = [*STRING_SCALARS, *TYPED_SCALARS, "True"]
    output = InferredField({"type": "category", "classes": classes})
    draft = InferredSpec(100, {"x": InferredField({"type": "number"})}, {"y": output})
    text = render_yaml(draft, build_full_document(draft, {"train": "rows.csv"}))
    assert YamlDocument(text, "spec.yaml").value["outputs"]["y"]["classes"] == classes


def test_non_utf8_spec_error_names_line():
    with pytest.raises(NnspecError, match=r"spec\.yaml:2: this file is not utf-8 text"):
        YamlDocument("name: a\ndescription: café au lait\n".encode("cp1252"), "spec.yaml")
