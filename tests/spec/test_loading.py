import json

import jsonschema
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import nnspec
from nnspec.errors import NnspecError
from nnspec.spec.documents import MAX_BYTES, MAX_VALUES, YamlDocument
from nnspec.spec.loading import load_spec

MINIMAL_SPEC = "inputs: {x: number}\noutputs: {y: binary}\n"
XNOR = """\
inputs: {x1: binary, x2: binary}
hidden:
  - {activation: sigmoid, weights: [[20, 20], [-20, -20]], bias: [-30, 10]}
outputs:
  y: {type: binary, weights: [[20, 20]], bias: [-10]}
claims:
  computes XNOR:
    always: y == (x1 == x2)
"""
SEPARABLE = """\
inputs:
  x: {type: vector, size: 5}
outputs:
  y: {type: binary, classes: [-1, 1], activation: sign}
data:
  train: {generate: separable, rows: 100, margin: 0.1}
training: {rule: perceptron}
claims:
  converges within the bound:
    measured: converged and updates <= (radius / margin) ** 2
    runs: 500
"""
INCOME = """\
name: income
description: Café pay
inputs:
  age: {type: number, range: [17, 90]}
  hours: {type: number, column: hours_per_week}
  education: category
  sex: category
hidden: [128, {type: dropout, rate: 0.1}, {units: 128, activation: tanh}]
outputs:
  income: {type: binary, classes: ["<=50K", ">50K"]}
data: {train: adult-train.parquet, test: adult-test.parquet}
training: {epochs: 20, batch_size: 128, optimizer: adamw, learning_rate: 3e-3, seed: 0}
claims:
  accurate:
    measured: accuracy >= 0.78
  longer hours never lower the odds:
    increasing:
      output: p(income, ">50K")
      input: hours
    where: hours <= 50
"""
DOCUMENTS = [YamlDocument(text, "spec").value for text in (XNOR, SEPARABLE, INCOME)]


@pytest.fixture(scope="module")
def load_content(tmp_path_factory):
    file = tmp_path_factory.mktemp("specs") / "a.yaml"

    def write_and_load(content):
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(file)

    return write_and_load


def test_json_schema_accepts_valid_specs_and_rejects_unknown_key(cli):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").out))
    for document in DOCUMENTS:
        load_spec(document)
        validator.validate(document)
        assert not validator.is_valid(document | {"traning": {}})


FILE_VARIANTS = {
    "byte-order mark": INCOME.encode("utf-8-sig"),
    "utf-16": INCOME.encode("utf-16"),
    "windows": INCOME.replace("\n", "\r\n"),
    "tabs": INCOME.replace("  ", "\t").replace("sex: ", "sex:\t"),
    "no-break spaces": INCOME.replace(" ", "\u00a0"),
    "curly quotes": INCOME.replace('K"', "K\u201d").replace('"', "\u201c"),
    "fenced": f"```yaml\n{INCOME}```\n",
    "json": json.dumps(DOCUMENTS[2]),
    "json with tabs and a comment": "// pay\n" + json.dumps(DOCUMENTS[2], indent="\t"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_load_as_same_document(load_content, variant):
    assert load_content(FILE_VARIANTS[variant]).source.document == DOCUMENTS[2]


def test_yaml_keeps_yes_and_no_as_strings_and_parses_exponents(load_content):
    spec = load_content(
        MINIMAL_SPEC.replace("binary", "{type: binary, classes: [no, yes]}")
        + "training: {learning_rate: 1e-3, epochs: 1e3}"
    )
    assert (spec.outputs["y"].classes, spec.training.learning_rate) == (["no", "yes"], 0.001)
    assert spec.training.epochs == 1000


@pytest.mark.parametrize(
    ("lines", "expected_fragments"),
    [
        ("hidden: []\nhidden: [2]", [":4:1: duplicate key 'hidden', on lines 3 and 4"]),
        ("training:\n  learning_rte: 0.1", [":4:3: training.learning_rte: unknown key", "'learning_rate'?"]),
        ("hidden: [{units: 2, activaton: relu}]", [":3:21:", "Did you mean 'activation'?"]),
        ("hidden: [{units: 2, activation: rellu}]", ['got "rellu"', "Did you mean 'relu'?"]),
        ("hidden: [{units: true}]", [":3:11: hidden[0].units: should be an integer, got true"]),
        ("hidden: [{units:3}]", ["a space after the colon"]),
        ("hidden: [{type: dropout, rate: .nan}]", ["hidden[0].rate: should be a finite number, got NaN"]),
        ("hidden: [{weights: [[1, 2]]}]", ["expected 1 weight(s)", "got 2"]),
        ("hidden:", ["should be a list, got null", "Give it a value"]),
        ("hidden: [1, 2", ["not valid YAML or JSON"]),
        ("data:\n  train: a\n\ttest: b", [":5:1:", "Use spaces, not tabs"]),
        ("data: {encoding: klingon, separator: ab}", ["unknown text encoding", "one punctuation character"]),
        ("name: !!python/object/apply:os.getcwd ''", ["cannot read"]),
        ("hidden: [0]\ntraining: {epochs: -1}\nnme: a", [":3:10:", ":4:12:", ":5:1:"]),
        ("hidden: [{weights: [[1, 2, 3, 4,\n  5, 6, 7, 8]], bias: no}]", [":4:17: hidden[0].bias"]),
    ],
)
def test_invalid_spec_error_has_location_and_hint(load_content, lines, expected_fragments):
    with pytest.raises(NnspecError) as error:
        load_content(MINIMAL_SPEC + lines)
    assert [fragment for fragment in expected_fragments if fragment not in str(error.value)] == []


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 25))
OVERSIZED_CONTENT = {
    "bytes at most": "#" * MAX_BYTES,
    "lines and commas at most": "name: [" + "a," * MAX_VALUES + "]",
    "nest 32 deep": "name: " + "[" * 100_000,
    "nest 32 deep at most": "name: &loop [*loop]",
    "aliases may repeat": ALIASES,
    "aliases may repeat 100,000": f"a: &a {[1] * 10_000}\nb: [{'*a, ' * 20}]",
    "at most 1000 items": f"hidden: {[1] * 1001}",
    "parameters, and the limit": "hidden: [100000, 100000]",
}


@pytest.mark.parametrize("message", OVERSIZED_CONTENT)
def test_spec_over_size_limit_is_rejected(load_content, message):
    with pytest.raises(NnspecError, match=message):
        load_content(MINIMAL_SPEC + OVERSIZED_CONTENT[message])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
KEYWORDS = st.sampled_from(
    ["type", "units", "weights", "number", "vector", "rows", "x", "y", "always", "*", ""]
)


def build_json_strategy(scalars, keys):
    return st.recursive(
        scalars,
        lambda inner: st.lists(inner, max_size=9) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=12,
    )


@given(
    build_json_strategy(SCALARS | st.text(max_size=9), st.text(max_size=4)), st.sampled_from([None, 1, "\t"])
)
@example([[1, -2.5, 1e-07, 1e22, 0, -0.0, 7, 8], "[1, 2, 3, 4, 5, 6, 7, 8]"], None)
def test_yaml_parser_round_trips_json(value, indent):
    assert YamlDocument(json.dumps(value, indent=indent), "spec").value == value


def iter_key_paths(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*path, key)
        yield from iter_key_paths(value[key], (*path, key))


def loads_or_raises_located_error(load_content, content):
    try:
        return bool(load_content(content).outputs)
    except NnspecError as error:
        return bool(error.problems) and all(problem.location for problem in error.problems)


@settings(max_examples=250)
@given(
    st.sampled_from([(document, path) for document in DOCUMENTS for path in iter_key_paths(document)]),
    build_json_strategy(SCALARS | KEYWORDS, KEYWORDS),
)
def test_arbitrary_value_at_any_key_loads_or_raises_located_error(load_content, target, value):
    document, (*parent_keys, last_key) = target
    container = document = json.loads(json.dumps(document))
    for key in parent_keys:
        container = container[key]
    container[last_key] = value
    assert loads_or_raises_located_error(load_content, json.dumps(document))


@settings(max_examples=250)
@given(
    st.sampled_from([XNOR, SEPARABLE, INCOME]),
    st.integers(0, 400),
    st.integers(0, 20),
    st.lists(st.sampled_from([*"[]{}:,-?#&*!|>%'\"\\\t\n 1a", "<<: ", "!!int ", "---\n", "\\U"]), max_size=5),
)
def test_arbitrary_text_edit_loads_or_raises_located_error(
    load_content, text, offset, deleted_count, inserted
):
    assert loads_or_raises_located_error(
        load_content, text[:offset] + "".join(inserted) + text[offset + deleted_count :]
    )


def test_input_without_type_error_lists_valid_types():
    with pytest.raises(NnspecError, match="Choose from: number"):
        load_spec({"inputs": {"x": {"range": [0, 1]}}, "outputs": {"y": "binary"}})


def test_table_claim_rejects_number_for_date_input():
    claims = {"known": {"table": [{"d": 20200101, "y": 1}]}}
    with pytest.raises(NnspecError, match="d is a date, got 20200101"):
        load_spec({"inputs": {"d": "date"}, "outputs": {"y": "binary"}, "claims": claims})


def test_explicit_weight_equals_its_literal_in_claim():
    outputs = {"y": {"type": "number", "weights": [12345.678]}}
    claims = {"exact": {"always": "weight(y, x) == 12345.678"}}
    (result,) = nnspec.check({"inputs": {"x": "binary"}, "outputs": outputs, "claims": claims})
    assert result.passed
