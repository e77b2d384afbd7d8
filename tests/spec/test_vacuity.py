"""Static rejection of claims that cannot fail by their form."""

import subprocess
import sys

import pytest

import nnspec
from nnspec import NnspecError
from nnspec.claims.falsification.falsifier import SearchConfig
from nnspec.pipeline.context import CheckContext

SPEC = {
    "inputs": {"x": {"type": "number", "range": [0, 1]}, "flag": "binary"},
    "outputs": {
        "y": {"type": "number", "weights": [1, 2]},
        "b": {"type": "binary", "weights": [1, 0.5], "bias": -0.8},
        "c": {"type": "category", "classes": ["u", "v", "w"], "weights": [[1, 0], [0, 1], [1, 1]]},
    },
    "data": {"test": {"rows": [{"x": 0.5, "flag": 0, "y": 0, "b": 0, "c": "u"}]}},
}


def build_relational_claim(output, kind="ignores", **keys):
    return {kind: {"output": output, "input": "x"}, **keys}


def parse_claim_body(claim):
    return CheckContext(SPEC | {"claims": {"it": claim}}, SearchConfig()).parse_claim("it")


@pytest.mark.parametrize(
    "claim",
    [
        {"always": "true"},
        {"always": "2 ** 2 == 4"},
        {"always": "sum([1, 2]) == 3"},
        {"always": "y == y"},
        {"always": "b == b"},
        {"always": "all(p(c) == p(c))"},
        {"always": "y + 1 > y"},
        {"always": "0 * y == 0"},
        {"always": "abs(y - x) >= 0"},
        {"always": "b or not b"},
        {"always": "y > 1 or y <= 1"},
        {"always": "b", "where": "b and x > 0.5"},
        {"always": "3 < y", "where": "2 * y > 10"},
        {"always": "y != y", "expect": "refuted"},
        {"impossible": "y < y"},
        {"impossible": "x > 0.5"},
        {"table": [{"x": 0, "flag": 0, "x + 1": 1}]},
        {"table": [{"x": 0, "flag": 0, "b": 1}], "where": "b"},
        {"measured": "1 < 2"},
        {"measured": "accuracy >= 0", "output": "b"},
        {"measured": "accuracy > 0.9", "output": "b", "share": 1e-12},
        {"robust": {"output": "b", "radius": 1}, "share": 1e-12},
        build_relational_claim("flag"),
        build_relational_claim("y - y"),
        build_relational_claim("weight(y, x)"),
        build_relational_claim("x", "increasing"),
        build_relational_claim("b", where="b"),
        build_relational_claim("b", "increasing", where="not b"),
        build_relational_claim("b", where="p(b) > 0.9"),
        build_relational_claim("b", where="logit(b) < 0"),
        build_relational_claim("c", where="c == 'u'"),
        build_relational_claim("c", where="c != 'u' and c != 'v'"),
        build_relational_claim("c", where="p(c, 'w') > 0.6"),
        build_relational_claim("y", where="y == 1"),
        build_relational_claim("y", where="1 <= y <= 2", within=1),
        build_relational_claim("p(b)", within=1),
    ],
    ids=str,
)
def test_vacuous_claim_is_rejected(claim):
    with pytest.raises(NnspecError, match="cannot fail"):
        parse_claim_body(claim)


@pytest.mark.parametrize(
    "claim",
    [
        {"always": "false"},
        {"always": "x >= 0"},
        {"always": "y < 1 / 0"},
        {"always": "0 <= p(b) <= 1"},
        {"always": "y > 5", "where": "y > 3"},
        {"always": "y > 1 or y < 1"},
        {"always": "b", "where": "b or x > 0.5"},
        {"measured": "parameters == (2 + 1) * 5"},
        {"measured": "accuracy > 0", "output": "b"},
        {"robust": {"output": "b", "radius": 1}, "where": "b"},
        build_relational_claim("p(b)", where="b"),
        build_relational_claim("b", where="p(b) > 0.1"),
        build_relational_claim("c", where="c != 'u'"),
        build_relational_claim("y", where="1 <= y <= 2", within=0.9),
    ],
    ids=str,
)
def test_falsifiable_claim_is_accepted(claim):
    assert parse_claim_body(claim).claim.kind in claim


def test_saved_model_with_vacuous_claim_predicts_but_check_raises(tmp_path):
    path = tmp_path / "model.safetensors"
    nnspec.train(SPEC | {"claims": {"it": {"always": "y == y"}}}).save(path)
    assert nnspec.load_model(path).predict({"x": 1, "flag": 1})["y"][0] == 3
    with pytest.raises(NnspecError, match="cannot fail"):
        nnspec.check(path)


def test_vacuity_check_folds_arithmetic_without_importing_numpy():
    claims = {"it": {"measured": "parameters == (2 + 1) * 5 - 2 ** 3 / sqrt(4)"}}
    script = f"""
import sys
from nnspec.spec.claim_rules import find_vacuous_claims
from nnspec.spec.loading import load_spec
assert not list(find_vacuous_claims(load_spec({SPEC | {"claims": claims}!r})))
assert "numpy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_validate_rejects_a_vacuous_claim(cli, tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text("inputs: {x: number}\noutputs: {y: number}\nclaims: {trivial: {always: y <= y}}\n")
    result = cli("validate", path)
    assert (result.status, "cannot fail" in result.err) == (2, True)
