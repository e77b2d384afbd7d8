import pytest

from nnspec.claims.falsification.index_shrinking import shrink_indices


@pytest.mark.parametrize(
    ("predicate", "expected"),
    [
        pytest.param(lambda a, b, c: True, (0, 0, 0), id="unconstrained"),
        pytest.param(lambda a, b, c: a == b == c == 7, (7, 7, 7), id="only the start"),
        pytest.param(lambda a, b, c: a >= 3 and c in (2, 7), (3, 0, 2), id="independent"),
        pytest.param(lambda a, b, c: a == b >= 2 and c >= 1, (2, 2, 1), id="equal indices"),
        pytest.param(lambda a, b, c: a > b or a == 7, (1, 0, 0), id="a second pass"),
        pytest.param(lambda a, b, c: a == b and c == 7 and a in (0, 7), (0, 0, 7), id="a pair"),
    ],
)
def test_indices_shrink_to_a_local_minimum(predicate, expected):
    assert shrink_indices(3, 8, lambda indices: predicate(*indices)) == expected
