"""`equivalent` against an independent oracle: both models' `predict` on a dense grid of raw rows."""

import itertools
import json
from contextlib import nullcontext

import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec.claims.kinds import equivalent
from nnspec.errors import NnspecError

UNIT = {"type": "number", "range": [-1, 1]}
COLORS = ["red", "green", "blue"]


def build_model(document, rows=None, seed=0, scale=0.6):
    """Return a model of `document` with random weights, and with preprocessing fitted on `rows`."""
    network, rng = nnspec.compile(document, rows), np.random.default_rng(seed)
    shapes = {name: array.shape for name, array in network.init_numpy_params(0).items()}
    params = {name: rng.normal(0, scale, shape) for name, shape in shapes.items()}
    return nnspec.Model(network.spec, network.fitted, params)


def generate_rows(seed, colors=COLORS, start=0):
    rng = np.random.default_rng(seed)
    x = start + rng.uniform(0, 1, 200) ** (1 + seed)
    x[:5] = np.nan
    classes = {"color": rng.choice(colors, 200), "flag": rng.choice(["no", "yes"], 200)}
    return pl.DataFrame({"x": x, **classes, "y": rng.normal(5 * seed, 1 + seed, 200)}, nan_to_null=True)


def write_claim(model, other, directory, output="y", **keys):
    other.save(directory / "other.safetensors")
    claim = {"equivalent": {"model": str(directory / "other.safetensors"), "output": output}, **keys}
    return model.with_overrides({"claims": {"it": claim}}, None)


def check_pair(model, other, directory, output="y", **keys):
    return nnspec.check(write_claim(model, other, directory, output, **keys), effort=0.1)[0]


@pytest.fixture
def without_search(monkeypatch):
    """Leave the verdict to the verifier, by rejecting every counterexample."""
    monkeypatch.setattr(equivalent.Falsifier, "confirm_counterexample", lambda *_: False)
    monkeypatch.setattr(equivalent.Falsifier, "run_full_search", lambda *_: None)
    monkeypatch.setattr("nnspec.claims.proof.prove.MIN_BUDGET", 5e8)


def build_mismatched_pair(start):
    """Return models that differ in input order, scales, bins, class order, known classes and layers."""
    x = {"type": "number", "range": [start, start + 1]}
    inputs = {
        "x": x | {"bins": 3},
        "color": {"type": "category", "classes": COLORS},
        "flag": {"type": "binary", "classes": ["no", "yes"]},
    }
    other_colors = ["blue", "pink", "red"]
    other_inputs = {
        "flag": {"type": "binary", "classes": ["yes", "no"]},
        "color": {"type": "category", "classes": other_colors},
        "x": x | {"bins": 5 if not start else 0},
    }
    model = build_model(
        {"inputs": inputs, "hidden": [6], "outputs": {"y": "number"}}, generate_rows(0, start=start)
    )
    hidden = [5, {"units": 4, "activation": "tanh"}]
    other_rows = generate_rows(1, other_colors, start)
    return model, build_model(
        {"inputs": other_inputs, "hidden": hidden, "outputs": {"y": "number"}}, other_rows, 1
    )


def measure_max_difference(model, other, start=0, colors=(*COLORS, "pink", "unknown")):
    values = [None, *(start + np.linspace(0, 1, 401)).tolist()]
    rows = list(itertools.product(values, colors, ("no", "yes")))
    frame = pl.DataFrame(rows, schema={"x": pl.Float64, "color": pl.String, "flag": pl.String}, orient="row")
    return float((model.predict(frame)["y"] - other.predict(frame)["y"]).abs().max())


@pytest.mark.parametrize("start", [0, 1000])
def test_verdict_changes_at_the_largest_difference(start, tmp_path):
    model, other = build_mismatched_pair(start)
    difference = measure_max_difference(model, other, start)
    assert check_pair(model, other, tmp_path, within=1.02 * difference).verdict == "proved"
    result = check_pair(model, other, tmp_path, within=0.98 * difference)
    assert result.verdict == "refuted"
    ours, theirs = (owner.predict(result.counterexample)["y"][0] for owner in (model, other))
    assert abs(ours - theirs) > 0.98 * difference
    assert result.details["values"] == {"model": ours, "reference": theirs}


@pytest.mark.usefixtures("without_search")
@pytest.mark.parametrize("start", [0, 1000])
@pytest.mark.parametrize("color", COLORS)
def test_bounds_are_sound_and_tight_for_each_class(start, color, tmp_path):
    model, other = build_mismatched_pair(start)
    difference, where = measure_max_difference(model, other, start, [color]), f"color == {color!r}"
    verdicts = [
        check_pair(model, other, tmp_path, within=k * difference, where=where).verdict for k in (0.995, 1.02)
    ]
    assert verdicts == ["tested", "proved"]


def test_domain_includes_a_class_that_only_the_other_model_knows(tmp_path):
    def build_color_model(classes):
        document = {
            "inputs": {"color": {"type": "category", "classes": classes}},
            "hidden": [],
            "outputs": {"y": "number"},
        }
        return build_model(document, {"color": classes * 2, "y": [-1.0, 1.0] * len(classes)}, scale=0)

    model, other = build_color_model(["red", "blue"]), build_color_model(["red", "blue", "pink"])
    weights = np.array([[0], [0], [1], [0]])[: len(other.params["outputs.y.weights"])]
    other = other.with_params(other.params | {"outputs.y.weights": weights})
    assert check_pair(model, other, tmp_path, within=0.5).counterexample == [{"color": "pink"}]


def build_explicit_classifier(classes, weights, output_type="category"):
    output = {"type": output_type, "classes": classes, "weights": weights}
    return nnspec.train({"inputs": {"a": UNIT, "b": UNIT}, "outputs": {"y": output}})


@pytest.mark.parametrize("output", ["p(y)", "p(y, 'b')", "logit(y)", "y"])
def test_classes_correspond_by_label(output, tmp_path):
    model = build_explicit_classifier(["a", "b", "c"], [[1, 0], [0, 1], [-1, -2]])
    permuted = build_explicit_classifier(["c", "a", "b"], [[-1, -2], [1, 0], [0, 1]])
    keys = {"where": "a > b + 0.01 and a > 0.6 and b > -0.3"} if output == "y" else {"within": 0.001}
    assert check_pair(model, permuted, tmp_path, output, **keys).verdict == "proved"
    relabelled = build_explicit_classifier(["c", "a", "b"], [[1, 0], [0, 1], [-1, -2]])
    assert check_pair(model, relabelled, tmp_path, output, **keys).verdict == "refuted"


@pytest.mark.parametrize("output", ["p(y, 'yes')", "logit(y)"])
def test_binary_output_may_have_the_other_positive_class(output, tmp_path):
    model = build_explicit_classifier(["no", "yes"], [1, 2], "binary")
    for weights, verdict in (([-1, -2], "proved"), ([1, 2], "refuted")):
        other = build_explicit_classifier(["yes", "no"], weights, "binary")
        assert check_pair(model, other, tmp_path, output, within=0.001).verdict == verdict


def test_class_difference_in_a_thin_wedge_is_refuted(tmp_path):
    model, other = (build_explicit_classifier(["no", "yes"], [1, b], "binary") for b in (2, 2.0001))
    result = check_pair(model, other, tmp_path)
    assert {owner.predict(result.counterexample)["y"][0] for owner in (model, other)} == {"no", "yes"}


@pytest.fixture(scope="module", params=["relu", "tanh"])
def wide_model(request):
    rng = np.random.default_rng(0)
    document = {
        "inputs": {"x": {"type": "vector", "size": 12, "range": [-1, 1]}},
        "hidden": [{"units": 32, "activation": request.param}] * 2,
        "outputs": {"y": "number", "z": {"type": "category", "classes": [0, 1, 2]}},
    }
    rows = {"x": rng.uniform(-1, 1, (30, 12)), "y": rng.normal(size=30), "z": np.arange(30) % 3}
    return build_model(document, rows, scale=0.2)


def perturb_weights(model, scale, seed=0):
    rng = np.random.default_rng(seed)
    return model.with_params({name: a + rng.normal(0, scale, a.shape) for name, a in model.params.items()})


@pytest.mark.parametrize("output", ["y", "z"])
def test_identical_model_is_proved_without_a_tolerance(wide_model, output, tmp_path):
    result = check_pair(wide_model, wide_model, tmp_path, output)
    assert (result.verdict, result.summary, result.tolerance) == ("proved", "by identical weights", 0)


@pytest.mark.parametrize("output", ["y", "p(z)"])
def test_nearly_identical_model_is_proved_by_a_difference_bound(wide_model, output, tmp_path):
    result = check_pair(wide_model, perturb_weights(wide_model, 1e-4), tmp_path, output, within=0.1)
    assert (result.verdict, result.summary) == ("proved", "by bounds")


def test_finite_domain_is_enumerated(tmp_path):
    def build_gate(weights, bias):
        output = {"type": "binary", "weights": weights, "bias": bias}
        return nnspec.train({"inputs": {"a": "binary", "b": "binary"}, "outputs": {"y": output}})

    assert check_pair(build_gate([2, 2], -3), build_gate([5, 1], -5.5), tmp_path).summary == "all 4 cases"
    result = check_pair(build_gate([2, 2], -3), build_gate([5, 1], -4), tmp_path)
    assert result.counterexample == [{"a": 1, "b": 0}]


def test_text_input_is_tested_through_each_vocabulary(tmp_path):
    def build_text_model(words, seed):
        rows = {"message": [f"{word} today" for word in words] * 4, "y": [0, 1] * 2 * len(words)}
        return build_model({"inputs": {"message": "text"}, "outputs": {"y": "binary"}}, rows, seed)

    model, other = build_text_model(["free", "cash"], 0), build_text_model(["lunch", "free", "call"], 1)
    assert check_pair(model, model, tmp_path, "p(y)").verdict == "proved"
    assert check_pair(model, other, tmp_path, "logit(y)", within=1e6).verdict == "tested"
    result = check_pair(model, other, tmp_path, "p(y)", within=0.01)
    ours, theirs = (owner.predict(result.counterexample)["y_probability"][0] for owner in (model, other))
    assert abs(ours - theirs) > 0.01


def build_line(inputs, **output):
    weights = [1] * sum(field.get("size", 1) for field in inputs.values())
    return nnspec.train({"inputs": inputs, "outputs": {"y": {"type": "number", "weights": weights} | output}})


@pytest.mark.parametrize(
    ("other", "keys", "message"),
    [
        ({"a": UNIT, "b": UNIT}, {}, "b is absent here, and a number input in the other model"),
        (
            {"a": UNIT | {"type": "vector", "size": 2}},
            {},
            "a is a number input here, and a vector input of 2",
        ),
        ({"a": UNIT | {"missing": -1}}, {}, "only the other model reads a = -1 as a missing value"),
        ({"a": UNIT}, {"output": "y + bias(y)"}, "belongs to one of the two"),
        ({"a": UNIT}, {"output": "a"}, "cannot fail"),
        ({"a": UNIT}, {"weights": "any"}, "actual weights"),
    ],
)
def test_incomparable_models_are_errors(other, keys, message, tmp_path):
    with pytest.raises(NnspecError, match=message):
        check_pair(build_line({"a": UNIT}), build_line(other), tmp_path, within=1, **keys)


@pytest.mark.parametrize("exposure", [{"exposure": "days"}, {}])
def test_models_with_different_exposures_are_incomparable(exposure, tmp_path):
    model = build_line({"a": UNIT}, loss="poisson", exposure="years")
    assert check_pair(model, model, tmp_path).verdict == "proved"
    with pytest.raises(NnspecError, match="y is a number output with the exposure years here"):
        check_pair(model, build_line({"a": UNIT}, loss="poisson", **exposure), tmp_path)


@pytest.mark.parametrize(
    ("columns", "other_columns", "is_comparable"),
    [("uvw", "vuw", False), ("uvw", "uwt", False), ("uvw", "uwv", False), ("uvw", "rsw", True)],
)
def test_column_may_be_renamed_but_not_moved(columns, other_columns, is_comparable, tmp_path):
    model, other = (
        build_line(
            {"a": UNIT | {"column": first}, "b": UNIT | {"type": "vector", "size": 2, "columns": rest}}
        )
        for first, *rest in (columns, other_columns)
    )
    with nullcontext() if is_comparable else pytest.raises(NnspecError, match="reads the column"):
        assert check_pair(model, other, tmp_path).verdict == "proved"


def build_marker_model(field, values, seed=0):
    rows = {"a": values, "y": np.arange(len(values), dtype=float)}
    return build_model({"inputs": {"a": field}, "hidden": [], "outputs": {"y": "number"}}, rows, seed)


@pytest.mark.parametrize(
    ("field", "marker", "values"),
    [
        (UNIT, -1, [0, 1]),
        (UNIT, -999, [-1, 1, None]),
        ({"type": "date"}, "2024-01-02", ["2024-01-01", "2024-01-09"]),
        ({"type": "category"}, "unknown", ["red", "blue", None]),
    ],
)
def test_marker_that_only_this_model_declares_is_an_error(field, marker, values, tmp_path):
    model, other = build_marker_model(field | {"missing": marker}, values), build_marker_model(field, values)
    assert model.predict({"a": [marker]})["y"][0] != other.predict({"a": [marker]})["y"][0]
    with pytest.raises(NnspecError, match=f"only this model reads a = .?{marker}"):
        check_pair(model, other, tmp_path, within=1e-4)
    if None in values:
        assert check_pair(model, other, tmp_path, within=1e-4, where="not missing(a)").verdict == "proved"


def test_domain_includes_a_class_marker_of_the_other_model(tmp_path):
    model, other = (
        build_marker_model({"type": "category", "missing": markers}, ["red", "blue", None])
        for markers in ([], ["unknown"])
    )
    assert check_pair(model, other, tmp_path, within=1e-4).counterexample == [{"a": "unknown"}]


@pytest.mark.parametrize(("label", "markers"), [("NA", []), ("unknown", ["Unknown"])])
def test_class_that_the_other_model_reads_as_missing_is_compared_as_missing(label, markers, tmp_path):
    model = build_marker_model({"type": "category", "classes": ["red", label]}, ["red", label])
    other = build_marker_model({"type": "category", "missing": markers}, ["red", "blue", None], seed=1)
    result = check_pair(model, other, tmp_path, within=1e-4, where=f"a == {label!r}")
    assert result.details["values"]["reference"] == other.predict({"a": [label]})["y"][0]


def test_other_model_may_read_fewer_inputs(tmp_path):
    model, other = build_line({"a": UNIT, "b": UNIT}), build_line({"b": UNIT})
    assert [check_pair(model, other, tmp_path, within=limit).verdict for limit in (0.99, 1.01)] == [
        "refuted",
        "proved",
    ]


SPEC = """
inputs: {a: {type: number, range: [-1, 1]}, b: binary}
outputs: {y: {type: number, weights: [1.25, 1]}}
claims:
  close: {equivalent: {model: old/model.safetensors, output: y}, within: 0.3}
  equal: {equivalent: {model: old/model.safetensors, output: y}, within: 0.1, expect: refuted}
"""


@pytest.fixture
def spec_path(tmp_path):
    (tmp_path / "specs" / "old").mkdir(parents=True)
    (path := tmp_path / "specs" / "new.yaml").write_text(SPEC)
    nnspec.train(nnspec.load_spec(path, {"claims": {}, "outputs.y.weights": [1, 1]})).save(
        path.parent / "old/model.safetensors"
    )
    return path


def test_every_report_shows_both_predictions(spec_path, tmp_path, cli):
    junit, page = tmp_path / "claims.xml", tmp_path / "page.html"
    assert "old/model.safetensors  gives  y = 1\n" in cli("check", spec_path, "--junit", junit).out
    assert junit.read_text().count("<testcase") == 2
    claims = json.loads(cli("check", spec_path, "--json", "--data-dir", tmp_path).out)["claims"]
    assert [(claim["kind"], claim["verdict"]) for claim in claims] == [
        ("equivalent", "proved"),
        ("equivalent", "refuted"),
    ]
    cli("report", spec_path, "-o", page)
    assert "<span>this model</span>  <span>gives</span>  <span>y = 1.25</span>" in page.read_text()


def test_saved_model_keeps_its_reference_and_detects_a_change(spec_path, tmp_path):
    saved_path, old_path = tmp_path / "new.safetensors", spec_path.parent / "old/model.safetensors"
    model = nnspec.train(spec_path)
    model.save(saved_path)
    assert nnspec.check(saved_path)
    with pytest.raises(NnspecError, match="must not overwrite"):
        model.save(old_path)
    model.with_overrides({"claims": {}}, None).save(old_path)
    with pytest.raises(NnspecError, match="has changed"):
        nnspec.check(saved_path)
    old_path.unlink()
    with pytest.raises(NnspecError, match="does not exist"):
        nnspec.check(saved_path)
    assert nnspec.load_model(saved_path).predict({"a": 1, "b": 0})["y"][0] == 1.25
