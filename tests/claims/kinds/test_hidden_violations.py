"""False claims that a large tolerance could hide, and claims that would pass with nothing checked."""

import pytest

import nnspec
from tests.claims.nets import LINE, SHOP, check_single_claim

SIGNED_UNIT = {"type": "number", "range": [-1, 1]}
PEAK = {"a": 0.3137, "b": -0.577}


def build_spike(x_range, output):
    """Return a spec whose last hidden layer has a spike of height 1, width 0.002 at `PEAK`, and `abs(x)`."""
    first_weights = [[0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1], [1, 0, 0], [-1, 0, 0]]
    return {
        "inputs": {"x": {"type": "number", "range": x_range}, "a": SIGNED_UNIT, "b": SIGNED_UNIT},
        "hidden": [
            {"weights": first_weights, "bias": [-0.3137, 0.3137, 0.577, -0.577, 0, 0]},
            {"weights": [[-1000] * 4 + [0, 0], [0, 0, 0, 0, 1, 1]], "bias": [1, 0]},
        ],
        "outputs": {"y": output},
    }


@pytest.mark.parametrize("x_range", [[0, 1e7], [-1e12, 0]])
@pytest.mark.parametrize("height", [1, 0])
def test_tolerance_of_large_rows_does_not_apply_to_small_rows(x_range, height):
    spec = build_spike(x_range, {"type": "number", "weights": [height, 1]})
    assert nnspec.train(spec).predict({"x": 0} | PEAK)["y"][0] == pytest.approx(height, abs=1e-3)
    assert (check_single_claim(spec, always="y == abs(x)").verdict == "proved") == (height == 0)


@pytest.mark.parametrize(("height", "verdict"), [(1, "refuted"), (0, "proved")])
def test_tolerance_of_large_element_does_not_apply_to_small_element(height, verdict):
    spec = build_spike([1e7, 2e7], {"type": "vector", "size": 2, "weights": [[0, 1], [height, 0]]})
    assert check_single_claim(spec, always="all(y == [x, 0])").verdict == verdict


@pytest.mark.parametrize("condition", ["sin(1e9 * y) == 7", "cos(1e9 * y) == -7", "(1e9 * y) % 1 == 7"])
def test_tolerance_is_limited_by_the_range_of_a_periodic_function(condition):
    spec = {
        "inputs": {"x": {"type": "number", "range": [1, 2]}},
        "outputs": {"y": {"type": "number", "weights": [0.3]}},
    }
    assert check_single_claim(spec, always=condition).verdict == "refuted"


@pytest.mark.parametrize(
    ("x_range", "x", "radius", "verdict"),
    [
        ([1, 1], 1, 1, "inconclusive"),
        ([0, 2], None, 1, "inconclusive"),
        ([0, 2], 1, 1e-30, "inconclusive"),
        ([0, 2], 1, 0.5, "proved"),
    ],
)
def test_robust_requires_a_row_that_can_move(x_range, x, radius, verdict):
    spec = {
        "inputs": {"x": {"type": "number", "range": x_range}, "flag": "binary"},
        "outputs": {"y": {"type": "binary", "weights": [1, 1]}},
        "data": {"test": {"rows": [{"x": x, "flag": 1, "y": 1}]}},
    }
    assert check_single_claim(spec, robust={"output": "y", "radius": radius}).verdict == verdict


@pytest.mark.parametrize(
    ("spec", "claim"),
    [
        (LINE, {"always": "y ** 2 >= 0"}),
        (LINE, {"always": "y * y + abs(s) >= 0"}),
        (LINE, {"always": "max(y, 0) >= 0"}),
        (LINE, {"always": "min(1, y) <= 1"}),
        (LINE, {"always": "exp(y) >= 0"}),
        (LINE, {"always": "-1 <= sin(y) <= 1"}),
        (SHOP, {"always": "kind in ['a', 'b']"}),
        (SHOP, {"always": "kind != 'b'", "where": "kind == 'a'"}),
    ],
)
def test_claim_that_follows_from_a_range_or_the_class_list_is_rejected(spec, claim):
    with pytest.raises(nnspec.NnspecError, match="cannot fail"):
        check_single_claim(spec, **claim)


@pytest.mark.parametrize(
    ("spec", "condition"),
    [
        (LINE, "y ** 3 >= 0"),
        (LINE, "y ** 2 > 0"),
        (LINE, "y * y - abs(s) >= 0"),
        (LINE, "max(y, 0) >= 1"),
        (LINE, "sqrt(y) >= 0"),
        (SHOP, "kind == 'a'"),
        (SHOP, "kind != 'a'"),
    ],
)
def test_similar_claim_that_can_fail_is_checked(spec, condition):
    assert check_single_claim(spec, always=condition).verdict == "refuted"
