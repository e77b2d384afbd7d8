"""The solver against a grid. Forms have integer coefficients, so the grid's values are exact."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from nnspec.verification.arithmetic.formulas import (
    Affine,
    Inequality,
    build_all,
    build_any,
    convert_to_dnf,
    measure_violation,
)
from nnspec.verification.arithmetic.solver import find_point

BOUNDS = dict.fromkeys("xy", (-3.0, 3.0))
GRID = [
    dict(zip("xy", values, strict=True)) for values in product([step / 2 for step in range(-6, 7)], repeat=2)
]
COEFFICIENTS = st.integers(-2, 2)
INEQUALITIES = st.builds(
    lambda x, y, constant: Inequality(Affine.from_terms([("x", x), ("y", y)], constant)),
    COEFFICIENTS,
    COEFFICIENTS,
    st.integers(-1, 5),
)
CLAUSES = st.lists(st.lists(INEQUALITIES, min_size=1, max_size=2).map(build_all), min_size=1, max_size=3).map(
    build_any
)


@settings(max_examples=60)
@given(st.lists(CLAUSES, min_size=2, max_size=4).map(build_all))
def test_a_point_satisfies_the_formula_and_none_means_that_no_grid_point_does(formula):
    is_satisfied = [measure_violation(formula, point) <= 0 for point in GRID]
    if (point := find_point(formula, BOUNDS)) is None:
        assert not any(is_satisfied)
    else:
        assert measure_violation(formula, point) < 1e-8
    dnf = build_any(map(build_all, convert_to_dnf(formula, 100)))
    assert [measure_violation(dnf, point) <= 0 for point in GRID[::7]] == is_satisfied[::7]


def test_a_conflict_is_solved_once(monkeypatch):
    """Each of the 6 values of x fails by y's disjunction, in which only the last operand depends on x."""
    x, y = map(Affine.from_variable, "xy")
    x_values = build_any(build_all([Inequality(x - value), Inequality(-x + value)]) for value in range(1, 7))
    y_limits = build_any([*(Inequality(y + 10 + index) for index in range(10)), Inequality(x + 1)])
    monkeypatch.setattr("nnspec.verification.arithmetic.solver.MAX_CASE_COUNT", 25)
    assert find_point(build_all([x_values, y_limits]), dict.fromkeys("xy", (-9.0, 9.0))) is None


def test_a_single_feasible_point_is_found_and_a_narrow_gap_is_proved():
    total = Affine.from_terms([("x", 1), ("y", 1)])
    assert find_point(Inequality(-total + 6), BOUNDS) == {"x": 3, "y": 3}
    assert find_point(Inequality(-total + 6.000001), BOUNDS) is None
