"""A date's cycles and trend, from fitting to prediction, export and proofs."""

import numpy as np
import onnxruntime
import pytest

import nnspec
from nnspec.claims.core.domain import Domain
from nnspec.claims.proof.model_adapter import VerifierModel
from nnspec.data.preprocessing import fit_preprocessing
from nnspec.data.splits import DataSources
from nnspec.errors import NnspecError
from nnspec.verification.bounds.boxes import Boxes
from nnspec.verification.bounds.crown import bound_output_magnitude
from nnspec.verification.errors import UnsupportedClaimError

HOUR, DAY = 3600, 86_400
START = int(np.datetime64("2021-01-04", "s").astype(int))  # A Monday.


def build_spec(date=None, **keys):
    inputs = {"x": "number", "time": {"type": "date", "format": "%s", **(date or {})}}
    return {
        "inputs": inputs,
        "hidden": [32],
        "outputs": {"y": {"type": "number", "nonnegative": False}},
    } | keys


def build_table(times):
    x, elapsed = np.random.default_rng(0).uniform(size=len(times)), times - START
    is_weekend, hours = elapsed // DAY % 7 >= 5, elapsed % DAY / HOUR
    y = 4 * np.sin(2 * np.pi * elapsed / (365.25 * DAY)) + 3 * is_weekend + np.sin(2 * np.pi * hours / 24)
    return {"x": x, "time": times, "y": y + x}


def list_times(step, count):
    return START + step * np.arange(count)


def list_month_starts(step, count):
    return (
        (np.datetime64("2001-01") + np.timedelta64(step, "M") * np.arange(count))
        .astype("datetime64[s]")
        .astype(int)
    )


@pytest.fixture(scope="module")
def model():
    return nnspec.train(build_spec(), build_table(list_times(11 * HOUR, 2400)))


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (list_times(DAY, 800), ["year", "week"]),
        (list_times(DAY, 200), ["week"]),
        (list_times(HOUR, 500), ["week", "day"]),
        (list_times(60, 5000), ["day"]),
        (list_times(60, 600), []),
        (list_times(7 * DAY, 150), ["year"]),
        (list_times(DAY, 200) + HOUR * (np.arange(200) > 80), ["week"]),
        (list_month_starts(1, 100), ["year"]),
        (list_month_starts(12, 100), []),
    ],
)
def test_cycles_follow_the_span_and_the_resolution(times, expected):
    stats = nnspec.compile(build_spec(), build_table(times)).fitted.inputs["time"]
    assert [cycle.name for cycle in stats.cycles] == expected


def test_keys_override_the_defaults_and_a_linear_model_stays_linear():
    table = build_table(list_times(DAY, 800))
    stats = nnspec.compile(build_spec({"cycles": ["day"], "extrapolate": True}), table).fitted.inputs["time"]
    assert ([cycle.name for cycle in stats.cycles], stats.saturates) == (["day"], False)
    assert [feature.kind for feature in nnspec.compile(build_spec(hidden=[]), table).features] == [
        "value"
    ] * 2
    with pytest.raises(NnspecError, match="`cycles` needs training rows"):
        nnspec.compile(build_spec({"cycles": ["day"]}))


def test_a_format_1_checkpoint_keeps_its_encoding():
    spec = nnspec.compile(build_spec(), table := build_table(list_times(DAY, 800))).spec
    stats = fit_preprocessing(spec, DataSources(spec, table).load_splits(0).train, True).inputs["time"]
    assert not stats.cycles
    assert not stats.saturates


@pytest.mark.parametrize("week_count", [-500, 160, 1000])
def test_cycles_continue_and_the_trend_does_not(model, week_count):
    table = build_table(list_times(5 * HOUR, 1500) + week_count * 7 * DAY)
    assert np.sqrt(np.mean((model.predict(table)["y"].to_numpy() - table["y"]) ** 2)) < 0.5


@pytest.mark.parametrize("times", [list_times(60, 400), list_times(0, 400)])
def test_a_date_without_cycles_is_constant_after_the_training_period(times):
    network = nnspec.compile(build_spec(), build_table(times))
    later = {"x": np.zeros(2), "time": times[-1] + np.array([DAY, 1000 * DAY], float)}
    first, second = network.apply(network.init_numpy_params(0), later)["y"]
    assert first == second


def test_saved_compiled_and_exported_models_agree(model, tmp_path):
    times = np.r_[START + np.random.default_rng(1).integers(-1e9, 1e9, 200), np.nan]
    inputs = {"x": np.linspace(0, 1, len(times)), "time": times}
    expected = model.predict(inputs)["y"].to_numpy()
    model.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(
        nnspec.load_model(tmp_path / "model.safetensors").predict(inputs)["y"], expected
    )
    np.testing.assert_allclose(model.network.apply(model.params, inputs)["y"], expected, atol=1e-5)
    nnspec.export_onnx(model, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, expected, atol=1e-5)


@pytest.mark.parametrize(("day_count", "exact_dimensions"), [(9, None), (45, None), (45, ()), (3000, ())])
def test_bounds_enclose_predictions(model, day_count, exact_dimensions):
    first = START + 1000 * DAY
    spec = nnspec.compile(build_spec({"range": [first, first + day_count * DAY]})).spec
    space = Domain.from_spec(spec, model.fitted).space
    verifier = VerifierModel.from_model(model, space, exact_dimensions)
    points = np.random.default_rng(2).uniform(space.lower, space.upper, (300, 2)).round()
    predictions = model.predict({"x": points[:, 0], "time": points[:, 1]})["y"].to_numpy()
    stats = model.fitted.outputs["y"]
    magnitudes = abs(predictions - stats.center[0]) / stats.scale[0]
    bounds = bound_output_magnitude(verifier.network, verifier.network.encode_boxes(Boxes(points, points)))[
        :, 0
    ]
    assert (magnitudes <= bounds).all()
    if exact_dimensions is None:
        np.testing.assert_allclose(bounds, magnitudes, atol=0.1)


def test_a_varied_date_is_never_relaxed(model):
    space = Domain.from_spec(model.spec, model.fitted).space
    with pytest.raises(UnsupportedClaimError, match="too many cycles"):
        VerifierModel.from_model(model, space, exact_dimensions=[1])


def check_claim(model, claim, tmp_path, **overrides):
    model.save(tmp_path / "model.safetensors")
    (result,) = nnspec.check(
        nnspec.load_model(tmp_path / "model.safetensors", {"claims": {"claim": claim}} | overrides)
    )
    return result.verdict


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({"always": "-30 <= y <= 30"}, "proved"),
        ({"always": "y <= 7"}, "refuted"),
        ({"always": "y >= 4", "where": "'2023-04-01T01:00' <= time <= '2023-04-02T22:00'"}, "proved"),
        ({"always": "y >= 4", "where": "'2023-04-01T01:00' <= time <= '2023-04-03T22:00'"}, "refuted"),
        ({"increasing": {"output": "y", "input": "time"}}, "refuted"),
        ({"ignores": {"output": "y", "input": "time"}}, "refuted"),
    ],
)
def test_claims_see_the_cycles(model, claim, expected, tmp_path):
    assert check_claim(model, claim, tmp_path) == expected


def test_a_range_extends_claims_to_the_future(model, tmp_path):
    claim = {"always": "-30 <= y <= 30", "where": "time > '2030-01-01'"}
    assert (
        check_claim(model, claim, tmp_path, **{"inputs.time.range": ["2021-01-01", "2050-01-01"]}) == "proved"
    )


@pytest.mark.parametrize("kind", ["increasing", "ignores"])
def test_an_enforced_direction_covers_the_cycles(kind):
    claims = {"claim": {kind: {"output": "y", "input": "time"}, "enforce": True}}
    times = list_times(DAY, 800)
    model = nnspec.train(build_spec(claims=claims, training={"epochs": 3}), build_table(times))
    changes = np.diff(model.predict({"x": 0.5 + 0 * times, "time": times})["y"])
    assert changes.min() >= -1e-6
    assert kind == "increasing" or changes.max() <= 1e-6


@pytest.mark.parametrize(("radius", "expected"), [(0.01, "proved"), (0.4, "refuted")])
def test_robust_bounds_the_cycles_of_rows_that_span_years(radius, expected):
    table = build_table(list_times(DAY, 800))
    table["time"] = np.where(np.arange(800) % 97, table["time"], np.nan)
    claim = {"robust": {"output": "y", "radius": {"x": radius}}, "within": 0.2, "split": "train"}
    spec = build_spec(claims={"stable": claim}, training={"epochs": 30})
    (result,) = nnspec.check(nnspec.train(spec, table)).claims
    assert result.verdict == expected
