"""`check --claims RUBRIC`."""

import csv

import pytest

INPUTS = "inputs: {a: binary, b: binary}\n"
OR_OUTPUT = "outputs: {y: {type: binary, activation: step, weights: [1, 1], threshold: 1}}\n"
SOLUTION = "outputs: {y: {type: binary, activation: step, weights: [1, -1], threshold: 1}}\n"
SUBMISSIONS = {
    "correct": INPUTS + SOLUTION,
    "reordered": "inputs: {b: binary, a: binary}\n" + SOLUTION.replace("1, -1", "-1, 1"),
    "swapped": "inputs: {b: binary, a: binary}\n" + SOLUTION,
    "own expectation": INPUTS + OR_OUTPUT + "claims: {it: {always: y == (a > b), expect: refuted}}",
    "own domain": "inputs: {a: binary, b: {type: number, range: [0, 0]}}\n" + OR_OUTPUT,
    "no weights": INPUTS + "outputs: {y: binary}",
    "misspelled": INPUTS.title() + SOLUTION.title(),
    "oversized": INPUTS + "hidden: [9000, 9000]\noutputs: {y: binary}",
}


@pytest.fixture
def rubric_path(tmp_path):
    (tmp_path / "rubric.yaml").write_text(INPUTS + SOLUTION + "claims: {it: {always: y == (a > b)}}")
    return tmp_path / "rubric.yaml"


def test_only_correct_submissions_pass(rubric_path, tmp_path, cli):
    for name, text in SUBMISSIONS.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    result = cli("check", tmp_path, "--claims", rubric_path, "--csv", tmp_path / "grades.csv")
    assert result.status == 1
    assert "2 of 8 submissions passed." in result.out
    assert "a submission may have 5,000,000" in result.err
    with (tmp_path / "grades.csv").open() as file:
        verdicts = {row["submission"]: row["claim: it"] for row in csv.DictReader(file)}
    expected = ["proved"] * 2 + ["refuted"] * 3 + ["error"] * 3
    assert [verdicts[str(tmp_path / f"{name}.yaml")] for name in SUBMISSIONS] == expected


def test_no_submission_is_bad_input(rubric_path, tmp_path, cli):
    assert cli("check", tmp_path, "--claims", rubric_path).status == 2


def test_size_limit_counts_every_member_of_an_ensemble(rubric_path, tmp_path, cli):
    text = INPUTS + "hidden: [2000, 2000]\noutputs: {y: binary}\ntraining: {ensemble_size: 30}"
    (tmp_path / "ensemble.yaml").write_text(text)
    assert "a submission may have 5,000,000" in cli("check", tmp_path, "--claims", rubric_path).err


def test_refuted_submission_gets_no_hint_to_edit_the_claim(rubric_path, tmp_path, cli):
    (tmp_path / "trained.yaml").write_text(INPUTS + "outputs: {y: binary}")
    data = "data.train={rows: [{a: 0, b: 0, y: 1}, {a: 1, b: 1, y: 0}]}"
    result = cli("check", tmp_path, "--claims", rubric_path, "--set", data)
    assert "refuted" in result.out
    assert "enforce: true" not in result.out


def test_file_of_claims_audits_a_saved_model_but_grades_no_spec(tmp_path, cli):
    (spec_path := tmp_path / "gate.yaml").write_text(INPUTS + SOLUTION + "claims: {own: {always: y == 1}}")
    model_path, audit_path = tmp_path / "gate.safetensors", tmp_path / "review" / "audit.yaml"
    for path in (model_path, tmp_path / "review" / "old.safetensors"):
        path.parent.mkdir(exist_ok=True)
        assert cli("train", spec_path, "-o", path).status == 0
    unchanged = "{equivalent: {model: old.safetensors, output: y}}"
    audit_path.write_text(f"claims: {{exceeds: {{always: y == (a > b)}}, unchanged: {unchanged}}}")
    result = cli("check", model_path, "--claims", audit_path)
    assert result.status == 0
    assert "2 claims: 2 proved" in result.out
    assert cli("check", spec_path, "--claims", audit_path).status == 2
