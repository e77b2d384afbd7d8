from datetime import UTC, datetime

import numpy as np
import onnx
import onnxruntime
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnspec
from nnspec import strategies
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.readers.tables import read_table
from nnspec.interop.onnx.exporter import convert_to_onnx
from nnspec.ir.ops.nonlinear import OUTPUT_ACTIVATIONS as ACTIVATIONS

ROW_COUNT = 600
XNOR = """
inputs: {x1: binary, x2: binary}
hidden: [{activation: sigmoid, weights: [[20, 20], [-20, -20]], bias: [-30, 10]}]
outputs: {y: {type: binary, weights: [[20, 20]], bias: [-10]}}
"""


def build_random_model(document, rows=None):
    """Return a model with random weights, which test an export without the cost of training."""
    spec = nnspec.load_spec(document)
    network = nnspec.Network(spec, fit_preprocessing(spec, None if rows is None else read_table(rows, spec)))
    rng = np.random.default_rng(0)
    params = {
        name: initial + rng.uniform(-0.3, 0.3, initial.shape)
        for name, initial in network.init_numpy_params(0).items()
    }
    return nnspec.Model(spec, network.fitted, network.architecture.constrain_params(params))


def run_exported(exported, columns):
    onnx.checker.check_model(exported, full_check=True)
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    feed = {
        info.name: np.array(["" if value is None else str(value) for value in columns[info.name]], object)
        if info.type == "tensor(string)"
        else np.array(columns[info.name], float)
        for info in session.get_inputs()
    }
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def assert_matches_predict(model, columns):
    actual, expected = run_exported(convert_to_onnx(model), columns), model.predict(columns)
    assert list(actual) == expected.columns
    for name, values in actual.items():
        if expected[name].dtype.is_float():
            assert values.dtype == expected[name].to_numpy().dtype
            np.testing.assert_allclose(values, expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
        else:
            assert values.tolist() == expected[name].to_list()


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)

    def make_column(values, missing_fraction=0.0):
        return [None if rng.random() < missing_fraction else value for value in values.tolist()]

    return {
        "unix time": make_column(1.7e9 + rng.uniform(0, 500, ROW_COUNT)),
        "size": make_column(rng.lognormal(size=ROW_COUNT), 0.1),
        "grade": make_column(rng.choice([-1, 3, 4, 5], ROW_COUNT)),
        "smoker": make_column(rng.choice(["yes", "no"], ROW_COUNT), 0.1),
        "spin": make_column(rng.choice([-1, 1], ROW_COUNT)),
        "member": make_column(rng.random(ROW_COUNT) < 0.5),
        "색": make_column(rng.choice(["빨강", "Deep Blue", "green"], ROW_COUNT), 0.1),
        "deck": make_column(rng.choice([1, 2, 3], ROW_COUNT)),
        "town": [f"town {index % 150}" for index in range(ROW_COUNT)],
        "point": rng.normal(size=(ROW_COUNT, 3)).tolist(),
        "price": make_column(rng.normal(0, 3, ROW_COUNT)),
        "due": make_column(1.7e9 + rng.uniform(0, 500, ROW_COUNT)),
        "sold": make_column(rng.random(ROW_COUNT) < 0.5),
        "kind": make_column(rng.choice(["a", "b", "c"], ROW_COUNT)),
        "stars": make_column(rng.choice([1, 2, 5], ROW_COUNT)),
        "position": rng.normal(size=(ROW_COUNT, 2)).tolist(),
    }


@pytest.fixture(scope="module")
def mixed_model(table):
    inputs = {
        "time": {"type": "number", "column": "unix time"},
        "색": "category",
        "size": {"type": "number", "bins": 8},
        "grade": {"type": "number", "missing": [-1]},
        "town": {"type": "category", "missing": ["nowhere"]},
        "smoker": "binary",
        "spin": "binary",
        "member": "binary",
        "deck": "category",
        "point": {"type": "vector", "size": 3},
    }
    outputs = {
        "sold": {"type": "binary", "cutoff": 0.4},
        "price": "number",
        "kind": "category",
        "due": "number",
        "stars": {"type": "category", "activation": "sigmoid"},
        "position": {"type": "vector", "size": 2},
    }
    return build_random_model(
        {"inputs": inputs, "hidden": [8, "batch_norm", "dropout", 8], "outputs": outputs}, table
    )


def test_every_type_of_input_and_output_matches_predict(mixed_model, table):
    assert {feature.kind for feature in mixed_model.network.features} == {
        "value",
        "bin",
        "missing",
        "class",
        "embedding",
    }
    assert_matches_predict(mixed_model, table)


def test_unseen_missing_and_unnormalized_values_match_predict(mixed_model, table):
    edge_cases = {name: values[:6] for name, values in table.items()} | {
        "unix time": [None, 1.7e9, 1.7e9 + 1, 1.7e9 + 2, 1.7e9 - 900, 1.7e9 + 900],
        "색": ["deep blue", " GREEN", "보라", "NA", "?", None],
        "town": ["Town 7", "elsewhere", "nowhere", None, "town 149", "nan"],
        "smoker": ["YES", "No ", "maybe", None, "-", "n/a"],
        "spin": [1, -1, 0, None, 1, 1],
        "deck": [1, 4, None, 2, 3, 3],
    }
    assert_matches_predict(mixed_model, edge_cases)


def test_narrow_bins_beside_an_outlier_match_predict():
    rows = {
        "x": [*np.random.default_rng(0).uniform(0, 1, ROW_COUNT), 40_000.0],
        "y": [0.0, 1.0] * (ROW_COUNT // 2) + [0.0],
    }
    model = build_random_model(
        {"inputs": {"x": {"type": "number", "bins": 4}}, "outputs": {"y": "number"}}, rows
    )
    assert_matches_predict(
        model.with_params({name: array * 30 for name, array in model.params.items()}), rows
    )


def test_empty_table_gives_empty_outputs(mixed_model, table):
    columns = {name: [] for name in table} | {"point": np.zeros((0, 3))}
    assert {len(values) for values in run_exported(convert_to_onnx(mixed_model), columns).values()} == {0}


def test_every_activation_matches_predict():
    vector = {"type": "vector", "weights": [[1], [-0.5]], "size": 2}
    outputs = {f"{name}_": vector | {"activation": name} for name in ACTIVATIONS}
    outputs["fires"] = {"type": "binary", "activation": "sign", "classes": [-1, 1], "weights": [[1]]}
    model = nnspec.train({"inputs": {"x": "number"}, "outputs": outputs})
    assert_matches_predict(model, {"x": [-200.0, 0.0, 200.0, *np.linspace(-20, 20, 201)]})


@settings(max_examples=30)
@given(strategies.specs(), st.data())
def test_generated_specs_match_predict(spec, data):
    model = nnspec.train(spec)
    rows = data.draw(st.lists(strategies.inputs(model), min_size=4, max_size=16))
    assert_matches_predict(model, {name: [row[name] for row in rows] for name in spec["inputs"]})


def test_export_command_writes_file_and_prints_signature(cli, tmp_path):
    (tmp_path / "xnor.yaml").write_text(XNOR)
    result = cli("export", tmp_path / "xnor.yaml", "-o", tmp_path / "xnor.onnx")
    assert result.status == 0
    assert "input  'x1': double [rows]" in result.out
    exported = onnx.load(tmp_path / "xnor.onnx")
    assert run_exported(exported, {"x1": [0, 0, 1, 1], "x2": [0, 1, 0, 1]})["y"].tolist() == [1, 0, 0, 1]
    with pytest.raises(Exception, match="x2 is missing or unknown"):
        run_exported(exported, {"x1": [0], "x2": [None]})


def test_export_command_does_not_overwrite_its_source(cli, tmp_path):
    (tmp_path / "xnor.yaml").write_text(XNOR)
    assert cli("export", tmp_path / "xnor.yaml", "-o", tmp_path / "xnor.yaml").status == 2
    assert (tmp_path / "xnor.yaml").read_text() == XNOR


def test_missing_onnx_reports_install_command(cli, monkeypatch):
    monkeypatch.setattr("nnspec.errors.find_spec", lambda module: None)
    result = cli("export", "any.yaml", "-o", "any.onnx")
    assert result.status == 2
    assert "pip install" in result.err


@pytest.mark.parametrize(
    ("review", "message"),
    [
        ("text", "inputs.review: a text input cannot be exported"),
        ({"type": "category", "column": "y_probability"}, "inputs.review: ONNX needs distinct names"),
    ],
)
def test_unexportable_input_is_rejected_by_name(review, message):
    words = ["good film", "bad film"] * 2
    rows = pl.DataFrame({"review": words, "y_probability": words, "y": [1, 0] * 2})
    with pytest.raises(nnspec.NnspecError, match=message):
        convert_to_onnx(build_random_model({"inputs": {"review": review}, "outputs": {"y": "binary"}}, rows))


@pytest.mark.parametrize("marker", ["1900-01-13", "13/01/1900"])
def test_date_marker_is_missing_in_every_form(marker):
    inputs = {"day": {"type": "date", "missing": [marker]}}
    rows = {"day": ["2020-01-01", "2021-01-01", marker], "y": [1.0, 2.0, 3.0]}
    model = build_random_model({"inputs": inputs, "outputs": {"y": "number"}}, rows)
    timestamp = datetime(1900, 1, 13, tzinfo=UTC)
    expected = model.predict({"day": [None]})["y"][0]
    for cell in marker, timestamp, "13 Jan 1900":
        assert model.predict({"day": [cell]})["y"][0] == expected
    exported = run_exported(convert_to_onnx(model), {"day": [timestamp.timestamp()]})
    np.testing.assert_allclose(exported["y"], [expected], rtol=1e-5)


def test_output_classes_beyond_int64_are_exact_strings():
    rows = {"x": [1.0, 2.0], "y": [2**60 + 1, 2**63 + 1]}
    model = build_random_model({"inputs": {"x": "number"}, "outputs": {"y": "category"}}, rows)
    expected = list(map(str, model.predict(rows)["y"]))
    assert run_exported(convert_to_onnx(model), rows)["y"].tolist() == expected
