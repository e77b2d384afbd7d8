"""The textbook specs pass, and the index in docs/textbook.md matches the specs and tests."""

import re
from collections import defaultdict
from pathlib import Path

import pytest

import nnspec
from tests.textbook.helpers import ROOT, SPEC_DIRECTORY

TOPIC_COUNTS = {"N": 8, "G": 8, "P": 9, "L": 4, "M": 10}
TOPIC_IDS = [f"{chapter}{index + 1}" for chapter, count in TOPIC_COUNTS.items() for index in range(count)]
# The groups are the topic ID, the statement, the verdict and the links.
ROW_PATTERN = re.compile(r"^\| ([A-Z]\d+) \| (.+) \| `(\w+)` \| (.+) \|$", re.MULTILINE)
INDEX_ROWS = ROW_PATTERN.findall((ROOT / "docs" / "textbook.md").read_text(encoding="utf-8"))


def get_documented_verdicts(chapter_name):
    """Return the verdicts that the index lists for each spec in the directory `chapter_name`."""
    verdicts = defaultdict(set)
    for _, _, verdict, links in INDEX_ROWS:
        for spec_name in re.findall(rf"/{chapter_name}/(\w+)\.yaml\)", links):
            verdicts[spec_name].add(verdict)
    return verdicts


@pytest.mark.parametrize(
    "chapter_name", sorted({path.parent.name for path in SPEC_DIRECTORY.rglob("*.yaml")})
)
def test_specs_pass_with_the_documented_verdicts(chapter_name):
    results = nnspec.check(SPEC_DIRECTORY / chapter_name)
    assert results, [*(str(result) for result in results if not result.passed), *results.errors]
    actual = defaultdict(set)
    for result in results:
        actual[Path(result.spec).stem].add(result.verdict)
    assert actual == get_documented_verdicts(chapter_name)


def test_index_lists_every_topic_in_order():
    assert list(dict.fromkeys(topic_id for topic_id, *_ in INDEX_ROWS)) == TOPIC_IDS


def test_index_marks_exactly_the_refuted_statements_as_false():
    for topic_id, statement, verdict, _ in INDEX_ROWS:
        assert statement.startswith("**False:**") == (verdict == "refuted"), topic_id


def test_index_links_each_topic_to_all_of_its_specs_and_tests():
    actual = {
        (topic_id, (ROOT / "docs" / target).resolve())
        for topic_id, *_, links in INDEX_ROWS
        for target in re.findall(r"\]\((.+?)\)", links)
    }
    specs = {(path.stem.partition("_")[0], path) for path in SPEC_DIRECTORY.rglob("*.yaml")}
    tests = {
        (topic_id, path)
        for path in Path(__file__).parent.glob("test_*.py")
        for topic_id in re.findall(r"^def test_([a-z]\d+)_", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
    assert actual == {(topic_id.upper(), path.resolve()) for topic_id, path in specs | tests}


def test_every_spec_has_a_description():
    for path in SPEC_DIRECTORY.rglob("*.yaml"):
        assert nnspec.load_spec(path).description, path.name
