import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnspec import NnspecError, load_spec
from nnspec.spec.expressions.evaluator import evaluate_function
from nnspec.spec.expressions.syntax import MAX_CHARACTERS, MAX_DEPTH
from tests.claims.nets import SHOP, XNOR

NAN = float("nan")


def get_load_error(spec, claim):
    with pytest.raises(NnspecError) as error:
        load_spec(spec | {"claims": {"it": claim}})
    return str(error.value)


@pytest.mark.parametrize(
    ("spec", "text", "expected_fragment"),
    [
        (XNOR, "y == x1 or x2", "y == (x1 or x2)"),
        (XNOR, "x1 and x2 == y", "y == (x1 and x2)"),
        (XNOR, "y == x1 == x2", "Add parentheses"),
        (XNOR, "y == 0 or 1", "x in [0, 1]"),
        (XNOR, "y == not x1", "y == (not x)"),
        (XNOR, "y = x1", "Write `==`"),
        (XNOR, "y == (x1 ^ x2)", "(a != b)"),
        (XNOR, "y == (x1 && x2)", "Write `and`"),
        (XNOR, "y == x3", "unknown name 'x3'"),
        (XNOR, "y == 2", "y has no class 2"),
        (XNOR, "p(y)", "only 0/1 values count"),
        (XNOR, "p(x1) > 0", "the name of an output"),
        (XNOR, "hidden[1][0] > 0", "Choose from: hidden[0]"),
        (XNOR, "hidden[0][2] > 0", "an index from 0 to 1"),
        (XNOR, "hidden[0] > 0", "all(...)"),
        (XNOR, "weight(y, x1) > 0", "no weight connects x1 to y"),
        (XNOR, "accuracy > 0.5", "`measured`"),
        (XNOR, "__import__('os').getcwd()", "not part of the claim language"),
        (XNOR, "open('x')", "unknown function 'open'"),
        (XNOR, "[a for a in (1, 2)]", "not part of the claim language"),
        (XNOR, "1e999 > y", "too large"),
        (SHOP, 'colour == "gren"', "Did you mean 'green'?"),
        (SHOP, "colour == red", 'Put a class in quotes: "red"'),
        (SHOP, 'colour == "red" or "blue"', "x in ['a', 'b']"),
        (SHOP, "colour > 1", "a class, not a number"),
        (SHOP, "kind == colour", "no class in common"),
        (SHOP, 'p(kind, "c") > 0', "kind has no class 'c'"),
        (SHOP, "p(sum) > 0", "has no probability"),
        (SHOP, "all(v == [1, 2, 3])", "the same size"),
        (SHOP, "size[0] > 1", "has no elements"),
        (SHOP, 'size == "big"', "is a string"),
        (SHOP, "sum(size) > 0", "takes a vector"),
        (SHOP, "v[v[0]] > 0", "is not a valid index"),
        (SHOP, "not " * MAX_DEPTH + "size > 1", "nested"),
        (SHOP, "(" * 5000 + "size" + ")" * 5000, "cannot parse"),
        (SHOP, "size + " * MAX_CHARACTERS + "1 > 0", "characters"),
        (SHOP, "(" * 30 + "size" + " + 1 in [1, 2, 3])" * 30, "20,000 nodes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_expression_error_has_cause_or_hint(spec, text, expected_fragment):
    assert expected_fragment in get_load_error(spec, {"always": text})


@pytest.mark.parametrize(
    ("claim", "expected_fragment"),
    [
        ({"alwys": "size > 0"}, "Did you mean 'always'?"),
        ({"always": "size > 0", "measured": "rmse < 1"}, "one kind"),
        ({"always": "size > 0", "runs": 3}, "unknown key"),
        ({"always": "size > 0", "weight_range": [0, 1]}, "weights: any"),
        ({"always": "size > 0", "where": "size"}, "it.where"),
        ({"increasing": {"output": "kind", "input": "size"}}, "p(kind, 'b')"),
        ({"ignores": {"output": "sum", "input": "sum"}}, "an input's name"),
        ({"robust": {"output": "sum", "radius": 1}}, "Add `within"),
        ({"robust": {"output": "kind", "radius": 1}}, "needs test rows"),
        ({"measured": "rmse < 1", "split": "train"}, "Add `output"),
        ({"measured": "rmse < 1", "output": "kind", "split": "train"}, "has no rmse"),
        ({"measured": "size > 1"}, "a value for each row"),
        ({"measured": "converged"}, "every weight is explicit"),
        ({"measured": "margin > 0"}, "only separable data"),
        ({"table": [{"size": 1, "sum": 1}]}, "lacks colour, v"),
        ({"table": [{"size": 1, "colour": "red", "v": [0, 0]}]}, "has no expected output"),
        ({"table": [{"size": 1, "colour": "red", "v": [0], "sum": 1}]}, "a list of 2 numbers"),
    ],
)
def test_invalid_claim_error_has_cause_or_hint(claim, expected_fragment):
    assert expected_fragment in get_load_error(SHOP, claim)


def test_category_without_declared_classes_has_no_order():
    spec = {"inputs": {"colour": "category"}, "outputs": {"sum": "number"}}
    assert "no order" in get_load_error(spec, {"increasing": {"output": "sum", "input": "colour"}})


def test_all_expression_errors_are_reported_with_lines(tmp_path):
    path = tmp_path / "gate.yaml"
    path.write_text(
        "inputs: {x: {type: number, range: [0, 1]}}\n"
        "outputs: {y: number}\n"
        "data: {train: {generate: function, function: 2 * y}}\n"
        "claims:\n"
        "  one:\n"
        "    always: y > z\n"
        "    where: x\n"
    )
    with pytest.raises(NnspecError) as error:
        load_spec(path)
    assert [problem.location.line for problem in error.value.problems] == [3, 6, 7]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2 * x - 1 if x > 1 else -x", [-0.5, 3, NAN]),
        ("x > 1 or v[0] > 4", [0, 1, 1]),
        ("x > 1 or v[0] > 5", [0, 1, NAN]),
        ("x > 1 and v[0] > 5", [0, 0, 0]),
        ("not x > 1", [1, 0, NAN]),
        ("missing(x) or x < 1", [1, 0, 1]),
        ("x in [2, 3]", [0, 1, NAN]),
        ("0 < x <= 0.5", [1, 0, NAN]),
        ("x == (0.1 + 0.2) / 0.15", [0, 1, NAN]),
        ("x == 2.000000000001", [0, 0, NAN]),
        ("v[argmax(v)] - min(v) + sum(v[1:])", [3, 5, 7]),
        ("all(v > x) + any(v == 4)", [1, 2, NAN]),
        ("round(sqrt(max(x, 1, 0)), 2)", [1, 1.41, NAN]),
        ("sin(pi * x) ** 2 + cos(pi * x) ** 2", [1, 1, NAN]),
    ],
)
def test_expression_evaluates_with_three_valued_logic(text, expected):
    values = {"x": np.array([0.5, 2, NAN]), "v": np.array([[1.0, 2], [3, 4], [5, 6]])}
    np.testing.assert_allclose(evaluate_function(text, values), expected)


def build_template_strategy(template):
    return lambda operands: st.builds(template.format, operands, operands, operands)


ARITHMETIC_TEMPLATES = [
    "({} + {})",
    "({} * {})",
    "({} - {})",
    "abs({})",
    "min({}, {}, {})",
    "(-{})",
    "({} if {} < {} else 1)",
]
ARITHMETIC = st.recursive(
    st.sampled_from(["a", "b", "2", "0.5"]),
    lambda operands: st.one_of(
        [build_template_strategy(template)(operands) for template in ARITHMETIC_TEMPLATES]
    ),
    max_leaves=12,
)


@given(ARITHMETIC, st.floats(-9, 9), st.floats(-9, 9))
def test_arithmetic_agrees_with_python(text, a, b):
    (value,) = evaluate_function(text, {"a": np.array([a]), "b": np.array([b])})
    assert math.isclose(value, eval(text, {"a": a, "b": b}), abs_tol=1e-12)


ATOMS = [
    *SHOP["inputs"],
    *SHOP["outputs"],
    "hidden",
    "parameters",
    "rmse",
    "0",
    "1",
    "-1",
    "2.5",
    "'a'",
    "'red'",
]
ATOMS += ["None", "True", "1j", "b''", "...", "[]", "9" * 400, "'\\ud800'", "é"]
TEMPLATES = [
    f"{name}({{}})" for name in ("p", "logit", "bias", "missing", "sum", "all", "argmax", "round", "max")
]
TEMPLATES += [f"{name}({{}}, {{}})" for name in ("p", "logit", "weight", "round", "min")]
TEMPLATES += [
    f"{{}} {operator} {{}}"
    for operator in ("+", "**", "%", "==", "!=", "<", "in", "not in", "and", "or", "is")
]
TEMPLATES += [
    "({})",
    "not {}",
    "-{}",
    "{}[{}]",
    "{}[{}:{}]",
    "[{}, {}]",
    "{} if {} else {}",
    "{}.x",
    "f'{{{}}}'",
]
ARBITRARY_EXPRESSIONS = st.text() | st.recursive(
    st.sampled_from(ATOMS),
    lambda operands: st.builds(str.format, st.sampled_from(TEMPLATES), operands, operands, operands),
    max_leaves=8,
)


@settings(max_examples=400)
@given(ARBITRARY_EXPRESSIONS, st.sampled_from(["always", "measured", "ignores", "table"]))
def test_arbitrary_expression_loads_or_raises_error_naming_claim(text, kind):
    body = {"ignores": {"output": text, "input": text}, "table": [{text: 1}]}.get(kind, text)
    try:
        spec = load_spec(SHOP | {"claims": {"it": {kind: body}}})
    except NnspecError as error:
        problems = error.problems
    else:
        problems = ()
        assert spec.claims["it"].kind == kind
    assert all(problem.message.startswith(("claims.it", "a spec contains")) for problem in problems)


@pytest.mark.parametrize(
    ("hidden", "source"),
    [(["avg_pool"], "x"), (["layer_norm"], "x"), ([2, {"type": "residual", "layers": [3]}], "hidden[0][0]")],
)
def test_weight_cannot_span_a_layer_that_mixes_units(hidden, source):
    inputs = {"pixels": {"type": "vector", "shape": [2, 2, 1]}, "x": "number"}
    spec = {"inputs": inputs, "hidden": hidden, "outputs": {"y": "number"}}
    assert "lies between them" in get_load_error(spec, {"always": f"weight(y, {source}) > 0"})
