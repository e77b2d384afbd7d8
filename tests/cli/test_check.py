"""The `check` command: exit statuses, output formats and file discovery."""

import json
import shutil
from xml.etree import ElementTree

import pytest

import nnspec
from tests.cli.claim_files import (
    FALSE_CLAIM,
    TRUE_CLAIM,
    create_linked_directory,
    create_spec_directory,
    write_claims,
)


@pytest.fixture
def spec_directory(tmp_path):
    return create_spec_directory(tmp_path)


@pytest.mark.parametrize(("name", "status"), [("a.yaml", 0), ("c.json", 1), ("b.yaml", 2), ("none.yaml", 2)])
def test_check_exit_status_reflects_the_outcome(cli, spec_directory, name, status):
    assert cli("check", spec_directory / name).status == status


def test_invalid_spec_does_not_hide_other_results(cli, spec_directory):
    result = cli("check", spec_directory)
    assert result.status == 2
    assert "b.yaml:1:" in result.err
    assert "compose.yml is skipped" in result.err
    assert "y == x1  reads  1 == 0" in result.out
    assert result.out.endswith("3 claims: 1 proved, 2 refuted (1 as expected). 1 failed, 1 error.\n")
    results = nnspec.check(spec_directory)
    assert (bool(results), len(results), len(results.errors)) == (False, 3, 1)


@pytest.mark.parametrize("text", ["", "inptus: [", "{input: {}, claims: {}}"])
def test_malformed_spec_is_reported_and_not_skipped(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    assert "a.yaml:1:" in str(nnspec.check(tmp_path).errors[0].error)


def test_json_and_junit_outputs_contain_the_counterexample(cli, spec_directory, tmp_path):
    result = cli("check", spec_directory, "--json", "--junit", tmp_path / "out.xml")
    *_, claim = json.loads(result.out)["claims"]
    assert claim.pop("seconds") >= 0
    assert (
        claim.items()
        >= {"spec": str(spec_directory / "c.json"), "name": "wrong", "verdict": "refuted"}.items()
    )
    assert (claim["passed"], claim["cases"], claim["counterexample"]) == (False, 4, [{"x1": 0, "x2": 0}])
    root = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["4", "1", "1"]
    assert "x1 = 0, x2 = 0" in root.find(".//failure").text


def test_saved_model_is_checked_like_its_spec(cli, spec_directory):
    nnspec.train(spec_directory / "c.json").save(spec_directory / "c.safetensors")
    assert "x1 = 0, x2 = 0  gives  y = 1" in cli("check", spec_directory / "c.safetensors").out


def test_claim_name_is_escaped_in_terminal_and_junit_output(cli, tmp_path):
    path = write_claims(tmp_path / "a.json", **{"[red]<b>\x1b[2J & more": TRUE_CLAIM})
    assert "[red]<b>\\x1b[2J & more" in cli("check", path, "--junit", tmp_path / "out.xml").out
    assert "<b>" in ElementTree.parse(tmp_path / "out.xml").find(".//testcase").get("name")


def test_empty_directory_is_an_error(cli, tmp_path):
    assert "holds no spec" in cli("check", tmp_path).err


@pytest.mark.parametrize("name", ["a.json", "."])
def test_check_without_claims_exits_with_2(cli, tmp_path, name):
    write_claims(tmp_path / "a.json")
    result = cli("check", tmp_path / name, "--json", "--junit", tmp_path / "out.xml")
    assert (result.status, json.loads(result.out)["passed"]) == (2, False)
    assert "a.json is skipped: it has no claims" in result.err
    assert ElementTree.parse(tmp_path / "out.xml").getroot().get("errors") == "1"
    assert not nnspec.check(tmp_path / name)


def test_every_skipped_file_is_named(cli, tmp_path):
    write_claims(tmp_path / "good.yaml", good=TRUE_CLAIM)
    write_claims(tmp_path / "no_claims.yaml")
    for name in (".hidden.yaml", ".drafts/a.yaml", "renamed.yaml.txt"):
        write_claims(tmp_path / name, wrong=FALSE_CLAIM)
    (tmp_path / "rows.json").write_text("[]")
    result = cli("check", tmp_path)
    assert result.status == 0
    for name in ("no_claims.yaml", ".hidden.yaml", ".drafts", "renamed.yaml.txt", "rows.json"):
        assert name in result.err


def test_symlinked_directory_is_checked_once(cli, tmp_path):
    linked_directory = create_linked_directory(tmp_path)
    (linked_directory / "linked/cycle").symlink_to(linked_directory)
    result = cli("check", linked_directory)
    assert result.status == 1
    assert result.out.endswith("2 claims: 1 proved, 1 refuted. 1 failed.\n")


def test_dangling_symlink_is_an_error(cli, tmp_path):
    linked_directory = create_linked_directory(tmp_path)
    shutil.rmtree(linked_directory.parent / "elsewhere")
    result = cli("check", linked_directory)
    assert (result.status, "linked: cannot be read" in result.err) == (2, True)


@pytest.mark.parametrize("option", ["--seed=-1", "--effort=0", "--effort=nan"])
def test_invalid_search_option_exits_with_2(cli, spec_directory, option):
    assert cli("check", spec_directory / "a.yaml", option).status == 2
