"""Each row of an `impossible` claim has its own tolerance, and weight synthesis works at any input scale."""

import pytest

from tests.claims.nets import check_single_claim

WIDE_NUMBER = {"type": "number", "range": [-1e7, 1e7]}


@pytest.mark.parametrize(
    ("a", "target", "verdict"),
    [
        ("binary", "1e7 * a + (b != c)", "tested"),
        ("binary", "2 * (1e7 * a + (b != c))", "tested"),
        (WIDE_NUMBER, "a + (b != c)", "tested"),
        ("binary", "1e7 * a + b - c", "refuted"),
        (WIDE_NUMBER, "0.3 * a + b - c", "refuted"),
    ],
)
def test_large_target_does_not_widen_tolerance_of_small_rows(a, target, verdict):
    spec = {"inputs": {"a": a, "b": "binary", "c": "binary"}, "outputs": {"y": "number"}}
    assert check_single_claim(spec, impossible=f"y == {target}").verdict == verdict


def test_tolerance_covers_rows_where_terms_of_target_cancel():
    number = {"type": "number", "range": [-1000, 1000]}
    spec = {"inputs": {"x": number, "z": number}, "outputs": {"y": "number"}}
    assert check_single_claim(spec, impossible="y == 0.3 * x - 0.7 * z").verdict == "refuted"


def test_synthesis_finds_minimax_fit_with_huge_inputs():
    """The minimax error of a line is 1e9, and it needs a bias 2**20 times larger than any useful weight."""
    number = {"type": "number", "range": [-(2**22), 2**22]}
    spec = {"inputs": {"x": number, "z": number}, "outputs": {"y": "number"}}
    condition = f"y == {1e9 / 2**20} * abs(x - {2**21})"
    result = check_single_claim(
        spec, impossible=condition, where="x >= 0", within=1.1e9, weight_range=[-8e9, 8e9]
    )
    assert result.verdict == "refuted"
