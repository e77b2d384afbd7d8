"""`bound` against a dense grid of predictions, and against the verdicts on its own thresholds."""

import json

import numpy as np
import polars as pl
import pytest

import nnspec
from nnspec.claims.bounding import find_shortest_decimal
from nnspec.errors import NnspecError
from nnspec.pipeline.bound import bound
from tests.claims.nets import LINE, SHOP, XNOR, make_violating_spec
from tests.claims.proof.helpers import build_random_model

UNIT = {"type": "number", "range": [-1, 1]}


def list_verdicts(model, bounds):
    conditions = [
        f"{bounds.expression} >= {bounds.lower_bound}",
        f"{bounds.expression} <= {bounds.upper_bound}",
    ]
    claims = {condition: {"always": condition, "where": bounds.where} for condition in conditions}
    return [result.verdict for result in nnspec.check(model, overrides={"claims": claims})]


@pytest.mark.parametrize(
    ("activation", "output", "expression", "column", "where"),
    [
        ("relu", "number", "y", "y", None),
        ("tanh", "number", "y", "y", "a + b <= 0.5"),
        ("relu", "binary", "p(y)", "y_probability", "a >= 0"),
    ],
)
def test_bounds_enclose_a_grid_tightly_and_are_provable(activation, output, expression, column, where):
    hidden = [{"units": 8, "activation": activation}] * 2
    model = build_random_model(
        {"inputs": {"a": UNIT, "b": UNIT}, "hidden": hidden, "outputs": {"y": output}}, seed=2
    )
    a, b = np.meshgrid(*[np.linspace(-1, 1, 257)] * 2)
    grid = pl.DataFrame({"a": a.ravel(), "b": b.ravel()}).filter(pl.sql_expr(where or "true"))
    values, bounds = model.predict(grid)[column], bound(model, expression, where)
    margin = 0.01 * (values.max() - values.min())
    assert values.min() - margin < bounds.lower_bound <= min(values.min(), bounds.min_found)
    assert values.max() + margin > bounds.upper_bound >= max(values.max(), bounds.max_found)
    replayed = model.predict([bounds.min_input, bounds.max_input])[column].to_list()
    assert replayed == [bounds.min_found, bounds.max_found]
    assert list_verdicts(model, bounds) == ["proved", "proved"]


def test_maximum_in_a_millionth_of_the_domain_is_found():
    spec = make_violating_spec(0, "cube")
    peak, bounds = spec["outputs"]["y"]["bias"], bound(spec, "y")
    assert 0.9 * peak < bounds.max_found <= peak + 1e-6 <= bounds.upper_bound + 1e-6 < 1.1 * peak


def test_finite_domain_is_enumerated_with_room_for_rounding():
    model = nnspec.train(XNOR)
    bounds = bound(model, "logit(y)")
    assert bounds.lower_bound < bounds.min_found < bounds.lower_bound + 1e-3
    assert list_verdicts(model, bounds) == ["proved", "proved"]


def test_attained_round_extremum_is_the_bound():
    bounds = bound(LINE, "max(y, 0)")
    assert (bounds.lower_bound, bounds.min_found, bounds.max_found) == (0, 0, 201)


def test_command_prints_text_and_json(tmp_path, cli):
    (path := tmp_path / "shop.json").write_text(json.dumps(SHOP))
    arguments = "bound", path, "sum", "--where", "size <= 4 and colour == 'red'"
    bounds = json.loads(cli(*arguments, "--json").out)
    assert (bounds["min_found"], bounds["max_found"]) == (-5, 9)
    assert bounds["max_input"] == {"size": 4, "colour": "red", "v": [1, 1]}
    assert f"upper bound  {bounds['upper_bound']}\n" in cli(*arguments).out


def test_unprovable_bound_is_null_and_fails(tmp_path, cli):
    spec = LINE | {"hidden": [{"weights": [[1e33, 0]]}], "outputs": {"y": {"type": "number", "weights": [1]}}}
    (path := tmp_path / "large.json").write_text(json.dumps(spec))
    result = cli("bound", path, "y", "--json")
    bounds = json.loads(result.out)
    assert (result.status, bounds["lower_bound"], bounds["upper_bound"]) == (1, None, None)
    assert "overflow" in bounds["reason"]


@pytest.mark.parametrize(
    ("spec", "expression", "where", "message"),
    [
        (LINE, "y", "x > 200", "found no input of the domain where x > 200"),
        (LINE, "y", "x >", "where: "),
        (LINE, "w", None, "the expression: .*w"),
        (LINE, "sqrt(y)", None, "sqrt\\(y\\) has no bound: it is nan at x = "),
        (SHOP, "p(kind)", None, "is a vector"),
        (SHOP, "kind", None, "is a class, not a number"),
        (LINE | {"inputs": {"x": "number", "z": UNIT}}, "y", None, "needs bounds on input x"),
    ],
)
def test_invalid_request_is_an_error(spec, expression, where, message):
    with pytest.raises(NnspecError, match=message):
        bound(spec, expression, where)


def test_text_input_is_an_error():
    rows = {"message": ["free cash", "lunch today"] * 3, "y": [1, 0] * 3}
    network = nnspec.compile({"inputs": {"message": "text"}, "outputs": {"y": "binary"}}, rows)
    with pytest.raises(NnspecError, match="message is a text"):
        bound(nnspec.Model(network.spec, network.fitted, network.init_numpy_params(0)), "p(y)")


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        (0.96, 1.2, 1),
        (-3.27, -3.11, -3.2),
        (-1, 1, 0),
        (0.1, 0.1, 0.1),
        (599_990.5, 600_001, 6e5),
        (1.23e-9, 1.31e-9, 1.3e-9),
    ],
)
def test_shortest_decimal(lower, upper, expected):
    assert find_shortest_decimal(lower, upper) == expected
